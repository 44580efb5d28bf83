// The one op behind everything elementwise, the factories included: it evaluates an entry of formulas.h.
#pragma once

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/formulas.h"

namespace cairn {

/// An argument of a formula: a tensor, or else a generated value.
struct MapArgument {
  MapArgument() = default;
  MapArgument(Tensor value) : tensor(std::move(value)) {}
  MapArgument(Generated value) : generated(value) {}
  MapArgument(Operand value) : tensor(std::move(value.tensor)), generated(value.number) {}

  Tensor tensor;
  std::optional<Generated> generated;
};

/// What `Autocast` does to a 16-bit result. The arguments are never converted, so backward saves no f32 copy.
enum class AutocastPolicy : uint8_t { keep_dtype, f32 };

/// Applies a formula, with the result's shape and dtype inferred from the arguments.
Tensor map(int formula, std::span<MapArgument> arguments, AutocastPolicy policy);

template <class Formula, AutocastPolicy Policy = AutocastPolicy::keep_dtype, class... Arguments>
Tensor map(Arguments&&... arguments) {
  std::array<MapArgument, sizeof...(arguments)> list{MapArgument(std::forward<Arguments>(arguments))...};
  return map(formula::id<Formula>(), list, Policy);
}

/// Makes a tensor from generated arguments alone, evaluating the formula in `compute`.
Tensor generate(std::string_view name, int formula, std::initializer_list<Generated> arguments,
                const Shape& shape, DType compute, DType dtype, Device device);

}  // namespace cairn
