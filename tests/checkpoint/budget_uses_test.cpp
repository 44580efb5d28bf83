// A budget under common training loops, each against the same loop with no budget.
#include <cmath>

#include "cairn/checkpoint/budget.h"
#include "cairn/checkpoint/offload.h"
#include "cairn/optim/adam.h"
#include "tests/checkpoint/oracle.h"
#include "tests/support/full_disk.h"

namespace cairn::test {
namespace {

/// Runs `scenario` without a budget, and then within `fraction` of that run's peak.
void expect_fits(double fraction, const std::function<void(Trial&)>& scenario,
                 const BudgetOptions& options = {}) {
  const int64_t before = live_bytes();
  Trial baseline(false), limited(true);
  manual_seed(5);
  reset_peak_memory();
  scenario(baseline);
  baseline.note("next random number", rand({}));
  const auto bytes = static_cast<int64_t>(fraction * static_cast<double>(memory_stats().total.peak));
  {
    manual_seed(5);
    const MemoryBudget budget(bytes, options);
    reset_peak_memory();
    EXPECT_NO_THROW(scenario(limited));
    limited.note("next random number", rand({}));
    EXPECT_LE(memory_stats().reserved.peak, bytes);
  }
  expect_same_notes(limited, baseline);
  EXPECT_EQ(live_bytes(), before);
}

/// As from a file: no recorded op computed it, so it cannot be replayed.
Tensor load_data(const Shape& shape) {
  const NoGrad unrecorded;
  return randn(shape, here());
}

Parameter make_matrix(int64_t size) { return Parameter(randn({size, size}, here()) / std::sqrt(size)); }

TEST(BudgetUses, AResidualStreamThatStartsFromLoadedData) {
  expect_fits(1.0 / 3, [](Trial& trial) {
    const Parameter w = make_matrix(32);
    Tensor x = load_data({512, 32});
    for (int i = 0; i < 100; ++i) x = x + linear(tanh(x), w) * 0.1;
    mean(square(x)).backward();
    trial.note("gradient", w.grad());
  });
}

TEST(BudgetUses, ALoadedMaskInEveryLayer) {
  expect_fits(1.0 / 3, [](Trial& trial) {
    const Parameter w = make_matrix(16);
    const Tensor mask = load_data({128, 128});
    Tensor x = load_data({2, 128, 16});
    for (int i = 0; i < 60; ++i)
      x = x + matmul(softmax(matmul(linear(x, w), x.transpose(1, 2)) + mask, -1), x) * 0.1;
    mean(square(x)).backward();
    trial.note("gradient", w.grad());
  });
}

TEST(BudgetUses, ARecurrentNetThatAddsSlicesOfLoadedData) {
  expect_fits(0.5, [](Trial& trial) {
    const Parameter w = make_matrix(32);
    const Tensor data = load_data({200, 1, 32, 32});
    Tensor h = zeros({8, 32, 32});
    for (const Tensor& x : unbind(data)) h = tanh(linear(h, w) + x);
    mean(square(h)).backward();
    trial.note("gradient", w.grad());
  });
}

TEST(BudgetUses, DataThatIsUsedOftenAndThenReleasedIsNotRetained) {
  const Parameter w = make_matrix(32);
  const MemoryBudget budget("4MiB");
  Tensor x = linear(load_data({512, 32}), w);
  for (int i = 0; i < 200; ++i) {
    const Tensor data = load_data({512, 32});
    for (int use = 0; use < 5; ++use) x = x * 0.5 + data;
  }
  EXPECT_LE(live_activations(), 16 * x.array().nbytes());
}

TEST(BudgetUses, MicroBatchesWithACarriedStateAndEvaluation) {
  expect_fits(0.4, [](Trial& trial) {
    Stack model(16, 32, 0.1);
    optim::AdamW optimizer(model.parameters());
    Tensor state = load_data({512, 32}), total = zeros({});
    for (int step = 0; step < 6; ++step) {
      const Tensor y = tanh(model(state + load_data({512, 32})));
      const Tensor loss = mean(square(y));
      loss.backward();
      state = y.detach();
      total += loss.detach();
      if (step % 3 != 2) continue;
      optimizer.step();
      optimizer.zero_grad();
      const NoGrad evaluation;
      Tensor cache = model(state.slice(0, 0, 8));
      for (int i = 0; i < 20; ++i) cache = cat({cache, tanh(model(cache.slice(0, 0, 8)))}, 0);
      trial.note("cache", cache);
    }
    trial.note("total", total);
    trial.note(model);
  });
}

TEST(BudgetCase, ADetachedStateDoesNotChainForwardsThatOverlap) {
  const OnTestDevice device;
  const Parameter w = make_matrix(32);
  for (const bool decays : {false, true}) {
    const MemoryBudget budget("64MiB", {.device = trial_device});
    Tensor state = zeros({64, 32}, here()), loss;
    int64_t baseline = 0;
    for (int step = 0; step < 100; ++step) {
      const Tensor y = linear(load_data({64, 32}), w) + state;
      state = decays ? y.detach() * 0.9 : y.detach();
      loss = mean(tanh(y));  // The previous graph is destroyed only now, and backward never runs.
      if (step == 10) baseline = live_bytes();
    }
    EXPECT_LE(live_bytes(), baseline);
  }
}

TEST(BudgetUses, TwoNetworksThatTrainAlternately) {
  expect_fits(0.4, [](Trial& trial) {
    Stack generator(8, 32, 0.1), critic(8, 32, 0.1);
    optim::AdamW first(critic.parameters()), second(generator.parameters());
    for (int step = 0; step < 2; ++step) {
      const Tensor fake = tanh(generator(randn({1024, 32})));
      first.zero_grad();
      (mean(critic(fake.detach())) - mean(critic(load_data({1024, 32})))).backward();
      first.step();
      second.zero_grad();
      mean(critic(fake)).backward();
      second.step();
    }
    trial.note(generator);
    trial.note(critic);
  });
}

TEST(BudgetUses, AdaptersOnAFrozenBase) {
  expect_fits(0.4, [](Trial& trial) {
    Stack base(24, 32);
    for (const Parameter& parameter : base.parameters()) parameter.requires_grad_(false);
    const Parameter down(randn({4, 32})), up(randn({32, 4}) * 0.01);
    Tensor x = load_data({512, 32});
    for (int i = 0; i < 24; ++i)
      x = i < 8 ? base.blocks[i](x) : base.blocks[i](x) + linear(linear(x, down), up);
    mean(square(x)).backward();
    trial.note("down", down.grad());
    trial.note("up", up.grad());
  });
}

TEST(BudgetUses, AGraphThatIsRetainedForManyPasses) {
  expect_fits(1.0 / 3, [](Trial& trial) {
    Stack model(24, 32, 0.1);
    const Tensor y = model(load_data({512, 32}));
    for (int pass = 0; pass < 20; ++pass) mean(y * pass).backward({.retain_graph = true});
    trial.note(model);
  });
}

TEST(BudgetUses, AnOffloadScopeAndRegionsInsideIt) {
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path()});
  for (const OffloadWhat what : {OffloadWhat::all, OffloadWhat::boundaries}) {
    expect_fits(0.3, [&](Trial& trial) {
      Stack model(24, 32, 0.1);
      std::optional<Offload> offload;
      if (trial.checkpointed) offload.emplace(store, OffloadRules{what});
      if (what == OffloadWhat::boundaries) trial.regions<Block>(model);
      mean(square(model(load_data({2048, 32})))).backward();
      trial.note(model);
    });
  }
}

TEST(BudgetUses, InsideAnOffloadScopeAndARegion) {
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path()});
  compare_with_baseline([&](Trial& trial) {
    Stack model(16, 32, 0.1);
    const Offload offload(store);
    const Tensor loss = trial.region([&] {
      std::optional<MemoryBudget> budget;
      if (trial.checkpointed) budget.emplace("8MiB");
      return mean(square(model(load_data({512, 32}))));
    });
    trial.finish(loss, model);
  });
}

TEST(BudgetUses, AStepThatDoesNotFitIsRetriedWithSmallerBatches) {
  Stack model(8, 32);
  const Tensor data = load_data({8192, 32});
  const auto gradient = [&](int64_t rows) {
    for (const Parameter& parameter : model.parameters()) parameter.zero_grad();
    mean(square(model(data.slice(0, 0, rows)))).backward();
    return model.blocks[0].up.weight.take_grad();
  };
  Tensor found;
  int64_t rows = 8192;
  for (const MemoryBudget budget("4MiB"); !found.defined() && rows > 0;) {
    try {
      found = gradient(rows);
    } catch (const OutOfMemory&) {
      rows -= 256;
    }
  }
  EXPECT_GE(rows, 512);
  EXPECT_LT(rows, 8192);
  EXPECT_TRUE(same_bits(found, gradient(rows)));
}

TEST(BudgetUses, SmallLoadedTensorsAreOffloadedAsALastResort) {
  const TempDir directory;
  const auto scenario = [](Trial& trial) {
    const Parameter w = make_matrix(64);
    Tensor loss = zeros({});
    for (int i = 0; i < 100; ++i) loss += mean(square(linear(load_data({512, 64}), w)));
    loss.backward();
    trial.note("gradient", w.grad());
  };
  expect_fits(0.25, scenario, {.offload = OffloadStore::open({.directory = directory.path()})});
}

TEST(BudgetUses, AFullDiskIsAnErrorThatLeaksNothing) {
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path()});
  const Parameter w = make_matrix(64);
  const auto gradient = [&] {
    manual_seed(1);
    Tensor loss = zeros({});
    for (int i = 0; i < 40; ++i) loss += mean(square(linear(load_data({2048, 64}), w)));
    loss.backward();
    return w.take_grad();
  };
  const Tensor expected = gradient();
  const int64_t before = live_bytes();
  const MemoryBudget budget("8MiB", {.offload = store});
  EXPECT_TRUE(same_bits(gradient(), expected));  // From now on it writes ahead of need.
  {
    const FullDisk full(2 << 20);
    EXPECT_TRUE(throws(gradient, directory.path().string()));
  }
  EXPECT_EQ(live_bytes(), before);
  EXPECT_TRUE(same_bits(gradient(), expected));
}

}  // namespace
}  // namespace cairn::test
