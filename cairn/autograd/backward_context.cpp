// `Backward`: what a backward rule can see of its step.
#include "cairn/autograd/detail/saved_tensor_reader.h"
#include "cairn/autograd/ops/factories.h"

namespace cairn {

Tensor& Backward::grad(int i) {
  const Node& node = *step_.node;
  if (i < 0 || i >= std::ssize(node.outputs))
    fail("{}: backward read the gradient of output {} of {}", node.name(), i, node.outputs.size());
  Tensor& gradient = step_.sums[i].value();
  if (gradient.defined()) return gradient;
  if (step_.sums[i].has_terms()) fail("{}: backward read gradient {} after moving from it", node.name(), i);
  const ValueType& type = node.outputs[i];
  return gradient = zeros({}, {type.dtype, type.device}).expand(type.shape);
}

int Backward::input_count() const { return static_cast<int>(step_.inputs.size()); }

bool Backward::needs(int i) const { return 0 <= i && i < input_count() && step_.inputs[i] != nullptr; }

void Backward::check_needed(int i) const {
  if (!needs(i)) fail("{}: backward asked about input {}, which needs no gradient", step_.node->name(), i);
}

const Shape& Backward::shape(int i) const {
  check_needed(i);
  const Edge& edge = step_.node->inputs[i];
  return edge.node->outputs[edge.output].shape;
}

DType Backward::grad_dtype(int i) const {
  check_needed(i);
  return step_.get_input_sum(i).dtype();
}

Tensor Backward::take_sum(int i) { return needs(i) ? step_.get_input_sum(i).take() : Tensor(); }

Tensor Backward::take_tiled_sum(int i) { return needs(i) ? step_.get_input_sum(i).take_tiled() : Tensor(); }

Tensor& Backward::unpack(Saver::Choice choice) { return saved_tensors_.unpack(step_, choice, is_recorded_); }

}  // namespace cairn
