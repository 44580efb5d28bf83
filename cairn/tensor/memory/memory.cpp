#include "cairn/tensor/memory.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "cairn/tensor/detail/backend.h"

namespace cairn {

std::string_view to_string(MemoryCategory category) {
  constexpr std::array<std::string_view, kMemoryCategories> kNames{"parameters", "gradients", "optimizer",
                                                                   "activations", "workspace"};
  return kNames.at(static_cast<size_t>(category));
}

MemoryStats memory_stats(Device device) { return backend(device).allocator().stats(); }
int64_t get_memory_limit(Device device) { return backend(device).allocator().limit(); }
void reset_peak_memory(Device device) { backend(device).allocator().reset_peaks(); }
void empty_cache(Device device) { backend(device).allocator().trim(); }

std::string to_string(const MemoryStats& stats) {
  std::string text;
  for (int i = 0; i < kMemoryCategories; ++i) {
    const auto category = static_cast<MemoryCategory>(i);
    text += fmt::format("{} {}, ", to_string(category), format_bytes(stats[category].live));
  }
  return text + "reserved " + format_bytes(stats.reserved.live);
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return fmt::format("{:.1f} {}", value, kUnits[unit]);
}

int64_t parse_bytes(std::string_view text) {
  const std::string_view trimmed = text.substr(std::min(text.find_first_not_of(" \t"), text.size()));
  double value = 0;
  const auto [rest, error] = std::from_chars(trimmed.data(), trimmed.data() + trimmed.size(), value);
  std::string unit;
  for (const char character : trimmed.substr(rest - trimmed.data())) {
    if (std::isspace(static_cast<unsigned char>(character)) == 0)
      unit += static_cast<char>(std::tolower(static_cast<unsigned char>(character)));
  }
  check(error == std::errc(), "'{}' is not a size: write a number and a unit, such as 400MiB, 2GB or 1.5GiB",
        text);
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const std::string suffix = unit.substr(1);
    check(power == std::string_view::npos || !suffix.empty(),
          "the size '{0}' is ambiguous: write {0}iB for powers of 1024, or {0}B for powers of 1000", text);
    check(power != std::string_view::npos && (suffix == "b" || suffix == "ib"),
          "the size '{}' has an unknown unit: write a number with a decimal point, then B, KiB, MiB, GiB, TiB, "
          "kB, MB, GB or TB",
          text);
    value *= std::pow(suffix == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
  }
  check(1 <= value && value <= 0x1p60, "the size '{}' must be from 1 byte to 2^60 bytes", text);
  return std::llround(value);
}

}  // namespace cairn
