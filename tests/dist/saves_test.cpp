// Saves by many ranks, and optimizers whose parameters and state have different placements.
#include <nlohmann/json.hpp>

#include "cairn/autograd/ops.h"
#include "cairn/dist/communicator.h"
#include "cairn/dist/fully_shard.h"
#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "cairn/extras/train/deepspeed.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/nn/state_file.h"
#include "cairn/optim/adam.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/hash.h"
#include "tests/dist/harness.h"
#include "tests/support/full_disk.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;

/// The first `ranks` ranks form one group, and the others another.
dist::ProcessGroup first(int ranks) { return dist::world().split(dist::world().rank() < ranks ? 0 : 1); }

/// The manifest, with each file's contents in place of its name.
std::map<std::string, std::string> read_save(const fs::path& directory) {
  std::map<std::string, std::string> result;
  Json manifest = Json::parse(read_file(directory / optim::kManifestName, 1 << 24));
  for (const auto& item : manifest["parts"].items()) {
    Json& entry = item.value();
    if (entry["file"].is_string())
      result[item.key()] = read_file(directory / entry["file"].get<std::string>(), 1 << 24);
    entry.erase("file");
    result[item.key()] += entry.dump();
  }
  return result;
}

/// A language model with tied embeddings of 5 rows, one frozen parameter, and some of odd sizes, of which one
/// is never used.
struct Model : nn::Layer<Model> {
  explicit Model(bool llama) : lm(static_cast<nn::LanguageModel&>(add_child("lm", make(llama)))) {
    for (const Shape& shape : {Shape{}, Shape{1}, Shape{2}, Shape{5}, Shape{7}})
      odd.push_back(add_parameter(fmt::format("odd{}", odd.size()), randn(shape)));
    add_parameter("unused", randn({3}));
    add_buffer("count", arange(3));
    lm.parameters()[3].requires_grad_(false);
  }
  static std::unique_ptr<nn::Module> make(bool llama) {
    if (!llama)
      return std::make_unique<nn::Gpt2>(
          nn::Gpt2Config{.vocab = 5, .positions = 4, .width = 24, .layers = 2, .heads = 12});
    return std::make_unique<nn::Llama>(nn::LlamaConfig{.vocab = 5,
                                                       .width = 24,
                                                       .hidden = 36,
                                                       .layers = 2,
                                                       .heads = 12,
                                                       .kv_heads = 12,
                                                       .tie_embeddings = true});
  }
  Tensor forward(const Tensor& tokens) {
    Tensor loss = lm.loss(tokens, tokens);
    for (const Parameter& parameter : odd) loss = loss + sum(square(parameter));
    return loss;
  }

  nn::LanguageModel& lm;
  Parameters odd;
};

struct Job {
  Job(bool llama, const dist::Plan& plan, const dist::ProcessGroup& group, uint64_t seed)
      : model((manual_seed(seed), llama)),
        optimizer(model.parameters(), {.lr = 0.01}),
        state(dist::peers_of(group)) {
    model.to(dist_device());
    const ModuleSelection all;
    dist::apply(model, llama ? all.among<nn::LlamaBlock>() : all.among<nn::Gpt2Block>(), plan,
                dist::make_mesh(group, plan.tensor_parallel));
    optimizer.offload(dist::open_store(plan.optimizer_home));
    state.add("model", model).add("optimizer", optimizer);
  }

  double step() {
    const Tensor loss = model(randint(0, 5, {2, 4}).to(dist_device()));
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    return loss.item();
  }

  Model model;
  optim::AdamW optimizer;
  optim::TrainingState state;
};

dist::Plan make_random_plan(Generator& random, int ranks, const fs::path& directory) {
  const auto pick = [&](int64_t count) {
    return static_cast<int>(randint(0, count, {}, {.generator = &random}).item<int64_t>());
  };
  const std::array<dist::Placement, 3> placements{dist::Placement(), OffloadOptions{},
                                                  OffloadOptions{.directory = directory}};
  int tensor_parallel = 1 + pick(ranks);
  while (ranks % tensor_parallel != 0) --tensor_parallel;
  return {.stage = pick(4),
          .tensor_parallel = tensor_parallel,
          .parameter_home = placements[pick(3)],
          .optimizer_home = placements[pick(3)]};
}

// Saving what was loaded must give the same bytes: weights, moments and step counts.
TEST(SaveCase, ResumeOnAnyRanksWrappedInAnyWay) {
  const dist::ProcessGroup all = fresh_group();
  const SharedDir dir;
  for (int trial = 0; trial < 4; ++trial) {
    Generator random(trial + 10 * all.size());
    const bool llama = trial % 2 == 1;
    Job saver(llama, make_random_plan(random, all.size(), dir / "store"), all, 1);
    saver.step();
    saver.step();
    saver.state.save(dir / "first");
    nn::save_safetensors(dir / "export.safetensors", saver.model, dist::peers_of(all));
    const double next = saver.step();

    const dist::ProcessGroup part = first(std::max(all.size() - 1, 1));
    Job resumed(llama, make_random_plan(random, part.size(), dir / "store"), part, 2);
    resumed.state.load(dir / "first");
    const fs::path again = dir / fmt::format("again{}", part.members()[0]);
    resumed.state.save(again);
    EXPECT_TRUE(read_save(again) == read_save(dir / "first")) << "trial " << trial;
    EXPECT_NEAR(resumed.step(), next, 1e-5 * next);

    // The unsharded model reads both as ordinary files, and has the same loss.
    Job baseline(llama, {}, {}, 3);
    baseline.state.load(dir / "first");
    const nn::StateDict exported = nn::load_safetensors(dir / "export.safetensors", dist_device());
    EXPECT_EQ(exported.size(), baseline.model.state_dict().size());
    for (const auto& [name, value] : baseline.model.state_dict())
      EXPECT_TRUE(same_bits(exported.at(name), value)) << name;
    EXPECT_EQ(baseline.optimizer.steps(baseline.model.odd[0]), 2);
    EXPECT_NEAR(baseline.step(), next, 1e-5 * next);
    all.barrier("the end of a trial").wait();
  }
}

TEST(Saves, NoRankGathersOrAllocatesMoreThanOneShard) {
  const dist::ProcessGroup all = fresh_group();
  const SharedDir dir;
  nn::Sequential model(nn::Linear(96, 96), nn::Linear(96, 96), nn::Linear(96, 96));
  dist::fully_shard<nn::Linear>(model, all);
  optim::TrainingState state(dist::peers_of(all));
  state.add("model", model).save(dir.path());
  all.reset_traffic();
  reset_peak_memory();
  const int64_t before = memory_stats().total.live;
  state.save(dir.path());
  state.load(dir.path());
  EXPECT_LE(memory_stats().total.peak - before, 2 * 96 * 96 * 4 / all.size());
  EXPECT_EQ(all.traffic()[dist::Collective::all_gather].calls, 0);
  if (all.size() > 1) {
    EXPECT_TRUE(throws([&] { optim::TrainingState().add("model", model).save(dir / "alone"); },
                       "pass all ranks as peers"));
  }
}

TEST(SaveCase, AWriterThatFailsLeavesTheLastSaveOnEveryRank) {
  const dist::ProcessGroup all = fresh_group();
  const SharedDir dir;
  Job job(false, {.stage = 3}, all, 1);
  job.step();
  job.state.save(dir.path());
  const auto before = read_save(dir.path());
  job.step();
  for (int failing = 0; failing < all.size(); ++failing) {
    std::optional<FullDisk> full;
    if (all.rank() == failing) full.emplace(8192);
    EXPECT_TRUE(throws([&] { job.state.save(dir.path()); }, "cannot write"));
    full.reset();
    all.barrier("swept").wait();
    EXPECT_TRUE(read_save(dir.path()) == before);
    EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 3);
    all.barrier("looked").wait();
  }
  job.state.load(dir.path());
  EXPECT_EQ(job.optimizer.steps(job.model.odd[0]), 1);
}

TEST(Saves, ChecksumsDoNotDependOnTheRankCount) {
  const dist::ProcessGroup all = fresh_group();
  const SharedDir dir;
  const std::shared_ptr<const Communicator> peers = dist::peers_of(all);
  Tensor values = arange(400000);  // Four blocks.
  nn::DirectoryTransaction transaction(dir.path(), peers.get());
  optim::TrainingState(peers).add("values", values).stage(transaction);
  transaction.commit();
  const Json entry = read_json_object(dir / "manifest.json")["parts"]["values"];
  EXPECT_EQ(entry["checksum"], format_hash(hash_file(dir / entry["file"].get<std::string>())));
  const nn::Pretrained pretrained(fixture("hub/llama"));
  EXPECT_EQ(pretrained.compute_checksum(peers.get()), pretrained.compute_checksum());
}

TEST(Saves, ValuesAreSavedPerRankAndOtherPartsMustMatch) {
  const dist::ProcessGroup all = fresh_group();
  const SharedDir dir;
  int64_t local = all.rank() / 2;
  Tensor values = zeros({2});
  optim::TrainingState state(dist::peers_of(all));
  state.add("mine", local).add("values", values).save(dir.path());
  local = -1;
  state.load(dir.path());
  EXPECT_EQ(local, all.rank() / 2);
  if (all.size() == 1) return;

  const TempDir local_directory;
  EXPECT_TRUE(throws([&] { state.check_save(local_directory.path()); }, "all ranks must share the directory"));
  local = -1;
  EXPECT_TRUE(
      throws([&] { state.load(all.rank() == 1 ? local_directory.path() : dir.path()); }, "(on rank 1)"));
  EXPECT_EQ(local, -1);
  values = zeros({all.rank() + 1});
  EXPECT_TRUE(throws([&] { state.save(dir.path()); }, "the ranks differ"));
}

TEST(Placements, ChangeNoBit) {
  const dist::ProcessGroup all = fresh_group();
  const SharedDir dir;
  const std::array<dist::Placement, 3> placements{dist::Placement(), OffloadOptions{},
                                                  OffloadOptions{.directory = dir / "store"}};
  std::map<std::string, std::string> reference;
  for (const dist::Placement& parameters : placements) {
    for (const dist::Placement& optimizer : placements) {
      Job job(false,
              {.stage = 3 * (all.size() - 1) % 4, .parameter_home = parameters, .optimizer_home = optimizer},
              all, 1);
      for (int step = 0; step < 2; ++step) job.step();
      job.state.save(dir / "save");
      if (reference.empty()) reference = read_save(dir / "save");
      EXPECT_TRUE(read_save(dir / "save") == reference)
          << &parameters - placements.data() << ' ' << &optimizer - placements.data();
    }
  }
}

}  // namespace
}  // namespace cairn::test
