// A transaction has a work directory, WORK, inside the target directory, and stages its files in WORK/new.
//
// 1. Each old file gets a hard link in WORK/old, and the symbolic link WORK/current points to `old`.
// 2. Each affected NAME is replaced by a symbolic link to WORK/current/NAME. No reader sees a change.
// 3. One rename makes WORK/current point to `new`. This is the commit point.
// 4. Each link is replaced by the file that it resolves to, or removed if it dangles. WORK is removed.
//
// Step 4 alone is also the rollback and the recovery. Exchanging two directories with renameat2 would be
// shorter, but fails on NFS and on mount points, and would detach subdirectories, locks and working
// directories.
#include "cairn/extras/train/directory_transaction.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "cairn/nn/piece_file.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/file_lock.h"

namespace cairn::nn {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr std::string_view kWorkPrefix = ".cairn-transaction-";
constexpr const char* kLockName = ".cairn-transaction.lock";
constexpr const char* kJournalName = ".cairn-journal";
constexpr const char* kOld = "old";
constexpr const char* kNew = "new";
constexpr const char* kCurrent = "current";

/// The canonical directories on which this thread has a transaction. A second one would deadlock.
thread_local std::set<fs::path> open_directories;

fs::file_type get_entry_type(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type();
}

/// Empty if `path` is not a symbolic link.
fs::path read_link(const fs::path& path) {
  std::error_code ignored;
  return fs::read_symlink(path, ignored);
}

bool is_file_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find('/') == std::string_view::npos;
}

bool is_work_directory(const fs::path& directory, const std::string& name) {
  return name.starts_with(kWorkPrefix) && is_file_name(name) &&
         get_entry_type(directory / name) == fs::file_type::directory;
}

void sync_path(const fs::path& path) { File(path, O_RDONLY).sync(); }

void create_link(const fs::path& target, const fs::path& path) {
  if (symlink(target.c_str(), path.c_str()) != 0) fail_io(path, "create a symbolic link");
}

/// Replaces `path` atomically.
void replace_with_link(const fs::path& work_directory, const fs::path& target, const fs::path& path) {
  create_link(target, work_directory / "link");
  rename_file(work_directory / "link", path);
}

/// Makes `backup` show the contents of `path`, if that exists.
void preserve_file(const fs::path& path, const fs::path& backup) {
  std::error_code error;
  if (const fs::path target = read_link(path); !target.empty()) {  // As in the Hugging Face cache.
    create_link(fs::absolute(path, error).parent_path() / target, backup);
  } else if (path_exists(path) && link(path.c_str(), backup.c_str()) != 0) {
    fs::copy_file(path, backup, error);
    check(!error, "{}: cannot copy: {}", path.string(), error.message());
    sync_path(backup);
  }
}

/// Steps 1 to 3. Returns false, with nothing changed, if the file system has no symbolic links.
bool switch_links(const fs::path& directory, const std::string& work_name, const Names& names) {
  const fs::path work_directory = directory / work_name;
  ensure_directory(work_directory / kOld);
  if (symlink(kOld, (work_directory / kCurrent).c_str()) != 0) return false;
  for (const std::string& name : names) preserve_file(directory / name, work_directory / kOld / name);
  sync_path(work_directory / kOld);
  sync_path(work_directory);
  for (const std::string& name : names)
    replace_with_link(work_directory, fs::path(work_name) / kCurrent / name, directory / name);
  sync_path(directory);
  replace_with_link(work_directory, kNew, work_directory / kCurrent);
  sync_path(work_directory);
  return true;
}

/// Step 4, for one link.
void resolve_link(const fs::path& directory, const std::string& name) {
  const std::string work_name = *read_link(directory / name).begin();
  const fs::path version = read_link(directory / work_name / kCurrent);
  const fs::path source_directory = directory / work_name / version;
  // Anything else was modified by another program, and may lead out of the directory.
  if (!is_work_directory(directory, work_name) || (version != kOld && version != kNew) ||
      get_entry_type(source_directory) != fs::file_type::directory) {
    check(!path_exists(directory / name), "{}: cannot recover the interrupted commit: {} was modified",
          directory.string(), work_name);
  } else if (get_entry_type(source_directory / name) != fs::file_type::not_found) {
    return rename_file(source_directory / name, directory / name);
  }
  remove_file(directory / name);
}

/// The journal is the work directory's name and the obsolete files' names, each followed by a zero byte.
void write_journal(const fs::path& directory, const std::string& work_name, const Names& obsolete_names) {
  std::string journal = work_name + '\0';
  for (const std::string& name : obsolete_names) journal += name + '\0';
  write_file(directory / work_name / kJournalName, journal);
  rename_file(directory / work_name / kJournalName, directory / kJournalName);
  sync_path(directory);
}

/// Removes all old files, and then moves the new ones in. It is idempotent.
void apply_journal(const fs::path& directory) {
  const fs::path path = directory / kJournalName;
  const std::string journal = read_file(path, int64_t{1} << 26);
  std::vector<std::string> names;
  for (size_t offset = 0; offset < journal.size(); offset += names.back().size() + 1)
    names.emplace_back(journal.c_str() + offset);
  check(!names.empty() && std::all_of(names.begin(), names.end(), is_file_name) &&
            is_work_directory(directory, names[0]) &&
            get_entry_type(directory / names[0] / kNew) == fs::file_type::directory,
        "{}: cannot complete the interrupted commit: the journal or its staging directory is damaged",
        path.string());
  const fs::path staging_directory = directory / names[0] / kNew;
  const Names staged_names = list_directory(staging_directory);
  names.erase(names.begin());
  names.insert(names.end(), staged_names.begin(), staged_names.end());
  // Other libraries load nothing without these files, so they are the first to go and the last to return.
  for (const char* entry_file : {"manifest.json", "tokenizer.json", "adapter_config.json", "config.json"})
    std::stable_partition(names.begin(), names.end(),
                          [&](const std::string& name) { return name != entry_file; });

  std::for_each(names.rbegin(), names.rend(), [&](const std::string& name) { remove_file(directory / name); });
  sync_path(directory);
  for (const std::string& name : names) {
    if (staged_names.contains(name)) rename_file(staging_directory / name, directory / name);
  }
  sync_path(directory);
  remove_file(path);
}

/// Completes or rolls back every transaction. The caller must own the directory's lock.
void finish_transactions(const fs::path& directory) {
  if (path_exists(directory / kJournalName)) apply_journal(directory);
  std::vector<fs::path> work_directories;
  for (const std::string& name : list_directory(directory)) {
    if (is_transaction_link(directory / name)) resolve_link(directory, name);
    if (is_work_directory(directory, name)) work_directories.push_back(directory / name);
  }
  if (!work_directories.empty()) sync_path(directory);
  std::error_code ignored;  // Only disk space is lost, until the next transaction.
  for (const fs::path& work_directory : work_directories) fs::remove_all(work_directory, ignored);
}

}  // namespace

class DirectoryTransaction::Writer {
 public:
  explicit Writer(const fs::path& directory)
      : directory_(directory),
        canonical_directory_(prepare_directory(directory)),
        lock_(directory / kLockName, FileLock::Mode::wait, directory) {
    const File readers_lock(directory_, O_RDONLY | O_DIRECTORY);
    lock_descriptor(readers_lock.descriptor(), LOCK_EX);  // A reader may be following a killed commit's links.
    finish_transactions(directory_);
    // Private until the staged files have their final permissions.
    if (mkdir((directory_ / work_name).c_str(), 0700) != 0) fail_io(directory_, "write");
    ensure_directory(directory_ / work_name / kNew);
    open_directories.insert(canonical_directory_);
  }

  ~Writer() {
    open_directories.erase(canonical_directory_);
    try {
      finish_transactions(directory_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The directory is consistent, and the next transaction tries again.
    }
  }

  void commit() {
    const fs::path staging_directory = directory_ / work_name / kNew;
    Names names = list_directory(staging_directory);
    for (const std::string& name : names) {
      check(get_entry_type(staging_directory / name) == fs::file_type::regular,
            "{}: cannot commit: it is not a regular file", (staging_directory / name).string());
      sync_path(staging_directory / name);
      copy_permissions(directory_ / name, staging_directory / name, 0777);
      obsolete_names.erase(name);
    }
    std::erase_if(obsolete_names, [&](const std::string& name) {
      return get_entry_type(directory_ / name) == fs::file_type::not_found;
    });
    names.insert(obsolete_names.begin(), obsolete_names.end());
    for (const std::string& name : names) check_replaceable(directory_ / name);
    copy_permissions(directory_, directory_ / work_name, 07777);
    sync_path(staging_directory);
    sync_path(directory_);

    const File directory(directory_, O_RDONLY | O_DIRECTORY);
    lock_descriptor(directory.descriptor(), LOCK_EX);  // Excludes readers of a training state.
    if (!switch_links(directory_, work_name, names)) write_journal(directory_, work_name, obsolete_names);
    finish_transactions(directory_);
  }

  const std::string work_name = std::string(kWorkPrefix) + unique_suffix();
  Names obsolete_names;

 private:
  static fs::path prepare_directory(const fs::path& directory) {
    ensure_directory(directory);
    std::error_code ignored;
    fs::path canonical_directory = fs::canonical(directory, ignored);
    check(!open_directories.contains(canonical_directory),
          "{}: this thread already has a DirectoryTransaction on the directory; add the files to that one",
          directory.string());
    return canonical_directory;
  }

  static void copy_permissions(const fs::path& from, const fs::path& to, mode_t mask) {
    struct stat status {};
    if (stat(from.c_str(), &status) == 0) chmod(to.c_str(), status.st_mode & mask);
  }

  fs::path directory_;
  fs::path canonical_directory_;
  FileLock lock_;
};

DirectoryTransaction::DirectoryTransaction(fs::path directory, const Communicator* peers)
    : directory_(std::move(directory)), peers_(peers) {
  const std::string work_name = run_on_all_ranks(peers_, "begin a transaction", [&]() -> std::string {
    if (get_rank(peers_) > 0) return {};
    writer_ = std::make_unique<Writer>(directory_);
    return writer_->work_name;
  })[0];
  staging_directory_ = directory_ / work_name / kNew;
}

DirectoryTransaction::~DirectoryTransaction() = default;

void DirectoryTransaction::run_on_first_rank(const std::function<void()>& action) const {
  run_on_all_ranks(peers_, "write files on rank 0", [&] {
    if (get_rank(peers_) == 0) action();
  });
}

void DirectoryTransaction::remove_on_commit(const std::string& name) {
  check(is_file_name(name), "remove_on_commit: '{}' is not a file name", name);
  if (writer_) writer_->obsolete_names.insert(name);
}

void DirectoryTransaction::commit() {
  run_on_all_ranks(peers_, "finish staging", [] {});  // Other ranks may still be writing.
  run_on_first_rank([&] {
    const std::unique_ptr<Writer> writer = std::move(writer_);
    check(writer != nullptr, "{}: commit() was already called on this transaction", directory_.string());
    writer->commit();
  });
}

void replay_journal(const fs::path& directory) {
  if (!path_exists(directory / kJournalName)) return;
  const FileLock lock(directory / kLockName, FileLock::Mode::wait);
  finish_transactions(directory);
}

bool is_transaction_link(const fs::path& path) {
  const fs::path target = read_link(path);
  return target.string().starts_with(kWorkPrefix) && target == *target.begin() / kCurrent / path.filename();
}

}  // namespace cairn::nn
