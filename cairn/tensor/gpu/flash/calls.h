// Turns attention into launches of the fused kernels. It needs no CUDA header.
//
// The kernels' `lse` equals the tiled path's, so either path can differentiate what the other computed. Which
// one runs depends on shapes, dtypes and options alone, so a replay takes the path that its forward pass took.
#pragma once

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/gpu/flash/params.h"

namespace cairn::gpu::flash {

/// Runs the kernels: a GPU, or the emulation in the tests.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual bool supports(int head_width) = 0;
  virtual void launch(Pass pass, const Params& params) = 0;
};

// These do what `Backend`'s methods do and return true, or write nothing and return false.

bool compute_attention(Launcher& launcher, const AttentionSpec& spec, const AttentionInputs& in,
                       const AttentionOutputs& out);
bool compute_attention_backward(Launcher& launcher, const AttentionSpec& spec, const AttentionInputs& in,
                                const AttentionOutputs& out, const Array& grad,
                                const AttentionGradients& gradients);

}  // namespace cairn::gpu::flash
