// Kernels that go through a row in order: running sums, sorting and searching.
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/lanes.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/detail/scalars.h"

namespace cairn::cpu {
namespace {

/// Continues a running sum. `out` may be `values`.
template <class T, class Total>
Total accumulate(const T* values, int64_t count, Total total, T* out) {
  constexpr int64_t kChunkLength = 64;  // Converting apart leaves one addition per element in the chain.
  std::array<Total, kChunkLength> sums;
  for (int64_t first = 0; first < count; first += kChunkLength) {
    const int64_t length = std::min(kChunkLength, count - first);
    std::copy_n(values + first, length, sums.begin());
    for (int64_t i = 0; i < length; ++i) sums[i] = total += sums[i];
    for (int64_t i = 0; i < length; ++i) out[first + i] = static_cast<T>(sums[i]);
  }
  return total;
}

struct Entry {
  int64_t key, position;
  bool operator<(const Entry& other) const {
    return std::pair(key, position) < std::pair(other.key, other.position);
  }
};

constexpr int64_t kFewEntries = 24;

/// A radix sort from the highest bits in which the keys differ. It is stable, and leaves short runs unsorted.
void sort_coarsely(Entry* entries, int64_t count, Entry* buffer) {
  if (count <= kFewEntries) return;
  int64_t min_key = entries[0].key, max_key = min_key;
  for (int64_t i = 0; i < count; ++i) {
    min_key = std::min(min_key, entries[i].key);
    max_key = std::max(max_key, entries[i].key);
  }
  if (min_key == max_key) return;
  constexpr int kMaxBits = 11;
  const auto count_bits = [](uint64_t x) { return static_cast<int>(std::bit_width(x)); };
  const auto key_offset = [=](int64_t key) {
    return static_cast<uint64_t>(key) - static_cast<uint64_t>(min_key);
  };
  const int shift = std::max(count_bits(key_offset(max_key)) - std::min(kMaxBits, count_bits(count)), 0);
  const auto buckets = static_cast<int64_t>(key_offset(max_key) >> shift) + 1;
  std::array<int64_t, 1 << kMaxBits> bucket_offsets;
  std::fill_n(bucket_offsets.begin(), buckets, 0);
  for (int64_t i = 0; i < count; ++i) ++bucket_offsets[key_offset(entries[i].key) >> shift];
  for (int64_t i = 0, start = 0; i < buckets; ++i) start += std::exchange(bucket_offsets[i], start);
  for (int64_t i = 0; i < count; ++i)
    buffer[bucket_offsets[key_offset(entries[i].key) >> shift]++] = entries[i];
  std::copy_n(buffer, count, entries);
  for (int64_t i = 0, start = 0; shift > 0 && i < buckets; start = bucket_offsets[i++])
    sort_coarsely(entries + start, bucket_offsets[i] - start, buffer);
}

/// For entries in order of position.
void sort_all(Entry* entries, int64_t count, Entry* buffer) {
  sort_coarsely(entries, count, buffer);
  for (int64_t i = 1; i < count; ++i) {
    const Entry entry = entries[i];
    int64_t j = i;
    for (; j > 0 && entries[j - 1].key > entry.key; --j) entries[j] = entries[j - 1];
    entries[j] = entry;
  }
}

/// The first `count` entries of one row of `in`, in order. `entries` has a capacity of 2 * `count`.
template <class T>
void sort_row(const Elements& in, int64_t row, int64_t width, bool descending, int64_t count, Entry* entries) {
  const auto make_key = [=](T value) { return descending ? ~sort_key(value) : sort_key(value); };
  alignas(kVectorBytes) T block[kBlock];
  // Candidates collect until there are 2 * `count`. The last retained one then sets a threshold, which
  // rejects a vector of values with one comparison.
  int64_t candidate_count = 0;
  std::optional<T> threshold;
  for (int64_t first = 0; first < width; first += kBlock) {
    const int64_t length = std::min(kBlock, width - first);
    const T* values = in.read(row * width + first, length, block);
    if (count == width) {
      for (int64_t i = 0; i < length; ++i) entries[first + i] = {make_key(values[i]), first + i};
      continue;
    }
    for_vectors<T>(length, [&](int64_t start) {
      const Vec<T> x = Vec<T>::load(values + start);
      uint32_t candidate_lanes = (uint32_t{1} << std::min<int64_t>(kLanes<T>, length - start)) - 1;
      if (threshold) candidate_lanes &= ~lanes_set<T>(descending ? x <= *threshold : x >= *threshold);
      for (; candidate_lanes != 0; candidate_lanes &= candidate_lanes - 1) {
        const int64_t i = start + std::countr_zero(candidate_lanes);
        entries[candidate_count++] = {make_key(values[i]), first + i};
        if (candidate_count < 2 * count) continue;
        if (count == 1) {
          entries[0] = std::min(entries[0], entries[1]);
        } else {
          std::nth_element(entries, entries + count - 1, entries + candidate_count);
        }
        candidate_count = count;
        const int64_t last = entries[count - 1].position;
        threshold = last >= first ? values[last - first] : in.at<T>(row * width + last);
      }
    });
  }
  count == width ? sort_all(entries, count, entries + count) : std::sort(entries, entries + candidate_count);
}

}  // namespace

void CpuBackend::cumsum(const Array& x, const Array& out) {
  if (x.numel() == 0) return;
  const int64_t width = x.size(-1);
  const Elements in = Elements::by_rows(x), result(out);
  with_compute_type(x.dtype(), [&]<class T>(T) {
    const auto sum_row = [&](int64_t row, auto buffers) {
      std::conditional_t<std::is_integral_v<T>, T, double> total = 0;
      for (int64_t first = row * width; first < (row + 1) * width; first += kBlock) {
        const int64_t count = std::min(kBlock, (row + 1) * width - first);
        T* sums = result.target(first, count, buffers[0]);
        total = accumulate(in.read(first, count, buffers[0]), count, total, sums);
        result.write(first, count, sums);
      }
    };
    parallel_rows<T, 1>(x.numel() / width, std::min(width, kBlock), sum_row, 4 * width);
  });
}

void CpuBackend::argsort(const Array& x, bool descending, const Array& out) {
  if (out.numel() == 0) return;
  const int64_t width = x.size(-1);
  const int64_t count = out.size(-1);
  const Elements in = Elements::by_rows(x), result(out);
  with_compute_type(x.dtype(), [&]<class T>(T) {
    const auto order_row = [&](int64_t row, auto buffers) {
      auto* entries = reinterpret_cast<Entry*>(buffers[0]);
      sort_row<T>(in, row, width, descending, count, entries);
      for (int64_t i = 0; i < count; ++i) buffers[0][i] = entries[i].position;
      result.write(row * count, count, buffers[0]);
    };
    parallel_rows<int64_t, 1>(x.numel() / width, 4 * count, order_row, width + 32 * count);
  });
}

void CpuBackend::search_sorted(const Array& sorted, const Array& values, const Array& out) {
  if (out.numel() == 0) return;
  const int64_t width = sorted.size(-1);
  const int64_t count = values.size(-1);
  const Elements haystack = Elements::by_rows(sorted), needles = Elements::by_rows(values);
  with_compute_type(sorted.dtype(), [&]<class T>(T) {
    const auto search_row = [&](int64_t row, auto buffers) {
      const T* bounds = haystack.read(row * width, width, buffers[0]);
      const T* queries = needles.read(row * count, count, buffers[1]);
      int64_t* const positions = out.data<int64_t>() + row * count;
      // All searches halve their ranges together, with no branch, so that none waits for its last comparison.
      std::fill_n(positions, count, 0);
      for (int64_t remaining = width; remaining > 0; remaining /= 2) {
        const int64_t step = remaining - remaining / 2;
        for (int64_t i = 0; i < count; ++i)
          positions[i] += step * static_cast<int64_t>(bounds[positions[i] + step - 1] <= queries[i]);
      }
      for (int64_t i = 0; i < count; ++i) positions[i] = std::isnan(queries[i]) ? width : positions[i];
    };
    parallel_rows<T, 2>(out.numel() / count, std::max(width, count), search_row, 16 * count);
  });
}

}  // namespace cairn::cpu
