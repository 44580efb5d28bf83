// Named tensors in safetensors files. To save an entire training run, see extras/train/training_state.h.
#pragma once

#include "cairn/nn/module.h"
#include "cairn/tensor/safetensors.h"

namespace cairn::nn {

/// Replaces the file atomically and durably. Every name is written, so a tied parameter is stored under each.
void save_safetensors(const std::filesystem::path& path, const StateDict& state, const Metadata& metadata = {});
/// The same for a module's state, however it is sharded, split or offloaded: the file is that of the unsharded
/// model. `peers` are all ranks, if there are several. Each writes its own shards, and none gathers.
void save_safetensors(const std::filesystem::path& path, const Module& module,
                      const std::shared_ptr<const Communicator>& peers = {}, const Metadata& metadata = {});
/// The tensors need no gradient. To read one at a time, or the metadata, use `SafetensorsReader`.
StateDict load_safetensors(const std::filesystem::path& path, Device device = {});

}  // namespace cairn::nn
