// The ops that Autocast returns in f32, and losses at the limits of their dtypes.
#include "cairn/autograd/autocast.h"

#include <cmath>

#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/nn/normalization.h"
#include "cairn/tensor/memory.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using UnaryOp = std::function<Tensor(const Tensor&)>;
#define OP_CASE(...)                                          \
  {                                                           \
#__VA_ARGS__, [](const Tensor& x) { return __VA_ARGS__; } \
  }

const std::array kDevices{Device{}, Device{DeviceType::sim, 1}};

TEST(Autocast, F32ListOpsEqualTheirResultsForAnF32Input) {
  // Cairn's ops among AT_FORALL_FP32 and AT_FORALL_FP32_SET_OPT_DTYPE in ATen/autocast_mode.h.
  // clang-format off
  const std::map<std::string, UnaryOp> ops{
      OP_CASE(exp(x)), OP_CASE(expm1(x)), OP_CASE(log(x)), OP_CASE(log1p(x)), OP_CASE(reciprocal(x)),
      OP_CASE(rsqrt(x)), OP_CASE(tan(x)), OP_CASE(softplus(x)), OP_CASE(square(x)), OP_CASE(pow(x, 2)),
      OP_CASE(pow(x, 3)), OP_CASE(pow(x, 0.5)), OP_CASE(pow(x, 1.7)), OP_CASE(pow(2, x)), OP_CASE(softmax(x, 1)),
      OP_CASE(softmax(x)), OP_CASE(log_softmax(x)), OP_CASE(logsumexp(x, -1)), OP_CASE(sum(x)), OP_CASE(x.sum(1)),
      OP_CASE(cumsum(x, -1)), OP_CASE(norm(x)), OP_CASE(norm(x, 1)), OP_CASE(norm(x, 3)),
      OP_CASE(norm(x, INFINITY)), OP_CASE(normalize(x)), OP_CASE(cosine_similarity(x, flip(x, 1).detach())),
      OP_CASE(layer_norm(x)), OP_CASE(rms_norm(x)), OP_CASE(group_norm(x, 2)),
      OP_CASE(interpolate(x, {.scale_factor = 2, .mode = Interpolation::bilinear}))};
  // clang-format on
  for (const Device device : kDevices) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      const Tensor x = (rand({2, 4, 3, 19}) + 0.25).to(dtype).to(device).requires_grad_();
      const Tensor wide = x.detach().to(DType::f32).requires_grad_();
      for (const auto& [name, op] : ops) {
        SCOPED_TRACE(fmt::format("{} in {} on {}", name, dtype, device));
        const Tensor expected = op(wide), output_grad = rand_like(expected);
        EXPECT_EQ(op(x).dtype(), dtype);
        const Autocast mode(dtype);
        const Tensor actual = op(x);
        ASSERT_EQ(actual.dtype(), DType::f32);
        EXPECT_TRUE(near(actual, expected, 1e-6, 1e-6));
        EXPECT_LT(relative_error(grad({actual}, {x}, {{output_grad}})[0],
                                 grad({expected}, {wide}, {{output_grad}})[0]),
                  0x1p-8);
      }
    }
  }
}

TEST(Autocast, SummedLogProbabilitiesKeepASmallMargin) {
  // The sums are near -1420, where bf16 has a spacing of 8.
  const Tensor chosen = zeros({256, 256}, {DType::bf16});
  Tensor rejected = chosen;
  rejected.assign_slice(0, 0, 1, pad(full({1}, -0.75), {0, 255}));
  const Autocast mode(DType::bf16);
  const Tensor margin = sum(log_softmax(chosen).select(1, 0)) - sum(log_softmax(rejected).select(1, 0));
  EXPECT_NEAR(margin.item(), 0.75 + std::log((255 + std::exp(-0.75)) / 256), 1e-3);
}

TEST(Autocast, FusedPathsAndSavedInputsStayIn16Bits) {
  const Tensor x = randn({2, 4, 8, 64}, {DType::bf16}).requires_grad_();
  const Autocast mode(DType::bf16);
  EXPECT_EQ(nn::LayerNorm(64)(x).dtype(), DType::f32);
  EXPECT_EQ(nn::LayerNorm(64, {.autocast_output = true})(x).dtype(), DType::bf16);
  EXPECT_EQ(group_norm(x, 2, {}, {}, 1e-5, {.relu = true}).dtype(), DType::bf16);
  EXPECT_EQ(batch_norm(x, nullptr).dtype(), DType::bf16);
  EXPECT_EQ(interpolate(x, {.scale_factor = 2, .keep_dtype = true}).dtype(), DType::bf16);
  EXPECT_EQ(mean(gelu(x)).dtype(), DType::bf16);

  const int64_t live_before = memory_stats().total.live;
  const Tensor loss = sum(layer_norm(x)) + sum(square(x));
  EXPECT_EQ(memory_stats().total.live - live_before, 4);
}

TEST(Autocast, IndexAddPromotesItsOperands) {
  const Tensor x = ones({2}, {DType::bf16}), index = tensor({1}), values = tensor({0x1p-12F});
  EXPECT_TRUE(throws([&] { index_add(x, 0, index, values); }, "dtypes differ"));
  const Autocast mode(DType::bf16);
  EXPECT_TRUE(same_bits(index_add(x, 0, index, values), tensor({1.F, 1 + 0x1p-12F})));
  EXPECT_TRUE(same_bits(scatter_add(x, 0, index, values), tensor({1.F, 1 + 0x1p-12F})));
}

TEST(Losses, FusedF16GradientKeepsProbabilitiesBelowTheRangeOfF16) {
  constexpr double kLossScale = 1024;
  for (const Device device : kDevices) {
    for (const LossReduction reduction : {LossReduction::mean, LossReduction::sum, LossReduction::none}) {
      // The logits are 0, -18 and -1, and exp(-18) rounds to 0 in f16.
      const Parameter weight(tensor({0.F, 0.F, -18.F, 0.F, -1.F, 0.F}, {3, 2}).to(device));
      const Tensor x = tensor({1.F, 0.F}, {1, 2}).to(device), target = tensor({0}).to(device);
      const Autocast mode(DType::f16);
      (linear_cross_entropy(x, weight, target, {.reduction = reduction}) * kLossScale).backward();
      const double total = 1 + std::exp(-18) + std::exp(-1);
      const Tensor expected = tensor({1 / total - 1, std::exp(-18) / total, std::exp(-1) / total}) * kLossScale;
      EXPECT_TRUE(near(weight.grad().select(1, 0).to(Device{}), expected, 3e-3, 0));
    }
  }
}

TEST(Losses, InfiniteInputWithZeroWeightAddsNothing) {
  for (const Device device : kDevices) {
    const Tensor logits = tensor({0.F, 0.F, -INFINITY}).to(device).requires_grad_();
    const Tensor divergence =
        kl_div(log_softmax(logits), tensor({1.F, 0.F, 0.F}).to(device), LossReduction::sum);
    EXPECT_NEAR(divergence.item(), std::log(2), 1e-6);
    divergence.backward();
    EXPECT_TRUE(near(logits.grad().to(Device{}), tensor({-0.5F, 0.5F, 0.F}), 1e-6, 0));

    const Tensor scores = tensor({-INFINITY, INFINITY, -INFINITY, NAN}).to(device).requires_grad_();
    const Tensor labels = tensor({0.F, 1.F, 1.F, 0.F}).to(device);
    const Tensor losses = binary_cross_entropy_with_logits(scores, labels, LossReduction::none);
    EXPECT_TRUE(near(losses.to(Device{}), tensor({0.F, 0.F, INFINITY, NAN}), 0, 0));
    sum(losses).backward();
    EXPECT_TRUE(near(scores.grad().slice(0, 0, 3).to(Device{}), tensor({0.F, 0.F, -1.F}), 0, 1e-30));
  }
  EXPECT_TRUE(near(kl_div(tensor({-INFINITY, NAN}), tensor({1.F, 0.F}), LossReduction::none),
                   tensor({INFINITY, NAN}), 0, 0));
}

}  // namespace
}  // namespace cairn::test
