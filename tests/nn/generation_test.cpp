#include "cairn/extras/models/generation.h"

#include <cmath>

#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using Ids = std::vector<int64_t>;
using Stop = nn::Generation::Stop;

constexpr nn::Gpt2Config kGpt2{
    .vocab = 23, .positions = 20, .width = 12, .layers = 2, .heads = 3, .dropout = 0.5, .init_std = 0.5};
constexpr nn::LlamaConfig kLlama{
    .vocab = 23, .width = 16, .hidden = 20, .layers = 2, .heads = 4, .kv_heads = 2, .init_std = 0.5};

void expect_same_in_chunks(nn::LanguageModel&& model) {
  model.to(test_device());
  model.eval();
  const Tensor tokens = randint(0, 23, {2, 20}, {.device = test_device()});
  const Tensor mask = rand({2, 20}, {.device = test_device()}) < 0.8;
  const Tensor full_logits = model(tokens, mask);
  nn::ModelCache cache;
  for (int64_t start = 0, stop = 0; start < 20; start = stop) {
    stop = start + randint(1, 5, {}).item<int64_t>();
    const Tensor part = model(tokens.slice(1, start, stop), mask.slice(1, 0, stop), &cache);
    EXPECT_TRUE(near(part, full_logits.slice(1, start, stop), 1e-4, 1e-4)) << start;
  }
}

TEST(Cache, ChunksGiveTheLogitsOfTheFullSequence) {
  for (int seed = 0; seed < 3; ++seed) {
    manual_seed(seed);
    expect_same_in_chunks(nn::Gpt2(kGpt2));
    expect_same_in_chunks(nn::Llama(kLlama));
  }
}

void expect_padding_invariance(nn::LanguageModel&& model) {
  model.to(test_device());
  model.eval();
  const TensorOptions options{.device = test_device()};
  const Tensor tokens = randint(0, 23, {1, 20}, options), expected = model(tokens);
  // The padded rows are longer than GPT-2's position table.
  const auto pad_both_ways = [](const Tensor& row) { return cat({pad(row, {3, 0}), pad(row, {0, 3})}); };
  const Tensor prompt = tokens.slice(1, 0, 18), mask = pad_both_ways(ones_like(prompt));
  nn::ModelCache cache;
  const Tensor logits = model(pad_both_ways(prompt), mask, &cache);
  EXPECT_TRUE(near(logits[0].slice(0, 3), expected[0].slice(0, 0, 18), 1e-4, 1e-4));
  EXPECT_TRUE(near(logits[1].slice(0, 0, 18), expected[0].slice(0, 0, 18), 1e-4, 1e-4));
  // The second step has no mask, and relies on that of the cache.
  for (const int64_t index : {18, 19}) {
    const Tensor step_mask = index == 18 ? pad(mask, {0, 1}, {.value = 1}) : Tensor();
    EXPECT_TRUE(near(model(tokens.slice(1, index, index + 1).expand({2, 1}), step_mask, &cache),
                     expected.slice(1, index, index + 1).expand({2, 1, -1}), 1e-4, 1e-4));
  }
}

TEST(Cache, LeftAndRightPaddingDoNotChangeTheLogits) {
  manual_seed(0);
  expect_padding_invariance(nn::Gpt2(kGpt2));
  expect_padding_invariance(nn::Llama(kLlama));
}

TEST(Generate, UsesTheContextThatRopeScalingAdds) {
  using Type = nn::RopeScaling::Type;
  for (const auto& [type, positions, expected] : {std::tuple(Type::none, 12, 12),
                                                  {Type::linear, 8, 32},
                                                  {Type::yarn, 8, 24},
                                                  {Type::llama3, 8, 24},
                                                  {Type::llama3, 40, 40}}) {
    nn::LlamaConfig config = kLlama;
    config.positions = positions;
    config.rope_scaling = {.type = type, .factor = 4, .original_positions = 6};
    nn::Llama model(config);
    EXPECT_EQ(nn::generate(model, Ids(expected - 2)).tokens.size(), 3);
  }
}

TEST(Cache, AppendsInPlaceAndPreservesEarlierViews) {
  nn::KeyValueCache cache;
  const auto append = [&](double value, int64_t heads = 2) {
    Tensor k = full({1, heads, 1, 4}, value, {.device = test_device()}), v = k;
    cache.append(k, v);
    return k;
  };
  int moves = 0;
  const std::byte* address = nullptr;
  for (int i = 0; i < 100; ++i) {
    const std::byte* const now = append(i).array().bytes();
    moves += static_cast<int>(std::exchange(address, now) != now);
  }
  EXPECT_EQ(moves, 8);  // Capacities 1, 2, 4 and so on to 128.
  const Tensor retained = append(100);
  EXPECT_TRUE(same_bits(append(101).slice(2, 0, 101), retained));
  EXPECT_TRUE(throws([&] { append(0, 3); }, "f32 [1, 3, 1, 4] cannot follow f32 [1, 2, 102, 4]"));
}

TEST(Generate, StopsForEachReasonAndRestoresTheMode) {
  manual_seed(0);
  nn::Gpt2 model(kGpt2);
  model.to(test_device());
  model.transformer.drop.eval();
  const Ids prompt{3, 1, 4};
  Ids streamed;
  const auto take_five = [&](int64_t token) {
    streamed.push_back(token);
    return streamed.size() < 5;
  };
  const nn::Generation all = nn::generate(model, prompt),
                       five = nn::generate(model, prompt, {.on_token = take_five});
  EXPECT_EQ(all.stop, Stop::positions);
  EXPECT_EQ(all.tokens.size(), 18);
  EXPECT_EQ(five.stop, Stop::caller);
  EXPECT_EQ(streamed, Ids(all.tokens.begin(), all.tokens.begin() + 5));
  EXPECT_EQ(nn::generate(model, prompt, {.max_new_tokens = 5}).tokens, streamed);
  const nn::Generation ended = nn::generate(model, prompt, {.end_tokens = {-1, all.tokens.back()}});
  EXPECT_EQ(ended.stop, Stop::end_token);
  EXPECT_EQ(ended.tokens,
            Ids(all.tokens.begin(), std::find(all.tokens.begin(), all.tokens.end(), all.tokens.back())));
  EXPECT_TRUE(model.transformer.h.training());
  EXPECT_FALSE(model.transformer.drop.training());

  EXPECT_TRUE(throws([&] { nn::generate(model, {}); }, "the prompt has no tokens"));
  EXPECT_TRUE(throws([&] { nn::generate(model, Ids(21)); }, "21 tokens is longer than the model's 20"));
}

TEST(Generate, RunsEachTokenOnceAndTheHeadOnTheLastAlone) {
  nn::Gpt2 model(kGpt2);
  const Profiler profiler;
  nn::generate(model, Ids(6), {.max_new_tokens = 4});
  constexpr int64_t kBlocks = 2 * 12 * 12 * 12, kHead = 12 * 23;
  EXPECT_EQ(profiler.stats(Phase::forward, "matmul").flops, 2 * ((6 + 3) * kBlocks + 4 * kHead));
}

TEST(Sampling, DrawsHaveTheRightFrequencies) {
  const Tensor logits = log(tensor({0.1, 0.4, 0., 0.3, 0.1, 0.1})) + 50;
  const auto expect = [&](nn::Sampling sampling, const std::vector<double>& weights) {
    constexpr int kDraws = 3000;
    Generator generator(7);
    sampling.generator = &generator;
    std::vector<double> shares(weights.size());
    for (int i = 0; i < kDraws; ++i) shares.at(nn::sample_token(logits, sampling)) += 1. / kDraws;
    const double total = sum(tensor(weights)).item();
    for (size_t i = 0; i < weights.size(); ++i) {
      const double p = weights[i] / total;
      EXPECT_NEAR(shares[i], p, 4 * std::sqrt(p * (1 - p) / kDraws) + 1e-9) << i;
    }
  };
  const std::vector<double> likeliest{0, 1, 0, 0, 0, 0}, baseline{1, 4, 0, 3, 1, 1};
  expect({}, likeliest);
  expect({.temperature = 0, .top_k = 3}, likeliest);
  expect({.temperature = 1e-300}, likeliest);
  expect({.top_p = 0}, likeliest);
  expect({.temperature = 1}, baseline);
  expect({.temperature = 0.5}, {1, 16, 0, 9, 1, 1});
  expect({.top_k = 2}, {0, 4, 0, 3, 0, 0});
  expect({.top_k = 3}, baseline);
  expect({.top_k = 99}, baseline);
  expect({.top_p = 0.69}, {0, 4, 0, 3, 0, 0});
  expect({.top_p = 0.71}, {1, 4, 0, 3, 0, 0});
  expect({.top_k = 2, .top_p = 0.5}, likeliest);
  expect({.temperature = 0.5, .top_p = 0.5}, likeliest);
  expect({.min_p = 0.3}, {0, 4, 0, 3, 0, 0});
  expect({.temperature = 0.5, .min_p = 0.6}, likeliest);

  // The penalty counts a token once, and makes a negative logit lower too.
  EXPECT_EQ(nn::sample_token(tensor({3., 1.}), {.repetition_penalty = 2}, Ids{0, 0}), 0);
  EXPECT_EQ(nn::sample_token(tensor({-1., -1.5}), {.repetition_penalty = 2}, Ids{0}), 1);
  EXPECT_TRUE(
      throws([&] { nn::sample_token(logits, {.repetition_penalty = 2}, Ids{6}); }, "token 6 is not among"));
  EXPECT_TRUE(throws([&] { nn::sample_token(logits, {.temperature = -1}); }, "temperature"));
  EXPECT_TRUE(throws([&] { nn::sample_token(logits, {.top_k = 0}); }, "top_k"));
  EXPECT_TRUE(throws([&] { nn::sample_token(logits, {.top_p = 1.5}); }, "top_p"));
  EXPECT_TRUE(throws([&] { nn::sample_token(tensor({1., std::nan("")})); }, "not finite"));
}

TEST(SingleRow, ProductsOfAnySizeAndLayoutMatchF64) {
  manual_seed(3);
  for (int round = 0; round < 60; ++round) {
    const Ids size = randint(1, round % 3 == 0 ? 400 : 40, {2}).to_vector<int64_t>();
    const DType dtype = round % 2 == 0 ? DType::f32 : DType::bf16;
    const Tensor x = randn({1, 2 * size[0]}, {dtype}).slice(1, 0, Tensor::kEnd, 2),
                 bias = randn({size[1]}, {dtype});
    const Tensor weight = randn({size[1], size[0] + round % 5}, {dtype}).slice(1, round % 5);
    const Tensor expected = sum(x.to(DType::f64) * weight, 1).unsqueeze(0) + bias;
    const double tolerance = dtype == DType::f32 ? 0 : 0x1p-8;
    EXPECT_TRUE(near(linear(x, weight, bias), expected, tolerance, 1e-4));
    EXPECT_TRUE(near(linear(x, weight.transpose().contiguous(), bias, WeightLayout::in_out), expected,
                     tolerance, 1e-4));
    EXPECT_TRUE(near(add_linear(bias.unsqueeze(0).to(DType::f32), x, weight), expected, 0, 1e-4));
  }
}

}  // namespace
}  // namespace cairn::test
