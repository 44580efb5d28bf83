// UTF-8, and Unicode as Hugging Face's tokenizers 0.23 see it.
//
// That library takes its regular expressions' classes from Unicode 16, its digits from Unicode 17 and NFC from
// Unicode 9. The tables here list the differences from the Unicode 14 and later of PCRE2 and utf8proc.
#pragma once

#include <string>
#include <string_view>

namespace cairn::nn::unicode {

inline constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

struct Character {
  int32_t code = -1;  ///< Negative if the bytes form no character.
  size_t bytes = 1;   ///< If they form none, the longest run that could start one, and at least 1.
};

/// The first and last character of a text that is not empty. For `decode_last`, the text must be valid.
Character decode_first(std::string_view text);
Character decode_last(std::string_view text);
void append(std::string& text, int32_t code);

/// The start of the character that contains `offset`, which may also be the size of `text`.
size_t align_down(std::string_view text, size_t offset);

/// The offset of the first byte that is not part of a character, or `npos`.
size_t find_invalid(std::string_view text);

bool is_space(int32_t code);
bool is_word(int32_t code);

/// `pattern` for `Regex`, with `\p{L}`, `\p{N}`, `\s` and `\S` expanded. `\S` may not be in brackets.
std::string expand_classes(std::string_view pattern);
/// A pattern for one character that the Digits pre-tokenizer splits off.
std::string get_digit_pattern();

/// Normalization form C of valid text. A long run of combining marks costs only a sort.
std::string nfc(std::string_view text);
/// The last offset before which `nfc` is independent of the following text; 0 if there is none.
size_t find_last_nfc_boundary(std::string_view text);

void replace_all(std::string& text, std::string_view from, std::string_view to);

}  // namespace cairn::nn::unicode
