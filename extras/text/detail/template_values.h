// The values of a `Template`, and Python's operations on them.
#pragma once

#include <memory>
#include <vector>

#include "cairn/tensor/io/json.h"

namespace cairn::nn::jinja {

/// A null pointer is Jinja's undefined value. Part of a value shares its owner, so it is never copied.
using Value = std::shared_ptr<const Json>;
using Values = std::vector<Value>;

Value make_value(Json value);
const Json& require_defined(const Value& value);
bool is_truthy(const Value& value);
std::string to_text(const Value& value);

/// Applies an operator, such as "+", "in" or "[]"; a filter, such as "|trim"; a test, such as "is none"; a
/// method, such as ".strip"; or a function.
Value apply(const std::string& name, const Values& arguments);

// Work is counted in bytes that are read or copied.

/// The work of handling one value, or of taking one step, apart from its text.
inline constexpr int64_t kStepWork = 100;
/// The work of copying `value`.
int64_t estimate_copy_work(const Json& value);
/// The work that `apply` will do, to within a small factor.
int64_t estimate_work(std::string_view name, const Values& arguments);

}  // namespace cairn::nn::jinja
