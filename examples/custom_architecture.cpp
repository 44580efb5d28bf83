// An architecture that Cairn does not know, registered so that it saves and loads like GPT-2 and Llama. The
// loaded model is then checkpointed, sharded and fine-tuned by code that does not name its classes. Run it
// alone or with `mpirun -n 2`. It writes the directory `parallel-decoder`.
#include <cairn/cairn.h>

#include <nlohmann/json.hpp>

using namespace cairn;

struct DecoderConfig {
  int64_t vocab = 32, positions = 16, width = 32, layers = 2, heads = 4;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DecoderConfig, vocab, positions, width, layers, heads)

// Attention and the MLP read the same normalized input, as in GPT-J.
struct ParallelBlock : nn::Layer<ParallelBlock> {
  explicit ParallelBlock(const DecoderConfig& config)
      : norm(add("norm", nn::LayerNorm(config.width))),
        attention(add("attention", nn::MultiheadAttention(config.width, config.heads))),
        up(add("up", nn::Linear(config.width, 4 * config.width))),
        down(add("down", nn::Linear(4 * config.width, config.width))) {}

  Tensor forward(const Tensor& x, const nn::AttendOptions& options) {
    const Tensor normalized = norm(x);
    const Tensor attended = attention(normalized, options);
    return x + attended + down(gelu(up(normalized)));
  }

  nn::LayerNorm& norm;
  nn::MultiheadAttention& attention;
  nn::Linear &up, &down;
};

struct Decoder : nn::LanguageModel {
  explicit Decoder(const DecoderConfig& config) : config(config) {}

  Tensor hidden(const Tensor& tokens, const nn::ForwardOptions& options) override {
    const nn::ForwardPlan plan("Decoder", tokens, options);
    Tensor x = embedding(tokens);
    const nn::RotaryTables tables = rotary(plan.get_positions(), x.dtype());
    for (int64_t i = 0; i < blocks.size(); ++i) x = blocks[i](x, plan.get_block_options(i, tables));
    return x;
  }
  nn::Linear& head() override { return output; }
  int64_t positions() const override { return config.positions; }

  const DecoderConfig config;
  nn::Embedding& embedding = add("embedding", nn::Embedding(config.vocab, config.width));
  nn::ModuleList<ParallelBlock>& blocks = add("blocks", nn::ModuleList<ParallelBlock>(config.layers, config));
  nn::RotaryEmbedding& rotary = add("rotary", nn::RotaryEmbedding(config.width / config.heads));
  nn::Linear& output = add("output", nn::Linear(config.width, config.vocab, {.bias = false}));
};

DecoderConfig parse_config(const Json& json) {
  const auto config = json.get<DecoderConfig>();
  check(config.heads > 0, "heads must be positive, not {}", config.heads);
  return config;
}

nn::ModelProperties get_properties(const DecoderConfig& config) {
  return {.vocab_size = config.vocab,
          .position_count = config.positions,
          .layer_count = config.layers,
          .max_vector_length = config.width};
}

int main() {
  nn::register_architecture<Decoder, ParallelBlock, DecoderConfig>(
      {.model_types = {"parallel_decoder"},
       .parse_config = parse_config,
       .serialize_config = [](const DecoderConfig& config) { return Json(config); },
       .get_properties = get_properties});

  const dist::ProcessGroup world = dist::world();
  manual_seed(0);
  Decoder original(DecoderConfig{});
  nn::save_pretrained(original, "parallel-decoder", {.peers = dist::peers_of(world).get()});

  // From here on, the code is the same for every architecture.
  const nn::Pretrained pretrained("parallel-decoder");
  const std::unique_ptr<nn::LanguageModel> model = pretrained.build();
  nn::add_lora(*model, {"all-linear"});
  checkpoint_modules(*model, pretrained.config().blocks);
  dist::fully_shard(*model, world, {.units = pretrained.config().blocks});
  pretrained.load_into(*model);

  optim::AdamW optimizer(model->parameters(), {.lr = 1e-2});
  for (int step = 1; step <= 30; ++step) {
    const Tensor batch = remainder(randint(0, 32, {24, 1}) + arange(17), 32);  // Consecutive integers.
    const Tensor rows = batch.slice(0, world.rank(), Tensor::kEnd, world.size());
    const Tensor loss = model->loss(rows.slice(1, 0, -1), rows.slice(1, 1));
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    if (world.rank() == 0 && step % 10 == 0) fmt::print("step {}  loss {:.4f}\n", step, loss.item());
  }
}
