// What passes between the host and the fused attention kernels. It needs no CUDA header.
#pragma once

#include <array>
#include <cstddef>

#include "cairn/tensor/detail/attention_band.h"
#include "cairn/tensor/gpu/pack.h"

namespace cairn::gpu::flash {

/// Elements that one instruction copies: 16 bytes.
inline constexpr int kVectorElements = 8;
inline constexpr int kMaxHeadWidth = 128;
/// A multiple of every tile size. The row statistics of each head are padded to it.
inline constexpr int kMaxTileRows = 128;

/// Backward is two kernels, so that no sum is shared between blocks and results repeat exactly.
enum class Pass : uint8_t { forward, query_gradient, key_value_gradient };

/// A 16-bit [B, H, T, width] array whose rows are aligned vectors.
struct HeadOperand {
  constexpr std::byte* find_row(int64_t batch_index, int64_t head, int64_t row) const {
    return data + batch_index * strides[0] + head * strides[1] + row * strides[2];
  }

  std::byte* data = nullptr;
  std::array<int64_t, 3> strides{};  ///< In bytes.
  int width = 0;
};

/// An optional [B, H, Tq, Tk] array.
struct ScoreOperand {
  const std::byte* data = nullptr;
  std::array<int64_t, 4> strides{};  ///< In bytes.
};

struct Params {
  DType dtype = DType::bf16;
  int batch_size = 0, head_count = 0, group_size = 1;  ///< `group_size` query heads share a key head.
  /// How many heads of the grid, counted through the batch, are scheduled together and share the L2 cache.
  int section_head_count = 1;
  AttentionBand band;
  float scale = 1;  ///< Positive.

  HeadOperand q, k, v, out, out_grad, q_grad, k_grad, v_grad;
  ScoreOperand mask, bias;
  bool is_bias_f32 = false;  ///< Otherwise the bias has `dtype`.
  float* lse = nullptr;      ///< [B, H, Tq]
  /// [B, H, 2, padded Tq], from `Pass::query_gradient` to `Pass::key_value_gradient`: each query's exponent
  /// shift, and the dot product of its output and that output's gradient.
  float* statistics = nullptr;

  uint32_t dropout_threshold = 0;  ///< A weight is dropped if its Philox word is less. Zero disables dropout.
  float dropout_gain = 1;
  RandomKey dropout_key;
  RandomPartition head_partition;
};

/// Queues one pass on a `cudaStream_t` of the current device, and returns a `cudaError_t`. Only a build with
/// CUDA defines these two.
int launch_on_cuda(Pass pass, const Params& params, void* stream);
/// Whether the current device can run all three passes for heads of this width.
bool can_run_on_cuda(int head_width);

}  // namespace cairn::gpu::flash
