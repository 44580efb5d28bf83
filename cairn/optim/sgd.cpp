#include "cairn/optim/sgd.h"

#include "cairn/optim/detail/fused.h"

namespace cairn::optim {

void SGD::add_param_group(const Parameters& parameters, const SGDGroupOptions& options) {
  add_group(parameters, {{"lr", options.lr.value_or(defaults_.lr)},
                         {"momentum", options.momentum.value_or(defaults_.momentum)},
                         {"dampening", options.dampening.value_or(defaults_.dampening)},
                         {"weight_decay", options.weight_decay.value_or(defaults_.weight_decay)},
                         {"nesterov", options.nesterov.value_or(defaults_.nesterov) ? 1 : 0}});
}

std::span<const std::string_view> SGD::buffer_names(const Settings& settings) const {
  static constexpr std::string_view kName = "momentum_buffer";
  return {&kName, settings.at("momentum") != 0 ? 1U : 0U};
}

void SGD::validate(const Settings& settings) const {
  Optimizer::validate(settings);
  check(settings.at("nesterov") == 0 || (settings.at("momentum") > 0 && settings.at("dampening") == 0),
        "SGD: nesterov needs momentum and no dampening, but they are {} and {}", settings.at("momentum"),
        settings.at("dampening"));
}

void SGD::apply(std::span<Update> updates) {
  apply_fused(updates, [&](size_t group) {
    const Settings& s = settings(group);
    return SgdSpec{s.at("lr"), s.at("momentum"), s.at("dampening"), s.at("weight_decay"),
                   s.at("nesterov") != 0};
  });
}

}  // namespace cairn::optim
