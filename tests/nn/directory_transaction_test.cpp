// Transactions that are killed, or fail, at each call that modifies a directory.
#include "cairn/extras/train/directory_transaction.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/tensor/file.h"
#include "tests/support/support.h"

namespace {

constexpr int kKilledStatus = 42;

/// Controls the replacements of the C library's functions below.
struct FaultInjection {
  int calls_until_fault = -1;  // Negative for no fault.
  bool kills_process = true;   // Otherwise the call fails with EIO.
  bool has_symbolic_links = true;
  bool has_hard_links = true;
} fault_injection;
bool skips_fsync = false;

bool inject_fault(bool is_supported = true) {
  const bool should_fail = fault_injection.calls_until_fault >= 0 && fault_injection.calls_until_fault-- == 0;
  if (should_fail && fault_injection.kills_process) _exit(kKilledStatus);
  if (should_fail || !is_supported) errno = should_fail ? EIO : EPERM;
  return should_fail || !is_supported;
}

}  // namespace

extern "C" {
int rename(const char* from, const char* to) noexcept {
  return inject_fault() ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}
int fsync(int descriptor) { return skips_fsync ? 0 : static_cast<int>(syscall(SYS_fsync, descriptor)); }
int unlink(const char* name) noexcept { return inject_fault() ? -1 : unlinkat(AT_FDCWD, name, 0); }
int link(const char* from, const char* to) noexcept {
  return inject_fault(fault_injection.has_hard_links) ? -1 : linkat(AT_FDCWD, from, AT_FDCWD, to, 0);
}
int symlink(const char* from, const char* to) noexcept {
  return inject_fault(fault_injection.has_symbolic_links) ? -1 : symlinkat(from, AT_FDCWD, to);
}
}

namespace cairn::test {
namespace {

namespace fs = std::filesystem;
using Files = std::map<std::string, std::string>;

/// A killed process loses no cached writes, and flushing would dominate the run time.
class DirectoryTransaction : public testing::Test {
  void SetUp() override { skips_fsync = true; }
  void TearDown() override { skips_fsync = false; }
};

/// Runs `action` in a child process, and returns whether the fault was reached.
bool run_with_fault(const FaultInjection& fault, const std::function<void()>& action) {
  const pid_t child = fork();
  if (child == 0) {
    fault_injection = fault;
    try {
      action();
    } catch (const Error&) {
      if (fault_injection.calls_until_fault >= 0) _exit(1);
    }
    _exit(fault_injection.calls_until_fault < 0 ? kKilledStatus : 0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) != 1);
  return WIFEXITED(status) && WEXITSTATUS(status) == kKilledStatus;
}

/// The files as any program sees them: links are followed, and nothing is recovered.
Files read_visible_files(const fs::path& directory) {
  Files files;
  for (const std::string& name : list_directory(directory)) {
    if (!name.starts_with('.') && fs::is_regular_file(directory / name))
      files[name] = read_file(directory / name, 1 << 20);
  }
  return files;
}

Files get_old_files() {
  return {
      {"config.json", "old"}, {"weights", "old"}, {"cached", "old"}, {"obsolete", "old"}, {"notes", "user"}};
}
Files get_new_files() {
  return {{"config.json", "new"}, {"weights", "new"}, {"cached", "new"}, {"added", "new"}, {"notes", "user"}};
}

void create_old_files(const fs::path& directory) {
  ensure_directory(directory / "blobs");
  for (const auto& [name, contents] : get_old_files()) write_file(directory / name, contents);
  fs::rename(directory / "cached", directory / "blobs/blob");
  fs::create_symlink("blobs/blob", directory / "cached");
}

void commit_new_files(const fs::path& directory) {
  nn::DirectoryTransaction transaction(directory);
  for (const auto& [name, contents] : get_new_files()) {
    if (contents == "new") File(transaction.get_staging_directory() / name, O_WRONLY | O_CREAT).write(contents);
  }
  for (const char* name : {"obsolete", "weights", "absent"}) transaction.remove_on_commit(name);
  transaction.commit();
}

/// Injects the fault at each call in turn.
void expect_atomic_commit(FaultInjection fault) {
  std::set<Files> outcomes;
  for (bool was_reached = true; was_reached;) {
    SCOPED_TRACE(++fault.calls_until_fault);
    const TempDir dir;
    create_old_files(dir.path());
    was_reached = run_with_fault(fault, [&] { commit_new_files(dir.path()); });
    if (!fault.has_symbolic_links && path_exists(dir / "config.json")) {
      const Files files = read_visible_files(dir.path());
      EXPECT_TRUE(files == get_old_files() || files == get_new_files());
    }
    if (!fault.has_symbolic_links || !fault.kills_process) nn::replay_journal(dir.path());
    const Files files = read_visible_files(dir.path());
    outcomes.insert(files);

    static_cast<void>(nn::DirectoryTransaction(dir.path()));
    EXPECT_EQ(read_visible_files(dir.path()), files);
    EXPECT_EQ(list_directory(dir.path()).size(), files.size() + 1);
    EXPECT_FALSE(fs::is_symlink(dir / "weights"));
    EXPECT_EQ(read_file(dir / "blobs/blob", 100), "old");
  }
  EXPECT_EQ(outcomes, (std::set<Files>{get_old_files(), get_new_files()}));
}

TEST_F(DirectoryTransaction, KillLeavesAllOldOrAllNewFiles) { expect_atomic_commit({}); }
TEST_F(DirectoryTransaction, IoErrorLeavesAllOldOrAllNewFiles) {
  expect_atomic_commit({.kills_process = false});
}
TEST_F(DirectoryTransaction, IsAtomicWithoutHardLinks) { expect_atomic_commit({.has_hard_links = false}); }
TEST_F(DirectoryTransaction, JournalIsReplayedWithoutSymbolicLinks) {
  expect_atomic_commit({.has_symbolic_links = false, .has_hard_links = false});
}

TEST_F(DirectoryTransaction, PreservesPermissionsAndRejectsMisuse) {
  const TempDir dir;
  create_old_files(dir.path());
  const std::set<std::string> old_names = list_directory(dir.path());
  {
    nn::DirectoryTransaction transaction(dir.path());
    EXPECT_TRUE(throws([&] { commit_new_files(dir / "blobs/.."); }, "already has a DirectoryTransaction"));
    EXPECT_TRUE(throws([&] { transaction.remove_on_commit("../notes"); }, "is not a file name"));
    for (const char* name : {"added", "blobs"}) write_file(transaction.get_staging_directory() / name, "new");
    EXPECT_TRUE(throws([&] { transaction.commit(); }, "blobs: cannot write: it is not a regular file"));
    EXPECT_TRUE(throws([&] { transaction.commit(); }, "already called"));
  }
  EXPECT_EQ(list_directory(dir.path()), old_names);
  fs::permissions(dir / "weights", fs::perms::owner_read);
  commit_new_files(dir.path());
  EXPECT_EQ(fs::status(dir / "weights").permissions(), fs::perms::owner_read);
}

// The models are too small for parallel kernels, whose threads would not survive the fork.
TEST_F(DirectoryTransaction, ExportedModelAndTrainingStateSwitchTogether) {
  const std::array models{nn::load_pretrained(fixture("hub/llama")), nn::load_pretrained(fixture("hub/gpt2"))};
  int64_t step = 0;
  Tensor value(Array::from_host(&step, {}, DType::i64));
  optim::TrainingState state;
  state.add("step", step).add("value", value);
  const auto export_step = [&](const fs::path& directory, int64_t new_step) {
    step = new_step;
    nn::DirectoryTransaction transaction(directory);
    nn::stage_pretrained(*models[step], transaction, {.max_file_bytes = step == 0 ? 9000 : 1 << 30});
    state.stage(transaction);
    transaction.commit();
  };
  const TempDir original;
  export_step(original.path(), 0);
  for (const bool has_symbolic_links : {true, false}) {
    std::set<int64_t> loaded_steps;
    FaultInjection fault{.has_symbolic_links = has_symbolic_links};
    for (bool was_reached = true; was_reached;) {
      SCOPED_TRACE(++fault.calls_until_fault);
      const TempDir dir;
      fs::copy(original.path(), dir.path());
      was_reached = run_with_fault(fault, [&] { export_step(dir.path(), 1); });
      const auto model = nn::load_pretrained(dir.path());
      state.load(dir.path());
      EXPECT_EQ(model->type_name(), models.at(step)->type_name());
      loaded_steps.insert(step);
      if (!was_reached) {
        EXPECT_EQ(list_directory(dir.path()).size(), 4U);  // Config, weights, manifest and one data file.
      }
    }
    EXPECT_EQ(loaded_steps.size(), 2U);
  }
}

TEST_F(DirectoryTransaction, KillDuringTheFirstSaveLeavesNoSaveOrACompleteOne) {
  optim::TrainingState state;
  FaultInjection fault;
  for (bool was_reached = true; was_reached;) {
    SCOPED_TRACE(++fault.calls_until_fault);
    const TempDir dir;
    was_reached = run_with_fault(fault, [&] { state.save(dir.path()); });
    if (optim::has_save(dir.path())) state.load(dir.path());
    state.save(dir.path());
    EXPECT_EQ(list_directory(dir.path()), std::set<std::string>{"manifest.json"});
  }
}

TEST_F(DirectoryTransaction, KillWhileReplacingAVersion1SaveLeavesACompleteSave) {
  Tensor value = Tensor(Array::from_host(std::array{7.0F}.data(), {}, DType::f32));
  optim::TrainingState state;
  state.add("average", value);
  for (const bool has_symbolic_links : {true, false}) {
    std::set<int64_t> loaded_sizes;
    FaultInjection fault{.has_symbolic_links = has_symbolic_links};
    for (bool was_reached = true; was_reached;) {
      SCOPED_TRACE(++fault.calls_until_fault);
      const TempDir dir;
      fs::copy(fixture("save-v1"), dir.path());
      was_reached = run_with_fault(fault, [&] { state.save(dir.path()); });
      Tensor loaded;
      optim::TrainingState().add("average", loaded).load(dir.path(), {.partial = true});
      loaded_sizes.insert(loaded.numel());
      state.save(dir.path());
      EXPECT_EQ(list_directory(dir.path()).size(), 2U);
    }
    EXPECT_EQ(loaded_sizes, (std::set<int64_t>{1, 3}));
  }
}

TEST(Pretrained, ChecksumCoversEveryTensorButNotTheDivisionIntoFiles) {
  const TempDir dir;
  const auto model = nn::load_pretrained(fixture("hub/gpt2"));
  nn::save_pretrained(*model, dir / "sharded", {.max_file_bytes = 3000});
  nn::save_pretrained(*model, dir / "single");
  const nn::Pretrained original(dir / "single");
  const std::string checksum = original.compute_checksum();
  EXPECT_EQ(nn::Pretrained(dir / "sharded").compute_checksum(), checksum);

  const fs::path path = dir / "single/model.safetensors";
  const std::string bytes = read_file(path, 1 << 20);
  const SafetensorsReader reader(path);
  for (const auto& [name, entry] : reader.entries()) {
    std::string modified_bytes = bytes;
    modified_bytes[entry.offset + entry.bytes - 4] ^= 1;
    write_file(path, modified_bytes);
    EXPECT_NE(nn::Pretrained(dir / "single").compute_checksum(), checksum) << name;
  }
}

}  // namespace
}  // namespace cairn::test
