#include "cairn/autograd/ops/convolution.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/detail/channels_last.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/spatial.h"

namespace cairn {
namespace {

/// Of x, the weight and y.
template <class T>
using ByRole = std::array<T, 3>;

/// A sequence is an image of height 1. Its weight is not reshaped by an op, which would round the gradient of
/// one that was gathered in 16 bits.
Shape with_height(const Shape& weight) { return weight.size() == 3 ? weight.inserted(2, 1) : weight; }

/// Computes one of a convolution's three arrays from the other two, which are its first inputs, in order. An
/// optional third is a bias [O, 1, 1] or a running sum. The sum of y times the convolution is linear in all
/// three and each result is a derivative of it, so the derivatives of this op are this op again.
class Convolve final : public Op {
 public:
  static Tensor apply(ConvRole result, const ConvGeometry& geometry, const ByRole<Shape>& shapes,
                      const ByRole<Tensor>& operands, DType dtype, Tensor addend = {}) {
    const Convolve op(result, geometry, shapes, dtype);
    const Tensor &a = operands[op.get_role(0)], &b = operands[op.get_role(1)];
    return addend.defined() ? call(op, a, b, std::move(addend)) : call(op, a, b);
  }

  std::string_view name() const override {
    constexpr std::array kNames{"conv_transpose", "conv_weight_grad", "conv"};
    return kNames.at(result_);
  }
  CostClass cost_class() const override { return CostClass::convolution; }

  int64_t flops(std::span<const Array> /*inputs*/) const override {
    return 2 * shapes_[2].product() * shapes_[1].erased(0).product();
  }

  Arrays forward(std::span<Array> inputs) const override {
    const Device device = inputs[0].device();
    const bool is_weight = result_ == 1,
               accumulate = inputs.size() > 2 && inputs[2].dim() == shapes_[result_].size();
    ByRole<Array> arrays;
    for (const int i : {0, 1})
      arrays[get_role(i)] = get_role(i) == 1 ? inputs[i].contiguous() : channels_last(inputs[i]);
    Array& out = arrays[result_];
    if (accumulate) {
      out = is_weight ? std::move(inputs[2]) : channels_last_view(std::exchange(inputs[2], {}));
      out = std::move(out).writable();
    } else {
      out = is_weight ? Array::empty(shapes_[1], dtype_, device)
                      : empty_channels_last(shapes_[result_], dtype_, device);
    }
    const Array bias =
        inputs.size() > 2 && !accumulate ? inputs[2].reshaped({inputs[2].numel()}).contiguous() : Array();
    if (std::all_of(arrays.begin(), arrays.end(), [](const Array& array) { return array.numel() > 0; })) {
      backend(device).convolve({static_cast<ConvRole>(result_), geometry_, arrays[0],
                                arrays[1].reshaped(with_height(shapes_[1])), arrays[2], bias, accumulate});
    } else if (bias.defined()) {
      backend(device).copy(bias.expanded(out.shape()), out);
    } else if (!accumulate) {
      fill(out, 0);
    }
    return {is_weight ? out : channels_first(out)};
  }

  void save(Saver& saver) const override {
    if (saver.needs(0)) saver.input(1);
    if (saver.needs(1)) saver.input(0);
  }

  Tensors backward(Backward& context) const override {
    Tensors gradients(context.input_count());
    if (context.needs(2)) gradients[2] = context.grad();
    for (const int i : {1, 0}) {
      if (!context.needs(i)) continue;
      ByRole<Tensor> operands;
      operands[get_role(1 - i)] = std::move(context.input(1 - i));
      const DType operand_dtype = operands[get_role(1 - i)].dtype();
      operands[result_] = context.grad().to(operand_dtype);
      const DType dtype = get_role(i) == 1 ? compute_dtype(operand_dtype) : operand_dtype;
      gradients[i] = apply(static_cast<ConvRole>(get_role(i)), geometry_, shapes_, operands, dtype,
                           dtype == context.grad_dtype(i) ? context.take_sum(i) : Tensor());
    }
    return gradients;
  }

 private:
  Convolve(ConvRole result, const ConvGeometry& geometry, const ByRole<Shape>& shapes, DType dtype)
      : result_(static_cast<int>(result)), geometry_(geometry), shapes_(shapes), dtype_(dtype) {}

  int get_role(int input) const { return input < result_ ? input : input + 1; }

  int result_;
  ConvGeometry geometry_;
  ByRole<Shape> shapes_;
  DType dtype_;
};

Size2 get_kernel_size(const Tensor& weight) { return {with_height(weight.shape())[2], weight.size(-1)}; }

/// Checks all but the sizes of the images.
ConvGeometry checked_geometry(std::string_view op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                              const ConvOptions& options, bool transposed) {
  const auto pair = [&](std::string_view name, Size2 size, int64_t min_value) {
    check(std::min(size.h, size.w) >= min_value && std::max(size.h, size.w) <= kMaxPixels,
          "{}: the {} must be from {} to 2^30, not {}", op, name, min_value, size);
    return std::array{size.h, size.w};
  };
  const int64_t groups = options.groups;
  check(weight.dim() == 4 || op == "conv1d", "{}: the weight must have four axes, not shape {}", op,
        weight.shape());
  pair("kernel's size", get_kernel_size(weight), 1);
  check(groups > 0 && groups <= kMaxPixels && weight.size(0) % groups == 0,
        "{}: a weight of shape {} cannot be cut into {} groups", op, weight.shape(), groups);
  const int64_t inputs = transposed ? weight.size(0) : weight.size(1) * groups;
  const int64_t outputs = transposed ? weight.size(1) * groups : weight.size(0);
  check(x.size(1) == inputs,
        "{}: an input of shape {} has {} channels, but a weight of shape {} in {} takes {}", op, x.shape(),
        x.size(1), weight.shape(), groups == 1 ? "one group" : fmt::format("{} groups", groups), inputs);
  check(!bias.defined() || bias.shape() == Shape{outputs}, "{}: a bias of shape {} does not fit {} channels",
        op, bias.defined() ? bias.shape() : Shape(), outputs);
  for (const Tensor& other : {weight, bias}) {
    if (!other.defined()) continue;
    check(autocast_dtype(x) == autocast_dtype(other),
          "{}: dtypes differ: {} and {}; convert one, or use Autocast", op, x.dtype(), other.dtype());
  }
  return {pair("stride", options.stride, 1), pair("padding", options.padding, 0),
          pair("dilation", options.dilation, 1), groups};
}

/// The pixels that a kernel spans along axis 0 or 1.
int64_t span(const Tensor& weight, const ConvGeometry& geometry, int axis) {
  return (get_kernel_size(weight)[axis] - 1) * geometry.dilation[axis] + 1;
}

Tensor per_channel(const Tensor& bias) { return bias.defined() ? bias.reshape({bias.numel(), 1, 1}) : bias; }

Tensor convolve(std::string_view op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                const ConvOptions& options) {
  const ConvGeometry geometry = checked_geometry(op, x, weight, bias, options, false);
  Shape y = x.shape().with(1, weight.size(0));
  for (const int axis : {0, 1}) {
    const int64_t available_bytes =
        x.size(axis + 2) + 2 * geometry.padding[axis] - span(weight, geometry, axis);
    check(available_bytes >= 0,
          "{}: an input of shape {} with padding {} is smaller than a kernel of {} with dilation {}", op,
          x.shape(), options.padding, get_kernel_size(weight), options.dilation);
    y[axis + 2] = available_bytes / geometry.stride[axis] + 1;
  }
  return Convolve::apply(ConvRole::y, geometry, {x.shape(), weight.shape(), y}, {autocast(x), autocast(weight)},
                         autocast_dtype(x), per_channel(bias));
}

}  // namespace

std::string to_string(const Size2& size) {
  return size.h == size.w ? std::to_string(size.h) : fmt::format("{}x{}", size.h, size.w);
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options) {
  return on_batch("conv2d", x,
                  [&](const Tensor& images) { return convolve("conv2d", images, weight, bias, options); });
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options) {
  check((x.dim() == 2 || x.dim() == 3) && weight.dim() == 3,
        "conv1d: shapes {} and {} are not [N, C, L] or [C, L], and [out, C / groups, length]", x.shape(),
        weight.shape());
  const ConvOptions flat{{1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups};
  const auto op = [&](const Tensor& rows) { return convolve("conv1d", rows, weight, bias, flat); };
  return on_batch("conv1d", x.unsqueeze(-2), op).squeeze(-2);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeOptions& options) {
  constexpr std::string_view kOp = "conv_transpose2d";
  return on_batch(kOp, x, [&](const Tensor& images) {
    const ConvGeometry geometry = checked_geometry(
        kOp, images, weight, bias, {options.stride, options.padding, options.dilation, options.groups}, true);
    Shape shape = images.shape().with(1, weight.size(1) * options.groups);
    for (const int axis : {0, 1}) {
      const int64_t extra = options.output_padding[axis], size = images.size(axis + 2);
      check(0 <= extra && extra < std::max(geometry.stride[axis], geometry.dilation[axis]),
            "{}: the output padding {} must be from 0 to below the stride {} or the dilation {}", kOp,
            options.output_padding, options.stride, options.dilation);
      check(size > 0 && size <= kMaxPixels, "{}: the sides of shape {} must be from 1 to 2^30", kOp, x.shape());
      shape[axis + 2] = (size - 1) * geometry.stride[axis] - 2 * geometry.padding[axis] +
                        span(weight, geometry, axis) + extra;
      check(shape[axis + 2] > 0, "{}: padding {} leaves nothing of an input of shape {}", kOp, options.padding,
            x.shape());
    }
    // An output padding of a whole stride or more makes room for windows that the input has no pixel for.
    const int64_t rows = options.output_padding.h / options.stride.h;
    const int64_t columns = options.output_padding.w / options.stride.w;
    const Tensor y = autocast(rows + columns > 0 ? pad(images, {0, columns, 0, rows}) : images);
    Tensor result = Convolve::apply(ConvRole::x, geometry, {shape, weight.shape(), y.shape()},
                                    {Tensor(), autocast(weight), y}, y.dtype());
    return bias.defined() ? std::move(result) + autocast(per_channel(bias)) : result;
  });
}

}  // namespace cairn
