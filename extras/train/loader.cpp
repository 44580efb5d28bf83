#include "cairn/extras/train/loader.h"

#include <bit>
#include <nlohmann/json.hpp>

#include "cairn/autograd/ops/shaping.h"
#include "cairn/tensor/arithmetic.h"

namespace cairn::nn {
namespace {

constexpr int64_t kMaxCount = int64_t{1} << 60;

/// Element `position` of a random permutation of [0, size). Saves rely on this never changing.
///
/// A Feistel network, with Philox as its round function, permutes the numbers of an even count of bits.
/// Applying it until the result is below `size` leaves a permutation of those. The network has at least 8 bits,
/// since a smaller one is visibly uneven.
int64_t shuffled(int64_t position, int64_t size, uint64_t seed, int64_t epoch) {
  constexpr uint64_t kRounds = 8;
  // The top bit keeps these sequences apart from those of a `Generator` with the same seed.
  const RandomKey key{seed, uint64_t{1} << 63 | static_cast<uint64_t>(epoch)};
  const int half = std::max(4, static_cast<int>(std::bit_width(static_cast<uint64_t>(size) + 1) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = position >> half;
    uint64_t right = position & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left ^= philox(key, right * kRounds + round)[0] & mask;
      std::swap(left, right);
    }
    position = static_cast<int64_t>(left << half | right);
  } while (position >= size);
  return position;
}

}  // namespace

Sampler::Sampler(int64_t size, const LoaderOptions& options) : size_(size), options_(options) {
  check(0 < size && size <= kMaxCount, "Loader: the dataset must have between 1 and 2^60 examples, not {}",
        size);
  check(0 <= options.rank && options.rank < options.world_size, "Loader: there is no rank {} in a world of {}",
        options.rank, options.world_size);
  check(0 < options.batch_size && options.batch_size <= kMaxCount / options.world_size,
        "Loader: batch_size {} is out of range", options.batch_size);
  check(0 <= options.global_batch_size && options.global_batch_size <= options.batch_size * options.world_size,
        "Loader: a global batch of {} does not fit {} ranks with batches of {}", options.global_batch_size,
        options.world_size, options.batch_size);
  check(!options.drop_last || size >= full_batch(),
        "Loader: drop_last leaves nothing of {} examples in global batches of {}", size, full_batch());
}

int64_t Sampler::global_batch_size() const { return std::min(full_batch(), size_ - position_); }

int64_t Sampler::batches_per_epoch() const {
  return options_.drop_last ? size_ / full_batch() : ceil_div(size_, full_batch());
}

std::vector<int64_t> Sampler::indices() const {
  const auto get_start = [&](int rank) {
    return position_ + get_partition_begin(global_batch_size(), options_.world_size, rank);
  };
  int64_t position = get_start(options_.rank);
  std::vector<int64_t> result(get_start(options_.rank + 1) - position);
  for (int64_t& index : result) {
    index = options_.shuffle ? shuffled(position, size_, options_.seed, epoch_) : position;
    ++position;
  }
  return result;
}

void Sampler::advance() {
  position_ += global_batch_size();
  wrap();
}

void Sampler::wrap() {
  if (size_ - position_ >= (options_.drop_last ? full_batch() : 1)) return;
  ++epoch_;
  position_ = 0;
}

Json Sampler::state() const {
  return {{"size", size_},
          {"shuffle", options_.shuffle},
          {"seed", options_.seed},
          {"epoch", epoch_},
          {"position", position_}};
}

void Sampler::load_state(const Json& state) {
  const auto size = json_get<int64_t>(state, "size");
  const auto shuffle = json_get<bool>(state, "shuffle");
  const auto seed = json_get<uint64_t>(state, "seed");
  const auto epoch = json_get<int64_t>(state, "epoch");
  const auto position = json_get<int64_t>(state, "position");
  check(size == size_, "Loader: it was saved with {} examples, but the dataset has {}", size, size_);
  check(shuffle == options_.shuffle, "Loader: it was saved with shuffle = {}", shuffle);
  check(0 <= epoch && epoch < kMaxCount && 0 <= position && position < size,
        "Loader: position {} of epoch {} is out of range", position, epoch);
  options_.seed = seed;
  epoch_ = epoch;
  position_ = position;
  wrap();
}

Tensor stack_examples(Tensors examples, int64_t rows) {
  for (const Tensor& example : examples) {
    check(
        example.shape() == examples[0].shape(),
        "Loader: cannot stack examples of shapes {} and {}; add a collate member to the dataset that pads them",
        examples[0].shape(), example.shape());
  }
  const Tensor batch = stack(std::move(examples));
  return rows == batch.size(0) ? batch : batch.slice(0, 0, rows);
}

}  // namespace cairn::nn
