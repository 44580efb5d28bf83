// --budget in the programs: its default, the plan, the check before the first step, and evicted weights.
#include "cairn/extras/hub/pretrained.h"
#include "tests/programs/gpt_fixture.h"
#include "tests/programs/mounts.h"

namespace cairn::test {
namespace {

/// The size, such as "1.5 MiB" or "37MiB", that follows `prefix`.
double parse_mib_after(const std::string& output, std::string_view prefix) {
  EXPECT_TRUE(has(output, prefix));
  const size_t start = output.find_first_not_of(' ', output.find(prefix) + prefix.size());
  return static_cast<double>(parse_bytes(output.substr(start, output.find('B', start) + 1 - start))) /
         (1 << 20);
}

std::string format_budget(double mebibytes) { return fmt::format(" --budget {:.4f}MiB ", mebibytes); }

class Budgets : public JobTest {};

TEST_P(Budgets, ARejectionPrecedesAllOutputAndNamesANearlyMinimalBudget) {
  const Numbers expected = losses(make_command("--steps 3 --budget none", "baseline"), job.ranks);
  const std::string command = make_command("--steps 3 --save run --log log");
  const Files before = read_files(dir.path());
  const std::string output =
      expect_error(command + " --budget 1KiB", "--batch and raise --accumulate", job.ranks);
  const double required_mib = parse_mib_after(output, "--budget 1KiB is too small; --budget ");
  expect_error(command + format_budget(required_mib / 1.25), "is too small", job.ranks);
  EXPECT_TRUE(read_files(dir.path()) == before);

  EXPECT_TRUE(has(run(command + format_budget(required_mib + 1e-4), job.ranks), "Checking the budget"));
  EXPECT_EQ(column("log"), expected);
  for (const double peak_mib : column("log", "peak_mib")) EXPECT_LE(peak_mib, required_mib + 1e-3);
}

INSTANTIATE_TEST_SUITE_P(
    , Budgets,
    testing::Values(make_variant(kGptJob, "", "--width 64 --seq 64 --accumulate 3"),
                    make_variant(kGptJob, "_without_a_store", "--width 64 --seq 64 --offload none"),
                    make_variant(kGptJob, "_zero_3", "--width 64 --seq 64 --zero 3 --sample 0", 2),
                    make_variant(kLoraJob, "", "--batch 32 --dtype f16"),
                    make_variant(kGanJob, "", "--size 16 --batch 16 --spectral-norm")),
    JobTest::get_test_name);

class DefaultBudget : public JobTest {};

TEST_P(DefaultBudget, DryRunPrintsThePlanAndARunThatFitsMovesNothing) {
  const Files before = read_files(dir.path());
  const std::string plan = run(make_command(kEndless + "--dry-run --log log"));
  EXPECT_TRUE(has(plan, "Memory plan with --budget auto ("));
  EXPECT_TRUE(has(plan, "Each step reads 0 B and writes 0 B."));
  for (const char* text : {"streamed", "recomputed", "Checking", "Training"}) EXPECT_FALSE(has(plan, text));
  EXPECT_TRUE(read_files(dir.path()) == before);
  EXPECT_FALSE(fs::exists(dir / "out"));

  EXPECT_TRUE(has(run(make_command("--steps 2 --log log")), "the budget recomputed 0 B"));
  EXPECT_EQ(column("log", "read_mib").back(), 0);
  EXPECT_EQ(column("log", "written_mib"), Numbers(2, 0));
}

INSTANTIATE_TEST_SUITE_P(, DefaultBudget, testing::Values(kGptJob, kLoraJob, kGanJob), JobTest::get_test_name);

TEST_F(Gpt, TheDefaultBudgetDividesTheAvailableMemoryAmongTheRanks) {
  write_file(dir / "meminfo", "MemAvailable: 409600 kB\n");
  const PrivateMount meminfo(dir / "meminfo", "/proc/meminfo", nullptr, MS_BIND);
  if (!meminfo.is_mounted()) GTEST_SKIP() << kMountRequirement;
  EXPECT_TRUE(has(run(kTiny + "--dry-run"), "a budget of 296.0 MiB"));  // Less a tenth and 64 MiB.
  if (std::getenv("MPIEXEC") != nullptr) {
    EXPECT_TRUE(has(run(kTiny + "--dry-run", 2), "a budget of 116.0 MiB"));
  }
}

TEST_F(Gpt, ThePlanEstimatesTheActivations) {
  const std::string output = run(kDeep + "--steps 1 --log log");
  const double measured_mib = column("log", "activation_mib").at(0);
  EXPECT_NEAR(parse_mib_after(output, "  activations"), measured_mib, 0.25 * measured_mib);
  EXPECT_TRUE(has(run(kDeep + "--budget 4 MiB --dry-run"), "recomputed"));
}

TEST_F(Gpt, StateThatExceedsTheBudgetIsStreamedBesideTheSave) {
  const std::string flags = kTiny + "--layers 6 --width 96 --seq 4 --sample 0 --steps 2 ";  // 10 MiB of state.
  const Numbers expected = losses(flags + "--budget none");
  ensure_directory(dir / "runs");
  for (const char* device : {"", "--device sim --host-budget 2 MiB"}) {
    const std::string output = run(flags + "--budget 4MiB --save runs/new --log log --overwrite " + device);
    EXPECT_EQ(column("log"), expected);
    const double written_mib = column("log", "written_mib").back();
    EXPECT_GT(written_mib, 4);
    EXPECT_NEAR(parse_mib_after(output, " and writes "), written_mib, written_mib / 2);
    EXPECT_TRUE(is_on_tmpfs(dir.path()) ||
                has(output, "an unnamed file in " + fs::canonical(dir / "runs").string()));
    EXPECT_EQ(std::distance(fs::directory_iterator(dir / "runs"), {}), 1);
  }
  expect_error(flags + "--budget 4MiB --offload none", "add --offload DIR");
}

TEST_F(Gpt, ABudgetDoesNotWriteToATmpfs) {
  ensure_directory(dir / "memory");
  const PrivateMount tmpfs("tmpfs", dir / "memory", "tmpfs", 0);
  if (!tmpfs.is_mounted()) GTEST_SKIP() << kMountRequirement;
  const std::string flags = kDeep + "--budget 4MiB --dry-run ";
  const std::string by_default = run(flags + "--save memory/run"), by_flag = run(flags + "--offload memory");
  EXPECT_TRUE(has(by_flag, "--offload memory is on a tmpfs"));
  for (const std::string& output : {by_default, by_flag}) {
    EXPECT_TRUE(has(output, "an unnamed file in /"));
    EXPECT_FALSE(has(output, "memory\n"));
  }
}

// For root, access(2) reports /proc as writable, although no file can be created in it.
TEST_F(Gpt, TheDefaultOffloadSkipsADirectoryThatRejectsNewFiles) {
  const Outcome outcome = Program("cairn-gpt", kTinyModel + "--dry-run", "/proc").finish();
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  expect_error(kTiny + "--steps 1 --save /proc/run", "--save: /proc/run: cannot create the directory");
}

TEST_F(Gpt, ABudgetThatIsTooSmallOnOneRankIsRejectedByAll) {
  if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "MPIEXEC is not set";
  expect_error(fmt::format("{0} : -n 1 {1} {0} --budget 1KiB", kTiny + kEndless, get_gpt_path()),
               "the budget of rank 1 is too small", 1);
}

class LoraBudget : public TrainingProgram {
 protected:
  LoraBudget() : TrainingProgram("cairn-lora") {}

  void make_base(int64_t width, int64_t layers) {
    const nn::DeferInit defer;
    nn::Llama model({.vocab = 512, .width = width, .hidden = 2 * width, .layers = layers, .heads = 2});
    nn::save_pretrained(model, dir / "base");
    fs::copy(fixture("tokenizers/gpt2"), dir / "base");
    write_file(dir / "data", "A heap of stones");
  }
};

TEST_F(LoraBudget, EveryCommandStreamsTheBaseAndChangesNoResult) {
  make_base(128, 12);  // 8 MiB
  std::map<std::string, std::vector<std::string>> results;
  for (const std::string budget : {"none", "3MiB"}) {
    const std::string flags = "--model base --budget " + budget;
    run("train --data data --targets q_proj --rank 2 --steps 2 --log log --out adapter --overwrite " + flags);
    run("merge --adapter adapter --out merged --overwrite " + flags);
    results[budget] = {contents("adapter/adapter_model.safetensors"), contents("merged/model.safetensors"),
                       run("eval --adapter adapter --data data " + flags),
                       run("generate --adapter adapter --prompt A --max-new-tokens 3 " + flags)};
  }
  EXPECT_TRUE(results["3MiB"] == results["none"]);
  EXPECT_GT(column("log", "read_mib").back(), 5);
  EXPECT_LE(column("log", "read_mib").back(), 2 * 8);
  EXPECT_EQ(column("log", "written_mib"), Numbers(2, 0));

  for (const std::string command :
       {"eval --model base --data data", "generate --model base --prompt A --max-new-tokens 3"}) {
    const std::string output = expect_error(command + " --budget 1KiB", "--dtype bf16");
    run(command + format_budget(parse_mib_after(output, "is too small; --budget ") + 1e-4));
  }
}

TEST_F(LoraBudget, TheLongestExampleIsCheckedBeforeTheFirstStep) {
  make_base(32, 1);
  std::string lines = Json{{"text", std::string(1000, '!')}}.dump() + '\n';
  for (int i = 0; i < 9; ++i) lines += Json{{"text", fmt::format("{} and {}", i, i * i)}}.dump() + '\n';
  write_file(dir / "data", lines);
  const std::string command =
      "train --model base --data data --seq 1024 --batch 1 --held-out 0 --out out --dry-run ";
  const auto find_required_mib = [&](const std::string& flags) {
    return parse_mib_after(expect_error(command + flags + " --budget 1KiB", "--seq"),
                           "is too small; --budget ");
  };
  const double epoch_mib = find_required_mib("--epochs 1");
  EXPECT_GT(epoch_mib, 2 * find_required_mib("--steps 1"));  // The long example is not the first.
  EXPECT_EQ(find_required_mib(kEndless), epoch_mib);
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_F(LoraBudget, ResidentMemoryStaysWithinTheBudgetPlus64MiB) {
  make_base(512, 12);  // 122 MiB
  for (const std::string command :
       {"train --data data --steps 2 --out adapter", "merge --adapter adapter --out merged"}) {
    Program program("cairn-lora", command + " --model base --budget 16MiB", dir.path());
    const int64_t peak_bytes = program.watch_peak_resident_bytes();
    EXPECT_EQ(program.finish().status, 0) << command;
    EXPECT_GT(peak_bytes, 8 << 20) << command;
    EXPECT_LE(peak_bytes, (16 + 64) << 20) << command;
  }
}
#endif

}  // namespace
}  // namespace cairn::test
