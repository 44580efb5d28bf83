// The parallelism plan and the memory report, under sharding.
#include "cairn/extras/report/report.h"
#include "cairn/extras/train/plan.h"
#include "cairn/optim/adam.h"
#include "tests/dist/sharded_job.h"

namespace cairn::test {
namespace {

TEST(Sharding, PlanOutOfRangeIsRejectedBeforeAnythingChanges) {
  Stack model(2, 4);
  const std::string before = model.summary();
  EXPECT_TRUE(
      throws([&] { dist::apply<Block>(model, {.stage = 4, .checkpoint = CheckpointOptions{}}, {}); }, "not 4"));
  EXPECT_EQ(model.summary(), before);
  EXPECT_TRUE(throws([] { dist::describe({.tensor_parallel = 0}, {}); }, "tensor_parallel must be positive"));
}

TEST(Sharding, ReportShowsGatheredAndSupersededWeights) {
  for_configs({streaming_config(), {0}}, [](Job& job) {
    Stack model(2, 64);
    job.prepare_model(model);
    optim::AdamW adam(model.parameters());
    mean(square(model(sample({2, 64}, 0)))).backward();
    const MemoryReport report(model, {.device = trial_device});
    const Tensor retained = sum(model(sample({1, 64}, 0)));
    adam.step();
    retained.backward();
    std::string names;
    for (const StepMemory::Block& block : report.data().largest) names += block.name + "\n";
    EXPECT_EQ(names.find(".weight.gathered") != std::string::npos, job.config->stage == 3) << names;
    EXPECT_EQ(names.find(".weight (old value, still held)") != std::string::npos, !job.store) << names;
  });
}

}  // namespace
}  // namespace cairn::test
