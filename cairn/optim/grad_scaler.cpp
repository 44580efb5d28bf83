#include "cairn/optim/grad_scaler.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/optim/clipping.h"
#include "cairn/tensor/detail/map_into.h"

namespace cairn::optim {
namespace {

/// Both the scale and its reciprocal must be normal f32 numbers.
bool is_usable(double scale) { return 0x1p-126 <= scale && scale <= 0x1p126; }

}  // namespace

GradScaler::GradScaler(const GradScalerOptions& options)
    : options_(options), scale_(options.enabled ? options.init_scale : 1) {
  check(is_usable(options.init_scale), "GradScaler: init_scale must be positive and fit in f32, but is {}",
        options.init_scale);
  check(options.growth_factor > 1, "GradScaler: growth_factor must be above 1, not {}", options.growth_factor);
  check(0 < options.backoff_factor && options.backoff_factor < 1,
        "GradScaler: backoff_factor must be between 0 and 1, not {}", options.backoff_factor);
  check(options.growth_interval > 0, "GradScaler: growth_interval must be positive, not {}",
        options.growth_interval);
  check(is_usable(options.min_scale) && is_usable(options.max_scale) &&
            options.min_scale <= options.init_scale && options.init_scale <= options.max_scale,
        "GradScaler: init_scale {} must lie between min_scale {} and max_scale {}, which must fit in f32",
        options.init_scale, options.min_scale, options.max_scale);
  check(options.hysteresis > 0, "GradScaler: hysteresis must be positive, not {}", options.hysteresis);
}

Tensor GradScaler::scale(const Tensor& loss) const {
  return options_.enabled ? loss.to(compute_dtype(loss.dtype())) * scale_ : loss;
}

bool GradScaler::unscale_(const Optimizer& optimizer) {
  if (!options_.enabled) return true;
  check(!unscaled_.contains(&optimizer), "GradScaler: unscale_ or step has already run since the last update");
  Parameters scaled;
  for (const Parameter& parameter : optimizer.parameters()) {
    if (!parameter.has_grad()) continue;
    check(parameter.dtype() != DType::f16,
          "GradScaler: unscaling would round an f16 parameter's gradient away; keep parameters in f32 and use "
          "Autocast");
    check(!std::binary_search(unscaled_parameters_.begin(), unscaled_parameters_.end(), parameter.id(),
                              std::less<>()),
          "GradScaler: two optimizers share a parameter of shape {}; call update between their steps",
          parameter.shape());
    scaled.push_back(parameter);
  }

  for (const Parameter& parameter : scaled) {
    ParameterShard(parameter).get_gradient().transform([factor = Scalar(1 / scale_)](const Array& tile) {
      map_into<formula::Mul>(tile, {&tile, factor});
    });
    unscaled_parameters_.push_back(parameter.id());
  }
  std::sort(unscaled_parameters_.begin(), unscaled_parameters_.end(), std::less<>());
  const bool finite = std::isfinite(grad_norm(scaled).item());
  unscaled_[&optimizer].finite = finite;
  return finite;
}

bool GradScaler::step(Optimizer& optimizer) {
  if (!options_.enabled) {
    optimizer.step();
    return true;
  }
  if (!unscaled_.contains(&optimizer)) unscale_(optimizer);
  Progress& progress = unscaled_[&optimizer];
  check(!progress.stepped, "GradScaler: step has already run since the last update");
  if (progress.finite) optimizer.step();
  progress.stepped = true;
  return progress.finite;
}

void GradScaler::update() {
  if (!options_.enabled) return;
  check(!unscaled_.empty(), "GradScaler: update needs a step before it");
  const bool finite =
      std::all_of(unscaled_.begin(), unscaled_.end(), [](const auto& item) { return item.second.finite; });
  unscaled_.clear();
  unscaled_parameters_.clear();
  check(finite || !is_scale_exhausted(), "GradScaler: the gradients overflow at min_scale {}", scale_);
  if (finite && options_.consecutive_hysteresis) overflow_count_ = 0;
  if (finite && ++finite_step_count_ < options_.growth_interval) return;
  finite_step_count_ = 0;
  overflow_count_ = finite ? 0 : std::min(overflow_count_, options_.hysteresis - 1) + 1;
  if (!finite && overflow_count_ < options_.hysteresis) return;
  const double next = scale_ * (finite ? options_.growth_factor : options_.backoff_factor);
  scale_ = std::clamp(next, options_.min_scale, options_.max_scale);
}

bool GradScaler::is_scale_exhausted() const {
  return options_.enabled && options_.min_scale < options_.max_scale && scale_ <= options_.min_scale &&
         overflow_count_ + 1 >= options_.hysteresis;
}

Json GradScaler::state() const {
  return {{"enabled", options_.enabled},
          {"scale", scale_},
          {"good_steps", finite_step_count_},
          {"overflows", overflow_count_}};
}

void GradScaler::load_state(const Json& state) {
  const auto scale = json_get<double>(state, "scale");
  const auto good_steps = json_get<int64_t>(state, "good_steps");
  const int64_t overflows = state.contains("overflows") ? json_get<int64_t>(state, "overflows") : 0;
  check(is_usable(scale) && good_steps >= 0, "GradScaler: scale {} after {} good steps is out of range", scale,
        good_steps);
  if (!options_.enabled || !json_get<bool>(state, "enabled")) return;  // The run changes its precision.
  scale_ = std::clamp(scale, options_.min_scale, options_.max_scale);
  overflow_count_ = std::max<int64_t>(overflows, 0);
  finite_step_count_ = std::min(good_steps, options_.growth_interval);
}

}  // namespace cairn::optim
