#include <stb_image.h>

#include "apps/gan/image.h"
#include "cairn/autograd/ops/factories.h"
#include "tests/programs/gan/files.h"
#include "tests/programs/gpt_fixture.h"
#include "tests/support/full_disk.h"

namespace cairn::test {
namespace {

const std::string kSmall = "--size 8 --width 4 --latent 3 --batch 4 --penalty-every 2 ";

class Gan : public TrainingProgram {
 protected:
  Gan() : TrainingProgram("cairn-gan") {}

  /// Both losses of every step.
  Numbers read_losses(const std::string& log) {
    Numbers all = column(log);
    for (const double loss : column(log, "generator_loss")) all.push_back(loss);
    return all;
  }
  Numbers run_and_read_losses(const std::string& arguments, int ranks = 0) {
    run(arguments + kScratchOutputs, ranks);
    return read_losses("scratch");
  }
  /// [side, side, colors]
  Tensor read_png(const std::string& name) {
    const std::string file = contents(name);
    int width = 0, height = 0, colors = 0;
    const std::unique_ptr<uint8_t, void (*)(void*)> pixels(
        stbi_load_from_memory(reinterpret_cast<const uint8_t*>(file.data()), static_cast<int>(file.size()),
                              &width, &height, &colors, 0),
        stbi_image_free);
    return tensor(std::span(pixels.get(), width * height * colors), {height, width, colors}, {DType::f32});
  }
};

TEST_F(Gan, DrawsItsOwnShapesAndWritesGridsAndAPlot) {
  const std::string output = run(kSmall + "--steps 5 --sample-every 2 --log log --report page.html");
  for (const char* text :
       {"coloured shapes", "5/5", "images/s", "cairn-gan-out/samples.png", "with --budget auto"})
    EXPECT_TRUE(has(output, text));
  EXPECT_NEAR(column("log").front(), 2 * std::log(2), 0.2);
  EXPECT_NEAR(column("log", "generator_loss").front(), std::log(2), 0.2);
  for (const char* name : {"real", "samples-000002", "samples-000004", "samples-000005", "samples"}) {
    EXPECT_EQ(read_png(fmt::format("cairn-gan-out/{}.png", name)).shape(), (Shape{80, 80, 3}));
  }
  EXPECT_TRUE(has(contents("cairn-gan-out/loss.svg"), "generator loss"));
  EXPECT_TRUE(has(contents("page.html"), "discriminator"));
}

TEST_F(Gan, LearnsAnImageFromADirectory) {
  Bytes halves;
  for (int i = 0; i < 64; ++i) halves.push_back(i < 32 ? 40 : 220);
  fs::create_directory(dir / "data");
  write_file(dir / "data/only.png", apps::encode_png(halves, 8, 8, 1));
  write_file(dir / "data/notes.txt", "not an image");
  EXPECT_TRUE(has(run(kSmall + "--data data --out data/out --steps 600 --lr 0.003 --r1 1 --save run"),
                  "1 grey image from data (other files skipped: 1)"));
  const Tensor first = read_png("data/out/samples.png").slice(0, 1, 9).slice(1, 1, 9);
  EXPECT_NEAR(first.slice(0, 0, 4).mean().item(), 40, 30);
  EXPECT_NEAR(first.slice(0, 4).mean().item(), 220, 30);

  expect_error("--data data --out data/out --log data/only.png", "would overwrite data/only.png");
  run("--resume run --steps 601 --save run");  // Its own samples are no new pictures.
  write_file(dir / "data/more.png", contents("data/only.png"));
  expect_error("--resume run --steps 602", "was not trained on these 2 grey images");
}

TEST_F(Gan, ResumingChangesNoLossSampleOrPlot) {
  write_gzipped(dir / "set.gz", idx_file({3, 2, 2}, "a1Z~ 0b!mM5%"));
  for (const char* more :
       {"--dtype f32 --data set.gz", "--dtype bf16 --spectral-norm", "--dtype f16 --accumulate 2"}) {
    SCOPED_TRACE(more);
    const std::string flags = kSmall + more;
    const Numbers baseline = run_and_read_losses(flags + " --steps 6 --checkpoint none --out baseline");
    run(flags + " --steps 3 --save run --log log --out parts --overwrite");
    run("--resume run --steps 6 --save run --log log");
    EXPECT_EQ(read_losses("log"), baseline);
    for (const char* name : {"/samples.png", "/loss.svg"})
      EXPECT_EQ(contents(fmt::format("parts{}", name)), contents(fmt::format("baseline{}", name)));
  }
}

TEST_F(Gan, CtrlCSavesAndWritesSamples) {
  EXPECT_TRUE(has(interrupt(kSmall + kEndless + "--log log"), "cairn-gan --resume cairn-gan-run"));
  EXPECT_TRUE(fs::exists(dir / "cairn-gan-out/samples.png"));
  const std::string steps = fmt::format("--steps {}", saved_step("cairn-gan-run") + 2);
  run("--resume cairn-gan-run --log log " + steps);
  EXPECT_EQ(read_losses("log"), run_and_read_losses(kSmall + steps));
}

TEST_F(Gan, MemoryFlagsLowerThePeakAndChangeNoLoss) {
  const std::string flags = "--size 16 --width 8 --batch 64 --spectral-norm --steps 2 --penalty-every 1 ";
  const Numbers baseline = run_and_read_losses(flags + "--checkpoint none");
  const double peak = column("scratch", "peak_mib").back();
  const std::string budget = fmt::format("--budget {:.1f}MiB", 0.9 * peak);
  for (const std::string& more : std::vector<std::string>{
           "--checkpoint full", "--checkpoint selective", budget,
           "--checkpoint full --offload store --offload-params store --offload-optimizer store",
           "--checkpoint full --device sim --offload host --offload-params host"}) {
    EXPECT_EQ(run_and_read_losses(flags + more), baseline) << more;
    EXPECT_LT(column("scratch", "peak_mib").back(), peak) << more;
  }
}

TEST_F(Gan, EachPenaltyHasAnEffect) {
  const Numbers neither = run_and_read_losses(kSmall + "--steps 1 --r1 0 --path-length 0");
  EXPECT_GT(run_and_read_losses(kSmall + "--steps 1 --path-length 0")[0], neither[0]);
  const Numbers smooth = run_and_read_losses(kSmall + "--steps 1 --r1 0");
  EXPECT_EQ(smooth[0], neither[0]);
  EXPECT_GT(smooth[1], neither[1]);
}

TEST_F(Gan, SplittingABatchOverRanksOrPassesPreservesTheLoss) {
  const Numbers baseline = run_and_read_losses(kSmall + "--steps 6");
  const auto is_close = [&](const Numbers& actual) { return near(tensor(actual), tensor(baseline), 1e-4, 0); };
  EXPECT_TRUE(is_close(run_and_read_losses(kSmall + "--steps 6 --batch 2 --accumulate 2")));
  if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "no MPI";
  run(kSmall + "--steps 2 --batch 2 --zero 3 --save run --log log", 2);
  run("--resume run --steps 4 --zero 1 --save run --log log", 3);  // The last rank has no rows.
  run("--resume run --steps 6 --log log");
  EXPECT_TRUE(is_close(read_losses("log")));
}

TEST_F(Gan, DefaultOutIsANewDirectoryThatLaterRunsDoNotTrainOn) {
  write_file(dir / "only.png", apps::encode_png(Bytes(64, 40), 8, 8, 1));
  const std::string flags = kSmall + "--steps 1 --data . --save none --seed ";
  run(flags + "1");
  const Files first = read_files(dir / "cairn-gan-out");
  EXPECT_TRUE(has(run(flags + "2"), "cairn-gan-out-2/samples.png"));
  EXPECT_TRUE(has(run(flags + "3"), "1 grey image from"));
  EXPECT_TRUE(read_files(dir / "cairn-gan-out") == first);
}

// A file size limit admits what the discriminator's half of a step offloads, but not the path-length penalty.
TEST_F(Gan, AnErrorInTheSecondHalfOfAStepResumesThere) {
  const std::string flags =
      "--size 16 --width 4 --latent 4096 --batch 64 --spectral-norm --r1 0 --penalty-every 1 --steps ";
  const Numbers expected = run_and_read_losses(flags + "2");
  run(flags + "1 --save run --log log");
  const std::string resume = "--resume run --save run --steps 2 --log log --checkpoint none --offload ";
  bool has_pending_update = false;
  for (int64_t max_bytes = 4 << 20; !has_pending_update; max_bytes += max_bytes / 16) {
    const FullDisk full_disk(max_bytes);
    const Outcome outcome = Program("cairn-gan", resume + "store", dir.path()).finish();
    ASSERT_EQ(outcome.status, 1) << outcome.output;
    has_pending_update = saved("run", "settings")["value"]["notes"].contains("pending_discriminator_loss");
  }
  run(resume + "none");
  EXPECT_EQ(read_losses("log"), expected);
}

TEST_F(Gan, RejectsInvalidFlagsAndData) {
  fs::create_directory(dir / "data");
  write_file(dir / "data/broken.jpg", "not an image");
  expect_error("--data data", "data/broken.jpg: not a readable PNG or JPEG");
  expect_error("--data data --out data", "is --out too");
  expect_error("--data missing", "--data: missing: cannot open");
  expect_error("--size 36", "--size 36 is not");
  expect_error("--tensor-parallel 2", "a GAN has none");
  expect_error("--width 16384 --size 1024", "would take at least");
  expect_error(kSmall + "--out data/broken.jpg", "--out: ");
  expect_error(kSmall + "--lr 1e12", "diverged");
}

}  // namespace
}  // namespace cairn::test
