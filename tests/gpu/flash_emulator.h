// Runs the fused attention kernels on the host, on the CPU's memory.
#pragma once

#include <vector>

#include "cairn/tensor/gpu/flash/calls.h"

namespace cairn::test {

/// Runs each GPU thread as a host thread. Plain loops replace the tensor cores, and shared memory starts as
/// NaNs.
class FlashEmulator final : public gpu::flash::Launcher {
 public:
  bool supports(int /*head_width*/) override { return true; }
  void launch(gpu::flash::Pass pass, const gpu::flash::Params& params) override;

  int64_t score_count = 0;  ///< The elements of all products of a retained tile and a streamed tile.
};

}  // namespace cairn::test
