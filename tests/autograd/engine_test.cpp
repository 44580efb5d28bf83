#include "cairn/autograd/engine.h"

#include <thread>

#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/checkpoint/checkpoint.h"
#include "cairn/tensor/memory.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

Tensor leaf(std::initializer_list<float> values) { return tensor(values).requires_grad_(); }
testing::AssertionResult is(const Tensor& actual, std::initializer_list<float> expected) {
  return same_bits(actual, tensor(expected));
}

TEST(Backward, LeafStoresADenseGradientWithoutCopyingOrOverwritingIt) {
  const Tensor x = zeros({2, 3}).requires_grad_(), incoming = randn({3, 2}), copy = incoming * 1;
  x.transpose().backward(incoming);
  EXPECT_EQ(x.grad().array().storage(), incoming.array().storage());
  x.transpose().backward(incoming);
  EXPECT_TRUE(same_bits(x.grad(), copy.transpose() * 2));
  EXPECT_TRUE(same_bits(incoming, copy));
}

TEST(Backward, SumsOverPathsAndAccumulatesOverPasses) {
  const Tensor x = leaf({1, 2});
  EXPECT_FALSE(x.grad().defined());
  const Tensor y = x * x;
  sum(y * x + y).backward();
  EXPECT_TRUE(is(x.grad(), {5, 16}));
  const Tensor first = x.grad();
  sum(x).backward();
  EXPECT_TRUE(is(x.grad(), {6, 17}));
  EXPECT_TRUE(is(first, {5, 16}));
  x.zero_grad();
  EXPECT_FALSE(x.grad().defined());
}

TEST(Backward, TakesSeveralOutputsWithTheirGradients) {
  const Tensor x = leaf({1, 2});
  const Tensor y = x * 3;
  backward({y, sum(y * y), x}, {tensor({1.F, 10.F}), {}, tensor({0.5, 0.5})});
  EXPECT_TRUE(is(x.grad(), {3 + 18 + 0.5, 30 + 36 + 0.5}));
}

TEST(Backward, UndoesBroadcastingAndPromotion) {
  const Tensor x = leaf({1, 2});
  sum(x * full({3, 2}, 2, {DType::f64})).backward();
  EXPECT_TRUE(is(x.grad(), {6, 6}));
}

TEST(Backward, ReadsTheValuesOfTheForwardPass) {
  const Tensor x = leaf({1, 2});
  Tensor factor = tensor({3.F, 4.F});
  const Tensor y = sum(x * factor);
  factor += 100;
  factor.assign_slice(0, 0, 1, zeros({1}));
  y.backward();
  EXPECT_TRUE(is(x.grad(), {3, 4}));
}

TEST(Backward, FreesSavedTensorsUnlessTheGraphIsRetained) {
  const Tensor x = leaf({1, 2});
  const auto activations = [] { return memory_stats()[MemoryCategory::activations].live; };
  const int64_t before = activations();
  const Tensor y = sum(square(x + 1));
  y.backward({.retain_graph = true});
  EXPECT_EQ(activations(), before + 8 + 4);
  y.backward();
  EXPECT_EQ(activations(), before + 4);
  EXPECT_TRUE(
      throws([&] { y.backward(); }, "freed the tensors that square saved; give that pass retain_graph"));
  EXPECT_TRUE(is(x.grad(), {8, 12}));
}

TEST(Backward, RecordedPassStoresADifferentiableGradientWithoutACycle) {
  const int64_t before = memory_stats().total.live;
  {
    const Tensor x = leaf({2});
    (x * x * x).backward({.create_graph = true});
    EXPECT_TRUE(is(grad({x.grad()}, {x}, {.retain_graph = true})[0], {12}));
  }
  EXPECT_EQ(memory_stats().total.live, before);
}

TEST(Backward, RunsRulesInReverseOrderOfCreation) {
  const Tensor x = leaf({1});
  const Tensors branches{x + 0, x + 1, x + 2};
  std::vector<int> order;
  for (int i = 0; i < 3; ++i) {
    branches[i].register_hook([&order, i](const Tensor&) {
      order.push_back(i);
      return Tensor();
    });
  }
  (branches[1] * branches[0] + branches[2]).backward();
  EXPECT_EQ(order, (std::vector{2, 1, 0}));
}

TEST(Backward, FailedPassRemovesNewGradientsAndInvalidatesAccumulatedOnes) {
  const Tensor early = leaf({1}), fresh = leaf({2}), accumulated = leaf({3});
  accumulated.backward();
  early.register_hook([](const Tensor&) -> Tensor { fail("the hook broke"); });
  EXPECT_TRUE(throws([&] { (exp(early) * fresh * accumulated).backward(); }, "the hook broke"));
  EXPECT_FALSE(fresh.grad().defined());
  EXPECT_TRUE(throws([&] { accumulated.grad(); }, "call zero_grad"));
  accumulated.backward();
  EXPECT_TRUE(throws([&] { accumulated.grad(); }, "call zero_grad"));
  accumulated.zero_grad();
  accumulated.backward();
  EXPECT_TRUE(is(accumulated.grad(), {1}));
}

TEST(Backward, ErrorsNameTheCause) {
  const Tensor x = leaf({1, 2});
  EXPECT_TRUE(throws([&] { sum(x.detach()).backward(); }, "does not depend on anything that requires"));
  EXPECT_TRUE(throws([&] { (x * 2).backward(); }, "an output of shape [2] needs a gradient"));
  EXPECT_TRUE(throws([&] { x.backward(ones({3})); }, "has shape [3], but the output has shape [2]"));
  EXPECT_TRUE(throws([&] { backward({x}, {x, x}); }, "got 2 gradients for 1 outputs"));
  EXPECT_TRUE(throws([&] { exp(x).grad(); }, "for the result of exp"));
  EXPECT_TRUE(throws([&] { arange(2).requires_grad_(); }, "this one is i64"));
  EXPECT_TRUE(throws([&] { Tensor().backward(); }, "undefined"));
  EXPECT_TRUE(throws([&] { grad({sum(x)}, {ones({1})}); }, "input 0 does not require a gradient"));
  EXPECT_TRUE(throws([&] { grad({sum(x)}, {x, leaf({1})}); }, "do not depend on input 1"));
  EXPECT_TRUE(throws([&] { ones({1}).register_hook({}); }, "does not require a gradient"));
  EXPECT_FALSE(x.grad().defined());
}

TEST(Grad, ReachesIntermediatesRepeatsAndUnusedInputs) {
  const Tensor x = leaf({1, 2});
  const Tensor y = x * 3;
  const Tensors g =
      grad({y * y}, {y, x, y, leaf({0})}, {.output_grads = {tensor({1.F, 2.F})}, .allow_unused = true});
  EXPECT_TRUE(is(g[0], {6, 24}));
  EXPECT_TRUE(is(g[1], {18, 72}));
  EXPECT_TRUE(is(g[2], {6, 24}));
  EXPECT_FALSE(g[3].defined());
  EXPECT_FALSE(g[0].requires_grad());
  EXPECT_FALSE(x.grad().defined());
}

TEST(Grad, RunsAndFreesOnlyTheRulesItNeeds) {
  const Tensor x = leaf({0});
  const Tensor early = exp(x);
  const Profiler profiler;
  grad({early * early}, {early});
  EXPECT_EQ(profiler.stats(Phase::backward, "exp").calls, 0);
  EXPECT_TRUE(is(grad({early}, {x})[0], {1}));
}

TEST(Grad, SupportsHigherOrdersAndDifferentiatesTheOutputGradient) {
  const Tensor x = leaf({2});
  Tensor y = x * x * x * x;
  for (const float expected : {32.F, 48.F, 48.F, 24.F}) {
    y = grad({y}, {x}, {.create_graph = true})[0];
    EXPECT_EQ(y.item(), expected);
  }
  const Tensor v = leaf({5});
  const Tensor product = grad({x * x}, {x}, {.output_grads = {v}, .create_graph = true})[0];
  EXPECT_TRUE(is(grad({product}, {v})[0], {4}));
}

TEST(Modes, NoGradAndDetachCutTheGraph) {
  Tensor x = leaf({3});
  {
    const NoGrad no_grad;
    EXPECT_FALSE((x * 2).requires_grad());
    x -= 1;  // Stays a leaf.
    const GradMode enabled(true);
    EXPECT_TRUE((x * 2).requires_grad());
  }
  const Tensor y = x * x.detach();
  const NoGrad no_grad;
  y.backward();
  EXPECT_TRUE(is(x.grad(), {2}));
  EXPECT_FALSE(grad_enabled());
}

TEST(Hooks, ReceiveTheCompleteGradientOnceAndChainInOrder) {
  const Tensor x = leaf({1});
  const Tensor y = x * 2;
  Tensors seen;
  y.register_hook([&](const Tensor& g) { return seen.emplace_back(g).to(DType::f64) + 1; });
  HookHandle second = y.register_hook([&](const Tensor& g) { return seen.emplace_back(g) * 10; });
  const Tensor loss = y * 3 + y;
  loss.backward({.retain_graph = true});
  ASSERT_EQ(seen.size(), 2U);
  EXPECT_TRUE(is(seen[0], {4}));
  EXPECT_TRUE(is(seen[1], {5}));
  EXPECT_TRUE(is(x.grad(), {100}));
  second.remove();
  EXPECT_TRUE(is(grad({loss}, {x})[0], {10}));
}

TEST(Hooks, MayRemoveThemselvesAndRunAPassOfTheirOwn) {
  const Tensor x = leaf({1}), other = leaf({3});
  std::optional<HookHandle> handle;
  handle = x.register_hook([&](const Tensor& g) {
    handle->remove();
    const GradMode enabled(true);
    return g * grad({other * other}, {other})[0];
  });
  x.backward();
  x.backward();
  EXPECT_TRUE(is(x.grad(), {7}));
}

TEST(Hooks, BelongToOneOutputAndMustKeepItsShape) {
  const Tensor x = leaf({1, 2});
  const Tensors parts = split(x, 1);
  parts[1].register_hook([](const Tensor& g) { return -g; });
  EXPECT_TRUE(is(grad({parts[0] + parts[1]}, {x})[0], {1, -1}));
  x.register_hook([](const Tensor& g) { return sum(g); });
  EXPECT_TRUE(throws([&] { sum(x).backward(); }, "a hook returned shape [] for a gradient of shape [2]"));
}

TEST(Threads, HaveTheirOwnModesAndMayShareAParameter) {
  constexpr int kSteps = 500;
  const Parameter weight(ones({64}));
  const NoGrad only_here;
  const Profiler profiler;
  const auto train = [&](int scale) {
    for (int step = 0; step < kSteps; ++step)
      checkpoint([&] { return sum(square(weight * scale)); }).backward();
  };
  std::thread first(train, 1), second(train, 2);
  first.join();
  second.join();
  EXPECT_EQ(profiler.stats().calls, 0);
  EXPECT_TRUE(same_bits(weight.grad(), full({64}, kSteps * (2.0 + 8.0))));
}

TEST(Profiler, CountsCallsAndFlopsByPhaseAndNests) {
  const Tensor a = ones({2, 3}).requires_grad_(), b = ones({3, 5}).requires_grad_();
  const Profiler outer;
  const Tensor loss = checkpoint([&] { return sum(square(matmul(a, b))); });
  const Profiler inner;
  loss.backward();
  EXPECT_EQ(outer.stats(Phase::forward, "matmul").flops, 60);
  EXPECT_EQ(outer.stats(Phase::replay, "matmul").flops, 60);
  EXPECT_EQ(outer.stats(Phase::backward, "matmul").flops, 120);
  EXPECT_EQ(outer.stats({}, "matmul").calls, 4);
  EXPECT_EQ(inner.stats({}, "matmul").calls, 3);
  EXPECT_EQ(inner.stats(Phase::forward).calls, 0);
  EXPECT_NE(outer.table().find("matmul                      backward         2"), std::string::npos)
      << outer.table();
}

}  // namespace
}  // namespace cairn::test
