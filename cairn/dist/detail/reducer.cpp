#include "cairn/dist/detail/reducer.h"

#include <algorithm>

#include "cairn/tensor/detail/backend.h"

namespace cairn::dist {
namespace {

/// The ranks' average of the sum of the inputs, which is its own derivative. If it is `known`, each input
/// equals it already. Otherwise there is one input.
class Average final : public Op {
 public:
  Average(ProcessGroup group, std::string label, bool known)
      : group_(std::move(group)), label_(std::move(label)), known_(known) {}

  std::string_view name() const override { return "all_reduce"; }
  bool is_collective() const override { return !known_; }

  Arrays forward(std::span<Array> inputs) const override {
    if (known_) return {inputs[0]};
    Arrays average{std::move(inputs[0]).writable()};
    group_.all_reduce(average, label_, 1.0 / group_.size()).wait();
    return average;
  }

  Tensors backward(Backward& context) const override {
    Tensors gradients(context.input_count(),
                      call(Average(group_, label_, /*known=*/false), std::move(context.grad())));
    return gradients;
  }

 private:
  ProcessGroup group_;
  std::string label_;
  bool known_;
};

}  // namespace

Reducer::~Reducer() {
  for (const Sent& sent : sent_) {
    sent.member->gradient = {};
    if (sent.had_gradient || sent.was_deferred) sent.member->local_gradient->mark_partial();
  }
}

void Reducer::send(const std::vector<Member*>& members) {
  receive();
  const std::shared_ptr<Unit> unit = members[0]->unit.shared_from_this();
  Arrays unsharded_values;
  for (Member* member : members) {
    const ValueType& type = member->type;
    member->extract_graph();
    const Tensor local = member->local_gradient->get();
    if (!local.defined() && group_.size() == 1) continue;
    unsharded_values.push_back(
        local.defined() ? local.array()
                        : Array::empty(type.shape, type.dtype, type.device, MemoryCategory::gradients));
    if (!local.defined()) fill(unsharded_values.back(), 0.0);
    sent_.push_back({{unit, member}, member->gradient.defined(), member->has_deferred_reduction});
    contributed_.push_back(local.defined() ? '1' : '0');
    member->local_gradient->set({});
    member->has_deferred_reduction = false;
    if (member->gradient.defined()) member->gradient.prefetch();
    if (unit->sharded())
      pending_results_.push_back(
          Array::empty(member->shard_shape(), type.dtype, type.device, MemoryCategory::gradients));
  }
  const std::string label = members.size() == unit->members.size()
                                ? unit->name
                                : fmt::format("{}, from {}", unit->name, members[0]->name);
  const double scale = 1.0 / group_.size();
  if (unit->sharded()) {
    pending_ = group_.reduce_scatter(unsharded_values, pending_results_, label, scale);
    return;
  }
  pending_results_ = std::move(unsharded_values);
  if (group_.size() == 1) return receive();
  for (Array& unsharded : pending_results_)
    unsharded = std::move(unsharded).writable(MemoryCategory::gradients);  // A hook may have it.
  pending_ = group_.all_reduce(pending_results_, label, scale);
}

void Reducer::receive() {
  if (pending_results_.empty()) return;
  pending_.wait();
  const Unrecorded unrecorded;
  sent_.back().member->unit.drain();
  auto next = sent_.end() - std::ssize(pending_results_);
  for (Array& shard : pending_results_) (next++)->member->add_to_gradient(std::move(shard));
  pending_results_.clear();
}

void Reducer::finish() {
  receive();
  for (const Sent& sent : sent_) sent.member->unit.drain();
  if (group_.size() > 1 && !sent_.empty()) {
    // The schedule covered every possible gradient. One that no rank computed stays absent.
    const std::vector<std::string> all = group_.exchange(contributed_, "the end of backward");
    for (size_t i = 0; i < sent_.size(); ++i) {
      const bool has_contribution =
          std::any_of(all.begin(), all.end(), [&](const std::string& flags) { return flags.at(i) == '1'; });
      if (!has_contribution && !sent_[i].had_gradient) sent_[i].member->gradient = {};
    }
  }
  sent_.clear();
}

void Reducer::reduce_deferred(const ProcessGroup& group) {
  Reducer reducer(group);
  for (const std::shared_ptr<Unit>& unit : Unit::find_all(group)) {
    std::vector<Member*> deferred_members;
    for (Member& member : unit->members) {
      if (member.has_deferred_reduction) deferred_members.push_back(&member);
    }
    for (const std::vector<Member*>& bucket : make_buckets(deferred_members)) reducer.send(bucket);
  }
  reducer.finish();
}

std::vector<std::vector<Member*>> make_buckets(const std::vector<Member*>& members) {
  std::vector<std::vector<Member*>> buckets;
  int64_t bytes = 0;
  for (Member* member : members) {
    if (buckets.empty() || bytes >= member->unit.bucket_bytes) {
      buckets.emplace_back();
      bytes = 0;
    }
    buckets.back().push_back(member);
    bytes += member->type.shape.product() * size_of(member->type.dtype);
  }
  return buckets;
}

Tensor attach_average(const Array& average, const std::vector<Edge>& terms, const ProcessGroup& group,
                      const std::string& label) {
  if (terms.empty() && group.size() == 1) return Tensor(average);
  Tensors inputs;
  for (const Edge& term : terms) inputs.emplace_back(average, term);
  if (inputs.empty())
    inputs.push_back(Tensor(average).requires_grad_());  // The others will still need this rank.
  const GradMode recording(true);
  return dispatch(std::make_shared<Average>(group, label, /*known=*/true), std::move(inputs))[0];
}

}  // namespace cairn::dist
