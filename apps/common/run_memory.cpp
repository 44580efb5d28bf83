// The memory of a run: the checks and the plan before it, and the summary after it.
#include "apps/common/run.h"
#include "cairn/tensor/resources.h"

namespace cairn::apps {

void Run::check_fits(double parameters, double activations) const {
  if (device_ != Device{}) return;
  // The kernel would grant the memory, and kill some process later.
  const int64_t memory_bytes = read_memory_limits().total_bytes;
  const auto check_bytes = [&](double bytes, int64_t disk_bytes, std::string_view what,
                               std::string_view remedy) {
    check(bytes <= static_cast<double>(memory_bytes + disk_bytes),
          "{} would take at least {:.1f} GiB, and this machine or its cgroup allows {}{}; {}", what,
          bytes / (1 << 30), format_bytes(memory_bytes),
          disk_bytes > 0 ? fmt::format(", with {} on disk", format_bytes(disk_bytes)) : "", remedy);
  };
  const dist::Plan& plan = config_.settings.plan;
  const double floats = (dist::saves_memory(plan.parameter_home, device_) ? 0 : 2) +
                        (dist::saves_memory(plan.optimizer_home, device_) ? 0 : 2);
  const std::shared_ptr<OffloadStore>& store = memory_->get_budget_store();
  check_bytes(parameters * floats * sizeof(float) * dist::local_size() / communicator_->size(),
              store ? static_cast<int64_t>(std::filesystem::space(store->options().directory).available) : 0,
              "the weights, with their gradients and moments,",
              "make the model smaller, as with --width, or use --budget with --offload DIR on a larger disk");
  check_bytes(activations * static_cast<double>(size_of(dtype())), 0, "one batch",
              "lower --batch and raise --accumulate");
}

void Run::plan_memory(const LargestBatch& batch) {
  memory_->enforce();
  const MemoryOptions& flags = options_.memory;
  const std::shared_ptr<OffloadStore>& store = memory_->get_budget_store();
  const MemoryResources resources{device_, memory_->get_budget_bytes(), store != nullptr,
                                  flags.has_fixed_offload()};
  const StepSizes sizes = estimate_step_sizes(parameters_, batch.sizes, config_.settings, mesh_.data.size());
  print_line("Memory plan with {}{}, estimated for the largest batch:", flags.format_flags(),
             resources.budget_bytes && flags.budget == "auto"
                 ? " (a budget of " + format_bytes(*resources.budget_bytes) + ")"
                 : "");
  print_text(format_step_plan(sizes, config_.settings, resources));
  if (store && sizes.get_state_bytes() + sizes.pass.saved_bytes > resources.budget_bytes) {
    const OffloadOptions& tiers = store->options();
    print_line("  Writes go to {}{}{}.",
               device_ != Device{} ? format_bytes(tiers.host_bytes.value_or(0)) + " of host memory" : "",
               device_ != Device{} && !tiers.directory.empty() ? ", and then to " : "",
               tiers.directory.empty() ? "" : "an unnamed file in " + tiers.directory.string());
  }

  // Without a store, the optimizer state that the first step allocates stays resident during the second.
  int step_count = store ? 1 : 2;
  if (is_budget_sufficient(sizes, config_.settings.plan, resources, communicator_->size())) step_count = 0;
  step_count = std::ranges::max(dist::world().exchange_values(step_count, "plan the memory"));
  if (step_count == 0) return;
  print_line("Checking the budget on the largest batch.");
  const auto run_trial = [&] {
    const Override trial(is_trial_, true);
    for (int step = 0; step < step_count; ++step) batch.run_step();
    trial_optimizers_.clear();
  };
  const std::string remedy =
      fmt::format("{}{}lower {}", options_.batch > 1 ? "lower --batch and raise --accumulate, or " : "",
                  dtype() == DType::f32 ? "use --dtype bf16, or " : "", batch.size_flags);
  transaction_.run_and_roll_back([&] { memory_->check_budget(run_trial, remedy); });
}

void Run::print_memory_summary() const {
  const int64_t step_count = step_ - first_step_;
  if (step_count == 0) return;
  const MemoryOptions& flags = options_.memory;
  print_line("Training peaked at {}, and its activations at {}, with {}.", format_bytes(peak_),
             format_bytes(activation_peak_), flags.format_flags());
  if (flags.has_budget()) {
    print_line("In a mean step, the budget recomputed {}, read {} and wrote {}.",
               format_bytes(dropped_bytes_ / step_count), format_bytes(transfers_.read / step_count),
               format_bytes(transfers_.written / step_count));
  }
  if (const int64_t stored_bytes = memory_->get_offload_stats().stored.peak; stored_bytes > 0)
    print_line("The offload store held up to {}.", format_bytes(stored_bytes));
  if (!memory_->get_report_summary().empty()) print_line("\n{}", memory_->get_report_summary());
}

}  // namespace cairn::apps
