// The store by itself, and what happens when its disk lets it down.
#include <fcntl.h>

#include <random>

#include "cairn/tensor/file.h"
#include "tests/offload/harness.h"
#include "tests/support/full_disk.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;

using Store = Routed;
INSTANTIATE_TEST_SUITE_P(Routes, Store, all_routes(), testing::PrintToStringParamName());

Tensor as_tensor(const std::shared_ptr<Storage>& storage) {
  return Tensor(Array(storage, Layout::contiguous({storage->count()})));
}

/// A copy whose original is gone once it is written, and the values that it must give back.
struct Item {
  Item(OffloadStore& store, int64_t bytes, Device device)
      : values(randint(0, 256, {bytes}).to(DType::u8)),
        copy(store.write(values.array().to(device).copy(DType::u8).storage())) {}
  testing::AssertionResult is_restored() const { return same_bits(as_tensor(copy->fetch()), values); }

  Tensor values;
  std::shared_ptr<OffloadedCopy> copy;
};

TEST_P(Store, EverySizeIsRestored) {
  for (const int64_t slots : {1, 3}) {
    store = open(slots, 16 << 10);
    for (const int64_t bytes : {0, 1, 4095, 4096, 4097, 16384, 16385, 49152, 100'001, 1 << 19, (1 << 19) + 7}) {
      const Item item(*store, bytes, device);
      item.copy->wait_written();
      EXPECT_TRUE(item.copy->written());
      EXPECT_TRUE(item.is_restored()) << bytes;
      EXPECT_TRUE(item.is_restored()) << bytes;
    }
    store->synchronize();
    EXPECT_EQ(store->stats().read.bytes, 2 * store->stats().written.bytes);
    EXPECT_GT(store->stats().read.seconds, 0);
    EXPECT_EQ(sim::pinned_bytes(), device == sim::kDevice && GetParam().to_disk ? slots * (16 << 10) : 0);
  }
}

TEST_P(Store, MemoryIsAllocatedAndFreedOnlyOnRequest) {
  const auto copy = store->write(randn({kTensor / 4}, {.device = device}).array().storage());
  EXPECT_EQ(activations(), kTensor);
  EXPECT_EQ(store->bytes_in_flight(), kTensor);
  EXPECT_EQ(settled_activations(), 0);
  copy->prefetch();
  copy->prefetch();
  EXPECT_TRUE(copy->is_prefetched());
  EXPECT_EQ(activations(), kTensor);
  copy->cancel_prefetch();
  EXPECT_EQ(activations(), 0);
  copy->prefetch();
  EXPECT_EQ(copy->fetch().use_count(), 1);
  EXPECT_FALSE(copy->is_prefetched());
  EXPECT_EQ(activations(), 0);
}

TEST_P(Store, AnyOrderOfCallsKeepsTheData) {
  std::mt19937 random(7);
  std::vector<std::optional<Item>> items(10);
  for (int i = 0; i < 300; ++i) {
    std::optional<Item>& item = items[random() % items.size()];
    const uint32_t action = random() % 6;
    if (!item || action == 0) {
      item.emplace(*store, random() % 300'000, device);
    } else if (action == 1) {
      item->copy->prefetch();
    } else if (action == 2) {
      item->copy->cancel_prefetch();
    } else if (action == 3) {
      store->collect();
    } else {
      ASSERT_TRUE(item->is_restored()) << i;
    }
  }
}

/// The only way to the store's file, which has no name: this process's own descriptor for it.
fs::path open_file_in(const fs::path& directory) {
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    if (fs::read_symlink(entry, ignored).parent_path() == fs::canonical(directory)) return entry;
  }
  fail("no file is open in {}", directory.string());
}

using Disk = Routed;
INSTANTIATE_TEST_SUITE_P(Routes, Disk, all_routes(/*disk_only=*/true), testing::PrintToStringParamName());

TEST_P(Disk, TheFileDoesNotGrowOverSteps) {
  const Parameter x = input();
  for (int step = 0; step < 6; ++step) {
    const Offload offload(store, {.min_bytes = 0});
    const Tensor loss = sum(chain(x.read().slice(0, 0, kTensor / 4 - 3000 * step), 9));
    store->drain();
    loss.backward();
    EXPECT_EQ(fs::file_size(open_file_in(directory.path())), 8 * kTensor);
  }
}

TEST(OffloadDirectory, BypassesThePageCacheIfItCan) {
  const TempDir directory;
  const File probe(directory / "probe", O_RDWR | O_CREAT);
  fs::remove(probe.path());
  const bool can = fcntl(probe.descriptor(), F_SETFL, O_DIRECT) == 0;
  const auto store = OffloadStore::open({.directory = directory / "store"});
  const int descriptor = std::stoi(open_file_in(directory / "store").filename());
  EXPECT_EQ((fcntl(descriptor, F_GETFL) & O_DIRECT) != 0, can);
}

TEST_P(Disk, FullDiskIsAnErrorThatLosesNothing) {
  const std::string message = directory.path().string() + ": cannot write";
  const Parameter x = input();
  const Tensor expected = grad({sum(chain(x, 8))}, {x})[0];
  {
    const FullDisk full(2 * kTensor);
    std::signal(SIGXFSZ, SIG_DFL);  // The store must survive by itself.
    {
      const Offload offload(store, {.in_flight_bytes = 0});
      EXPECT_TRUE(throws([&] { chain(x, 8); }, message));
    }
    const Item fits(*store, kTensor, device), fails(*store, 2 * kTensor, device);
    EXPECT_TRUE(throws([&] { store->drain(); }, message));
    EXPECT_TRUE(throws([&] { fails.copy->wait_written(); }, message));
    EXPECT_FALSE(fails.copy->written());
    EXPECT_EQ(store->bytes_in_flight(), 0);
    EXPECT_TRUE(fits.is_restored());
    EXPECT_TRUE(fails.is_restored());
  }
  const Offload offload(store, {.in_flight_bytes = 0});
  EXPECT_TRUE(same_bits(grad({sum(chain(x, 8))}, {x})[0], expected));
}

TEST_P(Disk, TruncatedFileIsAnErrorAndNeverZeros) {
  const std::string message = directory.path().string() + ": the file is truncated";
  const Parameter x = input();
  const Offload offload(store);
  const Tensor loss = sum(chain(x, 5));
  store->drain();
  fs::resize_file(open_file_in(directory.path()), kTensor + 8192);
  // This write would lie beyond the cut, and so make the file long enough again.
  EXPECT_TRUE(throws([&] { Item(*store, kTensor, device).copy->wait_written(); }, message));
  EXPECT_TRUE(throws([&] { loss.backward(); }, message));
  EXPECT_FALSE(x.grad().defined());
}

TEST(DiskDeathTest, NoFileIsLeftAfterAKill) {
  // The child starts afresh, since threads do not survive a fork, and learns of the directory from the parent.
  testing::FLAGS_gtest_death_test_style = "threadsafe";
  std::optional<TempDir> directory;
  if (std::getenv("CAIRN_TEST_DIRECTORY") == nullptr)
    setenv("CAIRN_TEST_DIRECTORY", directory.emplace().path().c_str(), 1);
  const fs::path path = fs::path(std::getenv("CAIRN_TEST_DIRECTORY")) / "new" / "directory";
  const auto offload_and_die = [&] {
    const auto store = OffloadStore::open({.directory = path});
    const Offload offload(store);
    const Tensor y = chain(Attempt({}, nullptr).input(), 5);
    store->drain();
    if (store->stats().written.bytes == 4 * kTensor) raise(SIGKILL);
  };
  EXPECT_EXIT(offload_and_die(), testing::KilledBySignal(SIGKILL), "");
  unsetenv("CAIRN_TEST_DIRECTORY");
  EXPECT_TRUE(fs::is_empty(path));
}

TEST(OffloadDirectory, MustBeADirectory) {
  const TempDir directory;
  write_file(directory / "file", "text");
  EXPECT_TRUE(
      throws([&] { OffloadStore::open({.directory = directory / "file"}); }, (directory / "file").string()));
  EXPECT_EQ(read_file(directory / "file", 100), "text");
}

}  // namespace
}  // namespace cairn::test
