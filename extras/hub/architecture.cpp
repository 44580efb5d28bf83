#include "cairn/extras/hub/architecture.h"

#include <fmt/format.h>

#include <mutex>
#include <nlohmann/json.hpp>

#include "cairn/extras/hub/model_config.h"

namespace cairn::nn {
namespace {

using detail::RegistryEntry;

class Registry {
 public:
  void add(RegistryEntry entry) {
    const std::lock_guard lock(mutex_);
    for (const RegistryEntry& existing : entries_) {
      for (const std::string& type : entry.model_types) {
        check(std::ranges::count(existing.model_types, type) == 0,
              "register_architecture: model_type \"{}\" is already registered", type);
      }
      check(
          existing.model_class != entry.model_class,
          "register_architecture: the model class is already registered, as \"{}\"; derive a new class from it",
          existing.model_types.front());
    }
    entries_.push_back(std::move(entry));
  }

  /// A copy, so that users' functions run without the lock.
  std::vector<RegistryEntry> get_entries() {
    const std::lock_guard lock(mutex_);
    return entries_;
  }

 private:
  std::mutex mutex_;
  std::vector<RegistryEntry> entries_{detail::make_registry_entry<Gpt2, Gpt2Block>(get_gpt2_architecture()),
                                      detail::make_registry_entry<Llama, LlamaBlock>(get_llama_architecture())};
};

Registry& get_registry() {
  static Registry registry;
  return registry;
}

}  // namespace

void detail::add_registry_entry(RegistryEntry entry) { get_registry().add(std::move(entry)); }

ModelConfig parse_model_config(const Json& config) {
  const auto type = json_get<std::string>(config, "model_type");
  std::vector<std::string> registered_types;
  for (const RegistryEntry& entry : get_registry().get_entries()) {
    registered_types.insert(registered_types.end(), entry.model_types.begin(), entry.model_types.end());
    if (std::ranges::count(entry.model_types, type) == 0) continue;
    check(config.value("quantization_config", Json()).empty(), "quantization_config is not implemented");
    try {
      return entry.parse_config(config);
    } catch (const Json::exception& error) {  // From a user's parser.
      fail("{}", error.what());
    }
  }
  fail("model_type = \"{:.100}\" is not implemented; the registered types are {}", type,
       fmt::format("{}", fmt::join(registered_types, ", ")));
}

Json to_hub_json(const ModelConfig& config) { return config.serialize(); }

ModelConfig get_model_config(const LanguageModel& model) {
  std::optional<ModelConfig> base_config;
  for (const RegistryEntry& entry : get_registry().get_entries()) {
    std::optional<ModelConfig> config = entry.find_config(model);
    if (!config) continue;
    if (entry.model_class == typeid(model)) return *std::move(config);
    base_config = std::move(config);
  }
  if (!base_config) fail("{} is not a registered architecture; see register_architecture", model.type_name());
  return *std::move(base_config);
}

}  // namespace cairn::nn
