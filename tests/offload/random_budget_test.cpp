// Random programs train under budgets that evict weights, gradients and optimizer state. CAIRN_SEED selects
// other programs.
#include <fstream>

#include "cairn/autograd/parameter_shard.h"
#include "cairn/checkpoint/budget.h"
#include "cairn/optim/adam.h"
#include "cairn/optim/clipping.h"
#include "tests/checkpoint/random_program.h"
#include "tests/sim/sim.h"

namespace cairn::test {
namespace {

/// Writes the value of `weight` to a file, from which it is read in place from then on.
void move_to_file(const Parameter& weight, const std::filesystem::path& path) {
  std::vector<char> bytes(weight.numel() * sizeof(float));
  weight.value().array().to_host(bytes.data());
  std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes));
  ParameterShard(weight).assign_reader([path](int64_t first, int64_t count, std::byte* destination) {
    std::ifstream(path, std::ios::binary)
        .seekg(first * 4)
        .read(reinterpret_cast<char*>(destination), count * 4);
  });
}

class RandomBudgets : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { trial_device = parse_device(GetParam()); }
  void TearDown() override { trial_device = {}; }

  /// Two optimizer steps, the first of two micro-batches. Two in three graphs have higher derivatives.
  void train(Trial& trial) const {
    manual_seed(1);
    Program program(trial, seed, scope_store, /*size=*/seed % 4 == 0 ? 256 : 96, seed % 2 == 0 ? 40 : 5);
    const Parameters weights = program.model.parameters();
    for (size_t i = 0; i < weights.size() && trial.checkpointed; i += 1 + seed % 3)
      move_to_file(weights[i], directory / std::to_string(i));
    optim::AdamW optimizer(weights);
    for (const int micro_batch_count : {2, 1}) {
      for (int i = 0; i < micro_batch_count; ++i) program.run();
      optim::clip_grad_norm_(weights, 0.1);
      optimizer.step();
      optimizer.zero_grad();
    }
    trial.note(program.model);
  }

  /// Returns whether the budget was feasible. If so, the results must be the baseline's.
  bool try_budget(int64_t bytes, const std::shared_ptr<OffloadStore>& store) {
    SCOPED_TRACE(fmt::format("budget of {} B, {} a store", bytes, store ? "with" : "without"));
    const int64_t live = live_bytes();
    Trial trial(true);
    try {
      const MemoryBudget budget(bytes, {.device = trial_device, .offload = store});
      reset_peak_memory(trial_device);
      train(trial);
      EXPECT_LE(memory_stats(trial_device).reserved.peak, bytes);
      const BudgetStats stats = budget.stats();
      replayed_ops += stats.replayed_ops;
      for (size_t i = 0; i < kMemoryCategories; ++i) {
        traffic.read_bytes.bytes[i] += stats.read_bytes.bytes[i];
        traffic.written_bytes.bytes[i] += stats.written_bytes.bytes[i];
      }
    } catch (const OutOfMemory&) {
      EXPECT_EQ(live_bytes(), live);
      return false;
    }
    expect_same_notes(trial, *baseline);
    EXPECT_EQ(live_bytes(), live);
    return true;
  }

  /// Checks the budgets around the minimum and up to `peak`, and returns the smallest that was feasible.
  int64_t check_budgets(int64_t peak, const std::shared_ptr<OffloadStore>& store) {
    int64_t measured = 0, min_bytes = 0;
    {
      Trial trial(true);
      const MemoryBudget budget(16 << 10, {.device = trial_device, .offload = store});
      measured = budget.measure_required_bytes([&] { train(trial); });
      expect_same_notes(trial, *baseline);
    }
    EXPECT_FALSE(try_budget(measured * 4 / 5, store)) << "the measured budget is too large: " << measured;
    for (int64_t bytes = measured * 5 / 6; bytes < std::max(peak, measured + 1);
         bytes += bytes < measured ? measured / 24 : bytes / 2) {
      const bool is_feasible = try_budget(bytes, store);
      EXPECT_TRUE(is_feasible || (min_bytes == 0 && bytes < measured))
          << fmt::format("{} B failed; measured {} B, first feasible {} B, store {}", bytes, measured,
                         min_bytes, store != nullptr);
      if (is_feasible && min_bytes == 0) min_bytes = bytes;
    }
    return min_bytes > 0 ? min_bytes : measured;
  }

  const sim::Configured delays{{.max_delay = std::chrono::microseconds(20)}};
  const TempDir directory;
  const std::shared_ptr<OffloadStore> scope_store = OffloadStore::open({.directory = directory.path()});
  unsigned seed = 0;
  std::optional<Trial> baseline;
  int64_t replayed_ops = 0;
  ResidencyTraffic traffic;
};

TEST_P(RandomBudgets, MatchTheBaselineAndFeasibilityIsMonotonic) {
  const auto store = OffloadStore::open({.directory = trial_device == Device{} ? directory.path() : ""});
  const char* first_seed = std::getenv("CAIRN_SEED");
  seed = first_seed != nullptr ? std::stoul(first_seed) : trial_device == Device{} ? 0 : 100;
  for (const unsigned end = seed + 4; seed < end; ++seed) {
    SCOPED_TRACE(seed);
    reset_peak_memory(trial_device);
    train(baseline.emplace(false));
    const int64_t peak = memory_stats(trial_device).total.peak;
    EXPECT_TRUE(try_budget(check_budgets(peak, nullptr), store)) << "adding a store broke a budget";
    check_budgets(peak, store);
  }
  EXPECT_GT(replayed_ops, 0);
  for (const MemoryCategory category :
       {MemoryCategory::parameters, MemoryCategory::gradients, MemoryCategory::optimizer}) {
    EXPECT_GT(traffic.written_bytes[category], 0) << to_string(category);
    EXPECT_GT(traffic.read_bytes[category], 0) << to_string(category);
  }
}

INSTANTIATE_TEST_SUITE_P(, RandomBudgets, testing::Values("cpu", "sim"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace cairn::test
