// Offloading the activations of GPT-2 and Llama.
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "cairn/optim/adam.h"
#include "tests/offload/harness.h"

namespace cairn::test {
namespace {

using OffloadedModels = Routed;
INSTANTIATE_TEST_SUITE_P(Routes, OffloadedModels, all_routes(), testing::PrintToStringParamName());

void train(Attempt& run, nn::LanguageModel& model, const OffloadRules& rules, DType dtype) {
  model.to(run.device);
  optim::AdamW optimizer(model.parameters());
  for (int step = 0; step < 2; ++step) {
    const Tensor tokens = randint(0, 50, {2, 21 + step}, {.device = run.device});
    const Autocast precision(dtype);
    const auto offload = run.offload(rules);
    const Tensor loss = model.loss(tokens.slice(1, 0, -1), tokens.slice(1, 1, 21 + step));
    loss.backward();
    run.note("the loss", loss);
    run.note(model);
    optimizer.step();
    optimizer.zero_grad();
  }
  run.note(optimizer);
}

TEST_P(OffloadedModels, LanguageModelsMatchBaseline) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const OffloadRules& rules : {kEverything, kBoundaries}) {
      expect_baseline([&](Attempt& run) {
        nn::Gpt2 gpt2({.vocab = 50, .positions = 32, .width = 32, .layers = 2, .heads = 2, .dropout = 0.1});
        nn::Llama llama({.vocab = 50, .width = 32, .hidden = 48, .layers = 2, .heads = 4, .kv_heads = 2});
        if (rules.what == OffloadWhat::boundaries) {
          run.regions<nn::Gpt2Block>(gpt2);
          run.regions<nn::LlamaBlock>(llama);
        }
        train(run, gpt2, rules, dtype);
        train(run, llama, rules, dtype);
      });
    }
  }
  EXPECT_GT(store->stats().read.bytes, 0);
}

}  // namespace
}  // namespace cairn::test
