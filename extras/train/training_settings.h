// The choices that make up a training run, whether a program or a DeepSpeed config makes them.
#pragma once

#include "cairn/extras/train/plan.h"
#include "cairn/optim/grad_scaler.h"
#include "cairn/optim/schedules.h"

namespace cairn::dist {

struct OptimizerSettings {
  enum class Type : uint8_t { adam, adamw, sgd };

  Type type = Type::adamw;
  double lr = 1e-3;
  double weight_decay = 0;
  // Adam and AdamW:
  std::array<double, 2> betas{0.9, 0.999};
  double eps = 1e-8;
  // SGD:
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
};

/// Such as "AdamW, lr 0.001, ...".
std::string to_string(const OptimizerSettings& o);

/// All that a config can set. A program fills it with its own choices, which stand wherever a config has
/// "auto" or is silent.
struct TrainingSettings {
  int64_t micro_batch = 1;   ///< Examples in one pass on one rank.
  int64_t accumulation = 1;  ///< Passes in one step.
  DType dtype = DType::f32;  ///< For `Autocast`.
  double max_grad_norm = 0;  ///< 0 means no clipping.
  OptimizerSettings optimizer{};
  optim::GradScalerOptions scaler{};  ///< A config enables it for f16, and for bf16.check_grad_overflow.
  /// For an `optim::Schedule`. If it is empty, the program keeps its own.
  optim::Schedule::Curve curve{};
  /// For a scheduler's "auto" only. 0 total steps means that their number is not known.
  int64_t warmup_steps = 0, total_steps = 0;
  Plan plan{};
  bool profile = false;  ///< Whether the program should print a `MemoryReport`'s summary of a step.
};

/// The optimizer that `settings` name, with its state where their plan specifies. `undecayed` form a second
/// group, with no weight decay.
std::unique_ptr<optim::Optimizer> make_optimizer(const TrainingSettings& settings, const Parameters& parameters,
                                                 const std::optional<Parameters>& undecayed = {});

}  // namespace cairn::dist
