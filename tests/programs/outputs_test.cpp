// No default destroys a file, and every run saves where it can be found again.
#include "tests/programs/gpt_fixture.h"

namespace cairn::test {
namespace {

class Outputs : public JobTest {};

TEST_P(Outputs, ExistingOutputsAreReplacedOnlyWithOverwrite) {
  const std::string all_outputs = "--save run --log log --report page.html";
  run(make_command("--steps 2 " + all_outputs));
  write_file(dir / "notes", "not a log");
  const Files before = read_files(dir.path());
  for (const std::string flag :
       {"--save run", "--save run/new/..", "--log log", "--log notes", "--report page.html"})
    expect_error(make_command(kEndless + flag, "other"), flag + " already ");
  if (has_out_flag()) expect_error(make_command(kEndless), "--out out already contains");
  EXPECT_TRUE(read_files(dir.path()) == before);
  EXPECT_FALSE(fs::exists(dir / "other"));

  run(make_resume_command("run --steps 3 " + all_outputs));
  EXPECT_EQ(column("log").size(), 3);
  run(make_command("--steps 1 --overwrite " + all_outputs));
  EXPECT_EQ(saved_step("run"), 1);
  EXPECT_EQ(column("log").size(), 1);
}

TEST_P(Outputs, AResumedRunDoesNotReplaceAnotherRunsOutputs) {
  run(make_command("--steps 2 --save first --log first.log"));
  run(make_command("--steps 4 --save second --log second.log --seed 1 --overwrite"));
  const Files before = read_files(dir.path());
  const std::string resume = make_resume_command("first --steps 3 ");
  if (has_out_flag()) expect_error(resume, "--out out already contains");
  const std::string out_flag = has_out_flag() ? " --out other" : "";
  expect_error(resume + "--save second" + out_flag, "--save second already contains");
  expect_error(resume + "--log second.log" + out_flag, "second.log is the log of another run");
  EXPECT_TRUE(read_files(dir.path()) == before);
}

TEST_P(Outputs, ARunLocksItsOutputsUntilItEnds) {
  Program running(job.program, make_command(kEndless + "--save run --log log"), dir.path());
  running.wait_for(" left");
  for (const std::string flag : {"--save run", "--log log"})
    expect_error(make_command("--steps 1 --overwrite " + flag, "other"), "is in use by another run");
  if (has_out_flag()) expect_error(make_command("--steps 1 --overwrite"), "out is in use by another run");
  expect_error(make_resume_command("run"), "run is in use by another run");
  running.send(SIGKILL);
  running.finish();
  run(make_resume_command("run --steps 2 --log log"));
}

TEST_P(Outputs, WithoutSaveEachRunNamesANewDirectory) {
  const std::string name = job.program + (job.command.empty() ? "" : "-" + job.command) + "-run";
  run(make_command("--steps 1 --save none"));
  EXPECT_FALSE(fs::exists(dir / name) || fs::exists(dir / "none"));
  EXPECT_TRUE(has(run(make_command("--steps 1 --overwrite")), "Saving in " + name + "."));
  EXPECT_TRUE(has(run(make_command("--steps 2 --overwrite")), "Saving in " + name + "-2."));
  EXPECT_EQ(saved_step(name), 1);
  EXPECT_EQ(saved_step(name + "-2"), 2);
}

TEST_P(Outputs, ASaveResumesFromAnyWorkingDirectory) {
  const Numbers expected = losses(make_command("--steps 4", "baseline"));
  run(make_command("--steps 2 --save run --log log --offload store"));
  const Files first_results = has_out_flag() ? read_files(dir / "out") : Files();
  ensure_directory(dir / "a/b");
  const Outcome outcome =
      Program(job.program, make_resume_command("../../run --steps 4 --log ../../log"), dir / "a/b").finish();
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_EQ(column("log"), expected);
  EXPECT_TRUE(fs::is_empty(dir / "a/b"));
  EXPECT_TRUE(!has_out_flag() || read_files(dir / "out") != first_results);
}

TEST_P(Outputs, ResumingACopyOfTheWorkingDirectoryLeavesTheOriginalUnchanged) {
  run(make_command("--steps 2 --save run"));
  const Files before = read_files(dir.path());
  const TempDir copy;
  fs::copy(dir.path(), copy.path(), fs::copy_options::recursive);
  const Outcome outcome = Program(job.program, make_resume_command("run --steps 4"), copy.path()).finish();
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_TRUE(read_files(dir.path()) == before);
}

TEST_P(Outputs, PathsNeedNotBeUtf8AndArePrintedWithoutEscapeSequences) {
  const Numbers expected = losses(make_command("--steps 4", "baseline"));
  const std::string name = "caf\xE9\x1b[2J";
  ensure_directory(dir / name);
  for (const char* input : {"text", "lines", "base"}) {
    if (fs::exists(dir / input)) fs::rename(dir / input, dir / name / input);
  }
  const std::string flags =
      fmt::format("--steps 2 --save {0}.run --log {0}.log --report {0}.html --offload {0}.store", name);
  const Outcome outcome = Program(job.program, make_command(flags, name + ".out"), dir / name).finish();
  ASSERT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_TRUE(has(outcome.output, R"(--resume $'caf\351\033\1332J.run')"));
  const std::string resume = make_resume_command(fmt::format("{0}/{0}.run --log {0}/{0}.log --steps ", name));
  const std::string output =
      outcome.output + run(resume + "4") + expect_error(resume + "1", "has already taken 2");
  EXPECT_EQ(column(fmt::format("{0}/{0}.log", name)), expected);
  EXPECT_EQ(output.find_first_of("\x1b\xE9"), std::string::npos) << output;
}

INSTANTIATE_TEST_SUITE_P(, Outputs, testing::Values(kGptJob, kLoraJob, kGanJob), JobTest::get_test_name);

TEST_F(Gpt, ALogOnRedirectedStandardOutputKeepsEveryLine) {
  const std::string command = fmt::format("cd '{}' && '{}' {} --steps 3 --save none --log /dev/stdout > output",
                                          dir.path().string(), get_gpt_path(), kTiny);
  ASSERT_EQ(std::system(command.c_str()), 0);
  for (const char* text : {"Training gpt2", R"({"step":1,)", R"({"step":2,)", R"({"step":3,)", "Held-out loss"})
    EXPECT_TRUE(has(contents("output"), text));
}

}  // namespace
}  // namespace cairn::test
