#include "cairn/extras/hub/pretrained.h"

#include <nlohmann/json.hpp>
#include <set>

#include "cairn/extras/hub/cache.h"
#include "cairn/extras/hub/peft.h"
#include "cairn/extras/text/chat.h"
#include "cairn/extras/text/dataset.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/nn/piece_file.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/hash.h"

namespace cairn::nn {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
/// The files of a model directory that do not depend on its weights.
constexpr std::array kAuxiliaryFiles{kGenerationConfig,     "tokenizer.json",          "tokenizer_config.json",
                                     "tokenizer.model",     "special_tokens_map.json", "added_tokens.json",
                                     "chat_template.jinja", "chat_template.json",      "vocab.json",
                                     "merges.txt"};

std::vector<int64_t> read_end_tokens(const fs::path& path) {
  const Json settings = read_json_object(path);
  return in_context(path.string(), [&] { return json_list<int64_t>(settings, "eos_token_id"); });
}

/// Old files also contain masks and tables that the model computes.
bool is_constant(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

/// Every name of every parameter that is not an adapter's.
Named<Parameter> collect_base_parameters(Module& model) {
  std::set<const void*> added;
  for (const auto& [path, module] : model.named_modules()) {
    if (dynamic_cast<const Adapter*>(module) == nullptr) continue;
    for (const Parameter& parameter : module->parameters()) added.insert(parameter.id());
  }
  Named<Parameter> parameters = model.all_parameters();
  std::erase_if(parameters, [&](const auto& entry) { return added.contains(entry.second.id()); });
  return parameters;
}

Json make_config_json(const LanguageModel& model, DType dtype, const fs::path& base) {
  const ModelConfig model_config = get_model_config(model);
  Json config = to_hub_json(model_config);
  const std::map<DType, std::string> names{
      {DType::f16, "float16"}, {DType::bf16, "bfloat16"}, {DType::f32, "float32"}, {DType::f64, "float64"}};
  config["dtype"] = config["torch_dtype"] = names.at(dtype);
  // Null, where there is no base, or transformers would assume the ids of the original model.
  const Json original = base.empty() ? Json::object() : read_json_object(base / kConfig);
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (base.empty() || original.contains(key)) config.emplace(key, original.value(key, Json()));
  }
  if (const std::optional<int64_t> id = model_config.properties.pad_token_id) config["pad_token_id"] = *id;
  return config;
}

/// The weights of the adapted layers by parameter id, with the adapters added to each tile as it is written.
std::map<const void*, ShardEntry> make_merged_entries(Module& model) {
  std::map<const void*, ShardEntry> entries;
  for (const LoraLayer& site : find_mergeable_layers(model)) {
    ShardEntry& entry =
        entries.try_emplace(site.layer->weight.id(), make_shard_entry(site.layer->weight)).first->second;
    // Reading a sharded factor is a collective, and not every rank writes the weight.
    std::optional<LoraMerger> gathered;
    if (ParameterShard(site.lora->a).communicator() || ParameterShard(site.lora->b).communicator())
      gathered.emplace(site);
    entry.visit_tiles = [site, gathered,
                         visit_unmerged = std::move(entry.visit_tiles)](const TileVisitor& visit) {
      LoraMerger merger = gathered ? *gathered : LoraMerger(site);
      visit_unmerged([&](const Array& tile) { visit(merger.merge_next_tile(tile)); });
    };
  }
  return entries;
}

/// The tensors to save. A tied parameter is stored under its first name only.
Named<ShardEntry> make_shard_entries(Module& model, bool merge_adapters) {
  std::map<const void*, ShardEntry> merged_weights;
  if (merge_adapters) merged_weights = make_merged_entries(model);
  Named<ShardEntry> entries;
  std::set<const void*> seen;
  for (const auto& [name, parameter] : collect_base_parameters(model)) {
    if (!seen.insert(parameter.id()).second) continue;
    const auto merged = merged_weights.find(parameter.id());
    entries.emplace_back(name, merged != merged_weights.end() ? merged->second : make_shard_entry(parameter));
  }
  for (const auto& [name, buffer] : collect_persistent_buffers(model))
    entries.emplace_back(name, make_shard_entry(buffer.array()));
  return entries;
}

/// Files that go with a model are replaced along with it. Without one, files of those names are the user's own.
void check_no_unrelated_files(const fs::path& directory) {
  if (has_weights(directory)) return;
  const auto check_absent = [&](const char* name) {
    check(!path_exists(directory / name),
          "{} contains no model, and saving would overwrite its {}; use another directory", directory.string(),
          name);
  };
  check_absent(kConfig);
  std::for_each(kAuxiliaryFiles.begin(), kAuxiliaryFiles.end(), check_absent);
}

void check_adapters_merged(LanguageModel& model, const SavePretrainedOptions& options) {
  for (const auto& [path, module] : model.named_modules()) {
    const auto* const adapter = dynamic_cast<const Adapter*>(module);
    check(adapter == nullptr || !adapter->applies() ||
              (options.merge_adapters && dynamic_cast<const Lora*>(adapter) != nullptr),
          "save_pretrained: the adapter {} would be omitted; merge it, or turn it off", path);
  }
}

/// Returns `parse` of the directory's generation_config.json, or else of its config.json.
auto parse_generation_config(const fs::path& directory, const auto& parse) {
  const fs::path path = directory / (path_exists(directory / kGenerationConfig) ? kGenerationConfig : kConfig);
  const Json config = read_json_object(path);
  return in_context(path.string(), [&] { return parse(config); });
}

/// Absent if the base has no tokenizer, or one that is not implemented. Its files are then copied unchanged.
std::optional<Tokenizer> find_tokenizer_to_save(const SavePretrainedOptions& options) {
  if (options.tokenizer != nullptr) return *options.tokenizer;
  if (options.base.empty()) return {};
  try {
    return Tokenizer(options.base);
  } catch (const Error&) {
    return {};
  }
}

/// Makes generation from the model in `directory` stop at the tokens with which `TextDataset` ends its targets.
void add_stop_tokens(const fs::path& directory, const Tokenizer& tokenizer) {
  const fs::path path = directory / kGenerationConfig;
  Json config = path_exists(path) ? read_json_object(path) : Json::object();
  std::vector<int64_t> stop_tokens = json_list<int64_t>(config, "eos_token_id");
  if (stop_tokens.empty()) {
    const Json model_config = read_json_object(directory / kConfig);
    for (const char* key : {"bos_token_id", "pad_token_id"})
      config.emplace(key, model_config.value(key, Json()));
    stop_tokens = json_list<int64_t>(model_config, "eos_token_id");
  }
  const size_t original_count = stop_tokens.size();
  for (const std::optional<int64_t> token : {tokenizer.eos_id(), ChatFormat::find_end_of_turn(tokenizer)}) {
    if (token && std::ranges::count(stop_tokens, *token) == 0) stop_tokens.push_back(*token);
  }
  if (stop_tokens.size() == original_count) return;
  config["eos_token_id"] = stop_tokens;
  config.erase("_from_model_config");  // With it, transformers may prefer the ids of config.json.
  write_json(path, config);
}

}  // namespace

Pretrained::Pretrained(const std::string& name) : directory_(find_in_hub(name, kConfig)) {
  const Json settings = read_json_object(directory_ / kConfig);
  config_ = in_context((directory_ / kConfig).string(), [&] { return parse_model_config(settings); });
  if (path_exists(directory_ / kGenerationConfig))
    end_tokens_ = read_end_tokens(directory_ / kGenerationConfig);
  if (end_tokens_.empty()) end_tokens_ = read_end_tokens(directory_ / kConfig);
  files_ = open_weights(directory_);
}

Sampling Pretrained::sampling(bool force_sampling) const {
  return parse_generation_config(directory_,
                                 [&](const Json& config) { return parse_sampling(config, force_sampling); });
}

std::optional<int64_t> Pretrained::get_max_new_tokens(int64_t prompt_length) const {
  return parse_generation_config(
      directory_, [&](const Json& config) { return parse_max_new_tokens(config, prompt_length); });
}

DType Pretrained::dtype() const {
  std::map<DType, int64_t> counts{{DType::f32, 0}};
  for (const auto& [name, file] : files_) {
    if (!is_constant(name)) counts[file->entry(name).dtype] += file->entry(name).shape.product();
  }
  return std::max_element(counts.begin(), counts.end(), [](auto& a, auto& b) { return a.second < b.second; })
      ->first;
}

std::string Pretrained::compute_checksum(const Communicator* peers) const {
  const int rank_count = peers != nullptr ? peers->size() : 1;
  const auto hash_local_tensors = [&] {
    uint64_t sum = 0;  // Addition commutes, so the result does not depend on rank_count.
    int index = 0;
    for (const auto& [name, file] : files_) {
      if (index++ % rank_count == get_rank(peers))
        sum += hash_bytes(name + format_hash(file->hash_tensor(name)));
    }
    return std::to_string(sum);
  };
  uint64_t sum = hash_bytes(to_hub_json(config_).dump());
  for (const std::string& partial_sum : run_on_all_ranks(peers, "hash the weights", hash_local_tensors))
    sum += std::stoull(partial_sum);
  return format_hash(sum);
}

std::string Pretrained::fingerprint() const {
  std::string sample = to_hub_json(config_).dump();
  for (const auto& [name, file] : files_) {
    const SafetensorsReader::Entry& entry = file->entry(name);
    const int64_t count = std::min<int64_t>(entry.shape.product(), 256);
    const size_t end = sample.size();
    sample.resize(end + count * size_of(entry.dtype));
    file->read_elements(name, 0, count, reinterpret_cast<std::byte*>(sample.data() + end));
  }
  return nn::fingerprint(sample);
}

std::unique_ptr<LanguageModel> Pretrained::build(const PretrainedOptions& options) const {
  std::unique_ptr<LanguageModel> model = in_context((directory_ / kConfig).string(), [&] {
    check_model_fits_files(files_, config_.properties.layer_count, config_.properties.max_vector_length);
    const DeferInit defer;
    return config_.make_model();
  });
  match(*model);
  model->to(options.device, options.dtype);
  if (options.load_adapter && contains_adapter(directory_)) PeftAdapter(directory_).add_to(*model);
  model->eval();
  return model;
}

std::vector<std::pair<Parameter, std::vector<Pretrained::Stored>>> Pretrained::match(
    LanguageModel& model) const {
  std::vector<std::pair<Parameter, std::vector<Stored>>> matches;
  std::vector<std::string> first_names;
  std::map<const void*, size_t> positions;
  auto unused = files_;
  for (const auto& [name, parameter] : collect_base_parameters(model)) {
    const auto [position, is_new] = positions.emplace(parameter.id(), matches.size());
    if (is_new) {
      matches.push_back({parameter, {}});
      first_names.push_back(name);
    }
    // A file that was saved from the trunk alone lacks the first part of each name.
    const auto found = unused.find(unused.contains(name) ? name : name.substr(name.find('.') + 1));
    if (found == unused.end()) continue;
    const SafetensorsReader::Entry& entry = found->second->entry(found->first);
    check(is_floating(entry.dtype) && entry.shape == logical_shape(parameter),
          "{}: {} is {} {}, but {} needs floats of shape {}", found->second->path().string(), found->first,
          entry.dtype, entry.shape, kConfig, logical_shape(parameter));
    matches[position->second].second.push_back({found->second, found->first});
    unused.erase(found);
  }
  for (size_t i = 0; i < matches.size(); ++i)
    check(!matches[i].second.empty(), "{}: the weights lack {}", directory_.string(), first_names[i]);
  for (const auto& [name, buffer] : collect_persistent_buffers(model)) {
    check(unused.erase(name) > 0, "{}: the weights lack {}", directory_.string(), name);
    const SafetensorsReader::Entry& entry = files_.at(name)->entry(name);
    check(entry.shape == buffer.shape() && is_floating(entry.dtype) == is_floating(buffer.dtype()),
          "{}: {} is {} {}, but {} needs {} {}", directory_.string(), name, entry.dtype, entry.shape, kConfig,
          buffer.dtype(), buffer.shape());
  }
  for (const auto& entry : unused) {
    check(is_constant(entry.first), "{}: the model that {} describes has no {:.200}",
          entry.second->path().string(), kConfig, entry.first);
  }
  return matches;
}

void Pretrained::load_into(LanguageModel& model) const {
  check_unmerged(model, "load_into");
  const auto matches = match(model);
  const auto make_reader = [](const Stored& stored, const Parameter& parameter, DType dtype) {
    return make_shard_reader(stored.file, stored.name, parameter, dtype);
  };
  for (const auto& [parameter, copies] : matches) {
    for (size_t i = 1; i < copies.size(); ++i) {
      check(have_equal_elements(make_reader(copies[0], parameter, DType::f64),
                                make_reader(copies[i], parameter, DType::f64), parameter.piece_range().count),
            "{}: {} and {} differ, though {} ties them; set tie_word_embeddings to false", directory_.string(),
            copies[0].name, copies[i].name, kConfig);
    }
  }
  for (const auto& [parameter, copies] : matches)
    ParameterShard(parameter).assign_reader(make_reader(copies[0], parameter, parameter.dtype()));
  StateDict buffers = model.persistent_buffers();
  for (auto& [name, buffer] : buffers) buffer = Tensor(files_.at(name)->read(name));
  model.load_state_dict(buffers, {.strict = false});
}

std::unique_ptr<LanguageModel> load_pretrained(const std::string& name, const PretrainedOptions& options) {
  const Pretrained pretrained(name);
  std::unique_ptr<LanguageModel> model =
      pretrained.build({.dtype = options.dtype, .device = options.device, .load_adapter = false});
  pretrained.load_into(*model);
  // After the weights, since `load_lora` also compares or replaces those that the adapter stores.
  if (options.load_adapter && contains_adapter(pretrained.folder())) load_lora(*model, pretrained.folder());
  return model;
}

void save_pretrained(LanguageModel& model, const fs::path& directory, const SavePretrainedOptions& options) {
  check_adapters_merged(model, options);  // Before the directory is created.
  DirectoryTransaction transaction(directory, options.peers);
  stage_pretrained(model, transaction, options);
  transaction.commit();
}

void stage_pretrained(LanguageModel& model, DirectoryTransaction& transaction,
                      const SavePretrainedOptions& options) {
  check_adapters_merged(model, options);
  transaction.run_on_first_rank([&] {
    const fs::path& staging_directory = transaction.get_staging_directory();
    check(!contains_adapter(transaction.get_directory()),
          "save_pretrained: {} has an adapter, which would be applied to the saved model on loading",
          transaction.get_directory().string());
    const DType dtype = model.head().weight.dtype();
    write_json(staging_directory / kConfig,
               in_context("save_pretrained", [&] { return make_config_json(model, dtype, options.base); }));
    if (options.base.empty()) return;
    check_no_unrelated_files(transaction.get_directory());
    for (const char* name : kAuxiliaryFiles) {
      transaction.remove_on_commit(name);  // One that the base lacks is another model's.
      if (path_exists(options.base / name))
        write_file(staging_directory / name, read_file(options.base / name, kMaxJsonBytes));
    }
  });
  if (const std::optional<Tokenizer> tokenizer = find_tokenizer_to_save(options)) {
    stage_tokenizer(*tokenizer, transaction);
    transaction.run_on_first_rank([&] { add_stop_tokens(transaction.get_staging_directory(), *tokenizer); });
  }
  stage_weights(transaction, make_shard_entries(model, options.merge_adapters), options.max_file_bytes);
}

}  // namespace cairn::nn
