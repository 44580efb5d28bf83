// The weights in a Hugging Face directory: one safetensors file, or several with an index.
#pragma once

#include "cairn/extras/train/directory_transaction.h"
#include "cairn/nn/module.h"
#include "cairn/nn/piece_file.h"

namespace cairn::nn {

/// The file that contains each tensor.
using WeightFiles = std::map<std::string, std::shared_ptr<const SafetensorsReader>>;

bool has_weights(const std::filesystem::path& directory);
/// Reads the headers alone.
WeightFiles open_weights(const std::filesystem::path& directory);

/// Throws unless the files are large enough for `layers` layers that each have `width` elements. A model's
/// norms and biases are made with it, so call this before building one to sizes from a file.
void check_model_fits_files(const WeightFiles& files, int64_t layers, int64_t width);

/// Whether two readers of `count` f64 elements give the same values, NaNs included. It allocates no tensor.
bool have_equal_elements(const ElementReader& left, const ElementReader& right, int64_t count);

/// `persistent_buffers`, except that a model without buffers may have merged adapters.
StateDict collect_persistent_buffers(const Module& model);

/// A collective that stages weights to replace the directory's. A file has more than `max_file_bytes` only if
/// one tensor has.
void stage_weights(DirectoryTransaction& transaction, const Named<ShardEntry>& entries, int64_t max_file_bytes);

}  // namespace cairn::nn
