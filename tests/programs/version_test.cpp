#include "cairn/version.h"

#include "tests/programs/program.h"

namespace cairn::test {
namespace {

TEST(Version, HeaderMatchesCMakeProjectVersion) { EXPECT_EQ(kVersion, CAIRN_PROJECT_VERSION); }

TEST(Version, EveryProgramAndSubcommandPrintsItAndExits) {
  const std::multimap<std::string, std::string> subcommands{
      {"cairn-gpt", ""},           {"cairn-gan", ""},        {"cairn-kernels", ""},
      {"checkpoint_tour", ""},     {"cairn-bench", ""},      {"cairn-bench", "finetune "},
      {"cairn-lora", ""},          {"cairn-lora", "train "}, {"cairn-lora", "eval "},
      {"cairn-lora", "generate "}, {"cairn-lora", "merge "}, {"cairn-lora", "tokenize "}};
  const char* binary_directory = std::getenv("CAIRN_BIN");
  ASSERT_NE(binary_directory, nullptr);
  const TempDir working_directory;
  for (const auto& [program, subcommand] : subcommands) {
    const bool is_optional = program == "cairn-gan" || program == "cairn-kernels";
    if (is_optional && !std::filesystem::exists(std::filesystem::path(binary_directory) / program)) continue;
    const Outcome outcome = Program(program, subcommand + "--version", working_directory.path()).finish();
    EXPECT_EQ(outcome.status, 0) << program << ' ' << subcommand;
    EXPECT_EQ(outcome.output, "Cairn " CAIRN_PROJECT_VERSION "\n") << program << ' ' << subcommand;
  }
  EXPECT_TRUE(std::filesystem::is_empty(working_directory.path()));
}

}  // namespace
}  // namespace cairn::test
