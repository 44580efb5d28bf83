#include "cairn/tensor/safetensors.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <utility>

#include "cairn/tensor/cpu/convert.h"   // Back end: elements are converted on the host.
#include "cairn/tensor/cpu/parallel.h"  // Back end: the host's threads read a file for any device.
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/detail/stored_dtype.h"
#include "cairn/tensor/io/hash.h"
#include "cairn/tensor/io/json.h"

namespace cairn {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using Entry = SafetensorsReader::Entry;

constexpr int64_t kLengthBytes = 8;
constexpr const char* kMetadataKey = "__metadata__";

Entry parse_entry(const Json& description, int64_t data_start, int64_t data_size) {
  const StoredDType& stored_dtype = find_stored_dtype(json_get<std::string>(description, "dtype"));
  Entry entry;
  entry.dtype = stored_dtype.dtype;
  entry.stored_dtype = stored_dtype.name;
  for (const Json& size : json_array(description, "shape"))
    entry.shape.push_back(json_as<int64_t>(size, "shape"));
  check_shape("invalid", entry.shape);
  entry.bytes = count_stored_bytes(stored_dtype, entry.shape);

  const Json& offsets = json_array(description, "data_offsets");
  check(offsets.size() == 2, "'data_offsets' must contain 2 numbers, not {}", offsets.size());
  const auto begin = json_as<int64_t>(offsets[0], "data_offsets");
  const auto end = json_as<int64_t>(offsets[1], "data_offsets");
  check(0 <= begin && begin <= end && end - begin == entry.bytes,
        "{} {} takes {} bytes, but its offsets are {} and {}", entry.stored_dtype, entry.shape, entry.bytes,
        begin, end);
  check(end <= data_size, "it ends at byte {} of the data, but the file is truncated after {}", end, data_size);
  entry.offset = data_start + begin;
  if (stored_dtype.name == "C64") entry.shape.push_back(2);  // The real and the imaginary part.
  if (stored_dtype.bits % 8 != 0) entry.shape = {entry.bytes};
  return entry;
}

void check_tiling(const std::map<std::string, Entry>& entries, int64_t position, int64_t file_size) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> extents;
  extents.reserve(entries.size());
  for (const auto& [name, entry] : entries) extents.emplace_back(entry.offset, entry.bytes, name);
  std::sort(extents.begin(), extents.end());
  for (const auto& [offset, bytes, name] : extents) {
    check(offset >= position, "tensor '{:.200}' overlaps another", name);
    check(offset == position, "{} bytes before tensor '{:.200}' belong to no tensor", offset - position, name);
    position += bytes;
  }
  check(position == file_size, "the last {} bytes belong to no tensor", file_size - position);
}

/// Throws unless the entry exists and has the elements [first, first + count).
const Entry& find_entry(const File& file, const std::map<std::string, Entry>& entries, const std::string& name,
                        int64_t first = 0, int64_t count = 0) {
  const auto found = entries.find(name);
  if (found == entries.end()) fail("{}: there is no tensor '{}'", file.path().string(), name);
  const Shape& shape = found->second.shape;
  if (first < 0 || count < 0 || count > shape.product() - first)
    fail("{}: '{}' of shape {} has no {} elements from {} on", file.path().string(), name, shape, count, first);
  return found->second;
}

}  // namespace

std::string safetensors_header(std::map<std::string, Entry>& entries, const Metadata& metadata) {
  check(!entries.contains(kMetadataKey), "a tensor cannot be called {}", kMetadataKey);
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  int64_t offset = 0;
  // Widest elements first, so that every array is aligned for readers that map the file.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (auto& [name, entry] : entries) {
      if (size_of(entry.dtype) != width) continue;
      entry.bytes = entry.shape.product() * width;
      entry.offset = std::exchange(offset, offset + entry.bytes);
      header[name] = {{"dtype", get_stored_name(entry.dtype)},
                      {"shape", std::vector<int64_t>(entry.shape.begin(), entry.shape.end())},
                      {"data_offsets", {entry.offset, offset}}};
    }
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    fail("a tensor's name or the metadata is not UTF-8");
  }
  text.append(-text.size() % kLengthBytes, ' ');
  parse_json(text);  // Never write what could not be read back.
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (auto& item : entries) item.second.offset += std::ssize(text);
  return text;
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path& path)
    : file_(std::make_shared<const File>(path, O_RDONLY | O_NONBLOCK)),
      file_size_(file_->size()),
      modification_time_(file_->get_modification_time()) {
  check(file_->is_regular(), "{}: cannot read: it is not a regular file", path.string());
  const int64_t size = file_size_;
  check(size >= kLengthBytes, "{}: not a safetensors file: it has only {} bytes", path.string(), size);
  uint64_t length = 0;
  file_->read_at(0, &length, kLengthBytes);
  check(length <= uint64_t{kMaxJsonBytes},
        "{}: not a safetensors file: its header would take {} bytes, and the limit is {}", path.string(),
        length, kMaxJsonBytes);
  check(static_cast<int64_t>(length) <= size - kLengthBytes,
        "{}: the file is truncated: it has {} bytes, and its header alone takes {}", path.string(), size,
        length);
  std::string text(length, '\0');
  file_->read_at(kLengthBytes, text.data(), std::ssize(text));
  in_context(path.string(), [&] { parse_header(text, size); });
}

void SafetensorsReader::parse_header(std::string_view text, int64_t file_size) {
  const Json header = in_context("header", [&] { return parse_json(text); });
  check(header.is_object(), "the header must be a JSON object, not {}", header.type_name());
  const int64_t start = kLengthBytes + std::ssize(text);
  for (const auto& item : header.items()) {
    if (item.key() != kMetadataKey) {
      entries_[item.key()] = in_context(fmt::format("tensor '{:.200}'", item.key()),
                                        [&] { return parse_entry(item.value(), start, file_size - start); });
    } else if (!item.value().is_null()) {
      for (const auto& pair : json_object(header, kMetadataKey).items()) {
        metadata_[pair.key()] = json_as<std::string>(pair.value(), "__metadata__." + pair.key());
      }
    }
  }
  check_tiling(entries_, start, file_size);
}

const std::filesystem::path& SafetensorsReader::path() const { return file_->path(); }

const Entry& SafetensorsReader::entry(const std::string& name) const {
  return find_entry(*file_, entries_, name);
}

Array SafetensorsReader::read(const std::string& name, Device device, MemoryCategory category) const {
  const Entry& stored = entry(name);
  Array array = Array::empty(stored.shape, stored.dtype, {}, category);
  read_elements(name, 0, array.numel(), array.bytes());
  if (stored.dtype == DType::boolean) {  // Kernels rely on a bool being 0 or 1.
    std::transform(array.bytes(), array.bytes() + stored.bytes, array.bytes(),
                   [](std::byte value) { return static_cast<std::byte>(value != std::byte{0}); });
  }
  array = array.to(device);
  array.storage()->set_category(category);
  return array;
}

void SafetensorsReader::check_unmodified() const {
  if (file_->get_modification_time() == modification_time_ && file_->size() == file_size_) return;
  fail(
      "{}: the file was modified in place while it was in use; write a new file and rename it over the old one",
      path().string());
}

void SafetensorsReader::read_elements(const std::string& name, int64_t first, int64_t count, std::byte* to,
                                      std::optional<DType> dtype) const {
  constexpr int64_t kChunkLength = int64_t{1} << 15;  // A chunk stays in cache until it is converted.
  const Entry& stored = find_entry(*file_, entries_, name, first, count);
  if (count == 0) return;
  const DType target = dtype.value_or(stored.dtype);
  const int64_t width = stored.bytes / stored.shape.product();
  const auto widen = find_stored_dtype(stored.stored_dtype).convert_in_place;
  const auto read_range = [&](int64_t begin, int64_t length, std::byte* destination) {
    file_->read_at(stored.offset + (first + begin) * width, destination, length * width);
    if (widen != nullptr) widen(destination, length);
  };
  // From the page cache, a read is a copy, which one thread cannot make at the speed of memory.
  const int workers =
      std::this_thread::get_id() == opening_thread_ ? cpu::choose_worker_count(count * width / 8, 1) : 1;
  check_unmodified();
  cpu::parallel_for(workers, count, [&](int64_t begin, int64_t end, int /*worker*/) {
    if (target == stored.dtype) return read_range(begin, end - begin, to + begin * size_of(target));
    std::vector<std::byte> chunk(std::min(kChunkLength, end - begin) * size_of(stored.dtype));
    for (; begin < end; begin += kChunkLength) {
      const int64_t length = std::min(kChunkLength, end - begin);
      read_range(begin, length, chunk.data());
      cpu::converter(stored.dtype, target)(chunk.data(), 1, to + begin * size_of(target), 1, length);
    }
  });
  check_unmodified();  // A write updates the modification time before the contents.
}

uint64_t SafetensorsReader::hash_tensor(const std::string& name) const {
  const Entry& stored = entry(name);
  check_unmodified();
  const std::string digests =
      hash_blocks(*file_, stored.offset, stored.bytes, std::this_thread::get_id() == opening_thread_);
  check_unmodified();
  return hash_bytes(fmt::format("{}{}", stored.stored_dtype, stored.shape) + digests);
}

NamedArrays read_safetensors(const std::filesystem::path& path, Device device) {
  const SafetensorsReader reader(path);
  NamedArrays arrays;
  for (const auto& item : reader.entries()) arrays[item.first] = reader.read(item.first, device);
  return arrays;
}

// The file is created at its full size. Other processes open it only to write, and never extend it, which keeps
// an NFS client from writing back a page that contains another client's bytes.
SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, Entries entries,
                                     const Metadata& metadata, const std::string& shared_suffix)
    : entries_(std::move(entries)), is_shared_(!shared_suffix.empty()) {
  const std::string header = in_context(path.string(), [&] { return safetensors_header(entries_, metadata); });
  if (is_shared_) {
    opened_file_ = in_context("all ranks must share the directory",
                              [&] { return std::make_unique<File>(path.string() + shared_suffix, O_WRONLY); });
    return;
  }
  int64_t file_size = std::ssize(header);
  for (const auto& [name, entry] : entries_) {
    file_size += entry.bytes;
    unwritten_counts_[name] = entry.shape.product();
  }
  created_file_ = std::make_unique<AtomicFile>(path);
  if (ftruncate(created_file_->file().descriptor(), file_size) != 0) fail_io(path, "write");
  created_file_->write(header);
}

SafetensorsWriter::~SafetensorsWriter() = default;

void SafetensorsWriter::write_elements(const std::string& name, int64_t first, const Array& tile) {
  check(created_file_ || opened_file_, "write_elements: the file is already committed");
  File& file = opened_file_ ? *opened_file_ : created_file_->file();
  const Entry& entry = find_entry(file, entries_, name, first, tile.numel());
  if (tile.numel() == 0) return;
  const Array host = tile.to(Device{}).to(entry.dtype).contiguous();
  file.write_at(entry.offset + first * size_of(entry.dtype), host.bytes(), host.nbytes());
  unwritten_counts_[name] -= tile.numel();
}

std::string SafetensorsWriter::share() {
  check(created_file_ != nullptr, "share: the file is already committed, or another writer created it");
  is_shared_ = true;
  created_file_->file().sync();
  return created_file_->partial().string().substr(created_file_->file().path().string().size());
}

void SafetensorsWriter::commit() {
  check(created_file_ || opened_file_, "commit: the file is already committed");
  for (const auto& [name, count] : unwritten_counts_)
    check(is_shared_ || count <= 0, "commit: {} elements of tensor '{}' were not written", count, name);
  opened_file_ ? std::exchange(opened_file_, {})->sync() : std::exchange(created_file_, {})->commit();
}

void write_safetensors(const std::filesystem::path& path, const NamedArrays& arrays, const Metadata& metadata) {
  SafetensorsWriter::Entries entries;
  for (const auto& [name, array] : arrays) {
    check(array.defined(), "{}: tensor '{}' is undefined", path.string(), name);
    entries[name] = {array.dtype(), array.shape()};
  }
  SafetensorsWriter writer(path, std::move(entries), metadata);
  for (const auto& [name, array] : arrays) writer.write_elements(name, 0, array);
  writer.commit();
}

}  // namespace cairn
