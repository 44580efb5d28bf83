// Runs a training program in a temporary directory; for cairn-gpt, that has a short text.
#pragma once

#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

#include "cairn/tensor/file.h"
#include "cairn/tensor/io/json.h"
#include "tests/programs/program.h"

namespace cairn::test {

namespace fs = std::filesystem;
using Numbers = std::vector<double>;

inline const std::string kTinyModel =
    "--layers 2 --width 16 --heads 2 --seq 12 --batch 3 --dropout 0.1 --sample 20 ";
inline const std::string kTiny = "--text text " + kTinyModel;
/// Its activations are most of its memory, and large enough to offload.
inline const std::string kDeep =
    "--text text --layers 6 --width 32 --heads 2 --seq 64 --batch 8 --dropout 0.1 --sample 0 ";
inline const std::string kEndless = "--steps 1000000000 ";
inline const std::string kScratchOutputs = " --save none --overwrite --log scratch";

inline testing::AssertionResult has(const std::string& output, std::string_view text) {
  if (output.find(text) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" is not in:\n" << output;
}

inline double parse_number_after(const std::string& output, std::string_view text) {
  EXPECT_TRUE(has(output, text));
  return std::stod(output.substr(output.find(text) + text.size()));
}

inline std::string get_gpt_path() { return fs::absolute(std::getenv("CAIRN_BIN")) / "cairn-gpt"; }

using Files = std::map<std::string, std::string>;

/// The contents of all files in and below `directory`, by relative path.
inline Files read_files(const fs::path& directory) {
  Files files;
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    if (entry.is_regular_file()) files[entry.path().lexically_relative(directory)] = read_file(entry, 1 << 24);
  }
  return files;
}

/// Short by default, since each run of cairn-gpt evaluates every window of the last tenth.
inline std::string make_text(int line_count = 10) {
  std::string text;
  for (int i = 0; i < line_count; ++i) text += fmt::format("{} times {} is {}.\n", i, i, i * i);
  return text;
}

/// Copies to `destination` the save of cairn-gpt with `flags` on `text`. Each is trained once in a test
/// process.
inline void copy_trained_model(const std::string& flags, const std::string& text, const fs::path& destination) {
  static std::map<std::string, TempDir> directories;
  const auto [entry, is_new] = directories.try_emplace(flags + text);
  const TempDir& directory = entry->second;
  if (is_new) {
    write_file(directory / "text", text);
    const Outcome outcome = Program("cairn-gpt", flags + " --sample 0 --save model", directory.path()).finish();
    ASSERT_EQ(outcome.status, 0) << outcome.output;
  }
  fs::copy(directory / "model", destination, fs::copy_options::recursive);
}

class TrainingProgram : public testing::Test {
 protected:
  explicit TrainingProgram(std::string name) : name_(std::move(name)) {}

  std::string run(const std::string& arguments, int ranks = 0) {
    const Outcome outcome = Program(name_, arguments, dir.path(), 0, ranks).finish();
    EXPECT_EQ(outcome.status, 0) << arguments << '\n' << outcome.output;
    return outcome.output;
  }

  std::string expect_error(const std::string& arguments, std::string_view message, int ranks = 0) {
    const Outcome outcome = Program(name_, arguments, dir.path(), 0, ranks).finish();
    EXPECT_EQ(outcome.status, 1) << arguments;
    EXPECT_TRUE(has(outcome.output, message)) << arguments;
    return outcome.output;
  }

  /// Sends the signal once a step has ended.
  std::string interrupt(const std::string& arguments, int signal = SIGINT) {
    Program program(name_, arguments, dir.path());
    program.wait_for(" left");
    program.send(signal);
    program.send(signal);
    const Outcome outcome = program.finish();
    EXPECT_EQ(outcome.status, 128 + signal) << outcome.output;
    return outcome.output;
  }

  Numbers column(const std::string& log, const std::string& key = "loss") {
    Numbers values;
    std::ifstream lines(dir / log);
    for (std::string line; std::getline(lines, line);) values.push_back(Json::parse(line).at(key));
    return values;
  }

  Numbers losses(const std::string& arguments, int ranks = 0) {
    run(arguments + kScratchOutputs, ranks);
    return column("scratch");
  }

  std::string contents(const std::string& name) { return read_file(dir / name, 1 << 24); }
  Json saved(const std::string& directory, const std::string& part) {
    return Json::parse(contents(directory + "/manifest.json"))["parts"][part];
  }
  int64_t saved_step(const std::string& directory) { return saved(directory, "step")["value"]; }

  TempDir dir;

 private:
  std::string name_;
};

class Gpt : public TrainingProgram {
 protected:
  Gpt() : TrainingProgram("cairn-gpt") { write_file(dir / "text", make_text()); }
};

/// A training program, and the flags of a tiny run of it.
struct Job {
  std::string name, program;
  std::string command;  ///< What goes before the flags.
  std::string flags;
  int ranks = 0;
  int kills = 3;
};

inline const Job kGptJob{"gpt", "cairn-gpt", "", kTiny};
inline const Job kLoraJob{"lora", "cairn-lora", "train",
                          "--model base --data lines --batch 2 --rank 2 --dropout 0.1"};
inline const Job kGanJob{"gan", "cairn-gan", "", "--size 8 --width 4 --latent 3 --batch 4 --sample-every 3"};

inline Job make_variant(Job job, const std::string& suffix, const std::string& flags, int ranks = 0) {
  job.name += suffix;
  job.flags += " " + flags;
  job.ranks = ranks;
  return job;
}

/// Provides the inputs of each job.
class JobTest : public TrainingProgram, public testing::WithParamInterface<Job> {
 public:
  static std::string get_test_name(const testing::TestParamInfo<Job>& test) { return test.param.name; }

 protected:
  JobTest() : TrainingProgram(GetParam().program) {}

  void SetUp() override {
    if (job.ranks > 0 && std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "MPIEXEC is not set";
    if (!fs::exists(fs::path(std::getenv("CAIRN_BIN")) / job.program)) GTEST_SKIP() << "it was not built";
    std::string lines;
    for (int i = 0; i < 40; ++i) lines += Json{{"text", fmt::format("{} and {}", i, i * i)}}.dump() + '\n';
    write_file(dir / "text", make_text());
    write_file(dir / "lines", lines);
    if (job.program != "cairn-lora") return;
    copy_trained_model(kTiny + "--steps 1", make_text(), dir / "base");
  }

  bool has_out_flag() const { return job.program != "cairn-gpt"; }
  /// The arguments that start the job, with `--out out_directory` if it has that flag.
  std::string make_command(const std::string& flags, const std::string& out_directory = "out") const {
    return fmt::format("{} {} {} {}", job.command, job.flags, has_out_flag() ? "--out " + out_directory : "",
                       flags);
  }
  std::string make_resume_command(const std::string& flags) const { return job.command + " --resume " + flags; }

  const Job& job = GetParam();
};

}  // namespace cairn::test
