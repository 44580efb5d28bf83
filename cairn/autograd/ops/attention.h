#pragma once

#include "cairn/autograd/tensor.h"

namespace cairn {

struct AttentionOptions {
  /// Bool, broadcasting to [B, H, Tq, Tk]; false hides a key from a query. A padding mask is [B, 1, 1, Tk].
  Tensor mask{};
  /// Floating, broadcasting likewise; added to the scaled scores. It may require a gradient.
  Tensor bias{};
  bool causal = false;  ///< Query i sees keys 0 to i + query_offset.
  /// The index of the key at the first query's position: with a key/value cache, the number of cached keys.
  /// `causal` and `window` require it if Tq and Tk differ.
  std::optional<int64_t> query_offset{};
  double dropout = 0;
  Generator* generator = nullptr;
  std::optional<double> scale{};  ///< 1 / sqrt(D) by default.
  /// A query sees only keys whose distance from its position is less than this. With `causal`, those are its
  /// own and the `window - 1` before it, as in Hugging Face's `sliding_window`.
  std::optional<int64_t> window{};
  /// For packed self-attention: the lengths of the documents that fill the B sequences, in order. A query sees
  /// only keys of its own document, and no document continues into the next sequence.
  std::vector<int64_t> document_lengths{};
};

/// Flash attention: softmax(q kᵀ scale + bias) v, for q [B, H, Tq, D], k [B, Hkv, Tk, D] and
/// v [B, Hkv, Tk, Dv]. Each run of H / Hkv query heads shares one key head. A query that sees no key gives
/// zeros.
///
/// Forward and backward work tile by tile and never hold a Tq x Tk matrix; a recorded backward pass does. They
/// skip the tiles that `causal`, `window` and `document_lengths` hide, but not those that `mask` hides. The
/// result [B, H, Tq, Dv] is laid out so that `transpose(1, 2)` makes it contiguous.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// Validates `AttentionOptions::document_lengths`, and returns their running sums. Errors start with `caller`.
std::vector<int64_t> find_document_ends(std::string_view caller, const std::vector<int64_t>& document_lengths,
                                        int64_t batch_size, int64_t sequence_length);

/// Which of a layer's heads this thread's calls of `attention` have. Tensor parallelism sets it, so that
/// dropout is that of the whole layer.
RandomPartition& head_partition();

/// Rotary position embedding, as in Llama: turns elements i and i + D/2 of each row of `x` [..., D] by the
/// angle whose cosine and sine are given. Those broadcast to [..., D/2].
Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin);

}  // namespace cairn
