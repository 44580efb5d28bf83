// Signals, errors and divergence in the middle of a run leave a save that resumes.
#include <sys/resource.h>

#include <thread>

#include "cairn/extras/train/directory_transaction.h"
#include "cairn/tensor/io/file_lock.h"
#include "tests/programs/gpt_fixture.h"

namespace cairn::test {
namespace {

class Signals : public JobTest {};

// The delays spread the signals over the phases of a step. With ranks, only one of them gets the signal.
TEST_P(Signals, LeaveExactlyTheLastCompletedStep) {
  const std::array signals{SIGINT, SIGTERM, SIGHUP};
  for (int trial = 0; trial < job.kills; ++trial) {
    const std::string arguments =
        trial == 0 ? make_command(kEndless + "--save run --log log") : make_resume_command("run --log log");
    Program program(job.program, arguments, dir.path(), 0, job.ranks);
    program.wait_for(" left");
    std::this_thread::sleep_for(std::chrono::microseconds(1700 * trial));
    const int signal = signals.at(trial % signals.size());
    kill(job.ranks > 0 ? program.children().at(trial % job.ranks) : program.get_pid(), signal);
    const Outcome outcome = program.finish();
    ASSERT_EQ(outcome.status, 128 + signal) << outcome.output;
    ASSERT_EQ(saved_step("run"), std::ssize(column("log")));
  }
  const std::string steps = fmt::format("--steps {}", saved_step("run") + 2);
  run(make_resume_command("run --log log " + steps), job.ranks);
  EXPECT_EQ(column("log"), losses(make_command(steps, "baseline"), job.ranks));
}

INSTANTIATE_TEST_SUITE_P(
    , Signals,
    testing::Values(kGptJob, kLoraJob, make_variant(kGanJob, "", "--spectral-norm"),
                    make_variant(kGptJob, "_with_budget", "--budget 1MiB --offload store --dtype f16"),
                    make_variant(kGptJob, "_zero_1", "--zero 1 --accumulate 2", 2),
                    make_variant(kGptJob, "_on_a_mesh", "--zero 3 --tensor-parallel 2 --partition-activations",
                                 4),
                    make_variant(kGanJob, "_zero_3", "--spectral-norm --zero 3", 2)),
    JobTest::get_test_name);

class Errors : public JobTest {};

TEST_P(Errors, AFailedOutputSavesTheLastCompletedStep) {
  const Numbers expected = losses(make_command("--steps 3", "baseline"), job.ranks);
  expect_error(make_command("--steps 3 --save run --log /dev/full"), "Step 1 is saved in run", job.ranks);
  run(make_resume_command("run --log log"), job.ranks);
  EXPECT_EQ(column("log"), Numbers(expected.begin() + 1, expected.end()));
}

TEST_P(Errors, AfterDivergenceTheEarlierSaveResumesWithALowerRate) {
  const std::string flags = "--steps 20 --save run --save-every 1 --log log --lr 1e15";
  EXPECT_TRUE(has(expect_error(make_command(flags), "diverged", job.ranks), "--resume run --log log --lr "));
  EXPECT_EQ(saved_step("run"), 0);
  EXPECT_EQ(saved_step("run-diverged"), std::ssize(column("log")));
  run(make_resume_command("run --steps 3 --log log --lr 0.002"), job.ranks);
  EXPECT_EQ(column("log"), losses(make_command("--steps 3 --lr 0.002", "baseline"), job.ranks));
}

INSTANTIATE_TEST_SUITE_P(, Errors,
                         testing::Values(kGptJob, make_variant(kLoraJob, "", "--dtype f16"), kGanJob,
                                         make_variant(kGptJob, "_zero_3", "--zero 3", 2)),
                         JobTest::get_test_name);

class Overflow : public JobTest {};

TEST_P(Overflow, SkippedStepsAreLoggedAndARunWithoutAnUpdateFails) {
  write_file(dir / "high.json", R"({"fp16": {"enabled": true, "initial_scale_power": 40, "hysteresis": 1}})");
  const std::string output = expect_error(make_command("--steps 2 --deepspeed high.json --save run --log log"),
                                          "none of the 2 steps updated the weights");
  EXPECT_TRUE(has(output, "Step 2: skipped"));
  EXPECT_FALSE(fs::exists(dir / "out/adapter_model.safetensors"));
  run(make_resume_command("run --steps 40 --save run --log log"));
  const std::string prefix = job.program == "cairn-gan" ? "generator_" : "";
  const Numbers skipped = column("log", prefix + "skipped"), scales = column("log", prefix + "loss_scale");
  EXPECT_EQ(scales.front(), 0x1p40);
  EXPECT_EQ(skipped.front(), 1);
  EXPECT_EQ(skipped.back(), 0);
  for (size_t i = 1; i < scales.size(); ++i) EXPECT_EQ(scales[i], scales[i - 1] / (1 + skipped[i - 1]));
}

TEST_P(Overflow, AtTheMinimumScaleIsAnError) {
  write_file(dir / "high.json", R"({"fp16": {"enabled": true, "initial_scale_power": 41, "hysteresis": 1,
                                             "min_loss_scale": 1099511627776}})");
  expect_error(make_command(kEndless + "--deepspeed high.json"),
               "overflow at step 2 with the minimum loss scale");
}

INSTANTIATE_TEST_SUITE_P(, Overflow, testing::Values(kGptJob, kLoraJob, kGanJob), JobTest::get_test_name);

TEST_F(Gpt, AnExplodingLossPostponesPeriodicSaves) {
  expect_error(kTiny + kEndless + "--lr 1000 --save run --save-every 1 --log log", "diverged");
  ASSERT_GT(column("log").at(1), 100);
  EXPECT_EQ(saved_step("run"), 0);
}

TEST_F(Gpt, ARunThatEndsWithAnExplodedLossFailsAndKeepsTheEarlierSave) {
  run(kTiny + "--steps 2 --save run");
  const Files before = read_files(dir / "run");
  expect_error("--resume run --save run --steps 5 --lr 100", "the loss has grown from");
  EXPECT_TRUE(read_files(dir / "run") == before);
  EXPECT_EQ(saved_step("run-diverged"), 5);
}

TEST_F(Gpt, StoppingAnExplodedRunKeepsTheEarlierSave) {
  Program program("cairn-gpt", kTiny + kEndless + "--lr 100 --save run --log log", dir.path());
  program.wait_for(" left");
  while (program.is_running() && !has(contents("log"), R"("step":2,)")) std::this_thread::yield();
  program.send(SIGINT);
  program.finish();
  ASSERT_GT(column("log").back(), 100);
  EXPECT_EQ(saved_step("run"), 0);
  EXPECT_EQ(saved_step("run-diverged"), std::ssize(column("log")));
}

// The store pads each small tensor to a sector, so it exceeds a file size limit that the save does not.
TEST_F(Gpt, ADiskThatFillsDuringAStreamedUpdateSavesThatStep) {
  Program program("cairn-gpt", kTiny + kEndless + "--offload-optimizer store --save run --log log", dir.path());
  program.wait_for(" left");
  const rlimit limit{128 << 10, 128 << 10};
  ASSERT_EQ(prlimit(program.get_pid(), RLIMIT_FSIZE, &limit, nullptr), 0);
  const Outcome outcome = program.finish();
  EXPECT_TRUE(has(outcome.output, "store: cannot write"));
  ASSERT_EQ(saved_step("run"), std::ssize(column("log"))) << outcome.output;
  const std::string steps = fmt::format("--steps {}", saved_step("run") + 2);
  run("--resume run --log log " + steps);
  EXPECT_EQ(column("log"), losses(kTiny + steps));
}

TEST_F(Gpt, ANewRateOnResumingScalesTheSchedule) {
  run(kTiny + "--steps 2 --lr 0.01 --save run");
  run("--resume run --steps 3 --lr 0.002 --save run");
  run("--resume run --steps 4 --save run");
  for (const Json& group : Json(saved("run", "optimizer")["groups"]))
    EXPECT_DOUBLE_EQ(group["settings"]["lr"], 0.002 * 5 / 20);  // Step 5 of the 20 of the warm-up is next.
}

TEST_F(Gpt, ASignalToMpirunSavesTheLastCompletedStep) {
  if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "MPIEXEC is not set";
  for (const int signal : {SIGTERM, SIGINT, SIGHUP}) {
    const std::string flags = kTiny + kEndless + "--zero 3 --accumulate 20 --overwrite --save run --log log";
    Program program("cairn-gpt", flags, dir.path(), 0, 2);
    program.wait_for(" left");
    program.send(signal);
    program.finish();
    const FileLock end_of_save(dir / "run/.cairn-run-lock", FileLock::Mode::wait);
    EXPECT_GT(saved_step("run"), 0);
    EXPECT_EQ(saved_step("run"), std::ssize(column("log")));
  }
}

// A transaction of this process blocks the save until mpirun has killed its children and exited, and until PMIx
// has reported the lost connection, which it does after one second.
TEST_F(Gpt, ASaveOutlastsMpirunAndAnImmediateResumeWaitsForIt) {
  if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "MPIEXEC is not set";
  const std::string flags = kTiny + "--zero 3 --accumulate 20 --sample 0 ";
  Program program("cairn-gpt", flags + kEndless + "--save run --log log", dir.path(), 0, 2);
  program.wait_for(" left");
  std::optional<nn::DirectoryTransaction> blocking_transaction(dir / "run");
  program.send(SIGTERM);
  program.finish();
  ASSERT_EQ(saved_step("run"), 0);

  const int64_t completed_steps = std::ssize(column("log"));
  const std::string steps = fmt::format("--steps {} ", completed_steps + 1);
  Program resumed("cairn-gpt", steps + "--resume run --log log", dir.path(), 0, 2);
  resumed.wait_for("Waiting for the stopped run in run");
  std::this_thread::sleep_for(std::chrono::seconds(2));
  blocking_transaction.reset();
  const Outcome outcome = resumed.finish();
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(has(outcome.output, fmt::format("Resuming run after step {}.", completed_steps)));
  EXPECT_EQ(column("log"), losses(flags + steps, 2));
}

// The only step has thousands of passes, so the signal arrives within it.
TEST_F(Gpt, ASignalDoesNotWaitForTheEndOfTheStep) {
  write_file(dir / "text", make_text(200));
  Program program("cairn-gpt", kTiny + "--steps 1 --batch 1 --accumulate 65536 --log log", dir.path());
  program.wait_for("Training gpt2");
  program.send(SIGTERM);
  const Outcome outcome = program.finish();
  EXPECT_EQ(outcome.status, 128 + SIGTERM);
  EXPECT_TRUE(has(outcome.output, "Stopped after step 0 of 1"));
  EXPECT_FALSE(fs::exists(dir / "cairn-gpt-run"));
}

TEST_F(Gpt, RepeatedSignalsRunNoHandlerOnAnyThread) {
  setenv("DNNL_MAX_CPU_ISA", "AVX2", 1);
  Program program("cairn-gpt", kDeep + kEndless + "--width 128 --layers 2 --offload store --save run",
                  dir.path());
  unsetenv("DNNL_MAX_CPU_ISA");
  program.wait_for(" left");
  const auto has_sigint = [](const fs::path& task, const std::string& field) {
    const std::string status = read_file(task / "status", 1 << 20);
    return (std::stoull(status.substr(status.find(field) + field.size()), nullptr, 16) >> (SIGINT - 1) & 1) !=
           0;
  };
  int unblocked_count = 0;
  for (const auto& task : fs::directory_iterator(fmt::format("/proc/{}/task", program.get_pid()))) {
    EXPECT_FALSE(has_sigint(task, "SigCgt:"));
    unblocked_count += has_sigint(task, "SigBlk:") ? 0 : 1;
  }
  EXPECT_LE(unblocked_count, 1);  // The kernel reports the thread in sigwait as not blocking it.
  while (program.is_running()) {
    program.send(SIGINT);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  EXPECT_EQ(program.finish().status, 128 + SIGINT);
  EXPECT_GT(saved_step("run"), 0);
}

}  // namespace
}  // namespace cairn::test
