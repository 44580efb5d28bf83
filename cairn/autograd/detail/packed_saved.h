#pragma once

#include <string>

#include "cairn/autograd/saved.h"

namespace cairn {

/// A `Saved` in 48 bytes instead of 168, for the records that a graph has for each op.
class PackedSaved {
 public:
  PackedSaved() = default;
  PackedSaved(std::shared_ptr<Source> from, const Layout& layout) : source(std::move(from)) {
    append(layout.offset);
    for (int axis = 0; axis < layout.shape.size(); ++axis) {
      append(layout.shape[axis]);
      append(layout.strides[axis]);
    }
  }

  Layout get_layout() const {
    size_t index = 0;
    Layout layout{{}, {}, read(index)};
    while (index < varints_.size()) {
      layout.shape.push_back(read(index));
      layout.strides.push_back(read(index));
    }
    return layout;
  }

  std::shared_ptr<Source> source;

 private:
  void append(int64_t value) {
    auto bits = static_cast<uint64_t>(value);
    for (; bits >= 0x80; bits >>= 7) varints_.push_back(static_cast<char>(bits | 0x80));
    varints_.push_back(static_cast<char>(bits));
  }
  int64_t read(size_t& index) const {
    uint64_t bits = 0;
    for (int shift = 0;; shift += 7) {
      const auto byte = static_cast<uint8_t>(varints_[index++]);
      bits |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return static_cast<int64_t>(bits);
    }
  }

  std::string varints_;  // LEB128. A string stores those of most layouts without an allocation.
};

}  // namespace cairn
