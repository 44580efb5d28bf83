#include "cairn/autograd/ops/shaping.h"

#include <numeric>

#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/indexing.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

/// Room for a result whose axes lie in memory as those of all the `models` do. If they differ, it is
/// contiguous.
Array empty_like(std::span<const Array> models, const Shape& shape, DType dtype) {
  Array out = Array::empty(shape, dtype, models[0].device());
  const Layout layout = models[0].layout().packed(shape);
  if (layout == out.layout()) return out;
  const auto follows = [order = layout.memory_order()](const Array& x) {
    return x.layout().packed(x.shape()).permuted(order).is_contiguous();
  };
  return std::ranges::all_of(models, follows) ? out.view(layout) : out;
}

/// A base for the two ops that relate a tensor to its consecutive parts along an axis.
class Parts : public Op {
 public:
  Parts(int axis, std::vector<int64_t> sizes) : axis_(axis), sizes_(std::move(sizes)) {}

 protected:
  Arrays get_parts(const Array& joined) const {
    Arrays parts;
    parts.reserve(sizes_.size());
    int64_t start = 0;
    for (const int64_t size : sizes_)
      parts.push_back(joined.sliced(axis_, std::exchange(start, start + size), size));
    return parts;
  }

  int axis_;
  std::vector<int64_t> sizes_;
};

class SplitAlong final : public Parts {
 public:
  using Parts::Parts;
  std::string_view name() const override { return "split"; }
  int64_t flops(std::span<const Array> /*inputs*/) const override { return 0; }
  Arrays forward(std::span<Array> inputs) const override { return get_parts(inputs[0]); }

  Tensors backward(Backward& context) const override {
    Tensors parts;
    for (int i = 0; i < std::ssize(sizes_); ++i) parts.push_back(context.grad(i));
    if (const Array joined = context.recording() ? Array() : joined_already(parts); joined.defined())
      return {Tensor(joined)};
    return {cat(std::move(parts), axis_)};
  }

 private:
  /// What `cat` would give, if the parts are slices of just such an array.
  Array joined_already(const Tensors& parts) const {
    const Array& first = parts[0].array();
    const Shape shape = first.shape().with(axis_, std::reduce(sizes_.begin(), sizes_.end()));
    if (shape.product() != first.storage()->count()) return {};
    Array joined = first.view(Layout::contiguous(shape));
    const auto same = [](const Array& slice, const Tensor& part) {
      const Array& x = part.array();
      bool equal = x.storage() == slice.storage() && x.layout().offset == slice.layout().offset;
      for (int axis = 0; axis < x.dim(); ++axis)
        equal = equal && (x.size(axis) == 1 || x.strides()[axis] == slice.strides()[axis]);
      return equal;
    };
    return std::ranges::equal(get_parts(joined), parts, same) ? joined : Array();
  }
};

class Cat final : public Parts {
 public:
  Cat(int axis, std::vector<int64_t> sizes, const Shape& shape, DType dtype)
      : Parts(axis, std::move(sizes)), shape_(shape), dtype_(dtype) {}
  std::string_view name() const override { return "cat"; }
  int64_t flops(std::span<const Array> /*inputs*/) const override { return shape_.product(); }

  Arrays forward(std::span<Array> inputs) const override {
    const Array out = empty_like(inputs, shape_, dtype_);
    const Arrays parts = get_parts(out);
    for (size_t i = 0; i < parts.size(); ++i) backend(out.device()).copy(inputs[i], parts[i]);
    return {out};
  }

  Tensors backward(Backward& context) const override { return split_with_sizes(context.grad(), sizes_, axis_); }

 private:
  Shape shape_;
  DType dtype_;
};

class Flip final : public Op {
 public:
  explicit Flip(const Dims& axes) : axes_(axes) {}
  std::string_view name() const override { return "flip"; }

  Arrays forward(std::span<Array> inputs) const override {
    Array x = inputs[0];
    for (const int64_t value : axes_) {
      const auto axis = static_cast<int>(value);
      x = x.sliced(axis, x.size(axis) - 1, x.size(axis), -1);
    }
    const Array out = empty_like(inputs, x.shape(), x.dtype());
    backend(x.device()).copy(x, out);  // Only this kernel takes negative strides.
    return {out};
  }

  Tensors backward(Backward& context) const override { return {call(*this, context.grad())}; }

 private:
  Dims axes_;
};

/// Puts a border of `before[axis]` and `after[axis]` elements around a tensor.
class Pad final : public Op {
 public:
  Pad(const Dims& before, const Dims& after, const PadOptions& options)
      : before_(before), after_(after), options_(options) {}
  std::string_view name() const override { return "pad"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array& x = inputs[0];
    Shape shape = x.shape();
    for (int axis = 0; axis < x.dim(); ++axis) shape[axis] += before_[axis] + after_[axis];
    check_shape(name(), shape);
    const Array out = empty_like(inputs, shape, x.dtype());
    // The part that is done grows by one axis at a time, so corners come from the borders before them.
    const auto done = [&](int padded_axis_count) {
      Array part = out;
      for (int axis = padded_axis_count; axis < x.dim(); ++axis)
        part = part.sliced(axis, before_[axis], x.size(axis));
      return part;
    };
    backend(x.device()).copy(x, done(0));
    for (int axis = 0; axis < x.dim(); ++axis) {
      const int64_t first = before_[axis], last = first + x.size(axis) - 1;
      if (first > 0) fill_border(done(axis + 1), axis, first, -1, first);
      if (after_[axis] > 0) fill_border(done(axis + 1), axis, last, 1, after_[axis]);
    }
    return {out};
  }

  Tensors backward(Backward& context) const override {
    const Shape& shape = context.shape(0);
    Tensor g = std::move(context.grad());
    for (int axis = 0; axis < shape.size(); ++axis) {
      const int64_t first = before_[axis], size = shape[axis], after = after_[axis];
      const Tensor head = g.slice(axis, 0, first), tail = g.slice(axis, first + size);
      g = g.slice(axis, first, first + size);
      const auto add = [&](int64_t start, const Tensor& part) {
        const int64_t stop = start + part.size(axis);
        const Tensor total = g.slice(axis, start, stop) + part;
        g.assign_slice(axis, start, stop, total);
      };
      const bool reflects = options_.mode == PadMode::reflect;
      if (options_.mode == PadMode::constant) continue;
      if (first > 0) reflects ? add(1, flip(head, axis)) : add(0, head.sum(axis, true));
      if (after > 0) reflects ? add(size - 1 - after, flip(tail, axis)) : add(size - 1, tail.sum(axis, true));
    }
    return {g};
  }

 private:
  /// Fills the `count` slices beyond `edge`, in the direction `outward`.
  void fill_border(const Array& x, int axis, int64_t edge, int64_t outward, int64_t count) const {
    const Array border = x.sliced(axis, outward < 0 ? 0 : edge + 1, count);
    if (options_.mode == PadMode::constant) return fill(border, options_.value);
    const Array source = options_.mode == PadMode::reflect
                             ? x.sliced(axis, outward < 0 ? edge + count : edge - 1, count, -1)
                             : x.sliced(axis, edge, 1).expanded(border.shape());
    backend(x.device()).copy(source, border);
  }

  Dims before_, after_;
  PadOptions options_;
};

/// The columns, and for each row the column at which `diagonal` crosses it.
std::pair<Tensor, Tensor> columns_and_diagonal(std::string_view op, const Tensor& x, int64_t diagonal) {
  check(x.dim() >= 2, "{}: the tensor needs two axes, but its shape is {}", op, x.shape());
  diagonal = std::clamp(diagonal, -x.size(-2), x.size(-1));
  const TensorOptions options{.device = x.device()};
  return {arange(x.size(-1), options), arange(diagonal, diagonal + x.size(-2), 1, options).unsqueeze(1)};
}

}  // namespace

Tensors split_with_sizes(const Tensor& x, const std::vector<int64_t>& sizes, Axis axis) {
  axis = resolve_axis("split", axis, x.shape());
  int64_t total = 0;
  for (const int64_t size : sizes) {
    check(0 <= size && size <= x.size(axis), "split: size {} does not fit axis {} of shape {}", size, axis,
          x.shape());
    total += size;
  }
  check(total == x.size(axis), "split: the sizes add up to {}, not to axis {} of shape {}", total, axis,
        x.shape());
  return dispatch(std::make_shared<SplitAlong>(axis, sizes), {x});
}

Tensors split(const Tensor& x, int64_t size, Axis axis) {
  check(size > 0, "split: the size must be positive, not {}", size);
  const int64_t total = x.shape()[resolve_axis("split", axis, x.shape())];
  std::vector<int64_t> sizes(total / size, size);
  if (total % size != 0 || total == 0) sizes.push_back(total % size);
  return split_with_sizes(x, sizes, axis);
}

Tensors chunk(const Tensor& x, int64_t count, Axis axis) {
  check(count > 0, "chunk: the count must be positive, not {}", count);
  const int64_t total = x.shape()[resolve_axis("chunk", axis, x.shape())];
  if (total == 0) return split_with_sizes(x, std::vector<int64_t>(count), axis);
  return split(x, ceil_div(total, std::min(count, total)), axis);
}

Tensors unbind(const Tensor& x, Axis axis) {
  axis = resolve_axis("unbind", axis, x.shape());
  Tensors parts = split_with_sizes(x, std::vector<int64_t>(x.size(axis), 1), axis);
  for (Tensor& part : parts) part = part.squeeze(axis);
  return parts;
}

Tensor cat(Tensors parts, Axis axis) {
  check(!parts.empty(), "cat: there are no tensors to join");
  axis = resolve_axis("cat", axis, parts[0].shape());
  Shape shape = parts[0].shape().with(axis, 0);
  DType dtype = parts[0].dtype();
  std::vector<int64_t> sizes;
  for (const Tensor& part : parts) {
    check(part.dim() == shape.size() && part.shape().with(axis, shape[axis]) == shape,
          "cat: shapes {} and {} may differ only on axis {}", parts[0].shape(), part.shape(), axis);
    sizes.push_back(part.size(axis));
    shape[axis] += sizes.back();
    dtype = promote(dtype, part.dtype());
  }
  return dispatch(std::make_shared<Cat>(axis, std::move(sizes), shape, dtype), std::move(parts))[0];
}

Tensor stack(Tensors parts, Axis axis) {
  check(!parts.empty(), "stack: there are no tensors to join");
  const Shape shape = parts[0].shape();
  check(-shape.size() - 1 <= axis && axis <= shape.size(), "stack: axis {} is out of range for shape {}", axis,
        shape);
  for (Tensor& part : parts) {
    check(part.shape() == shape, "stack: shapes differ: {} and {}", shape, part.shape());
    part = part.unsqueeze(axis);
  }
  return cat(std::move(parts), axis);
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, const PadOptions& options) {
  check(amounts.size() % 2 == 0 && std::ssize(amounts) / 2 <= x.dim(),
        "pad: {} amounts are not a pair for each of the last axes of shape {}", amounts.size(), x.shape());
  constexpr int64_t kMaxPadding = int64_t{1} << 60;
  Dims before = Dims::filled(x.dim(), 0), after = before;
  for (int i = 0, axis = x.dim() - 1; i < std::ssize(amounts); i += 2, --axis) {
    const int64_t size = x.size(axis), max_amount = std::max(amounts[i], amounts[i + 1]);
    check(max_amount <= kMaxPadding, "pad: the amount {} is more than 2^60", max_amount);
    check(std::min(amounts[i], amounts[i + 1]) >= -size && amounts[i] + amounts[i + 1] >= -size,
          "pad: amounts {} and {} crop more than axis {} of shape {} has", amounts[i], amounts[i + 1], axis,
          x.shape());
    const bool reflects = options.mode == PadMode::reflect;
    check(options.mode == PadMode::constant || max_amount <= 0 || size > (reflects ? max_amount : 0),
          "pad: axis {} of shape {} is too short to {} by {} and {}", axis, x.shape(),
          reflects ? "reflect" : "replicate", amounts[i], amounts[i + 1]);
    before[axis] = std::max<int64_t>(amounts[i], 0);
    after[axis] = std::max<int64_t>(amounts[i + 1], 0);
  }
  Tensor result = x;
  if (std::ranges::any_of(amounts, [](int64_t amount) { return amount > 0; })) {
    if (!is_floating(x.dtype())) (void)full({}, options.value, {x.dtype()});  // Checks that the value fits.
    result = call(Pad(before, after, options), x);
  }
  for (int i = 0, axis = x.dim() - 1; i < std::ssize(amounts); i += 2, --axis) {
    result = result.slice(axis, std::max<int64_t>(-amounts[i], 0),
                          result.size(axis) + std::min<int64_t>(amounts[i + 1], 0));
  }
  return result;
}

Tensor flip(const Tensor& x, const Axes& axes) { return call(Flip(resolve_axes("flip", axes, x.shape())), x); }

Tensor roll(const Tensor& x, int64_t shift, Axis axis) {
  const int64_t size = x.size(resolve_axis("roll", axis, x.shape()));
  if (size == 0 || shift % size == 0) return x;
  return cat({x.slice(axis, -(shift % size)), x.slice(axis, 0, -(shift % size))}, axis);
}

Tensor repeat_interleave(const Tensor& x, int64_t count, Axis axis) {
  axis = resolve_axis("repeat_interleave", axis, x.shape());
  check(count >= 0, "repeat_interleave: the count must not be negative, but is {}", count);
  return x.unsqueeze(axis + 1).expand(x.shape().inserted(axis + 1, count)).flatten(axis, axis + 1);
}

Tensor tril(const Tensor& x, int64_t diagonal) {
  const auto [column, edge] = columns_and_diagonal("tril", x, diagonal);
  return where(column <= edge, x, false);
}

Tensor triu(const Tensor& x, int64_t diagonal) {
  const auto [column, edge] = columns_and_diagonal("triu", x, diagonal);
  return where(column >= edge, x, false);
}

}  // namespace cairn
