#include "cairn/autograd/detail/gradient_sum.h"

#include "cairn/autograd/detail/tiled.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/reductions.h"

namespace cairn {
namespace {

/// Whether the rule for `result` may sum several terms for `input`, or work in the other 16-bit dtype.
bool is_broadcast_or_cast(const ValueType& input, const ValueType& result) {
  return (is_half(result.dtype) && input.dtype != result.dtype) ||
         (input.shape.product() < result.shape.product() && broadcasts_to(input.shape, result.shape));
}

void convert_tiles(EvictableArray& table, DType dtype) {
  if (table.type().dtype != dtype) map_tiles(table, dtype, [](Tensor tile, int64_t /*index*/) { return tile; });
}

}  // namespace

void GradientSum::count_use(const Node* consumer) {
  term_count_ += is_leaf_ && consumer != nullptr && is_broadcast_or_cast(*type_, consumer->outputs[0]) ? 2 : 1;
}

void GradientSum::add(Tensor gradient) {
  if (find_proxied(gradient.array()) != nullptr) {
    if (get_tensor().defined()) evictable_ = EvictableArray(take().take_array(), MemoryCategory::gradients);
    has_terms_ = true;
    if (evictable_.defined()) return add_tiles(evictable_, gradient.array());
    evictable_ = take_proxied(std::move(gradient).take_array());
    return convert_tiles(evictable_, dtype());
  }
  has_terms_ = true;
  if (!is_recorded_ && gradient.requires_grad()) gradient = gradient.detach();
  if (gradient.shape() != type_->shape) gradient = sum_to(gradient, type_->shape, dtype());
  gradient = gradient.to(type_->device);
  if (evictable_.defined() && evictable_.is_tiled()) return add_tiles(evictable_, gradient.array());
  join_tiles();
  if (get_tensor().defined()) gradient = std::move(get_tensor()) + std::move(gradient);
  get_tensor() = gradient.to(dtype());
  gradient = {};
  if (!is_leaf_ || is_recorded_ || !get_tensor().array().is_sole_owner()) return;
  get_tensor().array().storage()->set_category(MemoryCategory::gradients);
  if (term_count_ == 1 || !get_tensor().is_contiguous()) return;
  if (const std::shared_ptr<GradSlot> slot = node_->leaf.lock(); slot && slot->belongs_to_parameter()) {
    evictable_ = EvictableArray(std::move(get_tensor()).take_array(), MemoryCategory::gradients);
    evictable_.follow(slot->get_parameter_key(), kPartialGradientRole);
  }
}

void GradientSum::join_tiles() {
  if (!evictable_.defined()) return;
  get_tensor() = Tensor(evictable_.pin());
  evictable_ = {};
}

Tensor GradientSum::take() {
  join_tiles();
  return take_tiled();
}

Tensor GradientSum::take_tiled() {
  if (evictable_.defined() && evictable_.is_tiled())
    get_tensor() = Tensor(make_proxy(std::exchange(evictable_, {})));
  join_tiles();
  has_terms_ = false;
  const std::unique_ptr<Tensor> sum = std::move(tensor_);
  return sum ? std::move(*sum) : Tensor();
}

void GradientSum::finish() {
  if (evictable_.defined() && evictable_.is_tiled()) return convert_tiles(evictable_, type_->dtype);
  if (is_leaf_ && value().defined()) get_tensor() = get_tensor().to(type_->dtype);
}

GradientTransaction::~GradientTransaction() {
  for (; !entries_.empty(); entries_.pop_back()) {
    if (entries_.back().was_empty) {
      entries_.back().slot->set({});
    } else {
      entries_.back().slot->mark_partial();
    }
  }
}

void GradientTransaction::store(const Node& leaf, GradientSum& sum) {
  const std::shared_ptr<GradSlot> slot = leaf.leaf.lock();
  if (!slot || !sum.has_terms()) return;
  entries_.push_back({slot, slot->empty()});
  slot->add(sum.take_tiled());
}

}  // namespace cairn
