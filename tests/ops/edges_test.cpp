// What the table cannot show: ties, kinks and infinities, long sums, and which ops write in place.
#include <cmath>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using Ints = std::vector<int64_t>;
using Reals = std::vector<double>;
using T = const Tensor&;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// The gradient of sum(f(x)) is `expected`, both fused and recorded.
testing::AssertionResult has_slope(Tensor (*f)(T), const Reals& at, const Reals& expected) {
  const Tensor x = tensor(at).requires_grad_();
  const testing::AssertionResult fused = near(grad({f(x).sum()}, {x})[0], tensor(expected), 1e-12, 0);
  return fused ? near(grad({f(x).sum()}, {x}, {.create_graph = true})[0], tensor(expected), 1e-12, 0) : fused;
}

TEST(NonDifferentiablePoints, HavePyTorchsSubgradients) {
  EXPECT_TRUE(has_slope([](T x) { return relu(x) + abs(x); }, {0}, {0}));
  EXPECT_TRUE(has_slope([](T x) { return maximum(x, 1); }, {0, 1, 2}, {0, 0.5, 1}));
  EXPECT_TRUE(has_slope([](T x) { return clamp(x, 0, 1); }, {-1, 0, 1, 2}, {0, 1, 1, 0}));
  EXPECT_TRUE(has_slope([](T x) { return max(x); }, {3, 1, 3}, {0.5, 0, 0.5}));
  EXPECT_TRUE(has_slope([](T x) { return softplus(x); }, {0}, {0.5}));
  EXPECT_TRUE(has_slope([](T x) { return norm(x) + norm(x, 3) + norm(x, 1); }, {0, 0}, {0, 0}));
  EXPECT_TRUE(has_slope([](T x) { return stddev(x); }, {2, 2}, {0, 0}));
  EXPECT_TRUE(has_slope([](T x) { return pow(x, 0) + pow(x, 1) + pow(x, 3); }, {0}, {1}));
  EXPECT_TRUE(has_slope([](T x) { return pow(0, x); }, {0, 2}, {0, 0}));
  EXPECT_TRUE(has_slope([](T x) { return logsumexp(x); }, {-kInf, 1000, 1000}, {0, 0.5, 0.5}));
  EXPECT_TRUE(
      has_slope([](T x) { return binary_cross_entropy_with_logits(x, ones_like(x), LossReduction::sum); },
                {-1000, 0, 1000}, {-1, -0.5, 0}));
}

TEST(Infinities, PassThroughReductions) {
  const Tensor x = tensor({-kInf, -kInf, kInf, 0.0, kNan, 0.0}, {3, 2});
  for (const DType dtype : {DType::bf16, DType::f32, DType::f64}) {
    EXPECT_TRUE(near(logsumexp(x.to(dtype), 1), tensor({-kInf, kInf, kNan}), 0, 0));
    EXPECT_TRUE(near(sum(x.to(dtype), 1), tensor({-kInf, kInf, kNan}), 0, 0));
    EXPECT_TRUE(near(max(x.to(dtype), 1), tensor({-kInf, kInf, kNan}), 0, 0));
    EXPECT_TRUE(near(min(x.to(dtype), 0), tensor({kNan, -kInf}), 0, 0));
  }
  EXPECT_TRUE(near(log_softmax(tensor({1e4F, 0.0F, -INFINITY})), tensor({0.0, -1e4, -kInf}), 0, 0));
  EXPECT_TRUE(near(tril(tensor({1.0, kNan, 2.0, 3.0}, {2, 2})), tensor({1, 0, 2, 3}, {2, 2}), 0, 0));
}

TEST(Infinities, NanPropagatesFromAnyPosition) {
  for (const int64_t at : {0, 15, 1024, 2050}) {
    const Tensor x = where(arange(2051) == at, kNan, arange(2051.0));
    EXPECT_TRUE(std::isnan(max(x).item()) && std::isnan(min(x).item()));
    EXPECT_TRUE(all(isnan(softmax(x))).item<bool>());
    EXPECT_EQ(argmax(x).item<int64_t>(), at);
    EXPECT_EQ(argmin(x).item<int64_t>(), at);
    EXPECT_EQ(argsort(x)[-1].item<int64_t>(), at);
    EXPECT_EQ(topk(x, 2).indices[0].item<int64_t>(), at);
  }
}

TEST(Comparing, ReducesTensorsToOneBool) {
  const Tensor x = tensor({1.0, kInf});
  EXPECT_TRUE(equal(x, x.to(DType::f16)));
  EXPECT_FALSE(equal(x, x.unsqueeze(0)));
  EXPECT_FALSE(equal(x * 0, x * 0));
  EXPECT_TRUE(allclose(x + 1e-6, x));
  EXPECT_FALSE(allclose(x + 1e-4, x));
  EXPECT_FALSE(allclose(ones({2}), x));
}

TEST(Sorting, DistinguishesIntegersBeyondDoublePrecision) {
  const Tensor x = tensor(Ints{INT64_MAX - 1, INT64_MAX, INT64_MIN + 1, INT64_MIN});
  EXPECT_EQ(argsort(x).to_vector<int64_t>(), (Ints{3, 2, 0, 1}));
  EXPECT_EQ(argmin(x).item<int64_t>(), 3);
  EXPECT_EQ(max(x).item<int64_t>(), INT64_MAX);
  EXPECT_EQ(argmin(tensor({3, 0, 255}, {}, {DType::u8})).item<int64_t>(), 1);
  EXPECT_EQ(argmin(tensor({true, false, false})).item<int64_t>(), 1);
}

TEST(LongSums, DoNotLoseSmallTerms) {
  constexpr int64_t kCount = 1 << 22;
  const Tensor tenths = full({kCount}, 0.1);
  EXPECT_NEAR(mean(tenths).item(), 0.1, 1e-6);
  EXPECT_NEAR(mean(tenths.reshape({-1, 2}), 0)[0].item(), 0.1, 1e-6);
  EXPECT_NEAR(cumsum(tenths, 0)[-1].item() / kCount, 0.1, 1e-6);
  EXPECT_EQ(sum(ones({}).expand({1 << 25})).item(), 1 << 25);
  EXPECT_NEAR(var(tensor({1e4F, 1e4F + 1, 1e4F + 2})).item(), 1, 1e-6);

  const Tensor halves = ones({4096}, {DType::bf16});
  EXPECT_EQ(sum(halves).item(), 4096);
  EXPECT_EQ(matmul(halves, halves).item(), 4096);
  EXPECT_EQ(index_add(zeros({1}, {DType::bf16}), 0, zeros({4096}, {DType::i64}), halves).item(), 4096);
  EXPECT_EQ(mean(full({100}, 60'000, {DType::f16})).item(), 60'000);
}

TEST(Einsum, IsOneProductPerPairAndFollowsAutocast) {
  const Tensor a = ones({8, 3, 4}), b = ones({8, 4, 5});
  const Profiler profiler;
  EXPECT_EQ(einsum("bij,bjk->bik", {a, b}).shape(), (Shape{8, 3, 5}));
  EXPECT_EQ(profiler.stats().flops, 2 * 8 * 3 * 4 * 5);
  const Autocast mixed(DType::bf16);
  EXPECT_EQ(einsum("bij,bjk->bik", {a, b.to(DType::bf16)}).dtype(), DType::bf16);
  EXPECT_EQ(einsum("bij,bij->bij", {a, a}).dtype(), DType::bf16);
  EXPECT_EQ(einsum("bij->jb", {a}).dtype(), DType::f32);
}

int64_t count_allocations(const std::function<void()>& action) {
  const int64_t before = memory_stats().allocations;
  action();
  return memory_stats().allocations - before;
}

TEST(InPlace, SoleOwnerIsOverwritten) {
  Tensor x = ones({4, 64});
  const Tensor y = ones({64});
  const Tensor index = arange(2);
  const Tensor rows = y.expand({2, 64});
  EXPECT_EQ(count_allocations([&] { ((x += y) *= 3) /= 2; }), 0);
  EXPECT_EQ(count_allocations([&] { x = relu(std::move(x) - y); }), 0);
  EXPECT_EQ(count_allocations([&] { x.assign_slice(0, 3, 4, y); }), 0);
  EXPECT_EQ(count_allocations([&] { x = index_add(std::move(x), 0, index, rows); }), 0);
  EXPECT_EQ(count_allocations([&] { tanh(exp(x + y) * 2 - y); }), 1);
  EXPECT_EQ(x.select(1, 9).to_vector<double>(), (Reals{3, 3, 2, 1}));
}

TEST(InPlace, SharedStorageIsNotModified) {
  Tensor x = ones({2, 2});
  const Tensor copy = x;
  x += 1;
  const Tensor row = x[0];
  x.assign_slice(0, 0, 1, zeros({}));
  EXPECT_EQ(sum(copy).item(), 4);
  EXPECT_EQ(sum(row).item(), 4);
  x += x.transpose();
  EXPECT_EQ(x.to_vector<double>(), (Reals{0, 2, 2, 4}));
  x.assign_slice(0, 0, 2, flip(x, 0).transpose());
  EXPECT_EQ(x.to_vector<double>(), (Reals{2, 0, 4, 2}));

  Tensor wide = ones({1}).expand({3});
  wide += arange(3);
  EXPECT_EQ(wide.to_vector<double>(), (Reals{1, 2, 3}));
}

TEST(InPlace, BackwardSeesWhatForwardSaw) {
  const Tensor w = ones({2}).requires_grad_();
  Tensor x = full({2}, 3.0);
  const Tensor y = sum(w * x);
  x *= 10;
  y.backward();
  EXPECT_EQ(w.grad().to_vector<double>(), (Reals{3, 3}));
}

TEST(InPlace, ManuallyUpdatedLeafStaysALeaf) {
  Tensor w = full({1}, 4.0).requires_grad_();
  for (int step = 0; step < 2; ++step) {
    sum(square(w)).backward();
    const NoGrad no_grad;
    w -= 0.25 * w.grad();
    w.zero_grad();
  }
  {
    const NoGrad no_grad;
    w.assign_slice(0, 0, 1, w + 2);
  }
  sum(square(w)).backward();
  EXPECT_EQ(w.grad().item(), 6);
}

TEST(InPlace, FailedUpdateDoesNotModifyItsTarget) {
  Tensor x = arange(3);
  EXPECT_TRUE(throws(
      [&] {
        x += ones({2, 3}, {DType::i64});
      },
      "[2, 3] does not broadcast to the target's shape [3]"));
  EXPECT_TRUE(throws([&] { x *= 0.5; }, "cannot be stored in a tensor of i64"));
  EXPECT_TRUE(throws([&] { x /= 2; }, "cannot be stored in a tensor of i64"));
  EXPECT_TRUE(throws([&] { x.assign_slice(0, 0, 2, x); }, "[3] does not broadcast to the slice's shape [2]"));
  EXPECT_TRUE(same_bits(x, arange(3)));
  Tensor mask = tensor({true});
  EXPECT_TRUE(throws([&] { mask -= mask; }, "cannot be stored in a tensor of bool"));
  EXPECT_TRUE(mask.item<bool>());
}

TEST(InPlace, LoopsOverRowsAreLinear) {
  constexpr int64_t kRows = 200, kWidth = 32;
  const Tensor x = ones({kRows, kWidth}).requires_grad_();
  const Profiler profiler;
  Tensor out = zeros({kRows, kWidth});
  const std::byte* memory = out.array().bytes();
  for (int64_t i = 0; i < kRows; ++i) {
    out.assign_slice(0, i, i + 1, x[i] * i);
    ASSERT_EQ(out.array().bytes(), memory);
  }
  // A copy of a whole gradient would have to live beside the original.
  const Tensor total = sum(out);
  reset_peak_memory();
  const int64_t live = memory_stats().total.live;
  total.backward();
  EXPECT_LT(memory_stats().total.peak - live, 5 * x.array().nbytes() / 2);
  EXPECT_LT(profiler.stats().flops, 12 * kRows * kWidth);
  EXPECT_TRUE(near(x.grad(), arange(kRows).unsqueeze(1).expand(x.shape()), 0, 0));
}

}  // namespace
}  // namespace cairn::test
