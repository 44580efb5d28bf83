#include "cairn/tensor/memory/detail/block_heap.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <tuple>
#include <utility>

#include "cairn/tensor/arithmetic.h"

namespace cairn {
namespace {

using Block = Allocator::Block;

// Under a smaller limit, huge pages would be split all the time.
constexpr int64_t kMinLimitForHugePages = int64_t{32} << 20;
constexpr int kMaxHolesCompared = 64;
constexpr int64_t kSmallRange = int64_t{64} << 20;
constexpr int64_t kLargeRange = int64_t{4} << 30;

bool can_split(const BlockPool& pool) { return pool.pages->is_host() && pool.pages->size() == Pages::kSize; }

/// The first and the last page of the first `size` bytes of a block.
std::array<int64_t, 2> get_end_pages(const Block& block, int64_t size) {
  return {block.range->get_page(block.data), block.range->get_page(block.data + size - 1)};
}

int64_t count_uncommitted_bytes(const Block& block, int64_t size) {
  const auto [first, last] = get_end_pages(block, size);
  int64_t bytes = 0;
  for (int64_t page = first; page <= last; ++page)
    bytes += block.range->page_size - block.range->get_committed_bytes(page);
  return bytes;
}

/// Calls `visit(is_free, address, bytes)` for each block's part of a page that `block` touches.
void for_each_part(const Block& block, int64_t page, const auto& visit) {
  std::byte *begin = block.range->get_address(page), *end = block.range->get_address(page + 1);
  const Block* part = &block;
  while (part->data > begin) part = part->previous;
  for (; part != nullptr && part->data < end; part = part->next) {
    std::byte* address = std::max(begin, part->data);
    visit(part->free, address, std::min(end, part->data + part->size) - address);
  }
}

int64_t count_live_bytes(const Block& block, int64_t page) {
  int64_t total = 0;
  for_each_part(block, page, [&](bool is_free, std::byte*, int64_t bytes) { total += is_free ? 0 : bytes; });
  return total;
}

}  // namespace

bool BlockPool::BestFit::operator()(const Block* a, const Block* b) const {
  const auto get_key = [](const Block* x) {
    return std::tuple(x->next == nullptr, x->next == nullptr ? x->range->index : x->size, x->data);
  };
  return get_key(a) < get_key(b);
}

BlockHeap::BlockHeap(std::unique_ptr<Pages> pages, std::unique_ptr<Pages> fine_pages, MemoryStats& stats)
    : pages_(std::move(pages)),
      fine_pages_(std::move(fine_pages)),
      small_{fine_pages_ ? fine_pages_.get() : pages_.get()},
      large_{pages_.get()},
      large_on_fine_pages_{small_.pages},
      persistent_{pages_.get()},
      stats_(stats) {}

BlockPool& BlockHeap::select_pool(int64_t size, MemoryCategory category, int64_t limit) {
  if (size < Allocator::kLargeBlock) return small_;
  if (limit == 0) return large_;
  if (limit < kMinLimitForHugePages) return large_on_fine_pages_;
  const bool persists = category == MemoryCategory::parameters || category == MemoryCategory::optimizer;
  // Pools share memory only by remapping pages.
  return persists && !pages_->is_slow() ? persistent_ : large_;
}

bool BlockHeap::needs_slow_remap(const BlockPool& pool, int64_t size, int64_t max_reserved) const {
  const int64_t unreserved = max_reserved - stats_.reserved.live;
  if (size <= unreserved || &pool == &small_ || !pages_->is_slow()) return false;
  const Block* hole = find_hole(pool, size, true);
  return hole == nullptr || count_uncommitted_bytes(*hole, size) > unreserved;
}

const std::byte* BlockHeap::find_block_to_evict(int64_t size, const Allocator::EvictionCosts& costs,
                                                int64_t max_reserved) const {
  const std::byte* best = nullptr;
  double min_cost = std::numeric_limits<double>::infinity();
  for (const Block& block : blocks_) {
    auto cheapest = block.free || block.size < Allocator::kLargeBlock ? costs.end() : costs.find(block.data);
    if (cheapest == costs.end()) continue;
    const Block& start = block.previous != nullptr && block.previous->free ? *block.previous : block;
    int64_t length = 0;
    double cost = 0;
    for (const Block* next = &start; next != nullptr && length < size && cost < min_cost; next = next->next) {
      if (!next->free) {
        const auto found = costs.find(next->data);
        if (found == costs.end()) break;
        cost += found->second;
        if (found->second < cheapest->second) cheapest = found;
      }
      length += next->size;
    }
    if (length >= size && cost < min_cost &&
        count_uncommitted_bytes(start, size) <= max_reserved - stats_.reserved.live)
      std::tie(best, min_cost) = std::pair(cheapest->first, cost);
  }
  return best;
}

Block* BlockHeap::try_allocate(BlockPool& pool, int64_t size, int64_t max_reserved, bool splits_pages) {
  // Near a limit, committing one page decommits another, so a hole that is committed is worth a search.
  Block* block = find_hole(pool, size, max_reserved != INT64_MAX);
  BlockPool::Holes& holes = block != nullptr ? erase_hole(block) : pool.holes;
  if (block == nullptr && (block = add_range(pool, size)) == nullptr) return nullptr;
  if (block->size > size) {
    Block* remainder = create_block(*block);
    remainder->data += size;
    remainder->size -= size;
    remainder->previous = block;
    if (remainder->next != nullptr) remainder->next->previous = remainder;
    block->next = remainder;
    block->size = size;
    insert_hole(remainder, holes);
  }
  block->free = false;
  if (commit(*block, max_reserved, splits_pages)) return block;
  release(block);
  return nullptr;
}

Block* BlockHeap::find_hole(const BlockPool& pool, int64_t size, bool prefers_committed) const {
  Block key{.size = size};
  key.next = &key;
  Block* best = nullptr;
  int64_t min_missing = INT64_MAX;
  for (const BlockPool::Holes* holes : {&pool.holes, &pool.decommitted_holes}) {
    int count = 0;
    for (auto hole = holes->lower_bound(&key); hole != holes->end() && count < kMaxHolesCompared; ++hole) {
      if ((*hole)->size < size) continue;  // The end of a range that is too short.
      const int64_t missing = prefers_committed ? count_uncommitted_bytes(**hole, size) : 0;
      if (missing < min_missing || (missing == min_missing && BlockPool::BestFit()(*hole, best)))
        std::tie(best, min_missing) = std::pair(*hole, missing);
      if (missing == 0) break;
      ++count;
    }
  }
  return best;
}

Block* BlockHeap::add_range(BlockPool& pool, int64_t size) {
  // The address space may be limited, so retry with shorter ranges.
  const int64_t min_length = round_up(size, Pages::kSize), page_size = pool.pages->size();
  int64_t length = std::max(min_length, &pool == &small_ ? kSmallRange : kLargeRange);
  std::byte* base = nullptr;
  while ((base = pool.pages->reserve(length)) == nullptr) {
    if (length == min_length) return nullptr;
    length = std::max(min_length, length / 4);
  }
  ranges_.push_back(
      {base, page_size, std::countr_zero(static_cast<uint64_t>(page_size)), &pool, std::ssize(ranges_)});
  return create_block({.data = base, .size = length, .range = &ranges_.back()});
}

void BlockHeap::for_each_free_run(const auto& visit) {
  // The smallest holes are the least likely to be used, and the far end of a hole is used last.
  for (BlockPool* pool : pools_) {
    for (; !pool->holes.empty(); pool->decommitted_holes.insert(pool->holes.extract(pool->holes.begin()))) {
      const Block* hole = *pool->holes.begin();
      AddressRange& range = *hole->range;
      const int64_t begin = range.get_page(hole->data + range.page_size - 1);
      int64_t end = std::min(range.get_page(hole->data + hole->size), std::ssize(range.committed));
      while (end > begin) {
        int64_t first = end;
        while (first > begin && range.committed[first - 1] > 0) --first;
        if (first < end && !visit(range, first, end)) return;
        end = first - 1;
      }
    }
  }
}

void BlockHeap::set_committed_bytes(AddressRange& range, int64_t page, int64_t bytes) {
  if (page >= std::ssize(range.committed)) range.committed.resize(page + 1);
  const int64_t old_bytes = std::exchange(range.committed[page], static_cast<int32_t>(bytes));
  const bool is_split = bytes % range.page_size != 0;
  if (is_split != (old_bytes % range.page_size != 0))
    range.pool->pages->set_split(range.get_address(page), is_split);
  stats_.reserved.add(bytes - old_bytes);
}

void BlockHeap::split_page(const Block& block, int64_t page) {
  set_committed_bytes(*block.range, page, count_live_bytes(block, page));
  for_each_part(block, page, [&](bool is_free, std::byte* address, int64_t bytes) {
    if (is_free) block.range->pool->pages->decommit_range(address, bytes);
  });
}

bool BlockHeap::shrink(int64_t max_reserved, bool splits_pages) {
  if (stats_.reserved.live <= max_reserved) return true;
  for_each_free_run([&](AddressRange& range, int64_t first, int64_t end) {
    first = std::max(first, end - ceil_div(stats_.reserved.live - max_reserved, range.page_size));
    range.pool->pages->decommit_range(range.get_address(first), (end - first) * range.page_size);
    for (int64_t page = first; page < end; ++page) set_committed_bytes(range, page, 0);
    return stats_.reserved.live > max_reserved;
  });
  for (const BlockPool* pool : pools_) {
    if (!splits_pages || !can_split(*pool)) continue;
    for (const Block* hole : pool->decommitted_holes) {
      for (const int64_t page : get_end_pages(*hole, hole->size)) {
        if (stats_.reserved.live > max_reserved && hole->range->get_committed_bytes(page) == Pages::kSize)
          split_page(*hole, page);
      }
    }
  }
  return stats_.reserved.live <= max_reserved;
}

bool BlockHeap::commit(const Block& block, int64_t max_reserved, bool splits_pages) {
  const int64_t missing = count_uncommitted_bytes(block, block.size);
  if (missing == 0) return true;
  AddressRange& range = *block.range;
  Pages& pages = *range.pool->pages;
  const int64_t first = range.get_page(block.data), last = range.get_page(block.data + block.size - 1);

  if (int64_t excess = stats_.reserved.live + missing - max_reserved, target = first; excess > 0) {
    for_each_free_run([&](AddressRange& from, int64_t begin, int64_t end) {
      for (; end > begin; excess -= range.page_size) {
        while (target <= last && range.get_committed_bytes(target) > 0) ++target;
        if (excess <= 0 || target > last || from.pool->pages != &pages ||
            !pages.move(from.get_address(--end), range.get_address(target)))
          return false;
        set_committed_bytes(from, end, 0);
        set_committed_bytes(range, target, range.page_size);
      }
      return true;
    });
  }

  const auto count_missing_bytes = [&](int64_t page) {
    const int64_t needed =
        splits_pages && can_split(*range.pool) ? count_live_bytes(block, page) : range.page_size;
    return std::max<int64_t>(0, needed - range.get_committed_bytes(page));
  };
  int64_t added_bytes = 0;
  for (int64_t page = first; page <= last; ++page) added_bytes += count_missing_bytes(page);
  if (!shrink(max_reserved - added_bytes, splits_pages)) return false;
  for (int64_t page = first; page <= last; ++page) {
    const int64_t bytes = count_missing_bytes(page), old_bytes = range.get_committed_bytes(page);
    if (bytes > 0 && old_bytes == 0 && !pages.commit(range.get_address(page))) {
      shrink(0, false);  // The device is full, but perhaps only of holes that are too small.
      if (!pages.commit(range.get_address(page))) return false;
    }
    set_committed_bytes(range, page, old_bytes + bytes);
    stats_.committed += bytes;
  }
  return true;
}

void BlockHeap::release(Block* block) {
  block->free = true;
  for (const int64_t page : get_end_pages(*block, block->size)) {
    const int64_t bytes = block->range->get_committed_bytes(page);
    if (0 < bytes && bytes < block->range->page_size) split_page(*block, page);
  }
  if (block->next != nullptr && block->next->free) {
    erase_hole(block->next);
    coalesce_with_next(block);
  }
  if (block->previous != nullptr && block->previous->free) {
    block = block->previous;
    erase_hole(block);
    coalesce_with_next(block);
  }
  insert_hole(block, block->range->pool->holes);
}

void BlockHeap::coalesce_with_next(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  spare_blocks_.push_back(next);
}

Block* BlockHeap::create_block(const Block& contents) {
  if (spare_blocks_.empty()) return &blocks_.emplace_back(contents);
  Block* block = spare_blocks_.back();
  spare_blocks_.pop_back();
  *block = contents;
  return block;
}

void BlockHeap::insert_hole(Block* block, BlockPool::Holes& holes) {
  if (spare_nodes_.empty()) {
    holes.insert(block);
    return;
  }
  spare_nodes_.back().value() = block;
  holes.insert(std::move(spare_nodes_.back()));
  spare_nodes_.pop_back();
}

BlockPool::Holes& BlockHeap::erase_hole(Block* block) {
  BlockPool& pool = *block->range->pool;
  if (spare_nodes_.emplace_back(pool.holes.extract(block))) return pool.holes;
  spare_nodes_.back() = pool.decommitted_holes.extract(block);
  return pool.decommitted_holes;
}

}  // namespace cairn
