#include "cairn/extras/report/report.h"

#include <nlohmann/json.hpp>
#include <random>
#include <sstream>
#include <thread>

#include "cairn/autograd/op.h"
#include "cairn/checkpoint/budget.h"
#include "cairn/checkpoint/offload.h"
#include "cairn/extras/report/trace.h"
#include "cairn/optim/adam.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/json.h"
#include "tests/checkpoint/oracle.h"
#include "tests/sim/sim.h"

namespace cairn::test {
namespace {

using Verdict = StepMemory::Verdict;

constexpr int64_t kRows = 256, kWidth = 16;
constexpr int64_t kInputBytes = kRows * kWidth * 4;

Tensor make_input() { return randn({kRows, kWidth}); }

StepMemory record_step(nn::Module& model, const std::function<Tensor()>& loss) {
  const MemoryReport report(model);
  loss().backward();
  return report.data();
}

bool contains(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

std::string read_contents(const std::filesystem::path& path) { return read_file(path, kMaxJsonBytes); }

int64_t compute_timeline_peak(const StepMemory& step) {
  int64_t max_bytes = 0;
  for (const StepMemory::Sample& sample : step.timeline) max_bytes = std::max(max_bytes, sample.total());
  return max_bytes;
}

// Each seed draws a model, regions, and perhaps a budget or offload, and runs two steps with and without
// watchers.
TEST(Report, MatchesAllocatorCountersAndChangesNoResult) {
  const TempDir directory;
  for (uint32_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    const auto run = [&](bool is_observed) {
      std::mt19937 random(seed);
      manual_seed(seed);
      Stack model(6, kWidth, 0.1 * (random() % 2));
      optim::AdamW optimizer(model.parameters());
      const Tensor x = make_input();
      empty_cache();
      std::optional<MemoryBudget> budget;
      if (seed % 4 == 1) budget.emplace(44 * kInputBytes);
      std::optional<Offload> offload;
      const auto store = seed % 4 == 2 ? OffloadStore::open({.directory = directory.path()}) : nullptr;
      if (store) offload.emplace(store, OffloadRules{.min_bytes = 0});

      reset_peak_memory();
      const int64_t allocations = memory_stats().allocations;
      std::ostringstream text;
      std::optional<MemoryReport> report;
      std::optional<MemoryTrace> trace;
      if (is_observed) {
        report.emplace(model);
        trace.emplace(text, model);
      }
      for (int step = 0; step < 2; ++step) {
        Tensor y = x;
        for (Block& block : model.blocks) {
          const auto depth = random() % 3;
          y = depth == 0 ? block(y)
                         : checkpoint([&] { return depth == 1 ? block(y) : tanh(checkpoint(block, y)); });
        }
        sum(y).backward();
        optimizer.step();
        optimizer.zero_grad();
      }
      const MemoryStats stats = memory_stats();
      if (is_observed) {
        const StepMemory step = report->data();
        EXPECT_EQ(step.peak.total(), stats.total.peak);
        EXPECT_EQ(compute_timeline_peak(step), stats.total.peak);
        EXPECT_EQ(step.peak_reserved, stats.reserved.peak);
        EXPECT_EQ(step.timeline.back().total(), stats.total.live);
      }
      // How soon a copy is written, and so the memory, depends on the disk.
      return std::tuple(model.blocks[0].up.weight.value().to_vector<float>(), store ? 0 : stats.total.peak,
                        store ? 0 : stats.allocations - allocations);
    };
    EXPECT_EQ(run(true), run(false));
  }
}

TEST(Report, DoesNotMaterializeDeferredWeights) {
  const nn::DeferInit defer;
  nn::Linear model(64, 64, {.bias = false});
  const int64_t before = memory_stats().total.live;
  const MemoryReport report(model);
  EXPECT_EQ(memory_stats().total.live, before);
  sum(model(ones({1, 64}))).backward();
  const std::vector<StepMemory::Block> largest = report.data().largest;
  EXPECT_EQ(std::ranges::count(largest, "weight", &StepMemory::Block::name), 1);
}

TEST(Report, ListsAndNamesEveryTensorAtThePeak) {
  Stack model(2, kWidth);
  optim::AdamW optimizer(model.parameters());
  const Tensor x = make_input();
  const auto step = [&] {
    sum(model(x)).backward();
    optimizer.step();
  };
  step();
  const MemoryReport report({{"net", &model}});
  step();
  const StepMemory data = report.data();

  StepMemory::Sample listed;
  std::map<std::string, StepMemory::Block> blocks;
  for (const StepMemory::Block& block : data.largest) {
    listed.bytes[static_cast<size_t>(block.category)] += block.bytes;
    EXPECT_LE(block.bytes, data.largest[0].bytes);
    blocks.emplace(block.name.empty() ? block.module + " " + block.op : block.name, block);
  }
  EXPECT_EQ(listed.bytes, data.peak.bytes);
  EXPECT_EQ(blocks.at("net.blocks.0.up.weight").category, MemoryCategory::parameters);
  EXPECT_EQ(blocks.at("net.blocks.0.up.weight.grad").category, MemoryCategory::gradients);
  EXPECT_EQ(blocks.at("net.blocks.1.down.bias.exp_avg").category, MemoryCategory::optimizer);
  EXPECT_EQ(blocks.at("net.blocks.0 gelu").type, "f32 [256, 32]");
  EXPECT_EQ(blocks.at("net.blocks.0 gelu").bytes, 2 * kInputBytes);
  EXPECT_EQ(data.timeline.front().stage, Stage::forward);
  EXPECT_EQ(data.timeline.back().stage, Stage::update);
}

TEST(Report, RegionSavingsEqualTheDifferenceFromTheBaseline) {
  Stack model(4, kWidth);
  const Tensor x = make_input();
  int64_t activation_bytes = 0;
  const auto loss = [&] {
    model.zero_grad();
    Tensor result = sum(model(x));
    activation_bytes = live_activations();
    return result;
  };
  const StepMemory baseline = record_step(model, loss);
  const int64_t baseline_activation_bytes = activation_bytes;
  EXPECT_TRUE(baseline.regions.empty() && baseline.modules.empty());
  EXPECT_EQ(baseline.total.saved_bytes(), 0);

  checkpoint_modules<Block>(model);
  const Profiler profiler;
  const StepMemory step = record_step(model, loss);
  EXPECT_EQ(step.total.baseline_bytes, baseline.total.retained_bytes);
  EXPECT_EQ(step.total.saved_bytes(), baseline_activation_bytes - activation_bytes);
  EXPECT_EQ(step.total.replayed_ops, profiler.stats(Phase::replay).calls);
  EXPECT_EQ(step.ops, profiler.stats().calls);
  // Each block replays `up` and gelu, whose results are twice as wide as its input.
  EXPECT_EQ(step.residency[static_cast<size_t>(MemoryCategory::activations)].recomputed_bytes,
            4 * 4 * kInputBytes);
  ASSERT_EQ(step.regions.size(), 4);
  for (size_t i = 0; i < 4; ++i) {
    const StepMemory::Saving& region = step.regions[i];
    EXPECT_EQ(region.name, fmt::format("blocks.{}", i));
    EXPECT_EQ(region.baseline_bytes, 5 * kInputBytes);  // The inputs of `up`, gelu and `down`.
    EXPECT_EQ(region.retained_bytes, kInputBytes);
    EXPECT_EQ(region.replayed_ops, 2);
    EXPECT_GT(region.seconds, 0);
    EXPECT_EQ(region.verdict, i == 3 ? Verdict::returns_at_once : Verdict::helps);
  }
}

TEST(ReportCase, WarnsAboutARegionThatSavesNothing) {
  const OnTestDevice device;
  nn::Linear model = placed(nn::Linear(32, 2));
  const MemoryReport report(model, {.device = trial_device});
  sum(checkpoint(model, randn({8, 32}, here()))).backward();
  const StepMemory step = report.data();
  ASSERT_EQ(step.regions.size(), 1);
  EXPECT_EQ(step.regions[0].name, "Linear");
  EXPECT_EQ(step.regions[0].baseline_bytes, 8 * 32 * 4);
  EXPECT_EQ(step.regions[0].saved_bytes(), 0);
  EXPECT_EQ(step.regions[0].verdict, Verdict::saves_nothing);
  EXPECT_TRUE(contains(report.summary(), "saves nothing"));
  const TempDir directory;
  report.write_html(directory / "report.html");
  EXPECT_TRUE(contains(read_contents(directory / "report.html"), "<mark>saves nothing</mark>"));
}

TEST(Report, WarnsAboutARegionAroundTheEntireModel) {
  Stack model(4, kWidth);
  const StepMemory step = record_step(model, [&] {
    return sum(checkpoint([&] {
      Tensor y = make_input();
      for (Block& block : model.blocks) y = checkpoint(std::identity(), block(y));
      return y;
    }));
  });
  ASSERT_EQ(step.regions.size(), 1);
  EXPECT_EQ(step.regions[0].name, "blocks.0 to blocks.3");
  EXPECT_EQ(step.regions[0].verdict, Verdict::returns_at_once);
}

TEST(Report, RegionSavingCanBeNegative) {
  const Parameter weight(make_input());
  const MemoryReport report;
  // The region retains the wide tensor, to compute the narrow one that tanh saves.
  const Tensor loss = sum(checkpoint([](const Tensor& wide) { return tanh(sum(wide, {1})); }, weight + 1));
  loss.backward();
  const StepMemory::Saving region = report.data().regions.at(0);
  EXPECT_EQ(region.name, "region 1");
  EXPECT_EQ(region.baseline_bytes, kRows * 4);
  EXPECT_EQ(region.retained_bytes, kInputBytes);
  EXPECT_EQ(region.verdict, Verdict::saves_nothing);
}

TEST(Report, CountsRetainedBytesOfASelectiveRegion) {
  Stack model(3, kWidth);
  checkpoint_modules<Block>(model, {}, {.keep = {"matmul"}});
  const Tensor x = make_input();
  const StepMemory::Saving region = record_step(model, [&] { return sum(model(x)); }).regions.at(0);
  EXPECT_EQ(region.saved_bytes(), 2 * kInputBytes);  // Only the result of gelu.
  EXPECT_EQ(region.replayed_ops, 1);
  EXPECT_EQ(region.verdict, Verdict::helps);
}

TEST(Report, TracksDoubleBackward) {
  Stack model(2, kWidth);
  checkpoint_modules<Block>(model);
  const Parameter x(make_input());
  reset_peak_memory();
  const Profiler profiler;
  const StepMemory step = record_step(model, [&] {
    const Tensor slope = grad({sum(tanh(model(x)))}, {x}, {.create_graph = true})[0];
    return sum(slope * slope);
  });
  EXPECT_EQ(step.peak.total(), memory_stats().total.peak);
  EXPECT_EQ(step.total.replayed_ops, profiler.stats(Phase::replay).calls);
  ASSERT_EQ(step.regions.size(), 4);  // Each is opened again by the recorded pass.
  for (const StepMemory::Saving& region : step.regions) EXPECT_GT(region.saved_bytes(), 0) << region.name;
}

TEST(Report, ShowsABudgetByModule) {
  Stack model(12, kWidth);
  const Tensor x = make_input();
  const MemoryReport report(model);
  empty_cache();
  const MemoryBudget budget(32 * kInputBytes);
  sum(model(x)).backward();
  const StepMemory step = report.data();
  EXPECT_EQ(step.budget, 32 * kInputBytes);
  EXPECT_LE(step.peak.total(), step.budget);
  EXPECT_EQ(step.total.baseline_bytes, 12 * 5 * kInputBytes);
  EXPECT_GE(step.total.saved_bytes(), step.total.baseline_bytes - step.budget);
  int64_t saved = 0, replayed = 0;
  for (const StepMemory::Saving& row : step.modules) {
    EXPECT_TRUE(row.name.starts_with("blocks.")) << row.name;
    saved += row.saved_bytes();
    replayed += row.replayed_ops;
  }
  EXPECT_EQ(saved, step.total.saved_bytes());
  EXPECT_EQ(replayed, budget.stats().replayed_ops);
  const TempDir directory;
  report.write_html(directory / "report.html");
  EXPECT_TRUE(contains(read_contents(directory / "report.html"), "budget 512.0 KiB"));
}

TEST(Report, CountsStreamedStateApartFromSavings) {
  constexpr int64_t kLayerWidth = 64, kWeightBytes = 32 * 2 * kLayerWidth * kLayerWidth * 4;
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path()});
  empty_cache();
  const MemoryBudget budget(kWeightBytes * 3 / 4, {.offload = store, .prefer_replay = true});
  Stack model(16, kLayerWidth);
  optim::AdamW optimizer(model.parameters());
  const auto run_step = [&] {
    sum(model(randn({2, kLayerWidth}))).backward();
    optimizer.step();
    optimizer.zero_grad();
  };
  run_step();
  const BudgetStats before = budget.stats();
  reset_peak_memory();
  const MemoryReport report(model);
  std::ostringstream text;
  const MemoryTrace trace(text, model);
  run_step();

  const StepMemory step = report.data();
  const BudgetStats after = budget.stats();
  EXPECT_EQ(step.peak.total(), memory_stats().total.peak);
  for (const MemoryCategory category :
       {MemoryCategory::parameters, MemoryCategory::gradients, MemoryCategory::optimizer}) {
    SCOPED_TRACE(to_string(category));
    const StepMemory::Residency& row = step.residency[static_cast<size_t>(category)];
    EXPECT_EQ(row.resident_bytes, step.peak[category]);
    EXPECT_GT(row.read_bytes, kWeightBytes / 4);
    EXPECT_EQ(row.read_bytes, after.read_bytes[category] - before.read_bytes[category]);
    EXPECT_EQ(row.written_bytes, after.written_bytes[category] - before.written_bytes[category]);
    EXPECT_TRUE(contains(report.summary(), format_bytes(row.read_bytes)));
  }
  const StepMemory::Residency& activations = step.residency[static_cast<size_t>(MemoryCategory::activations)];
  EXPECT_EQ(step.total.offloaded_bytes, activations.written_bytes);
  EXPECT_EQ(step.total.baseline_bytes, 16 * 5 * 2 * kLayerWidth * 4);
  EXPECT_FALSE(contains(text.str(), ".weight") || contains(text.str(), "32.0 KiB   ")) << text.str();
  EXPECT_TRUE(std::ranges::any_of(
      step.largest, [](const StepMemory::Block& block) { return contains(block.name, "weight"); }));
  report.write_html(directory / "report.html");
  EXPECT_TRUE(contains(read_contents(directory / "report.html"), "<h2>Residency</h2>"));
}

TEST(Report, DescribesAStepThatRanOutOfMemory) {
  Stack model(2, kWidth);
  const Tensor x = make_input();
  empty_cache();
  const MemoryBudget budget(5 * kInputBytes);
  reset_peak_memory();
  const MemoryReport report(model);
  EXPECT_THROW(sum(model(x)).backward(), OutOfMemory);
  EXPECT_EQ(report.data().peak.total(), memory_stats().total.peak);
  EXPECT_TRUE(contains(report.summary(), "blocks."));
}

TEST(Report, TracksOffloadOnlyOnItsDevice) {
  Stack model(3, kWidth);
  model.to(sim::kDevice);
  const Tensor x = make_input().to(sim::kDevice);
  const auto store = OffloadStore::open();
  reset_peak_memory(sim::kDevice);
  const MemoryReport report(model, {.device = sim::kDevice}), host(model);
  std::ostringstream text;
  const MemoryTrace trace(text, model, sim::kDevice);
  {
    const Offload offload(store, {.min_bytes = 0, .in_flight_bytes = 0});
    const Tensor loss = sum(model(x));
    store->drain(0);
    loss.backward();
  }
  const StepMemory step = report.data();
  EXPECT_EQ(step.peak.total(), memory_stats(sim::kDevice).total.peak);
  EXPECT_EQ(step.total.offloaded_bytes, store->stats().written.bytes);
  EXPECT_EQ(step.total.saved_bytes(), store->stats().read.bytes);
  EXPECT_EQ(step.total.retained_bytes, kInputBytes);  // The test owns `x`.
  EXPECT_EQ(host.data().total.baseline_bytes, 0);
  for (const char* part : {"offload #2", "the store has a copy", "read    #2"})
    EXPECT_TRUE(contains(text.str(), part)) << text.str();
}

struct Named : Op {
  std::string_view name() const override { return "<script>\"&\\\xff"; }
  Arrays forward(std::span<Array> inputs) const override {
    return {inputs[0].expanded({64, kRows, kWidth}).copy(DType::f32)};
  }
};

TEST(Report, EscapesNamesInHtmlAndJson) {
  nn::Linear model(kWidth, kWidth);
  const MemoryReport report({{"<img src=x>", &model}}, {.title = "</title><script>{0}"});
  const Tensor y = call(Named(), checkpoint(model, make_input()));
  const TempDir directory;
  report.write_html(directory / "report.html");
  const std::string html = read_contents(directory / "report.html");
  for (const char* part : {"<script", "<img", "http", "url("}) EXPECT_FALSE(contains(html, part)) << part;
  EXPECT_TRUE(contains(html, "&#60;img src=x&#62;.weight"));
  EXPECT_TRUE(contains(html, "&#60;script&#62;&#34;&#38;"));

  report.write_chrome_trace(directory / "trace.json");
  std::set<std::string> names;
  const Json trace = parse_json(read_contents(directory / "trace.json"));
  for (const Json& event : trace.at("traceEvents")) names.insert(event.at("name"));
  EXPECT_TRUE(names.contains("<script>\"&\\\uFFFD") && names.contains("<img src=x>"));
}

TEST(Report, ChromeTraceHasNestedSpansAndCounters) {
  Stack model(2, kWidth);
  checkpoint_modules<Block>(model);
  const MemoryReport report(model);
  sum(model(make_input())).backward();
  const TempDir directory;
  report.write_chrome_trace(directory / "trace.json");
  const Json trace = parse_json(read_contents(directory / "trace.json"));

  std::vector<int64_t> ends;
  std::multiset<std::string> replays;
  int64_t ops = 0, peak = 0;
  for (const Json& event : trace.at("traceEvents")) {
    ASSERT_TRUE(event.at("pid").is_number() && event.at("tid").is_number());
    const Json& args = event.at("args");
    if (event.at("ph") == "C")
      peak = std::max(
          peak, std::accumulate(args.begin(), args.end(), int64_t{0},
                                [](int64_t sum, const Json& bytes) { return sum + bytes.get<int64_t>(); }));
    if (event.at("ph") != "X") continue;
    const int64_t start = std::llround(event.at("ts").get<double>() * 1e3);
    const int64_t end = start + std::llround(event.at("dur").get<double>() * 1e3);
    while (!ends.empty() && ends.back() <= start) ends.pop_back();
    EXPECT_TRUE(ends.empty() || end <= ends.back()) << event;
    ends.push_back(end);
    ops += event.at("cat") == "op" ? 1 : 0;
    if (args.at("stage") == "replay") replays.insert(args.at("module"));
  }
  EXPECT_EQ(ops, report.data().ops);
  EXPECT_EQ(peak, report.data().peak.total());
  EXPECT_EQ(replays, (std::multiset<std::string>{"blocks.0", "blocks.0.up", "blocks.1", "blocks.1.up"}));
}

TEST(Report, DownsamplingPreservesThePeak) {
  const Parameter weight(ones({4}));
  reset_peak_memory();
  const MemoryReport report;
  Tensor y = weight;
  for (int i = 0; i < 20'000; ++i) {
    y = checkpoint([&] { return tanh(y * weight); });
    if (i == 777) Array::empty({1 << 20}, DType::f32);
  }
  sum(y).backward();
  const StepMemory step = report.data();
  EXPECT_EQ(compute_timeline_peak(step), memory_stats().total.peak);
  EXPECT_EQ(step.largest.at(0).bytes, 4 << 20);
  EXPECT_EQ(step.regions.size(), 20'000);
  EXPECT_LE(step.timeline.size(), StepMemory::kMaxSamples);
  EXPECT_LE(step.spans.size(), StepMemory::kMaxSpans);
  EXPECT_LT(report.summary().size(), 3000);
  const TempDir directory;
  report.write_html(directory / "report.html");
  EXPECT_LT(std::filesystem::file_size(directory / "report.html"), 800'000);
}

TEST(Report, ObservesOnlyItsThreadUntilStopped) {
  MemoryReport first;
  const MemoryReport second;
  std::thread([] { make_input(); }).join();
  first.stop();
  const StepMemory stopped = first.data();
  const Tensor x = tanh(make_input());
  EXPECT_EQ(first.data().ops, 0);
  EXPECT_EQ(first.data().seconds, stopped.seconds);
  EXPECT_GT(second.data().ops, 0);

  const TempDir directory;
  first.write_html(directory / "empty.html");
  EXPECT_FALSE(contains(read_contents(directory / "empty.html"), "nan"));
  EXPECT_TRUE(throws([&] { first.write_html(directory / "missing" / "report.html"); }, "missing"));
  EXPECT_TRUE(throws([] { const MemoryReport bad({{"decoder", nullptr}}); }, "decoder"));
}

TEST(Trace, PrintsEachSaveDropReplayAndFree) {
  nn::Sequential model(nn::Linear(kWidth, kWidth), nn::Tanh(), nn::Linear(kWidth, kWidth));
  std::ostringstream text;
  {
    const MemoryTrace trace(text, {{"net", &model}});
    const Tensor loss = sum(checkpoint(model, make_input()));
    loss.backward();
  }
  EXPECT_EQ(text.str(), R"(forward                size        held
  region 1 opens
    save    #1     16.0 KiB    16.0 KiB  result of randn, to replay from
    save    #2     16.0 KiB    32.0 KiB  result of tanh in net.1, for the backward of tanh in net.1
    drop    #2     16.0 KiB    16.0 KiB  backward will restore it
  region 1 closes
backward               size        held
    replay  #3     16.0 KiB    32.0 KiB  matmul in net.0
    free    #3     16.0 KiB    16.0 KiB  overwritten by tanh
    replay  #2     16.0 KiB    32.0 KiB  tanh in net.1
    free    #2     16.0 KiB    16.0 KiB  last used by the backward of tanh in net.1
    free    #1     16.0 KiB         0 B  last used by the backward of matmul in net.0
)");
}

TEST(Trace, EndsWithNoLiveBytesUnderABudget) {
  Stack model(12, kWidth, 0.1);
  empty_cache();
  const MemoryBudget budget(36 * kInputBytes);
  std::stringstream text;
  const MemoryTrace trace(text, model);
  sum(model(make_input())).backward();
  std::map<std::string, int> counts;
  std::string last;
  for (std::string line, word; std::getline(text, line); last = line) {
    std::istringstream(line) >> word;
    ++counts[word];
  }
  EXPECT_GT(counts["drop"], 0);
  EXPECT_EQ(counts["replay"], budget.stats().replayed_ops);
  EXPECT_EQ(counts["save"] + counts["replay"], counts["drop"] + counts["free"]);
  EXPECT_TRUE(contains(last, " 0 B  ")) << last;
}

}  // namespace
}  // namespace cairn::test
