// Makes training steps atomic on all ranks: a signal or an error abandons the step in progress, and leaves the
// state of the last completed one.
//
// Until its optimizer update, a step changes only gradients, the random state, the data position and buffers.
// The last three are small, so each commit copies them. Before the update the ranks confirm that none has
// failed, and a signal does not interrupt it.
//
// A rank that abandons a step never joins the step's remaining collectives. It starts a barrier on each group
// of the mesh, which matches none of them and so fails them at once. The ranks then agree on the outcome over
// `dist::world()`, which the model does not use.
#pragma once

#include <exception>
#include <functional>
#include <nlohmann/json.hpp>

#include "cairn/dist/tensor_parallel.h"
#include "cairn/nn/stateful.h"
#include "cairn/tensor/random.h"

namespace cairn::apps {

/// The weights of the last completed step produce values that are not finite.
class DivergenceError : public Error {
 public:
  using Error::Error;
};

/// The same on all ranks.
struct TrainingOutcome {
  int signal = 0;
  std::string error{};  ///< Empty if there was none.
  bool has_diverged = false;
  /// False if an update failed after changing some weights, on any rank. The state must then not be saved.
  bool is_consistent = true;
};

class StepTransaction {
 public:
  /// Adds state that changes before the update: a data position, or a model's buffers and gradients.
  void track(nn::Stateful& part) { parts_.push_back(&part); }
  void track(nn::Module& model) { models_.push_back(&model); }

  /// A collective. Runs `action` until it returns, a rank throws or a rank gets a stop signal. In the last two
  /// cases it restores the last commit, and the groups of `mesh` are no longer usable. `action` may use
  /// `dist::world()` only within `run_on_committed_state`.
  TrainingOutcome run(const dist::Mesh& mesh, const std::function<void()>& action);
  bool is_running() const { return is_running_; }

  /// A collective that throws if any rank has failed or has a stop signal. From here until `commit`, signals do
  /// not interrupt. Returns whether any rank passed `requests_save` as true.
  bool synchronize_ranks(bool requests_save = false);
  /// Runs `action`, such as a save, with the last commit in place of the tracked state. Call it right after
  /// `synchronize_ranks`.
  void run_on_committed_state(const std::function<void()>& action);
  /// Runs `action`, and then restores the tracked state. Call it outside `run`.
  void run_and_roll_back(const std::function<void()>& action);
  /// Whether the weights or the optimizer may differ from the last commit.
  void set_updating(bool is_updating) { is_updating_ = is_updating; }
  /// Makes the next `synchronize_ranks` throw the error of an update that nevertheless completed.
  void defer_error(std::exception_ptr error) { deferred_error_ = std::move(error); }
  /// Ends an update, and makes the current state the one that is restored.
  void commit();
  int64_t get_commit_count() const { return commit_count_; }

 private:
  struct Snapshot {
    RandomKey random_state{};
    std::vector<Json> parts{};
    std::vector<nn::Named<Tensor>> buffers{};
  };

  Snapshot take_snapshot() const;
  void restore_snapshot(const Snapshot& snapshot) const;
  TrainingOutcome abandon_step(const dist::Mesh& mesh, const TrainingOutcome& local);

  std::vector<nn::Stateful*> parts_;
  std::vector<nn::Module*> models_;
  Snapshot committed_;
  int64_t commit_count_ = 0;
  std::exception_ptr deferred_error_;
  bool is_running_ = false, is_interruptible_ = false, is_updating_ = false;
  bool is_stop_agreed_ = false;
};

}  // namespace cairn::apps
