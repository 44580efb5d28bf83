#pragma once

#include <atomic>
#include <functional>
#include <iosfwd>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cairn/autograd/modes.h"
#include "cairn/tensor/array.h"
#include "cairn/tensor/random.h"

// Ops return their results and modify no argument, so a discarded result, as in `x.to(dtype);`, is an error.
// To discard one deliberately, cast it to void. The compilers have no option for one type alone, so it remains
// a warning where _FORTIFY_SOURCE puts `fread`, `system` and other C functions under the same option.
#if !defined(__USE_FORTIFY_LEVEL) || __USE_FORTIFY_LEVEL == 0
#pragma GCC diagnostic error "-Wunused-result"
#endif

namespace cairn {

class Op;
class Tensor;
class Source;
struct Node;
class GradSlot;

using Tensors = std::vector<Tensor>;

/// Where a tensor's gradient goes: one output of a node of the graph. Null for a tensor that needs none.
struct Edge {
  std::shared_ptr<Node> node;
  int output = 0;
};

/// What a new tensor should be like.
struct TensorOptions {
  std::optional<DType> dtype{};  ///< Each factory has its default, usually f32.
  Device device{};
  Generator* generator = nullptr;  ///< For random factories; null means `default_generator()`.
};

struct BackwardOptions {
  std::optional<bool> retain_graph{};  ///< Keeps saved tensors for another pass. Defaults to `create_graph`.
  bool create_graph = false;           ///< Records the pass, so that its results can be differentiated.
};

/// Gets a tensor's complete gradient, once per pass. Returns a replacement, or an undefined tensor to keep it.
using GradHook = std::function<Tensor(const Tensor& grad)>;

/// Removes a gradient hook on request. The hook stays if the handle is destroyed.
class HookHandle {
 public:
  explicit HookHandle(std::weak_ptr<GradHook> hook) : hook_(std::move(hook)) {}
  void remove();

 private:
  std::weak_ptr<GradHook> hook_;
};

/// An immutable N-dimensional value that remembers how it was computed.
///
/// Copying a tensor copies a handle. Nothing can change the elements that a handle sees: `x += y` points `x` at
/// a new value. Views are members; the other ops are free functions, in ops.h.
class [[nodiscard]] Tensor {
 public:
  static constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();

  /// An undefined tensor, which stands for an absent argument or gradient.
  Tensor() = default;
  explicit Tensor(Array array, Edge edge = {}, std::shared_ptr<Source> source = nullptr,
                  std::shared_ptr<GradSlot> slot = nullptr);
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  /// Only to an lvalue: `x.select(1, 0) = y` would rebind a temporary. Use `assign_slice`.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;

  bool defined() const { return state_ != nullptr; }
  const Shape& shape() const { return state().array.shape(); }
  int dim() const { return state().array.dim(); }
  int64_t size(Axis axis) const { return shape()[resolve_axis("size", axis, shape())]; }
  int64_t numel() const { return state().array.numel(); }
  DType dtype() const { return state().array.dtype(); }
  Device device() const { return state().array.device(); }
  bool is_contiguous() const { return array().layout().is_contiguous(); }
  TensorOptions options() const { return {dtype(), device()}; }

  // Reading values. All convert to T.

  template <Element T = double>
  T item() const {
    check(numel() == 1, "item: the tensor must have one element, but its shape is {}", shape());
    T value{};
    copy_to(std::span(&value, 1));
    return value;
  }
  template <Element T>
  void copy_to(std::span<T> values) const {
    check(std::ssize(values) == numel(), "copy_to: {} elements cannot hold shape {}", values.size(), shape());
    array().to(dtype_of<T>()).to_host(values.data());
  }
  template <Element T = float>
  std::vector<T> to_vector() const {
    if constexpr (std::same_as<T, bool>) {
      const std::vector<uint8_t> bytes = to(DType::boolean).to_vector<uint8_t>();
      return {bytes.begin(), bytes.end()};
    } else {
      std::vector<T> values(numel());
      copy_to(std::span(values));
      return values;
    }
  }

  // Gradients

  bool requires_grad() const { return edge().node != nullptr; }
  /// Makes this handle a leaf, whose gradient `backward` stores; or, with false, detaches it.
  Tensor& requires_grad_(bool required = true) &;
  Tensor requires_grad_(bool required = true) && { return std::move(requires_grad_(required)); }
  /// The same value, cut off from the graph.
  Tensor detach() const { return Tensor(array(), {}, source()); }
  /// Adds this scalar's gradient to every leaf and parameter that it depends on.
  void backward(const BackwardOptions& options = {}) const;
  /// The same for any shape, given the gradient with respect to this tensor.
  void backward(const Tensor& gradient, const BackwardOptions& options = {}) const;
  /// A leaf's stored gradient; undefined until a pass has reached it.
  Tensor grad() const;
  void zero_grad() const;
  /// Calls `hook` in each backward pass that reaches this tensor, which must require a gradient.
  HookHandle register_hook(GradHook hook) const;

  // Conversions and views. They are differentiable, and negative axes and indices count from the end.

  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  Tensor contiguous() const;
  /// One size may be -1. Copies only if strides cannot express the new shape.
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(Axis first = 0, Axis last = -1) const;
  Tensor unflatten(Axis axis, const Shape& sizes) const;
  /// Removes an axis if its size is 1; without an argument, all such axes.
  Tensor squeeze(const Axes& axes = {}) const;
  Tensor unsqueeze(Axis axis) const;
  Tensor permute(const Axes& order) const;
  Tensor transpose(Axis a = -2, Axis b = -1) const;
  /// A size of -1 keeps that axis as it is.
  Tensor expand(const Shape& shape) const;
  /// Like Python's `start:stop:step` along `axis`, with a positive step.
  Tensor slice(Axis axis, int64_t start, int64_t stop = kEnd, int64_t step = 1) const;
  Tensor select(Axis axis, int64_t index) const;
  Tensor operator[](int64_t index) const { return select(0, index); }
  /// `x[start:stop] = value` along `axis`. Other handles keep the old value.
  Tensor& assign_slice(Axis axis, int64_t start, int64_t stop, const Tensor& value) &;

  Tensor sum(const Axes& axes = {}, KeepDim keepdim = false) const;
  Tensor mean(const Axes& axes = {}, KeepDim keepdim = false) const;

  // For code that extends Cairn

  /// The raw elements, with no gradient.
  const Array& array() const {
    ownership_.mark_read();
    return state().array;
  }
  /// The same, leaving this handle undefined. If it was the last, the result can be written in place.
  Array take_array() && { return std::exchange(*this, {}).array(); }
  const Edge& edge() const { return state().edge; }
  /// The elements of `value`, which has this tensor's shape, under this tensor's edge and stored gradient.
  Tensor with_value(const Tensor& value) const {
    return Tensor(value.array(), edge(), value.source(), state().slot);
  }
  /// Points this handle at `compute(value)`, which gets the old value by move. Compound assignment and
  /// `assign_slice` use it. Under `NoGrad` a leaf stays a leaf. For its copies, see docs/tensors.md.
  Tensor& update_value(std::string_view op, const std::function<Tensor(Tensor value)>& compute) &;
  /// If not null, the source that restores this tensor's storage, which saving it reuses. See saved.h.
  const std::shared_ptr<Source>& source() const { return state().source; }

 private:
  friend Tensors dispatch(const std::shared_ptr<const Op>& op, Tensors inputs);
  struct CopyUpdate;

  /// The state of one handle. A move transfers it, and a copy does not receive it.
  struct LeafOwnership {
    LeafOwnership() = default;
    LeafOwnership(const LeafOwnership& other) : is_copied_with_grad_enabled(grad_enabled()) {
      other.mark_read();
    }
    LeafOwnership(LeafOwnership&& other) noexcept { *this = std::move(other); }
    LeafOwnership& operator=(const LeafOwnership& other) {
      if (this != &other) *this = LeafOwnership(other);
      return *this;
    }
    LeafOwnership& operator=(LeafOwnership&& other) noexcept {
      other.mark_read();
      token = std::move(other.token);
      update = nullptr;
      is_copied_with_grad_enabled = other.is_copied_with_grad_enabled;
      is_gradient_read = other.is_gradient_read;
      return *this;
    }
    void mark_read() const noexcept {
      if (update) [[unlikely]]
        mark_update_read();
    }
    void mark_update_read() const noexcept;

    std::shared_ptr<const void> token;  ///< Non-null in the one handle that may update a leaf.
    std::shared_ptr<CopyUpdate>
        update;  ///< Non-null if this handle was a copy of a leaf, and has been updated.
    bool is_copied_with_grad_enabled = false;
    mutable bool is_gradient_read = false;  ///< Through this handle.
  };

  struct State {
    State(Array value, Edge gradient_edge, std::shared_ptr<Source> value_source,
          std::shared_ptr<GradSlot> grad_slot)
        : array(std::move(value)),
          edge(std::move(gradient_edge)),
          source(std::move(value_source)),
          slot(std::move(grad_slot)) {}

    Array array;
    Edge edge;
    std::shared_ptr<Source> source;
    std::shared_ptr<GradSlot> slot;
    mutable bool is_gradient_derived = false;  ///< It is a gradient, or was computed from one.
  };
  void acquire_leaf_ownership();
  const State& state() const {
    check(defined(),
          "the tensor is undefined: it was default-constructed or moved from, or is an absent gradient");
    return *state_;
  }

  std::shared_ptr<const State> state_;
  LeafOwnership ownership_;
};

/// The values, then the dtype, shape and device.
std::string to_string(const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace cairn

template <>
struct fmt::formatter<cairn::Tensor> : cairn::FormatAsString<cairn::Tensor> {};
