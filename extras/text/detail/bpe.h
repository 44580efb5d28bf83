// The "model" of a tokenizer.json: a vocabulary, and the merges that build its tokens from characters.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "cairn/tensor/io/json.h"

namespace cairn::nn {

/// The maximum number of bytes or symbols that one stage of chunked encoding may buffer.
inline constexpr size_t kMaxPendingSize = 256 << 10;
void check_pending_size(size_t size);

class Bpe {
 public:
  /// Memory that one thread reuses from word to word.
  class Workspace {
    friend class Bpe;
    struct Symbol {
      int32_t id, previous, next;
    };

    void push_candidate(uint32_t rank, int32_t position);
    std::optional<uint64_t> pop_candidate();

    std::vector<int32_t> pending_ids_;  // The unmerged symbols of the current word that have no output yet.
    bool has_pending_unknown_ = false;
    size_t retry_size_ = 0;
    std::vector<Symbol> symbols_;
    // Candidate merges, each a rank above a position. See bpe.cpp.
    uint32_t level_ = 0;
    std::vector<uint64_t> heap_;
    std::vector<int32_t> current_;
    std::map<uint32_t, std::vector<int32_t>> later_;
  };

  /// `vocabulary_json` and `merges_json` are the texts of the members that are empty in `model`.
  Bpe(const Json& model, std::string_view vocabulary_json, std::string_view merges_json);

  /// `text` is valid UTF-8, and a fragment of a word. Appends the ids that later fragments cannot change.
  /// Returns the number of bytes consumed, which is 0 or all.
  size_t encode(std::string_view text, bool is_start, bool is_end, Workspace& workspace,
                std::vector<int64_t>& ids) const;
  /// Appends the vocabulary as `Json::dump` would write it.
  void dump_vocabulary(std::string& output) const;

  /// Negative if there is no such token.
  int32_t find_id(std::string_view token) const;
  /// By id. An id that no token has is empty.
  const std::vector<std::string>& tokens() const { return tokens_; }
  /// The tokens, not counting unused ids.
  int64_t count() const { return count_; }

 private:
  struct Merge {
    uint64_t pair = 0;
    uint32_t rank = 0;
    int32_t id = -1;
  };

  void read_vocabulary(std::string_view json);
  void add_merge(const Json& merge, uint32_t rank);
  size_t find_slot(std::string_view token) const;
  size_t find_slot(uint64_t pair) const;
  const Merge* find_merge(int32_t left, int32_t right) const;
  void append_symbols(std::string_view word, Workspace& workspace) const;
  /// The result is the linked list `workspace.symbols_`.
  void apply_merges(std::span<const int32_t> symbol_ids, Workspace& workspace) const;
  void flush_stable_prefix(Workspace& workspace, std::vector<int64_t>& ids) const;

  std::vector<std::string> tokens_;
  int64_t count_ = 0;
  int64_t empty_token_id_ = -1;  // Of the key "", which no text produces.
  size_t max_token_bytes_ = 0;
  int32_t max_token_characters_ = 1;
  // Hash tables with linear probing, in which a free slot has the id -1. Those of the standard library miss the
  // cache at each node, which took a quarter of the time of loading.
  std::vector<int32_t> ids_;
  std::vector<Merge> merges_;
  std::array<int32_t, 512> character_ids_{};  // For the first codes, which include the byte-level alphabet.
  std::array<int32_t, 256> fallback_ids_{};
  int32_t unknown_id_ = -1;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace cairn::nn
