// Each step overwrites `x`, so that a value which backward does not keep is freed, or reused, at once.
#include "cairn/extras/models/llama.h"

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/extras/models/token_tiles.h"

namespace cairn::nn {
namespace {

/// Checks the sizes, before any weight is drawn.
int64_t head_width(const LlamaConfig& config) {
  check(config.vocab > 0 && config.hidden > 0 && config.layers > 0,
        "Llama: vocab, hidden and layers must be positive, not {}, {} and {}", config.vocab, config.hidden,
        config.layers);
  if (config.head_width) return *config.head_width;
  check(config.width > 0 && config.heads > 0 && config.width % config.heads == 0 &&
            config.width / config.heads % 2 == 0,
        "Llama: a width of {} cannot be divided into {} heads of even width", config.width, config.heads);
  return config.width / config.heads;
}

Linear make_projection(int64_t in, int64_t out, const LlamaConfig& config) {
  return {in, out, {.bias = config.mlp_bias, .init_std = config.init_std}};
}

MultiheadAttention make_attention(const LlamaConfig& config) {
  return {config.width,
          config.heads,
          {.kv_heads = config.kv_heads,
           .head_width = config.head_width,
           .bias = config.qkv_bias,
           .output_bias = config.output_bias,
           .dropout = config.dropout,
           .init_std = config.init_std}};
}

RMSNorm make_norm(const LlamaConfig& config) {
  return RMSNorm(config.width, {.eps = config.eps, .autocast_output = true});
}

}  // namespace

LlamaMlp::LlamaMlp(const LlamaConfig& config)
    : gate_proj(add("gate_proj", make_projection(config.width, config.hidden, config))),
      up_proj(add("up_proj", make_projection(config.width, config.hidden, config))),
      down_proj(add("down_proj", make_projection(config.hidden, config.width, config))) {}

Tensor LlamaMlp::forward(Tensor x) {
  return map_token_tiles(std::move(x), down_proj.in_features(), [&](Tensor tokens) {
    Tensor gate;
    {
      const SharedInput input(std::move(tokens), {&gate_proj, &up_proj});
      gate = gate_proj(input);
      tokens = up_proj(input);
    }
    tokens = swiglu(std::move(gate), std::move(tokens));
    return down_proj(tokens);
  });
}

LlamaBlock::LlamaBlock(const LlamaConfig& config)
    : self_attn(add("self_attn", make_attention(config))),
      mlp(add("mlp", LlamaMlp(config))),
      input_layernorm(add("input_layernorm", make_norm(config))),
      post_attention_layernorm(add("post_attention_layernorm", make_norm(config))) {}

Tensor LlamaBlock::forward(Tensor x, AttendOptions options) {
  options.causal = true;
  Tensor branch = self_attn(input_layernorm(x), std::as_const(options));
  x = std::move(x) + std::move(branch);
  branch = mlp(post_attention_layernorm(x));
  return std::move(x) + std::move(branch);
}

LlamaTrunk::LlamaTrunk(const LlamaConfig& config)
    : rotary_emb(
          add("rotary_emb", RotaryEmbedding(head_width(config), config.rope_theta, config.rope_scaling))),
      embed_tokens(
          add("embed_tokens", Embedding(config.vocab, config.width, {config.init_std, config.padding_idx}))),
      layers(add("layers", ModuleList<LlamaBlock>(config.layers, config))),
      norm(add("norm", make_norm(config))) {}

Tensor LlamaTrunk::forward(const Tensor& tokens, const ForwardOptions& options) {
  const ForwardPlan plan("Llama", tokens, options);
  Tensor x = embed_tokens(tokens);
  const RotaryTables rotary = rotary_emb(plan.get_positions(), x.dtype());
  for (int64_t i = 0; i < layers.size(); ++i) x = layers[i](std::move(x), plan.get_block_options(i, rotary));
  return norm(x);
}

Llama::Llama(const LlamaConfig& config)
    : config(config),
      model(add("model", LlamaTrunk(config))),
      lm_head(add("lm_head", config.tie_embeddings ? Linear(model.embed_tokens.weight)
                                                   : Linear(config.width, config.vocab,
                                                            {.bias = false, .init_std = config.init_std}))) {}

int64_t Llama::positions() const {
  const RopeScaling& scaling = config.rope_scaling;
  if (scaling.type == RopeScaling::Type::none) return config.positions;
  // Linear scaling has no original length of its own. For the others, `positions` may already be the scaled
  // one.
  const bool is_linear = scaling.type == RopeScaling::Type::linear;
  const double scaled =
      scaling.factor * static_cast<double>(is_linear ? config.positions : scaling.original_positions);
  return std::max(config.positions, static_cast<int64_t>(std::min(scaled, 0x1p62)));
}

}  // namespace cairn::nn
