#include "cairn/checkpoint/detail/replay_node.h"

#include <algorithm>
#include <atomic>

namespace cairn {
namespace {

/// Null if `work` is empty.
ReplayNode::Output* pop(std::vector<ReplayNode::Output*>& work) {
  if (work.empty()) return nullptr;
  ReplayNode::Output* last = work.back();
  work.pop_back();
  return last;
}

}  // namespace

ReplayNode::ReplayNode(OpPtr op, std::vector<PackedSaved> inputs, std::span<const Tensor> outputs) {
  record_.op = std::move(op);
  record_.inputs = std::move(inputs);
  outputs_.reserve(outputs.size());
  for (const Tensor& output : outputs) outputs_.emplace_back(*this, *output.array().storage());
  static std::atomic<uint64_t> created = 0;
  record_.sequence = created.fetch_add(1, std::memory_order_relaxed);
}

bool ReplayNode::is_expected() const {
  return std::any_of(outputs_.begin(), outputs_.end(),
                     [](const Output& out) { return out.expected_ > 0 && !out.value_; });
}

void ReplayNode::propagate(void (Source::*action)(), std::vector<Output*>& work) const {
  for (const PackedSaved& input : record_.inputs) {
    if (Output* earlier = as_output(*input.source)) {
      work.push_back(earlier);
    } else {
      (*input.source.*action)();
    }
  }
}

void ReplayNode::Output::expect() {
  std::vector<Output*> work;
  for (Output* output = this; output != nullptr; output = pop(work)) {
    ++output->expected_;
    if (output->value_ || std::exchange(output->replay_node_.scheduled_, true)) continue;
    output->replay_node_.propagate(&Source::expect, work);
  }
}

void ReplayNode::Output::release() noexcept {
  std::vector<Output*> work;
  for (Output* output = this; output != nullptr; output = pop(work)) {
    ReplayNode& replay_node = output->replay_node_;
    if (--output->expected_ == 0) output->value_.reset();
    if (!replay_node.scheduled_ || replay_node.is_expected()) continue;
    replay_node.scheduled_ = false;  // It will not run after all.
    replay_node.propagate(&Source::release, work);
  }
}

std::vector<ReplayNode*> ReplayNode::collect_dependencies() {
  std::vector<ReplayNode*> needed{this};
  for (size_t next = 0; next < needed.size();) {
    for (const PackedSaved& input : needed[next++]->record_.inputs) {
      const Output* earlier = as_output(*input.source);
      if (earlier == nullptr || earlier->value_ || std::exchange(earlier->replay_node_.listed_, true)) continue;
      needed.push_back(&earlier->replay_node_);
    }
  }
  for (ReplayNode* replay_node : needed) replay_node->listed_ = false;
  std::sort(needed.begin(), needed.end(),
            [](const ReplayNode* a, const ReplayNode* b) { return a->record_.sequence < b->record_.sequence; });
  return needed;
}

std::shared_ptr<Storage> ReplayNode::Output::fetch() {
  if (value_) return value_;
  check(expected_ > 0, "checkpoint: a tensor was fetched without being expected");
  const Override<Phase> replaying(modes().phase, Phase::replay);
  for (ReplayNode* replay_node : replay_node_.collect_dependencies()) {
    if (replay_node->scheduled_) replay_node->run();  // A boundary's own source may have run it meanwhile.
  }
  return value_;
}

void ReplayNode::run() {
  Arrays arguments = record_.fetch_arguments();
  // Releasing first lets the op reuse the memory of an input that nothing else expects.
  scheduled_ = false;
  for (const PackedSaved& input : record_.inputs) input.source->release();
  const Arrays results = record_.run(arguments, outputs_.size());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    Output& output = outputs_[i];
    std::shared_ptr<Storage> storage =
        record_.accept_result(results[i], output.id_, output.bytes_, output.dtype_);
    if (output.expected_ > 0 && !output.value_) output.value_ = std::move(storage);
  }
}

}  // namespace cairn
