// The tiled path of attention. A tile is a few queries of a few heads against all the keys that they see: two
// matrix products around one row kernel. It holds a few scores for each element of q, so memory is O(T).
// Tiles run in a fixed order, which makes the sums over them deterministic.
#include "cairn/tensor/detail/map_into.h"
#include "cairn/tensor/gpu/document_ends.h"
#include "cairn/tensor/gpu/launcher.h"

namespace cairn::gpu {
namespace {

struct Range {
  int64_t first, count;
};

/// The ranges of at most `step` that cover [0, total).
std::vector<Range> ranges(int64_t total, int64_t step) {
  std::vector<Range> result;
  for (int64_t first = 0; first < total; first += step) result.push_back({first, min_i64(step, total - first)});
  return result;
}

/// Whole sequences of the batch, or some key heads of one.
struct Heads {
  Range batch, kv;
};

class Tiles {
 public:
  Tiles(GpuBackend* backend, const AttentionSpec& spec, const AttentionInputs& in)
      : backend_(*backend),
        spec_(spec),
        in_(in),
        band_(spec.make_band(in.q.size(2), in.k.size(2))),
        document_ends_(upload_document_ends(spec, in.q.device())),
        wide_(compute_dtype(in.q.dtype())),
        group_(in.q.size(1) / in.k.size(1)) {
    constexpr int64_t kMinScores = 1 << 17, kMaxScores = 1 << 26, kMaxQueries = 256;
    const int64_t scores = std::clamp(3 * in.q.numel(), kMinScores, kMaxScores);
    const int64_t rows = max_i64(scores / (group_ * in.k.size(2)), 1);
    queries_ = std::min({rows, kMaxQueries, in.q.size(2)});
    heads_ = rows / queries_;
  }

  void forward(const AttentionOutputs& out) const {
    for (const Heads& heads : all_heads()) {
      const Array k = matrices(heads, kv_part(in_.k, heads)), v = matrices(heads, kv_part(in_.v, heads));
      for (const Range& queries : ranges(in_.q.size(2), queries_)) {
        const Range keys = find_keys(heads, queries);
        const Array q = matrices(heads, query_part(in_.q, heads, queries));
        const Array scores = product(q, slice_keys(k, keys).transposed(1, 2));
        const Array weights = narrow_like(scores);
        compute_weights(heads, queries, keys, out.lse, scores, weights, {}, {});
        assign(query_part(out.out, heads, queries), product(weights, slice_keys(v, keys)));
      }
    }
  }

  void backward(const Array& grad, const AttentionGradients& results) const {
    for (const Heads& heads : all_heads()) {
      const Array k = matrices(heads, kv_part(in_.k, heads)), v = matrices(heads, kv_part(in_.v, heads));
      const Array dk = zeros(k.shape()), dv = zeros(v.shape());
      for (const Range& queries : ranges(in_.q.size(2), queries_)) {
        const Range keys = find_keys(heads, queries);
        const Array q = matrices(heads, query_part(in_.q, heads, queries));
        const Array g = matrices(heads, query_part(grad, heads, queries));
        const Array scores = product(q, slice_keys(k, keys).transposed(1, 2));
        const Array slopes = product(g, slice_keys(v, keys).transposed(1, 2));
        const Array weights = narrow_like(scores);
        const Array scaled = results.bias.defined() ? empty(slopes.shape(), q.dtype()) : narrow_like(slopes);
        compute_weights(heads, queries, keys, {}, scores, weights, slopes, scaled);
        assign(query_part(results.q, heads, queries), product(scaled, slice_keys(k, keys)));
        add(slice_keys(dk, keys), product(scaled.transposed(1, 2), q));
        add(slice_keys(dv, keys), product(weights.transposed(1, 2), g));
        if (!results.bias.defined()) continue;
        const Array total = score_part(results.bias, heads, queries, keys);
        const Array sums = empty(total.shape(), wide_);
        backend_.reduce(Reduction::sum, slopes.reshaped(score_shape(heads, queries, keys)), sums);
        add(total, sums);
      }
      assign(kv_part(results.k, heads), dk);
      assign(kv_part(results.v, heads), dv);
    }
  }

 private:
  std::vector<Heads> all_heads() const {
    std::vector<Heads> result;
    for (const Range& batch : ranges(in_.k.size(0), max_i64(heads_ / in_.k.size(1), 1))) {
      for (const Range& kv : ranges(in_.k.size(1), heads_)) result.push_back({batch, kv});
    }
    return result;
  }

  /// Those that any of the queries sees. Rounded outwards, so that rows are aligned and the products come in
  /// few shapes. Never empty.
  Range find_keys(const Heads& heads, Range queries) const {
    constexpr int64_t kMultiple = 64;
    int64_t first = band_.key_count - 1, end = 1;
    for (int64_t i = heads.batch.first; i < heads.batch.first + heads.batch.count; ++i) {
      first = min_i64(first, band_.find_keys(i, queries.first).begin);
      end = max_i64(end, band_.find_keys(i, queries.first + queries.count - 1).end);
    }
    first = first / kMultiple * kMultiple;
    return {first, min_i64(round_up(max_i64(end, first + 1), kMultiple), band_.key_count) - first};
  }

  static Array slice_keys(const Array& matrices, Range keys) {
    return matrices.sliced(1, keys.first, keys.count);
  }
  static Array kv_part(const Array& x, const Heads& heads) {
    return x.sliced(0, heads.batch.first, heads.batch.count).sliced(1, heads.kv.first, heads.kv.count);
  }
  /// Axes of size 1 stay as they are, since they broadcast.
  Array query_part(Array x, const Heads& heads, Range queries) const {
    int axis = 0;
    for (const Range range : {heads.batch, Range{heads.kv.first * group_, heads.kv.count * group_}, queries}) {
      if (x.size(axis) > 1) x = x.sliced(axis, range.first, range.count);
      ++axis;
    }
    return x;
  }
  Array score_part(const Array& x, const Heads& heads, Range queries, Range keys) const {
    const Array part = query_part(x, heads, queries);
    return x.size(3) > 1 ? part.sliced(3, keys.first, keys.count) : part;
  }
  Shape score_shape(const Heads& heads, Range queries, Range keys) const {
    return {heads.batch.count, heads.kv.count * group_, queries.count, keys.count};
  }

  /// One contiguous matrix per key head. The queries of a group's heads follow one another.
  Array matrices(const Heads& heads, const Array& part) const {
    const Shape shape{heads.batch.count * heads.kv.count, part.size(1) / heads.kv.count * part.size(2),
                      part.size(3)};
    const bool ready = part.layout().is_contiguous() && part.dtype() == in_.q.dtype();
    return (ready ? part : part.copy(in_.q.dtype(), MemoryCategory::workspace)).reshaped(shape);
  }

  Array empty(const Shape& shape, DType dtype) const { return Array::workspace(shape, dtype, in_.q.device()); }
  Array zeros(const Shape& shape) const {
    Array result = empty(shape, wide_);
    fill(result, 0);
    return result;
  }
  /// A buffer for a tile in the dtype that products take: the tile itself, if it has that dtype.
  Array narrow_like(const Array& tile) const {
    return wide_ == in_.q.dtype() ? tile : empty(tile.shape(), in_.q.dtype());
  }
  Array product(const Array& a, const Array& b) const {
    const Shape shape = a.shape().with(2, b.size(2));
    if (a.numel() == 0 || b.numel() == 0) return zeros(shape);
    Array result = empty(shape, wide_);
    backend_.gemm(a, b, {}, false, result);
    return result;
  }
  void assign(const Array& to, const Array& matrices) const {
    backend_.copy(matrices.reshaped(to.shape()), to);
  }
  static void add(const Array& total, const Array& term) { map_into<formula::Add>(total, {&total, &term}); }

  void compute_weights(const Heads& heads, Range queries, Range keys, const Array& lse, const Array& scores,
                       const Array& weights, const Array& slopes, const Array& scaled) const {
    const Shape shape = score_shape(heads, queries, keys);
    const auto tile = [&](const Array& x) { return x.defined() ? x.reshaped(shape) : x; };
    const auto option = [&](const Array& x) {
      return x.defined() ? score_part(x, heads, queries, keys).expanded(shape) : x;
    };
    const Launcher launcher(&backend_);
    AttentionBand device_band = band_;
    device_band.document_ends = launcher.pointer<int64_t>(document_ends_);
    with_float_type(wide_, [&]<class T>(T) {
      launcher.per_row(AttentionWeights<T>{
          .scale = static_cast<T>(spec_.scale),
          .dropout = static_cast<T>(spec_.dropout),
          .key = spec_.key,
          .head_partition = spec_.heads,
          .band = device_band,
          .heads = Divisor(in_.q.size(1)),
          .first_head = heads.batch.first * in_.q.size(1) + heads.kv.first * group_,
          .first_query = queries.first,
          .first_key = keys.first,
          .tile_queries = Divisor(queries.count),
          .lse = launcher.pointer<T>(lse),
          .rows = launcher.rows(shape, Row::last_axis, tile(scores), option(in_.mask), option(in_.bias),
                                tile(weights), tile(slopes), tile(scaled))});
    });
  }

  GpuBackend& backend_;
  const AttentionSpec& spec_;
  const AttentionInputs& in_;
  AttentionBand band_;
  Array document_ends_;
  DType wide_;
  int64_t group_;
  int64_t queries_, heads_;  ///< The maximum counts of queries and key heads in a tile.
};

bool has_scores(const AttentionInputs& in) { return in.q.shape().with(3, in.k.size(2)).product() > 0; }

}  // namespace

void GpuBackend::attention(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out) {
  if (has_scores(in)) return Tiles(this, spec, in).forward(out);
  fill(out.out, 0);
  fill(out.lse, kInfinity<double>);
}

void GpuBackend::attention_backward(const AttentionSpec& spec, const AttentionInputs& in,
                                    const AttentionOutputs& /*out*/, const Array& grad,
                                    const AttentionGradients& gradients) {
  if (has_scores(in)) return Tiles(this, spec, in).backward(grad, gradients);
  for (const Array& gradient : {gradients.q, gradients.k, gradients.v}) fill(gradient, 0);
}

}  // namespace cairn::gpu
