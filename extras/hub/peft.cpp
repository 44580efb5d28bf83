#include "cairn/extras/hub/peft.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "cairn/autograd/ops/reductions.h"
#include "cairn/extras/hub/cache.h"
#include "cairn/extras/hub/weight_files.h"
#include "cairn/extras/models/language_model.h"
#include "cairn/extras/text/detail/regex.h"
#include "cairn/extras/train/directory_transaction.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/nn/piece_file.h"
#include "cairn/tensor/file.h"

namespace cairn::nn {
namespace {

namespace fs = std::filesystem;

/// The keys of rank_pattern and alpha_pattern, in the order of the file.
using KeysInOrder = std::map<std::string, std::vector<std::string>>;

constexpr const char* kConfig = "adapter_config.json";
constexpr const char* kWeights = "adapter_model.safetensors";
/// In the metadata of a file whose `base_layer` weights were trained. PEFT also stores some that were not.
constexpr const char* kTrainedBaseKey = "cairn:trained_base_layers";

std::string make_tensor_name(const std::string& path, std::string_view part) {
  return fmt::format("base_model.model.{}.{}.weight", path, part);
}

/// Any setting that is not known to be harmless must be off. So those of later versions of PEFT are rejected
/// too.
void reject_unimplemented(const Json& config) {
  const auto type = json_get<std::string>(config, "peft_type");
  check(type == "LORA", "peft_type = \"{:.100}\" is not implemented; LORA is", type);
  static const std::set<std::string> accepted{
      "peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "target_modules", "exclude_modules",
      "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern",
      // These have no effect. PEFT also takes the layout from the layer, regardless of fan_in_fan_out.
      "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version",
      "fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "merge_weights"};
  for (const auto& item : config.items()) {
    const Json& value = item.value();
    const bool is_off = value.empty() || value == false || value == "none";
    // The other ways to start an adapter also rewrite the base weights.
    const bool preserves_base_weights =
        item.key() == "init_lora_weights" &&
        (value == true || value == "gaussian" || value == "eva" || value == "orthogonal");
    check(is_off || preserves_base_weights || accepted.contains(item.key()),
          "{:.100} = {:.100} is not implemented", item.key(), value.dump());
  }
}

/// A setting that names modules: a list of the ends of their paths, or a regular expression for the full path.
class ModuleMatcher {
 public:
  ModuleMatcher(const Json& config, const std::string& key) {
    const std::vector<std::string> names = json_list<std::string>(config, key);
    if (!names.empty() && config.at(key).is_string()) {
      pattern_.emplace(names[0]);
    } else {
      suffixes_.insert(names.begin(), names.end());
    }
  }
  bool matches(std::string_view path) const {
    if (pattern_) return pattern_->full_match(path);
    for (; !is_listed(path); path.remove_prefix(path.find('.') + 1)) {
      if (path.find('.') == std::string_view::npos) return false;
    }
    return true;
  }
  bool is_listed(std::string_view end) const { return suffixes_.contains(end); }

 private:
  std::optional<Regex> pattern_;
  std::set<std::string, std::less<>> suffixes_;
};

/// Matches the paths inside the blocks that `layers_to_transform` lists; absent if it lists none.
std::optional<Regex> make_block_pattern(const Json& config) {
  const std::vector<int64_t> numbers = json_list<int64_t>(config, "layers_to_transform");
  if (numbers.empty()) return {};
  std::vector<std::string> is_listed = json_list<std::string>(config, "layers_pattern");
  if (is_listed.empty()) is_listed.emplace_back("[^.]*");
  return Regex(fmt::format(R"(.*\.({})\.({})\..*)", fmt::join(is_listed, "|"), fmt::join(numbers, "|")));
}

std::vector<std::string> find_target_paths(Module& model, const Json& config) {
  const Json targets = config.value("target_modules", Json());
  check(!targets.empty(), "'target_modules' is missing");
  std::set<std::string> linears;
  if (targets == "all-linear") {
    for (const std::string& path : find_linears(model, {"all-linear"})) linears.insert(path);
  }
  const ModuleMatcher included(config, "target_modules"), excluded(config, "exclude_modules");
  const std::optional<Regex> blocks = make_block_pattern(config);
  std::vector<std::string> paths;
  for (const auto& [path, module] : model.named_modules()) {
    if (path.empty() || dynamic_cast<Adapter*>(module) != nullptr || excluded.matches(path)) continue;
    if (!included.matches(path) && !linears.contains(path)) continue;
    if (blocks && !blocks->full_match(path) && !included.is_listed(path)) continue;
    check(dynamic_cast<Linear*>(module) != nullptr,
          "target_modules names {}, and LoRA on {} is not implemented", path, module->type_name());
    paths.push_back(path);
  }
  check(!paths.empty(), "target_modules = {:.200} names no layer of this {}", targets.dump(),
        model.type_name());
  return paths;
}

std::map<std::string, LoraOptions> find_target_layers(Module& model, const Json& config,
                                                      const KeysInOrder& keys) {
  const LoraOptions defaults{.rank = json_find<int64_t>(config, "r").value_or(8),
                             .alpha = json_find<double>(config, "lora_alpha").value_or(8),
                             .dropout = json_find<double>(config, "lora_dropout").value_or(0),
                             .rslora = json_find<bool>(config, "use_rslora").value_or(false)};
  std::map<std::string, LoraOptions> layers;
  for (const std::string& path : find_target_paths(model, config)) layers[path] = defaults;

  const auto apply_patterns = [&]<class T>(const std::string& key, T LoraOptions::*setting) {
    if (config.value(key, Json()).empty()) return;
    const Json& patterns = json_object(config, key);
    std::set<std::string> matched_paths;  // The first pattern wins.
    for (const std::string& text : keys.at(key)) {
      const Regex pattern(fmt::format(R"((.*\.)?({})$)", text));
      for (auto& [path, options] : layers) {
        if (!matched_paths.contains(path) && pattern.full_match(path) && matched_paths.insert(path).second)
          options.*setting = json_as<T>(json_member(patterns, text), key);
      }
    }
  };
  apply_patterns("rank_pattern", &LoraOptions::rank);
  apply_patterns("alpha_pattern", &LoraOptions::alpha);
  return layers;
}

fs::path find_weights_file(const fs::path& directory) {
  check(path_exists(directory / kWeights), "{} has no {}{}", directory.string(), kWeights,
        path_exists(directory / "adapter_model.bin")
            ? "; adapter_model.bin is not implemented, so load it in PEFT and save it again"
            : download_hint(directory));
  return directory / kWeights;
}

/// The last names of the layers if those name no other module, and otherwise their full paths.
std::set<std::string> find_shortest_targets(Module& model, const std::vector<LoraLayer>& sites) {
  const auto last_name = [](const std::string& path) { return path.substr(path.rfind('.') + 1); };
  std::set<std::string> paths, suffixes;
  for (const LoraLayer& site : sites) {
    paths.insert(site.path);
    suffixes.insert(last_name(site.path));
  }
  for (const auto& entry : model.named_modules()) {
    if (suffixes.contains(last_name(entry.first)) && !paths.contains(entry.first)) return paths;
  }
  return suffixes;
}

Json make_config_json(Module& model, const std::vector<LoraLayer>& sites, const std::string& base_model) {
  const auto number = [](double x) {
    return x == std::floor(x) && std::abs(x) < 1e15 ? Json(static_cast<int64_t>(x)) : Json(x);
  };
  const LoraOptions& defaults = sites[0].lora->options;
  Json config{{"peft_type", "LORA"},
              {"task_type", dynamic_cast<LanguageModel*>(&model) != nullptr ? Json("CAUSAL_LM") : Json()},
              {"base_model_name_or_path", base_model.empty() ? Json() : Json(base_model)},
              {"inference_mode", true},
              {"r", defaults.rank},
              {"lora_alpha", number(defaults.alpha)},
              {"lora_dropout", defaults.dropout},
              {"use_rslora", defaults.rslora},
              {"bias", "none"},
              {"fan_in_fan_out", sites[0].layer->layout == WeightLayout::in_out},
              {"target_modules", find_shortest_targets(model, sites)}};
  for (const LoraLayer& site : sites) {
    const LoraOptions& options = site.lora->options;
    check(options.dropout == defaults.dropout && options.rslora == defaults.rslora,
          "save_lora: {} and {} differ in dropout or rslora, which PEFT's files cannot represent",
          sites[0].path, site.path);
    const std::string pattern = fmt::format("^{}", site.path);
    if (options.rank != defaults.rank) config["rank_pattern"][pattern] = options.rank;
    if (options.alpha != defaults.alpha) config["alpha_pattern"][pattern] = number(options.alpha);
  }
  return config;
}

/// PEFT's name for the model's parameter or buffer `name`. It wraps the layers at `adapted_paths`.
std::string make_state_key(const std::string& name, const std::set<std::string>& adapted_paths) {
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos || !adapted_paths.contains(name.substr(0, dot)))
    return "base_model.model." + name;
  return fmt::format("base_model.model.{}.base_layer{}", name.substr(0, dot), name.substr(dot));
}

std::vector<LoraLayer> find_layers_to_save(Module& model, const std::string& name) {
  std::vector<LoraLayer> sites = lora_layers(model, name);
  check(!sites.empty(), "save_lora: the model has no adapter called '{}'", name);
  check(!sites[0].lora->is_consumed(), "save_lora: the adapter '{}' was merged permanently, which reset it",
        name);
  return sites;
}

}  // namespace

bool contains_adapter(const fs::path& directory) { return path_exists(directory / kConfig); }

struct PeftAdapter::Config {
  explicit Config(const fs::path& path) {
    std::string setting;
    settings = read_json_object(path, [&](const std::string& key, int depth) {
      if (depth == 1) setting = key;
      if (depth == 2 && (setting == "rank_pattern" || setting == "alpha_pattern")) keys[setting].push_back(key);
    });
    in_context(path.string(), [&] { reject_unimplemented(settings); });
  }

  Json settings;
  KeysInOrder keys;
};

PeftAdapter::PeftAdapter(const std::string& name)
    : directory_(find_in_hub(name, kConfig)),
      config_(std::make_shared<const Config>(directory_ / kConfig)),
      weights_(find_weights_file(directory_)) {}

void PeftAdapter::add_to(Module& model, const std::string& name) const {
  load(model, name, /*allow_base_parameters=*/false);
}

void PeftAdapter::load(Module& model, const std::string& name, bool allow_base_parameters) const {
  const auto layers = in_context((directory_ / kConfig).string(),
                                 [&] { return find_target_layers(model, config_->settings, config_->keys); });
  const std::string file = weights_.path();
  auto unused = weights_.entries();
  std::map<std::string, Tensor> values;
  std::set<std::string> adapted_paths;
  for (const auto& [path, module] : model.named_modules()) {
    if (!layers.contains(path)) continue;
    const auto& layer = dynamic_cast<const Linear&>(*module);
    const int64_t rank = layers.at(path).rank;
    for (const auto& [part, shape] : {std::pair("lora_A", Shape{rank, layer.in_features()}),
                                      {"lora_B", Shape{layer.out_features(), rank}}}) {
      const std::string key = make_tensor_name(path, part);
      check(unused.erase(key) > 0, "{} lacks {}; is the adapter for another model?", file, key);
      const SafetensorsReader::Entry& entry = weights_.entry(key);
      check(is_floating(entry.dtype) && entry.shape == shape,
            "{}: {} is {} {}, but rank {} on this model needs floats of shape {}; is the adapter for another "
            "model?",
            file, key, entry.dtype, entry.shape, rank, shape);
      values[key] = Tensor(weights_.read(key));
    }
    if (!weights_.metadata().contains(kTrainedBaseKey)) unused.erase(make_tensor_name(path, "base_layer"));
    adapted_paths.insert(path);
  }

  StateDict changed_state;
  // Returns whether the file has the tensor. `get_current` is called only then, since it may be costly.
  const auto read_state = [&](const std::string& state_name, const auto& get_current) {
    const std::string key = make_state_key(state_name, adapted_paths);
    if (unused.erase(key) == 0) return false;
    const Tensor current = get_current();
    const SafetensorsReader::Entry& entry = weights_.entry(key);
    check(entry.shape == current.shape() && is_floating(entry.dtype) == is_floating(current.dtype()),
          "{}: {} is {} {}, but the model's is {} {}", file, key, entry.dtype, entry.shape, current.dtype(),
          current.shape());
    const Tensor stored = Tensor(weights_.read(key, current.device())).to(current.dtype());
    if (equal(stored, current)) return true;
    check(lora_layers(model).empty(),
          "{}: {} differs from the model's, and loading it would change the model's other adapters", file, key);
    changed_state[state_name] = stored;
    return true;
  };
  for (const auto& entry : collect_persistent_buffers(model))
    read_state(entry.first, [&] { return entry.second; });
  Parameters trained_parameters;
  for (const auto& entry : allow_base_parameters ? model.all_parameters() : Named<Parameter>()) {
    if (read_state(entry.first, [&] { return entry.second.value(); }))
      trained_parameters.push_back(entry.second);
  }
  if (!unused.empty())
    fail("{}: {:.200} is not part of LoRA on this model's target_modules", file, unused.begin()->first);

  add_lora_by_path(model, layers, name);
  if (!changed_state.empty()) model.load_state_dict(changed_state, {.strict = false});
  for (const Parameter& parameter : trained_parameters) parameter.requires_grad_();
  for (const LoraLayer& site : lora_layers(model, name)) {
    site.lora->a.assign(std::move(values.at(make_tensor_name(site.path, "lora_A"))));
    site.lora->b.assign(std::move(values.at(make_tensor_name(site.path, "lora_B"))));
  }
}

void PeftAdapter::check_base(Module& model) const {
  if (weights_.metadata().contains(kTrainedBaseKey)) return;
  for (const auto& [path, module] : model.named_modules()) {
    const auto* const layer = dynamic_cast<const Linear*>(module);
    const std::string key = make_tensor_name(path, "base_layer");
    if (layer == nullptr || !weights_.entries().contains(key)) continue;
    const DType stored_dtype = weights_.entry(key).dtype;
    const ElementReader read =
        make_shard_reader(std::make_shared<SafetensorsReader>(weights_), key, layer->weight, stored_dtype);
    int64_t first = 0;
    visit_tiles(ParameterShard(layer->weight).get_value(), [&](const Array& tile) {
      const Tensor stored(Array::empty(tile.shape(), stored_dtype)), current(tile.to(Device{}));
      read(std::exchange(first, first + tile.numel()), tile.numel(), stored.array().bytes());
      // Either side may have been rounded to 16 bits.
      check(equal(stored.to(current.dtype()), current) || equal(stored, current.to(stored_dtype)),
            "{}: {} differs from the model's weight, and replacing that is not implemented",
            weights_.path().string(), key);
    });
  }
}

void load_lora(Module& model, const std::string& directory, const std::string& name) {
  const PeftAdapter adapter(directory);
  adapter.check_base(model);
  adapter.load(model, name, /*allow_base_parameters=*/true);
}

void save_lora(Module& model, const fs::path& directory, const SaveLoraOptions& options) {
  find_layers_to_save(model, options.name);  // Throws before the directory is created.
  DirectoryTransaction transaction(directory, options.peers);
  stage_lora(model, transaction, options);
  transaction.commit();
}

void stage_lora(Module& model, DirectoryTransaction& transaction, const SaveLoraOptions& options) {
  const std::vector<LoraLayer> sites = find_layers_to_save(model, options.name);
  const Json config = make_config_json(model, sites, options.base_model);
  ShardEntries entries;
  std::set<std::string> adapted_paths;
  for (const LoraLayer& site : sites) {
    entries[make_tensor_name(site.path, "lora_A")] = make_shard_entry(site.lora->a);
    entries[make_tensor_name(site.path, "lora_B")] = make_shard_entry(site.lora->b);
    adapted_paths.insert(site.path);
    // An unfrozen weight is saved too, and would already contain the adapter.
    if (site.layer->weight.requires_grad()) check_unmerged(*site.layer, "save_lora");
  }
  std::set<const void*> adapter_ids;
  for (const LoraLayer& site : lora_layers(model)) adapter_ids.insert({site.lora->a.id(), site.lora->b.id()});
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.requires_grad() && !adapter_ids.contains(parameter.id()))
      entries[make_state_key(name, adapted_paths)] = make_shard_entry(parameter);
  }
  for (const auto& [name, buffer] : collect_persistent_buffers(model))
    entries[make_state_key(name, adapted_paths)] = make_shard_entry(buffer.array());

  const fs::path& staging_directory = transaction.get_staging_directory();
  Metadata metadata{{"format", "pt"}};
  for (const std::string& path : adapted_paths) {
    if (entries.contains(make_tensor_name(path, "base_layer"))) metadata[kTrainedBaseKey] = "true";
  }
  write_pieces(staging_directory / kWeights, entries, transaction.get_communicator(), metadata);
  transaction.run_on_first_rank([&] { write_json(staging_directory / kConfig, config); });
  if (options.tokenizer != nullptr) stage_tokenizer(*options.tokenizer, transaction);
}

}  // namespace cairn::nn
