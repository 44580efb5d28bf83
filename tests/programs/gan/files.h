// Writes the image files that the tests read.
#pragma once

#include <zlib.h>

#include <string>
#include <vector>

#include "apps/gan/image.h"

namespace cairn::test {

using Bytes = std::vector<uint8_t>;

inline std::string to_byte_string(const Bytes& bytes) { return {bytes.begin(), bytes.end()}; }

inline Bytes read_pixels(const apps::ImageSet& set) {
  Bytes pixels(set.pixels.size());
  set.pixels.read_at(0, pixels.data(), set.pixels.size());
  return pixels;
}

inline std::string big_endian(uint64_t value, int length = 4) {
  std::string bytes;
  while (length-- > 0) bytes += static_cast<char>(value >> (8 * length));
  return bytes;
}

inline std::string idx_file(const std::vector<uint64_t>& shape, const std::string& elements, int type = 8) {
  std::string file = big_endian(type << 8 | shape.size());
  for (const uint64_t size : shape) file += big_endian(size);
  return file + elements;
}

inline void write_gzipped(const std::string& path, const std::string& contents) {
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, contents.data(), static_cast<unsigned>(contents.size()));
  gzclose(file);
}

}  // namespace cairn::test
