// GPT-2, with the parameter names, shapes and initialisation of Hugging Face's GPT2LMHeadModel.
#pragma once

#include "cairn/extras/models/language_model.h"
#include "cairn/nn/activations.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/normalization.h"

namespace cairn::nn {

/// The default sizes give the model with 124M parameters.
struct Gpt2Config {
  int64_t vocab = 50257;
  int64_t positions = 1024;  ///< The longest sequence.
  int64_t width = 768;
  int64_t layers = 12;
  int64_t heads = 12;
  double dropout = 0;  ///< Of the embeddings, the attention weights and each residual branch.
  double eps = 1e-5;
  double init_std = 0.02;
  std::optional<int64_t> hidden{};  ///< The width inside each MLP; 4 x width by default.
  bool tie_embeddings = true;
  std::optional<double> embedding_dropout{}, attention_dropout{};  ///< In place of `dropout`.
};

class Gpt2Attention : public Layer<Gpt2Attention>, public TensorParallelModule {
 public:
  explicit Gpt2Attention(const Gpt2Config& config);
  /// Always causal, whatever `options.causal` is.
  Tensor forward(Tensor x, AttendOptions options);
  Tensor forward(Tensor x, const Tensor& padding_mask = {}, KeyValueCache* cache = nullptr) {
    return forward(std::move(x), {.padding_mask = padding_mask, .cache = cache});
  }
  int64_t heads() const { return heads_; }
  TensorParallelPlan get_tensor_parallel_plan() override {
    return {{.columns = {&c_attn}, .row = &c_proj, .fused_projection_count = 3, .kv_head_count = heads_}};
  }

  Linear& c_attn;
  Linear& c_proj;
  Dropout& resid_dropout;

 private:
  int64_t heads_;
  double dropout_;
};

struct Gpt2Mlp : Layer<Gpt2Mlp>, TensorParallelModule {
  explicit Gpt2Mlp(const Gpt2Config& config);
  Tensor forward(Tensor x);
  TensorParallelPlan get_tensor_parallel_plan() override { return {{.columns = {&c_fc}, .row = &c_proj}}; }

  Linear& c_fc;
  Linear& c_proj;
  Dropout& dropout;
};

/// The unit to checkpoint and to shard.
struct Gpt2Block : Layer<Gpt2Block> {
  explicit Gpt2Block(const Gpt2Config& config);
  /// [B, T, width] to the same. Attention is always causal.
  Tensor forward(Tensor x, const AttendOptions& options);
  Tensor forward(Tensor x, const Tensor& padding_mask = {}, KeyValueCache* cache = nullptr) {
    return forward(std::move(x), {.padding_mask = padding_mask, .cache = cache});
  }

  LayerNorm& ln_1;
  Gpt2Attention& attn;
  LayerNorm& ln_2;
  Gpt2Mlp& mlp;
};

/// All but the output layer.
struct Gpt2Trunk : Layer<Gpt2Trunk> {
  explicit Gpt2Trunk(const Gpt2Config& config);
  Tensor forward(const Tensor& tokens, const ForwardOptions& options);
  Tensor forward(const Tensor& tokens, const Tensor& padding_mask = {}, ModelCache* cache = nullptr) {
    return forward(tokens, {.padding_mask = padding_mask, .cache = cache});
  }

  Embedding& wte;
  Embedding& wpe;
  Dropout& drop;
  ModuleList<Gpt2Block>& h;
  LayerNorm& ln_f;
};

struct Gpt2 : LanguageModel {
  explicit Gpt2(const Gpt2Config& config = {});
  using LanguageModel::hidden;
  Tensor hidden(const Tensor& tokens, const ForwardOptions& options) override {
    return transformer(tokens, options);
  }
  Linear& head() override { return lm_head; }
  int64_t positions() const override { return config.positions; }

  const Gpt2Config config;
  Gpt2Trunk& transformer;
  Linear& lm_head;
};

}  // namespace cairn::nn
