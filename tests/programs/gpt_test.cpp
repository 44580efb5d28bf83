#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

#include "cairn/autograd/ops/factories.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/json.h"
#include "cairn/tensor/resources.h"
#include "cairn/tensor/safetensors.h"
#include "tests/programs/gpt_fixture.h"
#include "tests/support/full_disk.h"

namespace cairn::test {
namespace {

TEST_F(Gpt, TrainsOnTheDefaultTextInAnyDirectoryAndPrintsProgress) {
  const std::string output =
      run("--layers 1 --width 32 --seq 32 --batch 8 --steps 60 --lr 0.01 --sample 20 --log log --save none");
  for (const char* text : {"cpu: ", "own sources", "60/60", "tokens/s", "Sample:", "with --budget auto"}) {
    EXPECT_TRUE(has(output, text));
  }
  EXPECT_EQ(output.find_first_of("\r\x1b"), std::string::npos);
  EXPECT_LT(parse_number_after(output, "Held-out loss: "), 4);
  EXPECT_NEAR(column("log").front(), std::log(256), 0.2);
  EXPECT_EQ(column("log", "step").front(), 1);
  EXPECT_EQ(column("log", "step").back(), 60);
  EXPECT_GT(column("log", "step_s").back(), 0);
  EXPECT_GT(column("log", "peak_mib").back(), column("log", "activation_mib").back());
  for (const double loss : column("log")) EXPECT_EQ(loss, static_cast<float>(loss));  // No digit is lost.
  EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 2);
}

TEST_F(Gpt, TheSimulatedAcceleratorChangesNoLoss) {
  for (const char* model : {"--arch gpt2 --dtype f16", "--arch llama --dtype bf16"}) {
    const std::string flags = fmt::format("{} {} --checkpoint full ", kTiny, model);
    EXPECT_TRUE(
        has(run(flags + "--steps 2 --device sim --save run --log log --overwrite"), "simulated accelerator"));
    run("--resume run --steps 4 --device sim --log log --save run");
    EXPECT_EQ(column("log"), losses(flags + "--steps 4"));
  }
}

TEST_F(Gpt, CheckpointingAndResumingChangeNoLoss) {
  for (const char* arch : {"gpt2", "llama"}) {
    for (const char* dtype : {"f32", "bf16", "f16"}) {
      const std::string flags = fmt::format("{} --arch {} --dtype {} --accumulate 2 ", kTiny, arch, dtype);
      SCOPED_TRACE(flags);
      const Numbers baseline = losses(flags + "--steps 8 --checkpoint none");
      ASSERT_EQ(baseline.size(), 8U);
      EXPECT_EQ(losses(flags + "--steps 8 --checkpoint full"), baseline);
      run(flags + "--steps 4 --save run --log log --overwrite");
      run("--resume run --steps 8 --save run --log log");
      EXPECT_EQ(column("log"), baseline);
    }
  }
}

TEST_F(Gpt, MemoryFlagsLowerThePeakAndChangeNoLoss) {
  // Each has an unconstrained peak of about twice its budget.
  const std::vector<std::tuple<std::string, double, std::vector<std::string>>> settings{
      {"",
       4,
       {"--checkpoint selective", "--budget 4MiB", "--budget 4MiB --offload store",
        "--budget 4MiB --checkpoint full"}},
      {"--arch llama --dtype bf16", 3, {"--checkpoint selective --offload store", "--budget 3MiB"}},
      {"--device sim",
       4,
       {"--checkpoint selective --offload host", "--budget 4MiB", "--budget 4MiB --offload store"}},
  };
  for (const auto& [setting, max_mib, choices] : settings) {
    const std::string flags = fmt::format("{} --steps 2 {} ", kDeep, setting);
    const Numbers baseline = losses(flags + "--checkpoint none");
    EXPECT_GT(column("scratch", "peak_mib").back(), 1.5 * max_mib) << flags;
    for (const std::string& memory : choices) {
      SCOPED_TRACE(flags + memory);
      EXPECT_EQ(losses(flags + memory), baseline);
      for (const double peak : column("scratch", "peak_mib")) EXPECT_LE(peak, max_mib);
    }
  }
}

TEST_F(Gpt, OffloadStoresAllSavedTensorsOrOnlyRegionBoundaries) {
  const std::string flags = kDeep + "--steps 1 --offload store --checkpoint ";
  const Numbers baseline = losses(kDeep + "--steps 1");
  const double activation_mib = column("scratch", "activation_mib").at(0);
  std::map<std::string, std::string> outputs;
  for (const char* mode : {"none", "selective", "full"}) {
    outputs[mode] = run(flags + mode + " --log log --overwrite");
    EXPECT_EQ(column("log"), baseline);
  }
  EXPECT_TRUE(has(outputs["full"], "held up to 384.0 KiB"));  // Six inputs of 64 KiB.
  EXPECT_TRUE(has(outputs["selective"], "held up to 768.0 KiB"));
  EXPECT_GT(parse_number_after(outputs["none"], "held up to "), 0.75 * activation_mib);
  EXPECT_TRUE(fs::is_empty(dir / "store"));
  EXPECT_TRUE(has(run(kTiny + "--steps 1 --offload host"), "--offload host saves nothing on the CPU"));
  EXPECT_FALSE(has(run(kTiny + "--layers 1 --steps 1 --offload host --device sim"), "saves nothing"));
}

TEST_F(Gpt, TheSummaryReportsWhatTheBudgetRecomputed) {
  const std::string output = run(kDeep + "--steps 2 --budget 4 MiB");
  EXPECT_TRUE(has(output, "f32, --budget 4 MiB)"));
  EXPECT_LE(parse_number_after(output, "Training peaked at "), 4);
  EXPECT_GT(parse_number_after(output, "the budget recomputed "), 0);
  EXPECT_TRUE(has(run(kDeep + "--steps 2 --budget=1.5 GiB"), "recomputed 0 B, read 0 B and wrote 0 B"));
}

TEST_F(Gpt, MemoryFlagsAreSavedAndMayChangeOnResuming) {
  const Numbers baseline = losses(kTiny + "--steps 5");
  run(kTiny + "--steps 1 --save run --log log");
  const std::string resume = "--resume run --save run --log log --steps ";
  EXPECT_TRUE(has(run(resume + "2 --budget 4MiB --offload store"), "f32, --budget 4MiB --offload store)"));
  EXPECT_TRUE(has(run(resume + "3 --offload none"), "f32, --budget 4MiB)"));
  EXPECT_TRUE(has(run(resume + "4 --budget none"), "f32, --budget none --checkpoint full)"));
  EXPECT_TRUE(has(run(resume + "5 --checkpoint selective"), "f32, --budget none --checkpoint selective)"));
  EXPECT_EQ(column("log"), baseline);
}

TEST_F(Gpt, WritesAReportAndChangesNoLoss) {
  for (const char* flags :
       {"--steps 1", "--steps 2 --budget 4MiB", "--steps 1 --checkpoint full --offload store"}) {
    const Numbers baseline = losses(kDeep + flags);
    EXPECT_TRUE(has(run(kDeep + flags + " --report page.html --log log --overwrite"),
                    "The memory report is in page.html"));
    EXPECT_EQ(column("log"), baseline);
    EXPECT_TRUE(has(contents("page.html"), "transformer.h.5"));
    fs::remove(dir / "page.html");
  }
}

TEST_F(Gpt, SeedAndDropoutChangeTheLoss) {
  const Numbers baseline = losses(kTiny + "--steps 2");
  EXPECT_NE(losses(kTiny + "--steps 2 --seed 1"), baseline);
  EXPECT_NE(losses(kTiny + "--steps 2 --dropout 0"), baseline);
}

// There are 7 windows, so every other step has parts of unequal size.
TEST_F(Gpt, AccumulatingEqualsALargerBatch) {
  write_file(dir / "text", "the quick brown foxes");
  const std::string flags = kTiny + "--dropout 0 --steps 8 --lr 0.05 ";
  EXPECT_TRUE(
      near(tensor(losses(flags + "--batch 2 --accumulate 2")), tensor(losses(flags + "--batch 4")), 1e-5, 0));
}

TEST_F(Gpt, ResumingLoadsTheOriginalFlagsAndPreservesAFinishedSave) {
  const Numbers baseline = losses(kTiny + "--steps 8");
  run(kTiny + "--steps 4 --save run --log log");
  for (const char* directory : {"run-step8", "run-step8-2"}) {
    std::ofstream(dir / "log", std::ios::app) << R"({"step":9,"lo)";  // As a killed run leaves it.
    EXPECT_TRUE(has(run(kTiny + "--steps 8 --resume run/ --checkpoint none --log log"), "add --save run/"));
    EXPECT_EQ(column("log"), baseline);
    EXPECT_EQ(saved_step("run"), 4);
    EXPECT_EQ(saved_step(directory), 8);
  }
  EXPECT_TRUE(has(run("--resume run --log log"), "No steps are left"));
  EXPECT_EQ(column("log"), baseline);
}

TEST_F(Gpt, ResumingNamesAConflict) {
  run(kTiny + "--steps 3 --save run --log log");
  const std::string log = contents("log");
  expect_error("--resume run --log log --width 32",
               "--width 32 conflicts with the run in run, which has --width 16");
  expect_error("--resume run --log log --steps 2", "has already taken 3");
  expect_error("--resume run --log run/manifest.json", "would overwrite run/manifest.json");
  write_file(dir / "notes", "existing");
  expect_error("--resume run --steps 4 --log notes", "line 1 of notes is not from a training log");
  fs::rename(dir / "text", dir / "moved");
  expect_error("--resume run --log log", "give it with --text");
  write_file(dir / "text", 'x' + contents("moved").substr(1));
  expect_error("--resume run --log log", "is not the text that the saved run was trained on");
  EXPECT_EQ(contents("log"), log);
  EXPECT_EQ(contents("notes"), "existing");
  run("--resume run --text moved --steps 4 --save run");
  run("--resume run");
}

TEST_F(Gpt, ASaveOutlivesAChangeOfTheDefaultText) {
  const std::string flags = "--layers 1 --width 8 --heads 1 --seq 8 --batch 2 --sample 0 ";
  const Numbers baseline = losses(flags + "--text text --steps 4");
  run(flags + "--text text --steps 2 --save run --log log");
  // Make it the save of a build whose default text was this file.
  const std::string text = contents("text");
  const std::string file = "text_bytes-0000000000000000.safetensors";
  write_safetensors(dir / "run" / file,
                    {{"value", tensor(std::vector<uint8_t>(text.begin(), text.end())).array()}});
  Json manifest = Json::parse(contents("run/manifest.json"));
  manifest["files"].push_back(manifest["parts"]["text_bytes"]["file"] = file);
  manifest["parts"]["settings"]["value"]["notes"]["text"]["path"] = "";
  manifest["checksum"] = nullptr;
  write_file(dir / "run/manifest.json", manifest.dump());
  fs::remove(dir / "text");
  run("--resume run --steps 4 --log log");
  EXPECT_EQ(column("log"), baseline);

  run(flags + "--steps 1 --batch 512 --save default");
  EXPECT_TRUE(saved("default", "text_bytes")["file"].is_string());
}

TEST_F(Gpt, ResumingAfterASignalEqualsAnUninterruptedRun) {
  EXPECT_TRUE(has(interrupt(kTiny + kEndless + "--save run --log log"), "cairn-gpt --resume run --log log"));
  for (const int signal : {SIGINT, SIGTERM}) {
    const int64_t before = saved_step("run");
    interrupt("--resume run --log log", signal);
    EXPECT_GT(saved_step("run"), before);
    EXPECT_EQ(saved_step("run"), std::ssize(column("log")));
  }
  const int64_t total = saved_step("run") + 3;
  run(fmt::format("--resume run --log log --steps {}", total));
  EXPECT_EQ(saved_step("run"), total);
  EXPECT_EQ(column("log"), losses(fmt::format("{} --steps {}", kTiny, total)));
}

// The log is a full pipe, which blocks the program in its only step until the signal has been sent.
TEST_F(Gpt, CtrlCInTheLastStepSavesToo) {
  ASSERT_EQ(mkfifo((dir / "pipe").c_str(), 0600), 0);
  const File pipe(dir / "pipe", O_RDWR | O_NONBLOCK);
  std::array<char, 4096> page{};
  while (write(pipe.descriptor(), page.data(), page.size()) > 0) continue;
  Program program("cairn-gpt", kTiny + "--steps 1 --log pipe", dir.path());
  program.wait_for("tokens/s");
  program.send(SIGINT);
  while (read(pipe.descriptor(), page.data(), page.size()) > 0) continue;
  EXPECT_EQ(program.finish().status, 128 + SIGINT);
  EXPECT_EQ(saved_step("cairn-gpt-run"), 1);
}

TEST_F(Gpt, AFailedSaveLeavesTheLastSave) {
  run(kTiny + "--steps 2 --save run");
  const std::string manifest = contents("run/manifest.json");
  {
    const FullDisk full_disk(4096);
    expect_error("--resume run --steps 3 --save run", "cannot write");
  }
  EXPECT_EQ(contents("run/manifest.json"), manifest);
  run("--resume run");
}

TEST_F(Gpt, NamesAWrongFlagOrFileBeforeTraining) {
  write_file(dir / "empty", "");
  fs::copy(dir / "text", dir / "page.html");
  const std::string text = contents("text");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"--stepz 3", "--stepz"},
      {"--steps", "--steps"},
      {"--save --log=x", "--save"},
      {"--steps 0", "--steps: expected an integer"},
      {"--batch 2.5", "--batch: expected an integer"},
      {"--seed -1", "--seed: expected"},
      {"--lr nan", "--lr: expected a number"},
      {"--dropout 1.5", "--dropout: expected a number from 0 to 1"},
      {"--dtype f64", "--dtype: expected f32 or bf16 or f16, not 'f64'"},
      {"--checkpoint some", "--checkpoint: expected none or selective or full"},
      {"--budget lots", "--budget: 'lots' is not a size"},
      {"--budget 2G", "--budget: the size '2G' is ambiguous"},
      {"--budget 0 MiB", "--budget: the size '0 MiB' must be from 1 byte"},
      {"--host-budget lots", "--host-budget: 'lots' is not a size"},
      {"--offload text", "--offload: text: "},
      {"--report text/report.html", "--report: text: cannot create the directory: text is a file"},
      {"--report text", "--report: the name must end in .html"},
      {"--report page.html --text page.html", "--report page.html would overwrite page.html"},
      {"--report page.html --log ./page.html", "--log and --report both name page.html"},
      {"--zero 4", "--zero: expected an integer from 0 to 3"},
      {"--tensor-parallel 2", "start it with mpirun -n 2"},
      {"--offload-params text", "--offload-params: text: "},
      {"--offload-optimizer text", "--offload-optimizer: text: "},
      {"--deepspeed missing", "--deepspeed: missing: cannot read"},
      {"--deepspeed text", "text: invalid JSON"},
      {"--device tpu", "--device: unknown device 'tpu'"},
      {"--heads 3", "--heads 3 must divide --width 16"},
      {"--arch llama --heads 16", "must be even"},
      {"--width 1000000",
       "this machine or its cgroup allows " + format_bytes(read_memory_limits().total_bytes)},
      {"--batch 1000000 --seq 100 --width 4096", "lower --batch"},
      {"--text missing", "--text: missing: cannot read: No such file"},
      {"--text .", "Is a directory"},
      {"--text empty", "empty has 0 bytes"},
      {"--seq 5000", "--seq 5000 needs"},
      {"--save empty", "--save: empty: cannot create the "},
      {"--log text/log", "--log: text: cannot create the directory: text is a file"},
      {"--save none --save-every 5", "--save-every conflicts with --save none"},
      {"--text text --text empty", "--text takes one value, but was given both 'text' and 'empty'"},
      {"--log ./text", "would overwrite text"},
      {"--resume missing", "--resume: missing: cannot read"},
      {"--resume .", "there is no save here"},
  };
  for (const auto& [flags, message] : cases)
    expect_error(fmt::format("{}{}{}", has(flags, "--text") ? kTinyModel : kTiny, kEndless, flags), message);
  EXPECT_FALSE(fs::exists(dir / "cairn-gpt-run"));
  EXPECT_EQ(contents("text"), text);
  EXPECT_EQ(contents("page.html"), text);
  EXPECT_TRUE(has(run("--help"), "--accumulate"));
}

TEST_F(Gpt, NormalizesByteOrderMarksLineEndingsAndNumberFormats) {
  std::string windows = "\xEF\xBB\xBF";
  for (const char byte : contents("text")) windows += byte == '\n' ? "\r\n" : std::string(1, byte);
  write_file(dir / "größe-猫.txt", windows);
  EXPECT_EQ(losses(kTinyModel + "--text größe-猫.txt --steps 1e1 --seed 5.0"),
            losses(kTiny + "--steps 10 --seed 5"));
}

TEST_F(Gpt, TheSampleContainsNoEscapeSequences) {
  std::string text;
  for (int i = 0; i < 20; ++i) text += "\x1b[2J\xC2\x9B\xFF\a\r\xE2\x80\xAEé";
  write_file(dir / "text", text);
  const std::string output = run(kTiny + "--steps 2 --sample 256");
  EXPECT_NO_THROW(static_cast<void>(Json(output).dump()));  // It is UTF-8.
  EXPECT_TRUE(has(output, "é"));
  EXPECT_TRUE(std::none_of(output.begin(), output.end(),
                           [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; }));
  EXPECT_FALSE(has(output, "\xC2\x9B"));
  EXPECT_FALSE(has(output, "\xE2\x80\xAE"));
}

TEST_F(Gpt, TheBarFitsATerminal) {
  const std::string output = Program("cairn-gpt", kTiny + "--steps 3", dir.path(), 40).finish().output;
  const size_t start = output.rfind("\r[");
  ASSERT_NE(start, std::string::npos) << output;
  EXPECT_EQ(output.find("\x1b[K\r\n", start), start + 40);
}

}  // namespace
}  // namespace cairn::test
