// Ops that pick elements by i64 or i32 indices. An index outside [0, size) is an error.
#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

class Parameter;

/// out[i][j] = x[index[i][j]][j] for axis 0, and likewise for others. `index` has the rank of `x`, and is no
/// larger on the other axes.
Tensor gather(const Tensor& x, Axis axis, const Tensor& index);
/// `x` with out[index[i][j]][j] += values[i][j] for axis 0. Repeated indices add in order.
Tensor scatter_add(Tensor x, Axis axis, const Tensor& index, const Tensor& values);

/// The slices of `x` along `axis` that the 1-d `index` names.
Tensor index_select(const Tensor& x, Axis axis, const Tensor& index);
/// `x` with slice i of `values` added to its slice index[i].
Tensor index_add(Tensor x, Axis axis, const Tensor& index, const Tensor& values);

/// The rows of `weight` [V, D] for `indices` of any shape: [..., D].
Tensor embedding(const Tensor& indices, const Tensor& weight);
/// The same. Under a small budget, only the rows or tiles that `indices` name are read.
Tensor embedding(const Tensor& indices, const Parameter& weight);
/// i64 of shape [..., classes].
Tensor one_hot(const Tensor& indices, int64_t classes);

// The size of these results depends on the values, so the host waits for the device.

/// The positions of the elements that are not zero, in row-major order: i64 of shape [count, x.dim()].
Tensor nonzero(const Tensor& x);
/// The elements where the bool `mask` is true, on one axis. The two broadcast.
Tensor masked_select(const Tensor& x, const Tensor& mask);
/// How often each number from 0 on occurs in the 1-d `indices`: i64, with at least `minlength` counts.
Tensor bincount(const Tensor& indices, int64_t minlength = 0);

}  // namespace cairn
