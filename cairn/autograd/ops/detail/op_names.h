#pragma once

#include <set>
#include <string_view>

#include "cairn/tensor/detail/formulas.h"

namespace cairn {

/// The names of the built-in ops that can allocate a result, for reporting a misspelled one. The table of op
/// cases checks that none is missing.
inline const std::set<std::string_view>& get_builtin_op_names() {
  static const std::set<std::string_view> all = [] {
    // clang-format off
    std::set<std::string_view> names{
        "attention", "matmul", "rotary", "cross_entropy", "linear_cross_entropy",
        "layer_norm", "rms_norm", "softmax", "log_softmax",
        "conv", "conv_transpose", "max_pool", "avg_pool", "interpolate",
        "batch_norm", "group_norm", "channel_moments",
        "sum", "sum_of_squares", "max", "min", "cumsum", "argsort", "search_sorted",
        "embedding", "gather", "index_add", "index_select", "one_hot", "scatter_add",
        "add_to_slice", "assign_slice", "cat", "flip", "pad", "reshape", "to",
        "arange", "full", "rand", "randint", "all_reduce"};
    // clang-format on
    for (const formula::Info& info : formula::kInfo) names.insert(info.name);
    return names;
  }();
  return all;
}

}  // namespace cairn
