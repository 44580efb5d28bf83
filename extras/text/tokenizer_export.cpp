// Writing a tokenizer, in files from which transformers builds the same steps and ids.
#include <set>

#include "cairn/extras/text/detail/tokenizer_files.h"
#include "cairn/extras/train/directory_transaction.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/tensor/file.h"

namespace cairn::nn {
namespace {

/// One entry for each id, with every flag that the tokenizers library requires.
std::map<int64_t, Json> collect_added_tokens(const Tokenizer& tokenizer, const Json& entries) {
  std::map<int64_t, Json> tokens;
  for (const Json& entry : entries) {
    const auto text = json_get<std::string>(entry, "content");
    const std::optional<int64_t> id = tokenizer.id_of(text);
    if (text.empty() || !id) continue;
    Json& token = tokens[*id];
    token["special"] = token["special"] == true || json_find<bool>(entry, "special").value_or(false);
    token["content"] = text;
    token["normalized"] = is_normalized_token(entry);
    for (const char* flag : {"single_word", "lstrip", "rstrip"})
      token[flag] = json_find<bool>(entry, flag).value_or(false);
  }
  return tokens;
}

/// Removes each setting with which transformers 4 or 5 would change the steps of tokenizer.json.
Json make_generic_config(const TokenizerDescription& description) {
  Json config = description.config;
  for (const char* key :
       {"add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "auto_map", "from_slow"})
    config.erase(key);
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  // transformers 4 overwrites the pre-tokenizer's value with this one, and would also return token_type_ids.
  if (const Json* step = json_present(description.pipeline, "pre_tokenizer");
      step && step->contains("add_prefix_space"))
    config["add_prefix_space"] = step->at("add_prefix_space");
  config.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));

  for (const auto& [key, text] : description.named_tokens) config[key] = text;
  std::set<std::string> listed_texts;
  for (const char* key : kTokenListKeys) {
    if (!json_present(config, key) || (config[key].is_object() && !config[key].empty())) continue;
    for (const Json& token : config[key])
      listed_texts.insert(json_as<std::string>(token.is_object() ? token.at("content") : token, key));
    config.erase(key);
  }
  if (!listed_texts.empty()) config["additional_special_tokens"] = listed_texts;
  return config;
}

}  // namespace

void stage_tokenizer(const Tokenizer& tokenizer, DirectoryTransaction& transaction) {
  transaction.run_on_first_rank([&] {
    const std::filesystem::path& directory = transaction.get_staging_directory();
    for (const char* name : {kSpecialTokensFile, kAddedTokensFile, kChatTemplateFile}) {
      remove_file(directory / name);
      transaction.remove_on_commit(name);
    }

    TokenizerDescription description(tokenizer.get_files());
    Json config = make_generic_config(description);
    Json& entries = description.pipeline["added_tokens"];
    std::map<int64_t, Json> tokens = collect_added_tokens(tokenizer, entries);
    entries = Json::array();
    config["added_tokens_decoder"] = Json::object();
    for (auto& [id, token] : tokens) {
      config["added_tokens_decoder"][std::to_string(id)] = token;
      token["id"] = id;
      entries.push_back(token);
    }
    if (tokenizer.get_files().contains(kChatTemplateFile)) {
      config.erase("chat_template");
      write_file(directory / kChatTemplateFile, description.chat_template);
    }
    std::string pipeline_json;
    description.dump_pipeline(
        pipeline_json, [&] { pipeline_json += description.vocabulary_json; },
        [&] { pipeline_json += description.merges_json; });
    write_file(directory / kTokenizerFile, pipeline_json);
    write_json(directory / kTokenizerConfigFile, config);
  });
}

void save_tokenizer(const Tokenizer& tokenizer, const std::filesystem::path& directory) {
  DirectoryTransaction transaction(directory);
  stage_tokenizer(tokenizer, transaction);
  transaction.commit();
}

}  // namespace cairn::nn
