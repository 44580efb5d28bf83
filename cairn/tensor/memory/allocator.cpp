// An allocator's counters and limit.
#include "cairn/tensor/memory/allocator.h"

#include <algorithm>
#include <utility>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/memory/detail/block_heap.h"
#include "cairn/tensor/memory/detail/record_bytes.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace cairn {
namespace {

/// The margin for partly used pages is 1/64 of the limit and this many pages, but at most a fifth of the limit.
constexpr int64_t kMarginPages = 32;
constexpr int64_t kRecordChargeStep = int64_t{1} << 20;
constexpr const char* kOtherThread =
    "; another thread made that budget, which counts all threads' tensors and evicts only its own; "
    "checkpoint this model instead, or give it another device or process";

}  // namespace

std::atomic<int64_t> RecordBytes::total_ = 0;

struct Allocator::State {
  using Lock = std::unique_lock<std::mutex>;

  struct Limit {
    int64_t bytes = 0, max_bytes = 0;
    Reclaimer* reclaimer = nullptr;
    std::thread::id thread{};
    bool is_binding = false;  // The live blocks have reached it. Until then, fragmentation evicts nothing.
    // malloc retains the memory of destroyed records, so their peak is charged. `record_peak` is that of the
    // current graph, and `record_charge` that since the last malloc_trim.
    int64_t record_peak = 0, record_charge = 0;
  };

  State(std::unique_ptr<Pages> pages, std::unique_ptr<Pages> fine_pages)
      : heap(std::move(pages), std::move(fine_pages), stats),
        page_size(heap.get_smallest_pages().size()),
        is_host(heap.get_smallest_pages().is_host()) {}

  bool is_limit_thread() const { return limit.thread == std::this_thread::get_id(); }
  int64_t get_max_reserved() const { return limit.bytes > 0 ? limit.bytes - limit.record_charge : INT64_MAX; }
  int64_t get_available_bytes() const {
    const int64_t bytes = get_max_reserved(), paged = bytes - kMarginPages * page_size;
    return std::max(bytes - bytes / 5, paged - paged / 64) - block_bytes;
  }
  /// The limit under which `size` bytes are available.
  int64_t get_required_limit(int64_t size) const {
    const int64_t bytes = block_bytes + size;
    return limit.record_charge + bytes + std::min(bytes / 4, bytes / 63 + kMarginPages * page_size);
  }

  bool call_reclaimer(Lock& lock, auto method, auto argument) const {
    if (!is_limit_thread()) return false;
    Reclaimer* reclaimer = limit.reclaimer;
    lock.unlock();  // It frees blocks.
    const bool progressed = (reclaimer->*method)(argument);
    lock.lock();
    return progressed;
  }

  void update_record_charge(int64_t size) {
    const int64_t bytes = RecordBytes::get_total();
    const int64_t charge =
        round_up(std::max<int64_t>(0, bytes - RecordBytes::kUnchargedBytes), kRecordChargeStep);
    if (charge > limit.record_peak || charge < limit.record_peak / 8) limit.record_peak = charge;
    if (charge > limit.record_charge) {
      limit.record_charge = charge;
      heap.shrink(get_max_reserved(), false);
    } else if (limit.record_charge > limit.record_peak && size > get_available_bytes()) {
#ifdef __GLIBC__
      malloc_trim(0);
#endif
      limit.record_charge = limit.record_peak;
    }
  }

  void raise_limit_or_throw(int64_t required, int64_t bytes, std::string_view purpose) {
    if (required > limit.max_bytes) reject(required, bytes, purpose);
    limit.bytes = std::min(limit.max_bytes, required + required / 8);
  }

  /// `required` is the limit that would suffice, or zero if the device is full.
  [[noreturn]] void reject(int64_t required, int64_t bytes, std::string_view purpose) {
    heap.shrink(0, false);
    std::string message = "out of memory";
    if (required > 0) {
      const std::string provided = format_bytes(limit.bytes), needed = format_bytes(required);
      message = fmt::format("the memory budget of {} cannot be met, as at least {} is needed", provided,
                            needed != provided ? needed : format_bytes(required - limit.bytes) + " more");
    }
    if (bytes > 0) message += fmt::format(": cannot allocate {} of {}", format_bytes(bytes), purpose);
    message += "; in use: " + to_string(stats);
    if (limit.record_charge > 0) message += ", graph records " + format_bytes(limit.record_charge);
    if (required == 0) throw OutOfMemory(message);
    throw OutOfMemory(message + (is_limit_thread() ? "; later ops may need more" : kOtherThread));
  }

  /// The only test of feasibility on a device with fine pages. `bytes` is `size` before rounding.
  void ensure_available(Lock& lock, int64_t size, int64_t bytes, std::string_view purpose) {
    if (is_host) update_record_charge(size);
    for (const bool urgent : {false, true}) {
      while (size > get_available_bytes() && call_reclaimer(lock, &Reclaimer::reclaim, urgent))
        limit.is_binding = true;
    }
    if (size > get_available_bytes()) raise_limit_or_throw(get_required_limit(size), bytes, purpose);
  }

  /// Null if the device is full.
  Block* allocate_within_limit(Lock& lock, int64_t size, int64_t bytes, MemoryCategory category) {
    BlockPool& pool = heap.select_pool(size, category, limit.bytes);
    while (limit.is_binding && heap.needs_slow_remap(pool, size, get_max_reserved()) &&
           call_reclaimer(lock, &Reclaimer::evict_adjacent, size))
      continue;
    ensure_available(lock, size, bytes, to_string(category));
    for (;;) {
      if (Block* block = heap.try_allocate(pool, size, get_max_reserved(), false)) return block;
      // A few evictions are cheaper than the page faults of split pages.
      if (limit.is_binding && get_available_bytes() - size < limit.bytes / 32 &&
          call_reclaimer(lock, &Reclaimer::reclaim, false))
        continue;
      if (Block* block = heap.try_allocate(pool, size, get_max_reserved(), true)) return block;
      if (call_reclaimer(lock, &Reclaimer::reclaim, true)) continue;
      // Partly used pages exceed the margin, or the device is full.
      const int64_t required = stats.reserved.live + round_up(size, page_size) + page_size;
      if (page_size < Pages::kSize || required <= limit.bytes)
        return heap.try_allocate(pool, size, INT64_MAX, true);
      raise_limit_or_throw(required, bytes, to_string(category));
    }
  }

  std::mutex mutex;
  MemoryStats stats;
  BlockHeap heap;
  const int64_t page_size;  // The smallest.
  const bool is_host;
  int64_t block_bytes = 0;  // Of live blocks, with their padding.
  Limit limit;
  uint32_t interval = 1;
  ByteCount interval_bytes;
};

Allocator::Allocator(std::unique_ptr<Pages> pages, std::unique_ptr<Pages> fine_pages)
    : state_(std::make_unique<State>(std::move(pages), std::move(fine_pages))) {}

Allocator::~Allocator() = default;

Allocator::Block* Allocator::allocate(int64_t bytes, MemoryCategory category) {
  const int64_t size =
      round_up(std::max<int64_t>(bytes, 1), bytes < kLargeBlock ? kAlignment : kLargeAlignment);
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  Block* block = state.limit.bytes > 0 ? state.allocate_within_limit(lock, size, bytes, category)
                                       : state.heap.try_allocate(state.heap.select_pool(size, category, 0),
                                                                 size, INT64_MAX, false);
  if (block == nullptr) state.reject(0, bytes, to_string(category));
  block->requested = bytes;
  block->category = category;
  const bool is_temporary = category == MemoryCategory::activations || category == MemoryCategory::workspace;
  block->interval = is_temporary && state.is_limit_thread() ? state.interval : 0;
  if (block->interval != 0) state.interval_bytes.add(size);
  state.block_bytes += size;
  state.stats[category].add(bytes);
  state.stats.total.add(bytes);
  ++state.stats.allocations;
  ASAN_UNPOISON_MEMORY_REGION(block->data, bytes);
  return block;
}

void Allocator::free(Block* block) {
  const std::scoped_lock lock(state_->mutex);
  ASAN_POISON_MEMORY_REGION(block->data, block->size);
  if (block->interval == state_->interval) state_->interval_bytes.add(-block->size);
  state_->block_bytes -= block->size;
  state_->stats[block->category].add(-block->requested);
  state_->stats.total.add(-block->requested);
  state_->heap.release(block);
}

void Allocator::recategorize(Block* block, MemoryCategory category) {
  const std::scoped_lock lock(state_->mutex);
  state_->stats[block->category].add(-block->requested);
  state_->stats[category].add(block->requested);
  block->category = category;
}

void Allocator::trim() {
  const std::scoped_lock lock(state_->mutex);
  state_->heap.shrink(0, false);
}

void Allocator::set_limit(int64_t bytes, Reclaimer& reclaimer) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  check(state.limit.bytes == 0, "MemoryBudget: the device has a budget already, of {}{}",
        format_bytes(state.limit.bytes), state.is_limit_thread() ? "" : kOtherThread);
  state.limit = {.bytes = bytes, .reclaimer = &reclaimer, .thread = std::this_thread::get_id()};
  try {
    state.ensure_available(lock, 0, 0, {});
    while (!state.heap.shrink(state.get_max_reserved(), true) && state.page_size == Pages::kSize) {
      if (!state.call_reclaimer(lock, &Reclaimer::reclaim, true))
        state.reject(state.stats.reserved.live, 0, {});
    }
  } catch (...) {
    if (!lock) lock.lock();
    state.limit = {};
    throw;
  }
}

void Allocator::set_limit_range(int64_t bytes, int64_t max_bytes) {
  const std::scoped_lock lock(state_->mutex);
  state_->limit.bytes = bytes;
  state_->limit.max_bytes = max_bytes;
  state_->heap.shrink(state_->get_max_reserved(), false);
}

void Allocator::clear_limit() {
  const std::scoped_lock lock(state_->mutex);
  state_->limit = {};
}

int64_t Allocator::limit() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->limit.bytes;
}

int64_t Allocator::available_bytes() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->get_available_bytes();
}

void Allocator::ensure_available(int64_t bytes, std::string_view purpose) {
  std::unique_lock lock(state_->mutex);
  if (state_->limit.bytes > 0) state_->ensure_available(lock, bytes, bytes, purpose);
}

const std::byte* Allocator::find_block_to_evict(int64_t bytes, const EvictionCosts& costs) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->heap.find_block_to_evict(bytes, costs, state_->get_max_reserved());
}

int64_t Allocator::take_temporary_bytes() {
  const std::scoped_lock lock(state_->mutex);
  state_->interval = std::max(state_->interval + 1, 1U);
  const ByteCount bytes = std::exchange(state_->interval_bytes, {});
  return bytes.peak - bytes.live;
}

MemoryStats Allocator::stats() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->stats;
}

void Allocator::reset_peaks() {
  const std::scoped_lock lock(state_->mutex);
  MemoryStats& stats = state_->stats;
  for (ByteCount& count : stats.categories) count.peak = count.live;
  stats.total.peak = stats.total.live;
  stats.reserved.peak = stats.reserved.live;
}

}  // namespace cairn
