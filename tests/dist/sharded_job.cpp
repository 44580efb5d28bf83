#include "tests/dist/sharded_job.h"

#include <cmath>

#include "cairn/dist/detail/unit_calls.h"

namespace cairn::test {
namespace {

std::string describe(const Config& config) {
  constexpr std::array kTierNames{"the device", "the host", "disk"};
  return fmt::format("stage {} on {}{}", config.stage, kTierNames[static_cast<size_t>(config.placement)],
                     config.checkpoint ? ", checkpointed" : "");
}

void run_checked(Job& job, const std::function<void(Job&)>& scenario) {
  SCOPED_TRACE(job.config ? describe(*job.config) : "baseline");
  manual_seed(1);
  const int64_t bytes = live_bytes();
  scenario(job);
  job.forget_parameters();
  EXPECT_EQ(live_bytes(), bytes);
  EXPECT_TRUE(modes_are_default() && !current_annotation() && random_salt() == 0);
  if (job.store) {
    EXPECT_EQ(job.store->stats().stored.live, 0);
  }
  job.note("the next random number", rand({}));
}

Tensor to_floats(const Trial::Note& note) {
  return Tensor(Array::from_host(note.bytes.data(), {std::ssize(note.bytes) / 4}, DType::f32));
}

void expect_near_notes(const Job& job, const Job& baseline, double tolerance) {
  ASSERT_EQ(job.notes.size(), baseline.notes.size());
  for (size_t i = 0; i < baseline.notes.size(); ++i) {
    const Trial::Note &actual = job.notes[i], &expected = baseline.notes[i];
    ASSERT_EQ(actual.name + ": " + actual.kind, expected.name + ": " + expected.kind);
    if (actual.bytes == expected.bytes) continue;
    ASSERT_TRUE(actual.kind.starts_with("f32")) << actual.name << " differs";
    const Tensor expected_values = to_floats(expected);
    ASSERT_TRUE(near(to_floats(actual), expected_values, 0,
                     tolerance * std::max(norm(expected_values, INFINITY).item(), 0.01)))
        << actual.name;
  }
}

}  // namespace

Configs all_configs() {
  using enum MemoryTier;
  const MemoryTier offload_tier = dist_device() == Device{} ? disk : host;
  switch (dist::world().size()) {
    case 1:
      return {{3, offload_tier}, {3, disk, true}, {2, offload_tier}};
    case 2:
      return {{0}, {2, device, true}, {3}, {3, offload_tier, true}};
    case 3:
      return {{1}, {3, device, true}, {0, offload_tier}};
    default:
      return {{1, offload_tier}, {3, disk}};
  }
}

Configs streaming_configs() {
  Configs configs = all_configs();
  std::erase_if(configs, [](const Config& config) { return config.stage != 3; });
  return configs;
}

Job::Job(std::optional<Config> configuration)
    : Trial(configuration && configuration->checkpoint), config(configuration) {
  trial_device = dist_device();
  if (!configuration || configuration->placement == MemoryTier::device) return;
  store =
      OffloadStore::open({.directory = configuration->placement == MemoryTier::disk ? directory_.path() : "",
                          .slot_bytes = 1 << 16});
}

void Job::prepare_model(nn::Module& model, dist::ShardOptions options) {
  model.to(trial_device);
  for (const Parameter& parameter : model.parameters()) parameters_.push_back(parameter);
  if (!config) return;
  const nn::Named<nn::Module*> modules = model.named_modules();
  const bool has_blocks = std::any_of(modules.begin(), modules.end(), [](const auto& entry) {
    return dynamic_cast<Block*>(entry.second) != nullptr;
  });
  if (has_blocks) regions<Block>(model);
  if (has_blocks && options.units.names.empty() && !options.min_unit_size)
    options.units = options.units.among<Block>();
  options.stage = config->stage;
  options.store = store;
  options.bucket_bytes = 300;
  dist::fully_shard(model, group, options);
}

void Job::on_each_rank(const std::function<void(int)>& work) {
  if (!baseline() || ranks() == 1) return work(group.rank());
  Tensors earlier;
  for (const Parameter& parameter : parameters_) earlier.push_back(parameter.take_grad());
  const RandomKey start = default_generator().state();
  for (int rank = 0; rank < ranks(); ++rank) {
    default_generator().set_state(start);
    const Override<uint64_t> salted(random_salt(), dist::get_rank_salt(rank));
    work(rank);
  }
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor total = parameters_[i].take_grad();
    parameters_[i].set_grad(!total.defined()        ? earlier[i]
                            : !earlier[i].defined() ? total / ranks()
                                                    : earlier[i] + total / ranks());
  }
}

void for_configs(const Configs& configs, const std::function<void(Job&)>& scenario) {
  for (const Config& config : configs) {
    Job job(config);
    run_checked(job, scenario);
  }
}

void expect_equal_to_baseline(const Configs& configs, const std::function<void(Job&)>& scenario,
                              double tolerance) {
  Job baseline(std::nullopt);
  run_checked(baseline, scenario);
  EXPECT_GT(baseline.notes.size(), 1U) << "the scenario noted nothing";
  for (const Config& config : configs) {
    Job job(config);
    run_checked(job, scenario);
    SCOPED_TRACE(describe(config));
    job.ranks() == 1 ? expect_same_notes(job, baseline) : expect_near_notes(job, baseline, tolerance);
  }
}

Tensor sample(const Shape& shape, int seed) {
  Generator generator(seed + 100);
  return randn(shape, {.device = trial_device, .generator = &generator});
}

}  // namespace cairn::test
