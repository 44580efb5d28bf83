#include "cairn/extras/report/trace.h"

#include <ostream>

#include "cairn/extras/report/detail/watcher.h"

namespace cairn {

using report::AllocationInterval;
using report::End;
using report::Location;
using report::OpenActivity;
using report::Value;

class MemoryTrace::Writer final : public report::Watcher {
 public:
  Writer(std::ostream& out, const nn::Named<nn::Module*>& models, Device device)
      : Watcher(models, device), out_(out) {}
  ~Writer() override { stop(); }

 private:
  static std::string describe_origin(const Value& value) {
    if (!value.name.empty()) return std::string(value.name);
    return value.origin.op.empty() ? "an input" : "result of " + value.origin.text();
  }

  void on_save(const std::shared_ptr<Value>& value) override {
    if (value->number == 0) live_bytes_ += value->bytes;
    const std::string use = value->saved ? "for the backward of " + value->consumer.text() : "to replay from";
    write_event("save", *value, fmt::format("{}, {}", describe_origin(*value), use));
  }

  void on_offload(Value& value) override {
    if (value.number == 0) live_bytes_ += value.bytes;
    write_event("offload", value, "copied to the store");
  }

  void on_restore(Value& value, bool replayed) override {
    live_bytes_ += value.bytes;
    write_event(replayed ? "replay" : "read", value, replayed ? value.origin.text() : "read from the store");
  }

  void on_end(const AllocationInterval& interval, End end) override {
    Value& value = *interval.value;
    const bool counted = interval.restored || value.saved || value.boundary || value.offloaded;
    if (end == End::moved || !counted) return;
    live_bytes_ -= value.bytes;
    const Location location = get_location();
    if (value.dropped && !interval.restored) {
      write_event("drop", value, value.offloaded ? "the store has a copy" : "backward will restore it");
    } else if (location.stage == Stage::replay) {
      write_event(
          "free", value,
          end == End::overwritten ? fmt::format("overwritten by {}", location.op) : "released by the replay");
    } else {
      write_event("free", value, rule_.empty() ? "no longer needed" : "last used by the backward of " + rule_);
    }
  }

  void on_enter(const OpenActivity& activity) override {
    if (activity.kind == Activity::Kind::rule) rule_ = activity.location.text();
    if (activity.kind == Activity::Kind::region)
      write_line(fmt::format("  region {} opens", activity.location.region + 1));
  }

  void on_leave(const OpenActivity& activity) override {
    if (activity.kind == Activity::Kind::rule) rule_.clear();
    if (activity.kind == Activity::Kind::region)
      write_line(fmt::format("  region {} closes", activity.location.region + 1));
  }

  void write_event(std::string_view what, Value& value, std::string_view reason) {
    if (value.number == 0) value.number = ++value_count_;
    write_line(fmt::format("    {:<8}#{:<4}{:>10}{:>12}  {}", what, value.number, format_bytes(value.bytes),
                           format_bytes(live_bytes_), reason));
  }

  void write_line(const std::string& text) {
    const Stage stage = get_location().stage == Stage::replay ? Stage::backward : get_location().stage;
    try {
      if (std::exchange(stage_, stage) != stage) {
        out_ << fmt::format("{:<17}{:>10}{:>12}\n", stage == Stage::update ? "afterwards" : to_string(stage),
                            "size", "held");
      }
      out_ << text << '\n';
    } catch (const std::ios::failure&) {
      // Lines are written from destructors. The stream's state records the failure.
    }
  }

  std::ostream& out_;
  std::optional<Stage> stage_;
  std::string rule_;
  int64_t live_bytes_ = 0, value_count_ = 0;
};

MemoryTrace::MemoryTrace(std::ostream& out, const nn::Named<nn::Module*>& models, Device device)
    : writer_(std::make_unique<Writer>(out, models, device)) {}

MemoryTrace::~MemoryTrace() = default;

}  // namespace cairn
