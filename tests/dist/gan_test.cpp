// All of the memory features at once, on the networks and losses of cairn-gan; and the two parts that GANs add.
#include "apps/gan/gan.h"

#include "cairn/checkpoint/budget.h"
#include "cairn/dist/communicator.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/optim/adam.h"
#include "cairn/optim/average.h"
#include "tests/dist/sharded_job.h"
#include "tests/sim/sim.h"

namespace cairn::test {
namespace {

namespace gan = apps::gan;

/// The baseline run plays the ranks in turn, and each must start from the same power iteration.
void backward_on_each_rank(Job& job, nn::Module& model, const std::function<Tensor(int rank)>& loss) {
  const nn::StateDict buffers = model.persistent_buffers();
  job.backward([&](int rank) {
    if (job.baseline()) model.load_state_dict(buffers, {.strict = false});
    Tensor value = loss(rank);
    job.note_for_rank(rank, "a loss", value);
    return value;
  });
}

enum class Recompute : uint8_t { none, full, selective, budget };

class GanStepCase : public testing::TestWithParam<std::tuple<Recompute, bool>> {};

TEST_P(GanStepCase, MatchesBaseline) {
  const Recompute recompute = std::get<0>(GetParam());
  const bool to_disk = std::get<1>(GetParam());
  const int ranks = dist::world().size();
  const bool is_slow = ranks > 2 || (ranks > 1 && dist_device() != Device{});
  if (is_slow && !(to_disk && recompute == Recompute::full)) GTEST_SKIP() << "two CPU ranks run every mix";
  const bool on_gpu = dist_device().type == DeviceType::cuda;  // Its pages and workspace need larger tensors.
  const gan::Config config{.size = 16, .width = 4, .latent = 5, .spectral_norm = true};
  const int64_t rows = on_gpu ? 8192 : 64;
  const ModuleSelection blocks = ModuleSelection{}.among<gan::Residual>();
  int64_t available_bytes = 0;  // For a budget: a little less than the baseline run takes.

  const Configs configs = ranks == 1 ? Configs{{0}, {3, MemoryTier::disk}}
                          : is_slow  ? Configs{{ranks % 4}}
                                     : Configs{{0}, {1}, {2}, {3}};
  expect_equal_to_baseline(configs, [&](Job& job) {
    nn::Sequential generator = gan::make_generator(config), average = gan::make_generator(config);
    nn::Sequential discriminator = gan::make_discriminator(config);
    for (nn::Module* net : {&generator, &average, &discriminator}) {
      if (!job.baseline() && recompute == Recompute::full) checkpoint_modules(*net, blocks);
      if (!job.baseline() && recompute == Recompute::selective)
        checkpoint_modules(*net, blocks, {.keep = {"conv"}});
      job.prepare_model(*net, {.units = blocks});
    }
    optim::update_average(average, generator, 0);
    // With a tiny eps, Adam would turn the rounding of a gradient near zero into a full step.
    const optim::AdamOptions adam{.lr = 0.01, .betas = {0.5, 0.9}, .eps = 0.01};
    optim::Adam for_generator(generator.parameters(), adam),
        for_discriminator(discriminator.parameters(), adam);

    const TempDir directory;
    const std::shared_ptr<OffloadStore> store =
        to_disk && !job.baseline() ? OffloadStore::open({.directory = directory.path(), .slot_bytes = 1 << 16})
                                   : nullptr;
    std::optional<MemoryBudget> budget;
    std::optional<Offload> offload;
    if (!job.baseline() && recompute == Recompute::budget) {
      budget.emplace(live_bytes() + available_bytes, BudgetOptions{trial_device, store});
    } else if (store) {
      offload.emplace(
          store,
          OffloadRules{recompute == Recompute::none ? OffloadWhat::all : OffloadWhat::boundaries, 1 << 14});
    }

    const Profiler profiler;
    reset_peak_memory(trial_device);
    const auto images = [&](int seed) { return sample({rows, config.colors, config.size, config.size}, seed); };
    const auto descend = [&](optim::Optimizer& optimizer, const std::function<Tensor(int rank)>& loss) {
      backward_on_each_rank(job, discriminator, [&](int rank) { return loss(rank) / rows; });
      job.note(generator);
      job.note(discriminator);
      optimizer.step();
      optimizer.zero_grad();
    };
    for (int step = 0; step < 2; ++step) {
      generator.requires_grad_(false);
      discriminator.requires_grad_(true);
      descend(for_discriminator, [&](int rank) {
        return gan::discriminator_loss(discriminator, images(rank),
                                       generator(sample({rows, config.latent}, rank + step)), 10);
      });
      generator.requires_grad_(true);
      discriminator.requires_grad_(false);
      descend(for_generator, [&](int rank) {
        const Tensor latent = sample({rows, config.latent}, 10 + rank + step).requires_grad_();
        const Tensor fake = generator(latent);
        const Tensor lengths = gan::path_lengths(fake, latent, images(20 + rank));
        return gan::generator_loss(discriminator, fake) + sum_of_squares(lengths - 0.5);
      });
      optim::update_average(average, generator, 0.5);
    }
    job.note(generator);
    job.note("a sample", average(sample({2, config.latent}, 30)).detach());

    // Each feature must have had work to do.
    if (job.baseline())
      available_bytes =
          memory_stats(trial_device).total.peak - live_bytes() - peak(MemoryCategory::activations) / 10;
    if (job.baseline()) return;
    if (budget) {
      EXPECT_GT(budget->stats().dropped_bytes + budget->stats().offloaded_bytes, 0);
    } else {
      EXPECT_EQ(profiler.stats(Phase::replay).flops > 0, recompute != Recompute::none);
      EXPECT_TRUE(!store || store->stats().stored.peak > 0);
    }
  });
}

std::string format_test_name(const testing::TestParamInfo<GanStepCase::ParamType>& mix) {
  constexpr std::array kNames{"None", "Full", "Selective", "Budget"};
  return kNames.at(static_cast<size_t>(std::get<0>(mix.param))) +
         std::string(std::get<1>(mix.param) ? "OnDisk" : "");
}
INSTANTIATE_TEST_SUITE_P(EveryMix, GanStepCase,
                         testing::Combine(testing::Values(Recompute::none, Recompute::full,
                                                          Recompute::selective, Recompute::budget),
                                          testing::Bool()),
                         format_test_name);

TEST(Sharding, SpectralNormIsCalledTwiceInARegion) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    nn::Sequential model;
    nn::SpectralNorm& layer = model.push_back(nn::SpectralNorm(nn::Linear(5, 5)));
    layer.weight.assign(randn({5, 5}));  // The estimate is now far off, so each iteration changes it.
    job.prepare_model(model, {.units = {.names = {"0"}}});
    backward_on_each_rank(job, model, [&](int rank) {
      return job.region([&] { return sum(square(model(tanh(model(sample({3, 5}, rank)))))); });
    });
    job.note(model);
  });
}

/// Its bias has fewer elements than there are ranks.
nn::Sequential small_model() { return nn::Sequential(nn::Linear(5, 3), nn::SpectralNorm(nn::Linear(3, 1))); }

TEST(Average, FollowsItsFormulaOnShardsAndIsSaved) {
  for_configs(all_configs(), [](Job& job) {
    nn::Sequential model = small_model(), average = small_model(), resumed = small_model();
    for (nn::Module* net : {&model, &average, &resumed}) job.prepare_model(*net, {.units = {.names = {"0"}}});
    optim::update_average(average, model, 0);
    nn::StateDict expected = model.state_dict();
    for (int step = 0; step < 3; ++step) {
      const Tensor before =
          average(sample({2, 5}, 0));  // Stages 1 and 2 now cache unsharded weights, which go stale.
      for (const auto& [name, parameter] : model.named_parameters()) {
        const Tensor next = sample(parameter.shape(), step);
        parameter.assign(next);
        expected[name] = 0.75 * expected[name] + 0.25 * next;
      }
      model(sample({2, 5}, 0));
      job.group.reset_traffic();
      optim::update_average(average, model, 0.75);
      EXPECT_EQ(job.group.traffic()[dist::Collective::all_gather].calls, 0);
    }
    for (const auto& [name, buffer] : model.named_buffers()) expected[name] = buffer;

    const SharedDir directory;
    optim::TrainingState(dist::peers_of(job.group)).add("average", average).save(directory.path());
    optim::TrainingState(dist::peers_of(job.group)).add("average", resumed).load(directory.path());
    for (const auto& [name, value] : resumed.state_dict())
      EXPECT_TRUE(near(value, expected.at(name), 0, 1e-6)) << name;
    EXPECT_TRUE(same_bits(resumed(sample({2, 5}, 1)), average(sample({2, 5}, 1))));
  });
}

TEST(Average, RejectsAMismatchedModelAndChangesNothing) {
  nn::Sequential average = small_model(), model = small_model(), other(nn::Linear(5, 3), nn::Linear(3, 2));
  const Tensor before = average.parameters()[0].value();
  const auto rejects = [&](const nn::Module& from, double decay, std::string_view text) {
    return throws([&] { optim::update_average(average, from, decay); }, text);
  };
  EXPECT_TRUE(rejects(other, 0.5, "has 1.weight [1, 3], where the model has 1.weight [2, 3]"));
  EXPECT_TRUE(rejects(nn::Sequential(nn::Linear(5, 3)), 0.5, "nothing more"));
  EXPECT_TRUE(rejects(model, 1.5, "not 1.5"));
  average.parameters()[3].to({}, DType::bf16);
  EXPECT_TRUE(rejects(model, 0.5, "1.bias is in bf16"));
  if (dist::world().size() > 1 && dist_device() == Device{}) {
    dist::fully_shard(model, fresh_group());
    EXPECT_TRUE(rejects(model, 0.5, "shard them alike"));
  }
  EXPECT_TRUE(same_bits(average.parameters()[0].value(), before));
}

}  // namespace
}  // namespace cairn::test
