// Changing the learning rate under a schedule, and clipping gradients whose squares do not fit their dtype.
#include <cmath>
#include <nlohmann/json.hpp>

#include "cairn/autograd/ops.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/optim/clipping.h"
#include "cairn/optim/schedules.h"
#include "cairn/optim/sgd.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

struct ScheduledSgd {
  explicit ScheduledSgd(int64_t total_iters = 8)
      : schedule(optimizer, {.start_factor = 1, .end_factor = 0, .total_iters = total_iters}) {
    state.add("weight", weight).add("optimizer", optimizer).add("schedule", schedule);
  }

  Parameter weight{ones({1})};
  optim::SGD optimizer{{weight}, {.lr = 8}};
  optim::LinearLR schedule;
  optim::TrainingState state;
};

TEST(Schedule, ContinuesFromARateThatWasSet) {
  optim::SGD optimizer({Parameter(ones({1}))}, {.lr = 1});
  optim::StepLR schedule(optimizer, {.step_size = 2, .gamma = 0.5});
  std::vector<double> rates;
  for (int step = 0; step < 8; ++step) {
    if (step == 2) optimizer.set_lr(3);
    if (step == 5) optimizer.set_lr(0);
    if (step == 7) optimizer.configure({{"lr", 4}});
    schedule.step();
    rates.push_back(optimizer.lr());
  }
  EXPECT_EQ(rates, (std::vector<double>{1, 0.5, 3, 1.5, 1.5, 0, 0, 2}));
}

TEST(Schedule, CosinePreservesItsMinimumAfterSetLr) {
  optim::SGD optimizer({Parameter(ones({1}))}, {.lr = 5});
  optim::CosineAnnealingLR schedule(optimizer, {.t_max = 3, .eta_min = 1});
  schedule.step();
  optimizer.set_lr(7);
  schedule.step();
  EXPECT_NEAR(optimizer.lr(), 1 + (7 - 1) * 0.25 / 0.75, 1e-12);
  schedule.step();
  EXPECT_NEAR(optimizer.lr(), 1, 1e-12);
}

TEST(Schedule, RejectsARateThatItsCurveCannotReach) {
  ScheduledSgd run(1);
  run.schedule.step();
  run.optimizer.set_lr(1);
  EXPECT_TRUE(throws([&] { run.schedule.step(); }, "use set_base_lr"));
  EXPECT_TRUE(throws([&] { run.schedule.set_base_lr(-1); }, "base_lr must be"));
  EXPECT_TRUE(throws([&] { run.schedule.set_base_lr(1, 1); }, "no group 1"));
}

TEST(Schedule, RateChangesSurviveASaveAndFollowALoad) {
  const TempDir directory;
  ScheduledSgd saved;
  for (int step = 0; step < 4; ++step) saved.schedule.step();
  saved.optimizer.set_lr(2);
  saved.state.save(directory / "save");

  ScheduledSgd resumed;
  resumed.state.load(directory / "save");
  resumed.schedule.step();
  EXPECT_EQ(resumed.optimizer.lr(), 1.5);
  resumed.schedule.set_base_lr(16);
  EXPECT_EQ(resumed.optimizer.lr(), 6);
  resumed.schedule.step();
  EXPECT_EQ(resumed.optimizer.lr(), 4);

  ScheduledSgd extended(16);  // The loaded rate is not on this curve, and is not a call of set_lr.
  extended.state.load(directory / "save");
  EXPECT_EQ(extended.schedule.base_lr(), 4);
}

void expect_clipped_to(double max_norm, double magnitude, DType dtype, Device device, double norm_type) {
  SCOPED_TRACE(fmt::format("{} in {} on {}, norm_type {}", magnitude, dtype, device, norm_type));
  const Parameter first(zeros({1}, {dtype, device})), second(zeros({40000}, {dtype, device}));
  first.set_grad(tensor({3 * magnitude}));
  second.set_grad(pad(tensor({-4 * magnitude}), {39999, 0}));
  const double unit_norm =
      std::isinf(norm_type) ? 4 : std::pow(std::pow(3, norm_type) + std::pow(4, norm_type), 1 / norm_type);
  EXPECT_NEAR(optim::clip_grad_norm_({first, second}, max_norm, norm_type).item() / magnitude, unit_norm, 1e-5);
  EXPECT_NEAR(first.grad().item() / max_norm, 3 / unit_norm, 1e-4);
  EXPECT_NEAR(second.grad()[-1].item() / max_norm, -4 / unit_norm, 1e-4);
}

TEST(Clipping, NormNeitherOverflowsNorUnderflows) {
  for (const Device device : {Device{}, Device{DeviceType::sim, 0}, test_device({DeviceType::sim, 1})}) {
    for (const double norm_type : {1.0, 2.0, 3.0, double{INFINITY}}) {
      expect_clipped_to(1, 1e19, DType::f32, device, norm_type);
      expect_clipped_to(1, 8e37, DType::f32, device, norm_type);
      expect_clipped_to(1e-30, 1e-25, DType::f32, device, norm_type);
      expect_clipped_to(1, 1e200, DType::f64, device, norm_type);
      expect_clipped_to(1e-210, 1e-200, DType::f64, device, norm_type);
    }
  }
  expect_clipped_to(1e-10, 8e37, DType::f32, {}, 2);
}

TEST(Clipping, NonFiniteGradientGivesANonFiniteNorm) {
  for (const Device device : {Device{}, test_device({DeviceType::sim, 1})}) {
    for (const DType dtype : {DType::f32, DType::f64}) {
      const Parameter weight(zeros({2}, {dtype, device}));
      for (const float value : {0.F, INFINITY, NAN}) {
        weight.set_grad(tensor({0.F, value}));
        EXPECT_TRUE(near(optim::grad_norm({weight}).to(Device{}), tensor({double{value}}, Shape{}), 0, 0));
      }
    }
  }
}

}  // namespace
}  // namespace cairn::test
