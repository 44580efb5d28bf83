#include "apps/common/trainer.h"

#include <cmath>
#include <numeric>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/dist/fully_shard.h"
#include "cairn/optim/clipping.h"

namespace cairn::apps {
namespace {

std::unique_ptr<optim::Optimizer> make_grouped_optimizer(const nn::Module& model,
                                                         const dist::TrainingSettings& settings) {
  Parameters matrices, others;
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.requires_grad()) (parameter.shape().size() >= 2 ? matrices : others).push_back(parameter);
  }
  return dist::make_optimizer(settings, matrices, others);
}

/// The sum of the parameters' step counts, or -1 if a failed step has left the optimizer inconsistent.
int64_t count_updates(const optim::Optimizer& optimizer) {
  try {
    int64_t count = 0;
    for (const Parameter& parameter : optimizer.parameters()) count += optimizer.steps(parameter);
    return count;
  } catch (const Error&) {
    return -1;
  }
}

}  // namespace

Trainer::Trainer(Run& run, nn::Module& model, const OptimizerDefaults& defaults, const std::string& prefix)
    : run_(run),
      model_(model),
      prefix_(prefix),
      settings_(
          run.resolve_settings({.max_grad_norm = defaults.max_grad_norm,
                                .optimizer = {.weight_decay = defaults.weight_decay, .betas = defaults.betas},
                                .warmup_steps = defaults.warmup_steps,
                                .total_steps = run.options().steps})),
      optimizer_(make_grouped_optimizer(model, settings_)),
      schedule_(settings_.curve ? optim::Schedule(*optimizer_, settings_.curve)
                                : optim::LambdaLR(*optimizer_, defaults.decay, defaults.warmup_steps)),
      scaler_(settings_.scaler) {
  run.state()
      .add(prefix + "optimizer", *optimizer_)
      .add(prefix + "schedule", schedule_)
      .add(prefix + "scaler", scaler_);
  run.add_lr_change_handler([this] {
    for (size_t group = 0; group < optimizer_->group_count(); ++group)
      schedule_.set_base_lr(settings_.optimizer.lr, group);
  });
}

Loss Trainer::run_passes(const Batch& batch,
                         const std::function<void(const Tensor&, bool)>& consume_loss) const {
  const dist::ProcessGroup& ranks = run_.mesh().data;
  Loss loss;
  int64_t rows = 0;  // The maximum over the ranks, since all must make the same passes.
  for (const auto& [rank_rows, rank_targets] :
       ranks.exchange_values(std::array{batch.rows, batch.targets}, "count targets")) {
    rows = std::max(rows, rank_rows);
    loss.targets += rank_targets;
  }
  std::vector<Tensor> partial_losses;
  // Later passes need no more memory than the second, which has the first one's gradients.
  if (run_.is_trial()) rows = std::min(rows, 2 * settings_.micro_batch);
  for (int64_t first = 0, end = 0; first < rows; first = end) {
    end = first + settings_.micro_batch;
    Tensor partial_loss;
    {
      const Autocast precision(settings_.dtype);
      partial_loss = batch.summed_loss(std::min(first, batch.rows), std::min(end, batch.rows)) /
                     std::max<int64_t>(loss.targets, 1);
    }
    consume_loss(partial_loss, end >= rows);
    partial_losses.push_back(partial_loss.detach());
  }
  double local_loss = 0;
  for (const Tensor& partial_loss : partial_losses)
    local_loss += partial_loss.item();  // Only now, so that an accelerator can run ahead.
  const std::vector<double> all = ranks.exchange_values(local_loss, "sum losses");
  loss.mean = std::accumulate(all.begin(), all.end(), 0.0);
  return loss;
}

Loss Trainer::step(const Batch& batch) {
  const Loss loss = run_passes(batch, [&](const Tensor& partial_loss, bool last) {
    // Below stage 2 every rank has unsharded gradients, so it reduces them once.
    const dist::Accumulate defer_reduction(!last && settings_.plan.stage < 2);
    const Tensor rank_loss = partial_loss * run_.mesh().data.size();  // The ranks' gradients are averaged.
    (run_.is_trial() ? rank_loss : scaler_.scale(rank_loss)).backward();
  });
  if (run_.is_trial()) {
    run_trial_update();
    return loss;
  }
  run_.check_finite("loss", loss.mean);
  const bool has_overflowed = !scaler_.unscale_(*optimizer_);
  if (!has_overflowed) {
    const Parameters& parameters = optimizer_->parameters();
    const double limit = settings_.max_grad_norm;
    run_.check_finite(
        "gradient's norm",
        (limit > 0 ? optim::clip_grad_norm_(parameters, limit) : optim::grad_norm(parameters)).item());
  } else if (scaler_.is_scale_exhausted()) {
    throw DivergenceError(fmt::format("the gradients overflow at step {} with the minimum loss scale {:g}",
                                      run_.step() + 1, scaler_.get_scale()));
  }
  run_.begin_update(loss.mean);
  if (settings_.scaler.enabled) {
    run_.add_log_value(prefix_ + "loss_scale", scaler_.get_scale());
    run_.add_log_value(prefix_ + "skipped", has_overflowed ? 1 : 0);
  }
  if (has_overflowed) {
    run_.print_notice(fmt::format(
        "Step {}: skipped the {}optimizer update; the gradients overflowed in {} at loss scale {:g}.",
        run_.step() + 1, prefix_, settings_.dtype, scaler_.get_scale()));
  } else {
    step_optimizer();
    schedule_.step();
  }
  scaler_.update();
  optimizer_->zero_grad();
  return loss;
}

/// An optimizer of its own, with a learning rate of 0, allocates what the real one will.
void Trainer::run_trial_update() {
  std::unique_ptr<optim::Optimizer>& optimizer = run_.get_trial_optimizers()[prefix_];
  if (!optimizer) {
    dist::TrainingSettings settings = settings_;
    settings.optimizer.lr = 0;
    optimizer = make_grouped_optimizer(model_, settings);
  }
  if (std::isfinite(optim::clip_grad_norm_(optimizer->parameters(), 1).item())) optimizer->step();
  optimizer->zero_grad();
}

void Trainer::step_optimizer() {
  const int64_t count_before = count_updates(*optimizer_);
  try {
    scaler_.step(*optimizer_);
  } catch (const std::exception&) {
    const int64_t count_after = count_updates(*optimizer_);
    if (count_after == count_before) run_.get_transaction().set_updating(false);
    if (count_after <= count_before) throw;
    run_.get_transaction().defer_error(std::current_exception());  // A full disk, after a complete update.
  }
}

void Trainer::check_updated() const {
  check(schedule_.steps() > 0,
        "none of the {} steps updated the weights, since the gradients overflowed in {} in each; give more "
        "--steps, which lets the loss scale fall, or another --dtype",
        run_.step(), settings_.dtype);
}

Loss Trainer::evaluate(const Batch& batch) const {
  const NoGrad no_grad;
  return run_passes(batch, [](const Tensor& /*partial_loss*/, bool /*last*/) {});
}

}  // namespace cairn::apps
