#include "cairn/extras/models/llama.h"
#include "tests/checkpoint/budget_jobs.h"

namespace cairn::test {
namespace {

Job make_transformer_job(DType dtype, const std::vector<int64_t>& lengths, bool with_regions = false) {
  const auto model = std::make_shared<nn::Llama>(
      nn::LlamaConfig{.vocab = 64, .width = 64, .hidden = 192, .layers = 8, .heads = 2, .dropout = 0.1});
  if (with_regions) checkpoint_modules<nn::LlamaMlp>(*model);
  return {model->parameters(),
          [=](int step) {
            const Autocast precision(dtype);
            const Tensor tokens = randint(0, 64, {4, lengths[step]});
            return model->loss(tokens, tokens);
          },
          static_cast<int>(lengths.size())};
}

TEST(Budget, AThirdOfTheActivationsCostsOnePassAsLengthsChange) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_one_pass(train_within(1.0 / 3, [&] {
      return make_transformer_job(dtype, {40, 256, 17, 200, 129, 256});
    }));
  }
}

TEST(Budget, AnAmpleBudgetReplaysAndRetainsNothing) {
  for (const std::function<Job()>& make : {std::function([] {
                                             return make_transformer_job(DType::f32, {128, 128});
                                           }),
                                           std::function([] { return make_residual_job(64); })}) {
    const TrainResult baseline = train(make), ample = train(make, 8192 * kMiB);
    EXPECT_EQ(ample.activations, baseline.activations);
    EXPECT_EQ(ample.allocations, baseline.allocations);
    EXPECT_LE(ample.reserved, baseline.reserved + 2 * kMiB);  // One page of the pool for weights.
    EXPECT_EQ(ample.stats.replayed_ops, 0);
    EXPECT_EQ(ample.stats.planning_steps, 0);
    EXPECT_EQ(train_within(1.5, make).stats.replayed_ops, 0);
  }
}

TEST(Budget, WorksAroundCheckpointRegions) {
  EXPECT_GT(train_within(0.5,
                         [] {
                           return make_transformer_job(DType::f32, {256, 256}, true);
                         })
                .stats.replayed_ops,
            0);
}

}  // namespace
}  // namespace cairn::test
