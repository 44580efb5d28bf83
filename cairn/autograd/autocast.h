#pragma once

#include "cairn/autograd/modes.h"
#include "cairn/autograd/tensor.h"

namespace cairn {

/// Mixed precision, with the op lists of PyTorch's CUDA autocast. Matrix products, convolutions and attention
/// run in bf16 or f16. Losses, sums, softmax, norms, exponentials, logarithms and powers return f32. Other ops
/// keep the dtype of their arguments. Parameters and their gradients stay as they are. `DType::f32` turns it
/// off.
///
/// Only the forward pass needs the scope. Backward and replay repeat the dtypes that forward chose.
class Autocast : public Override<std::optional<DType>> {
 public:
  [[nodiscard]] explicit Autocast(DType dtype);
};

/// The dtype in which a matrix product would take `x` now.
DType autocast_dtype(DType dtype);
inline DType autocast_dtype(const Tensor& x) { return autocast_dtype(x.dtype()); }

/// The result dtype of an op on the f32 list: f32 for a 16-bit `dtype` under `Autocast`, otherwise `dtype`.
DType autocast_result_dtype(DType dtype);

/// `x` in its `autocast_dtype`, as an argument for an op. The result shares the edge of `x`, so its gradient
/// arrives unrounded. The cast of a parameter is never saved for backward: it is recomputed.
Tensor autocast(const Tensor& x);

}  // namespace cairn
