// The GPU kernels' index arithmetic, against plain division, at sizes that no memory here could hold.
#include <gtest/gtest.h>

#include <random>

#include "cairn/tensor/gpu/launcher.h"

namespace cairn::gpu {
namespace {

TEST(GpuGeometry, DivisorsAreExactOnBothSidesOf2To31) {
  std::mt19937_64 random(1);
  std::vector<int64_t> numbers{1, 3, 7, 768, 50257};
  for (int bits = 1; bits < 63; ++bits) {
    const int64_t power = int64_t{1} << bits;
    numbers.insert(numbers.end(),
                   {power - 1, power, power + 1, power + static_cast<int64_t>(random() % power)});
  }
  for (const int64_t value : numbers) {
    for (const int64_t number : numbers) {
      for (const int64_t n : {number, number / value * value, max_i64(number / value * value - 1, 0)}) {
        ASSERT_EQ(Divisor(value).divide(n).quotient, n / value) << n << " / " << value;
        ASSERT_EQ(Divisor(value).divide(n).remainder, n % value) << n << " % " << value;
      }
    }
  }
}

TEST(GpuGeometry, GridsAreWithinCudasLimitsForAnySize) {
  for (const int64_t size :
       {int64_t{1}, int64_t{33}, int64_t{257}, int64_t{1} << 31, int64_t{1} << 45, INT64_MAX}) {
    for (const int per_block : {1, kBlockThreads}) {
      const int64_t blocks = count_blocks(size, per_block);
      EXPECT_TRUE(blocks >= 1 && blocks <= kMaxBlocks && (blocks - 1) * per_block < size) << size;
    }
    const int threads = choose_thread_count(size);
    EXPECT_TRUE(threads % kWarp == 0 && threads >= min_i64(size, kMaxThreads) && threads <= kMaxThreads)
        << size;
  }
}

TEST(GpuGeometry, PacksPointAtTheElementsOfTheirPositions) {
  std::mt19937_64 random(2);
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  constexpr int64_t kBase = int64_t{1} << 60;  // Never dereferenced.
  int past_2_to_31 = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const Shape shape{pick({1, 3, 70001}), pick({1, 2, 40000}), pick({1, 5, 1024}), pick({1, 8, 13, 50257})};
    const Dims order = trial % 2 == 0 ? Dims{0, 1, 2, 3} : Dims{0, 3, 2, 1};  // Each is its own inverse.
    const Shape stored = Layout::contiguous(shape).permuted(order).shape;
    std::array<Strided, 2> arrays;
    arrays[0].strides = Layout::contiguous(stored).permuted(order).strides;
    arrays[1].strides = Layout::contiguous(shape).strides;
    for (int64_t& stride : arrays[1].strides) stride *= pick({1, 1, 1, 0, -1});
    for (Strided& array : arrays) array.data = std::bit_cast<std::byte*>(kBase);
    const Packs<float, 2> packs(make_rows<2>(shape, static_cast<Row>(trial % 3), arrays));
    past_2_to_31 += packs.size() > INT32_MAX ? 1 : 0;

    const auto last = packs[packs.size() - 1];
    EXPECT_EQ(last.position + last.count, shape.product());
    for (int sample = 0; sample < 20; ++sample) {
      const auto item = packs[static_cast<int64_t>(random() % packs.size())];
      for (int i = 0; i < 2; ++i) {
        int64_t expected = kBase, position = item.position + item.count - 1;
        for (int axis = 3; axis >= 0; position /= shape[axis--])
          expected += position % shape[axis] * arrays[i].strides[axis];
        ASSERT_EQ(std::bit_cast<int64_t>((item.runs[i] + (item.count - 1)).data), expected) << shape;
      }
    }
  }
  EXPECT_GT(past_2_to_31, 40);
}

TEST(GpuGeometry, PartitionsCoverARowOnceWithAlignedPacks) {
  for (const int64_t width : {1, 7, 8, 769, 50257}) {
    for (int64_t row = int64_t{1} << 33; row < (int64_t{1} << 33) + 8; ++row) {
      const int threads = choose_thread_count(count_packs<float>(width)),
                skew = compute_skew<float>(row, width);
      alignas(16) std::array<std::byte, 16> memory{};
      const RowPartition<float> partition(width, threads, skew,
                                          gpu::Run{&memory.at(size_t{2} * skew), 2, DType::bf16});
      int64_t aligned_count = 0;
      std::vector<int> visits(width);
      for (int thread = 0; thread < threads; ++thread) {
        partition(thread, [&](int64_t first, auto count) {
          aligned_count += std::is_same_v<decltype(count), AlignedPack> ? kLanes<float> : 0;
          EXPECT_TRUE(first == 0 || (row * width + first) % kLanes<float> == 0);
          for (int j = 0; j < count; ++j) ++visits.at(first + j);
        });
      }
      EXPECT_EQ(visits, std::vector(width, 1));
      EXPECT_LT(width - aligned_count, 2 * kLanes<float>);
    }
  }
}

TEST(GpuGeometry, AThreadPast2To32ReadsAndWritesItsOwnPack) {
  // Positions plus a row that is broadcast down [2^33, 2], into one row that is broadcast likewise.
  std::array<int64_t, 2> in{10, 20}, out{};
  const auto row = [](auto& values) {
    return Strided{reinterpret_cast<std::byte*>(&values), DType::i64, {0, 8}};
  };
  using Kernel = Map<int64_t, 2>;
  Kernel kernel{.code = Kernel::make_code(formula::id<formula::Add>(), formula::kValue),
                .packs = Packs<int64_t, 3>(
                    make_rows<3>({int64_t{1} << 33, 2}, Row::longest, {row(in), Strided{}, row(out)}))};
  kernel.operands[1].kind = Kernel::Kind::position;
  kernel(kernel.packs.size() - 1);
  EXPECT_EQ(out, (std::array{(int64_t{1} << 34) + 8, (int64_t{1} << 34) + 19}));
}

}  // namespace
}  // namespace cairn::gpu
