// Multi-head attention, and rotary position embeddings for it.
#pragma once

#include "cairn/nn/interfaces.h"
#include "cairn/nn/linear.h"

namespace cairn::nn {

/// The cosines and sines of each position's angles: [T, D/2], or [B, 1, T, D/2] if rows differ.
struct RotaryTables {
  Tensor cos{};
  Tensor sin{};
};

/// Slows some or all of the angles down, to stretch a model to sequences longer than it first learned.
struct RopeScaling {
  enum class Type : uint8_t {
    none,
    linear,  ///< Divides every frequency by `factor`.
    llama3,  ///< Divides the low frequencies, keeps the high ones, and blends those between.
    yarn,    ///< Likewise, with another blend; it also sharpens attention.
  };
  Type type = Type::none;
  double factor = 1;
  int64_t original_positions = 8192;
  /// Over the original positions, a low frequency makes fewer turns than the first, and a high one more than
  /// the second.
  double low_turns = 1;
  double high_turns = type == Type::yarn ? 32 : 4;
  std::optional<double>
      attention_factor{};  ///< YaRN multiplies the tables by it: 1 + ln(factor) / 10 by default.
};

/// Makes the tables, once per forward pass for all blocks. Angles are computed in f64, so they are accurate at
/// any position. The layer has no tensors, so converting the model to 16 bits does not round them.
class RotaryEmbedding : public Layer<RotaryEmbedding> {
 public:
  explicit RotaryEmbedding(int64_t head_width, double theta = 10000, const RopeScaling& scaling = {});

  /// For `positions` [T] or [B, T]. The tables are f32, or f64 if the activations' `dtype` is.
  RotaryTables forward(const Tensor& positions, DType dtype = DType::f32) const;
  std::string settings() const override;

 private:
  double theta_;
  std::vector<double> frequencies_;
  double amplitude_ = 1;
};

/// The keys and values of the tokens that one attention layer has seen.
class KeyValueCache {
 public:
  int64_t length() const { return length_; }
  /// Appends `k` and `v` [B, Hkv, T, D], and points them at the entire cached sequence. The capacity doubles
  /// when it is exceeded; otherwise the append is in place, unless something still sees the old contents.
  void append(Tensor& k, Tensor& v);

 private:
  Tensor keys_, values_;
  int64_t length_ = 0;
};

/// What may change from call to call. Masks combine, and in each, false hides a key.
struct AttendOptions {
  bool causal = false;
  Tensor padding_mask{};  ///< [B, Tk], bool or integer, as Hugging Face's `attention_mask`.
  Tensor mask{};          ///< Bool, broadcasting to [B, H, Tq, Tk].
  Tensor bias{};          ///< Added to the scores, broadcasting likewise.
  RotaryTables rotary{};  ///< Turns queries and keys, which must then be at the same positions.
  /// Takes this call's keys and values, after its earlier ones. Tk in the masks then counts them all.
  KeyValueCache* cache = nullptr;
  /// As in `AttentionOptions`. With a cache, the offset is by default the number of cached keys.
  std::optional<int64_t> query_offset{}, window{};
  std::vector<int64_t> document_lengths{};  ///< As in `AttentionOptions`.
};

/// What lies between the projections of an attention layer: splits q [B, Tq, H D] and k, v [B, Tk, Hkv D] into
/// heads of width D, attends, and joins the heads to [B, Tq, H D].
Tensor attend_heads(Tensor q, Tensor k, const Tensor& v, int64_t head_width, double dropout = 0,
                    const AttendOptions& options = {});

struct MultiheadOptions {
  std::optional<int64_t> kv_heads{};       ///< Fewer than `heads` gives grouped-query attention.
  std::optional<int64_t> head_width{};     ///< width / heads by default.
  std::optional<int64_t> context_width{};  ///< Of the input for keys and values; `width` by default.
  bool bias = true;
  bool output_bias = bias;           ///< Of `o_proj`.
  double dropout = 0;                ///< Of the attention weights, while training.
  std::optional<double> init_std{};  ///< See `LinearOptions`.
};

/// Four projections around `attention`. Inputs and results are [B, T, width], with the batch first.
class MultiheadAttention : public Layer<MultiheadAttention>, public TensorParallelModule {
 public:
  MultiheadAttention(int64_t width, int64_t heads, const MultiheadOptions& options = {});

  /// Self-attention over `x` [B, T, width].
  Tensor forward(const Tensor& x, const AttendOptions& options = {}) { return forward(x, x, options); }
  /// Cross-attention: keys and values come from `context` [B, Tk, context_width].
  Tensor forward(const Tensor& x, const Tensor& context, const AttendOptions& options = {});
  /// A call cannot forward a braced list unless its type is spelled out here: `layer(x, {.causal = true})`.
  using Layer::operator();
  Tensor operator()(const Tensor& x, const AttendOptions& options) { return Layer::operator()(x, x, options); }
  Tensor operator()(const Tensor& x, const Tensor& context, const AttendOptions& options) {
    return Layer::operator()(x, context, options);
  }
  std::string settings() const override;
  int64_t kv_heads() const { return options_.kv_heads.value_or(heads_); }
  TensorParallelPlan get_tensor_parallel_plan() override {
    return {{.columns = {&q_proj, &k_proj, &v_proj}, .row = &o_proj, .kv_head_count = kv_heads()}};
  }

 private:
  int64_t heads_;
  MultiheadOptions options_;  // With every size filled in.

 public:
  Linear& q_proj;
  Linear& k_proj;
  Linear& v_proj;
  Linear& o_proj;
};

}  // namespace cairn::nn
