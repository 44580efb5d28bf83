// Runs a scenario without offload on the CPU and then with offload, on each pair of device and tier.
#pragma once

#include "cairn/checkpoint/offload.h"
#include "tests/checkpoint/oracle.h"
#include "tests/sim/sim.h"
#include "tests/support/device.h"

namespace cairn::test {

/// With these, a write is done before the next begins, so that most tensors really are read back.
constexpr OffloadRules kEverything{.min_bytes = 0, .in_flight_bytes = 0};
constexpr OffloadRules kBoundaries{.what = OffloadWhat::boundaries, .min_bytes = 0, .in_flight_bytes = 0};

struct Route {
  std::string name;
  Device device;
  bool to_disk;
};

inline void PrintTo(const Route& route, std::ostream* out) { *out << route.name; }

inline auto all_routes(bool disk_only = false) {
  std::vector<Route> routes{
      {"cpu_disk", {}, true}, {"sim_host", sim::kDevice, false}, {"sim_disk", sim::kDevice, true}};
  if (const Device gpu = test_device(); gpu.type == DeviceType::cuda)
    routes = {{"cuda_host", gpu, false}, {"cuda_disk", gpu, true}};
  if (disk_only) std::erase_if(routes, [](const Route& route) { return !route.to_disk; });
  return testing::ValuesIn(routes);
}

/// The size of `Routed::input`, and of every result of `chain`.
inline constexpr int64_t kTensor = int64_t{256} << 10;

/// `count` ops, each of which saves its input.
inline Tensor chain(Tensor x, int count) {
  for (int i = 0; i < count; ++i) x = sin(x);
  return x;
}

/// One of the two runs of a scenario. The baseline has no store, and no checkpoints.
struct Attempt : Trial {
  Attempt(Device device, std::shared_ptr<OffloadStore> store)
      : Trial(store != nullptr), device(device), store(std::move(store)) {}

  std::unique_ptr<Scope> offload(const OffloadRules& rules = {}) const {
    return store ? open_offload(store, rules) : nullptr;
  }
  Parameter input() const { return Parameter(randn({kTensor / 4}, {.device = device})); }

  Device device;
  std::shared_ptr<OffloadStore> store;
};

/// Has a store with a single small staging slot, and checks that the test leaves nothing behind.
class Routed : public testing::TestWithParam<Route> {
 protected:
  void TearDown() override {
    EXPECT_EQ(store->stats().stored.live, 0);
    EXPECT_EQ(store.use_count(), 1);
    store.reset();
    stream(device).synchronize();
    EXPECT_EQ(memory_stats(device).total.live, live_before_);
    EXPECT_EQ(sim::pinned_bytes(), 0);
    EXPECT_TRUE(std::filesystem::is_empty(directory.path()));
  }

  std::shared_ptr<OffloadStore> open(int64_t slots, int64_t slot_bytes) const {
    return OffloadStore::open({GetParam().to_disk ? directory.path() : "", slots, slot_bytes});
  }
  Parameter input() const { return Attempt(device, nullptr).input(); }
  int64_t activations() const { return memory_stats(device)[MemoryCategory::activations].live; }
  /// Once every write is done.
  int64_t settled_activations() const {
    store->drain();
    return activations();
  }

  void expect_baseline(const std::function<void(Attempt&)>& scenario) const {
    // A GPU rounds otherwise than the CPU, so it is its own reference.
    Attempt baseline(device.type == DeviceType::cuda ? device : Device{}, nullptr), offloaded(device, store);
    for (Attempt* run : {&baseline, &offloaded}) {
      manual_seed(1);
      scenario(*run);
      run->note("the next random number", rand({}));
    }
    expect_same_notes(offloaded, baseline);
    EXPECT_GT(store->stats().stored.peak, 0) << "nothing was offloaded";
    EXPECT_TRUE(modes_are_default());
  }

  const Device device = GetParam().device;
  const TempDir directory;
  std::shared_ptr<OffloadStore> store = open(1, 32 << 10);

 private:
  int64_t live_before_ = memory_stats(device).total.live;
};

}  // namespace cairn::test
