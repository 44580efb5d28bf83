#include "apps/gan/image.h"

#include <fcntl.h>
#include <malloc.h>
#include <stb_image.h>
#include <stb_image_write.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "apps/gan/exif.h"
#include "apps/gan/image_directory.h"
#include "apps/gan/resizer.h"
#include "cairn/tensor/device.h"
#include "cairn/tensor/error.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/json.h"
#include "cairn/tensor/memory.h"

namespace cairn::apps {
namespace {

namespace fs = std::filesystem;

// Sets

void check_pixels(int64_t height, int64_t width) {
  check(height > 0 && width > 0 && height <= kMaxImagePixels / width,
        "an image of {} x {} pixels is empty, or past the limit of {} million", width, height,
        kMaxImagePixels / 1000000);
}

void check_count(int64_t count, const ImageSet& set) {
  check(count <= kMaxImages, "there are more than {} images, which is the limit", kMaxImages);
  check(count * set.image_bytes() <= kMaxImageSetBytes,
        "{} images of side {} would take more than the limit of {}; lower --size", count, set.side,
        format_bytes(kMaxImageSetBytes));
}

ImageSet make_image_set(int64_t side, const ImageReadOptions& options) {
  return {.side = side,
          .pixels = nn::SpillBuffer(options.spill_directory),
          .paths = nn::SpillBuffer(options.spill_directory)};
}

void drop_unused_colors(ImageSet& set, const ImageReadOptions& options) {
  constexpr int64_t kChunkBytes = 3 << 14;
  nn::SpillBuffer grey_pixels(options.spill_directory);
  for (int64_t offset = 0; offset < set.pixels.size(); offset += kChunkBytes) {
    std::string bytes = set.pixels.read_string(offset, kChunkBytes);
    for (size_t i = 0; i < bytes.size(); i += 3) {
      if (bytes[i] != bytes[i + 1] || bytes[i] != bytes[i + 2]) return;
      bytes[i / 3] = bytes[i];
    }
    grey_pixels.append(bytes.data(), std::ssize(bytes) / 3);
  }
  set.pixels = std::move(grey_pixels);
  set.colors = 1;
}

// PNG and JPEG

/// Big-endian; 0 past the end.
int64_t read_big_endian(std::string_view bytes, size_t at, size_t length) {
  if (at + length > bytes.size()) return 0;
  int64_t value = 0;
  for (size_t i = 0; i < length; ++i) value = value << 8 | static_cast<uint8_t>(bytes[at + i]);
  return value;
}

/// A JPEG's EXIF data is in one of the segments before the pixels. This also checks for the end-of-image
/// marker, since newer versions of stb fill in the pixels of a truncated file.
std::string_view find_jpeg_exif(std::string_view file) {
  constexpr int64_t kStartOfScan = 0xFFDA, kApp1 = 0xFFE1;
  constexpr std::string_view kExif("Exif\0\0", 6), kEnd = "\xFF\xD9";
  std::string_view exif;
  if (!file.starts_with('\xFF')) return exif;  // No JPEG, which stb reports.
  size_t at = 2;
  while (at + 4 < file.size() && read_big_endian(file, at, 2) != kStartOfScan) {
    if (exif.empty() && read_big_endian(file, at, 2) == kApp1 && file.substr(at + 4).starts_with(kExif))
      exif = file.substr(at + 4 + kExif.size());
    const bool is_padding = file[at] != '\xFF' || file[at + 1] == '\xFF';
    at += is_padding ? 1 : 2 + read_big_endian(file, at + 2, 2);
  }
  check(file.find(kEnd, at) != file.npos, "not a readable PNG or JPEG (it is truncated)");
  return exif;
}

/// On the way, it checks the chunks' lengths, and the checksums of those that make the image. stb trusts
/// both.
std::string_view find_png_exif(std::string_view file) {
  std::string_view exif;
  for (size_t at = 8, length = 0; at + 8 <= file.size(); at += 12 + length) {
    length = read_big_endian(file, at, 4);
    const std::string_view body = file.substr(at + 4, 4 + length), type = body.substr(0, 4);
    if (type == "IEND") break;
    check(at + 12 + length <= file.size(), "it is truncated: the chunk at byte {} ends past the file", at);
    if (type == "eXIf") exif = body.substr(4);
    if (type != "IHDR" && type != "PLTE" && type != "IDAT") continue;
    const uLong sum = crc32_z(0, reinterpret_cast<const Bytef*>(body.data()), body.size());
    check(static_cast<int64_t>(sum) == read_big_endian(file, at + 8 + length, 4),
          "it is damaged: the checksum of its {} chunk is wrong", type);
  }
  return exif;
}

/// Bounds the total memory of the images that threads decode at once.
class DecodeLimiter {
 public:
  /// Waits until `bytes` fit, or until no other image is being decoded.
  class Reservation {
   public:
    Reservation(DecodeLimiter& limiter, int64_t bytes) : limiter_(limiter), bytes_(bytes) {
      std::unique_lock lock(limiter_.mutex_);
      limiter_.released_.wait(lock, [&] {
        return limiter_.used_bytes_ == 0 || limiter_.used_bytes_ + bytes_ <= limiter_.max_bytes_;
      });
      limiter_.used_bytes_ += bytes_;
    }
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation() {
      const std::lock_guard lock(limiter_.mutex_);
      limiter_.used_bytes_ -= bytes_;
      limiter_.released_.notify_all();
    }

   private:
    DecodeLimiter& limiter_;
    int64_t bytes_;
  };

  explicit DecodeLimiter(int64_t max_bytes) : max_bytes_(max_bytes) {}

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  int64_t max_bytes_, used_bytes_ = 0;
};

void read_image(const fs::path& path, int64_t side, uint8_t* output, DecodeLimiter& limiter) {
  check(File(path, O_RDONLY | O_NONBLOCK).is_regular(), "{}: not a regular file", path.string());
  const std::string file = read_file(path, kMaxImageFileBytes);
  in_context(path.string(), [&] {
    const auto* bytes = reinterpret_cast<const stbi_uc*>(file.data());
    const auto length = static_cast<int>(file.size());
    int width = 0, height = 0, channels = 0;
    const bool is_png = file.starts_with("\x89PNG");
    if (stbi_info_from_memory(bytes, length, &width, &height, &channels) != 0) {
      check_pixels(height, width);
      // stb allocates the size that the header declares. At best, a PNG has 1 bit a pixel and deflates 1032 to
      // 1, and a JPEG has 1 bit for a block of 8 x 8.
      check(int64_t{height} * width <= length * int64_t{is_png ? 8 * 1032 : 8 * 64},
            "it is truncated: {} bytes cannot encode {} x {} pixels", length, width, height);
    }
    // stb holds the file's data, the decoded planes and the interleaved result at once.
    const DecodeLimiter::Reservation reservation(limiter, 2 * int64_t{length} + int64_t{8} * height * width);
    const int orientation = read_exif_orientation(is_png ? find_png_exif(file) : find_jpeg_exif(file));
    // Without an alpha channel, a PNG's one transparent colour would be lost.
    const int requested_channels = is_png ? 4 : 3;
    const std::unique_ptr<stbi_uc, void (*)(void*)> pixels(
        stbi_load_from_memory(bytes, length, &width, &height, &channels, requested_channels), stbi_image_free);
    if (!pixels)
      fail("not a readable PNG or JPEG ({})",
           stbi_failure_reason() != nullptr ? stbi_failure_reason() : "damaged");
    Resizer(height, width, side).apply({pixels.get(), height, width, requested_channels}, output, orientation);
  });
}

/// Decodes files on several threads, a batch at a time, and appends them to a set in order.
class BatchDecoder {
 public:
  BatchDecoder(ImageSet& set, const ImageReadOptions& options)
      : set_(set), limiter_(options.max_decode_bytes) {}

  void add(const fs::path& path) {
    constexpr int64_t kMaxBatchBytes = 4 << 20, kMaxBatchSize = 1024;
    paths_.push_back(path);
    if (std::ssize(paths_) >= std::min(kMaxBatchBytes / set_.image_bytes() + 1, kMaxBatchSize)) flush();
  }

  /// Throws if any file was unreadable.
  void finish() {
    flush();
    if (error_count_ == 1) fail("{}; repair or remove it", errors_[0]);
    std::string list;
    for (const std::string& error : errors_) list += "\n  " + error;
    check(error_count_ == 0, "{} images cannot be read; repair or remove them:{}{}", error_count_, list,
          error_count_ > kMaxListedErrors ? "\n  ..." : "");
  }

 private:
  static constexpr int64_t kMaxListedErrors = 20;
  static constexpr int kMaxThreadCount = 8;

  void flush() {
    std::vector<uint8_t> pixels(paths_.size() * set_.image_bytes());
    std::vector<std::string> errors(paths_.size());
    std::atomic<size_t> next_index = 0;
    const auto decode_images = [&] {
      for (size_t i = next_index++; i < paths_.size(); i = next_index++) {
        try {
          read_image(paths_[i], set_.side, &pixels[i * set_.image_bytes()], limiter_);
        } catch (const std::exception& error) {
          errors[i] = error.what();
        }
      }
    };
    {
      std::vector<std::jthread> threads(std::min(num_threads(), kMaxThreadCount) - 1);
      for (std::jthread& thread : threads) thread = std::jthread(decode_images);
      decode_images();
    }
#ifdef __GLIBC__
    malloc_trim(0);  // Each thread's arena would retain the memory of its largest image.
#endif
    for (std::string& error : errors) {
      if (!error.empty() && ++error_count_ <= kMaxListedErrors) errors_.push_back(std::move(error));
    }
    if (error_count_ == 0) set_.pixels.append(pixels.data(), std::ssize(pixels));
    paths_.clear();
  }

  ImageSet& set_;
  DecodeLimiter limiter_;
  std::vector<fs::path> paths_;
  std::vector<std::string> errors_;
  int64_t error_count_ = 0;
};

// IDX

/// Reads a file as it is or, if it is gzipped, what it contains.
class Inflater {
 public:
  explicit Inflater(const fs::path& path) : file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) fail_io(path, "open");
  }

  /// Returns fewer bytes only at the end.
  std::string read(int64_t count) {
    constexpr int64_t kBlock = 1 << 16;  // Allocated incrementally, since `count` may be from a wrong header.
    std::string bytes;
    for (int read_count = 1; read_count > 0 && std::ssize(bytes) < count;) {
      const int64_t done = std::ssize(bytes), block_bytes = std::min(count - done, kBlock);
      bytes.resize(done + block_bytes);
      read_count = gzread(file_.get(), &bytes[done], static_cast<unsigned>(block_bytes));
      int status = Z_OK;
      const std::string_view message = gzerror(file_.get(), &status);  // "path: reason"
      if (status != Z_OK) fail("it is damaged or truncated:{}", message.substr(message.rfind(':') + 1));
      bytes.resize(done + read_count);
    }
    return bytes;
  }

 private:
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

/// Count, height, width and channels.
std::array<int64_t, 4> read_idx_header(Inflater& file) {
  constexpr int64_t kUnsignedByte = 8;
  const std::string magic = file.read(4);
  check(magic.size() == 4 && read_big_endian(magic, 0, 2) == 0,
        "this is neither an IDX file nor a directory; for PNG or JPEG files, name their directory");
  const int64_t type = read_big_endian(magic, 2, 1), axes = read_big_endian(magic, 3, 1);
  check(type == kUnsignedByte, "its elements are of IDX type {:#04x}, and images must be unsigned bytes", type);
  check(axes == 3 || axes == 4, "images need 3 or 4 axes, and it has {}{}", axes,
        axes == 1 ? "; is it the file of labels?" : "");
  const std::string sizes = file.read(4 * axes);
  check(std::ssize(sizes) == 4 * axes, "it is truncated in its header");
  return {read_big_endian(sizes, 0, 4), read_big_endian(sizes, 4, 4), read_big_endian(sizes, 8, 4),
          axes == 4 ? read_big_endian(sizes, 12, 4) : 1};
}

}  // namespace

void ImageSet::for_each_path(const PathVisitor& visit) const {
  std::string path;
  paths.for_each_chunk([&](std::string_view chunk) {
    for (const char byte : chunk) byte == '\0' ? visit(std::exchange(path, {})) : path.push_back(byte);
  });
}

ImageSet read_image_directory(const fs::path& directory, int64_t side, const ImageReadOptions& options) {
  ImageSet set = make_image_set(side, options);
  int64_t file_count = 0;
  for_each_file(directory, options, [&](const fs::path& path) {
    if (has_image_extension(path)) {
      check_count(++file_count, set);
      set.paths.append(path.string() + '\0');
    } else {
      ++set.skipped_file_count;
    }
  });
  check(file_count > 0, "{} has no PNG or JPEG files; for an IDX file, name the file itself",
        directory.string());

  BatchDecoder decoder(set, options);
  set.for_each_path([&](const fs::path& path) { decoder.add(path); });
  decoder.finish();
  drop_unused_colors(set, options);
  return set;
}

ImageSet read_idx(const fs::path& path, int64_t side, const ImageReadOptions& options) {
  Inflater file(path);
  return in_context(path.string(), [&] {
    ImageSet set = make_image_set(side, options);
    set.paths.append(path.string() + '\0');
    const auto [count, height, width, channels] = read_idx_header(file);
    check(count > 0, "it contains no images");
    check(1 <= channels && channels <= 4, "its last axis must be 1 to 4 channels, not {}", channels);
    check_pixels(height, width);
    check_count(count, set);
    const int64_t length = height * width * channels;
    check(count * length <= kMaxImageSetBytes, "it contains {}, and the limit is {}",
          format_bytes(count * length), format_bytes(kMaxImageSetBytes));

    const Resizer resizer(height, width, side);
    std::vector<uint8_t> image(set.image_bytes());
    for (int64_t i = 0; i < count; ++i) {
      const std::string pixels = file.read(length);
      check(std::ssize(pixels) == length, "it is truncated after {} of its {} images", i, count);
      resizer.apply({reinterpret_cast<const uint8_t*>(pixels.data()), height, width, channels}, image.data());
      set.pixels.append(image.data(), std::ssize(image));
    }
    // This also makes zlib compare its checksum.
    check(file.read(1).empty(), "it has data after the {} images that its header declares", count);
    drop_unused_colors(set, options);
    return set;
  });
}

std::string encode_png(const std::vector<uint8_t>& pixels, int64_t height, int64_t width, int64_t colors) {
  std::string file;
  const auto append = [](void* to, void* data, int size) {
    static_cast<std::string*>(to)->append(static_cast<char*>(data), size);
  };
  check(stbi_write_png_to_func(append, &file, static_cast<int>(width), static_cast<int>(height),
                               static_cast<int>(colors), pixels.data(), 0) != 0,
        "cannot encode an image of {} x {} pixels", width, height);
  return file;
}

}  // namespace cairn::apps
