// The steps around BPE, each built from its part of a tokenizer.json. Encoding goes through them in this order:
// added tokens, normalizers, added tokens that are matched in normalized text, pre-tokenizers.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <unordered_map>
#include <vector>

#include "cairn/extras/text/detail/pipeline.h"
#include "cairn/tensor/io/json.h"

namespace cairn::nn {

/// The steps of `key` in `file`: none for null, and those of a Sequence, which lists them under `list_key`.
std::vector<const Json*> list_steps(const Json& file, const std::string& key, const std::string& list_key);

/// These append the steps that implement `description`.
void add_normalizer(const Json& description, std::vector<Step>& steps);
void add_pre_tokenizer(const Json& description, std::vector<Step>& steps);
/// How many times longer a step of either kind can make a text.
double get_max_growth(const Json& step);

/// Tokens that are found in the text as it is spelled, the leftmost and then the longest first.
class AddedTokens {
 public:
  struct Token {
    int64_t id = -1;
    bool single_word = false;  ///< It does not match next to a letter or digit.
    bool lstrip = false;       ///< It consumes the white space before it.
    bool rstrip = false;
  };

  void add(std::string_view text, const Token& token);
  bool empty() const { return edges_.empty(); }
  /// A `Step` that appends the tokens' ids, and emits the text between them as segments.
  size_t split(const Fragment& fragment, Stage& stage) const;

 private:
  // A trie. The key of an edge is its node's number times 256, plus a byte.
  std::vector<Token> nodes_{1};
  std::unordered_map<size_t, size_t> edges_;
  std::array<bool, 256> can_start_{};
  bool has_lstrip_ = false;
};

/// How tokens turn back into text.
struct Decoder {
  explicit Decoder(const Json& file);

  /// The bytes of a token, which for a byte-level one need not be whole characters.
  std::string bytes(std::string token, bool first) const;
  /// The value of a token like <0x0A>, if such tokens stand for bytes.
  std::optional<char> fallback_byte(std::string_view token) const;

  bool byte_level = false;
  bool byte_fallback = false;
  bool strip_space = false;  ///< Whether to drop a space at the start of the text.
  std::string separator;
  std::string space;  ///< What stands for a space.
  bool first_has_no_spaces = false;
};

}  // namespace cairn::nn
