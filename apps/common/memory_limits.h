// The defaults of --budget, --host-budget and --offload, which depend on the machine.
#pragma once

#include <filesystem>

#include "cairn/tensor/device.h"

namespace cairn::apps {

/// The tensor memory that each of `rank_count` ranks may use, of the `available_bytes` that they share.
int64_t subtract_headroom(int64_t available_bytes, int rank_count, Device device);

/// The number of ranks on this host whose tensors are on `device`. A collective.
int count_ranks_on_device(Device device);

/// Whether the files of the existing `directory` occupy host memory, as on a tmpfs.
bool is_memory_file_system(const std::filesystem::path& directory);

/// An existing, writable directory on a disk: `output_path` or its nearest ancestor, or else the working
/// directory, $TMPDIR or /var/tmp. Empty if none of them qualifies.
std::filesystem::path find_scratch_directory(const std::filesystem::path& output_path);

}  // namespace cairn::apps
