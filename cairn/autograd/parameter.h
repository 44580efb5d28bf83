#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

/// A run of a tensor's elements, in row-major order.
struct ElementRange {
  int64_t begin = 0;
  int64_t count = 0;
};

/// A value that is made when it is first needed, if ever. It is a function of `key` alone, on the CPU.
struct DeferredValue {
  Shape shape{};
  DType dtype = DType::f32;
  RandomKey key{};
  std::function<Array(RandomKey)> make{};
};

/// A slot that holds a trainable value and its gradient.
///
/// Using a parameter where a tensor is expected reads it. The tensor keeps the value that was read, whatever
/// the slot receives later. Copies of a `Parameter` share the slot, so `head.weight = embedding.weight` ties
/// them.
///
/// After `dist::fully_shard`, a rank may hold only a shard, perhaps on the host or on disk. Shape, dtype and
/// device stay those of the unsharded value. Reading that value or gradient is then a collective, and all ranks
/// must change a parameter together.
class Parameter {
 public:
  /// An absent parameter, such as the bias of a layer that has none. It reads as an undefined tensor.
  Parameter() = default;
  explicit Parameter(Tensor value, bool requires_grad = true);
  explicit Parameter(DeferredValue value);
  Parameter(const Parameter&) = default;
  Parameter(Parameter&&) noexcept = default;
  /// Rebinds this handle, which must be an lvalue. To store a value, use `assign`.
  Parameter& operator=(const Parameter&) & = default;
  Parameter& operator=(Parameter&&) & noexcept = default;

  bool defined() const { return slot_ != nullptr; }
  /// Equal for tied parameters.
  const void* id() const { return slot_.get(); }
  const Shape& shape() const;
  int64_t numel() const { return shape().product(); }
  DType dtype() const;
  Device device() const;

  /// The current value, connected to this parameter's gradient unless it is frozen.
  Tensor read() const;
  operator Tensor() const { return read(); }
  /// `read`, for a matrix product: under `Autocast` the result may already have been cast, on its way here.
  Tensor read_for_product() const;
  /// The current value, with no gradient.
  Tensor value() const;

  /// Stores a value of the same shape, in this parameter's dtype and placement. A rank retains only its shard.
  /// A parameter that tensor parallelism has split also takes the shape that it had before. No collective runs.
  /// No gradient can flow back to `value`, so one that requires a gradient is an error, except under `NoGrad`.
  void assign(Tensor value) const;
  /// Converts the value and the gradient. A parameter cannot be converted once it is sharded or offloaded.
  void to(Device device, DType dtype) const;

  bool requires_grad() const;
  /// Freezes or unfreezes. Graphs that exist already keep the choice they were built with.
  void requires_grad_(bool required = true) const;
  /// Undefined until a backward pass has reached this parameter.
  Tensor grad() const;
  /// The same on every rank. It finishes any deferred reduction first, which is a collective.
  bool has_grad() const;
  /// Removes the gradient and returns it, so that `set_grad(take_grad() * scale)` needs no second buffer.
  Tensor take_grad() const;
  void set_grad(Tensor gradient) const;
  void zero_grad() const { set_grad({}); }
  /// The hook gets the sum over all of this rank's uses of the parameter, once per pass.
  HookHandle register_hook(GradHook hook) const;

  // This rank's shard: contiguous, and with one axis if the parameter is sharded. An ordinary parameter is its
  // own shard. `ParameterShard` has the rest of what optimizers, saves and sharding use.

  Array piece() const;
  /// Move the array in, or it is copied. A rank whose shard is empty must set it too, since that tells it that
  /// the other shards have changed.
  void set_piece(Array shard) const;
  /// Finishes any deferred reduction first, which is a collective.
  Array grad_piece() const;
  /// May be empty.
  ElementRange piece_range() const;

 private:
  friend class ParameterShard;
  friend Tensor read_table(const Parameter& parameter, bool for_product);
  struct Slot;
  Slot& slot() const;
  Tensor read_as(DType dtype) const;

  std::shared_ptr<Slot> slot_;
};

using Parameters = std::vector<Parameter>;

}  // namespace cairn
