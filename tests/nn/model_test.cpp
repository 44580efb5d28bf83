// The fixtures come from transformers, through tests/fixtures/make_model_fixtures.py.
#include <cmath>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "cairn/tensor/memory.h"
#include "cairn/tensor/safetensors.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

constexpr nn::Gpt2Config kGpt2{
    .vocab = 19, .positions = 10, .width = 12, .layers = 2, .heads = 3, .dropout = 0.1};
constexpr nn::LlamaConfig kLlama{
    .vocab = 19, .width = 16, .hidden = 20, .layers = 2, .heads = 4, .kv_heads = 2, .padding_idx = 5};

nn::StateDict with_prefix(const NamedArrays& file, std::string_view prefix) {
  nn::StateDict result;
  for (const auto& [name, array] : file) {
    if (name.starts_with(prefix)) result.emplace(name.substr(prefix.size()), Tensor(array));
  }
  return result;
}

/// Tolerances are fractions of each tensor's norm.
void expect_matches(nn::LanguageModel&& model, std::string_view name, DType weights, DType compute,
                    double tolerance) {
  SCOPED_TRACE(fmt::format("{} with {} weights, autocast to {}", name, weights, compute));
  const NamedArrays file = read_safetensors(fixture(name));
  const nn::StateDict all = with_prefix(file, ""), state = with_prefix(file, "state."),
                      grads = with_prefix(file, "grad.");
  const auto error = [](const Tensor& actual, const Tensor& expected) {
    EXPECT_EQ(actual.shape(), expected.shape());
    return (norm(actual.to(DType::f64) - expected) / norm(expected)).item();
  };
  model.load_state_dict(state);
  EXPECT_EQ(model.state_dict().size(), state.size());
  EXPECT_EQ(model.parameters().size(), grads.size());
  model.to(weights);
  model.eval();

  const Autocast mode(compute);
  EXPECT_LT(error(model(all.at("tokens")), all.at("unmasked_logits")), tolerance);
  EXPECT_LT(error(model(all.at("tokens"), {.positions = all.at("positions")}), all.at("positioned_logits")),
            tolerance);
  // Left padding sees no key, and transformers leaves its logits unspecified.
  const Tensor sees_a_key = (cumsum(all.at("mask"), 1) > 0).unsqueeze(-1);
  EXPECT_LT(error(masked_select(model(all.at("tokens"), all.at("mask")), sees_a_key),
                  masked_select(all.at("logits"), sees_a_key)),
            tolerance);
  const Tensor loss = model.loss(all.at("tokens"), all.at("targets"), {}, all.at("mask"));
  EXPECT_LT(error(loss, all.at("loss")), tolerance);
  loss.backward();
  for (const auto& [path, parameter] : model.named_parameters()) {
    EXPECT_EQ(parameter.grad().dtype(), weights);
    EXPECT_LT(error(parameter.grad(), grads.at(path)), tolerance) << path;
  }
}

template <class Model>
void expect_matches_in_all_dtypes(const auto& config, std::string_view name) {
  expect_matches(Model(config), name, DType::f32, DType::f32, 1e-5);
  expect_matches(Model(config), name, DType::f64, DType::f32, 1e-5);
  // Sixteen roundings' worth.
  expect_matches(Model(config), name, DType::f32, DType::f16, 0x1p-7);
  expect_matches(Model(config), name, DType::f32, DType::bf16, 0x1p-4);
  expect_matches(Model(config), name, DType::bf16, DType::f32, 0x1p-4);
}

TEST(Gpt2, MatchesTransformers) { expect_matches_in_all_dtypes<nn::Gpt2>(kGpt2, "gpt2.safetensors"); }
TEST(Llama, MatchesTransformers) { expect_matches_in_all_dtypes<nn::Llama>(kLlama, "llama.safetensors"); }

TEST(Embedding, PaddingRowStartsAsZerosAndGetsNoGradient) {
  const nn::DeferInit defer;
  nn::Embedding table(3, 2, {.padding_idx = -1});
  EXPECT_TRUE(same_bits(table.weight.value()[2], zeros({2})));
  table.weight.assign(ones({3, 2}));
  const Tensor rows = table(tensor({2, 0, 0}));
  EXPECT_TRUE(same_bits(rows.detach(), ones({3, 2})));
  sum(rows).backward();
  EXPECT_EQ(table.weight.grad().to_vector(), (std::vector<float>{2, 2, 0, 0, 0, 0}));
  EXPECT_TRUE(throws([] { nn::Embedding(3, 2, {.padding_idx = 3}).eval(); }, "padding_idx 3 is out of range"));
}

void expect_initialised(const nn::Module& model, double residual_std) {
  for (const auto& [name, parameter] : model.named_parameters()) {
    const Tensor value = parameter.value();
    if (value.dim() == 1) {
      EXPECT_TRUE(same_bits(value, full_like(value, name.ends_with("bias") ? 0 : 1))) << name;
    } else {
      const double std = name.ends_with("c_proj.weight") ? residual_std : 0.02;
      EXPECT_NEAR(stddev(value).item(), std, 5 * std / std::sqrt(2 * value.numel())) << name;
    }
  }
}

TEST(LanguageModels, StartAsHuggingFacesAndDrawEachWeightOnceInPlace) {
  const auto build = [](const auto& make, int64_t parameters, double residual_std) {
    manual_seed(0);
    const int64_t before = memory_stats().total.live;
    reset_peak_memory();
    const auto model = make();
    EXPECT_EQ(memory_stats().total.peak - before, parameters * 4);
    EXPECT_NE(model.summary().find(fmt::format(", {} parameters\n", parameters)), std::string::npos) << model;
    expect_initialised(model, residual_std);
  };
  build([] { return nn::Gpt2({2000, 32, 32, 2, 4}); }, (2000 + 32 + 2) * 32 + 2 * (12 * 32 + 13) * 32, 0.01);
  build(
      [] {
        return nn::Llama({2000, 32, 48, 2, 4, 2, 0, true});
      },
      (2000 + 1) * 32 + 2 * (3 * 32 + 3 * 48 + 2) * 32, 0.02);
}

TEST(LanguageModels, UnderAutocastCastOnlyWeights) {
  const auto casts = [](nn::LanguageModel&& model) {
    const Tensor tokens = randint(0, 19, {2, 8});
    const Autocast mode(DType::bf16);
    const Profiler profiler;
    EXPECT_EQ(model.hidden(tokens).dtype(), DType::bf16);
    return profiler.stats(Phase::forward, "to").calls;
  };
  EXPECT_EQ(casts(nn::Gpt2(kGpt2)), 2 * 4);
  EXPECT_EQ(casts(nn::Llama(kLlama)), 2 * 7 + 3);  // And the rotary tables and their positions.
}

TEST(LanguageModels, LossEqualsTheCrossEntropyOfTheLogitsAndOpensTheCallScope) {
  nn::Llama model(kLlama);
  int calls = 0;
  model.set_call_scope("count", [&] {
    ++calls;
    return nullptr;
  });
  const Tensor tokens = randint(0, 19, {2, 8}), targets = randint(0, 19, {2, 8});
  const CrossEntropyOptions options{
      .ignore_index = 3, .label_smoothing = 0.1, .reduction = LossReduction::none};
  EXPECT_TRUE(
      near(model.loss(tokens, targets, options), cross_entropy(model(tokens), targets, options), 1e-5, 0));
  EXPECT_EQ(calls, 2);
}

TEST(LanguageModels, DropoutActsOnlyWhileTraining) {
  nn::LlamaConfig config = kLlama;
  config.dropout = 0.1;
  const auto varies_only_in_training = [](nn::LanguageModel&& model) {
    const Tensor tokens = randint(0, 19, {2, 8});
    EXPECT_FALSE(equal(model(tokens), model(tokens)));
    model.eval();
    EXPECT_TRUE(same_bits(model(tokens), model(tokens)));
  };
  varies_only_in_training(nn::Gpt2(kGpt2));
  varies_only_in_training(nn::Llama(config));
}

TEST(LanguageModels, ErrorsNameTheSizes) {
  EXPECT_TRUE(
      throws([] { nn::Gpt2({.heads = 7}).training(); }, "Gpt2: a width of 768 cannot be divided into 7 heads"));
  EXPECT_TRUE(throws([] { nn::Gpt2({.layers = 0}).training(); }, "must be positive, not 50257, 1024 and 0"));
  EXPECT_TRUE(throws([] { nn::Llama({.width = 12, .heads = 4}).training(); }, "4 heads of even width"));
  EXPECT_TRUE(throws([] { nn::Llama({19, 16, 20, 2, 4, 3}).training(); }, "4 heads cannot share 3"));
  nn::Gpt2 model(kGpt2);
  const Tensor tokens = zeros({1, 4}, {DType::i64});
  EXPECT_TRUE(throws([&] { model(tokens[0]); }, "tokens must have shape [batch, length], not [4]"));
  EXPECT_TRUE(throws(
      [&] {
        model(zeros({1, 11}, {DType::i64}));
      },
      "11 tokens is longer than the 10 positions"));
  EXPECT_TRUE(throws([&] { model(tokens, {.positions = arange(3)}); }, "of shape [4] or [1, 4], not i64 [3]"));
  EXPECT_TRUE(throws([&] { model(tokens, {.positions = arange(7, 11)}); }, "Gpt2: positions"));
  EXPECT_TRUE(throws([&] { model(tokens, tokens.slice(1, 1)); },
                     "padding_mask must be bool or integer of shape [1, 4]"));
  EXPECT_TRUE(throws([&] { model(tokens + 19); }, "19"));
  EXPECT_TRUE(throws([&] { model(zeros({1, 4})); }, "must be i64 or i32, not f32"));
  EXPECT_TRUE(throws([&] { model.loss(tokens, tokens.slice(1, 1)); }, "targets have shape [1, 3]"));
}

}  // namespace
}  // namespace cairn::test
