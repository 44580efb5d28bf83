// The recorded graph. Nodes own no tensors, only sources and edges to older nodes, so there are no cycles.
#pragma once

#include "cairn/autograd/detail/grad_slot.h"
#include "cairn/autograd/detail/packed_saved.h"
#include "cairn/autograd/op.h"
#include "cairn/tensor/memory/detail/record_bytes.h"

namespace cairn {

/// The shape, dtype and device of a value, and so of its gradient.
struct ValueType {
  ValueType(const Shape& sizes, DType type, Device where) : shape(sizes), dtype(type), device(where) {}
  explicit ValueType(const Array& array) : ValueType(array.shape(), array.dtype(), array.device()) {}
  Shape shape;
  DType dtype;
  Device device;
};

/// A part of the forward pass whose saved tensors backward restores together.
struct CheckpointRegion {
  /// The ancestor of `region` that has no parent. Null if `region` is.
  static const CheckpointRegion* find_outermost(const CheckpointRegion* region) {
    while (region != nullptr && region->parent) region = region->parent.get();
    return region;
  }

  std::shared_ptr<const CheckpointRegion> parent;
  /// Opens the scope in which the region's backward rules run when they are recorded.
  std::function<std::unique_ptr<Scope>()> reopen;
  /// They run when the region closes, and must not throw.
  mutable std::vector<std::function<void()>> on_close{};
};

class BackwardListener;
/// Creates the listener for a pass with these steps. `stores_gradients` is true for `backward`, false for
/// `grad`.
using BackwardListenerFactory = std::unique_ptr<BackwardListener> (*)(std::span<const BackwardStep> steps,
                                                                      bool stores_gradients);

/// Data that a higher layer attaches to a node. Sharding annotates an op with the unit calls in which it ran,
/// and a leaf with its placement. A budget annotates an op with the values of its results.
class NodeAnnotation {
 public:
  virtual ~NodeAnnotation() = default;
  /// If not null, a pass that visits the node gets one listener from this factory.
  virtual BackwardListenerFactory get_listener_factory() const { return nullptr; }
  /// True once a scope in which the op ran has ended. Backward restores that scope's weights only while it is
  /// inside it, so the op must not be replayed for any op that runs from now on.
  virtual bool has_ended() const { return false; }
  /// Reopens those scopes, for a region that continues and may replay their ops.
  virtual std::unique_ptr<Scope> resume() const { return nullptr; }
};

/// The state of graph construction on one thread.
struct GraphState {
  std::shared_ptr<const NodeAnnotation> annotation;
  std::vector<std::shared_ptr<const void>>* release_queue = nullptr;  ///< Of `drop_iteratively`.
  int64_t backward_pass_count = 0;
};

/// The annotation that this thread attaches to new nodes, if not null.
inline std::shared_ptr<const NodeAnnotation>& current_annotation() {
  return get_thread_state<GraphState>().annotation;
}

/// Sees each pure op that runs while it is `modes().recorder`: its inputs before `forward`, which may overwrite
/// them, and its outputs before they are saved. An op that throws has no outputs.
class Recorder {
 public:
  virtual ~Recorder() = default;
  virtual void record_inputs(const Op& op, std::span<const Tensor> inputs) = 0;
  virtual void record_outputs(const OpPtr& op, std::span<const Tensor> outputs) = 0;
  virtual const std::shared_ptr<const CheckpointRegion>& region() const = 0;
  /// A backward pass or an optimizer step is about to start, which ends a budget's region.
  virtual void end_forward() = 0;
};

/// One differentiable call of an op or, with no op, a leaf.
struct Node {
  struct Slot {
    Saver::Choice choice;
    PackedSaved saved;  ///< Its source is null once a pass has freed it.
  };
  struct Hook {
    int output;
    std::shared_ptr<GradHook> function;
  };

  Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  std::string_view name() const { return op ? op->name() : "a leaf"; }
  HookHandle add_hook(int output, GradHook hook);
  /// Null if the node has no annotation of this type.
  template <std::derived_from<NodeAnnotation> Annotation>
  const Annotation* find_annotation() const {
    for (const auto& annotation : annotations) {
      if (const auto* found = dynamic_cast<const Annotation*>(annotation.get())) return found;
    }
    return nullptr;
  }

  uint64_t sequence;  ///< Order of creation.
  OpPtr op;
  std::vector<Edge> inputs;
  std::vector<ValueType> outputs;
  std::vector<Slot> slots;
  std::vector<Hook> hooks;
  std::shared_ptr<const CheckpointRegion> region;
  /// Those of an op are freed with its saved tensors, since they too keep memory alive.
  std::vector<std::shared_ptr<const NodeAnnotation>> annotations;
  std::weak_ptr<GradSlot> leaf;
  std::weak_ptr<const void> leaf_owner;  ///< Expires with the handle that may update this leaf.
  /// A node with a greater `sequence` that reads this leaf has read a stale copy of it.
  uint64_t superseded_at = std::numeric_limits<uint64_t>::max();
  RecordBytes record_bytes;
  std::atomic<bool> has_discarded_update = false;  ///< A copy of this leaf was updated, and never read.
};

std::shared_ptr<Node> make_leaf(const ValueType& value, const std::shared_ptr<GradSlot>& slot);
/// Returns a leaf with the same gradient slot and hooks, and marks `leaf` as stale for nodes created from now
/// on.
std::shared_ptr<Node> supersede_leaf(Node& leaf);
/// Throws if `consumer` has read a stale copy of `leaf`, or if an update that was meant for `leaf` was
/// discarded.
void check_leaf_use(std::string_view caller, Node& leaf, const Node& consumer);

/// Drops a reference from a destructor without recursion, so that a chain of any length can be destroyed.
void drop_iteratively(std::shared_ptr<const void> reference);

}  // namespace cairn
