#include "cairn/extras/models/generation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cairn/autograd/ops/factories.h"

namespace cairn::nn {
namespace {

void check_sampling(const Sampling& sampling) {
  const double temperature = sampling.temperature.value_or(1), top_p = sampling.top_p.value_or(1);
  check(temperature >= 0 && std::isfinite(temperature), "sampling: the temperature must be 0 or more, not {}",
        temperature);
  check(sampling.top_k.value_or(1) > 0, "sampling: top_k must be positive, not {}", sampling.top_k.value_or(1));
  check(0 <= top_p && top_p <= 1, "sampling: top_p must be in [0, 1], not {}", top_p);
  const double min_p = sampling.min_p.value_or(0), penalty = sampling.repetition_penalty;
  check(0 <= min_p && min_p <= 1, "sampling: min_p must be in [0, 1], not {}", min_p);
  check(1e-6 <= penalty && penalty <= 1e6, "sampling: repetition_penalty must be from 1e-6 to 1e6, not {}",
        penalty);
  check(sampling.no_repeat_ngram_size >= 0, "sampling: no_repeat_ngram_size must not be negative, but is {}",
        sampling.no_repeat_ngram_size);
}

void discourage_repeats(std::vector<float>& scores, std::span<const int64_t> seen, const Sampling& sampling) {
  const int64_t length = sampling.no_repeat_ngram_size;
  if (sampling.repetition_penalty == 1 && length == 0) return;
  const auto penalty = static_cast<float>(sampling.repetition_penalty);
  std::vector<bool> done(scores.size());
  for (int64_t i = 0; i < std::ssize(seen); ++i) {
    const int64_t token = seen[i];
    check(0 <= token && token < std::ssize(scores), "sampling: the token {} is not among the {} logits", token,
          scores.size());
    float& score = scores[token];
    if (!done[token]) score = score < 0 ? score * penalty : score / penalty;
    done[token] = true;
    // Excludes `token` if the last `length - 1` tokens equal those that precede index `i`.
    if (length > 0 && i >= length - 1 &&
        std::equal(seen.end() - (length - 1), seen.end(), seen.begin() + i - (length - 1)))
      score = -std::numeric_limits<float>::infinity();
  }
}

struct Candidate {
  int64_t token;
  double weight;
};

double total_weight(const std::vector<Candidate>& candidates) {
  return std::accumulate(candidates.begin(), candidates.end(), 0.,
                         [](double sum, const Candidate& next) { return sum + next.weight; });
}

/// The first candidate with which the weights add up to more than `amount`, or else the last.
auto reaching(std::vector<Candidate>& candidates, double amount) {
  return std::find_if(candidates.begin(), candidates.end() - 1,
                      [&](const Candidate& next) { return (amount -= next.weight) < 0; });
}

void keep_nucleus(std::vector<Candidate>& candidates, double top_p) {
  const double total = total_weight(candidates);
  // Tokens below this weight sum to less than the probability mass that is discarded, so they need no sorting.
  const double min_weight = std::min((1 - top_p) * total / static_cast<double>(candidates.size()), 1.);
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < min_weight; });
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const Candidate& a, const Candidate& b) { return a.weight > b.weight; });
  candidates.erase(reaching(candidates, std::nextafter(top_p * total, 0.)) + 1, candidates.end());
}

/// Puts a model in evaluation mode, and later gives each module its own mode back.
class Evaluating : public Scope {
 public:
  explicit Evaluating(Module& model) {
    for (const auto& entry : model.named_modules()) modes_.emplace_back(entry.second, entry.second->training());
    model.eval();
  }
  ~Evaluating() override {
    for (const auto& [module, training] : modes_) module->train(training);
  }

 private:
  std::vector<std::pair<Module*, bool>> modes_;  // Parents first.
};

/// The ranks that share the shards of a model's weights. Each forward pass is a collective of them all.
class ShardGroups {
 public:
  explicit ShardGroups(const Module& model) {
    for (const Parameter& parameter : model.parameters()) {
      std::shared_ptr<const Communicator> group = ParameterShard(parameter).communicator();
      if (group && group->size() > 1 && std::ranges::count(groups_, group) == 0)
        groups_.push_back(std::move(group));
    }
  }

  /// A collective, made before each forward pass and once after the last.
  bool is_any_rank_generating(bool is_generating) const {
    for (const auto& group : groups_) {
      is_generating = std::ranges::count(group->exchange_bytes(is_generating ? "1" : "0", "generate"), "1") > 0;
    }
    return is_generating;
  }

 private:
  std::vector<std::shared_ptr<const Communicator>> groups_;
};

}  // namespace

int64_t sample_token(const Tensor& logits, const Sampling& sampling, std::span<const int64_t> seen) {
  check_sampling(sampling);
  check(logits.dim() == 1 && logits.numel() > 0, "sampling: logits must have shape [vocab], not {}",
        logits.shape());
  std::vector<float> scores = logits.to_vector<float>();
  discourage_repeats(scores, seen, sampling);
  const auto best = std::max_element(scores.begin(), scores.end());
  check(
      std::isfinite(*best) && std::none_of(scores.begin(), scores.end(), [](float x) { return std::isnan(x); }),
      "sampling: the logits are not finite, or no token is allowed");
  const double temperature =
      sampling.temperature.value_or(sampling.top_k || sampling.top_p || sampling.min_p ? 1 : 0);
  if (temperature == 0) return best - scores.begin();

  float lowest = std::numeric_limits<float>::lowest();
  if (const int64_t count = sampling.top_k.value_or(logits.numel()); count < logits.numel()) {
    std::vector<float> order = scores;
    std::nth_element(order.begin(), order.begin() + count - 1, order.end(), std::greater());
    lowest = order[count - 1];
  }
  std::vector<Candidate> candidates;  // The likeliest has weight 1.
  for (int64_t token = 0; token < logits.numel(); ++token) {
    const double weight = scores[token] < lowest ? 0 : std::exp((double{scores[token]} - *best) / temperature);
    if (weight > 0) candidates.push_back({token, weight});
  }
  if (sampling.top_p.value_or(1) < 1) keep_nucleus(candidates, *sampling.top_p);
  std::erase_if(candidates,
                [&](const Candidate& candidate) { return candidate.weight < sampling.min_p.value_or(0); });
  const double draw = rand({}, {.dtype = DType::f64, .generator = sampling.generator}).item();
  return reaching(candidates, draw * total_weight(candidates))->token;
}

Generation generate(LanguageModel& model, std::span<const int64_t> prompt, const GenerateOptions& options) {
  check_sampling(options.sampling);
  check(options.max_new_tokens >= 0, "generate: max_new_tokens must not be negative, but is {}",
        options.max_new_tokens);
  check(!prompt.empty(), "generate: the prompt has no tokens");
  const int64_t max_token_count =
      model.positions() - std::ssize(prompt) + 1;  // The last token is never an input.
  check(max_token_count > 0, "generate: a prompt of {} tokens is longer than the model's {} positions",
        prompt.size(), model.positions());

  const NoGrad no_grad;
  const Evaluating evaluating(model);
  const TensorOptions token_options{DType::i64, model.head().weight.device()};
  const ShardGroups shard_groups(model);
  ModelCache cache;
  std::vector<int64_t> seen(prompt.begin(), prompt.end());
  Generation result{.stop = max_token_count < options.max_new_tokens ? Generation::Stop::positions
                                                                     : Generation::Stop::max_new_tokens};
  int64_t remaining_count = std::min(max_token_count, options.max_new_tokens);
  const auto stop = [&](Generation::Stop reason) {
    result.stop = reason;
    remaining_count = 0;
  };
  while (shard_groups.is_any_rank_generating(remaining_count > 0)) {
    if (remaining_count == 0) {  // The other ranks still need this rank's shards.
      static_cast<void>(model.next_logits(zeros({1, 1}, token_options)));
      continue;
    }
    const auto unseen = result.tokens.empty() ? prompt : std::span<const int64_t>(result.tokens).last(1);
    const int64_t token = sample_token(model.next_logits(tensor(unseen, {1, -1}, token_options), &cache)[0],
                                       options.sampling, seen);
    if (std::ranges::count(options.end_tokens, token) > 0) {
      stop(Generation::Stop::end_token);
      continue;
    }
    result.tokens.push_back(token);
    seen.push_back(token);
    --remaining_count;
    if (options.on_token && !options.on_token(token)) stop(Generation::Stop::caller);
  }
  return result;
}

}  // namespace cairn::nn
