#include "apps/common/run.h"

#include <unistd.h>

#include <cmath>

#include "apps/common/launcher.h"
#include "cairn/dist/communicator.h"
#include "cairn/nn/piece_file.h"

namespace cairn::apps {
namespace {

namespace fs = std::filesystem;

/// A run's notes identify its data. The path may differ between hosts, but the contents must be equal.
void check_same_data(const Communicator& ranks, Json notes) {
  for (Json& note : notes) {
    if (note.is_object()) note.erase("path");
  }
  const std::vector<std::string> all = ranks.exchange_bytes(notes.dump(), "compare the data");
  for (size_t rank = 1; rank < all.size(); ++rank) {
    check(all[rank] == all[0],
          "the ranks have read different data: {} on rank 0, and {} on rank {}; provide the same files to all "
          "ranks",
          all[0], all[rank], rank);
  }
}

}  // namespace

void TrainingOptions::add_to(Flags& flags) {
  constexpr OnResume kChangeable = OnResume::changeable;
  constexpr OnResume kNotSaved = OnResume::not_saved;
  flags.add("steps", &steps, "Optimizer steps in total, those before --resume included",
            {.on_resume = kChangeable});
  flags.add("batch", &batch, "Examples in one forward pass, on each data-parallel rank",
            {.max = 1 << 20, .on_resume = kChangeable});
  flags.add("accumulate", &accumulate, "Forward passes in one step",
            {.max = 1 << 16, .on_resume = kChangeable});
  flags.add("lr", &lr, "Peak learning rate", {.min = 0, .on_resume = kChangeable});
  flags.add("seed", &seed, "Seed of the weights, the data order and dropout", {.min = 0, .max = 0x1p63});
  flags.add("dtype", &dtype, "Precision of matrix products; trained weights stay in f32",
            {.choices = {"f32", "bf16", "f16"}});
  flags.add("device", &device, "Where to train",
            {.placeholder = "DEVICE", .on_resume = kChangeable, .is_setting = true});
  memory.add_to(flags);
  scaling.add_to(flags);
  flags.add("log", &log, "Write one JSON line per step", {.placeholder = "FILE", .on_resume = kNotSaved});
  flags.add("save", &save, "Save here periodically, at the end, on Ctrl-C and on errors [a new directory]",
            {.placeholder = "DIR|none", .on_resume = kNotSaved});
  flags.add("save-every", &save_every, "Steps between periodic saves; 0 means every ten minutes",
            {.min = 0, .on_resume = kChangeable});
  flags.add("resume", &resume, "Continue a saved run, with its settings",
            {.placeholder = "DIR", .on_resume = kNotSaved});
  flags.add("overwrite", &overwrite, kOverwriteHelp, {.on_resume = kNotSaved});
  flags.add("dry-run", &dry_run, "Print the memory plan, check the budget and exit", {.on_resume = kNotSaved});
}

Run::Run(const TrainingOptions& options, Flags& flags)
    : options_(options),
      flags_(flags),
      program_(flags.program()),
      communicator_(dist::peers_of(dist::world())),
      state_(communicator_) {
  if (resumed()) {
    run_on_leader([&] { wait_for_stopping_run(options.resume); });
    in_context("--resume", [&] { read_saved_settings(); });
    flags.load_saved_values(settings_["flags"], options.resume, [&](const std::string& path, PathKind kind) {
      return locate_saved_path(path, kind);
    });
  }
  first_step_ = step_;
  device_ = in_context("--device", [&] { return dist::local_device(options.device); });
  settings_["scaling"] =
      scaling_.emplace(options, flags, settings_["scaling"], dist::Cluster{communicator_->size(), device_})
          .state();
  config_ = scaling_->resolve();
  const dist::Plan& plan = config_.settings.plan;
  mesh_ = dist::make_mesh(dist::world(), plan.tensor_parallel);
  in_context("--offload-params", [&] { dist::open_store(plan.parameter_home); });
  in_context("--offload-optimizer", [&] { dist::open_store(plan.optimizer_home); });
  if (options.scaling.deepspeed != "none") outputs_.add_input_file(options.scaling.deepspeed);
  MemoryOptions memory = options.memory;
  memory.profile = config_.settings.profile && is_leader();
  if (!is_leader()) memory.report.clear();
  nn::run_on_all_ranks(communicator_.get(), "start",
                       [&] { memory_.emplace(memory, device_, get_output_path()); });
  settings_["program"] = program_;
  state_.add("settings", settings_).add("step", step_);
}

std::string Run::get_output_path() const {
  if (std::string out = flags_.find_value("out"); !out.empty()) return out;
  return options_.save.empty() || options_.save == "none" ? options_.resume : options_.save;
}

void Run::read_saved_settings() {
  peek("settings", settings_);
  peek("step", step_);
  const auto saved_by = json_get<std::string>(settings_, "program");
  check(saved_by == program_, "{} was saved by {}", options_.resume, saved_by);
  check(step_ >= 0, "{} has a negative step count", options_.resume);
  was_finished_ = step_ >= json_get<int64_t>(json_object(settings_, "flags"), "steps");
  resumed_settings_ = settings_;
  latest_save_ = options_.resume;
}

void Run::add_data_position(const std::string& name, nn::Stateful& sampler) {
  state_.add(name, sampler);
  transaction_.track(sampler);
}

void Run::prepare_model(nn::Module& model, const ModuleSelection& blocks, const std::string& name) {
  transaction_.track(model);
  model.to(device_);
  dist::apply(model, blocks, get_model_plan(), mesh());
  memory_->name_modules(model, name);
  std::ranges::copy(model.parameters(), std::back_inserter(parameters_));
}

nn::LoaderOptions Run::get_loader_options() const {
  return {.batch_size = options_.batch * options_.accumulate,
          .seed = static_cast<uint64_t>(options_.seed),
          .rank = mesh().data.rank(),
          .world_size = mesh().data.size(),
          .global_batch_size = scaling_->global_batch()};
}

const dist::TrainingSettings& Run::resolve_settings(const dist::TrainingSettings& defaults) {
  config_ = scaling_->resolve(defaults);
  return config_.settings;
}

dist::Plan Run::get_model_plan() const {
  dist::Plan plan = config_.settings.plan;
  plan.boundary_home.reset();  // `MemoryPlan` offloads the boundaries, since a budget may control that.
  return plan;
}

void Run::run_on_leader(const std::function<void()>& action) const {
  const auto run_if_leader = [&] {
    if (is_leader()) action();
  };
  if (transaction_.is_running()) return run_if_leader();  // The transaction propagates the error.
  nn::run_on_all_ranks(communicator_.get(), "wait for rank 0", run_if_leader);
}

void Run::load_save() {
  Json current = settings_;
  in_context("--resume", [&] { state_.load(options_.resume); });
  check(step_ == first_step_, "--resume: another run replaced the save in {} while this one was starting",
        options_.resume);
  settings_ = std::move(current);
  if (json_find<double>(resumed_settings_["flags"], "lr") == options_.lr) return;
  for (const std::function<void()>& handler : lr_change_handlers_) handler();
}

bool Run::start(const std::string& unit, const LargestBatch& largest_batch) {
  check(options_.steps >= step_, "--steps {} is the total, and the run in {} has already taken {}",
        options_.steps, options_.resume, step_);
  check_same_data(*communicator_, notes());
  settings_["flags"] = flags_.get_values();
  print_line("{}", describe(device_));
  print_text(scaling_->format_summary(config_) + memory_->get_warnings());
  plan_memory(largest_batch);
  if (options_.dry_run) return false;

  if (resumed()) load_save();
  stop_signals_.emplace();
  choose_save_directory();
  acquire_outputs();

  if (resumed()) print_line("Resuming {} after step {}.", options_.resume, step_);
  if (step_ == options_.steps) print_line("No steps are left; give a larger --steps to train on.");
  if (step_ == options_.steps && !options_.memory.report.empty())
    print_line("Without a step, there is no --report.");
  if (options_.save.empty() && !save_directory_.empty()) {
    print_line("Saving in {}.", save_directory_.string());
    if (was_finished_)
      print_line("{} contains a finished run. To update it instead, add --save {}.", options_.resume,
                 quote_for_shell(options_.resume));
  }
  if (!save_directory_.empty() && is_launched_by_open_mpi()) {
    print_line("Ctrl-C saves, in the background if mpirun exits first. To make mpirun wait: kill -USR1 {}",
               getpid());
  }
  progress_.emplace(step_, options_.steps, unit);
  saved_at_ = Clock::now();
  return true;
}

bool Run::train(const std::function<void()>& action) {
  TrainingOutcome outcome = transaction_.run(mesh_, action);
  progress_.reset();
  if (outcome.signal == 0 && outcome.error.empty()) return true;
  memory_->abandon_step();
  outcome.has_diverged |= has_loss_exploded(get_last_loss());
  if (!outcome.error.empty()) fail("{}\n{}", outcome.error, save_after_error(outcome));
  print_line("Stopped after step {} of {}.", step_, options_.steps);
  if (outcome.has_diverged) {
    print_line("{}", save_after_error(outcome));
  } else {
    write_final_save();
  }
  return false;
}

bool Run::next_step() {
  if (step_ >= options_.steps) {
    progress_.reset();
    if (const double loss = get_last_loss(); step_ > first_step_ && has_loss_exploded(loss)) {
      throw DivergenceError(fmt::format("the loss has grown from {:.4g} to {:.4g}, so training has diverged",
                                        json_get<double>(settings_, "initial_loss"), loss));
    }
    return false;
  }
  in_step_ = true;
  has_updated_in_step_ = false;
  reset_peak_memory(device_);
  memory_->begin_step(step_ + 1 == options_.steps);
  transfers_before_step_ = memory_->count_transfers();
  dropped_bytes_before_step_ = memory_->get_budget_stats().dropped_bytes;
  step_start_ = Clock::now();
  return true;
}

double Run::get_last_loss() const { return json_find<double>(settings_, "loss").value_or(0); }

/// Weights that are far worse than untrained ones must not replace an earlier save, even if they are finite.
bool Run::has_loss_exploded(double loss) const {
  constexpr double kMaxGrowth = 10;
  return loss > kMaxGrowth * std::max(json_find<double>(settings_, "initial_loss").value_or(loss), 1.0);
}

void Run::begin_update(double loss) {
  if (!settings_.contains("initial_loss")) settings_["initial_loss"] = loss;
  const bool is_first_update = !std::exchange(has_updated_in_step_, true);
  if (transaction_.synchronize_ranks(is_first_update && !has_loss_exploded(loss) && is_save_due())) {
    const Clock::time_point save_start = Clock::now();
    transaction_.run_on_committed_state([&] { write_periodic_save(); });
    step_start_ += Clock::now() - save_start;
    transaction_.synchronize_ranks();  // A signal during the save must not wait for another one.
  }
  transaction_.set_updating(true);
}

void Run::end_step(const Loss& loss) {
  stream(device_).synchronize();
  const double seconds = std::chrono::duration<double>(Clock::now() - step_start_).count();
  const MemoryStats memory = memory_stats(device_);
  const int64_t activations = memory[MemoryCategory::activations].peak;
  activation_peak_ = std::max(activation_peak_, activations);
  peak_ = std::max(peak_, memory.total.peak);
  dropped_bytes_ += memory_->get_budget_stats().dropped_bytes - dropped_bytes_before_step_;
  if (options_.memory.has_budget()) {
    const TransferBytes total = memory_->count_transfers();
    const int64_t read_bytes = total.read - transfers_before_step_.read;
    const int64_t written_bytes = total.written - transfers_before_step_.written;
    transfers_ = {transfers_.read + read_bytes, transfers_.written + written_bytes};
    add_log_value("read_mib", static_cast<double>(read_bytes) / (1 << 20));
    add_log_value("written_mib", static_cast<double>(written_bytes) / (1 << 20));
  }
  in_step_ = false;
  ++step_;
  settings_["loss"] = loss.mean;
  transaction_.commit();

  progress_->update(step_, loss.mean, loss.targets, memory.total.peak);
  const nn::Named<double> log_values = std::exchange(log_values_, {});
  if (log_)
    in_context("--log",
               [&] { log_->write(step_, loss.mean, log_values, seconds, memory.total.peak, activations); });
  memory_->end_step();
}

void Run::print_notice(const std::string& text) {
  if (progress_) progress_->end_line();
  print_line("{}", text);
}

void Run::check_finite(std::string_view what, double value) const {
  if (std::isfinite(value)) return;
  throw DivergenceError(fmt::format("the {} is {} at step {}, so training has diverged", what, std::abs(value),
                                    step_ + (in_step_ ? 1 : 0)));
}

int Run::get_signal_exit_status() const {
  const std::vector<int> signals = dist::world().exchange_values(get_stop_signal(), "check for Ctrl-C");
  const int signal = *std::max_element(signals.begin(), signals.end());
  return signal != 0 ? 128 + signal : 0;
}

void Run::finish(const std::function<void()>& write_results) {
  try {
    if (write_results) write_results();
  } catch (const std::exception& error) {
    fail("{}\n{}", error.what(), save_after_error({}));
  }
  write_final_save();
}

}  // namespace cairn::apps
