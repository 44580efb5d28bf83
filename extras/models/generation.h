// Continuing a sequence of tokens with a language model, through a key/value cache.
//
//   nn::generate(model, prompt, {.sampling = {.temperature = 0.7}, .on_token = print});
#pragma once

#include <span>

#include "cairn/extras/models/language_model.h"

namespace cairn::nn {

/// How a token is chosen. The settings apply in this order, as in transformers. Without any of the four
/// from `temperature` to `min_p`, it is the likeliest.
struct Sampling {
  /// Divides the positive logits of tokens that have been seen, and multiplies their negative ones.
  double repetition_penalty = 1;
  int64_t no_repeat_ngram_size = 0;     ///< If positive, no run of this many tokens comes twice.
  std::optional<double> temperature{};  ///< Divides the logits; 0 takes the likeliest token.
  std::optional<int64_t> top_k{};  ///< Keeps this many of the likeliest tokens, and those tied with the last.
  std::optional<double> top_p{};   ///< Keeps the fewest likeliest tokens that have this much probability.
  std::optional<double> min_p{};   ///< Keeps the tokens that have this share of the likeliest's probability.
  Generator* generator = nullptr;  ///< Null means `default_generator()`.
};

/// Picks a token, given the `logits` [vocab] and the tokens `seen` so far, the prompt's included.
int64_t sample_token(const Tensor& logits, const Sampling& sampling = {}, std::span<const int64_t> seen = {});

struct GenerateOptions {
  int64_t max_new_tokens = 64;
  Sampling sampling{};
  std::vector<int64_t> end_tokens{};
  /// Gets each token as soon as it is chosen, and returns whether to go on.
  std::function<bool(int64_t token)> on_token{};
};

struct Generation {
  enum class Stop : uint8_t {
    end_token,
    max_new_tokens,
    positions,  ///< The model has seen as many tokens as its `positions()`.
    caller,     ///< `on_token` returned false.
  };
  std::vector<int64_t> tokens{};  ///< The new ones. An end token is not among them, nor passed to `on_token`.
  Stop stop = Stop::max_new_tokens;
};

/// Runs the model in evaluation mode and without gradients, once over the prompt and then once per token. An
/// empty prompt, or one longer than `positions()`, is an error.
///
/// On a sharded model all ranks make the call, each with its own prompt and options. It returns when all have
/// finished.
Generation generate(LanguageModel& model, std::span<const int64_t> prompt, const GenerateOptions& options = {});

}  // namespace cairn::nn
