#include "benchmarks/measurement.h"

#include <algorithm>
#include <fstream>

#include "cairn/tensor/error.h"

namespace bench {

double compute_median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// Not `getrusage`, whose peak starts at that of the parent process.
double read_peak_rss_mib() {
  std::ifstream status("/proc/self/status");
  double kib = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kib) return kib / 1024;
  }
  cairn::fail("cannot read the peak resident memory from /proc/self/status");
}

}  // namespace bench
