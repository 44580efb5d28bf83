#include "cairn/autograd/detail/graph.h"

#include <atomic>

namespace cairn {

Node::Node() {
  static std::atomic<uint64_t> created = 0;
  sequence = created.fetch_add(1, std::memory_order_relaxed);
}

Node::~Node() {
  for (Edge& input : inputs) drop_iteratively(std::move(input.node));
}

HookHandle Node::add_hook(int output, GradHook hook) {
  std::erase_if(hooks, [](const Hook& old) { return !*old.function; });
  hooks.push_back({output, std::make_shared<GradHook>(std::move(hook))});
  return HookHandle(hooks.back().function);
}

std::shared_ptr<Node> make_leaf(const ValueType& value, const std::shared_ptr<GradSlot>& slot) {
  auto node = std::make_shared<Node>();
  node->outputs.emplace_back(value);
  node->leaf = slot;
  return node;
}

std::shared_ptr<Node> supersede_leaf(Node& leaf) {
  std::shared_ptr<Node> successor = make_leaf(leaf.outputs[0], leaf.leaf.lock());
  successor->hooks = leaf.hooks;
  leaf.superseded_at = std::min(leaf.superseded_at, successor->sequence);
  return successor;
}

void check_leaf_use(std::string_view caller, Node& leaf, const Node& consumer) {
  check(
      consumer.sequence < leaf.superseded_at,
      "{}: {} read a stale copy of a leaf that was updated through another handle; use a Parameter, or detach "
      "the copy",
      caller, consumer.name());
  check(!leaf.has_discarded_update || !leaf.has_discarded_update.exchange(false),
        "{}: a copy of a leaf or parameter of shape {} was updated and then discarded, so the original did not "
        "change; update the original by reference, or use Parameter::assign or an optimizer",
        caller, leaf.outputs[0].shape);
}

void drop_iteratively(std::shared_ptr<const void> reference) {
  using Queue = std::vector<std::shared_ptr<const void>>;
  if (!reference) return;
  Queue*& active = get_thread_state<GraphState>().release_queue;
  if (active != nullptr) {
    active->push_back(std::move(reference));
    return;
  }
  Queue queue;
  const Override<Queue*> draining(active, &queue);
  reference.reset();
  while (!queue.empty()) {
    reference = std::move(queue.back());
    queue.pop_back();
    reference.reset();
  }
}

}  // namespace cairn
