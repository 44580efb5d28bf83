// A budget's eviction of weights and gradients.
#include <atomic>
#include <cstring>

#include "cairn/core.h"
#include "cairn/tensor/detail/backend.h"
#include "tests/sim/sim.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn {
namespace {

using test::same_bits;

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kWidth = 512, kLayerCount = 24, kModelBytes = kLayerCount * kMiB;
constexpr MemoryCategory kWeights = MemoryCategory::parameters;

/// f32 weights outside the allocator, as those of a file are. They repeat a short random pattern.
struct WeightFile {
  WeightFile() : pattern((randn({4099}) * 0.05).to_vector<float>()) {}

  Parameter open(const Shape& shape, Device device, bool requires_grad = false) {
    Parameter parameter(
        DeferredValue{.shape = shape, .make = [](RandomKey) -> Array { fail("not read in place"); }});
    parameter.to(device, DType::f32);
    parameter.requires_grad_(requires_grad);
    ParameterShard(parameter).assign_reader([this](int64_t first, int64_t count, std::byte* destination) {
      check(is_readable, "weights.bin: the file was modified");
      read_bytes += 4 * count;
      for (const int64_t end = first + count; first < end;) {
        const int64_t offset = first % std::ssize(pattern),
                      length = std::min(end - first, std::ssize(pattern) - offset);
        std::memcpy(destination, &pattern[offset], 4 * length);
        destination += 4 * length;
        first += length;
      }
    });
    return parameter;
  }

  Parameters open_layers(Device device, bool requires_grad = false) {
    Parameters layers;
    for (int64_t i = 0; i < kLayerCount; ++i) layers.push_back(open({kWidth, kWidth}, device, requires_grad));
    return layers;
  }

  std::vector<float> pattern;
  std::atomic<int64_t> read_bytes = 0;
  std::atomic<bool> is_readable = true;
};

Tensor compute_loss(const Parameters& layers, Tensor x, bool use_regions = false) {
  for (size_t i = 0; i < layers.size(); i += 2) {
    const auto block = [&] { return x + linear(tanh(linear(x, layers[i])), layers[i + 1]) * 0.1; };
    x = use_regions ? checkpoint(block) : block();
  }
  return sum(square(x));
}

/// A checksum that is the same for equal bits, and takes no memory beyond a tile.
uint64_t hash_gradient(const Parameter& parameter) {
  const EvictableArray& gradient = ParameterShard(parameter).get_gradient();
  uint64_t hash = 0;
  for (int64_t tile = 0; tile < gradient.get_tiling().count(); ++tile) {
    const Array array = gradient.pin_tile(tile);
    std::string bytes(array.nbytes(), 0);
    array.to_host(bytes.data());
    hash = 31 * hash + hash_bytes(bytes);
  }
  return hash;
}

class Eviction : public testing::TestWithParam<Device> {
 protected:
  BudgetOptions make_options(std::optional<int64_t> host_bytes = {}) const {
    return {device, OffloadStore::open({.directory = directory.path(), .host_bytes = host_bytes}), true};
  }
  Tensor make_input() const {
    manual_seed(1);
    return randn({4, kWidth}, {.device = device}).requires_grad_();
  }
  Tensor compute_input_gradient(const Parameters& layers, bool use_regions = false) const {
    const Tensor x = make_input();
    compute_loss(layers, x, use_regions).backward();
    return x.grad();
  }

  const Device device = GetParam();
  const test::TempDir directory;
  WeightFile file;
};

TEST_P(Eviction, FrozenWeightsStreamFromTheirFileWithNoWrite) {
  const Tensor expected = compute_input_gradient(file.open_layers(device));
  for (const bool use_regions : {false, true}) {
    const Parameters layers = file.open_layers(device);
    const MemoryBudget budget(8 * kMiB, {.device = device});
    reset_peak_memory(device);
    for (int step = 0; step < 3; ++step) {
      file.read_bytes = 0;
      EXPECT_TRUE(same_bits(compute_input_gradient(layers, use_regions), expected));
      EXPECT_LE(file.read_bytes, 2 * kModelBytes) << "step " << step << ", use_regions=" << use_regions;
    }
    EXPECT_LE(memory_stats(device).reserved.peak, 8 * kMiB);
    EXPECT_EQ(budget.stats().written_bytes, CategoryBytes{});
  }
}

TEST_P(Eviction, ABudgetsReplaySharesItsWeightsWithBackward) {
  const Parameters layers = file.open_layers(device);
  const auto run = [&] {
    manual_seed(1);
    Tensor x = randn({128, kWidth}, {.device = device}).requires_grad_(), hidden = x;
    for (const Parameter& layer : layers)
      hidden = hidden + sin(linear(hidden, layer)) * sin(linear(tanh(hidden), layer));
    sum(hidden).backward();
  };
  const MemoryBudget budget(12 * kMiB, {.device = device});
  for (int step = 0; step < 2; ++step) run();
  file.read_bytes = 0;
  const Profiler profiler;
  run();
  EXPECT_GT(profiler.stats(Phase::replay, "matmul").calls, kLayerCount / 2);
  EXPECT_LE(file.read_bytes, 2 * kModelBytes);
}

TEST_P(Eviction, AdaptersDoNotDisturbTheFirstStepsPrefetching) {
  const Parameters layers = file.open_layers(device);
  Parameters gains;
  for (int64_t i = 0; i < 4 * kLayerCount; ++i) gains.emplace_back(ones({kWidth}, {.device = device}));
  const MemoryBudget budget(8 * kMiB, {.device = device});
  Tensor x = ones({64, kWidth}, {.device = device});
  for (int64_t i = 0; i < kLayerCount; ++i) x = x + sin(sin(linear(x, layers[i])) * gains[4 * i]);
  sum(x).backward();
  EXPECT_LE(budget.stats().read_bytes[kWeights], 2 * kModelBytes);
}

TEST_P(Eviction, ReadsFallAsTheBudgetRisesAndStopWhenAllFits) {
  int64_t previous_bytes = INT64_MAX;
  for (const int64_t mebibytes : {8, 14, 20, 32}) {
    const Parameters layers = file.open_layers(device);
    const MemoryBudget budget(mebibytes * kMiB, {.device = device});
    for (int step = 0; step < 2; ++step) compute_input_gradient(layers);
    const int64_t start_bytes = budget.stats().read_bytes[kWeights];
    compute_input_gradient(layers);
    const int64_t bytes = budget.stats().read_bytes[kWeights] - start_bytes;
    EXPECT_LT(bytes, previous_bytes);
    // Eviction by next use retains all but the working set, where LRU would read everything twice.
    EXPECT_LE(bytes, 2 * std::max<int64_t>(kModelBytes - (mebibytes - 6) * kMiB, 0)) << mebibytes << " MiB";
    previous_bytes = bytes;
  }
}

TEST_P(Eviction, WeightsAreReadAheadOfTheirUse) {
  const Parameters layers = file.open_layers(device);
  const BudgetOptions options = make_options();
  const MemoryBudget budget(10 * kMiB, options);
  for (int step = 0; step < 3; ++step) compute_input_gradient(layers);
  EXPECT_GE(options.offload->stats().prefetches * kMiB, budget.stats().read_bytes[kWeights] * 9 / 10);
}

TEST_P(Eviction, AccumulatedGradientsAndSharedWeightsSpill) {
  const auto run = [&](const Parameters& layers) {
    for (int micro_batch = 0; micro_batch < 2; ++micro_batch)
      (compute_loss(layers, make_input()) + compute_loss(layers, make_input() * 2)).backward();
    std::vector<uint64_t> hashes;
    for (const Parameter& layer : layers) hashes.push_back(hash_gradient(layer));
    return hashes;
  };
  const std::vector<uint64_t> expected = run(file.open_layers(device, true));
  const MemoryBudget budget(10 * kMiB, make_options());
  EXPECT_EQ(run(file.open_layers(device, true)), expected);
  EXPECT_GT(budget.stats().written_bytes[MemoryCategory::gradients], 0);
  EXPECT_EQ(budget.stats().written_bytes[kWeights], 0);
}

TEST_P(Eviction, AModelThatIsLargerThanTheBudgetSpillsWhenItStarts) {
  Parameters layers;
  for (const Parameter& layer : file.open_layers(device)) layers.emplace_back(layer.value() * 1, false);
  const Tensor expected = compute_input_gradient(layers);
  EXPECT_THROW(const MemoryBudget budget(8 * kMiB, {.device = device}), OutOfMemory);
  {
    const MemoryBudget budget(8 * kMiB, make_options());
    for (int step = 0; step < 2; ++step) EXPECT_TRUE(same_bits(compute_input_gradient(layers), expected));
    EXPECT_LE(budget.stats().written_bytes[kWeights], kModelBytes);
  }
  EXPECT_TRUE(same_bits(compute_input_gradient(layers), expected));
}

TEST_P(Eviction, ALiveGraphRereadsTheForwardTimeWeights) {
  const Tensor expected = compute_input_gradient(file.open_layers(device));
  const Parameters layers = file.open_layers(device);
  const MemoryBudget budget(8 * kMiB, make_options());
  const Tensor x = make_input(), loss = compute_loss(layers, x);
  for (const Parameter& layer : layers) layer.assign(layer.value() * 0);
  loss.backward();
  EXPECT_TRUE(same_bits(x.grad(), expected));
  EXPECT_EQ(sum(abs(layers[0].value())).item(), 0);
}

TEST_P(Eviction, AFailedReadIsAnErrorAndTheBudgetStaysUsable) {
  const Parameters layers = file.open_layers(device);
  const MemoryBudget budget(8 * kMiB, {.device = device});
  const Tensor expected = compute_input_gradient(layers);
  file.is_readable = false;
  EXPECT_TRUE(test::throws([&] { compute_input_gradient(layers); }, "weights.bin: the file was modified"));
  file.is_readable = true;
  EXPECT_TRUE(same_bits(compute_input_gradient(layers), expected));
}

TEST_P(Eviction, ATiedTableThatIsLargerThanTheBudgetTrainsTileByTile) {
  if (device.type == DeviceType::cuda) GTEST_SKIP() << "A GPU's tiles are larger than this table.";
  const Shape shape{170001, 128};  // 83 MiB, in 6 tiles.
  const Tensor tokens = tensor<int64_t>({170000, 3, 40000, 3, 99999, 0}).to(device);
  const auto run = [&](bool requires_grad) {
    const Parameter table = file.open(shape, device, requires_grad), gain(ones({128}, {.device = device}));
    const Tensor loss = linear_cross_entropy(embedding(tokens, table) * gain, table, flip(tokens, 0));
    loss.backward();
    const NoGrad no_grad;
    const Tensor logits = linear(embedding(tokens.slice(0, 0, 1), table), table);
    return std::tuple(loss.item(), hash_gradient(gain), requires_grad ? hash_gradient(table) : 0,
                      sum(logits).item());
  };
  const auto expected_frozen = run(false), expected_trained = run(true);
  {
    const MemoryBudget budget(48 * kMiB, {.device = device});
    EXPECT_EQ(run(false), expected_frozen);
  }
  const MemoryBudget budget(64 * kMiB, make_options());
  EXPECT_EQ(run(true), expected_trained);
}

TEST_P(Eviction, ATransformOfAnEvictedArrayCostsNoTransfer) {
  const std::shared_ptr<OffloadStore> store = make_options().offload;
  EvictableArray array(full({1000}, 3, {.device = device}).take_array(), MemoryCategory::gradients);
  array.set_store(store);
  store->drain();
  const EvictableArray snapshot = array;
  array.assign(full({1000}, 5, {.device = device}).take_array());
  store->drain();
  const int64_t written_bytes = store->stats().written.bytes;
  array.transform([](const Array& elements) { fill(elements.sliced(0, 0, 10), 0); });
  EXPECT_EQ(store->stats().read.bytes, 0);
  EXPECT_EQ(sum(Tensor(array.pin())).item(), 5 * 990);
  EXPECT_EQ(sum(Tensor(snapshot.pin())).item(), 3000);
  EXPECT_EQ(store->stats().written.bytes, written_bytes);
}

INSTANTIATE_TEST_SUITE_P(Devices, Eviction,
                         testing::ValuesIn(test::test_device().type == DeviceType::cuda
                                               ? std::vector{test::test_device()}
                                               : std::vector{Device{}, sim::kDevice}),
                         [](const auto& info) {
                           return info.param.type == DeviceType::cuda ? "cuda"
                                  : info.param == Device{}            ? "cpu"
                                                                      : "sim";
                         });

TEST(EvictionTiers, AnAcceleratorCachesFileWeightsInHostMemoryUpToItsLimit) {
  WeightFile file;
  const test::TempDir directory;
  const Parameters layers = file.open_layers(sim::kDevice);
  const std::shared_ptr<OffloadStore> store =
      OffloadStore::open({.directory = directory.path(), .host_bytes = 12 * kMiB});
  const MemoryBudget budget(8 * kMiB, {sim::kDevice, store, true});
  for (int step = 0; step < 3; ++step) {
    file.read_bytes = 0;
    compute_loss(layers, ones({4, kWidth}, {.device = sim::kDevice}).requires_grad_()).backward();
  }
  EXPECT_EQ(store->stats().stored.peak, 12 * kMiB);
  EXPECT_LE(file.read_bytes, 2 * (kModelBytes - 12 * kMiB));
}

TEST(TiledHead, MatchesTheUnfusedLossInF64) {
  manual_seed(2);
  const Tensor x = randn({3, 64}, {DType::f64}).requires_grad_();
  const Tensor weight = (randn({70001, 64}, {DType::f64}) * 0.1).requires_grad_();
  ASSERT_EQ(RowTiling(weight.shape(), {}).count(), 2);
  const Tensor targets = tensor<int64_t>({70000, 1, 65536});
  const Tensors actual = grad({linear_cross_entropy(x, weight, targets)}, {x, weight});
  const Tensors expected = grad({cross_entropy(linear(x, weight), targets)}, {x, weight});
  for (const int i : {0, 1}) EXPECT_LT(test::relative_error(actual[i], expected[i]), 1e-12);
}

}  // namespace
}  // namespace cairn
