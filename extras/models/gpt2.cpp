// Each step overwrites `x`, so that a value which backward does not keep is freed, or reused, at once.
#include "cairn/extras/models/gpt2.h"

#include <cmath>

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/extras/models/token_tiles.h"
#include "cairn/nn/attention.h"
#include "cairn/tensor/io/json.h"

namespace cairn::nn {
namespace {

const Gpt2Config& validate_config(const Gpt2Config& config) {
  check(config.vocab > 0 && config.positions > 0 && config.layers > 0,
        "Gpt2: vocab, positions and layers must be positive, not {}, {} and {}", config.vocab, config.positions,
        config.layers);
  check(config.width > 0 && config.heads > 0 && config.width % config.heads == 0,
        "Gpt2: a width of {} cannot be divided into {} heads", config.width, config.heads);
  return config;
}

Linear make_projection(int64_t in, int64_t out, double std) {
  return {in, out, {.layout = WeightLayout::in_out, .init_std = std}};
}

/// The last layer of a residual branch starts smaller, the more branches there are.
Linear make_residual_projection(int64_t in, const Gpt2Config& config) {
  return make_projection(in, config.width, config.init_std / std::sqrt(2 * static_cast<double>(config.layers)));
}

int64_t get_hidden_width(const Gpt2Config& config) { return config.hidden.value_or(4 * config.width); }

LayerNorm make_norm(const Gpt2Config& config) {
  return LayerNorm(config.width, {.eps = config.eps, .autocast_output = true});
}

}  // namespace

Gpt2Attention::Gpt2Attention(const Gpt2Config& config)
    : c_attn(add("c_attn", make_projection(validate_config(config).width, 3 * config.width, config.init_std))),
      c_proj(add("c_proj", make_residual_projection(config.width, config))),
      resid_dropout(add("resid_dropout", Dropout(config.dropout))),
      heads_(config.heads),
      dropout_(config.attention_dropout.value_or(config.dropout)) {}

Tensor Gpt2Attention::forward(Tensor x, AttendOptions options) {
  options.causal = true;
  const int64_t width = x.size(-1);
  x = c_attn(x);
  {
    const Tensors qkv = chunk(x, 3, -1);
    x = attend_heads(qkv[0], qkv[1], qkv[2], width / heads_, training() ? dropout_ : 0, options);
  }
  return resid_dropout(c_proj(x));
}

Gpt2Mlp::Gpt2Mlp(const Gpt2Config& config)
    : c_fc(add("c_fc", make_projection(config.width, get_hidden_width(config), config.init_std))),
      c_proj(add("c_proj", make_residual_projection(get_hidden_width(config), config))),
      dropout(add("dropout", Dropout(config.dropout))) {}

Tensor Gpt2Mlp::forward(Tensor x) {
  return dropout(map_token_tiles(std::move(x), c_proj.in_features(), [&](Tensor tokens) {
    tokens = gelu_tanh(c_fc(tokens));
    return c_proj(tokens);
  }));
}

Gpt2Block::Gpt2Block(const Gpt2Config& config)
    : ln_1(add("ln_1", make_norm(config))),
      attn(add("attn", Gpt2Attention(config))),
      ln_2(add("ln_2", make_norm(config))),
      mlp(add("mlp", Gpt2Mlp(config))) {}

Tensor Gpt2Block::forward(Tensor x, const AttendOptions& options) {
  Tensor branch = attn(ln_1(x), options);
  x = std::move(x) + std::move(branch);
  branch = mlp(ln_2(x));
  return std::move(x) + std::move(branch);
}

Gpt2Trunk::Gpt2Trunk(const Gpt2Config& config)
    : wte(add("wte", Embedding(validate_config(config).vocab, config.width, {config.init_std}))),
      wpe(add("wpe", Embedding(config.positions, config.width, {config.init_std}))),
      drop(add("drop", Dropout(config.embedding_dropout.value_or(config.dropout)))),
      h(add("h", ModuleList<Gpt2Block>(config.layers, config))),
      ln_f(add("ln_f", make_norm(config))) {}

Tensor Gpt2Trunk::forward(const Tensor& tokens, const ForwardOptions& options) {
  const ForwardPlan plan("Gpt2", tokens, options);
  // Other positions are on the device, where the lookup checks their range.
  const int64_t total_length = ModelCache::length(options.cache) + tokens.size(1);
  check(!plan.has_consecutive_positions() || total_length <= wpe.weight.shape()[0],
        "Gpt2: a sequence of {} tokens is longer than the {} positions", total_length, wpe.weight.shape()[0]);
  Tensor x = wte(tokens);
  x = drop(std::move(x) + in_context("Gpt2: positions", [&] { return wpe(plan.get_positions()); }));
  for (int64_t i = 0; i < h.size(); ++i) x = h[i](std::move(x), plan.get_block_options(i));
  return ln_f(x);
}

Gpt2::Gpt2(const Gpt2Config& config)
    : config(config),
      transformer(add("transformer", Gpt2Trunk(config))),
      lm_head(add("lm_head", config.tie_embeddings ? Linear(transformer.wte.weight)
                                                   : Linear(config.width, config.vocab,
                                                            {.bias = false, .init_std = config.init_std}))) {}

}  // namespace cairn::nn
