#include "cairn/autograd/detail/saved_tensor_reader.h"

#include <algorithm>

namespace cairn {

SavedTensorReader::~SavedTensorReader() {
  for (const std::shared_ptr<Source>& source : expected_) {
    if (source) source->release();
  }
}

void SavedTensorReader::begin_rule(size_t step_index) {
  if (step_index >= announced_step_count_) announce_region(step_index);
  unpacked_.resize(steps_[step_index].node->slots.size());
}

void SavedTensorReader::end_rule(const BackwardStep& step) {
  unpacked_.clear();
  for (size_t i = 0; i < step.node->slots.size(); ++i) release_slot(step, i);
  if (!retains_graph_) step.node->annotations.clear();
}

void SavedTensorReader::announce_region(size_t first_index) {
  expected_.clear();
  const CheckpointRegion* region = CheckpointRegion::find_outermost(steps_[first_index].node->region.get());
  for (announced_step_count_ = first_index; announced_step_count_ < steps_.size(); ++announced_step_count_) {
    BackwardStep& step = steps_[announced_step_count_];
    if (!step.runs_rule) continue;
    const bool is_in_region =
        region != nullptr && CheckpointRegion::find_outermost(step.node->region.get()) == region;
    if (announced_step_count_ > first_index && !is_in_region) break;
    step.first_expected_index = expected_.size();
    for (const Node::Slot& slot : step.node->slots) {
      check(slot.saved.source != nullptr, "{}: a nested pass freed the tensors that {} saved", caller_,
            step.node->name());
      slot.saved.source->expect();
      expected_.push_back(slot.saved.source);
    }
  }
}

void SavedTensorReader::release_slot(const BackwardStep& step, size_t slot_index) {
  if (const std::shared_ptr<Source> source = std::move(expected_[step.first_expected_index + slot_index]))
    source->release();
  if (!retains_graph_) step.node->slots[slot_index].saved.source.reset();
}

Tensor& SavedTensorReader::unpack(const BackwardStep& step, Saver::Choice choice, bool is_recorded) {
  const Node& node = *step.node;
  const auto slot = std::find_if(node.slots.begin(), node.slots.end(),
                                 [&](const Node::Slot& candidate) { return candidate.choice == choice; });
  const std::string_view kind = choice.is_output ? "output" : "input";
  if (slot == node.slots.end())
    fail("{}: backward read {} {}, which the op did not save", node.name(), kind, choice.index);

  const size_t slot_index = slot - node.slots.begin();
  Tensor& tensor = unpacked_[slot_index];
  if (tensor.defined()) return tensor;
  const std::shared_ptr<Source>& source = expected_[step.first_expected_index + slot_index];
  if (!source) fail("{}: backward read {} {} after moving from it", node.name(), kind, choice.index);

  Array array(source->fetch(), slot->saved.get_layout());
  Edge edge;
  if (is_recorded && is_floating(array.dtype())) {
    edge = choice.is_output ? Edge{step.node, choice.index} : node.inputs[choice.index];
  }
  const bool may_be_saved_again = is_recorded || (modes().recorder != nullptr && modes().recorder->region());
  tensor = Tensor(std::move(array), std::move(edge), may_be_saved_again ? source : nullptr);
  release_slot(step, slot_index);
  return tensor;
}

}  // namespace cairn
