#include "cairn/tensor/io/json.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

namespace cairn {
namespace {

/// Counts without building anything, so that a rejection costs no memory. In valid JSON, each value but the
/// first follows a comma or an opening bracket.
void check_value_count(std::string_view text) {
  if (std::ssize(text) <= kMaxJsonValues) return;
  int64_t values = 1;
  bool opened = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (static_cast<uint8_t>(c) <= ' ') continue;
    if (c == ',' || (opened && c != ']' && c != '}')) ++values;
    opened = c == '[' || c == '{';
    if (c != '"') continue;
    for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
  }
  check(values <= kMaxJsonValues, "the JSON has more than {} values", kMaxJsonValues);
}

[[noreturn]] void fail_syntax(std::string_view text, size_t position, std::string_view reason) {
  const std::string_view before = text.substr(0, position > 0 ? position - 1 : 0);
  const auto line = std::count(before.begin(), before.end(), '\n') + 1;
  const std::string_view remainder = text.substr(before.size(), 20);
  const std::string_view shown(remainder.begin(), std::find_if(remainder.begin(), remainder.end(),
                                                               [](uint8_t c) { return c < ' ' || c > '~'; }));
  fail("invalid JSON at byte {}{}{}: {}", position, line > 1 ? fmt::format(", in line {}", line) : "",
       shown.empty() ? "" : fmt::format(", at '{}'", shown), reason);
}

/// Takes the parser's events. The library's own builder has no limit on depth, and takes repeated keys.
class Builder {
 public:
  Builder(std::string_view text, Json& root, const KeyObserver& on_key)
      : text_(text), slot_(&root), on_key_(on_key) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(value); }
  bool binary(Json::binary_t& /*value*/) { return null(); }  // Not in text.
  bool start_object(size_t /*size*/) { return open(Json::value_t::object); }
  bool start_array(size_t /*size*/) { return open(Json::value_t::array); }
  bool end_object() { return end_array(); }
  bool end_array() {
    open_.pop_back();
    return true;
  }

  bool key(std::string& name) {
    const auto [member, is_new] = open_.back()->get_ref<Json::object_t&>().try_emplace(name);
    check(is_new, "the key '{:.200}' appears twice", name);
    if (on_key_) on_key_(name, static_cast<int>(open_.size()));
    slot_ = &member->second;
    return true;
  }

  /// The library's message is "[its id] ... - the reason; last read: 'any amount of text'".
  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& error) {
    std::string_view reason = error.what();
    const size_t dash = reason.find(" - ");
    reason = dash == std::string_view::npos ? "the number is too large" : reason.substr(dash + 3);
    fail_syntax(text_, position, reason.substr(0, reason.find("; last read")));
  }

 private:
  bool add(Json value) {
    if (!open_.empty() && open_.back()->is_array()) slot_ = &open_.back()->emplace_back();
    *slot_ = std::move(value);
    return true;
  }
  bool open(Json::value_t type) {
    check(std::ssize(open_) < kMaxJsonDepth, "the JSON is nested more than {} deep", kMaxJsonDepth);
    add(type);
    open_.push_back(slot_);
    return true;
  }

  std::string_view text_;
  Json* slot_;               // Of the latest value or key.
  std::vector<Json*> open_;  // None of them moves, since a parent grows only when its child is closed.
  const KeyObserver& on_key_;
};

void check_type(bool is_valid, const Json& value, std::string_view name, std::string_view kind) {
  if (is_valid) return;
  fail("'{}' must be {}, not {}", name, kind, value.is_number() ? value.dump() : value.type_name());
}

}  // namespace

Json parse_json(std::string_view text, const KeyObserver& on_key) {
  check(std::ssize(text) <= kMaxJsonBytes, "the JSON is longer than {} bytes", kMaxJsonBytes);
  // The parser would take a zero byte for the end of the text.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos)
    fail_syntax(text, zero + 1, "a zero byte; JSON must be UTF-8, not UTF-16");
  check_value_count(text);
  Json root;
  Builder builder(text, root, on_key);
  Json::sax_parse(text, &builder);
  return root;
}

std::optional<int64_t> to_exact_integer(double number) {
  if (std::abs(number) <= 0x1p53 && number == std::floor(number)) return static_cast<int64_t>(number);
  return {};
}

template <class T>
T json_as(const Json& value, std::string_view name) {
  if constexpr (std::is_same_v<T, bool>) {
    check_type(value.is_boolean(), value, name, "true or false");
  } else if constexpr (std::is_integral_v<T>) {
    const std::optional<int64_t> integer =
        value.is_number_float() ? to_exact_integer(value.get<double>()) : std::nullopt;
    if (integer && std::in_range<T>(*integer)) return static_cast<T>(*integer);
    check_type(value.is_number_unsigned() ? std::in_range<T>(value.get<uint64_t>())
                                          : value.is_number_integer() && std::in_range<T>(value.get<int64_t>()),
               value, name, std::is_signed_v<T> ? "a 64-bit integer" : "a non-negative integer");
  } else if constexpr (std::is_same_v<T, double>) {
    check_type(value.is_number(), value, name, "a number");
  } else {
    check_type(value.is_string(), value, name, "a string");
  }
  return value.get<T>();
}

template bool json_as(const Json&, std::string_view);
template int64_t json_as(const Json&, std::string_view);
template uint64_t json_as(const Json&, std::string_view);
template double json_as(const Json&, std::string_view);
template std::string json_as(const Json&, std::string_view);

const Json& json_member(const Json& object, std::string_view key) {
  const auto found = object.find(std::string(key));
  check(found != object.end(), "'{}' is missing", key);
  return *found;
}

const Json* json_present(const Json& object, std::string_view key) {
  const auto found = object.find(std::string(key));
  return found != object.end() && !found->is_null() ? &*found : nullptr;
}

const Json& json_object(const Json& object, std::string_view key) {
  const Json& member = json_member(object, key);
  check_type(member.is_object(), member, key, "an object");
  return member;
}

const Json& json_array(const Json& object, std::string_view key) {
  const Json& member = json_member(object, key);
  check_type(member.is_array(), member, key, "an array");
  return member;
}

}  // namespace cairn
