#include "cairn/extras/train/loader.h"

#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/nn/state_file.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using Indices = std::vector<int64_t>;

Indices take(nn::Sampler& sampler) {
  Indices indices = sampler.indices();
  sampler.advance();
  return indices;
}

Indices counting(int64_t size) {
  Indices result(size);
  std::iota(result.begin(), result.end(), 0);
  return result;
}

TEST(Sampler, EachEpochIsANewPermutation) {
  for (const int64_t size : {1, 2, 3, 17, 254, 255, 256, 257, 1000}) {
    nn::Sampler sampler(size, {.batch_size = size, .seed = 3});
    const Indices first = take(sampler);
    const Indices second = take(sampler);
    EXPECT_TRUE(std::is_permutation(first.begin(), first.end(), counting(size).begin())) << size;
    EXPECT_TRUE(std::is_permutation(second.begin(), second.end(), counting(size).begin())) << size;
    if (size < 17) continue;
    EXPECT_NE(first, second);
    EXPECT_NE(first, nn::Sampler(size, {.batch_size = size, .seed = 4}).indices());
  }
  EXPECT_EQ(nn::Sampler(9, {.batch_size = 9, .shuffle = false}).indices(), counting(9));
}

TEST(Sampler, AllOrdersAreEquallyLikely) {
  nn::Sampler sampler(4, {.batch_size = 4});
  std::map<Indices, int> counts;
  for (int epoch = 0; epoch < 2400; ++epoch) ++counts[take(sampler)];
  ASSERT_EQ(counts.size(), 24U);
  double chi_squared = 0;
  for (const auto& item : counts) chi_squared += (item.second - 100.0) * (item.second - 100.0) / 100;
  EXPECT_LT(chi_squared, 49.7);  // The 99.9th percentile for 23 degrees of freedom.
}

TEST(Sampler, AHugeDatasetNeedsNoTable) {
  const int64_t size = int64_t{1} << 50;
  const Indices indices = nn::Sampler(size, {.batch_size = 100}).indices();
  EXPECT_GT(*std::max_element(indices.begin(), indices.end()), size / 2);
  EXPECT_LT(*std::max_element(indices.begin(), indices.end()), size);
}

TEST(Sampler, RanksPartitionTheBatchesOfOneProcessAndResumeFromItsPosition) {
  std::mt19937 random(0);
  for (uint64_t trial = 0; trial < 100; ++trial) {
    const int world = 1 + static_cast<int>(random() % 4);
    const int64_t batch = 1 + static_cast<int64_t>(random() % 3);
    const int64_t size = 12 + static_cast<int64_t>(random() % 20);
    const bool drop_last = trial % 2 == 0;
    nn::Sampler alone(size, {.batch_size = batch * world, .seed = trial, .drop_last = drop_last});
    for (auto skipped = random() % 9; skipped > 0; --skipped) alone.advance();
    std::vector<nn::Sampler> ranks;
    for (int rank = 0; rank < world; ++rank) {
      ranks.emplace_back(
          size,
          nn::LoaderOptions{.batch_size = batch, .drop_last = drop_last, .rank = rank, .world_size = world});
      ranks.back().load_state(alone.state());
    }
    for (int step = 0; step < 20; ++step) {
      Indices joined;
      for (nn::Sampler& rank : ranks) {
        for (const int64_t index : take(rank)) joined.push_back(index);
      }
      ASSERT_EQ(joined, take(alone));
      ASSERT_EQ(ranks.back().state(), alone.state());
    }
  }
}

TEST(Sampler, RejectsInvalidOptions) {
  EXPECT_TRUE(throws([] { nn::Sampler(0, {}); }, "not 0"));
  EXPECT_TRUE(throws([] { nn::Sampler(5, {.batch_size = 0}); }, "batch_size 0"));
  EXPECT_TRUE(throws([] { nn::Sampler(5, {.rank = 2, .world_size = 2}); }, "no rank 2"));
  EXPECT_TRUE(throws([] { nn::Sampler(5, {.batch_size = 6, .drop_last = true}); }, "leaves nothing"));
  nn::Sampler sampler(5, {});
  EXPECT_TRUE(throws([&] { sampler.load_state(nn::Sampler(6, {}).state()); }, "saved with 6 examples"));
  EXPECT_TRUE(throws([&] { sampler.load_state(nn::Sampler(5, {.shuffle = false}).state()); }, "shuffle"));
  Json state = sampler.state();
  state["position"] = 5;
  EXPECT_TRUE(throws([&] { sampler.load_state(state); }, "position 5"));
}

TEST(Loader, ALoopCoversTheRemainderOfTheEpoch) {
  for (const bool drop_last : {false, true}) {
    nn::Loader batches(nn::TensorDataset(arange(7), arange(7) * 2),
                       {.batch_size = 2, .shuffle = false, .drop_last = drop_last});
    EXPECT_EQ(batches.batches_per_epoch(), drop_last ? 3 : 4);
    Indices seen;
    for (const bool stop_early : {true, false}) {
      for (auto [x, y] : batches) {
        EXPECT_TRUE(same_bits(y, x * 2));
        for (const int64_t value : x.to_vector<int64_t>()) seen.push_back(value);
        if (stop_early) break;
      }
    }
    EXPECT_EQ(seen, counting(drop_last ? 6 : 7));
    EXPECT_EQ(batches.epoch(), 1);
  }
}

TEST(Loader, StacksNestedExamplesAndGivesAnIdleRankNoRows) {
  const std::vector<std::tuple<Tensor, Tensors>> dataset{{ones({3}), {full({}, 7), zeros({2})}}};
  const auto [x, others] = nn::Loader(dataset).next();
  EXPECT_TRUE(same_bits(x, ones({1, 3})));
  EXPECT_TRUE(same_bits(others.at(0), full({1}, 7)));
  EXPECT_TRUE(same_bits(others.at(1), zeros({1, 2})));
  EXPECT_EQ(std::get<0>(nn::Loader(dataset, {.rank = 1, .world_size = 2}).next()).shape(), (Shape{0, 3}));
}

TEST(Loader, UsesTheDatasetsOwnCollate) {
  struct Words : std::vector<std::string> {
    std::string collate(const std::vector<std::string>& words) const {
      return std::accumulate(words.begin(), words.end(), std::string());
    }
  };
  nn::Loader batches(Words{{"a", "bb", "c"}}, {.batch_size = 2, .shuffle = false});
  EXPECT_EQ(batches.next(), "abb");
  EXPECT_EQ(batches.next(), "c");
}

TEST(Loader, AFailedBatchIsNotSkipped) {
  Tensors dataset{ones({2}), ones({3})};
  nn::Loader batches(dataset, {.batch_size = 2, .shuffle = false});
  EXPECT_TRUE(throws([&] { batches.next(); }, "shapes [2] and [3]"));
  EXPECT_EQ(batches.epoch(), 0);
  dataset[1] = ones({2});
  EXPECT_TRUE(same_bits(batches.next(), ones({2, 2})));
  EXPECT_TRUE(throws([] { nn::TensorDataset(ones({2}), ones({3})); }, "differ in their first size"));
}

TEST(StateFile, RoundTripsValuesWithoutGradients) {
  const TempDir dir;
  const Tensor weight = randn({3, 2}).requires_grad_();
  nn::save_safetensors(dir / "a", {{"a", weight}, {"b", weight.transpose()}}, {{"format", "pt"}});
  const nn::StateDict state = nn::load_safetensors(dir / "a");
  EXPECT_TRUE(same_bits(state.at("a"), weight));
  EXPECT_TRUE(same_bits(state.at("b"), weight.transpose()));
  EXPECT_FALSE(state.at("a").requires_grad());
  EXPECT_EQ(SafetensorsReader(dir / "a").metadata().at("format"), "pt");
  EXPECT_TRUE(throws([&] { nn::save_safetensors(dir / "a", {{"c", Tensor()}}); }, "'c' is undefined"));
}

}  // namespace
}  // namespace cairn::test
