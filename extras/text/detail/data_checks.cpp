#include "cairn/extras/text/detail/data_checks.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cairn/extras/text/detail/text_window.h"
#include "cairn/extras/text/detail/unicode.h"

namespace cairn::nn {
namespace {

constexpr std::string_view kWhitespace = " \t\r\n";

/// Whether `word` is among the space-separated `words`.
bool is_listed(std::string_view word, std::string_view words) {
  return !word.empty() && word.find(' ') == std::string_view::npos &&
         fmt::format(" {} ", words).find(fmt::format(" {} ", word)) != std::string::npos;
}

std::string to_lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(c & 0xFF));
  return result;
}

std::string_view trim(std::string_view text, std::string_view characters = kWhitespace) {
  text.remove_prefix(std::min(text.find_first_not_of(characters), text.size()));
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

/// Keys and columns that contain a part of an example's text in common data sets.
constexpr std::string_view kContentKeys =
    "prompt completion system system_prompt system_message instruction input inputs output outputs response "
    "question answer query target context history conversation conversations chosen rejected solution "
    "reasoning reasoning_content thinking";

/// Keys whose value a template or a trainer would put into the example.
constexpr std::string_view kAttachmentKeys =
    "tools functions tool_calls function_call documents chat_template_kwargs image images audio audios video "
    "videos input_ids labels loss_mask completion_mask assistant_masks train_detail";

bool is_empty(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

/// Whether the first line has the column names of a table, and prose would not.
bool has_table_header(std::string_view contents, char delimiter) {
  constexpr size_t kMaxHeaderBytes = 4096;
  const size_t header_size = contents.substr(0, kMaxHeaderBytes).find_first_of("\r\n");
  if (header_size == std::string_view::npos) return false;
  const std::string header = to_lower(contents.substr(0, header_size));
  if (header == fmt::format("sep={}", delimiter)) return true;  // Excel's declaration of the delimiter.
  int column_count = 0, known_count = 0;
  for (size_t start = 0, end = 0; start <= header.size(); start = end + 1, ++column_count) {
    end = std::min(header.find(delimiter, start), header.size());
    const std::string_view name = trim(std::string_view(header).substr(start, end - start), " \"'");
    if (is_listed(name, kContentKeys) || is_listed(name, "text messages label role content")) ++known_count;
  }
  return known_count > 1 || (known_count == 1 && column_count > 1 && header.find(' ') == std::string::npos);
}

/// In lower case, with its dot.
std::string get_extension(const std::filesystem::path& path) { return to_lower(path.extension().string()); }

/// Whether more text could complete `text` to valid JSON.
bool is_json_prefix(std::string_view text) {
  try {
    return !Json::parse(text).is_discarded();
  } catch (const Json::parse_error& error) {
    return error.byte > text.size();
  } catch (const Json::exception&) {
    return false;
  }
}

/// Empty for plain text and JSON Lines. Only the two ends of `file` are read.
std::string_view detect_format(const std::string& extension, const SpillBuffer& file) {
  constexpr int64_t kSampleBytes = 64 << 10;
  const std::string contents = file.read_string(0, kSampleBytes);
  struct Format {
    std::string_view name, extensions, signature;
  };
  constexpr std::array<Format, 9> kFormats{
      {{"CSV", ".csv .psv", ""},
       {"TSV", ".tsv .tab", ""},
       {"YAML", ".yaml .yml", "%YAML"},
       {"TOML", ".toml", ""},
       {"XML", ".xml", "<?xml"},
       {"Parquet", ".parquet", "PAR1\x15"},
       {"Arrow", ".arrow .feather", "ARROW1"},
       {"a spreadsheet or a ZIP archive", ".xlsx .xls .ods .zip", "PK\x03\x04"},
       {"a compressed file", ".gz .zst .xz .bz2", "\x1F\x8B"}}};
  for (const Format& format : kFormats) {
    if (is_listed(extension, format.extensions) ||
        (!format.signature.empty() && contents.starts_with(format.signature)))
      return format.name;
  }

  const std::string_view text = trim(contents);
  const std::string_view after_bracket = text.empty() ? text : trim(text.substr(1));
  const std::string tail = file.read_string(std::max<int64_t>(file.size() - kSampleBytes, 0), kSampleBytes);
  if (text.starts_with('[') && trim(tail).ends_with(']') && after_bracket.find_first_of("{\"[") == 0) {
    if (after_bracket[0] == '{' || (file.size() > kSampleBytes ? is_json_prefix(text) : Json::accept(text)))
      return "a JSON array";
  }
  if (text.starts_with('{')) return after_bracket.starts_with('\'') ? "Python's text for a dict" : "";
  if (has_table_header(text, '\t')) return "TSV";
  return std::ranges::any_of(std::string_view(",;|"), [&](char c) { return has_table_header(text, c); }) ? "CSV"
                                                                                                         : "";
}

/// Whether all text in `value` occurs in `text`.
bool is_repeated_in(const Json& value, std::string_view text) {
  if (value.is_null()) return true;
  if (value.is_structured())
    return std::all_of(value.begin(), value.end(),
                       [&](const Json& item) { return is_repeated_in(item, text); });
  const std::string value_text = value.is_string() ? value.get<std::string>() : value.dump();
  return text.find(trim(value_text)) != std::string_view::npos;
}

/// Attachments, and flags that ask for another loss than `is_target` implies.
void reject_common_key(const std::string& key, const Json& value, bool is_target) {
  const std::string name = to_lower(key);
  check(!is_listed(name, kAttachmentKeys), "'{}' is not implemented, and would be dropped", key);
  const bool is_weight = is_listed(name, "weight sample_weight loss_weight loss_scale");
  const bool is_mask = is_listed(name, "mask masked");
  if (!is_weight && !is_mask && !is_listed(name, "train training trainable loss label kto_tag")) return;
  const auto means = [&](bool flag) { return value == flag || value == (flag ? 1 : 0); };
  check(means(is_target != is_mask) || (is_weight && means(true)),
        "'{}' = {:.50} is not implemented: this text would {}be trained on whatever its value", key,
        value.dump(), is_target ? "" : "not ");
}

void check_utf8(const std::filesystem::path& path, const SpillBuffer& text) {
  constexpr int64_t kChunkBytes = 64 << 10;
  constexpr size_t kMaxCharacterBytes = 4;
  for (int64_t offset = 0, line_number = 1; offset < text.size();) {
    const std::string chunk = text.read_string(offset, kChunkBytes);
    const auto valid_bytes = static_cast<int64_t>(std::min(unicode::find_invalid(chunk), chunk.size()));
    line_number += std::count(chunk.begin(), chunk.begin() + valid_bytes, '\n');
    const bool is_last_chunk = offset + std::ssize(chunk) == text.size();
    // The next chunk starts at a character that this one splits.
    if (chunk.size() - valid_bytes >= (is_last_chunk ? 1 : kMaxCharacterBytes)) {
      fail("{}: line {}: the byte 0x{:02X} is not UTF-8; save the file as UTF-8", path.string(), line_number,
           static_cast<uint8_t>(chunk[valid_bytes]));
    }
    offset += valid_bytes;
  }
}

/// Whether a majority of the first lines are objects, as in JSON Lines under a comment or in a Markdown fence.
bool has_majority_of_object_lines(TextWindow& text) {
  constexpr int kMaxLineCount = 100;
  int line_count = 0, object_count = 0;
  for (int64_t begin = 0, end = 0; begin < text.size() && line_count < kMaxLineCount; begin = end + 1) {
    end = text.find_line_end(begin);
    line_count += end > begin ? 1 : 0;
    object_count += text.get_range(begin, begin + 2) == "{\"" && text.get_byte(end - 1) == '}' ? 1 : 0;
  }
  return 2 * object_count > line_count;
}

}  // namespace

bool is_json_lines(const std::filesystem::path& path, const SpillBuffer& text) {
  TextWindow window(text);
  if (is_listed(get_extension(path), ".jsonl .ndjson .json") || has_majority_of_object_lines(window))
    return true;
  const int64_t first = window.skip_whitespace(0, text.size());
  if (first == text.size() || window.get_byte(first) != '{') return false;
  const int64_t second = window.skip_whitespace(first + 1, text.size());
  return second < text.size() && window.get_byte(second) == '"';
}

void check_data_file(const std::filesystem::path& path, const SpillBuffer& text) {
  const std::string_view format = detect_format(get_extension(path), text);
  check(format.empty(),
        "{}: reading {} is not implemented; convert it to JSON Lines, with one object on each line that has "
        "'text', 'prompt' and 'completion', or 'messages'",
        path.string(), format);
  check_utf8(path, text);
}

void reject_unread_example_keys(const Json& line, std::string_view example_text) {
  for (const auto& item : line.items()) {
    if (is_empty(item.value())) continue;
    reject_common_key(item.key(), item.value(), /*is_target=*/true);
    check(!is_listed(to_lower(item.key()), kContentKeys) || is_repeated_in(item.value(), example_text),
          "'{}' is not implemented in this form of example, and would be dropped; move its value into the "
          "example's text, or remove it",
          item.key());
  }
}

void reject_unread_message_keys(const Json& message, bool is_target, std::string_view chat_template) {
  for (const auto& item : message.items()) {
    const std::string& key = item.key();
    if (key == "role" || key == "content" || is_empty(item.value())) continue;
    reject_common_key(key, item.value(), is_target);
    const auto is_in_template = [&](const char* spelling) {
      return chat_template.find(fmt::format(fmt::runtime(spelling), key)) != std::string_view::npos;
    };
    const std::array spellings{"message.{} ", "message.{}}}", "message['{}']", "message[\"{}\"]",
                               "message.get('{}'"};
    check(!is_listed(to_lower(key), "reasoning reasoning_content reasoning_details thinking thought refusal") &&
              std::ranges::none_of(spellings, is_in_template),
          "'{}' is not implemented, and would be dropped; move its value into 'content', or remove it", key);
  }
}

}  // namespace cairn::nn
