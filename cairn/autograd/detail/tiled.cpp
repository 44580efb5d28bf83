#include "cairn/autograd/detail/tiled.h"

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

/// The deleter of a proxy's storage, which is where the table is stored and found.
struct ProxyOwner {
  void operator()(Storage* storage) {
    delete storage;
    table = {};
  }

  std::shared_ptr<Allocator::Block> empty_block;
  EvictableArray table;
};

class EvictableSource final : public Source {
 public:
  explicit EvictableSource(EvictableArray array) : array_(std::move(array)) {}
  std::shared_ptr<Storage> fetch() override { return array_.pin().storage(); }
  const EvictableArray& array() const { return array_; }

 private:
  EvictableArray array_;
};

}  // namespace

Array make_proxy(EvictableArray table) {
  const ArrayType type = table.type();
  const auto block = std::make_shared<Allocator::Block>();
  std::shared_ptr<Storage> storage(new Storage(*block, type.dtype, type.device),
                                   ProxyOwner{block, std::move(table)});
  storage->renew();
  return {std::move(storage), Layout::contiguous(type.shape)};
}

EvictableArray* find_proxied(const Array& array) {
  ProxyOwner* owner =
      array.storage()->data() == nullptr ? std::get_deleter<ProxyOwner>(array.storage()) : nullptr;
  return owner != nullptr ? &owner->table : nullptr;
}

EvictableArray take_proxied(
    Array proxy) {  // NOLINT(performance-unnecessary-value-param): the count of owners matters.
  EvictableArray& table = *find_proxied(proxy);
  return proxy.storage().use_count() == 1 ? std::move(table) : table;
}

Array pin_tile(const Array& table, int64_t tile) {
  const EvictableArray* proxied = find_proxied(table);
  return proxied != nullptr ? proxied->pin_tile(tile)
                            : RowTiling(table.shape(), table.device()).slice(table, tile);
}

void map_tiles(EvictableArray& table, DType dtype, const std::function<Tensor(Tensor, int64_t)>& compute) {
  const Unrecorded unrecorded;
  ArrayType type = table.type();
  const bool in_place = std::exchange(type.dtype, dtype) == dtype;
  EvictableArray converted = in_place ? EvictableArray() : EvictableArray::make_zeros(type);
  if (!in_place) converted.follow(table, 0);
  for (int64_t tile = 0; tile < table.get_tiling().count(); ++tile) {
    const Array result = compute(Tensor(table.pin_tile(tile)), tile).take_array();
    backend(type.device).copy(result, (in_place ? table : converted).pin_writable_tile(tile));
  }
  if (!in_place) table = std::move(converted);
}

void add_tiles(EvictableArray& sum, const Array& term) {
  map_tiles(sum, sum.type().dtype,
            [&](const Tensor& tile, int64_t index) { return tile + Tensor(pin_tile(term, index)); });
}

const EvictableArray* find_evictable(const Source& source) {
  return typeid(source) == typeid(EvictableSource) ? &static_cast<const EvictableSource&>(source).array()
                                                   : nullptr;
}

std::shared_ptr<Source> make_source(EvictableArray array) {
  return std::make_shared<EvictableSource>(std::move(array));
}

}  // namespace cairn
