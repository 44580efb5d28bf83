// What a region keeps, replays and frees, to the byte and the FLOP.
#include "cairn/autograd/op.h"
#include "cairn/autograd/saved.h"
#include "tests/checkpoint/oracle.h"

namespace cairn::test {
namespace {

constexpr int64_t kRows = 64, kWidth = 8;
constexpr int64_t kUnit = kRows * kWidth * 4;  // The bytes of a block's input.
constexpr int64_t kScalar = 4;
/// A block replays `up` and the activation. Nothing needs the result of `down`.
constexpr int64_t kUpFlops = 2 * kRows * kWidth * 2 * kWidth, kGeluFlops = kRows * 2 * kWidth;

Tensor input() { return randn({kRows, kWidth}); }

/// Hooks that move each saved tensor out of Cairn's memory, and count.
struct Offload {
  SavedTensorHooks hooks() {
    return {[this](const Tensor& x) {
              ++packs;
              return std::pair(x.to_vector(), x.shape());
            },
            [this](const std::any& packed) {
              ++unpacks;
              const auto& [values, shape] = std::any_cast<const std::pair<std::vector<float>, Shape>&>(packed);
              return tensor(values, shape);
            }};
  }
  int packs = 0, unpacks = 0;
};

TEST(Region, KeepsOnlyBoundariesAndReplaysEachNeededOpOnce) {
  const Costs costs = expect_baseline([](Trial& trial) {
    Stack model(4, kWidth);
    trial.regions<Block>(model);
    const Tensor loss = sum(model(input()));
    EXPECT_EQ(live_activations(), 4 * (trial.checkpointed ? 1 : 1 + 2 + 2) * kUnit + kScalar);
    trial.finish(loss, model);
    EXPECT_EQ(live_activations(), kScalar);
  });
  EXPECT_EQ(costs.baseline.replayed_flops, 0);
  EXPECT_EQ(costs.checkpointed.replayed_flops, 4 * (kUpFlops + kGeluFlops));
}

TEST(Region, ReplaysOnlyForTheGradientsThatAreAskedFor) {
  const Costs costs = expect_baseline([](Trial& trial) {
    Stack model(4, kWidth);
    trial.regions<Block>(model);
    trial.note("the gradient", grad({sum(model(input()))}, {model.blocks[3].up.bias})[0]);
  });
  EXPECT_EQ(costs.checkpointed.replayed_flops, kUpFlops);
}

TEST(Region, RunsTheFunctionOnceAndDoesNothingUnderNoGrad) {
  const Tensor x = input().requires_grad_();
  int calls = 0;
  sum(checkpoint([&] { return sin(x * ++calls); })).backward();
  EXPECT_EQ(calls, 1);
  const NoGrad no_grad;
  EXPECT_EQ(checkpoint([] { return modes().recorder; }), nullptr);
}

TEST(Region, ReplaysWorkThatItDidWithoutGradients) {
  expect_baseline([](Trial& trial) {
    Block model(kWidth, 0.5);
    const Tensor loss = trial.region([&] {
      const Tensor teacher = [&] {
        const NoGrad no_grad;
        return model(input());
      }();
      return sum(model(teacher));
    });
    EXPECT_EQ(live_activations() == kScalar, trial.checkpointed);
    trial.finish(loss, model);
  });
}

TEST(Region, ChainOfTemporariesReusesOneBufferInForwardAndReplay) {
  const Tensor x = input().requires_grad_();
  const int64_t before = memory_stats().allocations;
  const Tensor y = checkpoint([&] { return sin(cos(sin(x + 1))); });
  EXPECT_EQ(memory_stats().allocations, before + 1);

  const Tensor loss = sum(checkpoint([&] { return sin(((x + 1) * 2 - 3) * 4); }));
  const int64_t start = live_bytes();
  reset_peak_memory();
  loss.backward();
  EXPECT_LE(memory_stats().total.peak - start, kUnit + kScalar);
}

TEST(Region, RetainedResultPinsNothingAfterBackward) {
  Block model(kWidth);
  const Tensor y = checkpoint(model, input());
  sum(y).backward();
  EXPECT_EQ(live_activations(), kUnit);
  const std::byte* address = model.up.weight.value().array().bytes();
  EXPECT_EQ(ParameterShard(model.up.weight).get_value().pin_writable().bytes(), address);
}

TEST(Region, ResultIsABoundaryToLaterRegions) {
  const Tensor x = input().requires_grad_();
  const Tensor y = checkpoint([&] { return x * 2; });
  const Profiler profiler;
  sum(checkpoint([&] { return sin(y + 1); })).backward();
  EXPECT_EQ(profiler.stats(Phase::replay).calls, 1);
  EXPECT_EQ(profiler.stats(Phase::replay, "add").calls, 1);
}

TEST(Region, BoundariesArePackedOncePerStorageAndOnlyIfASlotReachesThem) {
  Offload offload;
  expect_baseline([&](Trial& trial) {
    offload = {};
    const Tensor x = input().requires_grad_(), only_added = input().requires_grad_();
    const SavedTensorHooks hooks = offload.hooks();
    const Tensor y = trial.region([&] {
      const Tensors halves = chunk(x, 2, 1);
      return sum(sin(halves[1] * halves[0])) + sum(cos(x.transpose())) + sum(only_added + 1);
    });
    y.backward();
    trial.note("x", x.grad());
  });
  EXPECT_EQ(offload.packs, 1);
  EXPECT_EQ(offload.unpacks, 1);
}

TEST(Region, HooksAroundRegionsGetTheBoundariesAndNoParameter) {
  Offload offload;
  expect_baseline([&](Trial& trial) {
    offload = {};
    Stack model(3, kWidth, 0.1);
    trial.regions<Block>(model);
    const SavedTensorHooks hooks = offload.hooks();
    const Tensor loss = sum(model(input()));
    EXPECT_EQ(live_activations(), kScalar);
    trial.finish(loss, model);
  });
  EXPECT_EQ(offload.packs, 3);
  EXPECT_EQ(offload.unpacks, 3);
}

TEST(Region, HooksInsideARegionTakePrecedence) {
  Offload inner, outer;
  const Costs costs = expect_baseline([&](Trial& trial) {
    inner = outer = {};
    Stack model(2, kWidth);
    const SavedTensorHooks around = outer.hooks();
    const Tensor loss = trial.region([&] {
      const Tensor x = model.blocks[0](input());
      const SavedTensorHooks hooks = inner.hooks();
      return sum(model.blocks[1](x));
    });
    trial.finish(loss, model);
  });
  EXPECT_EQ(inner.packs, 3);
  EXPECT_EQ(outer.packs, 0);  // The input is drawn inside the region.
  EXPECT_EQ(costs.checkpointed.replayed_flops, kRows * kWidth + kUpFlops + kGeluFlops);
}

TEST(Region, StaysUsableAfterAHookAroundItThrew) {
  const Tensor x = input().requires_grad_();
  const SavedTensorHooks hooks([](const Tensor&) -> std::any { fail("the disk is full"); },
                               [](const std::any&) { return Tensor(); });
  const Tensor loss = checkpoint([&] {
    const Tensor y = x + 1;
    EXPECT_TRUE(throws([&] { sin(y); }, "the disk is full"));
    return sum(sin(y));
  });
  loss.backward();
  EXPECT_TRUE(near(x.grad(), cos(x.detach() + 1), 1e-6, 1e-6));
}

TEST(Region, NestedRegionsKeepOneBoundaryAndReplayOncePerLevel) {
  constexpr int64_t kGroups = 4, kSize = 4;
  const auto train = [&](Trial& trial, bool nest) {
    Stack model(kGroups * kSize, kWidth);
    trial.regions<Block>(model);
    Tensor x = input();
    for (int64_t group = 0; group < kGroups; ++group) {
      const auto run_group = [&] {
        for (int64_t i = 0; i < kSize; ++i) x = model.blocks[group * kSize + i](x);
      };
      nest ? trial.region(run_group) : run_group();
    }
    x = sum(x);
    if (trial.checkpointed) {
      EXPECT_EQ(live_activations(), kGroups * (nest ? 1 : kSize) * kUnit + kScalar);
    }
    trial.finish(x, model);
  };
  const Cost flat = expect_baseline([&](Trial& trial) { train(trial, false); }).checkpointed;
  const Cost nested = expect_baseline([&](Trial& trial) { train(trial, true); }).checkpointed;
  const int64_t block_flops = 2 * kUpFlops + kGeluFlops + kRows * kWidth;
  EXPECT_EQ(nested.replayed_flops, flat.replayed_flops + kGroups * (kSize - 1) * block_flops);
  EXPECT_EQ(flat.peak_activations - nested.peak_activations, (kGroups * kSize - (kGroups - 1 + kSize)) * kUnit);
}

TEST(Region, RecordedBackwardPassKeepsOnlyItsOwnBoundaries) {
  Stack model(4, kWidth);
  checkpoint_modules<Block>(model);
  const Tensor x = input().requires_grad_();
  const Tensor loss = sum(model(x));
  const int64_t before = live_activations();
  const Tensor slope = grad({loss}, {x}, {.create_graph = true})[0];
  // The gradient that leaves each block, and the scalar that enters the last.
  EXPECT_EQ(live_bytes() - memory_stats()[MemoryCategory::parameters].live - before, 4 * kUnit + kScalar);
}

TEST(Region, WeightCastsAreRecomputedOncePerRegionAndNeverSaved) {
  Block model(kWidth);
  const Profiler profiler;
  const Autocast mode(DType::bf16);
  const Tensor x = input().to(DType::bf16).requires_grad_();
  const Tensor y = checkpoint(model, x);
  EXPECT_EQ(live_activations(), x.array().nbytes() + y.array().nbytes());
  sum(y).backward();
  EXPECT_EQ(profiler.stats(Phase::replay, "to").calls, 2);
}

/// Multiplies by the number of times it has run.
class Counting final : public Op {
 public:
  explicit Counting(int& runs) : runs_(runs) {}
  std::string_view name() const override { return "counting"; }
  bool pure() const override { return false; }
  Arrays forward(std::span<Array> inputs) const override { return {(Tensor(inputs[0]) * ++runs_).array()}; }
  Tensors backward(Backward& context) const override { return {context.grad()}; }

 private:
  int& runs_;
};

TEST(Region, ImpureOpRunsOnceAndItsOutputIsRetained) {
  expect_baseline([](Trial& trial) {
    Stack model(2, kWidth);
    int runs = 0;
    const Tensor loss =
        trial.region([&] { return sum(model.blocks[1](call(Counting(runs), model.blocks[0](input())))); });
    EXPECT_EQ(live_activations() == kUnit + kScalar, trial.checkpointed);
    trial.finish(loss, model);
    EXPECT_EQ(runs, 1);
  });
}

TEST(Region, OpThatOnlyClaimsToBePureIsCaughtWhenItsSizeChanges) {
  struct Shrinking final : Op {
    std::string_view name() const override { return "shrinking"; }
    Arrays forward(std::span<Array> /*inputs*/) const override { return {ones({--size}).array()}; }
    mutable int64_t size = 5;
  };
  const Tensor x = ones({4}).requires_grad_();
  const Tensor loss = checkpoint([&] { return sum(x * call(Shrinking())); });
  EXPECT_TRUE(throws([&] { loss.backward(); }, "shrinking: a replay gave results of another size"));
}

TEST(Region, SavedViewsAreRestoredWithTheirStridesAndAlignment) {
  struct Inspect final : Op {
    explicit Inspect(std::vector<Array>& seen) : seen(seen) {}
    std::string_view name() const override { return "inspect"; }
    Arrays forward(std::span<Array> inputs) const override {
      return {seen.emplace_back(inputs[0]).copy(DType::f32)};
    }
    void save(Saver& saver) const override { saver.input(0); }
    Tensors backward(Backward& context) const override {
      seen.push_back(context.input(0).array());
      return {context.grad()};
    }
    std::vector<Array>& seen;
  };
  for (const bool hooked : {false, true}) {
    std::vector<Array> seen;
    Offload offload;
    const Tensor x = input().requires_grad_();
    sum(checkpoint([&] {
      const Tensor view = (x + 1).slice(0, 3, 40, 2).slice(1, 1).transpose().expand({2, -1, -1});
      if (!hooked) return call(Inspect(seen), view);
      const SavedTensorHooks hooks = offload.hooks();
      return call(Inspect(seen), view);
    })).backward();
    ASSERT_EQ(seen.size(), 2U);
    EXPECT_NE(seen[1].storage(), seen[0].storage());
    EXPECT_EQ(seen[1].strides(), seen[0].strides());
    EXPECT_EQ((seen[1].bytes() - seen[0].bytes()) % Allocator::kAlignment, 0);
    EXPECT_TRUE(same_bits(Tensor(seen[1]), Tensor(seen[0])));
  }
}

}  // namespace
}  // namespace cairn::test
