// Arrays that need not stay in memory: weights, gradient sums and optimizer state.
#pragma once

#include <functional>

#include "cairn/tensor/array.h"

namespace cairn {

class OffloadStore;

/// Copies elements [first, first + count) of a constant array, in row-major order, to host memory. It runs on
/// the transfer thread too, so it must be thread-safe and must not create arrays.
using ElementReader = std::function<void(int64_t first, int64_t count, std::byte* destination)>;

/// What is known about an array without its elements.
struct ArrayType {
  Shape shape{};
  DType dtype = DType::f32;
  Device device{};
  MemoryCategory category = MemoryCategory::parameters;
};

/// A number of bytes for each memory category.
struct CategoryBytes {
  std::array<int64_t, kMemoryCategories> bytes{};

  int64_t& operator[](MemoryCategory category) { return bytes[static_cast<size_t>(category)]; }
  int64_t operator[](MemoryCategory category) const { return bytes[static_cast<size_t>(category)]; }
  bool operator==(const CategoryBytes&) const = default;
};

/// What evictable arrays have read from files and stores, and written to stores.
struct ResidencyTraffic {
  CategoryBytes read_bytes, written_bytes;
};

/// How arrays of one shape are divided along axis 0. It depends on the shape and the type of device alone, so a
/// computation that runs tile by tile gives the same bits under every budget.
class RowTiling {
 public:
  RowTiling(const Shape& shape, Device device);

  /// At least 1. An array without axes or elements is one tile.
  int64_t count() const { return count_; }
  int64_t find_tile(int64_t row) const { return row / tile_rows_; }
  int64_t get_first_row(int64_t tile) const { return tile * tile_rows_; }
  int64_t get_row_count(int64_t tile) const { return std::min(tile_rows_, rows_ - get_first_row(tile)); }
  /// A view of one tile of an array with this tiling.
  Array slice(const Array& array, int64_t tile) const {
    return count_ == 1 ? array : array.sliced(0, get_first_row(tile), get_row_count(tile));
  }

 private:
  int64_t rows_, tile_rows_, count_;
};

/// A contiguous array that a `MemoryBudget` may evict whenever it is not pinned.
///
/// To pin it is to have the `Array` that a `pin` method returned, or any view of that. Like an array it is a
/// value: copies share their elements until one of them is written. Code that goes through it tile by tile
/// needs memory for one tile only.
class EvictableArray {
 public:
  EvictableArray() = default;
  /// Takes the memory of `value` if that is its sole owner and contiguous, and otherwise copies it.
  EvictableArray(Array value, MemoryCategory category);
  /// `make` runs once, at the first pin, and returns an array of this shape on any device and in any dtype.
  EvictableArray(const ArrayType& type, std::function<Array()> make);
  /// It is read at the first pin and after each eviction, and is never written out unless it has been modified.
  EvictableArray(const ArrayType& type, ElementReader reader);
  /// Takes no memory until it is pinned.
  static EvictableArray make_zeros(const ArrayType& type);

  bool defined() const { return contents_ != nullptr; }
  const ArrayType& type() const;
  const Shape& shape() const { return type().shape; }
  RowTiling get_tiling() const { return {shape(), type().device}; }

  Array pin() const;
  Array pin_tile(int64_t tile) const;
  /// Memory that the caller may overwrite until the next call of a method. It is copied first if a copy of this
  /// object or a pin can still see it.
  Array pin_writable();
  Array pin_writable_tile(int64_t tile);
  /// Runs an in-place elementwise `function` on the elements: now on those that are resident, and on the others
  /// when they are restored, so it costs no transfer. `function` must not use evictable arrays.
  void transform(const std::function<void(const Array&)>& function);
  /// Takes another value of the same shape, in this array's dtype and on its device.
  void assign(Array value);

  /// Starts the read that the pin would wait for, if there is memory for it.
  void prefetch() const;
  void prefetch_tile(int64_t tile) const;
  void cancel_prefetch() const noexcept;
  /// The storages that are resident now. It has no side effects.
  std::vector<std::shared_ptr<Storage>> get_resident_storages() const;
  /// Whether a copy of this object shares its elements.
  bool is_shared() const { return contents_.use_count() > 1; }
  /// Whether the function that makes the value has yet to run.
  bool is_deferred() const;
  /// Null unless the elements are read in place and have not been modified.
  const ElementReader& get_reader() const;
  /// Whether each tile is evicted on its own, so that `pin` would have to join them.
  bool is_tiled() const;
  /// Whether pinning all tiles at once is free or cheap: it is in memory, and small beside the budget, if any.
  bool fits_in_memory() const;

  /// A fixed placement, in place of a budget's choice: between pins, the elements are only in `store`. Null
  /// lifts it. Modified elements leave memory at the next `write_back`, and when this is called.
  void set_store(std::shared_ptr<OffloadStore> store);
  const std::shared_ptr<OffloadStore>& get_store() const;
  /// Under a fixed placement, starts to write what was modified; `OffloadStore::drain` then frees the memory.
  void write_back();

  /// Identifies the array, and its later values, in the trace from which a budget forecasts accesses.
  uint64_t get_trace_key() const;
  /// With role 0, takes over a trace key. With a role from 1 to 15, takes a key next to it, so that each step's
  /// gradient (role 1) or optimizer buffer (2 to 14) has the key of the last step's.
  void follow(uint64_t trace_key, int role);
  void follow(const EvictableArray& predecessor, int role) { follow(predecessor.get_trace_key(), role); }

 private:
  struct Contents;
  Contents& get_contents() const;
  Contents& get_unique_contents();

  std::shared_ptr<Contents> contents_;
};

}  // namespace cairn
