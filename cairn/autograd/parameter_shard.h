// The part of a parameter's interface that optimizers, saves and sharding use. Models need none of it.
#pragma once

#include "cairn/autograd/parameter.h"
#include "cairn/tensor/memory/evictable.h"

namespace cairn {

class ParameterPlacement;

/// The processes that each have a shard of something. `dist::peers_of` makes one from a process group.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// A collective that returns every rank's bytes, in order of rank.
  virtual std::vector<std::string> exchange_bytes(std::string_view bytes, std::string_view label) const = 0;
};

/// The shard of `numel` elements on one of `size` ranks: ceil(numel / size) each, while they last.
ElementRange get_shard(int64_t numel, int rank, int size);
/// That shard of an array, with one axis. It is a view if the array is contiguous.
Array get_shard(const Array& unsharded, int rank, int size);

/// How tensor parallelism has split a parameter: `axis` is `blocks` equal runs, such as queries, keys and
/// values, and each rank has an equal partition of every run.
struct Split {
  std::shared_ptr<const Communicator> peers{};  ///< Null if the parameter is not split.
  int axis = 0;
  int64_t blocks = 1;
};

/// A view of this rank's shard of a parameter. An ordinary parameter is its own shard.
///
/// Arrays are contiguous, of `shape()`, and on the parameter's device.
class ParameterShard {
 public:
  explicit ParameterShard(Parameter parameter) : parameter_(std::move(parameter)) {}

  /// The ranks that have the other shards; null if the parameter is not sharded.
  std::shared_ptr<const Communicator> communicator() const;
  /// The parameter's shape if it is not sharded, otherwise one axis.
  Shape shape() const;
  /// This rank's shard of any array of the parameter's shape, as a view if it is contiguous.
  Array slice(const Array& unsharded) const;

  /// The shard, for code that reads or writes it tile by tile. After writing, call `commit_value` on every
  /// rank.
  EvictableArray& get_value() const;
  void commit_value() const;
  /// Undefined if there is none. It finishes any deferred reduction first, which is a collective, and detaches
  /// a gradient that has a graph.
  EvictableArray& get_gradient() const;
  /// Replaces the shard by a value of its shape, dtype and device.
  void assign_value(EvictableArray value) const;
  /// From now on the shard is read in place, when it is needed. `reader` provides the parameter's dtype.
  void assign_reader(ElementReader reader) const;

  /// The value and the gradient as far as they are resident. It has no side effects.
  std::pair<Array, Array> peek() const;

  /// Retains only this rank's partition. The parameter's shape shrinks to match.
  void split(Split requested) const;
  const Split& split() const;
  /// Null for an ordinary parameter.
  ParameterPlacement* placement() const;
  /// Transfers the value to `placement`, permanently.
  void move_to(std::shared_ptr<ParameterPlacement> placement) const;

 private:
  Parameter parameter_;
};

}  // namespace cairn
