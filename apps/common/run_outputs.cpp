// The output paths of a run, and its saves.
#include <algorithm>

#include "apps/common/run.h"
#include "cairn/nn/piece_file.h"

namespace cairn::apps {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::minutes kSaveInterval{10};

/// Such as "cairn-lora-train-run".
std::string make_default_save_name(std::string program) {
  std::replace(program.begin(), program.end(), ' ', '-');
  return program + "-run";
}

/// A sibling of `directory`, whether that was specified as "run", "run/" or ".".
fs::path append_suffix(const fs::path& directory, const std::string& suffix) {
  const std::string name = directory.filename();
  const bool has_name = !name.empty() && name != "." && name != "..";
  return (has_name ? directory : resolve_path(directory)).string() + suffix;
}

std::string get_saved_string(const Json& settings, const char* key) {
  return settings.is_object() ? json_find<std::string>(settings, key).value_or("") : "";
}

std::string read_run_id(const fs::path& directory) {
  const fs::path path = resolve_path(directory) / kRunIdName;
  return path_exists(path) ? read_file(path, 4096) : "";
}

}  // namespace

std::string Run::locate_saved_path(const std::string& path, PathKind kind) const {
  const bool is_keyword = path == "auto" || path == "none" || path == "host";
  if (fs::path(path).is_absolute() || (kind == PathKind::optional && is_keyword)) return path;
  const fs::path current = resolve_path("."), save = resolve_path(options_.resume);
  const fs::path original = get_saved_string(resumed_settings_, "working_directory");
  // First as if the working directory had been moved or copied with the save. Older saves do not record it.
  std::array<fs::path, 2> bases{current, save.parent_path()};
  if (!original.empty()) {
    const fs::path original_save = get_saved_string(resumed_settings_, "save_directory");
    bases = {resolve_path(save / original.lexically_relative(original_save)), original};
  }
  const auto join = [&](const fs::path& base) { return base == current ? path : (base / path).string(); };
  for (const fs::path& base : bases) {
    if (path_exists(base / path)) return join(base);
  }
  return kind == PathKind::output && path_exists(original) ? join(original) : path;
}

fs::path Run::create_unique_directory(const fs::path& base) {
  return nn::run_on_all_ranks(communicator_.get(), "create a directory", [&] {
    return is_leader() ? outputs_.create_unique_directory(base).string() : "";
  })[0];
}

void Run::choose_save_directory() {
  check(options_.save != "none" || !flags_.is_provided("save-every"),
        "--save-every conflicts with --save none");
  if (!options_.save.empty()) {
    if (options_.save != "none") save_directory_ = options_.save;
    return;
  }
  if (resumed() && step_ == options_.steps) return;
  if (resumed() && !was_finished_) {
    save_directory_ = options_.resume;
    return;
  }
  save_directory_ = in_context("give --save DIR or --save none", [&] {
    return create_unique_directory(resumed()
                                       ? append_suffix(options_.resume, fmt::format("-step{}", options_.steps))
                                       : fs::path(make_default_save_name(program_)));
  });
}

void Run::acquire_outputs() {
  const auto is_save_file = [exports_model = static_cast<bool>(stage_model_export_)](const std::string& name) {
    return name == optim::kManifestName || (exports_model && is_model_file(name));
  };
  const std::string save_flag = options_.save.empty() && resumed() ? "--resume" : "--save";
  const std::string& report = options_.memory.report;
  std::string run_id = get_saved_string(resumed_settings_, "run_id");
  const bool has_saved_id = !run_id.empty();
  if (!has_saved_id) run_id = communicator_->exchange_bytes(unique_suffix(), "choose the run's id")[0];

  run_on_leader([&] {
    const bool continues_save = is_same_path(save_directory_, options_.resume);
    if (resumed()) {
      for (const fs::directory_entry& entry : fs::directory_iterator(options_.resume)) {
        const std::string name = entry.path().filename();
        const bool is_tensor_file = name.ends_with(".safetensors") && !is_adapter_file(name);
        if (is_save_file(name) ? !continues_save : is_tensor_file) outputs_.add_input_file(entry);
      }
    }
    if (resumed() && !result_directory_.path.empty()) {
      const std::string owner_id = read_run_id(result_directory_.path);
      const std::string saved_out = get_saved_string(resumed_settings_["flags"], "out");
      result_directory_.is_replaceable =
          has_saved_id ? owner_id == run_id
                       : is_same_path(result_directory_.path, locate_saved_path(saved_out, PathKind::output));
    }
    outputs_.add_output({save_flag, save_directory_, is_save_file, continues_save});
    outputs_.add_output(result_directory_);
    outputs_.add_output({.flag = "--log", .path = options_.log, .is_replaceable = resumed()});
    outputs_.add_output(
        {.flag = "--report",
         .path = report,
         .is_replaceable = is_same_path(report, get_saved_string(resumed_settings_, "report"))});
    outputs_.acquire(options_.overwrite);
  });
  if (!save_directory_.empty()) in_context(save_flag, [&] { state_.check_save(save_directory_); });
  run_on_leader([&] {
    if (!options_.log.empty()) in_context("--log", [&] { open_log(); });
    if (!result_directory_.path.empty() && read_run_id(result_directory_.path) != run_id)
      in_context(result_directory_.flag, [&] { write_file(result_directory_.path / kRunIdName, run_id); });
  });
  settings_["run_id"] = run_id;
  settings_["working_directory"] = resolve_path(".").string();
  if (!options_.log.empty()) settings_["log"] = resolve_path(options_.log).string();
  if (!report.empty()) settings_["report"] = resolve_path(report).string();
}

void Run::open_log() {
  const fs::path path = options_.log;
  std::optional<LogPosition> position;
  if (resumed()) {
    position = {.step = step_,
                .loss = json_find<double>(resumed_settings_, "loss"),
                .is_same_path = is_same_path(path, get_saved_string(resumed_settings_, "log")),
                .repeats_steps = step_ < options_.steps};
  }
  if (path.has_parent_path()) ensure_directory(path.parent_path());
  log_.emplace(path, position, options_.overwrite);
}

bool Run::is_save_due() const {
  if (save_directory_.empty()) return false;
  // The initial state is saved too, so that a run that diverges early can be resumed with a lower --lr.
  if (step_ == first_step_) return !resumed();
  if (options_.save_every > 0) return step_ % options_.save_every == 0;
  return is_leader() && Clock::now() - saved_at_ >= kSaveInterval;
}

void Run::write_save(const fs::path& directory) {
  try {
    if (log_) log_->sync();
  } catch (const Error& error) {  // A log error must not prevent the save.
    print_notice(fmt::format("--log: {}", error.what()));
  }
  if (complete_notes_) complete_notes_();
  settings_["save_directory"] = resolve_path(directory).string();
  if (stage_model_export_) {
    nn::DirectoryTransaction files(directory, communicator_.get());
    state_.stage(files);
    stage_model_export_(files);
    files.commit();
  } else {
    state_.save(directory);
  }
  latest_save_ = directory;
  saved_commit_count_ = transaction_.get_commit_count();
}

/// Returns a description of the failure, or an empty string if the save is in `save_directory_`.
std::string Run::write_save_or_fallback() {
  std::string failure;
  try {
    write_save(save_directory_);
    return failure;
  } catch (const Error& error) {
    failure = error.what();
  }
  try {
    if (fallback_directory_.empty())
      fallback_directory_ = create_unique_directory(make_default_save_name(program_));
    write_save(fallback_directory_);
  } catch (const Error&) {
    return fmt::format("step {} was not saved: {}", step_, failure);
  }
  return fmt::format("{}\nStep {} was saved in {} instead. To continue: {}", failure, step_,
                     fallback_directory_.string(), format_resume_command(fallback_directory_));
}

/// Stopping on a failure would lose the steps that could not be saved.
void Run::write_periodic_save() {
  if (const std::string failure = write_save_or_fallback(); !failure.empty())
    print_notice(fmt::format("Warning: {}\nTraining continues.", failure));
  saved_at_ = Clock::now();
}

void Run::write_final_save() {
  if (save_directory_.empty()) return;
  // With no new step, `--resume A --save B` still copies the save.
  const bool is_copy = step_ == options_.steps && !is_same_path(latest_save_, save_directory_);
  if (transaction_.get_commit_count() > saved_commit_count_ || is_copy) {
    if (const std::string failure = write_save_or_fallback(); !failure.empty()) throw Error(failure);
  }
  if (!latest_save_.empty())
    print_line("Saved in {}. To continue: {}", latest_save_.string(), format_resume_command(latest_save_));
}

/// Returns the lines that tell the user what has been saved.
std::string Run::save_after_error(const TrainingOutcome& outcome) {
  std::string text;
  if (!outcome.is_consistent) {
    text = "The update failed after changing some weights, so they cannot be saved.\n";
  } else if (!save_directory_.empty() && transaction_.get_commit_count() > saved_commit_count_) {
    if (!outcome.has_diverged) {
      if (std::string failure = write_save_or_fallback(); !failure.empty()) return failure;
      return fmt::format("Step {} is saved in {}. To continue: {}", step_, latest_save_.string(),
                         format_resume_command(latest_save_));
    }
    // A lower --lr cannot recover these weights, so they must not replace the earlier save.
    const Override earlier_save(latest_save_, fs::path());
    try {
      write_save(create_unique_directory(append_suffix(save_directory_, "-diverged")));
      text = fmt::format("The diverged weights of step {} are saved in {}.\n", step_, latest_save_.string());
    } catch (const Error& error) {
      text = fmt::format("Step {} was not saved: {}\n", step_, error.what());
    }
  }
  if (latest_save_.empty()) return text + (outcome.has_diverged ? "Try a lower --lr." : "Nothing was saved.");
  return fmt::format("{}To continue from the earlier save: {}{}", text, format_resume_command(latest_save_),
                     outcome.has_diverged ? fmt::format(" --lr {:g}", options_.lr / 10) : "");
}

std::string Run::format_resume_command(const fs::path& directory) const {
  return fmt::format("{}{} --resume {}{}{}",
                     communicator_->size() > 1 ? fmt::format("mpirun -n {} ", communicator_->size()) : "",
                     program_, quote_for_shell(directory), step_ >= options_.steps ? " --steps N" : "",
                     options_.log.empty() ? "" : " --log " + quote_for_shell(options_.log));
}

}  // namespace cairn::apps
