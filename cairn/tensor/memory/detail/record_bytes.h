#pragma once

#include <atomic>
#include <cstdint>

namespace cairn {

/// Counts the heap memory of one record of a graph, for as long as it lives. A budget on the CPU covers it.
class RecordBytes {
 public:
  /// Records up to this total are part of the fixed overhead of a process.
  static constexpr int64_t kUnchargedBytes = int64_t{16} << 20;

  RecordBytes() = default;
  RecordBytes(const RecordBytes&) = delete;
  RecordBytes& operator=(const RecordBytes&) = delete;
  ~RecordBytes() { total_.fetch_sub(bytes_, std::memory_order_relaxed); }

  void add(int64_t bytes) {
    bytes_ += bytes;
    total_.fetch_add(bytes, std::memory_order_relaxed);
  }
  /// Of all threads.
  static int64_t get_total() { return total_.load(std::memory_order_relaxed); }

 private:
  static std::atomic<int64_t> total_;
  int64_t bytes_ = 0;
};

}  // namespace cairn
