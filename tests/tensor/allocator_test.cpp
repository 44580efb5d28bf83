#include "cairn/tensor/memory/allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <set>

#include "cairn/autograd/ops.h"
#include "cairn/tensor/detail/backend.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr MemoryCategory kActivations = MemoryCategory::activations;

/// A device with `capacity` bytes. Its addresses are real, so that sanitizers can mark them, but never touched.
class FakePages final : public Pages {
 public:
  FakePages(std::set<const std::byte*>& committed, int64_t capacity)
      : committed_(committed), capacity_(capacity) {}

  std::byte* reserve(int64_t bytes) override {
    if (bytes > 512 * kMiB) return nullptr;
    void* range = mmap(nullptr, bytes + kSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return static_cast<std::byte*>(range) + (kSize - reinterpret_cast<uintptr_t>(range) % kSize);
  }
  bool commit(std::byte* page) override {
    if (std::ssize(committed_) * kSize >= capacity_) return false;
    EXPECT_TRUE(committed_.insert(page).second);
    return true;
  }
  void decommit(std::byte* page) override { EXPECT_EQ(committed_.erase(page), 1); }

 private:
  std::set<const std::byte*>& committed_;
  int64_t capacity_;
};

class Allocation : public testing::Test {
 protected:
  Allocator make_allocator(int64_t bytes) { return Allocator(std::make_unique<FakePages>(committed, bytes)); }
  bool is_committed(const std::byte* address) const {
    return committed.contains(address - reinterpret_cast<uintptr_t>(address) % Pages::kSize);
  }

  std::set<const std::byte*> committed;
};

struct NullReclaimer : Reclaimer {
  bool reclaim(bool /*urgent*/) override { return false; }
};

TEST_F(Allocation, StepsThatSpanRangesReuseTheSamePages) {
  Allocator allocator = make_allocator(INT64_MAX);  // Its ranges have 256 MiB.
  for (int step = 0; step < 4; ++step) {
    std::vector<Allocator::Block*> blocks(30);
    for (Allocator::Block*& block : blocks) block = allocator.allocate(10 * kMiB, kActivations);
    if (step == 0) allocator.allocate(20 * kMiB, MemoryCategory::optimizer);  // It stays, in the second range.
    for (Allocator::Block* block : blocks) allocator.free(block);
  }
  EXPECT_LE(allocator.stats().reserved.peak, 324 * kMiB);
}

TEST_F(Allocation, BlocksNeverOverlapAndEveryByteIsCounted) {
  Allocator allocator = make_allocator(INT64_MAX);
  std::mt19937 random(1);
  std::map<const std::byte*, Allocator::Block*> live;
  MemoryStats model;
  const auto count = [&](const Allocator::Block* block, int sign) {
    for (ByteCount* bytes : {&model.total, &model[block->category]}) {
      bytes->live += sign * block->requested;
      bytes->peak = std::max(bytes->peak, bytes->live);
    }
  };
  for (int step = 0; step < 20'000; ++step) {
    const auto category = static_cast<MemoryCategory>(random() % kMemoryCategories);
    if (random() % 300 >= live.size()) {
      const int64_t limit = int64_t{1} << (random() % 25);
      const int64_t bytes = static_cast<int64_t>(random()) % limit;
      Allocator::Block* block = allocator.allocate(bytes, category);
      const auto [at, inserted] = live.emplace(block->data, block);
      ASSERT_TRUE(inserted && block->requested == bytes);
      ASSERT_EQ(reinterpret_cast<uintptr_t>(block->data) % Allocator::kAlignment, 0);
      ASSERT_TRUE(std::next(at) == live.end() || block->data + bytes <= std::next(at)->first);
      ASSERT_TRUE(at == live.begin() || std::prev(at)->first + std::prev(at)->second->requested <= block->data);
      count(block, 1);
    } else {
      const auto at = std::next(live.begin(), static_cast<int64_t>(random() % live.size()));
      Allocator::Block* block = at->second;
      ASSERT_TRUE(is_committed(block->data) && is_committed(block->data + block->size - 1));
      count(block, -1);
      if (random() % 8 == 0) {
        allocator.recategorize(block, category);
        count(block, 1);
      } else {
        allocator.free(block);
        live.erase(at);
      }
    }
    if (step % 500 == 0) allocator.trim();

    const MemoryStats stats = allocator.stats();
    ASSERT_EQ(stats.reserved.live, std::ssize(committed) * Pages::kSize);
    ASSERT_TRUE(stats.total.live == model.total.live && stats.total.peak == model.total.peak);
    ASSERT_TRUE(stats[category].live == model[category].live && stats[category].peak == model[category].peak);
  }
  for (const auto& [address, block] : live) allocator.free(block);
  allocator.trim();
  allocator.reset_peaks();
  EXPECT_TRUE(committed.empty());
  EXPECT_EQ(allocator.stats().total.peak, 0);
  EXPECT_EQ(allocator.stats().reserved.peak, 0);
}

TEST_F(Allocation, FreedNeighboursMergeAndAreReused) {
  Allocator allocator = make_allocator(INT64_MAX);
  std::array<Allocator::Block*, 4> blocks{};
  for (Allocator::Block*& block : blocks) block = allocator.allocate(3 * kMiB, kActivations);
  const std::byte* first = blocks[0]->data;
  for (const int i : {0, 2, 1}) allocator.free(blocks[i]);
  EXPECT_EQ(allocator.allocate(9 * kMiB, MemoryCategory::gradients)->data, first);
  EXPECT_EQ(allocator.stats().reserved.peak, 12 * kMiB);
}

TEST_F(Allocation, ReleasesItsCacheBeforeItFails) {
  Allocator allocator = make_allocator(32 * kMiB);
  Allocator::Block* hole = allocator.allocate(16 * kMiB, kActivations);
  allocator.allocate(4 * kMiB, kActivations);
  allocator.free(hole);
  EXPECT_EQ(allocator.allocate(28 * kMiB, kActivations)->requested, 28 * kMiB);
}

TEST_F(Allocation, AFailureReportsTheLiveBytesAndReservesNothing) {
  Allocator allocator = make_allocator(32 * kMiB);
  allocator.allocate(20 * kMiB, MemoryCategory::parameters);
  EXPECT_THROW(allocator.allocate(1024 * kMiB, kActivations), OutOfMemory);
  EXPECT_TRUE(throws([&] { allocator.allocate(13 * kMiB, kActivations); },
                     "cannot allocate 13.0 MiB of activations; in use: parameters 20.0 MiB, gradients 0 B"));
  EXPECT_EQ(allocator.stats().reserved.live, 20 * kMiB);
  EXPECT_EQ(allocator.allocate(12 * kMiB, kActivations)->requested, 12 * kMiB);
}

TEST(Memory, UnderALimitHolesAreDecommittedAndLiveDataIsPreserved) {
  NullReclaimer reclaimer;
  for (const int64_t limit : {24 * kMiB, 96 * kMiB}) {  // On fine pages, and on huge ones.
    Allocator& allocator = backend({}).allocator();
    allocator.set_limit(limit, reclaimer);
    reset_peak_memory();
    std::mt19937 random(2);
    std::array<Tensor, 6> tensors;
    for (int step = 0; step < 200; ++step) {
      Tensor& slot = tensors[random() % tensors.size()];
      EXPECT_TRUE(!slot.defined() || (min(slot).item() == slot.numel() && max(slot).item() == slot.numel()));
      slot = {};
      const int64_t count = 1 + static_cast<int64_t>(random()) % (limit / 40);
      slot = full({count}, count, {DType::f32});
    }
    EXPECT_LE(memory_stats().reserved.peak, limit);
    allocator.clear_limit();
  }
}

TEST_F(Allocation, ARejectionNeverNamesTheLimitItself) {
  NullReclaimer reclaimer;
  Allocator allocator = make_allocator(INT64_MAX);
  allocator.allocate(4 * kMiB, MemoryCategory::activations);
  try {
    allocator.set_limit(5 * kMiB - 4096, reclaimer);  // A fifth of a small limit is margin.
    FAIL();
  } catch (const OutOfMemory& error) {
    EXPECT_NE(std::string(error.what()).find("of 5.0 MiB cannot be met, as at least 4.0 KiB more is needed"),
              std::string::npos);
  }
}

TEST_F(Allocation, UnderALimitWeightsMadeAmongActivationsStrandNoPages) {
  NullReclaimer reclaimer;
  Allocator allocator = make_allocator(INT64_MAX);
  allocator.set_limit(256 * kMiB, reclaimer);
  std::vector<Allocator::Block*> temporaries;
  for (int layer = 0; layer < 16; ++layer) {
    allocator.allocate(kMiB / 2, layer % 2 == 0 ? MemoryCategory::parameters : MemoryCategory::optimizer);
    temporaries.push_back(allocator.allocate(5 * kMiB, MemoryCategory::activations));
  }
  for (Allocator::Block* block : temporaries) allocator.free(block);
  allocator.trim();
  EXPECT_EQ(allocator.stats().reserved.live, 8 * kMiB);
}

TEST(Memory, ATensorLargerThanTheMachineIsRejected) {
  for (const int bits : {42, 55}) EXPECT_THROW(Array::empty({int64_t{1} << bits}, DType::f32), OutOfMemory);
}

int64_t read_resident_bytes() {
  int64_t pages = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

TEST(Memory, TheCountersAgreeWithTheProcess) {
  constexpr int64_t kBytes = 128 * kMiB;
  constexpr int64_t kSlack = kBytes / 8 + 8 * kMiB;  // AddressSanitizer's shadow is an eighth.
  ones({kMiB});                                      // Starts the threads.
  empty_cache();
  const MemoryStats before = memory_stats();
  const int64_t resident = read_resident_bytes();
  for (const int64_t parts : {1, 16, 5}) {  // Other sizes reuse the same memory.
    Tensors tensors;
    for (int64_t i = 0; i < parts; ++i) tensors.push_back(ones({kBytes / 4 / parts}));
    EXPECT_EQ(memory_stats().total.live - before.total.live, kBytes / 4 / parts * 4 * parts);
    EXPECT_NEAR(memory_stats().reserved.live - before.reserved.live, kBytes, 4 * kMiB);
    EXPECT_NEAR(read_resident_bytes() - resident, kBytes, kSlack);
  }
  empty_cache();
  EXPECT_EQ(memory_stats().reserved.live, before.reserved.live);
  EXPECT_NEAR(read_resident_bytes(), resident, kSlack);
}

/// Returns the number of blocks that fit in `limit`, after every other one of them was freed to fragment it.
int64_t count_blocks_after_fragmentation(int64_t limit) {
  NullReclaimer reclaimer;
  Allocator& allocator = backend({}).allocator();
  empty_cache();
  const int64_t resident = read_resident_bytes();
  allocator.set_limit(limit, reclaimer);
  reset_peak_memory();
  Tensors tensors;
  const auto fill_limit = [&](int64_t count) {
    while (allocator.available_bytes() >= count * 4) tensors.push_back(full({count}, count, {DType::f32}));
    EXPECT_THROW(zeros({count}), OutOfMemory);
  };
  fill_limit(kMiB / 8);
  for (size_t i = 0; i < tensors.size(); i += 2) tensors[i] = {};
  fill_limit(kMiB / 4);  // None of these fits in a hole, and no hole contains a huge page.
  EXPECT_LE(memory_stats().reserved.peak, limit);
#ifndef __SANITIZE_ADDRESS__
  EXPECT_LE(read_resident_bytes() - resident, limit + 4 * kMiB);
#endif
  allocator.clear_limit();
  std::erase_if(tensors, [](const Tensor& x) { return !x.defined(); });
  for (const Tensor& x : tensors) EXPECT_TRUE(min(x).item() == x.numel() && max(x).item() == x.numel());
  return std::ssize(tensors);
}

TEST(Memory, FragmentationNeverMakesALargerLimitFail) {
  empty_cache();
  const int64_t reserved = memory_stats().reserved.live;
  int64_t previous_count = 0;
  for (const int64_t limit : {31, 32, 34, 36, 96}) {  // Huge pages start at 32 MiB.
    const int64_t count = count_blocks_after_fragmentation(limit * kMiB);
    EXPECT_GT(count, previous_count);
    EXPECT_GE(count, limit * 3 / 2 - limit / 16 - 2);  // Half of the bytes in each size.
    previous_count = count;
  }
  empty_cache();
  EXPECT_EQ(memory_stats().reserved.live, reserved);
}

TEST(Memory, FormatBytesUsesBinaryUnits) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1536), "1.5 KiB");
  EXPECT_EQ(format_bytes(5120 * kMiB), "5.0 GiB");
}

}  // namespace
}  // namespace cairn::test
