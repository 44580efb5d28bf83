// Two primitives, each the other's derivative. Selecting whole slices is the same with a broadcast index, which
// the kernels see from its strides.
#include "cairn/autograd/ops/indexing.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/autograd/ops/sorting.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

class Indexed : public Op {
 public:
  Indexed(std::string_view name, int axis) : name_(name), axis_(axis) {}
  std::string_view name() const final { return name_; }
  int64_t flops(std::span<const Array> inputs) const final { return inputs[1].numel(); }

 protected:
  std::string_view name_;
  int axis_;
};

/// Inputs: x, index.
class Gather final : public Indexed {
 public:
  using Indexed::Indexed;

  Arrays forward(std::span<Array> inputs) const override {
    const Array out = Array::empty(inputs[1].shape(), inputs[0].dtype(), inputs[0].device());
    backend(out.device()).gather(name_, inputs[0], axis_, inputs[1], out);
    return {out};
  }

  void save(Saver& saver) const override { saver.input(1); }
  Tensors backward(Backward& context) const override;
};

/// Inputs: x, index, values.
class ScatterAdd final : public Indexed {
 public:
  using Indexed::Indexed;

  Arrays forward(std::span<Array> inputs) const override {
    const Array out = std::move(inputs[0]).writable();
    backend(out.device()).scatter_add(name_, inputs[2], axis_, inputs[1], out);
    return {out};
  }

  void save(Saver& saver) const override {
    if (saver.needs(2)) saver.input(1);
  }

  Tensors backward(Backward& context) const override {
    const Tensor& g = context.grad();
    return {g, {}, context.needs(2) ? call(Gather(name_, axis_), g, context.input(1)) : Tensor()};
  }
};

Tensors Gather::backward(Backward& context) const {
  Tensor sum = context.take_sum(0);
  if (!sum.defined()) sum = zeros(context.shape(0), {context.grad_dtype(0), context.grad().device()});
  return {call(ScatterAdd(name_, axis_), std::move(sum), context.input(1), context.grad()), {}};
}

Tensor as_index(std::string_view op, const Tensor& index) {
  check(index.dtype() == DType::i64 || index.dtype() == DType::i32, "{}: indices must be i64 or i32, not {}",
        op, index.dtype());
  return index.to(DType::i64);
}

/// Checks an index that has one entry per element, and returns the resolved axis.
int check_index(std::string_view op, const Tensor& x, Axis axis, const Tensor& index) {
  axis = resolve_axis(op, axis, x.shape());
  bool fits = index.dim() == x.dim();
  for (int i = 0; fits && i < x.dim(); ++i) fits = i == axis || index.size(i) <= x.size(i);
  check(fits, "{}: an index of shape {} does not fit shape {} along axis {}", op, index.shape(), x.shape(),
        axis);
  return axis;
}

/// A 1-d index, repeated over the other axes of `x`.
Tensor spread(std::string_view op, const Tensor& x, int axis, const Tensor& index) {
  check(index.dim() == 1, "{}: the index must have one axis, not shape {}", op, index.shape());
  const int64_t count = index.numel();
  return as_index(op, index)
      .reshape(Shape::filled(x.dim(), 1).with(axis, count))
      .expand(x.shape().with(axis, count));
}

Tensor scatter(std::string_view op, Tensor x, int axis, const Tensor& index, const Tensor& values) {
  check(values.shape() == index.shape(), "{}: the values must have shape {}, not {}", op, index.shape(),
        values.shape());
  // Under Autocast, one operand may come from an op on the f32 list and the other from a 16-bit product.
  check(autocast_result_dtype(values.dtype()) == autocast_result_dtype(x.dtype()),
        "{}: dtypes differ: {} and {}", op, x.dtype(), values.dtype());
  const DType dtype = promote(x.dtype(), values.dtype());
  x = x.to(dtype);
  return call(ScatterAdd(op, axis), std::move(x), index, values.to(dtype));
}

/// Where the flattened `mask` is true. The element with i true ones before it is where their count passes i.
Tensor true_positions(const Tensor& mask) {
  const Tensor counts = cumsum(mask.flatten().to(DType::i64), 0);
  return search_sorted(counts, arange(mask.numel() > 0 ? counts[-1].item<int64_t>() : 0, counts.options()));
}

}  // namespace

Tensor gather(const Tensor& x, Axis axis, const Tensor& index) {
  return call(Gather("gather", check_index("gather", x, axis, index)), x, as_index("gather", index));
}

Tensor scatter_add(Tensor x, Axis axis, const Tensor& index, const Tensor& values) {
  axis = check_index("scatter_add", x, axis, index);
  Tensor used = values;  // As in PyTorch, values beyond the index are passed over.
  for (int i = 0; values.dim() == index.dim() && i < index.dim(); ++i) used = used.slice(i, 0, index.size(i));
  return scatter("scatter_add", std::move(x), axis, as_index("scatter_add", index), used);
}

Tensor index_select(const Tensor& x, Axis axis, const Tensor& index) {
  axis = resolve_axis("index_select", axis, x.shape());
  return call(Gather("index_select", axis), x, spread("index_select", x, axis, index));
}

Tensor index_add(Tensor x, Axis axis, const Tensor& index, const Tensor& values) {
  axis = resolve_axis("index_add", axis, x.shape());
  const Tensor spread_index = spread("index_add", x, axis, index);
  return scatter("index_add", std::move(x), axis, spread_index, values);
}

Tensor embedding(const Tensor& indices, const Tensor& weight) {
  check(weight.dim() == 2, "embedding: the weight must have two axes, not shape {}", weight.shape());
  return call(Gather("embedding", 0), weight, spread("embedding", weight, 0, indices.flatten()))
      .reshape(indices.shape().inserted(indices.dim(), weight.size(1)));
}

Tensor one_hot(const Tensor& indices, int64_t classes) {
  check(classes > 0, "one_hot: the number of classes must be positive, not {}", classes);
  const Tensor index = as_index("one_hot", indices).unsqueeze(-1);
  return scatter("one_hot", zeros(index.shape().with(-1, classes), index.options()), indices.dim(), index,
                 ones_like(index));
}

Tensor nonzero(const Tensor& x) {
  Tensor positions = true_positions(x.detach() != 0);
  if (x.dim() == 0 || x.numel() == 0) return zeros({positions.numel(), x.dim()}, positions.options());
  Tensors columns(x.dim());
  for (int axis = x.dim() - 1; axis > 0; --axis) {
    columns[axis] = remainder(positions, x.size(axis));
    positions = floor_divide(std::move(positions), x.size(axis));
  }
  columns[0] = std::move(positions);
  return stack(std::move(columns), 1);
}

Tensor masked_select(const Tensor& x, const Tensor& mask) {
  check(mask.dtype() == DType::boolean, "masked_select: the mask must be bool, not {}", mask.dtype());
  const Shape shape = broadcast_shapes("masked_select", x.shape(), mask.shape());
  return index_select(x.expand(shape).flatten(), 0, true_positions(mask.expand(shape)));
}

Tensor bincount(const Tensor& indices, int64_t minlength) {
  check(minlength >= 0, "bincount: minlength must not be negative, but is {}", minlength);
  check(indices.dim() == 1, "bincount: the indices must have one axis, not shape {}", indices.shape());
  const Tensor index = as_index("bincount", indices);
  if (index.numel() == 0) return zeros({minlength}, index.options());
  const std::vector<int64_t> range = stack({min(index), max(index)}).to_vector<int64_t>();
  check(range[0] >= 0 && range[1] < INT64_MAX, "bincount: cannot count indices from {} to {}", range[0],
        range[1]);
  return index_add(zeros({std::max(minlength, range[1] + 1)}, index.options()), 0, index, ones_like(index));
}

}  // namespace cairn
