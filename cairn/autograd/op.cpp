#include "cairn/autograd/op.h"

#include <algorithm>
#include <chrono>

#include "cairn/autograd/detail/graph.h"
#include "cairn/autograd/detail/tiled.h"
#include "cairn/autograd/profiler.h"
#include "cairn/tensor/observer.h"

namespace cairn {
namespace {

void validate(const Op& op, const Tensors& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) fail("{}: input {} is an undefined tensor", op.name(), i);
    if (inputs[i].device() != inputs[0].device()) {
      fail("{}: inputs are on different devices: {} and {}", op.name(), inputs[0].device(), inputs[i].device());
    }
  }
}

/// A node for the op, or null if no gradient can flow through it.
std::shared_ptr<Node> make_node(const OpPtr& op, const Tensors& inputs) {
  if (!grad_enabled() || std::none_of(inputs.begin(), inputs.end(), std::mem_fn(&Tensor::requires_grad)))
    return nullptr;
  auto node = std::make_shared<Node>();
  node->op = op;
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) node->inputs.push_back(input.edge());
  if (modes().recorder != nullptr) node->region = modes().recorder->region();
  if (const auto& annotation = current_annotation()) node->annotations.push_back(annotation);
  return node;
}

/// The heap memory of a node, of its op and saved storages, and of its step in a backward pass.
int64_t estimate_record_bytes(const Node& node) {
  return 560 + 32 * std::ssize(node.inputs) + 130 * std::ssize(node.outputs) + 160 * std::ssize(node.slots);
}

/// Fills the slots that the op chose among its inputs, or among its outputs.
void fill_slots(Node& node, bool outputs, const Tensors& tensors) {
  for (Node::Slot& slot : node.slots) {
    if (slot.choice.is_output != outputs) continue;
    if (slot.choice.index < 0 || slot.choice.index >= std::ssize(tensors)) {
      fail("{}: cannot save {} {} of {}", node.name(), outputs ? "output" : "input", slot.choice.index,
           tensors.size());
    }
    Saved saved = save(tensors[slot.choice.index]);
    slot.saved = {std::move(saved.source), saved.layout};
    if (Observer::any())
      Observer::notify(&Observer::saved, tensors[slot.choice.index].array(), node.name(), slot.saved.source);
  }
}

/// A view has the source of its base. A proxy is its own source, since no policy could store it.
std::shared_ptr<Source> find_view_source(const Array& result, const Tensors& bases) {
  if (find_proxied(result) != nullptr) return keep(result.storage());
  for (const Tensor& base : bases) {
    if (base.defined() && base.array().storage() == result.storage()) return base.source();
  }
  return nullptr;
}

}  // namespace

int Saver::input_count() const { return static_cast<int>(node_.inputs.size()); }

bool Saver::needs(int i) const { return 0 <= i && i < input_count() && node_.inputs[i].node != nullptr; }

void Saver::add(Choice choice) {
  std::vector<Node::Slot>& slots = node_.slots;
  if (std::any_of(slots.begin(), slots.end(), [&](const Node::Slot& slot) { return slot.choice == choice; }))
    return;
  slots.push_back({choice, {}});
}

Tensors Op::backward(Backward& /*context*/) const {
  fail("{}: the op has no backward rule; detach its inputs or define one", name());
}

int64_t Op::flops(std::span<const Array> inputs) const {
  if (cost_class() == CostClass::matmul && inputs.size() >= 2 && inputs[0].dim() >= 1 && inputs[1].dim() >= 2) {
    const int64_t inner_size = std::max<int64_t>(inputs[0].size(-1), 1);
    return 2 * (inputs[0].numel() / inner_size) * inputs[1].size(-2) * inputs[1].size(-1);
  }
  int64_t largest = 0;
  for (const Array& input : inputs) largest = std::max(largest, input.numel());
  return largest;
}

Arrays run_forward(const Op& op, std::span<Array> inputs) {
  const Observed observed(Activity::Kind::op, op);
  const Override<Modes> bare(modes(), {});
  Profiler* profiler = bare.outer().profiler;
  if (profiler == nullptr && !Observer::any()) return op.forward(inputs);

  const int64_t flops = profiler != nullptr ? op.flops(inputs) : 0;
  const auto start = std::chrono::steady_clock::now();
  Arrays outputs = op.forward(inputs);
  if (profiler != nullptr && !outputs.empty() && outputs[0].defined())
    stream(outputs[0].device()).synchronize();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  if (profiler != nullptr) profiler->add(op.name(), bare.outer().phase, {1, flops, elapsed.count()});
  Observer::notify(&Observer::produced, outputs);
  return outputs;
}

Tensors dispatch(const OpPtr& op, Tensors inputs) {
  validate(*op, inputs);
  std::vector<std::unique_ptr<Scope>> uses;
  bool is_gradient_derived = false;
  for (const Tensor& input : inputs) {
    is_gradient_derived |= input.state().is_gradient_derived;
    if (std::unique_ptr<Scope> use = input.source() ? input.source()->use() : nullptr)
      uses.push_back(std::move(use));
  }
  const std::shared_ptr<Node> node = make_node(op, inputs);
  if (node) {
    Saver saver(*node);
    op->save(saver);
    fill_slots(*node, false, inputs);
  }
  Recorder* recorder = op->pure() ? modes().recorder : nullptr;
  if (recorder != nullptr) recorder->record_inputs(*op, inputs);

  // Release the inputs, so that `forward` is the sole owner of each that was not saved.
  Arrays arrays;
  arrays.reserve(inputs.size());
  for (Tensor& input : inputs) {
    arrays.push_back(input.array());
    if (!input.source()) input = {};
  }
  Arrays results;
  try {
    results = run_forward(*op, arrays);
    for (const Array& result : results) {
      if (!result.defined()) fail("{}: forward returned an undefined array", op->name());
    }
  } catch (...) {
    if (recorder != nullptr) recorder->record_outputs(op, {});  // So that it releases the inputs.
    throw;
  }

  Tensors outputs;
  outputs.reserve(results.size());
  for (Array& result : results) {
    Edge edge;
    if (node) {
      if (is_floating(result.dtype())) edge = {node, static_cast<int>(outputs.size())};
      node->outputs.emplace_back(result);
    }
    std::shared_ptr<Source> source = find_view_source(result, inputs);
    outputs.emplace_back(std::move(result), std::move(edge), std::move(source));
    outputs.back().state().is_gradient_derived |= is_gradient_derived;
  }
  if (recorder != nullptr) recorder->record_outputs(op, outputs);
  if (node) {
    fill_slots(*node, true, outputs);
    node->record_bytes.add(estimate_record_bytes(*node));
  }
  return outputs;
}

}  // namespace cairn
