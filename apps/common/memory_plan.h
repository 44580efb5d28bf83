// The flags that trade memory for time, which every program has. None of them changes a result.
#pragma once

#include <optional>
#include <string>

#include "apps/common/flags.h"
#include "cairn/checkpoint/budget.h"
#include "cairn/checkpoint/modules.h"

namespace cairn {
class MemoryReport;
}

namespace cairn::apps {

struct MemoryOptions {
  std::string checkpoint = "auto";
  std::string budget = "auto";
  std::string host_budget = "auto";
  std::string offload = "auto";
  std::string report{};
  bool profile = false;  ///< Makes the summary of a report, even with no file.

  /// Adds --budget, --host-budget and --offload.
  void add_budget_flags(Flags& flags);
  /// Adds those, --checkpoint and --report.
  void add_to(Flags& flags);

  bool has_budget() const { return budget != "none"; }
  /// Whether --offload names a store.
  bool has_offload() const { return offload != "none" && offload != "auto"; }
  /// Whether every saved tensor goes to that store, instead of those that a budget chooses.
  bool has_fixed_offload() const {
    return has_offload() && (!has_budget() || (budget == "auto" && checkpoint != "auto"));
  }
  /// none, selective or full. A budget needs no regions, so with one "auto" is none.
  std::string regions() const { return checkpoint != "auto" ? checkpoint : has_budget() ? "none" : "full"; }
  /// The effective flags, as on a command line.
  std::string format_flags() const;
};

/// The options of the regions of `--checkpoint mode`, if it has any.
std::optional<CheckpointOptions> make_checkpoint_options(std::string_view mode);
/// Makes each `Block` of a model such a region.
template <class Block>
void checkpoint_blocks(nn::Module& model, std::string_view mode) {
  clear_checkpoints(model);
  if (const std::optional<CheckpointOptions> regions = make_checkpoint_options(mode))
    checkpoint_modules<Block>(model, *regions);
}

struct TransferBytes {
  int64_t read = 0, written = 0;
};

/// Applies --budget, --host-budget, --offload and --report during its lifetime. Construct it before the model,
/// so that the budget covers the weights, and call `enforce` before the model first runs.
class MemoryPlan : public Scope {
 public:
  /// A collective. By default the budget's store is an unnamed file beside `output_path`. Throws, naming the
  /// flag, for an invalid size, or a directory or file that cannot be written.
  [[nodiscard]] MemoryPlan(const MemoryOptions& options, Device device,
                           const std::filesystem::path& output_path = {});
  ~MemoryPlan() override;

  /// Until this call a budget is at least 32 MiB, so that a smaller one does not fail before `check_budget`.
  void enforce();
  /// A collective that runs `trial` once. If that exceeds the budget of any rank, it throws an error that names
  /// a sufficient budget, and `remedy`, such as "lower --batch".
  void check_budget(const std::function<void()>& trial, std::string remedy) const;

  /// One line for each flag that does not have its documented effect.
  const std::string& get_warnings() const { return warnings_; }

  /// Gives the report the names of a model that outlives the steps.
  void name_modules(nn::Module& model, const std::string& prefix = "") { models_.emplace_back(prefix, &model); }
  /// Call around each step. The report is of the second, since the first also allocates the optimizer's state;
  /// or of the only one.
  void begin_step(bool is_last);
  void end_step();
  void abandon_step();
  /// The report as text, once it has been written.
  const std::string& get_report_summary() const { return summary_; }

  const std::optional<int64_t>& get_budget_bytes() const { return budget_bytes_; }
  /// The budget on the CPU, and otherwise --host-budget.
  int64_t get_host_budget_bytes() const { return host_budget_bytes_; }
  /// All zero without a budget.
  BudgetStats get_budget_stats() const { return budget_ ? budget_->stats() : BudgetStats{}; }
  /// What the budget has transferred so far, in all categories.
  TransferBytes count_transfers() const;
  /// On a disk: --offload, or else beside the output. Empty if there is none.
  const std::filesystem::path& get_scratch_directory() const { return scratch_directory_; }
  /// Null if the budget cannot write.
  const std::shared_ptr<OffloadStore>& get_budget_store() const { return budget_options_.offload; }
  /// Of the fixed policy's store, or else of the budget's.
  OffloadStats get_offload_stats() const;

 private:
  void open_budget_store(const std::filesystem::path& output_path);

  MemoryOptions options_;
  BudgetOptions budget_options_;
  std::optional<int64_t> budget_bytes_;
  int64_t available_bytes_ = 0;  // For this rank, when it started.
  int64_t host_budget_bytes_ = 0;
  std::filesystem::path scratch_directory_;
  nn::Named<nn::Module*> models_;
  std::string warnings_, summary_;
  int64_t step_count_ = 0;
  std::shared_ptr<OffloadStore> named_store_;  // That of --offload.
  std::optional<MemoryBudget> budget_;
  std::optional<Offload> offload_;
  std::unique_ptr<MemoryReport> report_;
};

}  // namespace cairn::apps
