#include "cairn/extras/train/config_section.h"

#include <fmt/format.h>
#include <strings.h>

#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

namespace cairn::dist {
namespace {

std::vector<std::string> split_words(std::string_view text) {
  std::vector<std::string> result;
  for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find(' ', start), text.size());
    result.emplace_back(text.substr(start, end - start));
  }
  return result;
}

/// The Levenshtein distance.
size_t compute_edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({diagonal + (character == b[j] ? 0 : 1), row[j] + 1, row[j + 1] + 1});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

/// False, "auto", zero or empty; or a section that is not enabled, or all of whose keys are off.
bool is_off(const Json& value) {
  if (value.contains("enabled")) return is_off(value["enabled"]);
  if (value.is_structured()) return std::all_of(value.begin(), value.end(), is_off);
  return value.is_null() || value == false || value == "auto" || value == 0;
}

}  // namespace

// Comments and trailing commas become spaces, so that an error has the correct offset.
Json parse_config(std::string text) {
  size_t comma = std::string::npos;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view remainder = std::string_view(text).substr(i);
    if (remainder[0] == '#' || remainder.starts_with("//") || remainder.starts_with("/*")) {
      const std::string_view terminator = remainder.starts_with("/*") ? "*/" : "\n";
      const size_t end =
          std::min(remainder.find(terminator, terminator.size()), remainder.size()) + terminator.size();
      for (size_t j = i; j < std::min(i + end, text.size()); ++j) text[j] = text[j] == '\n' ? '\n' : ' ';
    }
    if (std::isspace(static_cast<unsigned char>(text[i])) != 0) continue;
    if ((text[i] == '}' || text[i] == ']') && comma != std::string::npos) text[comma] = ' ';
    comma = text[i] == ',' ? i : std::string::npos;
    if (text[i] != '"') continue;
    for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
  }
  return parse_json(text);
}

ConfigSection::ConfigSection(const Json& object, std::vector<IdleKey>& idle, std::string path)
    : object_(object), idle_(idle), path_(std::move(path)) {
  check(object.is_object() || (object.is_null() && !path_.empty()), "{} must be an object, not {:.100}",
        path_.empty() ? "the config" : "'" + path_ + "'", object.dump());
}

ConfigSection ConfigSection::section(const std::string& key) {
  static const Json absent;
  const Json* found = find(key);
  return {found != nullptr ? *found : absent, idle_, path(key)};
}

bool ConfigSection::is_present() const { return !object_.is_null(); }

const Json* ConfigSection::find(const std::string& key) {
  known_.insert(key);
  const auto found = object_.find(key);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

bool ConfigSection::is_auto(const std::string& key) {
  const Json* found = find(key);
  return found != nullptr && *found == "auto";
}

std::optional<bool> ConfigSection::flag(const std::string& key) {
  const Json* found = value(key);
  if (found == nullptr) return {};
  if (found->is_number() && (found->get<double>() == 0 || found->get<double>() == 1)) return *found == 1;
  if (*found == "true") return true;
  if (*found == "false") return false;
  return json_as<bool>(*found, path(key));
}

std::optional<double> ConfigSection::number(const std::string& key, double min, double max) {
  const Json* found = value(key);
  if (found == nullptr) return {};
  const Json unquoted = found->is_string() ? Json::parse(found->get<std::string>(), nullptr, false) : Json();
  const auto result = json_as<double>(unquoted.is_number() ? unquoted : *found, path(key));
  check(result >= min, "'{}' must be at least {}, not {}", path(key), min, result);
  check(result <= max, "'{}' must be at most {}, not {}", path(key), max, result);
  return result;
}

std::optional<int64_t> ConfigSection::integer(const std::string& key, int64_t min, int64_t max) {
  const std::optional<double> result = number(key, static_cast<double>(min), static_cast<double>(max));
  if (!result) return {};
  const std::optional<int64_t> exact_integer = to_exact_integer(*result);
  check(exact_integer.has_value(), "'{}' must be an integer, not {}", path(key), *result);
  return exact_integer;
}

std::optional<std::string> ConfigSection::text(const std::string& key) {
  const Json* found = value(key);
  if (found == nullptr) return {};
  return json_as<std::string>(*found, path(key));
}

std::optional<std::string> ConfigSection::choice(const std::string& key, std::string_view choices) {
  const std::optional<std::string> provided = text(key);
  if (!provided) return {};
  for (const std::string& word : split_words(choices)) {
    if (word.size() == provided->size() && strcasecmp(word.c_str(), provided->c_str()) == 0) return word;
  }
  fail("'{}' is \"{:.100}\", which is not supported; expected {}", path(key), *provided,
       fmt::format("{}", fmt::join(split_words(choices), " or ")));
}

void ConfigSection::ignore(std::string_view keys, std::string_view reason) {
  for (const std::string& key : split_words(keys)) {
    if (find(key) != nullptr) idle_.push_back({path(key), std::string(reason)});
  }
}

void ConfigSection::reject(std::string_view keys, std::string_view reason) {
  for (const std::string& key : split_words(keys)) {
    const Json* found = find(key);
    check(found == nullptr || is_off(*found), "'{}' is not supported, and {}", path(key), reason);
  }
  ignore(keys, "switched off");
}

void ConfigSection::finish() const {
  for (const auto& item : object_.items()) {
    const std::string& key = item.key();
    // Strict JSON has no comments, so people write them as keys.
    if (known_.contains(key) || key.starts_with('_') || key.starts_with("//")) continue;
    const std::string start = key.substr(0, 100);
    const auto nearest = std::min_element(known_.begin(), known_.end(), [&](const auto& a, const auto& b) {
      return compute_edit_distance(start, a) < compute_edit_distance(start, b);
    });
    const bool is_near = compute_edit_distance(start, *nearest) <= std::max<size_t>(2, start.size() / 3);
    fail("the key '{}' is unknown{}", path(start), is_near ? "; did you mean '" + *nearest + "'?" : "");
  }
}

}  // namespace cairn::dist
