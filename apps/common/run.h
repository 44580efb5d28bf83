// The infrastructure of a training loop: flags, the memory plan, the progress bar, the log, Ctrl-C, saving and
// resuming. Under mpirun every rank makes the same calls, and only rank 0 prints and logs.
//
//   Run run(options, flags);
//   run.prepare_model(model, blocks);
//   run.state().add("model", model).add("optimizer", optimizer);
//   if (!run.start("tokens", largest_batch)) return 0;
//   const bool completed = run.train([&] { while (run.next_step()) run.end_step(trainer.step(...)); });
//   if (completed) run.finish();
#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>

#include "apps/common/console.h"
#include "apps/common/flags.h"
#include "apps/common/memory_plan.h"
#include "apps/common/output_guard.h"
#include "apps/common/scaling.h"
#include "apps/common/step_estimate.h"
#include "apps/common/step_log.h"
#include "apps/common/step_transaction.h"
#include "apps/common/stop_signals.h"
#include "cairn/extras/train/directory_transaction.h"
#include "cairn/extras/train/loader.h"
#include "cairn/extras/train/training_state.h"

namespace cairn::apps {

/// The flags that all training programs have. Each program sets its own defaults.
struct TrainingOptions {
  int64_t steps = 100;
  int64_t batch = 16;
  int64_t accumulate = 1;
  double lr = 1e-3;
  int64_t seed = 0;
  std::string dtype = "f32";
  std::string device = "cpu";
  MemoryOptions memory{};
  ScalingOptions scaling{};
  std::string log{}, save{}, resume{};
  int64_t save_every = 0;
  bool overwrite = false, dry_run = false;

  void add_to(Flags& flags);
};

/// This rank's examples in one batch. It may have none.
struct Batch {
  int64_t rows = 0;
  int64_t targets = 0;  ///< The number that contribute to the loss.
  /// The sum of the losses of the targets in rows [first, end). With no rows it must still call the model,
  /// since other ranks do.
  std::function<Tensor(int64_t first, int64_t end)> summed_loss{};
};

/// What `Run::start` needs to estimate and check the memory of a step.
struct LargestBatch {
  PassSizes sizes{};
  /// Runs `Trainer::step` on that batch, and any evaluation that may need more memory. `Run::is_trial` is true
  /// meanwhile, and the random state and the buffers are restored afterwards.
  std::function<void()> run_step{};
  std::string size_flags{};  ///< The flags that reduce the size of an example, such as "--seq".
};

/// The mean loss of some targets, and their number.
struct Loss {
  double mean = 0;
  int64_t targets = 0;

  Loss& operator+=(const Loss& other) {
    targets += other.targets;
    if (other.targets > 0)
      mean += (other.mean - mean) * static_cast<double>(other.targets) / static_cast<double>(targets);
    return *this;
  }
};

/// The file in which a run records its id in the directory of its results.
inline constexpr const char* kRunIdName = ".cairn-run-id";

class Run {
 public:
  /// Takes parsed flags. With --resume, it first sets them from the save. The memory budget applies from here
  /// on.
  Run(const TrainingOptions& options, Flags& flags);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  const TrainingOptions& options() const { return options_; }
  Device device() const { return device_; }
  DType dtype() const { return parse_dtype(options_.dtype); }
  const dist::Mesh& mesh() const { return mesh_; }
  /// All ranks, for collective file writes.
  const std::shared_ptr<const Communicator>& get_communicator() const { return communicator_; }
  bool is_leader() const { return communicator_->rank() == 0; }
  /// Runs `action` on rank 0. Its exception is rethrown on every rank.
  void run_on_leader(const std::function<void()>& action) const;
  /// The program's `defaults`, overridden by the flags and --deepspeed. `start` prints the result.
  const dist::TrainingSettings& resolve_settings(const dist::TrainingSettings& defaults);
  bool resumed() const { return !options_.resume.empty(); }

  /// Add everything that training changes, before `start`.
  optim::TrainingState& state() { return state_; }
  /// Adds a part that changes before the optimizer update, and must be restored if the step is abandoned.
  void add_data_position(const std::string& name, nn::Stateful& sampler);
  /// Loads one part of the resumed save now, for values that are needed to construct the other parts.
  template <class T>
  void peek(const std::string& name, T& part) const {
    optim::TrainingState(communicator_).add(name, part).load(options_.resume, {.partial = true});
  }
  /// An object that is saved with the flags. It starts as the resumed save's, and `start` does not reload it.
  Json& notes() { return settings_["notes"]; }
  /// Moves a model to the device, and applies the memory and sharding flags to its `blocks`, such as
  /// `ModuleSelection{}.among<nn::Gpt2Block>()`. The model must outlive the steps. If there are several, each
  /// needs a `name` for the report.
  void prepare_model(nn::Module& model, const ModuleSelection& blocks, const std::string& name = "");
  /// For a loader that gives this rank its examples of one step, in the order that --seed sets.
  nn::LoaderOptions get_loader_options() const;
  /// Add all inputs before `start`, which checks that no output overwrites one.
  OutputGuard& get_output_guard() { return outputs_; }
  /// Adds --out. Its existing files are replaced only if this run wrote them, or with --overwrite.
  void set_result_directory(Output output) { result_directory_ = std::move(output); }
  /// A collective form of `OutputGuard::create_unique_directory`.
  std::filesystem::path create_unique_directory(const std::filesystem::path& base);
  /// The path or name that the resumed run recorded, as it is reached from the current working directory.
  std::string locate_saved_path(const std::string& path, PathKind kind) const;

  /// For the temporary files of a data set.
  const std::filesystem::path& get_scratch_directory() const { return memory_->get_scratch_directory(); }
  int64_t get_host_budget_bytes() const { return memory_->get_host_budget_bytes(); }
  /// Rejects, before any is allocated, a model or batch that cannot fit in this machine. The counts are lower
  /// bounds on the trained weights and on the activations that are alive at once.
  void check_fits(double parameters, double activations) const;

  /// Adds a Hugging Face model to each save. `stage` writes it, and both are committed atomically.
  void set_model_export(std::function<void(nn::DirectoryTransaction&)> stage) {
    stage_model_export_ = std::move(stage);
  }
  /// `action` runs once `start` has loaded a save whose --lr differs from the current one.
  void add_lr_change_handler(std::function<void()> action) { lr_change_handlers_.push_back(std::move(action)); }

  /// The collective `action` runs before each save, to add `notes` that are computed in the background.
  void set_notes_handler(std::function<void()> action) { complete_notes_ = std::move(action); }
  bool is_saving() const { return !save_directory_.empty(); }

  /// Prints the memory plan and checks the budget. With --dry-run it then returns false. Otherwise it
  /// checks and locks all outputs, resumes, and starts to record stop signals. Speed is shown in targets, which
  /// are called `unit`s. Until now the program may still set --steps, such as from the size of its data.
  [[nodiscard]] bool start(const std::string& unit, const LargestBatch& largest_batch);
  /// Whether the current step only checks the budget, and must change no state.
  bool is_trial() const { return is_trial_; }
  /// The optimizers of trial steps, by the prefix of their trainer. They are destroyed before training.
  std::map<std::string, std::unique_ptr<optim::Optimizer>>& get_trial_optimizers() { return trial_optimizers_; }

  /// Runs `action`, which contains the steps and any evaluation. A signal or an error on any rank abandons it,
  /// and saves the last completed step. It then rethrows the error, or returns false.
  bool train(const std::function<void()>& action);
  /// Begins a step, or returns false after the last one. Throws if the loss of that one has exploded.
  bool next_step();
  /// Call it between the backward pass and the update, once `loss` and the gradients are known to be finite.
  /// Periodic saves are written here, and postponed while `loss` shows that the weights are diverging.
  void begin_update(double loss);
  /// For a step with several updates, and for an update that throws.
  StepTransaction& get_transaction() { return transaction_; }
  /// Adds a value to the log line of the current step.
  void add_log_value(const std::string& key, double value) { log_values_.emplace_back(key, value); }
  /// Prints a line without overwriting the progress bar.
  void print_notice(const std::string& text);
  /// Commits, shows and logs the step.
  void end_step(const Loss& loss);
  /// The steps that are done, those before --resume included.
  int64_t step() const { return step_; }
  /// Throws a `DivergenceError` if `value` is not finite.
  void check_finite(std::string_view what, double value) const;

  /// The exit status if Ctrl-C or another signal has asked any rank to stop, and otherwise 0. A collective,
  /// which is not allowed within `train`.
  int get_signal_exit_status() const;
  /// After `train` has completed: runs the collective `write_results`, and saves even if that throws.
  void finish(const std::function<void()>& write_results = {});

  /// Prints the peak memory of this process's steps, and what the budget did in them. It computes nothing.
  void print_memory_summary() const;

 private:
  dist::Plan get_model_plan() const;
  std::string get_output_path() const;
  void plan_memory(const LargestBatch& batch);
  void read_saved_settings();
  void choose_save_directory();
  void acquire_outputs();
  void open_log();
  void load_save();
  bool is_save_due() const;
  double get_last_loss() const;
  bool has_loss_exploded(double loss) const;
  void write_save(const std::filesystem::path& directory);
  std::string write_save_or_fallback();
  void write_periodic_save();
  void write_final_save();
  std::string save_after_error(const TrainingOutcome& outcome);
  std::string format_resume_command(const std::filesystem::path& directory) const;

  const TrainingOptions& options_;
  const Flags& flags_;
  std::string program_;
  std::function<void(nn::DirectoryTransaction&)> stage_model_export_;
  std::vector<std::function<void()>> lr_change_handlers_;
  std::function<void()> complete_notes_;
  std::optional<StopSignalScope> stop_signals_;
  OutputGuard outputs_;
  Output result_directory_{};
  std::shared_ptr<const Communicator> communicator_;
  Device device_;
  std::optional<Scaling> scaling_;
  dist::DeepSpeedConfig config_;
  dist::Mesh mesh_;
  std::optional<MemoryPlan> memory_;
  Parameters parameters_;  // Of all models.
  std::map<std::string, std::unique_ptr<optim::Optimizer>> trial_optimizers_;
  optim::TrainingState state_;
  StepTransaction transaction_;
  Json settings_, resumed_settings_;
  int64_t step_ = 0;  // Steps that are done.
  int64_t first_step_ = 0;
  bool was_finished_ = false;
  bool in_step_ = false, is_trial_ = false;
  int64_t peak_ = 0, activation_peak_ = 0;
  // The budget's work in all steps, and its counters when the current step began.
  TransferBytes transfers_{}, transfers_before_step_{};
  int64_t dropped_bytes_ = 0, dropped_bytes_before_step_ = 0;
  Clock::time_point step_start_, saved_at_;
  std::filesystem::path save_directory_;      // Empty if the run does not save.
  std::filesystem::path fallback_directory_;  // Created when a save to `save_directory_` fails.
  std::filesystem::path latest_save_;         // The directory that was last written or resumed.
  int64_t saved_commit_count_ = 0;
  bool has_updated_in_step_ = false;
  nn::Named<double> log_values_;
  std::optional<ProgressBar> progress_;
  std::optional<StepLog> log_;
};

}  // namespace cairn::apps
