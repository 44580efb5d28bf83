// Matrix products of 16-bit operands that the processor cannot multiply directly, in bounded workspace.
#pragma once

#include "cairn/tensor/array.h"

namespace cairn::cpu {

/// `Backend::gemm` for two-dimensional, non-empty operands of any strides. Converts them to f32 one panel at a
/// time, sums in f32 and rounds once. The panel sizes depend on shapes alone, and total less than 8 MiB.
void gemm_by_panels(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out);

}  // namespace cairn::cpu
