// The dtypes that the safetensors format defines, and the `DType` in which each is read without loss.
#pragma once

#include "cairn/tensor/dtype.h"
#include "cairn/tensor/shape.h"

namespace cairn {

struct StoredDType {
  std::string_view name;
  int bits;  ///< Per element in the file.
  DType dtype;
  /// Converts `count` stored elements at the start of `data` to `dtype`. Null if the bytes stay as they are.
  void (*convert_in_place)(std::byte* data, int64_t count) = nullptr;
};

/// Throws if the format does not define `name`.
const StoredDType& find_stored_dtype(std::string_view name);
/// The name under which `dtype` is written.
std::string_view get_stored_name(DType dtype);
/// Throws if the elements do not fill a whole number of bytes.
int64_t count_stored_bytes(const StoredDType& stored_dtype, const Shape& shape);

}  // namespace cairn
