#include "cairn/optim/tensor_optimizer.h"

#include <algorithm>

#include "cairn/tensor/detail/backend.h"

namespace cairn::optim {

TensorOptimizer::TensorOptimizer(std::string name, std::vector<std::string> buffer_names)
    : name_(std::move(name)),
      buffer_names_(std::move(buffer_names)),
      views_(buffer_names_.begin(), buffer_names_.end()) {
  for (const std::string_view buffer_name : views_) {
    check(std::ranges::count(views_, buffer_name) == 1, "{}: duplicate buffer name '{}'", name_, buffer_name);
  }
}

void TensorOptimizer::apply(std::span<Update> updates) {
  const Unrecorded unrecorded;
  for (const Update& entire : updates) {
    // It bounds the temporaries, and gives `update` the same ranges under every budget.
    const RowTiling tiling(is_elementwise() ? entire.value.shape() : Shape(), entire.value.device());
    for (int64_t tile = 0; tile < tiling.count(); ++tile) {
      Arrays buffers;
      for (const Array& buffer : entire.buffers) buffers.push_back(tiling.slice(buffer, tile));
      apply_to_tile({entire.group, tiling.slice(entire.value, tile), tiling.slice(entire.grad, tile), buffers,
                     entire.step});
    }
  }
}

void TensorOptimizer::apply_to_tile(const Update& target) {
  // The operands are copies, so that no result and no tensor that `update` retains can alias a destination.
  const DType dtype = compute_dtype(target.value.dtype());
  TensorUpdate operands{settings(target.group), target.step, Tensor(target.grad.to(dtype)),
                        Tensor(target.value.copy(dtype)), Tensors()};
  for (const Array& buffer : target.buffers) operands.buffers.emplace_back(buffer.copy(dtype));
  update(operands);

  check(operands.buffers.size() == views_.size(), "{}: update changed the buffer count from {} to {}", name_,
        views_.size(), operands.buffers.size());
  std::vector<std::pair<Array, Array>> copies;
  const auto add_result = [&](std::string_view label, const Tensor& result, const Array& destination) {
    check(result.defined(), "{}: update left {} undefined", name_, label);
    check(result.shape() == destination.shape(), "{}: update changed the shape of {} from {} to {}", name_,
          label, destination.shape(), result.shape());
    copies.emplace_back(result.array().to(destination.device()), destination);
  };
  add_result("value", operands.value, target.value);
  for (size_t i = 0; i < views_.size(); ++i) add_result(views_[i], operands.buffers[i], target.buffers[i]);
  begin_writing();
  for (const auto& [result, destination] : copies) backend(destination.device()).copy(result, destination);
}

}  // namespace cairn::optim
