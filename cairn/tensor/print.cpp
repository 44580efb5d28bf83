#include <algorithm>
#include <cmath>

#include "cairn/tensor/array.h"

namespace cairn {
namespace {

constexpr int64_t kMaxUnabridgedElements = 1000;
constexpr int64_t kEdge = 3;

/// What all elements share. Printing an element makes it fit that element.
struct Style {
  bool abridged = false;
  bool scientific = false;
  size_t width = 0;
};

std::string format_element(const Array& element, Style& style) {
  if (is_floating(element.dtype())) {
    double value = 0;
    element.to(DType::f64).to_host(&value);
    if (std::isnan(value)) return "nan";  // Whatever its sign bit.
    style.scientific |=
        value != 0 && std::isfinite(value) && (std::abs(value) < 1e-4 || std::abs(value) >= 1e8);
    return style.scientific ? fmt::format("{:.4e}", value) : fmt::format("{:.4f}", value);
  }
  int64_t value = 0;
  element.to(DType::i64).to_host(&value);
  return element.dtype() == DType::boolean ? fmt::format("{}", value != 0) : fmt::format("{}", value);
}

/// Prints axes `axis` and up.
std::string format_axis(const Array& array, int axis, Style& style) {
  if (axis == array.dim()) {
    const std::string text = format_element(array, style);
    style.width = std::max(style.width, text.size());
    return fmt::format("{:>{}}", text, style.width);
  }
  const int below = array.dim() - 1 - axis;
  const std::string separator = ',' + std::string(below, '\n') + std::string(below == 0 ? 1 : axis + 1, ' ');
  const int64_t size = array.size(axis);
  std::string text = "[";
  for (int64_t i = 0; i < size; ++i) {
    if (i > 0) text += separator;
    if (style.abridged && i == kEdge && size > 2 * kEdge) {
      text += "..." + separator;
      i = size - kEdge;
    }
    text += format_axis(array.sliced(axis, i, 1), axis + 1, style);
  }
  return text + ']';
}

}  // namespace

std::string to_string(const Array& array) {
  if (array.numel() == 0) return "[]";
  Style style{.abridged = array.numel() > kMaxUnabridgedElements};
  format_axis(array, 0, style);  // Settles the notation,
  style.width = 0;
  format_axis(array, 0, style);  // and then the width.
  return format_axis(array, 0, style);
}

}  // namespace cairn
