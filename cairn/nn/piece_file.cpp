#include "cairn/nn/piece_file.h"

#include <nlohmann/json.hpp>
#include <set>

#include "cairn/tensor/io/json.h"
#include "cairn/tensor/offload_store.h"

namespace cairn::nn {
namespace {

namespace fs = std::filesystem;

/// Maps the elements of this rank's shard to those of the logical tensor. It does not refer to the parameter.
class ShardIndexMap {
 public:
  explicit ShardIndexMap(const Parameter& parameter)
      : begin_(parameter.piece_range().begin), run_length_(parameter.numel()) {
    const Split& split = ParameterShard(parameter).split();
    if (!split.peers) return;
    run_length_ = parameter.shape().range(split.axis, parameter.shape().size()).product() / split.blocks;
    rank_ = split.peers->rank();
    rank_count_ = split.peers->size();
  }

  /// Calls `visit(offset from first, logical index, length)` for each contiguous run of [first, first + count).
  void for_each_run(int64_t first, int64_t count, const auto& visit) const {
    for (int64_t offset = 0; offset < count;) {
      const int64_t index = begin_ + first + offset, run = index / run_length_, column = index % run_length_;
      const int64_t length = std::min(run_length_ - column, count - offset);
      visit(offset, (run * rank_count_ + rank_) * run_length_ + column, length);
      offset += length;
    }
  }

 private:
  int64_t begin_, run_length_, rank_ = 0, rank_count_ = 1;
};

/// The index of this rank's shard of the tensor, and the number of distinct shards.
std::pair<int, int> locate_shard(const ShardEntry& entry) {
  if (!entry.like.defined()) return {0, 1};
  const std::shared_ptr<const Communicator> shards = ParameterShard(entry.like).communicator();
  const Communicator* split = ParameterShard(entry.like).split().peers.get();
  return {get_rank(split) * get_rank_count(shards.get()) + get_rank(shards.get()),
          get_rank_count(split) * get_rank_count(shards.get())};
}

/// The tensors for which `rank` is the lowest rank that has its shard.
std::set<std::string> select_local_names(const ShardEntries& entries, const std::vector<Json>& plans,
                                         int rank) {
  std::set<std::string> names;
  size_t index = 0;
  for (const auto& [name, entry] : entries) {
    const auto [shard_index, shard_count] = locate_shard(entry);
    std::map<int, int> lowest_ranks;
    for (int other = 0; other < std::ssize(plans); ++other) {
      const Json& remote = plans[other]["shards"][index];
      check(remote[1] == shard_count, "the ranks differ in the shard count of '{}'", name);
      lowest_ranks.emplace(remote[0], other);
    }
    check(std::ssize(lowest_ranks) == shard_count,
          "'{}' has {} shards, but the saving ranks have only {}; pass all ranks as peers", name, shard_count,
          lowest_ranks.size());
    if (lowest_ranks[shard_index] == rank) names.insert(name);
    ++index;
  }
  return names;
}

void write_shard(SafetensorsWriter& writer, const std::string& name, const ShardEntry& entry) {
  int64_t first = 0;
  entry.visit_tiles([&](const Array& tile) {
    if (entry.like.defined()) {
      const Array host = tile.to(Device{}).to(entry.dtype).reshaped({tile.numel()});
      ShardIndexMap(entry.like)
          .for_each_run(first, tile.numel(), [&](int64_t offset, int64_t index, int64_t length) {
            writer.write_elements(name, index, host.sliced(0, offset, length));
          });
    } else {
      writer.write_elements(name, first, tile);
    }
    first += tile.numel();
  });
  const int64_t expected = entry.like.defined() ? entry.like.piece_range().count : entry.shape.product();
  check(first == expected, "the shard of '{}' has {} elements, but {} are expected", name, first, expected);
}

}  // namespace

Shape logical_shape(const Parameter& parameter) {
  const Split& split = ParameterShard(parameter).split();
  const Shape& shape = parameter.shape();
  return split.peers ? shape.with(split.axis, shape[split.axis] * split.peers->size()) : shape;
}

void visit_tiles(const EvictableArray& array, const TileVisitor& visit) {
  for (int64_t tile = 0; tile < array.get_tiling().count(); ++tile) visit(array.pin_tile(tile));
}

void read_tiles(const ElementReader& reader, EvictableArray& array) {
  EvictableArray next(array.type(), reader);
  next.follow(array, 0);
  next.set_store(array.get_store());
  for (int64_t tile = 0; tile < next.get_tiling().count(); ++tile) {
    static_cast<void>(next.pin_writable_tile(tile));  // It reads the tile, and detaches it from the reader.
    next.write_back();
    if (next.get_store()) next.get_store()->drain();
  }
  array = std::move(next);
}

ShardEntry make_shard_entry(const Parameter& parameter) {
  return {parameter.dtype(), logical_shape(parameter),
          [parameter](const TileVisitor& visit) { visit_tiles(ParameterShard(parameter).get_value(), visit); },
          parameter};
}

ShardEntry make_shard_entry(const Array& unsharded) {
  return {unsharded.dtype(), unsharded.shape(), [unsharded](const TileVisitor& visit) { visit(unsharded); }};
}

std::vector<std::string> gather_results(const Communicator* communicator, std::string_view label,
                                        const std::function<std::string()>& action) {
  if (get_rank_count(communicator) == 1) return {action()};
  std::string outcome;
  try {
    outcome = '+' + action();
  } catch (const std::exception& error) {
    outcome = std::string("-") + error.what();
  }
  std::vector<std::string> outcomes = communicator->exchange_bytes(outcome, label);
  for (size_t rank = 0; rank < outcomes.size(); ++rank) {
    const bool failed = outcomes[rank].starts_with('-');
    outcomes[rank].erase(0, 1);
    check(!failed, "{}{}", outcomes[rank], rank > 0 ? fmt::format(" (on rank {})", rank) : "");
  }
  return outcomes;
}

void write_pieces(const fs::path& path, const ShardEntries& entries, const Communicator* communicator,
                  const Metadata& metadata) {
  const int rank = get_rank(communicator);
  SafetensorsWriter::Entries stored;
  std::optional<SafetensorsWriter> writer;
  const auto prepare = [&] {
    Json plan;
    for (const auto& [name, entry] : entries) {
      stored[name] = {entry.dtype, entry.shape};
      plan["shards"].push_back(locate_shard(entry));
    }
    if (rank == 0) writer.emplace(path, stored, metadata);
    if (get_rank_count(communicator) > 1) {
      plan["header"] = std::hash<std::string>()(safetensors_header(stored, metadata));
      if (rank == 0) plan["suffix"] = writer->share();
    }
    return plan.dump();
  };
  std::vector<Json> plans;
  for (const std::string& text : run_on_all_ranks(communicator, "write a file", prepare))
    plans.push_back(Json::parse(text));

  run_on_all_ranks(communicator, "write a file", [&] {
    for (Json& plan : plans) {
      check(plan["header"] == plans[0]["header"],
            "{}: the ranks differ in their tensors' names, shapes or dtypes", path.string());
    }
    const auto names = in_context(path.string(), [&] { return select_local_names(entries, plans, rank); });
    if (rank > 0) writer.emplace(path, stored, metadata, plans[0]["suffix"].get<std::string>());
    for (const std::string& name : names) write_shard(*writer, name, entries.at(name));
    if (rank > 0) writer->commit();
  });
  run_on_all_ranks(communicator, "write a file", [&] {
    if (rank == 0) writer->commit();
  });
}

ElementReader make_shard_reader(std::shared_ptr<const SafetensorsReader> reader, const std::string& name,
                                const Parameter& like, DType dtype) {
  const SafetensorsReader::Entry& stored = reader->entry(name);
  check(stored.shape == logical_shape(like) && is_floating(stored.dtype),
        "{}: '{}' is {} {}, and a floating {} is needed", reader->path().string(), name, stored.dtype,
        stored.shape, logical_shape(like));
  return [reader = std::move(reader), name, dtype, map = ShardIndexMap(like)](int64_t first, int64_t count,
                                                                              std::byte* destination) {
    map.for_each_run(first, count, [&](int64_t offset, int64_t index, int64_t length) {
      reader->read_elements(name, index, length, destination + offset * size_of(dtype), dtype);
    });
  };
}

Array read_piece(const SafetensorsReader& reader, const std::string& name, const Parameter& like,
                 MemoryCategory category) {
  const DType dtype = reader.entry(name).dtype;
  // The pointer does not own the reader, which outlives this call.
  const ElementReader read = make_shard_reader({std::shared_ptr<void>(), &reader}, name, like, dtype);
  Array shard = Array::empty(ParameterShard(like).shape(), dtype, {}, category);
  read(0, shard.numel(), shard.bytes());
  return shard;
}

}  // namespace cairn::nn
