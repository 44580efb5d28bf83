// The CPU's convolutions besides oneDNN's. Each `prefers` function returns whether the kernel after it supports
// the parameters and is faster than oneDNN on them.
#pragma once

#include <functional>

#include "cairn/tensor/detail/spatial.h"

namespace cairn::cpu {

/// `Backend::convolve` for 16-bit operands, by the f32 kernels on tiles of about 8 MiB.
void convolve_widened(const Convolution& params);

bool prefers_winograd(const Convolution& params);
void winograd(const Convolution& params);

bool prefers_weight_gradient_kernel(const Convolution& params);
void weight_gradient(const Convolution& params);

/// A thread's job: one block of a weight's gradient, summed over a range of pixels or tiles.
struct WeightBlock {
  /// Sets or adds to the gradient of output `o`, from channel `first` on, both within the block. The values of
  /// neighbouring taps are `tap_stride` apart.
  void write(int64_t o, int64_t first, int64_t count, const float* values, int64_t tap_stride) const;

  int64_t first_output, outputs, first_channel, channels;
  int64_t begin, end;  ///< Not empty.
  float* scratch;
  Array result;
  bool accumulate;
};

/// Cuts an f32 gradient into blocks of at most `outputs` by `channels`, and the sum over `terms` into parts if
/// there are too few blocks for the threads. Each call of `sum` gets `scratch` floats, and writes its whole
/// block.
void for_weight_blocks(const Convolution& params, int64_t outputs, int64_t channels, int64_t terms,
                       int64_t scratch, const std::function<void(const WeightBlock&)>& sum);

}  // namespace cairn::cpu
