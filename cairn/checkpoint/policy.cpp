#include "cairn/checkpoint/policy.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cairn/autograd/ops/detail/op_names.h"

namespace cairn {

OpName::OpName(std::string_view name) : text_(name) {
  if (get_builtin_op_names().contains(name)) return;
  fail(
      "checkpoint: no built-in op with a result of its own is called \"{}\"; name a custom op by an instance "
      "of it, or use one of: {}",
      name, fmt::format("{}", fmt::join(get_builtin_op_names(), ", ")));
}

OpName::OpName(CostClass cost_class) : cost_class_(cost_class) {
  constexpr std::array kNames{"memory_bound", "matmul", "convolution", "attention"};
  text_ = fmt::format("CostClass::{}", kNames.at(static_cast<size_t>(cost_class)));
}

void CheckpointOptions::validate() const {
  for (const OpName& name : offload) {
    const auto is_same = [&](const OpName& other) { return other.text() == name.text(); };
    check(std::none_of(keep.begin(), keep.end(), is_same), "checkpoint: \"{}\" is in both .keep and .offload",
          name.text());
    check(store != nullptr, "checkpoint: offloading \"{}\" needs a .store", name.text());
  }
}

Action CheckpointOptions::action_for(const OpInfo& op) const {
  for (const bool by_cost_class : {false, true}) {
    const auto selects = [&](const OpName& name) {
      return name.is_cost_class() == by_cost_class && name.matches(op);
    };
    if (std::any_of(keep.begin(), keep.end(), selects)) return Action::keep;
    if (std::any_of(offload.begin(), offload.end(), selects)) return Action::offload;
  }
  if (!policy) return Action::recompute;
  const Unrecorded unrecorded;
  const Action action = policy(op);
  check(action != Action::offload || store, "checkpoint: offloading \"{}\" needs a .store", op.name);
  return action;
}

CheckpointOptions keep_attention() { return {.keep = {CostClass::attention}}; }

CheckpointOptions recompute_cheap(double flops_per_byte) {
  check(flops_per_byte >= 0, "recompute_cheap: flops_per_byte must be 0 or more, not {}", flops_per_byte);
  return {.policy = [flops_per_byte](const OpInfo& op) {
    const bool cheap = static_cast<double>(op.flops) <= flops_per_byte * static_cast<double>(op.output_bytes);
    return cheap ? Action::recompute : Action::keep;
  }};
}

}  // namespace cairn
