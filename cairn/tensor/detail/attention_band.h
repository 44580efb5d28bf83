// The keys that each query attends to, excluding any explicit mask. All back ends use this definition to skip
// tiles. This header must compile under nvcc.
#pragma once

#include <cstdint>

namespace cairn {

/// The half-open interval [begin, end), with `begin <= end`.
struct IndexRange {
  constexpr int64_t size() const { return end - begin; }
  constexpr int64_t clamp(int64_t index) const { return index < begin ? begin : (index > end ? end : index); }
  constexpr IndexRange intersect(IndexRange other) const { return {clamp(other.begin), clamp(other.end)}; }

  int64_t begin = 0, end = 0;
};

/// Query i attends to key j if `min_offset <= j - i <= max_offset` and both are in one document. Neither end of
/// a returned range decreases as the index grows, so a tile's first and last rows bound all of its rows.
struct AttentionBand {
  constexpr IndexRange find_keys(int64_t batch_index, int64_t query) const {
    return find_document(batch_index, query, key_count).intersect({query + min_offset, query + max_offset + 1});
  }
  constexpr IndexRange find_queries(int64_t batch_index, int64_t key) const {
    return find_document(batch_index, key, query_count).intersect({key - max_offset, key - min_offset + 1});
  }
  /// The document that contains token `index` of a sequence of `length` tokens.
  constexpr IndexRange find_document(int64_t batch_index, int64_t index, int64_t length) const {
    if (document_count == 0) return {0, length};
    const int64_t first = batch_index * length;
    int64_t low = 0;
    for (int64_t high = document_count - 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (first + index < document_ends[middle]) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return {(low == 0 ? 0 : document_ends[low - 1]) - first, document_ends[low] - first};
  }

  int64_t query_count = 0, key_count = 0;
  int64_t min_offset = 0, max_offset = 0;
  /// The exclusive end of each document in the flattened batch. If null, each sequence is one document.
  const int64_t* document_ends = nullptr;
  int64_t document_count = 0;
};

}  // namespace cairn
