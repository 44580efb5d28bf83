// Running an elementwise formula on arrays, for code that works below the ops.
#pragma once

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/formulas.h"

namespace cairn {

/// Sets `out`, which may alias an operand, to a formula's value in the compute dtype of `out`.
inline void map_into(int formula_id, const Array& out, std::initializer_list<MapOperand> operands) {
  backend(out.device()).map({formula_id, formula::kValue, compute_dtype(out.dtype())}, operands, out);
}
/// Selects the formula by type: `map_into<formula::Add>(sum, {&sum, &term})`.
template <class Formula>
void map_into(const Array& out, std::initializer_list<MapOperand> operands) {
  map_into(formula::id<Formula>(), out, operands);
}

}  // namespace cairn
