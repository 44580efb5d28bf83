#include "cairn/extras/text/detail/example_line.h"

#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/unicode.h"
#include "cairn/tensor/io/json.h"

namespace cairn::nn {
namespace {

constexpr int64_t kChunkBytes = 1 << 10;
constexpr int64_t kMinShortenedBytes = 4 * kChunkBytes;
// The text before a string, such as its prompt, may merge with its first tokens.
constexpr int64_t kMarginTokenCount = 64;
// After shortening. The parsed and rendered forms of a line take up to about 30 times its size.
constexpr int64_t kMaxLineBytes = 1 << 20, kMaxLineBytesPerToken = 64;

/// The offset of the quote that closes the string whose contents start at `begin`, or `end`.
int64_t find_string_end(TextWindow& text, int64_t begin, int64_t end) {
  bool is_escaped = false;
  return text.find_if(begin, end, [&](char byte) {
    if (std::exchange(is_escaped, false)) return false;
    is_escaped = byte == '\\';
    return byte == '"';
  });
}

/// The size of a prefix of about `kChunkBytes` of a JSON string's contents, which splits no character, escape
/// sequence or surrogate pair.
size_t get_chunk_size(std::string_view contents) {
  size_t size = 0;
  while (size < contents.size() && (size < size_t{kChunkBytes} || (contents[size] & 0xC0) == 0x80)) {
    const std::string_view next = contents.substr(size, 4);
    if (next.size() == 4 && next.starts_with("\\u")) {
      const bool is_high_surrogate =
          (next[2] == 'd' || next[2] == 'D') && next.find_first_of("89abAB", 3) != std::string_view::npos;
      size += is_high_surrogate ? 12 : 6;
    } else {
      size += next[0] == '\\' ? 2 : 1;
    }
  }
  return std::min(size, contents.size());
}

}  // namespace

ExampleLine::ExampleLine(TextWindow& text, int64_t begin, int64_t end, const Tokenizer& tokenizer,
                         int64_t seq) {
  if (end - begin <= kMaxVerbatimBytes) {
    json_ = text.get_range(begin, end);
    return;
  }
  seq = std::min(seq, kMaxJsonBytes);
  const int64_t max_bytes = kMaxLineBytes + kMaxLineBytesPerToken * seq;
  const auto check_size = [&](int64_t added_bytes) {
    check(std::ssize(json_) + added_bytes <= max_bytes,
          "the line exceeds {} bytes even without the text past seq={} of each string; split the example, or "
          "remove its unused messages and keys",
          max_bytes, seq);
  };
  const auto copy_until = [&](int64_t stop) {
    check_size(stop - begin);
    json_ += text.get_range(begin, stop);
    begin = stop;
  };
  while (begin < end) {
    copy_until(text.find_if(begin, end, [](char byte) { return byte == '"'; }));
    if (begin == end) break;
    const int64_t string_end = find_string_end(text, begin + 1, end);
    check(string_end < end, "invalid JSON: a string has no closing quote");
    if (string_end - begin < kMinShortenedBytes) {
      copy_until(string_end + 1);
      continue;
    }
    const std::string literal = Json(shorten_string(text, begin + 1, string_end, tokenizer, seq)).dump();
    check_size(std::ssize(literal));
    json_ += literal;
    begin = string_end + 1;
  }
}

std::string ExampleLine::shorten_string(TextWindow& text, int64_t begin, int64_t end,
                                        const Tokenizer& tokenizer, int64_t seq) {
  constexpr EncodeOptions kOptions{.add_special_tokens = false};
  ChunkedEncoder encoder(tokenizer, kOptions);
  Removal removal;
  // The tail is retained because an end token, or white space that a template trims, may be there.
  std::string head, previous_chunk, last_chunk;
  bool has_removed_text = false;
  // An error of the tokenizer is deferred, since the string may be metadata.
  const auto count_tokens = [&](const auto& encode) {
    try {
      if (removal.error.empty()) removal.token_count += std::ssize(encode());
    } catch (const Error& error) {
      removal.error = error.what();
      head.resize(unicode::align_down(head, std::min<size_t>(head.size(), kChunkBytes)));
    }
  };
  while (begin < end) {
    const std::string_view contents = text.get_range(begin, std::min(end, begin + 2 * kChunkBytes));
    const std::string literal = fmt::format("\"{}\"", contents.substr(0, get_chunk_size(contents)));
    auto chunk = in_context("in a long string", [&] { return parse_json(literal).get<std::string>(); });
    begin += std::ssize(literal) - 2;
    const bool is_head = removal.error.empty() && removal.token_count <= seq + kMarginTokenCount;
    if (is_head) head += chunk;
    count_tokens([&] { return encoder.push(chunk); });
    if (is_head) continue;
    has_removed_text = has_removed_text || !previous_chunk.empty();
    previous_chunk = std::exchange(last_chunk, std::move(chunk));
  }
  count_tokens([&] { return encoder.finish(); });

  // With the count as the separator, strings that are equal after shortening have equal removals.
  const bool is_shortened = has_removed_text || !removal.error.empty();
  if (is_shortened) head += fmt::format("\n{}\n", removal.token_count);
  head += previous_chunk + last_chunk;
  if (is_shortened) {
    removal.token_count -= std::ssize(tokenizer.encode(head, kOptions));
    removals_[head] = std::move(removal);
  }
  return head;
}

int64_t ExampleLine::count_removed_tokens(const std::string& value) const {
  const auto found = removals_.find(value);
  if (found == removals_.end()) return 0;
  check(found->second.error.empty(), "{}", found->second.error);
  return found->second.token_count;
}

}  // namespace cairn::nn
