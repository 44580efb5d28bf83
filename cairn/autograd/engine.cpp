// Reverse-mode differentiation. A pass sorts the nodes that the outputs depend on, newest first, and selects
// those that lead to a requested gradient. For each of them it then runs the backward rule, and adds the
// results to the gradient sums of the node's inputs.
//
// It runs on the calling thread, so the forward pass alone determines the order of every sum. Checkpointing,
// offloading and sharding take part through `SavedTensorReader` and `BackwardListener`.
#include "cairn/autograd/engine.h"

#include <algorithm>
#include <unordered_map>

#include "cairn/autograd/detail/backward_listener.h"
#include "cairn/autograd/detail/saved_tensor_reader.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/tensor/observer.h"

namespace cairn {
namespace {

/// The steps of one pass, in execution order.
class BackwardPlan {
 public:
  /// With `targets`, the pass returns their gradients. Without, it stores those of all leaves.
  BackwardPlan(std::string_view caller, const Tensors& outputs, const Tensors* targets, bool is_recorded)
      : caller_(caller), targets_(targets) {
    sort_nodes(outputs);
    if (targets != nullptr) mark_targets();
    // From the oldest node to the newest, so that each step finds its inputs planned.
    for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) plan_step(*step, is_recorded);
    for (const Tensor& output : outputs) get_step(output).sums[output.edge().output].count_use(nullptr);
  }
  BackwardPlan(const BackwardPlan&) = delete;
  BackwardPlan& operator=(const BackwardPlan&) = delete;

  std::string_view caller() const { return caller_; }
  const Tensors* targets() const { return targets_; }
  std::span<BackwardStep> steps() { return steps_; }
  BackwardStep& get_step(const Tensor& tensor) { return steps_[indices_.at(tensor.edge().node.get())]; }
  /// The range of the indices in `targets` that refer to `node`.
  auto find_targets(const Node& node) const { return target_indices_.equal_range(&node); }

 private:
  /// Nodes are created after their inputs, so the reverse order of creation is a topological order.
  void sort_nodes(const Tensors& outputs) {
    const auto visit = [&](const std::shared_ptr<Node>& node) {
      if (node && indices_.try_emplace(node.get()).second) steps_.push_back({node});
    };
    for (const Tensor& output : outputs) {
      check(output.requires_grad(),
            "{}: the output does not depend on anything that requires a gradient; is it "
            "detached, frozen or computed under NoGrad?",
            caller_);
      visit(output.edge().node);
    }
    size_t input_count = 0, output_count = 0;
    for (size_t next = 0; next < steps_.size();) {
      const Node& node = *steps_[next++].node;
      for (const Edge& input : node.inputs) visit(input.node);
      input_count += node.inputs.size();
      output_count += node.outputs.size();
    }
    std::sort(steps_.begin(), steps_.end(),
              [](const BackwardStep& a, const BackwardStep& b) { return a.node->sequence > b.node->sequence; });
    for (size_t i = 0; i < steps_.size(); ++i) indices_[steps_[i].node.get()] = i;
    inputs_.reserve(input_count);
    sums_.reserve(output_count);
  }

  void mark_targets() {
    for (size_t i = 0; i < targets_->size(); ++i) {
      const Tensor& target = (*targets_)[i];
      check(target.requires_grad(), "grad: input {} does not require a gradient", i);
      if (!indices_.contains(target.edge().node.get())) continue;
      get_step(target).is_target = true;
      target_indices_.emplace(target.edge().node.get(), i);
    }
  }

  void plan_step(BackwardStep& step, bool is_recorded) {
    const Node& node = *step.node;
    step.stores_gradient = targets_ == nullptr && !node.op;
    for (int i = 0; i < std::ssize(node.outputs); ++i) sums_.emplace_back(node, i, is_recorded);
    step.sums = std::span(sums_).last(node.outputs.size());

    for (const Edge& edge : node.inputs) {
      BackwardStep* input = edge.node ? &steps_[indices_[edge.node.get()]] : nullptr;
      if (input != nullptr && !input->needs_gradient()) input = nullptr;
      inputs_.push_back(input);
      if (input == nullptr) continue;
      if (!edge.node->op) check_leaf_use(caller_, *edge.node, node);
      step.runs_rule = true;
      ++input->pending_use_count;
      input->sums[edge.output].count_use(&node);
    }
    step.inputs = std::span(inputs_).last(node.inputs.size());

    const auto is_freed = [](const Node::Slot& slot) { return !slot.saved.source; };
    if (step.runs_rule && std::any_of(node.slots.begin(), node.slots.end(), is_freed))
      fail("{}: an earlier pass freed the tensors that {} saved; give that pass retain_graph", caller_,
           node.name());
  }

  std::string_view caller_;
  const Tensors* targets_;
  std::vector<BackwardStep> steps_;
  std::unordered_map<const Node*, size_t> indices_;  // In `steps_`.
  std::unordered_multimap<const Node*, size_t> target_indices_;
  // The steps have spans of these two, so they never grow beyond their reserved capacity.
  std::vector<BackwardStep*> inputs_;
  std::vector<GradientSum> sums_;
};

/// Ends the forward pass, and returns the modes in which backward rules run.
Modes begin_backward(bool is_recorded) {
  if (modes().recorder != nullptr) modes().recorder->end_forward();
  ++get_thread_state<GraphState>().backward_pass_count;
  Modes backward_modes = modes();
  backward_modes.grad_enabled = is_recorded;
  backward_modes.autocast.reset();
  backward_modes.phase = Phase::backward;
  return backward_modes;
}

class BackwardPass {
 public:
  BackwardPass(std::string_view caller, const Tensors& outputs, const Tensors* targets,
               const BackwardOptions& options)
      : is_recorded_(options.create_graph),
        plan_(caller, outputs, targets, is_recorded_),
        results_(targets != nullptr ? targets->size() : 0),
        modes_(modes(), begin_backward(is_recorded_)),
        observed_(Activity{Activity::Kind::backward, caller}),
        saved_tensors_(caller, plan_.steps(), options.retain_graph.value_or(is_recorded_)) {}

  /// Returns the gradients of the targets.
  Tensors run(const Tensors& outputs, const Tensors& output_grads) {
    add_output_gradients(outputs, output_grads);
    const std::span<BackwardStep> steps = plan_.steps();
    listeners_.start(steps, /*stores_gradients=*/plan_.targets() == nullptr);
    for (size_t i = 0; i < steps.size(); ++i) {
      if (!steps[i].needs_gradient() || steps[i].is_finished) continue;
      listeners_.before_step(i, steps[i]);
      finish_gradients(steps[i]);
      if (steps[i].runs_rule) run_rule(i);
    }
    listeners_.finish();
    transaction_.commit();
    return std::move(results_);
  }

  const BackwardListeners& listeners() const { return listeners_; }

 private:
  void add_output_gradients(const Tensors& outputs, const Tensors& grads) {
    check(grads.empty() || grads.size() == outputs.size(), "{}: got {} gradients for {} outputs",
          plan_.caller(), grads.size(), outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor& output = outputs[i];
      const bool is_provided = !grads.empty() && grads[i].defined();
      if (is_provided) {
        check(grads[i].shape() == output.shape(), "{}: the gradient has shape {}, but the output has shape {}",
              plan_.caller(), grads[i].shape(), output.shape());
      } else {
        check(output.numel() == 1, "{}: an output of shape {} needs a gradient; or reduce it to one element",
              plan_.caller(), output.shape());
      }
      const BackwardStep& step = plan_.get_step(output);
      if (step.needs_gradient())
        step.sums[output.edge().output].add(is_provided ? grads[i] : ones_like(output));
    }
  }

  /// All uses of the node's outputs have added their terms.
  void finish_gradients(BackwardStep& step) {
    step.is_finished = true;
    for (GradientSum& sum : step.sums) sum.finish();
    // A copy, because a hook may add or remove hooks.
    for (const Node::Hook& hook : std::vector(step.node->hooks)) run_hook(hook, step.sums[hook.output].value());
    if (step.is_target) {
      for (auto [target, end] = plan_.find_targets(*step.node); target != end; ++target)
        results_[target->second] = step.sums[(*plan_.targets())[target->second].edge().output].value();
    }
    if (step.stores_gradient) transaction_.store(*step.node, step.sums[0]);
    if (!step.runs_rule) clear_gradients(step);
  }

  void run_hook(const Node::Hook& hook, Tensor& gradient) const {
    if (!gradient.defined() || !*hook.function) return;
    const Tensor replacement = GradHook(*hook.function)(gradient);
    if (!replacement.defined()) return;
    check(replacement.shape() == gradient.shape(), "{}: a hook returned shape {} for a gradient of shape {}",
          plan_.caller(), replacement.shape(), gradient.shape());
    gradient = (is_recorded_ ? replacement : replacement.detach()).to(gradient.device()).to(gradient.dtype());
  }

  static void clear_gradients(const BackwardStep& step) {
    for (GradientSum& sum : step.sums) (void)sum.take();
  }

  void run_rule(size_t index) {
    const BackwardStep& step = plan_.steps()[index];
    const Node& node = *step.node;
    saved_tensors_.begin_rule(index);
    const Observed observed(Activity::Kind::rule, *node.op);
    Tensors gradients;  // Stays empty if no gradient has reached the node.
    if (std::any_of(step.sums.begin(), step.sums.end(), std::mem_fn(&GradientSum::has_terms))) {
      Backward context(step, saved_tensors_, is_recorded_);
      gradients = node.op->backward(context);
      if (gradients.size() != node.inputs.size())
        fail("{}: backward returned {} gradients for {} inputs", node.name(), gradients.size(),
             node.inputs.size());
    }
    clear_gradients(step);
    saved_tensors_.end_rule(step);

    for (size_t i = 0; i < step.inputs.size(); ++i) {
      BackwardStep* input = step.inputs[i];
      if (input == nullptr) continue;
      if (!gradients.empty() && gradients[i].defined()) {
        const Shape& shape = input->node->outputs[node.inputs[i].output].shape;
        if (!broadcasts_to(shape, gradients[i].shape()))
          fail("{}: backward returned shape {} for input {} of shape {}", node.name(), gradients[i].shape(), i,
               shape);
        step.get_input_sum(i).add(std::move(gradients[i]));
      }
      // A leaf is finished at its last use, so accumulation never needs two complete sets of gradients.
      if (--input->pending_use_count == 0 && !input->node->op) finish_gradients(*input);
    }
  }

  bool is_recorded_;
  BackwardPlan plan_;
  Tensors results_;
  Override<Modes> modes_;
  Observed observed_;
  BackwardListeners listeners_;  // Destroyed after `transaction_`: a listener finalizes the reduced gradients.
  GradientTransaction transaction_;
  SavedTensorReader saved_tensors_;
};

}  // namespace

void backward(const Tensors& outputs, const Tensors& output_grads, const BackwardOptions& options) {
  if (required_listener_factory() != nullptr && !outputs.empty() &&
      std::none_of(outputs.begin(), outputs.end(), std::mem_fn(&Tensor::requires_grad))) {
    // A constant loss is an error only if no other rank's loss depends on the model either.
    BackwardPass empty_pass("backward", {}, nullptr, options);
    empty_pass.run({}, {});
    if (empty_pass.listeners().has_work()) return;
  }
  BackwardPass("backward", outputs, nullptr, options).run(outputs, output_grads);
}

Tensors grad(const Tensors& outputs, const Tensors& inputs, const GradOptions& options) {
  Tensors gradients = BackwardPass("grad", outputs, &inputs, {options.retain_graph, options.create_graph})
                          .run(outputs, options.output_grads);
  for (size_t i = 0; i < gradients.size(); ++i) {
    check(options.allow_unused || gradients[i].defined(),
          "grad: the outputs do not depend on input {}; set allow_unused to get an undefined tensor for it", i);
  }
  return gradients;
}

}  // namespace cairn
