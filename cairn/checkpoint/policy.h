// Selective checkpointing: which results of a region are kept, recomputed or offloaded.
//
//   checkpoint({.keep = {"gelu", CostClass::matmul}}, block, x);
//   checkpoint_modules<Block>(model, recompute_cheap());
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cairn/autograd/op.h"
#include "cairn/checkpoint/offload.h"

namespace cairn {

/// How backward gets an op's results. One that backward does not need costs nothing, whichever is chosen.
enum class Action : uint8_t { recompute, keep, offload };

/// An op that has just run, as a policy sees it.
struct OpInfo {
  std::string_view name{};
  int64_t flops = 0;
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;  ///< Of all the storages that it made. Never 0: the policy is not called for views.
  CostClass cost_class = CostClass::memory_bound;
};

/// Also called while a backward pass is recorded, so it must not refer to objects that the graph outlives.
using CheckpointPolicy = std::function<Action(const OpInfo&)>;

/// Selects ops by name or by cost class. A name must exist, so that a misspelling is an error.
class OpName {
 public:
  /// Throws, listing the names, unless a built-in op that makes a storage has this one.
  OpName(std::string_view name);
  OpName(const char* name) : OpName(std::string_view(name)) {}
  OpName(const std::string& name) : OpName(std::string_view(name)) {}
  /// A custom op is named by an instance.
  OpName(const Op& op) : text_(op.name()) {}
  /// Every op, built-in or custom, that declares this class.
  OpName(CostClass cost_class);

  const std::string& text() const { return text_; }
  bool is_cost_class() const { return cost_class_.has_value(); }
  bool matches(const OpInfo& op) const { return cost_class_ ? op.cost_class == cost_class_ : op.name == text_; }

 private:
  std::string text_;
  std::optional<CostClass> cost_class_;
};

/// By default everything is recomputed. A name takes precedence over a cost class.
struct CheckpointOptions {
  std::vector<OpName> keep{};
  std::vector<OpName> offload{};
  CheckpointPolicy policy{};  ///< Decides for the ops that neither list selects.
  /// Where offloaded results go. Those that `rules` excludes stay in memory.
  std::shared_ptr<OffloadStore> store{};
  OffloadRules rules{};

  bool is_selective() const { return !keep.empty() || !offload.empty() || policy; }
  /// Throws if an op is in both lists, or if there is no store to offload to.
  void validate() const;
  Action action_for(const OpInfo& op) const;
};

/// No op of `CostClass::attention` is replayed. Its cost grows with the square of the length, and its result
/// does not.
CheckpointOptions keep_attention();

/// Recomputes only the ops that do at most this much arithmetic for each byte that keeping them would take:
/// by default elementwise ops, norms and softmax, but no matrix product or attention of a real size.
CheckpointOptions recompute_cheap(double flops_per_byte = 4);

}  // namespace cairn
