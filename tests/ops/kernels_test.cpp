// The kernels that block, pack and thread their work, at sizes that cross every boundary of their tiles. Set
// CAIRN_TEST_DEVICE to run them on another device.
#include <random>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/tensor/detail/backend.h"
#include "tests/ops/cases.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

class Kernels : public testing::Test {
 protected:
  void SetUp() override { manual_seed(1); }
  void TearDown() override { set_num_threads(threads_); }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  bool random_bool() { return pick({true, false}); }

 private:
  std::mt19937 random_{7};
  int threads_ = num_threads();
};

/// The error allowed relative to the largest expected value: a few roundings of the dtype.
testing::AssertionResult close(const Tensor& actual, const Tensor& expected, DType dtype) {
  const std::map<DType, double> bounds{
      {DType::f64, 1e-12}, {DType::f32, 1e-5}, {DType::f16, 2e-3}, {DType::bf16, 1.6e-2}};
  const double size = expected.numel() > 0 ? max(abs(expected)).item() : 0;
  return near(actual, expected, 0, bounds.at(dtype) * std::max(size, 1.0));
}

Tensor to_device(const Tensor& x) { return x.defined() ? x.to(device()) : x; }

Tensors leaves(const Tensors& values, DType dtype, Device where) {
  Tensors result;
  for (const Tensor& value : values) result.push_back(value.detach().to(dtype).to(where).requires_grad_());
  return result;
}

/// Compares `function` and its gradients in `dtype` with `reference` in f64 on the CPU, on the same rounded
/// values.
void expect_same(const std::function<Tensor(const Tensors&)>& function,
                 const std::function<Tensor(const Tensors&)>& reference, const Tensors& values, DType dtype) {
  const Tensors inputs = leaves(values, dtype, device());
  const Tensors exact = leaves(inputs, DType::f64, {});
  const Tensor actual = function(inputs);
  const Tensor expected = reference(exact);
  EXPECT_TRUE(close(actual, expected, dtype));
  const Tensor slope = randn_like(actual);
  const Tensors gradients = grad({actual}, inputs, {.output_grads = {slope}});
  const Tensors expected_gradients = grad({expected}, exact, {.output_grads = {slope.to(Device{})}});
  for (size_t i = 0; i < inputs.size(); ++i)
    EXPECT_TRUE(close(gradients[i], expected_gradients[i], dtype)) << "gradient " << i;
}

TEST_F(Kernels, CheapFormulasOnBf16AreThoseOfF32Rounded) {
  for (int trial = 0; trial < 24; ++trial) {
    const int64_t side = pick({0, 7, 16, 400});
    const auto draw = [&] {
      const Tensor square = to_device(randn({side + 1, side}).to(DType::bf16)).slice(0, 1);
      return random_bool() ? square : square.transpose();
    };
    const Tensor a = draw().requires_grad_(), b = draw();
    const Tensor wide_a = a.detach().to(DType::f32), wide_b = b.to(DType::f32), y = leaky_relu(a, 0.3);
    EXPECT_TRUE(same_bits(a + b, (wide_a + wide_b).to(DType::bf16)));
    EXPECT_TRUE(same_bits(y, leaky_relu(wide_a, 0.3).to(DType::bf16)));
    EXPECT_TRUE(same_bits(grad({y}, {a}, {.output_grads = {b}})[0],
                          where(wide_a > 0, wide_b, wide_b * 0.3).to(DType::bf16)));
  }
}

TEST_F(Kernels, MatmulMatchesMultiplyAndSum) {
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t m = pick({1, 7, 64, 197}), n = pick({1, 16, 70, 130}), k = pick({1, 33, 128, 131});
    const DType dtype = pick({DType::f32, DType::f64, DType::bf16, DType::f16});
    const bool flip_a = random_bool(), flip_b = random_bool(), batched = m < 100 && random_bool();
    set_num_threads(pick({1, 2, 3}));
    SCOPED_TRACE(fmt::format("{}x{}x{} {} flips {} {} batched {}", m, n, k, dtype, flip_a, flip_b, batched));
    const auto operand = [](const Tensor& x, bool flip) { return (flip ? x.transpose() : x); };
    const auto stored = [&](int64_t rows, int64_t columns, bool flip) {
      const Shape shape = flip ? Shape{columns, rows} : Shape{rows, columns};
      return randn(batched ? shape.inserted(0, 2) : shape);
    };
    // Using each operand twice makes the second product add into the gradient of the first.
    const auto twice = [&](const auto& product) {
      return [&](const Tensors& x) {
        const Tensor a = operand(x[0], flip_a), b = operand(x[1], flip_b);
        return product(a, b, x[2]) + product(a, b, x[2]);
      };
    };
    const auto fused = [&](const Tensor& a, const Tensor& b, const Tensor& bias) {
      return batched ? matmul(a, b) + bias : linear(a, b, bias, WeightLayout::in_out);
    };
    const auto baseline = [](const Tensor& a, const Tensor& b, const Tensor& bias) {
      return sum(a.unsqueeze(-1) * b.unsqueeze(-3), -2) + bias;
    };
    expect_same(twice(fused), twice(baseline), {stored(m, k, flip_a), stored(k, n, flip_b), randn({n})}, dtype);
  }
}

TEST_F(Kernels, BatchesOfMediumProductsMatchF64) {
  Generator generator(3);
  const auto size = [&](int64_t low, int64_t high) {
    return randint(low, high, {}, {.generator = &generator}).item<int64_t>();
  };
  for (int trial = 0; trial < 24; ++trial) {
    const DType dtype = trial % 3 == 0 ? DType::f32 : DType::bf16;
    const int64_t batch = size(2, 7), m = size(130, 220), k = size(64, 130), n = size(130, 220);
    const auto operand = [&](int64_t rows, int64_t columns) {  // Small whole numbers, so every sum is exact.
      const bool transposed = size(0, 2) == 0;
      const Shape shape{size(0, 4) == 0 ? 1 : batch, transposed ? columns : rows, transposed ? rows : columns};
      const Tensor x = randint(-1, 2, shape, {dtype, device(), &generator});
      return transposed ? x.transpose() : x;
    };
    const Tensor a = operand(m, k), b = operand(k, n);
    ASSERT_TRUE(equal(matmul(a, b), matmul(a.to(DType::f64), b.to(DType::f64)))) << trial;
  }
}

TEST_F(Kernels, ProductsWithOneLongRaggedAxisMatchF64) {
  const auto twice = [](const Tensors& x) { return linear(x[0], x[1], x[2]) + linear(x[0], x[1], x[2]); };
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    expect_same(twice, twice, {randn({8449, 17}), randn({9, 17}), randn({9})}, dtype);
    expect_same(twice, twice, {randn({9, 17}), randn({12289, 17}), randn({12289})}, dtype);
    expect_same(twice, twice, {randn({9, 8449}), randn({17, 8449}), randn({17})}, dtype);
    expect_same(twice, twice, {randn({9, 17}), randn({8449, 17}), randn({8449})}, dtype);
  }
}

TEST_F(Kernels, NarrowProductsOfOperandsWithRowsOf4KiBMatchF64) {
  // The second use of the weight adds to the gradient of the first.
  const auto twice = [](const Tensors& x) { return linear(x[0], x[1]) + linear(x[0] * 0.5, x[1]); };
  expect_same(twice, twice, {randn({257, 130}), randn({2048, 130})}, DType::f32);
  expect_same(twice, twice, {randn({257, 1024}), randn({130, 1024})}, DType::f32);
}

TEST_F(Kernels, AttentionMatchesItsDefinition) {
  for (int trial = 0; trial < 80; ++trial) {
    const int64_t batch = pick({1, 2}), kv_heads = pick({1, 3}), group = pick({1, 2}), heads = kv_heads * group;
    const int64_t queries = pick({1, 17, 64, 131}), keys = pick({2, 63, 64, 145});
    const int64_t depth = pick({7, 16, 64, 80}), value_depth = pick({depth, int64_t{5}});
    const DType dtype = pick({DType::f32, DType::f64, DType::bf16, DType::f16});
    const auto broadcast = [&] {
      return Shape{random_bool() ? batch : 1, random_bool() ? heads : 1, random_bool() ? queries : 1, keys};
    };
    AttentionOptions options{.causal = random_bool(), .query_offset = pick({int64_t{0}, keys - queries})};
    // If one key is all that is seen, the scores' gradients cancel to 0, and no relative bound fits 16 bits.
    if (is_half(dtype) && queries == 1) options.query_offset = keys - 1;
    if (random_bool()) options.mask = rand(broadcast()) < pick({0.1, 0.8});
    if (compute_dtype(dtype) == DType::f32 && random_bool()) options.dropout = 0.25;
    set_num_threads(pick({1, 2, 3, 5}));
    Tensors values{randn({batch, queries, heads, depth}), randn({batch, kv_heads, keys, depth}),
                   randn({batch, kv_heads, keys, value_depth})};
    if (random_bool()) values.push_back(randn(broadcast()));
    SCOPED_TRACE(fmt::format("trial {}: q {} v {} {}", trial, values[0].shape(), values[2].shape(), dtype));

    const auto flash = [&](const Tensors& x) {
      Generator generator(trial);
      AttentionOptions all = options;
      all.generator = &generator;
      all.mask = to_device(options.mask);
      if (x.size() > 3) all.bias = x[3];
      return attention(x[0].transpose(1, 2), x[1], x[2], all);
    };
    const auto definition = [&](const Tensors& x) {
      Tensor scores =
          matmul(x[0].transpose(1, 2), repeat_interleave(x[1], group, 1).transpose()) / std::sqrt(depth);
      if (x.size() > 3) scores += x[3];
      Tensor visible = options.mask.defined() ? options.mask : full({}, true);
      if (options.causal)
        visible = logical_and(visible, tril(full({queries, keys}, true), *options.query_offset));
      const Tensor weights = where(visible, exp(scores), 0);
      const Tensor total = sum(weights, -1, true);
      Generator generator(trial);
      const Tensor dropout_scale = dropout(ones(scores.shape()), options.dropout, &generator);
      return matmul(weights / where(total > 0, total, 1) * dropout_scale, repeat_interleave(x[2], group, 1));
    };
    expect_same(flash, definition, values, dtype);
  }
}

TEST_F(Kernels, LongAttentionMatchesItsDefinition) {
  for (const bool causal : {false, true}) {  // Several groups of query tiles, and several stretches of keys.
    const auto fused = [&](const Tensors& x) {
      return attention(x[0], x[1], x[2],
                       {.bias = x[3], .causal = causal, .query_offset = causal ? 5950 : 0, .scale = 0.3});
    };
    const auto baseline = [&](const Tensors& x) {
      const Tensor scores = matmul(x[0], x[1].transpose()) * 0.3 + x[3];
      const Tensor visible = tril(ones_like(scores), causal ? 5950 : 6100) != 0;
      return matmul(softmax(where(visible, scores, -std::numeric_limits<double>::infinity())), x[2]);
    };
    expect_same(fused, baseline,
                {randn({1, 2, 150, 8}), randn({1, 1, 6100, 8}), randn({1, 1, 6100, 5}), randn({6100})},
                DType::f32);
  }
}

// Additive masks put a huge bias on every key of a padded query. In f32 it swallows the scores.
TEST_F(Kernels, AttentionGradientsAreAccurateWithAHugeBiasOnAllKeys) {
  const int64_t queries = 70, keys = 131;
  const Tensor query = arange(queries).unsqueeze(1);
  const Tensor padded = remainder(query, 3) == 0;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const double huge : {-1e9, 1e12, double{std::numeric_limits<float>::lowest()}}) {
      SCOPED_TRACE(fmt::format("{} {}", dtype, huge));
      const Tensor bias = where(padded, huge, 0.0);
      const auto flash = [&](const Tensors& x) {
        return attention(x[0], x[1], x[2], {.mask = to_device(query != 4), .bias = to_device(bias)});
      };
      const auto definition = [&](const Tensors& x) {
        const Tensor scores = matmul(x[0], x[1].transpose()) / 4;
        return where(query != 4, matmul(softmax(scores - where(padded, scores.detach(), 0)), x[2]), 0);
      };
      expect_same(flash, definition,
                  {randn({1, 2, queries, 16}), randn({1, 2, keys, 16}), randn({1, 2, keys, 16})}, dtype);
    }
  }
}

TEST_F(Kernels, AttentionNeverMaterializesAllScores) {
  set_num_threads(2);
  // cuBLASLt may take 32 MiB of workspace at any length, which must not pass for scores.
  const int64_t length = device().type == DeviceType::cuda ? 16384 : 2048;
  const Tensor x = to_device(randn({1, 2, length, 16})).requires_grad_();
  const Tensor padding = to_device(rand({1, 1, 1, length}) < 0.9);
  const Tensor bias = to_device(randn({2, 1, length})).requires_grad_();
  reset_peak_memory(device());
  const int64_t before = memory_stats(device()).total.live;
  attention(x, x, x, {.mask = padding, .bias = bias, .causal = true, .dropout = 0.1}).sum().backward();
  EXPECT_LT(memory_stats(device()).total.peak - before,
            length * length);  // Not even one byte per score of one head.
}

TEST_F(Kernels, LinearCrossEntropyMatchesItsPartsAcrossBlocks) {
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::f16}) {
    for (const LossReduction reduction : {LossReduction::mean, LossReduction::sum, LossReduction::none}) {
      const Tensor targets = where(rand({2, 301}) < 0.2, -100, randint(0, 1037, {2, 301}));
      const CrossEntropyOptions options{.label_smoothing = pick({0.0, 0.1}), .reduction = reduction};
      expect_same(
          [&](const Tensors& x) { return linear_cross_entropy(x[0], x[1], to_device(targets), options); },
          [&](const Tensors& x) { return cross_entropy(linear(x[0], x[1]), targets, options); },
          {randn({2, 301, 12}), randn({1037, 12}) * 0.3}, dtype);
    }
  }
}

TEST_F(Kernels, LinearCrossEntropyNeverMaterializesAllLogitsAndProjectsOnce) {
  const int64_t rows = std::max<int64_t>(4096, 32 * backend(device()).gemm_hints().rows);
  const int64_t width = 16, classes = 2000;
  const Tensor x = to_device(randn({rows, width})).requires_grad_();
  const Parameter weight(to_device(randn({classes, width})));
  const Tensor targets = to_device(randint(0, classes, {rows}));
  reset_peak_memory(device());
  const int64_t before = memory_stats(device()).total.live;
  const Profiler profiler;
  linear_cross_entropy(x, weight, targets).backward();
  EXPECT_LT(memory_stats(device()).total.peak - before, rows * classes * 4 / 8);
  EXPECT_EQ(profiler.stats({}, "linear_cross_entropy").flops, 3 * 2 * rows * width * classes);
}

TEST_F(Kernels, ReductionsAndNormsDoNotDependOnTheThreadCount) {
  const auto results = [x = to_device(randn({301, 1500})).requires_grad_(),
                        w = to_device(randn({1500})).requires_grad_()](int threads) {
    set_num_threads(threads);
    Tensors list = grad({sum(square(layer_norm(x, w, w)))}, {x, w});
    list.insert(list.end(), {sum(x), sum(x, 0), sum(x, 1), softmax(x)});
    for (const Tensor& image : {x.reshape({7, 43, 1500}), x.reshape({7, 1500, 43}).transpose(1, 2)}) {
      const Tensor y = batch_norm(image, nullptr);
      list.insert(list.end(), {y, grad({sum(sin(y))}, {x})[0]});
    }
    return list;
  };
  const Tensors one = results(1), three = results(3);
  for (size_t i = 0; i < one.size(); ++i) EXPECT_TRUE(same_bits(three[i], one[i])) << i;
}

TEST_F(Kernels, LongSumsKeepTheirPrecision) {
  const Tensor tenths = to_device(full({}, 0.1)).expand({1 << 20, 16});
  EXPECT_TRUE(near(sum(tenths), full({}, 0.1 * (1 << 24)), 2e-6, 0));
  EXPECT_TRUE(near(sum(tenths, 0), full({16}, 0.1 * (1 << 20)), 4e-6, 0));
}

TEST_F(Kernels, PermutedCopiesKeepEveryElement) {
  for (int trial = 0; trial < 40; ++trial) {
    const Shape shape{pick({1, 3, 70}), pick({2, 9, 64}), pick({1, 17, 130})};
    const Dims order = pick<Dims>({{0, 2, 1}, {2, 1, 0}, {1, 2, 0}, {2, 0, 1}, {1, 0, 2}});
    const Tensor view = arange(shape.product(), {pick({DType::f32, DType::i32, DType::f64}), device()})
                            .reshape(shape)
                            .permute(order);
    Tensor expected = zeros({}, {DType::i64});
    for (int axis = 0; axis < 3; ++axis) {
      expected = expected +
                 arange(view.size(axis)).reshape(Shape{1, 1, 1}.with(axis, -1)) * view.array().strides()[axis];
    }
    EXPECT_TRUE(near(view.contiguous(), expected, 0, 0)) << shape << order;
  }
}

}  // namespace
}  // namespace cairn::test
