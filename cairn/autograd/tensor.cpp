#include "cairn/autograd/tensor.h"

#include <exception>
#include <ostream>

#include "cairn/autograd/detail/graph.h"
#include "cairn/autograd/engine.h"

namespace cairn {

void HookHandle::remove() {
  if (const std::shared_ptr<GradHook> hook = hook_.lock()) *hook = nullptr;
}

Tensor::Tensor(Array array, Edge edge, std::shared_ptr<Source> source, std::shared_ptr<GradSlot> slot) {
  if (!array.defined()) return;
  state_ = std::make_shared<State>(std::move(array), std::move(edge), std::move(source), std::move(slot));
  state_->is_gradient_derived =
      modes().phase == Phase::backward || state_->array.storage()->category() == MemoryCategory::gradients;
}

Tensor& Tensor::requires_grad_(bool required) & {
  if (!required) return *this = detach();
  if (requires_grad()) return *this;
  check(is_floating(dtype()), "requires_grad_: only floating tensors have gradients, and this one is {}",
        dtype());
  auto slot = std::make_shared<GradSlot>(dtype(), device());
  *this = Tensor(array(), {make_leaf(ValueType(array()), slot)}, source(), slot);
  acquire_leaf_ownership();
  return *this;
}

void Tensor::acquire_leaf_ownership() {
  ownership_.token = std::make_shared<char>();
  edge().node->leaf_owner = ownership_.token;
}

/// Tracks a copy of a leaf from its update until its first read. The copy may be an ordinary value, such as a
/// forward function's argument or the fast weights of meta-learning, and then the program reads the result. If
/// it never does, the update was meant for the original.
struct Tensor::CopyUpdate {
  explicit CopyUpdate(std::weak_ptr<Node> original) : leaf(std::move(original)) {}
  ~CopyUpdate() {
    if (is_read || std::uncaught_exceptions() > 0) return;
    if (const std::shared_ptr<Node> node = leaf.lock()) node->has_discarded_update = true;
  }

  /// A copy that outlives the training loop is detected at its second gradient step.
  void record_gradient_step(std::string_view op) {
    const int64_t pass_count = get_thread_state<GraphState>().backward_pass_count;
    check(
        first_pass_count.value_or(pass_count) == pass_count,
        "{}: the tensor is a copy of a leaf or parameter, and nothing has read its previous gradient step, so "
        "the original is not being trained; update the original, or detach the copy",
        op);
    first_pass_count = pass_count;
  }

  std::weak_ptr<Node> leaf;
  std::optional<int64_t> first_pass_count;
  std::atomic<bool> is_read = false;
};

void Tensor::LeafOwnership::mark_update_read() const noexcept { update->is_read = true; }

Tensor& Tensor::update_value(std::string_view op, const std::function<Tensor(Tensor)>& compute) & {
  const std::shared_ptr<GradSlot> slot = requires_grad() ? state().slot : nullptr;
  const bool is_parameter = slot && slot->belongs_to_parameter();
  const bool is_leaf = slot && !is_parameter;
  const bool has_other_handles = state_.use_count() > 1;
  const bool is_copy = is_parameter || (is_leaf && !ownership_.token && has_other_handles);
  const bool has_owner = is_parameter || (is_copy && !edge().node->leaf_owner.expired());
  const bool is_forward = modes().phase == Phase::forward;
  if (has_owner && is_forward &&
      (grad_enabled() ? ownership_.is_gradient_read : ownership_.is_copied_with_grad_enabled)) {
    check(!is_parameter,
          "{}: the tensor is a copy of a parameter's value, so the parameter would not change; use "
          "Parameter::assign or an optimizer",
          op);
    fail(
        "{}: the tensor is a copy of a leaf, so the original would not change; update the original, use a "
        "Parameter, or detach the copy",
        op);
  }

  std::shared_ptr<CopyUpdate> update = std::move(ownership_.update);
  const std::weak_ptr<Node> original = is_copy && is_forward ? edge().node : nullptr;
  const bool may_keep_edge = requires_grad() && !grad_enabled() && !has_owner;
  // To keep the edge, `compute` gets a copy, which leaves this handle intact if it throws.
  Tensor result = may_keep_edge ? compute(*this) : compute(std::move(*this));
  // A leaf whose first handle is gone, such as an element of a list, passes to the handle that trains it.
  const auto is_training_step = [&] {
    return is_forward && (ownership_.is_copied_with_grad_enabled || ownership_.is_gradient_read ||
                          result.state().is_gradient_derived);
  };
  if (may_keep_edge && (!is_copy || is_training_step())) {
    Edge result_edge = edge();
    if (is_leaf && has_other_handles) result_edge.node = supersede_leaf(*result_edge.node);
    *this = Tensor(result.array(), std::move(result_edge), result.source(), slot);
    if (is_leaf) acquire_leaf_ownership();
  } else {
    *this = std::move(result);
    if (!original.expired()) update = std::make_shared<CopyUpdate>(original);
  }
  if (update && !update->is_read) {
    if (state().is_gradient_derived) update->record_gradient_step(op);
    ownership_.update = std::move(update);
  }
  return *this;
}

void Tensor::backward(const BackwardOptions& options) const { cairn::backward({*this}, {}, options); }

void Tensor::backward(const Tensor& gradient, const BackwardOptions& options) const {
  cairn::backward({*this}, {gradient}, options);
}

Tensor Tensor::grad() const {
  std::atomic_ref(ownership_.is_gradient_read).store(true, std::memory_order_relaxed);
  if (state().slot) return state().slot->get();
  check(!requires_grad(),
        "grad: only leaves and parameters store a gradient; for the result of {}, use "
        "cairn::grad or register_hook",
        requires_grad() ? edge().node->name() : "");
  return {};
}

void Tensor::zero_grad() const {
  if (state().slot) state().slot->set({});
}

HookHandle Tensor::register_hook(GradHook hook) const {
  check(requires_grad(), "register_hook: the tensor does not require a gradient");
  return edge().node->add_hook(edge().output, std::move(hook));
}

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  return fmt::format("{} {} {}{}{}", to_string(tensor.array()), tensor.dtype(), tensor.shape(),
                     tensor.device() == Device{} ? "" : " on " + to_string(tensor.device()),
                     tensor.requires_grad() ? ", requires grad" : "");
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) { return out << to_string(tensor); }

}  // namespace cairn
