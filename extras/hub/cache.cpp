#include "cairn/extras/hub/cache.h"

#include <algorithm>
#include <cstdlib>

#include "cairn/extras/train/directory_transaction.h"
#include "cairn/tensor/error.h"
#include "cairn/tensor/file.h"

namespace cairn::nn {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "models--";

std::string get_variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

fs::path get_cache_directory() {
  for (const auto& [name, suffix] : {std::pair("HF_HUB_CACHE", ""),
                                     {"HUGGINGFACE_HUB_CACHE", ""},
                                     {"HF_HOME", "/hub"},
                                     {"XDG_CACHE_HOME", "/huggingface/hub"}}) {
    const std::string value = get_variable(name);
    if (!value.empty())
      return (value == "~" || value.starts_with("~/") ? get_variable("HOME") + value.substr(1) : value) +
             suffix;
  }
  return get_variable("HOME") + "/.cache/huggingface/hub";
}

bool is_valid_name(std::string_view component) {
  const auto is_allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  return !component.empty() && component[0] != '.' && component[0] != '-' &&
         std::all_of(component.begin(), component.end(), is_allowed);
}

std::string format_download_hint(std::string_view name) {
  return fmt::format("; to get it, run: hf download {}", name);
}

fs::path find_snapshot(const std::string& name) {
  const size_t slash = name.find('/');
  check(is_valid_name(name.substr(0, slash)) && is_valid_name(name.substr(slash + 1)),
        "{}: there is no such directory", name);
  const std::string flat =
      slash == std::string::npos ? name : fmt::format("{}--{}", name.substr(0, slash), name.substr(slash + 1));
  const fs::path cache = get_cache_directory(), repository = cache / (std::string(kPrefix) + flat);
  check(path_exists(repository / "refs/main"), "{} is neither a directory nor in the Hugging Face cache, {}{}",
        name, cache.string(), format_download_hint(name));
  std::string revision = read_file(repository / "refs/main", 1 << 10);
  revision.erase(revision.find_last_not_of(" \r\n") + 1);
  check(is_valid_name(revision), "{} does not name a revision{}", (repository / "refs/main").string(),
        format_download_hint(name));
  return repository / "snapshots" / revision;
}

}  // namespace

fs::path find_in_hub(const std::string& name, const std::string& file) {
  std::error_code ignored;
  check(!fs::is_regular_file(name, ignored), "{} is a file; pass the directory that contains {}", name, file);
  fs::path directory = fs::is_directory(name, ignored) ? fs::path(name) : find_snapshot(name);
  replay_journal(directory);
  check(path_exists(directory / file), "{} has no {}{}", directory.string(), file, download_hint(directory));
  return directory;
}

std::string download_hint(const fs::path& directory) {
  std::string name = directory.parent_path().parent_path().filename();
  if (directory.parent_path().filename() != "snapshots" || !name.starts_with(kPrefix)) return {};
  name.erase(0, kPrefix.size());
  if (const size_t dashes = name.find("--"); dashes != std::string::npos) name.erase(dashes, 1)[dashes] = '/';
  return format_download_hint(name);
}

}  // namespace cairn::nn
