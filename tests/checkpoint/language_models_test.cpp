// Checkpointing of GPT-2 and Llama.
#include "cairn/checkpoint/sequential.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "cairn/nn/lora.h"
#include "cairn/optim/adam.h"
#include "tests/checkpoint/oracle.h"

namespace cairn::test {
namespace {

constexpr nn::Gpt2Config kGpt2{
    .vocab = 31, .positions = 24, .width = 16, .layers = 3, .heads = 2, .dropout = 0.1};
constexpr nn::LlamaConfig kLlama{31, 16, 24, 3, 4, 2, 0.1, true};

/// Three optimizer steps of two micro-batches each.
void train(Trial& trial, nn::LanguageModel& model, DType dtype) {
  optim::AdamW optimizer(model.parameters(), {.lr = 1e-2});
  for (int step = 0; step < 3; ++step) {
    for (const int64_t length : {24, 13}) {
      const Tensor text = randint(0, 31, {2, length + 1});
      const Tensor padding = step == 1 ? rand({2, length}) > 0.2 : Tensor();
      const Autocast mode(dtype);
      trial.finish(model.loss(text.slice(1, 0, -1), text.slice(1, 1), {}, padding), model);
    }
    optimizer.step();
    optimizer.zero_grad();
  }
  trial.note(model);
  trial.note(optimizer);
}

template <class Model, class Chosen>
void expect_identical_training(const auto& config, const ModuleSelection& selection = {}) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    SCOPED_TRACE(to_string(dtype));
    expect_baseline([&](Trial& trial) {
      Model model(config);
      trial.regions<Chosen>(model, selection);
      train(trial, model, dtype);
    });
  }
}

TEST(Models, Gpt2TrainsIdenticallyWithDropout) {
  expect_identical_training<nn::Gpt2, nn::Gpt2Block>(kGpt2);
  expect_identical_training<nn::Gpt2, nn::Gpt2>(kGpt2, {.exclude = {"*.1.attn"}});
}

TEST(Models, LlamaTrainsIdenticallyWithDropout) {
  expect_identical_training<nn::Llama, nn::LlamaBlock>(kLlama);
  expect_identical_training<nn::Llama, nn::Llama>(kLlama);
}

TEST(Models, EachBlockKeepsOnlyItsF32Input) {
  const auto retained = [](nn::LanguageModel&& model) {
    checkpoint_modules(model, {.names = {"*.[0-9]"}});
    const Autocast mode(DType::bf16);
    const Tensor hidden = model.hidden(randint(0, 31, {2, 24}));
    return live_activations();
  };
  nn::Gpt2Config gpt2 = kGpt2;
  nn::LlamaConfig llama = kLlama;
  ++gpt2.layers;
  ++llama.layers;
  EXPECT_EQ(-retained(nn::Gpt2(kGpt2)) + retained(nn::Gpt2(gpt2)), 2 * 24 * 16 * 4);
  EXPECT_EQ(-retained(nn::Llama(kLlama)) + retained(nn::Llama(llama)), 2 * 24 * 16 * 4);
}

constexpr int64_t kWidth = 16;

struct AttentionCost {
  int64_t retained = 0;
  int64_t replayed = 0;
};

template <class Model, class Chosen>
void expect_attention_kept(const auto& config) {
  constexpr int64_t kLayers = 2, kLength = 12, kHeads = 4;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto run = [&](const CheckpointOptions& options) {
      AttentionCost cost;
      const Costs costs = expect_baseline([&](Trial& trial) {
        Model model(config);
        if (trial.checkpointed) checkpoint_modules<Chosen>(model, options);
        const Autocast mode(dtype);
        const Tensor loss = model.loss(randint(0, 31, {1, kLength}), randint(0, 31, {1, kLength}));
        cost.retained = live_activations();
        trial.finish(loss, model);
      });
      cost.replayed = costs.checkpointed.replayed_flops;
      return cost;
    };
    const AttentionCost full = run({}), selective = run(keep_attention());
    // The result and its log-sum-exp; and two products for each visible pair.
    EXPECT_EQ(selective.retained - full.retained, kLayers * kLength * (kWidth * size_of(dtype) + kHeads * 4));
    EXPECT_EQ(full.replayed - selective.replayed, kLayers * 4 * kWidth * kLength * (kLength + 1) / 2);
  }
}

TEST(KeepAttention, TradesItsResultForItsFlops) {
  expect_attention_kept<nn::Gpt2, nn::Gpt2Block>(
      nn::Gpt2Config{.vocab = 31, .positions = 12, .width = kWidth, .layers = 2, .heads = 4, .dropout = 0.1});
  expect_attention_kept<nn::Llama, nn::LlamaBlock>(nn::LlamaConfig{31, kWidth, 24, 2, 4, 2, 0.1, true});
}

TEST(Segments, ThePeakGrowsAsTheSquareRootOfTheDepth) {
  const auto peak = [](int64_t depth) {
    return expect_baseline([&](Trial& trial) {
             nn::ModuleList<nn::Gpt2Block> blocks(depth,
                                                  nn::Gpt2Config{.width = 8, .heads = 2, .dropout = 0.1});
             const Tensor x = randn({2, 16, 8}), padding = rand({2, 16}) > 0.2;
             trial.finish(sum(checkpoint_sequential(blocks, x, {trial.checkpointed ? 0 : 1}, padding)), blocks);
           })
        .checkpointed.peak_activations;
  };
  EXPECT_LE(peak(36), 3 * peak(4));
}

TEST(ModelCase, LlamaWithLoraOnItsLastBlockAlone) {
  const OnTestDevice device;
  const auto replayed_flops = [](int64_t layers, DType dtype) {
    return expect_baseline([&](Trial& trial) {
             nn::Llama model({.vocab = 11, .width = 8, .hidden = 12, .layers = layers, .heads = 2});
             model.to(trial_device, dtype);
             nn::add_lora(model, {fmt::format("{}.self_attn.v_proj", layers - 1)},
                          {.rank = 2, .dropout = 0.25});
             trial.regions<nn::LlamaBlock>(model);
             const Tensor tokens = randint(0, 11, {2, 5}, here());
             trial.finish(model.loss(tokens, tokens), model);
           })
        .checkpointed.replayed_flops;
  };
  for (const DType dtype : {DType::f32, DType::bf16})
    EXPECT_EQ(replayed_flops(3, dtype), replayed_flops(1, dtype));
}

}  // namespace
}  // namespace cairn::test
