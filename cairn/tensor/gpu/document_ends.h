#pragma once

#include "cairn/tensor/detail/backend.h"

namespace cairn::gpu {

/// A copy of `spec.document_ends` for kernels on `device`. Undefined if there are no documents.
inline Array upload_document_ends(const AttentionSpec& spec, Device device) {
  if (!spec.document_ends) return {};
  return Array::from_host(spec.document_ends->data(), {std::ssize(*spec.document_ends)}, DType::i64, device);
}

}  // namespace cairn::gpu
