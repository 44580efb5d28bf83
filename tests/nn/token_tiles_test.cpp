#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/checkpoint/checkpoint.h"
#include "cairn/extras/models/llama.h"
#include "tests/support/support.h"

namespace cairn {
namespace {

TEST(TokenTiles, AWideMlpHasOneTileOfActivationsAndTheUntiledGradients) {
  constexpr int64_t kHiddenSize = 8192, kTokenCount = 2 * 3001,
                    kActivationBytes = 4 * kHiddenSize * kTokenCount;
  manual_seed(0);
  nn::LlamaMlp mlp({.width = 4, .hidden = kHiddenSize, .heads = 1});
  const Tensor x = randn({2, kTokenCount / 2, 4}).requires_grad_();
  reset_peak_memory();
  const Tensor gradient = grad({sum(square(checkpoint([&] { return mlp(x); })))}, {x})[0];
  // Untiled, backward has at least three such activations at once.
  EXPECT_LT(memory_stats()[MemoryCategory::activations].peak, 2 * kActivationBytes);

  for (const int64_t first_token : {0, 1995, 2990}) {  // The second range spans two tiles.
    const Tensor tokens = x.slice(1, first_token, first_token + 10).detach().requires_grad_();
    const Tensor expected = grad({sum(square(mlp(tokens)))}, {tokens})[0];
    EXPECT_LT(test::relative_error(gradient.slice(1, first_token, first_token + 10), expected), 1e-5);
  }
}

}  // namespace
}  // namespace cairn
