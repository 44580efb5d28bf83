// Host memory that an accelerator copies to and from beside its computation.
#pragma once

#include "cairn/tensor/array.h"

namespace cairn {

/// A CPU array in memory that `device` reaches at full speed. No allocator counts it, and any thread may free
/// it.
Array pinned_array(const Shape& shape, DType dtype, Device device);

/// Queues a copy between a contiguous array on an accelerator and a pinned one, in either direction, on the
/// copy stream and after the work now on the compute stream. Both arrays must stay until the returned event is
/// done.
std::shared_ptr<const Event> start_copy(const Array& from, const Array& to);

}  // namespace cairn
