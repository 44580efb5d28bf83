#include "apps/common/flags.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <nlohmann/json.hpp>

#include "apps/common/console.h"
#include "apps/common/output_guard.h"
#include "cairn/version.h"

namespace cairn::apps {
namespace {

template <class Number>
std::optional<Number> parse_number(const std::string& text) {
  Number value{};
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
  if (parsed.ec == std::errc() && parsed.ptr == text.data() + text.size()) return value;
  if constexpr (std::is_integral_v<Number>) {  // Such as 5e8.
    if (const std::optional<double> number = parse_number<double>(text)) return to_exact_integer(*number);
  }
  return {};
}

template <class Number>
void parse_value(Number& variable, const std::string& name, const std::string& text, const FlagRules& rules) {
  const std::optional<Number> value = parse_number<Number>(text);
  check(value && rules.min <= *value && *value <= rules.max, "--{}: expected {} from {} to {}, not '{}'", name,
        std::is_integral_v<Number> ? "an integer" : "a number", rules.min, rules.max, text);
  variable = *value;
}

void parse_value(std::string& variable, const std::string& name, const std::string& text,
                 const FlagRules& rules) {
  check(!text.empty() || rules.any_text, "--{}: the value is empty", name);
  check(rules.choices.empty() || std::count(rules.choices.begin(), rules.choices.end(), text) > 0,
        "--{}: expected {}, not '{}'", name, fmt::format("{}", fmt::join(rules.choices, " or ")), text);
  variable = text;
}

void parse_value(bool& variable, const std::string& name, const std::string& text, const FlagRules& /*rules*/) {
  check(text == "true" || text == "false", "--{}: expected true or false, not '{}'", name, text);
  variable = text == "true";
}

/// Such as B, kB or GiB.
bool is_unit(std::string_view word) {
  return word.size() <= 3 && (word.ends_with('B') || word.ends_with('b')) && !word.starts_with('-');
}

/// The arguments after the program's name, with a size that was typed as two words, `--budget 1.5 GiB`, as one.
std::vector<std::string> join_size_arguments(int argc, const char* const* argv) {
  std::vector<std::string> arguments;
  for (int i = 1; i < argc; ++i) {
    const auto follows_value = [&](const std::string& flag) {
      return argv[i - 2] == flag || arguments.back().starts_with(flag + '=');
    };
    const bool follows_size = i > 1 && (follows_value("--budget") || follows_value("--host-budget"));
    if (follows_size && is_unit(argv[i])) {
      arguments.back() += fmt::format(" {}", argv[i]);
    } else {
      arguments.emplace_back(argv[i]);
    }
  }
  return arguments;
}

}  // namespace

std::string Flags::Flag::format_value() const {
  return std::visit([](const auto* value) { return fmt::format("{}", *value); }, variable);
}

void Flags::Flag::set(const std::string& value) const {
  std::visit([&](auto* target) { parse_value(*target, name, value, rules); }, variable);
}

Flags::Flags(std::string program, std::string description)
    : program_(std::move(program)), description_(std::move(description)) {}

void Flags::add(const std::string& name, Variable variable, const std::string& help, const FlagRules& rules) {
  flags_.push_back({name, variable, help, rules});
}

bool Flags::parse(int argc, const char* const* argv, const std::function<void(CLI::App&)>& add_arguments) {
  CLI::App app(description_, program_);
  app.get_formatter()->column_width(32);
  app.set_version_flag("--version", fmt::format("Cairn {}", kVersion));
  if (add_arguments) add_arguments(app);
  for (const Flag& flag : flags_) {
    if (std::holds_alternative<bool*>(flag.variable)) {
      app.add_flag("--" + flag.name)->description(flag.help);
      continue;
    }
    std::string placeholder = fmt::format("{}{}", flag.rules.placeholder, fmt::join(flag.rules.choices, "|"));
    if (placeholder.empty()) placeholder = std::holds_alternative<double*>(flag.variable) ? "X" : "N";
    const std::string help =
        flag.format_value().empty() ? flag.help : fmt::format("{} [{}]", flag.help, flag.format_value());
    app.add_option("--" + flag.name)->description(help)->type_name(placeholder)->take_all();
  }
  try {
    const std::vector<std::string> arguments = join_size_arguments(argc, argv);
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    print_line("{}", app.help());
    return false;
  } catch (const CLI::CallForVersion& version) {
    print_line("{}", version.what());
    return false;
  } catch (const CLI::ParseError& error) {
    fail("{}; see {} --help", error.what(), program_);
  }
  for (Flag& flag : flags_) {
    const std::vector<std::string>& results = app.get_option("--" + flag.name)->results();
    flag.is_provided = !results.empty();
    if (!flag.is_provided) continue;
    const std::string& value = results.back();
    check(!value.starts_with("--") || (flag.rules.any_text && app.get_option_no_throw(value) == nullptr),
          "--{}: the value is missing before {}", flag.name, value);
    if (std::holds_alternative<std::string*>(flag.variable) && flag.rules.choices.empty() &&
        !flag.rules.is_setting) {
      for (const std::string& earlier : results)
        check(earlier == value, "--{} takes one value, but was given both '{}' and '{}'", flag.name, earlier,
              value);
    }
    flag.set(value);
  }
  return true;
}

bool Flags::is_provided(std::string_view name) const {
  return std::any_of(flags_.begin(), flags_.end(),
                     [&](const Flag& flag) { return flag.is_provided && flag.name == name; });
}

std::string Flags::find_value(std::string_view name) const {
  const auto found = std::ranges::find(flags_, name, &Flag::name);
  return found != flags_.end() ? found->format_value() : "";
}

const Flags::Flag& Flags::find(std::string_view name) const {
  const auto found =
      std::find_if(flags_.begin(), flags_.end(), [&](const Flag& flag) { return flag.name == name; });
  check(found != flags_.end(), "there is no flag --{}", name);
  return *found;
}

void Flags::set_text_from_config(const Flag& flag, const std::string& value, const std::string& file) const {
  if (value == flag.format_value()) return;
  check(!flag.is_provided,
        "--{} {} conflicts with {}, which makes it {}; leave the flag out, or write \"auto\" in the file",
        flag.name, flag.format_value(), file, value);
  check(save_directory_.empty() || flag.rules.on_resume != OnResume::fixed,
        "{0} sets --{1} {2}, which conflicts with the run in {3}, which has --{1} {4}", file, flag.name, value,
        save_directory_, flag.format_value());
  in_context(file, [&] { flag.set(value); });
}

Json Flags::get_values() const {
  Json values = Json::object();
  for (const Flag& flag : flags_) {
    if (flag.rules.on_resume == OnResume::not_saved) continue;
    std::visit([&](const auto* value) { values[flag.name] = *value; }, flag.variable);
  }
  return values;
}

void Flags::load_saved_values(const Json& saved, const std::string& directory,
                              const std::function<std::string(const std::string&, PathKind)>& locate_path) {
  save_directory_ = directory;
  for (const Flag& flag : flags_) {
    if (flag.rules.on_resume == OnResume::not_saved || !saved.contains(flag.name)) continue;
    if (flag.is_provided && flag.rules.on_resume == OnResume::changeable) continue;
    const std::string provided_text = flag.format_value();
    const Json& value = saved[flag.name];
    if (provided_text.empty() && value == provided_text) continue;  // Empty in both runs.
    const std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    const bool is_path = flag.rules.path_kind != PathKind::none;
    if (!is_path || !text.empty())
      in_context(directory, [&] { flag.set(is_path ? locate_path(text, flag.rules.path_kind) : text); });
    const std::string saved_text = is_path && text.empty() ? text : flag.format_value();
    check(!flag.is_provided || provided_text == saved_text ||
              (is_path && (provided_text == text || is_same_path(provided_text, saved_text))),
          "--{0} {1} conflicts with the run in {2}, which has --{0} {3}; leave the flag out to continue it",
          flag.name, provided_text, directory, saved_text);
  }
}

}  // namespace cairn::apps
