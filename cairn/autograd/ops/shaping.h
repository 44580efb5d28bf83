// Ops that cut, join and rearrange tensors. Plain views are members of `Tensor`.
// `cat`, `pad` and `flip` keep the order in memory of dense inputs.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

/// Views of `size` elements each along `axis`; the last may be shorter.
[[nodiscard]] Tensors split(const Tensor& x, int64_t size, Axis axis = 0);
/// Views of the given sizes, which must add up to the axis.
[[nodiscard]] Tensors split_with_sizes(const Tensor& x, const std::vector<int64_t>& sizes, Axis axis = 0);
/// At most `count` views of equal size, but for the last.
[[nodiscard]] Tensors chunk(const Tensor& x, int64_t count, Axis axis = 0);
/// One view per index of `axis`, without that axis.
[[nodiscard]] Tensors unbind(const Tensor& x, Axis axis = 0);

/// Joins tensors along an axis that they have, or with `stack` along a new one. Dtypes promote.
Tensor cat(Tensors parts, Axis axis = 0);
Tensor stack(Tensors parts, Axis axis = 0);

enum class PadMode : uint8_t { constant, reflect, replicate };
struct PadOptions {
  PadMode mode = PadMode::constant;
  Scalar value = 0;
};
/// `amounts` is {before, after} for the last axis, then for the one before it, and so on. Negative amounts
/// crop.
Tensor pad(const Tensor& x, const std::vector<int64_t>& amounts, const PadOptions& options = {});

/// Reverses the order of the elements along `axes`.
Tensor flip(const Tensor& x, const Axes& axes);
/// Moves the elements `shift` places along `axis`. Those that leave at one end come back at the other.
Tensor roll(const Tensor& x, int64_t shift, Axis axis);
/// Each slice along `axis`, `count` times in a row.
Tensor repeat_interleave(const Tensor& x, int64_t count, Axis axis);

/// Zeroes what lies above, or below, a diagonal of the last two axes. A positive diagonal is above the main
/// one.
Tensor tril(const Tensor& x, int64_t diagonal = 0);
Tensor triu(const Tensor& x, int64_t diagonal = 0);

}  // namespace cairn
