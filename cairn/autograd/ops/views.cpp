// The members of Tensor that convert it or look at its storage in another way.
#include <numeric>

#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/map_into.h"

namespace cairn {
namespace {

/// The engine undoes broadcasts and conversions, so by default the gradient just passes through.
class View : public Op {
 public:
  int64_t flops(std::span<const Array> /*inputs*/) const override { return 0; }
  Tensors backward(Backward& context) const override { return {std::move(context.grad())}; }
};

class Convert final : public View {
 public:
  Convert(DType dtype, Device device) : dtype_(dtype), device_(device) {}
  std::string_view name() const override { return "to"; }
  int64_t flops(std::span<const Array> inputs) const override { return inputs[0].numel(); }

  Arrays forward(std::span<Array> inputs) const override {
    const Array& x = inputs[0];
    if (device_ != x.device()) return {x.to(device_)};
    if (dtype_ == x.dtype()) return {x.copy(dtype_)};
    const Array out = Array::empty(x.shape(), dtype_, device_).view(x.layout().packed(x.shape()));
    backend(device_).copy(x, out);
    return {out};
  }

 private:
  DType dtype_;
  Device device_;
};

class Reshape final : public View {
 public:
  explicit Reshape(const Shape& shape) : shape_(shape) {}
  std::string_view name() const override { return "reshape"; }
  Arrays forward(std::span<Array> inputs) const override { return {inputs[0].reshaped(shape_)}; }
  Tensors backward(Backward& context) const override { return {context.grad().reshape(context.shape(0))}; }

 private:
  Shape shape_;
};

class Permute final : public View {
 public:
  explicit Permute(const Dims& order) : order_(order) {}
  std::string_view name() const override { return "permute"; }
  Arrays forward(std::span<Array> inputs) const override { return {inputs[0].permuted(order_)}; }
  Tensors backward(Backward& context) const override {
    return {context.grad().permute(inverse_permutation(order_))};
  }

 private:
  Dims order_;
};

class Expand final : public View {
 public:
  explicit Expand(const Shape& shape) : shape_(shape) {}
  std::string_view name() const override { return "expand"; }
  Arrays forward(std::span<Array> inputs) const override { return {inputs[0].expanded(shape_)}; }

 private:
  Shape shape_;
};

/// Evenly spaced positions along one axis.
struct Range {
  Range(std::string_view op, const Shape& shape, Axis along, int64_t from, int64_t to, int64_t by)
      : axis(resolve_axis(op, along, shape)) {
    check(by > 0, "{}: the step must be positive, not {}; see flip", op, by);
    const int64_t size = shape[axis];
    const auto position = [&](int64_t i) { return std::clamp<int64_t>(i < 0 ? i + size : i, 0, size); };
    start = position(from);
    step = std::min(by, size + 1);
    count = ceil_div(std::max<int64_t>(position(to) - start, 0), step);
  }
  Array of(const Array& array) const { return array.sliced(axis, start, count, step); }

  int axis;
  int64_t start = 0, step = 1, count = 0;
};

class Slice final : public View {
 public:
  explicit Slice(const Range& range) : range_(range) {}
  std::string_view name() const override { return "slice"; }
  Arrays forward(std::span<Array> inputs) const override { return {range_.of(inputs[0])}; }
  Tensors backward(Backward& context) const override;

 private:
  Range range_;
};

/// Input 0 with input 1 written or added to a slice of it.
class UpdateSlice final : public Op {
 public:
  UpdateSlice(const Range& range, bool add) : range_(range), add_(add) {}
  std::string_view name() const override { return add_ ? "add_to_slice" : "assign_slice"; }
  int64_t flops(std::span<const Array> inputs) const override { return range_.of(inputs[0]).numel(); }

  Arrays forward(std::span<Array> inputs) const override {
    const Array out = std::move(inputs[0]).writable();
    const Array target = range_.of(out);
    if (add_) {
      map_into<formula::Add>(target, {&target, &inputs[1]});
    } else {
      backend(out.device()).copy(inputs[1].expanded(target.shape()), target);
    }
    return {out};
  }

  Tensors backward(Backward& context) const override {
    Tensors gradients(2);
    Tensor& g = context.grad();
    if (context.needs(1)) gradients[1] = call(Slice(range_), g);
    if (!context.needs(0)) return gradients;
    if (!add_) {
      // Copying the slice out lets the rest be cleared in place.
      if (context.needs(1)) gradients[1] = call(Convert(g.dtype(), g.device()), std::move(gradients[1]));
      const Tensor zero = zeros({}, g.options());
      g = call(*this, std::move(g), zero);
    }
    gradients[0] = std::move(g);
    return gradients;
  }

 private:
  Range range_;
  bool add_;
};

Tensors Slice::backward(Backward& context) const {
  // Adding into the running sum keeps a loop over the rows of a tensor linear in its size.
  Tensor sum = context.take_sum(0);
  if (!sum.defined() && range_.step == 1) {
    const Shape& shape = context.shape(0);
    std::vector<int64_t> amounts(2 * (shape.size() - 1 - range_.axis), 0);
    amounts.insert(amounts.end(), {range_.start, shape[range_.axis] - range_.start - range_.count});
    return {pad(context.grad().to(context.grad_dtype(0)), amounts)};
  }
  if (!sum.defined()) sum = zeros(context.shape(0), {context.grad_dtype(0), context.grad().device()});
  return {call(UpdateSlice(range_, true), std::move(sum), context.grad())};
}

/// `sizes` with its -1, if any, replaced so that it has as many elements as `from`.
Shape infer_shape(std::string_view op, const Shape& from, const Shape& sizes) {
  Shape shape = sizes;
  int64_t* unknown = std::find(shape.begin(), shape.end(), -1);
  if (unknown != shape.end()) *unknown = 1;
  check(!shape.contains(-1), "{}: shape {} has more than one -1", op, sizes);
  check_shape(op, shape);
  if (unknown != shape.end()) {
    check(shape.product() > 0, "{}: the -1 in shape {} could be any size", op, sizes);
    *unknown = from.product() / shape.product();
  }
  check(shape.product() == from.product(), "{}: shape {} cannot become {}", op, from, sizes);
  return shape;
}

/// `shape` with axes [first, last) replaced by `middle`.
Shape splice(const Shape& shape, int first, int last, const Shape& middle) {
  Shape result = shape.range(0, first);
  for (const int64_t size : middle) result.push_back(size);
  for (int i = last; i < shape.size(); ++i) result.push_back(shape[i]);
  return result;
}

}  // namespace

Tensor Tensor::to(DType dtype) const {
  return dtype == this->dtype() ? *this : call(Convert(dtype, device()), *this);
}
Tensor Tensor::to(Device device) const {
  return device == this->device() ? *this : call(Convert(dtype(), device), *this);
}
Tensor Tensor::contiguous() const { return is_contiguous() ? *this : call(Convert(dtype(), device()), *this); }

Tensor Tensor::reshape(const Shape& shape) const {
  return shape == this->shape() ? *this : call(Reshape(infer_shape("reshape", this->shape(), shape)), *this);
}

Tensor Tensor::flatten(Axis first, Axis last) const {
  if (dim() == 0) return reshape({1});
  first = resolve_axis("flatten", first, shape());
  last = resolve_axis("flatten", last, shape());
  check(first <= last, "flatten: axis {} comes after axis {}", first, last);
  return reshape(splice(shape(), first, last + 1, {shape().range(first, last + 1).product()}));
}

Tensor Tensor::unflatten(Axis axis, const Shape& sizes) const {
  axis = resolve_axis("unflatten", axis, shape());
  return reshape(splice(shape(), axis, axis + 1, infer_shape("unflatten", {size(axis)}, sizes)));
}

Tensor Tensor::squeeze(const Axes& axes) const {
  const Dims resolved = resolve_axes("squeeze", axes, shape());
  Shape result;
  for (int axis = 0; axis < dim(); ++axis) {
    if (size(axis) != 1 || !resolved.contains(axis)) result.push_back(size(axis));
  }
  return reshape(result);
}

Tensor Tensor::unsqueeze(Axis axis) const {
  check(-dim() - 1 <= axis && axis <= dim(), "unsqueeze: axis {} is out of range for shape {}", axis, shape());
  return reshape(shape().inserted(axis + (axis < 0 ? dim() + 1 : 0), 1));
}

Tensor Tensor::permute(const Axes& order) const {
  check(order.size() == dim(), "permute: the order {} does not name every axis of shape {}", Dims(order),
        shape());
  resolve_axes("permute", order, shape());
  Dims resolved;
  for (const int64_t axis : order) resolved.push_back(resolve_axis("permute", axis, shape()));
  return std::is_sorted(resolved.begin(), resolved.end()) ? *this : call(Permute(resolved), *this);
}

Tensor Tensor::transpose(Axis a, Axis b) const {
  Dims order = shape();
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[resolve_axis("transpose", a, shape())], order[resolve_axis("transpose", b, shape())]);
  return permute(order);
}

Tensor Tensor::expand(const Shape& shape) const {
  Shape target = shape;
  for (int i = -std::min(dim(), shape.size()); i < 0; ++i) {
    if (target[i] == -1) target[i] = size(i);
  }
  check_shape("expand", target);
  check(broadcasts_to(this->shape(), target), "expand: shape {} does not broadcast to {}", this->shape(),
        shape);
  return target == this->shape() ? *this : call(Expand(target), *this);
}

Tensor Tensor::slice(Axis axis, int64_t start, int64_t stop, int64_t step) const {
  const Range range("slice", shape(), axis, start, stop, step);
  return range.count == size(axis) ? *this : call(Slice(range), *this);
}

Tensor Tensor::select(Axis axis, int64_t index) const {
  axis = resolve_axis("select", axis, shape());
  check(-size(axis) <= index && index < size(axis), "select: index {} is out of range for axis {} of shape {}",
        index, axis, shape());
  return slice(axis, index, index == -1 ? kEnd : index + 1).reshape(shape().erased(axis));
}

Tensor& Tensor::assign_slice(Axis axis, int64_t start, int64_t stop, const Tensor& value) & {
  const Range range("assign_slice", shape(), axis, start, stop, 1);
  const Shape target = shape().with(range.axis, range.count);
  check(broadcasts_to(value.shape(), target),
        "assign_slice: shape {} does not broadcast to the slice's shape {}", value.shape(), target);
  Tensor converted = value.to(device()).to(dtype());
  return update_value("assign_slice", [&](Tensor old_value) {
    return call(UpdateSlice(range, false), std::move(old_value), std::move(converted));
  });
}

}  // namespace cairn
