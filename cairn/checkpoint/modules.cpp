// Whether one chosen module is inside another is decided when it is called, not from the tree. So it is correct
// for any number of selections, made on any parts of the model.
#include "cairn/checkpoint/modules.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <set>

#include "cairn/checkpoint/checkpoint.h"
#include "cairn/tensor/arithmetic.h"

namespace cairn {
namespace {

constexpr const char* kChosen = "checkpoint";
constexpr const char* kExcluded = "no checkpoint";
constexpr const char* kSegments = "checkpoint runs";
constexpr const char* kOffloaded = "offload";
constexpr const char* kPartitioned = "partition";

/// Null for a region that recomputes everything.
using SharedOptions = std::shared_ptr<const CheckpointOptions>;

/// The region of the chosen module that is running, if it is not paused.
struct ActiveRegion {
  Checkpoint* region = nullptr;
  const CheckpointOptions* options = nullptr;
};
ActiveRegion& get_active_region() { return get_thread_state<ActiveRegion>(); }

/// A chosen module's position in a segment, which is one region.
struct SegmentMember {
  std::shared_ptr<std::shared_ptr<RegionRecord>> record = std::make_shared<std::shared_ptr<RegionRecord>>();
  bool first = true, last = true;
};

/// Pauses the running module's region, and opens another if `member` is not null.
class ModuleScope final : public Scope {
 public:
  ModuleScope(const SegmentMember* member, const CheckpointOptions* options)
      : paused_(get_active_region().region != nullptr ? get_active_region().region->pause() : nullptr),
        region_(member != nullptr ? open(*member, options) : nullptr),
        current_(get_active_region(), {region_.get(), options}) {}

 private:
  static std::unique_ptr<Checkpoint> open(const SegmentMember& member, const CheckpointOptions* options) {
    static const CheckpointOptions recompute_all;
    std::shared_ptr<RegionRecord> record = member.first ? nullptr : std::move(*member.record);
    std::unique_ptr<Checkpoint> region =
        continue_checkpoint(record, options != nullptr ? *options : recompute_all);
    if (!member.last) *member.record = std::move(record);
    return region;
  }

  std::unique_ptr<Scope> paused_;
  std::unique_ptr<Checkpoint> region_;
  Override<ActiveRegion> current_;
};

std::unique_ptr<Scope> enter_chosen(const SegmentMember& member, const CheckpointOptions* options) {
  const bool covered = get_active_region().region != nullptr && get_active_region().options == options;
  return covered ? nullptr : std::make_unique<ModuleScope>(&member, options);
}

std::unique_ptr<Scope> enter_excluded() {
  return get_active_region().region == nullptr ? nullptr : std::make_unique<ModuleScope>(nullptr, nullptr);
}

/// Around a call of the model. It ends the segments that the call left unfinished, by an exception or an early
/// exit.
class SegmentGuard final : public Scope {
 public:
  explicit SegmentGuard(const std::map<std::string, SegmentMember>& members) : members_(members) {}
  ~SegmentGuard() override {
    for (const auto& entry : members_) entry.second.record->reset();
  }

 private:
  const std::map<std::string, SegmentMember>& members_;
};

/// The first segments are the longer ones, as in `checkpoint_sequential`.
std::map<std::string, SegmentMember> assign_segments(const std::vector<std::string>& names, int64_t segments) {
  const int64_t count = std::ssize(names);
  check(0 <= segments && segments <= count, "checkpoint_modules: {} modules cannot be cut into {} segments",
        count, segments);
  std::map<std::string, SegmentMember> members;
  for (int64_t segment = 0; segment < segments; ++segment) {
    const SegmentMember run;
    const int64_t first = get_partition_begin(count, segments, segment),
                  end = get_partition_begin(count, segments, segment + 1);
    for (int64_t i = first; i < end; ++i) members[names[i]] = {run.record, i == first, i + 1 == end};
  }
  return members;
}

void set_checkpoint_scope(nn::Module& module, const char* key, nn::Module::ScopeFactory factory) {
  module.set_call_scope(kChosen, nullptr);
  module.set_call_scope(kExcluded, nullptr);
  module.set_call_scope(key, std::move(factory));
}

bool matches(const std::string& pattern, const std::string& name) {
  return name.empty() ? pattern.empty() : fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool matches_any(const std::vector<std::string>& patterns, const std::string& name) {
  return std::any_of(patterns.begin(), patterns.end(),
                     [&](const auto& pattern) { return matches(pattern, name); });
}

bool is_within(const std::string& name, const std::string& ancestor) {
  return ancestor.empty() || name == ancestor || name.starts_with(ancestor + ".");
}

/// Names and types to show in an error: the first module of each type.
std::string format_examples(const nn::Named<nn::Module*>& modules) {
  std::set<std::string> types;
  std::vector<std::string> shown;
  for (const auto& [name, module] : modules) {
    const std::string type = module->type_name();
    if (types.insert(type).second) shown.push_back(fmt::format("\"{}\" ({})", name, type));
  }
  return fmt::format("{}", fmt::join(shown, ", "));
}

nn::Named<nn::Module*> find_matches(std::string_view caller, const nn::Named<nn::Module*>& modules,
                                    const std::string& pattern) {
  nn::Named<nn::Module*> found = modules;
  std::erase_if(found, [&](const auto& entry) { return !matches(pattern, entry.first); });
  if (found.empty())
    fail("{}: the pattern \"{}\" matches no module; the model has {}", caller, pattern,
         format_examples(modules));
  return found;
}

void check_callable(std::string_view caller, const nn::Named<nn::Module*>& found) {
  if (std::any_of(found.begin(), found.end(), [](const auto& entry) { return entry.second->is_callable(); }))
    return;
  fail("{}: {} cannot be called, so it would have no effect; choose its children, or derive it from nn::Layer",
       caller, format_examples(found));
}

/// Callable modules, parents first.
struct Selected {
  nn::Named<nn::Module*> chosen, excluded;
  std::vector<std::string> outermost;
};

Selected select(std::string_view caller, nn::Module& model, const ModuleSelection& selection) {
  check(!selection.names.empty() || selection.where, "{}: choose the modules by a type, names or a predicate",
        caller);
  check(selection.every > 0, "{}: every must be positive, not {}", caller, selection.every);
  const nn::Named<nn::Module*> modules = model.named_modules();
  for (const std::string& pattern : selection.names)
    check_callable(caller, find_matches(caller, modules, pattern));
  for (const std::string& pattern : selection.exclude) find_matches(caller, modules, pattern);

  Selected selected;
  nn::Named<nn::Module*> passed;
  bool any_passed = false;
  std::optional<std::string> excluded_root;  // Parents come first, so one is enough.
  for (const auto& [name, module] : modules) {
    if (excluded_root && !is_within(name, *excluded_root)) excluded_root.reset();
    if (!excluded_root && matches_any(selection.exclude, name)) excluded_root = name;
    const bool passes = (selection.names.empty() || matches_any(selection.names, name)) &&
                        (!selection.where || selection.where(name, *module));
    any_passed |= passes;
    if (excluded_root && module->is_callable()) selected.excluded.emplace_back(name, module);
    if (!excluded_root && passes) passed.emplace_back(name, module);
  }
  if (!any_passed) fail("{}: no module fits the selection; the model has {}", caller, format_examples(modules));
  check(!passed.empty(), "{}: every module that fits the selection is excluded", caller);
  check_callable(caller, passed);

  std::optional<std::string> root;
  int64_t roots = 0;
  for (const auto& [name, module] : passed) {
    if (!module->is_callable()) continue;
    if (!root || !is_within(name, *root)) {
      root = name;
      if (roots++ % selection.every == 0) selected.outermost.push_back(name);
    }
    if (selected.outermost.back() == root) selected.chosen.emplace_back(name, module);
  }
  return selected;
}

/// Puts a scope around each chosen module, outside its region. Nothing can pause such a scope for a part of the
/// module.
std::vector<std::string> wrap_modules(std::string_view caller, nn::Module& model,
                                      const ModuleSelection& selection, const char* key,
                                      const nn::Module::ScopeFactory& factory) {
  const Selected selected = select(caller, model, selection);
  for (const auto& entry : selected.excluded) {
    for (const std::string& name : selected.outermost) {
      check(!is_within(entry.first, name),
            "{}: \"{}\" cannot be excluded from \"{}\"; choose its other children instead", caller, entry.first,
            name);
    }
  }
  for (const auto& entry : selected.chosen) entry.second->set_call_scope(key, factory, /*outside=*/true);
  return selected.outermost;
}

}  // namespace

std::vector<std::string> checkpoint_modules(nn::Module& model, const ModuleSelection& selection,
                                            const CheckpointOptions& options) {
  options.validate();
  const Selected selected = select("checkpoint_modules", model, selection);
  const SharedOptions shared = options.is_selective() ? std::make_shared<CheckpointOptions>(options) : nullptr;
  const std::map<std::string, SegmentMember> members = assign_segments(selected.outermost, selection.segments);
  const auto enter = [&](const SegmentMember& member) {
    return [shared, member] { return enter_chosen(member, shared.get()); };
  };
  if (!members.empty() && model.is_callable())
    model.set_call_scope(kSegments, [members] { return std::make_unique<SegmentGuard>(members); });
  for (const auto& [name, module] : selected.chosen) {
    for (const auto& below : module->named_modules()) {
      // One that was chosen before stays so, since it may be called on its own.
      const bool chosen = below.second == module || below.second->has_call_scope(kChosen);
      set_checkpoint_scope(*below.second, kChosen, chosen ? nn::Module::ScopeFactory(enter({})) : nullptr);
    }
    if (members.contains(name)) set_checkpoint_scope(*module, kChosen, enter(members.at(name)));
  }
  for (const auto& entry : selected.excluded) set_checkpoint_scope(*entry.second, kExcluded, enter_excluded);
  return selected.outermost;
}

std::vector<std::string> offload_modules(nn::Module& model, const ModuleSelection& selection,
                                         const std::shared_ptr<OffloadStore>& store,
                                         const OffloadRules& rules) {
  const Offload checked(store, rules);
  return wrap_modules("offload_modules", model, selection, kOffloaded,
                      [=] { return open_offload(store, rules); });
}

std::vector<std::string> partition_modules(nn::Module& model, const ModuleSelection& selection,
                                           const std::shared_ptr<const PartitionGroup>& group) {
  const Partition checked(group);
  return wrap_modules("partition_modules", model, selection, kPartitioned,
                      [group] { return std::make_unique<Partition>(group); });
}

std::vector<std::string> select_modules(std::string_view caller, nn::Module& model,
                                        const ModuleSelection& selection) {
  std::vector<std::string> names;
  for (auto& entry : select(caller, model, selection).chosen) names.push_back(std::move(entry.first));
  return names;
}

void clear_checkpoints(nn::Module& model) {
  for (const auto& entry : model.named_modules()) {
    set_checkpoint_scope(*entry.second, kChosen, nullptr);
    entry.second->set_call_scope(kSegments, nullptr);
    entry.second->set_call_scope(kOffloaded, nullptr);
    entry.second->set_call_scope(kPartitioned, nullptr);
  }
}

}  // namespace cairn
