// The arguments of one collective, validated and described before any data moves.
#pragma once

#include <map>

#include "cairn/autograd/parameter.h"
#include "cairn/dist/process_group.h"

namespace cairn::dist {

/// One collective, on one or more pairs of flat arrays.
struct Transfer {
  struct Entry {
    Collective kind = Collective::barrier;
    Array from{}, to{};  ///< The same array in a broadcast.

    bool combines() const { return kind == Collective::all_reduce || kind == Collective::reduce_scatter; }
  };

  Device device() const { return entries.empty() ? Device{} : entries.front().to.device(); }
  /// Checks the pairs of arrays and adds them, flattened. `what` contains the kind and the label, and gains all
  /// else that the ranks must agree on.
  void add(Collective kind, const Arrays& from, const Arrays& to, int rank, int ranks);
  /// The payload that `rank` sends to the others.
  int64_t bytes_sent(int rank, int ranks) const;

  std::vector<Entry> entries{};
  Combine combine = Combine::sum;
  double scale = 1;
  int root = 0;
  std::string what{};  ///< The line that the ranks compare, and that errors quote.
  /// Host workspace by the entries' dtype, for the terms that arrive and for partial results.
  std::map<DType, Array> terms{}, sums{};
};

}  // namespace cairn::dist
