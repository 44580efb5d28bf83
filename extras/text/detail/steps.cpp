#include "cairn/extras/text/detail/steps.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/unicode.h"

namespace cairn::nn {
namespace {

constexpr std::string_view kQwen2Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr size_t kMaxSteps = 16;
constexpr size_t kMaxStepTextBytes = 256;  // A search may read this far from every byte of a text.

/// Byte-level vocabularies spell a printable byte as its Latin-1 character, and number the others from U+0100.
struct ByteAlphabet {
  std::array<int32_t, 256> codes{};
  std::array<int, 324> bytes{};  // By code; -1 for one that is not in the alphabet.

  constexpr ByteAlphabet() {
    bytes.fill(-1);
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      codes[byte] = printable ? byte : spare++;
      bytes[codes[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kAlphabet;

std::string get_step_type(const Json& step) { return json_get<std::string>(step, "type"); }

std::string get_pattern_text(const Json& step, const std::string& key) {
  auto text = json_get<std::string>(step, key);
  check(!text.empty(), "'{}' is empty", key);
  check(text.size() <= kMaxStepTextBytes, "'{}' is longer than {} bytes", key, kMaxStepTextBytes);
  return text;
}

std::string get_replaced_text(const Json& step) {
  const Json& pattern = json_object(step, "pattern");
  check(!pattern.contains("Regex"), "Replace with a Regex is not implemented");
  return get_pattern_text(pattern, "String");
}

std::string get_prepend_scheme(const Json& step) {
  auto scheme = json_find<std::string>(step, "prepend_scheme").value_or("always");
  check(scheme == "always" || scheme == "first" || scheme == "never",
        "the prepend_scheme '{}' is not implemented", scheme);
  return json_find<bool>(step, "add_prefix_space").value_or(true) ? scheme : "never";
}

enum class PrefixMode : uint8_t { always, if_absent, if_absent_at_text_start };

Step make_prefix_step(std::string prefix, PrefixMode mode) {
  return [prefix = std::move(prefix), mode](const Fragment& fragment, Stage& stage) -> size_t {
    std::string_view text = fragment.text;
    if (fragment.is_start && (mode != PrefixMode::if_absent_at_text_start || stage.is_first_segment())) {
      if (text.size() < prefix.size() && !fragment.is_end) return 0;
      if (mode == PrefixMode::always || !text.starts_with(prefix))
        text = stage.output_buffer.assign(prefix).append(text);
    }
    stage.emit(text, fragment.is_end);
    return fragment.text.size();
  };
}

/// The end of the bytes, from `begin` on, at which no incomplete occurrence of `pattern` can start.
size_t find_searched_end(const Fragment& fragment, size_t begin, std::string_view pattern) {
  const size_t size = fragment.text.size();
  if (fragment.is_end) return size;
  return std::max(begin, unicode::align_down(fragment.text, size - std::min(size, pattern.size() - 1)));
}

Step make_replace_step(std::string pattern, std::string replacement) {
  return [pattern = std::move(pattern), replacement = std::move(replacement)](const Fragment& fragment,
                                                                              Stage& stage) {
    const std::string_view text = fragment.text;
    std::string& output = stage.output_buffer;
    output.clear();
    size_t begin = 0;
    for (size_t match = text.find(pattern); match != std::string::npos; match = text.find(pattern, begin)) {
      output.append(text, begin, match - begin).append(replacement);
      begin = match + pattern.size();
    }
    const size_t end = find_searched_end(fragment, begin, pattern);
    stage.emit(output.append(text, begin, end - begin), fragment.is_end);
    return end;
  };
}

/// Starts a segment at each occurrence of `delimiter`.
Step make_delimiter_step(std::string delimiter) {
  return [delimiter = std::move(delimiter)](const Fragment& fragment, Stage& stage) {
    const std::string_view text = fragment.text;
    size_t begin = 0;
    for (size_t match = text.find(delimiter); match != std::string::npos;
         match = text.find(delimiter, match + 1)) {
      stage.emit(text.substr(begin, match - begin), true);
      begin = match;
    }
    const size_t end = find_searched_end(fragment, begin, delimiter);
    stage.emit(text.substr(begin, end - begin), fragment.is_end);
    return end;
  };
}

size_t normalize_nfc(const Fragment& fragment, Stage& stage) {
  const size_t end = fragment.is_end ? fragment.text.size() : unicode::find_last_nfc_boundary(fragment.text);
  stage.emit(unicode::nfc(fragment.text.substr(0, end)), fragment.is_end);
  return end;
}

size_t map_bytes_to_alphabet(const Fragment& fragment, Stage& stage) {
  std::string& output = stage.output_buffer;
  output.clear();
  for (const char byte : fragment.text) unicode::append(output, kAlphabet.codes[static_cast<uint8_t>(byte)]);
  stage.emit(output, fragment.is_end);
  return fragment.text.size();
}

/// If a partial match is a long run of one character class, each implemented pattern finds the same end when it
/// restarts at the last two characters. Returns the number of bytes before those, or 0 for any other match.
size_t count_skippable_bytes(std::string_view partial_match) {
  constexpr size_t kMinRunBytes = 16;
  if (partial_match.size() < kMinRunBytes) return 0;
  static const Regex kRun(
      unicode::expand_classes(R"((?s).?(?:\p{L}++|\p{N}++|[^\s\p{L}\p{N}]++)|(?=[^\r\n]*+\z)\s++|[\r\n]++)"));
  if (!kRun.full_match(partial_match)) return 0;
  return unicode::align_down(partial_match, unicode::align_down(partial_match, partial_match.size() - 1) - 1);
}

/// Makes a segment of each match, and of the text between two matches.
Step make_regex_step(const std::string& pattern) {
  return [regex = Regex(pattern, /*optimize_partial=*/true)](const Fragment& fragment, Stage& stage) {
    const std::string_view text = fragment.text;
    size_t offset = 0;
    while (offset < text.size()) {
      const auto match = regex.find(text, offset, !fragment.is_end, stage.shared.regex_workspace);
      if (!match) break;
      const std::string_view unmatched = text.substr(offset, match->begin - offset);
      std::string_view matched = text.substr(match->begin, match->end - match->begin);
      if (match->is_partial) matched = matched.substr(0, count_skippable_bytes(matched));
      // At offset 0, an earlier fragment may have left unmatched text open.
      if (!stage.is_in_match && (offset == 0 || !unmatched.empty())) stage.emit(unmatched, !matched.empty());
      if (matched.empty()) return match->begin;
      stage.emit(matched, !match->is_partial);
      stage.is_in_match = match->is_partial;
      offset = match->begin + matched.size();
      if (match->is_partial) return offset;
    }
    stage.emit(text.substr(offset), fragment.is_end);
    return text.size();
  };
}

/// Only patterns that are known to take linear time, and to mean the same to PCRE2 as to Oniguruma.
Step make_split_step(const Json& step) {
  const Json& pattern_object = json_object(step, "pattern");
  check(!pattern_object.contains("String"), "Split by a String is not implemented");
  const auto pattern = json_get<std::string>(pattern_object, "Regex");
  std::string llama3(kQwen2Pattern);
  unicode::replace_all(llama3, R"(|\p{N}|)", R"(|\p{N}{1,3}|)");
  check(pattern == kGpt2Pattern || pattern == llama3 || pattern == kQwen2Pattern,
        "the Split pattern {:.300} is not implemented; those of GPT-2, Llama 3 and Qwen2 are", pattern);
  // These patterns leave nothing unmatched, so keeping only the matches is the same as isolating them.
  const auto behavior = json_get<std::string>(step, "behavior");
  check(behavior == "Isolated" || (behavior == "Removed" && json_find<bool>(step, "invert").value_or(false)),
        "the Split behavior {} is not implemented", behavior);
  return make_regex_step(unicode::expand_classes(pattern));
}

}  // namespace

std::vector<const Json*> list_steps(const Json& file, const std::string& key, const std::string& list_key) {
  std::vector<const Json*> steps;
  const std::function<void(const Json&)> add = [&](const Json& step) {
    if (step.is_null()) return;
    if (get_step_type(step) == "Sequence") {
      for (const Json& inner : json_array(step, list_key)) add(inner);
    } else {
      check(steps.size() < kMaxSteps, "it has more than {} steps", kMaxSteps);
      steps.push_back(&step);
    }
  };
  if (file.contains(key)) in_context(key, [&] { add(file.at(key)); });
  return steps;
}

double get_max_growth(const Json& step) {
  const std::string type = get_step_type(step);
  const auto bytes = [&](const char* key) {
    return static_cast<double>(json_get<std::string>(step, key).size());
  };
  if (type == "NFC") return 3;
  if (type == "Prepend") return 1 + bytes("prepend");
  if (type == "Replace")
    return std::max(bytes("content") / static_cast<double>(get_replaced_text(step).size()), 1.);
  if (type == "Metaspace") return 1 + bytes("replacement");
  return type == "ByteLevel" ? 4 : 1;  // A space may go first, and each byte may become two.
}

void add_normalizer(const Json& description, std::vector<Step>& steps) {
  const std::string type = get_step_type(description);
  if (type == "NFC") {
    steps.emplace_back(normalize_nfc);
  } else if (type == "Prepend") {
    steps.push_back(make_prefix_step(json_get<std::string>(description, "prepend"), PrefixMode::always));
  } else {
    check(type == "Replace", "the normalizer {} is not implemented", type);
    std::string pattern = get_replaced_text(description);
    steps.push_back(make_replace_step(std::move(pattern), json_get<std::string>(description, "content")));
  }
}

void add_pre_tokenizer(const Json& description, std::vector<Step>& steps) {
  const std::string type = get_step_type(description);
  const auto get_flag = [&](const char* key, bool default_value) {
    return json_find<bool>(description, key).value_or(default_value);
  };
  if (type == "ByteLevel") {
    if (get_flag("add_prefix_space", true)) steps.push_back(make_prefix_step(" ", PrefixMode::if_absent));
    if (get_flag("use_regex", true)) steps.push_back(make_regex_step(unicode::expand_classes(kGpt2Pattern)));
    steps.emplace_back(map_bytes_to_alphabet);
  } else if (type == "Metaspace") {
    const std::string replacement = get_pattern_text(description, "replacement");
    steps.push_back(make_replace_step(" ", replacement));
    if (const std::string scheme = get_prepend_scheme(description); scheme != "never") {
      steps.push_back(make_prefix_step(
          replacement, scheme == "first" ? PrefixMode::if_absent_at_text_start : PrefixMode::if_absent));
    }
    if (get_flag("split", true)) steps.push_back(make_delimiter_step(replacement));
  } else if (type == "Split") {
    steps.push_back(make_split_step(description));
  } else {
    check(type == "Digits", "the pre-tokenizer {} is not implemented", type);
    steps.push_back(
        make_regex_step(unicode::get_digit_pattern() + (get_flag("individual_digits", false) ? "" : "+")));
  }
}

void AddedTokens::add(std::string_view text, const Token& token) {
  if (text.empty()) return;
  can_start_[static_cast<uint8_t>(text[0])] = true;
  has_lstrip_ = has_lstrip_ || token.lstrip;
  size_t node = 0;
  for (const char byte : text) {
    node = edges_.try_emplace(node * 256 + static_cast<uint8_t>(byte), nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  nodes_[node] = token;
}

size_t AddedTokens::split(const Fragment& fragment, Stage& stage) const {
  const std::string_view text = fragment.text;
  // `whitespace_end` keeps `rstrip` linear when the tokens are themselves white space.
  auto [offset, emitted, whitespace_end] = std::exchange(stage.cursor, {});
  const auto skip_whitespace_backward = [&](size_t end, size_t min_offset) {
    while (end > min_offset && unicode::is_space(unicode::decode_last(text.substr(0, end)).code))
      end = unicode::align_down(text, end - 1);
    return end;
  };
  const auto is_word_at = [&](size_t index) {
    return index < text.size() && unicode::is_word(unicode::decode_first(text.substr(index)).code);
  };
  const auto needs_more_text = [&](size_t end) { return end == text.size() && !fragment.is_end; };

  while (offset < text.size()) {
    const Token* token = nullptr;
    size_t scan_end = offset, token_end = offset;
    for (size_t node = 0; can_start_[static_cast<uint8_t>(text[offset])] && scan_end < text.size();) {
      const auto edge = edges_.find(node * 256 + static_cast<uint8_t>(text[scan_end]));
      if (edge == edges_.end()) break;
      node = edge->second;
      ++scan_end;
      if (nodes_[node].id >= 0) std::tie(token, token_end) = std::pair(&nodes_[node], scan_end);
    }
    if (needs_more_text(scan_end)) break;
    if (!token) {
      ++offset;
      continue;
    }
    if (token->single_word &&
        ((offset > 0 && is_word_at(unicode::align_down(text, offset - 1))) || is_word_at(token_end))) {
      offset = token_end;
      continue;
    }
    size_t end = token_end;
    if (token->rstrip) {
      end = std::max(end, whitespace_end);
      while (end < text.size() && unicode::is_space(unicode::decode_first(text.substr(end)).code))
        end += unicode::decode_first(text.substr(end)).bytes;
      if (needs_more_text(end)) break;
      whitespace_end = end;
    }
    const size_t begin = token->lstrip ? skip_whitespace_backward(offset, emitted) : offset;
    stage.emit(text.substr(emitted, begin - std::min(begin, emitted)), true);
    stage.shared.ids.push_back(token->id);
    stage.shared.has_added_token = true;
    emitted = end;
    offset = token_end;
  }

  const size_t end = has_lstrip_ && !fragment.is_end ? skip_whitespace_backward(offset, emitted) : offset;
  stage.emit(text.substr(emitted, end - std::min(end, emitted)), fragment.is_end);
  if (fragment.is_end) return text.size();
  // One more character is buffered, for the test of `single_word`.
  const size_t consumed_bytes = end > 0 ? unicode::align_down(text, end - 1) : 0;
  stage.cursor = {offset - consumed_bytes, std::max(emitted, end) - consumed_bytes,
                  whitespace_end - std::min(whitespace_end, consumed_bytes)};
  return consumed_bytes;
}

Decoder::Decoder(const Json& file) {
  std::string names;
  for (const Json* step : list_steps(file, "decoder", "decoders")) {
    const std::string type = get_step_type(*step);
    names.append(names.empty() ? "" : ", ").append(type);
    byte_level |= type == "ByteLevel";
    byte_fallback |= type == "ByteFallback";
    if (type == "Metaspace") {
      space = get_pattern_text(*step, "replacement");
      first_has_no_spaces = get_prepend_scheme(*step) != "never";
    } else if (type == "Replace") {
      space = get_replaced_text(*step);
      check(json_get<std::string>(*step, "content") == " ",
            "a Replace decoder that gives no space is not implemented");
    } else if (type == "Strip") {
      const auto count = json_get<int64_t>(*step, "start");
      check(
          json_get<std::string>(*step, "content") == " " && count <= 1 && json_get<int64_t>(*step, "stop") == 0,
          "a Strip decoder of more than one leading space is not implemented");
      strip_space = count == 1;
    }
  }
  if (names.empty()) separator += ' ';
  static const Regex kImplemented(
      "|ByteLevel|((Metaspace|Replace)(, ByteFallback)?|ByteFallback)(, Fuse(, Strip)?)?");
  check(kImplemented.full_match(names), "the decoder {:.200} is not implemented", names);
}

std::string Decoder::bytes(std::string token, bool first) const {
  if (!byte_level) {
    if (!space.empty()) unicode::replace_all(token, space, first && first_has_no_spaces ? "" : " ");
    return first ? token : separator + token;
  }
  std::string result;
  for (std::string_view remainder = token; !remainder.empty();) {
    const unicode::Character next = unicode::decode_first(remainder);
    // An added token may be ordinary text.
    if (next.code >= std::ssize(kAlphabet.bytes) || kAlphabet.bytes[next.code] < 0) return token;
    result += static_cast<char>(kAlphabet.bytes[next.code]);
    remainder.remove_prefix(next.bytes);
  }
  return result;
}

std::optional<char> Decoder::fallback_byte(std::string_view token) const {
  if (!byte_fallback || token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return {};
  uint8_t value = 0;
  if (std::from_chars(&token[3], &token[5], value, 16).ptr != &token[5]) return {};
  return static_cast<char>(value);
}

}  // namespace cairn::nn
