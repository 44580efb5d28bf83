#include "apps/common/memory_plan.h"

#include <numeric>

#include "apps/common/console.h"
#include "apps/common/memory_limits.h"
#include "cairn/dist/process_group.h"
#include "cairn/extras/report/report.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/resources.h"

namespace cairn::apps {
namespace {

constexpr int64_t kMinSetupBytes = int64_t{32} << 20;

/// Creates its directory, and does not modify an earlier report.
void check_report_path(const std::filesystem::path& path) {
  check(path.extension() == ".html", "the name must end in .html, unlike {}", path.string());
  std::error_code ignored;
  check(!std::filesystem::is_directory(path, ignored), "{} is a directory", path.string());
  if (path.has_parent_path()) ensure_directory(path.parent_path());
  const AtomicFile trial(path);
}

/// A value for --budget that is at least `bytes`, and at most 1/32 more unless it is below 32 KiB.
std::string format_rounded_size(int64_t bytes) {
  const int shift = bytes >= int64_t{32} << 30 ? 30 : bytes >= int64_t{32} << 20 ? 20 : 10;
  return fmt::format("{}{}iB", ceil_div(bytes, int64_t{1} << shift), "KMG"[shift / 10 - 1]);
}

}  // namespace

void MemoryOptions::add_budget_flags(Flags& flags) {
  constexpr OnResume kChangeable = OnResume::changeable;
  flags.add("budget", &budget,
            "Limit on the device's tensor memory, such as 400MiB or 2GB; auto is the available memory",
            {.placeholder = "SIZE|auto|none", .on_resume = kChangeable, .is_setting = true});
  flags.add("host-budget", &host_budget, "Limit on the host memory for tensors that an accelerator evicts",
            {.placeholder = "SIZE|auto", .on_resume = kChangeable, .is_setting = true});
  flags.add("offload", &offload, "Where evicted tensors are written; auto is beside the output",
            {.placeholder = "DIR|host|auto|none",
             .on_resume = kChangeable,
             .path_kind = PathKind::optional,
             .is_setting = true});
}

void MemoryOptions::add_to(Flags& flags) {
  add_budget_flags(flags);
  flags.add("checkpoint", &checkpoint,
            "Recompute each block in backward; selective saves attention and convolutions; "
            "auto is none, or full with --budget none",
            {.choices = {"none", "selective", "full", "auto"}, .on_resume = OnResume::changeable});
  flags.add("report", &report, "Write a memory report of one step",
            {.placeholder = "FILE.html", .on_resume = OnResume::not_saved});
}

std::string MemoryOptions::format_flags() const {
  std::string text = "--budget " + budget;
  if (!has_budget() || regions() != "none" || has_fixed_offload()) text += " --checkpoint " + regions();
  return has_offload() ? text + " --offload " + offload : text;
}

std::optional<CheckpointOptions> make_checkpoint_options(std::string_view mode) {
  if (mode == "none") return {};
  return mode == "selective" ? CheckpointOptions{.keep = {"attention", "conv"}} : CheckpointOptions{};
}

MemoryPlan::MemoryPlan(const MemoryOptions& options, Device device, const std::filesystem::path& output_path)
    : options_(options), budget_options_{.device = device} {
  const int rank_count = count_ranks_on_device(device);
  const int64_t available_bytes = read_available_memory(device);
  available_bytes_ = available_bytes / rank_count;
  if (options.has_budget()) {
    budget_bytes_ = options.budget == "auto"
                        ? subtract_headroom(available_bytes, rank_count, device)
                        : in_context("--budget", [&] { return parse_bytes(options.budget); });
  }
  if (!options.report.empty()) in_context("--report", [&] { check_report_path(options.report); });
  if (options.has_offload()) {
    const std::string directory = options.offload == "host" ? "" : options.offload;
    named_store_ = in_context("--offload", [&] { return OffloadStore::open({.directory = directory}); });
    if (!named_store_->saves_memory(device))
      warnings_ +=
          "--offload host saves nothing on the CPU, whose memory is the host's; name a directory instead.\n";
  }
  open_budget_store(output_path);
  if (budget_bytes_) budget_.emplace(std::max(*budget_bytes_, kMinSetupBytes), budget_options_);
}

MemoryPlan::~MemoryPlan() = default;

void MemoryPlan::open_budget_store(const std::filesystem::path& output_path) {
  const bool is_accelerator = budget_options_.device != Device{};
  const int64_t host_bytes =
      options_.host_budget == "auto"
          ? subtract_headroom(read_available_host_memory(), dist::local_size(), Device{})
          : in_context("--host-budget", [&] { return parse_bytes(options_.host_budget); });
  host_budget_bytes_ = is_accelerator ? host_bytes : budget_bytes_.value_or(host_bytes);
  const bool needs_store = budget_bytes_ && options_.offload != "none";
  if (options_.host_budget != "auto" && !(needs_store && is_accelerator))
    warnings_ += "--host-budget has no effect on the CPU, with --budget none or with --offload none.\n";

  std::filesystem::path directory = named_store_ ? named_store_->options().directory : "";
  if (!directory.empty() && is_memory_file_system(directory)) {
    warnings_ +=
        fmt::format("--offload {} is on a tmpfs, which is host memory, so a budget does not write there.\n",
                    options_.offload);
    directory.clear();
  }
  scratch_directory_ = directory.empty() ? find_scratch_directory(output_path) : directory;
  if (!needs_store || (scratch_directory_.empty() && !is_accelerator)) return;
  // Writes wear an SSD, so activations go only to a disk that the user has named.
  budget_options_.prefer_replay = directory.empty() && !(is_accelerator && options_.offload == "host");
  budget_options_.offload = in_context("--offload", [&] {
    return OffloadStore::open({.directory = scratch_directory_, .host_bytes = is_accelerator ? host_bytes : 0});
  });
}

void MemoryPlan::enforce() {
  // If the tensors that exist already exceed the budget, the smallest limit that admits them is set instead.
  // The first step then exceeds that too, and `check_budget` can still measure it.
  for (int64_t limit = budget_bytes_.value_or(kMinSetupBytes); limit < kMinSetupBytes;) {
    try {
      budget_.emplace(limit, budget_options_);
      break;
    } catch (const OutOfMemory&) {
      limit += limit / 16 + 4096;
      if (limit >= kMinSetupBytes) throw;
    }
  }
  if (!options_.has_fixed_offload()) return;
  offload_.emplace(named_store_,
                   OffloadRules{options_.regions() == "none" ? OffloadWhat::all : OffloadWhat::boundaries});
}

void MemoryPlan::check_budget(const std::function<void()>& trial, std::string remedy) const {
  if (!get_budget_store()) remedy += ", or add --offload DIR on a disk";
  int64_t local_bytes = 0;  // What this rank requires, if that exceeds its budget.
  if (!budget_ || !budget_bytes_) {
    trial();
  } else {
    try {
      local_bytes = budget_->measure_required_bytes(trial, std::max(available_bytes_, *budget_bytes_));
    } catch (const OutOfMemory& error) {
      fail("{}\nThe available memory, {}, is too small for any --budget; {}", error.what(),
           format_bytes(available_bytes_), remedy);
    }
    if (local_bytes <= *budget_bytes_) local_bytes = 0;
  }
  const std::vector<int64_t> all_bytes = dist::world().exchange_values(local_bytes, "check the budget");
  const auto largest = std::max_element(all_bytes.begin(), all_bytes.end());
  if (*largest == 0) return;
  fail("{} is too small; --budget {} is sufficient. To require less, {}",
       local_bytes > 0 ? "--budget " + options_.budget
                       : fmt::format("the budget of rank {}", largest - all_bytes.begin()),
       format_rounded_size(*largest), remedy);
}

TransferBytes MemoryPlan::count_transfers() const {
  const BudgetStats stats = get_budget_stats();
  const auto sum = [&](const CategoryBytes& state) {  // An offloaded activation is written and read once.
    return std::accumulate(state.bytes.begin(), state.bytes.end(), stats.offloaded_bytes);
  };
  return {sum(stats.read_bytes), sum(stats.written_bytes)};
}

OffloadStats MemoryPlan::get_offload_stats() const {
  const std::shared_ptr<OffloadStore>& store = options_.has_fixed_offload() ? named_store_ : get_budget_store();
  return store ? store->stats() : OffloadStats{};
}

void MemoryPlan::begin_step(bool is_last) {
  ++step_count_;
  if ((!options_.profile && options_.report.empty()) || step_count_ > 2 || (step_count_ == 1 && !is_last))
    return;
  report_ = std::make_unique<MemoryReport>(
      models_,
      ReportOptions{budget_options_.device, "One step with " + make_printable(options_.format_flags())});
}

void MemoryPlan::abandon_step() { report_.reset(); }

void MemoryPlan::end_step() {
  const std::unique_ptr<MemoryReport> report = std::move(report_);
  if (!report) return;
  report->stop();
  summary_ = report->summary();
  if (options_.report.empty()) return;
  in_context("--report", [&] { report->write_html(options_.report); });
  summary_ += fmt::format("The memory report is in {}.", options_.report);
}

}  // namespace cairn::apps
