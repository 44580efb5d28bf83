// Replacing several files of a directory atomically.
//
//   nn::DirectoryTransaction transaction("export");
//   nn::save_safetensors(transaction.get_staging_directory() / "model.safetensors", model);
//   write_json(transaction.get_staging_directory() / "config.json", config);
//   transaction.commit();
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "cairn/extras/train/json_file.h"

namespace cairn {
class Communicator;
}

namespace cairn::nn {

/// If the process is killed at any point, the directory shows all the old files or all the new ones. Its other
/// entries are not modified. docs/formats.md describes the protocol, and its fallback without symbolic links.
///
/// With `peers`, which are all ranks, the constructor, `run_on_first_rank` and `commit` are collectives.
class DirectoryTransaction {
 public:
  /// Creates the directory, waits until no other transaction is open on it, and removes the links and the
  /// staged files that a killed one left.
  explicit DirectoryTransaction(std::filesystem::path directory, const Communicator* peers = nullptr);
  /// Discards the staged files if they were not committed.
  ~DirectoryTransaction();

  const std::filesystem::path& get_directory() const { return directory_; }
  /// Initially empty. Write the new files to it under their final names.
  const std::filesystem::path& get_staging_directory() const { return staging_directory_; }
  const Communicator* get_communicator() const { return peers_; }

  /// If `action` throws on rank 0, this throws on all ranks.
  void run_on_first_rank(const std::function<void()>& action) const;
  /// Makes `commit` delete the directory's file `name`, unless a file of that name is staged. Only the calls on
  /// rank 0 have an effect.
  void remove_on_commit(const std::string& name);
  /// Publishes the staged files durably. They inherit the permissions of the files that they replace.
  void commit();

 private:
  class Writer;

  std::filesystem::path directory_;
  std::filesystem::path staging_directory_;
  const Communicator* peers_;
  std::unique_ptr<Writer> writer_;  // On rank 0, until the commit.
};

/// For readers: completes a commit that was interrupted on a file system without symbolic links.
void replay_journal(const std::filesystem::path& directory);
/// Whether `path` is a symbolic link that a commit created. It dangles if the file does not exist.
bool is_transaction_link(const std::filesystem::path& path);

}  // namespace cairn::nn
