// What all optimizers share: parameter groups, their settings, the state of each parameter, and the step.
//
// An optimizer updates this rank's shard of each parameter; an ordinary parameter is its own shard. Values,
// gradients and state are evictable, and the step needs memory for a few tiles of them. The update runs on the
// parameter's device wherever they are stored, so budgets and offload change no bit.
#pragma once

#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "cairn/autograd/parameter_shard.h"
#include "cairn/tensor/memory/evictable.h"

namespace cairn::optim {

/// A group's hyperparameters by name. "lr" is always among them.
using Settings = std::map<std::string, double, std::less<>>;

/// An optimizer's state for one parameter.
struct ParameterState {
  int64_t steps = 0;  ///< The updates so far. A step in which the parameter has no gradient does not count.
  /// Empty until the first update. This rank's shard of each, in f32 (f64 for an f64 parameter).
  Arrays buffers{};
};

struct OptimizerOffloadOptions {
  /// Stores the state on the CPU and updates there, which takes no device memory for the state. It changes the
  /// rounding: results are those of an update on the CPU.
  bool update_on_cpu = false;
};

/// The base of all optimizers. To write one in tensor expressions, derive from `TensorOptimizer`.
class Optimizer {
 public:
  Optimizer() = default;
  Optimizer(Optimizer&&) = default;
  Optimizer& operator=(Optimizer&&) = default;
  virtual ~Optimizer() = default;

  /// Updates, in place, each parameter that has a gradient. After an error, either no parameter has changed, or
  /// the optimizer rejects steps and saves until a save is loaded. Gradients are validated first and, if
  /// nothing is evicted, memory is allocated first. If an offload disk fills after the first step, the step
  /// completes in memory and then throws.
  void step();
  /// Frees the gradients.
  void zero_grad();

  /// Stores the state in `store`, in host memory or on disk, between updates. Null restores the default: the
  /// state is on the device unless a `MemoryBudget` evicts it.
  void offload(std::shared_ptr<OffloadStore> store, const OptimizerOffloadOptions& options = {});
  /// The device on which the parameter's update runs.
  Device state_device(const Parameter& parameter) const {
    return options_.update_on_cpu ? Device{} : parameter.device();
  }

  /// The parameters of all groups, each once.
  const Parameters& parameters() const { return parameters_; }
  size_t group_count() const { return groups_.size(); }
  std::span<const Parameter> parameters(size_t group) const;

  const Settings& settings(size_t group = 0) const;
  /// Changes the named settings of a group. If that changes which buffers it needs, its state starts afresh.
  void configure(const Settings& changes, size_t group = 0);
  double lr(size_t group = 0) const { return settings(group).at("lr"); }
  /// Under a schedule, this sets the current rate, and the schedule continues from it.
  void set_lr(double lr, size_t group = 0) { configure({{"lr", lr}}, group); }
  /// `configure` for loading a save: a schedule does not take the rate as a change to follow.
  void restore_settings(const Settings& changes, size_t group = 0);
  /// How many times `configure` or `set_lr` has changed the group's rate.
  int64_t lr_change_count(size_t group = 0) const { return get_group(group).lr_change_count; }

  /// These two restore evicted state.
  ParameterState state(const Parameter& parameter) const;
  Array buffer(const Parameter& parameter, size_t index) const;
  int64_t steps(const Parameter& parameter) const { return get_intact_state(parameter).steps; }
  /// A buffer may also be unsharded, and then only this rank's shard is stored.
  void set_state(const Parameter& parameter, ParameterState state);
  /// This rank's shard of a buffer, to read or to overwrite tile by tile.
  EvictableArray& get_buffer(const Parameter& parameter, size_t index);
  /// Sets the step count and, if it is positive, buffers of zeros that take no memory until they are pinned.
  void reset_state(const Parameter& parameter, int64_t steps = 0);

  virtual std::string_view name() const = 0;
  /// The buffers that each parameter of a group with these settings needs. They start as zeros.
  virtual std::span<const std::string_view> buffer_names(const Settings& settings) const = 0;
  /// An optimizer that is not elementwise may choose other shapes than the parameter's, such as one element per
  /// row. Such a buffer is replicated on all ranks.
  virtual Shape get_buffer_shape(const Parameter& parameter, size_t /*index*/) const {
    return parameter.shape();
  }
  /// Throws if a value is out of range. By default, all must be finite and not negative.
  virtual void validate(const Settings& settings) const;
  /// Whether an element's update depends on no other element. If so, it runs on shards and tiles. If not, it
  /// receives entire parameters: sharded ones are gathered through host memory, and split ones are an error.
  virtual bool is_elementwise() const { return false; }

 protected:
  /// The operands of one parameter's update, or a range of their rows. `value` and the buffers are contiguous,
  /// and are to be overwritten.
  struct Update {
    size_t group;
    Array value, grad;
    std::span<const Array> buffers;
    int64_t step;  ///< Counts from 1.
  };

  /// Absent and duplicate parameters are skipped. One that is in another group is an error.
  void add_group(const Parameters& parameters, Settings settings);
  /// The updates are in order of group. Allocate any memory before the first write.
  virtual void apply(std::span<Update> updates) = 0;
  /// For an `apply` that can throw after it has written a result: call this before the first write.
  void begin_writing() { has_written_ = true; }

 private:
  struct Group {
    Settings settings;
    size_t first, count;  // In `parameters_` and `states_`.
    int64_t lr_change_count = 0;
  };

  struct State {
    size_t group = 0;
    int64_t steps = 0;
    std::vector<EvictableArray> buffers{};
    bool is_torn = false;  // A step failed after its first write.
  };

  bool is_buffer_sharded(const Parameter& parameter, size_t index) const;
  ArrayType get_buffer_type(const Parameter& parameter, size_t index) const;
  /// Converts a buffer to the dtype and the shard that the parameter has now.
  Array convert_buffer(const Parameter& parameter, size_t index, Array buffer) const;
  /// Creates the missing buffers, and gives all the current type and placement.
  void prepare_buffers(const Parameter& parameter, State& state) const;
  /// `arrays` are the value, the buffers and the gradient.
  static Update make_update(const State& state, const Arrays& arrays);
  /// Updates copies of `arrays` that are gathered or on the CPU, and copies the results back.
  void apply_to_copies(const Parameter& parameter, const State& state, const Arrays& arrays);
  const State& get_intact_state(const Parameter& parameter) const;
  const Group& get_group(size_t index) const;
  size_t get_index(const Parameter& parameter) const;

  std::vector<Group> groups_;
  Parameters parameters_;
  std::vector<State> states_;
  std::shared_ptr<OffloadStore> store_;
  OptimizerOffloadOptions options_;
  bool has_written_ = false;  // In the current step.
  std::unordered_map<const void*, size_t> indices_;
};

/// `parameters` without absent and duplicate ones.
Parameters distinct(const Parameters& parameters);

}  // namespace cairn::optim
