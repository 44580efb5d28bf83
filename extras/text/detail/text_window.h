#pragma once

#include <algorithm>

#include "cairn/extras/text/spill_buffer.h"

namespace cairn::nn {

/// Buffered access to a `SpillBuffer`, for scans that mostly move forward.
class TextWindow {
 public:
  explicit TextWindow(const SpillBuffer& text) : text_(text) {}

  int64_t size() const { return text_.size(); }

  /// The bytes in [begin, end). The view is valid until the next call.
  std::string_view get_range(int64_t begin, int64_t end) {
    end = std::min(end, size());
    if (begin < offset_ || end > offset_ + std::ssize(window_)) {
      window_ = text_.read_string(begin, std::max(end - begin, kWindowBytes));
      offset_ = begin;
    }
    return std::string_view(window_).substr(begin - offset_, end - begin);
  }
  char get_byte(int64_t offset) { return get_range(offset, offset + 1)[0]; }

  /// The offset of the first byte in [begin, end) that satisfies `predicate`, or `end`.
  int64_t find_if(int64_t begin, int64_t end, const auto& predicate) {
    while (begin < end) {
      get_byte(begin);
      const std::string_view bytes = get_range(begin, std::min(end, offset_ + std::ssize(window_)));
      const auto found = std::find_if(bytes.begin(), bytes.end(), predicate);
      begin += found - bytes.begin();
      if (found != bytes.end()) break;
    }
    return begin;
  }
  int64_t find_line_end(int64_t begin) {
    return find_if(begin, size(), [](char byte) { return byte == '\n'; });
  }
  int64_t skip_whitespace(int64_t begin, int64_t end) {
    return find_if(begin, end, [](char byte) { return byte != ' ' && byte != '\t' && byte != '\n'; });
  }

 private:
  static constexpr int64_t kWindowBytes = 64 << 10;

  const SpillBuffer& text_;
  std::string window_;
  int64_t offset_ = 0;
};

}  // namespace cairn::nn
