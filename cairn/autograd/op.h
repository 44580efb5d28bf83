// Ops, and the one function that runs them all. Custom ops use the same interface as the built-in ones.
#pragma once

#include <span>
#include <string_view>
#include <utility>

#include "cairn/autograd/tensor.h"

namespace cairn {

struct BackwardStep;
class SavedTensorReader;

/// Lets an op declare which of its inputs and outputs its backward rule will read.
class Saver {
 public:
  struct Choice {
    int index;
    bool is_output;
    bool operator==(const Choice&) const = default;
  };

  explicit Saver(Node& node) : node_(node) {}

  /// Whether there is an input `i` and it needs a gradient. Save only what the needed gradients use.
  bool needs(int i) const;
  int input_count() const;
  void input(int i) { add({i, false}); }
  void output(int i = 0) { add({i, true}); }

 private:
  void add(Choice choice);

  Node& node_;
};

/// All that a backward rule can see. Move from a returned reference at its last use, and the next op may reuse
/// the memory.
class Backward {
 public:
  Backward(const BackwardStep& step, SavedTensorReader& saved_tensors, bool is_recorded)
      : step_(step), saved_tensors_(saved_tensors), is_recorded_(is_recorded) {}

  /// The gradient of output `i`; zeros if nothing depended on it.
  Tensor& grad(int i = 0);
  /// Whether this pass needs the gradient of input `i`.
  bool needs(int i) const;
  int input_count() const;
  /// True if the pass is being recorded, so that the rule must consist of differentiable ops.
  bool recording() const { return is_recorded_; }

  /// Saved tensors, under their original edges. Asking for one that was not saved is an error.
  Tensor& input(int i) { return unpack({i, false}); }
  Tensor& output(int i = 0) { return unpack({i, true}); }

  /// The shape of an input that `needs` a gradient, and the dtype in which that gradient is summed.
  const Shape& shape(int i) const;
  DType grad_dtype(int i) const;
  /// Takes what other uses have so far added to the gradient of input `i`, which may be undefined. The rule
  /// then returns the new total, and so can add to it in place.
  Tensor take_sum(int i);
  /// `take_sum` for the built-in ops that work tile by tile (detail/tiled.h).
  Tensor take_tiled_sum(int i);

 private:
  Tensor& unpack(Saver::Choice choice);
  void check_needed(int i) const;

  const BackwardStep& step_;
  SavedTensorReader& saved_tensors_;
  bool is_recorded_;
};

/// The kind of arithmetic that dominates an op. Checkpoint policies select ops by it.
enum class CostClass : uint8_t {
  memory_bound,  ///< Elementwise ops, reductions, norms and copies.
  matmul,
  convolution,
  attention,
};

/// One operation with its attributes. It is immutable and owns no tensors, so a checkpoint can run it again.
class Op {
 public:
  virtual ~Op() = default;

  /// A string that outlives the op, such as a literal.
  virtual std::string_view name() const = 0;

  /// Computes the outputs from the inputs and attributes alone. The op may move from `inputs`, and may
  /// overwrite one through `Array::writable`. Tensor ops called here are not recorded or autocast.
  virtual Arrays forward(std::span<Array> inputs) const = 0;

  /// Called before `forward`, if any input needs a gradient.
  virtual void save(Saver& /*saver*/) const {}

  /// Returns one gradient per input, undefined where there is none. The engine sums over broadcast axes and
  /// converts the dtype. Written in ordinary ops, the rule can itself be differentiated.
  virtual Tensors backward(Backward& context) const;

  virtual CostClass cost_class() const { return CostClass::memory_bound; }
  /// The cost of `forward`. For `CostClass::matmul`, the default is that of multiplying the first two inputs
  /// over the last axis of the first. Otherwise it is one operation per element of the largest input.
  virtual int64_t flops(std::span<const Array> inputs) const;

  /// False if `forward` has side effects or might not repeat its result. It then runs once and is never
  /// replayed.
  virtual bool pure() const { return true; }
  /// True if other processes must run `forward` at the same time. A checkpoint may replay it, since all ranks
  /// then do. A budget never does, since each rank's chooses for itself.
  virtual bool is_collective() const { return false; }
};

using OpPtr = std::shared_ptr<const Op>;

/// Validates, runs, records and profiles an op.
Tensors dispatch(const OpPtr& op, Tensors inputs);

/// `dispatch` for an op with one output: `call(Scale(2), x)`.
template <std::derived_from<Op> O, class... Inputs>
Tensor call(O op, Inputs&&... inputs) {
  Tensors list;  // Not a braced list, whose copies would keep the op from reusing an input's memory.
  list.reserve(sizeof...(inputs));
  (list.emplace_back(std::forward<Inputs>(inputs)), ...);
  const OpPtr shared = std::make_shared<const O>(std::move(op));
  Tensors outputs = dispatch(shared, std::move(list));
  if (outputs.empty()) fail("{}: forward returned no output", shared->name());
  return std::move(outputs[0]);
}

/// The part of `dispatch` that a replay repeats: runs and profiles `forward`, with every other mode off.
Arrays run_forward(const Op& op, std::span<Array> inputs);

}  // namespace cairn
