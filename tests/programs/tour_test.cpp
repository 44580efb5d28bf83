#include <map>
#include <sstream>

#include "cairn/tensor/memory.h"
#include "tests/programs/program.h"

namespace cairn::test {
namespace {

struct Row {
  int64_t peak;
  double replayed;
};

Row parse_row(const std::string& output, const std::string& strategy) {
  std::istringstream line(output.substr(output.find("\n   " + strategy + "  ") + 4 + strategy.size()));
  std::string peak, unit, skipped;
  double replayed = -1;
  line >> peak >> unit >> skipped >> skipped >> replayed;
  return {parse_bytes(peak + unit), replayed};
}

TEST(Tour, TracesFourLayersAndComparesStrategies) {
  const TempDir directory;
  const Outcome outcome = Program("checkpoint_tour", "", directory.path()).finish();
  ASSERT_EQ(outcome.status, 0) << outcome.output;

  std::map<std::string, int> counts;
  std::istringstream words(outcome.output);
  for (std::string word, last; words >> word; last = word) counts[last] += word[0] == '#' ? 1 : 0;
  EXPECT_EQ(counts["save"], 2 * 4 * 3);
  EXPECT_EQ(counts["drop"], 4 * 2);
  EXPECT_EQ(counts["replay"], 4 * 2);
  EXPECT_EQ(counts["free"], 2 * 4 * 3);

  Row before = parse_row(outcome.output, "none");
  EXPECT_EQ(before.replayed, 0);
  for (const char* strategy : {"every 2nd layer", "full", "square root"}) {
    const Row row = parse_row(outcome.output, strategy);
    EXPECT_LT(row.peak, before.peak) << strategy;
    EXPECT_GT(row.replayed, before.replayed) << strategy;
    before = row;
  }
  EXPECT_LE(parse_row(outcome.output, "budget of 6MiB").peak, 6 << 20);
  EXPECT_TRUE(std::filesystem::is_empty(directory.path()));
}

TEST(Tour, RejectsArguments) {
  const TempDir directory;
  const Outcome outcome = Program("checkpoint_tour", "--layers 8", directory.path()).finish();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_NE(outcome.output.find("takes no arguments"), std::string::npos);
}

}  // namespace
}  // namespace cairn::test
