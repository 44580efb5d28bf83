// BPE always makes the merge of lowest rank next, and the leftmost among equals.
//
// A heap of candidates does that for a short word. But a word may be a whole file: Llama 2 never splits its
// text, and no tokenizer splits a run of one letter. So candidates above the current rank (the level) wait in
// one list per rank, and each list is swept from left to right in order of rank. The heap then holds only
// the rare candidates that a merge makes at or below the level.
#include "cairn/extras/text/detail/bpe.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/json_scan.h"
#include "cairn/extras/text/detail/unicode.h"

namespace cairn::nn {
namespace {

constexpr size_t kLongWord = 1024;
constexpr size_t kMaxWordBytes = INT32_MAX - 2 * kMaxPendingSize;
constexpr int64_t kMaxUnusedIds = 1 << 16;             // Each takes an entry in the table of tokens.
constexpr int32_t kMaxStreamedTokenCharacters = 1024;  // `flush_stable_prefix` is quadratic in this.

uint64_t join(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

size_t get_slot_count(size_t count) { return std::bit_ceil(count * 5 / 3 + 1); }

/// The first slot, from that of `hash` on, whose contents end the search.
template <class Slot>
size_t probe(const std::vector<Slot>& slots, uint64_t hash, const auto& ends_search) {
  for (size_t index = (hash * 0x9E3779B97F4A7C15) >> 32;; ++index) {
    index &= slots.size() - 1;
    if (ends_search(slots[index])) return index;
  }
}

}  // namespace

void check_pending_size(size_t size) {
  check(size <= kMaxPendingSize,
        "encode: the text has a run of more than {} KiB with no safe token boundary, such as mixed white space "
        "or "
        "combining marks; remove or shorten it",
        kMaxPendingSize >> 10);
}

void Bpe::Workspace::push_candidate(uint32_t rank, int32_t position) {
  if (rank > level_) return later_[rank].push_back(position);
  heap_.push_back(join(rank, position));
  std::push_heap(heap_.begin(), heap_.end(), std::greater());
}

std::optional<uint64_t> Bpe::Workspace::pop_candidate() {
  if (heap_.empty() && current_.empty()) {
    if (later_.empty()) return {};
    level_ = later_.begin()->first;
    current_ = std::move(later_.begin()->second);
    later_.erase(later_.begin());
    if (!std::is_sorted(current_.begin(), current_.end())) std::stable_sort(current_.begin(), current_.end());
    std::reverse(current_.begin(), current_.end());
  }
  uint64_t best = current_.empty() ? UINT64_MAX : join(level_, current_.back());
  if (heap_.empty() || best < heap_.front()) {
    current_.pop_back();
  } else {
    best = heap_.front();
    std::pop_heap(heap_.begin(), heap_.end(), std::greater());
    heap_.pop_back();
  }
  return best;
}

Bpe::Bpe(const Json& model, std::string_view vocabulary_json, std::string_view merges_json)
    : fuse_unknown_(json_find<bool>(model, "fuse_unk").value_or(false)),
      ignore_merges_(json_find<bool>(model, "ignore_merges").value_or(false)) {
  // Old files name no type.
  const auto type =
      json_find<std::string>(model, "type").value_or(model.contains("merges") ? "BPE" : "without merges");
  check(type == "BPE", "the model {} is not implemented; only BPE is", type);
  check(json_find<double>(model, "dropout").value_or(0.0) == 0, "BPE's dropout is not implemented");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    check(json_find<std::string>(model, key).value_or("").empty(), "BPE's {} is not implemented", key);
  }

  json_object(model, "vocab");
  read_vocabulary(vocabulary_json);
  json_array(model, "merges");
  merges_.resize(get_slot_count(count_json_elements(merges_json)));
  uint32_t rank = 0;
  for_each_json_batch(merges_json, [&](const Json& batch) {
    for (const Json& merge : batch) {
      if (!merge.is_string() || !merge.get_ref<const std::string&>().starts_with("#version"))
        add_merge(merge, rank++);
    }
  });

  for (int32_t code = 0; code < std::ssize(character_ids_); ++code) {
    std::string character;
    unicode::append(character, code);
    character_ids_[code] = find_id(character);
  }
  const bool fallback = json_find<bool>(model, "byte_fallback").value_or(false);
  for (int byte = 0; byte < 256; ++byte)
    fallback_ids_[byte] = fallback ? find_id(fmt::format("<0x{:02X}>", byte)) : -1;
  if (const auto unknown = json_find<std::string>(model, "unk_token").value_or(""); !unknown.empty()) {
    unknown_id_ = find_id(unknown);
    check(unknown_id_ >= 0, "the unk_token '{:.200}' is not in the vocabulary", unknown);
  }
}

void Bpe::read_vocabulary(std::string_view json) {
  const int64_t entry_count = count_json_elements(json), id_limit = entry_count + kMaxUnusedIds;
  tokens_.reserve(entry_count);
  ids_.assign(get_slot_count(entry_count), -1);
  for_each_json_batch(json, [&](const Json& batch) {
    for (auto entry = batch.begin(); entry != batch.end(); ++entry) {
      const std::string& token = entry.key();
      const auto id = json_as<int64_t>(*entry, token);
      check(0 <= id && id < id_limit, "the id {} of '{:.200}' is not between 0 and {}", id, token,
            id_limit - 1);
      if (id >= std::ssize(tokens_)) tokens_.resize(id + 1);
      if (token.empty()) {
        empty_token_id_ = id;
        continue;
      }
      check(tokens_[id].empty(), "'{:.200}' and '{:.200}' both have the id {}", tokens_[id], token, id);
      int32_t& slot = ids_[find_slot(token)];
      check(slot < 0, "the key '{:.200}' appears twice", token);
      slot = static_cast<int32_t>(id);
      tokens_[id] = token;
      ++count_;
      const auto character_count =
          std::ranges::count_if(token, [](char byte) { return (byte & 0xC0) != 0x80; });
      max_token_characters_ = std::max(max_token_characters_, static_cast<int32_t>(character_count));
      max_token_bytes_ = std::max(max_token_bytes_, token.size());
    }
  });
}

void Bpe::add_merge(const Json& merge, uint32_t rank) {
  std::string merged;
  size_t left_size = std::string::npos;
  if (merge.is_string()) {  // "a b"
    merged = merge.get<std::string>();
    left_size = merged.find(' ');
    if (left_size != std::string::npos) merged.erase(left_size, 1);
  } else if (merge.is_array() && merge.size() == 2) {  // ["a", "b"]
    merged = json_as<std::string>(merge[0], "merges");
    left_size = merged.size();
    merged += json_as<std::string>(merge[1], "merges");
  }
  check(left_size != std::string::npos, "merge {} is not a pair of tokens", rank + 1);
  const auto require_id = [&](std::string_view token) {
    const int32_t id = find_id(token);
    check(id >= 0, "merge {} needs '{:.200}', which is not in the vocabulary", rank + 1, token);
    return id;
  };
  const std::string_view text = merged;
  const int32_t left = require_id(text.substr(0, left_size)), right = require_id(text.substr(left_size));
  merges_[find_slot(join(left, right))] = {join(left, right), rank, require_id(text)};
}

void Bpe::dump_vocabulary(std::string& output) const {
  std::vector<int32_t> sorted_ids = ids_;
  std::erase(sorted_ids, -1);
  std::ranges::sort(sorted_ids, [&](int32_t a, int32_t b) { return tokens_[a] < tokens_[b]; });
  output += empty_token_id_ < 0 ? "{" : fmt::format("{{\"\":{}", empty_token_id_);
  for (const int32_t id : sorted_ids)
    output += fmt::format("{}{}:{}", output.back() == '{' ? "" : ",", Json(tokens_[id]).dump(), id);
  output += '}';
}

size_t Bpe::find_slot(std::string_view token) const {
  return probe(ids_, std::hash<std::string_view>()(token),
               [&](int32_t id) { return id < 0 || tokens_[id] == token; });
}

size_t Bpe::find_slot(uint64_t pair) const {
  return probe(merges_, pair, [&](const Merge& merge) { return merge.id < 0 || merge.pair == pair; });
}

int32_t Bpe::find_id(std::string_view token) const { return ids_[find_slot(token)]; }

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const Merge& merge = merges_[find_slot(join(left, right))];
  return merge.id < 0 ? nullptr : &merge;
}

void Bpe::append_symbols(std::string_view word, Workspace& workspace) const {
  const auto add = [&](int32_t id) { workspace.pending_ids_.push_back(id); };
  const auto fallback = [&](char byte) { return fallback_ids_[static_cast<uint8_t>(byte)]; };
  // As in Hugging Face's library, an unknown token comes after any bytes that follow it, and a character with
  // no token of any kind is left out.
  bool& unknown = workspace.has_pending_unknown_;
  while (!word.empty()) {
    const unicode::Character next = unicode::decode_first(word);
    const std::string_view bytes = word.substr(0, next.bytes);
    word.remove_prefix(next.bytes);
    const int32_t id = next.code < std::ssize(character_ids_) ? character_ids_[next.code] : find_id(bytes);
    if (id >= 0) {
      if (std::exchange(unknown, false)) add(unknown_id_);
      add(id);
    } else if (std::all_of(bytes.begin(), bytes.end(), [&](char byte) { return fallback(byte) >= 0; })) {
      for (const char byte : bytes) add(fallback(byte));
    } else if (unknown_id_ >= 0) {
      if (std::exchange(unknown, true) && !fuse_unknown_) add(unknown_id_);
    }
  }
}

void Bpe::apply_merges(std::span<const int32_t> symbol_ids, Workspace& workspace) const {
  auto& symbols = workspace.symbols_;
  symbols.resize(symbol_ids.size());
  const auto end = static_cast<int32_t>(symbols.size());
  for (int32_t position = 0; position < end; ++position)
    symbols[position] = {symbol_ids[position], position - 1, position + 1};
  // A symbol that has been merged into its neighbour has the id -1, which is in no merge.
  const auto merge_at = [&](int32_t position) -> const Merge* {
    if (position < 0 || symbols[position].id < 0 || symbols[position].next == end) return nullptr;
    return find_merge(symbols[position].id, symbols[symbols[position].next].id);
  };
  const auto add_candidate = [&](int32_t position) {
    if (const Merge* merge = merge_at(position)) workspace.push_candidate(merge->rank, position);
  };

  workspace.level_ = symbols.size() < kLongWord ? UINT32_MAX : 0;
  for (int32_t position = 0; position < end; ++position) add_candidate(position);
  while (const auto candidate = workspace.pop_candidate()) {
    const auto position = static_cast<int32_t>(*candidate & UINT32_MAX);
    const Merge* merge = merge_at(position);
    if (!merge || merge->rank != *candidate >> 32) continue;  // One of the pair has changed since.
    auto& left = symbols[position];
    auto& right = symbols[left.next];
    left = {merge->id, left.previous, right.next};
    right.id = -1;
    if (left.next < end) symbols[left.next].previous = position;
    add_candidate(left.previous);
    add_candidate(position);
  }
}

// Two properties of BPE make this exact. If the tokens of a word have a boundary at q, those before it are the
// tokens of the word's first q symbols. And a sequence of tokens is the encoding of its text if each adjacent
// pair is. However the word continues, it has a boundary q among the last `max_token_characters_` pending
// positions. So a boundary that the prefixes up to all those q share is final, and only the symbols from the
// preceding token on need to be merged to test it.
void Bpe::flush_stable_prefix(Workspace& workspace, std::vector<int64_t>& ids) const {
  std::vector<int32_t>& pending = workspace.pending_ids_;
  const auto size = static_cast<int32_t>(pending.size());
  const int32_t max_length = max_token_characters_;
  if (max_length > kMaxStreamedTokenCharacters || size < 4 * max_length) return;
  apply_merges(pending, workspace);
  const std::vector<Workspace::Symbol> symbols = std::exchange(workspace.symbols_, {});

  for (int32_t margin = 2 * max_length; margin <= std::min(size - max_length, 16 * max_length); margin *= 2) {
    int32_t boundary = size - margin;
    while (symbols[boundary].id < 0) --boundary;
    const int32_t begin = symbols[boundary].previous;
    bool is_stable = true;
    for (int32_t end = size - max_length + 1; is_stable && end < size; ++end) {
      apply_merges(std::span(pending).subspan(begin, end - begin), workspace);
      is_stable = workspace.symbols_[0].next == boundary - begin;
    }
    if (!is_stable) continue;
    for (int32_t position = 0; position < boundary; position = symbols[position].next)
      ids.push_back(symbols[position].id);
    pending.erase(pending.begin(), pending.begin() + boundary);
    return;
  }
}

size_t Bpe::encode(std::string_view text, bool is_start, bool is_end, Workspace& workspace,
                   std::vector<int64_t>& ids) const {
  check(text.size() < kMaxWordBytes, "encode: the text has a word of 2 GiB or more");
  if (ignore_merges_ && is_start && text.size() <= max_token_bytes_) {
    if (!is_end) return 0;
    if (const int32_t id = find_id(text); id >= 0) {
      ids.push_back(id);
      return text.size();
    }
  }

  append_symbols(text, workspace);
  std::vector<int32_t>& pending = workspace.pending_ids_;
  if (is_end) {
    if (std::exchange(workspace.has_pending_unknown_, false)) pending.push_back(unknown_id_);
    apply_merges(pending, workspace);
    const auto& symbols = workspace.symbols_;
    for (int32_t position = 0; position < std::ssize(symbols); position = symbols[position].next)
      ids.push_back(symbols[position].id);
    pending.clear();
    workspace.retry_size_ = 0;
  } else if (pending.size() >= workspace.retry_size_) {
    flush_stable_prefix(workspace, ids);
    check_pending_size(pending.size());
    // The minimum amortizes the tests of a boundary, which merge about this many symbols.
    const size_t min_size = size_t{2} * max_token_characters_ * max_token_characters_;
    workspace.retry_size_ = std::min(std::max(2 * pending.size(), min_size), kMaxPendingSize);
  }
  return text.size();
}

}  // namespace cairn::nn
