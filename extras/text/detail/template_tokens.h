// The lexer of `Template`.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cairn::nn::jinja {

struct Token {
  enum Kind : uint8_t { text, string, word, end } kind;  ///< A word is a name, a number or a symbol.
  std::string value;
};

/// A tag becomes the word "{{" or "{%", its contents, and the word "end of tag". The last token is an `end`. As
/// with Jinja's trim_blocks and lstrip_blocks, a statement or comment takes its indent and its newline.
std::vector<Token> tokenize(std::string_view remainder);

}  // namespace cairn::nn::jinja
