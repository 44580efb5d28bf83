#pragma once

#include "cairn/autograd/ops/losses.h"
#include "cairn/nn/attention.h"

namespace cairn::nn {

/// The keys, values and padding of the tokens that a model has seen, so that a later call needs only new ones.
class ModelCache {
 public:
  /// How many tokens that is, padding included. A null `cache` has seen none.
  static int64_t length(const ModelCache* cache) {
    return cache == nullptr || cache->layers_.empty() ? 0 : cache->layers_.begin()->second.length();
  }
  /// The part for one block; null if `cache` is.
  static KeyValueCache* layer(ModelCache* cache, int64_t index) {
    return cache == nullptr ? nullptr : &cache->layers_[index];
  }

 private:
  friend class ForwardPlan;

  std::map<int64_t, KeyValueCache> layers_;
  Tensor padding_mask_;  // Of the latest call; undefined if no call had one.
};

/// The optional inputs of one call of a language model on tokens [B, T].
struct ForwardOptions {
  /// [B, cached + T], bool or integer: false or 0 at padding, which no token sees and which takes no position.
  /// If it is absent, no new token is padding, and cached padding stays hidden.
  Tensor padding_mask{};
  /// Integers [T], [1, T] or [B, T]. By default a token's position is the number of tokens before it that are
  /// not padding.
  Tensor positions{};
  /// The tokens follow those in the cache, and are appended to it.
  ModelCache* cache = nullptr;
  /// For packed rows: the lengths of the documents that fill them, in order. Each document is computed as if it
  /// were a row of its own. It excludes `padding_mask` and `cache`.
  std::vector<int64_t> document_lengths{};
  /// Each token attends only to this many tokens: itself and those just before it.
  std::optional<int64_t> window{};
};

/// What a model derives from its `ForwardOptions`, once per call and without waiting for the device.
class ForwardPlan {
 public:
  /// Validates the shapes. Errors start with `model_name`.
  ForwardPlan(std::string_view model_name, const Tensor& tokens, const ForwardOptions& options);

  /// Integers: [T] or [1, T] if all rows share them, otherwise [B, T].
  const Tensor& get_positions() const { return positions_; }
  /// Whether they are cached, cached + 1 and so on, so that the host knows their range.
  bool has_consecutive_positions() const { return has_consecutive_positions_; }
  /// The attention inputs of block `index`.
  AttendOptions get_block_options(int64_t index, const RotaryTables& rotary = {}) const;

 private:
  ModelCache* cache_;
  Tensor padding_mask_, positions_;
  std::vector<int64_t> document_lengths_;
  std::optional<int64_t> window_;
  bool has_consecutive_positions_ = false;
};

/// A model that predicts the token after each position. `tokens` are integers [B, T]. A `padding_mask` or a
/// `cache` that is passed by position is that of `ForwardOptions`.
class LanguageModel : public Layer<LanguageModel>, public ModelWithHead {
 public:
  /// The logits [B, T, vocab].
  Tensor forward(const Tensor& tokens, const ForwardOptions& options);
  Tensor forward(const Tensor& tokens, const Tensor& padding_mask = {}, ModelCache* cache = nullptr) {
    return forward(tokens, {.padding_mask = padding_mask, .cache = cache});
  }
  /// Lets a call take a braced list: `model(tokens, {.positions = positions})`.
  using Layer::operator();
  Tensor operator()(const Tensor& tokens, const ForwardOptions& options) {
    return Layer::operator()(tokens, options);
  }
  /// The logits [B, vocab] of the last position alone.
  Tensor next_logits(const Tensor& tokens, ModelCache* cache = nullptr);

  /// The cross-entropy of the logits, without materializing all of them. `targets` [B, T] are already shifted:
  /// targets[b][t] follows tokens[b][t]. Give padding the target `options.ignore_index`. With `targets` on the
  /// CPU, no logits are computed for those positions.
  Tensor loss(const Tensor& tokens, const Tensor& targets, const CrossEntropyOptions& options,
              const ForwardOptions& forward_options);
  Tensor loss(const Tensor& tokens, const Tensor& targets, const CrossEntropyOptions& options = {},
              const Tensor& padding_mask = {}) {
    return loss(tokens, targets, options, {.padding_mask = padding_mask});
  }

  /// The input [B, T, width] of the output layer, in the dtype that the layer multiplies in.
  virtual Tensor hidden(const Tensor& tokens, const ForwardOptions& options) = 0;
  Tensor hidden(const Tensor& tokens, const Tensor& padding_mask = {}, ModelCache* cache = nullptr) {
    return hidden(tokens, {.padding_mask = padding_mask, .cache = cache});
  }
  /// The output layer: a weight [vocab, width] and no bias.
  Linear& head() override = 0;
  /// The longest sequence that the model was made for, including the context that RoPE scaling adds.
  virtual int64_t positions() const = 0;
};

}  // namespace cairn::nn
