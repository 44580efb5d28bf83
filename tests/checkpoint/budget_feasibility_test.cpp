// Which budgets are feasible, how to measure one, and what the records of a graph count for.
#include <malloc.h>
#include <unistd.h>

#include <fstream>

#include "cairn/autograd/detail/packed_saved.h"
#include "cairn/tensor/memory/detail/record_bytes.h"
#include "tests/checkpoint/budget_jobs.h"

namespace cairn::test {
namespace {

using JobFactory = std::function<Job()>;

std::optional<TrainResult> try_train(const JobFactory& make, int64_t bytes, const BudgetOptions& options = {}) {
  try {
    return train(make, bytes, options);
  } catch (const OutOfMemory&) {
    return std::nullopt;
  }
}

int64_t measure_from(int64_t bytes, const JobFactory& make, const BudgetOptions& options = {}) {
  const MemoryBudget budget(bytes, options);
  return budget.measure_required_bytes([&] { run_job(make()); });
}

Job make_penalty_job() {
  const auto model = std::make_shared<Stack>(8, 32);
  return {model->parameters(), [=](int /*step*/) {
            const Tensor x = randn({128, 32}).requires_grad_();
            return mean(square(grad({sum((*model)(x))}, {x}, {.create_graph = true})[0]));
          }};
}

TEST(BudgetFeasibility, AMeasuredBudgetWorksAndIsWithinAQuarterOfTheMinimum) {
  for (const JobFactory& make : {JobFactory([] { return make_residual_job(48); }),
                                 JobFactory([] { return make_u_net_job(1); }), JobFactory(make_penalty_job)}) {
    const int64_t required = measure_from(16 << 10, make);
    const TrainResult baseline = train(make), result = train(make, required);
    EXPECT_LE(result.reserved, required);
    EXPECT_LT(required, baseline.reserved);
    EXPECT_FALSE(try_train(make, required * 4 / 5));
  }
}

TEST(BudgetFeasibility, MeasuringAStepThatFitsReturnsTheLimitAndEvictsNothing) {
  const MemoryBudget budget(64 * kMiB);
  int run_count = 0;
  const auto step = [&] {
    ++run_count;
    run_job(make_residual_job(16));
  };
  EXPECT_EQ(budget.measure_required_bytes(step), 64 * kMiB);
  EXPECT_EQ(run_count, 1);
  EXPECT_EQ(budget.stats().planning_steps, 0);
}

TEST(BudgetFeasibility, MeasuringRestoresTheLimitAndRespectsItsMaximum) {
  const MemoryBudget budget(kMiB);
  const auto allocate = [] { zeros({2 * kMiB}); };
  EXPECT_GT(budget.measure_required_bytes(allocate), 8 * kMiB);
  EXPECT_THROW(allocate(), OutOfMemory);
  EXPECT_THROW(budget.measure_required_bytes(allocate, 8 * kMiB), OutOfMemory);
  EXPECT_EQ(budget.measure_required_bytes(allocate, 9 * kMiB), 9 * kMiB);
  EXPECT_TRUE(throws(allocate, "budget of 1.0 MiB"));
}

TEST(BudgetFeasibility, TheMinimumBudgetOfADeepModelDoesNotThrash) {
  const JobFactory make = [] {
    Job job = make_residual_job(500, 64);
    job.steps = 1;
    return job;
  };
  std::optional<TrainResult> result;
  int64_t bytes = measure_from(16 << 10, make) * 4 / 5;
  while (!(result = try_train(make, bytes))) bytes += 4 << 10;
  EXPECT_LT(result->replayed_passes, 16);
}

TEST(BudgetFeasibility, EveryBudgetAboveTheMinimumWorksAcrossTheSwitchToHugePages) {
  // Its tensors straddle huge pages, and those that backward retains are spread among the others.
  const JobFactory make = [] {
    const Parameter w(ones({1}));
    return Job{{w},
               [=](int /*step*/) {
                 Tensor loss = zeros({});
                 for (int i = 0; i < 40; ++i) {
                   const Tensor data = tensor(std::vector(150'000, 0.5F), {150'000});
                   loss += mean(abs(abs(data * w).expand({3, 150'000})));
                 }
                 return loss;
               },
               1};
  };
  for (const int64_t mebibytes : {31, 32, 34, 36, 37}) {
    const std::optional<TrainResult> result = try_train(make, mebibytes * kMiB);
    ASSERT_TRUE(result) << mebibytes;
    EXPECT_LE(result->reserved, mebibytes * kMiB);
  }
}

TEST(GraphRecords, PackedLayoutsRoundTrip) {
  for (const Layout& layout :
       {Layout{}, Layout{{0, 127, 128}, {1, 0, -1}, 16'384},
        Layout{Dims::filled(kMaxRank, int64_t{1} << 40), Dims::filled(kMaxRank, INT64_MAX), INT64_MIN}})
    EXPECT_TRUE(PackedSaved(nullptr, layout).get_layout() == layout);
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // They replace malloc.

int64_t read_heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

int64_t read_resident_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

struct RecordUsage {
  int64_t counted = 0, heap = 0, resident = 0;
};

/// The growth up to the start of the backward pass of a recurrent net with 4 ops a step.
RecordUsage measure_recurrent_net(int64_t step_count, int64_t batch_size) {
  empty_cache();
  malloc_trim(0);
  const int64_t counted = RecordBytes::get_total(), heap = read_heap_bytes(), resident = read_resident_bytes();
  const Parameter w = make_matrix(8, 8), u = make_matrix(8, 8);
  const Tensor x = randn({batch_size, 8});
  Tensor h = x;
  for (int64_t i = 0; i < step_count; ++i) h = tanh(linear(h, w) + linear(x, u));
  RecordUsage usage;
  Tensor loss = sum(h);
  loss.register_hook([&](const Tensor& /*gradient*/) {
    usage = {RecordBytes::get_total() - counted, read_heap_bytes() - heap, read_resident_bytes() - resident};
    return Tensor();
  });
  loss.backward();
  usage.resident = std::max(usage.resident, read_resident_bytes() - resident);
  return usage;
}

TEST(GraphRecords, AreSmallAndAreCountedWithinAQuarter) {
  constexpr int64_t kOpCount = 8000;
  const RecordUsage baseline = measure_recurrent_net(kOpCount / 4, 128);
  const MemoryBudget budget("4MiB");
  const RecordUsage limited = measure_recurrent_net(kOpCount / 4, 128);
  for (const RecordUsage& usage : {baseline, limited})
    EXPECT_LE(std::abs(usage.counted - usage.heap), usage.heap / 4);
  EXPECT_LT(baseline.heap / kOpCount, 1000);
  EXPECT_LT(limited.heap / kOpCount, 1900);
}

TEST(GraphRecords, CountTowardTheBudgetOfALongRecurrentNet) {
  // Its results are smaller than the records that could replay them.
  constexpr int64_t kStepCount = 50'000, kBatchSize = 4;
  const RecordUsage baseline = measure_recurrent_net(kStepCount, kBatchSize);
  {
    const MemoryBudget budget("32MiB");
    EXPECT_TRUE(throws([] { measure_recurrent_net(kStepCount, kBatchSize); }, "graph records"));
    measure_recurrent_net(100, 1024);  // The charge is lifted.
  }
  const MemoryBudget budget("192MiB");
  const RecordUsage limited = measure_recurrent_net(kStepCount, kBatchSize);
  EXPECT_LT(limited.resident, (192 + 32) * kMiB);
  EXPECT_LT(limited.heap, baseline.heap + 16 * kMiB);
}

TEST(GraphRecords, LeaveLessOfABudgetForTensors) {
  // The saved tensors alone would fit.
  const MemoryBudget budget("128MiB");
  EXPECT_LT(measure_recurrent_net(12'000, 256).resident, (128 + 32) * kMiB);
  EXPECT_GT(budget.stats().replayed_ops, 0);
}

#endif

}  // namespace
}  // namespace cairn::test
