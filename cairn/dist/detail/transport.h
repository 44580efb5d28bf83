// Moving a collective's data, once the ranks have agreed on it.
#pragma once

#include <span>

#include "cairn/dist/detail/channel.h"
#include "cairn/dist/detail/transfer.h"

namespace cairn::dist {

/// Sets `to` to the terms, combined in their order and scaled. `sums`, of their compute dtype, stores partial
/// results. One term needs none.
void combine_in_order(std::span<const Array> terms, Combine combine, double scale, const Array& sums,
                      const Array& to);

/// Gives a transfer of host memory the workspace that it needs, from `allocate(count, dtype)`.
void add_host_workspace(Transfer& transfer, int ranks, const std::function<Array(int64_t, DType)>& allocate);
/// Runs a transfer of host memory to completion.
void run_on_host(Channel& channel, Channel::Lane lane, const Transfer& transfer);

/// These queue a transfer on its device's collective stream: through host memory, or through NCCL. It has no
/// scale, converts no dtype and combines no 16-bit floats. Only a build with NCCL defines the second.
void queue_through_host(const std::shared_ptr<Channel>& channel, const Transfer& transfer);
void queue_on_nccl(Channel& channel, const Transfer& transfer);

}  // namespace cairn::dist
