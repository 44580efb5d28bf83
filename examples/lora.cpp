// A LoRA fine-tune (Hu et al., 2021). A small Llama is pretrained to count up, and a low-rank adapter then
// teaches it to count down while its own weights stay frozen.
//
// To adapt a real model, get it from `nn::load_pretrained(name)` and skip the pretraining.
#include <cairn/cairn.h>

using namespace cairn;

constexpr int64_t kVocab = 10;

/// Trains the parameters that are not frozen, on rows of digits in which each is the previous plus `stride`.
void train_model(nn::LanguageModel& model, int64_t stride) {
  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  for (int step = 0; step <= 50; ++step) {
    const Tensor rows = remainder(randint(0, kVocab, {16, 1}) + stride * arange(13), kVocab);
    const Tensor loss = model.loss(rows.slice(1, 0, -1), rows.slice(1, 1));
    loss.backward();
    optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    if (step % 10 == 0) fmt::print("  step {:3}  loss {:.3f}\n", step, loss.item());
  }
}

int64_t count_trainable_weights(const nn::Module& model) {
  int64_t count = 0;
  for (const Parameter& parameter : model.parameters())
    count += parameter.requires_grad() ? parameter.numel() : 0;
  return count;
}

void print_continuation(std::string_view title, nn::LanguageModel& model) {
  const std::vector<int64_t> prompt{5};
  fmt::print("{}: {}", title, prompt[0]);
  for (const int64_t token : nn::generate(model, prompt, {.max_new_tokens = 9}).tokens)
    fmt::print(" {}", token);
  fmt::print("\n");
}

int main() {
  nn::Llama model({.vocab = kVocab, .width = 64, .hidden = 256, .layers = 2, .heads = 4});
  checkpoint_modules<nn::LlamaBlock>(model);
  fmt::print("pretraining {} weights\n", count_trainable_weights(model));
  train_model(model, /*stride=*/1);
  print_continuation("base model", model);

  nn::add_lora(model, {"all-linear"}, {.rank = 4, .alpha = 8});  // Freezes every other parameter.
  fmt::print("\nfine-tuning {} weights\n", count_trainable_weights(model));
  train_model(model, /*stride=*/-1);
  print_continuation("adapter on", model);

  nn::merge_lora(model);  // Adds the adapter to the weights, so inference costs what the base model's does.
  print_continuation("adapter merged", model);
  nn::activate_lora(model, {});  // Restores the base weights, bit for bit.
  print_continuation("adapter off", model);
}
