#include "cairn/optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "cairn/tensor/offload_store.h"

namespace cairn::optim {
namespace {

// The roles of buffers in the access trace. Buffers that share one only degrade the forecast.
constexpr int kFirstBufferRole = 2, kBufferRoleCount = 13;

}  // namespace

Parameters distinct(const Parameters& parameters) {
  Parameters result;
  std::unordered_set<const void*> seen(parameters.size());
  for (const Parameter& parameter : parameters) {
    if (parameter.defined() && seen.insert(parameter.id()).second) result.push_back(parameter);
  }
  return result;
}

void Optimizer::add_group(const Parameters& parameters, Settings settings) {
  check(settings.contains("lr"), "{}: the settings must include lr", name());
  validate(settings);
  const Parameters added = distinct(parameters);
  check(!added.empty() || !groups_.empty(), "{}: there are no parameters to optimize", name());
  for (const Parameter& parameter : added) {
    check(!indices_.contains(parameter.id()), "{}: a parameter of shape {} is in two groups; is it tied?",
          name(), parameter.shape());
  }
  groups_.push_back({std::move(settings), parameters_.size(), added.size()});
  for (const Parameter& parameter : added) {
    indices_[parameter.id()] = parameters_.size();
    parameters_.push_back(parameter);
  }
  states_.resize(parameters_.size(), State{.group = groups_.size() - 1});
}

void Optimizer::validate(const Settings& settings) const {
  for (const auto& [key, value] : settings) {
    check(std::isfinite(value) && value >= 0, "{}: {} must be finite and not negative, but is {}", name(), key,
          value);
  }
}

void Optimizer::zero_grad() {
  for (const Parameter& parameter : parameters_) parameter.zero_grad();
}

const Optimizer::Group& Optimizer::get_group(size_t index) const {
  if (index >= groups_.size()) fail("{}: there is no group {} among {}", name(), index, groups_.size());
  return groups_[index];
}

size_t Optimizer::get_index(const Parameter& parameter) const {
  const auto found = indices_.find(parameter.id());
  if (found == indices_.end())
    fail("{}: the parameter of shape {} is in none of its groups", name(), parameter.shape());
  return found->second;
}

std::span<const Parameter> Optimizer::parameters(size_t group) const {
  return std::span(parameters_).subspan(get_group(group).first, get_group(group).count);
}

const Settings& Optimizer::settings(size_t group) const { return get_group(group).settings; }

void Optimizer::configure(const Settings& changes, size_t group) {
  const double previous_lr = lr(group);
  restore_settings(changes, group);
  if (lr(group) != previous_lr) ++groups_[group].lr_change_count;
}

void Optimizer::restore_settings(const Settings& changes, size_t group) {
  Settings next = settings(group);
  for (const auto& [key, value] : changes) {
    check(next.contains(key), "{}: there is no setting '{}'", name(), key);
    next[key] = value;
  }
  validate(next);
  Group& changed = groups_[group];
  const auto before = buffer_names(changed.settings);
  const auto after = buffer_names(next);
  if (!std::equal(before.begin(), before.end(), after.begin(), after.end())) {
    for (State& state : std::span(states_).subspan(changed.first, changed.count))
      state = {.group = group, .is_torn = state.is_torn};
  }
  changed.settings = std::move(next);
}

bool Optimizer::is_buffer_sharded(const Parameter& parameter, size_t index) const {
  return ParameterShard(parameter).communicator() && get_buffer_shape(parameter, index) == parameter.shape();
}

ArrayType Optimizer::get_buffer_type(const Parameter& parameter, size_t index) const {
  const Shape shape = get_buffer_shape(parameter, index);
  check(shape == parameter.shape() || !is_elementwise(),
        "{}: is_elementwise requires buffers of the parameter's shape {}, but buffer {} has shape {}", name(),
        parameter.shape(), index, shape);
  return {is_buffer_sharded(parameter, index) ? ParameterShard(parameter).shape() : shape,
          compute_dtype(parameter.dtype()), state_device(parameter), MemoryCategory::optimizer};
}

Array Optimizer::convert_buffer(const Parameter& parameter, size_t index, Array buffer) const {
  const ArrayType type = get_buffer_type(parameter, index);
  check(buffer.defined(), "{}: buffer {} is undefined", name(), index);
  if (buffer.shape() != type.shape) {
    check(buffer.shape() == parameter.shape() && is_buffer_sharded(parameter, index),
          "{}: a buffer of shape {} does not fit a parameter of shape {}", name(), buffer.shape(),
          parameter.shape());
    buffer = ParameterShard(parameter).slice(buffer);
  }
  return buffer.to(type.dtype);
}

void Optimizer::prepare_buffers(const Parameter& parameter, State& state) const {
  state.buffers.resize(buffer_names(settings(state.group)).size());
  for (size_t i = 0; i < state.buffers.size(); ++i) {
    EvictableArray& buffer = state.buffers[i];
    const ArrayType type = get_buffer_type(parameter, i);
    const bool is_current = buffer.defined() && buffer.shape() == type.shape &&
                            buffer.type().dtype == type.dtype && buffer.type().device == type.device;
    if (!is_current) {
      Array converted = buffer.defined() ? convert_buffer(parameter, i, buffer.pin()).to(type.device) : Array();
      buffer = converted.defined() ? EvictableArray(std::move(converted), type.category)
                                   : EvictableArray::make_zeros(type);
      buffer.follow(ParameterShard(parameter).get_value(),
                    kFirstBufferRole + static_cast<int>(i % kBufferRoleCount));
    }
    const auto store = store_ && store_->saves_memory(type.device) ? store_ : nullptr;
    if (buffer.get_store() == store) continue;
    buffer.set_store(store);
    if (store) store->drain();
  }
}

void Optimizer::reset_state(const Parameter& parameter, int64_t steps) {
  check(steps >= 0, "{}: steps must not be negative, but is {}", name(), steps);
  State& state = states_[get_index(parameter)];
  State next{state.group, steps};
  if (steps > 0) prepare_buffers(parameter, next);
  state = std::move(next);
}

void Optimizer::set_state(const Parameter& parameter, ParameterState state) {
  State& current = states_[get_index(parameter)];
  const size_t count = state.steps > 0 ? buffer_names(settings(current.group)).size() : 0;
  check(state.steps >= 0 && state.buffers.size() == count, "{}: a state after {} steps has {} buffers, not {}",
        name(), state.steps, count, state.buffers.size());
  State next{current.group, state.steps};
  if (count > 0) prepare_buffers(parameter, next);
  for (size_t i = 0; i < count; ++i) {
    next.buffers[i].assign(convert_buffer(parameter, i, std::move(state.buffers[i])));
    next.buffers[i].write_back();
    if (store_) store_->drain();
  }
  current = std::move(next);
}

const Optimizer::State& Optimizer::get_intact_state(const Parameter& parameter) const {
  const State& state = states_[get_index(parameter)];
  check(!state.is_torn, "{}: a step failed after updating only some parameters; load a save to continue",
        name());
  return state;
}

ParameterState Optimizer::state(const Parameter& parameter) const {
  const State& state = get_intact_state(parameter);
  ParameterState result{state.steps};
  for (size_t i = 0; state.steps > 0 && i < state.buffers.size(); ++i)
    result.buffers.push_back(buffer(parameter, i));
  return result;
}

Array Optimizer::buffer(const Parameter& parameter, size_t index) const {
  const State& state = get_intact_state(parameter);
  check(index < state.buffers.size(), "{}: the parameter has no buffer {}", name(), index);
  return convert_buffer(parameter, index, state.buffers[index].pin());
}

EvictableArray& Optimizer::get_buffer(const Parameter& parameter, size_t index) {
  check(index < get_intact_state(parameter).buffers.size(), "{}: the parameter has no buffer {}", name(),
        index);
  State& state = states_[get_index(parameter)];
  prepare_buffers(parameter, state);
  return state.buffers[index];
}

void Optimizer::offload(std::shared_ptr<OffloadStore> store, const OptimizerOffloadOptions& options) {
  store_ = std::move(store);
  options_ = options;
  for (size_t i = 0; i < states_.size(); ++i) {
    if (!states_[i].buffers.empty()) prepare_buffers(parameters_[i], states_[i]);
  }
}

}  // namespace cairn::optim
