// The cases that other frameworks get wrong across ranks: ranks that differ, and weights that are sharded.
#include <cmath>

#include "cairn/autograd/op.h"
#include "cairn/checkpoint/budget.h"
#include "cairn/nn/lora.h"
#include "cairn/optim/clipping.h"
#include "cairn/optim/grad_scaler.h"
#include "tests/dist/shard_cases.h"

namespace cairn::test::shard_cases {
namespace {

using dist::Collective;
using enum MemoryCategory;

TEST(ShardCase, AdaptersOnAFrozenHalfPrecisionBase) {
  constexpr int64_t kWide = 32;
  expect_equal_to_baseline(streaming_configs(), [](Job& job) {
    Stack model(5, kWide);
    model.to(DType::bf16);
    nn::add_lora(model, {"1.up", "2.up", "3.down", "4.down"}, {.rank = 2});
    for (const nn::LoraLayer& site : nn::lora_layers(model)) site.lora->b.assign(randn(site.lora->b.shape()));
    job.prepare_model(model);
    job.regions<Block>(model);
    const int64_t idle_bytes = live(parameters);
    reset_peak_memory(trial_device);
    for (int step = 0; step < 2; ++step) {
      const Autocast mode(DType::bf16);
      job.backward([&](int rank) { return compute_loss(model(input(rank, 3, kWide))); });
    }
    const int64_t unit = block_bytes(kWide) / 2 + 4 * (3 * kWide) * 2;
    EXPECT_LE(peak(parameters) - idle_bytes, 2 * unit);
    EXPECT_EQ(live(parameters), idle_bytes);
    job.note(model);
  });
}

TEST(ShardCase, ASkippedParameterAddsZeroAndAnUnusedOneStaysAbsent) {
  /// Its rule gives no gradient to its second input.
  struct First : Op {
    std::string_view name() const override { return "first"; }
    Arrays forward(std::span<Array> inputs) const override { return {inputs[0].copy(inputs[0].dtype())}; }
    Tensors backward(Backward& context) const override { return {context.grad(), {}}; }
  };
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    nn::ModuleList<Bag> model;
    const Parameters w = model.push_back(Bag({input(1), input(2), input(3), input(4)})).items;
    const Parameters single_use = model.push_back(Bag({input(5)})).items;
    job.prepare_model(model, {.min_unit_size = 1});
    const auto loss = [&](int rank) {
      const Tensor x = model[0]([&] {
        const Tensor y = call(First(), input(rank) * w[0], w[3].read());
        return rank == 1 ? y : job.region([&] { return sin(y * w[1]); });
      });
      // Here rank 1 records nothing at all.
      return compute_loss(model[1]([&] { return rank == 1 ? x : x * single_use[0]; }));
    };
    train(job, model, loss, 2);
    for (const int unused : {2, 3}) {
      EXPECT_FALSE(w[unused].has_grad());
      EXPECT_TRUE(same_bits(w[unused].value(), input(unused + 1)));
    }
  });
}

TEST(ShardCase, RankWhoseLossIsIndependentOfTheModelAddsZero) {
  if (dist::world().size() == 1) GTEST_SKIP();
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Stack model(2, kWidth);
    job.prepare_model(model);
    optim::SGD sgd(model.parameters(), kSgd);
    for (int step = 0; step < 3; ++step) {
      sgd.zero_grad();
      job.on_each_rank([&](int rank) {
        const Tensor loss = compute_loss(model(input(rank))), apart = input(rank).requires_grad_();
        if (step == 2) compute_loss(apart).backward();  // No rank's reaches the model, which goes on waiting.
        if (rank != step % 2) return loss.backward();
        if (step == 0) return compute_loss(apart).backward();
        if (!job.baseline()) zeros({}).backward();
      });
      sgd.step();
    }
    job.note(model);
  });
  for_configs({{0}, {3}}, [](Job& job) {
    Stack model(2, kWidth);
    job.prepare_model(model);
    const Tensor loss = compute_loss(model(input(0)));
    EXPECT_TRUE(throws([&] { loss.detach().backward(); }, "is it detached"));  // On every rank.
    loss.backward();
    job.group.reset_traffic();  // From here on, a pass of one rank's own concerns no other.
    if (job.group.rank() == 0) compute_loss(input(0).requires_grad_()).backward();
    EXPECT_EQ(job.group.traffic()[Collective::exchange].calls, 0);
  });
}

TEST(ShardCase, AFrozenModelAwaitsNoBackwardPass) {
  for_configs({{0}, {3}}, [](Job& job) {
    Stack teacher(2, kWidth), student(1, kWidth);
    job.prepare_model(teacher);
    teacher.requires_grad_(false);
    student.to(trial_device);
    const Tensor target = teacher(input(0));
    job.group.reset_traffic();
    for (int step = 0; step <= job.group.rank(); ++step) compute_loss(student(input(0)) - target).backward();
    EXPECT_EQ(job.group.traffic()[Collective::exchange].calls, 0);
  });
}

TEST(ShardCase, DestroyedModelAwaitsNoBackwardPassThoughOneRankRetainsItsGraph) {
  for_configs({{0}, {3}}, [](Job& job) {
    Tensor retained;
    {
      Stack model(2, kWidth);
      job.prepare_model(model);
      const Tensor loss = compute_loss(model(input(0)));
      if (job.group.rank() == 0) retained = loss;
    }
    job.group.reset_traffic();
    compute_loss(input(0).requires_grad_()).backward();
    EXPECT_EQ(job.group.traffic()[Collective::exchange].calls, 0);
  });
}

TEST(ShardCase, APassOfOneRankAloneWhileTheModelAwaitsOneIsAnError) {
  if (dist::world().size() == 1) GTEST_SKIP();
  for_configs({{0}, {3}}, [](Job& job) {
    Stack model(2, kWidth);
    job.prepare_model(model);
    optim::SGD sgd(model.parameters(), kSgd);
    const auto train = [&] {
      for (int step = 0; step < 2; ++step) {
        const Tensor loss = compute_loss(model(input(0))), apart = input(0).requires_grad_();
        if (job.group.rank() == 0) compute_loss(apart).backward();
        loss.backward();
        sgd.step();
      }
    };
    EXPECT_TRUE(throws(train, "backward"));
  });
}

TEST(ShardCase, DivergentRanksGetAnErrorThatNamesBoth) {
  if (dist::world().size() == 1) GTEST_SKIP();
  struct Router : nn::Layer<Router> {
    nn::ModuleList<Block>& blocks = add("blocks", nn::ModuleList<Block>(4, kWidth));
    Tensor forward(const Tensor& x, int choice) { return blocks[3](blocks[choice](blocks[0](x))); }
  };
  for (const int warm_steps : {0, 1}) {  // After one, the wrong unit has been prefetched.
    for_configs({{3}}, [&](Job& job) {
      Router model;
      job.prepare_model(model);
      for (int step = 0; step < warm_steps; ++step) compute_loss(model(input(0), 1)).backward();
      const auto step = [&] { compute_loss(model(input(0), job.group.rank() == 1 ? 2 : 1)).backward(); };
      for (const char* word : {"gather", "blocks.1", "blocks.2"}) EXPECT_TRUE(throws(step, word));
    });
  }
  for_configs({{0}, {3}}, [](Job& job) {
    Stack model(2, kWidth);
    job.prepare_model(model);
    const auto step = [&] {
      if (job.group.rank() != 1) compute_loss(model(input(0))).backward();
      job.group.barrier("out of data").wait();
    };
    EXPECT_TRUE(throws(step, "out of data"));
  });
}

TEST(ShardCase, ATieAcrossUnitsIsOneParameter) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Tiny model;
    job.prepare_model(model, {.units = {.names = {"embed", "head", "stack"}}});
    nn::StateDict state = model.state_dict();
    state.erase("embed.weight");
    state["head.weight"] = input(9, 5);
    model.load_state_dict(state);
    EXPECT_EQ(model.head.weight.id(), model.embed.weight.id());
    EXPECT_TRUE(same_bits(model.embed.weight.value(), input(9, 5)));
    train(job, model, [&](int rank) { return model.loss(rank); });
    job.note("the norm", optim::grad_norm({model.embed.weight, model.head.weight}).to(DType::f32));
  });
}

TEST(ShardCase, ParametersSmallerThanTheGroup) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    const auto values = [](int seed) {
      return Tensors{sample({1}, seed),    sample({2}, seed), sample({5}, seed),
                     sample({7, 1}, seed), sample({}, seed),  sample({0, 3}, seed)};
    };
    Bag model(values(1));
    job.prepare_model(model);
    model.load_state_dict(Bag(values(2)).state_dict());
    const auto loss = [&](int rank) {
      return model([&] {
        Tensor total = zeros({}, {.device = trial_device});
        for (const Parameter& item : model.items) total += sum(sin(item.read() * (rank + 1)));
        return total;
      });
    };
    train(job, model, loss);
    for (const double type : {1.0, 2.0, HUGE_VAL})
      job.note("a norm", optim::grad_norm(model.items, type).to(DType::f32));
    optim::clip_grad_value_(model.items, 0.3);
    job.note(model);
  });
}

TEST(ShardCase, ClippingUsesTheUnshardedGradientNorm) {
  for_configs(all_configs(), [](Job& job) {
    Bag model({zeros({2})});
    job.prepare_model(model);
    const Parameter& w = model.items[0];
    for (const double scale : {1.0, 1e19}) {  // The squares of the second overflow f32.
      w.zero_grad();
      sum(w.read() * tensor({3 * scale, 4 * scale}, {}, {DType::f32, trial_device})).backward();
      EXPECT_NEAR(optim::clip_grad_norm_({w}, 1).item() / scale, 5, 1e-6);
      EXPECT_TRUE(near(w.grad().to(Device{}), tensor({0.6, 0.8}, {}, {DType::f32}), 1e-6, 0));
    }
  });
}

TEST(ShardCase, HalfPrecisionGradientsAccumulateInFull) {
  const MemoryTier placement = dist_device() == Device{} ? MemoryTier::disk : MemoryTier::host;
  const std::map<int, Configs> by_ranks{
      {1, {{0, placement}}}, {2, {{0}, {3, placement}}}, {3, {{2, placement}}}, {4, {{1, placement}}}};
  for_configs(by_ranks.at(std::min(dist::world().size(), 4)), [](Job& job) {
    nn::Linear model(1, 1, {.bias = false});
    job.prepare_model(model);
    const Tensor one = ones({1, 1}, {.device = trial_device});
    const Autocast mode(DType::bf16);
    for (int i = 0; i < 512; ++i) sum(model(one)).backward();
    EXPECT_FLOAT_EQ(model.weight.grad().item<float>(), 512);
  });
}

TEST(ShardCase, UnequalTargetCountsGiveTheFullBatchMean) {
  for_configs(all_configs(), [](Job& job) {
    Bag model({ones({})});
    job.prepare_model(model);
    // Two micro-batches, on the first rank and the last: 10 losses of w, and 100 of 2 w.
    const int64_t few = job.group.rank() == 0 ? 10 : 0, many = job.group.rank() == job.ranks() - 1 ? 100 : 0;
    const double weight = dist::loss_weight(job.group, few + many);
    for (const auto& [count, each] : {std::pair(few, 1.0), std::pair(many, 2.0)})
      (sum(full({count}, each, {.device = trial_device}) * model.items[0]) * weight).backward();
    EXPECT_NEAR(model.items[0].grad().item(), 210.0 / 110, 1e-6);
  });
}

TEST(ShardCase, OneRanksOverflowSkipsEveryRanksStep) {
  for_configs(all_configs(), [](Job& job) {
    nn::Linear model(4, 1, {.bias = false});
    job.prepare_model(model);
    const Tensor before = model.weight.value();
    optim::SGD sgd(model.parameters());
    optim::GradScaler scaler({.init_scale = 1024});
    for (const bool overflows : {true, false}) {
      // Only the last rank overflows, and only in the first rank's shard.
      const double x = overflows && job.group.rank() == job.ranks() - 1 ? 1e5 : 1;
      const Autocast mode(DType::f16);
      scaler.scale(sum(model(tensor({x, 1.0, 1.0, 1.0}, {}, {DType::f32, trial_device})))).backward();
      EXPECT_EQ(scaler.step(sgd), !overflows);
      scaler.update();
      sgd.zero_grad();
      EXPECT_EQ(scaler.get_scale(), 512);
      EXPECT_EQ(static_cast<bool>(same_bits(model.weight.value(), before)), overflows);
    }
  });
}

TEST(ShardCase, AWeightIsGatheredWhereverItIsRead) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Stack model(2, kWidth);
    job.prepare_model(model);
    const auto loss = [&](int rank) {
      const Tensor early = model.blocks[1].up.weight.read().transpose();  // It outlives a call of its unit.
      const Autocast mode(DType::bf16);
      const Tensor y = model(input(rank));
      const Tensor z = job.region([&] { return tanh(model.blocks[0].down.forward(matmul(y, early))); });
      return compute_loss(z) + sum(square(model.blocks[0].up.weight));
    };
    train(job, model, loss, 1);
  });
}

TEST(ShardCase, UnshardedModelIsNeverResidentOnOneRank) {
  constexpr int64_t kWide = 32, kBlocks = 24;
  const auto scenario = [](Job& job) {
    reset_peak_memory(trial_device);
    const int64_t before = live(parameters) + live(activations);
    std::optional<nn::DeferInit> defer;
    if (!job.baseline()) defer.emplace();
    Stack model(kBlocks, kWide);
    defer.reset();
    job.prepare_model(model);
    model.blocks[1].up.weight.assign(nn::init::xavier_normal({2 * kWide, kWide}));
    {
      const NoGrad no_grad;
      job.note("the output", model(input(0, 1, kWide)));
    }
    const int64_t shard_bytes = job.store ? 0 : kBlocks * block_bytes(kWide) / job.ranks();
    if (!job.baseline()) {
      EXPECT_LE(peak(parameters) + peak(activations) - before, shard_bytes + 4 * block_bytes(kWide));
    }
    for (const int block : {0, 1, 23}) job.note(model.blocks[block]);
  };
  expect_equal_to_baseline(streaming_configs(), scenario, /*tolerance=*/0);
}

TEST(ShardCase, BudgetsAndLengthsDoNotChangeTheCollectives) {
  constexpr int64_t kWide = 32;
  std::map<bool, dist::Traffic> traffic;
  int64_t dropped = 0;
  const int64_t scale = dist_device().type == DeviceType::cuda ? 128 : 1;  // Beyond the libraries' workspace.
  for (const bool budgeted : {false, true}) {
    expect_equal_to_baseline({streaming_config()}, [&](Job& job) {
      Stack model(12, kWide, 0.1);
      job.prepare_model(model, {.units = {.names = {"blocks.?", "*.up"}}});
      job.group.reset_traffic();
      // The baseline's activations take a quarter more than the budget on rank 0, and next to nothing
      // elsewhere.
      std::optional<MemoryBudget> budget;
      if (budgeted && !job.baseline())
        budget.emplace(live_bytes() + scale * (6 << 20), BudgetOptions{.device = trial_device});
      for (int step = 0; step < 2; ++step)
        job.backward([&](int rank) {
          return compute_loss(model(input(rank, rank == 0 ? 1024 * scale : int64_t{3} * rank, kWide)));
        });
      if (budget) dropped = budget->stats().dropped_bytes;
      budget.reset();
      traffic[budgeted] = job.group.traffic();
      job.note(model);
    });
  }
  EXPECT_EQ(dropped > 0, dist::world().rank() == 0);
  for (const Collective kind : {Collective::all_gather, Collective::reduce_scatter}) {
    EXPECT_EQ(traffic[true][kind].calls, traffic[false][kind].calls);
    EXPECT_EQ(traffic[true][kind].bytes, traffic[false][kind].bytes);
  }
}

}  // namespace
}  // namespace cairn::test::shard_cases
