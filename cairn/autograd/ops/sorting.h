// Ops that order elements. Sorting is stable, NaN is the largest value, and indices are i64.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

struct [[nodiscard]] Sorted {
  Tensor values;
  Tensor indices;
};

struct SortOptions {
  Axis axis = -1;
  bool descending = false;
};
Sorted sort(const Tensor& x, const SortOptions& options = {});
Tensor argsort(const Tensor& x, const SortOptions& options = {});

struct TopkOptions {
  Axis axis = -1;
  bool largest = true;
};
/// The `k` largest or smallest elements, best first.
Sorted topk(const Tensor& x, int64_t k, const TopkOptions& options = {});

/// The position of the first extreme along `axis`, or in the flattened tensor. NaN wins in both.
Tensor argmax(const Tensor& x, std::optional<Axis> axis = {}, KeepDim keepdim = false);
Tensor argmin(const Tensor& x, std::optional<Axis> axis = {}, KeepDim keepdim = false);

/// For each of `values` [..., M], how many elements of its row of `sorted` [..., N] are at most that value.
Tensor search_sorted(const Tensor& sorted, const Tensor& values);

}  // namespace cairn
