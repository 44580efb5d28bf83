// Moving storages out of a device's memory and back, beside the computation.
//
// An accelerator's copy stream does the transfers to host memory. One worker thread per store does those to a
// disk, reads before writes. It sees only addresses: every storage is allocated, held and freed on the calling
// thread, where the memory counters and the budget live. A store and its copies belong to one thread at a time.
#pragma once

#include <deque>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>

#include "cairn/tensor/memory/evictable.h"

namespace cairn {

class Extent;
class OffloadedCopy;
class OffloadSchedule;
class Tier;
class Transfer;
class TransferQueue;

struct OffloadOptions {
  /// Where to keep the data; created if missing. Empty means pinned host memory.
  std::filesystem::path directory{};
  /// The staging pool, which is all the host memory that the disk tier uses. Transfers pass through it if
  /// they come from an accelerator or are not aligned for the disk.
  int64_t staging_slots = 2;
  int64_t slot_bytes = int64_t{4} << 20;  ///< A multiple of 4096.
  /// A limit on the pinned host memory for an accelerator's data. With a `directory`, host memory is used first
  /// and the disk takes the remainder. By default there is no limit without a directory, and 0 with one.
  std::optional<int64_t> host_bytes{};
};

/// Transfers in one direction. Those on a device's copy stream count when they are queued, and are timed later.
struct Traffic {
  int64_t transfers = 0;
  int64_t bytes = 0;
  int64_t timed_bytes = 0;
  double seconds = 0;

  void count(int64_t size) {
    ++transfers;
    bytes += size;
  }
  void time(int64_t size, double duration) {
    timed_bytes += size;
    seconds += duration;
  }
  /// Bytes per second as measured; 1 GB/s until something has been.
  double bandwidth() const {
    return timed_bytes > 0 && seconds > 0 ? static_cast<double>(timed_bytes) / seconds : 1e9;
  }
};

struct OffloadStats {
  Traffic written, read;
  int64_t prefetches = 0;  ///< Reads that were started ahead of their `fetch`.
  int64_t misses = 0;      ///< Reads that `fetch` itself had to start.
  ByteCount in_flight;     ///< Device memory that is retained until its write is done.
  ByteCount stored;        ///< The size of the copies that exist.
};

/// Host memory, or one unnamed file, that holds copies of storages. Make one and use it for every step.
class OffloadStore : public std::enable_shared_from_this<OffloadStore> {
 public:
  /// Throws if the directory cannot be written.
  static std::shared_ptr<OffloadStore> open(const OffloadOptions& options = {});
  OffloadStore(const OffloadStore&) = delete;
  OffloadStore& operator=(const OffloadStore&) = delete;
  ~OffloadStore();

  const OffloadOptions& options() const { return options_; }
  /// False for host memory and the CPU, which are the same memory. Such a copy just retains its storage.
  bool saves_memory(Device device) const { return !options_.directory.empty() || device != Device{}; }

  /// Starts to copy `storage` out, after the work queued on the compute stream. The copy retains the storage,
  /// which keeps it from being overwritten, until the write is done and collected.
  std::shared_ptr<OffloadedCopy> write(std::shared_ptr<Storage> storage);
  /// A copy that is not in the store: this store's thread reads it through `reader`.
  std::shared_ptr<OffloadedCopy> read_in_place(ElementReader reader, const ArrayType& type);
  /// Whether a write of `bytes` from this accelerator would go to host memory.
  bool has_host_capacity(int64_t bytes, Device device) const;
  /// Releases the storages whose writes are done. Throws, once, if any has failed; those stay in memory.
  void collect();
  /// Waits, and collects, until no more than `bytes` are in flight.
  void drain(int64_t bytes = 0);
  /// Blocks the host until every transfer is over. Between an accelerator and host memory nothing else does:
  /// there it is the compute stream that waits.
  void synchronize();

  int64_t bytes_in_flight() const { return stats_.in_flight.live; }
  double write_bandwidth() const { return stats().written.bandwidth(); }
  OffloadStats stats() const;

 private:
  friend class OffloadedCopy;
  friend class OffloadSchedule;

  explicit OffloadStore(const OffloadOptions& options);
  /// `collect`, but a failure is left for the next one to report.
  void retire_writes();

  OffloadOptions options_;
  std::unique_ptr<Tier> tier_;
  std::unique_ptr<TransferQueue> queue_;
  std::deque<OffloadedCopy*> writing_;  // Oldest first, which is the order in which they finish.
  std::exception_ptr failure_;
  OffloadStats stats_;
  std::weak_ptr<OffloadSchedule> schedule_;  // Shared by the `Offload` scopes that use this store.
};

/// While one is alive, `collect` and `drain` on this thread record a failed write here instead of throwing. The
/// data of such a write stays in memory, so a sequence of updates that must not stop half-way can complete.
class DeferredWriteErrors {
 public:
  DeferredWriteErrors();
  DeferredWriteErrors(const DeferredWriteErrors&) = delete;
  DeferredWriteErrors& operator=(const DeferredWriteErrors&) = delete;
  ~DeferredWriteErrors();

  /// Throws the first recorded error, if any.
  void rethrow_error() const;

 private:
  friend class OffloadStore;

  DeferredWriteErrors* outer_;
  std::exception_ptr error_;
};

/// The contents of one storage in a store, which it keeps open. Destroying it cancels or waits for its
/// transfers, and frees its space for later copies.
class OffloadedCopy {
 public:
  OffloadedCopy(const OffloadedCopy&) = delete;
  OffloadedCopy& operator=(const OffloadedCopy&) = delete;
  ~OffloadedCopy();

  int64_t count() const { return count_; }
  int64_t bytes() const { return count_ * size_of(dtype_); }
  Device device() const { return device_; }

  /// True once the data is in the store and the copy has released the original. Never, if the write failed or
  /// the store saves no memory.
  bool written();
  /// Throws if the write failed.
  void wait_written();

  /// Makes the data ready for `fetch`: retains the original if it still exists, or else allocates a storage and
  /// starts to read into it.
  void prefetch();
  bool is_prefetched() const { return target_ != nullptr; }
  /// Releases what `prefetch` took.
  void cancel_prefetch() noexcept;

  /// Hands over a storage with the contents, waiting for it if need be. May be called any number of times.
  std::shared_ptr<Storage> fetch();

 private:
  friend class OffloadStore;

  OffloadedCopy(std::shared_ptr<OffloadStore> store, const ArrayType& type);
  /// Sets `target_`, and returns whether that took a read.
  bool start_read();

  std::shared_ptr<OffloadStore> store_;
  int64_t count_;
  DType dtype_;
  Device device_;
  MemoryCategory category_;
  uint64_t id_ = 0;
  bool is_stored_ = false;
  std::weak_ptr<Storage> original_;
  std::shared_ptr<Storage> unwritten_, target_;
  std::unique_ptr<Extent> extent_;
  std::unique_ptr<Transfer> write_, read_;
  std::exception_ptr failure_;
};

}  // namespace cairn
