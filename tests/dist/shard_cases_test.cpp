// The cases in which sharding and layer streaming meet graphs of unusual shape or lifetime.
#include <cmath>

#include "cairn/autograd/op.h"
#include "cairn/checkpoint/budget.h"
#include "cairn/nn/lora.h"
#include "cairn/optim/clipping.h"
#include "cairn/optim/grad_scaler.h"
#include "tests/dist/shard_cases.h"

namespace cairn::test::shard_cases {
namespace {

using enum MemoryCategory;

TEST(ShardCase, StreamedLayersWithIntegerInputsMatchBaseline) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Tiny model(0.2);
    job.prepare_model(model);
    train(job, model, [&](int rank) { return model.loss(rank); });
  });
}

TEST(ShardCase, MixedPrecisionKeepsTheGradientOfANonLeafInput) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Stack model(2, kWidth);
    job.prepare_model(model);
    job.on_each_rank([&](int rank) {
      const Tensor leaf = input(rank).requires_grad_();
      const Autocast mode(DType::bf16);
      const Tensor y = model(leaf * 2);
      compute_loss(y).backward();
      job.note_for_rank(rank, "the output", y);
      job.note_for_rank(rank, "the input's gradient", leaf.grad());
    });
    job.note(model);
  });
}

TEST(ShardCase, RepeatedCallsSumTheirGradientsAndFireAHookOnce) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Stack encoder(2, kWidth, 0.1);
    job.prepare_model(encoder);
    if (job.store) offload_modules<Block>(encoder, {}, job.store, {.min_bytes = 0});
    int fired = 0;
    encoder.blocks[0].up.weight.register_hook([&](const Tensor&) { return ++fired, Tensor(); });
    const auto loss = [&](int rank) {
      fired = 0;
      const Tensor first = encoder(input(rank));
      Tensor second = encoder(input(rank + 10));
      for (int i = 0; i < 3; ++i) second = encoder.blocks[0](second);
      return compute_loss(first) + compute_loss(tanh(second));
    };
    train(job, encoder, loss, 2);
    EXPECT_EQ(fired, 1);
  });
}

TEST(ShardCase, GanAlternatelyFreezesGeneratorAndDiscriminator) {
  struct Net : nn::Layer<Net> {
    nn::Linear& stem = add("stem", nn::Linear(kWidth, kWidth));  // The root's, and always frozen.
    Stack& stack = add("stack", Stack(2, kWidth));
    Tensor forward(const Tensor& x) { return stack(stem(x)); }
  };
  const std::array<dist::ShardOptions, 3> choices{
      {{.units = {.names = {"stack.blocks.1", "*.0.up"}}}, {}, {.min_unit_size = 60}}};
  for (const dist::ShardOptions& units : choices) {
    expect_equal_to_baseline(units.min_unit_size ? all_configs() : Configs{streaming_config()}, [&](Job& job) {
      Net generator, critic;
      for (Net* net : {&generator, &critic}) {
        net->stem.requires_grad_(false);
        job.prepare_model(*net, units);
      }
      optim::SGD for_generator(generator.parameters(), kSgd), for_critic(critic.parameters(), kSgd);
      for (int turn = 0; turn < 4; ++turn) {
        const bool critics = turn % 2 == 0;
        generator.stack.requires_grad_(!critics);
        critic.stack.requires_grad_(critics);
        job.backward([&](int rank) {
          const Tensor fake = mean(softplus(critic(generator(input(rank))) * (critics ? 1 : -1)));
          return critics ? fake + mean(softplus(-critic(input(rank + 7)))) : fake;
        });
        if (turn >= 2) job.note(critics ? generator : critic);  // It has no gradients.
        (critics ? for_critic : for_generator).step();
        (critics ? for_critic : for_generator).zero_grad();
      }
      job.note(generator);
    });
  }
}

TEST(ShardCase, APenaltyHasTheRightSecondDerivative) {
  for_configs(all_configs(), [](Job& job) {
    Bag model({full({1}, 3.0)});
    job.prepare_model(model);
    const Parameter& w = model.items[0];
    const Tensor x = full({1}, 2.0, {.device = trial_device}).requires_grad_();
    const Tensor d = model([&] { return job.region([&] { return w.read() * square(x); }); });
    const Tensor slope = grad({d}, {x}, {.create_graph = true})[0];
    EXPECT_EQ(slope.item(), 12);
    EXPECT_FALSE(w.has_grad());
    square(slope).backward();
    EXPECT_FLOAT_EQ(w.grad().item<float>(), 96);
  });
}

TEST(ShardCase, StoredGradientsCanBeDifferentiated) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Stack model(2, kWidth);
    Bag skipped({input(7)});
    job.prepare_model(model);
    job.prepare_model(skipped);
    const Parameters penalised{model.blocks[0].up.weight, model.blocks[1].down.bias, skipped.items[0]};
    // The baseline run takes the mean of all ranks' losses in one pass.
    const auto backward = [&](const std::function<Tensor(int)>& loss, const BackwardOptions& options) {
      if (!job.baseline()) return loss(job.group.rank()).backward(options);
      Tensor total = loss(0);
      for (int rank = 1; rank < job.ranks(); ++rank) total += loss(rank);
      (total / job.ranks()).backward(options);
    };
    for (int batch = 0; batch < 2; ++batch) {
      const auto loss = [&](int rank) {
        const Tensor y = model(input(rank + 5 * batch));
        return compute_loss(skipped([&] { return rank == 1 ? y : y * skipped.items[0]; }));
      };
      backward(loss, {.create_graph = true});
    }
    Tensors slopes;
    for (const Parameter& parameter : penalised) slopes.push_back(parameter.grad());
    job.note(model);
    model.zero_grad();
    skipped.zero_grad();
    const auto penalty = [&](int rank) {
      Tensor total = zeros({}, {.device = trial_device});
      for (const Tensor& slope : slopes) total += sum(square(slope * sample(slope.shape(), rank)));
      return total;
    };
    backward(penalty, {});
    EXPECT_FALSE(penalised[0].grad().requires_grad());
    job.note(model);
    job.note(skipped);
    // A graph that is left in the gradients does not keep the model alive.
    compute_loss(model(input(0))).backward({.create_graph = true});
  });
}

TEST(ShardCase, APenaltyThroughSixteenBlocksSavesMemory) {
  constexpr int64_t kWide = 16;
  int64_t baseline_activations = 0;
  expect_equal_to_baseline(streaming_configs(), [&](Job& job) {
    Stack model(16, kWide);
    job.prepare_model(model);
    job.on_each_rank([&](int rank) {
      const int64_t idle_bytes = live(parameters);
      reset_peak_memory(trial_device);
      const Tensor x = input(rank, 128, kWide).requires_grad_();
      const Tensor score = compute_loss(model(x));
      (score + sum(square(grad({score}, {x}, {.create_graph = true})[0]))).backward();
      if (job.baseline()) {
        baseline_activations = peak(activations);
        return;
      }
      EXPECT_LE(peak(parameters) - idle_bytes, 2 * block_bytes(kWide));
      if (job.checkpointed) {
        EXPECT_LT(peak(activations), baseline_activations / 2);
      }
    });
    job.note(model.blocks[0]);
    job.note(model.blocks[15]);
  });
}

TEST(ShardCase, UnevenMicroBatchesWithDropoutAndOneOutput) {
  for (const bool is_deferred : {false, true}) {
    expect_equal_to_baseline(all_configs(), [&](Job& job) {
      nn::Sequential model(Block(kWidth, 0.3), Block(kWidth, 0.3), nn::Linear(kWidth, 1));
      job.prepare_model(model);
      for (const int64_t rows : {3, 1, 2}) {
        const dist::Accumulate mode(is_deferred && rows != 2);
        job.backward([&](int rank) {
          const Tensor first = model(input(rank, rows + rank));
          return sum(first) + compute_loss(model(input(rank + 5, rows)));
        });
      }
      job.note(model);
    });
  }
}

TEST(Sharding, BackwardSeesTheForwardTimeWeights) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Stack model(2, kWidth);
    job.prepare_model(model);
    optim::SGD sgd(model.parameters(), {.lr = 0.5});
    std::map<int, Tensor> losses;
    job.on_each_rank([&](int rank) {
      compute_loss(model(input(rank))).backward();
      losses[rank] = compute_loss(model(input(rank + 5)));
    });
    sgd.step();
    sgd.zero_grad();
    model.blocks[1].up.bias.assign(ones({2 * kWidth}));
    model.blocks[0].down.weight.assign(zeros({kWidth, 2 * kWidth}));
    job.backward([&](int rank) { return losses[rank] + compute_loss(model(input(rank))); });
    job.note(model);
  });
}

TEST(Sharding, RetainedLossPinsNoWeight) {
  for_configs(all_configs(), [](Job& job) {
    Tiny model;
    job.prepare_model(model);
    optim::SGD sgd(model.parameters());
    Tensors losses;
    std::vector<int64_t> retained;
    for (int step = 0; step < 3; ++step) {
      losses.push_back(model.loss(step));
      losses.back().backward();
      sgd.step();
      sgd.zero_grad();
      if (job.store) job.store->drain();
      retained.push_back(live(parameters) + (job.store ? job.store->stats().stored.live : 0));
    }
    EXPECT_EQ(retained[2], retained[0]);
  });
}

TEST(Sharding, AStepThatThrowsCanBeRepeated) {
  struct Faulty : nn::Layer<Faulty> {
    Stack& before = add("before", Stack(2, kWidth));
    Stack& after = add("after", Stack(2, kWidth));
    Tensor forward(const Tensor& x, std::optional<Phase> fault) {
      const Tensor middle = before(x);
      check(fault != Phase::forward, "a fault");
      if (fault) middle.register_hook([](const Tensor&) -> Tensor { fail("a fault"); });
      return compute_loss(after(middle));
    }
  };
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    Faulty model;
    job.prepare_model(model);
    const auto loss = [&](int rank) { return model(input(rank), std::nullopt); };
    job.backward(loss);
    const int64_t idle_bytes = live(parameters);
    const Parameter& late = model.after.blocks[1].up.weight;
    EXPECT_TRUE(throws([&] { model(input(0), Phase::backward).backward(); }, "a fault"));
    EXPECT_TRUE(throws([&] { late.grad(); }, "call zero_grad"));
    model.zero_grad();
    for (const Phase fault : {Phase::forward, Phase::backward}) {
      EXPECT_TRUE(throws([&] { model(input(0), fault).backward(); }, "a fault"));
      EXPECT_EQ(live(parameters), idle_bytes);
      EXPECT_EQ(live(gradients), 0);
      EXPECT_FALSE(late.has_grad());
    }
    job.backward(loss);
    job.note(model);
  });
}

}  // namespace
}  // namespace cairn::test::shard_cases
