#include "apps/gan/exif.h"

#include <libexif/exif-data.h>

#include <memory>
#include <new>
#include <string>

namespace cairn::apps {
namespace {

constexpr size_t kTiffHeaderBytes = 8, kDirectoryOffsetIndex = 4;
constexpr size_t kMaxSegmentBytes = 1 << 16;

/// Converts `exif` to the contents of a JPEG APP1 segment, which libexif parses. It reads only 64 KiB, and a
/// PNG's data may be longer, so the first directory is moved to directly after the header. That invalidates the
/// offsets in the directory's entries, but the orientation is stored inline.
std::string make_app1_segment(std::string_view exif) {
  std::string header(exif.substr(0, kTiffHeaderBytes));
  const ExifByteOrder order = header.starts_with("MM") ? EXIF_BYTE_ORDER_MOTOROLA : EXIF_BYTE_ORDER_INTEL;
  auto* offset_field = reinterpret_cast<unsigned char*>(&header[kDirectoryOffsetIndex]);
  const size_t directory_offset = exif_get_long(offset_field, order);
  if (directory_offset >= exif.size()) return {};
  exif_set_long(offset_field, order, kTiffHeaderBytes);
  return std::string("Exif\0\0", 6).append(header).append(exif.substr(directory_offset, kMaxSegmentBytes));
}

}  // namespace

int read_exif_orientation(std::string_view exif) {
  constexpr int kUpright = 1, kMaxOrientation = 8;
  if (exif.size() < kTiffHeaderBytes) return kUpright;
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
  if (!data) throw std::bad_alloc();
  // With this option, libexif would add and convert entries.
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  const std::string segment = make_app1_segment(exif);
  exif_data_load_data(data.get(), reinterpret_cast<const unsigned char*>(segment.data()),
                      static_cast<unsigned>(segment.size()));

  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->components != 1) return kUpright;
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  ExifLong orientation = kUpright;
  if (entry->format == EXIF_FORMAT_SHORT) orientation = exif_get_short(entry->data, order);
  if (entry->format == EXIF_FORMAT_LONG) orientation = exif_get_long(entry->data, order);
  return kUpright <= orientation && orientation <= kMaxOrientation ? static_cast<int>(orientation) : kUpright;
}

}  // namespace cairn::apps
