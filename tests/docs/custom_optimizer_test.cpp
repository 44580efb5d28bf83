#include "tests/docs/example_output.h"

namespace cairn::test {
namespace {

TEST(CustomOptimizerExample, ConvergesWithOffloadedState) {
  const ExampleOutput output("custom_optimizer");
  EXPECT_LT(output.get_last("loss"), output.get_first("loss") / 50);
  EXPECT_EQ(output.get_last("resident state bytes"), 0);
}

}  // namespace
}  // namespace cairn::test
