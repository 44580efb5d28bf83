#include "apps/common/scaling.h"

#include <numeric>

#include "apps/common/run.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/file.h"

namespace cairn::apps {
namespace {

dist::Placement get_placement(const std::string& flag) {
  return flag == "none" ? dist::Placement() : OffloadOptions{.directory = flag == "host" ? "" : flag};
}

std::string format_placement(const dist::Placement& placement) {
  if (!placement || placement->directory.empty()) return placement ? "host" : "none";
  const std::string directory = placement->directory;
  return directory == "auto" || directory == "host" || directory == "none" ? "./" + directory : directory;
}

}  // namespace

void ScalingOptions::add_to(Flags& flags) {
  constexpr OnResume kChangeable = OnResume::changeable;
  const FlagRules placement{
      .placeholder = "host|DIR", .on_resume = kChangeable, .path_kind = PathKind::optional, .is_setting = true};
  flags.add("zero", &zero, "Shard over the ranks of mpirun: 1 the optimizer, 2 gradients too, 3 weights too",
            {.min = 0, .max = 3, .placeholder = "0..3", .on_resume = kChangeable});
  flags.add("tensor-parallel", &tensor_parallel, "Ranks that share each block, and one batch",
            {.max = 1 << 20, .on_resume = kChangeable});
  flags.add("partition-activations", &partition_activations,
            "Each of those stores only a slice of the region boundaries", {.on_resume = kChangeable});
  flags.add("offload-params", &offload_params, "Keep weights and gradients in host memory, or in a directory",
            placement);
  flags.add("offload-optimizer", &offload_optimizer, "Keep the optimizer's state there", placement);
  flags.add("deepspeed", &deepspeed, "Take settings from a DeepSpeed config; the flags fill in its \"auto\"",
            {.placeholder = "FILE", .on_resume = kChangeable, .path_kind = PathKind::optional});
}

Scaling::Scaling(const TrainingOptions& options, Flags& flags, const Json& saved, const dist::Cluster& cluster)
    : options_(options), cluster_(cluster) {
  const ScalingOptions& scaling = options.scaling;
  if (!flags.is_provided("tensor-parallel"))
    flags.set("tensor-parallel", std::gcd(scaling.tensor_parallel, cluster.ranks));
  check(cluster.ranks % scaling.tensor_parallel == 0,
        "--tensor-parallel {0} does not divide the number of ranks, which is {1}; start it with mpirun -n {0}",
        scaling.tensor_parallel, cluster.ranks);
  // Only the boundaries of regions can be partitioned.
  if (scaling.partition_activations && options.memory.checkpoint == "auto" && options.memory.budget == "auto")
    flags.set("checkpoint", "full");
  if (scaling.deepspeed != "none") {
    config_ =
        flags.is_provided("deepspeed")
            ? in_context("--deepspeed", [&] { return read_file(scaling.deepspeed, dist::kMaxDeepSpeedBytes); })
            : json_get<std::string>(saved, "deepspeed");
    apply_config(flags);
  }
  global_batch_ = options.batch * options.accumulate * data_parallel();
  if (!saved.is_null()) restore_global_batch(flags, saved);
}

int Scaling::data_parallel() const {
  return cluster_.ranks / static_cast<int>(options_.scaling.tensor_parallel);
}

void Scaling::apply_config(Flags& flags) const {
  const dist::TrainingSettings settings = resolve().settings;
  const dist::Plan& plan = settings.plan;
  const std::string& file = options_.scaling.deepspeed;
  flags.set_from_config("batch", settings.micro_batch, file);
  flags.set_from_config("accumulate", settings.accumulation, file);
  flags.set_from_config("lr", settings.optimizer.lr, file);
  flags.set_from_config("dtype", to_string(settings.dtype), file);
  flags.set_from_config("zero", plan.stage, file);
  flags.set_from_config("tensor-parallel", plan.tensor_parallel, file);
  flags.set_from_config("partition-activations", plan.partition, file);
  flags.set_from_config("offload-params", format_placement(plan.parameter_home), file);
  flags.set_from_config("offload-optimizer", format_placement(plan.optimizer_home), file);
  if (plan.boundary_home || options_.memory.has_offload())
    flags.set_from_config("offload", format_placement(plan.boundary_home), file);
  if (plan.checkpoint && options_.memory.regions() == "none") flags.set_from_config("checkpoint", "full", file);
}

/// A resumed run uses the same examples in each step, on any number of ranks, in passes of no more than
/// --batch.
void Scaling::restore_global_batch(Flags& flags, const Json& saved) {
  const auto ranks = json_get<int64_t>(saved, "data_parallel"), rows = json_get<int64_t>(saved, "rows");
  global_batch_ = json_get<int64_t>(saved, "global_batch");
  check(global_batch_ > 0, "--resume: {} has a batch of {}", options_.resume, global_batch_);
  if (ranks == data_parallel()) {
    check(options_.batch * options_.accumulate == rows,
          "--batch {} with --accumulate {} conflicts with the run in {}, whose ranks take {} examples in each "
          "step",
          options_.batch, options_.accumulate, options_.resume, rows);
    return;
  }
  const int64_t rows_per_rank = ceil_div(global_batch_, data_parallel());
  flags.set("accumulate", ceil_div(rows_per_rank, options_.batch));
  flags.set("batch", ceil_div(rows_per_rank, options_.accumulate));
  note_ = fmt::format(
      "The data-parallel ranks go from {} to {}. A step keeps its {} examples, with --batch {} --accumulate "
      "{}.\n",
      ranks, data_parallel(), global_batch_, options_.batch, options_.accumulate);
  const dist::TrainingSettings settings = resolve().settings;
  check(settings.micro_batch == options_.batch && settings.accumulation == options_.accumulate,
        "{}: its batch keys would change the batch of the run in {}, which is {}; give a config that has them "
        "as \"auto\"",
        options_.scaling.deepspeed, options_.resume, global_batch_);
}

dist::DeepSpeedConfig Scaling::resolve(dist::TrainingSettings defaults) const {
  const ScalingOptions& scaling = options_.scaling;
  defaults.micro_batch = options_.batch;
  defaults.accumulation = options_.accumulate;
  defaults.dtype = parse_dtype(options_.dtype);
  defaults.optimizer.lr = options_.lr;
  defaults.plan = {
      .stage = static_cast<int>(scaling.zero),
      .tensor_parallel = static_cast<int>(scaling.tensor_parallel),
      .parameter_home = get_placement(scaling.offload_params),
      .optimizer_home = get_placement(scaling.offload_optimizer),
      .checkpoint = make_checkpoint_options(options_.memory.regions()),
      .partition = scaling.partition_activations,
      .boundary_home = get_placement(options_.memory.has_offload() ? options_.memory.offload : "none")};
  return in_context(scaling.deepspeed,
                    [&] { return dist::parse_deepspeed(config_.value_or("{}"), defaults, cluster_); });
}

std::string Scaling::format_summary(const dist::DeepSpeedConfig& resolved) const {
  if (config_)
    return fmt::format("{}DeepSpeed config {}\n{}", note_, options_.scaling.deepspeed, resolved.account());
  const dist::Plan& plan = resolved.settings.plan;
  std::string text = note_;
  if (cluster_.ranks > 1 || plan.parameter_home || plan.optimizer_home) {
    text += fmt::format("  {:<13}{}\n", "batch", global_batch_);
    for (const auto& [name, value] : describe(plan, cluster_)) text += fmt::format("  {:<13}{}\n", name, value);
  }
  if (plan.stage > 0 && data_parallel() == 1)
    text += "--zero has no effect with one data-parallel rank; start more with mpirun.\n";
  if (plan.partition && (plan.tensor_parallel == 1 || !plan.checkpoint))
    text += "--partition-activations has no effect without --tensor-parallel and --checkpoint.\n";
  for (const auto& [flag, placement] :
       {std::pair("params", plan.parameter_home), std::pair("optimizer", plan.optimizer_home)}) {
    if (!placement || dist::saves_memory(placement, cluster_.device)) continue;
    text += fmt::format(
        "--offload-{} host saves nothing on the CPU, whose memory is the host's; name a directory instead.\n",
        flag);
  }
  return text;
}

Json Scaling::state() const {
  return {{"data_parallel", data_parallel()},
          {"rows", options_.batch * options_.accumulate},
          {"global_batch", global_batch_},
          {"deepspeed", config_.value_or("")}};
}

}  // namespace cairn::apps
