// Reading a tokenizer's files, and combining them into one description.
#pragma once

#include <nlohmann/json.hpp>

#include "cairn/extras/text/tokenizer.h"
#include "cairn/tensor/io/json.h"

namespace cairn::nn {

inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr const char* kTokenizerConfigFile = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
inline constexpr const char* kAddedTokensFile = "added_tokens.json";
inline constexpr const char* kChatTemplateFile = "chat_template.jinja";
/// The keys of tokenizer_config.json that list special tokens without names.
inline constexpr std::array kTokenListKeys{"extra_special_tokens", "additional_special_tokens"};

/// Those that exist. A large tokenizer.json is minified. Of config.json, only the keys that name the
/// tokenizer's class are retained.
TokenizerFiles read_tokenizer_files(const std::filesystem::path& directory);
/// `adapter_files`, completed from `model_files`.
TokenizerFiles overlay_tokenizer_files(TokenizerFiles model_files, TokenizerFiles adapter_files);

/// It refers to the contents of `files`, which must outlive it.
struct TokenizerDescription {
  /// Errors name the files as if they were in `directory`.
  explicit TokenizerDescription(const TokenizerFiles& files, const std::filesystem::path& directory = {});

  /// Appends `pipeline` as `Json::dump` would. The callbacks append the vocabulary and the merges.
  void dump_pipeline(std::string& output, const std::function<void()>& append_vocabulary,
                     const std::function<void()>& append_merges) const;

  /// The texts of the model's "vocab" and "merges". They are empty containers in `pipeline`, to save memory.
  std::string_view vocabulary_json, merges_json;
  /// tokenizer.json. Its "added_tokens" also lists those of the other files, in the order in which they get
  /// their ids. A later entry for a text changes its flags.
  Json pipeline;
  /// tokenizer_config.json, with the special tokens of special_tokens_map.json and those of the class.
  Json config;
  std::map<std::string, std::string> named_tokens;  ///< "eos_token" and the like, with their texts.
  std::string chat_template;
};

/// Whether an entry of "added_tokens" is matched after the normalizers.
bool is_normalized_token(const Json& token);

}  // namespace cairn::nn
