// cairn-bench: times one training workload and prints one JSON line, with the arguments and keys of
// torch_peer.py.
#include <CLI/CLI.hpp>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "apps/common/console.h"
#include "apps/common/memory_plan.h"
#include "apps/common/output_guard.h"
#include "benchmarks/finetune.h"
#include "benchmarks/measurement.h"
#include "benchmarks/workloads.h"
#include "cairn/autograd/profiler.h"
#include "cairn/tensor/tf32.h"

namespace {

using namespace cairn::apps;

struct Options {
  std::string workload, dtype = "f32", device = "cpu", offload_params = "none", offload_optimizer = "none";
  MemoryOptions memory{.checkpoint = "none", .budget = "none"};
  bool fsdp = false, compile = false, profile = false, tf32 = false, overwrite = false;
  int64_t batch = 0, size = 0, steps = 0, threads = 0, window = 0;  // 0 stands for the default.
  double dropout = 0;
};

nlohmann::ordered_json to_json_or_null(const std::string& flag) {
  return flag == "none" || flag == "auto" ? nullptr : nlohmann::ordered_json(flag);
}

std::shared_ptr<cairn::OffloadStore> open_offload_store(std::string_view flag, const std::string& placement,
                                                        cairn::Device device) {
  if (placement == "none") return nullptr;
  auto store = cairn::in_context(
      flag, [&] { return cairn::OffloadStore::open({.directory = placement == "host" ? "" : placement}); });
  if (!store->saves_memory(device)) std::cerr << "cairn-bench: " << flag << " host saves nothing on the CPU\n";
  return store;
}

nlohmann::ordered_json run(const Options& options, const cairn::dist::ProcessGroup& world) {
  cairn::check(options.fsdp || world.size() == 1, "{} ranks would each time the same model alone; add --fsdp",
               world.size());
  const bench::Workload& workload = bench::workloads().at(options.workload);
  cairn::check(options.window == 0 || options.workload == "long", "--window applies only to long, not to {}",
               options.workload);
  cairn::check(options.dropout == 0 || options.workload == "gpt2", "--dropout applies only to gpt2, not to {}",
               options.workload);
  const cairn::Device device = cairn::dist::local_device(options.device);
  const bench::Settings settings{cairn::parse_dtype(options.dtype),
                                 device,
                                 options.memory.regions(),
                                 options.batch > 0 ? options.batch : workload.batch,
                                 options.size > 0 ? options.size : workload.size,
                                 world,
                                 open_offload_store("--offload-params", options.offload_params, device),
                                 open_offload_store("--offload-optimizer", options.offload_optimizer, device),
                                 options.window,
                                 options.dropout,
                                 options.memory.has_budget()};
  const int64_t steps = options.steps > 0 ? options.steps : workload.steps;
  if (options.threads > 0) cairn::set_num_threads(static_cast<int>(options.threads));
  if (options.tf32) cairn::allow_tf32(settings.device);

  const double idle_mib = bench::read_peak_rss_mib();
  MemoryPlan plan(options.memory, settings.device);
  std::cerr << plan.get_warnings();
  const bench::Training training = [&] {
    const cairn::nn::DeferInit defer;  // A model that is sharded or offloaded is then never fully resident.
    return workload.build(settings);
  }();
  plan.enforce();
  plan.name_modules(*training.model);
  constexpr int kWarmUp = 2;
  std::optional<cairn::Profiler> profiler;
  std::vector<double> losses, seconds;
  const auto replayed = [&] { return plan.get_budget_stats().replayed_ops; };
  int64_t flops = 0, replayed_before = 0, offloaded_before = 0;
  TransferBytes transfers_before;
  for (int64_t step = -kWarmUp; step < steps; ++step) {
    if (step == 0) {
      replayed_before = replayed();
      transfers_before = plan.count_transfers();
      offloaded_before = plan.get_offload_stats().written.bytes;
      if (options.profile) profiler.emplace();
    }
    std::optional<cairn::Profiler> counter;
    if (step == -1) counter.emplace();
    plan.begin_step(/*is_last=*/false);  // So --report is of a step that is not timed.
    const auto start = std::chrono::steady_clock::now();
    losses.push_back(training.step().item());
    if (step >= 0)
      seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    plan.end_step();
    if (counter) flops = counter->stats().flops;
  }
  if (profiler) std::cerr << profiler->table();
  if (!plan.get_report_summary().empty()) std::cerr << plan.get_report_summary() << '\n';

  const double reserved_mib = bench::convert_to_mib(cairn::memory_stats(settings.device).reserved.peak);
  nlohmann::ordered_json result{
      {"workload", options.workload},
      {"dtype", options.dtype},
      {"device", options.device},
      {"checkpoint", settings.checkpoint},
      {"budget", options.memory.has_budget() ? nlohmann::ordered_json(options.memory.budget) : nullptr},
      {"offload", to_json_or_null(options.memory.offload)},
      {"offload_params", to_json_or_null(options.offload_params)},
      {"offload_optimizer", to_json_or_null(options.offload_optimizer)},
      {"fsdp", options.fsdp},
      {"ranks", world.size()},
      {"compile", options.compile},
      {"batch", settings.batch},
      {"size", settings.size},
      {"window", options.window},
      {"dropout", options.dropout},
      {"steps", steps},
      {"threads", options.threads > 0 ? nlohmann::ordered_json(options.threads) : nullptr},
      {"step_s", bench::compute_median(seconds)},
      {"gflop", static_cast<double>(flops) / 1e9},
      {"peak_mib",
       settings.device.type == cairn::DeviceType::cuda ? reserved_mib : bench::read_peak_rss_mib() - idle_mib},
      {"reserved_mib", reserved_mib},
      {"trained_parameters", training.trained_parameters},
      {"first_loss", losses.front()},
      {"last_loss", losses.back()}};
  // Means over the timed steps.
  if (options.memory.has_budget()) {
    const TransferBytes transfers = plan.count_transfers();
    result["replayed_ops"] = (replayed() - replayed_before) / steps;
    result["read_mib"] = bench::convert_to_mib((transfers.read - transfers_before.read) / steps);
    result["written_mib"] = bench::convert_to_mib((transfers.written - transfers_before.written) / steps);
  }
  if (options.memory.has_offload()) {
    result["offloaded_mib"] =
        bench::convert_to_mib((plan.get_offload_stats().written.bytes - offloaded_before) / steps);
    result["offload_gb_s"] = plan.get_offload_stats().written.bandwidth() / 1e9;
  }
  return result;
}

void add_flags(Flags& flags, Options& options) {
  const FlagRules count{.min = 0, .max = std::numeric_limits<int>::max()}, placement{.placeholder = "host|DIR"};
  flags.add("dtype", &options.dtype, "16-bit types keep f32 master weights",
            {.choices = {"f32", "bf16", "f16"}});
  flags.add("device", &options.device, "cpu or cuda");
  flags.add("batch", &options.batch, "0 for the workload's own", count);
  flags.add("size", &options.size, "Sequence length, image side, or the width of mlp; likewise", count);
  flags.add("steps", &options.steps, "Timed steps, after two to warm up; likewise", count);
  flags.add("window", &options.window, "For long: how many tokens each token attends to; 0 for all before it",
            count);
  flags.add("dropout", &options.dropout, "For gpt2: the dropout probability", {.min = 0, .max = 1});
  flags.add("threads", &options.threads, "0 for OpenMP's choice", count);
  flags.add("tf32", &options.tf32, "Lets a GPU round the factors of f32 products to TF32");
  flags.add("profile", &options.profile, "Prints the time of each op to standard error");
  flags.add("compile", &options.compile, "Has no effect: Cairn always runs eagerly");
  flags.add("fsdp", &options.fsdp,
            "Shards each block over the ranks of mpirun, at stage 3; --batch is per rank");
  flags.add("offload-params", &options.offload_params,
            "Keeps weights and gradients in host memory, or in a directory", placement);
  flags.add("offload-optimizer", &options.offload_optimizer, "Keeps the optimizer's state there", placement);
  flags.add("overwrite", &options.overwrite, kOverwriteHelp);
  options.memory.add_to(flags);
}

}  // namespace

int main(int argc, char** argv) {
  return run_main("cairn-bench", [&] {
    if (argc > 1 && argv[1] == std::string_view("finetune")) return bench::run_finetune(argc - 1, argv + 1);
    Options options;
    Flags flags("cairn-bench",
                "Times one training workload and prints one JSON line. For a Hugging Face model, see "
                "cairn-bench finetune --help.");
    add_flags(flags, options);
    const auto add_workload = [&](CLI::App& app) {
      app.add_option("workload", options.workload)->required()->check(CLI::IsMember(bench::workloads()));
    };
    if (!flags.parse(argc, argv, add_workload)) return 0;
    const cairn::dist::ProcessGroup world = cairn::dist::world();
    if (world.rank() > 0) {
      options.profile = false;
      options.memory.report.clear();
    }
    OutputGuard outputs;
    outputs.add_output({.flag = "--report", .path = options.memory.report});
    outputs.acquire(options.overwrite);
    const nlohmann::ordered_json result = run(options, world);
    if (world.rank() == 0) std::cout << result << '\n';
    return 0;
  });
}
