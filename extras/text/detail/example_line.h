// Reads a line of JSON Lines of any length in bounded memory.
//
// An example retains only its first `seq` + 1 tokens. So the middle of a long string is needed only for the
// token count: it is tokenized as a stream, and left out of the line that is parsed.
#pragma once

#include <map>

#include "cairn/extras/text/detail/text_window.h"
#include "cairn/extras/text/tokenizer.h"

namespace cairn::nn {

class ExampleLine {
 public:
  /// Lines up to this size are not shortened.
  static constexpr int64_t kMaxVerbatimBytes = 256 << 10;

  /// The line is [begin, end) of `text`. Throws if it is still too long after shortening.
  ExampleLine(TextWindow& text, int64_t begin, int64_t end, const Tokenizer& tokenizer, int64_t seq);

  const std::string& get_json() const { return json_; }
  /// The number of tokens that were removed from `value`, a string in `get_json`. Throws if the original string
  /// could not be tokenized.
  int64_t count_removed_tokens(const std::string& value) const;

 private:
  struct Removal {
    int64_t token_count = 0;
    std::string error{};
  };

  std::string shorten_string(TextWindow& text, int64_t begin, int64_t end, const Tokenizer& tokenizer,
                             int64_t seq);

  std::string json_;
  std::map<std::string, Removal> removals_;  // By shortened string.
};

}  // namespace cairn::nn
