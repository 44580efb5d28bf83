// Sorting, searching, gathering and scattering.
#pragma once

#include "cairn/tensor/gpu/geometry.h"
#include "cairn/tensor/gpu/launch.h"
#include "cairn/tensor/gpu/number.h"

namespace cairn::gpu {

/// The range of an index, and where to report one outside it.
struct Bounds {
  CAIRN_PORTABLE bool check_index(int64_t index) const {
    if (0 <= index && index < limit) return true;
#ifdef __CUDA_ARCH__
    // The record is in host memory, which is slow to reach: look before trying to claim it.
    volatile int& state = fault->state;
    if (state != Fault::clear || atomicCAS(&fault->state, Fault::clear, Fault::claimed) != Fault::clear)
      return false;
    fault->index = index;
    fault->site = site;
    __threadfence_system();
    state = Fault::written;
#else
    if (fault->state == Fault::clear) *fault = {Fault::written, index, site};
#endif
    return false;
  }

  int64_t limit = 0;
  Fault* fault = nullptr;
  FaultSite site{};
};

/// How many of the first `count` positions satisfy `before`, which holds for a prefix of them.
template <class F>
CAIRN_PORTABLE int64_t prefix_length(int64_t count, F before) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = low + (count - low) / 2;
    if (before(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

CAIRN_PORTABLE int64_t read_sort_key(Run run) {
  return run.type >= DType::f16 ? sort_key(read<double>(run)) : read<int64_t>(run);
}

/// An element being sorted. Its position breaks ties, so no two are equal and every sort is stable.
struct alignas(16) Entry {
  CAIRN_PORTABLE static Entry create(Run row, int64_t position, bool descending) {
    const int64_t key = read_sort_key(row + position);
    return {descending ? ~key : key, position};
  }
  constexpr bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }

  int64_t key, position;
};

/// Finds a row's first few entries one after another, with no workspace.
struct Select {
  static constexpr int64_t kMaxCount = 8;

  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t row) const {
    const std::array<Run, 2> runs = rows[row];
    const auto earlier = [](Entry a, Entry b) { return b < a ? b : a; };
    Entry last{INT64_MIN, -1};
    for (int64_t rank = 0; rank < count; ++rank) {
      last = block.reduce(earlier, [&](int thread) {
        Entry best{INT64_MAX, INT64_MAX};
        for (int64_t i = thread; i < rows.width; i += threads) {
          const Entry entry = Entry::create(runs[0], i, descending);
          if (last < entry) best = earlier(best, entry);
        }
        return best;
      });
      block.once([&] { runs[1].at<int64_t>(rank) = last.position; });
    }
  }

  int64_t tasks = 0;
  int threads = 0;
  int64_t count = 0;
  bool descending = false;
  Rows<2> rows;  ///< x and the positions.
};

/// Rows of `width` elements, cut into spans that are each sorted. Only the first `retained_count` entries of a
/// span can be among the row's first, so only they are stored.
struct Spans {
  static constexpr Spans create(int64_t width, int64_t length, int64_t requested_count) {
    return {width, length, min_i64(length, requested_count), ceil_div(width, length)};
  }
  constexpr int64_t size(int64_t span) const {
    return max_i64(min_i64(retained_count, width - span * length), 0);
  }
  constexpr Entry* at(int64_t row, int64_t span) const {
    return entries + (row * per_row + span) * retained_count;
  }

  int64_t width = 0, length = 0, retained_count = 0, per_row = 0;
  Entry* entries = nullptr;
};

/// A block sorts a span of as many elements as it has threads: each counts the entries before its own.
struct SortSpans {
  static constexpr int kMaxLength = 128;

  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t task) const {
    const int64_t row = task / out.per_row, span = task % out.per_row;
    const int64_t size = min_i64(out.length, out.width - span * out.length);
    const Run x = rows[row][0];
    Entry* const entries = block.template shared<Entry, kMaxLength>();
    block.each([&](int thread) {
      if (thread < size) entries[thread] = Entry::create(x, span * out.length + thread, descending);
    });
    block.each([&](int thread) {
      if (thread >= size) return;
      const Entry local = entries[thread];
      int rank = 0;
      for (int i = 0; i < size; ++i) rank += entries[i] < local ? 1 : 0;
      if (rank < out.retained_count) out.at(row, span)[rank] = local;
    });
  }

  int64_t tasks = 0;
  int threads = 0;
  bool descending = false;
  Spans out;
  Rows<1> rows;
};

/// Merges pairs of spans: a thread finds its entry's rank by searching the other span.
struct MergeSpans {
  CAIRN_PORTABLE void operator()(int64_t task) const {
    const Divisor::Result slot = retained_count.divide(task), division = per_row.divide(slot.quotient);
    const int64_t row = division.quotient, span = division.remainder;
    if (slot.remainder >= in.size(span)) return;
    const Entry local = in.entries[task];
    const int64_t rank = slot.remainder + prefix_length(in.size(span ^ 1), [&](int64_t i) {
                           return in.at(row, span ^ 1)[i] < local;
                         });
    if (rank < out.retained_count) out.at(row, span / 2)[rank] = local;
  }

  int64_t tasks = 0;
  Spans in, out;
  Divisor retained_count, per_row;  ///< Those of `in`.
};

struct SearchSorted {
  CAIRN_PORTABLE void operator()(int64_t task) const {
    const Divisor::Result division = values_per_row.divide(task);
    const std::array<Run, 3> runs = rows[division.quotient];
    const int64_t key = read_sort_key(runs[1] + division.remainder);
    runs[2].at<int64_t>(division.remainder) =
        prefix_length(sorted_per_row, [&](int64_t i) { return read_sort_key(runs[0] + i) <= key; });
  }

  int64_t tasks = 0;
  int64_t sorted_per_row = 0;
  Divisor values_per_row;
  Rows<3> rows;  ///< The sorted elements, the values and the result.
};

/// An index out of range gives 0.
template <class T>
struct Gather {
  CAIRN_PORTABLE void operator()(int64_t task) const {
    const auto item = packs[task];
    const Run x = item.runs[0], indices = item.runs[1];
    const auto selected = [&](int j, int64_t index) {
      return Run{(x + j).data + index * axis_stride, x.step, x.type};
    };
    if (indices.step == 0) {  // Part of a whole row, as in an embedding.
      const int64_t index = indices.at<int64_t>(0);
      return store(item.runs[2], item.count,
                   load<T>(bounds.check_index(index) ? selected(0, index) : Run{}, item.count));
    }
    for (int j = 0; j < item.count; ++j) {
      const int64_t index = indices.at<int64_t>(j);
      write(item.runs[2] + j, bounds.check_index(index) ? read<T>(selected(j, index)) : T{0});
    }
  }

  int64_t tasks = 0;
  int64_t axis_stride = 0;  ///< The stride of x's indexed axis, in bytes.
  Bounds bounds;
  Packs<T, 3> packs;  ///< x at index 0, the indices and the result.
};

/// With the indices sorted, the thread at the start of each run of equal ones adds all their values, in
/// their original order. No two threads write the same element, and the sums are the CPU's, bit for bit.
template <class T>
struct ScatterAdd {
  static constexpr int kInFlight = 4;  ///< A common token makes a long run, whose loads must overlap.

  CAIRN_PORTABLE void operator()(int64_t task) const {
    const Divisor::Result division = packs_per_entry.divide(task);
    const auto item = packs[division.remainder];
    const Entry* entries = reinterpret_cast<const Entry*>(item.runs[2].data) + division.quotient;
    const int64_t index = entries[0].key;
    if ((division.quotient > 0 && entries[-1].key == index) || !bounds.check_index(index)) return;
    int64_t reach = 1;
    while (reach < length - division.quotient && entries[reach].key == index) reach *= 2;
    const int64_t count = prefix_length(min_i64(reach, length - division.quotient),
                                        [&](int64_t i) { return entries[i].key == index; });

    const Run values = item.runs[0];
    const Run out{item.runs[1].data + index * out_stride, item.runs[1].step, item.runs[1].type};
    Pack<T> sum = load<T>(out, item.count);
    for (int64_t first = 0; first < count; first += kInFlight) {
      std::array<Loading<T>, kInFlight> loads;
      CAIRN_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t position = entries[min_i64(first + i, count - 1)].position;
        loads[i] = Loading<T>({values.data + position * value_stride, values.step, kType<T>}, item.count);
      }
      CAIRN_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Pack<T> x = loads[i].finish();
        if (first + i < count) for_lanes<T>([&](int j) { sum[j] = (Number<T>(sum[j]) + x[j]).v; });
      }
    }
    store(out, item.count, sum);
  }

  int64_t tasks = 0;
  int64_t length = 0;                        ///< Of the indices, along the indexed axis.
  int64_t value_stride = 0, out_stride = 0;  ///< That axis's strides, in bytes.
  Bounds bounds;
  Divisor packs_per_entry;
  Packs<T, 3> packs;  ///< Without that axis: the values, the result, and the entries, which a row shares.
};

}  // namespace cairn::gpu
