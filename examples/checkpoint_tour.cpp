// A tour of activation checkpointing: what one backward pass saves, drops and replays, and what each way of
// choosing costs. Every number that it prints is measured.
#include <cairn/cairn.h>

#include <iostream>

using namespace cairn;

namespace {

constexpr int64_t kRows = 512, kWidth = 32;  // So a tensor between two layers takes 64 KiB.

/// Backward needs three tensors from this layer: the input of `up`, and the input and result of gelu.
struct Layer : nn::Layer<Layer> {
  nn::Linear& up = add("up", nn::Linear(kWidth, 2 * kWidth));
  nn::Linear& down = add("down", nn::Linear(2 * kWidth, kWidth));
  Tensor forward(const Tensor& x) { return x + down(gelu(up(x))); }
};

struct Model : nn::Layer<Model> {
  explicit Model(int64_t depth) : layers(add("layers", nn::ModuleList<::Layer>(depth))) {}

  Tensor forward(Tensor x) {
    if (in_segments) return checkpoint_sequential(layers, std::move(x));
    for (::Layer& layer : layers) x = layer(x);
    return x;
  }

  nn::ModuleList<::Layer>& layers;
  bool in_segments = false;
};

void forward_and_backward(Model& model) {
  const Tensor loss = mean(model(randn({kRows, kWidth})));
  loss.backward();
}

void trace_four_layers() {
  Model model(4);
  std::cout << "1. Four layers. Forward saves what backward will need, and backward frees it.\n"
               "   'held' is the sum of the numbered tensors that are in memory.\n\n";
  {
    const MemoryTrace trace(std::cout, model);
    forward_and_backward(model);
  }

  std::cout << "\n2. Each layer as a checkpoint region. It keeps its input and drops the rest, which backward\n"
               "   replays one layer at a time.\n\n";
  checkpoint_modules<Layer>(model);
  const MemoryTrace trace(std::cout, model);
  forward_and_backward(model);
}

constexpr int64_t kDepth = 100;

/// Prints one row of the table, for a fresh model that `prepare` may change. Returns a gradient.
std::vector<float> measure_strategy(std::string_view strategy,
                                    const std::function<void(Model&)>& prepare = {}) {
  manual_seed(0);
  Model model(kDepth);
  if (prepare) prepare(model);

  reset_peak_memory();
  const Profiler profiler;
  forward_and_backward(model);

  const MemoryStats memory = memory_stats();
  const auto replayed = static_cast<double>(profiler.stats(Phase::replay).flops);
  const auto forward = static_cast<double>(profiler.stats(Phase::forward).flops);
  std::cout << fmt::format(
      "   {:<20}{:>12}{:>14}{:>18.1f}{:>13.0f}%\n", strategy, format_bytes(memory.total.peak),
      format_bytes(memory[MemoryCategory::activations].peak), replayed / 1e6, 100 * replayed / forward);
  return model.layers[0].up.weight.grad().to_vector<float>();
}

bool compare_strategies() {
  std::cout << fmt::format("\n3. Ways to choose, on {} layers.\n\n   {:<20}{:>12}{:>14}{:>18}{:>14}\n", kDepth,
                           "strategy", "peak memory", "activations", "replayed MFLOPs", "of forward");
  const std::vector<float> baseline = measure_strategy("none");
  bool same = measure_strategy("every 2nd layer", [](Model& model) {
                checkpoint_modules<Layer>(model, {.every = 2});
              }) == baseline;
  same &= measure_strategy("square root", [](Model& model) { model.in_segments = true; }) == baseline;
  same &= measure_strategy("full", [](Model& model) { checkpoint_modules<Layer>(model); }) == baseline;
  for (const std::string size : {"16MiB", "6MiB"}) {
    const MemoryBudget budget(size);  // The model needs no annotation: the budget chooses as memory fills.
    same &= measure_strategy("budget of " + size) == baseline;
  }
  std::cout << (same ? "\n   The first layer's gradient is the same in every row.\n"
                     : "\n   The gradients differ!\n");
  return same;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc == 2 && argv[1] == std::string_view("--version")) {
    std::cout << "Cairn " << kVersion << '\n';
    return 0;
  }
  if (argc > 1) {
    std::cerr << "checkpoint_tour takes no arguments but --version. It traces checkpointing, and compares ways "
                 "to use it.\n";
    return 2;
  }
  trace_four_layers();
  return compare_strategies() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "checkpoint_tour: " << error.what() << '\n';
  return 1;
}
