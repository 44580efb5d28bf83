#include "cairn/autograd/ops/detail/map.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/factories.h"

namespace cairn {
namespace {

using formula::kInfo;
using formula::kMaxOperands;

/// A formula's derivative evaluated with differentiable ops. Indexed by formula, then by argument.
using Composite = Tensor (*)(std::span<const MapArgument> operands);

template <class F, int Part>
constexpr Composite composite() {
  if constexpr (formula::has_part(F::info, Part)) {
    return [](std::span<const MapArgument> operands) -> Tensor {
      return formula::evaluate<F, Part>([&](size_t i) { return operands[i].tensor; });
    };
  } else {
    return nullptr;
  }
}

constexpr auto kComposites = formula::table([]<class F>(F) {
  return std::array{composite<F, 0>(), composite<F, 1>(), composite<F, 2>()};
});

/// The derivative of such a formula scales the gradient by a step function. So its own derivative is the same
/// kernel again, and a recorded backward pass needs no composite.
bool is_piecewise_linear(int id) {
  return id == formula::id<formula::Relu>() || id == formula::id<formula::LeakyRelu>();
}

struct Result {
  Shape shape;
  DType dtype;
  Device device;
};

class Map final : public Op {
 public:
  /// Runs the op, moving from `arguments`.
  static Tensor apply(std::string_view name, MapKernel kernel, const Result& result,
                      std::span<MapArgument> arguments) {
    auto op = std::make_shared<Map>(name, kernel, result);
    Tensors inputs;
    inputs.reserve(arguments.size());
    for (MapArgument& argument : arguments) {
      op->operands_[op->count_++] = {argument.generated, static_cast<int>(inputs.size())};
      if (!argument.generated) inputs.push_back(std::move(argument.tensor));
    }
    return std::move(dispatch(std::move(op), std::move(inputs))[0]);
  }

  Map(std::string_view name, MapKernel kernel, const Result& result)
      : name_(name), kernel_(kernel), result_(result) {}

  std::string_view name() const override { return name_; }
  int64_t flops(std::span<const Array> /*inputs*/) const override { return result_.shape.product(); }

  Arrays forward(std::span<Array> inputs) const override {
    std::array<MapOperand, kMaxOperands> operands;
    for (int i = 0; i < count_; ++i) {
      const Slot& slot = operands_[i];
      operands[i] = slot.generated ? MapOperand(*slot.generated) : MapOperand(&inputs[slot.input]);
    }
    Arrays outputs;
    outputs.push_back(allocate(inputs));
    backend(result_.device).map(kernel_, std::span(operands).first(count_), outputs[0]);
    return outputs;
  }

  void save(Saver& saver) const override {
    for (int i = 0; i < count_; ++i) {
      if (operands_[i].generated || !saver.needs(operands_[i].input)) continue;
      for (int j = 0; j < count_; ++j) {
        if (reads(i, 1 << j) && !operands_[j].generated) saver.input(operands_[j].input);
      }
      if (reads(i, formula::Y)) saver.output();
    }
  }

  Tensors backward(Backward& context) const override {
    const auto needed = [&](const Slot& slot) { return !slot.generated && context.needs(slot.input); };
    auto left = std::count_if(operands_.begin(), operands_.begin() + count_, needed);
    Tensors gradients(context.input_count());
    for (int i = 0; i < count_; ++i) {
      if (needed(operands_[i])) gradients[operands_[i].input] = derivative(context, i, --left == 0);
    }
    return gradients;
  }

 private:
  struct Slot {
    std::optional<Generated> generated;
    int input = 0;
  };

  /// Its operands are then a gradient and what it reads. Only a piecewise linear formula's is ever recorded.
  bool is_derivative() const { return kernel_.part != formula::kValue; }

  bool reads(int argument, int what) const {
    if (is_derivative()) return ((argument == 0 ? formula::B | formula::C : formula::Never) & what) != 0;
    return (kInfo[kernel_.formula].reads[argument] & what) != 0;
  }

  /// The result has the axis order of the first full-size input, so that transposed data streams too. Whether
  /// it also takes an input's memory changes nothing else.
  Array allocate(std::span<Array> inputs) const {
    const Shape& shape = result_.shape;
    const auto model = std::ranges::find_if(
        inputs, [&](const Array& input) { return input.shape() == shape && !input.layout().is_broadcast(); });
    const Layout layout = model != inputs.end() ? model->layout().packed(shape) : Layout::contiguous(shape);
    for (Array& input : inputs) {
      if (input.dtype() != result_.dtype || input.shape() != shape || !input.is_sole_owner()) continue;
      if (input.layout() != layout && input.layout().packed(shape) != layout) continue;
      input.storage()->renew();
      return input.view(layout);
    }
    return Array::empty(shape, result_.dtype, result_.device).view(layout);
  }

  Tensor derivative(Backward& context, int argument, bool last) const {
    const auto take = [&](Tensor& tensor) { return last ? std::move(tensor) : tensor; };
    if (reads(argument, formula::Never)) return {};
    if (reads(argument, formula::Pass)) return take(context.grad());

    std::array<MapArgument, kMaxOperands> list{take(context.grad())};
    size_t count = 1;
    for (int j = 0; j < count_; ++j) {
      if (!reads(argument, 1 << j)) continue;
      const Slot& slot = operands_[j];
      list[count++] =
          slot.generated ? MapArgument(*slot.generated) : MapArgument(take(context.input(slot.input)));
    }
    if (reads(argument, formula::Y)) list[count++] = take(context.output());
    const std::span<MapArgument> operands(list.data(), count);

    if (context.recording() && is_piecewise_linear(kernel_.formula)) {
      list[1].tensor = list[1].tensor.detach();
    } else if (context.recording()) {
      for (MapArgument& operand : operands) operand.tensor = as_tensor(operand);
      return kComposites[kernel_.formula][argument](operands);
    }
    const DType dtype = promote(result_.dtype, context.grad_dtype(operands_[argument].input));
    return apply(name_, {kernel_.formula, is_derivative() ? kernel_.part : argument, kernel_.compute},
                 {result_.shape, dtype, result_.device}, operands);
  }

  Tensor as_tensor(const MapArgument& operand) const {
    const DType dtype = kernel_.compute;
    if (!operand.generated) return operand.tensor.to(dtype);
    const Shape shape = std::holds_alternative<Scalar>(*operand.generated) ? Shape{} : result_.shape;
    return generate(name_, formula::id<formula::Copy>(), {*operand.generated}, shape, dtype, dtype,
                    result_.device);
  }

  std::string_view name_;
  MapKernel kernel_;
  Result result_;
  std::array<Slot, kMaxOperands> operands_;
  int count_ = 0;
};

/// PyTorch's rule: tensors with axes decide, then tensors without, then numbers. A later class counts only if
/// it is of a higher kind, among bool, integer and floating.
DType result_dtype(std::span<const MapArgument> arguments) {
  std::array<std::optional<DType>, 3> classes;
  for (const MapArgument& argument : arguments) {
    const Scalar* number = argument.generated ? std::get_if<Scalar>(&*argument.generated) : nullptr;
    if (argument.generated && number == nullptr) continue;
    const DType dtype = number != nullptr ? number->dtype() : argument.tensor.dtype();
    std::optional<DType>& best =
        classes[number != nullptr ? 2 : static_cast<size_t>(argument.tensor.dim() == 0)];
    best = promote(best.value_or(dtype), dtype);
  }
  const auto kind = [](DType dtype) {
    return is_floating(dtype) ? 2 : static_cast<int>(dtype != DType::boolean);
  };
  DType result = DType::boolean;
  for (const std::optional<DType>& dtype : classes) {
    if (dtype && kind(*dtype) > kind(result)) result = *dtype;
  }
  return result;
}

}  // namespace

Tensor map(int formula, std::span<MapArgument> arguments, AutocastPolicy policy) {
  const formula::Info& info = kInfo[formula];
  std::optional<Device> device;
  Shape shape;
  for (const MapArgument& argument : arguments) {
    if (argument.generated) continue;
    check(argument.tensor.defined(), "{}: an argument is an undefined tensor", info.name);
    shape = device ? broadcast_shapes(info.name, shape, argument.tensor.shape()) : argument.tensor.shape();
    device = argument.tensor.device();
  }
  if (!device) fail("{}: at least one argument must be a tensor", info.name);

  DType dtype = result_dtype(arguments);
  if (info.kind == formula::Kind::real && !is_floating(dtype)) dtype = DType::f32;
  if (policy == AutocastPolicy::f32) dtype = autocast_result_dtype(dtype);
  const MapKernel kernel{formula, formula::kValue, compute_dtype(dtype)};
  if (info.kind == formula::Kind::predicate) {
    for (MapArgument& argument : arguments) {
      // A bf16 0.1 equals 0.1: the number is rounded as the tensor was.
      if (is_half(dtype) && argument.generated)
        argument = full({}, std::get<Scalar>(*argument.generated), {dtype, *device});
      if (!argument.generated && argument.tensor.requires_grad()) argument.tensor = argument.tensor.detach();
    }
    dtype = DType::boolean;
  }
  return Map::apply(info.name, kernel, {shape, dtype, *device}, arguments);
}

Tensor generate(std::string_view name, int formula, std::initializer_list<Generated> arguments,
                const Shape& shape, DType compute, DType dtype, Device device) {
  check_shape(name, shape);
  std::array<MapArgument, kMaxOperands> list;
  std::copy(arguments.begin(), arguments.end(), list.begin());
  return Map::apply(name, {formula, formula::kValue, compute}, {shape, dtype, device},
                    {list.data(), arguments.size()});
}

}  // namespace cairn
