// Turns `Backend::gemm` into calls of a column-major library such as cuBLASLt. It needs no CUDA header.
#pragma once

#include <compare>

#include "cairn/tensor/array.h"

namespace cairn::cuda {

/// What tensor cores need of addresses and of the lengths of rows, in bytes. No greater alignment is ever
/// claimed: that would let the allocator's choice of address choose the algorithm, and a replay would differ.
inline constexpr int64_t kVectorBytes = 16;

/// A batch of column-major matrices as they are stored. Strides count elements.
struct MatrixLayout {
  int64_t rows = 0, columns = 0;
  int64_t leading = 0;       ///< From one column to the next: at least `rows`.
  int64_t batch_stride = 0;  ///< Zero repeats one matrix.
  bool transposed = false;   ///< The product reads its transpose.
  int64_t alignment = 0;     ///< In bytes, of the start of every column.

  auto operator<=>(const MatrixLayout&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// All that the choice of an algorithm for c = op(a) op(b) depends on.
struct GemmProblem {
  DType input{}, output{};
  MatrixLayout a{}, b{}, c{};
  int64_t batch = 1;
  bool has_bias = false;

  auto operator<=>(const GemmProblem&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct GemmCall {
  GemmProblem problem{};
  const std::byte *a = nullptr, *b = nullptr;
  const std::byte* bias = nullptr;  ///< One element of the output's dtype per row of c: packed and aligned.
  std::byte* c = nullptr;
  bool accumulate = false;
};

class GemmLibrary {
 public:
  static constexpr int64_t kMaxBatch = 32768;

  virtual ~GemmLibrary() = default;
  virtual bool supports(const GemmProblem& problem) = 0;
  virtual void run(const GemmCall& call) = 0;
};

/// `Backend::gemm`. Operands that the library cannot read in place are copied. Those of a 16-bit product with
/// at least `min_padded` multiplications per matrix are padded with zeros where that brings in the tensor
/// cores.
void gemm(GemmLibrary& library, const Array& a, const Array& b, const Array& bias, bool accumulate,
          const Array& out, int64_t min_padded = int64_t{1} << 27);

/// The largest power of two, up to `kVectorBytes`, that divides the address of the first element.
int64_t address_alignment(const Array& x);

}  // namespace cairn::cuda
