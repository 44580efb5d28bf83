// A checkpoint region records a `ReplayNode` for each op, and saves the op's results as outputs of that node
// instead of their data.
//
// Values are identified by the id of their storage, so views cost nothing and tensors have no pointer to the
// region. When the region closes, its table is freed, and only saved slots and other nodes own replay nodes.
//
// Nested regions each record every op. The inner one's boundaries are saved through the outer one, whose own
// nodes recompute them without retaining what the inner one dropped.
//
// A result that is retained or offloaded gets no node, which makes it a boundary like any tensor from outside.
#include "cairn/checkpoint/checkpoint.h"

#include <unordered_map>

#include "cairn/autograd/detail/graph.h"
#include "cairn/checkpoint/detail/replay_node.h"
#include "cairn/checkpoint/partition.h"
#include "cairn/tensor/observer.h"

namespace cairn {

struct RegionRecord {
  std::shared_ptr<const CheckpointRegion> region, outer_region;
  std::unordered_map<uint64_t, std::shared_ptr<Source>> sources;
  std::unordered_map<uint64_t, Action> retained;     // The results that have no replay node.
  std::shared_ptr<const NodeAnnotation> annotation;  // As it was when the region was last closed.
};

namespace {

/// A tensor from outside the region. It is packed only once a saved slot depends on it.
class Boundary final : public Source {
 public:
  explicit Boundary(const Array& array) : unsaved_(array) {}

  void save_once(const auto& pack) {
    if (source_) return;
    source_ = pack(unsaved_);
    unsaved_ = {};
  }

  // One that is used unsaved is left over from a `pack` that threw.
  void expect() override {
    if (!source_) source_ = keep(std::exchange(unsaved_, {}).storage());
    source_->expect();
  }
  std::shared_ptr<Storage> fetch() override { return source_->fetch(); }
  void release() noexcept override { source_->release(); }

 private:
  Array unsaved_;
  std::shared_ptr<Source> source_;
};

/// Null for a region that recomputes everything.
using SharedOptions = std::shared_ptr<const CheckpointOptions>;

class Region final : public Checkpoint, private Recorder {
 public:
  Region(SharedOptions options, std::shared_ptr<RegionRecord> record)
      : options_(std::move(options)), recording_(modes().recorder, this), record_(std::move(record)) {
    const std::shared_ptr<const CheckpointRegion> enclosing = outer() != nullptr ? outer()->region() : nullptr;
    if (record_->annotation) resumed_ = record_->annotation->resume();
    if (record_->region && record_->outer_region == enclosing) return;
    auto reopen = [same = options_]() -> std::unique_ptr<Scope> {
      return open(same, std::make_shared<RegionRecord>());
    };
    record_->region = std::make_shared<const CheckpointRegion>(CheckpointRegion{enclosing, std::move(reopen)});
    record_->outer_region = enclosing;
  }

  ~Region() override {
    record_->annotation = current_annotation();
    resumed_.reset();
    for (const std::function<void()>& action : std::exchange(record_->region->on_close, {})) action();
  }

  static std::unique_ptr<Checkpoint> open(SharedOptions options, std::shared_ptr<RegionRecord> record) {
    return grad_enabled() ? std::make_unique<Region>(std::move(options), std::move(record)) : nullptr;
  }

  std::unique_ptr<Scope> pause() override { return std::make_unique<Override<bool>>(paused_, true); }

 private:
  class Policy final : public SavedTensorPolicy {
   public:
    explicit Policy(Region& region) : region_(region) {}
    Saved pack(const Array& array) override {
      if (region_.paused_) return pack_outside(array);
      const std::shared_ptr<Source>& source = region_.get_source(array);
      save_boundaries(*source);
      return {source, array.layout()};
    }
    std::shared_ptr<Source> pack_boundary(const Array& array) override {
      return region_.paused_ ? pack_boundary_outside(array) : pack(array).source;
    }

   private:
    /// Saves the boundaries that `source` depends on.
    void save_boundaries(Source& source) {
      work_.assign(1, &source);
      while (!work_.empty()) {
        Source& next = *work_.back();
        work_.pop_back();
        if (const ReplayNode::Output* output = ReplayNode::as_output(next)) {
          if (!output->replay_node().mark_reached()) continue;
          for (const PackedSaved& input : output->replay_node().inputs()) work_.push_back(input.source.get());
        } else if (typeid(next) == typeid(Boundary)) {
          static_cast<Boundary&>(next).save_once([&](const Array& array) {
            const auto outside = [&](const Array& part) { return pack_boundary_outside(part); };
            std::shared_ptr<Source> packed = region_.offload_if_chosen(array);
            if (!packed && region_.is_outermost_input(array)) packed = Partition::pack(array, outside);
            return packed ? packed : outside(array);
          });
        }
      }
    }

    Region& region_;
    std::vector<Source*> work_;
  };

  Recorder* outer() const { return recording_.outer(); }
  const std::shared_ptr<const CheckpointRegion>& region() const override { return record_->region; }

  void end_forward() override {
    if (outer() != nullptr) outer()->end_forward();
  }

  void record_inputs(const Op& op, std::span<const Tensor> inputs) override {
    if (outer() != nullptr) outer()->record_inputs(op, inputs);
    if (paused_) return;
    inputs_.clear();
    inputs_.reserve(inputs.size());
    for (const Tensor& input : inputs) {
      inputs_.push_back({input.source() ? input.source() : get_source(input.array()), input.array().layout()});
    }
    if (options_) describe(op, inputs);
  }

  void record_outputs(const OpPtr& op, std::span<const Tensor> outputs) override {
    if (outer() != nullptr) outer()->record_outputs(op, outputs);
    if (paused_) return;
    const Action action = options_ ? choose(outputs) : Action::recompute;
    std::shared_ptr<ReplayNode> replay_node;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const uint64_t id = outputs[i].array().storage()->id();
      if (is_view(outputs[i])) continue;
      if (action != Action::recompute) {
        record_->retained.emplace(id, action);
        continue;
      }
      if (!replay_node) replay_node = std::make_shared<ReplayNode>(op, std::move(inputs_), outputs);
      record_->sources.emplace(id, replay_node->output(i));
    }
    inputs_.clear();
  }

  bool is_view(const Tensor& output) const {
    return output.source() || record_->sources.contains(output.array().storage()->id());
  }

  void describe(const Op& op, std::span<const Tensor> inputs) {
    running_ = {.name = op.name(), .cost_class = op.cost_class()};
    if (!options_->policy) return;
    Arrays arrays;
    for (const Tensor& input : inputs) {
      const Array& array = arrays.emplace_back(input.array());
      running_.input_bytes += std::min(array.nbytes(), array.storage()->bytes());
    }
    running_.flops = op.flops(arrays);
  }

  Action choose(std::span<const Tensor> outputs) {
    for (const Tensor& output : outputs)
      running_.output_bytes += is_view(output) ? 0 : output.array().storage()->bytes();
    return running_.output_bytes > 0 ? options_->action_for(running_) : Action::recompute;
  }

  /// Null if the boundary stays in memory.
  std::shared_ptr<Source> offload_if_chosen(const Array& array) const {
    const auto retained = record_->retained.find(array.storage()->id());
    if (retained == record_->retained.end() || retained->second != Action::offload) return nullptr;
    // The entire storage is this op's result, even if the first use was a small view.
    return Offload(options_->store, options_->rules).move_out(array.view_storage());
  }

  /// False for a result of this region, and for anything that a region around it is responsible for.
  bool is_outermost_input(const Array& array) const {
    for (const Region* enclosing = nesting_.outer(); enclosing != nullptr;
         enclosing = enclosing->nesting_.outer()) {
      if (!enclosing->paused_) return false;
    }
    return !record_->retained.contains(array.storage()->id());
  }

  const std::shared_ptr<Source>& get_source(const Array& array) {
    std::shared_ptr<Source>& source = record_->sources[array.storage()->id()];
    if (!source) source = std::make_shared<Boundary>(array);
    return source;
  }

  Override<const Region*> nesting_{get_thread_state<const Region*>(), this};
  Observed observed_{Activity{Activity::Kind::region}};
  SharedOptions options_;
  Override<Recorder*> recording_;
  Policy policy_{*this};
  std::shared_ptr<RegionRecord> record_;
  std::unique_ptr<Scope> resumed_;
  // Of the op that is running:
  std::vector<PackedSaved> inputs_;
  OpInfo running_;
  bool paused_ = false;
};

}  // namespace

std::unique_ptr<Checkpoint> open_checkpoint(const CheckpointOptions& options) {
  std::shared_ptr<RegionRecord> record;
  return continue_checkpoint(record, options);
}

std::unique_ptr<Checkpoint> continue_checkpoint(std::shared_ptr<RegionRecord>& record,
                                                const CheckpointOptions& options) {
  options.validate();
  if (!record) record = std::make_shared<RegionRecord>();
  return Region::open(options.is_selective() ? std::make_shared<const CheckpointOptions>(options) : nullptr,
                      record);
}

}  // namespace cairn
