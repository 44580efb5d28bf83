// Learning-rate schedules. Constructing one sets the rate of the first step; call `step` after each step of the
// optimizer. An optimizer takes one schedule, and must outlive it.
//
// `Optimizer::set_lr` changes the current rate. The schedule then changes the group's base rate, so that its
// curve passes through the new rate.
#pragma once

#include <functional>
#include <optional>

#include "cairn/nn/stateful.h"
#include "cairn/optim/optimizer.h"

namespace cairn::optim {

class Schedule : public nn::Stateful {
 public:
  /// A group's rate, from its base rate and the number of steps since the warm-up.
  using Curve = std::function<double(double base_lr, int64_t step)>;

  /// Step i of the warm-up, counted from 1, has i / `warmup_steps` of the curve's first rate.
  Schedule(Optimizer& optimizer, Curve curve, int64_t warmup_steps = 0);

  /// Throws if `set_lr` was called where no base rate gives that rate, as at the end of a decay to zero.
  void step();
  int64_t steps() const { return steps_; }

  /// The rate that the curve scales: the peak rate of a warm-up and a decay.
  double base_lr(size_t group = 0) const;
  /// Replaces the base rate, and sets the optimizer's rate to the curve's value at the current step.
  void set_base_lr(double base_lr, size_t group = 0);

  /// The step count and the base rates. The curve is code, and is not saved.
  Json state() const override;
  void load_state(const Json& state) override;

 private:
  double compute_lr(double base_lr, int64_t steps) const;
  /// The base rate that accounts for any `set_lr` since the last step, if there is one.
  std::optional<double> solve_base_lr(size_t group) const;
  std::vector<double> collect_base_lrs() const;
  void move_to(int64_t steps, std::vector<double> base_lrs);

  Optimizer* optimizer_;
  Curve curve_;
  int64_t warmup_steps_;
  int64_t steps_ = 0;
  std::vector<double> base_lrs_;
  std::vector<int64_t> lr_change_counts_;  // The optimizer's, when this schedule last set the rates.
};

/// The base rate times `factor(step)`.
struct LambdaLR : Schedule {
  LambdaLR(Optimizer& optimizer, std::function<double(int64_t step)> factor, int64_t warmup_steps = 0);
};

/// A linear warm-up, then the base rate.
struct WarmupLR : Schedule {
  WarmupLR(Optimizer& optimizer, int64_t warmup_steps);
};

struct StepLROptions {
  int64_t step_size = 0;  ///< Required.
  double gamma = 0.1;
  int64_t warmup_steps = 0;
};
/// Multiplies the rate by `gamma` every `step_size` steps.
struct StepLR : Schedule {
  StepLR(Optimizer& optimizer, const StepLROptions& options);
};

struct LinearLROptions {
  double start_factor = 1.0 / 3;
  double end_factor = 1;
  int64_t total_iters = 5;
  int64_t warmup_steps = 0;
};
/// Moves the factor from start to end over `total_iters` steps, and stays there.
struct LinearLR : Schedule {
  explicit LinearLR(Optimizer& optimizer, const LinearLROptions& options = {});
};

struct CosineAnnealingLROptions {
  int64_t t_max = 0;  ///< Required.
  double eta_min = 0;
  int64_t warmup_steps = 0;
};
/// Half a cosine from the base rate down to `eta_min` over `t_max` steps. As in PyTorch, it then rises again.
struct CosineAnnealingLR : Schedule {
  CosineAnnealingLR(Optimizer& optimizer, const CosineAnnealingLROptions& options);
};

}  // namespace cairn::optim
