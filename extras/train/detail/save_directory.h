// The manifest of a save, and the checksums of its files.
//
// `manifest.json` lists the data files, whose names are never used twice. A `DirectoryTransaction` replaces
// them all atomically.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "cairn/tensor/file.h"
#include "cairn/tensor/io/json.h"

namespace cairn {
class Communicator;
}

namespace cairn::optim {

inline constexpr const char* kChecksum = "checksum";

/// Reads the directory's save. Writers wait while it is alive.
class SaveReader {
 public:
  explicit SaveReader(const std::filesystem::path& directory);

  const Json& manifest() const { return manifest_; }
  /// The path of a data file, which the manifest must list.
  std::filesystem::path file(const std::string& name) const;

 private:
  File directory_;
  Json manifest_;
  std::set<std::string> files_;
};

/// The files that a new save in `directory` supersedes. Throws if it has a manifest that Cairn cannot replace.
std::set<std::string> list_superseded_files(const std::filesystem::path& directory);
/// `stem` has only letters, digits, '_' and '-'. `suffix` is the save's `unique_suffix`.
std::string make_data_file_name(const std::string& stem, const std::string& suffix);
/// Writes the manifest of a save that has these `parts`, each of which names its data file, if any.
void write_manifest(const std::filesystem::path& directory, Json parts);

/// A collective that returns a data file's checksum, as docs/formats.md defines it for `format_version`. Each
/// rank reads an equal partition of the file.
std::string compute_file_checksum(const std::filesystem::path& path, int64_t format_version,
                                  const Communicator* peers);

/// Whether `name` can be the stem of a data file.
bool is_file_stem(std::string_view name);

}  // namespace cairn::optim
