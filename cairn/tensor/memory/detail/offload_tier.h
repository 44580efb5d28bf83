// The storage tiers of an `OffloadStore`: pinned host memory, or a file.
#pragma once

#include "cairn/tensor/offload_store.h"

namespace cairn {

/// Space for the contents of one storage. It is made and destroyed on the calling thread.
class Extent {
 public:
  virtual ~Extent() = default;
  /// These two run on the store's worker, take an address on the device, and return when the copy is done.
  virtual void write(const std::byte* from) = 0;
  virtual void read(std::byte* to) = 0;
  /// The contents, if a device's copy stream can reach them with no help from the host.
  virtual std::shared_ptr<std::byte> pinned() const { return nullptr; }
};

class Tier {
 public:
  virtual ~Tier() = default;
  /// The tier must outlive the extent.
  virtual std::unique_ptr<Extent> reserve(int64_t bytes, Device device) = 0;
  virtual bool has_host_capacity(int64_t bytes, Device device) const = 0;
};

/// An extent that is never written.
std::unique_ptr<Extent> make_reader_extent(ElementReader reader, const ArrayType& type);
std::unique_ptr<Tier> open_tier(const OffloadOptions& options);

}  // namespace cairn
