// 64-bit xxHash (XXH3) checksums. They detect accidental changes, and are not cryptographic.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace cairn {

class Array;
class File;

/// Large inputs are hashed in blocks of this size, so that threads and ranks can work in parallel.
inline constexpr int64_t kHashBlockBytes = int64_t{1} << 20;

/// XXH3-64 with seed 0.
uint64_t hash_bytes(std::string_view bytes);
/// `hash_bytes` of each block of a range of the file, concatenated as 8 little-endian bytes each.
std::string hash_blocks(const File& file, int64_t offset, int64_t byte_count, bool is_parallel = true);
/// `hash_bytes` of the `hash_blocks` of a regular file.
uint64_t hash_file(const std::filesystem::path& path);
/// Covers the dtype, the shape and the elements. It does not depend on the device or the strides.
uint64_t hash_array(const Array& array);

/// Sixteen hexadecimal digits.
std::string format_hash(uint64_t hash);

}  // namespace cairn
