// What the commands of cairn-bench measure alike.
#pragma once

#include <cstdint>
#include <vector>

namespace bench {

double compute_median(std::vector<double> values);
inline double convert_to_mib(int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }
/// The process's peak resident memory.
double read_peak_rss_mib();

}  // namespace bench
