// A transformer whose MLPs are mixtures of experts (Shazeer et al., 2017), with the balancing loss of the
// Switch Transformer (Fedus et al., 2021). Each token runs through only the experts that a router selects for
// it, so the graph is different in every step.
//
// It trains, alone or under `mpirun`, to continue rows such as 3 8 13 2 7: a random start and a random stride,
// modulo 16.
#include <cairn/cairn.h>

using namespace cairn;

struct Config {
  int64_t vocab = 16, width = 32, heads = 4, layers = 2;
  int64_t experts = 8, hidden = 64;
  int64_t top_k = 2;  ///< How many experts each token visits.
};

struct Result {
  Tensor output;
  Tensor imbalance;  ///< A loss, which is 1 if all experts are used alike, and more if a few are favoured.
  Tensor load;       ///< [experts]: the number of tokens routed to each.
};

struct Expert : nn::Layer<Expert> {
  explicit Expert(const Config& c)
      : up(add("up", nn::Linear(c.width, c.hidden))), down(add("down", nn::Linear(c.hidden, c.width))) {}

  Tensor forward(const Tensor& x) { return down(gelu(up(x))); }

  nn::Linear& up;
  nn::Linear& down;
};

struct Mixture : nn::Layer<Mixture> {
  explicit Mixture(const Config& c)
      : top_k(c.top_k),
        router(add("router", nn::Linear(c.width, c.experts))),
        experts(add("experts", nn::ModuleList<Expert>(c.experts, c))) {}

  Result forward(const Tensor& x) {
    const Tensor tokens = x.flatten(0, -2);                // [N, width]
    const Tensor probabilities = softmax(router(tokens));  // [N, experts]
    const auto [best, chosen] = topk(probabilities, top_k);
    const Tensor gates = best / sum(best, -1, /*keepdim=*/true);  // [N, top_k]

    // Sort the N top_k visits by expert, so that each expert's tokens are one run of rows.
    const Tensor order = argsort(chosen.flatten());
    const Tensor rows = floor_divide(order, top_k);
    const Tensor load = bincount(chosen.flatten(), experts.size());
    const Tensors runs = split_with_sizes(index_select(tokens, 0, rows), load.to_vector<int64_t>());

    // An expert with no tokens is not called. It gets no gradient, and the optimizer skips it.
    Tensors outputs;
    for (int64_t i = 0; i < experts.size(); ++i) {
      if (runs[i].size(0) > 0) outputs.push_back(experts[i](runs[i]));
    }
    const Tensor weighted = cat(std::move(outputs)) * index_select(gates.flatten(), 0, order).unsqueeze(1);
    const Tensor output = index_add(zeros(tokens.shape(), weighted.options()), 0, rows, weighted);

    const Tensor imbalance = experts.size() * sum(load * mean(probabilities, 0)) / order.numel();
    return {output.reshape(x.shape()), imbalance, load};
  }

  int64_t top_k;
  nn::Linear& router;
  nn::ModuleList<Expert>& experts;
};

struct Block : nn::Layer<Block> {
  explicit Block(const Config& c)
      : attention_norm(add("attention_norm", nn::RMSNorm(c.width))),
        attention(add("attention", nn::MultiheadAttention(c.width, c.heads))),
        mixture_norm(add("mixture_norm", nn::RMSNorm(c.width))),
        mixture(add("mixture", Mixture(c))) {}

  Result forward(const Tensor& x, const nn::RotaryTables& rotary) {
    const Tensor h = x + attention(attention_norm(x), {.causal = true, .rotary = rotary});
    Result result = mixture(mixture_norm(h));
    result.output = h + result.output;
    return result;
  }

  nn::RMSNorm& attention_norm;
  nn::MultiheadAttention& attention;
  nn::RMSNorm& mixture_norm;
  Mixture& mixture;
};

struct Model : nn::Layer<Model> {
  explicit Model(const Config& c = {})
      : embedding(add("embedding", nn::Embedding(c.vocab, c.width))),
        rotary(add("rotary", nn::RotaryEmbedding(c.width / c.heads))),
        blocks(add("blocks", nn::ModuleList<Block>(c.layers, c))),
        norm(add("norm", nn::RMSNorm(c.width))),
        head(add("head", nn::Linear(c.width, c.vocab))) {}

  /// For tokens [B, T]: logits [B, T, vocab], the blocks' mean imbalance, and their loads [layers, experts].
  Result forward(const Tensor& tokens) {
    Tensor x = embedding(tokens);
    const nn::RotaryTables tables = rotary(arange(tokens.size(1), tokens.options()), x.dtype());
    Tensors imbalances, loads;
    for (Block& block : blocks) {
      const Result result = block(x, tables);
      x = result.output;
      imbalances.push_back(result.imbalance);
      loads.push_back(result.load);
    }
    return {head(norm(x)), mean(stack(imbalances)), stack(loads)};
  }

  nn::Embedding& embedding;
  nn::RotaryEmbedding& rotary;
  nn::ModuleList<Block>& blocks;
  nn::RMSNorm& norm;
  nn::Linear& head;
};

int main() {
  const dist::ProcessGroup world = dist::world();
  Model model;
  // A unit is a full block, since all ranks must call the same units. Inside it, each uses the experts that
  // its own tokens need.
  dist::fully_shard<Block>(model, world);
  checkpoint_modules<Block>(model);  // The router runs once: backward replays the choices that it made.
  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  optim::CosineAnnealingLR schedule(optimizer, {.t_max = 300});

  Generator data(world.rank());
  const auto random_column = [&] { return randint(0, 16, {32, 1}, {.generator = &data}); };
  for (int step = 0; step <= 300; ++step) {
    const Tensor start = random_column(), stride = random_column();
    const Tensor text = remainder(start + stride * arange(9), 16);
    const Result result = model(text.slice(1, 0, -1));
    // It takes two numbers to know the stride, so the first prediction does not count.
    const Tensor logits = result.output.slice(1, 1), targets = text.slice(1, 2);
    const Tensor loss = cross_entropy(logits, targets);
    (loss + 0.02 * result.imbalance).backward();
    optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    schedule.step();

    if (world.rank() != 0 || step % 50 != 0) continue;
    fmt::print("step {:3}  loss {:.3f}  accuracy {:.2f}  imbalance {:.2f}  tokens per expert", step,
               loss.item(), sum(argmax(logits, -1) == targets).item() / targets.numel(),
               result.imbalance.item());
    for (const int64_t count : result.load[-1].to_vector<int64_t>()) fmt::print(" {:3}", count);
    fmt::print("\n");
  }
}
