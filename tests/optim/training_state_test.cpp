#include "cairn/extras/train/training_state.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "cairn/autograd/ops.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/extras/train/loader.h"
#include "cairn/optim/adam.h"
#include "cairn/optim/grad_scaler.h"
#include "cairn/optim/schedules.h"
#include "cairn/optim/sgd.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/safetensors.h"
#include "tests/support/full_disk.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

Names list_names(const fs::path& directory) {
  Names names;
  for (const auto& entry : fs::directory_iterator(directory)) names.insert(entry.path().filename());
  return names;
}

Json read_manifest(const fs::path& directory) {
  return parse_json(read_file(directory / "manifest.json", 1 << 20));
}
fs::path get_part_file(const fs::path& directory, const std::string& part) {
  return directory / read_manifest(directory)["parts"][part]["file"].get<std::string>();
}

struct Net : nn::Module {
  explicit Net(int64_t width, bool tied = true) : in(add_parameter("in", randn({width}))) {
    out = tied ? in : Parameter(randn({width}));
  }
  Parameter& in;
  Parameter& out = add_parameter("out", ones({}));
  Parameter& unused = add_parameter("unused", randn({2}));
  Tensor& calls = add_buffer("calls", full({}, 0));
  Tensor& cache = add_buffer("cache", randn({2}), false);
};

/// A run with one part of every kind.
struct Trainer {
  explicit Trainer(uint64_t seed, int64_t width = 3, bool tied = true)
      : net((manual_seed(seed), width), tied),
        batches(nn::TensorDataset(arange(5.0)), {.batch_size = 2, .seed = seed}),
        noise(seed + 1) {
    state.add("net", net).add("bias", bias).add("adam", adam).add("sgd", sgd).add("schedule", schedule);
    state.add("scaler", scaler).add("batches", batches).add("noise", noise).add("average", average);
    state.add("step", step).add("best", best).add("notes", notes);
  }

  double train() {
    const Tensor x = batches.next()[0].unsqueeze(1) + randn({}, {.generator = &noise});
    const Tensor loss = mean(square(dropout(x * net.in, 0.25) + net.out + bias - 1));
    scaler.scale(loss).backward();
    scaler.step(adam);
    scaler.step(sgd);
    scaler.update();
    schedule.step();
    adam.zero_grad();
    sgd.zero_grad();
    net.calls += 1;
    average = (average.defined() ? average + net.in.value() : net.in.value()) / 2;
    best = std::min(best, loss.item());
    notes["losses"].push_back(loss.item());
    ++step;
    return loss.item();
  }

  /// Everything, printed exactly.
  std::string dump() const {
    Json all{schedule.state(),
             scaler.state(),
             batches.state(),
             noise.state().offset,
             step,
             best,
             notes,
             adam.settings(),
             sgd.settings(),
             default_generator().state().seed,
             default_generator().state().offset,
             bias.value().to_vector(),
             average.defined() ? average.to_vector() : std::vector<float>()};
    for (const auto& item : net.state_dict()) all.push_back(item.second.to_vector());
    for (const optim::Optimizer* optimizer : std::initializer_list<const optim::Optimizer*>{&adam, &sgd}) {
      for (const Parameter& parameter : optimizer->parameters()) {
        all.push_back(optimizer->state(parameter).steps);
        for (const Array& buffer : optimizer->state(parameter).buffers)
          all.push_back(Tensor(buffer).to_vector());
      }
    }
    return all.dump();
  }

  Net net;
  Parameter bias{zeros({})};
  optim::AdamW adam{net.parameters(), {.lr = 0.1}};
  optim::SGD sgd{{bias}, {.lr = 0.01, .momentum = 0.9}};
  optim::CosineAnnealingLR schedule{adam, {.t_max = 20, .warmup_steps = 2}};
  optim::GradScaler scaler{{.growth_interval = 2}};
  nn::Loader<nn::TensorDataset<1>> batches;
  Generator noise;
  Tensor average;
  int64_t step = 0;
  double best = INFINITY;
  Json notes;
  optim::TrainingState state;
};

TEST(TrainingState, ResumesBitForBitAfterAnyStep) {
  const TempDir dir;
  for (int stop = 0; stop < 5; ++stop) {
    Trainer baseline(1);
    while (baseline.step < stop) baseline.train();
    baseline.state.save(dir / "new/directory");
    while (baseline.step < 8) baseline.train();
    const std::string expected = baseline.dump();

    Trainer resumed(2);
    resumed.train();
    resumed.state.load(dir / "new/directory");
    EXPECT_EQ(resumed.step, stop);
    while (resumed.step < 8) resumed.train();
    EXPECT_EQ(resumed.dump(), expected);
    EXPECT_EQ(resumed.net.out.id(), resumed.net.in.id());
  }
}

// fixtures/save-v1 and save-v2 are saves of Trainer(1) after two steps. They are never to be written again:
// they stand for the saves that users have.
void expect_resumes(const fs::path& directory) {
  Trainer expected(1);
  while (expected.step < 8) expected.train();
  Trainer resumed(2);
  resumed.state.load(directory);
  EXPECT_EQ(resumed.step, 2);
  EXPECT_EQ(resumed.net.calls.item(), 2);
  EXPECT_EQ(resumed.scaler.get_scale(), 131072);
  while (resumed.step < 8) resumed.train();
  // Rounding may differ from that of the machine that wrote it.
  EXPECT_TRUE(near(tensor(resumed.notes["losses"].get<std::vector<double>>()),
                   tensor(expected.notes["losses"].get<std::vector<double>>()), 1e-4, 0));
}

TEST(TrainingState, OpensAVersion1Save) { expect_resumes(fixture("save-v1")); }
TEST(TrainingState, OpensAVersion2Save) { expect_resumes(fixture("save-v2")); }

TEST(TrainingState, VerifiesAndReplacesAVersion1SaveWithChecksums) {
  const TempDir dir;
  fs::copy(fixture("save-v1"), dir.path());
  Json manifest = read_manifest(dir.path());
  manifest["parts"]["net"]["checksum"] = "aeb4749dfa78f9f9";  // From the formula in docs/formats.md, in Python.
  write_json(dir / "manifest.json", manifest);
  expect_resumes(dir.path());

  std::string bytes = read_file(get_part_file(dir.path(), "net"), 1 << 20);
  bytes.back() ^= 1;
  write_file(get_part_file(dir.path(), "net"), bytes);
  Trainer trainer(1);
  EXPECT_TRUE(throws([&] { trainer.state.load(dir.path()); }, "the file is damaged"));
  trainer.state.save(dir.path());
  EXPECT_EQ(read_manifest(dir.path())["format_version"], 2);
  EXPECT_EQ(list_names(dir.path()).size(), read_manifest(dir.path())["files"].size() + 1);
}

TEST(TrainingState, EveryBitFlipInTheManifestIsDetected) {
  const TempDir dir;
  int64_t step = 12;
  Tensor value = ones({});
  std::string text = "a \" b\\";
  optim::TrainingState state;
  state.add("step", step).add("text", text).add("value", value).save(dir.path());
  const std::string manifest = read_file(dir / "manifest.json", 1 << 20);
  const auto overwrite_manifest = [&](const std::string& bytes) {
    std::fstream(dir / "manifest.json") << bytes;
  };
  for (size_t bit = 0; bit < 8 * manifest.size(); ++bit) {
    std::string damaged = manifest;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ 1 << bit % 8);
    overwrite_manifest(damaged);
    ASSERT_TRUE(throws([&] { state.load(dir.path()); }, "manifest.json: ")) << damaged;
  }

  Json edited = parse_json(manifest);
  write_file(dir / "manifest.json", "\xEF\xBB\xBF" + edited.dump(1, '\t') + "\r\n");
  state.load(dir.path());
  edited["parts"]["step"]["value"] = 13;
  write_json(dir / "manifest.json", edited);
  EXPECT_TRUE(throws([&] { state.load(dir.path()); }, "the manifest is damaged"));
  EXPECT_EQ(step, 12);
  state.save(dir.path());
  state.load(dir.path());
}

TEST(TrainingState, StoresTiedWeightsOnceAndMatchesOptimizerStateByName) {
  const TempDir dir;
  Net first(3), second(3);
  second.unused = first.unused;
  optim::Adam optimizer({first.in, second.in});
  sum(first.in * 2 + second.in * 3).backward();
  optimizer.step();
  optim::TrainingState().add("b", second).add("a", first).add("adam", optimizer).save(dir.path());
  EXPECT_EQ(read_safetensors(get_part_file(dir.path(), "a")).size(), 3U);  // in, unused, calls
  EXPECT_EQ(read_safetensors(get_part_file(dir.path(), "b")).size(), 2U);

  optim::Adam reversed({second.in, first.in});
  optim::TrainingState().add("a", first).add("b", second).add("adam", reversed).load(dir.path());
  EXPECT_TRUE(near(Tensor(reversed.state(first.in).buffers[0]), full({3}, 0.2), 1e-6, 0));
  EXPECT_TRUE(near(Tensor(reversed.state(second.in).buffers[0]), full({3}, 0.3), 1e-6, 0));
}

TEST(TrainingState, KeepsUserStateExactly) {
  const TempDir dir;
  Json json{{"low", -INFINITY}, {"list", {0.1, nullptr, UINT64_MAX, "é", "caf\xE9", Json::object()}}};
  double number = NAN;
  std::string text = "a\nb\xFF";
  Tensor leaf = randn({2}).requires_grad_();
  nn::StateDict tensors{{"x", arange(3)}};
  optim::TrainingState state;
  state.add("json", json).add("number", number).add("text", text).add("leaf", leaf).add("tensors", tensors);
  state.save(dir.path());

  const Json old_json = std::exchange(json, {});
  const Tensor old_leaf = std::exchange(leaf, zeros({5}).requires_grad_());
  number = 0;
  text.clear();
  tensors = {{"y", ones({})}};
  state.load(dir.path());
  EXPECT_EQ(json, old_json);
  EXPECT_TRUE(std::isnan(number));
  EXPECT_EQ(text, "a\nb\xFF");
  EXPECT_TRUE(same_bits(leaf, old_leaf) && leaf.requires_grad());
  ASSERT_EQ(tensors.size(), 1U);
  EXPECT_TRUE(same_bits(tensors["x"], arange(3)));
}

TEST(TrainingState, LoadsAPartOnlyWhenAskedTo) {
  const TempDir dir;
  Trainer trainer(1);
  trainer.state.save(dir.path());
  manual_seed(5);
  Net net(3);
  optim::TrainingState state;
  state.add("net", net);
  EXPECT_TRUE(throws([&] { state.load(dir.path()); }, "the save has 'adam', which was not added"));
  state.load(dir.path(), {.partial = true});
  EXPECT_TRUE(same_bits(net.in, trainer.net.in));
  EXPECT_EQ(default_generator().state().seed, 5U);
}

TEST(TrainingState, NeitherSavingNorLoadingCopiesTheState) {
  const TempDir dir;
  constexpr int64_t kBytes = 40000;
  Trainer trainer(1, kBytes / 4);
  trainer.train();
  const MemoryStats before = memory_stats();
  reset_peak_memory();
  trainer.state.save(dir.path());
  EXPECT_EQ(memory_stats().total.peak, before.total.live);
  trainer.state.load(dir.path());
  EXPECT_LE(memory_stats().total.peak, before.total.live + kBytes);
  for (const MemoryCategory category : {MemoryCategory::parameters, MemoryCategory::optimizer}) {
    EXPECT_EQ(memory_stats()[category].live, before[category].live);
  }
}

TEST(TrainingState, ASaveThatDoesNotFitChangesNothing) {
  const TempDir dir;
  const auto rejects = [&](Trainer& trainer, std::string_view message) {
    trainer.adam.set_lr(0.25);
    const std::string before = trainer.dump();
    EXPECT_TRUE(throws([&] { trainer.state.load(dir.path()); }, message));
    EXPECT_EQ(trainer.dump(), before) << message;
  };
  Trainer saved(1), wider(2, 4), untied(2, 3, false), doubles(2), other(2);
  rejects(other, "there is no save here");
  saved.train();
  saved.state.save(dir.path());
  rejects(wider, "has shape [4], but was saved with shape [3]");
  rejects(untied, "has 3 parameters, but was saved with 2");
  doubles.net.to(DType::f64);
  rejects(doubles, "'net': 'in' is f64, but was saved as f32");

  Json manifest = read_manifest(dir.path());
  manifest["checksum"] = nullptr;
  const std::vector<std::tuple<std::string, Json, std::string>> edits{
      {"/format_version", 3, "format version is 3"},
      {"/files/0", "../notes.txt", "not the name of a data file"},
      {"/parts", 3, "'parts' must be an object"},
      {"/parts/net/file", "../other", "not among the manifest's files"},
      {"/parts/net/tied", Json::object(), "tied parameters mismatch"},
      {"/parts/net/kind", "sharded", "saved=sharded"},
      {"/parts/sgd/type", "Adam", "current=SGD, saved=Adam"},
      {"/parts/sgd/groups/0/settings/lr", -1, "lr must be"},
      {"/parts/sgd/groups/0/steps/bias.value", 0, "that no part loads"},
      {"/parts/step/value", 1.5, "'step': 'value' must be a 64-bit integer"},
  };
  for (const auto& [pointer, value, message] : edits) {
    Json edited = manifest;
    edited[Json::json_pointer(pointer)] = value;
    std::ofstream(dir / "manifest.json") << edited;
    rejects(other, message);
  }
  std::ofstream(dir / "manifest.json") << manifest;
  fs::resize_file(get_part_file(dir.path(), "sgd"), fs::file_size(get_part_file(dir.path(), "sgd")) - 1);
  rejects(other, "truncated");
  fs::remove(get_part_file(dir.path(), "sgd"));
  rejects(other, "No such file");
}

TEST(TrainingState, AnyDamagedByteOfATensorIsFound) {
  const TempDir dir;
  Tensor bytes = arange(1100001).to(DType::u8);  // More than one block.
  int64_t step = 1;
  optim::TrainingState state;
  state.add("bytes", bytes).add("step", step).save(dir.path());
  const fs::path file = get_part_file(dir.path(), "bytes");
  const std::string original = read_file(file, 1 << 21);
  step = 2;
  for (const size_t from_end : {1, 2, 9, 37857, 1100001}) {
    std::string damaged = original;
    damaged[original.size() - from_end] ^= static_cast<char>(1 << from_end % 8);
    write_file(file, damaged);
    EXPECT_TRUE(throws([&] { state.load(dir.path()); }, file.string() + ": the file is damaged"));
    EXPECT_EQ(step, 2);
  }
  std::string swapped = original;
  std::swap_ranges(swapped.end() - 17, swapped.end() - 9, swapped.end() - 9);
  write_file(file, swapped);
  EXPECT_TRUE(throws([&] { state.load(dir.path()); }, "the file is damaged"));
  write_file(file, original);
  state.load(dir.path());
  EXPECT_EQ(step, 1);
}

TEST(TrainingState, FindsWhatCannotBeSavedInAdvance) {
  const TempDir dir;
  Trainer trainer(1);
  EXPECT_TRUE(throws([&] { trainer.state.add("net", trainer.bias); }, "'net' is taken"));
  EXPECT_TRUE(throws([&] { trainer.state.add("a/b", trainer.bias); }, "letters, digits"));
  EXPECT_TRUE(throws([&] { optim::TrainingState().add("adam", trainer.adam).check_save(dir.path()); },
                     "add its module too"));
  write_file(dir / "file", "");
  EXPECT_TRUE(throws([&] { trainer.state.check_save(dir / "file/run"); }, "is a file"));
  trainer.state.check_save(dir / "run");
  EXPECT_EQ(list_names(dir / "run"), Names());
  trainer.notes["\xFF"] = 1;
  EXPECT_TRUE(throws([&] { trainer.state.check_save(dir / "run"); }, "'notes'"));
}

TEST(TrainingState, TouchesOnlyItsOwnFiles) {
  const TempDir dir;
  Trainer trainer(1);
  trainer.train();
  const Names local{"notes.txt", "net.safetensors", "net-0123456789abcdef.safetensors", "manifest.json.bak"};
  for (const std::string& name : local) write_file(dir / name, name);
  trainer.state.save(dir.path());
  trainer.state.save(dir.path());
  Names expected = read_manifest(dir.path())["files"];
  expected.insert(local.begin(), local.end());
  expected.insert("manifest.json");
  EXPECT_EQ(list_names(dir.path()), expected);
  for (const std::string& name : local) EXPECT_EQ(read_file(dir / name, 100), name);

  for (const char* foreign :
       {R"({"name": "my app"})", "text", R"({"format": "cairn-save", "format_version": 3})"}) {
    write_file(dir / "manifest.json", foreign);
    EXPECT_TRUE(throws([&] { trainer.state.save(dir.path()); }, "it will not be replaced"));
    EXPECT_EQ(read_file(dir / "manifest.json", 100), foreign);
    EXPECT_EQ(list_names(dir.path()), expected);
  }
}

TEST(TrainingState, RemovesTheFilesThatAKilledWriterOfAnEarlierReleaseLeft) {
  const TempDir dir;
  const std::string orphan = "net-0123456789abcdef.safetensors";
  for (const std::string& name : {orphan, orphan + ".cairn-partial-0", ".cairn-mark-" + orphan})
    write_file(dir / name, "");
  optim::TrainingState().save(dir.path());
  EXPECT_EQ(list_names(dir.path()), Names{"manifest.json"});
}

TEST(TrainingState, AFullDiskLosesNothing) {
  const TempDir dir;
  Trainer trainer(1, 100);
  trainer.state.save(dir.path());
  const std::string saved = trainer.dump();
  const Names files = list_names(dir.path());
  for (const rlim_t available_bytes : {0, 100, 500, 1500}) {  // A data file or the manifest does not fit.
    trainer.train();
    EXPECT_TRUE(throws(
        [&] {
          const FullDisk full_disk(available_bytes);
          trainer.state.save(dir.path());
        },
        "cannot write"));
    EXPECT_EQ(list_names(dir.path()), files);
    trainer.state.load(dir.path());
    EXPECT_EQ(trainer.dump(), saved);
  }
}

// The writer runs no kernel, since threads do not survive a fork.
TEST(TrainingState, AKilledWriterLeavesACompleteSave) {
  const TempDir dir;
  const Tensors values{zeros({20000}), ones({20000})};
  int64_t number = 0;
  Tensor a = values[0], b = values[0];
  optim::TrainingState state;
  state.add("number", number).add("a", a).add("b", b).save(dir.path());
  for (int trial = 0; trial < 40; ++trial) {
    const pid_t writer = fork();
    ASSERT_GE(writer, 0);
    if (writer == 0) {
      try {
        while (true) {
          a = b = values[++number % 2];
          state.save(dir.path());
        }
      } catch (...) {
        _exit(1);
      }
    }
    std::this_thread::sleep_for(std::chrono::microseconds(500 * trial));
    kill(writer, SIGKILL);
    int status = 0;
    waitpid(writer, &status, 0);
    ASSERT_TRUE(WIFSIGNALED(status));
    state.load(dir.path());
    ASSERT_TRUE(same_bits(a, values[number % 2]));
    ASSERT_TRUE(same_bits(b, values[number % 2]));
  }
  state.save(dir.path());
  EXPECT_EQ(list_names(dir.path()).size(), 3U);
}

}  // namespace
}  // namespace cairn::test
