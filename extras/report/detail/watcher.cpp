#include "cairn/extras/report/detail/watcher.h"

#include "cairn/autograd/parameter_shard.h"

namespace cairn::report {
namespace {

using Kind = Activity::Kind;

/// State retains its identity across in-place updates.
bool is_updated_in_place(MemoryCategory category) {
  return category == MemoryCategory::parameters || category == MemoryCategory::optimizer;
}

/// Whether it is a weight, a gradient or optimizer state, whose evictions are not savings of backward's memory.
bool is_unsaved_state(const Storage& storage, const Value& value) {
  return is_evictable_state(storage.category()) && !value.saved && !value.boundary;
}

}  // namespace

std::string Location::text() const {
  return fmt::format("{}{}{}", op, op.empty() || module.empty() ? "" : " in ", module);
}

Watcher::Watcher(const nn::Named<nn::Module*>& models, Device device) : device_(device) {
  memory_stats(device);  // Throws if there is no such device.
  for (const auto& [prefix, model] : models) {
    check(model != nullptr, "cannot observe the model \"{}\": the pointer is null", prefix);
    for (const auto& [path, module] : model->named_modules()) {
      const std::string full = nn::join_path(prefix, path);
      names_.emplace(module, intern(full.empty() ? module->type_name() : full));
    }
    for (const auto& [path, parameter] : model->named_parameters()) {
      if (names_.emplace(parameter.id(), intern(nn::join_path(prefix, path))).second)
        parameters_.emplace_back(nn::join_path(prefix, path), parameter);
    }
    for (const auto& [path, buffer] : model->named_buffers()) {
      if (buffer.defined()) name(buffer.array(), nn::join_path(prefix, path));
    }
  }
  name_parameters();
}

void Watcher::stop() {
  stop_observing();
  parameters_.clear();
}

double Watcher::now() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

Location Watcher::get_location() const {
  Location location = open_.empty() ? Location{} : open_.back().location;
  if (op_depth_ > 0) return location;  // The modes are reset inside an op.
  switch (modes().phase) {
    case Phase::forward:
      location.stage = updating_ ? Stage::update : Stage::forward;
      break;
    case Phase::backward:
      location.stage = Stage::backward;
      break;
    case Phase::replay:
      location.stage = Stage::replay;
      break;
  }
  return location;
}

std::string_view Watcher::intern(std::string_view text) {
  const auto found = strings_.find(text);
  return found != strings_.end() ? *found : *strings_.emplace(text).first;
}

AllocationInterval& Watcher::find_interval(uint64_t id, int64_t bytes, MemoryCategory category) {
  AllocationInterval& interval = intervals_[id];
  if (!interval.value) interval = {std::make_shared<Value>(Value{.bytes = bytes}), category};
  return interval;
}

void Watcher::begin_interval(const Storage& storage, std::shared_ptr<Value> value, bool restored) {
  if (!value) value = std::make_shared<Value>(Value{.bytes = storage.bytes(), .origin = get_location()});
  intervals_[storage.id()] = {std::move(value), storage.category(), ++tick_, restored};
  on_count();
}

void Watcher::end_interval(const AllocationInterval& interval, End end) {
  if (Value& value = *interval.value; !interval.restored && end != End::moved) {
    value.freed_in = get_location().stage;
    value.dropped = !value.source.expired();
  }
  on_end(interval, end);
}

void Watcher::allocated(const Storage& storage) {
  if (storage.device() == device_) begin_interval(storage);
}

void Watcher::changed(const Storage& storage, uint64_t old_id, MemoryCategory old_category) {
  if (storage.device() != device_) return;
  const AllocationInterval old = find_interval(old_id, storage.bytes(), old_category);
  intervals_.erase(old_id);
  if (storage.id() == old_id || is_updated_in_place(old_category)) {
    end_interval(old, End::moved);
    begin_interval(storage, old.value, old.restored);
  } else {
    end_interval(old, End::overwritten);
    begin_interval(storage);
  }
}

void Watcher::freed(uint64_t id, Device device, int64_t bytes, MemoryCategory category) {
  if (device != device_) return;
  end_interval(find_interval(id, bytes, category), End::freed);
  intervals_.erase(id);
  ++tick_;
  on_count();
}

void Watcher::entered(const Activity& activity) {
  if (activity.kind == Kind::module || activity.kind == Kind::region) updating_ = false;
  Location location = get_location();
  bool is_reported = op_depth_ == 0 || activity.kind == Kind::wait;  // An op that runs others is one op.
  if (is_reported) {
    switch (activity.kind) {
      case Kind::op:
        location.op = intern(activity.name);
        if (location.stage == Stage::forward) callers_[activity.subject] = location.module;
        last_op_tick_ = tick_;
        break;
      case Kind::rule:
        location.op = intern(activity.name);
        location.module = callers_[activity.subject];
        break;
      case Kind::module: {
        const auto found = names_.find(activity.subject);
        location.module = found != names_.end() ? found->second : intern(activity.name);
        break;
      }
      case Kind::region:
        is_reported = location.region == kNoRegion;
        if (is_reported) location.region = regions_++;
        break;
      case Kind::backward:
        location = {.stage = Stage::backward};
        break;
      case Kind::wait:
        break;
    }
  }
  if (activity.kind == Kind::op) ++op_depth_;
  open_.push_back({activity.kind, location, is_reported ? now() : -1});
  if (is_reported) on_enter(open_.back());
}

void Watcher::left() {
  if (open_.empty()) return;
  const OpenActivity activity = open_.back();
  open_.pop_back();
  if (activity.kind == Kind::op) --op_depth_;
  if (activity.kind == Kind::backward) {
    updating_ = true;
    name_parameters();
  }
  // Not after an op, which may run under the lock of a gradient.
  if (has_unnamed_state_ && (activity.kind == Kind::module || activity.kind == Kind::rule)) name_parameters();
  if (activity.start >= 0) on_leave(activity);
}

void Watcher::produced(std::span<const Array> outputs) {
  // The op's span must include its kernels.
  if (!outputs.empty() && outputs[0].defined()) stream(outputs[0].device()).synchronize();
  if (op_depth_ != 1) return;
  for (const Array& output : outputs) {
    if (!output.defined() || output.device() != device_) continue;
    const AllocationInterval& interval = find_interval(*output.storage());
    if (interval.since <= last_op_tick_) continue;  // A view.
    describe(*interval.value, output);
    const Location& origin = interval.value->origin;
    if (origin.stage != Stage::replay && (origin.region != kNoRegion || get_memory_limit(device_) > 0))
      restorable_.emplace(output.storage()->id(), interval.value);
  }
}

void Watcher::record_save(const Array& array, std::string_view op, const std::weak_ptr<void>& source) {
  updating_ = false;
  if (array.device() != device_ || array.storage()->category() == MemoryCategory::parameters) return;
  const std::shared_ptr<Value> value = find_interval(*array.storage()).value;
  const bool first = !value->saved && !value->boundary;
  if (first || (!value->saved && !op.empty())) {
    value->consumer = get_location();
    value->consumer.op = intern(op);
  }
  (op.empty() ? value->boundary : value->saved) = true;
  if (value->source.expired()) value->source = source;
  describe(*value, array);
  restorable_.emplace(array.storage()->id(), value);
  if (first) on_save(value);
}

void Watcher::saved(const Array& array, std::string_view op, const std::weak_ptr<void>& source) {
  record_save(array, op.empty() ? "an op" : op, source);
}

void Watcher::saved_boundary(const Array& array, const std::weak_ptr<void>& source) {
  record_save(array, {}, source);
}

void Watcher::offloaded(const Storage& storage) {
  if (storage.device() != device_) return;
  const std::shared_ptr<Value> value = find_interval(storage).value;
  restorable_.emplace(storage.id(), value);
  on_movement(storage, Movement::write);
  if (is_unsaved_state(storage, *value)) return;
  value->offloaded = true;
  on_offload(*value);
}

void Watcher::restore(uint64_t id, const Storage& storage, bool replayed) {
  if (storage.device() != device_) return;
  AllocationInterval& interval = find_interval(storage);
  if (replayed && interval.since <= last_op_tick_) return;  // A view.
  if (const auto original = restorable_.find(id); original != restorable_.end())
    interval.value = original->second;
  on_movement(storage, replayed ? Movement::replay : Movement::read);
  if (!replayed && is_unsaved_state(storage, *interval.value)) {
    has_unnamed_state_ |= interval.value->name.empty() && storage.category() != MemoryCategory::optimizer;
    return;
  }
  interval.restored = true;
  restorable_.emplace(storage.id(), interval.value);
  on_restore(*interval.value, replayed);
}

void Watcher::updated(const void* parameter, std::string_view name, const Array& buffer) {
  const auto found = names_.find(parameter);
  this->name(buffer, found != names_.end() ? fmt::format("{}.{}", found->second, name) : std::string(name));
}

void Watcher::superseded(const void* parameter, const Array& old) {
  const auto found = names_.find(parameter);
  name(old, fmt::format("{} (old value, still held)", found != names_.end() ? found->second : "a weight"));
}

void Watcher::describe(Value& value, const Array& array) {
  if (!value.type.empty()) return;
  const Shape shape =
      array.numel() == array.storage()->count() ? array.shape() : Shape{array.storage()->count()};
  value.type = intern(fmt::format("{} {}", array.dtype(), shape));
}

void Watcher::name(const Array& array, std::string_view name) {
  if (array.device() != device_) return;
  Value& value = *find_interval(*array.storage()).value;
  if (value.name == name && !value.type.empty()) return;
  value.name = intern(name);
  value.type = {};
  describe(value, array);
}

void Watcher::name_parameters() {
  has_unnamed_state_ = false;
  for (const auto& [path, parameter] : parameters_) {
    const auto [shard, gradient] = ParameterShard(parameter).peek();
    if (shard.defined()) name(shard, path);
    if (gradient.defined()) name(gradient, path + ".grad");
  }
}

}  // namespace cairn::report
