#include "cairn/checkpoint/detail/replay_record.h"

#include "cairn/autograd/detail/graph.h"
#include "cairn/tensor/observer.h"

namespace cairn {
namespace {

[[noreturn]] void reject_impure_op(const Op& op) {
  fail(
      "{}: a replay gave results of another size or dtype; an op that does not repeat itself must override "
      "pure()",
      op.name());
}

}  // namespace

ReplayRecord::~ReplayRecord() {
  for (PackedSaved& input : inputs) drop_iteratively(std::move(input.source));
}

Arrays ReplayRecord::fetch_arguments(Arrays arguments) const {
  arguments.resize(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!arguments[i].defined()) arguments[i] = {inputs[i].source->fetch(), inputs[i].get_layout()};
  }
  return arguments;
}

Arrays ReplayRecord::run(std::span<Array> arguments, size_t result_count) const {
  Arrays results = run_forward(*op, arguments);
  if (results.size() != result_count) reject_impure_op(*op);
  return results;
}

std::shared_ptr<Storage> ReplayRecord::accept_result(const Array& result, uint64_t id, int64_t bytes,
                                                     DType dtype) const {
  if (!result.defined() || result.dtype() != dtype || result.storage()->bytes() != bytes) reject_impure_op(*op);
  Observer::notify(&Observer::replayed, id, *result.storage());
  return result.storage();
}

}  // namespace cairn
