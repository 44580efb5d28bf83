#pragma once

#include <fmt/core.h>

#include <stdexcept>

namespace cairn {

/// The type of everything that Cairn throws. The message starts with the op or file at fault.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Lets `fail`, `check` and fmt print any type that has a `to_string` beside it.
template <class T>
struct FormatAsString {
  constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  auto format(const T& value, fmt::format_context& context) const {
    return fmt::format_to(context.out(), "{}", to_string(value));
  }
};

/// Throws an `Error` with a formatted message.
template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<const Args&...> message,
                                                 const Args&... args) {
  throw Error(fmt::format(message, args...));
}

/// Throws unless `condition`. The message is formatted only then.
template <class... Args>
void check(bool condition, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!condition) fail<Args...>(message, args...);
}

}  // namespace cairn
