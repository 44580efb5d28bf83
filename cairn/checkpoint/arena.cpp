#include "cairn/checkpoint/arena.h"

#include <unordered_map>
#include <utility>

#include "cairn/tensor/detail/backend.h"

namespace cairn {

/// Sizes count elements.
struct BoundaryArena::Block {
  Array memory;
  int64_t used = 0;
  int64_t live = 0, peak = 0;                                 // Of all slots, in the memory or not.
  std::unordered_map<uint64_t, std::weak_ptr<Source>> slots;  // By the id of their storage.
};

class BoundaryArena::Slot final : public SharingSource {
 public:
  /// `outside` is null if the array fits in the block.
  Slot(std::shared_ptr<Block> block, const Array& full_array, std::shared_ptr<Source> outside)
      : SharingSource(std::move(outside)),
        block_(std::move(block)),
        id_(full_array.storage()->id()),
        count_(full_array.numel()) {
    if (from() == nullptr) {
      copy_ = block_->memory.sliced(0, block_->used, count_);
      backend(full_array.device()).copy(full_array, copy_);
      block_->used += count_;
    }
    block_->peak = std::max(block_->peak, block_->live += count_);
  }
  ~Slot() override {
    block_->slots.erase(id_);
    if ((block_->live -= count_) == 0) block_->memory = {};
  }

 private:
  std::shared_ptr<Storage> make() override {
    return from() != nullptr ? from()->fetch() : copy_.copy(copy_.dtype()).storage();
  }

  std::shared_ptr<Block> block_;
  uint64_t id_;
  int64_t count_;
  Array copy_;
};

class BoundaryArena::Policy final : public SavedTensorPolicy {
 public:
  explicit Policy(BoundaryArena& arena) : arena_(arena) {}

  Saved pack(const Array& array) override { return pack_outside(array); }

  std::shared_ptr<Source> pack_boundary(const Array& array) override {
    const Array full_array = array.view_storage();
    if (full_array.numel() == 0) return pack_boundary_outside(array);
    std::shared_ptr<Block>& block = arena_.blocks_[{array.device().type, array.device().index, array.dtype()}];
    if (!block) block = std::make_shared<Block>();
    const auto existing = block->slots.find(array.storage()->id());
    if (existing != block->slots.end()) return existing->second.lock();

    if (block->live == 0) {
      block->memory = Array::empty({std::exchange(block->peak, 0)}, array.dtype(), array.device());
      block->used = 0;
    }
    const bool fits = block->used + full_array.numel() <= block->memory.numel();
    auto slot = std::make_shared<Slot>(block, full_array, fits ? nullptr : pack_boundary_outside(array));
    block->slots[array.storage()->id()] = slot;
    return slot;
  }

 private:
  BoundaryArena& arena_;
};

std::unique_ptr<Scope> BoundaryArena::open() { return std::make_unique<Policy>(*this); }

}  // namespace cairn
