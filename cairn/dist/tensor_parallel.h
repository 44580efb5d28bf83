// Tensor parallelism (Shoeybi et al., 2019): each rank of a group computes some of every block's attention
// heads and some of its MLP's width.
//
//   const dist::Mesh mesh = dist::make_mesh(dist::world(), /*tensor_ranks=*/2);
//   dist::tensor_parallel(model, mesh.tensor);
//   dist::fully_shard<nn::Gpt2Block>(model, mesh.data);
//
// The group's ranks must build the same model and give it the same batches. They then get the same activations
// between blocks and the same loss: a single process's, dropout included, except for the order of sums. If
// their inputs or targets differ, forward or backward throws on all of them.
#pragma once

#include "cairn/dist/process_group.h"
#include "cairn/nn/interfaces.h"
#include "cairn/nn/linear.h"

namespace cairn::dist {

/// This rank's two groups.
struct Mesh {
  ProcessGroup data{};    ///< The ranks that have the same weights, and run different batches.
  ProcessGroup tensor{};  ///< The ranks that run the same batch. They are adjacent, so usually on one host.
};

/// A collective. `tensor_ranks` must divide the size of `all`.
Mesh make_mesh(const ProcessGroup& all, int tensor_ranks);

/// Splits the branches that each `nn::TensorParallelModule` in `model` declares, and returns their names.
/// `MultiheadAttention` and the MLPs and attentions of the built-in models declare theirs. Parameters keep
/// their names and store this rank's partition (see `ParameterShard::split`); all others stay replicated.
///
/// A collective. Call it after adding adapters, and before sharding or making an optimizer. It throws, and
/// changes nothing, if there is no such module, if the group's size does not divide the key/value heads or an
/// MLP's width, or if the ranks' default generators differ.
std::vector<std::string> tensor_parallel(nn::Module& model, const ProcessGroup& group);

/// The same for one `nn::ParallelBranch` that no module declares. `name` labels the collectives.
void tensor_parallel(const std::vector<nn::Linear*>& columns, nn::Linear& row, const ProcessGroup& group,
                     const std::string& name);

}  // namespace cairn::dist
