// The seam through which dist/ takes over the value and the gradient of a parameter.
#pragma once

#include "cairn/autograd/detail/graph.h"
#include "cairn/autograd/parameter_shard.h"

namespace cairn {

/// Most methods do what their namesakes in `Parameter` do, with arguments that have been checked and converted
/// to the parameter's dtype.
class ParameterPlacement {
 public:
  virtual ~ParameterPlacement() = default;

  /// Takes over `value`, which `deferred` describes if it `is_deferred`. Backward stores this rank's unsharded
  /// gradient in `local_gradient`. Returns the annotation for the parameter's leaf.
  virtual std::shared_ptr<const NodeAnnotation> adopt(EvictableArray value, const DeferredValue& deferred,
                                                      std::shared_ptr<GradSlot> local_gradient) = 0;

  /// The unsharded value, in the parameter's dtype or in `requested`, with its source and no edge.
  virtual Tensor read(DType requested) = 0;
  /// The unsharded gradient, with its graph if a recorded pass has computed it.
  virtual Tensor grad() = 0;

  virtual std::shared_ptr<const Communicator> shard_communicator() const = 0;
  virtual EvictableArray& get_value() = 0;
  virtual void commit_value() = 0;
  virtual bool has_grad() = 0;
  /// It has no side effects: call `has_grad` first to finish a deferred reduction.
  virtual EvictableArray& get_gradient() = 0;
  virtual void set_grad_shard(Array gradient) = 0;
  /// Detaches the gradient.
  virtual void drop_graph() = 0;
};

/// Reports to observers each storage of `value` that a tensor or a live graph retains beyond a write.
void notify_superseded(const void* parameter_id, const EvictableArray& value);

}  // namespace cairn
