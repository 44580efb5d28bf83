// Optional base classes, through which a module describes its structure to tensor parallelism and to LoRA.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace cairn::nn {

class Linear;

/// Layers that tensor parallelism splits together, such as those of one MLP. The code between `columns` and
/// `row` must have no parameters, and must process each feature, or each head, independently of the others.
struct ParallelBranch {
  /// Column-parallel: each rank computes a partition of their outputs.
  std::vector<Linear*> columns{};
  /// Row-parallel: it takes that partition as its input, and its output is summed over the ranks.
  Linear* row = nullptr;
  /// How many equal projections each column layer concatenates, such as 3 for a fused query, key and value.
  int64_t fused_projection_count = 1;
  /// The number of key/value heads if the branch is an attention, and otherwise 0. Heads are never divided.
  int64_t kv_head_count = 0;
  /// Appended to the module's path, to distinguish its branches.
  std::string name{};
};

/// A module's branches, in the order in which `forward` runs them.
using TensorParallelPlan = std::vector<ParallelBranch>;

/// A module that `dist::tensor_parallel` can split. Derive from it publicly, in addition to `Layer`.
class TensorParallelModule {
 public:
  virtual ~TensorParallelModule() = default;
  /// Omit the layers of any child that declares a plan of its own.
  virtual TensorParallelPlan get_tensor_parallel_plan() = 0;
};

/// A model with an output layer, which LoRA's target "all-linear" excludes.
class ModelWithHead {
 public:
  virtual ~ModelWithHead() = default;
  virtual Linear& head() = 0;
};

}  // namespace cairn::nn
