// Turns attention into calls of a flash-attention library such as cuDNN. It needs no CUDA header.
//
// The library gets no mask, bias or dropout, and no query that sees no key. Its `lse` is then the tiled path's,
// a natural logarithm of scaled scores, so either path can differentiate what the other computed. Which one
// runs depends on shapes and strides alone, so a replay goes the way that its forward went.
#pragma once

#include <array>
#include <compare>

#include "cairn/tensor/detail/backend.h"

namespace cairn::cuda {

/// The tensors of a call. Forward has the first five.
enum FlashSlot : int { kQ, kK, kV, kOut, kLse, kOutGrad, kQGrad, kKGrad, kVGrad, kFlashSlots };

/// [B, H, T, D], or [B, H, T, 1] for `lse`, which is contiguous f32. Other tensors have adjacent elements along
/// D, and positive strides of whole vectors elsewhere.
struct FlashLayout {
  std::array<int64_t, 4> shape{}, strides{};

  auto operator<=>(const FlashLayout&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// The corner of the scores through which the edge of a causal mask runs.
enum class Diagonal : uint8_t { none, top_left, bottom_right };

/// All that a graph depends on.
struct FlashProblem {
  bool backward = false;
  DType dtype{};
  Diagonal diagonal{};
  float scale = 1;
  std::array<FlashLayout, kFlashSlots> tensors{};

  auto operator<=>(const FlashProblem&) const = default;  // NOLINT(modernize-use-nullptr)
};

class FlashLibrary {
 public:
  virtual ~FlashLibrary() = default;
  virtual bool supports(const FlashProblem& problem) = 0;
  /// The addresses are aligned to vectors.
  virtual void run(const FlashProblem& problem, const std::array<std::byte*, kFlashSlots>& addresses) = 0;
};

// These do what `Backend`'s methods do and return true, or leave the work to Cairn's own kernels.

bool flash_attention(FlashLibrary& library, const AttentionSpec& spec, const AttentionInputs& in,
                     const AttentionOutputs& out);
/// cuDNN's deterministic backward keeps 2 bytes per score, so it gets a few examples or heads at a time: as
/// many as have at most `max_scores` between them.
bool flash_attention_backward(FlashLibrary& library, const AttentionSpec& spec, const AttentionInputs& in,
                              const AttentionOutputs& out, const Array& grad,
                              const AttentionGradients& gradients, int64_t max_scores = int64_t{1} << 28);

}  // namespace cairn::cuda
