// The examples that extend Cairn with an architecture and with a tensor-parallel plan.
#include "tests/docs/example_output.h"

namespace cairn::test {
namespace {

TEST(ModelExtensions, DeclaredPlanGivesTheLossesOfOneProcess) {
  const ExampleOutput single_rank("tensor_parallel_plan");
  EXPECT_LT(single_rank.get_last("loss"), single_rank.get_first("loss"));
  if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "there is no MPI";
  const ExampleOutput two_ranks("tensor_parallel_plan", 2);
  EXPECT_NEAR(two_ranks.get_last("loss"), single_rank.get_last("loss"), 2e-4);
  EXPECT_TRUE(two_ranks.contains("32 of 64 features"));
}

TEST(ModelExtensions, RegisteredArchitectureIsLoadedAndFineTuned) {
  const ExampleOutput run("custom_architecture", std::getenv("MPIEXEC") != nullptr ? 2 : 0);
  EXPECT_LT(run.get_last("loss"), run.get_first("loss") / 2);
}

}  // namespace
}  // namespace cairn::test
