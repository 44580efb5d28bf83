// Sharding and tensor parallelism under a budget that is smaller than a rank's weights and optimizer state.
#include <algorithm>
#include <atomic>

#include "cairn/checkpoint/budget.h"
#include "cairn/dist/tensor_parallel.h"
#include "cairn/optim/adam.h"
#include "cairn/optim/clipping.h"
#include "tests/dist/sharded_job.h"

namespace cairn::test {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kBlockCount = 18, kWidth = 256;  // A block has 1 MiB of weights.

class ShardEviction : public testing::Test {
 protected:
  void SetUp() override {
    if (dist_device().type == DeviceType::cuda) GTEST_SKIP() << "a GPU's pages are larger than these budgets";
    trial_device = dist_device();
  }

  /// Trains with accumulation and clipping. Each rank has a different budget, or none.
  Trial train(const std::function<void(Stack&)>& distribute, int batch_seed, bool has_budget) {
    manual_seed(1);
    Trial trial(/*checkpointed=*/false);
    Stack model(kBlockCount, kWidth);
    model.to(trial_device);
    distribute(model);
    optim::AdamW optimizer(model.parameters());
    std::optional<MemoryBudget> budget;
    if (has_budget) budget.emplace(budget_bytes, BudgetOptions{trial_device, store});
    group.reset_traffic();
    reset_peak_memory(trial_device);
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      for (int micro_batch = 0; micro_batch <= step; ++micro_batch) {
        const Tensor loss = mean(square(model(sample({2, kWidth}, batch_seed + step + micro_batch))));
        loss.backward();
        trial.note("loss", loss);
      }
      trial.note("gradient norm", optim::clip_grad_norm_(model.parameters(), 0.5));
      optimizer.step();
    }
    const MemoryStats memory = memory_stats(trial_device);
    if (has_budget) {
      EXPECT_LE(memory.total.peak, budget_bytes);
    } else {
      EXPECT_GT(live(MemoryCategory::parameters) + live(MemoryCategory::optimizer), budget_bytes);
    }
    for (const dist::Traffic::Count& count : group.traffic().kinds)
      trial.note("collective calls and bytes", tensor({count.calls, count.bytes}));
    budget.reset();
    trial.note(model);
    return trial;
  }

  const dist::ProcessGroup group = fresh_group();
  const int64_t budget_bytes = (9 + 2 * (group.rank() % 2)) * kMiB;
  const TempDir directory;
  const std::shared_ptr<OffloadStore> store = OffloadStore::open({.directory = directory.path()});
};

TEST_F(ShardEviction, EveryStageIsBitEqualToTheUnconstrainedRun) {
  if (group.size() != 2) GTEST_SKIP();
  for (const int stage : {0, 1, 2, 3}) {
    SCOPED_TRACE(stage);
    const auto shard = [&](Stack& model) {
      dist::fully_shard<Block>(model, group, {.stage = stage, .bucket_bytes = kMiB / 2});
    };
    const Trial expected = train(shard, 10 * group.rank(), /*has_budget=*/false);
    expect_same_notes(train(shard, 10 * group.rank(), /*has_budget=*/true), expected);
  }
}

TEST_F(ShardEviction, TensorParallelRunIsBitEqualToTheUnconstrainedRun) {
  if (group.size() != 2) GTEST_SKIP();
  const auto split = [&](Stack& model) {
    for (Block& block : model.blocks) dist::tensor_parallel({&block.up}, block.down, group, "block");
  };
  const Trial expected = train(split, 0, /*has_budget=*/false);
  expect_same_notes(train(split, 0, /*has_budget=*/true), expected);
}

/// Makes each parameter read its current value in place, and adds the bytes read to `read_bytes`.
void read_in_place(const nn::Module& model, std::atomic<int64_t>& read_bytes) {
  for (const Parameter& parameter : model.parameters()) {
    const auto values = std::make_shared<std::vector<float>>(parameter.value().to_vector());
    ParameterShard(parameter).assign_reader(
        [values, &read_bytes](int64_t first, int64_t count, std::byte* destination) {
          std::copy_n(reinterpret_cast<const std::byte*>(values->data() + first), count * sizeof(float),
                      destination);
          read_bytes += count * 4;
        });
  }
}

TEST_F(ShardEviction, ShardOfAWeightThatIsReadInPlaceIsNeitherLoadedAtStartNorWritten) {
  if (trial_device != Device{}) GTEST_SKIP() << "the simulated device is slow at this size";
  for (const bool has_fixed_store : {false, true}) {
    manual_seed(1);
    Stack model(kBlockCount, kWidth);
    model.to(trial_device);
    model.requires_grad_(false);
    const Tensor input = sample({2, kWidth}, group.rank()).requires_grad_();
    const auto compute_gradient = [&] { return grad({mean(square(model(input)))}, {input})[0]; };
    const Tensor expected = compute_gradient();

    std::atomic<int64_t> read_bytes = 0;
    read_in_place(model, read_bytes);
    dist::fully_shard<Block>(model, group, {.store = has_fixed_store ? store : nullptr});
    EXPECT_EQ(live(MemoryCategory::parameters), 0);
    EXPECT_LT(read_bytes, kBlockCount * block_bytes(kWidth) / 16);  // The ranks compare samples.

    const MemoryBudget budget(6 * kMiB, {trial_device, store});
    for (int step = 0; step < 2; ++step) EXPECT_TRUE(same_bits(compute_gradient(), expected));
    EXPECT_GT(read_bytes, kBlockCount * block_bytes(kWidth) / group.size());
    EXPECT_EQ(store->stats().written.bytes, 0);
  }
}

TEST_F(ShardEviction, TensorParallelPartitionOfAWeightThatIsReadInPlaceStaysInItsFile) {
  const auto make_split_block = [&](const std::function<void(Block&)>& prepare) {
    manual_seed(1);
    Block block(3 * int64_t{group.size()});
    block.to(trial_device);
    prepare(block);
    dist::tensor_parallel({&block.up}, block.down, group, "block");
    return block;
  };
  std::atomic<int64_t> read_bytes = 0;
  const Block actual = make_split_block([&](Block& block) { read_in_place(block, read_bytes); });
  EXPECT_EQ(read_bytes, 0);
  const nn::StateDict expected = make_split_block([](Block& /*block*/) {}).state_dict();
  for (const auto& [name, value] : actual.state_dict())
    EXPECT_TRUE(same_bits(value, expected.at(name))) << name;
}

TEST_F(ShardEviction, RanksThatReadDifferentFilesTakeTheWeightsOfRankZero) {
  manual_seed(0);
  const Tensor expected = nn::Linear(5, 3).weight.value();
  for (const int stage : {0, 3}) {
    manual_seed(group.rank());
    nn::Linear model(5, 3);
    model.to(trial_device);
    std::atomic<int64_t> read_bytes = 0;
    read_in_place(model, read_bytes);
    dist::fully_shard(model, group, {.stage = stage});
    EXPECT_TRUE(same_bits(model.weight.value().to(Device{}), expected));
  }
}

}  // namespace
}  // namespace cairn::test
