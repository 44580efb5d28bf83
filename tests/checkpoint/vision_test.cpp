// BatchNorm and ResNet in regions and under a budget.
#include "cairn/checkpoint/budget.h"
#include "cairn/extras/models/resnet.h"
#include "cairn/nn/init.h"
#include "tests/checkpoint/oracle.h"

namespace cairn::test {
namespace {

class VisionCheckpoint : public testing::Test {
  OnTestDevice device_;
};
using VisionCase = VisionCheckpoint;

nn::ResNet small_resnet() {
  return placed(nn::ResNet({.classes = 4, .stem_width = 8, .widths = {16, 32}, .depths = {4, 2}}));
}

TEST_F(VisionCase, BatchNormUpdatesItsStatisticsOnce) {
  expect_baseline([](Trial& trial) {
    nn::BatchNorm norm = placed(nn::BatchNorm(1));
    const Tensor x = (2 * arange(2, here()).to(DType::f32)).reshape({2, 1}).requires_grad_();
    const Tensor loss = sum(trial.region([&] { return exp(norm(x)); }));
    for (int passes = 0; passes <= 2; ++passes) {
      if (passes > 0) loss.backward({.retain_graph = true});
      EXPECT_EQ(norm.running_mean.item<float>(), 0.1F) << passes;
      EXPECT_EQ(norm.num_batches_tracked.item<int64_t>(), 1) << passes;
      trial.note(norm);
    }
  });
}

TEST_F(VisionCase, PenaltyThroughACheckpointedResNetMatchesBaseline) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Costs costs = expect_baseline([&](Trial& trial) {
      nn::ResNet model = small_resnet();
      trial.regions<nn::ResNetBlock>(model);
      const Autocast precision(dtype);
      const Tensor x = randn({2, 3, 32, 32}, here()).requires_grad_();
      const Tensor score = sum(model(x).to(DType::f32));
      trial.finish(score + sum_of_squares(grad({score}, {x}, {.create_graph = true})[0]), model);
    });
    EXPECT_LT(costs.checkpointed.peak_activations, costs.baseline.peak_activations);
  }
}

TEST_F(VisionCheckpoint, ABudgetChangesNoBitOfAResNet) {
  Trial baseline(false), limited(true);
  int64_t peak = 0;
  for (Trial* trial : {&baseline, &limited}) {
    empty_cache(trial_device);
    reset_peak_memory(trial_device);
    std::optional<MemoryBudget> budget;
    if (trial->checkpointed) budget.emplace(peak * 3 / 4, BudgetOptions{.device = trial_device});
    manual_seed(1);
    nn::ResNet model = small_resnet();
    const Tensor x = randn({32, 3, 128, 128}, here());
    sum(square(model(x))).backward();
    trial->note(model);
    peak = memory_stats(trial_device).total.peak;
    EXPECT_TRUE(!budget || budget->stats().replayed_ops > 0);
  }
  expect_same_notes(limited, baseline);
}

TEST(Budget, WeightsMadeInTheFirstForwardPassStrandNoPages) {
  const MemoryBudget budget("256MiB");
  const auto stranded = [] {
    empty_cache();
    return memory_stats().reserved.live - memory_stats().total.live;
  };
  const int64_t before = stranded();
  const nn::DeferInit defer;
  nn::ModuleList<nn::Conv2d> layers;
  for (int i = 0; i < 12; ++i) layers.push_back(nn::Conv2d(256, 256, 1, {.bias = false}));
  Tensor x = zeros({1, 256, 64, 64});
  for (int i = 0; i < 12; ++i) x = layers[i](x);
  x = {};
  EXPECT_LT(stranded() - before, 4 << 20);
}

}  // namespace
}  // namespace cairn::test
