// The optimizers' arithmetic, for the kernels of all devices. `V` is a number or a vector.
//
// `create` builds a step from a spec in backend.h and a 1-based step count. `kStates` is the number of state
// values per element.
#pragma once

#include "cairn/tensor/detail/scalars.h"

namespace cairn {

/// Adds the L2 penalty's gradient. If `penalty` is 0, an infinite `value` (a learned mask) produces no NaN.
template <class V>
CAIRN_PORTABLE V add_l2_penalty(V grad, V value, V penalty) {
  return where(penalty == 0, grad, grad + penalty * value);
}

template <class V>
struct AdamStep {
  static constexpr int kStates = 2;

  static AdamStep create(const auto& spec, int64_t step) {
    const auto count = static_cast<double>(step);
    return {.step_size = spec.lr / (1 - std::pow(spec.beta1, count)),
            .variance_correction = 1 / std::sqrt(1 - std::pow(spec.beta2, count)),
            .decay_factor = spec.decoupled ? 1 - spec.lr * spec.weight_decay : 1,
            .penalty = spec.decoupled ? 0 : spec.weight_decay,
            .rate1 = 1 - spec.beta1,
            .beta2 = spec.beta2,
            .rate2 = 1 - spec.beta2,
            .eps = spec.eps};
  }

  CAIRN_PORTABLE void apply(V grad, V& value, V* state) const {
    V &mean = state[0], &variance = state[1];
    const V g = add_l2_penalty(grad, value, penalty);
    mean = mean + (g - mean) * rate1;
    variance = variance * beta2 + g * g * rate2;
    value = value * decay_factor - step_size * mean / (sqrt(variance) * variance_correction + eps);
  }

  V step_size, variance_correction, decay_factor, penalty, rate1, beta2, rate2, eps;
};

template <class V, bool HasMomentum>
struct SgdStep {
  static constexpr int kStates = HasMomentum ? 1 : 0;

  static SgdStep create(const auto& spec, int64_t step) {
    return {spec.lr, spec.weight_decay, spec.momentum, step == 1 ? 1 : 1 - spec.dampening, spec.nesterov};
  }

  CAIRN_PORTABLE void apply(V grad, V& value, [[maybe_unused]] V* state) const {
    V direction = add_l2_penalty(grad, value, penalty);
    if constexpr (HasMomentum) {
      state[0] = state[0] * momentum + direction * gradient_weight;
      direction = nesterov ? direction + state[0] * momentum : state[0];
    }
    value = value - lr * direction;
  }

  V lr, penalty, momentum, gradient_weight;
  bool nesterov;
};

/// Calls `body(first)` with step 1 of the type that `spec` selects.
template <class V>
void dispatch_step_type(const auto& spec, const auto& body) {
  if constexpr (requires { spec.momentum; }) {
    spec.momentum != 0 ? body(SgdStep<V, true>::create(spec, 1)) : body(SgdStep<V, false>::create(spec, 1));
  } else {
    body(AdamStep<V>::create(spec, 1));
  }
}

}  // namespace cairn
