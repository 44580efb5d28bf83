// The product of one row and a matrix, which is all that generating text does. It is bound by the speed of
// memory, so it reads the matrix once, as it lies.
#pragma once

#include "cairn/tensor/array.h"

namespace cairn::cpu {

/// Whether `gemv` takes these operands of `Backend::gemm`.
bool supports_gemv(const Array& a, const Array& b);
void gemv(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out);

}  // namespace cairn::cpu
