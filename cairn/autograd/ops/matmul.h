// Matrix products. Operands are floating and of one dtype, or autocast to one. Sums are taken in f32 or f64.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

class Parameter;

/// As NumPy's: batch axes broadcast, and a vector acts as a row on the left or a column on the right.
Tensor matmul(const Tensor& a, const Tensor& b);

/// How a layer's weight is stored. GPT-2's files have the transposed form.
enum class WeightLayout : uint8_t { out_in, in_out };

/// x [..., in] times the weight, plus the optional bias [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              WeightLayout layout = WeightLayout::out_in);
/// The same. Under `Autocast`, a sharded weight is gathered in 16 bits for it.
Tensor linear(const Tensor& x, const Parameter& weight, const Tensor& bias = {},
              WeightLayout layout = WeightLayout::out_in);

/// sum [rows, out] + linear(x [rows, in], weight [out, in]), in the dtype of `sum`. The product is added as it
/// is made, in the memory of a `sum` that is passed by `std::move`.
Tensor add_linear(Tensor sum, const Tensor& x, const Tensor& weight);

/// Einstein summation, such as "bhqd,bhkd->bhqk". It takes "..." and repeated letters, and without "->" keeps
/// the letters that appear once, in alphabetical order. Operands are contracted from left to right.
Tensor einsum(std::string_view equation, const Tensors& operands);

}  // namespace cairn
