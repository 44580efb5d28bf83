#pragma once

#include "cairn/autograd/ops/shaping.h"
#include "cairn/tensor/arithmetic.h"

namespace cairn::nn {

/// Applies `function`, which treats each token of x [..., width] on its own, to equal tiles of the tokens, so
/// that its activations of `hidden_size` per token are never in memory at once. The tiles depend on shapes
/// alone.
template <class Function>
Tensor map_token_tiles(Tensor x, int64_t hidden_size, const Function& function) {
  const int64_t max_elements = int64_t{1} << (x.device().type == DeviceType::cuda ? 27 : 24);
  const int64_t token_count = x.dim() > 1 ? x.shape().erased(-1).product() : 1;
  const int64_t tile_count = std::min(ceil_div(token_count * hidden_size, max_elements), token_count);
  if (tile_count <= 1) return function(std::move(x));
  Tensors tiles = chunk(x.reshape({token_count, x.size(-1)}), tile_count);
  for (Tensor& tile : tiles) tile = function(std::move(tile));
  const Tensor result = cat(std::move(tiles));
  return result.reshape(x.shape().with(-1, result.size(1)));
}

}  // namespace cairn::nn
