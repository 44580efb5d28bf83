// Reductions. Each launch reduces chunks of a fixed length, and another launch reduces the chunks' results.
#pragma once

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/gpu/map_kernels.h"

namespace cairn::gpu {

/// How `Block::reduce` adds.
struct Sum {
  template <class T>
  constexpr T operator()(T a, T b) const {
    return a + b;
  }
  template <class T, size_t N>
  constexpr std::array<T, N> operator()(std::array<T, N> a, const std::array<T, N>& b) const {
    for (size_t i = 0; i < N; ++i) a[i] += b[i];
    return a;
  }
};

template <class T>
struct Reducer {
  CAIRN_PORTABLE T identity() const {
    using Limits = std::numeric_limits<T>;
    if (kind == Reduction::max) return Limits::has_infinity ? -Limits::infinity() : Limits::min();
    if (kind == Reduction::min) return Limits::has_infinity ? Limits::infinity() : Limits::max();
    return 0;
  }
  /// Merges two results.
  CAIRN_PORTABLE T operator()(Number<T> a, Number<T> b) const {
    if (kind == Reduction::max) return formula::Maximum::value(a, b).v;
    if (kind == Reduction::min) return formula::Minimum::value(a, b).v;
    return (a + b).v;
  }
  CAIRN_PORTABLE Pack<T> merge(Pack<T> a, const Pack<T>& b) const {
    if (kind == Reduction::max || kind == Reduction::min) {
      for_lanes<T>([&](int j) { a[j] = (*this)(a[j], b[j]); });
    } else {  // Apart, so that a sum does not test the kind in every lane.
      for_lanes<T>([&](int j) { a[j] = (Number<T>(a[j]) + b[j]).v; });
    }
    return a;
  }
  CAIRN_PORTABLE void add(Pack<T>& totals, const Loading<T>& loading) const {
    Pack<T> x = loading.finish(identity());
    if (kind == Reduction::sum_of_squares) for_lanes<T>([&](int j) { x[j] = (Number<T>(x[j]) * x[j]).v; });
    totals = merge(totals, x);
  }
  CAIRN_PORTABLE T fold(const Pack<T>& totals) const {
    T total = identity();
    for_lanes<T>([&](int j) { total = (*this)(total, totals[j]); });
    return total;
  }

  Reduction kind = Reduction::sum;
};

/// The packs that one block reduces.
inline constexpr int64_t kChunkPacks = 8 * kBlockThreads;

/// For a reduced axis that is innermost in memory: a block takes a chunk of one result's elements.
template <class T>
struct ReduceAlong {
  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t task) const {
    const Divisor::Result division = chunks.divide(task);
    const std::array<Run, 2> runs = retained[division.quotient];
    const int64_t shift = runs[0].data - retained.first[0].data;
    const int64_t end = min_i64((division.remainder + 1) * kChunkPacks, reduced.size());
    const T total = block.reduce(reducer, [&](int thread) {
      Pack<T> totals = filled(reducer.identity());
      for (int64_t i = division.remainder * kChunkPacks + thread; i < end; i += threads) {
        auto item = reduced[i];
        item.runs[0].data += shift;
        reducer.add(totals, {item.runs[0], item.count});
      }
      return reducer.fold(totals);
    });
    block.once([&] { write(Run{runs[1].data + division.remainder * chunk_bytes, 0, runs[1].type}, total); });
  }

  int64_t tasks = 0;
  int threads = 0;
  Reducer<T> reducer;
  Divisor chunks;
  int64_t chunk_bytes = 0;  ///< From one chunk's results to the next's.
  Rows<2> retained;         ///< x and the results, with a row for each result.
  Packs<T, 1> reduced;      ///< The first result's elements.
};

/// Calls `finish(start(row, count))` for a range of rows, in order. If they are `is_aligned`, as
/// `has_aligned_packs` tells, it starts several rows before it finishes any, so that a thread does not wait for
/// memory once per row.
template <class T, int InFlight, class Start, class Finish>
CAIRN_PORTABLE void for_rows_in_flight(int64_t row, int64_t end, bool is_aligned, int count, Start start,
                                       Finish finish) {
  if constexpr (std::is_same_v<T, float>) {
    for (; is_aligned && row + InFlight <= end; row += InFlight) {
      std::array<decltype(start(row, count)), InFlight> started;
      CAIRN_UNROLL
      for (int i = 0; i < InFlight; ++i) started[i] = start(row + i, AlignedPack{});
      CAIRN_UNROLL
      for (int i = 0; i < InFlight; ++i) finish(started[i]);
    }
  }
  for (; row < end; ++row) finish(start(row, count));
}

/// For a retained axis that is innermost: a thread takes a chunk of the elements of a pack of results.
template <class T>
struct ReduceAcross {
  static constexpr int64_t kChunk = 32;

  CAIRN_PORTABLE void operator()(int64_t task) const {
    const Divisor::Result division = packs_per_chunk.divide(task);
    auto item = retained[division.remainder];
    const int64_t shift = item.runs[0].data - retained.rows.first[0].data;
    Pack<T> totals = filled(reducer.identity());
    const auto start = [&](int64_t i, auto count) {
      return Loading<T>({reduced.at(i, count)[0].data + shift, item.runs[0].step, item.runs[0].type}, count);
    };
    for_rows_in_flight<T, 4>(division.quotient * kChunk,
                             min_i64((division.quotient + 1) * kChunk, reduced.count), is_aligned, item.count,
                             start, [&](const Loading<T>& term) { reducer.add(totals, term); });
    item.runs[1].data += division.quotient * chunk_bytes;
    store(item.runs[1], item.count, totals);
  }

  int64_t tasks = 0;
  Reducer<T> reducer;
  bool is_aligned = false;
  Divisor packs_per_chunk;
  int64_t chunk_bytes = 0;
  Packs<T, 2> retained;  ///< x and the results.
  Rows<1> reduced;       ///< A row for each of the first result's elements.
};

/// The same when all is in the cache, as chunks' results are, and only latency counts: a block takes a pack of
/// results.
template <class T>
struct ReduceCached {
  static constexpr int64_t kMaxRows = 8 * kBlockThreads, kMaxElements = int64_t{1} << 22;

  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t task) const {
    const auto item = retained[task];
    const int64_t shift = item.runs[0].data - retained.rows.first[0].data;
    const auto merge = [&](Pack<T> a, const Pack<T>& b) { return reducer.merge(a, b); };
    const Pack<T> totals = block.reduce(merge, [&](int thread) {
      Pack<T> local = filled(reducer.identity());
      for (int64_t i = thread; i < reduced.count; i += threads)
        reducer.add(local, {Run{reduced[i][0].data + shift, item.runs[0].step, item.runs[0].type}, item.count});
      return local;
    });
    block.once([&] { store(item.runs[1], item.count, totals); });
  }

  int64_t tasks = 0;
  int threads = 0;
  Reducer<T> reducer;
  Packs<T, 2> retained;
  Rows<1> reduced;
};

/// The sum of the squares of each chunk of many tensors.
template <class T>
struct SumSquares {
  struct Slot {
    Run x;
    int64_t size = 0;
  };
  static constexpr int64_t kChunk = kChunkPacks * kLanes<T>;

  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t task) const {
    const auto location = slots.find(task);
    const Run x = location.slot.x + location.task * kChunk;
    const RowPartition<T> partition(min_i64(kChunk, location.slot.size - location.task * kChunk), threads, 0,
                                    x);
    const Reducer<T> reducer{Reduction::sum_of_squares};
    double total = block.reduce(reducer, [&](int thread) {
      Pack<T> totals{};
      partition(thread, [&](int64_t i, auto count) { reducer.add(totals, {x + i, count}); });
      return reducer.fold(totals);
    });
    // Only such a chunk is summed again in f64, which is slow on most GPUs. All threads have the same total.
    if (std::is_same_v<T, float> && !is_accurate_f32_sum_of_squares(total)) {
      total = block.reduce(Sum{}, [&](int thread) {
        double sum = 0;
        partition(thread, [&](int64_t i, auto count) {
          const Pack<T> values = load<T>(x + i, count);
          for_lanes<T>([&](int j) { sum += static_cast<double>(values[j]) * values[j]; });
        });
        return sum;
      });
    }
    block.once([&] { sums[task] = total; });
  }

  int64_t tasks = 0;
  int threads = kBlockThreads;
  double* sums = nullptr;
  Slots<Slot, 96> slots;
};

/// A block sums one segment of `terms`, in an order that depends only on the segment's length.
struct SumSegments {
  struct Segment {
    int64_t first = 0, count = 0;
  };
  static constexpr int kCapacity = 192;

  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t task) const {
    const Segment segment = segments[task];
    const double total = block.reduce(Sum{}, [&](int thread) {
      double sum = 0;
      for (int64_t i = thread; i < segment.count; i += threads) sum += terms[segment.first + i];
      return sum;
    });
    block.once([&] { sums[task] = total; });
  }

  int64_t tasks = 0;
  int threads = kBlockThreads;
  const double* terms = nullptr;
  double* sums = nullptr;
  std::array<Segment, kCapacity> segments{};
};

/// A block takes a row, and each thread a segment of it. A result is the sum of earlier segments plus a
/// running sum from zero, so that adding 0 repeats a result and adding a positive number never lowers it.
template <class T>
struct Cumsum {
  using Total = Number<std::conditional_t<std::is_integral_v<T>, T, double>>;

  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t row) const {
    const std::array<Run, 2> runs = rows[row];
    const int64_t segment_length = ceil_div(count_packs<T>(rows.width), threads);
    const auto scan = [&](int thread, Total before, bool keep) {
      Total sum = 0;
      for (int64_t i = thread * segment_length, end = min_i64(i + segment_length, count_packs<T>(rows.width));
           i < end; ++i) {
        const PackRange range = get_pack_range<T>(i, rows.width);
        Pack<T> x = load<T>(runs[0] + range.first, range.count);
        for_lanes<T>([&](int j) {
          sum = sum + x[j];
          x[j] = static_cast<T>((before + sum).v);
        });
        if (keep) store(runs[1] + range.first, range.count, x);
      }
      return sum;
    };
    Total* const sums = block.template shared<Total, kMaxThreads>();
    block.each([&](int thread) { sums[thread] = scan(thread, 0, false); });
    block.once([&] {
      Total before = 0;
      for (int i = 0; i < threads; ++i) {
        const Total local = std::exchange(sums[i], before);
        before = before + local;
      }
    });
    block.each([&](int thread) { scan(thread, sums[thread], true); });
  }

  int64_t tasks = 0;
  int threads = 0;
  Rows<2> rows;  ///< x and the result.
};

}  // namespace cairn::gpu
