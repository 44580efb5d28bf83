// Bad arguments get an error that names the op and the real values, and gradcheck finds bad rules.
#include <cmath>

#include "cairn/autograd/gradcheck.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using ErrorCases = std::vector<std::pair<std::function<void()>, std::string_view>>;

class Errors : public testing::Test {
 protected:
  static void expect_errors(const ErrorCases& error_cases) {
    const int64_t live = memory_stats().total.live;
    for (const auto& [invalid_call, message] : error_cases) EXPECT_TRUE(throws(invalid_call, message));
    EXPECT_EQ(memory_stats().total.live, live);
  }

  const Tensor x = ones({2, 3});
  const Tensor ints = ones({2, 3}, {DType::i64});
  const Tensor mask = x > 0;
};

// clang-format off
TEST_F(Errors, Elementwise) {
  expect_errors({
      {[&] { x + ones({4}); }, "add: shapes do not broadcast: [2, 3] and [4]"},
      {[&] { x * Tensor(); }, "mul: an argument is an undefined tensor"},
      {[&] { maximum(1, 2); }, "maximum: at least one argument must be a tensor"},
      {[&] { mask - mask; }, "sub: not defined for bool"},
      {[&] { -mask; }, "neg: not defined for bool"},
      {[&] { where(x, x, x); }, "where: the condition must be bool, not f32"},
      {[&] { masked_fill(x, ints, 0); }, "masked_fill: the mask must be bool, not i64"},
      {[&] { masked_fill(x, mask.transpose(), 0); }, "masked_fill: shapes do not broadcast: [2, 3] and [3, 2]"},
      {[&] { masked_fill(ints, mask, -INFINITY); }, "-inf does not fit in i64"},
      {[&] { floor_divide(ints, 0); }, "floor_divide: integer division by zero"},
      {[&] { remainder(ints, arange(3)); }, "remainder: integer division by zero"},
      {[&] { pow(ints, -1); }, "pow: integers have no negative power"},
      {[&] { dropout(x, 1.5); }, "dropout: the probability must be in [0, 1], not 1.5"},
  });
}

TEST_F(Errors, SelectionsAndComposedLosses) {
  expect_errors({
      {[&] { masked_select(x, ints); }, "masked_select: the mask must be bool, not i64"},
      {[&] { masked_select(x, mask.transpose()); }, "masked_select: shapes do not broadcast: [2, 3] and [3, 2]"},
      {[&] { bincount(ints); }, "bincount: the indices must have one axis, not shape [2, 3]"},
      {[&] { bincount(x[0]); }, "bincount: indices must be i64 or i32, not f32"},
      {[&] { bincount(arange(-2, 4)); }, "bincount: cannot count indices from -2 to 3"},
      {[&] { bincount(ints[0], -1); }, "bincount: minlength must not be negative, but is -1"},
      {[&] { roll(x, 1, 2); }, "roll: axis 2"},
      {[&] { normalize(x[0]); }, "normalize: axis 1"},
      {[&] { cosine_similarity(x, ones({2})); }, "cosine_similarity: shapes do not broadcast: [2, 3] and [2]"},
      {[&] { nll_loss(x, arange(2), {.label_smoothing = 0.1}); }, "nll_loss: label_smoothing must be 0, not 0.1"},
      {[&] { huber_loss(x, x, LossReduction::sum, 0); }, "huber_loss: delta must be positive, not 0"},
      {[&] { kl_div(x, x[0]); }, "kl_div: shapes differ: [2, 3] and [3]"},
  });
}

TEST_F(Errors, Factories) {
  expect_errors({
      {[&] { zeros({2, -3}); }, "shape [2, -3] has a negative size"},
      {[&] { ones({1 << 30, 1 << 30, 1 << 30}); }, "has more than 2^56 elements"},
      {[&] { ones({1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1}); }, "at most 10 dimensions"},
      {[&] { full({1}, 256, {DType::u8}); }, "full: 256 does not fit in u8"},
      {[&] { arange(0, 5, 0); }, "arange: steps of 0 do not lead from 0 to 5"},
      {[&] { arange(5, 0); }, "arange: steps of 1 do not lead from 5 to 0"},
      {[&] { arange(300, {DType::u8}); }, "arange: 299 does not fit in u8"},
      {[&] { randn({1}, {DType::i32}); }, "randn: the dtype must be floating, not i32"},
      {[&] { randint(3, 3, {1}); }, "randint: [3, 3) is empty"},
      {[&] { randperm(300, {DType::u8}); }, "randperm: 299 does not fit in u8"},
      {[&] { randperm(-1); }, "randperm: shape [-1] has a negative size"},
      {[&] { bernoulli(x * 2); }, "bernoulli: a probability is not in [0, 1]"},
      {[&] { multinomial(-x, 1); }, "multinomial: a weight is negative"},
      {[&] { multinomial(x, 4); }, "multinomial: a row has fewer than 4 positive weights"},
  });
}

TEST_F(Errors, ViewsAndShapes) {
  expect_errors({
      {[&] { x.reshape({4, -1}); }, "reshape: shape [2, 3] cannot become [4, -1]"},
      {[&] { x.reshape({-1, -1}); }, "reshape: shape [-1, -1] has more than one -1"},
      {[&] { x.unflatten(1, {2, 2}); }, "unflatten: shape [3] cannot become [2, 2]"},
      {[&] { x.permute({0}); }, "permute: the order [0] does not name every axis of shape [2, 3]"},
      {[&] { x.permute({1, -1}); }, "permute: axis 1 appears twice in [1, -1]"},
      {[&] { x.transpose(0, 2); }, "transpose: axis 2 is out of range for shape [2, 3]"},
      {[&] { x.unsqueeze(3); }, "unsqueeze: axis 3 is out of range for shape [2, 3]"},
      {[&] { x.expand({4, 3}); }, "expand: shape [2, 3] does not broadcast to [4, 3]"},
      {[&] { x.slice(0, 0, 2, -1); }, "slice: the step must be positive, not -1"},
      {[&] { x[2]; }, "select: index 2 is out of range for axis 0 of shape [2, 3]"},
      {[&] { Tensor().shape(); }, "the tensor is undefined"},
      {[&] { cat({}); }, "cat: there are no tensors"},
      {[&] { cat({x, x.transpose()}); }, "cat: shapes [2, 3] and [3, 2] may differ only on axis 0"},
      {[&] { stack({x, x[0]}); }, "stack: shapes differ: [2, 3] and [3]"},
      {[&] { split(x, 0); }, "split: the size must be positive, not 0"},
      {[&] { split_with_sizes(x, {1, 1}, 1); }, "split: the sizes add up to 2, not to axis 1 of shape [2, 3]"},
      {[&] { pad(x, {1}); }, "pad: 1 amounts are not a pair"},
      {[&] { pad(x, {-2, -2}); }, "pad: amounts -2 and -2 crop more than axis 1 of shape [2, 3] has"},
      {[&] { pad(x, {3, 0}, {PadMode::reflect}); },
       "pad: axis 1 of shape [2, 3] is too short to reflect by 3 and 0"},
      {[&] { tril(x[0]); }, "tril: the tensor needs two axes, but its shape is [3]"},
  });
}

TEST_F(Errors, Indices) {
  const Tensor late = where(arange(100'000) == 99'999, 7, 0);  // On the last thread.
  expect_errors({
      {[&] { gather(x, 1, x); }, "gather: indices must be i64 or i32, not f32"},
      {[&] { gather(x, 1, ints.transpose()); },
       "gather: an index of shape [3, 2] does not fit shape [2, 3] along axis 1"},
      {[&] { gather(x, 1, ints * 3); }, "gather: index 3 is out of range"},
      {[&] { gather(x, 1, -ints); }, "gather: index -1 is out of range"},
      {[&] { scatter_add(x, 0, ints * 2, x); }, "scatter_add: index 2 is out of range"},
      {[&] { scatter_add(x, 0, ints, ints); }, "scatter_add: dtypes differ: f32 and i64"},
      {[&] { index_select(x, 0, ints); }, "index_select: the index must have one axis, not shape [2, 3]"},
      {[&] { index_add(x, 0, ints[0], x); }, "index_add: the values must have shape [3, 3], not [2, 3]"},
      {[&] { embedding(late, x); }, "embedding: index 7 is out of range"},
      {[&] { one_hot(ints, 1); }, "one_hot: index 1 is out of range"},
      {[&] { one_hot(ints, -1); }, "one_hot: the number of classes must be positive, not -1"},
  });
}

TEST_F(Errors, Reductions) {
  expect_errors({
      {[&] { sum(x, -3); }, "sum: axis -3 is out of range for shape [2, 3]"},
      {[&] { mean(ints); }, "mean: the tensor must be floating, not i64"},
      {[&] { var(x, {0, 0}); }, "var: axis 0 appears twice"},
      {[&] { max(zeros({0, 3}), 0); }, "max: an empty axis of shape [0, 3] has no maximum"},
      {[&] { argmin(zeros({0})); }, "argmin: axis 0 of shape [0] is empty"},
      {[&] { norm(x, 0); }, "norm: p must be positive, not 0"},
      {[&] { topk(x, 4); }, "topk: cannot take 4 along axis 1 of shape [2, 3]"},
      {[&] { softmax(ints); }, "softmax: the tensor must be floating, not i64"},
      {[&] { layer_norm(x, ones({2})); },
       "layer_norm: an input of shape [2, 3] does not end in the parameter's shape [2]"},
      {[&] { rms_norm(x, ones({3}, {DType::f64})); }, "rms_norm: dtypes differ: f32 and f64"},
  });
}

TEST_F(Errors, Products) {
  expect_errors({
      {[&] { matmul(ones({8, 64}), ones({32, 16})); }, "matmul: inner dimensions differ: [8, 64] x [32, 16]"},
      {[&] { matmul(ones({2, 1, 1}), ones({3, 1, 1})); },
       "matmul: batch axes: shapes do not broadcast: [2] and [3]"},
      {[&] { matmul(x, x[0].to(DType::bf16)); }, "matmul: dtypes differ: f32 and bf16"},
      {[&] { matmul(ints, ints[0]); }, "matmul: operands must be floating, not i64 and i64"},
      {[&] { linear(x, ones({3, 2})); },
       "linear: an input of shape [2, 3] does not fit a weight of shape [3, 2]"},
      {[&] { linear(x, x, x[0]); }, "linear: a bias of shape [3] does not fit a weight of shape [2, 3]"},
      {[&] { einsum("ij,jk", {x}); }, "einsum: 'ij,jk' takes 2 operands, not 1"},
      {[&] { einsum("", {}); }, "einsum: '' takes 1 operands, not 0"},
      {[&] { einsum("ij,jk", {x, x}); },
       "einsum: 'j' in 'ij,jk' has size 3, but size 2 in operand 1 of shape [2, 3]"},
      {[&] { einsum("i->i", {x}); }, "einsum: 'i' in 'i->i' does not fit operand 0 of shape [2, 3]"},
      {[&] { einsum("...ijk", {x}); }, "does not fit operand 0 of shape [2, 3]"},
      {[&] { einsum("ii", {x}); }, "einsum: 'i' repeats in 'ii', but its axes of shape [2, 3] differ in size"},
      {[&] { einsum("ij->k", {x}); }, "einsum: the output's 'k' is in no operand of 'ij->k'"},
      {[&] { einsum("ij->ii", {x}); }, "einsum: 'i' repeats in the output of 'ij->ii'"},
      {[&] { einsum("i2", {x}); }, "may hold only letters and one '...'"},
      {[&] { einsum("...i...", {x}); }, "may hold only letters and one '...'"},
      {[&] { einsum("ij->i->j", {x}); }, "may hold only letters and one '...'"},
      {[&] { einsum("ij,ij", {x, ints}); }, "einsum: dtypes differ: f32 and i64"},
  });
}

TEST_F(Errors, AttentionAndLosses) {
  const Tensor q = ones({1, 4, 2, 8}), k = ones({1, 2, 3, 8});
  expect_errors({
      {[&] { attention(x, k, k); }, "attention: q [2, 3], k [1, 2, 3, 8] and"},
      {[&] { attention(q, ones({1, 3, 3, 8}), ones({1, 3, 3, 8})); }, "4 query heads cannot share 3 key heads"},
      {[&] { attention(q, k.slice(3, 1), k); }, "[1, 2, 3, 7]"},
      {[&] { attention(q, k, k.slice(2, 1)); }, "[1, 2, 2, 8]"},
      {[&] { attention(q, k, k.to(DType::f64)); }, "one floating dtype, not f32, f32 and f64"},
      {[&] { attention(q, k, k, {.mask = x}); }, "attention: the mask must be bool, not f32"},
      {[&] { attention(q, k, k, {.mask = mask.transpose()}); },
       "attention: a mask of shape [3, 2] does not broadcast"},
      {[&] { attention(q, k, k, {.bias = mask}); }, "attention: the bias must be floating, not bool"},
      {[&] { attention(q, k, k, {.dropout = -0.5}); }, "attention: dropout must be in [0, 1], not -0.5"},
      {[&] { rotary(x, x, x); }, "rotary: the last axis of shape [2, 3] must have an even size"},
      {[&] { cross_entropy(x, ints[0]); },
       "cross_entropy: targets of shape [3] must have the input's shape [2, 3]"},
      {[&] { cross_entropy(x, ones({2})); }, "cross_entropy: targets must be i64 or i32, not f32"},
      {[&] { cross_entropy(x, full({2}, 77)); }, "77"},
      {[&] { cross_entropy(x, arange(2), {.label_smoothing = 1.5}); }, "must be in [0, 1], not 1.5"},
      {[&] { linear_cross_entropy(x, ones({5, 4}), arange(2)); }, "does not fit a weight of shape [5, 4]"},
      {[&] { linear_cross_entropy(x, x, full({2}, -77)); }, "-77"},
      {[&] { mse_loss(x, x[0]); }, "mse_loss: shapes differ: [2, 3] and [3]"},
  });
}
// clang-format on

/// x², whose rule is wrong in one way.
class FaultySquare final : public Op {
 public:
  enum Fault : uint8_t { none, gradient, recorded_gradient, detached_input, detached_gradient };
  explicit FaultySquare(Fault fault) : fault_(fault) {}

  std::string_view name() const override { return "faulty_square"; }
  Arrays forward(std::span<Array> inputs) const override { return {square(Tensor(inputs[0])).array()}; }
  void save(Saver& saver) const override { saver.input(0); }
  Tensors backward(Backward& context) const override {
    const Tensor x = fault_ == detached_input ? context.input(0).detach() : context.input(0);
    const Tensor g = fault_ == detached_gradient ? context.grad().detach() : context.grad();
    const bool is_faulty = fault_ == gradient || (fault_ == recorded_gradient && context.recording());
    return {g * x * where(x == 5, is_faulty ? 2.1 : 2.0, full_like(x, 2))};
  }

 private:
  Fault fault_;
};

TEST(Gradcheck, NamesTheInputAndElementOfEachKindOfFault) {
  const Tensor x = arange(1, 7, 1, {DType::f64}).reshape({2, 3}).requires_grad_();
  const auto run = [&](FaultySquare::Fault fault, int order) {
    gradcheck([=](const Tensors& in) { return in[0] + call(FaultySquare(fault), in[1]); }, {arange(3), x},
              {order});
  };
  EXPECT_NO_THROW(run(FaultySquare::none, 2));
  EXPECT_NO_THROW(run(FaultySquare::detached_input, 1));
  EXPECT_TRUE(throws([&] { run(FaultySquare::gradient, 1); }, "the gradient for input 1, element [1, 1], is "));
  EXPECT_TRUE(throws([&] { run(FaultySquare::recorded_gradient, 2); },
                     "the recorded gradient for input 1, element [1, 1]"));
  EXPECT_TRUE(throws([&] { run(FaultySquare::detached_input, 2); },
                     "the second derivative for input 1, element [0, 0], is 0, but finite differences give "));
  EXPECT_TRUE(throws([&] { run(FaultySquare::detached_gradient, 2); }, "for the result's gradient"));
  EXPECT_FALSE(x.grad().defined());
}

TEST(Gradcheck, AcceptsRandomOpsAndRepeatedInputsAndRejectsUnsupportedInputs) {
  const Tensor x = linspace(1, 2, 8, {DType::f64}).requires_grad_();
  const auto first = [](const Tensors& in) { return in[0]; };
  EXPECT_NO_THROW(gradcheck([](const Tensors& in) { return dropout(in[0] * in[1], 0.5); }, {x, x, x}, {2}));
  EXPECT_TRUE(throws([&] { gradcheck([](const Tensors& in) { return in[0].detach(); }, {x}); }, "is 0, but"));
  EXPECT_TRUE(throws([&] { gradcheck([](const Tensors& in) { return sqrt(-in[0]); }, {x}); }, "nan"));
  EXPECT_TRUE(throws([&] { gradcheck(first, {x.to(DType::f32)}); }, "input 0 must be f64, not f32"));
  EXPECT_TRUE(throws([&] { gradcheck(first, {x.detach()}); }, "no input requires a gradient"));
  EXPECT_TRUE(throws([&] { gradcheck(first, {x}, {3}); }, "the order must be 1 or 2, not 3"));
}

}  // namespace
}  // namespace cairn::test
