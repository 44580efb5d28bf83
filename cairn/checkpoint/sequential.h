// Checkpointing a sequence of n layers in segments. With about sqrt(n) of them, the peak grows as sqrt(n) too.
#pragma once

#include "cairn/checkpoint/policy.h"
#include "cairn/nn/containers.h"

namespace cairn {

struct SegmentOptions {
  int64_t segments = 0;  ///< At most n. 0 stands for the square root of n, rounded up.
  CheckpointOptions checkpoint{};
};

/// Runs `x = layer(i, x)` for each i below `count`. Each segment is a region, except the last, which backward
/// needs at once. Their lengths differ by one at most, and the longer ones come first.
Tensor checkpoint_sequential(int64_t count, const std::function<Tensor(int64_t, Tensor)>& layer, Tensor x,
                             const SegmentOptions& options = {});

/// Replaces `layers(x)`.
Tensor checkpoint_sequential(nn::Sequential& layers, Tensor x, const SegmentOptions& options = {});

/// Replaces `for (Block& block : blocks) x = block(x, args...);`.
template <class Block, class... Args>
Tensor checkpoint_sequential(nn::ModuleList<Block>& blocks, Tensor x, const SegmentOptions& options = {},
                             Args&&... args) {
  const auto layer = [&](int64_t i, Tensor input) { return blocks[i](std::move(input), args...); };
  return checkpoint_sequential(blocks.size(), layer, std::move(x), options);
}

}  // namespace cairn
