// Misuse of the API that would give a silently wrong result must fail to compile, or throw.
// tests/scripts/discarded_results_test.sh covers discarded results.
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/nn/pooling.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

struct Registrar : nn::Module {
  using Module::add_buffer;
  using Module::add_parameter;
};
using AddedParameter = decltype(Registrar().add_parameter("weight", Tensor()));
using AddedBuffer = decltype(Registrar().add_buffer("mean", Tensor()));

template <class From>
constexpr bool kCopiesToTensor = std::is_convertible_v<From, Tensor> || std::is_constructible_v<Tensor, From> ||
                                 std::is_assignable_v<Tensor&, From>;
static_assert(!kCopiesToTensor<AddedParameter> && !std::is_convertible_v<AddedParameter, const Tensor&>);
static_assert(std::is_convertible_v<AddedParameter, Parameter&> && kCopiesToTensor<Parameter&>);
static_assert(!kCopiesToTensor<AddedBuffer> && std::is_convertible_v<AddedBuffer, Tensor&>);

// clang-format off
template <class Target>
constexpr int count_tensor_assignments() {
  return int{requires(Tensor y) { std::declval<Target>() = y; }} +
         int{requires { std::declval<Target>() = Tensor(); }} +
         int{requires(Tensor y) { std::declval<Target>() += y; }} +
         int{requires(Tensor y) { std::declval<Target>() -= y; }} +
         int{requires(Tensor y) { std::declval<Target>() *= y; }} +
         int{requires(Tensor y) { std::declval<Target>() /= y; }} +
         int{requires(Tensor y) { std::declval<Target>().assign_slice(0, 0, 1, y); }};
}
// clang-format on
static_assert(count_tensor_assignments<Tensor&>() == 7);
static_assert(count_tensor_assignments<decltype(Tensor().select(1, 0))>() == 0);
static_assert(count_tensor_assignments<decltype(Tensor()[0])>() == 0);
static_assert(count_tensor_assignments<decltype(Parameter().grad())>() == 0);
static_assert(count_tensor_assignments<Parameter&>() == 0);
static_assert(!std::is_assignable_v<Array, Array> && std::is_assignable_v<Array&, Array>);
static_assert(!std::is_assignable_v<Parameter, Parameter> && std::is_assignable_v<Parameter&, Parameter>);

enum NamedAxis { kRows };

template <class Function>
constexpr bool accepts_only_integer_axes(Function /*function*/) {
  return std::invocable<Function, Tensor, int> && std::invocable<Function, Tensor, int64_t> &&
         std::invocable<Function, Tensor, size_t> && std::invocable<Function, Tensor, NamedAxis> &&
         !std::invocable<Function, Tensor, double> && !std::invocable<Function, Tensor, float> &&
         !std::invocable<Function, Tensor, bool>;
}
#define ASSERT_INTEGER_AXIS(...) \
  static_assert(accepts_only_integer_axes([](Tensor&& x, auto axis) -> decltype(void(__VA_ARGS__)) {}))

#pragma GCC diagnostic ignored "-Wunused-parameter"
ASSERT_INTEGER_AXIS(x.size(axis));
ASSERT_INTEGER_AXIS(x.flatten(axis));
ASSERT_INTEGER_AXIS(x.flatten(0, axis));
ASSERT_INTEGER_AXIS(x.unflatten(axis, {1}));
ASSERT_INTEGER_AXIS(x.squeeze(axis));
ASSERT_INTEGER_AXIS(x.unsqueeze(axis));
ASSERT_INTEGER_AXIS(x.permute({0, axis}));
ASSERT_INTEGER_AXIS(x.transpose(axis));
ASSERT_INTEGER_AXIS(x.transpose(0, axis));
ASSERT_INTEGER_AXIS(x.slice(axis, 0));
ASSERT_INTEGER_AXIS(x.select(axis, 0));
ASSERT_INTEGER_AXIS(x.assign_slice(axis, 0, 1, x));
ASSERT_INTEGER_AXIS(x.sum(axis));
ASSERT_INTEGER_AXIS(x.mean(axis));
ASSERT_INTEGER_AXIS(x.array().size(axis));
ASSERT_INTEGER_AXIS(x.array().sliced(axis, 0, 1));
ASSERT_INTEGER_AXIS(x.array().transposed(0, axis));
ASSERT_INTEGER_AXIS(sum(x, axis));
ASSERT_INTEGER_AXIS(sum(x, {axis}));
ASSERT_INTEGER_AXIS(sum(x, {0, axis}));
ASSERT_INTEGER_AXIS(mean(x, axis));
ASSERT_INTEGER_AXIS(sum_of_squares(x, axis));
ASSERT_INTEGER_AXIS(var(x, axis));
ASSERT_INTEGER_AXIS(stddev(x, axis));
ASSERT_INTEGER_AXIS(max(x, axis));
ASSERT_INTEGER_AXIS(min(x, axis));
ASSERT_INTEGER_AXIS(any(x, axis));
ASSERT_INTEGER_AXIS(all(x, axis));
ASSERT_INTEGER_AXIS(logsumexp(x, axis));
ASSERT_INTEGER_AXIS(norm(x, 2, axis));
ASSERT_INTEGER_AXIS(normalize(x, 2, axis));
ASSERT_INTEGER_AXIS(cosine_similarity(x, x, axis));
ASSERT_INTEGER_AXIS(cumsum(x, axis));
ASSERT_INTEGER_AXIS(softmax(x, axis));
ASSERT_INTEGER_AXIS(log_softmax(x, axis));
ASSERT_INTEGER_AXIS(split(x, 1, axis));
ASSERT_INTEGER_AXIS(split_with_sizes(x, {1}, axis));
ASSERT_INTEGER_AXIS(chunk(x, 1, axis));
ASSERT_INTEGER_AXIS(unbind(x, axis));
ASSERT_INTEGER_AXIS(cat({x, x}, axis));
ASSERT_INTEGER_AXIS(stack({x, x}, axis));
ASSERT_INTEGER_AXIS(flip(x, axis));
ASSERT_INTEGER_AXIS(roll(x, 1, axis));
ASSERT_INTEGER_AXIS(repeat_interleave(x, 1, axis));
ASSERT_INTEGER_AXIS(gather(x, axis, x));
ASSERT_INTEGER_AXIS(scatter_add(x, axis, x, x));
ASSERT_INTEGER_AXIS(index_select(x, axis, x));
ASSERT_INTEGER_AXIS(index_add(x, axis, x, x));
ASSERT_INTEGER_AXIS(argmax(x, axis));
ASSERT_INTEGER_AXIS(argmin(x, axis));
ASSERT_INTEGER_AXIS(sort(x, {axis}));
ASSERT_INTEGER_AXIS(topk(x, 1, {axis}));
ASSERT_INTEGER_AXIS(dropout(x, 0.5, RandomKey{}, axis, RandomPartition{}));
ASSERT_INTEGER_AXIS(nn::Unflatten(axis, {1}));

template <class T>
constexpr bool kIsKeepDim = requires(Tensor x, T keepdim) {
  sum(x, 0, keepdim);
};
static_assert(kIsKeepDim<bool> && !kIsKeepDim<int>);

TEST(Misuse, AxisBeyondThirtyTwoBitsIsNotTruncated) {
  EXPECT_TRUE(throws([] { softmax(ones({2}), int64_t{1} << 32); }, "axis 4294967296"));
}

TEST(Misuse, AssignRejectsAValueWithAGraph) {
  const Parameter weight(tensor({2.F})), gain(tensor({3.F}));
  EXPECT_TRUE(throws([&] { weight.assign(weight * gain); }, "the value requires a gradient"));
  EXPECT_TRUE(throws([&] { weight.assign(gain); }, "the value requires a gradient"));
  EXPECT_EQ(weight.value().item(), 2);
  weight.assign((weight * gain).detach());
  EXPECT_EQ(weight.value().item(), 6);
  const NoGrad no_grad;
  weight.assign(gain);
  EXPECT_EQ(weight.value().item(), 3);
}

TEST(Misuse, UpdatingACopyOfALeafThrows) {
  const Tensor weight = tensor({2.F}).requires_grad_();
  Tensors copies{weight};
  square(weight).backward();
  const NoGrad no_grad;
  EXPECT_TRUE(throws([&] { copies[0] -= copies[0].grad(); }, "copy of a leaf"));
  EXPECT_TRUE(throws([&] { copies[0] *= 0.5; }, "copy of a leaf"));
  EXPECT_TRUE(throws([&] { copies[0].assign_slice(0, 0, 1, ones({})); }, "copy of a leaf"));
  EXPECT_EQ(copies[0].item(), 2);
}

TEST(Misuse, UpdatingACopyThrowsBeforeAnyGradientExists) {
  const Tensor leaf = tensor({2.F}).requires_grad_();
  const Parameter weight(tensor({2.F}));
  Tensors copies{leaf, weight};
  const NoGrad no_grad;
  EXPECT_TRUE(throws([&] { copies[0] *= 0.5; }, "copy of a leaf"));
  EXPECT_TRUE(throws([&] { copies[1] *= 0.5; }, "use Parameter::assign"));
}

TEST(Misuse, GradientStepOnACopyThrowsWithGradEnabled) {
  const Tensor leaf = tensor({2.F}).requires_grad_();
  const Parameter weight(tensor({2.F}));
  (leaf * weight).backward();
  for (Tensor& copy : Tensors{leaf, weight}) EXPECT_TRUE(throws([&] { copy -= copy.grad(); }, "is a copy of"));
}

TEST(Misuse, CopyOfALeafMayTakeADifferentiableStep) {
  const Tensor weight = tensor({2.F}).requires_grad_();
  Tensor fast_weight = weight;
  fast_weight -= 0.25 * grad({square(fast_weight)}, {fast_weight}, {.create_graph = true})[0];
  square(fast_weight).backward();
  EXPECT_EQ(weight.grad().item(), 1);  // The derivative of (weight / 2)^2.
}

TEST(Misuse, DiscardedUpdateOfACopyThrowsInTheNextBackwardPass) {
  const auto check_updates = [](const auto& weight) {
    const std::vector<std::function<void()>> updates{
        [&] { [](Tensor copy, const Tensor& gradient) { copy -= gradient; }(weight, weight.grad()); },
        [&] { Tensors{weight}[0].assign_slice(0, 0, 1, zeros({})); },
        [&] {
          for (Tensor& copy : Tensors{weight}) (copy *= 0.5) -= 1;
        }};
    for (const bool is_grad_enabled : {false, true}) {
      for (const std::function<void()>& update : updates) {
        square(weight).backward();
        {
          const GradMode mode(is_grad_enabled);
          update();
        }
        EXPECT_TRUE(throws([&] { square(weight).backward(); }, "was updated and then discarded"));
      }
    }
  };
  check_updates(tensor({2.F}).requires_grad_());
  check_updates(Parameter(tensor({2.F})));
}

TEST(Misuse, TrainingLoopThatUpdatesAListOfCopiesThrowsAtItsSecondStep) {
  const auto check_loop = [](const auto& weight, bool is_grad_enabled) {
    Tensors copies;
    const auto run_step = [&] {
      square(weight).backward();
      const GradMode mode(is_grad_enabled);
      if (copies.empty()) copies.push_back(weight);
      copies[0] -= 0.25 * weight.grad();
    };
    run_step();
    EXPECT_TRUE(throws(run_step, "the original is not being trained"));
  };
  for (const bool is_grad_enabled : {false, true}) {
    check_loop(tensor({2.F}).requires_grad_(), is_grad_enabled);
    check_loop(Parameter(tensor({2.F})), is_grad_enabled);
  }
}

TEST(Misuse, FirstOrderFastWeightsMayTakeSeveralSteps) {
  const Tensor weight = tensor({8.F}).requires_grad_();
  Tensor fast_weight = weight;
  for (int step = 0; step < 3; ++step) {
    square(fast_weight).backward();
    fast_weight -= 0.25 * weight.grad();
    weight.zero_grad();
  }
  EXPECT_EQ(fast_weight.item(), 1);
}

TEST(Misuse, ArgumentMayBeUpdatedAfterItsGradientWasRead) {
  const auto perturb = [](Tensor x) {
    x += 0.5 * sign(x.grad());
    return x;
  };
  const Tensor input = tensor({2.F}).requires_grad_();
  for (int step = 0; step < 2; ++step) {
    square(input).backward();
    const NoGrad no_grad;
    EXPECT_EQ(perturb(input).item(), 2.5);
    (void)perturb(input);
  }
  square(input).backward();
  EXPECT_EQ(input.grad().item(), 3 * 4);
}

TEST(Misuse, MovingAverageMayStartAsACopyAndRemainUnread) {
  const Parameter weight(tensor({2.F}));
  Tensor average;
  for (int step = 0; step < 3; ++step) {
    square(weight).backward();
    const NoGrad no_grad;
    if (!average.defined()) average = weight;
    weight.assign(weight - 0.25 * weight.take_grad());
    average *= 0.5;
    average += 0.5 * weight;
  }
  EXPECT_EQ(average.item(), 0.625);  // Of 2, then 1, 0.5 and 0.25.
}

TEST(Misuse, ForwardFunctionMayUpdateItsArgumentUnderNoGrad) {
  const auto add_one = [](Tensor x) { return x += 1; };
  const Tensor leaf = tensor({2.F}).requires_grad_();
  const Tensors listed_leaves{tensor({2.F}).requires_grad_()};
  const Parameter weight(tensor({2.F}));
  Tensor target;
  {
    const NoGrad no_grad;
    const Tensors results{add_one(leaf), add_one(listed_leaves[0]), add_one(weight)};
    for (const Tensor& result : results) EXPECT_FALSE(result.requires_grad());
    target = sum(stack(results));
  }
  (leaf * listed_leaves[0] * weight * target).backward();
  EXPECT_EQ(leaf.grad().item(), 2 * 2 * 9);
  EXPECT_EQ(weight.grad().item(), 2 * 2 * 9);
}

TEST(Misuse, BackwardThroughAStaleCopyOfALeafThrows) {
  Tensor weight = tensor({2.F}).requires_grad_();
  const Tensor snapshot = weight, old_loss = square(weight);
  int hook_calls = 0;
  weight.register_hook([&](const Tensor& /*grad*/) { return ++hook_calls, Tensor(); });
  {
    const NoGrad no_grad;
    weight += 1;
  }
  EXPECT_EQ((weight - snapshot).item(), 1);
  EXPECT_TRUE(throws([&] { square(snapshot).backward(); }, "stale copy of a leaf"));
  old_loss.backward();
  square(weight).backward();
  EXPECT_EQ(weight.grad().item(), 4 + 6);
  EXPECT_EQ(hook_calls, 2);
}

TEST(Misuse, LeavesThatExistOnlyInAListAreUpdatedByReference) {
  Tensors weights{tensor({8.F}).requires_grad_()};
  const Tensors initial_weights = weights;
  for (int step = 0; step < 3; ++step) {
    square(weights[0]).backward();
    const NoGrad no_grad;
    for (Tensor& weight : weights) {
      weight -= 0.25 * weight.grad();
      weight.zero_grad();
    }
  }
  EXPECT_EQ(weights[0].item(), 1);
  EXPECT_EQ(initial_weights[0].item(), 8);
}

TEST(Misuse, GradientStepOnACopyOfAParameterThrows) {
  const Parameter weight(tensor({2.F}));
  square(weight).backward();
  Tensors copies{weight, weight};
  const Tensor gradient = grad({square(weight)}, {copies[1]})[0];
  const NoGrad no_grad;
  EXPECT_TRUE(throws([&] { copies[0] -= copies[0].grad(); }, "use Parameter::assign"));
  EXPECT_TRUE(throws([&] { copies[1] -= gradient; }, "use Parameter::assign"));

  Tensor activation = weight;  // As in a forward pass.
  activation += 1;
  EXPECT_EQ(activation.item(), 3);
}

}  // namespace
}  // namespace cairn::test
