#include "cairn/extras/text/detail/json_scan.h"

#include <nlohmann/json.hpp>

namespace cairn::nn {
namespace {

constexpr std::string_view kWhitespace = " \t\r\n";
constexpr int64_t kBatchBytes = 16 << 10;

/// The offset of the quote that closes the string which opens at `offset`.
size_t find_string_end(std::string_view text, size_t offset) {
  for (++offset; text[offset] != '"'; ++offset) offset += text[offset] == '\\' ? 1 : 0;
  return offset;
}

/// `visit` receives each item of an array or member of an object, without the surrounding white space.
void for_each_element(std::string_view container, const auto& visit) {
  size_t begin = 1;
  for (size_t offset = 1, depth = 1; depth > 0; ++offset) {
    const char byte = container[offset];
    if (byte == '"') offset = find_string_end(container, offset);
    if (byte == '{' || byte == '[') ++depth;
    if (byte == '}' || byte == ']') --depth;
    if (depth > 1 || (depth == 1 && byte != ',')) continue;
    begin = container.find_first_not_of(kWhitespace, begin);
    if (begin < offset)
      visit(container.substr(begin, container.find_last_not_of(kWhitespace, offset - 1) + 1 - begin));
    begin = offset + 1;
  }
}

}  // namespace

std::string_view find_json_member(std::string_view object, std::string_view key) {
  std::string_view value;
  object.remove_prefix(std::min(object.find_first_not_of(" \t\r\n\xEF\xBB\xBF"), object.size()));
  if (!object.starts_with('{')) return value;
  for_each_element(object, [&](std::string_view member) {
    const size_t key_size = find_string_end(member, 0) + 1;
    if (parse_json(member.substr(0, key_size)).get<std::string>() == key)
      value = member.substr(member.find_first_not_of(" \t\r\n:", key_size));
  });
  return value;
}

int64_t count_json_elements(std::string_view container) {
  int64_t count = 0;
  for_each_element(container, [&](std::string_view /*element*/) { ++count; });
  check(count <= kMaxJsonValues, "the JSON has more than {} values", kMaxJsonValues);
  return count;
}

void for_each_json_batch(std::string_view container, const std::function<void(const Json&)>& visit) {
  std::string batch;
  const auto flush = [&] {
    visit(parse_json(batch += container.back()));
    batch.clear();
  };
  for_each_element(container, [&](std::string_view element) {
    batch += batch.empty() ? container.front() : ',';
    batch += element;
    if (std::ssize(batch) >= kBatchBytes) flush();
  });
  if (!batch.empty()) flush();
}

void minify_json(std::string& text) {
  size_t size = 0;
  for (size_t offset = 0; offset < text.size();) {
    const char byte = text[offset];
    if (byte == '\0') return void(text.erase(size, offset - size));  // The parser ignores what follows.
    const size_t end = byte == '"' ? find_string_end(text, offset) + 1 : offset + 1;
    if (byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n') ++offset;
    while (offset < end) text[size++] = text[offset++];
  }
  text.resize(size);
  text.shrink_to_fit();
}

}  // namespace cairn::nn
