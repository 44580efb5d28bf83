// The contract of `TensorOptimizer`. Sharding and resuming are in dist/custom_optimizer_test.cpp.
#include "cairn/autograd/autocast.h"
#include "tests/optim/custom_optimizers.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using optim::TensorUpdate;

class LambdaOptimizer final : public optim::TensorOptimizer {
 public:
  LambdaOptimizer(const Parameters& parameters, std::vector<std::string> names,
                  std::function<void(TensorUpdate&)> function)
      : TensorOptimizer("Lambda", std::move(names)), function_(std::move(function)) {
    add_group(parameters, {{"lr", 1}});
  }

 private:
  void update(TensorUpdate& operands) override { function_(operands); }

  std::function<void(TensorUpdate&)> function_;
};

Parameter make_parameter(const Tensor& value) {
  Parameter parameter(value);
  parameter.set_grad(ones_like(value));
  return parameter;
}

template <class Algorithm>
void expect_reference_values(DType dtype, double tolerance) {
  manual_seed(1);
  const Tensor initial_value = randn({7, 5}).to(dtype);
  const Tensors gradients = unbind(randn({6, 7, 5}).to(dtype));
  const Parameter parameter(initial_value);
  Algorithm optimizer({parameter});
  for (const Tensor& gradient : gradients) {
    parameter.set_grad(gradient);
    optimizer.step();
  }
  EXPECT_TRUE(near(parameter.value(), compute_reference<Algorithm>(initial_value, gradients), 0, tolerance));
}

TEST(TensorOptimizer, MatchesScalarReferences) {
  expect_reference_values<Lion>(DType::f32, 1e-6);
  expect_reference_values<Lion>(DType::f64, 1e-14);
  expect_reference_values<AmsGrad>(DType::f32, 1e-6);
  expect_reference_values<AmsGrad>(DType::f64, 1e-14);
  expect_reference_values<RowNormalized>(DType::f64, 1e-14);
}

TEST(TensorOptimizer, ElementwiseUpdateNeedsTemporariesForOneTile) {
  const int64_t tile_length = RowTiling({int64_t{1} << 30}, {}).get_row_count(0);
  const Parameter parameter = make_parameter(zeros({3 * tile_length + 1}));
  Lion optimizer({parameter});
  reset_peak_memory();
  optimizer.step();
  EXPECT_LE(memory_stats()[MemoryCategory::activations].peak, 5 * tile_length * 4);
  EXPECT_EQ(min(parameter.value()).item<float>(), -0.01F);
  EXPECT_EQ(max(parameter.value()).item<float>(), -0.01F);
}

TEST(TensorOptimizer, ComputesInF32WithoutAutocastOrGradients) {
  const Parameter parameter = make_parameter(ones({2, 2}, {DType::bf16}));
  LambdaOptimizer optimizer({parameter}, {"sum"}, [](TensorUpdate& operands) {
    EXPECT_FALSE(grad_enabled());
    EXPECT_EQ(matmul(operands.value, operands.grad).dtype(), DType::f32);
    operands.buffers[0] += 1.001;
    for (int i = 0; i < 256; ++i) operands.value += 1.0 / 1024;  // Each term is below bf16's resolution.
  });
  const Autocast autocast(DType::bf16);
  optimizer.step();
  EXPECT_TRUE(same_bits(parameter.value(), full({2, 2}, 1.25, {DType::bf16})));
  EXPECT_TRUE(same_bits(Tensor(optimizer.buffer(parameter, 0)), full({2, 2}, 1.001)));
}

TEST(TensorOptimizer, ResultsMayAliasOperands) {
  const Parameter parameter = make_parameter(tensor({1.F, 2.F, 3.F, 4.F}, {2, 2}));
  Tensor first_value;
  LambdaOptimizer optimizer({parameter}, {"previous"}, [&](TensorUpdate& operands) {
    if (operands.step == 1) first_value = operands.value;
    operands.buffers[0] = operands.value;
    operands.value = operands.value.transpose();
  });
  optimizer.step();
  EXPECT_EQ(parameter.value().to_vector(), (std::vector<float>{1, 3, 2, 4}));
  EXPECT_EQ(first_value.to_vector(), (std::vector<float>{1, 2, 3, 4}));
  EXPECT_TRUE(same_bits(Tensor(optimizer.buffer(parameter, 0)), first_value));
}

TEST(TensorOptimizer, RejectsInvalidResultsBeforeWriting) {
  const Parameter parameter = make_parameter(ones({3}));
  std::function<void(TensorUpdate&)> corrupt;
  LambdaOptimizer optimizer({parameter}, {"mean"}, [&](TensorUpdate& operands) {
    operands.value += 1;
    corrupt(operands);
  });
  corrupt = [](TensorUpdate& operands) { operands.buffers[0] = mean(operands.grad); };
  EXPECT_TRUE(throws([&] { optimizer.step(); }, "Lambda: update changed the shape of mean from [3] to []"));
  corrupt = [](TensorUpdate& operands) { operands.value = Tensor(); };
  EXPECT_TRUE(throws([&] { optimizer.step(); }, "update left value undefined"));
  corrupt = [](TensorUpdate& operands) { operands.buffers.clear(); };
  EXPECT_TRUE(throws([&] { optimizer.step(); }, "buffer count from 1 to 0"));
  EXPECT_TRUE(same_bits(parameter.value(), ones({3})));
  EXPECT_EQ(optimizer.steps(parameter), 0);
  EXPECT_TRUE(throws(
      [&] {
        LambdaOptimizer({parameter}, {"a", "b", "a"}, corrupt);
      },
      "duplicate buffer name 'a'"));
}

TEST(TensorOptimizer, FailureAfterTheFirstWriteBlocksFurtherSteps) {
  LambdaOptimizer optimizer({make_parameter(ones({1})), make_parameter(ones({2}))}, {},
                            [](TensorUpdate& operands) { operands.value += operands.grad.item(); });
  EXPECT_TRUE(throws([&] { optimizer.step(); }, "must have one element"));
  EXPECT_TRUE(throws([&] { optimizer.step(); }, "load a save"));
}

}  // namespace
}  // namespace cairn::test
