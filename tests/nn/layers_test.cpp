#include <cmath>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/gradcheck.h"
#include "cairn/autograd/ops.h"
#include "cairn/nn/activations.h"
#include "cairn/nn/attention.h"
#include "cairn/nn/init.h"
#include "cairn/nn/normalization.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

namespace init = nn::init;

class Layers : public testing::Test {
  void SetUp() override { manual_seed(0); }
};

/// The sample's mean and standard deviation are within five standard errors, and it keeps to its bounds.
void expect_distribution(const Tensor& sample, double mean, double std, double low = -HUGE_VAL,
                         double high = HUGE_VAL) {
  const Tensor x = sample.to(DType::f64);
  const double error = std / std::sqrt(x.numel());
  EXPECT_NEAR(x.mean().item(), mean, 5 * error);
  EXPECT_NEAR(stddev(x).item(), std, 5 * std::numbers::sqrt2 * error);
  EXPECT_GE(min(sample).item<float>(), static_cast<float>(low));
  EXPECT_LE(max(sample).item<float>(), static_cast<float>(high));
}

void expect_uniform(const Tensor& sample, double bound) {
  expect_distribution(sample, 0, bound / std::numbers::sqrt3, -bound, bound);
}

TEST_F(Layers, InitialisersHaveTheirDistributions) {
  const Shape shape{100, 50, 4};  // The fans are 200 in and 400 out.
  expect_distribution(init::uniform(shape, 1, 3), 2, 1 / std::numbers::sqrt3, 1, 3);
  expect_distribution(init::normal(shape, -1, 0.5, {DType::bf16}), -1, 0.5);
  expect_uniform(init::xavier_uniform(shape, 2), 2 * std::sqrt(6.0 / 600));
  expect_distribution(init::xavier_normal(shape), 0, std::sqrt(2.0 / 600));
  expect_uniform(init::kaiming_uniform(shape), std::sqrt(6.0 / 200));
  expect_distribution(init::kaiming_normal(shape, {.gain = 1, .fan = init::Fan::out}), 0, 0.05);
}

TEST_F(Layers, TruncatedNormalHasItsMomentsInTheCentreAndInTheTails) {
  const auto density = [](double x) { return std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi); };
  const auto tail = [](double x) { return std::erfc(x / std::numbers::sqrt2) / 2; };
  for (const auto& [a, b] :
       {std::pair{-2.0, 2.0}, {0.0, 50.0}, {-0.1, 0.2}, {1.0, 2.0}, {6.0, 100.0}, {-3.0, -2.0}}) {
    SCOPED_TRACE(fmt::format("[{}, {}]", a, b));
    const double mass = tail(a) - tail(b);
    const double mean = (density(a) - density(b)) / mass;
    const double variance = 1 + (a * density(a) - b * density(b)) / mass - mean * mean;
    expect_distribution(init::trunc_normal({10000}, 1, 0.5, 1 + a / 2, 1 + b / 2), 1 + mean / 2,
                        std::sqrt(variance) / 2, 1 + a / 2, 1 + b / 2);
  }
}

TEST_F(Layers, InitialisersUseTheProvidedGeneratorAndRejectInvalidArguments) {
  Generator a(3), b(3);
  EXPECT_TRUE(same_bits(init::trunc_normal({9}, 0, 1, -1, 1, {.generator = &a}),
                        init::trunc_normal({9}, 0, 1, -1, 1, {.generator = &b})));
  EXPECT_EQ(default_generator().state(), RandomKey{});
  EXPECT_TRUE(throws([] { init::uniform({1}, 2, 1); }, "[2, 1) is not a finite range"));
  EXPECT_TRUE(throws([] { init::normal({1}, 0, -1); }, "std -1"));
  EXPECT_TRUE(throws([] { init::normal({1}, 0, 1, {DType::i64}); }, "must be floating, not i64"));
  EXPECT_TRUE(throws([] { init::trunc_normal({1}, 0, 1, 2, 2); }, "no values in [2, 2]"));
  EXPECT_TRUE(throws([] { init::xavier_normal({4}); }, "at least two axes, but the shape is [4]"));
}

TEST_F(Layers, LinearAndEmbeddingStartAsPyTorchs) {
  const nn::Linear layer(16, 1000);
  expect_uniform(layer.weight, 0.25);
  expect_uniform(layer.bias, 0.25);
  expect_distribution(nn::Embedding(100, 100).weight, 0, 1);
  EXPECT_TRUE(throws([] { nn::Linear(-1, 2).training(); }, "Linear: sizes must not be negative: -1 -> 2"));
  EXPECT_TRUE(throws([] { nn::Linear(Parameter(ones({2}))).training(); }, "must have two axes"));
}

TEST_F(Layers, LinearTakesEitherLayout) {
  const Tensor weight = tensor({1.F, 2.F, 3.F, 4.F, 5.F, 6.F}, {{3, 2}});
  nn::Linear row_major(2, 3), transposed(2, 3, {.bias = false, .layout = WeightLayout::in_out});
  row_major.load_state_dict({{"weight", weight}, {"bias", ones({3})}});
  transposed.load_state_dict({{"weight", weight.transpose()}});
  EXPECT_TRUE(same_bits(row_major(tensor({1.F, 10.F})), tensor({22.F, 44.F, 66.F})));
  EXPECT_TRUE(same_bits(transposed(tensor({1.F, 10.F})), tensor({21.F, 43.F, 65.F})));
  EXPECT_EQ(transposed.settings(), "2 -> 3, no bias");
}

TEST_F(Layers, NormsComputeTheirFormulasAndNarrowOnlyWhenAsked) {
  const Tensor x = tensor({1.F, 7.F});
  EXPECT_TRUE(near(nn::LayerNorm(2, {.eps = 16})(x), tensor({-0.6, 0.6}), 1e-6, 0));
  EXPECT_TRUE(near(nn::RMSNorm(2, {.eps = 0, .affine = false})(x), tensor({0.2, 1.4}), 1e-6, 0));
  EXPECT_EQ(nn::LayerNorm(2, {.bias = false}).parameters().size(), 1U);
  EXPECT_TRUE(nn::LayerNorm(2, {.affine = false}).parameters().empty());
  EXPECT_TRUE(throws([&] { nn::RMSNorm(3, {.affine = false})(x); }, "shape [2] does not end in the width 3"));
  EXPECT_EQ(nn::RMSNorm(2, {.autocast_output = true})(x).dtype(), DType::f32);
  const Autocast mode(DType::bf16);
  EXPECT_EQ(nn::LayerNorm(2)(x).dtype(), DType::f32);
  EXPECT_EQ(nn::LayerNorm(2, {.autocast_output = true})(x).dtype(), DType::bf16);
}

TEST_F(Layers, ActivationsCallTheirOpsAndDropoutIsIdentityInEvalMode) {
  const Tensor x = randn({1000});
  EXPECT_TRUE(same_bits(nn::ReLU()(x), relu(x)));
  EXPECT_TRUE(same_bits(nn::GELU()(x), gelu(x)));
  EXPECT_TRUE(same_bits(nn::GELUTanh()(x), gelu_tanh(x)));
  EXPECT_TRUE(same_bits(nn::SiLU()(x), silu(x)));
  EXPECT_TRUE(same_bits(nn::LeakyReLU(0.2)(x), leaky_relu(x, 0.2)));
  Generator generator(5), same(5);
  nn::Dropout drop(0.25, &generator);
  EXPECT_TRUE(same_bits(drop(x), dropout(x, 0.25, &same)));
  drop.eval();
  EXPECT_TRUE(same_bits(drop(x), x));
  EXPECT_TRUE(throws([] { nn::Dropout(1.5).training(); }, "must be in [0, 1], not 1.5"));
}

TEST_F(Layers, RotaryTablesAreAccurateAtLongPositionsAndStayF32) {
  nn::RotaryEmbedding embedding(8, 500000);
  embedding.to(DType::bf16);
  const std::vector<int64_t> positions{0, 3, 100'001, 16'777'217};
  std::vector<double> cosines, sines;
  for (const int64_t position : positions) {
    for (int i = 0; i < 4; ++i) {
      const long double angle = position * std::pow(500000.0L, -i / 4.0L);
      cosines.push_back(static_cast<double>(std::cos(angle)));
      sines.push_back(static_cast<double>(std::sin(angle)));
    }
  }
  const nn::RotaryTables tables = embedding(tensor(positions), DType::bf16);
  EXPECT_EQ(tables.cos.dtype(), DType::f32);
  EXPECT_TRUE(near(tables.cos, tensor(cosines, {{4, 4}}), 0, 1e-7));
  EXPECT_TRUE(near(tables.sin, tensor(sines, {{4, 4}}), 0, 1e-7));
  EXPECT_TRUE(throws([] { nn::RotaryEmbedding(7).training(); }, "positive and even, not 7"));
}

TEST_F(Layers, RotaryAttentionDependsOnlyOnDistances) {
  nn::MultiheadAttention layer(8, 2);
  nn::RotaryEmbedding embedding(4);
  const Tensor x = randn({2, 5, 8});
  const Tensor from_zero = layer(x, {.rotary = embedding(arange(5))});
  EXPECT_TRUE(
      near(layer(x, {.rotary = embedding(stack({arange(7, 12), arange(1000, 1005)}))}), from_zero, 0, 1e-5));
  EXPECT_FALSE(allclose(layer(x), from_zero, 0, 1e-3));
}

TEST_F(Layers, CrossAttentionEqualsALoopOverGroupedHeads) {
  nn::MultiheadAttention layer(10, 4, {.kv_heads = 2, .head_width = 3, .context_width = 7, .dropout = 0.5});
  layer.to(DType::f64);
  layer.eval();
  const Tensor x = randn({2, 4, 10}, {DType::f64}), context = randn({2, 5, 7}, {DType::f64});
  const Tensor padding = tensor({1, 1, 1, 0, 0, 1, 0, 1, 1, 1}, {{2, 5}});
  const Tensor mask = tril(ones({4, 5}, {DType::boolean}), 2), bias = randn({4, 4, 5}, {DType::f64});

  Tensors heads;
  for (int head = 0; head < 4; ++head) {
    const Tensor q = split(layer.q_proj(x), 3, -1)[head];
    const Tensor k = split(layer.k_proj(context), 3, -1)[head / 2];
    const Tensor v = split(layer.v_proj(context), 3, -1)[head / 2];
    const Tensor scores = matmul(q, k.transpose()) / std::sqrt(3.0) + bias[head];
    heads.push_back(matmul(softmax(where(logical_and(mask, padding.unsqueeze(1) == 1), scores, -HUGE_VAL)), v));
  }
  const auto attend = [&](const Tensors& inputs) {
    return layer(inputs[0], inputs[1], {.padding_mask = padding, .mask = mask, .bias = bias});
  };
  const Tensor expected = layer.o_proj(cat(heads, -1));
  EXPECT_TRUE(near(attend({x, context}), expected, 0, 1e-12));
  layer.train();
  EXPECT_FALSE(allclose(attend({x, context}), expected));
  EXPECT_NO_THROW(gradcheck(attend, {Tensor(x).requires_grad_(), Tensor(context).requires_grad_()}));
}

TEST_F(Layers, AttentionErrorsNameTheSizes) {
  EXPECT_TRUE(
      throws([] { nn::MultiheadAttention(10, 4).training(); }, "a width of 10 cannot be divided into 4 heads"));
  EXPECT_TRUE(
      throws([] { nn::MultiheadAttention(8, 4, {.kv_heads = 3}).training(); }, "4 heads cannot share 3"));
  nn::MultiheadAttention layer(8, 2);
  const Tensor x = ones({2, 3, 8});
  EXPECT_TRUE(throws([&] { layer(x[0]); }, "must be [batch, length, width], not [3, 8]"));
  EXPECT_TRUE(throws([&] { layer(x, {.padding_mask = ones({2, 3})}); }, "of shape [2, 3], not f32 [2, 3]"));
  EXPECT_TRUE(throws([&] { layer(x, {.padding_mask = arange(3)}); }, "of shape [2, 3], not i64 [3]"));
  EXPECT_TRUE(throws([&] { layer(x, {.rotary = nn::RotaryEmbedding(4)(arange(1))}); }, "do not fit 3 queries"));
}

}  // namespace
}  // namespace cairn::test
