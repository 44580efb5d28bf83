// Safetensors files that many ranks write or read together, each only its own shard of each parameter.
//
// The file is the one that a single process would write for the unsharded model, so nothing is gathered and
// nothing needs converting. A `communicator` has all ranks, and is null for a single process.
#pragma once

#include "cairn/autograd/parameter_shard.h"
#include "cairn/tensor/safetensors.h"

namespace cairn::nn {

/// The shape that a parameter had before tensor parallelism split it.
Shape logical_shape(const Parameter& parameter);

using TileVisitor = std::function<void(const Array& tile)>;

/// Pins the tiles of `array` in order, one at a time.
void visit_tiles(const EvictableArray& array, const TileVisitor& visit);
/// Overwrites `array` with the elements of `reader`, one tile at a time.
void read_tiles(const ElementReader& reader, EvictableArray& array);

/// One tensor of a file.
struct ShardEntry {
  DType dtype = DType::f32;
  Shape shape{};
  /// Passes this rank's shard to the visitor, as consecutive tiles in any dtype and on any device. It is called
  /// only on a rank that writes the shard.
  std::function<void(const TileVisitor&)> visit_tiles{};
  /// The tensor is sharded like this parameter. If that is absent, rank 0 writes all of it.
  Parameter like{};
};
using ShardEntries = std::map<std::string, ShardEntry>;

ShardEntry make_shard_entry(const Parameter& parameter);
ShardEntry make_shard_entry(const Array& unsharded);

/// A collective that replaces the file atomically and durably, in a directory that all ranks share. It throws
/// on all ranks if any fails.
void write_pieces(const std::filesystem::path& path, const ShardEntries& entries,
                  const Communicator* communicator, const Metadata& metadata = {});

/// This rank's shard, on the CPU, of a stored tensor that has the logical shape of `like`. It is not a
/// collective.
Array read_piece(const SafetensorsReader& reader, const std::string& name, const Parameter& like,
                 MemoryCategory category = MemoryCategory::parameters);

/// The same as a reader of that shard's elements in `dtype`, which keeps the file open.
ElementReader make_shard_reader(std::shared_ptr<const SafetensorsReader> reader, const std::string& name,
                                const Parameter& like, DType dtype);

/// Runs `action` on every rank, and returns what each returned. If it throws on any, this throws on all, so
/// that no rank continues alone.
std::vector<std::string> gather_results(const Communicator* communicator, std::string_view label,
                                        const std::function<std::string()>& action);
/// The same, for an action that may also return nothing.
template <class Action>
std::vector<std::string> run_on_all_ranks(const Communicator* communicator, std::string_view label,
                                          const Action& action) {
  return gather_results(communicator, label, [&]() -> std::string {
    if constexpr (std::is_void_v<decltype(action())>) {
      action();
      return {};
    } else {
      return action();
    }
  });
}

inline int get_rank(const Communicator* communicator) {
  return communicator != nullptr ? communicator->rank() : 0;
}
inline int get_rank_count(const Communicator* communicator) {
  return communicator != nullptr ? communicator->size() : 1;
}

}  // namespace cairn::nn
