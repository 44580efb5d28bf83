// The table of op cases. Every row gets every check in table_test.cpp.
//
// After adding or changing a row, run tests/fixtures/make_op_fixtures.py.
#pragma once

#include <string>

#include "cairn/autograd/ops.h"

namespace cairn::test {

using T = const Tensor&;
inline constexpr double kInf = std::numeric_limits<double>::infinity();

enum class Trait : uint8_t {
  none,
  widens,   ///< 16-bit inputs give an f32 result.
  cancels,  ///< Gradients subtract a product with the rounded output, so they err in proportion to the inputs.
};

/// A row: a name, the inputs, the op as a PyTorch expression, and the op in Cairn.
///
/// Inputs are called x, y, z, u and v, and are described as `kind:axes`, such as "real:ab idx<b:a1". An axis is
/// a digit or one of the letters a to d, whose sizes the checks vary. The kinds:
///
///     real    in (-2, 2)       int      i64 in [-9, 9], never 0
///     pos     in (0.5, 2)      idx<b    i64 from 0 up to the size of b, which may be a digit too
///     unit    in (0, 1)        mask     bool
///
/// Floating inputs get gradients. Their values are exact in bf16, are not multiples of 1/64, and at the
/// smallest sizes the `real` ones hold no ties, so one reference serves all dtypes and finite differences meet
/// no kink.
struct Case {
  /// Takes a lambda of one to five tensors.
  struct Call : std::function<Tensor(const Tensors&)> {
    template <class Lambda>
    Call(Lambda lambda) : Call(+lambda) {}
    template <class... Inputs>
    Call(Tensor (*f)(Inputs...)) : function(spread(f, std::index_sequence_for<Inputs...>())) {}

    template <class F, size_t... I>
    static auto spread(F f, std::index_sequence<I...> /*positions*/) {
      return [f](const Tensors& inputs) { return f(inputs.at(I)...); };
    }
  };

  std::string_view name;
  std::string_view inputs;
  std::string_view torch;
  Call call;
  Trait trait = Trait::none;
};

std::vector<Case> elementwise_cases();
std::vector<Case> structural_cases();
std::vector<Case> network_cases();
std::vector<Case> image_cases();

/// The sizes of the letters a to d.
using Sizes = std::array<int64_t, 4>;
inline constexpr Sizes kSmall{2, 3, 5, 4};

/// The device under test: the one that CAIRN_TEST_DEVICE names, or else the CPU.
Device device();

/// Other sizes for the row's letters: each in turn 0, 1 and large, and then all of them odd and medium.
std::vector<Sizes> other_sizes(const Case& row);

/// The row's inputs, contiguous and on the CPU. Floating ones are f64.
Tensors make_inputs(const Case& row, const Sizes& sizes);

/// The first values of one fixed sequence of the kind `real`, which weights results and gradients.
Tensor weights(const Shape& shape);
inline constexpr int64_t kMaxWeights = 1 << 20;

}  // namespace cairn::test
