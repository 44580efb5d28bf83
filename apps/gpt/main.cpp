// cairn-gpt: trains a small GPT to predict the next byte of a text.
//
// Read from the top: the settings, the model, its loss, evaluation, and the loop that joins them.
#include <cmath>

#include "apps/common/byte_model.h"
#include "apps/common/trainer.h"
#include "apps/gpt/text.h"
#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops.h"
#include "cairn/extras/models/generation.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "cairn/extras/train/loader.h"
#include "cairn/nn/piece_file.h"

namespace cairn::apps {
namespace {

constexpr int64_t kVocabulary = 256;  // One token for each byte.

struct Options {
  TrainingOptions training{.steps = 1200, .batch = 16, .lr = 3e-3};
  std::string text;
  std::string arch = "gpt2";
  int64_t seq = 128;
  int64_t layers = 4;
  int64_t width = 128;
  int64_t heads = 4;
  double dropout = 0;
  int64_t sample = 256;

  void add_to(Flags& flags) {
    flags.add("text", &text, "The text to learn [Cairn's own sources and docs]",
              {.placeholder = "FILE", .on_resume = OnResume::not_saved});
    flags.add("arch", &arch, "The model's architecture", {.choices = {"gpt2", "llama"}});
    flags.add("seq", &seq, "Bytes in one example", {.max = 1 << 24});
    flags.add("layers", &layers, "Transformer blocks", {.max = 1 << 14});
    flags.add("width", &width, "Features of each token", {.max = 1 << 20});
    flags.add("heads", &heads, "Attention heads; must divide --width", {.max = 1 << 20});
    flags.add("dropout", &dropout, "Dropout probability", {.min = 0, .max = 1});
    flags.add("sample", &sample, "Bytes in the sample at the end; 0 means none",
              {.min = 0, .max = 1 << 20, .on_resume = OnResume::changeable});
    training.add_to(flags);
  }
};

// The model. Checkpointing and sharding are not part of it: they are switched on from outside.

std::unique_ptr<nn::LanguageModel> make_model(const Options& o) {
  check(o.width % o.heads == 0, "--heads {} must divide --width {}", o.heads, o.width);
  const nn::DeferInit defer;  // So that each rank makes the weights one at a time, and retains only its shard.
  if (o.arch == "gpt2") {
    return std::make_unique<nn::Gpt2>(nn::Gpt2Config{.vocab = kVocabulary,
                                                     .positions = o.seq,
                                                     .width = o.width,
                                                     .layers = o.layers,
                                                     .heads = o.heads,
                                                     .dropout = o.dropout});
  }
  check(o.width / o.heads % 2 == 0,
        "--arch llama rotates features in pairs, so --width {} / --heads {} must be even", o.width, o.heads);
  const int64_t hidden = (o.width * 8 / 3 + 15) / 16 * 16;  // About as many weights as GPT-2's MLP has.
  return std::make_unique<nn::Llama>(nn::LlamaConfig{.vocab = kVocabulary,
                                                     .width = o.width,
                                                     .hidden = hidden,
                                                     .layers = o.layers,
                                                     .heads = o.heads,
                                                     .kv_heads = o.heads,
                                                     .dropout = o.dropout,
                                                     .positions = o.seq});
}

/// A block has 12 width^2 weights. Per token it saves its input if it is checkpointed, and otherwise about 14
/// times that; backward needs all activations of one block. A budget or a store can reduce them to those of
/// one MLP.
void check_size(const Options& o, const Run& run) {
  const MemoryOptions& memory = o.training.memory;
  int64_t saved_per_token = memory.regions() == "none" ? o.layers * 14 : o.layers + 14;
  if (memory.has_budget() || (memory.has_fixed_offload() && memory.offload != "host")) saved_per_token = 8;
  run.check_fits(
      static_cast<double>(12 * o.layers * o.width * o.width),
      static_cast<double>(o.training.batch * o.seq) * static_cast<double>(saved_per_token * o.width));
}

ModuleSelection select_blocks(const Options& o) {
  const ModuleSelection all;
  return o.arch == "gpt2" ? all.among<nn::Gpt2Block>() : all.among<nn::LlamaBlock>();
}

// Training. One step is in common/trainer.cpp.

/// The trainer evaluates the loss of one micro-batch of rows at a time.
Batch make_batch(nn::LanguageModel& model, const std::pair<Tensor, Tensor>& examples, Device device) {
  const Tensor tokens = examples.first.to(device), targets = examples.second.to(device);
  return {tokens.size(0), targets.numel(), [&model, tokens, targets](int64_t first, int64_t end) {
            return model.loss(tokens.slice(0, first, end), targets.slice(0, first, end),
                              {.reduction = LossReduction::sum});
          }};
}

/// After the warm-up, the rate falls as an inverse square root. That needs no end point, so a run that is
/// resumed with more --steps is the same as one that had them from the start.
double decay(int64_t step) { return 1 / std::sqrt(1 + static_cast<double>(step) / 100); }

// Evaluation

/// The mean loss of about 8192 tokens, in windows sampled from the entire held-out text.
double compute_held_out_loss(nn::LanguageModel& model, const Windows& windows, const Trainer& trainer,
                             const Run& run) {
  nn::LoaderOptions loader_options = run.get_loader_options();
  loader_options.seed = 0;
  Loss loss;
  for (const auto& examples : nn::Loader(windows, loader_options)) {
    loss += trainer.evaluate(make_batch(model, examples, run.device()));
    if (loss.targets >= 8192) break;
  }
  return loss.mean;
}

/// Continues `prompt` with drawn bytes, up to `length` in all. Whenever the model's positions are full, it
/// starts again from half as many.
std::string sample(nn::LanguageModel& model, std::string_view prompt, int64_t length, const Run& run) {
  const Autocast precision(run.dtype());
  Generator generator;  // Separate, so that the training's random state is unchanged.
  std::vector<int64_t> text = to_tokens(prompt).to_vector<int64_t>();
  while (std::ssize(text) < length && run.get_signal_exit_status() == 0) {
    const auto context = std::span(text).last(std::min<int64_t>(std::ssize(text), (model.positions() + 1) / 2));
    const nn::Generation generation =
        nn::generate(model, context,
                     {.max_new_tokens = length - std::ssize(text),
                      .sampling = {.temperature = 0.7, .generator = &generator},
                      .on_token = [&](int64_t /*token*/) { return run.get_signal_exit_status() == 0; }});
    text.insert(text.end(), generation.tokens.begin(), generation.tokens.end());
  }
  return {text.begin(), text.end()};
}

/// Allocates the key-value cache that `sample` needs for `length` tokens.
void fill_cache(nn::LanguageModel& model, int64_t length, const Run& run) {
  const Autocast precision(run.dtype());
  model.eval();
  (void)nn::generate(model, std::vector<int64_t>(std::max<int64_t>(length / 2, 1)),
                     {.max_new_tokens = (length + 1) / 2});
  model.train();
}

// The program

int train(int argc, const char* const* argv) {
  Options options;
  const TrainingOptions& training = options.training;
  Flags flags("cairn-gpt", "Trains a byte-level GPT.");
  options.add_to(flags);
  if (!flags.parse(argc, argv)) return 0;
  Run run(training, flags);
  Text text(run, options.text, options.seq, run.get_scratch_directory());
  check_size(options, run);
  nn::Loader batches(text.training(), run.get_loader_options());

  manual_seed(static_cast<uint64_t>(training.seed));
  const std::unique_ptr<nn::LanguageModel> owner = make_model(options);
  nn::LanguageModel& model = *owner;
  run.prepare_model(model, select_blocks(options));
  Trainer trainer(run, model, {.betas = {0.9, 0.95}, .weight_decay = 0.1, .decay = decay, .warmup_steps = 20});
  run.state().add("model", model);
  run.add_data_position("batches", batches);
  run.set_model_export([&](nn::DirectoryTransaction& files) { stage_byte_model(model, files); });
  const auto run_largest_step = [&] {  // All batches have one size, except for a smaller last one.
    trainer.step(make_batch(model, nn::Loader(text.training(), run.get_loader_options()).next(), run.device()));
    if (options.sample > 0) fill_cache(model, std::min(options.sample, options.seq), run);
  };
  const PassSizes sizes = estimate_pass_sizes(model, training.batch * options.seq, run.dtype());
  if (!run.start("tokens", {sizes, run_largest_step, "--seq"})) return 0;

  int64_t size = 0;
  for (const Parameter& parameter : model.parameters()) size += nn::logical_shape(parameter).product();
  print_line("Training {} ({} parameters, {}, {}) on {} ({}).", options.arch, size, training.dtype,
             training.memory.format_flags(), text.name(), format_bytes(text.size()));

  double loss = 0;
  const bool completed = run.train([&] {  // Ctrl-C or an error saves the last completed step.
    while (run.next_step()) run.end_step(trainer.step(make_batch(model, batches.next(), run.device())));
    trainer.check_updated();
    model.eval();
    loss = compute_held_out_loss(model, text.held_out(), trainer, run);
    run.check_finite("held-out loss", loss);
  });
  if (!completed) return run.get_signal_exit_status();

  run.finish();
  print_line("Held-out loss: {:.4f} (guessing gives {:.4f})", loss, std::log(kVocabulary));
  const std::string prompt = text.held_out().read_prefix(std::min<int64_t>(options.sample, 16));
  if (options.sample > 0) print_line("Sample:\n\n{}\n", sample(model, prompt, options.sample, run));
  if (run.get_signal_exit_status() != 0) return run.get_signal_exit_status();
  run.print_memory_summary();
  return 0;
}

}  // namespace
}  // namespace cairn::apps

int main(int argc, char** argv) {
  return cairn::apps::run_main("cairn-gpt", [&] { return cairn::apps::train(argc, argv); });
}
