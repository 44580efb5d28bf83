#include "cairn/extras/text/detail/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "cairn/extras/text/detail/regex.h"
#include "cairn/tensor/error.h"

namespace cairn::nn::unicode {
namespace {

// The contents of bracketed classes: a category, and what Unicode 15 and 16 added to it.
constexpr std::string_view kLetters =
    R"(\p{L}\x{1C89}-\x{1C8A}\x{A7CB}-\x{A7CD}\x{A7DA}-\x{A7DC}\x{105C0}-\x{105F3}\x{10D4A}-\x{10D65})"
    R"(\x{10D6F}-\x{10D85}\x{10EC2}-\x{10EC4}\x{1123F}-\x{11240}\x{11380}-\x{11389}\x{1138B}\x{1138E})"
    R"(\x{11390}-\x{113B5}\x{113B7}\x{113D1}\x{113D3}\x{11BC0}-\x{11BE0}\x{11F02}\x{11F04}-\x{11F10})"
    R"(\x{11F12}-\x{11F33}\x{1342F}\x{13441}-\x{13446}\x{13460}-\x{143FA}\x{16100}-\x{1611D})"
    R"(\x{16D40}-\x{16D6C}\x{18CFF}\x{1B132}\x{1B155}\x{1DF25}-\x{1DF2A}\x{1E030}-\x{1E06D})"
    R"(\x{1E4D0}-\x{1E4EB}\x{1E5D0}-\x{1E5ED}\x{1E5F0}\x{2B739}\x{2EBF0}-\x{2EE5D}\x{31350}-\x{323AF})";
constexpr std::string_view kMarks =
    R"(\p{M}\x{897}\x{CF3}\x{ECE}\x{10D69}-\x{10D6D}\x{10EFC}-\x{10EFF}\x{11241}\x{113B8}-\x{113C0}\x{113C2})"
    R"(\x{113C5}\x{113C7}-\x{113CA}\x{113CC}-\x{113D0}\x{113D2}\x{113E1}-\x{113E2}\x{11F00}-\x{11F01})"
    R"(\x{11F03}\x{11F34}-\x{11F3A}\x{11F3E}-\x{11F42}\x{11F5A}\x{13440}\x{13447}-\x{13455})"
    R"(\x{1611E}-\x{1612F}\x{1E08F}\x{1E4EC}-\x{1E4EF}\x{1E5EE}-\x{1E5EF})";
constexpr std::string_view kDecimals =
    R"(\p{Nd}\x{10D40}-\x{10D49}\x{116D0}-\x{116E3}\x{11BF0}-\x{11BF9}\x{11F50}-\x{11F59}\x{16130}-\x{16139})"
    R"(\x{16D70}-\x{16D79}\x{1CCF0}-\x{1CCF9}\x{1E4F0}-\x{1E4F9}\x{1E5F1}-\x{1E5FA})";
constexpr std::string_view kOtherNumbers = R"(\p{Nl}\p{No}\x{1D2C0}-\x{1D2D3})";
constexpr std::string_view kNumbersOfUnicode17 = R"(\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6})";
// PCRE2's own \s also has U+180E.
constexpr std::string_view kSpaces =
    R"(\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})";

/// The first and last of each range that NFC must not change: marks and composed letters that are newer than
/// Unicode 9, and U+11A7, which older versions of utf8proc drop after a Hangul syllable.
constexpr auto kInert = std::to_array<int32_t>(
    {0x7FD,   0x7FD,   0x897,   0x89F,   0x8CA,   0x8D3,   0x9FE,   0x9FE,   0xC3C,   0xC3C,
     0xD3B,   0xD3C,   0xEBA,   0xEBA,   0x11A7,  0x11A7,  0x1715,  0x1715,  0x1ABF,  0x1AFF,
     0x1DF6,  0x1DFA,  0xA82C,  0xA82C,  0x105C0, 0x105FF, 0x10D00, 0x10FFF, 0x11070, 0x11070,
     0x1133B, 0x1133B, 0x11380, 0x113FF, 0x1145E, 0x1145E, 0x11800, 0x11BFF, 0x11D00, 0x11FFF,
     0x16100, 0x1613F, 0x16D40, 0x16D7F, 0x16FF0, 0x16FF1, 0x1E08F, 0x1E7FF});

bool is_inert(int32_t code) {
  const auto found = std::lower_bound(kInert.begin(), kInert.end(), code);
  return found != kInert.end() && (*found == code || (found - kInert.begin()) % 2 == 1);
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

/// Sorts and composes decomposed characters, and moves them to `text`. utf8proc's own sort is quadratic.
void compose(std::vector<int32_t>& codes, std::string& text) {
  if (codes.size() > 1) {
    for (auto run = codes.begin(); run != codes.end();) {
      run = std::find_if(run, codes.end(), combining_class);
      const auto end = std::find_if_not(run, codes.end(), combining_class);
      if (end - run > 1) {
        std::stable_sort(run, end,
                         [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
      }
      run = end;
    }
    const auto options = static_cast<utf8proc_option_t>(static_cast<int>(UTF8PROC_COMPOSE) + UTF8PROC_STABLE);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  }
  for (const int32_t code : codes) append(text, code);
  codes.clear();
}

}  // namespace

Character decode_first(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return {};
  const size_t bytes = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  int32_t code = lead & (0x7F >> bytes);
  for (size_t i = 1; i < bytes; ++i, low = 0x80, high = 0xBF) {
    const int next = i < text.size() ? static_cast<uint8_t>(text[i]) : 0;
    if (next < low || next > high) return {-1, i};
    code = code << 6 | (next & 0x3F);
  }
  return {code, bytes};
}

Character decode_last(std::string_view text) {
  return decode_first(text.substr(align_down(text, text.size() - 1)));
}

void append(std::string& text, int32_t code) {
  if (code < 0x80) return text.push_back(static_cast<char>(code));
  std::array<utf8proc_uint8_t, 4> bytes{};
  const auto count = utf8proc_encode_char(code, bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), count);
}

size_t align_down(std::string_view text, size_t offset) {
  while (offset > 0 && offset < text.size() && (text[offset] & 0xC0) == 0x80) --offset;
  return offset;
}

size_t find_invalid(std::string_view text) {
  for (size_t offset = 0; offset < text.size();) {
    const Character next = decode_first(text.substr(offset));
    if (next.code < 0) return offset;
    offset += next.bytes;
  }
  return std::string_view::npos;
}

bool is_space(int32_t code) {
  const auto category = utf8proc_category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 || category == UTF8PROC_CATEGORY_ZS ||
         category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

bool is_word(int32_t code) {
  // The other ranges are joiners, and letters in circles and squares.
  static const Regex kWord(fmt::format(
      "[{}{}{}{}]", kLetters, kMarks, kDecimals,
      R"(\p{Nl}\p{Pc}\x{200C}\x{200D}\x{24B6}-\x{24E9}\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189})"));
  std::string text;
  append(text, code);
  return kWord.full_match(text);
}

std::string expand_classes(std::string_view pattern) {
  const std::array<std::pair<std::string_view, std::string>, 4> classes = {
      {{R"(\p{L})", std::string(kLetters)},
       {R"(\p{N})", fmt::format("{}{}", kDecimals, kOtherNumbers)},
       {R"(\s)", std::string(kSpaces)},
       {R"(\S)", fmt::format("^{}", kSpaces)}}};
  std::string result;
  bool in_brackets = false;
  while (!pattern.empty()) {
    const auto found = std::find_if(classes.begin(), classes.end(),
                                    [&](const auto& entry) { return pattern.starts_with(entry.first); });
    if (found != classes.end()) {
      result += in_brackets ? found->second : fmt::format("[{}]", found->second);
      pattern.remove_prefix(found->first.size());
    } else {
      if (pattern[0] == '[' || pattern[0] == ']') in_brackets = pattern[0] == '[';
      result += pattern[0];
      pattern.remove_prefix(1);
    }
  }
  return result;
}

std::string get_digit_pattern() {
  return fmt::format("[{}{}{}]", kDecimals, kOtherNumbers, kNumbersOfUnicode17);
}

std::string nfc(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  std::vector<int32_t> codes;
  while (!text.empty()) {
    const Character next = decode_first(text);
    text.remove_prefix(next.bytes);
    if (next.code < 0x80) {  // It never joins what precedes it.
      compose(codes, result);
      codes.push_back(next.code);
    } else if (is_inert(next.code)) {
      compose(codes, result);
      append(result, next.code);
    } else {
      std::array<int32_t, 8> parts{};
      const auto count =
          utf8proc_decompose_char(next.code, parts.data(), parts.size(), UTF8PROC_DECOMPOSE, nullptr);
      codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    }
  }
  compose(codes, result);
  return result;
}

size_t find_last_nfc_boundary(std::string_view text) {
  while (!text.empty()) {
    const Character last = decode_last(text);
    text.remove_suffix(last.bytes);
    // Only marks and Hangul jamo are reordered, or composed with a preceding character.
    const auto category = utf8proc_category(last.code);
    const bool is_mark = category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
                         category == UTF8PROC_CATEGORY_ME;
    if (!is_mark && (last.code < 0x1100 || last.code > 0x11FF)) break;
  }
  return text.size();
}

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  std::string result;
  size_t done = 0;
  for (size_t offset = text.find(from); offset != std::string::npos; offset = text.find(from, done)) {
    result.append(text, done, offset - done).append(to);
    done = offset + from.size();
  }
  if (done > 0) text = std::move(result.append(text, done));
}

}  // namespace cairn::nn::unicode
