// The two ways to extend autograd: custom ops and saved-tensor hooks.
#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/gradcheck.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/autograd/saved.h"
#include "cairn/checkpoint/checkpoint.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

/// Outputs: a * b, exp(a), and the integer position of a's maximum.
class Triple final : public Op {
 public:
  std::string_view name() const override { return "triple"; }
  Arrays forward(std::span<Array> inputs) const override {
    const Tensor a(inputs[0]), b(inputs[1]);
    return {(a * b).array(), exp(a).array(), argmax(a).array()};
  }
  void save(Saver& saver) const override {
    if (saver.needs(1)) saver.input(0);
    if (!saver.needs(0)) return;
    saver.input(1);
    saver.output(1);
  }
  Tensors backward(Backward& context) const override {
    Tensors gradients(2);
    if (context.needs(0))
      gradients[0] = context.grad(0) * context.input(1) + context.grad(1) * context.output(1);
    if (context.needs(1)) gradients[1] = context.grad(0) * context.input(0);
    return gradients;
  }
};

/// An op that is the identity, but for the parts that a test replaces.
struct Custom final : Op {
  std::string_view name() const override { return "custom"; }
  Arrays forward(std::span<Array> inputs) const override { return on_forward(inputs); }
  void save(Saver& saver) const override { on_save(saver); }
  Tensors backward(Backward& context) const override {
    return on_backward ? on_backward(context) : Op::backward(context);
  }

  std::function<Arrays(std::span<Array>)> on_forward = [](std::span<Array> inputs) {
    return Arrays{inputs[0]};
  };
  std::function<void(Saver&)> on_save = [](Saver& saver) { saver.input(0); };
  std::function<Tensors(Backward&)> on_backward;
};

TEST(CustomOp, HasSecondDerivativesBroadcastsAndIsReplayed) {
  const Tensors inputs{randn({2, 3}, {DType::f64}).requires_grad_(), randn({3}, {DType::f64}).requires_grad_()};
  for (const int used : {0, 1}) {
    const auto f = [&](const Tensors& x) { return sin(dispatch(std::make_shared<Triple>(), x)[used]) + x[1]; };
    EXPECT_NO_THROW(gradcheck(f, inputs, {.order = 2}));
    EXPECT_NO_THROW(gradcheck([&](const Tensors& x) { return checkpoint(f, x); }, inputs, {.order = 2}));
  }
  const Profiler profiler;
  EXPECT_FALSE(dispatch(std::make_shared<Triple>(), inputs)[2].requires_grad());
  EXPECT_EQ(profiler.stats().calls, 1);
  EXPECT_EQ(profiler.stats(Phase::forward, "triple").flops, 6);
}

TEST(CustomOp, OverwritesAnInputOnlyIfNothingElseCanSeeIt) {
  Custom clear;
  clear.on_forward = [](std::span<Array> inputs) {
    const Array out = std::move(inputs[0]).writable();
    *out.data<float>() = 0;
    return Arrays{out};
  };
  clear.on_backward = [](Backward& context) { return Tensors{context.input(0)}; };
  Tensor x = ones({1});
  EXPECT_EQ(call(clear, x).item(), 0);
  EXPECT_EQ(x.item(), 1);
  const std::byte* address = x.array().bytes();
  EXPECT_EQ(call(clear, std::move(x)).array().bytes(), address);

  const Tensor leaf = ones({1}).requires_grad_();
  EXPECT_EQ(grad({call(clear, leaf + 1)}, {leaf})[0].item(), 2);
}

TEST(CustomOp, ForwardRunsWithoutAutocast) {
  Custom op;
  op.on_forward = [](std::span<Array> x) { return Arrays{matmul(Tensor(x[0]), Tensor(x[0])).array()}; };
  const Autocast mode(DType::bf16);
  EXPECT_EQ(call(op, eye(2)).dtype(), DType::f32);
}

TEST(CustomOp, MayReturnNoGradient) {
  Custom op;
  op.on_backward = [](Backward&) { return Tensors(1); };
  const Tensor x = ones({1}).requires_grad_();
  call(op, exp(x)).backward();
  EXPECT_FALSE(x.grad().defined());
}

TEST(CustomOp, ErrorsNameTheCause) {
  const auto fails = [](auto Custom::*part, const auto& replacement, std::string_view text) {
    Custom op;
    op.*part = replacement;
    return throws([&] { sum(call(op, ones({2}).requires_grad_())).backward(); },
                  fmt::format("custom: {}", text));
  };
  const auto rule_fails = [&](const std::function<Tensors(Backward&)>& rule, std::string_view text) {
    return fails(&Custom::on_backward, rule, text);
  };
  EXPECT_TRUE(throws([] { call(Custom(), Tensor()); }, "custom: input 0 is an undefined tensor"));
  EXPECT_TRUE(fails(
      &Custom::on_forward, [](auto) { return Arrays(1); }, "forward returned an undefined array"));
  EXPECT_TRUE(fails(
      &Custom::on_forward, [](auto) { return Arrays(); }, "forward returned no output"));
  EXPECT_TRUE(fails(
      &Custom::on_save, [](Saver& saver) { saver.input(1); }, "cannot save input 1 of 1"));
  EXPECT_TRUE(fails(
      &Custom::on_save, [](Saver& saver) { saver.output(-1); }, "cannot save output -1 of 1"));
  EXPECT_TRUE(rule_fails(nullptr, "the op has no backward rule"));
  EXPECT_TRUE(rule_fails([](Backward&) { return Tensors(2); }, "backward returned 2 gradients for 1 inputs"));
  EXPECT_TRUE(
      rule_fails([](Backward&) { return Tensors{ones({3})}; }, "backward returned shape [3] for input 0"));
  EXPECT_TRUE(rule_fails([](Backward& c) { return Tensors{c.output()}; },
                         "backward read output 0, which the op did not"));
  EXPECT_TRUE(rule_fails([](Backward& c) { return Tensors{c.grad(1)}; },
                         "backward read the gradient of output 1 of 1"));
  EXPECT_TRUE(
      rule_fails([](Backward& c) { return Tensors{ones(c.shape(1))}; }, "backward asked about input 1"));
  EXPECT_TRUE(rule_fails(
      [](Backward& c) {
        return Tensors{std::move(c.input(0)), c.input(0)};
      },
      "backward read input 0 after moving from it"));
}

TEST(CustomOp, GradientThatWasMovedFromIsNotTakenForZero) {
  Custom op;
  op.on_backward = [](Backward& context) {
    const Tensor half = std::move(context.grad()) * 0.5;
    return Tensors{half + context.grad() * 0.5};
  };
  EXPECT_TRUE(
      throws([&] { call(op, ones({1}).requires_grad_()).backward(); }, "gradient 0 after moving from it"));
}

Tensor as_tensor(const std::any& packed) { return std::any_cast<Tensor>(packed); }

TEST(SavedTensorHooks, SeeActivationsButNoParameterAndOutliveTheirScope) {
  const Parameter weight(full({3, 2}, 2.0));
  const Tensor x = full({4, 2}, 1 + 0x1p-10).requires_grad_();
  std::vector<Shape> packed;
  Tensor loss;
  {
    const SavedTensorHooks hooks(
        [&](const Tensor& saved) {
          EXPECT_FALSE(grad_enabled() || saved.requires_grad());
          packed.push_back(saved.shape());
          return saved.to(DType::bf16);
        },
        [](const std::any& stored) { return as_tensor(stored).to(DType::f32); });
    loss = sum(linear(x, weight));
  }
  loss.backward();
  EXPECT_EQ(packed, (std::vector{x.shape()}));
  EXPECT_TRUE(same_bits(weight.grad(), full({3, 2}, 4.0)));  // From the rounded copy.
  EXPECT_TRUE(same_bits(x.grad(), full({4, 2}, 6.0)));
}

TEST(SavedTensorHooks, InnermostAppliesAndARecordedPassReusesPackedTensors) {
  int outer_packs = 0, inner_packs = 0;
  const auto counting = [](int& count) {
    return [&count](const Tensor& saved) {
      ++count;
      return saved;
    };
  };
  const Tensor x = zeros({1}).requires_grad_();
  const SavedTensorHooks outer(counting(outer_packs), as_tensor);
  const Tensor y = [&] {
    const SavedTensorHooks inner(counting(inner_packs), as_tensor);
    return exp(x);
  }();
  const Tensor slope = grad({y}, {x}, {.create_graph = true})[0];
  EXPECT_EQ(inner_packs, 1);
  EXPECT_EQ(outer_packs, 1);  // The incoming gradient, but not the output again.
  EXPECT_EQ(grad({slope}, {x})[0].item(), 1);
}

TEST(SavedTensorHooks, ErrorsNameTheCause) {
  const auto unpacking = [](const Tensor& result) {
    return [result] {
      const SavedTensorHooks hooks([](const Tensor&) { return 0; }, [&](const std::any&) { return result; });
      sum(exp(ones({2}).requires_grad_())).backward();
    };
  };
  EXPECT_TRUE(throws(unpacking({}), "unpack returned an undefined tensor"));
  EXPECT_TRUE(throws(unpacking(ones({3})), "returned f32 [3] on cpu for a saved f32 [2]"));
  EXPECT_TRUE(throws(unpacking(ones({2}, {DType::f64})), "returned f64 [2]"));
  EXPECT_TRUE(throws([] { const SavedTensorHooks hooks(nullptr, as_tensor); }, "both pack and unpack"));
  EXPECT_EQ(modes().policy, nullptr);
}

}  // namespace
}  // namespace cairn::test
