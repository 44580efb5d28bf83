// Converts lines of JSON to training examples.
#pragma once

#include "cairn/extras/text/chat.h"
#include "cairn/extras/text/detail/example_line.h"
#include "cairn/tensor/io/json.h"

namespace cairn::nn {

class ExampleReader {
 public:
  struct Example {
    std::vector<int64_t> ids;
    std::vector<EncodedChat::Turn> target_ranges;
    int64_t removed_token_count = 0;  ///< The tokens that `ExampleLine` removed, all past `seq`.
  };

  /// `tokenizer` must outlive it.
  explicit ExampleReader(const Tokenizer& tokenizer);

  /// `source` must not be blank.
  Example read(const ExampleLine& source);

 private:
  bool ends_with_token(const std::vector<int64_t>& ids, int64_t token) const;
  Example read_completion(const ExampleLine& source, const Json& line, const std::string& prompt,
                          const std::string& completion) const;
  void append_messages(const Json& list, bool has_targets, std::vector<Message>& messages) const;
  Example read_chat(const ExampleLine& source, const Json& line, const Json& prompt, const Json& completion);

  const Tokenizer& tokenizer_;
  std::vector<int64_t> suffix_ids_;  // What the post-processor appends to a text.
  std::optional<ChatFormat> format_;
};

}  // namespace cairn::nn
