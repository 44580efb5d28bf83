#include "cairn/tensor/io/hash.h"

#include <fcntl.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstring>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/cpu/parallel.h"  // Back end: the host's threads hash files and host copies.
#include "cairn/tensor/file.h"

namespace cairn {
namespace {

/// `get_block(offset, size, buffer)` returns those bytes of the input. It may store them in `buffer`.
std::string hash_in_blocks(int64_t byte_count, bool is_parallel, const auto& get_block) {
  const int64_t block_count = ceil_div(byte_count, kHashBlockBytes);
  std::string digests(block_count * sizeof(uint64_t), '\0');
  const int worker_count = is_parallel ? cpu::choose_worker_count(block_count, kHashBlockBytes) : 1;
  cpu::parallel_for(worker_count, block_count, [&](int64_t begin, int64_t end, int /*worker*/) {
    std::string buffer;
    for (int64_t block = begin; block < end; ++block) {
      const int64_t offset = block * kHashBlockBytes;
      const uint64_t digest =
          hash_bytes(get_block(offset, std::min(kHashBlockBytes, byte_count - offset), buffer));
      std::memcpy(digests.data() + block * sizeof(digest), &digest, sizeof(digest));
    }
  });
  return digests;
}

}  // namespace

uint64_t hash_bytes(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

std::string hash_blocks(const File& file, int64_t offset, int64_t byte_count, bool is_parallel) {
  return hash_in_blocks(byte_count, is_parallel, [&](int64_t block_offset, int64_t size, std::string& buffer) {
    buffer.resize(size);
    file.read_at(offset + block_offset, buffer.data(), size);
    return std::string_view(buffer);
  });
}

uint64_t hash_file(const std::filesystem::path& path) {
  const File file(path, O_RDONLY | O_NONBLOCK);
  check(file.is_regular(), "{}: cannot compute a checksum: it is not a regular file", path.string());
  return hash_bytes(hash_blocks(file, 0, file.size()));
}

uint64_t hash_array(const Array& array) {
  check(array.defined(), "hash_array: the array is undefined");
  const Array host = array.to(Device{}).contiguous();
  const std::string digests = hash_in_blocks(
      host.nbytes(), /*is_parallel=*/true, [&](int64_t offset, int64_t size, std::string& /*buffer*/) {
        return std::string_view(reinterpret_cast<const char*>(host.bytes()) + offset, size);
      });
  return hash_bytes(fmt::format("{}{}", host.dtype(), host.shape()) + digests);
}

std::string format_hash(uint64_t hash) { return fmt::format("{:016x}", hash); }

}  // namespace cairn
