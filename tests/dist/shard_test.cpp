// What sharding costs, what it rejects, and that it changes no random program.
#include <fmt/format.h>

#include <set>

#include "cairn/checkpoint/budget.h"
#include "cairn/dist/communicator.h"
#include "cairn/nn/init.h"
#include "cairn/nn/lora.h"
#include "cairn/optim/adam.h"
#include "tests/checkpoint/random_program.h"
#include "tests/dist/sharded_job.h"
#include "tests/sim/sim.h"
#include "tests/support/full_disk.h"

namespace cairn::test {
namespace {

using dist::Collective;
using enum MemoryCategory;

void pass(Stack& model, int64_t width) { mean(square(model(sample({2, width}, 0)))).backward(); }

TEST(Sharding, EachStageHasTheDocumentedMemoryAndTraffic) {
  constexpr int64_t kBlocks = 3, kMicroBatches = 2;
  const int64_t ranks = dist::world().size(), width = 4 * ranks;  // Every parameter divides evenly.
  if (ranks == 1) GTEST_SKIP();
  const int64_t matrices = kBlocks * 4 * width * width;
  const int64_t unsharded_bytes = 4 * (matrices + kBlocks * 3 * width), shard_bytes = unsharded_bytes / ranks;
  for (const DType precision : {DType::f32, DType::bf16}) {
    const int64_t gathered = unsharded_bytes - (precision == DType::bf16 ? 2 * matrices : 0);
    for_configs({{0}, {1}, {2}, {3}, {3, MemoryTier::device, true}}, [&](Job& job) {
      Stack model(kBlocks, width);
      job.prepare_model(model);
      const int stage = job.config->stage;
      optim::AdamW adam(model.parameters());
      for (int step = 0; step < 2; ++step) {
        job.group.reset_traffic();
        for (int i = 0; i < kMicroBatches; ++i) {
          const Autocast mode(precision);
          pass(model, width);
        }
        EXPECT_EQ(live(parameters), stage == 0   ? unsharded_bytes
                                    : stage == 3 ? shard_bytes
                                                 : shard_bytes + gathered);
        EXPECT_EQ(live(gradients), stage <= 1 ? unsharded_bytes : shard_bytes);
        adam.step();
        adam.zero_grad();
        EXPECT_EQ(live(optimizer), 2 * (stage == 0 ? unsharded_bytes : shard_bytes));

        const dist::Traffic traffic = job.group.traffic();
        const int64_t gathers = stage == 0 ? 0 : stage == 3 ? 2 * kMicroBatches : 1;
        const int64_t scatters = stage == 0 ? 0 : stage == 1 ? 1 : kMicroBatches;
        EXPECT_EQ(traffic[Collective::all_gather].calls, gathers * kBlocks);
        EXPECT_EQ(traffic[Collective::all_gather].bytes, gathers * gathered / ranks * (ranks - 1));
        EXPECT_EQ(traffic[Collective::reduce_scatter].calls, scatters * kBlocks);
        EXPECT_EQ(traffic[Collective::reduce_scatter].bytes, scatters * shard_bytes * (ranks - 1));
        EXPECT_EQ(traffic[Collective::all_reduce].bytes,
                  stage == 0 ? kMicroBatches * 2 * shard_bytes * (ranks - 1) : 0);
      }
    });
  }
}

TEST(Sharding, AccumulatingSendsGradientsOnce) {
  if (dist::world().size() == 1) GTEST_SKIP();
  for_configs({{0}, {1}, {3}}, [](Job& job) {
    Stack model(3, 8);
    job.prepare_model(model);
    const auto reductions = [&] {
      const dist::Traffic traffic = job.group.traffic();
      return traffic[Collective::reduce_scatter].calls + traffic[Collective::all_reduce].calls;
    };
    for (int i = 0; i < 3; ++i) {
      EXPECT_EQ(reductions(), 0);
      const dist::Accumulate mode(i < 2);
      pass(model, 8);
    }
    const int64_t sent = reductions();
    EXPECT_EQ(sent, job.config->stage == 0 ? 6 : 3);  // A layer fills a bucket of these tests.
    const Tensor overlapped = model.blocks[0].up.weight.grad();
    EXPECT_EQ(reductions(), sent);

    model.zero_grad();
    const dist::Accumulate forgotten;
    for (int i = 0; i < 3; ++i) pass(model, 8);
    EXPECT_TRUE(near(model.blocks[0].up.weight.grad(), overlapped, 1e-6, 1e-8));
  });
}

TEST(Sharding, NextUnitsArePrefetchedWhileOneRuns) {
  for (const int64_t prefetch_count : {0, 2}) {
    for_configs({streaming_config()}, [&](Job& job) {
      Stack model(5, 8);
      job.prepare_model(model, {.prefetch = prefetch_count});
      const auto started = [&] {
        return job.store ? job.store->stats().prefetches / 4
                         : job.group.traffic()[Collective::all_gather].calls;
      };
      pass(model, 8);
      model.zero_grad();
      const int64_t before = started();
      std::vector<int64_t> seen;
      model.blocks[1].set_call_scope("probe", [&] { return seen.push_back(started() - before), nullptr; });
      model.blocks[3].up.weight.register_hook(
          [&](const Tensor&) { return seen.push_back(started() - before), Tensor(); });
      pass(model, 8);
      EXPECT_EQ(seen, (std::vector{2 + prefetch_count, 7 + prefetch_count}));
      EXPECT_EQ(started() - before, 10);
    });
  }
}

TEST(Sharding, AnAcceleratorStreamsFromTheHostWithoutWaiting) {
  if (dist_device() != sim::kDevice || dist::world().size() > 1) GTEST_SKIP();
  for_configs({{3, MemoryTier::host, true}}, [](Job& job) {
    Stack model(3, 8);
    job.prepare_model(model);
    EXPECT_EQ(live(parameters), 0);
    const int64_t waits = sim::host_waits();
    for (int i = 0; i < 3; ++i) pass(model, 8);
    EXPECT_EQ(sim::host_waits(), waits);
    EXPECT_EQ(live_bytes(), 0);
    EXPECT_EQ(model.blocks[0].up.weight.grad_piece().device(), sim::kDevice);
  });
}

TEST(Sharding, RanksHaveEqualInitialWeightsAndDifferentDropoutMasks) {
  struct Noisy : nn::Layer<Noisy> {
    nn::Linear& linear = add("linear", nn::Linear(3, 3));
    Parameter& gain = add_parameter("gain", {5}, [](const Shape& shape, const TensorOptions& options) {
      return nn::init::trunc_normal(shape, 0, 1, -0.7, 0.7, options);
    });
    Tensor& noise = add_buffer("noise", randn({4}));
    static Tensor forward() { return dropout(ones({64}), 0.5); }
  };
  for (const bool deferred : {false, true}) {
    for_configs({{0}, {3}}, [&](Job& job) {
      const auto distinct = [&](const Tensor& value) {
        const std::vector<std::string> all =
            job.group.exchange(fmt::format("{}", fmt::join(value.to_vector(), " ")), "values");
        return std::ssize(std::set(all.begin(), all.end()));
      };
      manual_seed(job.group.rank());
      std::optional<nn::DeferInit> defer;
      if (deferred) defer.emplace();
      Noisy model;
      job.prepare_model(model);
      for (const auto& entry : model.state_dict()) EXPECT_EQ(distinct(entry.second), 1) << entry.first;
      manual_seed(3);
      EXPECT_EQ(distinct(model()), job.ranks());
      EXPECT_EQ(distinct(rand({4})), 1);
    });
  }
}

TEST(Sharding, SubmodulesCanBeShardedFirstAndARegionCanSpanUnits) {
  expect_equal_to_baseline(streaming_configs(), [](Job& job) {
    nn::Sequential model;
    Stack& first = model.push_back(Stack(2, 4));
    model.push_back(Stack(2, 4));
    model.to(trial_device);
    if (!job.baseline()) {
      EXPECT_EQ(dist::fully_shard<Block>(first, job.group, {.stage = 2}),
                (std::vector<std::string>{"blocks.0", "blocks.1"}));
    }
    job.prepare_model(model);
    for (int step = 0; step < 2; ++step)
      job.backward([&](int rank) {
        return mean(square(job.region([&] { return model(sample({3, 4}, rank)); })));
      });
    job.note(model);
  });
}

TEST(Sharding, ExcludedModuleDoesNotBecomeAUnitBySize) {
  for_configs({streaming_config()}, [](Job& job) {
    Stack model(2, 4);
    model.to(trial_device);
    const dist::ShardOptions options{
        .units = {.exclude = {"blocks.0.*"}}, .min_unit_size = 1, .store = job.store};
    EXPECT_TRUE(
        throws([&] { dist::fully_shard(model, job.group, {.units = {.every = 2}}); }, "choose the modules"));
    EXPECT_EQ(dist::fully_shard(model, job.group, options),
              (std::vector<std::string>{"blocks.0", "blocks.1.up", "blocks.1.down"}));
  });
}

TEST(Sharding, SegmentGathersOnlyItsOwnUnits) {
  expect_equal_to_baseline({streaming_config()}, [](Job& job) {
    Stack model(6, 8);
    job.prepare_model(model);
    if (!job.baseline()) checkpoint_modules<Block>(model, ModuleSelection{.segments = 3});
    const int64_t idle_bytes = live(parameters);
    reset_peak_memory(trial_device);
    job.backward([&](int rank) {
      const Tensor x = sample({3, 8}, rank).requires_grad_();
      return mean(square(grad({mean(square(model(x)))}, {x}, {.create_graph = true})[0]));
    });
    EXPECT_LE(peak(parameters) - idle_bytes, 3 * block_bytes(8));
    job.note(model);
  });
}

TEST(Sharding, ARegionThatRepeatsAUnitGathersItOnceInBackward) {
  expect_equal_to_baseline({streaming_config()}, [](Job& job) {
    Stack model(2, 8);
    job.prepare_model(model);
    const int64_t idle_bytes = live(parameters);
    reset_peak_memory(trial_device);
    job.backward([&](int rank) {
      const std::unique_ptr<Checkpoint> region = job.baseline() ? nullptr : open_checkpoint();
      Tensor x = sample({3, 8}, rank);
      for (int i = 0; i < 12; ++i) x = tanh(model.blocks[0](x) + model.blocks[1].down.bias);
      return mean(square(x));
    });
    EXPECT_LE(peak(parameters) - idle_bytes, block_bytes(8) + int64_t{2} * 4 * 8);
    job.note(model);
  });
}

TEST(Sharding, RanksWithDifferentStepCountsGetAnError) {
  if (dist::world().size() == 1) GTEST_SKIP();
  for_configs({{0}, {3}}, [](Job& job) {
    Stack model(1, 4);
    job.prepare_model(model);
    optim::AdamW adam(model.parameters());
    pass(model, 4);
    if (job.group.rank() == 1) adam.step();  // The others have another micro-batch.
    EXPECT_TRUE(throws([&] { pass(model, 4); }, "blocks.0.up.weight has changed on some ranks"));
  });
}

TEST(Sharding, RejectsInvalidOptionsAndModels) {
  for_configs({{3, MemoryTier::disk}}, [](Job& job) {
    Stack model(2, 4);
    const auto rejected = [&](const dist::ShardOptions& options, std::string_view text) {
      return throws([&] { dist::fully_shard(model, job.group, options); }, text);
    };
    EXPECT_TRUE(rejected({.stage = 4}, "0, 1, 2 or 3, not 4"));
    EXPECT_TRUE(rejected({.prefetch = -1}, "prefetch"));
    EXPECT_TRUE(rejected({.min_unit_size = 0}, "min_unit_size"));
    EXPECT_TRUE(rejected({.units = {.names = {"layers.*"}}}, "matches no module"));
    sum(model(ones({1, 4}))).backward();
    EXPECT_TRUE(rejected({}, "blocks.0.up.weight has a gradient"));
    model.zero_grad();
    if (job.ranks() > 1) {
      EXPECT_TRUE(rejected({.stage = job.group.rank() == 1 ? 2 : 3}, "where rank 1 has stage 2"));
      nn::Linear other(2, job.group.rank() == 1 ? 3 : 2);
      EXPECT_TRUE(throws([&] { dist::fully_shard(other, job.group); }, "rank 1 has weight f32 [3, 2]"));
    }
    job.prepare_model(model);
    EXPECT_TRUE(rejected({}, "already"));
    if (job.ranks() > 1) {
      EXPECT_TRUE(throws([&] { nn::add_lora(model, {"up"}); }, "before fully_shard"));
      EXPECT_TRUE(throws([&] { model.blocks.push_back(Block(4)); }, "before fully_shard"));
      EXPECT_EQ(model.parameters().size(), 8U);
      EXPECT_TRUE(model.blocks[0].up.weight.requires_grad());
    }
    EXPECT_TRUE(throws([&] { model.to(DType::bf16); }, "do that first"));
  });
}

TEST(Sharding, ConversionRejectedByAShardedSubmoduleChangesNothing) {
  for_configs({streaming_config()}, [](Job& job) {
    Stack model(2, 4);
    job.prepare_model(model.blocks[1]);
    EXPECT_TRUE(throws([&] { model.to(DType::bf16); }, "do that first"));
    for (const Parameter& parameter : model.parameters()) EXPECT_EQ(parameter.dtype(), DType::f32);
  });
}

TEST(Sharding, APartOfAPartitionedModuleCannotBeExcluded) {
  Stack model(2, 4);
  const ModuleSelection selection{.names = {"blocks.?"}, .exclude = {"blocks.0.up"}};
  EXPECT_TRUE(throws([&] { partition_modules(model, selection, dist::peers_of({})); }, "cannot be excluded"));
}

TEST(Sharding, AFullDiskIsAnErrorThatLosesNoWeight) {
  if (dist::world().size() > 1) GTEST_SKIP();  // MPI's shared memory is a file too.
  expect_equal_to_baseline({{3, MemoryTier::disk}}, [](Job& job) {
    Stack model(2, 8);
    job.prepare_model(model);
    if (job.store) {
      const FullDisk full(rlim_t{8} * 4096);
      EXPECT_TRUE(throws([&] { pass(model, 8); }, job.store->options().directory.string()));
    }
    pass(model, 8);
    job.note(model);
  });
}

TEST(Sharding, RandomGraphsMatchBaseline) {
  const unsigned programs = dist_device() == Device{} ? 30 : 8;
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path(), .slot_bytes = 4096});
  const unsigned first = programs * dist::world().size();
  for (unsigned seed = first; seed < first + programs && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Configs configs = seed % 2 == 0 ? streaming_configs() : all_configs();
    Config config = configs[seed / 2 % configs.size()];
    config.checkpoint = seed % 5 > 0;
    expect_equal_to_baseline({config}, [&](Job& job) {
      Program program(job, seed, store);
      program.policy_salt = job.group.rank();  // The ranks compute the same, and save different things.
      job.prepare_model(program.model, {.min_unit_size = 1});
      std::optional<MemoryBudget> budget;
      if (!job.baseline() && (seed + job.group.rank()) % 3 == 0)
        budget.emplace(64 << 20, BudgetOptions{.device = trial_device});
      program.run();
    });
  }
}

TEST(Sharding, RandomGraphsUnderATightBudgetReplayOnlyInsideTheirCalls) {
  if (dist::world().size() != 2 || dist_device() != Device{})
    GTEST_SKIP();  // It is slow, and a GPU's pages are too large for its budgets to bind.
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path(), .slot_bytes = 4096});
  constexpr unsigned kPrograms = 8;
  unsigned evicting = 0;
  for (unsigned seed = 0; seed < kPrograms && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    int64_t baseline_peak = 0;
    // Returns the error, if any. A rank that fails drops the group, which ends the others' attempt.
    const auto attempt = [&](Job& job, int64_t bytes) -> std::string {
      manual_seed(1);
      job.notes.clear();
      reset_peak_memory(trial_device);
      try {
        Program program(job, seed, store, 96, 4);
        if (!job.baseline())
          dist::fully_shard(program.model, fresh_group(), {.min_unit_size = 1, .store = job.store});
        std::optional<MemoryBudget> budget;
        if (!job.baseline()) budget.emplace(bytes, BudgetOptions{.device = trial_device});
        program.run();
        if (job.baseline()) baseline_peak = memory_stats(trial_device).total.peak;
        if (budget && budget->stats().replayed_ops > 0) ++evicting;
        return "";
      } catch (const OutOfMemory&) {
        return "too small";
      } catch (const Error& error) {
        return error.what();
      }
    };
    expect_equal_to_baseline({streaming_config()}, [&](Job& job) {
      // From a limit that is likely to be too small, up to the first that will do.
      for (int64_t bytes = baseline_peak / 2;; bytes += bytes / 8) {
        const std::vector<std::string> errors = job.group.exchange(attempt(job, bytes), "an attempt");
        if (std::find(errors.begin(), errors.end(), "too small") != errors.end()) continue;
        EXPECT_EQ(errors, std::vector<std::string>(errors.size()));
        return;
      }
    });
  }
  EXPECT_GT(evicting, kPrograms / 2) << "the budgets hardly bind";
}

}  // namespace
}  // namespace cairn::test
