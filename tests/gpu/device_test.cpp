// An accelerator as a whole: the simulated one, or the one that CAIRN_TEST_DEVICE names.
#include <cmath>
#include <thread>

#include "cairn/checkpoint/budget.h"
#include "cairn/checkpoint/offload.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "cairn/optim/adam.h"
#include "cairn/optim/clipping.h"
#include "tests/checkpoint/oracle.h"
#include "tests/sim/sim.h"
#include "tests/support/device.h"

namespace cairn::test {
namespace {

using Function = std::function<Tensor(const Tensors&)>;

class Accelerator : public testing::Test {
 protected:
  /// The result and its gradients, for inputs that are rounded to `dtype`.
  static Tensors evaluate(const Function& function, Tensors inputs, Device where, DType dtype, DType in) {
    for (Tensor& x : inputs) x = x.to(dtype).to(where).to(in).detach().requires_grad_();
    const Tensor y = function(inputs);
    const Tensor weights =
        sin(arange(y.numel()).to(DType::f32)).to(dtype).to(where).to(y.dtype()).reshape(y.shape());
    Tensors results = grad({y}, inputs, {.output_grads = {weights}});
    results.push_back(y.detach());
    return results;
  }

  /// Within a few roundings of the CPU's f64, and the same every time.
  void expect_matches_f64(const Function& function, const std::vector<Shape>& shapes, DType dtype) const {
    SCOPED_TRACE(fmt::format("{} in {}", shapes[0], dtype));
    Tensors inputs;
    for (const Shape& shape : shapes) inputs.push_back(randn(shape));
    const Tensors expected = evaluate(function, inputs, {}, dtype, DType::f64);
    const Tensors actual = evaluate(function, inputs, device, dtype, dtype);
    const Tensors again = evaluate(function, inputs, device, dtype, dtype);
    const double tolerance = dtype == DType::f64   ? 1e-12
                             : dtype == DType::f32 ? 1e-5
                             : dtype == DType::f16 ? 0x1p-8
                                                   : 0x1p-5;
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_LE(norm(actual[i].to(Device{}).to(DType::f64) - expected[i]).item(),
                tolerance * norm(expected[i]).item())
          << i;
      EXPECT_TRUE(same_bits(again[i], actual[i])) << i;
    }
  }

  /// From the host's batch to the update.
  Tensor step(nn::LanguageModel& model, optim::Optimizer& optimizer, int64_t batch = 2) const {
    const Tensor tokens = randint(0, 101, {batch, 65}).to(device);
    const Autocast precision(DType::bf16);
    const Tensor loss = model.loss(tokens.slice(1, 0, -1), tokens.slice(1, 1, 65));
    loss.backward();
    optim::clip_grad_norm_(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    return loss.detach();
  }

  const Device device = test_device(sim::kDevice);

 private:
  void SetUp() override { manual_seed(1); }
};

constexpr nn::Gpt2Config kGpt{.vocab = 101, .positions = 64, .width = 64, .layers = 2, .heads = 2};

TEST_F(Accelerator, ProductsMatchTheCpu) {
  const Function layer = [](const Tensors& x) { return linear(x[0], x[1], x[2]); };
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32, DType::f64}) {
    expect_matches_f64(layer, {{64, 128}, {256, 128}, {256}}, dtype);
    expect_matches_f64(layer, {{7, 33}, {5, 33}, {5}}, dtype);
    expect_matches_f64([](const Tensors& x) { return matmul(x[0], x[1]); }, {{3, 1, 16, 24}, {4, 24, 9}},
                       dtype);
  }
  expect_matches_f64(layer, {{515, 513}, {517, 513}, {517}}, DType::bf16);
}

TEST_F(Accelerator, AttentionMatchesTheCpu) {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    for (const AttentionOptions& options : {AttentionOptions{}, AttentionOptions{.causal = true},
                                            AttentionOptions{.causal = true, .query_offset = 64}}) {
      const int64_t keys = 128 + options.query_offset.value_or(0);
      expect_matches_f64([&](const Tensors& x) { return attention(x[0], x[1], x[2], options); },
                         {{2, 4, 128, 64}, {2, 2, keys, 64}, {2, 2, keys, 64}}, dtype);
    }
  }
  const Function packed = [](const Tensors& x) {
    const Tensors heads = chunk(x[0].transpose(1, 2), 3, 1);
    return attention(heads[0], heads[1], heads[2], {.causal = true});
  };
  expect_matches_f64(packed, {{2, 512, 6, 64}}, DType::bf16);
}

TEST_F(Accelerator, AlignedPacksMatchTheCpu) {
  // Widths that move as aligned packs, with a norm that adds to the residual's gradient, and sums down columns.
  const Function block = [](const Tensors& x) {
    const Tensor h = x[0] * x[1];
    return h + gelu_tanh(layer_norm(h, x[1], x[2]) + x[2]) + rms_norm(h, x[2]) * softmax(h);
  };
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    for (const int64_t width : {8, 264, 2056})
      expect_matches_f64(block, {{71, width}, {width}, {width}}, dtype);
    expect_matches_f64(block, {{2100, 16}, {16}, {16}}, dtype);
  }
}

TEST_F(Accelerator, BlockNeedsNoSeparateConcatenationOrResidualAddition) {
  nn::Gpt2Block block(kGpt);
  block.to(device);
  const Tensor x = randn({2, 64, 64}, {.device = device}).requires_grad_();
  const Tensor loss = sum(square(block(x * 2, Tensor())));
  const Profiler profiler;
  loss.backward();
  EXPECT_EQ(profiler.stats({}, "layer_norm_backward").calls, 2);
  EXPECT_EQ(profiler.stats({}, "cat").calls, 0);
  EXPECT_EQ(profiler.stats({}, "add").calls, 0);
}

TEST_F(Accelerator, TheLossIgnoresThePaddingOfAnOddVocabulary) {
  const sim::Configured gpu_hints({.gemm_hints = {.rows = 600, .multiple = 64}});
  const Tensor targets = randint(0, 101, {4200});
  const Function loss = [&](const Tensors& x) {
    return linear_cross_entropy(x[0], x[1] * 0.25, targets.to(x[0].device()), {.label_smoothing = 0.1});
  };
  for (const DType dtype : {DType::bf16, DType::f32}) expect_matches_f64(loss, {{4200, 16}, {101, 16}}, dtype);
}

TEST_F(Accelerator, CheckpointsAndOffloadChangeNoBit) {
  const auto store = OffloadStore::open({});
  Trial baseline(false), saving(true);
  for (Trial* trial : {&baseline, &saving}) {
    manual_seed(1);
    nn::Gpt2 gpt(kGpt);
    nn::Llama llama(
        {.vocab = 101, .width = 64, .hidden = 96, .layers = 2, .heads = 4, .kv_heads = 2, .dropout = 0.1});
    trial->regions<nn::Gpt2Block>(gpt);
    trial->regions<nn::LlamaBlock>(llama);
    for (nn::LanguageModel* model : std::array<nn::LanguageModel*, 2>{&gpt, &llama}) {
      model->to(device);
      optim::AdamW optimizer(model->parameters());
      const auto offload = trial->checkpointed ? open_offload(store, {.min_bytes = 0}) : nullptr;
      for (int i = 0; i < 2; ++i) trial->note("the loss", step(*model, optimizer));
      trial->note(*model);
    }
  }
  expect_same_notes(saving, baseline);
  EXPECT_GT(store->stats().stored.peak, 0);
}

TEST_F(Accelerator, BudgetIsRespectedAndResultsAreBitEqual) {
  constexpr int64_t kBudget = 64 << 20;
  const auto gradient = [&] {
    const Parameter x(linspace(0, 1, 1'100'000, {.device = device}));
    Tensor y = x;
    for (int i = 0; i < 24; ++i) y = sin(y);
    sum(y).backward();
    return x.grad().to(Device{});
  };
  const Tensor baseline = gradient();
  const MemoryBudget budget(kBudget, {.device = device});
  reset_peak_memory(device);
  EXPECT_TRUE(same_bits(gradient(), baseline));
  EXPECT_LE(memory_stats(device).reserved.peak, kBudget);
  EXPECT_GT(budget.stats().replayed_ops, 0);
}

TEST_F(Accelerator, BudgetEvictsAdjacentBlocksBeforeRemappingPages) {
  if (device != sim::kDevice) GTEST_SKIP() << "only the simulated accelerator counts every trade";
  constexpr int64_t kBudget = 40 << 20;
  const sim::Configured prompt({.max_delay = {}});
  const Parameter x(linspace(0, 1, 100'000, {.device = device}));
  const auto gradient = [&] {
    Tensor y = x;
    for (int i = 0; i < 24; ++i) y = sum(sin(sin(y).expand({2 + i % 5, 100'000}) * 0.5), 0) * 0.4;
    return grad({sum(y)}, {x})[0].to(Device{});
  };
  const Tensor baseline = gradient();
  empty_cache(device);
  const MemoryBudget budget(kBudget, {.device = device});
  gradient();
  const int64_t before = memory_stats(device).committed;
  EXPECT_TRUE(same_bits(gradient(), baseline));
  EXPECT_GT(budget.stats().replayed_ops, 0);
  EXPECT_LT(memory_stats(device).committed - before, kBudget / 100);
}

TEST_F(Accelerator, ATrainingStepWaitsOnlyToReadAValue) {
  if (device != sim::kDevice) GTEST_SKIP() << "only the simulated accelerator counts waits";
  nn::Gpt2 model(kGpt);
  model.to(device);
  checkpoint_modules<nn::Gpt2Block>(model);
  optim::AdamW optimizer(model.parameters());
  const int64_t before = sim::host_waits();
  step(model, optimizer);
  const auto store = OffloadStore::open({});
  const Offload offload(store, {.min_bytes = 0, .in_flight_bytes = 0});
  Tensor loss;
  {
    const sim::Stall stalled(StreamRole::copy);  // A wait for a transfer would never end.
    loss = step(model, optimizer);
    EXPECT_GT(store->stats().read.transfers, 0);
  }
  EXPECT_EQ(sim::host_waits(), before);
  EXPECT_NEAR(loss.item(), std::log(101), 0.2);
  EXPECT_EQ(sim::host_waits(), before + 1);
}

TEST_F(Accelerator, UploadsAreCopiesAndWorkFromAnyThread) {
  const auto work = [&](int32_t seed) {
    std::vector<int32_t> values(5'000'000, seed);  // More than one staging buffer holds.
    values.back() = -seed;
    const Tensor first = tensor(values, {}, {.device = device});
    values.assign(values.size(), 0);
    EXPECT_EQ(sum(first).item<int64_t>(), int64_t{seed} * 4'999'998);
  };
  std::thread other(work, 3);
  work(5);
  other.join();
}

TEST_F(Accelerator, ErrorsLeaveItUsable) {
  const Tensor table = ones({3, 2}, {.device = device});
  EXPECT_TRUE(throws([&] { sum(embedding(full({1}, 7, {.device = device}), table)).item(); },
                     "index 7 is out of range"));
  EXPECT_THROW(Array::empty({int64_t{1} << 42}, DType::u8, device), OutOfMemory);
  empty_cache(device);
  EXPECT_EQ(sum(table).item(), 6);
}

}  // namespace
}  // namespace cairn::test
