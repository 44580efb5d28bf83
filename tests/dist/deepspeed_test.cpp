#include "cairn/extras/train/deepspeed.h"

#include <nlohmann/json.hpp>

#include "cairn/autograd/ops.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/optim/sgd.h"
#include "cairn/tensor/file.h"
#include "tests/dist/harness.h"

namespace cairn::test {
namespace {

using dist::parse_deepspeed;
using Type = dist::OptimizerSettings::Type;

const dist::TrainingSettings kProgramSettings{
    .micro_batch = 3,
    .accumulation = 5,
    .dtype = DType::f16,
    .max_grad_norm = 0.5,
    .optimizer = {.lr = 0.25, .weight_decay = 0.125, .betas = {0.5, 0.75}},
    .warmup_steps = 4,
    .total_steps = 8};
const Device kAccelerator{DeviceType::cuda};

/// In the style that users of Hugging Face's Trainer write.
constexpr std::string_view kAllAuto = R"({
  "_comment": "ZeRO 3 with offload",
  "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 500, "initial_scale_power": 12,
           "hysteresis": 3, "min_loss_scale": 1},
  "bf16": {"enabled": "auto"},
  "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
  "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto",
                "warmup_num_steps": "auto", "total_num_steps": "auto", "warmup_type": "linear"}},
  "zero_optimization": {
    "stage": 3, "overlap_comm": true, "sub_group_size": 1e9, "reduce_bucket_size": "auto",
    "offload_optimizer": {"device": "nvme", "nvme_path": "/scratch", "pin_memory": true},
    "offload_param": {"device": "cpu", "pin_memory": true},
    "stage3_prefetch_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": true
  },
  "gradient_accumulation_steps": "auto", "gradient_clipping": "auto", "train_batch_size": "auto",
  "train_micro_batch_size_per_gpu": "auto", "steps_per_print": 2e3, "amp": {"enabled": "auto", "opt_level": "auto"}
})";

std::vector<std::string> idle_keys(const dist::DeepSpeedConfig& config) {
  std::vector<std::string> keys;
  keys.reserve(config.idle.size());
  for (const dist::IdleKey& idle : config.idle) keys.push_back(idle.key);
  std::sort(keys.begin(), keys.end());
  return keys;
}

TEST(DeepSpeed, AutoTakesTheProgramsSettings) {
  const dist::DeepSpeedConfig config = parse_deepspeed(kAllAuto, kProgramSettings, {4, kAccelerator});
  const dist::TrainingSettings& s = config.settings;
  EXPECT_EQ(s.scaler.growth_interval, 500);
  EXPECT_EQ(s.scaler.hysteresis, 3);
  EXPECT_EQ(s.scaler.min_scale, 1);
  for (const char* line :
       {"60 = 3 a pass x 5 accumulated x 4 data-parallel", "f16, dynamic loss scale 4096",
        "AdamW, lr 0.25, betas 0.5 and 0.75, eps 1e-08, weight decay 0.125", "norm 0.5",
        "a linear warm-up from 0 to 0.25 in 4 steps, then down to 0 at step 8", "stage 3", "in host memory",
        "on disk, in /scratch", "zero_optimization.overlap_comm: communication always overlaps"}) {
    EXPECT_NE(config.account().find(line), std::string::npos) << line << '\n' << config.account();
  }
  EXPECT_EQ(idle_keys(config).size(), 9U) << config.account();
  // The stage and the host have no effect on one CPU.
  EXPECT_EQ(idle_keys(parse_deepspeed(kAllAuto, kProgramSettings)).size(), 11U);
}

TEST(DeepSpeed, ReadsAFileAsWindowsSavesIt) {
  std::string text = "\xEF\xBB\xBF\r\n";
  for (const char c : kAllAuto) text += c == '\n' ? std::string("\r\n\t") : std::string(1, c);
  const TempDir dir;
  write_file(dir / "ds.json", text + "\r\n");
  EXPECT_EQ(dist::read_deepspeed(dir / "ds.json", kProgramSettings).account(),
            parse_deepspeed(kAllAuto, kProgramSettings).account());
}

TEST(DeepSpeed, AllowsCommentsAndTrailingCommas) {
  const char* text = R"({ // "fp16": {"enabled": true},
    "zero_optimization": {"offload_param": {"device": "nvme", /* fast, } */ "nvme_path": "/a//b#\",}", # Local.
    },},
  })";
  const dist::Placement placement = parse_deepspeed(text).settings.plan.parameter_home;
  EXPECT_EQ(placement.value_or(OffloadOptions{}).directory.string(), "/a//b#\",}");
}

TEST(DeepSpeed, ReportsKeysThatChangeNothing) {
  const dist::DeepSpeedConfig config = parse_deepspeed(R"({"_source": "a wiki", "sequence_parallel_size": 1,
      "bf16": {"enabled": true, "auto_cast": true, "loss_scale": 0}, "fp16": {"enabled": false, "opt_level": "O2"},
      "tensor_parallel": {"tp": {"tp_size": 1}}})");
  EXPECT_EQ(config.settings.dtype, DType::bf16);
  EXPECT_EQ(config.settings.scaler.max_scale, 1);
  EXPECT_EQ(idle_keys(config).size(), 5U);
}

TEST(DeepSpeed, AcceptsTheKeysOfRelease020) {
  const dist::DeepSpeedConfig config = parse_deepspeed(R"({"gradient_allreduce_op": "MEAN", "log_level": "INFO",
      "managed_gradient_accumulation": true, "disable_python_gc": false, "datastates_ckpt": {},
      "use_data_before_expert_parallelism": false, "expert_parallel": {"enabled": false}, "quantization": {},
      "zero_optimization": {"retain_gpu_grad_partition_until_step": true, "reflow": {"num_threads": 2},
                            "save_muon_momentum_buffer_in_memory": false},
      "tensor_parallel": {"vocab_parallel_embedding": true, "vocab_parallel_ce_backend": "torch"}})",
                                                       {}, {.ranks = 2});
  EXPECT_EQ(idle_keys(config).size(), 12U);
  constexpr std::string_view kSum = R"({"gradient_allreduce_op": "sum"})";
  EXPECT_EQ(parse_deepspeed(kSum).data_parallel, 1);
  EXPECT_TRUE(throws([&] { parse_deepspeed(kSum, {}, {.ranks = 2}); }, "2 data-parallel ranks are averaged"));
  EXPECT_TRUE(throws([] { parse_deepspeed(R"({"expert_parallel": {"enabled": true}})"); }, "not supported"));
}

TEST(DeepSpeed, Bf16CheckGradOverflowSkipsOnlyNonFiniteSteps) {
  const dist::DeepSpeedConfig config =
      parse_deepspeed(R"({"bf16": {"enabled": true, "check_grad_overflow": true}})");
  EXPECT_TRUE(config.idle.empty());
  const Parameter weight(zeros({}));
  optim::SGD optimizer({weight}, {.lr = 1});
  optim::GradScaler scaler(config.settings.scaler);
  for (const double gradient : {1.0, HUGE_VAL, 2.0}) {
    scaler.scale(weight * gradient).backward();
    EXPECT_EQ(scaler.step(optimizer), gradient != HUGE_VAL);
    scaler.update();
    optimizer.zero_grad();
    EXPECT_EQ(scaler.get_scale(), 1);
  }
  EXPECT_EQ(weight.value().item(), -3);
  EXPECT_TRUE(parse_deepspeed(R"({"bf16": {"enabled": true}})").settings.scaler.enabled);
  EXPECT_FALSE(parse_deepspeed("{}", {.dtype = DType::bf16}).settings.scaler.enabled);
  for (const char* text : {R"({"bf16": {"enabled": true, "check_grad_overflow": false}})",
                           R"({"bf16": {"enabled": false, "check_grad_overflow": true}})"})
    EXPECT_FALSE(parse_deepspeed(text).settings.scaler.enabled) << text;
}

TEST(DeepSpeed, ANumberOfCheckpointsThatIsOffOrTooLargeGivesOneForEachBlock) {
  for (const Json& number : {Json(false), Json(0), Json(100)}) {
    nn::Sequential model(nn::Linear(2, 2), nn::Linear(2, 2));
    const Json text{{"activation_checkpointing", {{"number_checkpoints", number}}}};
    dist::apply<nn::Linear>(model, parse_deepspeed(text.dump()).settings.plan, {});
    const int64_t before = memory_stats()[MemoryCategory::activations].live;
    const Tensor y = model(ones({1, 2}));
    EXPECT_EQ(memory_stats()[MemoryCategory::activations].live - before, 3 * 8)
        << number;  // Two inputs, and y.
  }
}

TEST(DeepSpeed, AnyTwoBatchKeysGiveTheThird) {
  using Pair = std::pair<int64_t, int64_t>;
  const auto batch = [](const Json& total, const Json& micro, const Json& passes) {
    const Json config{{"train_batch_size", total},
                      {"train_micro_batch_size_per_gpu", micro},
                      {"gradient_accumulation_steps", passes},
                      {"tensor_parallel", {{"autotp_size", 2}}}};
    const dist::TrainingSettings s = parse_deepspeed(config.dump(), {.micro_batch = 3}, {4}).settings;
    return Pair(s.micro_batch, s.accumulation);
  };
  EXPECT_EQ(batch(24, "4", 3), Pair(4, 3));
  EXPECT_EQ(batch(2.4e1, 2.0, nullptr), Pair(2, 6));
  EXPECT_EQ(batch(24, "auto", 2), Pair(6, 2));
  EXPECT_EQ(batch(24, nullptr, nullptr), Pair(12, 1));
  EXPECT_EQ(batch(24, "auto", "auto"), Pair(3, 4));
  EXPECT_EQ(batch(16, "auto", "auto"), Pair(2, 4));
  EXPECT_EQ(batch(2, "auto", nullptr), Pair(1, 1));
  EXPECT_EQ(batch(nullptr, 7, 2), Pair(7, 2));
  EXPECT_EQ(batch("auto", "auto", 2), Pair(3, 2));
  EXPECT_TRUE(throws([&] { batch(24, 4, 2); }, "is 24, and not train_micro_batch_size_per_gpu (4) x"));
  EXPECT_TRUE(throws([&] { batch(1, nullptr, nullptr); }, "data-parallel ranks (2)"));
}

TEST(DeepSpeed, OptimizersHaveDeepSpeedsDefaults) {
  const auto made = [](const std::string& section) {
    const dist::TrainingSettings s =
        parse_deepspeed(R"({"optimizer": )" + section + "}", kProgramSettings).settings;
    return dist::make_optimizer(s, {Parameter(zeros({1}))});
  };
  EXPECT_EQ(made(R"({"type": "adam"})")->name(), "AdamW");
  EXPECT_EQ(
      made(R"({"type": "Adam"})")->settings(),
      (optim::Settings{{"lr", 1e-3}, {"beta1", 0.9}, {"beta2", 0.999}, {"eps", 1e-8}, {"weight_decay", 0}}));
  EXPECT_EQ(made(R"({"type": "Adam", "params": {"adam_w_mode": false}})")->name(), "Adam");
  EXPECT_EQ(made(R"({"type": "AdamW", "params": {"adam_w_mode": false}})")->name(), "AdamW");
  EXPECT_EQ(made(R"({"type": "AdamW", "params": {"torch_adam": true}})")->settings().at("weight_decay"), 0.01);
  EXPECT_EQ(made(R"({"type": "SGD", "params": {"momentum": 0.5}})")->settings().at("momentum"), 0.5);

  const dist::TrainingSettings fixed =
      parse_deepspeed(R"({"fp16": {"enabled": true, "loss_scale": 128}})").settings;
  EXPECT_TRUE(fixed.scaler.enabled && fixed.scaler.min_scale == 128 && fixed.scaler.max_scale == 128);
  EXPECT_EQ(parse_deepspeed(R"({"fp16": {"enabled": false}})", kProgramSettings).settings.dtype, DType::f32);
  EXPECT_EQ(parse_deepspeed(R"({"bfloat16": {"enabled": true}})", kProgramSettings).settings.scaler.max_scale,
            1);
}

// Worked out from DeepSpeed's formulas, in which step n of the optimizer, counted from 1, has iteration n - 2.
TEST(DeepSpeed, SchedulersFollowDeepSpeeds) {
  const auto expect_rates = [](const char* type, const char* params, const std::vector<double>& rates) {
    const Json scheduler{{"type", type}, {"params", Json::parse(params)}};
    const auto curve = parse_deepspeed(Json{{"scheduler", scheduler}}.dump(), kProgramSettings).settings.curve;
    for (size_t step = 0; step < rates.size(); ++step)
      EXPECT_NEAR(curve(0, step), rates[step], 1e-6) << type << ' ' << step;
  };
  expect_rates("WarmupLR", R"({"warmup_min_lr": 1, "warmup_max_lr": 3, "warmup_num_steps": 4})",
               {1, 1, 2, 2.584963, 3, 3, 3});
  expect_rates("WarmupLR", R"({"warmup_num_steps": 0})", {0, 0, 0.25, 0.25});
  expect_rates("WarmupDecayLR",
               R"({"warmup_max_lr": 4, "warmup_num_steps": 2, "total_num_steps": 6, "warmup_type": "linear"})",
               {0, 0, 2, 4, 3, 2, 1, 0, 0});
  expect_rates(
      "WarmupCosineLR",
      R"({"warmup_min_ratio": 0.5, "cos_min_ratio": 0.2, "warmup_num_steps": 2, "total_num_steps": 5})",
      {0, 0.125, 0.25, 0.2, 0.1, 0.05, 0.05});
}

TEST(DeepSpeed, NamesTheKeyThatIsWrong) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {R"({"zero_optimisation": {}})", "'zero_optimisation' is unknown; did you mean 'zero_optimization'?"},
      {R"({"activation_checkpointing": {"partition_activation": true}})", "mean 'partition_activations'"},
      {R"({"zero_optimization": {"offload_param": {"devise": "cpu"}}})",
       "'zero_optimization.offload_param.devise'"},
      {R"({"fp16": {"enabled": false, "loss_scale_windw": 1}})", "mean 'loss_scale_window'"},
      {R"({"optimizer": {"type": "SGD", "params": {"betas": [0.9, 0.9]}}})",
       "'optimizer.params.betas' is unknown"},
      {R"({"optimizer": {"type": "Lamb"}})", "\"Lamb\", which is not supported; expected Adam or AdamW or SGD"},
      {R"({"optimizer": {"params": {}}})", "'optimizer.type' must name"},
      {R"({"optimizer": {"type": "Adam", "params": {"amsgrad": true}}})", "amsgrad' is not supported"},
      {R"({"optimizer": {"type": "Adam", "params": {"betas": [1, 0.9]}}})", "betas' must be from 0 to below 1"},
      {R"({"scheduler": {"type": "OneCycle"}})", "\"OneCycle\", which is not supported"},
      {R"({"scheduler": {"type": "WarmupDecayLR"}})", "total_num_steps' must be a number"},
      {R"({"zero_optimization": {"zero_quantized_weights": true}})", "would change the results"},
      {R"({"sequence_parallel_size": 2})", "not supported above 1"},
      {R"({"curriculum_learning": {"enabled": true}})", "'curriculum_learning' is not supported"},
      {R"({"zero_optimization": {"stage": 4}})", "'zero_optimization.stage' must be at most 3"},
      {R"({"zero_optimization": {"offload_param": {"device": "nvme"}}})", "nvme_path' must name a directory"},
      {R"({"train_batch_size": 2.5})", "must be an integer, not 2.5"},
      {R"({"bf16": true})", "'bf16' must be an object"},
      {R"({"bf16": {"enabled": true}, "fp16": {"enabled": true}})", "cannot both"},
      {R"({"tensor_parallel": {"autotp_size": 2}})", "mpirun -n 2"},
      {R"({"bf16": {}, "bf16": {}})", "appears twice"},
      {"{\n\"bf16\": {}\n\"fp16\": {}}", "in line 3"},
      {"[]", "the config must be an object"}};
  for (const auto& each : cases)
    EXPECT_TRUE(throws([&] { parse_deepspeed(each.first); }, each.second)) << each.first;
}

TEST(DeepSpeed, AConfigThatMatchesNoModuleIsAnError) {
  nn::Sequential model(nn::Linear(2, 2));
  const dist::Mesh mesh = dist::make_mesh(fresh_group(), 1);
  for (const char* text : {R"({"activation_checkpointing": {}})", R"({"zero_optimization": {"stage": 2}})"}) {
    const dist::Plan plan = parse_deepspeed(text).settings.plan;
    EXPECT_TRUE(throws([&] { dist::apply<nn::Gpt2Block>(model, plan, mesh); }, "no module fits")) << text;
  }
}

struct Outcome {
  Tensors values;                       // The loss of each step, then the parameters that no rank has split.
  int64_t retained = 0, offloaded = 0;  // In the last forward pass.
};

struct OffloadCounter final : Observer {
  void offloaded(const Storage& storage) override { bytes += storage.bytes(); }
  int64_t bytes = 0;
};

// A third of a boundary is just large enough to be offloaded.
constexpr int64_t kRows = 64, kSeq = 32, kWidth = 24, kBoundary = kRows * kSeq * kWidth * 4;

/// Every rank takes the same batch, so that the baseline run is the oracle.
Outcome train(const dist::TrainingSettings& settings, const dist::ProcessGroup& group, int64_t layers) {
  const Device device = dist_device();
  manual_seed(5);
  nn::Gpt2 model(
      {.vocab = 11, .positions = kSeq, .width = kWidth, .layers = layers, .heads = dist::world().size()});
  model.to(device);
  dist::apply<nn::Gpt2Block>(model, settings.plan, dist::make_mesh(group, settings.plan.tensor_parallel));
  const auto optimizer = dist::make_optimizer(settings, model.parameters());
  const Tensor tokens = randint(0, 11, {kRows, kSeq}).to(device);
  Outcome outcome;
  for (int step = 0; step < 2; ++step) {
    Tensor x = model.transformer.wte(tokens);
    const int64_t before = memory_stats(device)[MemoryCategory::activations].live;
    const Tensor input = x;
    OffloadCounter counter;
    for (nn::Gpt2Block& block : model.transformer.h) x = block(x);
    EXPECT_EQ(input.shape(), (Shape{kRows, kSeq, kWidth}));
    EXPECT_EQ(x.shape(), input.shape());
    outcome.retained = memory_stats(device)[MemoryCategory::activations].live - before;
    outcome.offloaded = counter.bytes;
    const Tensor loss = mean(square(x));
    loss.backward();
    optimizer->step();
    optimizer->zero_grad();
    outcome.values.push_back(loss.detach().to(Device{}));
  }
  outcome.values.push_back(model.transformer.wte.weight.value().to(Device{}));
  return outcome;
}

TEST(DeepSpeedCase, PartitioningAndCpuCheckpointingWorkAloneAndTogether) {
  constexpr int64_t kLayers = 2;
  const dist::ProcessGroup all = fresh_group();
  const dist::TrainingSettings program_settings{.optimizer = {.type = Type::sgd, .lr = 1}};
  const Outcome baseline = train(program_settings, {}, kLayers);
  for (const int tensor_parallel : std::set<int>{1, all.size() == 4 ? 2 : all.size()}) {
    for (const int options : {1, 2, 3}) {
      const bool partitions = (options & 1) != 0, offloads = (options & 2) != 0;
      const Json text{{"zero_optimization", {{"stage", options}}},
                      {"tensor_parallel", {{"autotp_size", tensor_parallel}}},
                      {"activation_checkpointing",
                       {{"partition_activations", partitions},
                        {"cpu_checkpointing", offloads},
                        {"contiguous_memory_optimization", true},
                        {"number_checkpoints", nullptr},
                        {"synchronize_checkpoint_boundary", true},
                        {"profile", false}}}};
      SCOPED_TRACE(text.dump());
      const dist::DeepSpeedConfig config =
          parse_deepspeed(text.dump(), program_settings, {all.size(), dist_device()});
      const Outcome outcome = train(config.settings, all, kLayers);
      for (size_t i = 0; i < baseline.values.size(); ++i)
        EXPECT_TRUE(near(outcome.values[i], baseline.values[i], 1e-4, 1e-6));

      const std::vector<std::string> idle = idle_keys(config);
      const auto is_idle = [&](const std::string& key) {
        return std::count(idle.begin(), idle.end(), "activation_checkpointing." + key) > 0;
      };
      EXPECT_EQ(is_idle("partition_activations"), partitions && tensor_parallel == 1);
      EXPECT_EQ(is_idle("cpu_checkpointing"), offloads && dist_device() == Device{});
      const int64_t boundaries = kLayers * kBoundary / (partitions ? tensor_parallel : 1);
      if (offloads && dist_device() != Device{}) {
        EXPECT_EQ(outcome.offloaded, boundaries);
      } else {
        EXPECT_EQ(outcome.retained / 1024, (boundaries + kBoundary) / 1024);  // The result is there too.
      }
    }
  }
}

TEST(DeepSpeed, SegmentsSpanShardedBlocks) {
  const dist::ProcessGroup all = fresh_group();
  const dist::TrainingSettings program_settings{.optimizer = {.type = Type::sgd, .lr = 1}};
  const char* text =
      R"({"zero_optimization": {"stage": 3}, "activation_checkpointing": {"number_checkpoints": 2}})";
  const Outcome baseline = train(program_settings, {}, 4),
                outcome = train(parse_deepspeed(text, program_settings, {all.size()}).settings, all, 4);
  for (size_t i = 0; i < baseline.values.size(); ++i)
    EXPECT_TRUE(near(outcome.values[i], baseline.values[i], 1e-4, 1e-6));
  EXPECT_EQ(outcome.retained / kBoundary, 2);  // The first boundary was there before, and the result is new.
}

}  // namespace
}  // namespace cairn::test
