// The caching allocator that every device uses.
//
// A freed block is reused at once, which is safe in compute-stream order; work on another stream must keep its
// `Storage` alive until its event is done. detail/block_heap.h places the blocks.
//
// Under a limit, whether an allocation succeeds depends on byte counts, not on addresses: it fails if the
// blocks that the reclaimer cannot free exceed the limit, less a margin for partly used pages. Should those
// pages exceed the margin, a device with fine pages reserves more than the limit rather than fail.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>
#include <vector>

#include "cairn/tensor/memory.h"

namespace cairn {

/// A device's virtual memory, in pages.
class Pages {
 public:
  static constexpr int64_t kSize = int64_t{2} << 20;

  virtual ~Pages() = default;
  /// The size of a page: a power of two, at most `kSize`.
  virtual int64_t size() const { return kSize; }
  /// Reserves uncommitted addresses for the life of this object. Null on failure.
  virtual std::byte* reserve(int64_t bytes) = 0;
  /// Backs one page with memory. False on failure.
  virtual bool commit(std::byte* page) = 0;
  virtual void decommit(std::byte* page) = 0;
  /// Decommits consecutive pages or, in a split page, a multiple of `Allocator::kLargeAlignment` bytes.
  virtual void decommit_range(std::byte* address, int64_t bytes) {
    for (int64_t offset = 0; offset < bytes; offset += size()) decommit(address + offset);
  }
  /// Remaps the memory of one page to another, if that is faster than `decommit` and `commit`.
  virtual bool move(std::byte* /*from*/, std::byte* /*to*/) { return false; }
  /// Whether remapping a page takes far longer than recomputing its contents.
  virtual bool is_slow() const { return false; }
  /// Whether this is the memory of the process: graph records then share the limit, and pages can be split.
  virtual bool is_host() const { return false; }
  /// Of a split page, only the parts that are written take memory.
  virtual void set_split(std::byte* /*page*/, bool /*is_split*/) {}
};

/// Frees memory for an allocator that has reached its limit.
class Reclaimer {
 public:
  virtual ~Reclaimer() = default;
  /// Tries to free some memory, and returns whether another call could free more. If `urgent`, the allocation
  /// fails unless this frees memory.
  virtual bool reclaim(bool urgent) = 0;
  /// Where pages are slow: tries to evict one of the adjacent blocks that occupy a range of `bytes`, if cheap.
  virtual bool evict_adjacent(int64_t /*bytes*/) { return false; }
};

struct AddressRange;

class Allocator {
 public:
  static constexpr int64_t kAlignment = 64;
  /// A block of at least `kLargeBlock` bytes starts and ends on a multiple of `kLargeAlignment`, as direct I/O
  /// needs.
  static constexpr int64_t kLargeBlock = int64_t{256} << 10;
  static constexpr int64_t kLargeAlignment = 4096;

  struct Block {
    std::byte* data = nullptr;
    int64_t size = 0;
    int64_t requested = 0;
    MemoryCategory category = MemoryCategory::activations;
    bool free = true;
    uint32_t interval = 0;  ///< The interval of `take_temporary_bytes` that counts it, if any.
    AddressRange* range = nullptr;
    Block* previous = nullptr;
    Block* next = nullptr;
  };
  /// The cost of evicting each evictable block, by its address.
  using EvictionCosts = std::unordered_map<const std::byte*, double>;

  /// `fine_pages`, if the device has any, serve small blocks, and all blocks under a small limit.
  explicit Allocator(std::unique_ptr<Pages> pages, std::unique_ptr<Pages> fine_pages = nullptr);
  ~Allocator();

  /// Throws `OutOfMemory`.
  Block* allocate(int64_t bytes, MemoryCategory category);
  void free(Block* block);
  void recategorize(Block* block, MemoryCategory category);
  /// Decommits every page that no live block touches.
  void trim();

  /// Keeps the reserved bytes within `bytes`. Allocations by the calling thread call `reclaimer` before they
  /// fail. Throws if there is a limit already, or if the live blocks do not fit.
  void set_limit(int64_t bytes, Reclaimer& reclaimer);
  /// Sets the limit to `bytes`. An allocation that would fail then raises it to 9/8 of what is required, up
  /// to `max_bytes`.
  void set_limit_range(int64_t bytes, int64_t max_bytes);
  void clear_limit();
  /// Zero if there is none.
  int64_t limit() const;
  /// How many more bytes can be live before the reclaimer is called.
  int64_t available_bytes() const;
  /// Reclaims, or throws, as an allocation of `bytes` would. `purpose` names them in the error.
  void ensure_available(int64_t bytes, std::string_view purpose);

  /// Of the cheapest run of adjacent blocks that would leave a committed hole of `bytes`, the address of the
  /// cheapest block. Null if there is no run of free and evictable blocks.
  const std::byte* find_block_to_evict(int64_t bytes, const EvictionCosts& costs) const;

  /// Of the activations and workspace that the limit's thread allocated since the last call, the peak bytes
  /// less those that are still live.
  int64_t take_temporary_bytes();
  MemoryStats stats() const;
  void reset_peaks();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cairn
