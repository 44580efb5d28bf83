// The reduction of the gradients of units.
#pragma once

#include "cairn/dist/detail/unit.h"

namespace cairn::dist {

/// Averages the ranks' gradients and adds them to the gradient shards. One bucket is in flight while
/// backward computes the next. If it is destroyed unfinished, it removes the gradients that it created and
/// invalidates those that it added to, as a failed pass does.
class Reducer {
 public:
  explicit Reducer(ProcessGroup group) : group_(std::move(group)) {}
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  /// Members of one unit, the same on every rank. An absent local gradient counts as zeros.
  void send(const std::vector<Member*>& members);
  void finish();

  /// Runs the reductions that passes on this group have deferred.
  static void reduce_deferred(const ProcessGroup& group);

 private:
  struct Sent {
    std::shared_ptr<Member> member;
    bool had_gradient, was_deferred;  // Before this.
  };
  void receive();

  ProcessGroup group_;
  std::vector<Sent> sent_;
  std::string contributed_;  // For each of those, whether this rank had a gradient.
  Arrays pending_results_;   // For the last of them.
  Pending pending_;
};

/// Divides members of one unit, in their order, into the buckets in which their gradients are reduced.
std::vector<std::vector<Member*>> make_buckets(const std::vector<Member*>& members);

/// Gives a graph to `average`, the ranks' average of sums whose `terms` on this rank are at these edges.
/// Differentiating the result is a collective.
Tensor attach_average(const Array& average, const std::vector<Edge>& terms, const ProcessGroup& group,
                      const std::string& label);

}  // namespace cairn::dist
