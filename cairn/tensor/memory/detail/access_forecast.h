// Predicts the next accesses to evictable arrays from the trace of earlier ones.
//
// Training repeats itself, so a cursor follows the trace one step behind the present, and the entries after it
// are the forecast. Nothing marks where a step ends: accumulation, evaluation and generation are only other
// periods. Where the present diverges from the trace, the cursor moves to the last access that was like it.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <unordered_map>

namespace cairn {

class AccessForecast {
 public:
  /// `key` identifies an array, and ascends in order of construction. `context` distinguishes the uses that one
  /// step makes of it, such as those in forward and in backward.
  void record(uint64_t key, int context);

  /// The key of the access that is `offset` >= 1 accesses ahead. Absent if the last access was the first of its
  /// kind.
  std::optional<uint64_t> predict(int64_t offset) const;
  /// Orders keys by their next use. Those with none in the forecast come last, by distance from `current_key`
  /// in construction order.
  uint64_t get_distance(uint64_t key, uint64_t current_key) const;

 private:
  static constexpr int64_t kNone = -1;
  struct Access {
    bool is_like(const Access& other) const { return key == other.key && context == other.context; }

    uint64_t key;
    int context;
    int64_t previous = kNone;  // The position of the last earlier access to `key`.
  };

  const Access& at(int64_t position) const { return trace_[position - first_position_]; }
  int64_t get_end() const { return first_position_ + std::ssize(trace_); }
  std::optional<int64_t> find_match(const Access& access) const;
  void drop_oldest();

  std::deque<Access> trace_;
  int64_t first_position_ = 0;
  std::unordered_map<uint64_t, int64_t> last_positions_;  // By key.
  std::optional<int64_t> cursor_;
};

}  // namespace cairn
