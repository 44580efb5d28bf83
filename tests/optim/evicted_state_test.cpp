// Steps, norms, loss scaling and averages whose weights, gradients and state are evicted or offloaded.
#include "cairn/autograd/autocast.h"
#include "cairn/checkpoint/budget.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/linear.h"
#include "cairn/optim/adam.h"
#include "cairn/optim/average.h"
#include "cairn/optim/clipping.h"
#include "cairn/optim/grad_scaler.h"
#include "cairn/optim/sgd.h"
#include "tests/optim/custom_optimizers.h"
#include "tests/support/full_disk.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

constexpr int64_t kWidth = 128, kLayerCount = 32, kWeightBytes = kLayerCount * kWidth * kWidth * 4;

std::array<Device, 2> list_devices() { return {Device{}, parse_device("sim")}; }

struct Mlp : nn::Layer<Mlp> {
  explicit Mlp(Device device)
      : layers(add("layers",
                   nn::ModuleList<nn::Linear>(kLayerCount, kWidth, kWidth, nn::LinearOptions{.bias = false}))) {
    to(device);
  }
  Tensor forward(Tensor x) {
    for (nn::Linear& layer : layers) x = x + tanh(layer(x));
    return mean(square(x.to(DType::f32)));
  }

  nn::ModuleList<nn::Linear>& layers;
};

/// The bits of arrays, outside tensor memory.
struct Snapshot {
  void add(const Array& array) { array.to_host(values.emplace_back(array.nbytes(), '\0').data()); }
  void add(const optim::Optimizer& optimizer) {
    for (const Parameter& parameter : optimizer.parameters()) {
      add(parameter.piece());
      for (size_t i = 0; i < optimizer.buffer_names(optimizer.settings()).size(); ++i)
        add(optimizer.buffer(parameter, i));
    }
  }
  bool operator==(const Snapshot&) const = default;

  std::vector<std::string> values;
};

/// A budget that evicts to a directory, if `bytes` is positive.
struct DiskBudget {
  DiskBudget(int64_t bytes, Device device) {
    empty_cache(device);
    if (bytes > 0) budget.emplace(bytes, BudgetOptions{.device = device, .offload = store});
  }
  /// The bytes that `action` reads and writes.
  std::pair<int64_t, int64_t> measure_traffic(const std::function<void()>& action) const {
    store->synchronize();
    const OffloadStats before = store->stats();
    action();
    store->synchronize();
    return {store->stats().read.bytes - before.read.bytes, store->stats().written.bytes - before.written.bytes};
  }

  TempDir directory;
  std::shared_ptr<OffloadStore> store = OffloadStore::open({.directory = directory.path()});
  std::optional<MemoryBudget> budget;
};

/// Three steps with accumulation, clipping and an average. With loss scaling, the second one overflows.
template <class Algorithm>
Snapshot train(Device device, int64_t budget_bytes, bool uses_f16) {
  const DiskBudget budget(budget_bytes, device);
  manual_seed(1);
  Mlp model(device), average(device);
  Algorithm optimizer(model.parameters());
  optim::GradScaler scaler({.init_scale = 100, .enabled = uses_f16});
  Snapshot snapshot;
  for (int step = 0; step < 3; ++step) {
    for (int micro_batch = 0; micro_batch < 2; ++micro_batch) {
      std::optional<Autocast> autocast;
      if (uses_f16) autocast.emplace(DType::f16);
      const Tensor loss = model(randn({2, kWidth}).to(device));
      autocast.reset();
      scaler.scale(uses_f16 && step == 1 ? loss * 1e9 : loss).backward();
    }
    if (scaler.unscale_(optimizer)) {
      snapshot.add(optim::clip_grad_norm_(model.parameters(), 0.5, step == 0 ? 2 : 3).array());
      optim::clip_grad_value_(model.parameters(), 1e-3);
    }
    EXPECT_EQ(scaler.step(optimizer), !uses_f16 || step != 1);
    scaler.update();
    snapshot.add(model.parameters()[step].grad().array());
    optimizer.zero_grad();
    optim::update_average(average, model, step == 0 ? 0 : 0.9);
  }
  snapshot.add(optimizer);
  for (const Parameter& parameter : average.parameters()) snapshot.add(parameter.piece());
  return snapshot;
}

TEST(EvictedState, BudgetsBelowTheWeightsChangeNoBit) {
  for (const Device device : list_devices()) {
    for (const bool uses_f16 : {false, true}) {
      SCOPED_TRACE(fmt::format("device={}, uses_f16={}", device, uses_f16));
      const Snapshot expected = train<optim::AdamW>(device, 0, uses_f16);
      EXPECT_TRUE(train<optim::AdamW>(device, kWeightBytes * 3 / 4, uses_f16) == expected);
      EXPECT_TRUE(train<optim::AdamW>(device, kWeightBytes * 3, uses_f16) == expected);
    }
    EXPECT_TRUE(train<AmsGrad>(device, kWeightBytes * 3 / 4, false) == train<AmsGrad>(device, 0, false));
  }
}

TEST(EvictedState, ClippingAndTheStepEachReadTheGradientsOnce) {
  for (const Device device : list_devices()) {
    const DiskBudget budget(kWeightBytes / 2, device);
    Mlp model(device);
    optim::AdamW optimizer(model.parameters());
    for (int step = 0; step < 3; ++step) {
      SCOPED_TRACE(fmt::format("device={}, step={}", device, step));
      model(randn({2, kWidth}).to(device)).backward();
      const auto norm_traffic =
          budget.measure_traffic([&] { optim::clip_grad_norm_(model.parameters(), 1e-3); });
      const auto clamp_traffic =
          budget.measure_traffic([&] { optim::clip_grad_value_(model.parameters(), 1e-6); });
      const auto [read_bytes, written_bytes] = budget.measure_traffic([&] { optimizer.step(); });
      optimizer.zero_grad();
      EXPECT_LE(norm_traffic.first, kWeightBytes + kWeightBytes / 8);  // One pass, and the prefetch window.
      EXPECT_LE(norm_traffic.second, kWeightBytes / 2);                // Only what was resident.
      EXPECT_LE(clamp_traffic.first + clamp_traffic.second, kWeightBytes / 8);
      // It reads values, gradients and moments, and writes values and moments. The budget's bytes may be
      // resident before or after it, and the first step's moments are zeros.
      const int64_t operand_bytes = (step == 0 ? 2 : 4) * kWeightBytes;
      // The first step has no trace, so its prefetches may be evicted before their use.
      EXPECT_LE(read_bytes, step == 0 ? 2 * operand_bytes : operand_bytes + kWeightBytes / 8);
      EXPECT_GE(read_bytes, operand_bytes - kWeightBytes / 2);
      EXPECT_LE(written_bytes, 3 * kWeightBytes + kWeightBytes / 2);
      EXPECT_GE(written_bytes, 3 * kWeightBytes - kWeightBytes / 2);
    }
  }
}

struct CountingOptimizer final : optim::Optimizer {
  explicit CountingOptimizer(const Parameters& parameters) { add_group(parameters, {{"lr", 0}}); }
  std::string_view name() const override { return "Counting"; }
  std::span<const std::string_view> buffer_names(const optim::Settings& /*settings*/) const override {
    return {&buffer_name, 1};
  }
  bool is_elementwise() const override { return true; }
  void apply(std::span<Update> updates) override { batch_sizes.push_back(std::ssize(updates)); }

  std::string_view buffer_name = "state";
  std::vector<int64_t> batch_sizes;
};

TEST(EvictedState, ResidentParametersAreOneBatchWithoutTransfers) {
  for (const int64_t budget_bytes : {int64_t{0}, 64 * kWeightBytes}) {
    const DiskBudget budget(budget_bytes, {});
    Mlp model(Device{});
    CountingOptimizer optimizer(model.parameters());
    const auto traffic = budget.measure_traffic([&] {
      for (int step = 0; step < 2; ++step) {
        model(randn({2, kWidth})).backward();
        optimizer.step();
      }
    });
    EXPECT_EQ(optimizer.batch_sizes, (std::vector<int64_t>{kLayerCount, kLayerCount}));
    EXPECT_EQ(traffic, (std::pair<int64_t, int64_t>()));
  }
}

TEST(EvictedState, ParameterOfSeveralTilesStreamsInBoundedMemory) {
  const int64_t tile_rows = RowTiling({1 << 20, 1024}, {}).get_row_count(0), tile_bytes = tile_rows * 1024 * 4;
  const Shape shape{5 * tile_rows + 3, 1024};
  const auto run_steps = [&](int64_t budget_bytes, bool is_offloaded) {
    manual_seed(1);
    const Parameter parameter(zeros(shape));
    parameter.set_grad(randn({shape[0], 1}) * randn({1024}));
    optim::SGD optimizer({parameter}, {.lr = 1, .momentum = 0.9});
    Snapshot snapshot;
    {
      const DiskBudget budget(budget_bytes, {});
      if (is_offloaded) optimizer.offload(budget.store);
      reset_peak_memory();
      snapshot.add(optim::clip_grad_norm_({parameter}, 1).array());
      optimizer.step();
      const auto traffic = budget.measure_traffic([&] { optimizer.step(); });
      if (is_offloaded) {
        EXPECT_EQ(traffic, std::pair(shape.product() * 4, shape.product() * 4));
        EXPECT_LE(memory_stats()[MemoryCategory::optimizer].peak, 4 * tile_bytes);
        EXPECT_EQ(memory_stats()[MemoryCategory::optimizer].live, 0);
        EXPECT_LE(budget.store->stats().misses, 1);
      }
    }
    snapshot.add(optimizer);
    return snapshot;
  };
  const Snapshot expected = run_steps(0, false);
  EXPECT_TRUE(run_steps(0, true) == expected);
  EXPECT_TRUE(run_steps(9 * tile_bytes, false) == expected);
}

TEST(EvictedState, FullDiskLeavesParametersIntactOrBlocksTheOptimizer) {
  const DiskBudget budget(kWeightBytes, {});
  Mlp model(Device{});
  optim::AdamW optimizer(model.parameters());
  model(randn({2, kWidth})).backward();
  {
    const FullDisk full_disk(3 * kWeightBytes / 2);
    EXPECT_TRUE(throws([&] { optimizer.step(); }, budget.directory.path().string()));
  }
  EXPECT_TRUE(throws([&] { optimizer.step(); }, "load a save"));
}

}  // namespace
}  // namespace cairn::test
