// Checkpointing or offloading chosen modules of a model, with no change to the model's code or parameter names.
//
//   checkpoint_modules<nn::Gpt2Block>(model);
//   checkpoint_modules<nn::Gpt2Block>(model, {.keep = {"attention"}});
//   checkpoint_modules(model, {.names = {"*.mlp"}, .exclude = {"transformer.h.11"}});
#pragma once

#include "cairn/checkpoint/partition.h"
#include "cairn/checkpoint/policy.h"
#include "cairn/nn/module.h"

namespace cairn {

/// A module is chosen if it passes both `names` and `where`, as far as they are given. Patterns are shell globs
/// over the dotted names of `named_modules`, in which `*` also matches dots. Only "" matches the model itself.
struct ModuleSelection {
  std::vector<std::string> names{};
  std::function<bool(const std::string& name, const nn::Module& module)> where{};
  /// These modules and all below them keep their activations and are not replayed, even inside a chosen one.
  std::vector<std::string> exclude{};
  /// Of the outermost modules that the other fields choose, takes the first and then every k-th.
  int64_t every = 1;
  /// For `checkpoint_modules`: if not 0, the outermost modules chosen are divided into this many segments,
  /// and the calls of each segment form one region.
  int64_t segments = 0;

  /// This selection, among the modules that are a `Block`.
  template <std::derived_from<nn::Module> Block>
  ModuleSelection among() const {
    ModuleSelection narrowed = *this;
    narrowed.where = [also = where](const std::string& name, const nn::Module& module) {
      const nn::Module* candidate = &module;
      return dynamic_cast<const Block*>(candidate) != nullptr && (!also || also(name, module));
    };
    return narrowed;
  }
};

/// Makes each call of a chosen module a checkpoint region, unless it happens inside the call of another
/// with the same options. Returns the names of the outermost modules chosen. A later call adds to an earlier
/// one, and overrides it for the modules that it chooses or excludes and all below them.
///
/// Choosing nothing that can be called, or giving a pattern that matches nothing, is an error that changes
/// nothing.
std::vector<std::string> checkpoint_modules(nn::Module& model, const ModuleSelection& selection,
                                            const CheckpointOptions& options = {});

/// The same, among the modules that are a `Block`.
template <std::derived_from<nn::Module> Block>
std::vector<std::string> checkpoint_modules(nn::Module& model, const ModuleSelection& selection = {},
                                            const CheckpointOptions& options = {}) {
  return checkpoint_modules(model, selection.among<Block>(), options);
}
template <std::derived_from<nn::Module> Block>
std::vector<std::string> checkpoint_modules(nn::Module& model, const CheckpointOptions& options) {
  return checkpoint_modules<Block>(model, ModuleSelection{}, options);
}

/// Makes each call of a chosen module an `Offload` scope. If the module is checkpointed too, in either order,
/// the scope is around the region and takes its boundaries. `exclude` here only narrows the choice: excluding a
/// part of a chosen module is an error.
std::vector<std::string> offload_modules(nn::Module& model, const ModuleSelection& selection,
                                         const std::shared_ptr<OffloadStore>& store,
                                         const OffloadRules& rules = {});

template <std::derived_from<nn::Module> Block>
std::vector<std::string> offload_modules(nn::Module& model, const ModuleSelection& selection,
                                         const std::shared_ptr<OffloadStore>& store,
                                         const OffloadRules& rules = {}) {
  return offload_modules(model, selection.among<Block>(), store, rules);
}

/// The names of all callable modules that `selection` chooses, parents first. Errors start with `caller`.
std::vector<std::string> select_modules(std::string_view caller, nn::Module& model,
                                        const ModuleSelection& selection);

/// Makes each call of a chosen module a `Partition` scope. It acts on those that are checkpointed too.
/// `exclude` is as in `offload_modules`.
std::vector<std::string> partition_modules(nn::Module& model, const ModuleSelection& selection,
                                           const std::shared_ptr<const PartitionGroup>& group);

/// Undoes every `checkpoint_modules`, `offload_modules` and `partition_modules` for this model and all below
/// it.
void clear_checkpoints(nn::Module& model);

}  // namespace cairn
