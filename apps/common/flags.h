// Command-line flags, which can be stored in a save.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "cairn/tensor/io/json.h"

namespace CLI {
class App;
}

namespace cairn::apps {

/// How a flag is treated when a run is resumed.
enum class OnResume : uint8_t {
  fixed,       ///< It comes from the save, and another value is an error.
  changeable,  ///< It comes from the save unless it is provided.
  not_saved,   ///< It is not saved.
};

/// Whether a flag is a path, which a resumed run must find from another working directory.
enum class PathKind : uint8_t {
  none,
  input,  ///< It may also be a name that is no path, such as a model's on the hub.
  output,
  optional,  ///< A path, or the keyword "auto", "none" or "host".
};

struct FlagRules {
  double min = 1;  ///< For numbers. Both ends are allowed.
  double max = 1e15;
  std::vector<std::string> choices{};  ///< For strings. With none, all but the empty string are allowed.
  std::string placeholder{};           ///< The name of the value in the help text.
  OnResume on_resume = OnResume::fixed;
  bool any_text = false;  ///< The value may be empty, or start with "--" unless it is the name of a flag.
  PathKind path_kind = PathKind::none;
  /// Repeating a flag overrides a number or a choice, and is an error for other text, since that would drop a
  /// file or a prompt. This makes such text a setting that is overridden too.
  bool is_setting = false;
};

class Flags {
 public:
  using Variable = std::variant<int64_t*, double*, std::string*, bool*>;

  Flags(std::string program, std::string description);

  /// Binds `--name` to a variable, whose current value is the default. A bool's flag takes no value.
  void add(const std::string& name, Variable variable, const std::string& help, const FlagRules& rules = {});
  /// Returns false if it has printed the help. Throws for an unknown flag or a bad value. `add_arguments` may
  /// add arguments of other kinds, which are not saved.
  bool parse(int argc, const char* const* argv, const std::function<void(CLI::App&)>& add_arguments = {});

  const std::string& program() const { return program_; }
  bool is_provided(std::string_view name) const;
  /// The value of a flag as text; empty if the program has no such flag.
  std::string find_value(std::string_view name) const;
  /// Sets a flag to a value that is derived from other flags.
  template <class T>
  void set(std::string_view name, const T& value) const {
    find(name).set(fmt::format("{}", value));
  }
  /// The same for a value from `file`, which must not differ from a provided value or a saved `fixed` one.
  template <class T>
  void set_from_config(std::string_view name, const T& value, const std::string& file) const {
    set_text_from_config(find(name), fmt::format("{}", value), file);
  }

  /// The values to save.
  Json get_values() const;
  /// Loads the values of the save in `directory`, with each path passed through `locate_path`. Flags that are
  /// not in the save are unchanged.
  void load_saved_values(const Json& saved, const std::string& directory,
                         const std::function<std::string(const std::string&, PathKind)>& locate_path);

 private:
  struct Flag {
    std::string name;
    Variable variable;
    std::string help;
    FlagRules rules;
    bool is_provided = false;

    std::string format_value() const;
    void set(const std::string& value) const;
  };

  const Flag& find(std::string_view name) const;
  void set_text_from_config(const Flag& flag, const std::string& value, const std::string& file) const;

  std::string program_, description_;
  std::string save_directory_;  // Of the resumed save; empty if there is none.
  std::vector<Flag> flags_;
};

}  // namespace cairn::apps
