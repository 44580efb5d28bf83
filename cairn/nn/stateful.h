#pragma once

#include "cairn/tensor/io/json.h"

namespace cairn::nn {

/// Something with a small state that a save can store, such as a loader's position.
class Stateful {
 public:
  virtual ~Stateful() = default;
  virtual Json state() const = 0;
  /// Throws, and changes nothing, if `state` does not fit. It must accept whatever `state()` returned.
  virtual void load_state(const Json& state) = 0;
};

}  // namespace cairn::nn
