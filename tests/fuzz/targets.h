// The readers as fuzz targets, for both libFuzzer (scripts/fuzz) and the ordinary tests.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace cairn::test {

struct Target {
  std::string name;
  /// Fills an empty directory with valid files.
  void (*prepare)(const std::filesystem::path& directory);
  /// The ends of the names of those files that are to be damaged.
  std::vector<std::string> endings;
  /// Reads one of them, with the files beside it, and uses the result. Returns what came out, in any form.
  std::string (*read)(const std::filesystem::path& file);
  /// The starts of the paths of the reader's sources, whose string literals are the dictionary.
  std::vector<std::string> sources;
};

const std::vector<Target>& fuzz_targets();

/// A target's files. An input is one byte that picks a file, and then the contents that this file is to have.
class Sandbox {
 public:
  /// Creates a directory with a non-ASCII name in `parent`, and does not remove it.
  Sandbox(const Target& target, const std::filesystem::path& parent);

  /// The inputs that change nothing.
  const std::vector<std::string>& seeds() const { return seeds_; }
  const std::vector<std::string>& dictionary() const { return dictionary_; }
  const std::filesystem::path& get_input_path(std::string_view input) const;

  struct Outcome {
    bool accepted = false;
    std::string text;  ///< The result, or the message of the `cairn::Error`.
  };
  /// Any exception from this is a fault of the reader.
  Outcome run(std::string_view input) const;

 private:
  const Target& target_;
  std::vector<std::filesystem::path> files_;
  std::vector<std::string> seeds_, dictionary_;
};

/// Overwrites a file in place. Unlike `write_file`, it does not wait for the disk.
void overwrite_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace cairn::test
