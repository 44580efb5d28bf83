// Conversations as token ids, in the ChatML and Llama 3 formats.
//
//   const nn::ChatFormat chat(tokenizer);
//   auto prompt = chat.encode({{"user", "Hello"}}, {.add_generation_prompt = true}).ids;
#pragma once

#include "cairn/extras/text/tokenizer.h"

namespace cairn::nn {

class Template;

struct Message {
  std::string role;  ///< Such as "system", "user" or "assistant".
  std::string content;
};

struct ChatOptions {
  bool add_generation_prompt = false;  ///< Whether to end with the opening of an assistant's turn.
};

struct EncodedChat {
  /// The ids [begin, end): the assistant's message, and the token that ends its turn.
  struct Turn {
    int64_t begin = 0;
    int64_t end = 0;
  };

  std::vector<int64_t> ids;
  std::vector<Turn> assistant_turns;  ///< One for each message of the assistant.
};

/// Runs the model's own template, so its default system prompt and its formatting match those of
/// `apply_chat_template`.
class ChatFormat {
 public:
  /// Throws if the tokenizer has no chat template, or one of another format.
  explicit ChatFormat(Tokenizer tokenizer);

  /// The token that ends a turn in the tokenizer's chat template. It is absent if there is no template of
  /// these formats, but does not need the template's Jinja to be implemented.
  static std::optional<int64_t> find_end_of_turn(const Tokenizer& tokenizer);

  /// "ChatML" or "Llama 3".
  std::string_view name() const;
  /// The token that ends a turn. Generation should stop at it.
  int64_t end_of_turn() const { return end_id_; }

  std::string render(const std::vector<Message>& messages, const ChatOptions& options = {}) const;
  EncodedChat encode(const std::vector<Message>& messages, const ChatOptions& options = {}) const;

 private:
  struct Markers;

  /// Null for a template of another format.
  static const Markers* find_markers(std::string_view source);

  Tokenizer tokenizer_;
  std::shared_ptr<const Template> template_;
  const Markers* markers_ = nullptr;
  int64_t start_id_ = 0;
  int64_t end_id_ = 0;
  std::vector<int64_t> header_ids_;
};

}  // namespace cairn::nn
