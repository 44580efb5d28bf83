// Lets tensor parallelism see the masks and positions that an attention layer is called with.
#pragma once

#include <functional>

namespace cairn::nn {

struct AttendOptions;
using AttendHook = std::function<void(const AttendOptions&)>;

/// What this thread's calls of `attend_heads` pass their options to, unless it is empty.
AttendHook& get_attend_hook();

}  // namespace cairn::nn
