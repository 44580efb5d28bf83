// Ops and layers for images.
#include <random>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/nn/activations.h"
#include "cairn/nn/channel_norm.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/convolution.h"
#include "cairn/nn/pooling.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

TensorOptions here(DType dtype = DType::f32) { return {dtype, test_device()}; }

/// Random images that lie with their channels last.
Tensor images(int64_t count, int64_t channels, int64_t height, int64_t width) {
  return randn({count, height, width, channels}, here()).permute({0, 3, 1, 2});
}

std::vector<std::string> get_keys(const nn::Module& module) {
  std::vector<std::string> keys;
  for (const auto& entry : module.state_dict()) keys.push_back(entry.first);
  return keys;
}

/// The result of `op`, and the gradients of its inputs for the same random direction in any dtype.
Tensors with_gradients(const std::function<Tensor(const Tensors&)>& op, Tensors inputs, DType dtype) {
  for (Tensor& x : inputs) x = x.to(dtype).requires_grad_();
  const Tensor y = op(inputs);
  Generator generator(3);
  const Tensor direction = randn(y.shape(), {DType::f32, y.device(), &generator}).to(DType::bf16).to(dtype);
  Tensors results = grad({y}, inputs, {.output_grads = {direction}});
  results.push_back(y);
  return results;
}

// f64 takes other kernels, which the table of op cases checks against PyTorch.
void expect_all_dtypes_agree(const std::function<Tensor(const Tensors&)>& op,
                             const std::vector<Shape>& shapes) {
  Tensors inputs;
  for (const Shape& shape : shapes) inputs.push_back(randn(shape, here()).to(DType::bf16));
  const Tensors expected = with_gradients(op, inputs, DType::f64);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensors actual = with_gradients(op, inputs, dtype), again = with_gradients(op, inputs, dtype);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_LT(relative_error(actual[i], expected[i]), dtype == DType::f32 ? 1e-5 : 0x1p-7)
          << fmt::format("{}, result {}", dtype, i);
      EXPECT_TRUE(same_bits(actual[i], again[i]));
    }
  }
}

TEST(Vision, RandomConvolutionsAgreeWithF64AndRepeatExactly) {
  manual_seed(1);
  std::mt19937 random(1);
  const auto pick = [&](std::initializer_list<int64_t> choices) {
    return choices.begin()[random() % choices.size()];
  };
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t groups = pick({1, 1, 1, 2, 16}), batch = pick({1, 3});
    const int64_t in = groups == 16 ? 1 : pick({1, 3, 16, 40}), out = groups == 16 ? 1 : pick({1, 5, 32});
    const Size2 kernel{pick({1, 1, 2, 3}), pick({1, 1, 3, 4})};
    const ConvOptions options{{pick({1, 1, 2, 3}), pick({1, 1, 2})},
                              {pick({0, 0, 1, 4}), pick({0, 0, 1})},
                              {pick({1, 1, 2}), pick({1, 1, 2})},
                              groups};
    const Shape x{batch, in * groups, pick({5, 8}), pick({7, 12})}, w{out * groups, in, kernel.h, kernel.w};
    SCOPED_TRACE(fmt::format("{} by {}, stride {}, padding {}, dilation {}", x, w, options.stride,
                             options.padding, options.dilation));
    expect_all_dtypes_agree([&](const Tensors& t) { return conv2d(t[0], t[1], t[2], options); },
                            {x, w, {w[0]}});
  }
}

// These sizes reach the CPU's own kernels, with ragged blocks and tiles, and sums that are shared among
// threads.
TEST(Vision, WideConvolutionsAgreeWithF64AloneAndAddedToARunningSum) {
  manual_seed(1);
  const int threads = num_threads();
  set_num_threads(3);
  const std::vector<std::tuple<Shape, Shape, ConvOptions>> problems{
      {{3, 64, 13, 15}, {80, 64, 3, 3}, {.padding = 1}},
      {{4, 80, 14, 12}, {64, 80, 3, 3}, {.padding = {0, 2}}},
      {{3, 16, 5, 12}, {5, 16, 1, 1}, {.stride = {1, 2}}},
      {{3, 300, 7, 7}, {290, 300, 1, 1}, {}},
      {{2, 70, 9, 11}, {150, 70, 3, 2}, {{2, 1}, {1, 3}, {1, 2}}}};
  for (const auto& problem : problems) {
    const auto& [x, w, options] = problem;
    SCOPED_TRACE(fmt::format("{} by {}", x, w));
    const auto twice = [&](const Tensors& t) {
      return stack(
          {conv2d(t[0], t[1], t[2], std::get<2>(problem)), conv2d(t[0], t[1], {}, std::get<2>(problem))});
    };
    expect_all_dtypes_agree(twice, {x, w, {w[0]}});
  }
  set_num_threads(threads);
}

TEST(Vision, WeightGradientsOfNarrowImagesAndOfWideDilatedOnesAgreeWithF64) {
  manual_seed(1);
  const std::vector<std::tuple<Shape, Shape, ConvOptions>> problems{
      {{3, 17, 4, 1}, {33, 17, 3, 3}, {{1, 3}, 1}},
      {{1, 6, 8, 1}, {4, 3, 4, 3}, {{1, 2}, {0, 1}, 1, 2}},
      {{3, 32, 3, 4}, {16, 32, 2, 4}, {{1, 5}, {0, 1}}},
      {{3, 17, 8, 70}, {64, 17, 3, 3}, {1, 1, 2}},
      {{2, 8, 14, 70}, {66, 4, 3, 1}, {{1, 2}, {1, 0}, {2, 1}, 2}}};
  for (const auto& problem : problems) {
    const auto& [x, w, options] = problem;
    SCOPED_TRACE(fmt::format("{} by {}", x, w));
    expect_all_dtypes_agree([&](const Tensors& t) { return conv2d(t[0], t[1], {}, std::get<2>(problem)); },
                            {x, w});
  }
}

TEST(Vision, NormsAndPoolingAgreeWithF64OnFullVectors) {
  manual_seed(1);
  for (const Shape& x : {Shape{2, 64, 9, 7}, Shape{3, 272, 3, 2}, Shape{2, 24, 21, 20}}) {
    SCOPED_TRACE(to_string(x));
    const Shape c{x[1]};
    expect_all_dtypes_agree(
        [](const Tensors& t) {
          return batch_norm(t[0], nullptr, t[1], t[2], {}, {t[3], true});
        },
        {x, c, c, x});
    expect_all_dtypes_agree(
        [](const Tensors& t) { return group_norm(t[0], 4, t[1], t[2], 1e-5, {.relu = true}); }, {x, c, c});
    expect_all_dtypes_agree([](const Tensors& t) { return max_pool2d(t[0], 3, {.stride = 2, .padding = 1}); },
                            {x});
    expect_all_dtypes_agree([](const Tensors& t) { return adaptive_max_pool2d(t[0], 1); }, {x});
  }
}

TEST(Vision, NormsOfLargePlanesAgreeWithThoseOfChannelsLast) {
  manual_seed(1);
  const auto channels_last = [](const Tensor& t) { return t.transpose(1, -1).contiguous().transpose(1, -1); };
  // Full vectors, a ragged end, and planes of several stretches whose last is shorter than a vector.
  for (const Shape& x : {Shape{3, 6, 16, 16}, Shape{2, 4, 13, 11}, Shape{2, 2, 8195}}) {
    SCOPED_TRACE(to_string(x));
    const Shape c{x[1]};
    BatchStatistics provided{randn(c, here(DType::f64)), rand(c, here(DType::f64)) + 0.5};
    const std::vector<std::function<Tensor(const Tensors&)>> norms{
        [](const Tensors& t) {
          return batch_norm(t[0], nullptr, t[1], t[2], {}, {t[3], true});
        },
        [&](const Tensors& t) {
          BatchStatistics running{provided.mean.to(t[0].dtype()), provided.variance.to(t[0].dtype())};
          return batch_norm(t[0], &running, t[1], t[2], {.training = false}, {t[3]});
        },
        [](const Tensors& t) { return group_norm(t[0], 2, t[1], t[2], 1e-5, {.relu = true}) * t[3]; }};
    for (const auto& op : norms) {
      Tensors inputs{randn(x, here()) + 3, randn(c, here()), randn(c, here()), randn(x, here())};
      const Tensors actual = with_gradients(op, inputs, DType::f64),
                    narrow = with_gradients(op, inputs, DType::f32);
      inputs[0] = channels_last(inputs[0]);
      const Tensors expected = with_gradients(op, inputs, DType::f64);
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_LT(relative_error(actual[i], expected[i]), 1e-12) << i;
        EXPECT_LT(relative_error(narrow[i], expected[i]), 1e-5) << i;
      }
    }
    for (const DType dtype : {DType::bf16, DType::f16}) {
      const Tensor image = randn(x, here(dtype));
      EXPECT_LT(relative_error(group_norm(image, 2), group_norm(image.to(DType::f64), 2)), 0x1p-8);
    }
    EXPECT_EQ(group_norm(randn(x, here()), 2).is_contiguous(), test_device() == Device{});
  }
}

TEST(Vision, AMeanFarFromZeroDoesNotReduceThePrecisionOfTheVariance) {
  manual_seed(1);
  const Tensor x = images(4, 16, 20, 20) + 10'000;
  for (const Tensor& input : {x, x.contiguous()}) {
    BatchStatistics running{zeros({16}, here()), ones({16}, here())};
    batch_norm(input, &running, {}, {}, {.momentum = 1});
    EXPECT_TRUE(near(running.variance, var(x.to(DType::f64), {0, 2, 3}), 1e-3, 0));
  }
}

TEST(Vision, BatchNormWithNoMomentumAveragesAllBatches) {
  nn::Sequential model(nn::BatchNorm(3, {.momentum = std::nullopt}), nn::Identity());
  model.to(test_device());
  Tensors means, variances;
  for (int batch = 1; batch <= 3; ++batch) {
    const Tensor x = images(4, 3, 2, 2) * batch + batch;
    model(x);
    means.push_back(mean(x, {0, 2, 3}));
    variances.push_back(var(x, {0, 2, 3}));
  }
  model.eval();
  model(images(4, 3, 2, 2));
  EXPECT_TRUE(near(model.state_dict().at("0.running_mean"), mean(stack(means), 0), 1e-5, 1e-6));
  EXPECT_TRUE(near(model.state_dict().at("0.running_var"), mean(stack(variances), 0), 1e-5, 1e-6));
}

TEST(Vision, MaxPoolingPropagatesNaNAndSelectsTheFirstMaximum) {
  const float low = -INFINITY;
  Tensor x = tensor(std::vector<float>{1, 1, NAN, 5, low, low}, {1, 1, 6}).to(test_device()).requires_grad_();
  const Tensor y = max_pool2d(x, {1, 2});
  y.backward(ones_like(y));
  EXPECT_TRUE(near(y.flatten(), tensor(std::vector<float>{1, NAN, low}).to(test_device()), 0, 0));
  EXPECT_EQ(x.grad().to_vector(), (std::vector<float>{1, 0, 1, 0, 1, 0}));
}

TEST(Vision, ResultsAndGradientsKeepTheirChannelsLastWithNoCopyBetweenLayers) {
  nn::Conv2d conv(8, 16, 3, {.padding = 1}), pointwise(16, 16, 1);
  nn::ConvTranspose2d up(16, 16, 2, {.stride = 2});
  nn::BatchNorm batch(16);
  nn::GroupNorm group(4, 16);
  nn::MaxPool2d largest(2);
  nn::AvgPool2d average(2);
  nn::Upsample enlarge({.scale_factor = 2, .mode = Interpolation::bilinear});
  nn::AdaptiveAvgPool2d adaptive(2);
  for (nn::Module* layer : std::initializer_list<nn::Module*>{&conv, &pointwise, &up, &batch, &group})
    layer->to(test_device());
  const std::vector<std::function<Tensor(const Tensor&)>> layers{
      std::ref(conv),
      std::ref(batch),
      [](const Tensor& x) { return leaky_relu(x); },
      [&](const Tensor& x) { return x + pointwise(x); },
      std::ref(largest),
      std::ref(up),
      std::ref(group),
      std::ref(average),
      std::ref(enlarge),
      std::ref(adaptive)};
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Autocast precision(dtype);
    const Profiler profiler;
    int checked = 0;
    const auto expect_channels_last = [&](const Tensor& x) {
      EXPECT_TRUE(x.array().permuted({0, 2, 3, 1}).layout().is_contiguous()) << "tensor " << checked;
      return ++checked, Tensor();
    };
    Tensor x = images(2, 8, 6, 6);
    for (const auto& layer : layers) {
      if (x.requires_grad()) x.register_hook(expect_channels_last);
      expect_channels_last(x = layer(x));
    }
    sum(x).backward();
    EXPECT_EQ(checked, 2 * std::ssize(layers) - 1);
    EXPECT_EQ(profiler.stats(Phase::backward, "conv_transpose").calls, 1) << "the images need no gradient";
    if (dtype == DType::f32) {
      EXPECT_EQ(profiler.stats({}, "to").calls, 0);
    }
  }
}

TEST(Vision, OnlyAnInputInAnotherOrderIsCopied) {
  const Tensor x = images(2, 8, 6, 6), baseline = x.contiguous(), weight = randn({8, 8, 3, 3}, here());
  const std::vector<std::function<Tensor(const Tensor&)>> ops{
      [&](const Tensor& t) { return conv2d(t, weight); }, [](const Tensor& t) { return avg_pool2d(t, 2); },
      [](const Tensor& t) { return group_norm(t, 2); }};
  for (const auto& op : ops) {
    const auto allocations = [&](const Tensor& input) {
      const int64_t before = memory_stats(test_device()).allocations;
      op(input);
      return memory_stats(test_device()).allocations - before;
    };
    EXPECT_LT(allocations(x), allocations(baseline));
    EXPECT_TRUE(same_bits(op(x), op(baseline)));
  }
}

TEST(Vision, AFusedNormSavesOnlyItsInputAndItsResult) {
  nn::BatchNorm norm(16);
  norm.to(test_device());
  const Tensor x = images(4, 16, 16, 16).requires_grad_(), shortcut = images(4, 16, 16, 16).requires_grad_();
  const int64_t before = memory_stats(test_device()).total.live;
  const Tensor y = norm(x, AfterNorm{shortcut, true});
  EXPECT_LT(memory_stats(test_device()).total.live - before, y.array().nbytes() + 1024);
}

TEST(Vision, StatisticsAndWeightGradientsStayF32UnderAutocast) {
  manual_seed(1);
  nn::Conv2d conv(16, 16, 1);
  nn::BatchNorm norm(16);
  conv.to(test_device());
  norm.to(test_device());
  const Autocast mixed(DType::bf16);
  const Tensor h = conv(images(4, 16, 5, 5)), y = norm(h);
  sum(y * randn_like(y)).backward();
  EXPECT_EQ(y.dtype(), DType::bf16);
  const Tensor exact = h.detach().to(DType::f64);
  EXPECT_TRUE(near(norm.running_mean, 0.1 * mean(exact, {0, 2, 3}), 1e-5, 1e-7));
  EXPECT_TRUE(near(norm.running_var, 0.9 + 0.1 * var(exact, {0, 2, 3}), 1e-5, 0));
  for (const Tensor& statistic :
       {norm.running_mean, norm.running_var, norm.weight.grad(), conv.weight.grad()}) {
    EXPECT_EQ(statistic.dtype(), DType::f32);
    EXPECT_FALSE(equal(statistic, statistic.to(DType::bf16).to(DType::f32))) << "it was rounded on the way";
  }
}

TEST(Vision, LayersHavePyTorchsKeysShapesAndInitialRanges) {
  using Keys = std::vector<std::string>;
  EXPECT_EQ(get_keys(nn::BatchNorm(3)),
            (Keys{"bias", "num_batches_tracked", "running_mean", "running_var", "weight"}));
  EXPECT_EQ(get_keys(nn::BatchNorm(3, {.affine = false, .track_running_stats = false})), Keys{});
  EXPECT_EQ(get_keys(nn::GroupNorm(1, 3)), (Keys{"bias", "weight"}));
  EXPECT_EQ(get_keys(nn::Conv1d(2, 3, 1, {.bias = false})), Keys{"weight"});
  const auto expect_start = [](const auto& layer, const Shape& shape, double fan_in) {
    EXPECT_EQ(layer.weight.shape(), shape);
    EXPECT_NEAR(norm(layer.weight, INFINITY).item() * std::sqrt(fan_in), 0.98, 0.02);
    EXPECT_LE(norm(layer.bias, INFINITY).item() * std::sqrt(fan_in), 1);
  };
  manual_seed(1);
  expect_start(nn::Conv1d(16, 32, 5, {.groups = 2}), {32, 8, 5}, 40);
  expect_start(nn::Conv2d(16, 32, {3, 2}), {32, 16, 3, 2}, 96);
  expect_start(nn::ConvTranspose2d(16, 8, 3, {.groups = 2}), {16, 4, 3, 3}, 36);
}

TEST(Vision, BatchNormPreservesItsStatisticsInEvaluationAndForAnEmptyBatch) {
  nn::BatchNorm norm(3);
  norm.to(test_device());
  EXPECT_EQ(norm(images(0, 3, 2, 2)).shape(), (Shape{0, 3, 2, 2}));
  norm.eval();
  const Tensor x = images(1, 3, 1, 1);
  EXPECT_TRUE(near(norm(x), x / std::sqrt(1 + 1e-5), 1e-6, 0));
  EXPECT_EQ(norm.running_mean.to_vector(), std::vector<float>(3, 0));
  EXPECT_EQ(norm.running_var.to_vector(), std::vector<float>(3, 1));
}

TEST(Vision, ErrorsNameTheCause) {
  const Tensor x = zeros({1, 4, 3, 3}), w = zeros({2, 4, 3, 3});
  EXPECT_TRUE(
      throws([&] { conv2d(x, w, {}, {.groups = 2}); }, "has 4 channels, but a weight of shape [2, 4, 3, 3]"));
  EXPECT_TRUE(
      throws([&] { conv2d(x, w, {}, {.dilation = 2}); }, "is smaller than a kernel of 3 with dilation 2"));
  EXPECT_TRUE(throws(
      [&] {
        conv2d(x, w, {}, {.stride = {1, 0}});
      },
      "the stride must be from 1 to 2^30, not 1x0"));
  EXPECT_TRUE(throws([&] { conv2d(x, w, zeros({3})); }, "a bias of shape [3] does not fit 2 channels"));
  EXPECT_TRUE(throws([&] { conv2d(x.to(DType::bf16), w); }, "dtypes differ: bf16 and f32"));
  EXPECT_TRUE(throws([&] { conv2d(x.to(DType::u8), w); }, "must be floating, not u8"));
  EXPECT_TRUE(throws([&] { conv1d(x, w); }, "conv1d: shapes [1, 4, 3, 3] and"));
  EXPECT_TRUE(
      throws([&] { conv_transpose2d(x, w.transpose(0, 1), {}, {.output_padding = 1}); }, "output padding 1"));
  EXPECT_TRUE(
      throws([&] { max_pool2d(x, 2, {.padding = 2}); }, "the padding 2 must be from 0 to half the kernel"));
  EXPECT_TRUE(throws([&] { avg_pool2d(x, 4); }, "is smaller than a window of 4"));
  EXPECT_TRUE(throws([&] { interpolate(x, {}); }, "exactly one of size and scale_factor"));
  EXPECT_TRUE(throws([&] { interpolate(x, {.scale_factor = 0.1}); }, "gives a side of 0"));
  EXPECT_TRUE(throws([&] { nn::BatchNorm(4)(zeros({1, 4})); }, "more than one value per channel"));
  EXPECT_TRUE(throws([&] { nn::BatchNorm(3)(x); }, "is not [N, 3, ...]"));
  EXPECT_TRUE(throws([&] { group_norm(x, 3); }, "do not make 3 groups"));
  EXPECT_TRUE(throws([&] { group_norm(x, 2, {}, {}, 1e-5, {w}); }, "the residual has shape [2, 4, 3, 3]"));
  EXPECT_TRUE(throws([&] { nn::Conv2d(3, 4, 1, {.groups = 2}); }, "multiples of that of groups, 2"));
}

}  // namespace
}  // namespace cairn::test
