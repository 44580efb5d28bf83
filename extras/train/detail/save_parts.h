// What saving and loading a `TrainingState` share: the names of its parameters, and its values as JSON.
#pragma once

#include <nlohmann/json.hpp>

#include "cairn/extras/train/training_state.h"
#include "cairn/tensor/io/json.h"

namespace cairn::optim::saved {

using Parts = std::map<std::string, TrainingState::Part>;

inline constexpr const char* kDefaultGenerator = "default_generator";
inline constexpr const char* kByRank = "by_rank";
/// JSON has no infinity and no NaN, and a best loss so far often is one. They are objects with this key.
inline constexpr const char* kFloatKey = "cairn:float";
/// A string that is not UTF-8, such as some paths, is an object with this key and an array of its bytes.
inline constexpr const char* kBytesKey = "cairn:bytes";

inline Json get_value(const nn::Stateful& part) { return part.state(); }
inline void set_value(nn::Stateful& part, const Json& value) { part.load_state(value); }

inline Json get_value(const Generator& part) {
  return {{"seed", part.state().seed}, {"offset", part.state().offset}};
}
inline void set_value(Generator& part, const Json& value) {
  part.set_state({json_get<uint64_t>(value, "seed"), json_get<uint64_t>(value, "offset")});
}

template <class T>
Json get_value(const T& part) {
  return part;
}
template <class T>
void set_value(T& part, const Json& value) {
  part = json_as<T>(value, "value");
}
inline void set_value(Json& part, const Json& value) { part = value; }

/// What a module or a single parameter stores. It retains no values of parameters, so that loading frees them.
struct Weights {
  nn::Module* module = nullptr;
  std::map<std::string, Parameter> parameters;
  nn::StateDict buffers;
  std::map<std::string, std::string> tied;  // A name that is not stored, and the full name that is.
};

/// Gives each parameter of all parts one full name, "part.path".
struct ParameterCatalog {
  explicit ParameterCatalog(const Parts& parts) {
    for (const auto& [name, part] : parts) {
      if (auto* const* module = std::get_if<nn::Module*>(&part)) add_module(name, **module);
      if (const auto* const* single = std::get_if<const Parameter*>(&part)) {
        check((*single)->defined(), "'{}' is an absent parameter", name);
        add_parameter(name, "value", **single);
      }
    }
  }

  const std::string& get_full_name(const Parameter& parameter) const {
    const auto found = names.find(parameter.id());
    check(found != names.end(), "it trains a parameter of shape {} that was not added; add its module too",
          parameter.shape());
    return found->second;
  }

  void add_parameter(const std::string& part, const std::string& path, const Parameter& parameter) {
    const auto [entry, is_new] = names.try_emplace(parameter.id(), part + '.' + path);
    if (is_new) {
      weights[part].parameters[path] = parameter;
    } else {
      weights[part].tied[path] = entry->second;
    }
  }

  void add_module(const std::string& part, nn::Module& module) {
    weights[part].module = &module;
    for (const auto& [path, parameter] : module.all_parameters()) add_parameter(part, path, parameter);
    weights[part].buffers = module.persistent_buffers();
  }

  std::map<std::string, Weights> weights;
  std::map<const void*, std::string> names;
};

inline std::string make_buffer_key(const std::string& parameter, std::string_view buffer) {
  return fmt::format("{}.{}", parameter, buffer);
}

/// Runs `action` for each part, and names the part in its errors.
void for_each_part(const std::filesystem::path& directory, const Parts& parts, const auto& action) {
  for (const auto& item : parts) {
    in_context(fmt::format("{}: '{}'", directory.string(), item.first), [&] {
      try {
        action(item.first, item.second);
      } catch (const Json::exception& error) {  // From a user's own `Stateful`, or a key that is not UTF-8.
        fail("{}", error.what());
      }
    });
  }
}

}  // namespace cairn::optim::saved
