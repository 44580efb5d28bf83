// Random programs give the baseline's bits, whatever regions, policies, hooks and budgets they run under.
#include "cairn/checkpoint/budget.h"
#include "tests/checkpoint/random_program.h"

namespace cairn::test {
namespace {

TEST(RandomGraphs, MatchTheBaselineAndLeakNothing) {
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path()});
  constexpr unsigned kPrograms = 500;
  unsigned replaying = 0;
  for (unsigned seed = 0; seed < kPrograms && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Costs costs = compare_with_baseline([&](Trial& trial) { Program(trial, seed, store).run(); });
    if (costs.checkpointed.replayed_flops > costs.baseline.replayed_flops) ++replaying;
  }
  EXPECT_GT(replaying, kPrograms / 2) << "the programs hardly exercise replay";
}

TEST(RandomGraphs, StayWithinABudgetOrAreRejectedCleanly) {
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path()});
  constexpr unsigned kPrograms = 40;
  unsigned evicting = 0;
  for (unsigned seed = 0; seed < kPrograms && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const int64_t size = seed % 8 == 0 ? 256 : 96;  // A budget offloads only the larger.
    int64_t baseline_peak = 0;
    compare_with_baseline([&](Trial& trial) {
      const auto run = [&] { Program(trial, seed, store, size, seed % 2 == 0 ? 20 : 5).run(); };
      if (!trial.checkpointed) {
        run();
        baseline_peak = memory_stats().total.peak;
        return;
      }
      // From a limit that is likely to be too small, up to the first that is feasible.
      const int64_t before = live_bytes();
      for (int64_t bytes = baseline_peak / (2 + seed % 3); bytes < 4 * baseline_peak; bytes += bytes / 4) {
        manual_seed(1);
        trial.notes.clear();
        try {
          const MemoryBudget budget(bytes, {.offload = seed % 16 < 8 ? store : nullptr});
          reset_peak_memory();
          run();
          EXPECT_LE(memory_stats().reserved.peak, bytes);
          if (budget.stats().dropped_bytes + budget.stats().offloaded_bytes > 0) ++evicting;
          return;
        } catch (const OutOfMemory&) {
          EXPECT_EQ(live_bytes(), before);
        }
      }
    });
  }
  EXPECT_GT(evicting, kPrograms / 2) << "the budgets hardly bind";
}

}  // namespace
}  // namespace cairn::test
