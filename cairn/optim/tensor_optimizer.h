// The base class for optimizers that are written in tensor expressions. See examples/custom_optimizer.cpp.
#pragma once

#include "cairn/optim/optimizer.h"

namespace cairn::optim {

/// The operands of one update. All tensors are on one device, in f32 (f64 for an f64 parameter).
struct TensorUpdate {
  const Settings& settings;  ///< Of the parameter's group.
  int64_t step;              ///< The parameter's update count, from 1.
  const Tensor grad;
  Tensor value;     ///< Assign the new value to it.
  Tensors buffers;  ///< The state, in the order of its names; initially zeros. Assign the new state to them.
};

/// Derive from it, call `add_group` in the constructor, and implement `update`. Schedules, loss scaling,
/// sharding, offload, budgets and `TrainingState` then work with the optimizer.
class TensorOptimizer : public Optimizer {
 public:
  std::string_view name() const final { return name_; }
  std::span<const std::string_view> buffer_names(const Settings& /*settings*/) const final { return views_; }

 protected:
  /// `name` and `buffer_names` identify the optimizer and its state tensors in saves and reports.
  TensorOptimizer(std::string name, std::vector<std::string> buffer_names);

  /// Computes the new `value` and `buffers`, which must retain their shapes. It runs without gradient recording
  /// and autocast. If `is_elementwise`, the operands may be any corresponding ranges of elements, and it may be
  /// called several times per parameter and step.
  virtual void update(TensorUpdate& operands) = 0;

 private:
  void apply(std::span<Update> updates) final;
  void apply_to_tile(const Update& target);

  std::string name_;
  std::vector<std::string> buffer_names_;
  std::vector<std::string_view> views_;  // Of `buffer_names_`, whose elements a move does not relocate.
};

}  // namespace cairn::optim
