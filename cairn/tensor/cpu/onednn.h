// All use of oneDNN. Its functions exist only if `kAvailable`.
#pragma once

#include "cairn/tensor/detail/spatial.h"

namespace cairn::cpu::onednn {

#ifdef CAIRN_HAS_ONEDNN
inline constexpr bool kAvailable = true;
#else
inline constexpr bool kAvailable = false;
#endif

std::string version();

/// Whether this machine multiplies `dtype` in hardware. Emulation is slower than converting to f32.
bool is_fast(DType dtype);

/// `Backend::gemm` for dense matrices, or batches of them along one axis, each row- or column-major, with an
/// f32 bias.
void gemm(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out);

/// out = a b, or out += a b, for f32 matrices with a leading dimension: `a` and `b` row- or column-major, `out`
/// row-major. It generates no code for a new shape.
void sgemm(const Array& a, const Array& b, bool accumulate, const Array& out);

/// `Backend::convolve` in f32 or bf16, without accumulation. A bias and a weight's gradient are f32.
void convolve(const Convolution& params);

}  // namespace cairn::cpu::onednn
