#pragma once

#include <mutex>

#include "cairn/autograd/tensor.h"
#include "cairn/tensor/memory/evictable.h"

namespace cairn {

/// A leaf's stored gradient. The leaf's handles own it and the graph does not, so that a gradient which has a
/// graph of its own cannot keep itself alive. Passes on several threads may add to it.
class GradSlot {
 public:
  /// For a tensor. Any dense gradient is stored as it is.
  GradSlot(DType dtype, Device device) : dtype_(dtype), device_(device) {}
  /// For a parameter. A gradient without a graph is contiguous, in memory of its own, and evictable.
  explicit GradSlot(const EvictableArray& value)
      : dtype_(value.type().dtype), device_(value.type().device), parameter_key_(value.get_trace_key()) {}

  bool belongs_to_parameter() const { return parameter_key_ != 0; }
  uint64_t get_parameter_key() const { return parameter_key_; }

  Tensor get() const;
  /// `get().defined()`, with no read.
  bool has_value() const;
  /// A parameter's gradient, which is undefined if there is none. It loses its graph, if it has one.
  EvictableArray& get_evictable();
  void set(Tensor gradient);
  /// `gradient` may be a proxy, for a parameter.
  void add(Tensor gradient);
  bool empty() const;
  /// The resident storages of the gradient, even when reading it is an error.
  std::vector<std::shared_ptr<Storage>> get_resident_storages() const;
  /// Makes reading an error until the next `set`: a pass added to an earlier gradient and then failed.
  void mark_partial();
  void convert(Device device, DType dtype);

 private:
  void check_complete() const;
  Tensor take();
  void store(Tensor gradient);

  mutable std::mutex mutex_;
  DType dtype_;
  Device device_;
  uint64_t parameter_key_ = 0;
  // At most one of these is defined.
  Tensor tensor_;
  EvictableArray evictable_;
  bool partial_ = false;
};

}  // namespace cairn
