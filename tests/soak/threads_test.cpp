// Two threads train two models at once. The `thread` preset runs this under ThreadSanitizer.
#include <future>

#include "cairn/autograd/ops/factories.h"
#include "cairn/tensor/file.h"
#include "tests/soak/job.h"
#include "tests/support/device.h"

namespace cairn::test {
namespace {

using Losses = std::vector<double>;

template <class Work>
auto run_on_thread(const Work& work) {
  return std::async(std::launch::async, [work, threads = num_threads()] {
    set_num_threads(threads);
    return work();
  });
}

/// Trains, saves, and continues in another model that is loaded from that save.
Losses train(MemoryMode mode, uint64_t seed, Device device) {
  const TempDir dir;
  Losses losses;
  for (const bool resumes : {false, true}) {
    Job job(mode, resumes ? 0 : seed, device);
    if (resumes) job.state().load(dir.path());
    for (const int64_t length : {32, 20, 32}) losses.push_back(job.step(length));
    job.state().save(dir.path());
    EXPECT_TRUE(job.has_saved_memory()) << mode;
  }
  return losses;
}

void expect_independent(MemoryMode mode, Device device, MemoryMode other_mode, Device other_device) {
  const Losses expected = train(mode, 1, device), other_expected = train(other_mode, 2, other_device);
  EXPECT_NE(expected, other_expected);
  auto other = run_on_thread([&] { return train(other_mode, 2, other_device); });
  EXPECT_EQ(train(mode, 1, device), expected) << mode;
  EXPECT_EQ(other.get(), other_expected) << other_mode;
}

TEST(TwoThreads, TrainIndependently) {
  const Device device = test_device();
  for (const MemoryMode mode : {MemoryMode::baseline, MemoryMode::checkpoint, MemoryMode::autocast,
                                MemoryMode::offload, MemoryMode::streamed})
    expect_independent(mode, device, mode, device);
  expect_independent(MemoryMode::autocast, device, MemoryMode::offload, device);
}

TEST(TwoThreads, ShareAnAccelerator) {
  const Device device = test_device(parse_device("sim"));
  expect_independent(MemoryMode::offload, device, MemoryMode::checkpoint, device);
}

TEST(TwoThreads, HaveABudgetEachOnTwoDevices) {
  // The second thread takes a little of the first's budget, for its tokens and its saves.
  const Device device = parse_device("sim");
  const Losses expected = train(MemoryMode::baseline, 1, {}),
               other_expected = train(MemoryMode::baseline, 2, device);
  auto other = run_on_thread([&] { return train(MemoryMode::budget, 2, device); });
  const MemoryBudget budget("64MiB");
  EXPECT_EQ(train(MemoryMode::baseline, 1, {}), expected);
  EXPECT_EQ(other.get(), other_expected);
}

TEST(TwoThreads, ABudgetOfAnotherThreadIsNamedInErrors) {
  const MemoryBudget budget("64MiB");
  run_on_thread([] {
    EXPECT_TRUE(throws([] { const MemoryBudget second("1GiB"); }, "of 64.0 MiB; another thread made that"));
    EXPECT_TRUE(throws([] { zeros({32 << 20}); }, "another thread made that budget"));
  }).get();
  EXPECT_THROW(zeros({32 << 20}), OutOfMemory);  // The limit still applies.
}

TEST(TwoThreads, ShareTheDefaultGeneratorUntilTheySeedOrResume) {
  const TempDir dir;
  manual_seed(3);
  const Tensor first = randn({4}), second = randn({4});
  manual_seed(3);
  EXPECT_TRUE(same_bits(run_on_thread([] { return randn({4}); }).get(), first));
  optim::TrainingState().save(dir.path());
  EXPECT_TRUE(same_bits(randn({4}), second));

  const RandomKey before = default_generator().state();
  const auto seeded = [] {
    manual_seed(3);
    return randn({4});
  };
  const auto resumed = [&] {
    optim::TrainingState().load(dir.path());
    return randn({4});
  };
  EXPECT_TRUE(same_bits(run_on_thread(seeded).get(), first));
  EXPECT_TRUE(same_bits(run_on_thread(resumed).get(), second));
  EXPECT_EQ(default_generator().state(), before);
}

TEST(TwoThreads, WritersOfOneFileRemoveOnlyWhatAKilledOneLeft) {
  const TempDir dir;
  write_file(dir / "file.cairn-partial-0000000000000000", "abandoned");
  const auto write = [&](char character) {
    for (int i = 0; i < 30; ++i) {
      write_file(dir / "file", std::string(5000, character));
      const std::string found = read_file(dir / "file", 5000);
      EXPECT_EQ(found, std::string(5000, found.at(0)));
    }
  };
  auto other = run_on_thread([&] { write('a'); });
  write('b');
  other.get();
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(dir.path()), {}), 1);
}

}  // namespace
}  // namespace cairn::test
