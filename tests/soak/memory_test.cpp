// Memory stays flat over many steps. CAIRN_STEPS sets their number.
#include <malloc.h>
#include <unistd.h>

#include <fstream>

#include "tests/soak/job.h"
#include "tests/support/device.h"

namespace cairn::test {
namespace {

struct Usage {
  int64_t tensors = 0, reserved = 0, heap = 0, resident = 0, descriptors = 0;
};

Usage measure_usage(Device device) {
  stream(device).synchronize();
  Usage now{memory_stats(device).total.live, memory_stats(device).reserved.live};
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // Their heaps quarantine freed blocks.
  const struct mallinfo2 heap = mallinfo2();
  now.heap = static_cast<int64_t>(heap.uordblks + heap.hblkhd);
  std::ifstream("/proc/self/statm") >> now.resident >> now.resident;
  now.resident *= sysconf(_SC_PAGESIZE);
#endif
  now.descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  return now;
}

int64_t step_count() {
  const char* text = std::getenv("CAIRN_STEPS");
  return text != nullptr ? std::stoll(text) : 120;
}

/// Compares the minimum usage in the last quarter of the steps with the maximum in the second. Transfers and
/// caches fluctuate, but a leak raises the minimum.
void expect_flat(Device device, const std::function<void(int64_t)>& step) {
  const int64_t steps = step_count();
  Usage early, late{INT64_MAX, INT64_MAX, INT64_MAX, INT64_MAX, INT64_MAX};
  for (int64_t i = 0; i < steps; ++i) {
    step(i);
    const Usage now = measure_usage(device);
    for (const auto kind :
         {&Usage::tensors, &Usage::reserved, &Usage::heap, &Usage::resident, &Usage::descriptors}) {
      if (4 * i / steps == 1) early.*kind = std::max(early.*kind, now.*kind);
      if (4 * i / steps == 3) late.*kind = std::min(late.*kind, now.*kind);
    }
  }
  EXPECT_LE(late.tensors, early.tensors);
  EXPECT_LE(late.reserved, early.reserved + (256 << 10));  // How far a disk lags can change at any step.
  EXPECT_LE(late.heap, early.heap + (16 << 10));           // Freed blocks in malloc's caches count as used.
  EXPECT_LE(late.resident, early.resident + (2 << 20));
  EXPECT_LE(late.descriptors, early.descriptors);
  fmt::print("{} steps: tensors {:+} B, reserved {:+} B, heap {:+} B, resident {:+} B of {}\n", steps,
             late.tensors - early.tensors, late.reserved - early.reserved, late.heap - early.heap,
             late.resident - early.resident, format_bytes(late.resident));
}

class FlatMemory : public testing::TestWithParam<MemoryMode> {};

TEST_P(FlatMemory, OverManySteps) {
  const Device device = test_device();
  Job job(GetParam(), 1, device);
  expect_flat(device, [&](int64_t /*step*/) { job.step(GetParam() == MemoryMode::budget ? 96 : 32); });
  EXPECT_TRUE(job.has_saved_memory());
}

INSTANTIATE_TEST_SUITE_P(, FlatMemory,
                         testing::Values(MemoryMode::baseline, MemoryMode::checkpoint, MemoryMode::autocast,
                                         MemoryMode::offload, MemoryMode::budget, MemoryMode::streamed,
                                         MemoryMode::sharded),
                         testing::PrintToStringParamName());

// The products are large enough for oneDNN, which compiles a kernel for each shape. 10,000 steps have more
// shapes than its cache or ours holds.
TEST(FlatMemoryAsLengthsVary, OverManySteps) {
  const Device device = test_device();
  const int64_t lengths = std::clamp<int64_t>(step_count() / 40, 1, 300);
  Job job(MemoryMode::baseline, 1, device);
  expect_flat(device, [&](int64_t step) { job.step(128 + step * 7 % lengths); });
}

}  // namespace
}  // namespace cairn::test
