#include "cairn/extras/text/detail/pipeline.h"

namespace cairn::nn {

void Stage::push(std::string_view text, bool is_end) {
  const bool is_buffered = !pending_.empty();
  if (is_buffered) text = pending_.append(text);
  if (text.empty() && (is_start_ || !is_end)) return;
  if (is_buffered && !is_end && text.size() < retry_size_) return;
  const size_t consumed_bytes = step_({text, is_start_, is_end}, *this);
  if (is_end) {
    pending_.clear();
    is_start_ = has_ended_segment_ = true;
    return;
  }
  is_start_ = is_start_ && consumed_bytes == 0;
  is_buffered ? pending_.erase(0, consumed_bytes) : pending_.assign(text.substr(consumed_bytes));
  check_pending_size(pending_.size());
  retry_size_ = std::min(2 * pending_.size(), kMaxPendingSize);  // Doubling keeps the rescanning linear.
}

Pipeline::Pipeline(std::span<const Step> steps) {
  stages_.reserve(steps.size());
  for (const Step& step : steps) stages_.emplace_back(step, state_);
  for (size_t index = 1; index < stages_.size(); ++index) stages_[index - 1].next_ = &stages_[index];
}

}  // namespace cairn::nn
