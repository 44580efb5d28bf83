// Packed batches and skipped targets: the same loss and gradients as padded rows, for less work.
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

constexpr int64_t kIgnored = CrossEntropyOptions{}.ignore_index;
constexpr nn::LlamaConfig kLlama{
    .vocab = 23, .width = 16, .hidden = 20, .layers = 2, .heads = 4, .kv_heads = 2, .init_std = 0.5};

/// The loss, followed by the gradient of each parameter.
Tensors compute_gradients(nn::LanguageModel& model, const Tensor& loss) {
  loss.backward();
  Tensors results{loss.detach()};
  for (const Parameter& parameter : model.parameters()) results.push_back(parameter.take_grad());
  return results;
}

void expect_packing_matches_padding(nn::LanguageModel&& model) {
  model.to(test_device());
  const std::vector<int64_t> lengths{7, 1, 12, 4};
  const Tensor tokens = randint(0, 23, {4, 12}), is_token = arange(12) < tensor(lengths).unsqueeze(1);
  const Tensor targets = where(logical_and(is_token, rand({4, 12}) < 0.6), randint(0, 23, {4, 12}), kIgnored);
  const Tensor logits = model(tokens.to(test_device()));
  const Tensors expected = compute_gradients(model, cross_entropy(logits, targets.to(test_device())));

  const auto pack = [&](const Tensor& x) { return masked_select(x, is_token).unsqueeze(0); };
  const Tensors actual = compute_gradients(
      model, model.loss(pack(tokens).to(test_device()), pack(targets), {}, {.document_lengths = lengths}));
  for (size_t i = 0; i < actual.size(); ++i) EXPECT_LE(relative_error(actual[i], expected[i]), 1e-5) << i;
}

TEST(Packing, LossAndGradientsMatchPaddedRows) {
  manual_seed(0);
  expect_packing_matches_padding(nn::Llama(kLlama));
  // The packed row is longer than the table of positions.
  expect_packing_matches_padding(
      nn::Gpt2({.vocab = 23, .positions = 12, .width = 12, .layers = 2, .heads = 3, .init_std = 0.5}));
}

TEST(Packing, DocumentsOfOneLengthAreComputedAsRows) {
  manual_seed(0);
  nn::Llama model(kLlama);
  const Tensor tokens = randint(0, 23, {3, 5}), targets = randint(0, 23, {3, 5});
  const CrossEntropyOptions options{.reduction = LossReduction::none};
  const Tensor packed = model.loss(tokens.reshape({1, 15}), targets.reshape({1, 15}), options,
                                   {.document_lengths = {5, 5, 5}, .window = 3});
  EXPECT_TRUE(same_bits(packed, model.loss(tokens, targets, options, {.window = 3}).reshape({1, 15})));
}

TEST(Packing, InvalidDocumentsAreRejected) {
  nn::Llama model(kLlama);
  const Tensor tokens = zeros({1, 6}, {DType::i64});
  const auto is_rejected = [&](const nn::ForwardOptions& options, std::string_view message) {
    return throws([&] { static_cast<void>(model(tokens, options)); }, message);
  };
  nn::ModelCache cache;
  EXPECT_TRUE(is_rejected({.document_lengths = {2, 3}}, "Llama: document_lengths add up to 5"));
  EXPECT_TRUE(is_rejected({.cache = &cache, .document_lengths = {6}}, "cannot be combined with a cache"));
}

TEST(Packing, AWindowLimitsWhatReachesAToken) {
  manual_seed(0);
  nn::Llama model(kLlama);
  const Tensor tokens = randint(0, 23, {1, 12});
  // Two layers with a window of 3 reach back 4 tokens, and rotary attention depends only on distances.
  const Tensor expected = model(tokens.slice(1, 7), {.window = 3}).select(1, -1);
  EXPECT_TRUE(near(model(tokens, {.window = 3}).select(1, -1), expected, 1e-4, 1e-4));
  EXPECT_FALSE(near(model(tokens, {.window = 4}).select(1, -1), expected, 1e-4, 1e-4));
}

TEST(Packing, TheFusedLossSkipsIgnoredRows) {
  manual_seed(0);
  const TensorOptions on_device{.device = test_device()};
  const Tensor x = randn({2, 20, 8}, on_device).requires_grad_(),
               weight = randn({11, 8}, on_device).requires_grad_();
  for (const int64_t target_count : {0, 7, 40}) {
    const Tensor targets =
        where(remainder(arange(40) * 3, 40) < target_count, randint(0, 11, {40}), kIgnored).reshape({2, 20});
    for (const LossReduction reduction : {LossReduction::none, LossReduction::sum}) {
      const Tensor expected =
          cross_entropy(linear(x, weight), targets.to(test_device()), {.reduction = reduction});
      const Profiler profiler;
      const Tensor actual = linear_cross_entropy(x, weight, targets, {.reduction = reduction});
      const int64_t product_count = reduction == LossReduction::sum ? 3 : 1;
      EXPECT_EQ(profiler.stats({}, "linear_cross_entropy").flops, product_count * 2 * target_count * 11 * 8);
      EXPECT_TRUE(near(actual, expected, 1e-5, 1e-5));
      const Tensors gradients = grad({sum(square(actual))}, {x, weight});
      const Tensors expected_gradients = grad({sum(square(expected))}, {x, weight});
      for (const int i : {0, 1}) EXPECT_TRUE(near(gradients[i], expected_gradients[i], 1e-4, 1e-3));
    }
  }
}

}  // namespace
}  // namespace cairn::test
