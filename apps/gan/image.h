// Images as bytes, and the files that store them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "cairn/extras/text/spill_buffer.h"

namespace cairn::apps {

constexpr int64_t kMaxImageFileBytes = int64_t{1} << 30;
constexpr int64_t kMaxImagePixels = int64_t{1} << 28;
constexpr int64_t kMaxImages = int64_t{1} << 24;
/// Of an IDX file's contents, and of a set once resized.
constexpr int64_t kMaxImageSetBytes = int64_t{16} << 30;

using PathVisitor = std::function<void(const std::filesystem::path&)>;

/// Square images of one size: [count, side, side, colors], with 1 or 3 colors. A large set is on disk.
struct ImageSet {
  int64_t side = 0, colors = 3;
  nn::SpillBuffer pixels;
  nn::SpillBuffer paths;           ///< Of the files that were read, each followed by a zero byte.
  int64_t skipped_file_count = 0;  ///< Files in the directory without a PNG or JPEG extension.

  int64_t image_bytes() const { return side * side * colors; }
  int64_t count() const { return pixels.size() / image_bytes(); }
  void for_each_path(const PathVisitor& visit) const;
};

struct ImageReadOptions {
  std::filesystem::path excluded_directory{};
  std::string_view marker_name{};           ///< Subdirectories that contain a file of this name are excluded.
  std::filesystem::path spill_directory{};  ///< For `nn::SpillBuffer`.
  /// Threads decode images concurrently while their estimated memory fits this. A larger image is decoded
  /// alone.
  int64_t max_decode_bytes = int64_t{32} << 20;
};

// Both readers crop each image to its central square and resize that to `side`. Transparent pixels are
// composited on white. If every image is grey, the set has one channel.

/// Reads the PNG and JPEG files in and below `directory`, in order of their paths, and applies their EXIF
/// orientation. Hidden files are skipped. The error for unreadable files names them.
ImageSet read_image_directory(const std::filesystem::path& directory, int64_t side,
                              const ImageReadOptions& options = {});
/// Reads an IDX file of bytes, gzipped or not: [count, height, width], or with a last axis of 1 to 4 channels.
ImageSet read_idx(const std::filesystem::path& path, int64_t side, const ImageReadOptions& options = {});

/// A PNG file's contents. `pixels` is [height, width, colors].
std::string encode_png(const std::vector<uint8_t>& pixels, int64_t height, int64_t width, int64_t colors);

}  // namespace cairn::apps
