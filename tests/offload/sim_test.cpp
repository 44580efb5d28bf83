// The simulated accelerator must punish the mistakes that a real one only sometimes does.
#include <cmath>

#include "cairn/tensor/detail/backend.h"
#include "tests/offload/harness.h"

namespace cairn::test {
namespace {

using sim::kDevice;

/// Reads a float on the copy stream, with no regard for the compute stream.
float peek(const std::byte* address) {
  float value = 0;
  Stream& copies = stream(kDevice, StreamRole::copy);
  backend(kDevice).transfer(&value, address, sizeof value, copies);
  copies.synchronize();
  return value;
}

TEST(Sim, HasOneNamedDevice) {
  EXPECT_EQ(parse_device("sim"), kDevice);
  EXPECT_EQ(parse_device(to_string(kDevice)), kDevice);
  EXPECT_TRUE(throws([] { parse_device("sim:2"); }, "sim:2 is not available"));
  EXPECT_TRUE(throws([] { ones({2}) + ones({2}, {.device = kDevice}); }, "different devices"));
}

TEST(Sim, AMissingWaitReadsPoison) {
  stream(kDevice).synchronize();  // What earlier tests freed is then poisoned already.
  std::optional<sim::Stall> stall(StreamRole::compute);
  const Tensor x = full({4}, 3.0, {.device = kDevice});
  const auto filled = stream(kDevice).record();
  EXPECT_FALSE(filled->done());
  EXPECT_TRUE(std::isnan(peek(x.array().bytes())));
  stream(kDevice, StreamRole::copy).wait(*filled);
  stall.reset();
  EXPECT_EQ(peek(x.array().bytes()), 3);
}

TEST(Sim, AnEarlyFreeReadsPoison) {
  Tensor x = full({4}, 3.0, {.device = kDevice});
  const std::byte* address = x.array().bytes();
  const Tensor y = x + 1;
  x = {};
  EXPECT_TRUE(same_bits(y, full({4}, 4.0)));
  EXPECT_TRUE(std::isnan(peek(address)));
}

TEST(Sim, QueuedKernelsOwnNothing) {
  const sim::Stall stall(StreamRole::compute);
  reset_peak_memory(kDevice);
  Tensor x = ones({1000}, {.device = kDevice});
  for (int i = 0; i < 5; ++i) x = std::move(x) * 2;
  x = {};
  EXPECT_EQ(memory_stats(kDevice).total.peak, 4000);
  EXPECT_EQ(memory_stats(kDevice).total.live, 0);
}

TEST(Sim, AKernelsErrorSurfacesAtTheNextSynchronisation) {
  const Tensor table = ones({3, 2}, {.device = kDevice});
  const Tensor rows = embedding(full({1}, 7, {.device = kDevice}), table);
  EXPECT_TRUE(throws([&] { sum(rows).item(); }, "index 7 is out of range"));
  EXPECT_EQ(sum(table).item(), 6);
}

TEST(Sim, AllocationsFailBeyondTheCapacity) {
  const sim::Configured small({.capacity = 8 << 20});
  const Array first = Array::empty({6 << 20}, DType::u8, kDevice);
  EXPECT_THROW(Array::empty({3 << 20}, DType::u8, kDevice), OutOfMemory);
  EXPECT_THROW(Array::empty({int64_t{1} << 40}, DType::u8, kDevice), OutOfMemory);
  EXPECT_EQ(Array::empty({2 << 20}, DType::u8, kDevice).nbytes(), 2 << 20);
}

}  // namespace
}  // namespace cairn::test
