// The `Offload` scope: what it moves, what it frees, and that nothing else changes.
#include <cmath>

#include "cairn/optim/adam.h"
#include "tests/offload/harness.h"

namespace cairn::test {
namespace {

using Offloading = Routed;
INSTANTIATE_TEST_SUITE_P(Routes, Offloading, all_routes(), testing::PrintToStringParamName());

TEST_P(Offloading, DelaysPoisonedMemoryAndOneSlotChangeNoResult) {
  for (uint64_t seed = 0; seed < 9; ++seed) {
    SCOPED_TRACE(seed);
    const sim::Configured delays({.seed = seed, .max_delay = std::chrono::microseconds(400)});
    constexpr std::array<int64_t, 3> kWindows{0, 50'000, 1 << 30};
    expect_baseline([&](Attempt& run) {
      Stack model(4, 37, 0.2);
      model.to(run.device);
      const auto offload = run.offload(
          {.min_bytes = 0, .in_flight_bytes = kWindows[seed % 3], .prefetch_bytes = kWindows[seed / 3]});
      for (int step = 0; step < 2; ++step) sum(model(randn({150, 37}, {.device = run.device}))).backward();
      run.note(model);
    });
  }
  EXPECT_GT(store->stats().prefetches, 0);
}

struct Nesting {
  std::string name;
  std::function<Tensor(Attempt&, const Tensor&)> forward;
  int64_t written, retained;  // Tensors. The result is not counted.
  int64_t replayed;           // Ops.
};

Tensor three_regions(const Attempt& run, Tensor x) {
  for (int i = 0; i < 3; ++i) x = run.region([&] { return chain(x, 2); });
  return x;
}

TEST_P(Offloading, NestsWithCheckpointsInAnyOrder) {
  const auto around = [](const OffloadRules& rules, auto body) {
    return [=](Attempt& run, const Tensor& x) {
      const auto offload = run.offload(rules);
      return body(run, x);
    };
  };
  const auto in_region = [](auto body) {
    return [=](Attempt& run, const Tensor& x) { return run.region([&] { return body(run, x); }); };
  };
  const auto then = [](auto first, auto second) {
    return [=](Attempt& run, const Tensor& x) { return second(run, first(run, x)); };
  };
  const auto six = [](Attempt&, const Tensor& x) { return chain(x, 6); };
  const std::vector<Nesting> nestings{
      {"no region", around({}, six), 5, 0, 0},
      {"boundaries of no region", around(kBoundaries, then(six, in_region(six))), 1, 5, 5},
      {"around regions", around({}, three_regions), 2, 0, 3},
      {"around regions and other ops", around({}, then(three_regions, six)), 8, 0, 3},
      {"only their boundaries", around(kBoundaries, then(three_regions, six)), 2, 6, 3},
      {"inside a region", in_region(around({}, six)), 5, 0, 0},
      {"between regions", in_region(around(kBoundaries, three_regions)), 2, 0, 3},
      {"around nested regions", around(kBoundaries, then(in_region(six), in_region(three_regions))), 1, 0, 12},
      {"inside itself", around({}, then(six, around({}, six))), 11, 0, 0},
  };
  for (const Nesting& nesting : nestings) {
    SCOPED_TRACE(nesting.name);
    expect_baseline([&](Attempt& run) {
      const Parameter x = run.input();
      const OffloadStats before = store->stats();
      const Tensor y = nesting.forward(run, x);
      if (run.store) {
        EXPECT_EQ(settled_activations(), (nesting.retained + 1) * kTensor);
        EXPECT_EQ(store->stats().written.bytes - before.written.bytes, nesting.written * kTensor);
      }
      const Profiler profiler;
      sum(y).backward();
      run.note("the gradient", x.grad());
      if (!run.store) return;
      EXPECT_EQ(profiler.stats(Phase::replay).calls, nesting.replayed);
      EXPECT_EQ(store->stats().read.bytes - before.read.bytes, nesting.written * kTensor);
      EXPECT_EQ(activations(), kTensor);
    });
  }
}

TEST_P(Offloading, ParametersAreNeverCopied) {
  nn::Linear layer(256, 256);
  layer.to(device);
  const Tensor x = randn({1, 256}, {.device = device}).requires_grad_();
  const Offload offload(store);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Autocast precision(dtype);
    const Tensor weight = layer.weight;
    const Tensor loss = sum(layer(x)) + sum(checkpoint([&] { return sin(layer(x)); })) +
                        sum(matmul(x, weight.transpose(0, 1))) + sum(x * Tensor(weight.array()));
    loss.backward();
  }
  EXPECT_EQ(store->stats().stored.peak, 0);
}

TEST_P(Offloading, AStorageIsWrittenAndReadOnceForAllItsViews) {
  expect_baseline([&](Attempt& run) {
    const Parameter x = run.input();
    Tensor loss;
    {
      const Tensor h = (x * 2).reshape({256, 256});
      const auto offload = run.offload();
      loss = sum(h * h.transpose(0, 1)) + sum(sin(h.slice(1, 3, 99)));
      const auto another = run.offload();
      loss = loss + sum(cos(h[5]));
    }
    if (run.store) {
      EXPECT_EQ(settled_activations(), 4);
    }
    loss.backward();
    run.note("the gradient", x.grad());
  });
  EXPECT_EQ(store->stats().written.bytes, kTensor);
  EXPECT_EQ(store->stats().read.bytes, kTensor);
}

TEST_P(Offloading, SmallTensorsAndSmallViewsStayResident) {
  const Tensor data = randn({64, kTensor / 4}, {.device = device});
  const Parameter w = input();
  const Offload offload(store);
  const Tensor batch = data[7];
  const Tensor tiny = chain(w.read().slice(0, 0, 100), 3);
  const Tensor broadcast = sum(w).expand(w.shape());
  (sum(batch * w) + sum(checkpoint([&] { return sin(batch * w); })) + sum(tiny) + sum(sin(broadcast)))
      .backward();
  EXPECT_EQ(store->stats().stored.peak, 0);
}

TEST_P(Offloading, AnOriginalIsReusedOnlyWhileItIsIntact) {
  expect_baseline([&](Attempt& run) {
    const Parameter x = run.input();
    const auto offload = run.offload();
    const Tensor retained = x * 2;
    Tensor overwritten = x * 3;
    const Tensor loss = sum(sin(retained) + sin(overwritten));
    store->drain();
    const std::byte* address = overwritten.array().bytes();
    overwritten = std::move(overwritten) + 1;
    EXPECT_EQ(overwritten.array().bytes() == address, run.store != nullptr);
    loss.backward();
    run.note("the gradient", x.grad());
  });
  EXPECT_EQ(store->stats().read.bytes, kTensor);
}

TEST_P(Offloading, ForwardBlocksAtTheInFlightLimit) {
  const Parameter x = input();
  const Offload offload(store, {.in_flight_bytes = 2 * kTensor});
  reset_peak_memory(device);
  const Tensor y = chain(x, 40);
  EXPECT_LE(store->stats().in_flight.peak, 3 * kTensor);
  EXPECT_LE(memory_stats(device)[MemoryCategory::activations].peak, 4 * kTensor);
}

TEST_P(Offloading, PrefetchesInBackwardOrderWithinTheWindow) {
  for (const OffloadWhat what : {OffloadWhat::all, OffloadWhat::boundaries}) {
    store = open(2, 32 << 10);
    const Parameter x = input();
    Tensor y = x;
    std::vector<int64_t> started;
    for (int i = 0; i < 8; ++i) {  // A scope for each layer, as modules have.
      const auto offload = open_offload(store, {.what = what, .prefetch_bytes = 2 * kTensor});
      // No rule reads the boundary itself: only the replay does.
      y = what == OffloadWhat::all ? sin(y) : checkpoint([&] { return sin(y + 1); });
      y.register_hook([&](const Tensor&) {
        started.push_back(store->stats().prefetches);
        return Tensor();
      });
    }
    y = sum(y);
    store->drain();
    reset_peak_memory(device);
    y.backward();
    EXPECT_EQ(started, (std::vector<int64_t>{0, 2, 3, 4, 5, 6, 6, 6}));
    EXPECT_EQ(store->stats().misses, 1);
    EXPECT_EQ(store->stats().read.transfers, 7);
    EXPECT_LE(memory_stats(device)[MemoryCategory::activations].peak, 5 * kTensor + 64);
  }
}

TEST_P(Offloading, NothingReadOutlivesItsPass) {
  expect_baseline([&](Attempt& run) {
    const Parameter x = run.input();
    const auto offload = run.offload();
    const Tensor first = sum(chain(x, 4));
    const Tensor middle = chain(x, 4);
    const Tensor second = sum(chain(middle, 3));
    const int64_t before = settled_activations();
    // Each of these leaves saves that it has read ahead unused.
    run.note("a part", grad({second}, {middle}, {.retain_graph = true})[0]);
    EXPECT_EQ(activations(), before);
    for (const Tensor& loss : {second, first, second}) {
      run.note("the gradient", grad({loss}, {x}, {.retain_graph = true})[0]);
      EXPECT_EQ(activations(), before);
    }
    middle.register_hook([](const Tensor&) -> Tensor { fail("the hook failed"); });
    EXPECT_TRUE(throws([&] { grad({second}, {x}, {.retain_graph = true}); }, "the hook failed"));
    EXPECT_EQ(activations(), before);
  });
}

TEST_P(Offloading, DoubleBackwardMatchesBaselineAndRetainsNothing) {
  for (const bool regions : {false, true}) {
    expect_baseline([&](Attempt& run) {
      const Parameter x = run.input();
      const auto offload = run.offload();
      const Tensor loss = sum(regions ? three_regions(run, x) : chain(x, 6));
      const Tensor penalty = sum(sin(grad({loss}, {x}, {.create_graph = true})[0]));
      if (run.store) {
        EXPECT_LT(settled_activations(), 64);
      }
      (loss + penalty).backward();
      run.note("the gradient", x.grad());
    });
  }
}

TEST_P(Offloading, AGraphOutlivesItsScopeAndStore) {
  expect_baseline([&](Attempt& run) {
    const Parameter x = run.input();
    Tensor loss;
    {
      const auto first = run.offload();
      const Tensor h = chain(x, 3);
      const auto second = run.store ? open_offload(open(3, 4096), kEverything) : nullptr;
      loss = sum(chain(h, 3));
      chain(h, 5);  // Dropped with its writes under way.
    }
    loss.backward();
    run.note("the gradient", x.grad());
  });
}

TEST(Offload, HostMemorySavesNothingOnTheCpu) {
  const auto store = OffloadStore::open();
  EXPECT_FALSE(store->saves_memory({}));
  EXPECT_TRUE(store->saves_memory(sim::kDevice));
  const Parameter x = Attempt({}, nullptr).input();
  const Offload offload(store);
  const Tensor y = chain(x, 4);
  EXPECT_EQ(live_activations(), 4 * kTensor);
  EXPECT_EQ(store->write(y.array().storage())->fetch(), y.array().storage());
  EXPECT_EQ(store->stats().stored.peak, 0);
}

TEST(Offload, ForwardContinuesWhileCopiesAreStalled) {
  const auto store = OffloadStore::open();
  const Parameter x = Attempt(sim::kDevice, nullptr).input();
  const Tensor expected = grad({sum(chain(x, 6))}, {x})[0];
  const Offload offload(store);
  std::optional<sim::Stall> stall(StreamRole::copy);
  const Tensor loss = sum(chain(x, 6));
  EXPECT_TRUE(std::isfinite(loss.item()));
  store->collect();
  EXPECT_EQ(store->bytes_in_flight(), 5 * kTensor);
  // What is not yet written is still in memory, so backward does not wait either.
  EXPECT_TRUE(same_bits(grad({loss}, {x}, {.retain_graph = true})[0], expected));
  EXPECT_EQ(store->stats().written.timed_bytes + store->stats().read.bytes, 0);
  stall.reset();
  store->drain();
  EXPECT_EQ(store->stats().written.bytes, 5 * kTensor);
}

TEST(Offload, DefaultWindowsOfAnAcceleratorFitThreeLargeTensors) {
  constexpr int64_t kLarge = int64_t{17} << 20;  // Two exceed the CPU's windows.
  const auto store = OffloadStore::open();
  const Parameter x(zeros({kLarge / 4}, {.device = sim::kDevice}));
  const Offload offload(store);
  std::optional<sim::Stall> stall(StreamRole::copy);
  Tensor y = x + 1;
  for (int i = 0; i < 4; ++i) y = square(y);
  EXPECT_EQ(store->bytes_in_flight(), 4 * kLarge);
  stall.reset();
  int64_t read_ahead = 0;
  y.register_hook([&](const Tensor&) {
    read_ahead = store->stats().prefetches;
    return Tensor();
  });
  y = sum(square(y));
  store->drain();
  y.backward();
  EXPECT_EQ(read_ahead, 3);
}

TEST(Offload, FitsOnADeviceThatTheBaselineOverflows) {
  const sim::Configured small({.capacity = 8 << 20});
  const Parameter x = Attempt(sim::kDevice, nullptr).input();
  EXPECT_THROW(chain(x, 64), OutOfMemory);
  const Offload offload(OffloadStore::open(), {.in_flight_bytes = kTensor, .prefetch_bytes = kTensor});
  const Parameter on_cpu(x.value().to(Device{}));
  EXPECT_TRUE(same_bits(grad({sum(chain(x, 64))}, {x})[0], grad({sum(chain(on_cpu, 64))}, {on_cpu})[0]));
}

TEST(Offload, RejectsInvalidArguments) {
  EXPECT_TRUE(throws([] { const Offload offload(nullptr); }, "the store is null"));
  EXPECT_TRUE(throws([] { const Offload offload(OffloadStore::open(), {.min_bytes = -1}); }, "min_bytes -1"));
  EXPECT_TRUE(throws([] { OffloadStore::open({.staging_slots = 0}); }, "staging_slots must be from 1"));
  EXPECT_TRUE(throws([] { OffloadStore::open({.slot_bytes = 1000}); }, "multiple of 4096"));
  EXPECT_TRUE(modes_are_default());
}

}  // namespace
}  // namespace cairn::test
