#include "tests/soak/job.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/dist/fully_shard.h"
#include "cairn/optim/clipping.h"

namespace cairn::test {
namespace {

constexpr int64_t kVocabulary = 64;

}  // namespace

std::ostream& operator<<(std::ostream& out, MemoryMode mode) {
  constexpr std::array kNames{"baseline", "checkpoint", "autocast", "offload", "budget", "streamed", "sharded"};
  return out << kNames.at(static_cast<size_t>(mode));
}

Job::Job(MemoryMode mode, uint64_t seed, Device device) : mode_(mode), device_(device) {
  if (mode == MemoryMode::offload || mode == MemoryMode::streamed)
    store_ = OffloadStore::open({.directory = scratch_.path()});
  if (mode == MemoryMode::budget) {
    empty_cache(device);
    // An accelerator's pages are larger than all of this model, so there nothing need be dropped.
    const int64_t available_bytes = device == Device{} ? 1700 << 10 : 64 << 20;
    budget_.emplace(memory_stats(device).reserved.live + available_bytes, BudgetOptions{.device = device});
  }
  manual_seed(seed);
  const nn::DeferInit defer;
  model_.emplace(nn::Gpt2Config{.vocab = kVocabulary,
                                .positions = 512,
                                .width = 32,
                                .layers = mode == MemoryMode::streamed ? 1 : 3,
                                .heads = 2,
                                .dropout = 0.1});
  model_->to(device);
  if (mode == MemoryMode::checkpoint || mode == MemoryMode::sharded) checkpoint_modules<nn::Gpt2Block>(*model_);
  if (mode == MemoryMode::streamed) dist::fully_shard<nn::Gpt2Block>(*model_, {}, {.store = store_});
  if (mode == MemoryMode::sharded) dist::fully_shard<nn::Gpt2Block>(*model_, dist::world());
  optimizer_.emplace(model_->parameters());
  if (mode == MemoryMode::streamed) optimizer_->offload(store_);
  state_.add("model", *model_).add("optimizer", *optimizer_);
}

double Job::step(int64_t length) {
  const Tensor tokens = randint(0, kVocabulary, {2, length + 1}).to(device_);
  Tensor loss;
  {
    const Autocast precision(mode_ == MemoryMode::autocast ? DType::bf16 : DType::f32);
    const auto offload = mode_ == MemoryMode::offload ? open_offload(store_, {.min_bytes = 16 << 10}) : nullptr;
    loss = model_->loss(tokens.slice(1, 0, length), tokens.slice(1, 1, length + 1));
  }
  loss.backward();
  optim::clip_grad_norm_(optimizer_->parameters(), 1);
  optimizer_->step();
  optimizer_->zero_grad();
  return loss.item();
}

bool Job::has_saved_memory() const {
  if (budget_ && device_ == Device{}) return budget_->stats().dropped_bytes > 0;
  return !store_ || store_->stats().stored.peak > 0;
}

}  // namespace cairn::test
