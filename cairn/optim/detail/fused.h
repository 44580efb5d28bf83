#pragma once

#include <span>

#include "cairn/tensor/detail/backend.h"

namespace cairn::optim {

/// Passes an optimizer's updates to the back ends, in one call for each run with the same group and device.
/// `make_rule(group)` gives the `UpdateRule`.
template <class Update>
void apply_fused(std::span<Update> updates, const auto& make_rule) {
  std::vector<UpdateSlot> slots;
  slots.reserve(updates.size());
  for (size_t i = 0; i < updates.size();) {
    const size_t group = updates[i].group;
    const Device device = updates[i].value.device();
    slots.clear();
    for (; i < updates.size() && updates[i].group == group && updates[i].value.device() == device; ++i) {
      Update& update = updates[i];
      slots.push_back({std::move(update.value), std::move(update.grad), {}, update.step});
      std::ranges::copy(update.buffers, slots.back().state.begin());
    }
    backend(device).update(make_rule(group), slots);
  }
}

}  // namespace cairn::optim
