#include "cairn/autograd/ops/matmul.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/detail/tiled.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/autograd/parameter.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

/// Inputs: a, b and an optional addend, which is a bias [N] or a running sum of the result's shape. Either
/// factor may be read transposed, so each derivative is one more such op, laid out like its operand.
class Matmul final : public Op {
 public:
  static Tensor apply(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b, DType dtype,
                      Tensor addend = {}) {
    const Matmul op(transpose_a, transpose_b, dtype);
    return addend.defined() ? call(op, a, b, std::move(addend)) : call(op, a, b);
  }

  std::string_view name() const override { return "matmul"; }
  CostClass cost_class() const override { return CostClass::matmul; }

  int64_t flops(std::span<const Array> inputs) const override {
    return 2 * inputs[0].numel() * inputs[1].size(transpose_b_ ? -2 : -1);
  }

  Arrays forward(std::span<Array> inputs) const override {
    const Array a = transpose_a_ ? inputs[0].transposed(-2, -1) : std::move(inputs[0]);
    const Array b = transpose_b_ ? inputs[1].transposed(-2, -1) : std::move(inputs[1]);
    Array addend = inputs.size() > 2 ? std::move(inputs[2]) : Array();
    const bool accumulate = addend.defined() && addend.dim() > 1;
    Arrays out;
    out.push_back(accumulate ? std::exchange(addend, {}).writable()
                             : Array::empty(a.shape().with(-1, b.size(-1)), dtype_, a.device()));
    backend(a.device()).gemm(a, b, addend, accumulate, out[0]);
    return out;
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
      const Tensor other = std::move(context.input(1 - i));
      const Tensor g = context.grad().to(other.dtype());
      // Where the gradient is summed in a dtype that the GEMM can write, it adds straight into that sum.
      const DType dtype =
          context.grad_dtype(i) == compute_dtype(other.dtype()) ? context.grad_dtype(i) : other.dtype();
      Tensor sum = dtype == context.grad_dtype(i) ? context.take_sum(i) : Tensor();
      if (i == 0) {
        gradients[0] = transpose_a_ ? apply(other, transpose_b_, g, true, dtype, std::move(sum))
                                    : apply(g, false, other, !transpose_b_, dtype, std::move(sum));
      } else {
        gradients[1] = transpose_b_ ? apply(g, true, other, transpose_a_, dtype, std::move(sum))
                                    : apply(other, !transpose_a_, g, false, dtype, std::move(sum));
      }
    }
    return gradients;
  }

 private:
  Matmul(bool transpose_a, bool transpose_b, DType dtype)
      : transpose_a_(transpose_a), transpose_b_(transpose_b), dtype_(dtype) {}

  bool transpose_a_;
  bool transpose_b_;
  DType dtype_;
};

void check_dtypes(std::string_view op, const Tensor& a, const Tensor& b) {
  check(is_floating(a.dtype()) && is_floating(b.dtype()), "{}: operands must be floating, not {} and {}", op,
        a.dtype(), b.dtype());
  check(autocast_dtype(a) == autocast_dtype(b), "{}: dtypes differ: {} and {}; convert one, or use Autocast",
        op, a.dtype(), b.dtype());
}

/// x [..., K] times one matrix, as a single GEMM over all rows.
Tensor rows_times(const Tensor& x, const Tensor& matrix, bool transposed, const Tensor& bias) {
  const Tensor rows = autocast(x.reshape({x.shape().erased(-1).product(), x.size(-1)}));
  const Tensor product = Matmul::apply(rows, false, autocast(matrix), transposed, rows.dtype(), bias);
  return product.reshape(x.shape().with(-1, product.size(1)));
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) {
  check(a.dim() > 0 && b.dim() > 0, "matmul: operands need at least one axis: {} x {}", a.shape(), b.shape());
  check(a.size(-1) == b.size(b.dim() == 1 ? 0 : -2), "matmul: inner dimensions differ: {} x {}", a.shape(),
        b.shape());
  check_dtypes("matmul", a, b);
  if (b.dim() == 1) return rows_times(a, b.unsqueeze(0), true, {}).squeeze(-1);
  if (b.dim() == 2) return rows_times(a, b, false, {});
  if (a.dim() == 1) return matmul(a.unsqueeze(0), b).squeeze(-2);

  const Shape batch =
      broadcast_shapes("matmul: batch axes", a.shape().range(0, a.dim() - 2), b.shape().range(0, b.dim() - 2));
  const auto expanded = [&](const Tensor& x) {
    return autocast(x).expand(batch.inserted(batch.size(), x.size(-1)).inserted(batch.size(), x.size(-2)));
  };
  const Tensor left = expanded(a);
  return Matmul::apply(left, false, expanded(b), false, left.dtype());
}

Tensor add_linear(Tensor sum, const Tensor& x, const Tensor& weight) {
  check(x.dim() == 2 && weight.dim() == 2 && x.size(1) == weight.size(1) &&
            sum.shape() == Shape{x.size(0), weight.size(0)},
        "add_linear: shapes {}, {} and {} are not [rows, out], [rows, in] and [out, in]", sum.shape(),
        x.shape(), weight.shape());
  check_dtypes("add_linear", x, weight);
  const Tensor rows = autocast(x);
  const DType dtype = sum.dtype();
  check(dtype == rows.dtype() || dtype == compute_dtype(rows.dtype()),
        "add_linear: a product in {} cannot be added to {}", rows.dtype(), dtype);
  return Matmul::apply(rows, false, autocast(weight), true, dtype, std::move(sum));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, WeightLayout layout) {
  const bool transposed = layout == WeightLayout::out_in;
  check(weight.dim() == 2 && x.dim() > 0 && x.size(-1) == weight.size(transposed ? 1 : 0),
        "linear: an input of shape {} does not fit a weight of shape {}", x.shape(), weight.shape());
  check_dtypes("linear", x, weight);
  if (bias.defined()) {
    check(bias.shape() == Shape{weight.size(transposed ? 0 : 1)},
          "linear: a bias of shape {} does not fit a weight of shape {}", bias.shape(), weight.shape());
    check_dtypes("linear", x, bias);
  }
  return rows_times(x, weight, transposed, bias);
}

Tensor linear(const Tensor& x, const Parameter& weight, const Tensor& bias, WeightLayout layout) {
  // An output layer that computes no gradient runs tile by tile, so generating needs no memory for all of it.
  constexpr int64_t kMinOutputsPerInput = 8;
  const bool is_differentiable = grad_enabled() && (x.requires_grad() || weight.requires_grad() ||
                                                    (bias.defined() && bias.requires_grad()));
  const Shape& shape = weight.shape();
  const RowTiling tiling(shape, weight.device());
  if (is_differentiable || tiling.count() == 1 || layout != WeightLayout::out_in || shape.size() != 2 ||
      shape[0] < kMinOutputsPerInput * shape[1] || x.dim() == 0 || x.size(-1) != shape[1] ||
      (bias.defined() && bias.shape() != Shape{shape[0]})) {
    return linear(x, weight.read_for_product(), bias, layout);
  }
  const NoGrad no_grad;
  const Tensor table = read_table(weight, /*for_product=*/true);
  Tensors columns;
  for (int64_t tile = 0; tile < tiling.count(); ++tile) {
    columns.push_back(linear(x, Tensor(pin_tile(table.array(), tile)),
                             bias.defined() ? Tensor(tiling.slice(bias.array(), tile)) : Tensor()));
  }
  return cat(std::move(columns), -1);
}

}  // namespace cairn
