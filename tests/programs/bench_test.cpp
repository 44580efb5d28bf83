#include <fstream>
#include <nlohmann/json.hpp>

#include "cairn/tensor/io/json.h"
#include "tests/programs/program.h"

namespace cairn::test {
namespace {

class Bench : public testing::Test {
 protected:
  /// The last line that it prints.
  Json run(const std::string& flags, int ranks = 0,
           const std::string& workload = "mlp --batch 1024 --size 32") {
    const Outcome outcome =
        Program("cairn-bench", workload + " --steps 1 " + flags, dir.path(), 0, ranks).finish();
    EXPECT_EQ(outcome.status, 0) << flags << '\n' << outcome.output;
    output = outcome.output;
    return Json::parse(output.substr(output.rfind('\n', output.size() - 2) + 1));
  }

  TempDir dir;
  std::string output;
};

TEST_F(Bench, MemoryFlagsAreReportedAndChangeNoLoss) {
  const Json baseline = run("");
  EXPECT_EQ(baseline["checkpoint"], "none");
  EXPECT_TRUE(baseline["budget"].is_null());
  for (const char* flags :
       {"--checkpoint selective", "--offload store", "--budget 3MiB --offload host --device sim",
        "--report page.html", "--fsdp", "--offload-params store",
        "--checkpoint full --offload-params store --offload-optimizer store",
        "--offload-params host --offload-optimizer host --device sim"})
    EXPECT_EQ(run(flags)["last_loss"], baseline["last_loss"]) << flags;
  EXPECT_TRUE(std::filesystem::exists(dir / "page.html"));

  const Json tight = run("--budget 3 MiB");
  EXPECT_EQ(tight["budget"], "3 MiB");
  EXPECT_EQ(tight["last_loss"], baseline["last_loss"]);
  EXPECT_GT(baseline["reserved_mib"], 4);
  EXPECT_LE(tight["reserved_mib"], 3);
  EXPECT_GT(tight["replayed_ops"], 0);
  EXPECT_EQ(run("--budget 1GiB")["replayed_ops"], 0);
  // Sixteen inputs; a write that backward overtakes is cancelled.
  EXPECT_LE(run("--checkpoint full --offload store").at("offloaded_mib"), 16 * 0.125);
}

TEST_F(Bench, ABudgetBelowTheSizeOfTheWeightsTrainsAllOfThem) {
  const std::string workload = "mlp --batch 4 --size 256";  // 4 MiB of weights.
  const Json baseline = run("", 0, workload), streamed = run("--offload store --budget 3MiB", 0, workload);
  EXPECT_EQ(streamed["last_loss"], baseline["last_loss"]);
  EXPECT_EQ(streamed["trained_parameters"], 16 * 257 * 256);
  EXPECT_LE(streamed["reserved_mib"], 3);
  EXPECT_GT(streamed["written_mib"], 4);
}

TEST_F(Bench, RanksShardTheModelAndPrintOneLine) {
  if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP();
  const Json baseline = run(""), sharded = run("--fsdp", 2);
  EXPECT_EQ(output.find("step_s"), output.rfind("step_s")) << output;
  EXPECT_EQ(sharded["ranks"], 2);
  EXPECT_EQ(sharded["last_loss"], baseline["last_loss"]);  // Both ranks have the same batch.
  const Outcome single_rank = Program("cairn-bench", "mlp", dir.path(), 0, 2).finish();
  EXPECT_NE(single_rank.output.find("add --fsdp"), std::string::npos) << single_rank.output;
}

TEST_F(Bench, TheGanHasThePeersWeightsAndOneLossUnderMemoryFlags) {
  const Json baseline = run("", 0, "gan --batch 2 --size 8");
  EXPECT_EQ(baseline["trained_parameters"], 454980);
  EXPECT_EQ(run("--checkpoint selective --offload-params store", 0, "gan --batch 2 --size 8")["last_loss"],
            baseline["last_loss"]);
}

TEST_F(Bench, AnExistingReportRequiresOverwrite) {
  std::ofstream(dir / "page.html") << "notes";
  const Outcome outcome = Program("cairn-bench", "mlp --steps 2 --report page.html", dir.path()).finish();
  EXPECT_NE(outcome.output.find("--overwrite"), std::string::npos) << outcome.output;
  EXPECT_EQ(std::filesystem::file_size(dir / "page.html"), 5);
  run("--report page.html --overwrite");
  EXPECT_GT(std::filesystem::file_size(dir / "page.html"), 5);
}

TEST_F(Bench, AWindowReducesTheWork) {
  EXPECT_LT(run("--window 8", 0, "long --size 32")["gflop"], run("", 0, "long --size 32")["gflop"]);
}

TEST_F(Bench, FinetunePrintsOneLinePerShapeAndCheckpointingChangesNoLoss) {
  const std::string command =
      "finetune " + fixture("hub/llama").string() + " --device cpu --lengths log-normal";
  const Json baseline = run("--shape 4x8", 0, command);
  EXPECT_GT(baseline["tokens_per_s"], 0);
  EXPECT_EQ(run("--shape 4x8,checkpoint", 0, command)["last_loss"], baseline["last_loss"]);
  EXPECT_EQ(run("--shape 4x8 --accumulate 2", 0, command)["first_loss"], baseline["first_loss"]);
  EXPECT_EQ(run("--shape 4x8 --shape 1x16 --rank 0", 0, command)["shape"], "1x16");
  EXPECT_EQ(std::ranges::count(output, '\n'), 2) << output;
  const Outcome outcome = Program("cairn-bench", command + " --shape 4by8", dir.path()).finish();
  EXPECT_NE(outcome.output.find("--shape '4by8' is not BATCHxLENGTH"), std::string::npos) << outcome.output;
}

TEST_F(Bench, WarnsThatHostOffloadSavesNothingOnTheCpu) {
  EXPECT_EQ(run("--offload host")["offloaded_mib"], 0);
  EXPECT_NE(output.find("--offload host saves nothing"), std::string::npos) << output;
}

}  // namespace
}  // namespace cairn::test
