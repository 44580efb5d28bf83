#include "cairn/nn/spectral_norm.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/lora.h"
#include "cairn/nn/state_file.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

void expect_as_pytorch(const std::string& name, nn::SpectralNorm layer, bool transposed = false) {
  SCOPED_TRACE(name);
  const nn::StateDict all = nn::load_safetensors(fixture("spectral_norm.safetensors"), test_device());
  const auto get = [&](const std::string& key) { return all.at(name + "." + key); };
  const auto as_stored = [&](const std::string& key) { return transposed ? get(key).transpose() : get(key); };
  layer.to(test_device(), DType::f64);
  layer.load_state_dict(
      {{"weight", as_stored("weight")}, {"bias", get("bias")}, {"u", get("u")}, {"v", get("v")}});
  const Tensor x = get("x").requires_grad_();
  Tensors calls{layer(x), layer(x)};
  layer.eval();
  calls.push_back(layer(x));
  const Tensor y = stack(calls);
  sum(square(grad({sum(tanh(y))}, {x}, {.create_graph = true})[0])).backward();
  EXPECT_TRUE(near(y, get("y"), 1e-10, 1e-12));
  EXPECT_TRUE(near(layer.weight.grad(), as_stored("gradient"), 1e-10, 1e-12));
  EXPECT_TRUE(near(layer.u, get("last_u"), 1e-10, 1e-12));
  EXPECT_TRUE(near(layer.v, get("last_v"), 1e-10, 1e-12));
}

TEST(SpectralNorm, MatchesPyTorchToTheSecondDerivative) {
  expect_as_pytorch("linear", nn::SpectralNorm(nn::Linear(5, 3)));
  expect_as_pytorch("linear", nn::SpectralNorm(nn::Linear(5, 3, {.layout = WeightLayout::in_out})), true);
  expect_as_pytorch("conv1d", nn::SpectralNorm(nn::Conv1d(2, 3, 3)));
  expect_as_pytorch("conv2d", nn::SpectralNorm(nn::Conv2d(4, 2, 2, {.groups = 2})));
  expect_as_pytorch("transposed", nn::SpectralNorm(nn::ConvTranspose2d(2, 3, 2)));
}

TEST(SpectralNorm, StartsWithAGoodEstimateAndKeepsItInF32) {
  const Tensor diagonal = eye(3) * tensor({1.0F, -4.0F, 2.0F});
  nn::SpectralNorm layer{nn::Linear(Parameter(diagonal))};
  layer.eval();
  EXPECT_TRUE(near(layer(eye(3)), diagonal / 4, 1e-6, 0));

  nn::SpectralNorm baseline(nn::Linear(9, 7), {.power_iterations = 2}), mixed(nn::Linear(9, 7));
  baseline.weight.assign(randn({7, 9}));
  mixed.load_state_dict(baseline.state_dict());
  baseline(ones({9}));
  const Autocast precision(DType::bf16);
  mixed(ones({9}));
  EXPECT_EQ(mixed(ones({9})).dtype(), DType::bf16);
  EXPECT_TRUE(same_bits(mixed.u, baseline.u));
}

TEST(SpectralNorm, RejectsUnsupportedSettings) {
  EXPECT_TRUE(throws([] { nn::SpectralNorm(nn::Linear(2, 2), {.power_iterations = 0}); }, "positive, not 0"));
  nn::Sequential model;
  nn::Linear& adapted = model.push_back(nn::Linear(2, 2));
  nn::add_lora(model, {"0"}, {.rank = 1});
  EXPECT_TRUE(throws([&] { return nn::SpectralNorm(std::move(adapted)); }, "has adapters"));
}

}  // namespace
}  // namespace cairn::test
