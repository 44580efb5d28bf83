// Strict reading of JSON from files that may be damaged.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cairn/tensor/error.h"

namespace cairn {

using Json = nlohmann::json;

inline constexpr int64_t kMaxJsonBytes = 100'000'000;
inline constexpr int64_t kMaxJsonValues = 5'000'000;
inline constexpr int kMaxJsonDepth = 100;

/// Is told each key in the order of the text, which `Json` forgets. The outermost keys have depth 1.
using KeyObserver = std::function<void(const std::string& key, int depth)>;

/// Throws for bad syntax, a repeated key, and text past the limits above. A byte-order mark is skipped.
Json parse_json(std::string_view text, const KeyObserver& on_key = {});

/// The integer that was written as 5e8 or 3.0. There is none past 2^53, where written digits may be lost.
std::optional<int64_t> to_exact_integer(double number);

/// `value` as a bool, int64_t, uint64_t, double or string. Only exact conversions are made. An error calls the
/// value `name`.
template <class T>
T json_as(const Json& value, std::string_view name);

/// These return a member of `object`, and throw if it is missing or of another type.
const Json& json_member(const Json& object, std::string_view key);
const Json& json_object(const Json& object, std::string_view key);
const Json& json_array(const Json& object, std::string_view key);
template <class T>
T json_get(const Json& object, std::string_view key) {
  return json_as<T>(json_member(object, key), key);
}

/// Null if the member is missing or is JSON's null.
const Json* json_present(const Json& object, std::string_view key);
template <class T>
std::optional<T> json_find(const Json& object, std::string_view key) {
  const Json* const member = json_present(object, key);
  return member != nullptr ? std::optional(json_as<T>(*member, key)) : std::nullopt;
}

/// Runs `action`, and puts `context` in front of the message of an `Error` from it.
template <class Action>
decltype(auto) in_context(std::string_view context, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail("{}: {}", context, error.what());
  }
}

}  // namespace cairn
