// Tables that are too large to be in memory at once, such as an embedding and its gradient under a small
// budget.
//
// A *proxy* is an array with the table's shape and no elements, whose storage owns an `EvictableArray`. It
// stands for the table as an input, saved tensor or gradient of the few ops that work tile by tile. No other
// code sees one: the backward pass joins the tiles for any other rule or hook. Those ops tile an ordinary array
// in the same way, so results do not depend on which of the two they get.
#pragma once

#include "cairn/autograd/saved.h"
#include "cairn/tensor/memory/evictable.h"

namespace cairn {

class Parameter;

/// The roles of `EvictableArray::follow` that autograd uses.
inline constexpr int kGradientRole = 1, kPartialGradientRole = 15;

Array make_proxy(EvictableArray table);
/// Null if `array` is not a proxy.
EvictableArray* find_proxied(const Array& array);
/// The table of a proxy, which is moved out if nothing else shares the proxy.
EvictableArray take_proxied(Array proxy);
/// A proxy if the parameter is stored in tiles, and otherwise `Parameter::read` or `read_for_product`.
Tensor read_table(const Parameter& parameter, bool for_product);

/// One tile of `RowTiling`, of a proxy or of an ordinary array.
Array pin_tile(const Array& table, int64_t tile);
/// Replaces each tile by `compute(tile, index)`, converted to `dtype`. The ops of `compute` are not recorded.
void map_tiles(EvictableArray& table, DType dtype, const std::function<Tensor(Tensor, int64_t)>& compute);
/// Adds a proxy or an ordinary array of the same shape.
void add_tiles(EvictableArray& sum, const Array& term);

/// A source that pins `array`, which it retains as it is now.
std::shared_ptr<Source> make_source(EvictableArray array);
/// The array of such a source, and null for any other.
const EvictableArray* find_evictable(const Source& source);

}  // namespace cairn
