// cairn-gpt on several ranks, with its state out of memory, and under DeepSpeed configs.
#include "cairn/autograd/ops/factories.h"
#include "tests/programs/gpt_fixture.h"

namespace cairn::test {
namespace {

const std::string kExact = "--text text --layers 2 --width 16 --heads 2 --seq 12 --sample 20 ";

testing::AssertionResult is_close(const Numbers& actual, const Numbers& expected) {
  return near(tensor(actual), tensor(expected), 1e-5, 0);
}

TEST_F(Gpt, StateOnDiskLowersThePeakAndChangesNoLoss) {
  const std::string flags = kTiny + "--layers 6 --width 48 --seq 4 --dtype bf16 --accumulate 2 ";
  const Numbers baseline = losses(flags + "--steps 4");
  const double peak = column("scratch", "peak_mib").back();
  run(flags + "--steps 2 --offload-params store --offload-optimizer store --save run --log log");
  run("--resume run --steps 3 --offload-params none --save run --log log");
  run("--resume run --steps 4 --offload-optimizer host --offload-params store --save run --log log");
  EXPECT_EQ(column("log"), baseline);
  EXPECT_LT(column("log", "peak_mib").at(1), peak * 0.75);
  EXPECT_TRUE(fs::is_empty(dir / "store"));
  const std::string idle = run(kTiny + "--steps 1 --zero 3 --partition-activations --offload-params host");
  for (const char* text :
       {"--zero has no effect", "--partition-activations has no", "--offload-params host saves nothing"})
    EXPECT_TRUE(has(idle, text));
}

TEST_F(Gpt, AConfigSetsWhatTheFlagsWould) {
  write_file(dir / "ds.json",
             R"({"train_batch_size": 6, "train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": true},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "betas": "auto", "weight_decay": "auto"}},
    "zero_optimization": {"offload_optimizer": {"device": "nvme", "nvme_path": "store"}, "overlap_comm": true},
    "activation_checkpointing": {"number_checkpoints": 1, "contiguous_memory_optimization": true, "profile": true}})");
  const std::string output = run(kTiny + "--steps 2 --deepspeed ds.json --save run --log log");
  for (const char* text :
       {"In effect:", "on disk, in store", "zero_optimization.overlap_comm: ", "Largest tensors at the peak"})
    EXPECT_TRUE(has(output, text));
  expect_error(kTiny + "--deepspeed ds.json --lr 0.5", "--lr 0.5 conflicts with ds.json, which makes it 0.01");
  expect_error(kTiny + "--deepspeed ds.json --checkpoint none", "--checkpoint none conflicts");
  expect_error(kTiny + "--deepspeed ds.json --log ds.json", "would overwrite ds.json");
  write_file(dir / "ds.json", R"({"fp16": {"enabled": true}})");
  expect_error("--resume run --deepspeed ds.json", "sets --dtype f16, which conflicts with the run in run");
  expect_error("--resume run --deepspeed none --batch 1", "--batch 1 with --accumulate 2 conflicts");
  run("--resume run --steps 4 --log log");
  EXPECT_EQ(column("log"), losses(kTiny + "--steps 4 --accumulate 2 --dtype bf16 --lr 0.01"));
}

class GptRanks : public Gpt {
  void SetUp() override {
    if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "MPIEXEC does not name an mpirun";
  }
};

TEST_F(GptRanks, TwoRanksLogTheLossesOfTwiceTheBatch) {
  const std::string flags = kExact + "--steps 20 ";
  const std::string single_rank = run(flags + "--batch 4 --log baseline"),
                    output = run(flags + "--batch 2 --log log", 2);
  EXPECT_TRUE(is_close(column("log"), column("baseline")));
  EXPECT_EQ(parse_number_after(output, "Held-out loss: "), parse_number_after(single_rank, "Held-out loss: "));
  EXPECT_TRUE(has(output, "Sample:"));
  EXPECT_EQ(output.find("Sample:"), output.rfind("Sample:"));
  EXPECT_FALSE(has(run(flags + "--sample 0"), "Sample:"));
}

TEST_F(GptRanks, RejectsRanksThatReadDifferentTexts) {
  const std::string flags =
      kTinyModel + "--tensor-parallel 2 --text /proc/self/stat";  // It holds the process id.
  const Outcome outcome = Program("cairn-gpt", flags, dir.path(), 0, 2).finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.output, "the ranks have read different data"));
}

// There are 7 windows, so in every other step one rank has half the targets of the other, and a pass with none.
TEST_F(GptRanks, EveryTargetHasEqualWeight) {
  write_file(dir / "text", "the quick brown foxes");
  const std::string flags = kExact + "--steps 8 --lr 0.05 ";
  const Numbers baseline = losses(flags + "--batch 4");
  for (const char* stage : {"--zero 1", "--zero 3"})
    EXPECT_TRUE(is_close(losses(flags + "--batch 1 --accumulate 2 " + stage, 2), baseline));
}

TEST_F(GptRanks, ResumesWithAnotherRankCountAndSharding) {
  const std::string flags = kExact + "--arch llama --batch 2 ";
  const std::string output =
      run(flags + "--steps 3 --zero 3 --tensor-parallel 2 --partition-activations --save run --log log", 4);
  EXPECT_TRUE(has(output, "partitioned over 2 ranks"));
  EXPECT_TRUE(has(run("--resume run --steps 6 --zero 2 --offload-optimizer store --save run --log log", 3),
                  "keeps its 4 examples"));
  run("--resume run --steps 9 --save run --log log");
  EXPECT_TRUE(is_close(column("log"), losses(flags + "--batch 4 --steps 9")));
}

TEST_F(GptRanks, ASignalToOneRankSavesAllRanksWithTheirRandomState) {
  Program program("cairn-gpt", kTiny + kEndless + "--zero 3 --save run --log log", dir.path(), 0, 2);
  program.wait_for("tokens/s");
  kill(program.children().at(1), SIGINT);
  EXPECT_TRUE(has(program.finish().output, "To continue: mpirun -n 2 cairn-gpt --resume run"));
  const std::string steps = fmt::format("--steps {} ", saved_step("run") + 3);
  run(steps + "--resume run --log log", 2);
  EXPECT_EQ(column("log"), losses(kTiny + steps + "--zero 3", 2));
}

TEST_F(GptRanks, ARankKilledWhileSavingLeavesACompleteSave) {
  const std::string flags = kExact + "--layers 2 --width 128 --seq 4 --batch 1 --zero 3 ";
  run(flags + "--steps 1 --save run", 2);
  // The long sample keeps it alive, however late this process looks.
  Program program("cairn-gpt", "--resume run --steps 2 --save run --sample 1000000", dir.path(), 0, 2);
  program.wait_for("Resuming");
  const pid_t killed_rank = program.children().at(1);
  const auto is_saving = [&] {
    return std::any_of(fs::directory_iterator(dir / "run"), {}, [](const fs::directory_entry& entry) {
      return entry.path().string().find(".safetensors.cairn-partial") != std::string::npos;
    });
  };
  while (!is_saving() && saved_step("run") == 1 && kill(killed_rank, 0) == 0) continue;
  kill(killed_rank, SIGKILL);
  program.finish();
  run("--resume run --steps 3 --save run --log log --sample 0");
  EXPECT_NEAR(column("log").back(), losses(flags + "--batch 2 --steps 3").back(), 1e-4);
  for (const auto& entry : fs::directory_iterator(dir / "run"))
    EXPECT_FALSE(has(entry.path().filename(), "partial"));
}

}  // namespace
}  // namespace cairn::test
