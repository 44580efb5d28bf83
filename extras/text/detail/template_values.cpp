#include "cairn/extras/text/detail/template_values.h"

#include <cstring>
#include <ctime>
#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/unicode.h"

namespace cairn::nn::jinja {
namespace {

/// Small enough that no operation on two of them overflows.
int64_t get_integer(const Value& value) {
  const auto number = json_as<int64_t>(require_defined(value), "an operand");
  check(INT32_MIN <= number && number <= INT32_MAX, "the number {} is too large", number);
  return number;
}

std::string string(const Value& value) { return json_as<std::string>(require_defined(value), "an operand"); }

std::string trim(std::string_view text) {
  const auto is_whitespace = [](int32_t code) {
    return unicode::is_space(code) || (code >= 0x1C && code <= 0x1F);
  };
  while (!text.empty() && is_whitespace(unicode::decode_first(text).code))
    text.remove_prefix(unicode::decode_first(text).bytes);
  while (!text.empty() && is_whitespace(unicode::decode_last(text).code))
    text.remove_suffix(unicode::decode_last(text).bytes);
  return std::string(text);
}

std::string format_current_time(const std::string& format) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::string text(16 * format.size() + 64, '\0');
  text.resize(std::strftime(text.data(), text.size(), format.c_str(), &local));
  return text;
}

Value get_member(const Value& owner, const Value& key) {
  const Json& container = require_defined(owner);
  if (key && key->is_string()) {
    const auto found = container.find(string(key));
    return found == container.end() ? nullptr : Value(owner, &*found);
  }
  check(container.is_array(), "indexing a {} is not implemented", container.type_name());
  const auto size = static_cast<int64_t>(container.size());
  const int64_t index = get_integer(key) + (get_integer(key) < 0 ? size : 0);
  return 0 <= index && index < size ? Value(owner, &container[index]) : nullptr;
}

Value slice(const Json& list, const Value& start, const Value& stop) {
  check(list.is_array(), "slicing a {} is not implemented", list.type_name());
  const auto size = static_cast<int64_t>(list.size());
  const auto bound = [&](const Value& value, int64_t default_index) {
    if (require_defined(value).is_null()) return default_index;
    return std::clamp<int64_t>(get_integer(value) + (get_integer(value) < 0 ? size : 0), 0, size);
  };
  Json result = Json::array();
  for (int64_t i = bound(start, 0); i < bound(stop, size); ++i) result.push_back(list[i]);
  return make_value(std::move(result));
}

bool equal(const Value& a, const Value& b) {
  if (!a || !b) return a == b;
  if (a->is_boolean() && b->is_number()) return *b == (is_truthy(a) ? 1 : 0);
  return b->is_boolean() && a->is_number() ? equal(b, a) : *a == *b;
}

bool contains(const Value& container, const Value& part) {
  if (!container) return false;
  if (container->is_string()) {
    const std::string text = string(container), substring = string(part);
    return memmem(text.data(), text.size(), substring.data(), substring.size()) !=
           nullptr;  // Unlike find, it is linear.
  }
  if (container->is_object()) return part && part->is_string() && container->contains(string(part));
  check(container->is_array(), "'in' needs a string, list or dictionary, not {}", container->type_name());
  return std::any_of(container->begin(), container->end(),
                     [&](const Json& item) { return equal(Value(container, &item), part); });
}

/// These two return `nullopt` for an unknown `name`.
std::optional<Value> apply_unary(std::string_view name, const Value& a) {
  if (name == "not") return make_value(!is_truthy(a));
  if (name == "-") return make_value(-get_integer(a));
  if (name == "is defined" || name == "is undefined")
    return make_value((a != nullptr) == (name == "is defined"));
  if (name == "is none") return make_value(a && a->is_null());
  if (name == "is true" || name == "is false") return make_value(a && *a == Json(name == "is true"));
  if (name == "is string") return make_value(a && a->is_string());
  if (name == "is mapping") return make_value(a && a->is_object());
  if (name == "is iterable" || name == "is sequence")
    return make_value(!a || a->is_string() || a->is_structured());
  if (name == "|string") return make_value(to_text(a));
  if (name == "|trim" || name == ".strip") return make_value(trim(name == "|trim" ? to_text(a) : string(a)));
  if (name == "|tojson" && a && a->is_string()) return make_value(a->dump());
  if (name == "|length" && (!a || a->is_structured())) return make_value(a ? a->size() : 0);
  if (name == "|length" && a->is_string()) {
    const std::string text = string(a);
    return make_value(std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xC0) != 0x80; }));
  }
  if (name == "strftime_now") return make_value(format_current_time(string(a)));
  if (name == "raise_exception") fail("raise_exception: {:.500}", to_text(a));
  return {};
}

std::optional<Value> apply_binary(std::string_view name, const Value& a, const Value& b) {
  if (name == "[]") return get_member(a, b);
  if (name == "==" || name == "!=") return make_value(equal(a, b) == (name == "=="));
  if (name == "in") return make_value(contains(b, a));
  if (name == "~") return make_value(to_text(a) + to_text(b));
  if (name == "+")
    return require_defined(a).is_string() ? make_value(string(a) + string(b))
                                          : make_value(get_integer(a) + get_integer(b));
  if (name == "-") return make_value(get_integer(a) - get_integer(b));
  if (name == "%" && get_integer(b) > 0)
    return make_value((get_integer(a) % get_integer(b) + get_integer(b)) % get_integer(b));
  if (name == "<" || name == ">=") return make_value((get_integer(a) < get_integer(b)) == (name == "<"));
  if (name == ">" || name == "<=") return make_value((get_integer(a) > get_integer(b)) == (name == ">"));
  if (name == "|default") return a ? a : b;
  if (name == ".get" && require_defined(a).is_object())
    return get_member(a, b) ? get_member(a, b) : make_value(nullptr);
  return {};
}

}  // namespace

Value make_value(Json value) { return std::make_shared<const Json>(std::move(value)); }

const Json& require_defined(const Value& value) {
  check(value != nullptr, "it uses a value that is not defined");
  return *value;
}

bool is_truthy(const Value& value) {
  return value && !value->empty() && *value != Json(false) && *value != Json(0) && *value != Json("");
}

std::string to_text(const Value& value) {
  if (!value) return "";
  if (value->is_string()) return string(value);
  if (value->is_null()) return "None";
  if (value->is_boolean()) return is_truthy(value) ? "True" : "False";
  check(value->is_number(), "printing an {} is not implemented", value->type_name());
  return value->dump();
}

int64_t estimate_copy_work(const Json& value) {
  int64_t size = kStepWork + (value.is_string() ? std::ssize(value.get_ref<const std::string&>()) : 0);
  if (value.is_structured()) {
    for (const Json& item : value) size += estimate_copy_work(item);
  }
  return size;
}

int64_t estimate_work(std::string_view name, const Values& arguments) {
  // The others, such as "[]" and "|length", do not look at all the items of a list or dictionary.
  const bool reads_items = name == "[,]" || name == "[:]" || name == "==" || name == "!=" || name == "in";
  int64_t work = 0;
  for (const Value& value : arguments) {
    if (value && (reads_items || value->is_string())) work += estimate_copy_work(*value);
  }
  return work;
}

Value apply(const std::string& name, const Values& arguments) {
  if (name == "[,]") {
    Json list = Json::array();
    for (const Value& item : arguments) list.push_back(require_defined(item));
    return make_value(std::move(list));
  }
  if (name == "[:]") return slice(require_defined(arguments[0]), arguments[1], arguments[2]);
  std::optional<Value> result;
  if (arguments.size() == 1) result = apply_unary(name, arguments[0]);
  if (arguments.size() == 2) result = apply_binary(name, arguments[0], arguments[1]);
  check(result.has_value(), "'{:.100}' is not implemented for these argument types", name);
  return *result;
}

}  // namespace cairn::nn::jinja
