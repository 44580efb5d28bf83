#include "cairn/autograd/parameter.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/detail/parameter_placement.h"
#include "cairn/autograd/detail/tiled.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/observer.h"

namespace cairn {
namespace {

/// This rank's partition of an array that is split as `split` says.
Array slice_partition(const Array& unsharded, const Split& split) {
  const int ranks = split.peers->size();
  const Shape& shape = unsharded.shape();
  const int64_t outer = shape.range(0, split.axis).product() * split.blocks;
  const int64_t inner = shape.range(split.axis, shape.size()).product() / split.blocks / ranks;
  return unsharded.reshaped({outer, ranks, inner})
      .sliced(1, split.peers->rank(), 1)
      .copy(unsharded.dtype())
      .reshaped(shape.with(split.axis, shape[split.axis] / ranks));
}

/// Reads this rank's partition of an array of `type`, which `reader` reads. Null if `reader` is.
ElementReader make_partition_reader(const ElementReader& reader, const ValueType& type, const Split& split) {
  if (!reader) return nullptr;
  const RandomPartition partition{split.peers->rank(), split.peers->size()};
  const int64_t run_length =
      type.shape.range(split.axis, type.shape.size()).product() / split.blocks / partition.count;
  return [=, element_size = size_of(type.dtype)](int64_t first, int64_t count, std::byte* destination) {
    for (int64_t index = first, end = first + count; index < end;) {
      const int64_t length = std::min(run_length - index % run_length, end - index);
      reader(partition.position(index, run_length), length, destination + (index - first) * element_size);
      index += length;
    }
  };
}

EvictableArray make_deferred(const DeferredValue& value, Device device) {
  return {{value.shape, value.dtype, device}, [make = value.make, key = value.key] { return make(key); }};
}

}  // namespace

ElementRange get_shard(int64_t numel, int rank, int size) {
  const int64_t max_count = ceil_div(numel, size), begin = std::min(numel, max_count * rank);
  return {begin, std::min(max_count, numel - begin)};
}

Array get_shard(const Array& unsharded, int rank, int size) {
  const ElementRange range = get_shard(unsharded.numel(), rank, size);
  return unsharded.reshaped({unsharded.numel()}).sliced(0, range.begin, range.count);
}

void notify_superseded(const void* parameter_id, const EvictableArray& value) {
  if (!Observer::any()) return;
  for (const std::shared_ptr<Storage>& storage : value.get_resident_storages()) {
    if (!value.is_shared() && storage.use_count() <= 2) continue;
    const Shape shape = storage->count() == value.shape().product() ? value.shape() : Shape{storage->count()};
    Observer::notify(&Observer::superseded, parameter_id, Array(storage, Layout::contiguous(shape)));
  }
}

/// The value is in `placement` if there is one.
struct Parameter::Slot {
  explicit Slot(EvictableArray initial)
      : type(initial.shape(), initial.type().dtype, initial.type().device),
        value(std::move(initial)),
        grad(std::make_shared<GradSlot>(value)),
        leaf(make_leaf(type, grad)) {
    check(is_floating(type.dtype), "Parameter: the value must be floating, not {}; use a buffer for other data",
          type.dtype);
  }

  void replace(EvictableArray next) {
    next.follow(value, 0);
    value = std::move(next);
  }

  /// Passes the value through `change`, now or when it is made. A non-null `reader` reads the result in place.
  void transform(const ValueType& next, const std::function<Array(const Array&)>& change,
                 const ElementReader& reader) {
    const ArrayType next_type{next.shape, next.dtype, next.device};
    if (value.is_deferred()) {
      deferred = {next.shape, next.dtype, deferred.key,
                  [make = deferred.make, change](RandomKey key) { return change(make(key)); }};
      replace(make_deferred(deferred, next.device));
    } else if (reader) {
      replace(EvictableArray(next_type, reader));
    } else {
      replace(EvictableArray(change(value.pin()).to(next.device), MemoryCategory::parameters));
    }
    type = next;
    grad->convert(type.device, type.dtype);
    // A live graph keeps the old leaf, which delivers to the same gradient slot.
    const std::shared_ptr<Node> old = std::exchange(leaf, make_leaf(type, grad));
    leaf->hooks = old->hooks;
  }

  ValueType type;
  EvictableArray value;
  DeferredValue deferred;  // What `value` will be made from, if it `is_deferred`.
  std::shared_ptr<ParameterPlacement> placement;
  Split split;
  std::shared_ptr<GradSlot> grad;
  std::shared_ptr<Node> leaf;
  bool requires_grad = true;
};

Parameter::Parameter(Tensor value, bool requires_grad)
    : slot_(std::make_shared<Slot>(EvictableArray(std::move(value).take_array(), MemoryCategory::parameters))) {
  slot_->requires_grad = requires_grad;
}

Parameter::Parameter(DeferredValue value) {
  check_shape("Parameter", value.shape);
  check(value.make != nullptr, "Parameter: a deferred value needs a function that makes it");
  value.make = [make = value.make, type = ValueType(value.shape, value.dtype, {})](RandomKey key) {
    Array made = make(key);
    check(made.defined() && made.shape() == type.shape && made.dtype() == type.dtype,
          "Parameter: an initializer did not make the {} {} that it was to make", type.dtype, type.shape);
    return made;
  };
  slot_ = std::make_shared<Slot>(make_deferred(value, {}));
  slot_->deferred = std::move(value);
}

Parameter::Slot& Parameter::slot() const {
  check(defined(), "the parameter is undefined");
  return *slot_;
}

const Shape& Parameter::shape() const { return slot().type.shape; }
DType Parameter::dtype() const { return slot().type.dtype; }
Device Parameter::device() const { return slot().type.device; }

Tensor Parameter::read_as(DType dtype) const {
  const Edge edge{slot_->requires_grad ? slot_->leaf : nullptr};
  if (slot_->placement) {
    const Tensor unsharded = slot_->placement->read(dtype);
    return Tensor(unsharded.array(), edge, unsharded.source());
  }
  return Tensor(slot_->value.pin(), edge, make_source(slot_->value), slot_->grad);
}

Tensor read_table(const Parameter& parameter, bool for_product) {
  const Parameter::Slot& slot = parameter.slot();
  if (slot.placement || !slot.value.is_tiled())
    return for_product ? parameter.read_for_product() : parameter.read();
  const Array proxy = make_proxy(slot.value);
  return Tensor(proxy, {slot.requires_grad ? slot.leaf : nullptr}, keep(proxy.storage()));
}

Tensor Parameter::read() const { return defined() ? read_as(dtype()) : Tensor(); }

Tensor Parameter::read_for_product() const { return defined() ? read_as(autocast_dtype(dtype())) : Tensor(); }

Tensor Parameter::value() const {
  if (!defined() || !slot_->placement) return read().detach();
  return Tensor(read().array());  // With its source, using it would make a later backward pass gather it.
}

void Parameter::assign(Tensor value) const {
  check(!grad_enabled() || !value.requires_grad(),
        "assign: the value requires a gradient, and none can flow through an assignment; detach the value or "
        "assign it under NoGrad");
  Array unsharded = std::move(value).take_array();
  if (const Split& current_split = ParameterShard(*this).split();
      current_split.peers &&
      unsharded.shape() ==
          shape().with(current_split.axis, shape()[current_split.axis] * current_split.peers->size())) {
    unsharded = slice_partition(unsharded, current_split);
  }
  check(unsharded.shape() == shape(), "assign: a value of shape {} does not fit a parameter of shape {}",
        unsharded.shape(), shape());
  unsharded = ParameterShard(*this).slice(unsharded);
  set_piece(std::move(unsharded));
}

void Parameter::to(Device device, DType dtype) const {
  check(is_floating(dtype), "to: a parameter must stay floating, and {} is not", dtype);
  if (device == this->device() && dtype == this->dtype()) return;
  check(slot().placement == nullptr,
        "to: a parameter that is sharded or offloaded cannot be converted; do that first");
  slot().transform(
      {shape(), dtype, device}, [dtype](const Array& value) { return value.to(dtype); },
      dtype == this->dtype() ? slot().value.get_reader() : nullptr);
}

bool Parameter::requires_grad() const { return slot().requires_grad; }
void Parameter::requires_grad_(bool required) const { slot().requires_grad = required; }
Tensor Parameter::grad() const {
  return slot().placement != nullptr ? slot().placement->grad() : slot_->grad->get();
}

Tensor Parameter::take_grad() const {
  Tensor gradient = grad();
  zero_grad();
  return gradient;
}

void Parameter::set_grad(Tensor gradient) const {
  if (gradient.defined()) {
    check(gradient.shape() == shape(), "set_grad: a gradient of shape {} does not fit a parameter of shape {}",
          gradient.shape(), shape());
  }
  if (slot().placement == nullptr) return slot_->grad->set(std::move(gradient));
  if (!gradient.defined()) return slot().placement->set_grad_shard({});
  check(!gradient.requires_grad(),
        "set_grad: a parameter that is sharded or offloaded cannot keep a gradient's graph; detach it");
  Array shard = ParameterShard(*this).slice(std::move(gradient).take_array()).to(dtype());
  slot().placement->set_grad_shard(std::move(shard));
}

HookHandle Parameter::register_hook(GradHook hook) const { return slot().leaf->add_hook(0, std::move(hook)); }

std::shared_ptr<const Communicator> ParameterShard::communicator() const {
  return placement() != nullptr ? placement()->shard_communicator() : nullptr;
}

ElementRange Parameter::piece_range() const {
  const std::shared_ptr<const Communicator> peers = ParameterShard(*this).communicator();
  return peers ? get_shard(numel(), peers->rank(), peers->size()) : ElementRange{0, numel()};
}

Shape ParameterShard::shape() const {
  return communicator() ? Shape{parameter_.piece_range().count} : parameter_.shape();
}

Array ParameterShard::slice(const Array& unsharded) const {
  check(unsharded.shape() == parameter_.shape(),
        "ParameterShard::slice: an array of shape {} does not fit a parameter of shape {}", unsharded.shape(),
        parameter_.shape());
  const std::shared_ptr<const Communicator> peers = communicator();
  return peers ? get_shard(unsharded, peers->rank(), peers->size()) : unsharded;
}

Array Parameter::piece() const { return ParameterShard(*this).get_value().pin(); }

EvictableArray& ParameterShard::get_value() const {
  return placement() != nullptr ? placement()->get_value() : parameter_.slot().value;
}

EvictableArray& ParameterShard::get_gradient() const {
  if (placement() == nullptr) return parameter_.slot().grad->get_evictable();
  if (placement()->has_grad()) placement()->drop_graph();
  return placement()->get_gradient();
}

void ParameterShard::commit_value() const {
  if (placement() != nullptr) placement()->commit_value();
}

void ParameterShard::assign_value(EvictableArray value) const {
  const ArrayType& type = value.type();
  check(type.shape == shape() && type.dtype == parameter_.dtype() && type.device == parameter_.device(),
        "assign_value: the value is {} {} on {}, expected {} {} on {}", type.dtype, type.shape, type.device,
        parameter_.dtype(), shape(), parameter_.device());
  EvictableArray& current = get_value();
  value.follow(current, 0);
  value.set_store(current.get_store());
  current = std::move(value);
  commit_value();
}

void ParameterShard::assign_reader(ElementReader reader) const {
  assign_value(EvictableArray({shape(), parameter_.dtype(), parameter_.device()}, std::move(reader)));
}

void Parameter::set_piece(Array shard) const {
  check(shard.defined(), "set_piece: the array is undefined");
  check(shard.shape() == ParameterShard(*this).shape(),
        "set_piece: an array of shape {} does not fit a shard of shape {}", shard.shape(),
        ParameterShard(*this).shape());
  if (shard.dtype() != dtype()) shard = shard.to(dtype());
  EvictableArray& value = ParameterShard(*this).get_value();
  if (value.get_resident_storages() != std::vector{shard.storage()} ||
      shard.layout() != Layout::contiguous(value.shape())) {
    notify_superseded(id(), value);
    value.assign(std::move(shard));
  }
  ParameterShard(*this).commit_value();
}

bool Parameter::has_grad() const {
  return slot().placement != nullptr ? slot().placement->has_grad() : slot_->grad->has_value();
}

Array Parameter::grad_piece() const {
  if (slot().placement != nullptr) return has_grad() ? slot().placement->get_gradient().pin() : Array();
  const Tensor gradient = grad();
  return gradient.defined() ? gradient.array().contiguous() : Array();
}

std::pair<Array, Array> ParameterShard::peek() const {
  const auto find_untiled = [&](const std::vector<std::shared_ptr<Storage>>& storages) {
    const bool is_untiled = !storages.empty() && storages[0]->count() == shape().product();
    return is_untiled ? Array(storages[0], Layout::contiguous(shape())) : Array();
  };
  return {find_untiled(get_value().get_resident_storages()),
          find_untiled(placement() != nullptr ? placement()->get_gradient().get_resident_storages()
                                              : parameter_.slot().grad->get_resident_storages())};
}

void ParameterShard::split(Split requested) const {
  check(requested.peers != nullptr && requested.blocks > 0,
        "split: it needs peers and a positive number of blocks");
  check(placement() == nullptr && !split().peers && parameter_.slot().grad->empty(),
        "split: the parameter is sharded, offloaded or split already, or has a gradient");
  requested.axis = resolve_axis("split", requested.axis, parameter_.shape());
  const int64_t length = parameter_.shape()[requested.axis], ranks = requested.peers->size();
  check(length % (requested.blocks * ranks) == 0,
        "split: axis {} of shape {} cannot be split into {} blocks on {} ranks", requested.axis,
        parameter_.shape(), requested.blocks, ranks);
  parameter_.slot().transform(
      {parameter_.shape().with(requested.axis, length / ranks), parameter_.dtype(), parameter_.device()},
      [requested](const Array& unsharded) { return slice_partition(unsharded, requested); },
      make_partition_reader(get_value().get_reader(), parameter_.slot().type, requested));
  parameter_.slot().split = std::move(requested);
}

const Split& ParameterShard::split() const { return parameter_.slot().split; }
ParameterPlacement* ParameterShard::placement() const { return parameter_.slot().placement.get(); }

void ParameterShard::move_to(std::shared_ptr<ParameterPlacement> placement) const {
  Parameter::Slot& self = parameter_.slot();
  self.leaf->annotations.push_back(placement->adopt(self.value, self.deferred, self.grad));
  self.placement = std::move(placement);
  self.value = {};
  self.deferred = {};
}

}  // namespace cairn
