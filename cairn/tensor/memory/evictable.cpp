// An array is one handle until it is accessed by tiles while it is large beside the budget, or has a fixed
// store. Then it has a handle for each tile, and a handle for all of it is only a cache.
#include "cairn/tensor/memory/evictable.h"

#include <atomic>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/memory/detail/residency.h"

namespace cairn {
namespace {

/// An array of more than this fraction of the budget is stored in tiles.
constexpr int64_t kTiledFractionDivisor = 16;

using Handle = ResidencyHandle;

uint64_t make_key() {
  static std::atomic<uint64_t> array_count = 0;
  return ++array_count << kKeyArrayShift;
}

Array convert(Array value, const ArrayType& type) {
  check(value.shape() == type.shape, "EvictableArray: the value has shape {}, expected {}", value.shape(),
        type.shape);
  value = value.to(type.device).to(type.dtype);
  return std::move(value).writable(type.category);
}

Handle::Origin make_zeros_origin(const ArrayType& type) {
  const auto make = [type] {
    Array zeros = Array::empty(type.shape, type.dtype, type.device, type.category);
    fill(zeros, 0.0);
    return zeros;
  };
  return {.make = make, .is_repeatable = true};
}

}  // namespace

RowTiling::RowTiling(const Shape& shape, Device device) : rows_(shape.empty() ? 1 : shape[0]) {
  // The first suits every device's matrix products. Both align each tile like a storage of its own.
  constexpr int64_t kRowMultiple = 128, kMinRows = 32;
  const int64_t tile_elements = int64_t{1} << (device.type == DeviceType::cuda ? 26 : 22);
  tile_rows_ = shape.product() <= tile_elements
                   ? std::max<int64_t>(rows_, 1)
                   : std::max<int64_t>(tile_elements / (shape.product() / rows_), 1);
  if (tile_rows_ < rows_) tile_rows_ = std::max(tile_rows_ - tile_rows_ % kRowMultiple, kMinRows);
  count_ = std::max<int64_t>(ceil_div(rows_, tile_rows_), 1);
}

struct EvictableArray::Contents {
  explicit Contents(const ArrayType& array_type)
      : type(array_type), manager(ResidencyManager::get(type.device)) {}
  Contents(const ArrayType& array_type, Handle::Origin origin) : Contents(array_type) {
    const auto lock = manager.lock();
    set_origin(std::move(origin));
  }

  void set_origin(Handle::Origin origin) {
    reader = origin.reader;
    untiled = std::make_shared<Handle>(manager, type, key, std::move(origin));
    tiles.clear();
  }

  OffloadStore* get_fixed_store() const {
    return store && store->saves_memory(type.device) ? store.get() : nullptr;
  }

  bool should_tile() const {
    const int64_t budget = manager.get_budget_bytes(), bytes = type.shape.product() * size_of(type.dtype);
    return !tiles.empty() ||
           ((get_fixed_store() != nullptr || (budget > 0 && bytes > budget / kTiledFractionDivisor)) &&
            RowTiling(type.shape, type.device).count() > 1);
  }

  /// The handle of all elements. That of a tiled array reads them from the file, or else joins the tiles.
  std::shared_ptr<Handle>& get_untiled() {
    if (untiled) return untiled;
    const auto join = [type = type, tiles = tiles, store = get_fixed_store()] {
      Array joined = Array::empty(type.shape, type.dtype, type.device, type.category);
      const RowTiling tiling(type.shape, type.device);
      for (size_t i = 0; i < tiles.size(); ++i)
        backend(type.device).copy(tiles[i]->pin(store), tiling.slice(joined, i));
      return joined;
    };
    Handle::Origin origin =
        reader ? Handle::Origin{.reader = reader} : Handle::Origin{.make = join, .is_repeatable = true};
    return untiled = std::make_shared<Handle>(manager, type, key, std::move(origin));
  }

  ArrayType get_tile_type(int64_t tile) const {
    const int64_t rows = RowTiling(type.shape, type.device).get_row_count(tile);
    return {type.shape.with(0, rows), type.dtype, type.device, type.category};
  }

  std::shared_ptr<Handle>& get_tile(int64_t tile) {
    if (!tiles.empty()) return tiles.at(tile);
    const RowTiling tiling(type.shape, type.device);
    const Array source = reader || is_zero ? Array() : untiled->pin(get_fixed_store());
    std::vector<std::shared_ptr<Handle>> split;
    for (int64_t i = 0; i < tiling.count(); ++i) {
      Handle::Origin origin;
      if (reader) {
        const int64_t offset = tiling.get_first_row(i) * (type.shape.product() / type.shape[0]);
        origin.reader = [read = reader, offset](int64_t first, int64_t count, std::byte* destination) {
          read(offset + first, count, destination);
        };
      } else if (is_zero) {
        origin = make_zeros_origin(get_tile_type(i));
      } else {
        origin.storage = tiling.slice(source, i).copy(type.dtype, type.category).storage();
      }
      split.push_back(std::make_shared<Handle>(manager, get_tile_type(i), key + i + 1, std::move(origin)));
      if (OffloadStore* fixed_store = get_fixed_store()) {
        split.back()->move_to(*fixed_store);
        fixed_store->drain();
      }
    }
    tiles = std::move(split);
    untiled.reset();
    return tiles.at(tile);
  }

  /// `handle` is replaced by a copy if other contents share it.
  Array pin_writable(std::shared_ptr<Handle>& handle, const ArrayType& handle_type, uint64_t handle_key) {
    if (handle.use_count() > 1) {
      Handle::Origin copy{handle->pin(get_fixed_store()).copy(type.dtype, type.category).storage()};
      handle = std::make_shared<Handle>(manager, handle_type, handle_key, std::move(copy));
    }
    reader = nullptr;
    is_zero = false;
    return handle->pin_writable(get_fixed_store() != nullptr);
  }

  void for_each_handle(const auto& visit) const {
    if (untiled) visit(*untiled);
    for (const std::shared_ptr<Handle>& tile : tiles) visit(*tile);
  }

  ArrayType type;
  ResidencyManager& manager;
  uint64_t key = make_key();
  std::shared_ptr<Handle> untiled;
  std::vector<std::shared_ptr<Handle>> tiles;
  std::shared_ptr<OffloadStore> store;
  // These two hold until the first write.
  ElementReader reader;
  bool is_zero = false;
};

EvictableArray::EvictableArray(Array value, MemoryCategory category) {
  const ArrayType type{value.shape(), value.dtype(), value.device(), category};
  contents_ = std::make_shared<Contents>(type, Handle::Origin{convert(std::move(value), type).storage()});
}

EvictableArray::EvictableArray(const ArrayType& type, std::function<Array()> make)
    : contents_(std::make_shared<Contents>(
          type, Handle::Origin{.make = [type, make = std::move(make)] { return convert(make(), type); }})) {}

EvictableArray::EvictableArray(const ArrayType& type, ElementReader reader)
    : contents_(std::make_shared<Contents>(type, Handle::Origin{.reader = std::move(reader)})) {}

EvictableArray EvictableArray::make_zeros(const ArrayType& type) {
  EvictableArray zeros;
  zeros.contents_ = std::make_shared<Contents>(type, make_zeros_origin(type));
  zeros.contents_->is_zero = true;
  return zeros;
}

EvictableArray::Contents& EvictableArray::get_contents() const {
  check(defined(), "EvictableArray: the array is undefined");
  return *contents_;
}

EvictableArray::Contents& EvictableArray::get_unique_contents() {
  if (contents_.use_count() > 1) contents_ = std::make_shared<Contents>(*contents_);
  return get_contents();
}

const ArrayType& EvictableArray::type() const { return get_contents().type; }
const std::shared_ptr<OffloadStore>& EvictableArray::get_store() const { return get_contents().store; }
uint64_t EvictableArray::get_trace_key() const { return get_contents().key; }
const ElementReader& EvictableArray::get_reader() const { return get_contents().reader; }

bool EvictableArray::is_deferred() const {
  const auto lock = get_contents().manager.lock();
  const Handle* untiled = contents_->untiled.get();
  return untiled != nullptr && untiled->origin().make && !untiled->origin().is_repeatable;
}

bool EvictableArray::is_tiled() const {
  const auto lock = get_contents().manager.lock();
  return contents_->should_tile();
}

bool EvictableArray::fits_in_memory() const {
  const auto lock = get_contents().manager.lock();
  return contents_->get_fixed_store() == nullptr && !contents_->should_tile() &&
         (contents_->manager.get_budget_bytes() == 0 || contents_->is_zero ||
          contents_->untiled->is_resident());
}

Array EvictableArray::pin() const {
  const auto lock = get_contents().manager.lock();
  return contents_->get_untiled()->pin(contents_->get_fixed_store());
}

Array EvictableArray::pin_tile(int64_t tile) const {
  const auto lock = get_contents().manager.lock();
  if (!contents_->should_tile()) return get_tiling().slice(pin(), tile);
  return contents_->get_tile(tile)->pin(contents_->get_fixed_store());
}

Array EvictableArray::pin_writable() {
  const auto lock = get_contents().manager.lock();
  Contents& contents = get_unique_contents();
  Array array = contents.pin_writable(contents.get_untiled(), contents.type, contents.key);
  contents.tiles.clear();
  return array;
}

Array EvictableArray::pin_writable_tile(int64_t tile) {
  const auto lock = get_contents().manager.lock();
  if (!contents_->should_tile()) return get_tiling().slice(pin_writable(), tile);
  Contents& contents = get_unique_contents();
  std::shared_ptr<Handle>& handle = contents.get_tile(tile);
  contents.untiled.reset();
  return contents.pin_writable(handle, contents.get_tile_type(tile), contents.key + tile + 1);
}

void EvictableArray::transform(const std::function<void(const Array&)>& function) {
  const auto lock = get_contents().manager.lock();
  Contents& contents = get_unique_contents();
  if (contents.tiles.empty()) {
    if (contents.untiled.use_count() > 1 || !contents.untiled->defer(function)) function(pin_writable());
  } else {
    contents.untiled.reset();
    for (int64_t i = 0; i < std::ssize(contents.tiles); ++i) {
      if (contents.tiles[i].use_count() > 1 || !contents.tiles[i]->defer(function))
        function(pin_writable_tile(i));
    }
  }
  contents.reader = nullptr;
  contents.is_zero = false;
  write_back();
}

void EvictableArray::assign(Array value) {
  Handle::Origin origin{convert(std::move(value), type()).storage()};
  const auto lock = contents_->manager.lock();
  get_unique_contents().set_origin(std::move(origin));
  contents_->is_zero = false;
  write_back();
}

void EvictableArray::prefetch() const {
  const auto lock = get_contents().manager.lock();
  if (contents_->tiles.empty() || contents_->reader) return contents_->get_untiled()->prefetch();
  for (const std::shared_ptr<Handle>& tile : contents_->tiles) tile->prefetch();
}

void EvictableArray::prefetch_tile(int64_t tile) const {
  const auto lock = get_contents().manager.lock();
  if (!contents_->should_tile()) return contents_->untiled->prefetch();
  if (!contents_->tiles.empty() || contents_->reader) contents_->get_tile(tile)->prefetch();
}

void EvictableArray::cancel_prefetch() const noexcept {
  if (!defined()) return;
  const auto lock = contents_->manager.lock();
  contents_->for_each_handle(std::mem_fn(&Handle::cancel_prefetch));
}

std::vector<std::shared_ptr<Storage>> EvictableArray::get_resident_storages() const {
  std::vector<std::shared_ptr<Storage>> storages;
  if (!defined()) return storages;
  const auto lock = contents_->manager.lock();
  contents_->for_each_handle([&](const Handle& handle) {
    if (handle.is_resident()) storages.push_back(handle.origin().storage);
  });
  return storages;
}

void EvictableArray::set_store(std::shared_ptr<OffloadStore> store) {
  const auto lock = get_contents().manager.lock();
  get_unique_contents().store = std::move(store);
  write_back();
}

void EvictableArray::write_back() {
  const auto lock = get_contents().manager.lock();
  if (OffloadStore* store = contents_->get_fixed_store())
    contents_->for_each_handle([&](Handle& handle) { handle.move_to(*store); });
}

void EvictableArray::follow(uint64_t key, int role) {
  check(0 <= role && role < 1 << (kKeyArrayShift - kKeyRoleShift), "follow: role must be from 0 to 15, not {}",
        role);
  const auto lock = get_contents().manager.lock();
  contents_->key =
      role == 0 ? key
                : (key >> kKeyArrayShift << kKeyArrayShift) + (static_cast<uint64_t>(role) << kKeyRoleShift);
  if (contents_->untiled) contents_->untiled->set_key(contents_->key);
  for (size_t i = 0; i < contents_->tiles.size(); ++i) contents_->tiles[i]->set_key(contents_->key + i + 1);
}

}  // namespace cairn
