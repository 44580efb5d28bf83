// Activation offload: saved tensors are stored in host memory or on disk until backward.
//
//   const auto store = OffloadStore::open({.directory = "/scratch"});
//   for (...) {
//     const Offload offload(store);
//     model.loss(tokens, targets).backward();
//   }
#pragma once

#include <optional>

#include "cairn/autograd/saved.h"
#include "cairn/tensor/offload_store.h"

namespace cairn {

enum class OffloadWhat : uint8_t {
  all,
  boundaries,  ///< Only the tensors that enter checkpoint regions.
};

/// Which saved tensors move, and how far the copies may lag or run ahead.
struct OffloadRules {
  OffloadWhat what = OffloadWhat::all;
  /// A smaller storage is not offloaded.
  int64_t min_bytes = int64_t{64} << 10;
  // These two default to 32 MiB. On an accelerator that grows, up to 1 GiB, to fit three of the largest
  // storages saved. Under a `MemoryBudget`, each is at most an eighth of the memory for activations.

  /// Forward waits before it starts another write while more than this is unwritten.
  std::optional<int64_t> in_flight_bytes{};
  /// Backward starts another read while less than this is prefetched.
  std::optional<int64_t> prefetch_bytes{};
};

/// Moves the tensors that are saved while it is alive to a store. Backward, inside the scope or after it,
/// prefetches them. Results and gradients are bit for bit the same as without it.
///
/// Scopes with one store act as one: each storage is written once, and prefetching spans them. The
/// enclosing policy gets what would not benefit: small storages, parameters, views of less than an eighth of
/// their storage, and everything on a device for which the store saves no memory.
class Offload final : public SavedTensorPolicy {
 public:
  [[nodiscard]] explicit Offload(const std::shared_ptr<OffloadStore>& store, const OffloadRules& rules = {});

  Saved pack(const Array& array) override;
  std::shared_ptr<Source> pack_boundary(const Array& array) override;

  /// Offloads the array's storage regardless of `what`. Returns null if it would not benefit.
  std::shared_ptr<Source> move_out(const Array& array);

 private:
  std::shared_ptr<OffloadSchedule> schedule_;
  OffloadRules rules_;
};

/// An `Offload` scope on the heap, for module hooks.
[[nodiscard]] std::unique_ptr<Scope> open_offload(const std::shared_ptr<OffloadStore>& store,
                                                  const OffloadRules& rules = {});

}  // namespace cairn
