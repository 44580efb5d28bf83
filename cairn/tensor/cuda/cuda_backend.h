#pragma once

#include "cairn/tensor/detail/backend.h"

namespace cairn::cuda {

/// The back end of a GPU, or null if there is none with that index. Throws if there is no usable driver or no
/// GPU.
Backend* find_backend(int index);
/// At least one, or it throws likewise.
int device_count();
/// The bytes that no process has allocated on the GPU of `gpu`, which `find_backend` returned.
int64_t read_free_memory(Backend& gpu);

}  // namespace cairn::cuda
