// Detects tensor-parallel ranks that were given different batches.
//
// In each pass, the input of the first branch and the gradient of the last are projected to a few numbers per
// token, and copied to the host asynchronously. So is each mask, position table and cross-attention context,
// since a branch's all-reduce hides a difference in those. The ranks compare the samples when the pass reaches
// its final branch, so an accelerator has the entire pass queued by the time the host waits.
#pragma once

#include <memory>
#include <set>

#include "cairn/dist/process_group.h"
#include "cairn/nn/attention.h"

namespace cairn::dist {

class BatchCheck {
 public:
  explicit BatchCheck(ProcessGroup group);
  ~BatchCheck();

  const ProcessGroup& get_group() const { return group_; }
  /// Returns the index of a new branch. Add branches in the order in which forward runs them.
  int add_branch(std::string name);

  // These are collectives. They throw on all ranks if the ranks' samples differ.

  void observe_input(int branch, const Array& input);
  /// The input of a column layer other than the branch's first.
  void observe_context(int branch, const Array& context);
  void observe_attention(int branch, const nn::AttendOptions& options);
  void observe_forward_end(int branch);
  void observe_output_gradient(int branch, const Array& gradient);

 private:
  class Sample;

  void begin_pass();
  void take_sample(int branch, std::string_view role, const Array& values);
  void compare_samples();

  ProcessGroup group_;
  std::vector<std::string> branch_names_;
  int previous_branch_ = 0;
  bool was_backward_ = true;
  std::vector<std::unique_ptr<Sample>> pending_samples_;
  /// The storage id and the role of what this pass has seen, since its layers share masks and contexts.
  std::set<std::pair<uint64_t, std::string_view>> seen_;
};

}  // namespace cairn::dist
