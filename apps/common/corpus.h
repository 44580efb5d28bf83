#pragma once

#include <string_view>

namespace cairn::apps {

/// Cairn's own sources and docs, as they were when this program was built.
std::string_view corpus();

}  // namespace cairn::apps
