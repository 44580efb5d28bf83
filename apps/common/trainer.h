// One training step, for any model: micro-batches, loss scaling, clipping, the optimizer and its schedule.
//
//   Trainer trainer(run, model, {.decay = decay, .warmup_steps = 20});
//   if (!run.start("tokens", largest_batch)) return 0;
//   run.train([&] { while (run.next_step()) run.end_step(trainer.step(next_batch())); });
#pragma once

#include "apps/common/run.h"
#include "cairn/optim/grad_scaler.h"
#include "cairn/optim/schedules.h"

namespace cairn::apps {

/// A program's default settings for AdamW and the schedule. The peak rate is --lr. --deepspeed may
/// replace them.
struct OptimizerDefaults {
  std::array<double, 2> betas{0.9, 0.999};
  double weight_decay = 0;  ///< For matrices, not for biases and the gains of norms.
  /// The rate's factor, by steps since the warm-up.
  std::function<double(int64_t step)> decay = [](int64_t /*step*/) { return 1.0; };
  int64_t warmup_steps = 0;
  double max_grad_norm = 1;
};

class Trainer {
 public:
  /// Trains the parameters that are not frozen, and adds its own state to the run's. Make it
  /// after `run.prepare_model` and before `run.start`. If there are several, each needs a `prefix` for that
  /// state's names.
  Trainer(Run& run, nn::Module& model, const OptimizerDefaults& defaults, const std::string& prefix = "");
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Takes one optimizer step on the mean loss of all ranks' targets, --batch rows at a time. Every target
  /// counts equally, however they are spread over passes and ranks.
  /// In a trial it needs the same memory, but changes no weight.
  Loss step(const Batch& batch);
  /// The same loss, with no step and no gradients.
  Loss evaluate(const Batch& batch) const;

  /// Call it after the last step. Throws if the gradients overflowed in all of them.
  void check_updated() const;

 private:
  /// Calls `consume_loss` with each pass's term of the mean loss, and whether the pass is the last.
  Loss run_passes(const Batch& batch, const std::function<void(const Tensor&, bool)>& consume_loss) const;

  void step_optimizer();
  void run_trial_update();

  Run& run_;
  nn::Module& model_;
  std::string prefix_;
  dist::TrainingSettings settings_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  optim::Schedule schedule_;
  optim::GradScaler scaler_;
};

}  // namespace cairn::apps
