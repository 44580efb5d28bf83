#include "cairn/optim/schedules.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

namespace cairn::optim {
namespace {

double divide_as_double(int64_t a, int64_t b) { return static_cast<double>(a) / static_cast<double>(b); }

Schedule::Curve make_scaled_curve(std::function<double(int64_t)> factor) {
  check(factor != nullptr, "LambdaLR: the factor is an empty function");
  return [factor = std::move(factor)](double base, int64_t step) { return base * factor(step); };
}

Schedule::Curve make_step_curve(const StepLROptions& options) {
  check(options.step_size > 0, "StepLR: step_size must be positive, not {}", options.step_size);
  check(options.gamma >= 0, "StepLR: gamma must not be negative, but is {}", options.gamma);
  return make_scaled_curve([options](int64_t step) {
    const int64_t drops = step / options.step_size;
    return std::pow(options.gamma, drops);
  });
}

Schedule::Curve make_linear_curve(const LinearLROptions& options) {
  check(options.total_iters > 0, "LinearLR: total_iters must be positive, not {}", options.total_iters);
  check(options.start_factor >= 0 && options.end_factor >= 0,
        "LinearLR: the factors must not be negative, but are {} and {}", options.start_factor,
        options.end_factor);
  return make_scaled_curve([options](int64_t step) {
    return std::lerp(options.start_factor, options.end_factor,
                     std::min(divide_as_double(step, options.total_iters), 1.0));
  });
}

Schedule::Curve make_cosine_curve(const CosineAnnealingLROptions& options) {
  check(options.t_max > 0, "CosineAnnealingLR: t_max must be positive, not {}", options.t_max);
  check(options.eta_min >= 0, "CosineAnnealingLR: eta_min must not be negative, but is {}", options.eta_min);
  return [options](double base, int64_t step) {
    return std::lerp(options.eta_min, base,
                     (1 + std::cos(std::numbers::pi * divide_as_double(step, options.t_max))) / 2);
  };
}

}  // namespace

Schedule::Schedule(Optimizer& optimizer, Curve curve, int64_t warmup_steps)
    : optimizer_(&optimizer), curve_(std::move(curve)), warmup_steps_(warmup_steps) {
  check(curve_ != nullptr, "Schedule: the curve is an empty function");
  check(warmup_steps >= 0, "Schedule: warmup_steps must not be negative, but is {}", warmup_steps);
  move_to(0, {});
}

double Schedule::compute_lr(double base_lr, int64_t steps) const {
  return steps < warmup_steps_ ? curve_(base_lr, 0) * divide_as_double(steps + 1, warmup_steps_)
                               : curve_(base_lr, steps - warmup_steps_);
}

std::optional<double> Schedule::solve_base_lr(size_t group) const {
  const double lr = optimizer_->lr(group);
  if (group >= base_lrs_.size()) return lr;
  if (optimizer_->lr_change_count(group) == lr_change_counts_[group]) return base_lrs_[group];
  // The built-in curves are affine in the base rate. The comparison below rejects a curve that is not.
  const double offset = compute_lr(0, steps_);
  const double base_lr = (lr - offset) / (compute_lr(1, steps_) - offset);
  constexpr double kTolerance = 1e-9;
  const bool is_solution = std::abs(compute_lr(base_lr, steps_) - lr) <= kTolerance * std::max(lr, offset);
  return is_solution ? std::optional(base_lr) : std::nullopt;
}

double Schedule::base_lr(size_t group) const {
  const std::optional<double> solution = solve_base_lr(group);
  return solution ? *solution : base_lrs_[group];
}

std::vector<double> Schedule::collect_base_lrs() const {
  std::vector<double> base_lrs(optimizer_->group_count());
  for (size_t group = 0; group < base_lrs.size(); ++group) base_lrs[group] = base_lr(group);
  return base_lrs;
}

void Schedule::step() {
  for (size_t group = 0; group < base_lrs_.size(); ++group) {
    check(solve_base_lr(group).has_value(),
          "Schedule: set_lr set group {} to {}, but no base rate gives that after {} steps; use set_base_lr",
          group, optimizer_->lr(group), steps_);
  }
  move_to(steps_ + 1, collect_base_lrs());
}

void Schedule::set_base_lr(double base_lr, size_t group) {
  std::vector<double> base_lrs = collect_base_lrs();
  check(group < base_lrs.size(), "set_base_lr: there is no group {} among {}", group, base_lrs.size());
  check(std::isfinite(base_lr) && base_lr >= 0, "set_base_lr: base_lr must be finite and not negative, not {}",
        base_lr);
  base_lrs[group] = base_lr;
  move_to(steps_, std::move(base_lrs));
}

void Schedule::move_to(int64_t steps, std::vector<double> base_lrs) {
  // A group that was added since the last step still has its initial rate.
  while (base_lrs.size() < optimizer_->group_count()) base_lrs.push_back(optimizer_->lr(base_lrs.size()));
  std::vector<double> rates = base_lrs;
  for (double& rate : rates) {
    rate = compute_lr(rate, steps);
    check(std::isfinite(rate) && rate >= 0, "Schedule: the rate after {} steps would be {}", steps, rate);
  }
  lr_change_counts_.resize(rates.size());
  for (size_t group = 0; group < rates.size(); ++group) {
    optimizer_->set_lr(rates[group], group);
    lr_change_counts_[group] = optimizer_->lr_change_count(group);
  }
  steps_ = steps;
  base_lrs_ = std::move(base_lrs);
}

Json Schedule::state() const { return {{"steps", steps_}, {"base_lrs", collect_base_lrs()}}; }

void Schedule::load_state(const Json& state) {
  const auto steps = json_get<int64_t>(state, "steps");
  check(0 <= steps && steps < int64_t{1} << 62, "Schedule: the step count {} is out of range", steps);
  std::vector<double> base_lrs;
  for (const Json& rate : json_array(state, "base_lrs")) base_lrs.push_back(json_as<double>(rate, "base_lrs"));
  check(base_lrs.size() <= optimizer_->group_count(), "Schedule: it was saved for {} groups, not {}",
        base_lrs.size(), optimizer_->group_count());
  move_to(steps, std::move(base_lrs));
}

LambdaLR::LambdaLR(Optimizer& optimizer, std::function<double(int64_t)> factor, int64_t warmup_steps)
    : Schedule(optimizer, make_scaled_curve(std::move(factor)), warmup_steps) {}

WarmupLR::WarmupLR(Optimizer& optimizer, int64_t warmup_steps)
    : Schedule(optimizer, make_scaled_curve([](int64_t /*step*/) { return 1.0; }), warmup_steps) {}

StepLR::StepLR(Optimizer& optimizer, const StepLROptions& options)
    : Schedule(optimizer, make_step_curve(options), options.warmup_steps) {}

LinearLR::LinearLR(Optimizer& optimizer, const LinearLROptions& options)
    : Schedule(optimizer, make_linear_curve(options), options.warmup_steps) {}

CosineAnnealingLR::CosineAnnealingLR(Optimizer& optimizer, const CosineAnnealingLROptions& options)
    : Schedule(optimizer, make_cosine_curve(options), options.warmup_steps) {}

}  // namespace cairn::optim
