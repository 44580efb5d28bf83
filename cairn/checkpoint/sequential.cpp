#include "cairn/checkpoint/sequential.h"

#include <cmath>

#include "cairn/checkpoint/checkpoint.h"
#include "cairn/tensor/arithmetic.h"

namespace cairn {

Tensor checkpoint_sequential(int64_t count, const std::function<Tensor(int64_t, Tensor)>& layer, Tensor x,
                             const SegmentOptions& options) {
  check(0 <= options.segments && options.segments <= count,
        "checkpoint_sequential: {} layers cannot be cut into {} segments", count, options.segments);
  const int64_t segments = options.segments > 0 ? options.segments : std::llround(std::ceil(std::sqrt(count)));
  int64_t next = 0;
  for (int64_t segment = 0; segment < segments; ++segment) {
    const std::unique_ptr<Checkpoint> region =
        segment + 1 < segments ? open_checkpoint(options.checkpoint) : nullptr;
    for (; next < get_partition_begin(count, segments, segment + 1); ++next) x = layer(next, std::move(x));
  }
  return x;
}

Tensor checkpoint_sequential(nn::Sequential& layers, Tensor x, const SegmentOptions& options) {
  const auto layer = [&](int64_t i, Tensor input) { return layers.call(i, std::move(input)); };
  return checkpoint_sequential(layers.size(), layer, std::move(x), options);
}

}  // namespace cairn
