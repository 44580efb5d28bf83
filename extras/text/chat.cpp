#include "cairn/extras/text/chat.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/template.h"
#include "cairn/extras/text/detail/unicode.h"

namespace cairn::nn {

struct ChatFormat::Markers {
  std::string_view name;
  std::string_view start;   // The token that starts each turn.
  std::string_view header;  // How an assistant's turn starts.
  std::string_view end;
};

namespace {

std::string describe_other_format(std::string_view source) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kOthers = {
      {{"<<SYS>>", "Llama 2"},
       {"[INST]", "Mistral"},
       {"<start_of_turn>", "Gemma"},
       {"<｜User｜>", "DeepSeek"},
       {"<|end|>", "Phi-3"},
       {"<|user|>", "Zephyr"}}};
  for (const auto& [marker, name] : kOthers) {
    if (source.find(marker) != std::string_view::npos) return fmt::format("the {} format", name);
  }
  return fmt::format("the format of \"{:.120}\"", source);
}

/// An occurrence of a marker: its byte offset in a chat's text, and the index of its token.
struct MarkerMatch {
  size_t offset;
  int64_t position;
};

std::vector<MarkerMatch> find_marker_matches(std::string_view text, std::string_view marker,
                                             const std::vector<int64_t>& ids, int64_t id) {
  std::vector<MarkerMatch> matches;
  size_t offset = text.find(marker);
  auto token = std::find(ids.begin(), ids.end(), id);
  while (offset != std::string_view::npos && token != ids.end()) {
    matches.push_back({offset, token - ids.begin()});
    offset = text.find(marker, offset + 1);
    token = std::find(token + 1, ids.end(), id);
  }
  check(offset == std::string_view::npos && token == ids.end(),
        "chat template: the tokenizer does not always take {} as one token", marker);
  return matches;
}

}  // namespace

const ChatFormat::Markers* ChatFormat::find_markers(std::string_view source) {
  static constexpr std::array<Markers, 2> kFormats = {
      {{"ChatML", "<|im_start|>", "<|im_start|>assistant\n", "<|im_end|>"},
       {"Llama 3", "<|start_header_id|>", "<|start_header_id|>assistant<|end_header_id|>\n\n", "<|eot_id|>"}}};
  const Markers* markers = nullptr;
  for (const Markers& format : kFormats) {
    if (source.find(format.start) != std::string_view::npos) markers = &format;
  }
  return markers;
}

std::optional<int64_t> ChatFormat::find_end_of_turn(const Tokenizer& tokenizer) {
  const Markers* const markers = find_markers(tokenizer.chat_template());
  return markers != nullptr ? tokenizer.id_of(markers->end) : std::nullopt;
}

ChatFormat::ChatFormat(Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)), markers_(find_markers(tokenizer_.chat_template())) {
  const std::string& source = tokenizer_.chat_template();
  check(!source.empty(),
        "chat template: this model has none; chats need an instruction-tuned model, or a chat_template.jinja "
        "in its directory");
  in_context("chat template", [&] {
    if (!markers_) fail("{} is not implemented; ChatML and Llama 3 are", describe_other_format(source));
    const auto id_of = [&](std::string_view marker) {
      const auto id = tokenizer_.id_of(marker);
      check(id.has_value(), "it has the {} format, but the tokenizer has no token {}", name(), marker);
      return *id;
    };
    start_id_ = id_of(markers_->start);
    end_id_ = id_of(markers_->end);
    in_context(fmt::format("this variant of {}", name()),
               [&] { template_ = std::make_shared<const Template>(source); });
  });
  header_ids_ = tokenizer_.encode(markers_->header, {.add_special_tokens = false});
  encode({{"user", "a"}, {"assistant", "b"}});  // A template that only resembles the format fails now.
}

std::string_view ChatFormat::name() const { return markers_->name; }

std::string ChatFormat::render(const std::vector<Message>& messages, const ChatOptions& options) const {
  check(!messages.empty(), "chat: there are no messages");
  Json variables = {
      {"add_generation_prompt", options.add_generation_prompt}, {"tools", nullptr}, {"documents", nullptr}};
  for (const char* key : {"bos_token", "eos_token", "unk_token", "pad_token"}) {
    if (const auto token = tokenizer_.special_token(key)) variables[key] = *token;
  }
  Json& list = variables["messages"];
  for (const Message& message : messages) {
    check(unicode::find_invalid(message.role + ' ' + message.content) == std::string::npos,
          "chat: message {} is not UTF-8", list.size() + 1);
    list.push_back({{"role", message.role}, {"content", message.content}});
  }
  return in_context("chat template", [&] { return template_->render(std::move(variables)); });
}

EncodedChat ChatFormat::encode(const std::vector<Message>& messages, const ChatOptions& options) const {
  const std::string text = render(messages, options);
  EncodedChat chat{.ids = tokenizer_.encode(text, {.add_special_tokens = false}), .assistant_turns = {}};

  // Markers inside a message become tokens too, but start and end no turn. They are missing from
  // `frame`, whose offsets are otherwise those of `text`.
  std::vector<Message> escaped_messages = messages;
  bool has_markers = false;
  size_t assistant_count = 0;
  for (Message& message : escaped_messages) {
    has_markers |= message.content.find("<|") != std::string::npos;
    unicode::replace_all(message.content, "<|", "<:");
    assistant_count += message.role == "assistant" ? 1 : 0;
  }
  const std::string frame = has_markers ? render(escaped_messages, options) : text;
  const auto is_template_marker = [&](const MarkerMatch& mark, std::string_view marker) {
    return frame.size() == text.size() && std::string_view(frame).substr(mark.offset).starts_with(marker);
  };

  const std::vector<MarkerMatch> ends = find_marker_matches(text, markers_->end, chat.ids, end_id_);
  auto end = ends.begin();
  for (const MarkerMatch& start : find_marker_matches(text, markers_->start, chat.ids, start_id_)) {
    if (!is_template_marker(start, markers_->header)) continue;
    while (end != ends.end() && (end->offset < start.offset || !is_template_marker(*end, markers_->end))) ++end;
    if (end == ends.end()) break;  // The generation prompt.
    check(start.position < end->position, "chat template: the tokenizer moves {} before {}", markers_->end,
          markers_->start);
    // A token that joins the header's newline to the answer's first characters counts as the answer's.
    const auto begin = std::mismatch(header_ids_.begin(), header_ids_.end(), chat.ids.begin() + start.position,
                                     chat.ids.begin() + end->position)
                           .second;
    chat.assistant_turns.push_back({begin - chat.ids.begin(), end->position + 1});
    ++end;
  }
  check(chat.assistant_turns.size() == assistant_count,
        "chat template: this variant of {} is not implemented: {} messages of the assistant became {} turns",
        name(), assistant_count, chat.assistant_turns.size());
  return chat;
}

}  // namespace cairn::nn
