// The one step path, for resident, evicted and offloaded operands.
#include <algorithm>
#include <optional>

#include "cairn/autograd/detail/parameter_placement.h"
#include "cairn/optim/detail/tiles.h"
#include "cairn/optim/optimizer.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/memory/detail/pinned.h"
#include "cairn/tensor/observer.h"
#include "cairn/tensor/offload_store.h"

namespace cairn::optim {
namespace {

/// A collective that returns the unsharded array on the CPU.
Array gather_shards(const Array& shard, const Parameter& parameter) {
  std::string local_bytes(shard.nbytes(), '\0'), all_bytes;
  shard.to_host(local_bytes.data());
  for (const std::string& bytes :
       ParameterShard(parameter).communicator()->exchange_bytes(local_bytes, "optimizer operands"))
    all_bytes += bytes;
  return Array::from_host(all_bytes.data(), parameter.shape(), shard.dtype());
}

Array copy_to_host(const Array& array) {
  if (array.device() == Device{}) return array;
  Array copy = pinned_array(array.shape(), array.dtype(), array.device());
  start_copy(array, copy)->synchronize();
  return copy;
}

}  // namespace

void Optimizer::step() {
  if (modes().recorder != nullptr) modes().recorder->end_forward();
  std::vector<size_t> indices;  // Of the parameters that have a gradient.
  std::vector<OperandSet> sets;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Parameter& parameter = parameters_[i];
    if (states_[i].is_torn) get_intact_state(parameter);
    if (!parameter.has_grad()) continue;
    const ParameterShard shard(parameter);
    check(is_elementwise() || !shard.split().peers,
          "{}: a parameter of shape {} is split by tensor parallelism, which requires is_elementwise", name(),
          parameter.shape());
    prepare_buffers(parameter, states_[i]);
    OperandSet set{{&shard.get_value()}, 1 + states_[i].buffers.size(), is_elementwise()};
    for (EvictableArray& buffer : states_[i].buffers) set.arrays.push_back(&buffer);
    set.arrays.push_back(&shard.get_gradient());
    sets.push_back(std::move(set));
    indices.push_back(i);
  }

  // A full disk must not cost the earlier steps, so the step completes in memory. The first step has none to
  // lose, and might need memory for the entire state.
  std::optional<DeferredWriteErrors> write_errors;
  if (std::ranges::any_of(states_, [](const State& state) { return state.steps > 0; })) write_errors.emplace();
  has_written_ = false;
  try {
    for (const size_t i : indices) {
      const ParameterShard shard(parameters_[i]);
      shard.commit_value();  // Frees cached copies of the old value before the step allocates.
      notify_superseded(parameters_[i].id(), shard.get_value());
    }
    for_each_batch(sets, [&](std::span<PinnedOperands> batch) {
      std::vector<Update> updates;
      updates.reserve(batch.size());
      const auto flush_updates = [&] {
        if (updates.empty()) return;
        apply(updates);
        has_written_ = true;
        updates.clear();
      };
      for (const PinnedOperands& pinned : batch) {
        const Parameter& parameter = parameters_[indices[pinned.set_index]];
        const State& state = states_[indices[pinned.set_index]];
        for (size_t i = 0; Observer::any() && i < state.buffers.size(); ++i) {
          Observer::notify(&Observer::updated, parameter.id(), buffer_names(settings(state.group))[i],
                           pinned.arrays[1 + i]);
        }
        if (state_device(parameter) != parameter.device() ||
            (!is_elementwise() && ParameterShard(parameter).communicator())) {
          flush_updates();
          apply_to_copies(parameter, state, pinned.arrays);
        } else if (pinned.arrays[0].numel() > 0) {
          updates.push_back(make_update(state, pinned.arrays));
        }
      }
      flush_updates();
    });
    for (const size_t i : indices) ParameterShard(parameters_[i]).commit_value();
  } catch (...) {
    for (const size_t i : indices) states_[i].is_torn = has_written_;
    throw;
  }
  for (const size_t i : indices) ++states_[i].steps;
  if (write_errors) write_errors->rethrow_error();
}

Optimizer::Update Optimizer::make_update(const State& state, const Arrays& arrays) {
  return {state.group, arrays.front(), arrays.back(), std::span(arrays).subspan(1, state.buffers.size()),
          state.steps + 1};
}

void Optimizer::apply_to_copies(const Parameter& parameter, const State& state, const Arrays& arrays) {
  const ParameterShard shard(parameter);
  const auto is_gathered = [&](size_t i) {
    return !is_elementwise() && shard.communicator() &&
           (i == 0 || i + 1 == arrays.size() || is_buffer_sharded(parameter, i - 1));
  };
  const Device device = state_device(parameter);
  Arrays copies = arrays;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (is_gathered(i)) copies[i] = gather_shards(arrays[i], parameter).to(device);
    if (copies[i].numel() == 0 && i == 0) return;
    if (device == Device{}) copies[i] = copy_to_host(copies[i]);
  }
  Update update = make_update(state, copies);
  apply({&update, 1});
  has_written_ = true;
  for (size_t i = 0; i + 1 < arrays.size(); ++i) {
    const Array &destination = arrays[i], result = is_gathered(i) ? shard.slice(copies[i]) : copies[i];
    if (result.storage() == destination.storage() || result.numel() == 0) continue;
    if (result.device() == destination.device()) {
      backend(result.device()).copy(result, destination);
    } else {
      backend(destination.device()).upload(destination.bytes(), result.bytes(), result.nbytes());
    }
  }
}

}  // namespace cairn::optim
