// One allocation for the boundaries of all regions, so that they cannot fragment the memory that activations
// reuse.
#pragma once

#include <map>

#include "cairn/autograd/saved.h"

namespace cairn {

/// Make one, and open it around the regions of every pass. The first pass finds the size, and later ones copy
/// their boundaries into one block for each dtype, which is freed with the last of them. What does not fit, and
/// what is not a boundary, is left to the enclosing policy.
class BoundaryArena {
 public:
  [[nodiscard]] std::unique_ptr<Scope> open();

 private:
  struct Block;
  class Policy;
  class Slot;

  std::map<std::tuple<DeviceType, int, DType>, std::shared_ptr<Block>> blocks_;
};

}  // namespace cairn
