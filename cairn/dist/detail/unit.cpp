#include "cairn/dist/detail/unit.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "cairn/autograd/detail/tiled.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/dist/communicator.h"
#include "cairn/dist/detail/reducer.h"
#include "cairn/dist/detail/unit_calls.h"
#include "cairn/tensor/observer.h"

namespace cairn::dist {
namespace {

/// Lets a disk fall only a little behind an optimizer or a loader, beyond the write of `shard`.
void limit_pending_writes(const Unit& unit, const EvictableArray& shard) {
  constexpr int64_t kWriteBehindBytes = int64_t{32} << 20;
  const int64_t bytes = shard.shape().product() * size_of(shard.type().dtype);
  unit.drain(unit.store && !unit.store->options().directory.empty() ? bytes + kWriteBehindBytes : 0);
}

std::atomic<int64_t> ticks = 0;

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::weak_ptr<Unit>> units;
  int64_t next_id = 0;
};

Registry& registry() {
  static Registry all;
  return all;
}

/// A copy of this rank's shard if it is sharded, so that the unsharded array can be freed.
Array make_local_shard(const Unit& unit, Array unsharded) {
  if (!unit.sharded()) return unsharded;
  return get_shard(unsharded, unit.group.rank(), unit.group.size()).copy(unsharded.dtype());
}

/// A hash of a few runs of elements, by which ranks confirm that they read one weight from their files.
uint64_t hash_samples(const EvictableArray& value) {
  constexpr int64_t kSampleCount = 4, kMaxSampleLength = 1024;
  const int64_t numel = value.shape().product(), length = std::min(numel, kMaxSampleLength);
  const int64_t sample_bytes = length * size_of(value.type().dtype);
  std::string bytes(kSampleCount * sample_bytes, '\0');
  for (int64_t i = 0; i < kSampleCount; ++i) {
    value.get_reader()((numel - length) * i / (kSampleCount - 1), length,
                       reinterpret_cast<std::byte*>(bytes.data()) + i * sample_bytes);
  }
  return std::hash<std::string>()(bytes);
}

/// What the ranks compare before they take rank 0's value of a parameter.
struct ValueOrigin {
  enum Kind : uint64_t { memory, deferred, file };
  Kind kind;
  RandomKey key;
  uint64_t sample_hash;
};

/// A collective that returns this rank's shard of rank 0's value. It stays deferred if it is so on all ranks,
/// and is read in place if all ranks read the same value in place.
EvictableArray distribute_value(const Member& member, EvictableArray unsharded, const DeferredValue& deferred) {
  const Unit& unit = member.unit;
  const ProcessGroup& group = unit.group;
  if (group.size() == 1 && !unsharded.is_deferred()) return unsharded;
  const ElementReader reader = unsharded.get_reader();
  const ValueOrigin local{reader                    ? ValueOrigin::file
                          : unsharded.is_deferred() ? ValueOrigin::deferred
                                                    : ValueOrigin::memory,
                          deferred.key, reader ? hash_samples(unsharded) : 0};
  const std::vector<ValueOrigin> origins = group.exchange_values(local, member.name);
  const bool is_uniform = std::all_of(origins.begin(), origins.end(), [&](const ValueOrigin& origin) {
    return origin.kind == local.kind && origin.sample_hash == local.sample_hash;
  });
  const ValueType& type = member.type;
  const ArrayType shard_type{member.shard_shape(), type.dtype, type.device};
  if (is_uniform && local.kind == ValueOrigin::deferred) {
    return {shard_type, [&unit, make = deferred.make, key = origins[0].key] {
              unit.drain();  // Or the values that were created before would accumulate in memory.
              return make_local_shard(unit, make(key));
            }};
  }
  if (is_uniform && local.kind == ValueOrigin::file) {
    const int64_t offset =
        unit.sharded() ? get_shard(type.shape.product(), group.rank(), group.size()).begin : 0;
    return {shard_type, [reader, offset](int64_t first, int64_t count, std::byte* destination) {
              reader(offset + first, count, destination);
            }};
  }
  Array array = group.rank() == 0 ? unsharded.pin() : Array::empty(type.shape, type.dtype, type.device);
  group.broadcast(array, 0, member.name).wait();
  if (group.rank() == 0 && !unit.sharded()) return unsharded;
  return {make_local_shard(unit, std::move(array)), MemoryCategory::parameters};
}

}  // namespace

int64_t clock_now() { return ticks; }
int64_t clock_tick() { return ++ticks; }

Member::Member(Unit& owner, std::string path, const Parameter& parameter, bool only_in_products)
    : unit(owner),
      index(std::ssize(owner.members)),
      name(std::move(path)),
      id(parameter.id()),
      type(parameter.shape(), parameter.dtype(), parameter.device()),
      only_in_products_(only_in_products) {}

std::shared_ptr<const NodeAnnotation> Member::adopt(EvictableArray unsharded, const DeferredValue& deferred,
                                                    std::shared_ptr<GradSlot> slot) {
  const uint64_t trace_key = unsharded.get_trace_key();
  value = distribute_value(*this, std::move(unsharded), deferred);
  value.follow(trace_key, 0);
  value.set_store(unit.store);
  local_gradient = std::move(slot);
  return std::make_shared<LeafAnnotation>(std::shared_ptr<Member>(unit.shared_from_this(), this));
}

Tensor Member::read(DType requested) {
  if (unit.streams()) return read_streamed(*this, requested);
  const auto read_array = [](const EvictableArray& array) {
    return Tensor(array.pin(), {}, make_source(array));
  };
  if (unit.in_place()) return read_array(value);
  for (const DType dtype : {requested, type.dtype}) {
    if (get_cached(dtype).defined()) return read_array(get_cached(dtype));
  }
  Gather gather(unit.shared_from_this(), current_parts(unit, index, get_autocast_dtype(*this, requested)),
                name);
  Arrays unsharded_values = gather.finish();
  set_cached(std::move(unsharded_values[0]));
  return read_array(get_cached(gather.parts()[0].dtype));
}

void Member::set_cached(Array unsharded) {
  EvictableArray& cached = cached_[get_cache_index(unsharded.dtype())];
  cached = EvictableArray(std::move(unsharded), MemoryCategory::parameters);
  cached.follow(value, 0);
}

Tensor Member::grad() {
  if (!has_grad()) return {};
  Array unsharded = gradient.pin();
  if (unit.sharded()) {
    const Array shard =
        std::exchange(unsharded, Array::empty(type.shape, type.dtype, type.device, MemoryCategory::gradients));
    unit.group.all_gather(Arrays{shard}, Arrays{unsharded}, name + ".grad").wait();
  }
  const std::shared_ptr<std::vector<Edge>> terms = recorded_ ? graph_.lock() : nullptr;
  return terms ? attach_average(unsharded, *terms, unit.group, name + ".grad") : Tensor(unsharded);
}

std::shared_ptr<ParameterPlacement> Member::handle() {
  struct Handle {
    std::shared_ptr<Unit> unit;
    std::vector<Edge> graph{};
  };
  const auto owner = std::make_shared<Handle>(Handle{unit.shared_from_this()});
  graph_ = std::shared_ptr<std::vector<Edge>>(owner, &owner->graph);
  return {owner, this};
}

void Member::begin_pass() {
  changed = false;
  // As for an ordinary parameter, a sum that is not recorded has no graph. Nor has one that a failed pass
  // removed.
  if (!grad_enabled() || (!gradient.defined() && !has_deferred_reduction)) drop_graph();
  recorded_ = grad_enabled();
}

void Member::extract_graph() {
  if (!recorded_) return;
  const Tensor local = local_gradient->get();
  if (!local.defined() || !local.requires_grad()) return;
  if (const std::shared_ptr<std::vector<Edge>> terms = graph_.lock()) terms->push_back(local.edge());
  local_gradient->set(Tensor(local.array()));
}

void Member::drop_graph() {
  recorded_ = false;
  if (const std::shared_ptr<std::vector<Edge>> terms = graph_.lock()) terms->clear();
}

std::shared_ptr<const Communicator> Member::shard_communicator() const { return unit.peers; }

Shape Member::shard_shape() const {
  return unit.sharded() ? Shape{get_shard(type.shape.product(), unit.group.rank(), unit.group.size()).count}
                        : type.shape;
}

DType Member::get_gather_dtype(DType precision) const {
  return only_in_products_ && is_half(precision) && compute_dtype(type.dtype) == DType::f32 ? precision
                                                                                            : type.dtype;
}

void Member::commit_value() {
  ++version;
  changed_at = clock_now();
  changed = true;
  for (EvictableArray& cached : cached_) {
    notify_superseded(id, cached);
    cached = {};
  }
  value.write_back();
  limit_pending_writes(unit, value);
}

bool Member::has_grad() {
  (void)local_gradient->has_value();  // Throws if a failed pass has invalidated the gradient.
  if (has_deferred_reduction) Reducer::reduce_deferred(unit.group);
  return gradient.defined();
}

void Member::set_grad_shard(Array shard) {
  local_gradient->set({});
  drop_graph();
  has_deferred_reduction = false;
  gradient = {};
  if (!shard.defined()) return;
  shard = shard.to(type.device);
  add_to_gradient(std::move(shard));
  limit_pending_writes(unit, gradient);
}

void Member::add_to_gradient(Array shard) {
  if (gradient.defined()) {
    shard = (Tensor(std::move(shard)) + Tensor(gradient.pin())).take_array();
    return gradient.assign(std::move(shard));
  }
  gradient = EvictableArray(std::move(shard), MemoryCategory::gradients);
  gradient.follow(value, kGradientRole);
  gradient.set_store(unit.store);
}

std::shared_ptr<Unit> Unit::create(int64_t id, std::string name, const ProcessGroup& group,
                                   const ShardOptions& options, std::shared_ptr<OffloadStore> store) {
  auto unit = std::make_shared<Unit>();
  unit->id = id;
  unit->name = std::move(name);
  unit->group = group;
  if (options.stage > 0 && group.size() > 1) unit->peers = peers_of(group);
  unit->stage = options.stage;
  unit->prefetch = options.prefetch;
  unit->bucket_bytes = options.stage == 0 ? options.bucket_bytes : INT64_MAX;
  unit->store = std::move(store);

  Registry& all = registry();
  const std::scoped_lock lock(all.mutex);
  std::erase_if(all.units, [](const auto& entry) { return entry.second.expired(); });
  all.units[id] = unit;
  all.next_id = std::max(all.next_id, id + 1);
  return unit;
}

int64_t Unit::next_id(int64_t count) {
  const std::scoped_lock lock(registry().mutex);
  return std::exchange(registry().next_id, registry().next_id + count);
}

std::shared_ptr<Unit> Unit::find(int64_t id) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().units.find(id);
  std::shared_ptr<Unit> unit = found != registry().units.end() ? found->second.lock() : nullptr;
  check(unit != nullptr, "backward: another rank uses a sharded model that this one has destroyed");
  return unit;
}

std::vector<std::shared_ptr<Unit>> Unit::find_all(const ProcessGroup& group) {
  std::vector<std::shared_ptr<Unit>> found;
  const std::scoped_lock lock(registry().mutex);
  for (const auto& entry : registry().units) {
    if (std::shared_ptr<Unit> unit = entry.second.lock(); unit && unit->group == group) found.push_back(unit);
  }
  return found;
}

Parts current_parts(Unit& unit, int64_t member, DType precision) {
  Parts parts;
  for (Member& candidate : unit.members) {
    if (member == kAllMembers || member == candidate.index)
      parts.push_back({&candidate, candidate.value, candidate.version, candidate.get_gather_dtype(precision)});
  }
  return parts;
}

Gather::Gather(std::shared_ptr<Unit> unit, Parts parts, std::string label)
    : unit_(std::move(unit)), parts_(std::move(parts)), label_(std::move(label)) {
  if (!unit_->store) {
    start();
    return;
  }
  for (const Part& part : parts_) part.value.prefetch();
}

Gather::~Gather() {
  if (started_) return;
  for (const Part& part : parts_) part.value.cancel_prefetch();
}

void Gather::start() {
  const int64_t bytes_in_flight = unit_->store ? unit_->store->bytes_in_flight() : 0;
  Arrays shards;
  for (const Part& part : parts_) {
    Array shard = part.value.pin();
    if (shard.dtype() != part.dtype) shard = shard.copy(part.dtype, MemoryCategory::parameters);
    const ValueType& type = part.member->type;
    unsharded_values_.push_back(
        unit_->sharded() ? Array::empty(type.shape, part.dtype, type.device, MemoryCategory::parameters)
                         : shard);
    Observer::notify(&Observer::updated, part.member->id, "gathered", unsharded_values_.back());
    shards.push_back(std::move(shard));
  }
  unit_->drain(bytes_in_flight);  // The first pin of a deferred value starts a write.
  if (unit_->sharded() && !parts_.empty())
    pending_ = unit_->group.all_gather(shards, unsharded_values_, label_);
  started_ = true;
}

Arrays Gather::finish() {
  if (!started_) start();
  pending_.wait();
  return std::move(unsharded_values_);
}

}  // namespace cairn::dist
