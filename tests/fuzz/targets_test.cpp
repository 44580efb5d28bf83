// Each fuzz target on its seeds, on those as people save them, and on a fixed series of damaged ones.
#include "tests/fuzz/targets.h"

#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/unicode.h"
#include "cairn/tensor/io/json.h"
#include "tests/fuzz/heap.h"
#include "tests/fuzz/mutation.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

class Reader : public testing::TestWithParam<size_t> {
 protected:
  TempDir dir;
  Sandbox sandbox{fuzz_targets()[GetParam()], dir.path()};
};

INSTANTIATE_TEST_SUITE_P(All, Reader, testing::Range<size_t>(0, fuzz_targets().size()),
                         [](const auto& test) { return fuzz_targets()[test.param].name; });

void convert_to_floats(Json& value) {
  if (value.is_number_integer()) value = value.get<double>();
  if (!value.is_structured()) return;
  for (Json& item : value) convert_to_floats(item);
}

/// Other spellings of a text file.
std::vector<std::string> make_variants(const std::string& text, const std::string& extension) {
  const auto with_line_ends = [&](std::string_view end) {
    std::string copy = text;
    nn::unicode::replace_all(copy, "\n", end);
    return copy;
  };
  std::vector<std::string> variants{"\xEF\xBB\xBF" + with_line_ends("\r\n"), with_line_ends("\r")};
  if (extension.starts_with(".json")) variants.push_back("\n" + with_line_ends(" \n\t\r\n") + "\n\n");
  if (Json value = Json::parse(text, nullptr, false); !value.is_discarded()) {
    convert_to_floats(value);
    variants.push_back(value.dump());
  }
  return variants;
}

TEST_P(Reader, AcceptsEquivalentEncodingsOfItsSeeds) {
  ASSERT_FALSE(sandbox.seeds().empty());
  for (const std::string& seed : sandbox.seeds()) {
    SCOPED_TRACE(sandbox.get_input_path(seed));
    const Sandbox::Outcome clean = sandbox.run(seed);
    ASSERT_TRUE(clean.accepted) << clean.text;
    const std::string extension = sandbox.get_input_path(seed).extension();
    if (!extension.starts_with(".json") && extension != ".jinja" && extension != ".txt") continue;
    for (const std::string& variant : make_variants(seed.substr(1), extension))
      EXPECT_EQ(sandbox.run(seed[0] + variant).text, clean.text) << variant.substr(0, 200);
  }
}

TEST_P(Reader, AcceptsOrRejectsMutationsInBoundedMemory) {
  constexpr uint32_t kTrials = 300;
  uint32_t accepted = 0;
  for (uint32_t trial = 0; trial < kTrials; ++trial) {
    std::string input = sandbox.seeds()[trial % sandbox.seeds().size()];
    for (uint32_t i = 0; i <= trial % 3 / 2; ++i)
      input = mutate_input(input, sandbox.dictionary(), 2 * trial + i);
    try {
      const HeapCap max_bytes(32 << 20);
      accepted += sandbox.run(input).accepted ? 1 : 0;
    } catch (const std::exception& error) {
      FAIL() << error.what() << "\nin " << sandbox.get_input_path(input) << ": "
             << testing::PrintToString(input.substr(1));
    }
  }
  EXPECT_GT(accepted, 0U);
  EXPECT_LT(accepted, kTrials);
}

}  // namespace
}  // namespace cairn::test
