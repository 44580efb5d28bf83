#include "tests/fuzz/heap.h"

#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::atomic<int64_t> live = 0, total = 0, limit = INT64_MAX;

void* allocate(size_t bytes) noexcept {
  if (static_cast<int64_t>(bytes) > limit - live) return nullptr;
  void* const block = std::malloc(bytes);
  live += static_cast<int64_t>(malloc_usable_size(block));
  total += static_cast<int64_t>(bytes);
  return block;
}

void deallocate(void* block) noexcept {
  live -= static_cast<int64_t>(malloc_usable_size(block));
  std::free(block);
}

}  // namespace

// Arrays and over-aligned types keep the default operators, which pair with each other.
void* operator new(size_t bytes) {
  void* const block = allocate(bytes);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return allocate(bytes); }
void operator delete(void* block) noexcept { deallocate(block); }
void operator delete(void* block, size_t /*bytes*/) noexcept { deallocate(block); }

namespace cairn::test {

HeapCap::HeapCap(int64_t max_bytes) : start_(total) { limit = live + max_bytes; }
HeapCap::~HeapCap() { limit = INT64_MAX; }
int64_t HeapCap::get_allocated_bytes() const { return total - start_; }

}  // namespace cairn::test
