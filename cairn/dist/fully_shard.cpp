// Sharding a model takes three steps, of which only the last changes it: find each parameter's unit, check that
// all ranks have found the same, and give the parameters their placements and the modules their call scopes.
#include "cairn/dist/fully_shard.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "cairn/dist/detail/unit_calls.h"
#include "cairn/nn/convolution.h"
#include "cairn/nn/linear.h"

namespace cairn::dist {
namespace {

constexpr const char* kUnit = "unit";
constexpr const char* kOther = ".sharded";  // Any module may be the outermost one called.
constexpr int64_t kDefaultUnitSize = int64_t{1} << 20;

bool is_sharded(const nn::Module& module) {
  return module.has_call_scope(kUnit) || module.has_call_scope(kOther);
}

std::string get_parent_path(const std::string& path) {
  const size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

std::string find_common_ancestor(std::string a, std::string b) {
  while (a != b) {
    std::string& longer = a.size() > b.size() ? a : b;
    longer = get_parent_path(longer);
  }
  return a;
}

struct Candidate {
  std::string name;
  Parameter parameter;
  std::string owner;      // The innermost module, and later the unit, that has all of its names.
  bool only_in_products;  // Every owner is a `Linear` whose weight it is.
};

using Modules = std::map<std::string, nn::Module*>;

template <class... Layers>
bool is_weight_of(const nn::Module& module, const Parameter& parameter) {
  const auto owns = [&](const auto* layer) { return layer != nullptr && layer->weight.id() == parameter.id(); };
  return (owns(dynamic_cast<const Layers*>(&module)) || ...);
}

/// The parameters that have no placement yet, each once.
std::vector<Candidate> find_candidates(const nn::Module& model, const Modules& modules) {
  std::vector<Candidate> found;
  std::map<const void*, size_t> indices;
  for (const auto& [name, parameter] : model.all_parameters()) {
    if (ParameterShard(parameter).placement() != nullptr) continue;
    const std::string owner = get_parent_path(name);
    const size_t index = indices.try_emplace(parameter.id(), found.size()).first->second;
    if (index == found.size()) found.push_back({name, parameter, owner, true});

    found[index].owner = find_common_ancestor(found[index].owner, owner);
    found[index].only_in_products &=
        is_weight_of<nn::Linear, nn::Conv1d, nn::Conv2d, nn::ConvTranspose2d>(*modules.at(owner), parameter);
  }
  for (const Candidate& candidate : found) {
    check(candidate.parameter.device() == found[0].parameter.device(),
          "fully_shard: {} is on {}, but {} is on {}; shard each device's modules by themselves",
          candidate.name, candidate.parameter.device(), found[0].name, found[0].parameter.device());
    check(!candidate.parameter.has_grad(), "fully_shard: {} has a gradient; call zero_grad first",
          candidate.name);
  }
  return found;
}

/// Assigns each candidate, searching up from its owner, to the first module that is, or now becomes, a unit.
/// Returns the units that have any, parents first.
std::vector<std::string> choose_units(nn::Module& model, const ShardOptions& options,
                                      std::vector<Candidate>& candidates) {
  const auto select = [&](const ModuleSelection& selection) {
    const std::vector<std::string> names = select_modules("fully_shard", model, selection);
    return std::set(names.begin(), names.end());
  };
  const ModuleSelection& requested = options.units;
  const bool is_explicit = !requested.names.empty() || requested.where || requested.every != 1;
  const std::set<std::string> chosen = is_explicit ? select(requested) : std::set<std::string>{};
  // An excluded module does not become a unit by its size either.
  std::optional<std::set<std::string>> allowed;
  if (!requested.exclude.empty())
    allowed = select(ModuleSelection{.exclude = requested.exclude}.among<nn::Module>());
  const int64_t min_size = options.min_unit_size.value_or(is_explicit ? INT64_MAX : kDefaultUnitSize);
  const bool fetches = options.stage > 0 || options.store;  // Otherwise only the buckets matter.

  std::map<std::string, std::vector<Candidate*>> unassigned;
  for (Candidate& candidate : candidates) unassigned[candidate.owner].push_back(&candidate);
  std::vector<std::string> units;
  const nn::Named<nn::Module*> modules = model.named_modules();
  for (auto entry = modules.rbegin(); entry != modules.rend(); ++entry) {
    const std::string& path = entry->first;
    const std::vector<Candidate*> contained = std::move(unassigned[path]);
    int64_t size = 0;
    for (Candidate* candidate : contained) {
      candidate->owner = path;
      size += candidate->parameter.numel();
    }
    const bool is_eligible = fetches && entry->second->is_callable() && !is_sharded(*entry->second) &&
                             (!allowed || allowed->contains(path));
    if (path.empty() || (is_eligible && (chosen.contains(path) || size >= min_size))) {
      if (!contained.empty()) units.insert(units.begin(), path);
    } else {
      std::vector<Candidate*>& parent_candidates = unassigned[get_parent_path(path)];
      parent_candidates.insert(parent_candidates.end(), contained.begin(), contained.end());
    }
  }
  return units;
}

/// Throws on every rank, naming the first difference, unless all have the same layout.
void check_agreement(const ProcessGroup& group, const ShardOptions& options,
                     const std::vector<Candidate>& candidates) {
  std::string layout =
      fmt::format("stage {}, prefetch {}, buckets of {} bytes, {}\n", options.stage, options.prefetch,
                  options.bucket_bytes, options.store ? "a store" : "no store");
  for (const Candidate& candidate : candidates) {
    layout += fmt::format("{} {} {} in the unit \"{}\"\n", candidate.name, candidate.parameter.dtype(),
                          candidate.parameter.shape(), candidate.owner);
  }
  layout += "no more parameters\n";
  const std::vector<std::string> all = group.exchange(layout, "fully_shard");
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    const size_t at =
        std::mismatch(all[0].begin(), all[0].end(), all[rank].begin(), all[rank].end()).first - all[0].begin();
    const size_t start = at == 0 ? 0 : all[0].rfind('\n', at - 1) + 1;
    const auto line = [&](const std::string& text) {
      return text.substr(start, text.find('\n', start) - start);
    };
    fail("fully_shard: rank 0 has {}, where rank {} has {}", line(all[0]), rank, line(all[rank]));
  }
}

}  // namespace

std::vector<std::string> fully_shard(nn::Module& model, const ProcessGroup& group,
                                     const ShardOptions& options) {
  check(0 <= options.stage && options.stage <= 3, "fully_shard: the stage must be 0, 1, 2 or 3, not {}",
        options.stage);
  check(options.prefetch >= 0, "fully_shard: prefetch must not be negative, but is {}", options.prefetch);
  check(options.bucket_bytes > 0, "fully_shard: bucket_bytes must be positive, not {}", options.bucket_bytes);
  check(options.min_unit_size.value_or(1) > 0, "fully_shard: min_unit_size must be positive, not {}",
        options.min_unit_size.value_or(1));
  check(!is_sharded(model), "fully_shard: this {} is sharded or offloaded already", model.type_name());
  const nn::Named<nn::Module*> listed = model.named_modules();
  const Modules modules(listed.begin(), listed.end());
  std::vector<Candidate> candidates = find_candidates(model, modules);
  std::vector<std::string> names = choose_units(model, options, candidates);
  check_agreement(group, options, candidates);

  const Device device = candidates.empty() ? Device{} : candidates[0].parameter.device();
  const std::shared_ptr<OffloadStore> store =
      options.store && options.store->saves_memory(device) ? options.store : nullptr;
  if (group.size() > 1 || store) {
    const std::vector<int64_t> ids = group.exchange_values(Unit::next_id(std::ssize(names)), "fully_shard");
    int64_t id = *std::max_element(ids.begin(), ids.end());
    std::map<std::string, std::shared_ptr<Unit>> units;
    for (const std::string& name : names)
      units[name] = Unit::create(id++, name.empty() ? model.type_name() : name, group, options, store);
    const auto sharded = std::make_shared<ShardedModel>();
    if (!names.empty()) sharded->first = units[names[0]];
    for (const Candidate& candidate : candidates) {
      sharded->parameters.push_back(candidate.parameter);
      const std::shared_ptr<Unit>& unit = units[candidate.owner];
      ParameterShard(candidate.parameter)
          .move_to(
              unit->members.emplace_back(*unit, candidate.name, candidate.parameter, candidate.only_in_products)
                  .handle());
      unit->drain();
    }
    for (const auto& [name, module] : listed) {
      if (!module->is_callable() || is_sharded(*module)) continue;
      const std::shared_ptr<Unit>& unit = units[name];
      module->set_call_scope(unit ? kUnit : kOther, unit_scope(unit, sharded, group.rank()),
                             /*outside=*/true);
    }
    broadcast_buffers(model, group);
  }
  if (group.size() > 1) model.seal();
  std::erase(names, "");
  return names;
}

double loss_weight(const ProcessGroup& group, int64_t count) {
  const std::vector<int64_t> counts = group.exchange_values(count, "loss_weight");
  const int64_t min_count = *std::min_element(counts.begin(), counts.end());
  check(min_count >= 0, "loss_weight: a rank has {} targets", min_count);
  const int64_t total = std::accumulate(counts.begin(), counts.end(), int64_t{0});
  return total > 0 ? group.size() / static_cast<double>(total) : 0;
}

void broadcast_buffers(nn::Module& model, const ProcessGroup& group) {
  if (group.size() == 1) return;
  model.update_buffers([&](const std::string& name, const Tensor& value) {
    const Array shared = value.array().copy(value.dtype());
    group.broadcast(shared, 0, name).wait();
    return Tensor(shared);
  });
}

}  // namespace cairn::dist
