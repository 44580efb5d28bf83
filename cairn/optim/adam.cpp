#include "cairn/optim/adam.h"

#include "cairn/optim/detail/fused.h"

namespace cairn::optim {

template <bool Decoupled>
void BasicAdam<Decoupled>::add_param_group(const Parameters& parameters, const AdamGroupOptions& options) {
  add_group(parameters, {{"lr", options.lr.value_or(defaults_.lr)},
                         {"beta1", options.betas[0].value_or(defaults_.betas[0])},
                         {"beta2", options.betas[1].value_or(defaults_.betas[1])},
                         {"eps", options.eps.value_or(defaults_.eps)},
                         {"weight_decay", options.weight_decay.value_or(defaults_.weight_decay)}});
}

template <bool Decoupled>
std::span<const std::string_view> BasicAdam<Decoupled>::buffer_names(const Settings& /*settings*/) const {
  static constexpr std::array<std::string_view, 2> kNames{"exp_avg", "exp_avg_sq"};
  return kNames;
}

template <bool Decoupled>
void BasicAdam<Decoupled>::validate(const Settings& settings) const {
  Optimizer::validate(settings);
  for (const char* key : {"beta1", "beta2"}) {
    check(settings.at(key) < 1, "{}: {} must be below 1, but is {}", name(), key, settings.at(key));
  }
}

template <bool Decoupled>
void BasicAdam<Decoupled>::apply(std::span<Update> updates) {
  apply_fused(updates, [&](size_t group) {
    const Settings& s = settings(group);
    return AdamSpec{s.at("lr"), s.at("beta1"), s.at("beta2"), s.at("eps"), s.at("weight_decay"), Decoupled};
  });
}

template class BasicAdam<false>;
template class BasicAdam<true>;

}  // namespace cairn::optim
