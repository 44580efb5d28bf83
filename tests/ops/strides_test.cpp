// Seeded random shapes and strides, large enough for every way that the kernels walk memory, against scalar
// loops.
#include <algorithm>
#include <numeric>
#include <random>

#include "cairn/autograd/ops.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using Reals = std::vector<double>;

class Strides : public testing::Test {
 protected:
  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }

  Shape random_shape() {
    constexpr std::array<int64_t, 12> kSides{1, 2, 3, 7, 16, 17, 40, 64, 70, 256, 301, 1100};
    for (;;) {
      Shape shape;
      for (int64_t rank = 1 + below(4); rank > 0; --rank) shape.push_back(kSides.at(below(kSides.size())));
      if (shape.product() <= 60'000) return shape;
    }
  }

  /// Whole numbers below `bound`, with axes in any order, some of them broadcast, cropped or stepped.
  Tensor random_view(const Shape& shape, DType dtype, int64_t bound = 9) {
    Dims order = shape, kinds = shape, stored = shape;
    std::iota(order.begin(), order.end(), 0);
    if (below(2) == 0) std::shuffle(order.begin(), order.end(), random_);
    for (int axis = 0; axis < shape.size(); ++axis) {
      kinds[axis] = below(8);
      stored[axis] = kinds[axis] < 2    ? 1
                     : kinds[axis] == 2 ? shape[axis] + 3
                                        : shape[axis] * (kinds[axis] == 3 ? 2 : 1);
    }
    Tensor x = randint(0, bound, Layout::contiguous(stored).permuted(order).shape, {.generator = &generator_});
    x = x.to(dtype).permute(inverse_permutation(order));
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (kinds[axis] == 2) x = x.slice(axis, 3);
      if (kinds[axis] == 3) x = x.slice(axis, 1, Tensor::kEnd, 2);
    }
    return x.expand(shape);
  }

  DType random_dtype() { return static_cast<DType>(below(static_cast<int>(DType::f64) + 1)); }

  /// Reads one element at a time, with none of the strided kernels.
  static Reals elements(const Tensor& x) {
    const Array& array = x.array();
    const Reals stored = Tensor(array.view(Layout::contiguous({array.storage()->count()}))).to_vector<double>();
    Reals values(x.numel());
    const int64_t *sizes = x.shape().begin(), *strides = array.strides().begin();
    for (int64_t i = 0, count = x.numel(), rank = x.dim(), start = array.layout().offset; i < count; ++i) {
      int64_t offset = start;
      for (int64_t remaining = i, axis = rank - 1; axis >= 0; remaining /= sizes[axis--])
        offset += remaining % sizes[axis] * strides[axis];
      values[i] = stored[offset];
    }
    return values;
  }

  static std::string describe(const Tensor& x) {
    return fmt::format("{} {} by {}", x.dtype(), x.shape(), x.array().strides());
  }

  std::mt19937 random_{5};
  Generator generator_{5};
};

TEST_F(Strides, CopiesAndElementwiseOps) {
  for (int trial = 0; trial < 200; ++trial) {
    const Shape shape = random_shape();
    const Tensor a = random_view(shape, random_dtype()),
                 b = random_view(shape, below(2) == 0 ? a.dtype() : random_dtype());
    SCOPED_TRACE(describe(a) + ", " + describe(b));
    const Reals x = elements(a), y = elements(b);
    ASSERT_EQ(elements(a.contiguous()), x);
    ASSERT_EQ(elements(Tensor(a.array().copy(DType::bf16))), x);
    Reals products = x, less = x;
    for (size_t i = 0; i < x.size(); ++i) {
      products[i] = x[i] * y[i];
      less[i] = x[i] < y[i] ? 1 : 0;
    }
    ASSERT_EQ(elements(a * b), products);
    ASSERT_EQ(elements(a < b), less);
    if (is_floating(a.dtype())) {
      ASSERT_EQ(elements(dropout(a, 0.5, RandomKey{1, 2})),
                elements(dropout(a.contiguous(), 0.5, RandomKey{1, 2})));
    }
  }
}

TEST_F(Strides, SumsAndOrders) {
  for (int trial = 0; trial < 120; ++trial) {
    const Shape shape = random_shape();
    const Tensor a =
        random_view(shape, std::array{DType::f32, DType::f64, DType::i64, DType::boolean}.at(below(4)),
                    below(2) == 0 ? 5 : 200);
    const auto axis = static_cast<int>(below(shape.size()));
    const int64_t width = shape[axis], k = 1 + below(std::min<int64_t>(width, 9));
    const bool largest = below(2) == 0;
    SCOPED_TRACE(describe(a) + fmt::format(" along {}", axis));
    const auto rows = [&](const Tensor& x) { return elements(x.transpose(axis, -1)); };
    const Reals x = rows(a);
    Reals sums, running = x, sorted, best;
    for (auto row = running.begin(); row != running.end(); row += width) {
      Reals order(width);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {},
                               [&](double i) { return row[static_cast<int64_t>(i)] * (largest ? -1 : 1); });
      sorted.insert(sorted.end(), order.begin(), order.end());
      best.insert(best.end(), order.begin(), order.begin() + k);
      std::partial_sum(row, row + width, row);
      sums.push_back(row[width - 1]);
    }
    ASSERT_EQ(rows(sum(a, axis, true)), sums);
    ASSERT_EQ(rows(cumsum(a, axis)), running);
    ASSERT_EQ(rows(argsort(a, {axis, largest})), sorted);
    ASSERT_EQ(rows(topk(a, k, {axis, largest}).indices), best);
  }
}

TEST_F(Strides, LongSortsOfAllMagnitudes) {
  const TensorOptions options{.generator = &generator_};
  const Tensor specials = tensor({0.F, -0.F, NAN, INFINITY, -INFINITY, NAN});
  const Tensor a = cat({randn({20'000}, options) * exp(randn({20'000}, options) * 20), specials,
                        round(randn({9'000}, options))});
  const Reals x = elements(a);
  Reals order(x.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](double i) {
    const double value = x[static_cast<size_t>(i)];
    return std::isnan(value) ? std::pair(1, 0.0) : std::pair(0, value);
  });
  EXPECT_EQ(elements(argsort(a)), order);
  EXPECT_EQ(elements(topk(a, 100, {.largest = false}).indices), Reals(order.begin(), order.begin() + 100));
  EXPECT_EQ(argmax(a).item(), 20'002);
  const Tensor sorted = sort(a).values;
  EXPECT_EQ(elements(search_sorted(sorted, tensor({NAN, INFINITY}))), (Reals{29'006, 29'004}));
}

TEST_F(Strides, JoiningPaddingAndFlippingKeepTheChannelsLast) {
  const Tensor planar = randn({2, 5, 6, 7}),
               x = planar.permute({0, 2, 3, 1}).contiguous().permute({0, 3, 1, 2});
  for (const auto op : {+[](const Tensor& t) {
                          return cat({t, t}, 1);
                        },
                        +[](const Tensor& t) { return flip(t, 3); },
                        +[](const Tensor& t) {
                          return pad(t, {1, 2, 3, 0}, {PadMode::reflect});
                        }}) {
    EXPECT_TRUE(op(x).permute({0, 2, 3, 1}).is_contiguous());
    EXPECT_TRUE(op(planar).is_contiguous());
    EXPECT_EQ(elements(op(x)), elements(op(planar)));
  }
}

TEST_F(Strides, ResultsOfSlicesKeepTheChannelsLast) {
  const Tensors halves = chunk(randn({2, 6, 7, 10}).permute({0, 3, 1, 2}), 2, 1);
  for (const Tensor& y : {halves[0] * halves[1], halves[0].to(DType::bf16), cat({halves[1], halves[0]}, 1)})
    EXPECT_TRUE(y.permute({0, 2, 3, 1}).is_contiguous());
  EXPECT_TRUE((halves[0].contiguous().slice(3, 1).unsqueeze(1) * 2).is_contiguous());
}

TEST_F(Strides, AnOpInPlaceChangesEachElementOnce) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f64, DType::i64}) {
    for (const int64_t width : {1, 15, 17, 70, 301, 1100}) {
      Tensor x = random_view({5, width}, dtype).contiguous() + 0;
      const Tensor row = random_view({width}, dtype);
      const Reals expected = elements(x + row);
      const std::byte* const memory = x.array().bytes();
      x += row;
      EXPECT_EQ(x.array().bytes(), memory);
      EXPECT_EQ(elements(x), expected);
    }
  }
}

TEST_F(Strides, AddingToRowsKeepsTheirOrderAndRoundsEachSumOnce) {
  const TensorOptions options{.generator = &generator_};
  for (int trial = 0; trial < 40; ++trial) {
    const DType dtype = std::array{DType::bf16, DType::f16, DType::f32}.at(trial % 3);
    const Shape table{1 + below(9), 1 + below(3), below(2) == 0 ? 64 : 1 + below(150)};
    const Tensor rows = randint(0, table[0], {below(300)}, options), x = randn(table, options).to(dtype);
    const Tensor values =
        random_view(table.with(0, std::max<int64_t>(rows.numel(), 1)), dtype, 200).slice(0, 0, rows.numel());
    // Along the last axis, it goes element by element.
    const auto turned = [](const Tensor& t) { return t.to(DType::f32).transpose(0, 2); };
    const Tensor expected = turned(index_add(turned(x), 2, rows, turned(values)));
    ASSERT_TRUE(same_bits(index_add(x, 0, rows, values), expected.to(dtype)));
  }
  const Tensor x = zeros({3, 100}, {DType::bf16});
  for (const int64_t row : {-1, 3}) {
    EXPECT_TRUE(throws(
        [&] {
          index_add(x, 0, tensor<int64_t>({0, row, 1}), x);
        },
        fmt::format("index_add: index {} is out of range for axis 0", row)));
  }
}

TEST_F(Strides, SingleQueryAttentionMatchesBatchedQueries) {
  for (int trial = 0; trial < 40; ++trial) {
    const DType dtype = trial % 2 == 0 ? DType::f32 : DType::bf16;
    const TensorOptions options{dtype, {}, &generator_};
    const int64_t keys = 1 + below(150), depth = 1 + below(70), offset = below(keys + 2) - 1;
    const Tensor q = randn({2, 4, 2, depth}, options), k = randn({2, keys, 2, depth}, options).transpose(1, 2);
    const Tensor v = randn({2, 2, keys + 3, 1 + below(70)}, options).slice(2, 0, keys);
    const AttentionOptions extras{.mask = below(2) == 0 ? rand({2, 1, 1, keys}, options) < 0.5 : Tensor(),
                                  .bias = below(2) == 0 ? randn({4, 1, keys}, options) : Tensor(),
                                  .causal = below(2) == 0,
                                  .query_offset = std::max<int64_t>(offset, 0)};
    const double tolerance = dtype == DType::f32 ? 1e-5 : 2e-2;
    ASSERT_TRUE(near(attention(q.slice(2, 0, 1), k, v, extras), attention(q, k, v, extras).slice(2, 0, 1),
                     tolerance, tolerance));
  }
}

}  // namespace
}  // namespace cairn::test
