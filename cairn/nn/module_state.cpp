// A module's values by name, and loading them.
#include <fmt/format.h>

#include <set>

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/nn/linear.h"
#include "cairn/nn/module.h"
#include "cairn/nn/piece_file.h"

namespace cairn::nn {
namespace {

bool same_values(const Tensor& a, const Tensor& b) {
  if (a.array().storage() == b.array().storage() && a.array().layout() == b.array().layout()) return true;
  const Tensor other = b.to(a.device());
  return all(logical_or(a == other, logical_and(isnan(a), isnan(other)))).item<bool>();
}

bool has_matching_shape(const Shape& shape, const Tensor& buffer) { return shape == buffer.shape(); }
bool has_matching_shape(const Shape& shape, const Parameter& parameter) {
  return shape == parameter.shape() || shape == logical_shape(parameter);
}

/// `current` is a parameter or a buffer.
void check_fits(const std::string& name, const Tensor& value, const auto& current) {
  check(value.defined(), "load_state_dict: the value of {} is an undefined tensor", name);
  if (!current.defined()) return;
  check(has_matching_shape(value.shape(), current), "load_state_dict: {} has shape {}, but the module needs {}",
        name, value.shape(), current.shape());
  check(is_floating(value.dtype()) == is_floating(current.dtype()),
        "load_state_dict: {} is {}, but the module needs {}", name, value.dtype(), current.dtype());
}

/// The first few names of a list that may be long.
std::string format_names(const std::vector<std::string>& names) {
  constexpr size_t kShown = 8;
  if (names.empty()) return "none";
  const std::span shown(names.data(), std::min(names.size(), kShown));
  return fmt::format("{}{}", fmt::join(shown, ", "),
                     names.size() > kShown ? fmt::format(" and {} more", names.size() - kShown) : "");
}

}  // namespace

StateDict Module::state_dict() const {
  StateDict state = persistent_buffers();
  for (const auto& [name, parameter] : all_parameters()) state.emplace(name, parameter.value());
  return state;
}

StateDict Module::persistent_buffers() const {
  // `state_dict`, `save_safetensors` and `TrainingState` all collect a module's state through this function.
  check_unmerged(*this, "cannot save or load the module's state");
  StateDict state;
  for (const auto& [name, buffer] : all_buffers()) {
    if (buffer->persistent && buffer->value.defined()) state.emplace(name, buffer->value.detach());
  }
  return state;
}

LoadResult Module::load_state_dict(const StateDict& state, const LoadOptions& options) {
  check_unmerged(*this, "load_state_dict");
  LoadResult result;
  std::set<std::string> known;
  std::map<const void*, StateDict::const_iterator> values;  // By parameter id or buffer address.
  const auto look_up = [&](const std::string& name, const void* id, const auto& current) {
    const auto found = state.find(name);
    if (found == state.end()) return;
    known.insert(name);
    check_fits(name, found->second, current);
    const auto first = values.emplace(id, found).first->second;
    check(same_values(first->second, found->second),
          "load_state_dict: {} and {} are tied in the module, but their values differ", first->first, name);
  };

  for (const auto& [name, parameter] : all_parameters()) look_up(name, parameter.id(), parameter);
  for (const auto& [name, parameter] : named_parameters()) {
    if (!values.contains(parameter.id())) result.missing.push_back(name);
  }
  for (const auto& [name, buffer] : all_buffers()) {
    if (!buffer->persistent) continue;
    look_up(name, buffer, buffer->value);
    if (buffer->value.defined() && !values.contains(buffer)) result.missing.push_back(name);
  }
  for (const auto& entry : state) {
    if (!known.contains(entry.first)) result.unexpected.push_back(entry.first);
  }
  if (options.strict && !(result.missing.empty() && result.unexpected.empty())) {
    fail("load_state_dict: the names do not match those of {}; missing: {}; unexpected: {}", type_name(),
         format_names(result.missing), format_names(result.unexpected));
  }

  for (const Parameter& parameter : parameters()) {
    if (values.contains(parameter.id())) parameter.assign(values[parameter.id()]->second.detach());
  }
  for (const auto& [name, buffer] : all_buffers()) {
    if (!values.contains(buffer)) continue;
    const Tensor value = values[buffer]->second.detach();
    const Tensor& model = buffer->value.defined() ? buffer->value : value;
    buffer->set(value.to(model.device()).to(model.dtype()));
  }
  return result;
}

}  // namespace cairn::nn
