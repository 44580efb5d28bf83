// Traversal of JSON text without building its values, which take about ten times the memory of the text. Every
// function requires syntactically valid JSON.
#pragma once

#include "cairn/tensor/io/json.h"

namespace cairn::nn {

/// The text of the value of `key`. Empty if `object` is not an object, or has no such member.
std::string_view find_json_member(std::string_view object, std::string_view key);

/// `container` is an object or an array.
int64_t count_json_elements(std::string_view container);
/// Parses consecutive groups of its elements, and passes each to `visit` as a container of the same type.
void for_each_json_batch(std::string_view container, const std::function<void(const Json&)>& visit);

/// Removes the white space between tokens, in place.
void minify_json(std::string& text);

}  // namespace cairn::nn
