// The table that cairn-kernels times. Each row also says what PyTorch runs for it in sweep.py.
#pragma once

#include <map>

#include "cairn/autograd/ops.h"
#include "cairn/nn/module.h"

namespace bench {

using T = const cairn::Tensor&;

/// The size that each letter stands for. See `kForms` in kernels.cpp.
using Sizes = std::map<char, int64_t>;

/// What is timed. If `call` returns a tensor that needs a gradient, its backward pass is timed too.
struct Subject {
  std::function<cairn::Tensor(const cairn::Tensors& inputs)> call;
  std::shared_ptr<cairn::nn::Module> module{};  ///< Owns the parameters, if there are any.
};

/// Builds a row's subject. It is made from a lambda of the input tensors, or of the sizes.
struct Maker : std::function<Subject(const Sizes&)> {
  template <class Lambda>
  Maker(Lambda lambda) : Maker(+lambda) {}
  Maker(Subject (*make)(const Sizes&)) : function(make) {}
  template <class... Inputs>
  Maker(cairn::Tensor (*op)(Inputs...)) : function(spread(op, std::index_sequence_for<Inputs...>())) {}

  template <class Op, size_t... I>
  static auto spread(Op op, std::index_sequence<I...> /*positions*/) {
    return [op](const Sizes&) { return Subject{[op](const cairn::Tensors& in) { return op(in.at(I)...); }}; };
  }
};

struct Case {
  std::string_view name;
  /// Called x, y, z and u. Each is `kind:axes`, and an axis is a digit or a letter of `Sizes`. The kinds are
  /// `real`, `pos` (in [0.5, 1.5)), `fixed` (real, with no gradient), `int`, `mask` and `idx<C` (i64 below C).
  std::string_view inputs;
  /// A Python expression, after any statements that set it up. Those see the sizes under their letters.
  std::string_view torch;
  Maker make;
};

struct Family {
  std::string_view name;
  std::vector<Case> cases;
};

std::vector<Family> op_families();
/// Layers, optimizers and files. A row with no inputs is timed in f32 alone.
std::vector<Family> module_families();

}  // namespace bench
