#pragma once

#include "tests/programs/program.h"

namespace cairn::test {

/// Runs a program of examples/, expects it to succeed, and parses numbers from its output.
struct ExampleOutput {
  /// A positive `rank_count` starts the program with mpirun.
  explicit ExampleOutput(const std::string& name, int rank_count = 0) {
    const TempDir directory;
    const Outcome outcome = Program("learn/" + name, "", directory.path(), 0, rank_count).finish();
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    text = outcome.output;
  }

  /// The number after each occurrence of `label`.
  std::vector<double> get_all(const std::string& label) const {
    std::vector<double> numbers;
    for (size_t offset = text.find(label); offset != text.npos; offset = text.find(label, offset + 1))
      numbers.push_back(std::stod(text.substr(offset + label.size())));
    check(!numbers.empty(), "label '{}' not found in the output:\n{}", label, text);
    return numbers;
  }
  double get_first(const std::string& label) const { return get_all(label).front(); }
  double get_last(const std::string& label) const { return get_all(label).back(); }
  bool contains(std::string_view substring) const { return text.find(substring) != text.npos; }

  std::string text;
};

}  // namespace cairn::test
