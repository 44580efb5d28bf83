// Recording a step. The work per event is constant, and the numbers of samples and spans are bounded.
#include "cairn/extras/report/report.h"

#include <algorithm>
#include <numeric>

#include "cairn/checkpoint/budget.h"
#include "cairn/extras/report/detail/formats.h"
#include "cairn/extras/report/detail/watcher.h"
#include "cairn/tensor/file.h"

namespace cairn {
namespace {

using report::AllocationInterval;
using report::kNoRegion;
using report::Location;
using report::OpenActivity;
using report::Value;
using Kind = Activity::Kind;
using Sample = StepMemory::Sample;
using Saving = StepMemory::Saving;

/// Retains the maximum and the last sample of each time slice. The slices widen as samples are added.
class Timeline {
 public:
  void add(const Sample& sample) {
    merge(sample);
    if (samples_.size() < StepMemory::kMaxSamples) return;
    width_ = 4 * std::max(sample.time, 1e-9) / static_cast<double>(StepMemory::kMaxSamples);
    for (const Sample& old : std::exchange(samples_, {})) merge(old);
  }
  const std::vector<Sample>& samples() const { return samples_; }

 private:
  bool is_in_slice(size_t from_end, const Sample& sample) const {
    return width_ > 0 && samples_.size() >= from_end &&
           static_cast<int64_t>(samples_[samples_.size() - from_end].time / width_) ==
               static_cast<int64_t>(sample.time / width_);
  }

  void merge(const Sample& sample) {
    if (is_in_slice(2, sample)) {
      Sample& highest = samples_[samples_.size() - 2];
      if (samples_.back().total() > highest.total()) highest = samples_.back();
      samples_.pop_back();
    }
    samples_.push_back(sample);
  }

  std::vector<Sample> samples_;
  double width_ = 0;
};

/// The maximum of the values that were added since any earlier mark.
class SuffixMaximum {
 public:
  void add(int64_t value) { pending_ = std::max(pending_, value); }
  /// Values count from the next mark on.
  int64_t mark() {
    while (!suffix_maxima_.empty() && suffix_maxima_.back().second <= pending_) suffix_maxima_.pop_back();
    suffix_maxima_.emplace_back(++marks_, std::exchange(pending_, 0));
    return marks_;
  }
  int64_t get_max_since(int64_t mark) const {
    const auto found =
        std::lower_bound(suffix_maxima_.begin(), suffix_maxima_.end(), std::pair(mark + 1, int64_t{0}));
    return found == suffix_maxima_.end() ? 0 : found->second;
  }

 private:
  std::vector<std::pair<int64_t, int64_t>> suffix_maxima_;  // Increasing marks, decreasing values.
  int64_t marks_ = 0, pending_ = 0;
};

struct Region {
  Location location{};
  std::string_view first{}, last{};  // The modules called directly inside it.
  Saving cost{};
  int64_t closed_at = 0;
  // The peak bytes of activations between its end and its replay, and during its replay.
  int64_t peak_before_replay = -1, peak_during_replay = 0;

  std::string get_name(size_t index) const {
    if (first.empty()) return Location{fmt::format("region {}", index + 1), location.module}.text();
    return first == last ? std::string(first) : fmt::format("{} to {}", first, last);
  }

  StepMemory::Verdict compute_verdict(int64_t saved) const {
    if (saved <= 0) return StepMemory::Verdict::saves_nothing;
    // Without the region, the peak before its replay would be higher by `saved`.
    const bool returns = peak_before_replay >= 0 && peak_before_replay + saved - peak_during_replay < saved / 2;
    return returns ? StepMemory::Verdict::returns_at_once : StepMemory::Verdict::helps;
  }
};

struct Span {
  Kind kind;
  Location location;
  double start, seconds;
};

StepMemory::Block make_block(const AllocationInterval& interval) {
  const Value& value = *interval.value;
  return {value.bytes,
          interval.category,
          std::string(value.name),
          std::string(value.type),
          std::string(value.origin.module),
          std::string(value.origin.op),
          interval.restored && !value.offloaded ? Stage::replay : value.origin.stage};
}

void add_to(Saving& sum, const Saving& part) {
  sum.baseline_bytes += part.baseline_bytes;
  sum.retained_bytes += part.retained_bytes;
  sum.offloaded_bytes += part.offloaded_bytes;
  sum.replayed_ops += part.replayed_ops;
  sum.seconds += part.seconds;
}

}  // namespace

class MemoryReport::Recording final : public report::Watcher {
 public:
  Recording(const nn::Named<nn::Module*>& models, const ReportOptions& options)
      : Watcher(models, options.device) {
    step_.title = options.title;
    step_.device = options.device;
    sample();
  }
  ~Recording() override { stop(); }

  void finish() {
    if (!end_) {
      end_ = now();
      final_traffic_ = get_residency_traffic(device());
    }
    stop();
  }

  StepMemory data() const {
    StepMemory step = step_;
    step.seconds = end_.value_or(now());
    step.timeline = timeline_.samples();
    const ResidencyTraffic traffic = end_ ? final_traffic_ : get_residency_traffic(device());
    for (size_t i = 0; i < step.residency.size(); ++i) {
      StepMemory::Residency& row = step.residency[i];
      row.resident_bytes = step.peak.bytes[i];
      if (!report::is_evictable_state(static_cast<MemoryCategory>(i))) continue;
      // Unlike the events, these counters include prefetches that were never used.
      row.read_bytes = traffic.read_bytes.bytes[i] - initial_traffic_.read_bytes.bytes[i];
      row.written_bytes = traffic.written_bytes.bytes[i] - initial_traffic_.written_bytes.bytes[i];
    }
    step.peak_location = peak_location_.text();
    step.largest = list_largest_blocks();
    add_savings(step);
    step.spans = list_spans(step);
    return step;
  }

 private:
  void on_count() override { sample(); }

  void sample() {
    const MemoryStats stats = memory_stats(device());
    const Location location = get_location();
    last_ = {now(), location.stage};
    for (size_t i = 0; i < last_.bytes.size(); ++i) last_.bytes[i] = stats.categories[i].live;
    timeline_.add(last_);
    activations_.add(last_[MemoryCategory::activations]);
    step_.peak_reserved = std::max(step_.peak_reserved, stats.reserved.live);
    if (const int64_t limit = get_memory_limit(device())) step_.budget = limit;
    if (last_.total() <= step_.peak.total()) return;
    step_.peak = last_;
    peak_location_ = location;
    peak_tick_ = tick();
    ended_since_peak_.clear();
  }

  void on_end(const AllocationInterval& interval, report::End /*end*/) override {
    if (interval.since <= peak_tick_) ended_since_peak_.push_back(interval);
  }

  void on_save(const std::shared_ptr<Value>& value) override { saved_values_.push_back(value); }

  void on_movement(const Storage& storage, report::Movement kind) override {
    StepMemory::Residency& row = step_.residency[static_cast<size_t>(storage.category())];
    if (kind == report::Movement::read) row.read_bytes += storage.bytes();
    if (kind == report::Movement::write) row.written_bytes += storage.bytes();
    if (kind == report::Movement::replay) row.recomputed_bytes += storage.bytes();
  }

  void on_enter(const OpenActivity& activity) override {
    const Location& location = activity.location;
    if (location.stage != last_.stage) sample();
    if (activity.kind == Kind::op) {
      ++step_.ops;
      activations_.mark();
    } else if (activity.kind == Kind::region) {
      regions_.push_back({location});
      depth_in_region_ = 0;
    } else if (activity.kind == Kind::module) {
      modules_.try_emplace(location.module, modules_.size(), Saving{});
      if (location.region == kNoRegion || depth_in_region_++ > 0) return;
      Region& region = regions_[location.region];
      region.last = location.module;
      if (region.first.empty()) region.first = location.module;
    }
  }

  void on_leave(const OpenActivity& activity) override {
    const Location& location = activity.location;
    const double seconds = now() - activity.start;
    if (activity.kind == Kind::module && location.region != kNoRegion) --depth_in_region_;
    if (activity.kind == Kind::backward) backward_ran_ = true;
    if (activity.kind == Kind::region) {
      regions_[location.region].closed_at = activations_.mark();
      activations_.add(last_[MemoryCategory::activations]);
    }
    const bool replaying = location.stage == Stage::replay;
    // A wait inside a replayed op is part of that op's time.
    if (activity.kind == Kind::op ? replaying : activity.kind == Kind::wait && !(replaying && is_in_op())) {
      unattributed_cost_ = {.replayed_ops = activity.kind == Kind::op ? 1 : 0, .seconds = seconds};
      add_to(step_.total, unattributed_cost_);
    }
    if (seconds < shortest_span_) return;
    if (spans_.size() == StepMemory::kMaxSpans) drop_short_spans();
    spans_.push_back({activity.kind, location, activity.start, seconds});
  }

  /// Attributes the replay or read that has just ended, whose value was unknown until now.
  void on_restore(Value& value, bool replayed) override {
    if (replayed && unattributed_cost_.seconds >= shortest_span_ && !spans_.empty() &&
        spans_.back().kind == Kind::op)
      spans_.back().location.module = value.origin.module;
    const int index = replayed ? value.origin.region : value.consumer.region;
    Saving& cost = index != kNoRegion ? regions_[index].cost : get_module_row(modules_, value.origin.module);
    add_to(cost, std::exchange(unattributed_cost_, {}));
    if (index == kNoRegion || !replayed) return;
    Region& region = regions_[index];
    if (region.peak_before_replay < 0) region.peak_before_replay = activations_.get_max_since(region.closed_at);
    region.peak_during_replay = std::max(region.peak_during_replay, last_[MemoryCategory::activations]);
  }

  void drop_short_spans() {
    const auto middle = spans_.begin() + std::ssize(spans_) / 2;
    std::nth_element(spans_.begin(), middle, spans_.end(),
                     [](const Span& a, const Span& b) { return a.seconds > b.seconds; });
    shortest_span_ = middle->seconds;
    spans_.erase(middle, spans_.end());
  }

  using ModuleRows = std::unordered_map<std::string_view, std::pair<size_t, Saving>>;  // With their order.
  static Saving& get_module_row(ModuleRows& rows, std::string_view module) {
    return rows.try_emplace(module, rows.size(), Saving{}).first->second.second;
  }

  std::vector<StepMemory::Block> list_largest_blocks() const {
    std::vector<const AllocationInterval*> found;
    for (const AllocationInterval& interval : ended_since_peak_) found.push_back(&interval);
    for (const auto& [id, interval] : get_intervals()) {
      if (interval.since <= peak_tick_) found.push_back(&interval);
    }
    const auto end = found.begin() + static_cast<ptrdiff_t>(std::min(found.size(), StepMemory::kMaxBlocks));
    std::partial_sort(found.begin(), end, found.end(),
                      [](const AllocationInterval* a, const AllocationInterval* b) {
                        return std::tuple(-a->value->bytes, a->value->name, a->since) <
                               std::tuple(-b->value->bytes, b->value->name, b->since);
                      });
    std::vector<StepMemory::Block> blocks;
    std::for_each(found.begin(), end,
                  [&](const AllocationInterval* interval) { blocks.push_back(make_block(*interval)); });
    return blocks;
  }

  /// What one value adds to its region's or its module's row.
  Saving compute_saving(const Value& value) const {
    // A region's output is freed during backward, after the next region's last use. That saves nothing.
    const bool is_freed =
        value.dropped && (value.consumer.region == kNoRegion || value.freed_in == value.consumer.stage);
    // A boundary that outlives backward has another owner, and so costs the region nothing.
    const bool is_owned_by_region =
        value.freed_in ? value.freed_in == Stage::backward || value.freed_in == Stage::replay : !backward_ran_;
    return {.baseline_bytes = value.saved ? value.bytes : 0,
            .retained_bytes = !is_freed && (value.saved || is_owned_by_region) ? value.bytes : 0,
            .offloaded_bytes = value.offloaded ? value.bytes : 0};
  }

  void add_savings(StepMemory& step) const {
    ModuleRows modules = modules_;
    for (const Region& region : regions_) step.regions.push_back(region.cost);
    for (const std::shared_ptr<Value>& value : saved_values_) {
      const Saving saving = compute_saving(*value);
      const int region = value->consumer.region;
      add_to(region != kNoRegion ? step.regions[region] : get_module_row(modules, value->origin.module),
             saving);
      add_to(step.total, saving);
    }
    for (size_t i = 0; i < regions_.size(); ++i) {
      step.regions[i].name = regions_[i].get_name(i);
      step.regions[i].verdict = regions_[i].compute_verdict(step.regions[i].saved_bytes());
    }
    step.modules.resize(modules.size());
    for (const auto& [name, row] : modules) {
      step.modules[row.first] = row.second;
      step.modules[row.first].name = name.empty() ? "(outside modules)" : name;
    }
    std::erase_if(step.modules, [](const Saving& row) {
      return row.saved_bytes() == 0 && row.offloaded_bytes == 0 && row.replayed_ops == 0;
    });
  }

  std::vector<StepMemory::Span> list_spans(const StepMemory& step) const {
    std::vector<StepMemory::Span> result;
    for (const auto& [kind, location, start, seconds] : spans_) {
      const auto add = [&result, at = location, from = start, length = seconds](std::string name,
                                                                                const char* what) {
        result.push_back({std::move(name), what, std::string(at.module), at.stage, from, length});
      };
      switch (kind) {
        case Kind::op:
          add(std::string(location.op), "op");
          break;
        case Kind::rule:
          add(fmt::format("{} backward", location.op), "rule");
          break;
        case Kind::backward:
          add("backward", "pass");
          break;
        case Kind::module:
          add(std::string(location.module), "module");
          break;
        case Kind::region:
          add("checkpoint " + step.regions[location.region].name, "region");
          break;
        case Kind::wait:
          add("wait for offload", "wait");
          break;
      }
    }
    std::sort(result.begin(), result.end(), [](const auto& a, const auto& b) {
      return std::pair(a.start, -a.seconds) < std::pair(b.start, -b.seconds);
    });
    return result;
  }

  StepMemory step_;
  std::optional<double> end_;
  ResidencyTraffic initial_traffic_ = get_residency_traffic(device()), final_traffic_;
  Timeline timeline_;
  Sample last_;
  SuffixMaximum activations_;

  // The tensors at the peak are those that were allocated before it and are either live or in this list.
  std::vector<AllocationInterval> ended_since_peak_;
  int64_t peak_tick_ = 0;
  Location peak_location_;

  std::vector<std::shared_ptr<Value>> saved_values_;
  std::vector<Region> regions_;
  ModuleRows modules_;
  Saving unattributed_cost_;
  int depth_in_region_ = 0;  // Of module calls.
  bool backward_ran_ = false;

  std::vector<Span> spans_;
  double shortest_span_ = 0;
};

std::string_view to_string(Stage stage) {
  constexpr std::array<std::string_view, 4> kNames{"forward", "backward", "replay", "update"};
  return kNames.at(static_cast<size_t>(stage));
}

int64_t StepMemory::Sample::total() const { return std::accumulate(bytes.begin(), bytes.end(), int64_t{0}); }

MemoryReport::MemoryReport(const nn::Named<nn::Module*>& models, const ReportOptions& options)
    : recording_(std::make_unique<Recording>(models, options)) {}
MemoryReport::~MemoryReport() = default;

void MemoryReport::stop() { recording_->finish(); }
StepMemory MemoryReport::data() const { return recording_->data(); }
std::string MemoryReport::summary() const { return report::to_text(data()); }

void MemoryReport::write_html(const std::filesystem::path& path) const {
  write_file(path, report::to_html(data()));
}

void MemoryReport::write_chrome_trace(const std::filesystem::path& path) const {
  write_file(path, report::to_chrome_trace(data()));
}

}  // namespace cairn
