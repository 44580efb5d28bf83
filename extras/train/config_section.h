// Reading one object of a DeepSpeed config, so that no key goes unnoticed: each is used, or is named as having
// no effect, or is an error.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cairn/tensor/io/json.h"

namespace cairn::dist {

/// A key that was given and changes nothing.
struct IdleKey {
  std::string key;  ///< Such as "zero_optimization.overlap_comm".
  std::string reason;

  bool operator==(const IdleKey&) const = default;
};

/// `parse_json`, but with the comments and trailing commas that DeepSpeed's own reader allows.
Json parse_config(std::string text);

/// A key whose value is null counts as absent. Lists of keys are separated by spaces.
class ConfigSection {
 public:
  /// Both must outlive the section.
  ConfigSection(const Json& object, std::vector<IdleKey>& idle, std::string path = {});

  /// An absent section has no keys.
  ConfigSection section(const std::string& key);
  bool is_present() const;
  /// Null if the key is absent.
  const Json* find(const std::string& key);
  bool is_auto(const std::string& key);

  // These return nothing for an absent key and for "auto".

  std::optional<bool> flag(const std::string& key);
  std::optional<double> number(const std::string& key, double min = 0, double max = 1e300);
  /// Takes 5e8, 4.0 and "4" too.
  std::optional<int64_t> integer(const std::string& key, int64_t min = 1, int64_t max = int64_t{1} << 53);
  std::optional<std::string> text(const std::string& key);
  /// The one of `choices` that the value spells, in any case.
  std::optional<std::string> choice(const std::string& key, std::string_view choices);

  /// Notes those of the keys that are present as having no effect.
  void ignore(std::string_view keys, std::string_view reason);
  /// For features that would change results: throws unless each key is absent or switched off.
  void reject(std::string_view keys, std::string_view reason = "it would change the results");
  /// Throws for a key that nothing has asked for, and suggests the nearest that something has.
  void finish() const;

  /// The full name of a key.
  std::string path(const std::string& key) const { return path_.empty() ? key : path_ + '.' + key; }

 private:
  const Json* value(const std::string& key) { return is_auto(key) ? nullptr : find(key); }

  const Json& object_;
  std::vector<IdleKey>& idle_;
  std::string path_;
  std::set<std::string> known_;
};

}  // namespace cairn::dist
