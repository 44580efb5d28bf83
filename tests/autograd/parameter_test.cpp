// Parameters, and the mixed precision that reads them.
#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/parameter_shard.h"
#include "cairn/autograd/profiler.h"
#include "cairn/tensor/memory.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

int64_t live(MemoryCategory category) { return memory_stats()[category].live; }

TEST(Parameter, ReadKeepsItsValueAndCopiesShareTheSlot) {
  const Parameter weight(tensor({2.F}));
  Parameter tied;
  tied = weight;
  const Tensor old = weight;
  const Tensor loss = old * tied;
  tied.assign(tensor({5.0}));
  EXPECT_TRUE(same_bits(weight, tensor({5.F})));
  EXPECT_EQ(old.item(), 2);
  loss.backward();
  EXPECT_EQ(weight.grad().item(), 4);
  EXPECT_FALSE(Parameter().read().defined());
}

TEST(Parameter, AdoptsATemporaryAndCopiesOnWriteOnlyIfShared) {
  Tensor value = ones({8});
  const std::byte* address = value.array().bytes();
  const int64_t before = live(MemoryCategory::parameters);
  const Parameter weight(std::move(value));
  EXPECT_EQ(live(MemoryCategory::parameters), before + 32);
  EXPECT_EQ(ParameterShard(weight).get_value().pin_writable().bytes(), address);

  const Tensor loss = sum(square(weight));
  *ParameterShard(weight).get_value().pin_writable().data<float>() = 100;
  loss.backward();
  EXPECT_TRUE(same_bits(weight.grad(), full({8}, 2.0)));
  EXPECT_EQ(live(MemoryCategory::parameters), before + 32);
}

TEST(Parameter, HookGetsTheSumOfAllUsesOnceAndSurvivesAConversion) {
  const Parameter weight(tensor({3.F}));
  Tensors seen;
  weight.register_hook([&](const Tensor& g) { return seen.emplace_back(g); });
  (weight * weight + weight).backward();
  weight.to({}, DType::f64);
  EXPECT_TRUE(same_bits(weight.grad(), tensor({7.0})));
  (weight * 2).backward();
  ASSERT_EQ(seen.size(), 2U);
  EXPECT_TRUE(same_bits(seen[0], tensor({7.F})));
  EXPECT_TRUE(same_bits(weight.grad(), tensor({9.0})));
}

TEST(Parameter, GradientIsTakenSetAndChecked) {
  const Parameter weight(ones({2}));
  weight.set_grad(tensor({1.0, 2.0}));
  const int64_t allocations = memory_stats().allocations;
  weight.set_grad(weight.take_grad() * 2);
  EXPECT_EQ(memory_stats().allocations, allocations);
  EXPECT_TRUE(same_bits(weight.grad(), tensor({2.F, 4.F})));
  EXPECT_TRUE(throws([&] { weight.set_grad(ones({3})); }, "shape [3] does not fit a parameter of shape [2]"));
  EXPECT_TRUE(throws([&] { weight.assign(ones({})); }, "shape [] does not fit a parameter of shape [2]"));
  EXPECT_TRUE(throws([&] { weight.to({}, DType::i32); }, "must stay floating"));
  EXPECT_TRUE(throws([] { Parameter(arange(2)).id(); }, "must be floating, not i64"));
  EXPECT_TRUE(throws([] { Parameter().shape(); }, "undefined"));
}

TEST(Parameter, GradientsAccumulateInPlaceOneWeightAtATime) {
  constexpr int64_t kWeightBytes = 128 * 128 * 4;
  Parameters weights;
  for (int i = 0; i < 4; ++i) weights.emplace_back(eye(128));
  const auto loss = [&] {
    Tensor x = ones({1, 128});
    for (const Parameter& weight : weights) x = linear(linear(x, weight), weight);
    return sum(x);
  };
  const int64_t before = live(MemoryCategory::gradients);
  loss().backward();
  EXPECT_EQ(live(MemoryCategory::gradients), before + 4 * kWeightBytes);
  const std::byte* address = weights[0].grad().array().bytes();
  const int64_t start = memory_stats().total.live;
  reset_peak_memory();
  loss().backward();
  // Both uses of a weight go into one buffer, which joins the stored gradient before the next is made.
  EXPECT_LT(memory_stats().total.peak - start - memory_stats()[MemoryCategory::workspace].peak,
            kWeightBytes * 3 / 2);
  EXPECT_EQ(weights[0].grad().array().bytes(), address);
  EXPECT_TRUE(same_bits(weights[0].grad(), full({128, 128}, 4.0)));
}

TEST(Parameter, UsesAreSummedInF32) {
  // Counting in bf16 stops at 256.
  for (const DType stored : {DType::f32, DType::bf16}) {
    const Parameter weight(ones({1, 1}, {stored}));
    const Tensor x = ones({1, 1}, {DType::bf16});
    const Autocast mode(DType::bf16);
    Tensors uses;
    for (int i = 0; i < 512; ++i) uses.push_back(i % 2 == 0 ? linear(x, weight) : x * weight);
    const Tensor loss = sum(cat(uses));
    EXPECT_TRUE(same_bits(grad({loss}, {weight}, {.retain_graph = true})[0], full({1, 1}, 512, {stored})));
    loss.backward();
    EXPECT_TRUE(same_bits(weight.grad(), full({1, 1}, 512, {stored})));
  }
}

TEST(Parameter, ASingleUseOfSixteenBitsIsNotWidened) {
  const Parameter weight(ones({256, 256}, {DType::bf16}));
  const Tensor slope = randn({256, 256}, {DType::bf16});
  const Tensor y = weight * 2;
  const int64_t before = memory_stats().allocations;
  y.backward(slope);
  EXPECT_EQ(memory_stats().allocations - before, 1);
  EXPECT_TRUE(same_bits(weight.grad(), slope * 2));
}

TEST(Parameter, ASingleUseThatBroadcastsOrCastsIsRoundedOnce) {
  // Each product with the slope is past the range of f16.
  const Tensor x = tensor<float>({300, -299}).to(DType::f16), slope = full({2}, 300, {DType::f16});
  const Parameter scale(ones({1}, {DType::f16}));
  (x * scale).backward(slope);
  EXPECT_EQ(scale.grad().item<double>(), 300);

  const Parameter weight(ones({1, 1}, {DType::bf16}));
  const Tensor large = full({1, 1}, 512, {DType::f16});
  const Autocast mode(DType::f16);
  linear(large, weight).backward(large);
  EXPECT_EQ(weight.grad().item<double>(), 512 * 512);
}

TEST(Autocast, ChoosesTheDtypeOfProductsOnlyAndNests) {
  const Tensor x = eye(2);
  const Autocast mode(DType::bf16);
  EXPECT_EQ(matmul(x, x).dtype(), DType::bf16);
  EXPECT_EQ(exp(x).dtype(), DType::f32);
  EXPECT_EQ(mse_loss(matmul(x, x), x).dtype(), DType::f32);
  EXPECT_EQ(matmul(x.to(DType::f64), x.to(DType::f64)).dtype(), DType::f64);
  for (const DType dtype : {DType::f16, DType::f32}) {
    const Autocast inner(dtype);
    EXPECT_EQ(matmul(x, x).dtype(), dtype);
  }
  EXPECT_TRUE(throws([] { const Autocast wrong(DType::i32); }, "must be bf16, f16 or f32, not i32"));
  EXPECT_EQ(autocast_dtype(x), DType::bf16);
}

TEST(Autocast, MasterWeightsGetUnroundedGradientsAndTheirCastsAreNotSaved) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Parameter weight(full({16, 16}, 1 + 0x1p-12));
    const Tensor x = ones({2049, 16}, {dtype}).requires_grad_();
    const int64_t before = live(MemoryCategory::activations);
    const Tensor loss = [&] {
      const Autocast mode(dtype);
      return sum(linear(x, weight).to(DType::f32));
    }();
    EXPECT_EQ(live(MemoryCategory::activations), before + 4);
    EXPECT_EQ(loss.item(), 2049 * 16 * 16);
    const Profiler profiler;
    loss.backward();
    EXPECT_EQ(profiler.stats(Phase::replay, "to").calls, 1);
    EXPECT_TRUE(same_bits(weight.grad(), full({16, 16}, 2049.0)));  // Neither 16-bit type represents 2049.
    EXPECT_TRUE(same_bits(x.grad(), full({2049, 16}, 16, {dtype})));
  }
}

TEST(Autocast, SecondDerivativesReachTheMasterWeight) {
  const Parameter weight(full({1, 1}, 3.0));
  const Tensor x = full({1, 1}, 2.0).requires_grad_();
  const Autocast mode(DType::bf16);
  const Tensor slope = grad({matmul(matmul(x, weight), x)}, {x}, {.create_graph = true})[0];
  square(slope).backward();
  EXPECT_TRUE(same_bits(weight.grad(), full({1, 1}, 96.0)));
}

}  // namespace
}  // namespace cairn::test
