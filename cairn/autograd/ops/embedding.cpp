// The embedding of a table that is stored in tiles. It reads and updates only the tiles that the indices name.
#include <numeric>

#include "cairn/autograd/detail/tiled.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/indexing.h"
#include "cairn/autograd/parameter.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

constexpr std::string_view kName = "embedding";

/// Row indices on `device`, repeated over `width` columns.
Array make_row_index(std::span<const int64_t> rows, int64_t width, Device device) {
  return Array::from_host(rows.data(), {std::ssize(rows), 1}, DType::i64, device)
      .expanded({std::ssize(rows), width});
}

std::vector<int64_t> read_rows(const Array& indices, const Shape& table) {
  std::vector<int64_t> rows(indices.numel());
  indices.to_host(rows.data());
  for (const int64_t row : rows)
    check(0 <= row && row < table[0], "{}: index {} is out of range for axis 0 of shape {}", kName, row, table);
  return rows;
}

/// Groups `rows` by tile, in their order. For each group it calls `visit(tile, first, index)`, where `first`
/// counts the rows of earlier groups and `index` is relative to the tile. `positions` are those of the grouped
/// rows in `rows`.
void for_each_tile(const std::vector<int64_t>& rows, const std::vector<int64_t>& positions,
                   const ArrayType& table, const auto& visit) {
  const RowTiling tiling(table.shape, table.device);
  for (size_t first = 0; first < positions.size();) {
    const int64_t tile = tiling.find_tile(rows[positions[first]]);
    std::vector<int64_t> local_rows;
    for (size_t i = first; i < positions.size() && tiling.find_tile(rows[positions[i]]) == tile; ++i)
      local_rows.push_back(rows[positions[i]] - tiling.get_first_row(tile));
    visit(tile, static_cast<int64_t>(first), make_row_index(local_rows, table.shape[1], table.device));
    first += local_rows.size();
  }
}

std::vector<int64_t> sort_positions(const std::vector<int64_t>& rows) {
  std::vector<int64_t> positions(rows.size());
  std::iota(positions.begin(), positions.end(), 0);
  std::stable_sort(positions.begin(), positions.end(), [&](int64_t a, int64_t b) { return rows[a] < rows[b]; });
  return positions;
}

Array select_rows(const Array& x, const std::vector<int64_t>& rows) {
  Array selected = Array::empty({std::ssize(rows), x.size(1)}, x.dtype(), x.device());
  backend(x.device()).gather(kName, x, 0, make_row_index(rows, x.size(1), x.device()), selected);
  return selected;
}

/// Inputs: the table's proxy [V, D], and i64 indices [N].
class TiledEmbedding final : public Op {
 public:
  explicit TiledEmbedding(uint64_t trace_key) : trace_key_(trace_key) {}
  std::string_view name() const override { return kName; }
  int64_t flops(std::span<const Array> inputs) const override { return inputs[1].numel() * inputs[0].size(1); }

  Arrays forward(std::span<Array> inputs) const override {
    const EvictableArray& table = *find_proxied(inputs[0]);
    const ArrayType& type = table.type();
    const std::vector<int64_t> rows = read_rows(inputs[1], type.shape);
    const int64_t width = type.shape[1];
    const Array out = Array::empty({std::ssize(rows), width}, type.dtype, type.device);
    if (const ElementReader& reader = table.get_reader(); reader && type.device == Device{}) {
      for (int64_t i = 0; i < std::ssize(rows); ++i)
        reader(rows[i] * width, width, out.sliced(0, i, 1).bytes());
      return {out};
    }
    const std::vector<int64_t> positions = sort_positions(rows);
    for_each_tile(rows, positions, type, [&](int64_t tile, int64_t first, const Array& index) {
      backend(type.device).gather(kName, table.pin_tile(tile), 0, index, out.sliced(0, first, index.size(0)));
    });
    return {select_rows(out, sort_positions(positions))};  // Sorting a permutation inverts it.
  }

  void save(Saver& saver) const override { saver.input(1); }

  Tensors backward(Backward& context) const override {
    const ArrayType type{context.shape(0), context.grad_dtype(0), context.grad().device(),
                         MemoryCategory::gradients};
    Tensor sum = context.recording() ? context.take_sum(0) : context.take_tiled_sum(0);
    if (context.recording() || (sum.defined() && find_proxied(sum.array()) == nullptr)) {
      if (!sum.defined()) sum = zeros(type.shape, {type.dtype, type.device});
      return {index_add(std::move(sum), 0, context.input(1), context.grad().to(type.dtype)), {}};
    }
    EvictableArray table =
        sum.defined() ? take_proxied(std::move(sum).take_array()) : EvictableArray::make_zeros(type);
    table.follow(trace_key_, kPartialGradientRole);
    const std::vector<int64_t> rows = read_rows(context.input(1).array(), type.shape),
                               positions = sort_positions(rows);
    const Array terms = select_rows(context.grad().array(), positions);
    for_each_tile(rows, positions, type, [&](int64_t tile, int64_t first, const Array& index) {
      backend(type.device)
          .scatter_add(kName, terms.sliced(0, first, index.size(0)), 0, index, table.pin_writable_tile(tile));
    });
    return {Tensor(make_proxy(std::move(table))), {}};
  }

 private:
  uint64_t trace_key_;
};

}  // namespace

Tensor embedding(const Tensor& indices, const Parameter& weight) {
  const bool is_valid =
      weight.shape().size() == 2 && (indices.dtype() == DType::i64 || indices.dtype() == DType::i32);
  const Tensor table =
      is_valid && indices.numel() > 0 ? read_table(weight, /*for_product=*/false) : weight.read();
  const EvictableArray* proxied = find_proxied(table.array());
  if (proxied == nullptr) return embedding(indices, table);
  return call(TiledEmbedding(proxied->get_trace_key()), table, indices.flatten().to(DType::i64))
      .reshape(indices.shape().inserted(indices.dim(), table.size(1)));
}

}  // namespace cairn
