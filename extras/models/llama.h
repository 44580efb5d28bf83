// Llama, with the parameter names, shapes and initialisation of Hugging Face's LlamaForCausalLM. SmolLM2 and
// Qwen2 are settings of it.
#pragma once

#include "cairn/extras/models/language_model.h"
#include "cairn/nn/attention.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/normalization.h"

namespace cairn::nn {

/// The defaults are Hugging Face's, which give the model with 7B parameters.
struct LlamaConfig {
  int64_t vocab = 32000;
  int64_t width = 4096;
  int64_t hidden = 11008;  ///< The width inside each MLP.
  int64_t layers = 32;
  int64_t heads = 32;
  int64_t kv_heads = heads;
  double dropout = 0;  ///< Of the attention weights.
  bool tie_embeddings = false;
  double rope_theta = 10000;
  double eps = 1e-6;
  double init_std = 0.02;
  int64_t positions = 2048;             ///< Where generation ends, unless `rope_scaling` adds context.
  std::optional<int64_t> head_width{};  ///< width / heads by default.
  RopeScaling rope_scaling{};
  bool qkv_bias = false;  ///< Qwen2 has these biases, and no others.
  bool output_bias = false;
  bool mlp_bias = false;
  std::optional<int64_t> padding_idx{};  ///< Of the token embedding: Hugging Face's `pad_token_id`.
};

struct LlamaMlp : Layer<LlamaMlp>, TensorParallelModule {
  explicit LlamaMlp(const LlamaConfig& config);
  Tensor forward(Tensor x);
  TensorParallelPlan get_tensor_parallel_plan() override {
    return {{.columns = {&gate_proj, &up_proj}, .row = &down_proj}};
  }

  Linear& gate_proj;
  Linear& up_proj;
  Linear& down_proj;
};

/// The unit to checkpoint and to shard.
struct LlamaBlock : Layer<LlamaBlock> {
  explicit LlamaBlock(const LlamaConfig& config);
  /// [B, T, width] to the same. Attention is always causal.
  Tensor forward(Tensor x, AttendOptions options);
  Tensor forward(Tensor x, const RotaryTables& rotary, const Tensor& padding_mask = {},
                 KeyValueCache* cache = nullptr) {
    return forward(std::move(x), {.padding_mask = padding_mask, .rotary = rotary, .cache = cache});
  }

  MultiheadAttention& self_attn;
  LlamaMlp& mlp;
  RMSNorm& input_layernorm;
  RMSNorm& post_attention_layernorm;
};

/// All but the output layer.
struct LlamaTrunk : Layer<LlamaTrunk> {
  explicit LlamaTrunk(const LlamaConfig& config);
  Tensor forward(const Tensor& tokens, const ForwardOptions& options);
  Tensor forward(const Tensor& tokens, const Tensor& padding_mask = {}, ModelCache* cache = nullptr) {
    return forward(tokens, {.padding_mask = padding_mask, .cache = cache});
  }

  RotaryEmbedding& rotary_emb;
  Embedding& embed_tokens;
  ModuleList<LlamaBlock>& layers;
  RMSNorm& norm;
};

struct Llama : LanguageModel {
  explicit Llama(const LlamaConfig& config);
  using LanguageModel::hidden;
  Tensor hidden(const Tensor& tokens, const ForwardOptions& options) override { return model(tokens, options); }
  Linear& head() override { return lm_head; }
  int64_t positions() const override;

  const LlamaConfig config;
  LlamaTrunk& model;
  Linear& lm_head;
};

}  // namespace cairn::nn
