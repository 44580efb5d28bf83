// The loop that updates, norms and averages share: it pins evictable arrays in bounded memory.
#pragma once

#include <span>

#include "cairn/tensor/memory/evictable.h"

namespace cairn::optim {

/// The operands of one computation, such as a parameter's value, state and gradient.
struct OperandSet {
  std::vector<EvictableArray*> arrays{};
  size_t written_count = 0;    ///< The first `written_count` arrays are overwritten.
  bool is_elementwise = true;  ///< If so, the arrays have one shape, and may be visited in ranges of rows.
};

/// The same rows of each array of one `OperandSet`.
struct PinnedOperands {
  size_t set_index = 0;
  Arrays arrays{};
};

using BatchVisitor = std::function<void(std::span<PinnedOperands>)>;

/// Visits all rows of all sets, in order. Consecutive sets that fit in memory are pinned entirely and visited
/// as one batch, and the others are visited tile by tile. `visit` must not retain the arrays.
void for_each_batch(std::span<const OperandSet> sets, const BatchVisitor& visit);

}  // namespace cairn::optim
