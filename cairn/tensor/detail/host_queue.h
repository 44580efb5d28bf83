#pragma once

#include <functional>

namespace cairn {

/// A stream that runs host callbacks in stream order. A device whose collective stream implements this needs no
/// collective library: its data is staged through host memory.
class HostQueue {
 public:
  virtual ~HostQueue() = default;
  virtual void launch(std::function<void()> work) = 0;
};

}  // namespace cairn
