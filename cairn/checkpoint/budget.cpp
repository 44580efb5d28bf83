// How a budget records the forward pass. It is the outermost region: it records differentiable ops as calls,
// and saves a tensor as its `Value`.
//
// The node of an op owns the values of its results until the region closes, at the next backward pass or
// optimizer step. After that, only saved slots do, and the results are boundaries to later steps.
#include "cairn/checkpoint/budget.h"

#include <deque>
#include <unordered_map>

#include "cairn/autograd/detail/graph.h"
#include "cairn/autograd/detail/tiled.h"
#include "cairn/checkpoint/detail/budget_admission.h"
#include "cairn/checkpoint/detail/budget_planner.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

using budget::Call;
using budget::Planner;
using budget::Value;

// The cost of an op, in FLOPs, for each byte that it reads or writes and for starting it at all.
constexpr double kCostPerByte = 20;
constexpr double kCostPerCall = 2e5;
// The heap memory of the records, with malloc's headers and their entries in the planner's containers.
constexpr int64_t kCallRecordBytes = 310, kInputRecordBytes = 70, kValueRecordBytes = 420;
constexpr int64_t kMinRecordedBytes = 4096;

/// A node's references to the values of its outputs.
struct NodeOutputs final : NodeAnnotation {
  NodeOutputs() = default;
  NodeOutputs(const NodeOutputs&) = delete;
  NodeOutputs& operator=(const NodeOutputs&) = delete;
  /// If the graph is dropped while the region is open, a detached result must not keep its calls alive.
  ~NodeOutputs() override {
    for (const std::shared_ptr<Value>& value : values) {
      if (value.use_count() > 1 && (value->is_detached || value->is_pinned())) value->planner->cut(value);
    }
  }

  std::vector<std::shared_ptr<Value>> values;
};

/// An argument, by weak references only.
struct WeakArrayRef {
  uint64_t id;
  std::weak_ptr<Storage> storage;
  Layout layout;
  std::shared_ptr<Source> weight{};  // Of a frozen parameter, which can be evicted while this exists.
};

WeakArrayRef make_weak_ref(const Array& array) {
  return {array.storage()->id(), array.storage(), array.layout()};
}

/// A recent op with no gradient, such as a cast, a mask or noise. It becomes a call only if a differentiable op
/// uses its result, so that bookkeeping between steps records nothing.
struct NoGradOp {
  OpPtr op;
  std::vector<WeakArrayRef> inputs;
  WeakArrayRef output;
  int64_t bytes;
  DType dtype;
  double cost;
  int64_t temporary_bytes;
};
constexpr size_t kMaxNoGradOps = 32;

/// The op that is between `record_inputs` and `record_outputs`. Its vectors are reused.
struct PendingOp {
  struct Clear {
    void operator()(PendingOp* pending) const { pending->clear(); }
  };
  using Cleanup = std::unique_ptr<PendingOp, Clear>;

  void clear() {
    input_refs.clear();
    inputs.clear();
    arrays.clear();
    new_storages.clear();
    is_running = reads_unit = false;
  }

  Arrays arrays;
  std::vector<std::shared_ptr<Storage>> new_storages;  // One per output; null for a view.
  std::vector<WeakArrayRef> input_refs;
  std::vector<PackedSaved> inputs;  // If it is differentiable.
  double cost = 0;
  bool is_running = false, reads_unit = false;
};

}  // namespace

class MemoryBudget::Recording final : private Recorder, private SavedTensorPolicy {
 public:
  Recording(int64_t bytes, const BudgetOptions& options)
      : allocator_(backend(options.device).allocator()),
        planner_(std::make_shared<Planner>(options)),
        recording_(modes().recorder, this) {
    check(bytes > 0, "MemoryBudget: the size must be positive, not {}", bytes);
    planner_->attach_residency();
    try {
      allocator_.set_limit(bytes, *planner_);
    } catch (...) {
      planner_->detach_residency();
      throw;
    }
  }
  ~Recording() override {
    end_forward();
    allocator_.clear_limit();
    planner_->detach_residency();
  }

  const Planner& planner() const { return *planner_; }
  Allocator& allocator() const { return allocator_; }

 private:
  struct Entry {
    std::weak_ptr<Value> value;
    std::weak_ptr<NodeOutputs> owner;
  };

  Recorder* outer() const { return recording_.outer(); }
  const std::shared_ptr<const CheckpointRegion>& region() const override {
    return outer() != nullptr ? outer()->region() : no_region_;
  }

  Saved pack(const Array& array) override {
    if (array.device() != planner_->device()) return pack_outside(array);
    std::shared_ptr<Source> source = get_source(array.storage());
    if (auto* value = dynamic_cast<Value*>(source.get())) {
      if (!value->try_retain()) planner_->restore(*value, array.storage());
      planner_->mark_saved(*value);
    }
    return {std::move(source), array.layout()};
  }

  void record_inputs(const Op& op, std::span<const Tensor> inputs) override {
    if (outer() != nullptr) outer()->record_inputs(op, inputs);
    pending_op_.clear();
    planner_->restore_cut_values();
    // The ops of a recorded backward pass read what regions have saved, which may take a collective to
    // restore.
    has_run_collective_ |= op.is_collective();
    if (op.is_collective() || (has_run_collective_ && modes().phase != Phase::forward)) return;
    if (!grad_enabled() || (!inputs.empty() && inputs[0].device() != planner_->device())) return;
    PendingOp& pending = pending_op_;
    PendingOp::Cleanup cleanup(&pending);
    pending.cost = kCostPerCall;
    const bool differentiable = std::any_of(inputs.begin(), inputs.end(), std::mem_fn(&Tensor::requires_grad));
    for (const Tensor& input : inputs) {
      const Array& array = pending.arrays.emplace_back(input.array());
      pending.cost += kCostPerByte * static_cast<double>(std::min(array.nbytes(), array.storage()->bytes()));
      pending.input_refs.push_back(make_weak_ref(array));
      pending.reads_unit = pending.reads_unit || (input.source() && current_annotation());
      if (!differentiable) {
        if (array.storage()->category() == MemoryCategory::parameters || find_proxied(array) != nullptr)
          pending.input_refs.back().weight = input.source();
        continue;
      }
      pending.inputs.emplace_back(input.source() ? input.source() : get_source(array.storage()),
                                  array.layout());
      if (!input.requires_grad() && !input.source()) retain_detached(array.storage()->id());
    }
    pending.cost += static_cast<double>(op.flops(pending.arrays));
    pending.arrays.clear();
    cleanup.release()->is_running = true;
    allocator_.take_temporary_bytes();
  }

  void record_outputs(const OpPtr& op, std::span<const Tensor> outputs) override {
    if (outer() != nullptr) outer()->record_outputs(op, outputs);
    const PendingOp::Cleanup cleanup(&pending_op_);
    if (pending_op_.is_running) record_op(op, outputs, pending_op_);
  }

  void record_op(const OpPtr& op, std::span<const Tensor> outputs, PendingOp& pending) {
    std::vector<std::shared_ptr<Storage>>& new_storages = pending.new_storages;
    int64_t bytes = 0;
    std::shared_ptr<Node> node;
    for (const Tensor& output : outputs) {
      const std::shared_ptr<Storage>& storage = output.array().storage();
      const bool is_view = std::any_of(pending.input_refs.begin(), pending.input_refs.end(),
                                       [&](const WeakArrayRef& input) { return input.id == storage->id(); });
      const bool is_new =
          !is_view && !output.source() && storage->device() == planner_->device() && !find_value(storage->id());
      new_storages.push_back(is_new ? storage : nullptr);
      bytes += is_new ? storage->bytes() : 0;
      if (output.requires_grad()) node = output.edge().node;
    }
    if (bytes == 0) return;
    const double cost = pending.cost + kCostPerByte * static_cast<double>(bytes);
    const int64_t temporary_bytes = allocator_.take_temporary_bytes();

    if (!node) {
      if (new_storages.size() > 1) return;
      if (is_floating(new_storages[0]->dtype())) {
        for (const WeakArrayRef& input : pending.input_refs) retain_detached(input.id);
      }
      if (pending.reads_unit) return;  // As a call it would keep the gathered weight.
      if (no_grad_ops_.size() == kMaxNoGradOps) no_grad_ops_.pop_front();
      no_grad_ops_.push_back({op, pending.input_refs, make_weak_ref(outputs[0].array()), bytes,
                              new_storages[0]->dtype(), cost, temporary_bytes});
      return;
    }
    const auto get_ids = [&] {
      std::vector<uint64_t> ids;
      for (const Tensor& output : outputs) ids.push_back(output.array().storage()->id());
      return ids;
    };
    if (is_smaller_than_its_records(bytes) || !admission_filter_.admit(pending.inputs, bytes, get_ids)) return;
    const auto results = std::make_shared<NodeOutputs>();
    for (const std::shared_ptr<Storage>& storage : new_storages)
      results->values.push_back(storage ? std::make_shared<Value>(planner_, storage) : nullptr);
    add_call(op, pending.inputs, results->values, cost, temporary_bytes, results);
    std::erase(results->values, nullptr);
    node->annotations.push_back(results);
  }

  void end_forward() override {
    if (outer() != nullptr) outer()->end_forward();
    for (const auto& [id, entry] : values_by_id_) {
      if (const std::shared_ptr<NodeOutputs> owner = entry.owner.lock()) owner->values.clear();
    }
    values_by_id_.clear();
    pruned_value_count_ = 0;
    no_grad_ops_.clear();
    admission_filter_ = {};
    pending_op_.clear();
    planner_->end_forward();
  }

  /// Retains a result that is used detached, so that `~NodeOutputs` can turn it into a boundary.
  void retain_detached(uint64_t id) {
    const auto found = values_by_id_.find(id);
    if (found == values_by_id_.end() || found->second.owner.expired()) return;
    if (const std::shared_ptr<Value> value = found->second.value.lock()) {
      value->is_detached = true;
      value->try_retain();
    }
  }

  void add_call(const OpPtr& op, const std::vector<PackedSaved>& inputs,
                const std::vector<std::shared_ptr<Value>>& outputs, double cost, int64_t temporary_bytes,
                const std::shared_ptr<NodeOutputs>& owner) {
    const auto call = std::make_shared<Call>();
    call->op = op;
    call->inputs = inputs;
    call->outputs.assign(outputs.begin(), outputs.end());
    call->cost = cost;
    call->annotation = current_annotation();
    call->record_bytes.add(kCallRecordBytes + kInputRecordBytes * std::ssize(inputs));
    int64_t output_bytes = 0;
    for (const std::shared_ptr<Value>& value : outputs) {
      if (!value) continue;
      output_bytes += value->bytes;
      value->call = call;
      register_value(value, owner);
    }
    planner_->add_call(*call, output_bytes, temporary_bytes);
  }

  void register_value(const std::shared_ptr<Value>& value, const std::shared_ptr<NodeOutputs>& owner) {
    if (values_by_id_.size() > 2 * pruned_value_count_ + 64) {
      std::erase_if(values_by_id_, [](const auto& item) { return item.second.value.expired(); });
      pruned_value_count_ = values_by_id_.size();
    }
    values_by_id_[value->id] = {value, owner};
    value->record_bytes.add(kValueRecordBytes);
    planner_->add_value(value);
  }

  std::shared_ptr<Value> find_value(uint64_t id) const {
    const auto found = values_by_id_.find(id);
    return found == values_by_id_.end() ? nullptr : found->second.value.lock();
  }

  /// The value with this id, if it has one or it is the output of a recent `NoGradOp`.
  std::shared_ptr<Value> find_or_record(uint64_t id) {
    if (std::shared_ptr<Value> known = find_value(id)) {
      if (!known->call || !known->call->annotation || !known->call->annotation->has_ended()) return known;
      // It leaves the call of a unit, whose weights backward will not have when it restores this value.
      if (!known->is_pinned()) return nullptr;
      known->call.reset();
      if (const std::shared_ptr<NodeOutputs> owner = values_by_id_[id].owner.lock())
        std::erase(owner->values, known);
      return known;
    }
    const auto found = std::find_if(no_grad_ops_.rbegin(), no_grad_ops_.rend(),
                                    [&](const NoGradOp& no_grad_op) { return no_grad_op.output.id == id; });
    if (found == no_grad_ops_.rend()) return nullptr;
    const NoGradOp no_grad_op = std::move(*found);
    no_grad_ops_.erase(std::next(found).base());

    std::vector<PackedSaved> inputs;
    for (const WeakArrayRef& input : no_grad_op.inputs) {
      std::shared_ptr<Source> source = input.weight ? input.weight : find_or_record(input.id);
      if (!source) {
        if (find_value(input.id)) return nullptr;
        const std::shared_ptr<Storage> storage = input.storage.lock();
        if (!storage || storage->id() != input.id) return nullptr;
        source = storage->category() == MemoryCategory::parameters ? keep(storage) : get_source(storage);
      }
      inputs.emplace_back(std::move(source), input.layout);
    }
    if (is_smaller_than_its_records(no_grad_op.bytes) ||
        !admission_filter_.admit(inputs, no_grad_op.bytes, [&] { return std::array{id}; }))
      return nullptr;
    auto value =
        std::make_shared<Value>(planner_, no_grad_op.output.storage, id, no_grad_op.bytes, no_grad_op.dtype);
    add_call(no_grad_op.op, inputs, {value}, no_grad_op.cost, no_grad_op.temporary_bytes, nullptr);
    return value;
  }

  /// The same, or else a new boundary.
  std::shared_ptr<Source> get_source(const std::shared_ptr<Storage>& storage) {
    std::shared_ptr<Value> value = find_or_record(storage->id());
    if (!value && is_smaller_than_its_records(storage->bytes())) return keep(storage);
    if (!value) register_value(value = std::make_shared<Value>(planner_, storage), nullptr);
    return value;
  }

  /// Once records count toward the limit, being able to drop such a result would cost more than it saves.
  bool is_smaller_than_its_records(int64_t bytes) const {
    return bytes < kMinRecordedBytes && planner_->device() == Device{} &&
           RecordBytes::get_total() > RecordBytes::kUnchargedBytes;
  }

  Allocator& allocator_;
  std::shared_ptr<Planner> planner_;
  Override<Recorder*> recording_;
  // A budget is no unit of backward: its values stay as long as they fit.
  std::shared_ptr<const CheckpointRegion> no_region_;
  std::unordered_map<uint64_t, Entry> values_by_id_;  // By storage id.
  size_t pruned_value_count_ = 0;
  std::deque<NoGradOp> no_grad_ops_;
  budget::AdmissionFilter admission_filter_;
  PendingOp pending_op_;
  bool has_run_collective_ = false;
};

MemoryBudget::MemoryBudget(int64_t bytes, const BudgetOptions& options)
    : recording_(std::make_unique<Recording>(bytes, options)) {}

MemoryBudget::~MemoryBudget() = default;

BudgetStats MemoryBudget::stats() const { return recording_->planner().stats(); }

int64_t MemoryBudget::measure_required_bytes(const std::function<void()>& step, int64_t max_bytes) const {
  Allocator& allocator = recording_->allocator();
  const int64_t limit = allocator.limit();
  allocator.set_limit_range(limit, max_bytes);
  try {
    step();
  } catch (...) {
    allocator.set_limit_range(limit, 0);
    throw;
  }
  const int64_t required = allocator.limit();
  allocator.set_limit_range(limit, 0);
  // The limit grew to 9/8 of what was required, or less. The headroom is for pages and tiles.
  return required == limit ? limit : std::min(max_bytes, required + required / 16);
}

ResidencyTraffic get_residency_traffic(Device device) {
  return ResidencyManager::get(device).get_total_traffic();
}

}  // namespace cairn
