// How a backward pass accumulates gradients, and stores them in leaves.
#pragma once

#include "cairn/autograd/detail/graph.h"

namespace cairn {

/// The gradient of one output of a node, summed over its uses in one pass.
class GradientSum {
 public:
  /// `is_recorded` is the pass's `create_graph`.
  GradientSum(const Node& node, int output, bool is_recorded)
      : node_(&node), type_(&node.outputs[output]), is_leaf_(!node.op), is_recorded_(is_recorded) {}

  /// Announces one term, before the first `add`. `consumer` is null for the initial gradient of the pass.
  void count_use(const Node* consumer);
  /// The uses of a 16-bit leaf are summed in f32 and rounded once, unless there is only one term.
  DType dtype() const { return is_leaf_ && term_count_ > 1 ? compute_dtype(type_->dtype) : type_->dtype; }

  /// Adds one term, which may be a proxy. Only this function reverses broadcasting and type promotion.
  void add(Tensor gradient);
  /// Removes the partial sum, which may be undefined, for a rule that accumulates in place and adds the total.
  Tensor take();
  /// `take`, but the result is a proxy if the sum is stored in tiles.
  Tensor take_tiled();
  /// Rounds the complete sum to the dtype of the output.
  void finish();

  /// The finished sum, which the caller may replace or move from. It is undefined if there was no term.
  Tensor& value() {
    join_tiles();
    return get_tensor();
  }
  bool has_terms() const { return has_terms_; }

 private:
  void join_tiles();
  Tensor& get_tensor() { return *(tensor_ ? tensor_ : tensor_ = std::make_unique<Tensor>()); }

  const Node* node_;
  const ValueType* type_;
  // At most one of these is defined. Between its terms, the sum for a parameter is evictable.
  std::unique_ptr<Tensor> tensor_;  // Few of the sums of a long graph exist at once.
  EvictableArray evictable_;
  int term_count_ = 0;  // A lower bound.
  bool is_leaf_, is_recorded_, has_terms_ = false;
};

/// Adds the gradients of one pass to their slots. If it is destroyed before `commit`, it removes the gradients
/// that the pass created, and invalidates those that the pass added to.
class GradientTransaction {
 public:
  GradientTransaction() = default;
  GradientTransaction(const GradientTransaction&) = delete;
  GradientTransaction& operator=(const GradientTransaction&) = delete;
  ~GradientTransaction();

  /// Moves the finished `sum` into the slot of `leaf`, if both exist.
  void store(const Node& leaf, GradientSum& sum);
  void commit() { entries_.clear(); }

 private:
  struct Entry {
    std::shared_ptr<GradSlot> slot;
    bool was_empty;
  };
  std::vector<Entry> entries_;
};

}  // namespace cairn
