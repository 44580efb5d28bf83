// JSON files, and the settings in them.
#pragma once

#include "cairn/tensor/io/json.h"

namespace cairn {

/// Reads a file that contains one object. Errors name the file.
Json read_json_object(const std::filesystem::path& path, const KeyObserver& on_key = {});
/// Replaces the file atomically and durably.
void write_json(const std::filesystem::path& path, const Json& value);

/// A member's int64_t or string items. A scalar is a list of one, and a missing or null member is empty.
template <class T>
std::vector<T> json_list(const Json& object, std::string_view key);
/// Throws that the setting is not implemented, unless it is missing, null or one of `allowed`.
void json_require_one_of(const Json& object, std::string_view key, const std::vector<Json>& allowed);

}  // namespace cairn
