// Traversal of an image directory in bounded memory.
#pragma once

#include "apps/gan/image.h"

namespace cairn::apps {

/// Visits the files in and below `directory` in order of their paths, except hidden ones and those that
/// `options` excludes. It follows symbolic links, and enters each directory once. A directory is listed once
/// for every `max_buffered_names` entries.
void for_each_file(const std::filesystem::path& directory, const ImageReadOptions& options,
                   const PathVisitor& visit, size_t max_buffered_names = size_t{1} << 16);

bool has_image_extension(const std::filesystem::path& path);

}  // namespace cairn::apps
