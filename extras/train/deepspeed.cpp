#include "cairn/extras/train/deepspeed.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <utility>

#include "cairn/optim/adam.h"
#include "cairn/tensor/file.h"

namespace cairn::dist {
namespace {

using Type = OptimizerSettings::Type;

constexpr std::string_view kTuning = "a tuning knob that Cairn does not need";
constexpr std::string_view kLossScaleKeys =
    "loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale";
constexpr std::string_view kSameMemory = "on the CPU, host memory is the device's own";

/// Starts from the program's settings, and reads one part of the config after another into them.
struct Reader {
  void read(ConfigSection root) {
    tensor_parallel(root.section("tensor_parallel"));
    batch(root);
    precision(root);
    settings.max_grad_norm = root.number("gradient_clipping").value_or(settings.max_grad_norm);
    optimizer(root.section("optimizer"));
    scheduler(root.section("scheduler"));
    zero(root);
    checkpointing(root.section("activation_checkpointing"));

    root.ignore(
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler tensorboard wandb "
        "comet csv_monitor comms_logger timers log_level",
        "the program does its own logging");
    root.ignore(
        "communication_data_type seq_parallel_communication_data_type data_types prescale_gradients "
        "gradient_predivide_factor fp32_allreduce",
        "gradients are always summed in f32");
    check(root.choice("gradient_allreduce_op", "mean sum") != "sum" || config.data_parallel == 1,
          "'gradient_allreduce_op' is \"sum\", which is not supported: the gradients of the {} data-parallel "
          "ranks are averaged",
          config.data_parallel);
    root.ignore("managed_gradient_accumulation", "the program runs the passes of each step itself");
    root.ignore("disable_python_gc", "there is no Python");
    root.ignore("checkpoint nebula datastates_ckpt", "every save loads on any number of ranks");
    root.ignore("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
                "every optimizer works at every stage");
    root.ignore(
        "aio allgather_size disable_allgather sparse_gradients graph_harvesting compile vocabulary_size "
        "use_data_before_expert_parallel_ use_data_before_expert_parallelism",
        kTuning);
    root.reject("amp torch_autocast", "precision is set by bf16 or fp16");
    check(root.integer("sequence_parallel_size", 0).value_or(1) <= 1,
          "'sequence_parallel_size' is not supported above 1, and it would change the results");
    root.ignore("sequence_parallel_size", "switched off");
    root.reject(
        "pipeline sparse_attention progressive_layer_drop curriculum_learning "
        "data_efficiency compression_training quantize_training weight_quantization eigenvalue elasticity "
        "autotuning hybrid_engine dataloader_drop_last expert_parallel quantization hifloat8");
    root.finish();
  }

  void tensor_parallel(ConfigSection section) {
    int& size = settings.plan.tensor_parallel;
    size = std::max(static_cast<int>(section.integer("autotp_size", 0, 1 << 20).value_or(size)), 1);
    check(cluster.ranks % size == 0,
          "'tensor_parallel.autotp_size' is {}, which does not divide the number of ranks, "
          "{}; start it with mpirun -n {}",
          size, cluster.ranks, size);
    config.data_parallel = cluster.ranks / size;
    section.ignore(
        "tp_overlap_comm tp_grain_size keep_module_on_host vocab_parallel_lm_head vocab_parallel_embedding "
        "vocab_parallel_ce_backend replace_with_kernel_inject kernel_inject",
        kTuning);
    section.ignore("tp tensor_parallel", "autotp_size sets the size of the group");
    section.ignore("preset_model partition_config injection_policy_tuple", "the blocks know how they split");
    section.finish();
  }

  /// The total is micro-batch x accumulation x ranks, and any two give the third.
  void batch(ConfigSection& root) {
    const std::string micro_key = "train_micro_batch_size_per_gpu", passes_key = "gradient_accumulation_steps";
    constexpr int64_t kMaxCount = int64_t{1} << 20;
    const std::optional<int64_t> total = root.integer("train_batch_size", 1, kMaxCount * kMaxCount);
    const std::optional<int64_t> micro = root.integer(micro_key, 1, kMaxCount),
                                 passes = root.integer(passes_key, 1, kMaxCount);
    settings.micro_batch = micro.value_or(settings.micro_batch);
    settings.accumulation = passes.value_or(settings.accumulation);
    if (!total) return;
    const int64_t local_total = std::max<int64_t>(*total / config.data_parallel, 1);
    if (!passes && (micro || root.is_auto(micro_key))) {
      // The program's own micro-batch is what fits in its memory, so a smaller one does too.
      while (!micro && local_total % settings.micro_batch != 0) --settings.micro_batch;
      settings.accumulation = std::max<int64_t>(local_total / settings.micro_batch, 1);
    } else if (!micro) {
      settings.micro_batch = std::max<int64_t>(local_total / settings.accumulation, 1);
    }
    check(settings.micro_batch * settings.accumulation * config.data_parallel == *total,
          "'train_batch_size' is {}, and not {} ({}) x {} ({}) x data-parallel ranks ({})", *total, micro_key,
          settings.micro_batch, passes_key, settings.accumulation, config.data_parallel);
  }

  void precision(ConfigSection& root) {
    check(root.find("bf16") == nullptr || root.find("bfloat16") == nullptr,
          "set 'bf16' or 'bfloat16', not both");
    ConfigSection bf16 = root.section(root.find("bfloat16") != nullptr ? "bfloat16" : "bf16");
    ConfigSection fp16 = root.section("fp16");
    const std::optional<bool> use_bf16 = bf16.flag("enabled"), use_fp16 = fp16.flag("enabled");
    check(use_bf16 != true || use_fp16 != true, "'bf16' and 'fp16' cannot both be enabled");
    for (const auto& [enabled, dtype] : {std::pair(use_bf16, DType::bf16), std::pair(use_fp16, DType::f16)}) {
      if (enabled == true) settings.dtype = dtype;
      if (enabled == false && settings.dtype == dtype) settings.dtype = DType::f32;
    }
    const bool skips_overflow =
        bf16.flag("check_grad_overflow").value_or(bf16.is_present()) && settings.dtype == DType::bf16;
    if (settings.dtype != DType::bf16) bf16.ignore("check_grad_overflow", "bf16 is off");
    bf16.ignore("immediate_grad_update", kTuning);
    bf16.ignore(kLossScaleKeys, "bf16 needs no loss scale");
    for (ConfigSection* section : {&bf16, &fp16})
      section->ignore("auto_cast opt_level", "each op casts its own inputs");
    bf16.reject("bf16_master_weights_and_grads bf16_optimizer_states");
    bf16.finish();

    settings.scaler.enabled = settings.dtype == DType::f16;
    if (!settings.scaler.enabled) {
      fp16.ignore(fmt::format("{} fp16_master_weights_and_grads", kLossScaleKeys), "fp16 is off");
    } else if (fp16.is_present()) {
      loss_scale(fp16);
    }
    fp16.finish();
    // A static scale of 1 changes no value, and skips the steps whose gradients are not finite.
    if (skips_overflow) settings.scaler = {.init_scale = 1, .min_scale = 1, .max_scale = 1};
  }

  void loss_scale(ConfigSection& fp16) {
    fp16.reject("fp16_master_weights_and_grads");
    if (const double fixed = fp16.number("loss_scale", 0, 0x1p126).value_or(0); fixed > 0) {
      settings.scaler = {.init_scale = fixed, .min_scale = fixed, .max_scale = fixed};
      fp16.ignore("initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale",
                  "the loss scale is static");
      return;
    }
    const double initial = std::exp2(fp16.integer("initial_scale_power", 0, 126).value_or(16));
    settings.scaler = {.init_scale = initial,
                       .growth_interval = fp16.integer("loss_scale_window").value_or(1000),
                       .min_scale = std::max(fp16.number("min_loss_scale", 0, initial).value_or(1), 0x1p-126),
                       .hysteresis = std::max<int64_t>(fp16.integer("hysteresis", 0).value_or(2), 1),
                       .consecutive_hysteresis = fp16.flag("consecutive_hysteresis").value_or(false)};
  }

  /// In an optimizer or a scheduler, a number that is left out takes DeepSpeed's default, not the program's.
  static double parameter(ConfigSection& params, const std::string& key, double defaults, double fallback) {
    return params.is_auto(key) ? defaults : params.number(key).value_or(fallback);
  }

  void optimizer(ConfigSection section) {
    if (!section.is_present()) return;
    const std::optional<std::string> type = section.choice("type", "Adam AdamW SGD");
    ConfigSection params = section.section("params");
    section.ignore("legacy_fusion", kTuning);
    section.finish();
    check(type.has_value(), "'optimizer.type' must name Adam, AdamW or SGD");

    const OptimizerSettings defaults = std::exchange(settings.optimizer, {});
    OptimizerSettings& result = settings.optimizer;
    result.lr = parameter(params, "lr", defaults.lr, result.lr);
    if (*type == "SGD") {
      result.type = Type::sgd;
      result.momentum = parameter(params, "momentum", defaults.momentum, 0);
      result.dampening = parameter(params, "dampening", defaults.dampening, 0);
      result.nesterov = params.flag("nesterov").value_or(false);
    } else {
      // DeepSpeed's "Adam" is AdamW, unless it is told otherwise.
      if (*type == "AdamW") params.ignore("adam_w_mode", "AdamW always decays the weights themselves");
      if (*type == "Adam" && params.flag("adam_w_mode") == false) result.type = Type::adam;
      if (params.flag("torch_adam") == true && result.type == Type::adamw)
        result.weight_decay = optim::AdamWOptions{}.weight_decay;
      result.eps = parameter(params, "eps", defaults.eps, result.eps);
      betas(params, defaults.betas);
      check(params.flag("bias_correction") != false, "'{}' cannot be switched off",
            params.path("bias_correction"));
      params.reject("amsgrad");
    }
    result.weight_decay = parameter(params, "weight_decay", defaults.weight_decay, result.weight_decay);
    params.ignore("fused foreach set_grad_none fp32_optimizer_states", kTuning);
    params.reject("maximize");
    params.reject("max_grad_norm", "clipping is set by gradient_clipping");
    params.finish();
  }

  void betas(ConfigSection& params, const std::array<double, 2>& defaults) {
    const Json* provided = params.find("betas");
    if (provided == nullptr) return;
    settings.optimizer.betas = defaults;
    if (params.is_auto("betas")) return;
    const std::string key = params.path("betas");
    check(provided->is_array() && provided->size() == 2, "'{}' must contain 2 numbers, not {:.100}", key,
          provided->dump());
    for (const size_t i : {0, 1}) {
      if ((*provided)[i] != "auto") settings.optimizer.betas[i] = json_as<double>((*provided)[i], key);
      check(0 <= settings.optimizer.betas[i] && settings.optimizer.betas[i] < 1,
            "'{}' must be from 0 to below 1, not {}", key, provided->dump());
    }
  }

  void scheduler(ConfigSection section) {
    if (!section.is_present()) return;
    const std::optional<std::string> type = section.choice("type", "WarmupLR WarmupDecayLR WarmupCosineLR");
    ConfigSection params = section.section("params");
    section.finish();
    check(type.has_value(), "'scheduler.type' must name WarmupLR, WarmupDecayLR or WarmupCosineLR");

    const bool cosine = *type == "WarmupCosineLR", falls = *type != "WarmupLR";
    const std::string shape = params.choice("warmup_type", "log linear").value_or("log");
    const int64_t requested = params.is_auto("warmup_num_steps")
                                  ? settings.warmup_steps
                                  : params.integer("warmup_num_steps", 0).value_or(1000);
    const auto warmup = static_cast<double>(std::max<int64_t>(requested, 2));
    const auto total =
        static_cast<double>(falls ? params.integer("total_num_steps").value_or(settings.total_steps) : 1);
    const double lr = settings.optimizer.lr;
    const double low =
        cosine ? lr * parameter(params, "warmup_min_ratio", 0, 0) : parameter(params, "warmup_min_lr", 0, 0);
    const double peak = cosine ? lr : parameter(params, "warmup_max_lr", lr, falls ? 1e-3 : lr);
    const double last = cosine ? lr * parameter(params, "cos_min_ratio", 1e-4, 1e-4) : low;
    check(params.integer("last_batch_iteration", -1).value_or(-1) == -1,
          "'{}' is not supported; a save stores the position of the schedule",
          params.path("last_batch_iteration"));
    params.finish();
    check(total > 0, "'{}' must be a number, since the program does not know it",
          params.path("total_num_steps"));

    settings.curve = [=, logarithmic = shape == "log"](double /*base_lr*/, int64_t step) {
      // DeepSpeed's schedulers start at -1, and move on after each step of the optimizer.
      if (step == 0) return cosine ? 0 : low;
      const auto i = static_cast<double>(step - 1);
      if (i < warmup)
        return std::lerp(low, peak, logarithmic ? std::log(i + 1) / std::log(warmup) : i / warmup);
      if (!falls) return peak;
      const double span = std::max(total - warmup, 1.0);
      if (!cosine) return std::lerp(last, peak, std::max((total - i) / span, 0.0));
      return std::lerp(last, peak,
                       (1 + std::cos(std::numbers::pi * std::min((i - warmup + 1) / span, 1.0))) / 2);
    };
    config.scheduler =
        fmt::format("{}, a {} warm-up from {:g} to {:g} in {} steps", *type, shape, low, peak, warmup);
    if (falls) config.scheduler += fmt::format(", then down to {:g} at step {}", last, total);
  }

  void zero(ConfigSection& root) {
    Plan& plan = settings.plan;
    if (const Json* old = root.find("zero_optimization"); old != nullptr && old->is_boolean()) {
      plan.stage = *old == true ? 1 : 0;
      return;
    }
    ConfigSection section = root.section("zero_optimization");
    plan.stage = static_cast<int>(section.integer("stage", 0, 3).value_or(plan.stage));
    if (config.data_parallel == 1 && plan.stage > 0)
      section.ignore("stage", "there is one data-parallel rank, so there is nothing to shard over");
    placement(section, "offload_param", {"cpu_offload_param", "cpu_offload_params"}, plan.parameter_home);
    placement(section, "offload_optimizer", {"cpu_offload"}, plan.optimizer_home);

    section.ignore("overlap_comm", "communication always overlaps computation");
    section.ignore(
        "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save "
        "gather_16bit_weights_on_model_save elastic_checkpoint load_from_fp32_weights "
        "pipeline_loading_checkpoint",
        "every save stores unsharded weights in their own precision");
    section.ignore("ignore_unused_parameters find_unused_parameters", "parameters may always go unused");
    section.ignore(
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce "
        "allgather_partitions allgather_bucket_size sub_group_size round_robin_gradients legacy_stage1 "
        "cpu_offload_use_pin_memory zero_hpz_partition_size mics_shard_size "
        "mics_hierarchical_params_gather memory_efficient_linear override_module_apply leaf_module "
        "log_trace_cache_warnings enable_sanity_checks parameter_alignment compute_grad_norm "
        "retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory reflow",
        kTuning);
    for (const std::string knob :
         {"prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold",
          "max_live_parameters", "max_reuse_distance", "module_granularity_threshold",
          "use_all_reduce_for_fetch_params", "allgather_sequential"}) {
      section.ignore(fmt::format("{0} stage3_{0}", knob), kTuning);
    }
    section.reject(
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param "
        "zenflow");
    section.finish();
  }

  /// `switches` are the keys that meant "cpu" in DeepSpeed's first releases.
  void placement(ConfigSection& zero, const std::string& key, const std::vector<std::string>& switches,
                 Placement& result) const {
    for (const std::string& old : switches) {
      if (zero.flag(old) != true) continue;
      result = OffloadOptions{};
      if (cluster.device == Device{}) zero.ignore(old, kSameMemory);
    }
    ConfigSection section = zero.section(key);
    const std::optional<std::string> device = section.choice("device", "none cpu nvme");
    const std::optional<std::string> nvme_path = section.text("nvme_path");
    section.ignore(
        "pin_memory buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write fast_init "
        "ratio super_offload cpuadam_cores_perc",
        kTuning);
    section.finish();
    if (device == "nvme") {
      check(!nvme_path.value_or("").empty(), "'{}' must name a directory", section.path("nvme_path"));
      result = OffloadOptions{.directory = nvme_path.value_or("")};
      return;
    }
    section.ignore("nvme_path", "the device is not nvme");
    if (device) result = device == "cpu" ? Placement(OffloadOptions{}) : Placement();
    if (device == "cpu" && cluster.device == Device{}) section.ignore("device", kSameMemory);
  }

  void checkpointing(ConfigSection section) {
    if (!section.is_present()) return;
    Plan& plan = settings.plan;
    if (!plan.checkpoint) plan.checkpoint.emplace();
    const Json* number = section.find("number_checkpoints");
    if (number != nullptr && *number != false)
      plan.segments = section.integer("number_checkpoints", 0).value_or(plan.segments);
    plan.partition = section.flag("partition_activations").value_or(plan.partition);
    plan.contiguous = section.flag("contiguous_memory_optimization").value_or(plan.contiguous);
    settings.profile = section.flag("profile").value_or(settings.profile);
    const std::optional<bool> offloads = section.flag("cpu_checkpointing");
    if (offloads == false) plan.boundary_home.reset();
    if (offloads == true && !plan.boundary_home) plan.boundary_home = OffloadOptions{};

    if (plan.partition && plan.tensor_parallel == 1) {
      section.ignore("partition_activations",
                     "the tensor-parallel group has one rank, and data-parallel ranks have different "
                     "activations; set tensor_parallel.autotp_size");
    }
    if (saves_memory(plan.boundary_home, cluster.device)) {
      if (plan.contiguous) section.ignore("contiguous_memory_optimization", "the boundaries leave the device");
      plan.contiguous = false;
    } else if (offloads == true) {
      section.ignore("cpu_checkpointing", kSameMemory);
    }
    section.ignore("synchronize_checkpoint_boundary",
                   "streams are ordered by events, so nothing needs to wait");
    section.finish();
  }

  const Cluster& cluster;
  DeepSpeedConfig& config;
  TrainingSettings& settings = config.settings;
};

}  // namespace

DeepSpeedConfig parse_deepspeed(std::string_view text, const TrainingSettings& defaults,
                                const Cluster& cluster) {
  check(std::ssize(text) <= kMaxDeepSpeedBytes, "the config is longer than {} bytes", kMaxDeepSpeedBytes);
  DeepSpeedConfig config{.settings = defaults, .cluster = cluster};
  const Json root = parse_config(clean_text(std::string(text)));
  Reader{cluster, config}.read({root, config.idle});
  return config;
}

DeepSpeedConfig read_deepspeed(const std::filesystem::path& path, const TrainingSettings& defaults,
                               const Cluster& cluster) {
  const std::string text = read_file(path, kMaxDeepSpeedBytes);
  return in_context(path.string(), [&] { return parse_deepspeed(text, defaults, cluster); });
}

std::string DeepSpeedConfig::account() const {
  const TrainingSettings& s = settings;
  std::string text = "In effect:\n";
  const auto line = [&](std::string_view name, std::string_view value) {
    text += fmt::format("  {:<13}{}\n", name, value);
  };
  line("batch", fmt::format("{} = {} a pass x {} accumulated x {} data-parallel",
                            s.micro_batch * s.accumulation * data_parallel, s.micro_batch, s.accumulation,
                            data_parallel));
  const bool is_static = s.scaler.min_scale == s.scaler.max_scale;
  std::string precision(to_string(s.dtype));
  if (s.scaler.enabled && s.dtype == DType::bf16) {
    precision += ", skipping steps whose gradients are not finite";
  } else if (s.scaler.enabled) {
    precision += fmt::format(", {} loss scale {:g}", is_static ? "static" : "dynamic", s.scaler.init_scale);
  }
  line("precision", precision);
  line("optimizer", to_string(s.optimizer));
  line("scheduler", scheduler.empty() ? "the program's own" : scheduler);
  line("clipping", s.max_grad_norm > 0 ? fmt::format("norm {:g}", s.max_grad_norm) : "none");
  for (const auto& [name, value] : dist::describe(s.plan, cluster)) line(name, value);

  if (!idle.empty()) text += "No effect here:\n";
  std::vector<IdleKey> keys = idle;
  std::stable_sort(keys.begin(), keys.end(),
                   [](const IdleKey& a, const IdleKey& b) { return a.reason < b.reason; });
  for (size_t i = 0; i < keys.size(); ++i) {
    const bool last = i + 1 == keys.size() || keys[i + 1].reason != keys[i].reason;
    text += last ? fmt::format("  {}: {}\n", keys[i].key, keys[i].reason) : fmt::format("  {},\n", keys[i].key);
  }
  return text;
}

}  // namespace cairn::dist
