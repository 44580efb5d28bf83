// An accelerator's kernels against the CPU's, at sizes that need several blocks, passes and launches. The
// accelerator is the one that CAIRN_TEST_DEVICE names, or else the GPU's kernels on the host.
#include <cmath>

#include "cairn/autograd/engine.h"
#include "cairn/tensor/detail/backend.h"
#include "tests/ops/cases.h"
#include "tests/sim/sim.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using Function = std::function<Tensor(const Tensors&)>;
constexpr std::array kFloats{DType::f16, DType::bf16, DType::f32, DType::f64};
constexpr std::array kDTypes{DType::boolean, DType::u8,   DType::i32, DType::i64,
                             DType::f16,     DType::bf16, DType::f32, DType::f64};

class AgainstCpu : public testing::Test {
 protected:
  void SetUp() override { manual_seed(3); }

  Tensor run_on_device(const Function& function, Tensors inputs) const {
    for (Tensor& x : inputs) x = x.to(accelerator);
    return function(inputs).to(Device{});
  }
  testing::AssertionResult is_bit_equal(const Function& function, const Tensors& inputs) const {
    return same_bits(run_on_device(function, inputs), function(inputs));
  }
  testing::AssertionResult is_close(const Function& function, const Tensors& inputs, double bound) const {
    return near(run_on_device(function, inputs), function(inputs), bound, bound);
  }

  const Device accelerator = device() == Device{} ? sim::kKernelDevice : device();
};

TEST_F(AgainstCpu, RandomNumbersAreTheSame) {
  for (const DType dtype : {DType::f32, DType::f64, DType::bf16}) {
    const auto draw = [&](const Tensors& x) {
      Generator generator(5);
      return rand({1003}, {dtype, x[0].device(), &generator});
    };
    EXPECT_TRUE(is_bit_equal(draw, {ones({})})) << to_string(dtype);
    // Rows of 13 start at every word of a Philox block.
    const auto drop = [&](const Tensors& x) {
      Generator generator(5);
      return dropout(x[0].transpose(), 0.5, &generator);
    };
    EXPECT_TRUE(is_bit_equal(drop, {randn({13, 40}, {dtype})})) << to_string(dtype);
  }
  const auto integers = [](const Tensors& x) {
    Generator generator(5);
    return randint(-7, int64_t{1} << 50, {77}, {DType::i64, x[0].device(), &generator});
  };
  EXPECT_TRUE(is_bit_equal(integers, {ones({})}));
}

TEST_F(AgainstCpu, EveryCastIsTheSame) {
  const Tensor values =
      cat({tensor({0.0, -0.0, 0.5, -1.5, 65520.0, 1e-7, 3e9, -1e30, kInf, -kInf}).to(DType::f64),
           randn({27}, {DType::f64}) * 300});
  for (const DType from : kDTypes) {
    for (const DType to : kDTypes)
      EXPECT_TRUE(is_bit_equal([&](const Tensors& x) { return x[0].to(to); }, {values.to(from)}))
          << fmt::format("{} {}", from, to);
  }
}

TEST_F(AgainstCpu, SortsAreStableAcrossSpans) {
  for (const int64_t width : {9, 128, 129, 700, 2049}) {
    const Tensor ties = floor(randn({3, width}) * 4);
    for (const Tensor& values :
         {where(ties == 2, std::nan(""), ties), ties.to(DType::i64) * (int64_t{1} << 58)}) {
      for (const bool largest : {false, true}) {
        for (const int64_t k : {int64_t{1}, int64_t{8}, int64_t{9}, width / 2, width}) {
          const auto first = [&](const Tensors& x) { return topk(x[0], k, {.largest = largest}).indices; };
          EXPECT_TRUE(is_bit_equal(first, {values})) << width << " " << k;
        }
      }
    }
  }
}

TEST_F(AgainstCpu, ScatteredSumsAreAddedInTheSameOrder) {
  const Tensor tokens = where(rand({1500}) < 0.4, 7, randint(0, 50, {1500}));
  for (const DType dtype : {DType::f32, DType::f64, DType::i64}) {
    const auto values = [&](const Shape& shape) { return (randn(shape) * 100).to(dtype); };
    for (const int axis : {0, 1, 2}) {
      const Shape shape{2, 3, 12};
      EXPECT_TRUE(is_bit_equal([&](const Tensors& x) { return index_add(x[0], axis, x[1], x[2]); },
                               {values(shape.with(axis, 50)), tokens, values(shape.with(axis, 1500))}));
      EXPECT_TRUE(
          is_bit_equal([&](const Tensors& x) { return scatter_add(x[0], axis, x[1], x[2]); },
                       {values(shape), randint(0, 2, shape.with(axis, 200)), values(shape.with(axis, 200))}));
    }
  }
}

TEST_F(AgainstCpu, ReductionsTakeAnyAxesOfAnyPermutation) {
  const Tensor integers = randint(-9, 9, {70, 5, 33, 12});  // Sums of small integers are exact in any order.
  for (const Dims& order : {Dims{0, 1, 2, 3}, Dims{3, 0, 2, 1}, Dims{1, 3, 0, 2}}) {
    for (const Axes& axes : {Axes{}, Axes{0}, Axes{3}, Axes{0, 2}, Axes{1, 3}, Axes{0, 1, 2}}) {
      for (const DType dtype : {DType::f32, DType::i64}) {
        EXPECT_TRUE(is_bit_equal([&](const Tensors& x) { return sum(x[0].permute(order), axes); },
                                 {integers.to(dtype)}));
        EXPECT_TRUE(is_bit_equal([&](const Tensors& x) { return max(x[0].permute(order) - 9, axes); },
                                 {integers.to(dtype)}));
      }
    }
  }
}

TEST_F(AgainstCpu, CumulativeSumsAreMonotonicAndAccurate) {
  const Tensor weights = where(rand({2, 5001}) < 0.5, 0, rand({2, 5001}, {DType::f64}));
  const auto running = [](const Tensors& x) { return cumsum(x[0], 1); };
  EXPECT_TRUE(is_close(running, {weights}, 1e-13));
  const std::vector<double> sums = run_on_device(running, {weights}).to_vector<double>(),
                            w = weights.to_vector<double>();
  for (size_t i = 1; i < 5001; ++i)
    ASSERT_TRUE(w[i] == 0 ? sums[i] == sums[i - 1] : sums[i] >= sums[i - 1]) << i;
}

TEST_F(AgainstCpu, LongOddRowsKeepEveryElement) {
  const Tensor logits = where(rand({9, 9001}) < 0.1, -kInf, randn({9, 9001}) * 3);
  EXPECT_TRUE(is_close([](const Tensors& x) { return log_softmax(x[0]); }, {logits}, 2e-6));
  const auto gradient = [](const Tensors& x) {
    const Tensor leaf = x[0].detach().requires_grad_();
    return grad({cross_entropy(layer_norm(leaf, x[2], x[2]), x[1], {.label_smoothing = 0.1})}, {leaf})[0];
  };
  EXPECT_TRUE(is_close(
      gradient, {randn({9, 9001}, {DType::f64}), randint(0, 9001, {9}), randn({9001}, {DType::f64})}, 1e-14));
}

TEST_F(AgainstCpu, TilesOfAttentionSplitTheBatchTheHeadsAndTheQueries) {
  for (const Shape& sizes : {Shape{5, 1, 130, 200}, Shape{2, 3, 150, 230}, Shape{1, 2, 70, 1100}}) {
    const int64_t batch = sizes[0], kv_heads = sizes[1], queries = sizes[2], keys = sizes[3];
    const auto all = [&](const Tensors& x) {
      Tensors leaves;
      for (const Tensor& value : x) leaves.push_back(value.detach().requires_grad_());
      Generator generator(1);
      AttentionOptions options{.bias = leaves[3], .causal = true, .query_offset = -2, .dropout = 0.2};
      options.generator = &generator;
      const Tensor out = attention(leaves[0], leaves[1], leaves[2], options);
      Tensors parts = grad({sum(square(out))}, leaves);
      parts.push_back(out.detach());
      for (Tensor& part : parts) part = part.reshape({-1});
      return cat(parts);
    };
    const TensorOptions f64{DType::f64};
    EXPECT_TRUE(is_close(all,
                         {randn({batch, 2 * kv_heads, queries, 3}, f64), randn({batch, kv_heads, keys, 3}, f64),
                          randn({batch, kv_heads, keys, 2}, f64), randn({2 * kv_heads, 1, keys}, f64)},
                         1e-11))
        << sizes;
  }
}

TEST_F(AgainstCpu, SumOfSquaresOfAnArrayIsIndependentOfTheOtherArrays) {
  Tensors inputs;
  for (int i = 0; i < 200; ++i) {
    // Several chunks, an empty array, and magnitudes whose squares overflow or underflow in f32.
    const int64_t size = i % 50 < 4 ? 40000 + i : i % 37;
    const double scale = i % 4 == 2 ? std::pow(1e25, i % 3 - 1) : 1;
    inputs.push_back(randn({size}, {kFloats[i % 4]}) * scale);
  }
  for (const Device target : {Device{}, accelerator}) {
    const auto compute_sums = [&](const Arrays& arrays) {
      const Array out = Array::empty({std::ssize(arrays)}, DType::f64, target);
      backend(target).sum_of_squares(arrays, out);
      return Tensor(out).to_vector<double>();
    };
    Arrays arrays;
    for (const Tensor& x : inputs) arrays.push_back(x.to(target).array());
    const std::vector<double> sums = compute_sums(arrays);
    const std::vector<double> reversed_sums = compute_sums({arrays.rbegin(), arrays.rend()});
    for (size_t i = 0; i < arrays.size(); ++i) {
      SCOPED_TRACE(fmt::format("array {} on {}", i, target));
      double expected = 0;
      for (const double value : inputs[i].to_vector<double>()) expected += value * value;
      EXPECT_NEAR(sums[i], expected, 1e-6 * expected);
      EXPECT_EQ(compute_sums({arrays[i]})[0], sums[i]);
      EXPECT_EQ(reversed_sums[arrays.size() - 1 - i], sums[i]);
    }
  }
}

TEST_F(AgainstCpu, MultiTensorKernelsTakeMoreTensorsThanOneLaunch) {
  Tensors all;
  for (int i = 0; i < 260; ++i) all.push_back(randn({i == 9 ? 9000 : i % 23, 3}, {kFloats[i % 4]}));
  const auto arrays = [](const Tensors& tensors, double offset) {
    Arrays result;
    for (const Tensor& x : tensors) {
      const Array values = (abs(x) + offset).array();
      result.push_back(result.size() == 9 ? values.sliced(1, 0, 2)
                                          : (result.size() == 10 ? values.transposed(0, 1) : values));
    }
    return result;
  };
  const auto squares = [&](const Tensors& x) {
    const Array out = Array::empty({std::ssize(x)}, DType::f64, x[0].device());
    backend(out.device()).sum_of_squares(arrays(x, 0), out);
    return Tensor(out);
  };
  EXPECT_TRUE(is_close(squares, all, 1e-6));

  for (Tensor& x : all) x = x.to(compute_dtype(x.dtype()));
  const std::array<UpdateRule, 5> rules{
      AdamSpec{0.1, 0.9, 0.99, 1e-8, 0.1, false}, AdamSpec{0.1, 0.9, 0.99, 1e-8, 0.1, true},
      SgdSpec{0.1, 0, 0, 0.1, false}, SgdSpec{0.1, 0.9, 0.2, 0, false}, SgdSpec{0.1, 0.9, 0, 0.1, true}};
  for (const UpdateRule& rule : rules) {
    const auto step = [&](const Tensors& x) {
      const Arrays values = arrays(x, 0), grads = arrays(x, -1), means = arrays(x, -2),
                   variances = arrays(x, 1);
      std::vector<UpdateSlot> slots;
      slots.reserve(x.size());
      for (int i = 0; i < std::ssize(x); ++i)
        slots.push_back({values[i], grads[i], {means[i], variances[i]}, i + 1});
      backend(x[0].device()).update(rule, slots);
      Tensors parts;
      for (const UpdateSlot& slot : slots) {
        for (const Array& array : {slot.value, slot.grad, slot.state[0], slot.state[1]})
          parts.push_back(Tensor(array).to(DType::f64).reshape({array.numel()}));
      }
      return cat(parts);
    };
    EXPECT_TRUE(is_close(step, all, 1e-6));
  }
}

TEST_F(AgainstCpu, IndexOutOfRangeIsReportedOnceWithTheSameMessage) {
  const std::vector<Function> uses{
      [](const Tensors& x) { return embedding(x[1], x[0]); },
      [](const Tensors& x) { return gather(x[0], 1, x[1].unsqueeze(0)); },
      [](const Tensors& x) { return index_add(x[0], 0, x[1], x[0]); },
      [](const Tensors& x) { return cross_entropy(x[0], x[1]); },
  };
  for (const int64_t bad : {int64_t{-1}, int64_t{16}, int64_t{1} << 40}) {
    const Tensors inputs{randn({3, 16}), tensor({int64_t{0}, bad, int64_t{2}})};
    for (const Function& use : uses) {
      try {
        use(inputs);
        ADD_FAILURE() << "the CPU took " << bad;
      } catch (const Error& error) {
        EXPECT_TRUE(throws([&] { run_on_device(use, inputs); }, error.what()));
      }
      EXPECT_NO_THROW(stream(accelerator).synchronize());
    }
  }
}

}  // namespace
}  // namespace cairn::test
