#include "cairn/nn/state_file.h"

#include "cairn/nn/piece_file.h"

namespace cairn::nn {

void save_safetensors(const std::filesystem::path& path, const StateDict& state, const Metadata& metadata) {
  NamedArrays arrays;
  for (const auto& [name, tensor] : state) arrays[name] = tensor.defined() ? tensor.array() : Array();
  write_safetensors(path, arrays, metadata);
}

void save_safetensors(const std::filesystem::path& path, const Module& module,
                      const std::shared_ptr<const Communicator>& peers, const Metadata& metadata) {
  ShardEntries entries;
  for (const auto& [name, parameter] : module.all_parameters()) entries[name] = make_shard_entry(parameter);
  for (const auto& [name, buffer] : module.persistent_buffers())
    entries[name] = make_shard_entry(buffer.array());
  write_pieces(path, entries, peers.get(), metadata);
}

StateDict load_safetensors(const std::filesystem::path& path, Device device) {
  StateDict state;
  for (auto& [name, array] : read_safetensors(path, device)) state[name] = Tensor(std::move(array));
  return state;
}

}  // namespace cairn::nn
