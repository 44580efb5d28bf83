// Runs the GPU's kernels on the host.
#pragma once

#include "cairn/tensor/gpu/launch.h"

namespace cairn::sim {

/// Runs the blocks of a launch, and the threads of each phase, one at a time in an order that `seed` shuffles.
/// A result that depends on that order would be a race on a GPU. Shared memory starts poisoned. Throws if a GPU
/// would reject the launch.
void run_on_host(const gpu::Launch& launch, uint64_t seed);

}  // namespace cairn::sim
