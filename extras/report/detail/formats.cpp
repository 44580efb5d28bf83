#include "cairn/extras/report/detail/formats.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

namespace cairn::report {
namespace {

using Saving = StepMemory::Saving;

constexpr size_t kBlocksInText = 5, kRowsInText = 12;

std::string format_savings(std::string_view heading, const std::vector<Saving>& all) {
  if (all.empty()) return {};
  const std::vector<Saving> rows = select_rows(all, kRowsInText);
  size_t width = heading.size();
  for (const Saving& row : rows) width = std::max(width, row.name.size() + 2);
  std::string text =
      fmt::format("{:<{}}{:>12}{:>12}{:>12}{:>12}\n", heading, width, "plain", "kept", "saved", "time paid");
  for (const Saving& row : rows) {
    const std::string_view warning = describe(row.verdict).first;
    text += fmt::format("  {:<{}}{:>12}{:>12}{:>12}{:>12}{}{}\n", row.name, width - 2,
                        format_bytes(row.baseline_bytes), format_bytes(row.retained_bytes),
                        format_difference(row.saved_bytes()), format_seconds(row.seconds),
                        warning.empty() ? "" : "  ", warning);
  }
  if (rows.size() < all.size()) text += fmt::format("  and {} more\n", all.size() - rows.size());
  return text;
}

}  // namespace

std::string format_seconds(double seconds) {
  if (seconds >= 1) return fmt::format("{:.2f} s", seconds);
  return seconds >= 1e-3 ? fmt::format("{:.1f} ms", seconds * 1e3) : fmt::format("{:.0f} us", seconds * 1e6);
}

std::string format_difference(int64_t bytes) {
  return fmt::format("{}{}", bytes < 0 ? "-" : "", format_bytes(std::abs(bytes)));
}

std::string describe_peak(const StepMemory& step) {
  return fmt::format("{}{}{}", to_string(step.peak.stage), step.peak_location.empty() ? "" : ", at ",
                     step.peak_location);
}

std::string describe_op(const StepMemory::Block& block) {
  if (!block.name.empty() || block.op.empty()) return {};
  return block.made_in == Stage::forward ? block.op
                                         : fmt::format("{} ({})", block.op, to_string(block.made_in));
}

std::string describe_owner(const StepMemory::Block& block) {
  return block.name.empty() ? block.module : block.name;
}

std::pair<std::string_view, std::string_view> describe(StepMemory::Verdict verdict) {
  switch (verdict) {
    case StepMemory::Verdict::saves_nothing:
      return {"saves nothing",
              "The tensors that its backward pass needs are retained regardless. Remove the region, or put "
              "more layers "
              "in it."};
    case StepMemory::Verdict::returns_at_once:
      return {
          "comes back at once",
          "Its replay reallocates the memory before anything else can use it, so the peak barely decreases. Do "
          "not checkpoint the last region, and split one that covers the entire model."};
    case StepMemory::Verdict::helps:
      break;
  }
  return {};
}

std::vector<Saving> select_rows(const std::vector<Saving>& rows, size_t count) {
  std::vector<size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  const auto rank = [&](size_t i) {
    return std::tuple(rows[i].verdict == StepMemory::Verdict::helps, -rows[i].saved_bytes(), i);
  };
  std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return rank(a) < rank(b); });
  order.resize(std::min(count, order.size()));
  std::sort(order.begin(), order.end());
  std::vector<Saving> selected;
  selected.reserve(order.size());
  for (const size_t i : order) selected.push_back(rows[i]);
  return selected;
}

std::vector<std::array<std::string, 5>> tabulate_residency(const StepMemory& step) {
  std::vector<std::array<std::string, 5>> rows{
      {"Category", "Resident at peak", "Recomputed", "Streamed in", "Streamed out"}};
  int64_t restored_bytes = 0;
  for (int i = 0; i < kMemoryCategories; ++i) {
    const StepMemory::Residency& row = step.residency[i];
    restored_bytes += row.recomputed_bytes + row.read_bytes + row.written_bytes;
    rows.push_back({std::string(to_string(static_cast<MemoryCategory>(i))), format_bytes(row.resident_bytes),
                    format_bytes(row.recomputed_bytes), format_bytes(row.read_bytes),
                    format_bytes(row.written_bytes)});
  }
  if (restored_bytes == 0) rows.clear();
  return rows;
}

std::string to_text(const StepMemory& step) {
  std::string text = fmt::format("Peak {} on {}", format_bytes(step.peak.total()), step.device);
  if (step.budget > 0) text += fmt::format(" (budget {})", format_bytes(step.budget));
  text += fmt::format(", in {}\n", describe_peak(step));
  for (int i = 0; i < kMemoryCategories; ++i) {
    const auto category = static_cast<MemoryCategory>(i);
    text +=
        fmt::format("{}{} {}", i == 0 ? "  " : ", ", to_string(category), format_bytes(step.peak[category]));
  }
  text += '\n';
  for (const auto& row : tabulate_residency(step))
    text += fmt::format("{:<12}{:>18}{:>14}{:>14}{:>14}\n", row[0], row[1], row[2], row[3], row[4]);
  text += "Largest tensors at the peak\n";
  for (size_t i = 0; i < std::min(step.largest.size(), kBlocksInText); ++i) {
    const StepMemory::Block& block = step.largest[i];
    text += fmt::format("{:>12}  {}", format_bytes(block.bytes), to_string(block.category));
    for (const std::string& part : {block.type, describe_owner(block), describe_op(block)}) {
      if (!part.empty()) text += fmt::format("  {}", part);
    }
    text += '\n';
  }
  text += format_savings("Regions", step.regions) + format_savings("Modules", step.modules);
  return text +
         fmt::format("Kept {} for backward, where a plain run keeps {}; paid {} of {}; ops replayed: {}\n",
                     format_bytes(step.total.retained_bytes), format_bytes(step.total.baseline_bytes),
                     format_seconds(step.total.seconds), format_seconds(step.seconds), step.total.replayed_ops);
}

/// The Trace Event Format: "X" events are spans, "C" events are counters and "M" events give names. Times are
/// microseconds.
std::string to_chrome_trace(const StepMemory& step) {
  using Json = nlohmann::json;
  std::string text = "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[";
  // Integer nanoseconds, so that a span never ends a rounding error after its parent.
  const auto nanoseconds = [](double seconds) { return std::round(seconds * 1e9); };
  const auto add = [&](const char* type, std::string_view name, double time, Json args, Json event = {}) {
    event["ph"] = type;
    event["name"] = name;
    event["ts"] = nanoseconds(time) / 1e3;
    event["pid"] = event["tid"] = 1;
    event["args"] = std::move(args);
    text += text.back() == '[' ? "\n" : ",\n";
    text += event.dump(-1, ' ', false, Json::error_handler_t::replace);
  };

  add("M", "process_name", 0, {{"name", step.title}});
  add("M", "thread_name", 0, {{"name", to_string(step.device)}});
  for (const StepMemory::Span& span : step.spans) {
    add("X", span.name, span.start, {{"module", span.module}, {"stage", to_string(span.stage)}},
        {{"cat", span.kind},
         {"dur", (nanoseconds(span.start + span.seconds) - nanoseconds(span.start)) / 1e3}});
  }
  for (const StepMemory::Sample& sample : step.timeline) {
    Json bytes;
    for (int i = 0; i < kMemoryCategories; ++i)
      bytes[std::string(to_string(static_cast<MemoryCategory>(i)))] = sample.bytes[i];
    add("C", "bytes", sample.time, std::move(bytes));
  }
  return text + "\n]}\n";
}

}  // namespace cairn::report
