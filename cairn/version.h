// Cairn's version. CMake reads the project's version from the three definitions below.
#pragma once

#include <string_view>

// Macros, so that `#if` can test them.
#define CAIRN_VERSION_MAJOR 0
#define CAIRN_VERSION_MINOR 1
#define CAIRN_VERSION_PATCH 0

#define CAIRN_STRINGIFY_TOKEN(token) #token
#define CAIRN_STRINGIFY(macro) CAIRN_STRINGIFY_TOKEN(macro)

namespace cairn {

/// "major.minor.patch", from `CAIRN_VERSION_MAJOR`, `CAIRN_VERSION_MINOR` and `CAIRN_VERSION_PATCH`.
inline constexpr std::string_view kVersion = CAIRN_STRINGIFY(CAIRN_VERSION_MAJOR) "." CAIRN_STRINGIFY(
    CAIRN_VERSION_MINOR) "." CAIRN_STRINGIFY(CAIRN_VERSION_PATCH);

}  // namespace cairn

#undef CAIRN_STRINGIFY
#undef CAIRN_STRINGIFY_TOKEN
