// The safetensors file format: a JSON header, then the raw elements of each array.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "cairn/tensor/array.h"

namespace cairn {

class AtomicFile;
class File;

using NamedArrays = std::map<std::string, Array>;
using Metadata = std::map<std::string, std::string>;

/// Replaces the file atomically and durably. Names and metadata must be UTF-8. The arrays may have any strides
/// and devices; at most one is copied at a time.
void write_safetensors(const std::filesystem::path& path, const NamedArrays& arrays,
                       const Metadata& metadata = {});
NamedArrays read_safetensors(const std::filesystem::path& path, Device device = {});

/// Reads a file's header at once, and its arrays one at a time. The file stays open, so replacing or deleting
/// it by name does not affect the reader. Once it is modified in place, every read throws.
///
/// Any thread may read. Only the one that opened the file uses the CPU's thread pool.
class SafetensorsReader {
 public:
  struct Entry {
    DType dtype = DType::f32;  ///< As it is read. docs/formats.md lists how other stored dtypes are converted.
    Shape shape;
    int64_t offset = 0;               ///< From the start of the file.
    int64_t bytes = 0;                ///< In the file.
    std::string_view stored_dtype{};  ///< Its name in the file, such as "I8".
  };

  /// Checks the entire header, within the limits of json.h: the arrays must fill the remainder of the file
  /// exactly.
  explicit SafetensorsReader(const std::filesystem::path& path);

  const std::filesystem::path& path() const;
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  /// Throws if the file has no such array.
  const Entry& entry(const std::string& name) const;
  Array read(const std::string& name, Device device = {},
             MemoryCategory category = MemoryCategory::activations) const;
  /// Reads `count` elements, in row-major order from `first` on, as `dtype` or else the entry's. It converts as
  /// `Array::to` does, and creates no array.
  void read_elements(const std::string& name, int64_t first, int64_t count, std::byte* to,
                     std::optional<DType> dtype = {}) const;
  /// An xxHash checksum of the stored dtype, the shape and the bytes of a tensor.
  uint64_t hash_tensor(const std::string& name) const;

 private:
  void parse_header(std::string_view text, int64_t file_size);
  void check_unmodified() const;

  std::shared_ptr<const File> file_;
  int64_t file_size_, modification_time_;  // When it was opened.
  std::thread::id opening_thread_ = std::this_thread::get_id();
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

/// Writes a file whose arrays arrive in tiles, in any order, so that none has to be in memory at once.
class SafetensorsWriter {
 public:
  /// Only the dtype and the shape of each are used.
  using Entries = std::map<std::string, SafetensorsReader::Entry>;

  /// Creates a temporary file. With the result of another process's `share`, it opens that one's instead.
  SafetensorsWriter(const std::filesystem::path& path, Entries entries, const Metadata& metadata = {},
                    const std::string& shared_suffix = {});
  ~SafetensorsWriter();

  /// Stores the elements of `tile`, in row-major order from index `first` on. It may have any dtype and device.
  void write_elements(const std::string& name, int64_t first, const Array& tile);
  /// Lets other processes write to the file. They must all commit before this writer does.
  std::string share();
  /// Replaces the file atomically and durably; in another process, flushes its writes. Unless the file is
  /// shared, it is an error if an element was not written.
  void commit();

 private:
  Entries entries_;
  std::map<std::string, int64_t> unwritten_counts_;  // Ignored if the file is shared.
  bool is_shared_;
  std::unique_ptr<AtomicFile> created_file_;
  std::unique_ptr<File> opened_file_;
};

/// The start of a file that contains arrays of these dtypes and shapes. It sets each entry's offset and bytes.
std::string safetensors_header(SafetensorsWriter::Entries& entries, const Metadata& metadata = {});

}  // namespace cairn
