// Stochastic gradient descent, with PyTorch's defaults and numerics.
#pragma once

#include <concepts>
#include <optional>

#include "cairn/optim/optimizer.h"

namespace cairn::optim {

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;  ///< Needs momentum, and no dampening.
};

/// The options of an added parameter group. Omitted ones have the constructor's values.
struct SGDGroupOptions {
  std::optional<double> lr{};
  std::optional<double> momentum{};
  std::optional<double> dampening{};
  std::optional<double> weight_decay{};
  std::optional<bool> nesterov{};
};

class SGD final : public Optimizer {
 public:
  explicit SGD(const Parameters& parameters, const SGDOptions& options = {}) : defaults_(options) {
    add_param_group(parameters, {});
  }
  void add_param_group(const Parameters& parameters, const SGDGroupOptions& options);
  /// Takes every setting from `options`. It is a template so that a braced list selects the other overload.
  template <std::same_as<SGDOptions> T>
  void add_param_group(const Parameters& parameters, const T& options) {
    add_param_group(parameters,
                    {options.lr, options.momentum, options.dampening, options.weight_decay, options.nesterov});
  }

  std::string_view name() const override { return "SGD"; }
  std::span<const std::string_view> buffer_names(const Settings& settings) const override;
  void validate(const Settings& settings) const override;
  bool is_elementwise() const override { return true; }

 private:
  void apply(std::span<Update> updates) override;

  SGDOptions defaults_;
};

}  // namespace cairn::optim
