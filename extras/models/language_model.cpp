#include "cairn/extras/models/language_model.h"

#include "cairn/autograd/ops/attention.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/autograd/ops/shaping.h"

namespace cairn::nn {
namespace {

/// Positions that restart at 0 in each document.
Tensor make_document_positions(std::string_view model_name, const std::vector<int64_t>& document_lengths,
                               const Tensor& tokens) {
  std::vector<int64_t> positions;
  positions.reserve(tokens.numel());
  for (const int64_t end : find_document_ends(model_name, document_lengths, tokens.size(0), tokens.size(1))) {
    const int64_t begin = std::ssize(positions);
    for (int64_t i = begin; i < end; ++i) positions.push_back(i - begin);
  }
  return tensor(positions, tokens.shape(), {.device = tokens.device()});
}

/// Whether `options` only divide the rows of `tokens` into documents of one length.
bool has_even_documents(const ForwardOptions& options, const Tensor& tokens) {
  const std::vector<int64_t>& lengths = options.document_lengths;
  if (lengths.empty() || options.padding_mask.defined() || options.positions.defined() ||
      options.cache != nullptr)
    return false;
  const int64_t length = tokens.numel() / std::ssize(lengths);
  return tokens.dim() == 2 && length > 0 && tokens.size(1) % length == 0 &&
         length * std::ssize(lengths) == tokens.numel() &&
         std::ranges::count(lengths, length) == std::ssize(lengths);
}

}  // namespace

ForwardPlan::ForwardPlan(std::string_view model_name, const Tensor& tokens, const ForwardOptions& options)
    : cache_(options.cache),
      padding_mask_(options.padding_mask),
      positions_(options.positions),
      document_lengths_(options.document_lengths),
      window_(options.window) {
  check(tokens.dim() == 2, "{}: tokens must have shape [batch, length], not {}", model_name, tokens.shape());
  check(document_lengths_.empty() || (cache_ == nullptr && !padding_mask_.defined()),
        "{}: document_lengths cannot be combined with a cache or a padding_mask; make padding a document of "
        "its own",
        model_name);
  const int64_t length = tokens.size(1), cached_length = ModelCache::length(cache_);
  const Shape mask_shape{tokens.size(0), cached_length + length};
  if (!padding_mask_.defined() && cached_length > 0 && cache_->padding_mask_.defined()) {
    const Tensor cached_mask = cache_->padding_mask_.slice(1, 0, cached_length);
    padding_mask_ = pad(cached_mask, {0, mask_shape[1] - cached_mask.size(1)}, {.value = true});
  }
  if (padding_mask_.defined()) {
    check(!is_floating(padding_mask_.dtype()) && padding_mask_.shape() == mask_shape,
          "{}: padding_mask must be bool or integer of shape {} ({} cached and {} new tokens), not {} {}",
          model_name, mask_shape, cached_length, length, padding_mask_.dtype(), padding_mask_.shape());
    padding_mask_ = padding_mask_.to(DType::boolean);
  }

  if (positions_.defined()) {
    const Shape& shape = positions_.shape();
    check((positions_.dtype() == DType::i64 || positions_.dtype() == DType::i32) &&
              (shape == Shape{length} || shape == Shape{1, length} || shape == tokens.shape()),
          "{}: positions must be i64 or i32 of shape [{}] or {}, not {} {}", model_name, length, tokens.shape(),
          positions_.dtype(), shape);
  } else if (!document_lengths_.empty()) {
    positions_ = make_document_positions(model_name, document_lengths_, tokens);
  } else if (padding_mask_.defined()) {
    // As in transformers' generate, padding gets position 0, which every position table has.
    const Tensor token_counts = cumsum(padding_mask_.to(DType::i64), 1).slice(1, cached_length);
    positions_ = where(padding_mask_.slice(1, cached_length), token_counts - 1, 0);
  } else {
    positions_ = arange(cached_length, cached_length + length, 1, {.device = tokens.device()});
    has_consecutive_positions_ = true;
  }
  if (cache_ != nullptr) cache_->padding_mask_ = padding_mask_;
}

AttendOptions ForwardPlan::get_block_options(int64_t index, const RotaryTables& rotary) const {
  return {.causal = true,
          .padding_mask = padding_mask_,
          .rotary = rotary,
          .cache = ModelCache::layer(cache_, index),
          .window = window_,
          .document_lengths = document_lengths_};
}

Tensor LanguageModel::forward(const Tensor& tokens, const ForwardOptions& options) {
  return head()(hidden(tokens, options));
}

Tensor LanguageModel::next_logits(const Tensor& tokens, ModelCache* cache) {
  const Call call(*this);
  return head()(hidden(tokens, {.cache = cache}).select(1, -1));
}

Tensor LanguageModel::loss(const Tensor& tokens, const Tensor& targets, const CrossEntropyOptions& options,
                           const ForwardOptions& forward_options) {
  check(targets.shape() == tokens.shape(), "loss: the targets have shape {}, but the tokens have shape {}",
        targets.shape(), tokens.shape());
  // Documents of one length are the rows of a dense batch, for which libraries have their fastest kernels.
  if (has_even_documents(forward_options, tokens)) {
    const Shape rows{std::ssize(forward_options.document_lengths), forward_options.document_lengths[0]};
    const Tensor result =
        loss(tokens.reshape(rows), targets.reshape(rows), options, {.window = forward_options.window});
    return options.reduction == LossReduction::none ? result.reshape(targets.shape()) : result;
  }
  Linear& output = head();
  check(!output.bias.defined() && output.layout == WeightLayout::out_in,
        "loss: the output layer must have a weight [vocab, width] and no bias");
  const Call call(*this);
  const Tensor x = hidden(tokens, forward_options);
  if (output.is_adapted()) return cross_entropy(output(x), targets.to(x.device()), options);
  return linear_cross_entropy(x, output.weight, targets, options);
}

}  // namespace cairn::nn
