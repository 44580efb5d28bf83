// Kills and full disks, against the programs as users run them. CAIRN_KILLS sets the number of kills in each
// test, and CAIRN_SEED their moments.
#include <random>
#include <thread>

#include "cairn/extras/train/training_state.h"
#include "tests/programs/gpt_fixture.h"
#include "tests/programs/mounts.h"
#include "tests/support/full_disk.h"

namespace cairn::test {
namespace {

/// The seconds that Open MPI waits, twice, after a rank has failed.
constexpr const char* kSigkillTimeoutVariable = "OMPI_MCA_odls_base_sigkill_timeout";

int64_t read_environment_integer(const char* name, int64_t default_value) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : default_value;
}

int64_t count_files_containing(const Files& files, std::string_view text) {
  return std::count_if(files.begin(), files.end(),
                       [&](const auto& file) { return file.first.find(text) != std::string::npos; });
}

/// A file system of 8 MiB that only this process and those it starts can see.
class SmallDisk {
 public:
  explicit SmallDisk(fs::path directory) : directory_(std::move(directory)) {
    ensure_directory(directory_);
    mount_.emplace("tmpfs", directory_, "tmpfs", 0, "size=8m");
  }

  bool is_mounted() const { return mount_ && mount_->is_mounted(); }
  void clear() const { fs::remove(directory_ / "filler"); }
  void fill_except(size_t bytes) const {
    clear();
    write_file(directory_ / "filler", std::string(fs::space(directory_).available - bytes, 'x'));
  }

 private:
  fs::path directory_;
  std::optional<PrivateMount> mount_;
};

class FaultInjection : public JobTest {
 protected:
  void TearDown() override { unsetenv(kSigkillTimeoutVariable); }

  /// Starts the job in `directory`, or resumes it if there is a save.
  std::string arguments(const std::string& directory, int64_t steps) const {
    const std::string save = directory + "/run";
    return fmt::format("{0} {1} --steps {2} --save {3} --log {4}/log {5}", job.command,
                       optim::has_save(dir / save) ? "--resume " + save : job.flags, steps, save, directory,
                       job.program != "cairn-gpt" ? "--out " + directory + "/out" : "");
  }

  /// Finishes the run in `directory`, which must leave what an uninterrupted one leaves.
  void expect_equal_to_uninterrupted_run(const std::string& directory) {
    const int64_t steps = saved_step(directory + "/run") + 2;
    run(arguments(directory, steps), job.ranks);
    run(arguments("baseline", steps), job.ranks);
    ASSERT_EQ(column("baseline/log").size(), steps);
    EXPECT_EQ(column(directory + "/log"), column("baseline/log"));
    const Files files = read_files(dir / directory), expected = read_files(dir / "baseline");
    EXPECT_EQ(count_files_containing(files, "run/"), count_files_containing(expected, "run/"));
    EXPECT_EQ(count_files_containing(files, ".cairn-"), has_out_flag() ? 1 : 0);  // The id of the run.
    for (const auto& [name, bytes] : expected) {
      if ((!name.starts_with("out/") && name != "run/model.safetensors") || name == "out/.cairn-run-id")
        continue;
      EXPECT_TRUE(files.contains(name) && files.at(name) == bytes) << name;
    }
  }
};

TEST_P(FaultInjection, AfterAnyKillTheLastSaveResumesToTheSameLosses) {
  std::mt19937 random(read_environment_integer("CAIRN_SEED", 1));
  const int64_t kills = read_environment_integer("CAIRN_KILLS", job.kills);
  int64_t step = 0, kills_during_save = 0, max_files = 0;
  for (int64_t trial = 0; trial < kills; ++trial) {
    Program program(job.program, arguments("killed", 1000000000) + " --save-every 1", dir.path(), 0, job.ranks);
    // One kill in five comes while the program starts and resumes.
    if (trial % 5 != 4) program.wait_for(" left");
    while (!optim::has_save(dir / "killed/run") || saved_step("killed/run") == 0 ||
           std::ssize(program.children()) < job.ranks) {
      ASSERT_TRUE(program.is_running()) << program.finish().output;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 250000));
    if (job.ranks == 0) program.send(SIGKILL);
    const std::vector<pid_t> ranks = program.children();
    const size_t killed_rank_mask = 1 + random() % 3;  // The first rank, the second, or both.
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      if ((killed_rank_mask >> rank & 1) != 0) kill(ranks[rank], SIGKILL);
    }
    const Outcome outcome = program.finish();
    // Open MPI 4.1's mpirun sometimes crashes during cleanup, after it has reported how the rank ended.
    const bool only_mpirun_crashed =
        job.ranks > 0 && outcome.status < 0 && has(outcome.output, "exited on signal 9");
    if (!only_mpirun_crashed) {
      ASSERT_EQ(outcome.status, job.ranks == 0 ? -SIGKILL : 128 + SIGKILL) << outcome.output;
    }

    ASSERT_GE(saved_step("killed/run"), step);
    step = saved_step("killed/run");
    const Files files = read_files(dir / "killed/run");
    kills_during_save +=
        count_files_containing(files, ".cairn-") > count_files_containing(files, ".cairn-run-lock") ? 1 : 0;
    max_files = std::max(max_files, std::ssize(files));
  }
  expect_equal_to_uninterrupted_run("killed");
  EXPECT_LE(max_files, 4 * std::ssize(read_files(dir / "killed/run")));  // Two saves, and their marks.
  EXPECT_TRUE(!fs::exists(dir / "store") || fs::is_empty(dir / "store"));
  fmt::print("{} kills, of which {} left a save half done, over {} steps\n", kills, kills_during_save, step);
}

TEST_P(FaultInjection, AFullDiskLosesNothingAlreadySaved) {
  const SmallDisk disk(dir / "disk");
  if (!disk.is_mounted()) GTEST_SKIP() << kMountRequirement;
  run(arguments("disk/job", 2), job.ranks);
  setenv(kSigkillTimeoutVariable, "0", 1);  // The ranks end by themselves.
  int failures = 0;
  for (size_t available_bytes = 0; saved_step("disk/job/run") == 2;
       available_bytes = (job.ranks > 0 ? 8 : 3) * available_bytes + 8192) {
    const Files before = read_files(dir / "disk/job/run");
    disk.fill_except(available_bytes);
    const Outcome outcome = Program(job.program, arguments("disk/job", 3), dir.path(), 0, job.ranks).finish();
    disk.clear();
    if (outcome.status == 0) break;
    ++failures;
    ASSERT_EQ(outcome.status, 1) << outcome.output;
    EXPECT_TRUE(has(outcome.output, "disk/job/") && has(outcome.output, "No space left on device"));
    EXPECT_TRUE(read_files(dir / "disk/job/run") == before || saved_step("disk/job/run") == 3)
        << outcome.output;
  }
  EXPECT_GE(failures, 2);
  expect_equal_to_uninterrupted_run("disk/job");
}

INSTANTIATE_TEST_SUITE_P(, FaultInjection,
                         testing::Values(Job{"gpt", "cairn-gpt", "", kTiny + "--offload-optimizer store", 0, 5},
                                         Job{"gpt_on_two_ranks", "cairn-gpt", "", kTiny + "--zero 3", 2, 1},
                                         kLoraJob, kGanJob),
                         JobTest::get_test_name);

TEST_F(Gpt, AFullDiskUnderAStoreAReportOrALogLosesNoSave) {
  run(kDeep + "--steps 1 --save run --report new/directory/page.html --log other/log");
  const Files saved = read_files(dir / "run"), page = read_files(dir / "new");
  for (const auto& [flags, message] : {std::pair("--offload store --checkpoint none", "store: cannot write"),
                                       {"--offload-params store", "store: cannot write"},
                                       {"--offload-optimizer store", "store: cannot write"},
                                       {"--report new/directory/page.html", "page.html: cannot write"},
                                       {"--log other/log --save-every 1", "step 2 was not saved: run/"}}) {
    {
      const FullDisk full_disk(8192);
      expect_error(std::string("--resume run --save run --steps 4 ") + flags, message);
    }
    EXPECT_TRUE(read_files(dir / "run") == saved && read_files(dir / "new") == page) << flags;
  }
}

// One example is far longer than the others, so the error occurs in mid-run.
TEST_F(Gpt, AFullOffloadDiskSavesTheLastCompletedStep) {
  const SmallDisk disk(dir / "disk");
  if (!disk.is_mounted()) GTEST_SKIP() << kMountRequirement;
  run(kTiny + "--arch llama --width 64 --steps 1 --save base");
  std::string lines = Json{{"text", std::string(4000, 'a')}}.dump() + '\n';
  for (int i = 0; i < 9; ++i) lines += Json{{"text", fmt::format("{} and {}", i, i * i)}}.dump() + '\n';
  write_file(dir / "lines", lines);
  const auto train = [&](const std::string& flags) {
    return Program("cairn-lora", "train --overwrite " + flags, dir.path()).finish();
  };
  const std::string flags =
      "--model base --data lines --seq 4096 --batch 1 --held-out 0 --dropout 0.1 --out out ";
  ASSERT_EQ(train(flags + "--log expected").status, 0);
  const Numbers peaks = column("expected", "peak_mib");
  const int64_t short_step_count = std::max_element(peaks.begin(), peaks.end()) - peaks.begin();
  ASSERT_GT(short_step_count, 0);
  const Outcome outcome = train(flags + "--save run --log log --checkpoint none --offload disk/store");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.output, "No space left"));
  EXPECT_EQ(saved_step("run"), short_step_count);
  EXPECT_EQ(train("--resume run --log log --offload none").status, 0);
  EXPECT_EQ(column("log"), column("expected"));
}

TEST_F(Gpt, PeriodicSavesReplaceNoOtherRun) {
  run(kTiny + "--steps 2 --save run");
  const Files first = read_files(dir / "run");
  EXPECT_TRUE(has(run("--resume run --steps 7 --save-every 2"), "Saving in run-step7."));
  EXPECT_EQ(saved_step("run-step7"), 7);
  EXPECT_FALSE(fs::exists(dir / "run-step7-2"));
  EXPECT_TRUE(read_files(dir / "run") == first);
}

}  // namespace
}  // namespace cairn::test
