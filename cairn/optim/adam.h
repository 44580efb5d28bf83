// Adam and AdamW, with PyTorch's defaults and numerics. A step is one pass over each parameter.
#pragma once

#include <array>
#include <concepts>
#include <optional>

#include "cairn/optim/optimizer.h"

namespace cairn::optim {

template <bool Decoupled>
struct BasicAdamOptions {
  double lr = 1e-3;
  std::array<double, 2> betas{0.9, 0.999};  ///< The settings "beta1" and "beta2".
  double eps = 1e-8;
  double weight_decay = Decoupled ? 1e-2 : 0;
};

/// The options of an added parameter group. Omitted ones have the constructor's values.
struct AdamGroupOptions {
  std::optional<double> lr{};
  std::array<std::optional<double>, 2> betas{};
  std::optional<double> eps{};
  std::optional<double> weight_decay{};
};

template <bool Decoupled>
class BasicAdam final : public Optimizer {
 public:
  using Options = BasicAdamOptions<Decoupled>;

  explicit BasicAdam(const Parameters& parameters, const Options& options = {}) : defaults_(options) {
    add_param_group(parameters, {});
  }
  void add_param_group(const Parameters& parameters, const AdamGroupOptions& options);
  /// Takes every setting from `options`. It is a template so that a braced list selects the other overload.
  template <std::same_as<Options> T>
  void add_param_group(const Parameters& parameters, const T& options) {
    add_param_group(parameters,
                    {options.lr, {options.betas[0], options.betas[1]}, options.eps, options.weight_decay});
  }

  std::string_view name() const override { return Decoupled ? "AdamW" : "Adam"; }
  std::span<const std::string_view> buffer_names(const Settings& settings) const override;
  void validate(const Settings& settings) const override;
  bool is_elementwise() const override { return true; }

 private:
  void apply(std::span<Update> updates) override;

  Options defaults_;
};

/// Adds the weight decay to the gradient.
using Adam = BasicAdam<false>;
using AdamOptions = BasicAdamOptions<false>;
/// Decays the weight itself.
using AdamW = BasicAdam<true>;
using AdamWOptions = BasicAdamOptions<true>;

extern template class BasicAdam<false>;
extern template class BasicAdam<true>;

}  // namespace cairn::optim
