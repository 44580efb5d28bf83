// The registry of the architectures that `load_pretrained` and `save_pretrained` know.
//
//   nn::register_architecture<MyModel, MyBlock, MyConfig>(
//       {.model_types = {"my_model"}, .parse_config = parse, .serialize_config = serialize, .get_properties =
//       get});
//
// examples/custom_architecture.cpp is a complete program.
#pragma once

#include <any>
#include <typeindex>

#include "cairn/checkpoint/modules.h"
#include "cairn/extras/models/language_model.h"
#include "cairn/tensor/io/json.h"

namespace cairn::nn {

/// What loaders and training programs need to know about a model before it is constructed.
struct ModelProperties {
  int64_t vocab_size = 0;
  int64_t position_count = 0;
  /// Whether a sequence longer than `position_count` is an error, as with learned position embeddings.
  bool has_position_table = false;
  /// The blocks that have weights of their own, and the longest norm or bias of one. `DeferInit` does not defer
  /// those vectors, so a configuration is rejected if its weight files are too small to contain them.
  int64_t layer_count = 0, max_vector_length = 0;
  /// If the model uses one, it is saved in place of the base directory's.
  std::optional<int64_t> pad_token_id{};
};

/// The configuration of a model of any registered architecture.
struct ModelConfig {
  /// The architecture's own configuration, such as a `LlamaConfig`. Null if it has another type.
  template <class Config>
  const Config* get_if() const {
    return std::any_cast<Config>(&value);
  }

  std::any value{};
  ModelProperties properties{};
  ModuleSelection blocks{};  ///< The units to checkpoint and to shard.
  std::function<std::unique_ptr<LanguageModel>()> make_model{};
  std::function<Json()> serialize{};
};

/// How a `Config` corresponds to a config.json.
template <class Config>
struct Architecture {
  /// The values of "model_type" that it loads. The first is saved, unless `serialize_config` sets that key.
  std::vector<std::string> model_types{};
  /// It should throw for a setting that would change the result and that the model does not implement.
  std::function<Config(const Json&)> parse_config{};
  std::function<Json(const Config&)> serialize_config{};
  std::function<ModelProperties(const Config&)> get_properties{};
};

/// Makes `Model` loadable and savable, until the process exits. It has a constructor from a `Config`, and a
/// public member `config`. Its parameters and persistent buffers have the names of the tensors in its files.
/// `Block` is its unit of checkpointing and sharding. Registering a model type or a `Model` twice is an error.
/// Any thread may call it.
template <std::derived_from<LanguageModel> Model, std::derived_from<Module> Block, class Config>
void register_architecture(const Architecture<Config>& architecture);

/// Dispatches on "model_type". The built-in architectures take the spellings of transformers 4 and 5, and
/// reject, by name, a setting that would change the result and is not implemented.
ModelConfig parse_model_config(const Json& config);
/// For the built-in architectures, in spellings that transformers 4 and 5 both read.
Json to_hub_json(const ModelConfig& config);
/// Throws unless the class of `model`, or a base class of it, is registered.
ModelConfig get_model_config(const LanguageModel& model);

/// @cond INTERNAL
namespace detail {

/// An `Architecture` with its types erased.
struct RegistryEntry {
  std::vector<std::string> model_types;
  std::type_index model_class;
  std::function<ModelConfig(const Json&)> parse_config;
  std::function<std::optional<ModelConfig>(const LanguageModel&)> find_config;
};

void add_registry_entry(RegistryEntry entry);

template <class Model, class Block, class Config>
RegistryEntry make_registry_entry(const Architecture<Config>& architecture) {
  check(
      !architecture.model_types.empty() && architecture.parse_config && architecture.serialize_config &&
          architecture.get_properties,
      "register_architecture: model_types, parse_config, serialize_config and get_properties are all required");
  const auto erase_type = [architecture](const Config& config) {
    return ModelConfig{.value = config,
                       .properties = architecture.get_properties(config),
                       .blocks = ModuleSelection{}.among<Block>(),
                       .make_model = [config] { return std::make_unique<Model>(config); },
                       .serialize =
                           [architecture, config] {
                             auto json = architecture.serialize_config(config);
                             json.emplace("model_type", architecture.model_types.front());
                             return json;
                           }};
  };
  return {architecture.model_types, typeid(Model),
          [erase_type, parse = architecture.parse_config](const Json& json) { return erase_type(parse(json)); },
          [erase_type](const LanguageModel& model) {
            const auto* const derived = dynamic_cast<const Model*>(&model);
            return derived != nullptr ? std::optional(erase_type(derived->config)) : std::nullopt;
          }};
}

}  // namespace detail
/// @endcond

template <std::derived_from<LanguageModel> Model, std::derived_from<Module> Block, class Config>
void register_architecture(const Architecture<Config>& architecture) {
  detail::add_registry_entry(detail::make_registry_entry<Model, Block>(architecture));
}

}  // namespace cairn::nn
