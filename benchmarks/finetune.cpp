// cairn-bench finetune: times fine-tuning steps of a Hugging Face model on random tokens. It takes the
// arguments of finetune_peer.py, and prints one JSON line with the same keys for each --shape.
#include "benchmarks/finetune.h"

#include <CLI/CLI.hpp>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numbers>
#include <numeric>
#include <regex>

#include "apps/common/console.h"
#include "apps/common/memory_plan.h"
#include "benchmarks/measurement.h"
#include "cairn/cairn.h"

namespace bench {
namespace {

using namespace cairn;
using apps::Clock;

constexpr int64_t kWarmupSteps = 2;

struct Options {
  std::string model, device = "cuda", dtype = "bf16", lengths = "even";
  apps::MemoryOptions memory{.checkpoint = "none", .budget = "none"};
  std::vector<std::string> shapes;
  int64_t rank = 16, steps = 5, accumulate = 1;
  bool profile = false;
};

struct BatchShape {
  explicit BatchShape(const std::string& argument) : text(argument) {
    std::smatch match;
    check(std::regex_match(text, match, std::regex("([1-9][0-9]{0,5})x([1-9][0-9]{0,6})(,checkpoint)?")),
          "--shape '{}' is not BATCHxLENGTH or BATCHxLENGTH,checkpoint, such as 4x2048", text);
    batch_size = std::stoll(match[1]);
    mean_length = std::stoll(match[2]);
    checkpoint = match[3].matched;
    check(mean_length >= 2, "--shape {}: LENGTH must be at least 2", text);
  }

  std::string text;
  int64_t batch_size, mean_length;
  bool checkpoint;
};

/// The lengths of one step's examples, which add up to BATCH x LENGTH. finetune_peer.py computes the same ones:
/// normal deviates come from a low-discrepancy sequence, not from a library's generator.
std::vector<int64_t> make_lengths(const BatchShape& shape, bool is_log_normal, int64_t step) {
  constexpr double kSigma = 0.8, kRadiusStep = 0.7548776662466927, kAngleStep = 0.5698402909980532;
  constexpr int64_t kMinLength = 2;
  std::vector<double> ends;
  double total = 0;
  for (int64_t i = 1; i <= shape.batch_size; ++i) {
    const auto index = static_cast<double>(step * shape.batch_size + i);
    const double radius = std::sqrt(-2 * std::log(std::fmod(index * kRadiusStep, 1)));
    const double deviate = radius * std::cos(2 * std::numbers::pi * std::fmod(index * kAngleStep, 1));
    ends.push_back(total += is_log_normal ? std::exp(kSigma * deviate) : 1);
  }
  const auto spare_tokens = static_cast<double>(shape.batch_size * (shape.mean_length - kMinLength));
  std::vector<int64_t> lengths;
  int64_t previous_end = 0;
  for (const double fraction : ends) {
    const auto end = static_cast<int64_t>(std::floor(fraction / total * spare_tokens + 0.5));
    lengths.push_back(kMinLength + end - std::exchange(previous_end, end));
  }
  return lengths;
}

double count_seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// One step of `cairn-lora train`, on packed examples in which every token but the first is a target.
double run_step(nn::LanguageModel& model, optim::Optimizer& optimizer, const Options& options,
                const std::vector<int64_t>& tokens, const std::vector<int64_t>& lengths) {
  std::vector<int64_t> targets = tokens;
  std::shift_left(targets.begin(), targets.end(), 1);
  int64_t end = 0;
  for (const int64_t length : lengths) targets[(end += length) - 1] = CrossEntropyOptions().ignore_index;

  const Shape shape{1, std::ssize(tokens)};
  const TensorOptions on_device{.device = model.head().weight.device()};
  const Autocast precision(parse_dtype(options.dtype));
  Tensor loss;
  for (int64_t pass = 0; pass < options.accumulate; ++pass) {
    loss =
        model.loss(tensor(tokens, shape, on_device), tensor(targets, shape), {}, {.document_lengths = lengths});
    loss.backward();  // The gradients are summed, and then clipped.
  }
  optim::clip_grad_norm_(optimizer.parameters(), 1);
  optimizer.step();
  optimizer.zero_grad();
  return loss.item();
}

nlohmann::ordered_json measure_shape(nn::LanguageModel& model, const BatchShape& shape,
                                     const Options& options) {
  const Device device = model.head().weight.device();
  clear_checkpoints(model);
  if (shape.checkpoint) checkpoint_modules(model, nn::get_model_config(model).blocks);
  Parameters trained = model.parameters();
  std::erase_if(trained, [](const Parameter& parameter) { return !parameter.requires_grad(); });
  optim::AdamW optimizer(trained, {.lr = 2e-4, .weight_decay = 0});
  const int64_t token_count = shape.batch_size * shape.mean_length;
  const auto tokens = randint(0, model.head().out_features(), {token_count}).to_vector<int64_t>();
  empty_cache(device);
  reset_peak_memory(device);

  std::optional<Profiler> profiler;
  std::vector<double> durations, losses;
  for (int64_t step = 0; step < kWarmupSteps + options.steps; ++step) {
    if (options.profile && step == kWarmupSteps) profiler.emplace();
    const std::vector<int64_t> lengths = make_lengths(shape, options.lengths == "log-normal", step);
    const auto start = Clock::now();
    losses.push_back(run_step(model, optimizer, options, tokens, lengths));
    durations.push_back(count_seconds_since(start));
  }
  if (profiler) std::cerr << profiler->table();
  const double step_seconds = compute_median({durations.begin() + kWarmupSteps, durations.end()});
  const double peak_mib = device.type == DeviceType::cuda ? convert_to_mib(memory_stats(device).reserved.peak)
                                                          : read_peak_rss_mib();
  return {{"shape", shape.text},
          {"step_s", step_seconds},
          {"tokens_per_s", std::llround(static_cast<double>(token_count * options.accumulate) / step_seconds)},
          {"peak_mib", std::llround(peak_mib)},
          {"first_step_s", durations.front()},
          {"first_loss", losses.front()},
          {"last_loss", losses.back()}};
}

}  // namespace

int run_finetune(int argc, const char* const* argv) {
  Options options;
  apps::Flags flags("cairn-bench finetune",
                    "Times fine-tuning steps, and prints one JSON line for each shape.");
  flags.add("lengths", &options.lengths, "How a step's tokens are divided among its examples",
            {.choices = {"even", "log-normal"}});
  flags.add("rank", &options.rank, "Of the adapters on all linear layers; 0 trains every weight",
            {.min = 0, .max = 1 << 12});
  flags.add("device", &options.device, "cpu or cuda");
  flags.add("dtype", &options.dtype, "Of products and frozen weights", {.choices = {"f32", "bf16"}});
  flags.add("steps", &options.steps, "Timed steps, after two to warm up");
  flags.add("accumulate", &options.accumulate, "Passes of that shape in one step", {.max = 1 << 16});
  options.memory.add_budget_flags(flags);
  flags.add("profile", &options.profile, "Prints the time of each op to standard error");
  const auto add_arguments = [&](CLI::App& app) {
    app.add_option("model", options.model, "A Hugging Face directory, or the name of a downloaded model")
        ->required();
    app.add_option("--shape", options.shapes, "BATCHxLENGTH or BATCHxLENGTH,checkpoint; may be repeated")
        ->required()
        ->allow_extra_args(false);
  };
  if (!flags.parse(argc, argv, add_arguments)) return 0;
  const std::vector<BatchShape> shapes(options.shapes.begin(), options.shapes.end());

  const auto start = Clock::now();
  const Device device = parse_device(options.device);
  apps::MemoryPlan plan(options.memory, device);
  std::cerr << plan.get_warnings();
  const std::unique_ptr<nn::LanguageModel> model = nn::load_pretrained(
      options.model, {.dtype = options.rank > 0 ? parse_dtype(options.dtype) : DType::f32, .device = device});
  if (options.rank > 0) nn::add_lora(*model, {"all-linear"}, {.rank = options.rank, .alpha = 16});
  model->train();
  plan.enforce();
  const nlohmann::ordered_json settings{{"engine", "cairn"},
                                        {"rank", options.rank},
                                        {"dtype", options.dtype},
                                        {"lengths", options.lengths},
                                        {"budget", options.memory.budget},
                                        {"load_s", count_seconds_since(start)}};
  for (const BatchShape& shape : shapes) {
    nlohmann::ordered_json result = settings;
    result.update(measure_shape(*model, shape, options));
    std::cout << result << std::endl;
  }
  return 0;
}

}  // namespace bench
