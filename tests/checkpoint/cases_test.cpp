// Scenarios in which checkpointing that calls the user's function again goes wrong. They run on the device
// that CAIRN_TEST_DEVICE names, or else on the CPU.
#include "cairn/autograd/gradcheck.h"
#include "cairn/autograd/op.h"
#include "cairn/nn/lora.h"
#include "cairn/nn/spectral_norm.h"
#include "cairn/optim/adam.h"
#include "cairn/optim/sgd.h"
#include "tests/checkpoint/oracle.h"

namespace cairn::test {
namespace {

constexpr BackwardOptions kRetain{.retain_graph = true};

class RegionCase : public testing::Test {
  OnTestDevice device_;
};

/// A frozen layer with two adapters of rank 2, of which "default" is active.
struct Lora : nn::Layer<Lora> {
  explicit Lora(int64_t width) : base(add("base", nn::Linear(width, width))) {
    nn::add_lora(*this, {"base"}, {.rank = 2, .dropout = 0.25});
    nn::add_lora(*this, {"base"}, {.rank = 2, .alpha = 5}, "other");
    for (const nn::LoraLayer& site : nn::lora_layers(*this)) site.lora->b.assign(randn({width, 2}) / 8);
  }
  Tensor forward(const Tensor& x) { return tanh(base(x)); }

  nn::Linear& base;
};

Tensor energy(const Tensor& x) { return mean(square(x)); }

TEST_F(RegionCase, EntireModelWithAnInputThatNeedsNoGradient) {
  const Costs costs = compare_with_baseline([](Trial& trial) {
    nn::Linear model = placed(nn::Linear(32, 2));
    trial.regions<nn::Linear>(model);
    trial.finish(sum(model(randn({4, 32}, here()))), model);
    EXPECT_TRUE(same_bits(model.bias.grad(), tensor({4.F, 4.F})));
  });
  EXPECT_EQ(costs.checkpointed.replayed_flops, 0);
}

TEST_F(RegionCase, IntegerTokensAndFrozenBlocksBeforeLora) {
  for (const bool train_embedding : {false, true}) {
    expect_baseline([&](Trial& trial) {
      nn::Sequential model;
      model.push_back(nn::Embedding(11, 8)).requires_grad_(train_embedding);
      model.push_back(Block(8, 0.25)).requires_grad_(false);
      Lora& lora = model.push_back(Lora(8));
      model.to(trial_device);
      trial.regions<nn::Module>(model, {.names = {"?"}});
      trial.finish(energy(model(randint(0, 11, {3, 5}, here()))), model);
      EXPECT_TRUE(nn::lora_layers(lora)[0].lora->a.grad().defined());
    });
  }
}

TEST_F(RegionCase, FrozenRegionsBeforeTheOnlyTrainedLayerStoreAndReplayNothing) {
  const Costs costs = compare_with_baseline([](Trial& trial) {
    Stack frozen = placed(Stack(3, 8));
    frozen.requires_grad_(false);
    trial.regions<Block>(frozen);
    nn::Linear last = placed(nn::Linear(8, 1));
    const Tensor features = frozen(randn({4, 8}, here()));
    EXPECT_EQ(live_activations(), features.array().nbytes());
    trial.finish(energy(last(features)), last);
    trial.note(frozen);
  });
  EXPECT_EQ(costs.checkpointed.replayed_flops, 0);
}

TEST_F(RegionCase, PenaltyHasTheKnownValueAndLeavesStoredGradientsAlone) {
  expect_baseline([](Trial& trial) {
    const Parameter w(tensor({3.F}).to(trial_device));
    const Tensor x = tensor({2.F}).to(trial_device).requires_grad_();
    const Tensor slope = grad({trial.region([&] { return w * (x * x); })}, {x}, {.create_graph = true})[0];
    EXPECT_EQ(slope.item(), 12);
    EXPECT_FALSE(w.grad().defined());
    EXPECT_FALSE(x.grad().defined());
    square(slope).backward();
    EXPECT_EQ(w.grad().item(), 96);
    trial.note("x", x.grad());
  });
}

TEST_F(RegionCase, GradientAndPathLengthPenaltiesPeakBelowHalfOfBaseline) {
  for (const bool path_length : {false, true}) {
    const Costs costs = expect_baseline([&](Trial& trial) {
      Stack model = placed(Stack(16, 8, 0.1));
      trial.regions<Block>(model);
      const Tensor x = randn({128, 8}, here()).requires_grad_();
      const Tensor y = model(x);
      const Tensor score = path_length ? sum(y * randn_like(y)) : sum(softplus(y));
      const Tensor slope = grad({score}, {x}, {.create_graph = true})[0];
      trial.note("the slope", slope);
      trial.finish(score + energy(path_length ? norm(slope, 2, -1) - 1 : slope), model);
    });
    EXPECT_LT(costs.checkpointed.peak_activations, costs.baseline.peak_activations / 2);
  }
}

TEST_F(RegionCase, DropoutFromTheDefaultAndTheUsersGenerator) {
  expect_baseline([](Trial& trial) {
    Block model = placed(Block(8, 0.5));
    Generator own(7);
    const Tensor y = trial.region([&] {
      const Tensor noise = randn({4, 8}, {.device = trial_device, .generator = &own});
      return model(dropout(model(noise), 0.5, &own));
    });
    trial.note("between the passes", rand({3}, here()));
    trial.finish(energy(y), model);
    trial.note("the user's next number", rand({}, {.device = trial_device, .generator = &own}));
  });
}

TEST_F(RegionCase, AutocastAroundOnlyOneOfThePasses) {
  for (const bool around_forward : {true, false}) {
    expect_baseline([&](Trial& trial) {
      Stack model = placed(Stack(2, 16, 0.1));
      trial.regions<Block>(model);
      const Tensor loss = [&] {
        const Autocast mode(around_forward ? DType::bf16 : DType::f32);
        return energy(model(randn({4, 16}, here())));
      }();
      const Autocast mode(around_forward ? DType::f32 : DType::bf16);
      trial.finish(loss, model);
    });
  }
}

TEST_F(RegionCase, SpectralNormIteratesOncePerCall) {
  expect_baseline([](Trial& trial) {
    nn::SpectralNorm layer = placed(nn::SpectralNorm(nn::Linear(8, 8)));
    layer.weight.assign(randn({8, 8}));  // The estimate is now far off, so each iteration changes it.
    const Tensor weight = layer.weight.value(), x = randn({4, 8}, here());
    Tensor v = layer.v;
    const Tensor loss = trial.region([&] { return sum(square(layer(tanh(layer(x))))); });
    loss.backward(kRetain);
    trial.finish(loss, layer);
    for (int call = 0; call < 2; ++call) v = matmul(matmul(weight, v), weight);
    EXPECT_TRUE(near(layer.v, v / norm(v), 0, 1e-5));
  });
}

TEST_F(RegionCase, RegionAppendsToAKeyValueCacheOnce) {
  struct Decoder : nn::Layer<Decoder> {
    nn::Linear& project = add("project", nn::Linear(8, 8));
    Tensor& calls = add_buffer("calls", zeros({}, here()));
    Tensor cache = zeros({1, 2, 0, 8}, here());
    Tensor forward(const Tensor& x) {
      calls += 1;
      cache = cat({cache, project(x)}, 2);
      return attention(x, cache, cache, {.causal = true, .query_offset = cache.size(2) - 1});
    }
  };
  expect_baseline([](Trial& trial) {
    Decoder model = placed(Decoder());
    trial.regions<Decoder>(model);
    Tensor x = randn({1, 2, 1, 8}, here());
    for (int i = 0; i < 3; ++i) x = model(x);
    trial.finish(energy(x), model);
    trial.note("the cache", model.cache);
    EXPECT_EQ(model.cache.size(2), 3);
    EXPECT_EQ(model.calls.item(), 3);
  });
}

/// The gradients are those of a baseline run in which `change` never happened.
void expect_forward_time_gradients(const std::function<void(nn::Module&, Lora&)>& change) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_baseline([&](Trial& trial) {
      nn::Sequential model(Block(8, 0.5));
      Lora& lora = model.push_back(Lora(8));
      model.to(trial_device);
      trial.regions<nn::Sequential>(model);
      const Autocast mode(dtype);
      const Tensor x = randn({4, 8}, here()).requires_grad_();
      const Tensor loss = energy(model(x));
      if (trial.checkpointed) change(model, lora);
      loss.backward();
      trial.note("x", x.grad());
      for (const auto& [name, parameter] : model.named_parameters()) trial.note(name, parameter.grad());
    });
  }
}

TEST_F(RegionCase, SettingsChangeBetweenThePasses) {
  expect_forward_time_gradients([](nn::Module&, Lora& lora) { nn::activate_lora(lora, {"other"}); });
  expect_forward_time_gradients([](nn::Module&, Lora& lora) { nn::activate_lora(lora, {}); });
  expect_forward_time_gradients([](nn::Module&, Lora& lora) { nn::merge_lora(lora); });
  expect_forward_time_gradients([](nn::Module& model, Lora&) { model.eval(); });
  expect_forward_time_gradients([](nn::Module& model, Lora&) { model.requires_grad_(true); });
  expect_forward_time_gradients([](nn::Module& model, Lora&) { model.requires_grad_(false); });
}

TEST_F(RegionCase, WeightsChangeBetweenThePasses) {
  expect_forward_time_gradients([](nn::Module&, Lora& lora) { lora.base.bias.assign(ones({8}, here())); });
  expect_forward_time_gradients([](nn::Module&, Lora& lora) { lora.base.weight.assign(ones({8, 8}, here())); });
  expect_forward_time_gradients([](nn::Module& model, Lora&) {
    optim::SGD optimizer(model.parameters(), {.lr = 1});
    for (const Parameter& parameter : model.parameters()) parameter.set_grad(ones(parameter.shape(), here()));
    optimizer.step();
    optimizer.zero_grad();
  });
}

TEST_F(RegionCase, CapturedLocalsMayBeDestroyedBeforeBackward) {
  expect_baseline([](Trial& trial) {
    Stack model = placed(Stack(3, 8));
    Tensor x = randn({4, 8}, here());
    for (int i = 0; i < 3; ++i) {
      const auto shift = std::make_unique<Tensor>(randn({8}, here()));
      const std::vector<double> scales{0.5, 1.5, 2.5};
      Block local = placed(Block(8));
      x = trial.region([&] { return local(model.blocks[i](x * scales[i] + *shift)); });
    }
    trial.finish(energy(x), model);
  });
}

TEST_F(RegionCase, AbsentIntegerNestedDetachedAndUnusedValues) {
  struct Result {
    std::map<std::string, Tensors> nested;
    Tensor absent;
    std::unique_ptr<int> count;
  };
  expect_baseline([](Trial& trial) {
    Stack model = placed(Stack(2, 8));
    const Tensor x = randn({4, 8}, here()).requires_grad_();
    const Tensor unused = randn({3}, here()).requires_grad_();
    const auto function = [&](const Tensors& list, const Tensor& absent, std::unique_ptr<int> count) {
      const Tensor y = model.blocks[0](index_select(list[0], 0, list[1])) * *count;
      const Tensor ignored = model.blocks[1](y);
      return Result{
          {{"all", {y * y.detach(), y.detach(), argmax(y, -1), ignored, list[0]}}}, absent, std::move(count)};
    };
    const Tensors list{x, tensor({2, 0, 2}).to(trial_device), unused};
    const Result result = trial.checkpointed ? checkpoint(function, list, Tensor(), std::make_unique<int>(3))
                                             : function(list, Tensor(), std::make_unique<int>(3));
    const Tensors& all = result.nested.at("all");
    for (const Tensor& value : all) trial.note("a result", value);
    EXPECT_FALSE(result.absent.defined());
    (energy(all[0]) + energy(all[4])).backward();
    trial.note(model);
    trial.note("x", x.grad());
    EXPECT_FALSE(unused.grad().defined());
    EXPECT_FALSE(model.blocks[1].up.weight.grad().defined());
  });
  int value = 0;
  checkpoint([&] { ++value; });
  EXPECT_EQ(&checkpoint([&]() -> int& { return ++value; }), &value);
  EXPECT_EQ(value, 2);
}

TEST_F(RegionCase, SecondDerivativesThroughFlashAttention) {
  const auto attend = [](const Tensors& qkv) {
    return tanh(attention(sin(qkv[0]), qkv[1], qkv[2] * 2, {.causal = true, .dropout = 0.25}));
  };
  const auto make_inputs = [] {
    Tensors qkv;
    for (const int64_t heads : {2, 1, 1})
      qkv.push_back(randn({1, heads, 3, 4}, {DType::f64, trial_device}).requires_grad_());
    return qkv;
  };
  expect_baseline([&](Trial& trial) {
    const Tensors qkv = make_inputs();
    const Tensors first =
        grad({energy(trial.region([&] { return attend(qkv); }))}, qkv, {.create_graph = true});
    for (const Tensor& second : grad({energy(cat(first, 1))}, qkv)) trial.note("a second derivative", second);
  });
  EXPECT_NO_THROW(
      gradcheck([&](const Tensors& qkv) { return checkpoint(attend, qkv); }, make_inputs(), {.order = 2}));
}

TEST_F(RegionCase, RetainedGraphsAndInterleavedPassesPeakAtTheBoundariesPlusOneRegion) {
  constexpr int64_t kBlocks = 8, kBoundary = 256 * 8 * 4;
  const auto peak_above_start = [](const Tensor& loss, const BackwardOptions& options) {
    const int64_t start = live_activations();
    reset_peak_memory(trial_device);
    loss.backward(options);
    return memory_stats(trial_device)[MemoryCategory::activations].peak - start;
  };
  expect_baseline([&](Trial& trial) {
    Stack one = placed(Stack(1, 8)), model = placed(Stack(kBlocks, 8));
    trial.regions<Block>(one);
    trial.regions<Block>(model);
    const int64_t one_region = peak_above_start(sum(one(randn({256, 8}, here()).requires_grad_())), kRetain);
    const Tensor a = sum(model(randn({256, 8}, here())));
    const Tensor b = sum(model(randn({256, 8}, here())));
    for (const Tensor& loss : {a, b, a, b}) {
      const int64_t extra = peak_above_start(loss, kRetain);
      trial.note(model);
      if (!trial.checkpointed) continue;
      EXPECT_LE(extra, one_region + kBoundary);  // The gradient that enters a region is not a broadcast here.
      EXPECT_EQ(live_activations(), 2 * (kBlocks * kBoundary + 4));
    }
    a.backward();
    trial.finish(b, model);
  });
}

TEST_F(RegionCase, GradInsideARegion) {
  for (const bool create_graph : {false, true}) {
    expect_baseline([&](Trial& trial) {
      Stack model = placed(Stack(2, 8, 0.1));
      const Tensor x = randn({4, 8}, here()).requires_grad_();
      const Tensor y = trial.region([&] {
        const Tensor potential = energy(model.blocks[0](x));
        const Tensor force = grad({potential}, {x}, {.retain_graph = true, .create_graph = create_graph})[0];
        return model.blocks[1](x - force) * potential;
      });
      trial.finish(energy(y), model);
      trial.note("x", x.grad());
    });
  }
}

TEST_F(RegionCase, DroppedForwardLeavesNothing) {
  Stack model = placed(Stack(3, 8, 0.1));
  checkpoint_modules<Block>(model);
  const int64_t baseline = live_bytes();
  checkpoint([&] { return model(randn({4, 8}, here())); });
  EXPECT_EQ(live_bytes(), baseline);
}

TEST_F(RegionCase, ThousandStepsWithARetainedLossNeitherLeakNorCopyAWeight) {
  expect_baseline([](Trial& trial) {
    Stack model = placed(Stack(2, 4, 0.1));
    trial.regions<Block>(model);
    optim::AdamW optimizer(model.parameters(), {.lr = 1e-3});
    Tensor loss, running = zeros({}, here());
    int64_t baseline = 0;
    for (int step = 0; step < 1000; ++step) {
      loss = trial.region([&] { return energy(model(randn({2, 4}, here()))); });
      loss.backward();
      running = running * 0.9 + loss.detach() * 0.1;
      const int64_t allocations = memory_stats(trial_device).allocations;
      optimizer.step();
      if (step > 0) {
        ASSERT_EQ(memory_stats(trial_device).allocations, allocations);
      }
      optimizer.zero_grad();
      if (step == 0) baseline = live_bytes();
      ASSERT_EQ(live_bytes(), baseline);
    }
    trial.note("the running mean", running);
    trial.note(model);
    trial.note(optimizer);
  });
}

/// Copies its input, and fails once when the countdown, over all three phases, reaches zero.
class Fragile final : public Op {
 public:
  explicit Fragile(int& countdown) : countdown_(countdown) {}
  std::string_view name() const override { return "fragile"; }
  Arrays forward(std::span<Array> inputs) const override {
    check(countdown_-- != 0, "fragile: broke");
    return {inputs[0].copy(inputs[0].dtype())};
  }
  Tensors backward(Backward& context) const override { return {call(*this, context.grad())}; }

 private:
  int& countdown_;
};

TEST_F(RegionCase, StepIsRetriedAfterAnExceptionInForwardReplayOrBackward) {
  // Three calls in forward, three in replay and three in backward.
  for (int failing_call = 0; failing_call < 9; ++failing_call) {
    SCOPED_TRACE(failing_call);
    expect_baseline([&](Trial& trial) {
      Stack model = placed(Stack(3, 8, 0.1));
      trial.regions<Block>(model);
      optim::AdamW optimizer(model.parameters(), {.lr = 0.1});
      int countdown = trial.checkpointed ? failing_call : -1;
      const auto step = [&] {
        manual_seed(5);
        const Autocast mode(DType::bf16);
        Tensor x = randn({4, 8}, here()).requires_grad_();
        for (Block& block : model.blocks) x = trial.region([&] { return block(call(Fragile(countdown), x)); });
        trial.finish(energy(x), model);
      };
      const int64_t baseline = live_bytes();
      if (trial.checkpointed) {
        EXPECT_TRUE(throws(step, "fragile: broke"));
        EXPECT_TRUE(modes_are_default());
        EXPECT_EQ(live_bytes(), baseline);
        trial.notes.clear();
      }
      step();
      optimizer.step();
      trial.note(model);
      trial.note(optimizer);
    });
  }
}

TEST_F(RegionCase, RetainedGraphSurvivesAFailedReplay) {
  expect_baseline([](Trial& trial) {
    Stack model = placed(Stack(2, 8));
    int countdown = trial.checkpointed ? 1 : -1;
    const Tensor loss = trial.region([&] {
      return energy(model(call(Fragile(countdown), model(randn({4, 8}, here())))));
    });
    const int64_t retained = live_bytes();
    if (trial.checkpointed) {
      EXPECT_TRUE(throws([&] { loss.backward(kRetain); }, "fragile: broke"));
      EXPECT_EQ(live_bytes(), retained);
    }
    trial.finish(loss, model);
  });
}

TEST_F(RegionCase, MillionNodeChainNeedsNoDeepStack) {
  // Each link is a view and a negation; the one saved tensor is at the far end of all their replay nodes.
  const auto chain = [](Tensor x, int links) {
    for (int i = 0; i < links; ++i) x = -x.transpose();
    return square(x);
  };
  const int64_t baseline = live_bytes();
  {
    const Tensor x = tensor({3.F}, {{1, 1}}).to(trial_device).requires_grad_();
    checkpoint(chain, x, 500'000).backward();
    EXPECT_EQ(x.grad().item(), 6);
    checkpoint(chain, x, 100'000);  // Destroyed with its slots still filled.
  }
  EXPECT_EQ(live_bytes(), baseline);
}

TEST_F(RegionCase, FrozenBaseWithLora) {
  constexpr int64_t kRows = 4, kWidth = 16;
  expect_baseline([&](Trial& trial) {
    Lora model = placed(Lora(kWidth));
    trial.regions<Lora>(model);
    optim::AdamW optimizer(model.parameters(), {.lr = 0.1});
    const Profiler profiler;
    trial.finish(sum(model(randn({kRows, kWidth}, here()))), model);
    optimizer.step();
    trial.note(optimizer);
    // The gradients of b, of its input and of a.
    EXPECT_EQ(profiler.stats(Phase::backward, "matmul").flops, 3 * (2 * kRows * kWidth * 2));
    for (const Parameter& frozen : {model.base.weight, model.base.bias}) {
      EXPECT_FALSE(frozen.grad().defined());
      EXPECT_TRUE(optimizer.state(frozen).buffers.empty());
    }
  });
}

TEST_F(RegionCase, InputsThatOnlyAFrozenWeightWouldNeedAreNotSaved) {
  const Costs costs = compare_with_baseline([](Trial& trial) {
    nn::Linear frozen = placed(nn::Linear(16, 16));
    frozen.requires_grad_(false);
    trial.regions<nn::Linear>(frozen);
    const Parameter prompt(randn({4, 16}, here()));
    const Tensor loss = sum(frozen(frozen(prompt + 1)));
    EXPECT_EQ(live_activations(), 4);
    loss.backward();
    trial.note("the prompt", prompt.grad());
  });
  EXPECT_EQ(costs.checkpointed.replayed_flops, 0);
}

}  // namespace
}  // namespace cairn::test
