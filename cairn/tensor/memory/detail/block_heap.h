// The placement of an allocator's blocks, and the pages behind them.
//
// It reserves large address ranges and splits blocks from them, best fit first, coalescing neighbours as they
// are freed. So the memory of activations becomes the memory of gradients during backward, whatever their
// sizes, and a steady training step requests nothing from the system. A page is committed when a block first
// covers it, and stays committed until a limit or a trim needs its memory. Not thread-safe.
#pragma once

#include <array>
#include <deque>
#include <set>

#include "cairn/tensor/memory/allocator.h"

namespace cairn {

struct BlockPool {
  /// Smallest first. The block that ends a range is mostly untouched memory, so it comes after all others;
  /// and of those the oldest range's comes first, so that each step fills the ranges in the same order.
  struct BestFit {
    bool operator()(const Allocator::Block* a, const Allocator::Block* b) const;
  };

  using Holes = std::set<Allocator::Block*, BestFit>;

  Pages* pages;
  /// The second set has no committed page inside any hole, so the search for free pages skips it.
  Holes holes{}, decommitted_holes{};
};

struct AddressRange {
  std::byte* get_address(int64_t page) const { return base + (page << page_shift); }
  int64_t get_page(const std::byte* address) const { return (address - base) >> page_shift; }
  int64_t get_committed_bytes(int64_t page) const { return page < std::ssize(committed) ? committed[page] : 0; }

  std::byte* base;
  int64_t page_size;
  int page_shift;
  BlockPool* pool;
  int64_t index;
  /// Bytes by page, up to the last that was ever committed: all, none or, of a split page, its live blocks'.
  std::vector<int32_t> committed{};
};

class BlockHeap {
 public:
  using Block = Allocator::Block;

  /// It updates `reserved` and `committed` of `stats`.
  BlockHeap(std::unique_ptr<Pages> pages, std::unique_ptr<Pages> fine_pages, MemoryStats& stats);

  const Pages& get_smallest_pages() const { return *small_.pages; }
  /// `limit` is zero if there is none.
  BlockPool& select_pool(int64_t size, MemoryCategory category, int64_t limit);
  /// Null if the device is full or more than `max_reserved` bytes would be reserved.
  Block* try_allocate(BlockPool& pool, int64_t size, int64_t max_reserved, bool splits_pages);
  void release(Block* block);
  /// Decommits free memory until at most `max_reserved` bytes are reserved. Returns whether that was reached.
  bool shrink(int64_t max_reserved, bool splits_pages);

  /// Whether a block of this size would have to remap slow pages.
  bool needs_slow_remap(const BlockPool& pool, int64_t size, int64_t max_reserved) const;
  const std::byte* find_block_to_evict(int64_t size, const Allocator::EvictionCosts& costs,
                                       int64_t max_reserved) const;

 private:
  Block* find_hole(const BlockPool& pool, int64_t size, bool prefers_committed) const;
  Block* add_range(BlockPool& pool, int64_t size);
  /// Commits the pages of a block. At `max_reserved`, each replaces a free one.
  bool commit(const Block& block, int64_t max_reserved, bool splits_pages);
  /// Calls `visit(range, first, end)` for runs of committed pages inside holes, for as long as it returns true,
  /// which means that it has decommitted the run.
  void for_each_free_run(const auto& visit);
  void set_committed_bytes(AddressRange& range, int64_t page, int64_t bytes);
  /// Decommits the holes in a page that `block` touches.
  void split_page(const Block& block, int64_t page);
  void coalesce_with_next(Block* block);
  Block* create_block(const Block& contents);
  void insert_hole(Block* block, BlockPool::Holes& holes);
  /// Returns the set that it was in.
  BlockPool::Holes& erase_hole(Block* block);

  std::unique_ptr<Pages> pages_, fine_pages_;
  // Small blocks have their own pool, so that a long-lived one never splits a large hole.
  BlockPool small_, large_, large_on_fine_pages_;
  // Under a limit: weights and optimizer state, which would fragment many huge pages among activations.
  BlockPool persistent_;
  // The order in which they lose their free pages.
  std::array<BlockPool*, 4> pools_{&persistent_, &large_, &large_on_fine_pages_, &small_};
  std::deque<AddressRange> ranges_;
  std::deque<Block> blocks_;
  std::vector<Block*> spare_blocks_;
  std::vector<BlockPool::Holes::node_type> spare_nodes_;
  MemoryStats& stats_;
};

}  // namespace cairn
