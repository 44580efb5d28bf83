#include "cairn/extras/text/detail/tokenizer_files.h"

#include <algorithm>
#include <set>

#include "cairn/extras/text/detail/json_scan.h"
#include "cairn/extras/text/detail/steps.h"
#include "cairn/extras/text/detail/template.h"
#include "cairn/extras/train/directory_transaction.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/tensor/file.h"

namespace cairn::nn {
namespace {

namespace fs = std::filesystem;

constexpr const char* kModelConfigFile = "config.json";
constexpr size_t kMinMinifiedBytes = size_t{4} << 20;
constexpr std::array kFileNames{kTokenizerFile, kTokenizerConfigFile, kSpecialTokensFile, kAddedTokensFile,
                                kChatTemplateFile};

/// A missing file is an empty object.
Json parse_file(const TokenizerFiles& files, const char* name, const fs::path& directory = {}) {
  const auto file = files.find(name);
  if (file == files.end()) return Json::object();
  return in_context((directory / name).string(), [&] {
    Json object = parse_json(file->second);
    check(object.is_object(), "the top-level value must be a JSON object");
    return object;
  });
}

/// Parses tokenizer.json except for the model's two large members, whose texts it stores in `description`.
Json parse_pipeline(const TokenizerFiles& files, const fs::path& directory, TokenizerDescription& description) {
  const auto file = files.find(kTokenizerFile);
  if (file == files.end() || std::ssize(file->second) > kMaxJsonBytes || !Json::accept(file->second))
    return parse_file(files, kTokenizerFile, directory);  // It reports the error.
  const std::string_view text = file->second, model = find_json_member(text, "model");
  std::array members{find_json_member(model, "vocab"), find_json_member(model, "merges")};
  description.vocabulary_json = members[0];
  description.merges_json = members[1];

  std::ranges::sort(members, std::less(), [](std::string_view member) { return member.data(); });
  TokenizerFiles reduced_files;
  std::string& reduced_text = reduced_files[kTokenizerFile];
  const char* begin = text.data();
  for (const std::string_view member : members) {
    if (!member.starts_with('{') && !member.starts_with('[')) continue;
    reduced_text.append(begin, member.data() + 1);
    begin = &member.back();
  }
  reduced_text.append(begin, text.data() + text.size());
  return parse_file(reduced_files, kTokenizerFile, directory);
}

std::string get_class_name(const Json& config, const Json& model_config) {
  const auto model_type = json_find<std::string>(model_config, "model_type").value_or("");
  if (model_type == "qwen2") return "Qwen2Tokenizer";
  const std::string default_name = model_type == "gpt2" ? "GPT2Tokenizer" : "TokenizersBackend";
  auto name = json_find<std::string>(config, "tokenizer_class")
                  .value_or(json_find<std::string>(model_config, "tokenizer_class").value_or(default_name));
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  return name;
}

/// The special tokens that a class has unless the configuration names others. transformers 5 also replaces the
/// file's steps by those of the class, which gives some models other ids than they were trained with.
Json get_class_tokens(const std::string& name, const Json& pipeline) {
  if (name == "TokenizersBackend" || name == "PreTrainedTokenizer") return Json::object();
  const bool is_llama = name == "LlamaTokenizer", is_qwen = name == "Qwen2Tokenizer";
  check(is_llama || is_qwen || name == "GPT2Tokenizer", "the tokenizer_class {} is not implemented", name);
  const bool is_byte_level =
      std::ranges::any_of(list_steps(pipeline, "pre_tokenizer", "pretokenizers"),
                          [](const Json* step) { return json_get<std::string>(*step, "type") == "ByteLevel"; });
  if (is_byte_level == is_llama) return Json::object();  // The class is that of another kind of vocabulary.
  if (is_llama) return {{"unk_token", "<unk>"}, {"bos_token", "<s>"}, {"eos_token", "</s>"}};
  Json tokens;
  for (const char* key : {"unk_token", "eos_token", is_qwen ? "pad_token" : "bos_token"})
    tokens[key] = "<|endoftext|>";
  return tokens;
}

/// As in transformers, the map overrides a configuration that predates "added_tokens_decoder". It only
/// completes a later one.
void merge_special_tokens_map(Json& config, const Json& token_map) {
  const bool overrides = !config.contains("added_tokens_decoder");
  for (const auto& item : token_map.items()) {
    Json& value = config[item.key()];
    if (value.is_array() && item.value().is_array()) {
      value.insert(value.end(), item.value().begin(), item.value().end());
    } else if (overrides || value.empty()) {
      value = item.value();
    }
  }
}

/// `token` is a text or an object.
Json make_special_token(const Json& token, const std::string& key) {
  // Not a braced list in a conditional, which GCC 12 destroys wrongly when an element throws.
  Json result = token.is_object() ? token : Json::object();
  if (!token.is_object()) result["content"] = json_as<std::string>(token, key);
  result["special"] = true;
  return result;
}

/// In the order in which transformers adds them. It also fills `named_tokens`.
std::vector<Json> list_special_tokens(const Json& config, std::map<std::string, std::string>& named_tokens) {
  std::vector<Json> tokens;
  const auto add_named_token = [&](const std::string& key, const Json& token) {
    tokens.push_back(make_special_token(token, key));
    named_tokens[key] = json_get<std::string>(tokens.back(), "content");
  };
  for (const char* key :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (json_present(config, key)) add_named_token(key, config.at(key));
  }
  for (const auto& item : config.items()) {
    const bool is_token = item.value().is_string() || item.value().contains("content");
    if (item.key().ends_with("_token") && is_token && !named_tokens.contains(item.key()))
      add_named_token(item.key(), item.value());
  }
  for (const char* key : kTokenListKeys) {
    if (!json_present(config, key)) continue;
    for (const Json& token : config.at(key)) tokens.push_back(make_special_token(token, key));
  }
  return tokens;
}

/// `listed_ids` is added_tokens.json.
Json list_added_tokens(const TokenizerDescription& description,
                       const std::map<std::string, int64_t>& listed_ids,
                       const std::vector<Json>& special_tokens) {
  const Json &pipeline = description.pipeline, &config = description.config;
  Json tokens = json_present(pipeline, "added_tokens") ? json_array(pipeline, "added_tokens") : Json::array();
  std::multimap<std::pair<size_t, std::string>, Json> tokens_by_id;  // Shorter numerals are smaller.
  const auto add_by_id = [&](const std::string& id, const Json& token) {
    tokens_by_id.emplace(std::pair(id.size(), id), token);
  };
  if (json_present(config, "added_tokens_decoder")) {
    for (const auto& item : json_object(config, "added_tokens_decoder").items())
      add_by_id(item.key(), item.value());
  }

  const auto get_text = [](const Json& token) { return json_get<std::string>(token, "content"); };
  std::set<std::string> texts, special_texts, named_texts;
  for (const Json& token : tokens) texts.insert(get_text(token));
  for (const auto& entry : tokens_by_id) texts.insert(get_text(entry.second));
  for (const Json& token : special_tokens) special_texts.insert(get_text(token));
  for (const auto& entry : description.named_tokens) named_texts.insert(entry.second);

  for (const auto& [text, id] : listed_ids) {
    if (texts.insert(text).second)
      add_by_id(std::to_string(id), {{"content", text}, {"special", special_texts.contains(text)}});
  }
  for (const auto& entry : tokens_by_id) tokens.push_back(entry.second);
  for (Json& token : tokens) {
    if (named_texts.contains(get_text(token))) token["special"] = true;
  }
  for (const Json& token : special_tokens) {
    if (texts.insert(get_text(token)).second) tokens.push_back(token);
  }
  return tokens;
}

std::string get_chat_template(const TokenizerFiles& files, const Json& config) {
  if (const auto file = files.find(kChatTemplateFile); file != files.end()) return clean_text(file->second);
  if (!json_present(config, "chat_template") || !config.at("chat_template").is_array()) {
    return json_find<std::string>(config, "chat_template").value_or("");
  }
  for (const Json& entry : config.at("chat_template")) {
    if (json_get<std::string>(entry, "name") == "default") return json_get<std::string>(entry, "template");
  }
  return "";
}

}  // namespace

bool contains_tokenizer_files(const fs::path& directory) {
  return std::ranges::any_of(kFileNames, [&](const char* name) { return path_exists(directory / name); });
}

TokenizerFiles read_tokenizer_files(const fs::path& directory) {
  replay_journal(directory);
  TokenizerFiles files;
  for (const char* name : kFileNames) {
    const int64_t max_bytes = std::string_view(name).ends_with(".json") ? kMaxJsonBytes : Template::kMaxBytes;
    if (path_exists(directory / name)) files[name] = read_file(directory / name, max_bytes);
  }
  // A `Tokenizer` retains its files, and half of a large one is often indentation.
  if (const auto file = files.find(kTokenizerFile);
      file != files.end() && file->second.size() > kMinMinifiedBytes && Json::accept(file->second))
    minify_json(file->second);
  if (path_exists(directory / kModelConfigFile)) {
    const Json config = read_json_object(directory / kModelConfigFile);
    files[kModelConfigFile] = Json{{"model_type", config.value("model_type", Json())},
                                   {"tokenizer_class", config.value("tokenizer_class", Json())}}
                                  .dump();
  }
  return files;
}

TokenizerFiles overlay_tokenizer_files(TokenizerFiles model_files, TokenizerFiles adapter_files) {
  const auto find_template = [](const TokenizerFiles& files) {
    return get_chat_template(files, parse_file(files, kTokenizerConfigFile));
  };
  const bool has_config = adapter_files.contains(kTokenizerConfigFile);
  const bool has_vocabulary = adapter_files.contains(kTokenizerFile);
  const bool has_template = !find_template(adapter_files).empty();
  std::string model_template = has_config && !has_template ? find_template(model_files) : "";
  for (auto& file : model_files) {
    const std::string& name = file.first;
    // Each of these would change a file of the adapter's, which it does not belong with.
    const bool is_superseded = (has_config && name == kSpecialTokensFile) ||
                               (has_vocabulary && name == kAddedTokensFile) ||
                               (has_template && name == kChatTemplateFile);
    if (!is_superseded) adapter_files.insert(std::move(file));
  }
  if (!model_template.empty()) adapter_files[kChatTemplateFile] = std::move(model_template);
  return adapter_files;
}

TokenizerDescription::TokenizerDescription(const TokenizerFiles& files, const fs::path& directory)
    : pipeline(parse_pipeline(files, directory, *this)),
      config(parse_file(files, kTokenizerConfigFile, directory)) {
  check(files.contains(kTokenizerFile),
        "{}{}there is no tokenizer.json; in Python, AutoTokenizer's save_pretrained writes one",
        directory.string(), directory.empty() ? "" : ": ");
  in_context((directory / kTokenizerFile).string(), [&] {
    json_object(pipeline, "model");
    list_steps(pipeline, "pre_tokenizer", "pretokenizers");
  });
  merge_special_tokens_map(config, parse_file(files, kSpecialTokensFile, directory));
  const Json model_config = parse_file(files, kModelConfigFile, directory);
  const Json listed_tokens = parse_file(files, kAddedTokensFile, directory);
  std::map<std::string, int64_t> listed_ids;
  in_context((directory / kAddedTokensFile).string(), [&] {
    for (const auto& item : listed_tokens.items())
      listed_ids[item.key()] = json_as<int64_t>(item.value(), item.key());
  });

  in_context((directory / kTokenizerConfigFile).string(), [&] {
    for (const char* key : {"split_special_tokens", "fix_mistral_regex"}) {
      check(!json_find<bool>(config, key).value_or(false), "{} is not implemented", key);
    }
    const Json class_tokens = get_class_tokens(get_class_name(config, model_config), pipeline);
    config.insert(class_tokens.begin(), class_tokens.end());
    const std::vector<Json> special_tokens = list_special_tokens(config, named_tokens);
    Json added_tokens = list_added_tokens(*this, listed_ids, special_tokens);
    pipeline["added_tokens"] = std::move(added_tokens);
    chat_template = get_chat_template(files, config);
  });
}

void TokenizerDescription::dump_pipeline(std::string& output, const std::function<void()>& append_vocabulary,
                                         const std::function<void()>& append_merges) const {
  const std::string text = pipeline.dump();
  const std::string_view model = find_json_member(text, "model");
  const size_t merges_offset = find_json_member(model, "merges").data() - text.data();
  const size_t vocabulary_offset = find_json_member(model, "vocab").data() - text.data();
  constexpr size_t kEmptyContainerBytes = 2;
  output.reserve(output.size() + text.size() + vocabulary_json.size() + merges_json.size() +
                 Template::kMaxBytes);
  output.append(text, 0, merges_offset);  // The keys are sorted.
  append_merges();
  output.append(text, merges_offset + kEmptyContainerBytes,
                vocabulary_offset - merges_offset - kEmptyContainerBytes);
  append_vocabulary();
  output.append(text, vocabulary_offset + kEmptyContainerBytes);
}

bool is_normalized_token(const Json& token) {
  return json_find<bool>(token, "normalized").value_or(!json_find<bool>(token, "special").value_or(false));
}

}  // namespace cairn::nn
