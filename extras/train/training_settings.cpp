#include "cairn/extras/train/training_settings.h"

#include "cairn/optim/adam.h"
#include "cairn/optim/sgd.h"

namespace cairn::dist {
namespace {

using Type = OptimizerSettings::Type;

template <class Optimizer, class Options>
std::unique_ptr<optim::Optimizer> with_groups(Options options, const Parameters& parameters,
                                              const std::optional<Parameters>& undecayed) {
  auto optimizer = std::make_unique<Optimizer>(parameters, options);
  options.weight_decay = 0;
  if (undecayed) optimizer->add_param_group(*undecayed, options);
  return optimizer;
}

}  // namespace

std::string to_string(const OptimizerSettings& o) {
  if (o.type == Type::sgd) {
    return fmt::format("SGD, lr {:g}, momentum {:g}{}, dampening {:g}, weight decay {:g}", o.lr, o.momentum,
                       o.nesterov ? " (Nesterov)" : "", o.dampening, o.weight_decay);
  }
  return fmt::format("{}, lr {:g}, betas {:g} and {:g}, eps {:g}, weight decay {:g}",
                     o.type == Type::adam ? "Adam" : "AdamW", o.lr, o.betas[0], o.betas[1], o.eps,
                     o.weight_decay);
}

std::unique_ptr<optim::Optimizer> make_optimizer(const TrainingSettings& settings, const Parameters& parameters,
                                                 const std::optional<Parameters>& undecayed) {
  const OptimizerSettings& o = settings.optimizer;
  std::unique_ptr<optim::Optimizer> optimizer;
  if (o.type == Type::sgd) {
    optimizer = with_groups<optim::SGD>(
        optim::SGDOptions{o.lr, o.momentum, o.dampening, o.weight_decay, o.nesterov}, parameters, undecayed);
  } else if (o.type == Type::adam) {
    optimizer = with_groups<optim::Adam>(optim::AdamOptions{o.lr, o.betas, o.eps, o.weight_decay}, parameters,
                                         undecayed);
  } else {
    optimizer = with_groups<optim::AdamW>(optim::AdamWOptions{o.lr, o.betas, o.eps, o.weight_decay}, parameters,
                                          undecayed);
  }
  optimizer->offload(open_store(settings.plan.optimizer_home));
  return optimizer;
}

}  // namespace cairn::dist
