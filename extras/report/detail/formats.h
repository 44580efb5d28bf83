// The three output formats of a memory report, and their common strings.
#pragma once

#include "cairn/extras/report/report.h"

namespace cairn::report {

std::string to_text(const StepMemory& step);
std::string to_html(const StepMemory& step);
std::string to_chrome_trace(const StepMemory& step);

/// "12.3 ms"
std::string format_seconds(double seconds);
/// Like `format_bytes`, for a number that may be negative.
std::string format_difference(int64_t bytes);
/// "backward, at linear in h.0.mlp"
std::string describe_peak(const StepMemory& step);
/// "tanh" or "tanh (replay)"; empty for a block with a name or no known op.
std::string describe_op(const StepMemory::Block& block);
/// The block's name, or else its module.
std::string describe_owner(const StepMemory::Block& block);
/// A short label, and a remedy. Both are empty for a region that helps.
std::pair<std::string_view, std::string_view> describe(StepMemory::Verdict verdict);
/// A header and a row per category; empty if nothing was streamed or recomputed.
std::vector<std::array<std::string, 5>> tabulate_residency(const StepMemory& step);
/// At most `count` rows in their order. Those with a warning are selected first, then those with the largest
/// saving.
std::vector<StepMemory::Saving> select_rows(const std::vector<StepMemory::Saving>& rows, size_t count);

}  // namespace cairn::report
