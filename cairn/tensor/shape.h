#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "cairn/tensor/error.h"
#include "cairn/tensor/kernel_types.h"

namespace cairn {

/// One number per dimension, stored inline: sizes, strides or axes. Negative indices count from the end.
class Dims {
 public:
  using value_type = int64_t;
  using const_iterator = const int64_t*;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}
  Dims(const std::vector<int64_t>& values) : Dims(values.data(), values.data() + values.size()) {}
  Dims(const int64_t* first, const int64_t* last) {
    for (; first != last; ++first) push_back(*first);
  }
  static Dims filled(int count, int64_t value);

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t& operator[](int64_t i) { return values_[i < 0 ? i + size_ : i]; }
  int64_t operator[](int64_t i) const { return values_[i < 0 ? i + size_ : i]; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return begin() + size_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return begin() + size_; }

  void push_back(int64_t value) {
    check(size_ < kMaxRank, "a tensor can have at most {} dimensions", kMaxRank);
    values_[size_++] = value;
  }
  /// Copies with one entry replaced, added or removed, or with only entries [first, last).
  Dims with(int index, int64_t value) const;
  Dims inserted(int index, int64_t value) const;
  Dims erased(int index) const;
  Dims range(int first, int last) const { return {begin() + first, begin() + last}; }

  int64_t product() const {
    int64_t result = 1;
    for (const int64_t value : *this) result *= value;
    return result;
  }
  bool contains(int64_t value) const { return std::find(begin(), end(), value) != end(); }
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

 private:
  std::array<int64_t, kMaxRank> values_{};
  int size_ = 0;
};

using Shape = Dims;

/// An integer or an unscoped enum, but not a bool.
template <class T>
concept AxisIndex = (std::integral<T> || (std::is_enum_v<T> && std::convertible_to<T, int64_t>)) &&
                    !std::same_as<T, bool>;

/// The type of an axis parameter. A float or a bool does not convert to it, so `cumsum(x, 0.5)` does not
/// compile.
class Axis {
 public:
  template <AxisIndex T>
  constexpr Axis(T index) : index_(static_cast<int64_t>(index)) {}
  constexpr operator int64_t() const { return index_; }

 private:
  int64_t index_;
};

/// The axes that an op works along: `1`, `{0, -1}`, or `{}` for all.
struct Axes : Dims {
  Axes() = default;
  template <AxisIndex T>
  Axes(T axis) : Axes(Axis(axis)) {}
  Axes(Axis axis) { push_back(axis); }
  Axes(std::initializer_list<Axis> axes) {
    for (const Axis axis : axes) push_back(axis);
  }
  Axes(const std::vector<int64_t>& axes) : Dims(axes) {}
  Axes(const Dims& axes) : Dims(axes) {}
};

/// The type of a `keepdim` parameter. Only a bool converts to it, so `sum(x, 0, 1)` does not compile.
class KeepDim {
 public:
  template <std::same_as<bool> T>
  constexpr KeepDim(T enabled) : enabled_(enabled) {}
  constexpr operator bool() const { return enabled_; }

 private:
  bool enabled_;
};

inline std::string to_string(Axis axis) { return std::to_string(int64_t{axis}); }

std::string to_string(const Dims& dims);
std::ostream& operator<<(std::ostream& out, const Dims& dims);

/// `axis` as an index into `shape`, or an error in the name of `op`.
int resolve_axis(std::string_view op, int64_t axis, const Shape& shape);
/// The same for a list, which is returned sorted. An empty list selects all axes.
Dims resolve_axes(std::string_view op, const Axes& axes, const Shape& shape);
/// Throws if a size is negative or the tensor could not be addressed.
void check_shape(std::string_view op, const Shape& shape);

/// The shape to which both broadcast, or an error in the name of `op`.
Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);
bool broadcasts_to(const Shape& from, const Shape& to);

/// Maps a tensor's indices to positions in its storage. Strides and offset count elements.
/// The views below take resolved, valid arguments.
struct Layout {
  Shape shape;
  Dims strides;
  int64_t offset = 0;

  static Layout contiguous(const Shape& shape);
  /// Dense, with `order` as its `memory_order`.
  static Layout dense(const Shape& shape, const Dims& order);

  bool is_contiguous() const;
  /// True if the elements fill a range of memory exactly once, in any order of axes.
  bool is_dense() const { return permuted(memory_order()).is_contiguous(); }
  /// True if an axis repeats its elements.
  bool is_broadcast() const;
  /// The axes, from the largest stride to the smallest.
  Dims memory_order() const;
  /// How far past `offset` the elements reach.
  int64_t extent() const;

  /// For a result of this rank that keeps the order of these axes in memory, such as channels last. It is
  /// dense, and contiguous if this is broadcast.
  Layout packed(const Shape& result) const;

  Layout permuted(const Dims& order) const;
  Layout transposed(int a, int b) const;
  Layout expanded(const Shape& to) const;
  Layout sliced(int axis, int64_t start, int64_t count, int64_t step = 1) const;
  /// The same elements in the same order under another shape, if strides can express that.
  std::optional<Layout> reshaped(const Shape& to) const;
  /// The same elements in the same order, in as few dimensions as possible and at least one.
  Layout collapsed() const;

  bool operator==(const Layout&) const = default;
};

/// The permutation that undoes `order`.
Dims inverse_permutation(const Dims& order);

}  // namespace cairn

template <>
struct fmt::formatter<cairn::Axis> : cairn::FormatAsString<cairn::Axis> {};
template <>
struct fmt::formatter<cairn::Dims> : cairn::FormatAsString<cairn::Dims> {};
