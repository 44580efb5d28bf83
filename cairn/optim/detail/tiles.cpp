#include "cairn/optim/detail/tiles.h"

#include <algorithm>
#include <utility>

#include "cairn/tensor/offload_store.h"

namespace cairn::optim {
namespace {

/// A batch pins at most this fraction of a budget, which leaves memory for copies and temporaries.
constexpr int64_t kBatchDivisor = 8;

bool is_batchable(const OperandSet& set) {
  return std::ranges::all_of(set.arrays, [&](const EvictableArray* array) {
    return array->fits_in_memory() && array->type().device == set.arrays[0]->type().device;
  });
}

int64_t count_bytes(const OperandSet& set) {
  int64_t bytes = 0;
  for (const EvictableArray* array : set.arrays)
    bytes += array->shape().product() * size_of(array->type().dtype);
  return bytes;
}

Arrays pin_entirely(const OperandSet& set) {
  Arrays arrays;
  arrays.reserve(set.arrays.size());
  for (size_t i = 0; i < set.arrays.size(); ++i)
    arrays.push_back(i < set.written_count ? set.arrays[i]->pin_writable() : set.arrays[i]->pin());
  return arrays;
}

/// A budget schedules its own transfers. This overlaps those of fixed placements with the computation.
class FixedTransfers {
 public:
  explicit FixedTransfers(std::span<const OperandSet> sets) : sets_(sets) {}

  /// Starts to read the first tiles of the sets after `set_index`, about `element_count` elements of each
  /// array.
  void prefetch_after(size_t set_index, int64_t element_count) const {
    for (size_t i = set_index + 1; i < sets_.size() && element_count > 0; ++i) {
      for (const EvictableArray* array : sets_[i].arrays) {
        if (array->get_store()) sets_[i].is_elementwise ? array->prefetch_tile(0) : array->prefetch();
      }
      element_count -= sets_[i].arrays[0]->shape().product();
    }
  }

  /// Starts to write a modified array, and bounds the writes in flight by two of the largest so far.
  void write_back(EvictableArray& array, int64_t modified_bytes) {
    const std::shared_ptr<OffloadStore>& store = array.get_store();
    if (!store) return;
    array.write_back();
    max_write_bytes_ = std::max(max_write_bytes_, modified_bytes);
    store->drain(2 * max_write_bytes_);
    if (std::ranges::find(stores_, store) == stores_.end()) stores_.push_back(store);
  }

  void wait_for_writes() const {
    for (const std::shared_ptr<OffloadStore>& store : stores_) store->drain();
  }

 private:
  std::span<const OperandSet> sets_;
  std::vector<std::shared_ptr<OffloadStore>> stores_;
  int64_t max_write_bytes_ = 0;
};

/// Arrays on different types of device have different tilings, so each visit ends at the next boundary of any.
void visit_tiles(const OperandSet& set, size_t set_index, FixedTransfers& transfers,
                 const BatchVisitor& visit) {
  struct Cursor {
    Array tile{};
    int64_t next_tile = 0, first_row = 0, end_row = 0;
  };
  std::vector<Cursor> cursors(set.arrays.size());
  const Shape& shape = set.arrays[0]->shape();
  for (int64_t row = 0, end_row = 0; row < shape[0]; row = end_row) {
    end_row = shape[0];
    for (size_t i = 0; i < cursors.size(); ++i) {
      if (Cursor& cursor = cursors[i]; row == cursor.end_row) {
        const int64_t tile = cursor.next_tile++;
        cursor.tile =
            i < set.written_count ? set.arrays[i]->pin_writable_tile(tile) : set.arrays[i]->pin_tile(tile);
        cursor.first_row = row;
        cursor.end_row = row + cursor.tile.size(0);
      }
      end_row = std::min(end_row, cursors[i].end_row);
    }
    PinnedOperands pinned{set_index};
    for (size_t i = 0; i < cursors.size(); ++i) {
      pinned.arrays.push_back(cursors[i].tile.sliced(0, row - cursors[i].first_row, end_row - row));
      if (cursors[i].end_row < shape[0] && set.arrays[i]->get_store())
        set.arrays[i]->prefetch_tile(cursors[i].next_tile);
    }
    if (end_row == shape[0]) transfers.prefetch_after(set_index, pinned.arrays[0].numel());
    visit({&pinned, 1});
    pinned.arrays.clear();
    for (size_t i = 0; i < cursors.size(); ++i) {
      if (cursors[i].end_row != end_row) continue;
      const int64_t bytes = std::exchange(cursors[i].tile, {}).nbytes();
      if (i < set.written_count) transfers.write_back(*set.arrays[i], bytes);
    }
  }
}

}  // namespace

void for_each_batch(std::span<const OperandSet> sets, const BatchVisitor& visit) {
  FixedTransfers transfers(sets);
  std::vector<PinnedOperands> batch;
  int64_t batch_bytes = 0;
  const auto flush_batch = [&] {
    if (!batch.empty()) visit(batch);
    batch.clear();
    batch_bytes = 0;
  };
  for (size_t index = 0; index < sets.size(); ++index) {
    const OperandSet& set = sets[index];
    const int64_t bytes = count_bytes(set), limit = get_memory_limit(set.arrays[0]->type().device);
    if (limit > 0 && batch_bytes + bytes > limit / kBatchDivisor) flush_batch();
    if (is_batchable(set)) {
      batch.push_back({index, pin_entirely(set)});
      batch_bytes += bytes;
      continue;
    }
    flush_batch();
    const auto has_tiles = [](const EvictableArray* array) { return array->get_tiling().count() > 1; };
    if (set.is_elementwise && std::ranges::any_of(set.arrays, has_tiles)) {
      visit_tiles(set, index, transfers, visit);
      continue;
    }
    batch.push_back({index, pin_entirely(set)});
    transfers.prefetch_after(index, std::max<int64_t>(set.arrays[0]->shape().product(), 1));
    flush_batch();
    for (size_t i = 0; i < set.written_count; ++i)
      transfers.write_back(*set.arrays[i], bytes / std::ssize(set.arrays));
  }
  flush_batch();
  transfers.wait_for_writes();
}

}  // namespace cairn::optim
