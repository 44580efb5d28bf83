// A branch of a block is entered through column-parallel layers and left through a row-parallel one. Outside
// it, all ranks have the same values and the same gradients. Inside it, a replicated value has a partial
// gradient on each. Two ops cross that boundary, and each is the other's derivative, so derivatives of any
// order are correct.
#include "cairn/dist/tensor_parallel.h"

#include <set>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/attention.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/dist/communicator.h"
#include "cairn/dist/detail/batch_check.h"
#include "cairn/nn/detail/attention_hook.h"

namespace cairn::dist {
namespace {

struct BranchBoundary {
  ProcessGroup group;
  std::string name;
  std::shared_ptr<BatchCheck> batch_check;
  int branch_index;
};

/// The exit sums the ranks' partial results. The entry is the identity.
class BoundaryOp final : public Op {
 public:
  BoundaryOp(std::shared_ptr<const BranchBoundary> boundary, bool is_exit, bool for_gradient = false)
      : boundary_(std::move(boundary)), is_exit_(is_exit), for_gradient_(for_gradient) {}

  std::string_view name() const override { return is_exit_ ? "all_reduce" : "replicate"; }
  bool is_collective() const override { return is_exit_; }

  Arrays forward(std::span<Array> inputs) const override {
    if (!is_exit_) return {inputs[0]};
    const Array sum = std::move(inputs[0]).writable();
    boundary_->group.all_reduce(sum, sum, boundary_->name + (for_gradient_ ? " in backward" : "")).wait();
    return {sum};
  }

  Tensors backward(Backward& context) const override {
    if (is_exit_ && !for_gradient_)
      boundary_->batch_check->observe_output_gradient(boundary_->branch_index, context.grad().array());
    Tensors gradients;
    gradients.push_back(
        call(BoundaryOp(boundary_, !is_exit_, /*for_gradient=*/true), std::move(context.grad())));
    return gradients;
  }

 private:
  std::shared_ptr<const BranchBoundary> boundary_;
  bool is_exit_, for_gradient_;
};

/// Lets the column layers that read one tensor enter once, so that its gradient takes one all-reduce.
class InputCache {
 public:
  explicit InputCache(std::shared_ptr<const BranchBoundary> boundary) : boundary_(std::move(boundary)) {}

  Tensor enter(const Tensor& x) {
    if (!grad_enabled() || !x.requires_grad()) return x;
    if (std::shared_ptr<Node> node = entered_node_.lock();
        node && input_node_.lock() == x.edge().node && output_ == x.edge().output)
      return Tensor(x.array(), Edge{std::move(node)}, x.source());
    Tensor entered = call(BoundaryOp(boundary_, /*is_exit=*/false), x);
    input_node_ = x.edge().node;
    output_ = x.edge().output;
    entered_node_ = entered.edge().node;
    return entered;
  }

  void clear() { entered_node_.reset(); }

 private:
  std::shared_ptr<const BranchBoundary> boundary_;
  std::weak_ptr<Node> input_node_, entered_node_;
  int output_ = 0;
};

/// A branch under its full name.
struct Branch : nn::ParallelBranch {
  nn::Module* module = nullptr;  ///< The module that declares it, if any.
};

void validate(const Branch& branch, int rank_count, std::set<const void*>& seen) {
  check(!branch.columns.empty() && std::ranges::count(branch.columns, nullptr) == 0 && branch.row != nullptr,
        "tensor_parallel: {} needs one or more column layers and a row layer", branch.name);
  check(branch.kv_head_count >= 0 && branch.kv_head_count % rank_count == 0,
        "tensor_parallel: {} ranks cannot divide the {} key/value heads of {}", rank_count,
        branch.kv_head_count, branch.name);
  check(branch.kv_head_count == 0 || branch.module->is_callable(),
        "tensor_parallel: the attention {} must be declared by an nn::Layer", branch.name);
  const auto validate_layer = [&](const nn::Linear& layer, int64_t width) {
    for (const auto& [name, parameter] : layer.named_parameters()) {
      check(ParameterShard(parameter).placement() == nullptr && !ParameterShard(parameter).split().peers &&
                !parameter.grad().defined() && seen.insert(parameter.id()).second,
            "tensor_parallel: a {} in {} is tied, split, sharded or offloaded already, or has a gradient", name,
            branch.name);
    }
    check(width % rank_count == 0, "tensor_parallel: {} ranks cannot divide the {} features of {}", rank_count,
          width, branch.name);
  };
  const int64_t fused_count = branch.fused_projection_count;
  for (const nn::Linear* column : branch.columns) {
    check(fused_count > 0 && column->out_features() % fused_count == 0,
          "tensor_parallel: fused_projection_count={} does not divide the {} outputs of a layer of {}",
          fused_count, column->out_features(), branch.name);
    validate_layer(*column, column->out_features() / fused_count);
  }
  validate_layer(*branch.row, branch.row->in_features());
}

void split_branch(const Branch& branch, const std::shared_ptr<BatchCheck>& batch_check,
                  const std::shared_ptr<const Communicator>& communicator) {
  const ProcessGroup& group = batch_check->get_group();
  const auto boundary = std::make_shared<const BranchBoundary>(
      BranchBoundary{group, branch.name, batch_check, batch_check->add_branch(branch.name)});
  const auto input_cache = std::make_shared<InputCache>(boundary);
  const auto split_layer = [&](nn::Linear& layer, bool by_output, int64_t blocks) {
    const auto replicate = [boundary](const Tensor& value) {
      return call(BoundaryOp(boundary, /*is_exit=*/false), value);
    };
    for (nn::Adapter* adapter : layer.adapters()) adapter->split(communicator, by_output, blocks, replicate);
    ParameterShard(layer.weight)
        .split({communicator, by_output == (layer.layout == WeightLayout::out_in) ? 0 : 1, blocks});
    if (by_output && layer.bias.defined()) ParameterShard(layer.bias).split({communicator, 0, blocks});
  };

  for (nn::Linear* column : branch.columns) {
    split_layer(*column, /*by_output=*/true, branch.fused_projection_count);
    column->replace_forward([input_cache, boundary, is_first = column == branch.columns.front()](
                                const nn::Linear& layer, const Tensor& x) {
      if (is_first) {
        boundary->batch_check->observe_input(boundary->branch_index, x.array());
      } else {
        boundary->batch_check->observe_context(boundary->branch_index, x.array());
      }
      return layer.product(input_cache->enter(x), layer.bias);
    });
  }
  split_layer(*branch.row, /*by_output=*/false, 1);
  branch.row->replace_forward([input_cache, boundary](const nn::Linear& layer, const Tensor& x) {
    input_cache->clear();
    Tensor sum = call(BoundaryOp(boundary, /*is_exit=*/true), layer.product(x, {}));
    boundary->batch_check->observe_forward_end(boundary->branch_index);
    return layer.bias.defined() ? std::move(sum) + autocast(layer.bias) : sum;
  });

  if (branch.kv_head_count == 0) return;
  branch.module->set_call_scope("tensor parallel", [partition = RandomPartition{group.rank(), group.size()}] {
    return std::make_unique<Override<RandomPartition>>(head_partition(), partition);
  });
  branch.module->set_call_scope(".batch check", [boundary] {
    return std::make_unique<Override<nn::AttendHook>>(
        nn::get_attend_hook(), [&boundary = *boundary](const nn::AttendOptions& options) {
          boundary.batch_check->observe_attention(boundary.branch_index, options);
        });
  });
}

/// Branches that are split one at a time share their group's check, so that it runs once per pass, not per
/// branch.
std::shared_ptr<BatchCheck> get_shared_batch_check(const ProcessGroup& group) {
  auto& checks = get_thread_state<std::vector<std::weak_ptr<BatchCheck>>>();
  std::erase_if(checks, [](const auto& entry) { return entry.expired(); });
  for (const std::weak_ptr<BatchCheck>& entry : checks) {
    if (auto existing = entry.lock(); existing && existing->get_group() == group) return existing;
  }
  auto created = std::make_shared<BatchCheck>(group);
  checks.push_back(created);
  return created;
}

/// `seen` are the parameters that must not be split.
void split_branches(const std::vector<Branch>& branches, const std::shared_ptr<BatchCheck>& batch_check,
                    std::set<const void*> seen) {
  const ProcessGroup& group = batch_check->get_group();
  if (group.size() == 1) return;
  for (const Branch& branch : branches) validate(branch, group.size(), seen);
  const std::vector<RandomKey> states = group.exchange_values(default_generator().state(), "tensor_parallel");
  for (const RandomKey& state : states) {
    check(state == states.front(),
          "tensor_parallel: the ranks' default generators differ, and so would their weights and dropout; use "
          "the same seed on all ranks");
  }
  const std::shared_ptr<const Communicator> communicator = peers_of(group);
  for (const Branch& branch : branches) split_branch(branch, batch_check, communicator);
}

}  // namespace

Mesh make_mesh(const ProcessGroup& all, int tensor_ranks) {
  check(tensor_ranks > 0 && all.size() % tensor_ranks == 0,
        "tensor parallelism over {} ranks needs a multiple of {} processes, and there are {}; start more with "
        "mpirun",
        tensor_ranks, tensor_ranks, all.size());
  return {all.split(all.rank() % tensor_ranks), all.split(all.rank() / tensor_ranks)};
}

std::vector<std::string> tensor_parallel(nn::Module& model, const ProcessGroup& group) {
  std::vector<Branch> branches;
  std::vector<std::string> names;
  for (const auto& [path, module] : model.named_modules()) {
    auto* const declaring = dynamic_cast<nn::TensorParallelModule*>(module);
    if (declaring == nullptr) continue;
    for (nn::ParallelBranch& branch : declaring->get_tensor_parallel_plan()) {
      names.push_back(branch.name = nn::join_path(path, branch.name));
      branches.push_back({std::move(branch), module});
    }
  }
  check(!names.empty(),
        "tensor_parallel: no module of {} declares a plan; derive its blocks from nn::TensorParallelModule",
        model.type_name());
  std::set<const void*> once, tied;
  for (const auto& entry : model.all_parameters()) {
    if (!once.insert(entry.second.id()).second) tied.insert(entry.second.id());
  }
  split_branches(branches, std::make_shared<BatchCheck>(group), tied);
  return names;
}

void tensor_parallel(const std::vector<nn::Linear*>& columns, nn::Linear& row, const ProcessGroup& group,
                     const std::string& name) {
  split_branches({Branch{{.columns = columns, .row = &row, .name = name}}}, get_shared_batch_check(group), {});
}

}  // namespace cairn::dist
