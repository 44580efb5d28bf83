#include "cairn/autograd/ops/sorting.h"

#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/indexing.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

class Argsort final : public Op {
 public:
  Argsort(int axis, int64_t count, bool descending) : axis_(axis), count_(count), descending_(descending) {}
  std::string_view name() const override { return "argsort"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array& x = inputs[0];
    const Array out = Array::empty(x.shape().with(axis_, count_), DType::i64, x.device());
    backend(x.device()).argsort(x.transposed(axis_, -1), descending_, out.transposed(axis_, -1));
    return {out};
  }

 private:
  int axis_;
  int64_t count_;
  bool descending_;
};

class SearchSorted final : public Op {
 public:
  std::string_view name() const override { return "search_sorted"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array out = Array::empty(inputs[1].shape(), DType::i64, inputs[1].device());
    backend(out.device()).search_sorted(inputs[0], inputs[1], out);
    return {out};
  }
};

Tensor first_largest(std::string_view op, const Tensor& x, std::optional<Axis> axis, bool keepdim) {
  if (!axis) return first_largest(op, x.flatten(), 0, false).reshape(Shape::filled(keepdim ? x.dim() : 0, 1));
  const int resolved = resolve_axis(op, *axis, x.shape());
  check(x.size(resolved) > 0, "{}: axis {} of shape {} is empty", op, resolved, x.shape());
  const Tensor index = call(Argsort(resolved, 1, true), x);
  return keepdim ? index : index.squeeze(resolved);
}

}  // namespace

Tensor argsort(const Tensor& x, const SortOptions& options) {
  const int axis = resolve_axis("sort", options.axis, x.shape());
  return call(Argsort(axis, x.size(axis), options.descending), x.detach());
}

Sorted sort(const Tensor& x, const SortOptions& options) {
  const Tensor indices = argsort(x, options);
  return {gather(x, options.axis, indices), indices};
}

Sorted topk(const Tensor& x, int64_t k, const TopkOptions& options) {
  const int axis = resolve_axis("topk", options.axis, x.shape());
  check(0 <= k && k <= x.size(axis), "topk: cannot take {} along axis {} of shape {}", k, axis, x.shape());
  const Tensor indices = call(Argsort(axis, k, options.largest), x.detach());
  return {gather(x, axis, indices), indices};
}

Tensor argmax(const Tensor& x, std::optional<Axis> axis, KeepDim keepdim) {
  return first_largest("argmax", x.detach(), axis, keepdim);
}

Tensor argmin(const Tensor& x, std::optional<Axis> axis, KeepDim keepdim) {
  // -1 - x reverses the order of integers without overflow.
  return first_largest("argmin", is_floating(x.dtype()) ? -x.detach() : -1 - x, axis, keepdim);
}

Tensor search_sorted(const Tensor& sorted, const Tensor& values) {
  check(sorted.dim() > 0 && values.dim() > 0 && sorted.shape().erased(-1) == values.shape().erased(-1),
        "search_sorted: shapes {} and {} may differ only in the last axis", sorted.shape(), values.shape());
  const DType dtype = promote(sorted.dtype(), values.dtype());
  return call(SearchSorted(), sorted.detach().to(dtype), values.detach().to(dtype));
}

}  // namespace cairn
