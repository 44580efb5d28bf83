#include "cairn/checkpoint/partition.h"

#include <map>
#include <numeric>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/map_into.h"

namespace cairn {
namespace {

struct PartitionState {
  std::shared_ptr<const PartitionGroup> group;
  std::map<std::pair<uint64_t, const PartitionGroup*>, std::weak_ptr<Source>> sources;  // By storage id.
};

std::shared_ptr<const PartitionGroup>& current_group() { return get_thread_state<PartitionState>().group; }

/// The sum of a storage's words, each times a random number, modulo 2^64. It depends on every bit and its
/// position. It is read only in backward, so forward never waits for an accelerator.
class Checksum {
 public:
  explicit Checksum(const Storage& storage) {
    Backend& device = backend(storage.device());
    Allocator::Block block{.data = storage.data(), .requested = storage.bytes()};
    const auto borrowed =
        std::make_shared<Storage>(block, storage.bytes() % 4 == 0 ? DType::i32 : DType::u8, storage.device());
    const Array words(borrowed, Layout::contiguous({borrowed->count()}));

    // In parts, so that the products take a quarter of the storage's bytes.
    const int64_t length = std::max(ceil_div(words.numel(), kParts), std::min<int64_t>(words.numel(), 256));
    parts_ = ceil_div(words.numel(), length);
    const Array products = Array::workspace({length}, DType::i64, storage.device());
    const Array sums = Array::workspace({parts_}, DType::i64, storage.device());
    for (int64_t i = 0; i < parts_; ++i) {
      const Array part = words.sliced(0, i * length, std::min(length, words.numel() - i * length));
      const Array out = products.sliced(0, 0, part.numel());
      map_into<formula::Mul>(out, {&part, Generated(RandomKey{0, static_cast<uint64_t>(i)})});
      device.reduce(Reduction::sum, out, sums.sliced(0, i, 1));
    }
    Stream& compute = device.stream(StreamRole::compute);
    on_host_ = device.pinned(sums.nbytes());
    device.transfer(on_host_.get(), sums.bytes(), sums.nbytes(), compute);
    transfer_done_ = compute.record();
  }
  Checksum(const Checksum&) = delete;
  Checksum& operator=(const Checksum&) = delete;
  ~Checksum() { wait(); }

  uint64_t value() const {
    wait();
    const auto* sums = reinterpret_cast<const uint64_t*>(on_host_.get());
    return std::accumulate(sums, sums + parts_, uint64_t{0});
  }

 private:
  static constexpr int64_t kParts = 8;

  void wait() const {
    if (!transfer_done_->done()) transfer_done_->synchronize();
  }

  int64_t parts_ = 0;
  std::shared_ptr<std::byte> on_host_;
  std::shared_ptr<const Event> transfer_done_;
};

/// It has the same size on every rank, so that all make the same choices about it.
Array copy_local_slice(const Array& array, const Communicator& peers) {
  const Array shard = get_shard(array.view_storage(), peers.rank(), peers.size());
  Array slice = Array::empty({ceil_div(array.numel(), peers.size())}, array.dtype(), array.device());
  if (shard.numel() < slice.numel()) fill(slice.sliced(0, shard.numel(), slice.numel() - shard.numel()), 0);
  if (shard.numel() > 0) backend(array.device()).copy(shard, slice.sliced(0, 0, shard.numel()));
  return slice;
}

class Partitioned final : public SharingSource {
 public:
  /// Regions with a common input, such as a mask, share its slice.
  static std::shared_ptr<Source> get_or_create(const Array& array, const auto& save) {
    auto& sources = get_thread_state<PartitionState>().sources;
    std::erase_if(sources, [](const auto& entry) { return entry.second.expired(); });
    const std::pair key(array.storage()->id(), current_group().get());
    if (const auto found = sources.find(key); found != sources.end()) return found->second.lock();
    const auto made = std::make_shared<Partitioned>(array, save);
    sources.emplace(key, made);
    return made;
  }

  Partitioned(const Array& array, const auto& save)
      : SharingSource(save(copy_local_slice(array, *current_group()))),
        shape_(array.shape()),
        checksum_(*array.storage()),
        shard_range_(get_shard(array.numel(), current_group()->rank(), current_group()->size())) {}

 private:
  std::shared_ptr<Storage> make() override {
    const Array slice(from()->fetch(), Layout::contiguous({shard_range_.count}));
    if (!verified_) verify(slice.dtype());
    const Array unsharded = Array::empty({shape_.product()}, slice.dtype(), slice.device());
    group_->all_gather(slice, unsharded, fmt::format("the partitioned activation {:016x}", checksum_.value()));
    return unsharded.storage();
  }

  void verify(DType dtype) {
    const std::vector<std::string> all =
        group_->exchange_bytes(fmt::format("{} {} with checksum {:016x}", dtype, shape_, checksum_.value()),
                               "a partitioned activation");
    for (size_t rank = 1; rank < all.size(); ++rank) {
      check(all[rank] == all[0],
            "Partition: the ranks' activations differ, so their slices cannot be joined: rank 0 has {}, and "
            "rank {} has {}. Partition only over ranks that run the same batch with the same seed, such as a "
            "tensor-parallel group",
            all[0], rank, all[rank]);
    }
    verified_ = true;
  }

  std::shared_ptr<const PartitionGroup> group_ = current_group();
  Shape shape_;
  Checksum checksum_;
  ElementRange shard_range_;
  bool verified_ = false;
};

}  // namespace

Partition::Partition(std::shared_ptr<const PartitionGroup> group) : group_(current_group(), std::move(group)) {
  check(current_group() != nullptr, "Partition: the group is null");
}

std::shared_ptr<Source> Partition::pack(const Array& array,
                                        const std::function<std::shared_ptr<Source>(const Array&)>& save) {
  const bool is_beneficial = current_group() && current_group()->size() > 1 && array.numel() > 1 &&
                             array.covers_storage() &&
                             array.storage()->category() != MemoryCategory::parameters;
  return is_beneficial ? Partitioned::get_or_create(array, save) : nullptr;
}

}  // namespace cairn
