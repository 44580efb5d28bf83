#include "apps/gan/image_directory.h"

#include <sys/stat.h>

#include <set>

#include "cairn/tensor/error.h"

namespace cairn::apps {
namespace {

namespace fs = std::filesystem;

/// The `max_count` smallest names in `directory` that are greater than `previous_name`.
std::set<std::string> list_next_names(const fs::path& directory, const std::string& previous_name,
                                      size_t max_count) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; !error && entry != end; entry.increment(error)) {
    std::string name = entry->path().filename();
    // Hidden files include macOS's ._name.jpg, which is not an image.
    if (name.starts_with('.') || name <= previous_name) continue;
    names.insert(std::move(name));
    if (names.size() > max_count) names.erase(std::prev(names.end()));
  }
  check(!error, "{}: cannot list the directory: {}", directory.string(), error.message());
  return names;
}

}  // namespace

void for_each_file(const fs::path& directory, const ImageReadOptions& options, const PathVisitor& visit,
                   size_t max_buffered_names) {
  std::set<std::pair<dev_t, ino_t>> visited_directories;
  const auto mark_visited = [&](const fs::path& path) {
    struct stat status {};
    return stat(path.c_str(), &status) != 0 || visited_directories.emplace(status.st_dev, status.st_ino).second;
  };
  const PathVisitor traverse = [&](const fs::path& parent) {
    if (!mark_visited(parent)) return;
    for (std::string previous_name;;) {
      const std::set<std::string> names = list_next_names(parent, previous_name, max_buffered_names);
      for (const std::string& name : names) {
        const fs::path path = parent / name;
        std::error_code ignored;
        if (!fs::is_directory(path, ignored)) {
          visit(path);
        } else if (options.marker_name.empty() || !path_exists(path / options.marker_name)) {
          traverse(path);
        }
      }
      if (names.size() < max_buffered_names) return;
      previous_name = *names.rbegin();
    }
  };
  mark_visited(options.excluded_directory);
  traverse(directory);
}

bool has_image_extension(const fs::path& path) {
  static const std::set<std::string> kExtensions{".png", ".jpg", ".jpeg", ".jpe", ".jfif"};
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return kExtensions.contains(extension);
}

}  // namespace cairn::apps
