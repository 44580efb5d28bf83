// A checkpoint policy of your own: a function that sees each op, and decides whether its result is kept or
// is recomputed in backward. Any choice gives the same gradients, bit for bit.
#include <cairn/cairn.h>

using namespace cairn;

/// Keeps a result that costs many FLOPs per byte and is no larger than its inputs.
Action keep_narrow_products(const OpInfo& op) {
  const bool costly = op.flops > 8 * op.output_bytes;
  return costly && op.output_bytes <= op.input_bytes ? Action::keep : Action::recompute;
}

/// Prints the peak memory and replayed FLOPs of one step, and returns a gradient.
Tensor measure_step(std::string_view title, nn::Gpt2& model, const Tensor& text) {
  model.zero_grad();
  const Profiler profiler;
  reset_peak_memory();
  model.loss(text.slice(1, 0, -1), text.slice(1, 1)).backward();
  fmt::print("{:8} peak {:6} KiB  replayed {:4} MFLOP\n", title,
             memory_stats()[MemoryCategory::activations].peak / 1024,
             profiler.stats(Phase::replay).flops / 1'000'000);
  return model.parameters()[0].grad();
}

int main() {
  nn::Gpt2 model({.vocab = 256, .positions = 64, .width = 64, .layers = 6, .heads = 4});
  const Tensor text = randint(0, 256, {8, 65});
  const Tensor baseline = measure_step("baseline", model, text);

  checkpoint_modules<nn::Gpt2Block>(model, {.policy = keep_narrow_products});
  const Tensor selective = measure_step("policy", model, text);

  checkpoint_modules<nn::Gpt2Block>(model);  // The default policy keeps nothing.
  const Tensor full = measure_step("full", model, text);

  fmt::print("the gradients are {}\n",
             equal(selective, baseline) && equal(full, baseline) ? "equal" : "different");
}
