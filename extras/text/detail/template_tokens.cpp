#include "cairn/extras/text/detail/template_tokens.h"

#include <algorithm>
#include <cstring>

#include "cairn/extras/text/detail/unicode.h"
#include "cairn/tensor/error.h"

namespace cairn::nn::jinja {
namespace {

// This bounds the depth of the stack. The longest real templates have about 2,000 tokens.
constexpr size_t kMaxTokens = 8'000;
constexpr size_t kMaxNameBytes = 100;
constexpr std::string_view kWhitespace = " \t\n\v\f";

void check_count(const std::vector<Token>& tokens) {
  check(tokens.size() < kMaxTokens, "it has more than {} tokens", kMaxTokens);
}

std::string read_string(std::string_view& remainder) {
  constexpr std::string_view kEscapes = "ntr\\'\"", kMeanings = "\n\t\r\\'\"";
  std::string value;
  size_t offset = 1;
  for (; offset + 1 < remainder.size() && remainder[offset] != remainder[0]; ++offset) {
    if (remainder[offset] == '\\') {
      const size_t escape = kEscapes.find(remainder[++offset]);
      check(escape != std::string_view::npos, "the escape at \"{:.20}\" is not implemented",
            remainder.substr(offset - 1));
      value += kMeanings[escape];
    } else {
      value += remainder[offset];
    }
  }
  check(offset < remainder.size() && remainder[offset] == remainder[0], "a string does not end");
  remainder.remove_prefix(offset + 1);
  return value;
}

void skip_whitespace(std::string_view& remainder) {
  remainder.remove_prefix(std::min(remainder.find_first_not_of(kWhitespace), remainder.size()));
}

/// Reads the inside of a tag and its `closer`, and returns the sign before that, if any.
char read_tag(std::string_view& remainder, std::string_view closer, std::vector<Token>& tokens) {
  const auto in_name = [](char c) { return c == '_' || (c > 0 && std::isalnum(c)); };
  for (;;) {
    skip_whitespace(remainder);
    check(!remainder.empty(), "a tag does not end");
    check_count(tokens);
    const char sign = remainder[0] == '-' || remainder[0] == '+' ? remainder[0] : '\0';
    if (remainder.substr(sign ? 1 : 0).starts_with(closer)) {
      remainder.remove_prefix(sign ? 3 : 2);
      return sign;
    }
    if (remainder[0] == '\'' || remainder[0] == '"') {
      tokens.push_back({Token::string, read_string(remainder)});
      continue;
    }
    size_t size = std::find_if_not(remainder.begin(), remainder.end(), in_name) - remainder.begin();
    check(size <= kMaxNameBytes, "the name '{:.20}...' is longer than {} bytes", remainder, kMaxNameBytes);
    if (size == 0)
      size = remainder.substr(1).starts_with('=') && std::strchr("=!<>", remainder[0])
                 ? 2
                 : unicode::decode_first(remainder).bytes;
    tokens.push_back({Token::word, std::string(remainder.substr(0, size))});
    remainder.remove_prefix(size);
  }
}

}  // namespace

std::vector<Token> tokenize(std::string_view remainder) {
  std::vector<Token> tokens;
  for (bool line_start = true; !remainder.empty();) {
    check_count(tokens);
    size_t open = remainder.find('{');
    while (open < remainder.size() && remainder.substr(open + 1, 1).find_first_of("{%#") != 0)
      open = remainder.find('{', open + 1);
    std::string_view text = remainder.substr(0, open);
    if (open == std::string_view::npos) {
      tokens.push_back({Token::text, std::string(text)});
      break;
    }
    const char kind = remainder[open + 1];
    remainder.remove_prefix(open + 2);
    const size_t line = text.rfind('\n') + 1, content_end = text.find_last_not_of(kWhitespace) + 1;
    if (remainder.starts_with('-')) {
      text = text.substr(0, content_end);
    } else if (kind != '{' && !remainder.starts_with('+') && content_end <= line && (line > 0 || line_start)) {
      text = text.substr(0, line);
    }
    if (remainder.starts_with('-') || remainder.starts_with('+')) remainder.remove_prefix(1);
    if (!text.empty()) tokens.push_back({Token::text, std::string(text)});

    char sign = '\0';
    if (kind == '#') {
      const size_t close = remainder.find("#}");
      check(close != std::string_view::npos, "a comment does not end");
      if (close > 0) sign = remainder[close - 1];
      remainder.remove_prefix(close + 2);
    } else {
      tokens.push_back({Token::word, kind == '{' ? "{{" : "{%"});
      sign = read_tag(remainder, kind == '{' ? "}}" : "%}", tokens);
      tokens.push_back({Token::word, "end of tag"});
    }
    if (sign == '-') skip_whitespace(remainder);
    line_start = kind != '{' && sign != '+' && remainder.starts_with('\n');
    if (line_start) remainder.remove_prefix(1);
  }
  tokens.push_back({Token::end, "end of template"});
  return tokens;
}

}  // namespace cairn::nn::jinja
