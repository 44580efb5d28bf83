#include "cairn/extras/text/detail/example_reader.h"

#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/data_checks.h"

namespace cairn::nn {
namespace {

constexpr std::string_view kWhitespace = " \t\r\n";

}  // namespace

ExampleReader::ExampleReader(const Tokenizer& tokenizer)
    : tokenizer_(tokenizer), suffix_ids_(tokenizer.encode("")) {
  suffix_ids_.erase(suffix_ids_.begin(), suffix_ids_.begin() + std::ssize(tokenizer.encode_prompt("")));
}

ExampleReader::Example ExampleReader::read(const ExampleLine& source) {
  const std::string_view text = source.get_json();
  check(text[text.find_first_not_of(kWhitespace)] != '[' &&
            text.substr(text.find_last_not_of(kWhitespace)) != "{",
        "JSON Lines has one complete object on each line, with no list around them");
  const Json line = parse_json(text);
  if (json_present(line, "messages"))
    return read_chat(source, line, Json::array(), json_array(line, "messages"));
  check(!json_present(line, "chosen") || !json_present(line, "rejected"),
        "preference pairs, with 'chosen' and 'rejected', are not implemented");
  if (json_present(line, "completion") || (json_present(line, "prompt") && !json_present(line, "text"))) {
    if (json_member(line, "prompt").is_array())
      return read_chat(source, line, line.at("prompt"), json_array(line, "completion"));
    const auto prompt = json_get<std::string>(line, "prompt");
    return read_completion(source, line, prompt, json_get<std::string>(line, "completion"));
  }
  check(json_present(line, "text"),
        "it must be an object with 'text', with 'prompt' and 'completion', or with 'messages'");
  return read_completion(source, line, "", json_get<std::string>(line, "text"));
}

/// White space may follow the token, as it does in a chat that a template has rendered.
bool ExampleReader::ends_with_token(const std::vector<int64_t>& ids, int64_t token) const {
  const auto last = std::find_if(ids.rbegin(), ids.rend(), [&](const int64_t& id) {
    return id == token || tokenizer_.decode({&id, 1}).find_first_not_of(kWhitespace) != std::string::npos;
  });
  return last != ids.rend() && *last == token;
}

ExampleReader::Example ExampleReader::read_completion(const ExampleLine& source, const Json& line,
                                                      const std::string& prompt,
                                                      const std::string& completion) const {
  const int64_t removed_count = source.count_removed_tokens(prompt) + source.count_removed_tokens(completion);
  const std::string text = prompt + completion;
  reject_unread_example_keys(line, text);
  if (text.empty()) return {};
  const auto eos = tokenizer_.eos_id();
  check(eos.has_value(), "the tokenizer has no eos_token to end the example with");
  // Tokenized together, as in inference. A token that spans the two belongs to the completion.
  std::vector<int64_t> ids = tokenizer_.encode_prompt(text);
  if (!ends_with_token(ids, *eos)) {
    ids.insert(ids.end(), suffix_ids_.begin(), suffix_ids_.end());
    if (ids.empty() || ids.back() != *eos) ids.push_back(*eos);
  }
  const std::vector<int64_t> prompt_ids = tokenizer_.encode_prompt(prompt);
  const auto begin = std::mismatch(prompt_ids.begin(), prompt_ids.end(), ids.begin(), ids.end() - 1).second;
  const EncodedChat::Turn targets{begin - ids.begin(), std::ssize(ids)};
  return {std::move(ids), {targets}, removed_count};
}

/// The loss covers the assistant's messages if `has_targets`.
void ExampleReader::append_messages(const Json& list, bool has_targets, std::vector<Message>& messages) const {
  constexpr std::array<std::string_view, 5> kRoles = {"system", "user", "assistant", "tool", "ipython"};
  for (const Json& item : list) {
    in_context(fmt::format("message {}", messages.size() + 1), [&] {
      const auto role = json_get<std::string>(item, "role");
      check(std::find(kRoles.begin(), kRoles.end(), role) != kRoles.end(),
            "the role '{:.50}' is not system, user, assistant or tool", role);
      reject_unread_message_keys(item, has_targets && role == "assistant", tokenizer_.chat_template());
      messages.push_back({role, json_get<std::string>(item, "content")});
    });
  }
}

ExampleReader::Example ExampleReader::read_chat(const ExampleLine& source, const Json& line, const Json& prompt,
                                                const Json& completion) {
  std::vector<Message> messages;
  append_messages(prompt, /*has_targets=*/false, messages);
  const auto prompt_turn_count = std::ranges::count(messages, "assistant", &Message::role);
  append_messages(completion, /*has_targets=*/true, messages);
  int64_t removed_count = 0;
  for (const Message& message : messages) removed_count += source.count_removed_tokens(message.content);
  std::string text;
  for (const Message& message : messages) text += fmt::format("{}\n{}\n", message.role, message.content);
  Json other_keys = line;
  if (!json_present(line, "messages")) other_keys["prompt"] = other_keys["completion"] = nullptr;
  reject_unread_example_keys(other_keys, text);

  if (!format_) format_.emplace(tokenizer_);
  EncodedChat example = format_->encode(messages);
  example.assistant_turns.erase(example.assistant_turns.begin(),
                                example.assistant_turns.begin() + prompt_turn_count);
  check(!example.assistant_turns.empty(), "there is no message of the assistant to learn from");
  return {std::move(example.ids), std::move(example.assistant_turns), removed_count};
}

}  // namespace cairn::nn
