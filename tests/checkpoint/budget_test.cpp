#include "cairn/checkpoint/budget.h"

#include <thread>

#include "tests/checkpoint/budget_jobs.h"

namespace cairn::test {
namespace {

TEST(Budget, AThirdOfTheActivationsCostsOnePassOnARecurrentNet) {
  expect_one_pass(train_within(1.0 / 3, [] { return make_recurrent_job(1000); }));
}

TEST(Budget, AThirdOfTheActivationsCostsOnePassOnAUNet) {
  for (const int64_t growth : {2, 4, 8})
    expect_one_pass(train_within(1.0 / 3, [&] { return make_u_net_job(growth); }));
}

TEST(Budget, RetainsUnsavedResultsSoThatReplayStaysLinear) {
  for (const int64_t depth : {256, 1024})
    expect_one_pass(train_within(1.0 / 3, [&] { return make_residual_job(depth); }));
}

TEST(Budget, AFiftiethOfTheActivationsCostsAFewPasses) {
  const TrainResult result = train_within(1.0 / 50, [] { return make_residual_job(2000); });
  EXPECT_GT(result.replayed_passes, 1);
  EXPECT_LT(result.replayed_passes, 6);
}

TEST(Budget, PlanningGrowsLinearly) {
  const auto steps = [](int64_t length) {
    return train_within(1.0 / 3, [&] { return make_recurrent_job(length); }).stats.planning_steps;
  };
  EXPECT_LT(steps(1200), 5 * steps(300));
}

TEST(Budget, RetainsNoInputDataThatTheBaselineFrees) {
  const auto make = [] {
    const Parameter w = make_matrix(32, 32);
    return Job{{w}, [=](int /*step*/) {
                 Tensor x = linear(randn({256, 32}), w);
                 for (int i = 0; i < 200; ++i) x += tensor(std::vector<float>(256 * 32, 0.01F), {256, 32});
                 return mean(square(x));
               }};
  };
  EXPECT_LE(train(make, 64 * kMiB).activations, 3 * train(make).activations);
}

TEST(Budget, DropsCastsMasksAndNoiseToo) {
  expect_one_pass(train_within(1.0 / 3, [] {
    const Parameter w = make_matrix(32, 32);
    return Job{{w}, [=](int /*step*/) {
                 const Autocast precision(DType::bf16);
                 Tensor x = randn({512, 32});
                 for (int i = 0; i < 100; ++i) x = x + linear(where(x > 0, x, 0), w) * (randn({512, 32}) * 0.1);
                 return mean(square(x));
               }};
  }));
}

TEST(Budget, AtTheMemoryOfFullCheckpointingReplaysNoMore) {
  const auto make = [](bool full) {
    return [=] {
      const auto model = std::make_shared<Stack>(12, 64);
      if (full) checkpoint_modules<Block>(*model);
      return Job{model->parameters(), [=](int /*step*/) { return mean(square((*model)(randn({2048, 64})))); }};
    };
  };
  const TrainResult full = train(make(true));
  EXPECT_LE(train(make(false), full.reserved).replayed_passes, full.replayed_passes);
}

TEST(Budget, CoversAGradientPenalty) {
  const TrainResult result = train_within(0.5, [] {
    const auto model = std::make_shared<Stack>(16, 32);
    return Job{model->parameters(), [=](int /*step*/) {
                 const Tensor x = randn({512, 32}).requires_grad_();
                 return mean(square(grad({sum((*model)(x))}, {x}, {.create_graph = true})[0]));
               }};
  });
  EXPECT_GT(result.stats.replayed_ops, 0);
}

TEST(Budget, OffloadsWhatItCannotReplay) {
  const TempDir directory;
  for (const Device device : {Device{}, parse_device("sim")}) {
    const auto make = [&] {
      const Parameter w = make_matrix(64, 64, device);
      return Job{{w},
                 [=](int /*step*/) {
                   Tensor loss = zeros({}, {.device = device});
                   for (int i = 0; i < 100; ++i) {
                     const Tensor data = tensor(std::vector(2048 * 64, 0.01F * static_cast<float>(i)),
                                                {2048, 64}, {.device = device});
                     loss += mean(square(linear(data, w)));
                   }
                   return loss;
                 },
                 3};
    };
    const auto store = OffloadStore::open({.directory = device == Device{} ? directory.path() : ""});
    EXPECT_THROW(train_within(0.25, make, {device}), OutOfMemory);
    EXPECT_GT(train_within(0.25, make, {device, store}).stats.offloaded_bytes, 0);
    EXPECT_GT(store->stats().prefetches, store->stats().misses);
    EXPECT_EQ(store->stats().stored.live, 0);
  }
}

TEST(Budget, AThirdOfTheActivationsCostsOnePassOnAnAccelerator) {
  const Device sim = parse_device("sim");
  expect_one_pass(train_within(1.0 / 3, [&] { return make_residual_job(200, 4096, sim); }, {sim}));
}

TEST(Budget, AnInfeasibleBudgetReportsTheRequiredBytesAndLeaksNothing) {
  Stack model(4, 256);
  const int64_t before = live_bytes();
  empty_cache();
  EXPECT_TRUE(
      throws([] { const MemoryBudget budget("1MiB"); }, "budget of 1.0 MiB cannot be met, as at least"));
  const MemoryBudget budget("16MiB");
  for (const char* part :
       {"the memory budget of 16.0 MiB cannot be met, as at least", "parameters 4.0 MiB", "activations"}) {
    EXPECT_TRUE(throws([&] { sum(model(randn({4096, 256}))).backward(); }, part));
  }
  EXPECT_EQ(live_bytes(), before);
  sum(model(randn({256, 256}))).backward();
  EXPECT_TRUE(model.blocks[0].up.weight.grad().defined());
  EXPECT_TRUE(throws([] { const MemoryBudget second("1GiB"); }, "has a budget already"));
}

TEST(BudgetCase, DroppedForwardPassesAndRunningMeansLeakNothing) {
  const OnTestDevice device;
  const int64_t scale = trial_device.type == DeviceType::cuda ? 64 : 1;  // A GPU's pages are 2 MiB each.
  Stack model = placed(Stack(8, 16));
  optim::AdamW optimizer(model.parameters());
  const Tensor x = randn({512 * scale, 16}, here());
  const MemoryBudget budget(scale * kMiB, {.device = trial_device});
  Tensor running = zeros({}, here()), state = x, loss;
  int64_t baseline = 0;
  for (int step = 0; step < 1000; ++step) {
    const bool trains = step < 500;
    loss = {};
    const Tensor y = model(state);
    loss = mean(square(y));
    running = running * 0.9 + loss.detach() * 0.1;
    state = tanh(y).detach();
    if (trains) {
      loss.backward();
      const std::byte* address = model.blocks[0].up.weight.value().array().bytes();
      optimizer.step();
      optimizer.zero_grad();
      ASSERT_EQ(model.blocks[0].up.weight.value().array().bytes(), address) << "the optimizer copied a weight";
    }
    if (step == 10) baseline = live_bytes();
    if (step > 10 && trains) {
      ASSERT_EQ(live_bytes(), baseline);
    }
  }
  // The last 500 graphs were dropped with no backward pass.
  loss = {};
  EXPECT_EQ(live_activations(), x.array().nbytes() + state.array().nbytes() + running.array().nbytes());
  EXPECT_GT(budget.stats().replayed_ops, 0);
}

TEST(Budget, AGraphOutlivesItAndSeesForwardTimeWeights) {
  compare_with_baseline([](Trial& trial) {
    Stack model(16, 32, 0.1);
    Tensor first, second;
    {
      std::optional<MemoryBudget> budget;
      if (trial.checkpointed) budget.emplace("3MiB");
      first = mean(model(randn({512, 32})));
      second = mean(model(randn({512, 32})));
      EXPECT_TRUE(!budget || budget->stats().dropped_bytes > 0);
    }
    model.blocks[3].up.bias.assign(ones({64}));
    first.backward({.retain_graph = true});
    second.backward();
    trial.finish(first, model);
  });
}

TEST(Budget, ALongChainNeedsNoDeepStack) {
  const Tensor x = ones({1024}).requires_grad_();
  const MemoryBudget budget("240MiB");  // Most of it is for the graph's records.
  Tensor y = x;
  for (int i = 0; i < 100'000; ++i) y = abs(y);
  sum(y).backward();
  EXPECT_TRUE(same_bits(x.grad(), ones({1024})));
  EXPECT_GT(budget.stats().replayed_ops, 50'000);
}

TEST(Budget, OtherThreadsShareTheLimit) {
  const MemoryBudget budget("8MiB");
  std::thread([] {
    EXPECT_EQ(sum(ones({1024})).item(), 1024);
    EXPECT_THROW(zeros({4 * kMiB}), OutOfMemory);
  }).join();
}

TEST(ParseBytes, AcceptsDecimalAndBinaryUnits) {
  const std::map<std::string, int64_t> sizes{
      {"400MiB", 400 * kMiB}, {"2GB", 2'000'000'000}, {"1.5 GiB", 1536 * kMiB}, {" 64 mib ", 64 * kMiB},
      {"5e8", 500'000'000},   {"12kB", 12'000},       {"100 B", 100},           {".5gib", 512 * kMiB}};
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(parse_bytes(text), bytes) << text;
  EXPECT_TRUE(throws([] { parse_bytes("2G"); }, "write 2GiB for powers of 1024, or 2GB"));
  for (const char* text : {"", "MiB", "1,5GiB", "-1GB", "0", "nan", "1e30GB", "3 apples"}) {
    EXPECT_TRUE(throws([&] { parse_bytes(text); }, fmt::format("'{}'", text)));
  }
}

}  // namespace
}  // namespace cairn::test
