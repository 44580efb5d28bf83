// Reads an image's orientation with libexif.
#pragma once

#include <string_view>

namespace cairn::apps {

/// `exif` starts at the TIFF header. Returns 1 to 8; a missing or invalid orientation gives 1, which is
/// upright.
int read_exif_orientation(std::string_view exif);

}  // namespace cairn::apps
