// The exact bytes retained and FLOPs replayed by each selective policy.
#include "cairn/autograd/gradcheck.h"
#include "cairn/autograd/op.h"
#include "cairn/checkpoint/sequential.h"
#include "tests/checkpoint/oracle.h"

namespace cairn::test {
namespace {

using Names = std::vector<std::string>;

// A `Block` of this size saves five units: its input, and the results of `up` and `gelu`, of two each.
constexpr int64_t kRows = 32, kWidth = 16, kUnit = kRows * kWidth * 4;
constexpr int64_t kProduct = 2 * kRows * kWidth * 2 * kWidth, kGelu = kRows * 2 * kWidth, kAdd = kRows * kWidth;

struct Account {
  int64_t retained = 0;  ///< In memory between forward and backward.
  int64_t replayed = 0;
  int64_t offloaded = 0;
  bool operator==(const Account&) const = default;
};

void PrintTo(const Account& account, std::ostream* out) {
  *out << account.retained << " bytes retained, " << account.replayed << " FLOPs replayed, "
       << account.offloaded << " bytes offloaded";
}

class Policies : public testing::Test {
 protected:
  /// One step of a stack of blocks, which must equal the baseline. `forward` stands in for the model's call.
  Account step(int64_t blocks, const std::function<Tensor(Stack&, Tensor)>& forward) {
    return measure([&](Trial& trial) {
      Stack model = placed(Stack(blocks, kWidth));
      const auto input = [] { return randn({kRows, kWidth}, here()); };
      const Tensor loss = sum(trial.checkpointed ? forward(model, input()) : model(input()));
      finish(trial, loss, model);
    });
  }
  /// The same, after `select` has chosen modules.
  Account step(int64_t blocks, const std::function<void(Stack&)>& select) {
    return step(blocks, [&](Stack& model, Tensor x) {
      select(model);
      return model(std::move(x));
    });
  }
  Account block(const CheckpointOptions& options) {
    return step(1, [&](Stack& model, Tensor x) { return checkpoint(options, model, std::move(x)); });
  }

  /// The scenario ends with `finish`.
  Account measure(const std::function<void(Trial&)>& scenario) {
    const int64_t written = store->stats().written.bytes;
    const int64_t replayed = compare_with_baseline(scenario).checkpointed.replayed_flops;
    EXPECT_EQ(store->stats().stored.live, 0);
    return {kept_, replayed, store->stats().written.bytes - written};
  }
  void finish(Trial& trial, const Tensor& loss, const nn::Module& model) {
    store->drain();
    kept_ = live_activations() - loss.array().nbytes();
    trial.finish(loss, model);
  }

  static constexpr OffloadRules kAnySize{.min_bytes = 0};
  TempDir dir;
  std::shared_ptr<OffloadStore> store = OffloadStore::open({.directory = dir.path()});

 private:
  int64_t kept_ = 0;
};
using PolicyCase = Policies;

TEST_F(Policies, KeepByName) {
  EXPECT_EQ(block({}), (Account{kUnit, kProduct + kGelu}));
  // The result of `down` is to be kept too, but backward never needs it.
  EXPECT_EQ(block({.keep = {"matmul"}}), (Account{3 * kUnit, kGelu}));
  EXPECT_EQ(block({.keep = {"gelu"}}), (Account{3 * kUnit, kProduct}));
  EXPECT_EQ(block({.keep = {"matmul", "gelu"}}), (Account{5 * kUnit, 0}));
  EXPECT_EQ(block({.keep = {"add", "attention"}}), block({}));
}

TEST_F(Policies, OffloadByName) {
  EXPECT_EQ(block({.offload = {"matmul"}, .store = store, .rules = kAnySize}),
            (Account{kUnit, kGelu, 2 * kUnit}));
  EXPECT_EQ(block({.keep = {"gelu"}, .offload = {"matmul"}, .store = store, .rules = kAnySize}),
            (Account{3 * kUnit, 0, 2 * kUnit}));
  EXPECT_EQ(block({.offload = {"matmul"}, .store = store}), block({.keep = {"matmul"}}));  // Too small to move.
}

TEST_F(Policies, AFunctionSeesEachOpThatMakesAStorageAndIsNotNamed) {
  Names seen;
  const auto policy = [&](const OpInfo& op) {
    seen.push_back(fmt::format("{} {} {} {}", op.name, op.flops, op.input_bytes, op.output_bytes));
    return sum(ones({2})).item() == 2 && op.name == "gelu" ? Action::offload : Action::recompute;
  };
  EXPECT_EQ(block({.keep = {"matmul"}, .policy = policy, .store = store, .rules = kAnySize}),
            (Account{3 * kUnit, 0, 2 * kUnit}));
  EXPECT_EQ(seen, (Names{fmt::format("gelu {} {} {}", kGelu, 2 * kUnit, 2 * kUnit),
                         fmt::format("add {} {} {}", kAdd, 2 * kUnit, kUnit)}));
}

/// Doubles its input, at a stated cost, and returns it twice. Backward saves neither.
class Twins final : public Op {
 public:
  explicit Twins(int64_t cost) : cost_(cost) {}
  std::string_view name() const override { return "twins"; }
  int64_t flops(std::span<const Array> /*inputs*/) const override { return cost_; }
  Arrays forward(std::span<Array> inputs) const override {
    return {(Tensor(inputs[0]) * 2).array(), (Tensor(inputs[0]) * 2).array()};
  }
  Tensors backward(Backward& context) const override { return {(context.grad(0) + context.grad(1)) * 2}; }

 private:
  int64_t cost_;
};

TEST_F(Policies, CheapMeansLittleArithmeticPerByte) {
  EXPECT_EQ(block(recompute_cheap()), (Account{3 * kUnit, kGelu}));
  EXPECT_EQ(block(recompute_cheap(8)), block({}));  // `up` does 2 * 16 FLOPs for 4 bytes.
  EXPECT_EQ(block(recompute_cheap(0)), (Account{5 * kUnit, 0}));
}

/// A matrix product that declares a cost class, and no FLOP count.
class CustomProduct final : public Op {
 public:
  explicit CustomProduct(CostClass cost_class) : cost_class_(cost_class) {}
  std::string_view name() const override { return "custom_product"; }
  CostClass cost_class() const override { return cost_class_; }
  Arrays forward(std::span<Array> inputs) const override {
    return {matmul(Tensor(inputs[0]), Tensor(inputs[1])).array()};
  }
  void save(Saver& saver) const override { saver.input(0); }
  Tensors backward(Backward& context) const override {
    return {{}, matmul(context.input(0).transpose(), context.grad())};
  }

 private:
  CostClass cost_class_;
};

TEST_F(Policies, CustomOpIsSelectedByItsDeclaredCostClass) {
  const auto run = [&](std::optional<CostClass> custom_class, const CheckpointOptions& options) {
    return measure([&](Trial& trial) {
      nn::Linear model(kWidth, kWidth);
      const auto forward = [&] {
        const Tensor x = randn({kRows, kWidth});
        const Tensor y =
            custom_class ? call(CustomProduct(*custom_class), x, model.weight) : matmul(x, model.weight);
        return sum(sin(y) + model.bias);
      };
      finish(trial, trial.checkpointed ? checkpoint(options, forward) : forward(), model);
    });
  };
  const CheckpointOptions keep_products{.keep = {CostClass::matmul}};
  for (const CheckpointOptions& options :
       {CheckpointOptions{}, keep_products, recompute_cheap(), recompute_cheap(8), keep_attention(),
        CheckpointOptions{.offload = {CostClass::matmul}, .store = store, .rules = kAnySize}}) {
    EXPECT_EQ(run(CostClass::matmul, options), run({}, options));
  }
  EXPECT_EQ(run(CostClass::matmul, keep_products).retained, kUnit);
  EXPECT_EQ(run(CostClass::matmul, recompute_cheap()).retained, kUnit);
  EXPECT_EQ(run(CostClass::memory_bound, keep_products).retained, 0);
  EXPECT_EQ(run(CostClass::memory_bound, recompute_cheap()).retained, 0);
  EXPECT_EQ(run(CostClass::attention, keep_attention()).retained, kUnit);
  // A name takes precedence over a class.
  EXPECT_EQ(block({.keep = {CostClass::matmul}, .offload = {"matmul"}, .store = store, .rules = kAnySize}),
            (Account{kUnit, kGelu, 2 * kUnit}));
}

TEST_F(Policies, CustomOpIsClassifiedByFlopsAndOnlyUsedResultsAreRetained) {
  const auto twins = [&](int64_t cost, const CheckpointOptions& options) {
    return measure([&](Trial& trial) {
      nn::Linear model(kWidth, kWidth);
      const auto forward = [&] {
        const Tensors both = dispatch(std::make_shared<Twins>(cost), {randn({kRows, kWidth}) + model.bias});
        return sum(both[0] + sin(both[1]));
      };
      finish(trial, trial.checkpointed ? checkpoint(options, forward) : forward(), model);
    });
  };
  constexpr int64_t kMaxCheap = 4 * 2 * kUnit;
  EXPECT_EQ(twins(kMaxCheap, recompute_cheap()), (Account{0, 2 * kAdd + kMaxCheap}));
  EXPECT_EQ(twins(kMaxCheap + 1, recompute_cheap()), (Account{kUnit, 0}));
  EXPECT_EQ(twins(1, {.keep = {Twins(1)}}), (Account{kUnit, 0}));
  EXPECT_EQ(twins(1, {.offload = {Twins(1)}, .store = store, .rules = kAnySize}), (Account{0, 0, kUnit}));
}

TEST_F(Policies, EachOfTwoNestedRegionsDecidesForItsOwnReplay) {
  const auto nested = [&](const CheckpointOptions& outer, const CheckpointOptions& inner) {
    return step(1, [&](Stack& model, Tensor x) {
      return checkpoint(outer, [&] { return checkpoint(inner, model, std::move(x)); });
    });
  };
  const CheckpointOptions keep{.keep = {"matmul"}};
  EXPECT_EQ(nested(keep, keep), (Account{3 * kUnit, kGelu}));
  EXPECT_EQ(nested({}, keep), (Account{kUnit, kProduct + kGelu}));
  EXPECT_EQ(nested(keep, {}), (Account{kUnit, kProduct + kGelu}));
  EXPECT_EQ(nested({}, {.offload = {"matmul"}, .store = store, .rules = kAnySize}),
            (Account{kUnit, kGelu, 2 * kUnit}));
}

TEST_F(PolicyCase, OffloadAroundASelectiveRegionStoresItsInputAndRetainedResults) {
  const OnTestDevice device;
  for (const OffloadWhat what : {OffloadWhat::all, OffloadWhat::boundaries}) {
    const Account account = step(2, [&](Stack& model, Tensor x) {
      checkpoint_modules<Block>(model, {.keep = {"matmul"}});
      const Offload offload(store, {.what = what, .min_bytes = 0});
      return model(std::move(x));
    });
    EXPECT_EQ(account, (Account{0, 2 * kGelu, 2 * 3 * kUnit}));
  }
}

TEST_F(PolicyCase, SecondDerivativesThroughASelectiveRegion) {
  const OnTestDevice device;
  const auto attend = [](const Tensors& qkv) {
    return tanh(matmul(attention(sin(qkv[0]), qkv[1], qkv[2] * 2, {.causal = true, .dropout = 0.25}),
                       qkv[1].transpose()));
  };
  const auto make_inputs = [] {
    Tensors qkv;
    for (const int64_t heads : {2, 1, 1})
      qkv.push_back(randn({1, heads, 3, 4}, {DType::f64, trial_device}).requires_grad_());
    return qkv;
  };
  const std::vector<CheckpointOptions> policies{
      keep_attention(),
      recompute_cheap(0.5),
      {.keep = {"attention"}, .offload = {"matmul"}, .store = store, .rules = kAnySize}};
  for (const CheckpointOptions& options : policies) {
    expect_baseline([&](Trial& trial) {
      const Profiler profiler;
      const Tensors qkv = make_inputs();
      const Tensor y = trial.checkpointed ? checkpoint(CheckpointOptions(options), attend, qkv) : attend(qkv);
      const Tensors first = grad({sum_of_squares(y)}, qkv, {.create_graph = true});
      for (const Tensor& second : grad({sum_of_squares(cat(first, 1))}, qkv))
        trial.note("a second derivative", second);
      EXPECT_EQ(profiler.stats(Phase::replay, "attention").calls, 0);
      // The recorded pass has products of its own, and the same policy keeps those.
      EXPECT_EQ(profiler.stats(Phase::replay, "matmul").calls > 0,
                trial.checkpointed && &options == policies.data());
    });
    EXPECT_NO_THROW(gradcheck([&](const Tensors& qkv) { return checkpoint(options, attend, qkv); },
                              make_inputs(), {.order = 2}));
  }
}

TEST_F(Policies, ErrorsNameTheCauseAndLeakNothing) {
  Stack model(1, kWidth);
  const int64_t before = live_bytes();
  const auto run = [&](const CheckpointOptions& options) {
    checkpoint(options, model, randn({kRows, kWidth}));
  };
  for (const char* name : {"linear", "Attention", "", "permute", "twins"})
    EXPECT_TRUE(throws([&] { run({.keep = {name}}); }, fmt::format("is called \"{}\"", name)));
  EXPECT_TRUE(throws([&] { run({.offload = {"mm"}, .store = store}); }, "matmul, max"));
  EXPECT_TRUE(throws([&] { run({.offload = {"attention"}}); }, "offloading \"attention\" needs a .store"));
  EXPECT_TRUE(
      throws([&] { run({.policy = [](const OpInfo&) { return Action::offload; }}); }, "needs a .store"));
  EXPECT_TRUE(throws([&] { run({.keep = {"gelu"}, .offload = {"gelu"}, .store = store}); }, "is in both"));
  EXPECT_TRUE(throws([&] { checkpoint_modules<Block>(model, {.offload = {"gelu"}}); }, "needs a .store"));
  EXPECT_TRUE(throws([&] { checkpoint_modules<Block>(model, {.every = 0}); }, "every must be positive, not 0"));
  EXPECT_TRUE(throws([&] { offload_modules<Block>(model, {}, nullptr); }, "the store is null"));
  EXPECT_TRUE(throws([&] { offload_modules<Block>(model, {.exclude = {"*.up"}}, store); },
                     "\"blocks.0.up\" cannot be excluded from \"blocks.0\""));
  EXPECT_TRUE(throws([] { recompute_cheap(-1); }, "not -1"));
  for (const int64_t segments : {-1, 2})
    EXPECT_TRUE(throws(
        [&] {
          checkpoint_sequential(model.blocks, ones({1, kWidth}), {segments});
        },
        "1 layers cannot be cut"));
  EXPECT_EQ(model.summary().find('['), std::string::npos) << model;
  EXPECT_EQ(live_bytes(), before);
  EXPECT_TRUE(modes_are_default());
}

TEST_F(Policies, EveryKthBlock) {
  for (const int64_t k : {1, 2, 3, 7, 100}) {
    const int64_t chosen = (7 + k - 1) / k;
    EXPECT_EQ(step(7, [&](Stack& model) { checkpoint_modules<Block>(model, {.every = k}); }),
              (Account{(chosen + 5 * (7 - chosen)) * kUnit, chosen * (kProduct + kGelu)}));
  }
  Stack model(5, 8);
  // What is inside a skipped module is skipped with it.
  EXPECT_EQ(checkpoint_modules(model, {.names = {"blocks.*"}, .exclude = {"blocks.0"}, .every = 2}),
            (Names{"blocks.1", "blocks.3"}));
  EXPECT_EQ(model.blocks[2].summary().find('['), std::string::npos) << model;
}

TEST_F(Policies, LaterPolicyOverridesForItsModules) {
  const auto all_then_one = [](Stack& model) {
    checkpoint_modules<Stack>(model);
    checkpoint_modules(model, {.names = {"blocks.1"}}, {.keep = {"matmul"}});
  };
  // The middle block is a region of its own, between two parts of the outer one.
  EXPECT_EQ(step(3, all_then_one), (Account{(1 + 3 + 1) * kUnit, 2 * kProduct + 3 * kGelu}));
  const auto one_then_all = [](Stack& model) {
    checkpoint_modules<Block>(model, {.keep = {"matmul"}});
    checkpoint_modules<Stack>(model);
  };
  EXPECT_EQ(step(2, one_then_all), (Account{kUnit, 3 * kProduct + 2 * kGelu + kAdd}));
}

TEST_F(Policies, OffloadOfChosenModules) {
  const auto offload = [&](Stack& model) { offload_modules<Block>(model, {.every = 2}, store, kAnySize); };
  const auto recompute = [](Stack& model) { checkpoint_modules<Block>(model); };
  EXPECT_EQ(step(3, offload), (Account{5 * kUnit, 0, 10 * kUnit}));
  const Account both{kUnit, 3 * (kProduct + kGelu), 2 * kUnit};
  EXPECT_EQ(step(3, [&](Stack& model) { offload(model), recompute(model); }), both);
  EXPECT_EQ(step(3, [&](Stack& model) { recompute(model), offload(model); }), both);
  EXPECT_EQ(step(3, [&](Stack& model) { offload(model), clear_checkpoints(model); }), (Account{15 * kUnit}));
}

TEST_F(Policies, Segments) {
  const auto segments = [&](int64_t blocks, const SegmentOptions& options) {
    return step(blocks, [&](Stack& model, Tensor x) {
      return checkpoint_sequential(model.blocks, std::move(x), options);
    });
  };
  // A region replays its blocks, up to the `gelu` of the last.
  const auto replay = [](int64_t blocks) { return blocks * (2 * kProduct + kGelu + kAdd) - kProduct - kAdd; };
  EXPECT_EQ(segments(16, {}), (Account{(3 + 4 * 5) * kUnit, 3 * replay(4)}));
  EXPECT_EQ(segments(10, {}), (Account{(3 + 2 * 5) * kUnit, 2 * replay(3) + replay(2)}));
  EXPECT_EQ(segments(5, {2}), (Account{(1 + 2 * 5) * kUnit, replay(3)}));
  EXPECT_EQ(segments(3, {3}), (Account{(2 + 5) * kUnit, 2 * replay(1)}));
  EXPECT_EQ(segments(3, {1}), (Account{15 * kUnit}));
  EXPECT_EQ(segments(2, {.checkpoint = recompute_cheap()}), (Account{(3 + 5) * kUnit, kGelu}));

  const Account sequential = measure([&](Trial& trial) {
    nn::Sequential model;
    for (int i = 0; i < 9; ++i) model.push_back(Block(kWidth));
    const Tensor loss = sum(trial.checkpointed ? checkpoint_sequential(model, randn({kRows, kWidth}))
                                               : model(randn({kRows, kWidth})));
    finish(trial, loss, model);
  });
  EXPECT_EQ(sequential, (Account{(2 + 3 * 5) * kUnit, 2 * replay(3)}));
  nn::Sequential empty;
  EXPECT_TRUE(same_bits(checkpoint_sequential(empty, ones({2})), ones({2})));
}

}  // namespace
}  // namespace cairn::test
