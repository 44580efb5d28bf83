// A memory profile of a training step, with the effects of checkpointing, offload and a budget.
//
//   MemoryReport report(model);
//   model.loss(tokens, targets).backward();
//   optimizer.step();
//   report.stop();
//   report.write_html("step.html");
#pragma once

#include <filesystem>

#include "cairn/nn/module.h"

namespace cairn {

/// Like `Phase`, but what follows a backward pass is `update` until a new graph begins.
enum class Stage : uint8_t { forward, backward, replay, update };
std::string_view to_string(Stage stage);

/// The data of a report. Times are seconds since its construction.
struct StepMemory {
  /// The allocator's counters at one moment.
  struct Sample {
    double time = 0;
    Stage stage = Stage::forward;
    std::array<int64_t, kMemoryCategories> bytes{};

    int64_t total() const;
    int64_t operator[](MemoryCategory category) const { return bytes[static_cast<size_t>(category)]; }
  };

  /// One storage. Unknown fields are empty.
  struct Block {
    int64_t bytes = 0;
    MemoryCategory category = MemoryCategory::activations;
    std::string name{};  ///< "h.0.weight", "h.0.weight.grad" or "h.0.weight.exp_avg".
    std::string type{};  ///< "f32 [8, 64]".
    std::string module{}, op{};
    Stage made_in = Stage::forward;
  };

  enum class Verdict : uint8_t {
    helps,
    saves_nothing,    ///< It retains at least as many bytes as the baseline.
    returns_at_once,  ///< Its replay reallocates most of the saved bytes before anything else can use them.
  };

  /// The memory saving and time cost of one region, or of one module's tensors outside regions.
  struct Saving {
    std::string name{};
    int64_t baseline_bytes = 0;   ///< Saved for backward without any policy, excluding parameters.
    int64_t retained_bytes = 0;   ///< Retained on the device.
    int64_t offloaded_bytes = 0;  ///< Copied to a store.
    int64_t replayed_ops = 0;
    double seconds = 0;  ///< In those ops, and waiting for the store.
    Verdict verdict = Verdict::helps;

    int64_t saved_bytes() const { return baseline_bytes - retained_bytes; }
  };

  /// The residency of one category. Bytes that are streamed or recomputed count each time.
  struct Residency {
    int64_t resident_bytes = 0;  ///< At the peak.
    int64_t recomputed_bytes = 0;
    int64_t read_bytes = 0;     ///< From an offload store, or from a file that is read in place.
    int64_t written_bytes = 0;  ///< To an offload store.
  };

  /// An op, a backward rule, a module's call or a region.
  struct Span {
    std::string name{}, kind{}, module{};
    Stage stage = Stage::forward;
    double start = 0, seconds = 0;
  };

  static constexpr size_t kMaxSamples = 4000, kMaxBlocks = 100, kMaxSpans = 100'000;

  std::string title{};
  Device device{};
  double seconds = 0;
  int64_t ops = 0;
  int64_t budget = 0;         ///< Zero if there was none.
  int64_t peak_reserved = 0;  ///< With padding and the allocator's cache.
  Sample peak{};
  std::string peak_location{};     ///< The running op: "linear in h.0.mlp".
  std::vector<Sample> timeline{};  ///< Downsampled if necessary, always including the peak.
  std::vector<Block> largest{};    ///< At the peak, largest first.
  std::vector<Saving> regions{};   ///< The outermost ones, in order of opening.
  std::vector<Saving> modules{};   ///< Those with evictions or replays, in order of first call.
  Saving total{};
  std::array<Residency, kMemoryCategories> residency{};  ///< Indexed by `MemoryCategory`.
  std::vector<Span> spans{};                             ///< By start. If there were too many, the longest.
};

struct ReportOptions {
  Device device{};
  std::string title = "Memory report";
};

/// Observes this thread from construction to `stop` or destruction. It changes no result and no byte
/// count. Other threads' tensors count, as of this thread's events, and have no names.
class MemoryReport : public Scope {
 public:
  /// The model gives modules and parameters their dotted names. Its parameters live until `stop`.
  [[nodiscard]] explicit MemoryReport(nn::Module& model, const ReportOptions& options = {})
      : MemoryReport({{"", &model}}, options) {}
  /// Any number of models, each with a prefix for its names.
  [[nodiscard]] explicit MemoryReport(const nn::Named<nn::Module*>& models = {},
                                      const ReportOptions& options = {});
  ~MemoryReport() override;

  /// Stops recording. The functions below describe the events so far, and work before or after this call.
  void stop();

  StepMemory data() const;
  /// A text summary that fits a terminal screen.
  std::string summary() const;
  /// One page that needs no other file and no network.
  void write_html(const std::filesystem::path& path) const;
  /// For Perfetto or chrome://tracing.
  void write_chrome_trace(const std::filesystem::path& path) const;

 private:
  class Recording;
  std::unique_ptr<Recording> recording_;
};

}  // namespace cairn
