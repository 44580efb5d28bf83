// The programs in examples/ do what their comments state, and saving memory changes no bit of their models.
#include <cmath>

#include "cairn/cairn.h"
#include "tests/docs/example_output.h"
#include "tests/support/device.h"

// In a namespace, an example's `main` is an ordinary function, which is never called.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wreturn-type"
namespace moe {
#include "examples/moe.cpp"  // NOLINT(bugprone-suspicious-include)
}
namespace unet {
#include "examples/unet.cpp"  // NOLINT(bugprone-suspicious-include)
}
#pragma GCC diagnostic pop

namespace cairn::test {
namespace {

TEST(Learn, TheFirstModelLearnsToClassifySpirals) {
  const ExampleOutput run("first_model");
  EXPECT_LT(run.get_last("loss"), run.get_first("loss") / 10);
  EXPECT_GT(run.get_last("accuracy"), 0.98);
}

TEST(Learn, TheCustomOpPassesGradcheckAndIsReplayed) {
  const ExampleOutput run("custom_op");
  EXPECT_TRUE(run.contains("1.708")) << run.text;  // 1 + sin(1)^2
  EXPECT_EQ(run.get_last("replays"), 1);
  EXPECT_EQ(run.get_last("default"), 1);
  EXPECT_EQ(run.get_last("by_class"), 0);
  EXPECT_EQ(run.get_last("by_flops"), 0);
}

TEST(Learn, TheHookRetainsAQuarterOfTheBytes) {
  const ExampleOutput run("saved_tensor_hook");
  EXPECT_EQ(run.get_last("quantised"),
            (run.get_last("baseline") - 2) / 4 + 2 + 32);  // Except for the output, and x's copy.
  EXPECT_GT(run.get_last("error"), 0);
  EXPECT_LT(run.get_last("error"), 0.02);
}

TEST(Learn, ThePolicyLiesBetweenKeepingAndDroppingAll) {
  const ExampleOutput run("checkpoint_policy");
  const std::vector<double> peaks = run.get_all("peak"), replayed = run.get_all("replayed");
  EXPECT_TRUE(peaks.at(0) > peaks.at(1) && peaks.at(1) > peaks.at(2)) << run.text;
  EXPECT_TRUE(replayed.at(0) == 0 && replayed.at(1) > 0 && replayed.at(2) > replayed.at(1)) << run.text;
  EXPECT_TRUE(run.text.ends_with("are equal\n")) << run.text;
}

TEST(Learn, TwoRanksLearnWhatOneLearnsInHalfTheMemory) {
  const ExampleOutput single_rank("sharding");
  EXPECT_LT(single_rank.get_last("loss"), single_rank.get_first("loss") / 2);
  if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "there is no MPI";
  const ExampleOutput two_ranks("sharding", 2);
  EXPECT_NEAR(two_ranks.get_last("loss"), single_rank.get_last("loss"), 1e-3);
  EXPECT_NEAR(two_ranks.get_last("stores") / single_rank.get_last("stores"), 0.5, 0.02);
}

TEST(Learn, TheMixtureLearnsAndStaysBalanced) {
  const ExampleOutput run("moe", std::getenv("MPIEXEC") != nullptr ? 2 : 0);
  EXPECT_LT(run.get_first("accuracy"), 0.2);
  EXPECT_GT(run.get_last("accuracy"), 0.95);
  EXPECT_LT(run.get_last("imbalance"), 1.2);
}

TEST(Learn, TheUNetLearnsToSegment) {
  const ExampleOutput run("unet");
  EXPECT_LT(run.get_last("loss"), run.get_first("loss") / 10);
  EXPECT_GT(run.get_last("inside the shapes"), 0.85);
}

TEST(Learn, TheGptLearnsItsTextWithinItsBudget) {
  const ExampleOutput run("gpt");
  EXPECT_LT(run.get_last("loss"), run.get_first("loss") / 10);
  EXPECT_LE(run.get_last("peak"), 5 * 1024);
  EXPECT_GT(run.get_last("replayed ops"), 0);
  EXPECT_TRUE(run.contains("she had peeped into the book her sister was reading, but")) << run.text;
}

TEST(Learn, TheAdapterLearnsToCountDownAndPreservesTheBaseModel) {
  const ExampleOutput run("lora");
  EXPECT_LT(run.get_last("fine-tuning"), run.get_last("pretraining") / 10);
  for (const std::string title : {"base model", "adapter off"})
    EXPECT_TRUE(run.contains(title + ": 5 6 7 8 9 0 1 2 3 4\n")) << run.text;
  for (const std::string title : {"adapter on", "adapter merged"})
    EXPECT_TRUE(run.contains(title + ": 5 4 3 2 1 0 9 8 7 6\n")) << run.text;
}

TEST(Learn, TheGanLearnsToCoverTheRing) {
  const ExampleOutput run("gan");
  EXPECT_GT(run.get_first("distance to the ring"), 0.5);
  EXPECT_LT(run.get_last("distance to the ring"), 0.1);  // The data's own is 0.024.
  EXPECT_GT(run.get_last("emptiest quadrant"), 0.18);    // A uniform distribution has 0.25.
}

enum class MemoryMode : uint8_t { none, blocks, selective, budget };

/// Trains for two steps, in f32 and then in bf16, and expects the same bits of the losses, weights and buffers
/// under each `MemoryMode`.
template <class Block, class MakeModel, class Loss>
void expect_bit_equal_training(const MakeModel& make_model, const Loss& compute_loss) {
  const Device device = test_device();
  Tensors baseline;
  int64_t baseline_peak = 0, limit = 0;
  for (const MemoryMode mode :
       {MemoryMode::none, MemoryMode::blocks, MemoryMode::selective, MemoryMode::budget}) {
    SCOPED_TRACE(static_cast<int>(mode));
    std::optional<MemoryBudget> budget;
    if (mode == MemoryMode::budget) budget.emplace(limit, BudgetOptions{.device = device});
    manual_seed(1);
    auto model = make_model();
    model.to(device);
    if (mode == MemoryMode::blocks) checkpoint_modules<Block>(model);
    if (mode == MemoryMode::selective) checkpoint_modules<Block>(model, recompute_cheap());
    optim::AdamW optimizer(model.parameters(), {.lr = 0.01});

    reset_peak_memory(device);
    Tensors results;
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const std::unique_ptr<Autocast> mixed = dtype == DType::f32 ? nullptr : std::make_unique<Autocast>(dtype);
      const Tensor loss = compute_loss(model, device);
      loss.backward();
      optimizer.step();
      optimizer.zero_grad();
      results.push_back(loss.detach().to(Device{}));
    }
    const int64_t peak = memory_stats(device).total.peak;
    if (budget) {
      EXPECT_GT(budget->stats().replayed_ops, 0);
    }
    budget.reset();
    for (const auto& [name, value] : model.state_dict()) results.push_back(value.to(Device{}));

    if (mode == MemoryMode::none) {
      baseline = results;
      baseline_peak = peak;
      limit = peak - memory_stats(device)[MemoryCategory::activations].peak / 4;
      continue;
    }
    EXPECT_LT(peak, baseline_peak);
    for (size_t i = 0; i < baseline.size(); ++i)
      EXPECT_TRUE(same_bits(results.at(i), baseline[i])) << "result " << i;
  }
}

/// Every token but the last predicts the next.
Tensor compute_loss(moe::Model& model, const Tensor& text) {
  const moe::Result result = model(text.slice(1, 0, -1));
  return cross_entropy(result.output, text.slice(1, 1)) + 0.1 * result.imbalance;
}

/// Prevents every router from selecting expert `index`.
void disable_expert(moe::Model& model, int64_t index) {
  for (const moe::Block& block : model.blocks) {
    Tensor bias = block.mixture.router.bias.value();
    block.mixture.router.bias.assign(bias.assign_slice(0, index, index + 1, full({}, -30.0, bias.options())));
  }
}

TEST(NewModels, SavingMemoryChangesNoBitOfTheMixture) {
  const auto make_model = [] {
    moe::Model model({.layers = 4, .experts = 4});
    disable_expert(model, 1);
    return model;
  };
  expect_bit_equal_training<moe::Block>(make_model, [](moe::Model& model, Device device) {
    return compute_loss(model, randint(0, 16, {32, 17}, {.device = device}));
  });
}

TEST(NewModels, SavingMemoryChangesNoBitOfTheUNet) {
  const auto make_model = [] { return unet::Model(1, 3, {4, 4, 8}); };
  expect_bit_equal_training<unet::Block>(make_model, [](unet::Model& model, Device device) {
    const Tensor images = randn({32, 1, 27, 22}, {.device = device});
    return cross_entropy(model(images), randint(0, 3, {32, 27, 22}, {.device = device}));
  });
}

/// For a model in f64. With CAIRN_EXPORT_MODELS, it also writes what tests/peer/learn_check.py compares.
void expect_gradient_matches_slope(const std::string& name, nn::Module& model, nn::StateDict data,
                                   const std::function<Tensor()>& loss) {
  data["loss"] = loss();
  data["loss"].backward();
  for (const auto& [path, parameter] : model.named_parameters()) {
    data["weight/" + path] = parameter.value();
    if (parameter.has_grad()) data["grad/" + path] = parameter.grad();
  }
  if (const char* directory = std::getenv("CAIRN_EXPORT_MODELS"))
    nn::save_safetensors(std::filesystem::path(directory) / name, data);

  const auto compute_loss_at = [&](double distance) {
    for (const auto& [path, parameter] : model.named_parameters()) {
      if (parameter.has_grad()) parameter.assign(data["weight/" + path] + distance * parameter.grad());
    }
    return loss().item();
  };
  const double slope = square(optim::grad_norm(model.parameters())).item();
  EXPECT_NEAR((compute_loss_at(1e-7) - compute_loss_at(-1e-7)) / 2e-7, slope, 1e-6 * slope);
}

TEST(NewModels, GradientsMatchFiniteDifferences) {
  manual_seed(2);
  const Device device = test_device();
  moe::Model mixture;
  disable_expert(mixture, 3);
  mixture.to(device, DType::f64);
  const Tensor text = randint(0, 16, {3, 8}, {.device = device}), tokens = text.slice(1, 0, -1);
  expect_gradient_matches_slope(
      "moe", mixture, {{"input", tokens}, {"targets", text.slice(1, 1)}, {"output", mixture(tokens).output}},
      [&] { return compute_loss(mixture, text); });

  unet::Model net(2, 3, {3, 4, 5});
  net.to(device, DType::f64);
  const Tensor images = randn({2, 2, 13, 10}, {DType::f64, device});
  const Tensor labels = randint(0, 3, {2, 13, 10}, {.device = device});
  expect_gradient_matches_slope("unet", net, {{"input", images}, {"targets", labels}, {"output", net(images)}},
                                [&] { return cross_entropy(net(images), labels); });
}

TEST(NewModels, SparseDispatchMatchesTheDenseComputation) {
  for (const int64_t count : {1, 2, 40}) {  // With few tokens, most experts get none.
    manual_seed(count);
    moe::Mixture mixture({.width = 8, .hidden = 6, .top_k = 3});
    mixture.to(test_device(), DType::f64);
    const Tensor x = randn({count, 8}, {DType::f64, test_device()}).requires_grad_();
    const moe::Result sparse = mixture(x);
    EXPECT_EQ(sum(sparse.load).item(), 3 * count);

    const Tensor scores = mixture.router(x);
    const Tensor gates = softmax(where(scores >= topk(scores, 3).values.slice(1, -1), scores, -INFINITY));
    Tensor dense = zeros_like(x);
    for (int64_t i = 0; i < 8; ++i) dense += gates.slice(1, i, i + 1) * mixture.experts[i](x);
    EXPECT_TRUE(near(sparse.output, dense, 1e-12, 1e-12));

    Tensors inputs{x, mixture.router.weight};
    for (const moe::Expert& expert : mixture.experts) inputs.push_back(expert.up.weight);
    const Tensors actual = grad({sum_of_squares(sparse.output)}, inputs, {.allow_unused = true});
    const Tensors expected = grad({sum_of_squares(dense)}, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_EQ(actual[i].defined(), i < 2 || sparse.load[i - 2].item() > 0);
      EXPECT_TRUE(near(actual[i].defined() ? actual[i] : zeros_like(inputs[i]), expected[i], 1e-10, 1e-12));
    }
  }
}

TEST(NewModels, TheMixtureShardsWhenRanksUseDifferentExperts) {
  const dist::ProcessGroup world = dist::world();
  const Device device = test_device();
  const auto make_model = [&] {
    manual_seed(3);
    moe::Model model({.width = 16, .hidden = 8});
    disable_expert(model, 5);
    model.to(device, DType::f64);
    return model;
  };
  // A rank has a few tokens, all alike, so they go to the same two experts.
  const auto make_text = [&](int rank) { return full({1, 3 + rank}, 7 * rank + 2, {.device = device}); };

  moe::Model baseline = make_model();
  const auto get_used_experts = [&](int rank) { return baseline(make_text(rank)).load > 0; };
  EXPECT_TRUE(any(get_used_experts(0) > get_used_experts(1)).item<bool>() &&
              any(get_used_experts(1) > get_used_experts(0)).item<bool>());
  optim::AdamW baseline_optimizer(baseline.parameters(), {.lr = 0.01});
  for (int step = 0; step < 3; ++step) {
    for (int rank = 0; rank < world.size(); ++rank)
      (compute_loss(baseline, make_text(rank)) / world.size()).backward();
    baseline_optimizer.step();
    baseline_optimizer.zero_grad();
  }

  for (int stage = 0; stage <= 3; ++stage) {
    for (const bool checkpointed : {false, true}) {
      SCOPED_TRACE(fmt::format("stage {}, checkpointed {}", stage, checkpointed));
      moe::Model model = make_model();
      dist::fully_shard<moe::Block>(model, world, {.stage = stage});
      if (checkpointed) checkpoint_modules<moe::Block>(model);
      optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
      for (int step = 0; step < 3; ++step) {
        compute_loss(model, make_text(world.rank())).backward();
        EXPECT_FALSE(model.blocks[0].mixture.experts[5].up.weight.has_grad());
        optimizer.step();
        optimizer.zero_grad();
      }
      const nn::StateDict expected = baseline.state_dict();
      for (const auto& [name, value] : model.state_dict())
        EXPECT_TRUE(near(value, expected.at(name), 0, 1e-8)) << name;
    }
  }
}

}  // namespace
}  // namespace cairn::test
