// Counts and limits the bytes that this test program allocates with `new`.
#pragma once

#include <cstdint>

namespace cairn::test {

/// In its scope, `new` throws `std::bad_alloc` if the live bytes would grow by more than `max_bytes`.
class HeapCap {
 public:
  explicit HeapCap(int64_t max_bytes);
  HeapCap(const HeapCap&) = delete;
  HeapCap& operator=(const HeapCap&) = delete;
  ~HeapCap();

  /// The bytes allocated since construction, including those that were freed. It measures copying.
  int64_t get_allocated_bytes() const;

 private:
  int64_t start_;
};

}  // namespace cairn::test
