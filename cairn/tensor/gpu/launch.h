// What passes between `GpuBackend` and whatever runs its kernels. It needs no CUDA header.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cairn/tensor/kernel_types.h"

namespace cairn::gpu {

/// CUDA's limit on the size of a kernel's parameters.
inline constexpr size_t kMaxParameterBytes = 4096;

/// One kernel on a one-dimensional grid, which is never empty.
struct Launch {
  int kernel;  ///< Its position in `Kernels`, of kernels.h.
  int blocks;
  int threads;
  const void* parameters;  ///< The kernel's struct, which is valid only during the call.
  size_t bytes;
};

// These return a `cudaError_t`, and concern the current device. Only a build with CUDA defines them.

/// Queues a kernel on a `cudaStream_t`. If `early`, it is set up while the kernel before it ends, and waits for
/// that one itself.
int launch_on_cuda(const Launch& launch, void* stream, bool early);
/// Whether the kernels were compiled with the wait that `early` needs.
int supports_early_launch(bool* is_supported);

/// Where an index is used: what its error message needs besides the index itself.
struct FaultSite {
  static constexpr int kTarget = -1;

  char op[40];
  int axis;  ///< `kTarget` for a class among `shape[0]`.
  int rank;
  int64_t shape[kMaxRank];
};

/// The first index out of range that a kernel has met. It starts as zeros.
struct Fault {
  enum State : int { clear, claimed, written };

  int state;
  int64_t index;
  FaultSite site;
};

}  // namespace cairn::gpu
