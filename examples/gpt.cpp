// A GPT (Radford et al., 2019), built from its layers. It learns to predict the next byte of a short text under
// a memory budget, and then continues a prompt.
#include <cairn/cairn.h>

using namespace cairn;

// The opening of "Alice's Adventures in Wonderland" (Lewis Carroll, 1865).
constexpr std::string_view kText =
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to do: "
    "once or twice she had peeped into the book her sister was reading, but it had no pictures or "
    "conversations "
    "in it, and what is the use of a book, thought Alice, without pictures or conversations?";

constexpr int64_t kVocab = 128, kContext = 32, kWidth = 64, kHeads = 4, kLayers = 2;

struct Block : nn::Layer<Block> {
  nn::LayerNorm& attention_norm = add("attention_norm", nn::LayerNorm(kWidth));
  nn::MultiheadAttention& attention = add("attention", nn::MultiheadAttention(kWidth, kHeads));
  nn::LayerNorm& mlp_norm = add("mlp_norm", nn::LayerNorm(kWidth));
  nn::Linear& up = add("up", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear& down = add("down", nn::Linear(4 * kWidth, kWidth));

  /// [B, T, width] to the same shape. Each position attends to itself and to earlier positions.
  Tensor forward(Tensor x) {
    x += attention(attention_norm(x), {.causal = true});
    return x + down(gelu(up(mlp_norm(x))));
  }
};

struct Gpt : nn::Layer<Gpt> {
  nn::Embedding& token_embedding = add("token_embedding", nn::Embedding(kVocab, kWidth));
  nn::Embedding& position_embedding = add("position_embedding", nn::Embedding(kContext, kWidth));
  nn::ModuleList<Block>& blocks = add("blocks", nn::ModuleList<Block>(kLayers));
  nn::LayerNorm& norm = add("norm", nn::LayerNorm(kWidth));
  nn::Linear& head = add("head", nn::Linear(kWidth, kVocab));

  /// Tokens [B, T] to the logits [B, T, vocab] of each next token.
  Tensor forward(const Tensor& tokens) {
    Tensor x = token_embedding(tokens) + position_embedding(arange(tokens.size(1)));
    for (Block& block : blocks) x = block(x);
    return head(norm(x));
  }
};

Tensor encode_text(std::string_view text) { return tensor(std::vector<int64_t>(text.begin(), text.end())); }

/// Appends the most probable next byte to `text`, `count` times.
std::string generate_text(Gpt& model, std::string text, int count) {
  const NoGrad no_grad;
  for (int i = 0; i < count; ++i) {
    const Tensor context = encode_text(text).slice(0, -kContext).unsqueeze(0);
    text += static_cast<char>(argmax(model(context)[0][-1]).item<int64_t>());
  }
  return text;
}

int main() {
  const MemoryBudget budget("5MiB");  // Without this line the losses are the same, and the peak is higher.
  Gpt model;
  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  optim::CosineAnnealingLR schedule(optimizer, {.t_max = 300});

  const Tensor text = encode_text(kText);
  for (int step = 0; step <= 300; ++step) {
    const Tensor positions = randint(0, text.size(0) - kContext, {16, 1}) + arange(kContext + 1);
    const Tensor rows = index_select(text, 0, positions.flatten()).reshape(positions.shape());
    const Tensor loss = cross_entropy(model(rows.slice(1, 0, -1)), rows.slice(1, 1));
    loss.backward();
    optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    schedule.step();
    if (step % 50 == 0) fmt::print("step {:3}  loss {:.3f}\n", step, loss.item());
  }

  fmt::print("peak {} KiB, replayed ops {}\n", memory_stats().total.peak / 1024, budget.stats().replayed_ops);
  fmt::print("{}\n", generate_text(model, "she had peeped", 60));
}
