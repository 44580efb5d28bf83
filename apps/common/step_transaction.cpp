#include "apps/common/step_transaction.h"

#include <algorithm>

#include "apps/common/stop_signals.h"
#include "cairn/nn/module.h"
#include "cairn/tensor/observer.h"

namespace cairn::apps {
namespace {

constexpr std::string_view kAbandonLabel = "abandon the step";

/// Not an `Error`, so that `in_context` passes it through.
class StepAbandoned : public std::exception {};

/// Throws at the start of the first op or backward rule after a stop signal.
class StopSignalObserver final : public Observer {
 public:
  explicit StopSignalObserver(bool& is_enabled) : is_enabled_(is_enabled) {}

  void entered(const Activity& activity) override {
    if (get_stop_signal() == 0 || !is_enabled_ || std::uncaught_exceptions() > 0) return;
    if (activity.kind != Activity::Kind::op && activity.kind != Activity::Kind::rule) return;
    is_enabled_ = false;
    throw StepAbandoned();
  }

 private:
  bool& is_enabled_;
};

struct StepStatus {
  bool must_stop = false;
  bool requests_save = false;
};

/// The disjunction of all ranks' statuses.
StepStatus reduce_statuses(StepStatus status) {
  for (const StepStatus& remote : dist::world().exchange_values(status, "check the step")) {
    status.must_stop |= remote.must_stop;
    status.requests_save |= remote.requests_save;
  }
  return status;
}

/// The highest signal, and the error of the lowest rank that has one.
TrainingOutcome merge_outcomes(const TrainingOutcome& local, int64_t commit_count) {
  const dist::ProcessGroup world = dist::world();
  const auto statuses = world.exchange_values(
      std::array<int64_t, 3>{local.signal, local.has_diverged ? 1 : 0, local.is_consistent ? commit_count : -1},
      "compare the steps");
  const std::vector<std::string> errors = world.exchange(local.error, "compare the errors");
  TrainingOutcome merged;
  for (size_t rank = 0; rank < statuses.size(); ++rank) {
    const auto [signal, has_diverged, remote_commit_count] = statuses[rank];
    merged.signal = std::max(merged.signal, static_cast<int>(signal));
    merged.has_diverged |= has_diverged != 0;
    merged.is_consistent &= remote_commit_count == commit_count;
    if (merged.error.empty() && !errors[rank].empty())
      merged.error = errors[rank] + (rank > 0 ? fmt::format(" (on rank {})", rank) : "");
  }
  return merged;
}

}  // namespace

TrainingOutcome StepTransaction::run(const dist::Mesh& mesh, const std::function<void()>& action) {
  const Override running(is_running_, true);
  committed_ = take_snapshot();
  TrainingOutcome local;
  try {
    const Override interruptible(is_interruptible_, true);
    const StopSignalObserver observer(is_interruptible_);
    action();
    synchronize_ranks();
    return {};
  } catch (const StepAbandoned&) {
    local.signal = get_stop_signal();
  } catch (const std::exception& error) {
    // A collective that failed on another rank's barrier is a consequence, and that rank reports the cause.
    if (std::string_view(error.what()).find(kAbandonLabel) == std::string_view::npos)
      local.error = error.what();
    local.has_diverged = dynamic_cast<const DivergenceError*>(&error) != nullptr;
    local.signal = get_stop_signal();
  }
  local.is_consistent = !is_updating_;
  try {
    return abandon_step(mesh, local);
  } catch (const Error&) {  // A rank has exited or timed out, so its shards are unavailable.
    if (local.error.empty()) throw;
    throw Error(local.error);
  }
}

TrainingOutcome StepTransaction::abandon_step(const dist::Mesh& mesh, const TrainingOutcome& local) {
  // Their destructors wait, and ignore the mismatch.
  const dist::Pending data_barrier = mesh.data.barrier(kAbandonLabel);
  const dist::Pending tensor_barrier = mesh.tensor.barrier(kAbandonLabel);
  if (!is_stop_agreed_) reduce_statuses({.must_stop = true});
  for (nn::Module* model : models_) model->zero_grad();
  restore_snapshot(committed_);
  return merge_outcomes(local, commit_count_);
}

bool StepTransaction::synchronize_ranks(bool requests_save) {
  is_interruptible_ = false;
  if (deferred_error_) std::rethrow_exception(deferred_error_);
  const StepStatus result =
      reduce_statuses({.must_stop = get_stop_signal() != 0, .requests_save = requests_save});
  is_stop_agreed_ = result.must_stop;
  if (result.must_stop) throw StepAbandoned();
  return result.requests_save;
}

void StepTransaction::run_on_committed_state(const std::function<void()>& action) {
  const Snapshot current = take_snapshot();
  restore_snapshot(committed_);
  action();
  restore_snapshot(current);
}

void StepTransaction::run_and_roll_back(const std::function<void()>& action) {
  const Snapshot initial = take_snapshot();
  action();
  restore_snapshot(initial);
}

void StepTransaction::commit() {
  committed_ = take_snapshot();
  ++commit_count_;
  is_updating_ = false;
  is_interruptible_ = true;
}

StepTransaction::Snapshot StepTransaction::take_snapshot() const {
  Snapshot snapshot{default_generator().state()};
  for (const nn::Stateful* part : parts_) snapshot.parts.push_back(part->state());
  for (const nn::Module* model : models_) snapshot.buffers.push_back(model->named_buffers());
  return snapshot;
}

void StepTransaction::restore_snapshot(const Snapshot& snapshot) const {
  default_generator().set_state(snapshot.random_state);
  for (size_t i = 0; i < parts_.size(); ++i) parts_[i]->load_state(snapshot.parts[i]);
  for (size_t i = 0; i < models_.size(); ++i) {
    const nn::Named<Tensor>& buffers = snapshot.buffers[i];
    models_[i]->update_buffers([&](const std::string& name, const Tensor& current) {
      const auto found = std::find_if(buffers.begin(), buffers.end(),
                                      [&](const auto& buffer) { return buffer.first == name; });
      return found != buffers.end() ? found->second : current;
    });
  }
}

}  // namespace cairn::apps
