// Processes that work together, and the collectives among them.
//
// Every rank of a group must start the same collectives in the same order, from one thread. Before any data
// moves, the ranks compare what each was asked: the kind, size, dtype and label. If they differ, if a rank has
// exited, or if one does not arrive before the timeout, the call or its `wait` throws an error that states what
// each rank was doing, and so does every later use of that group.
#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "cairn/tensor/array.h"

namespace cairn::dist {

enum class Collective : uint8_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  broadcast,
  all_to_all,
  barrier,
  exchange
};
inline constexpr int kCollectives = 7;

std::string_view to_string(Collective kind);

/// How the ranks' elements combine. 16-bit floats are combined in f32 and rounded once.
enum class Combine : uint8_t { sum, max, min };

/// What this rank has started in one group. Bytes are the payload that it sent to other ranks.
struct Traffic {
  struct Count {
    int64_t calls = 0;
    int64_t bytes = 0;
  };
  std::array<Count, kCollectives> kinds{};

  Count& operator[](Collective kind) { return kinds[static_cast<size_t>(kind)]; }
  const Count& operator[](Collective kind) const { return kinds[static_cast<size_t>(kind)]; }
};

/// A collective that has been started. It retains its arrays until it is waited for.
class [[nodiscard]] Pending {
 public:
  class Work;

  Pending();
  explicit Pending(std::unique_ptr<Work> work);
  Pending(Pending&& other) noexcept;
  Pending& operator=(Pending&& other) noexcept;
  /// Waits, unless `wait` was called. A failure is left for the group's next use to report.
  ~Pending();

  /// Makes the result safe to use, and releases the arrays. On the CPU this blocks. On an accelerator only the
  /// compute stream waits. A second call does nothing.
  void wait();

 private:
  std::unique_ptr<Work> work_;
};

/// A handle: copies are the same group.
///
/// A collective reads `from` as the compute stream has left it so far, and fills `to`, which the caller
/// allocates. Both are contiguous and on one device; only their numbers of elements matter, not their shapes.
/// Nothing may write either, or read `to`, before `wait`. A "part" is one of `size()` equal runs of elements.
class ProcessGroup {
 public:
  /// This process alone. It needs no MPI.
  ProcessGroup();

  int rank() const;
  int size() const;
  /// The rank in `world()` of each member.
  const std::vector<int>& members() const;
  bool operator==(const ProcessGroup&) const = default;

  /// A collective: ranks that give one `color` form a new group, in their present order.
  ProcessGroup split(int color) const;

  /// Every rank gets the same bits. `to` has the size and dtype of `from`, and may be `from`.
  Pending all_reduce(const Array& from, const Array& to, std::string_view label,
                     Combine combine = Combine::sum) const;
  /// Part r of `to` becomes rank r's `from`, which may be that very part.
  Pending all_gather(const Array& from, const Array& to, std::string_view label) const;
  /// Rank r's `to` becomes the sum of everyone's part r of `from`. `to` may be f32 if `from` has 16 bits.
  Pending reduce_scatter(const Array& from, const Array& to, std::string_view label) const;
  /// Overwrites `data` with that of rank `root`.
  Pending broadcast(const Array& data, int root, std::string_view label) const;
  /// Part r of `to` becomes this rank's part of rank r's `from`.
  Pending all_to_all(const Array& from, const Array& to, std::string_view label) const;

  // Many arrays as one collective, with no packing. Their dtypes may differ, and `size()` need not divide their
  // lengths: a rank's shard of an array is `get_shard(numel, rank, size)`. Sums are scaled before they are
  // rounded.

  Pending all_reduce(const Arrays& in_place, std::string_view label, double scale = 1) const;
  Pending all_gather(const Arrays& shards, const Arrays& unsharded, std::string_view label) const;
  Pending reduce_scatter(const Arrays& unsharded, const Arrays& shards, std::string_view label,
                         double scale = 1) const;

  /// Done once every rank has started it. It waits for no device.
  Pending barrier(std::string_view label) const;

  /// Returns each rank's `bytes`, which may differ in length. It blocks, and is for small control data.
  std::vector<std::string> exchange(std::string_view bytes, std::string_view label) const;
  /// The same for one trivially copyable value.
  template <class T>
  requires std::is_trivially_copyable_v<T> std::vector<T> exchange_values(const T& value,
                                                                          std::string_view label)
  const {
    std::vector<T> values;
    for (const std::string& bytes : exchange({reinterpret_cast<const char*>(&value), sizeof value}, label)) {
      check(bytes.size() == sizeof value, "exchange '{}': the ranks gave values of different types", label);
      T other = value;
      bytes.copy(reinterpret_cast<char*>(&other), sizeof other);
      values.push_back(other);
    }
    return values;
  }

  Traffic traffic() const;
  void reset_traffic() const;

  /// How long a collective waits for the other ranks. A new group inherits it.
  void set_timeout(std::chrono::milliseconds timeout) const;

 private:
  class State;
  friend ProcessGroup world();

  explicit ProcessGroup(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// All processes that `mpirun` or `srun` started together, or this one alone. Call it first thing in `main`:
/// the first call joins the others and gives this rank its partition of the host's cores, unless
/// OMP_NUM_THREADS is set. Its timeout is 10 minutes, or CAIRN_TIMEOUT seconds.
///
/// Throws if the process is one of several that MPI cannot join, as under `torchrun`.
ProcessGroup world();

/// This process's position among those of `world()` on its host, and their number.
int local_rank();
int local_size();

/// As `parse_device`, but "cuda" with no index is this rank's GPU: the local rank, modulo the number of GPUs.
Device local_device(std::string_view name);

}  // namespace cairn::dist
