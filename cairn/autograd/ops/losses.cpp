#include "cairn/autograd/ops/losses.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/detail/tiled.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/ops/detail/map.h"
#include "cairn/autograd/ops/detail/tiled_head.h"
#include "cairn/autograd/parameter.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/map_into.h"

namespace cairn {
namespace {

/// The gradient of the logits [N, V] in differentiable ops, given that of the losses: [N] or a scalar.
Tensor logit_gradient(const CrossEntropySpec& spec, const Tensor& logits, const Tensor& targets,
                      const Tensor& grad) {
  const Tensor wide = logits.to(compute_dtype(logits.dtype()));
  const Tensor column = targets.unsqueeze(1);
  const Tensor hit = (column == arange(wide.size(1), targets.options())).to(wide.dtype());
  const Tensor expected =
      hit * (1 - spec.label_smoothing) + spec.label_smoothing / static_cast<double>(wide.size(1));
  const Tensor ignored = column == spec.ignore_index;
  return where(ignored, 0, (softmax(where(ignored, 0, wide)) - expected) * grad.reshape({grad.numel(), 1}));
}

/// Inputs: logits [N, V] and targets [N], for the losses; or also the losses' gradient, for that of the logits.
class CrossEntropy final : public Op {
 public:
  explicit CrossEntropy(const CrossEntropySpec& spec) : spec_(spec) {}
  std::string_view name() const override { return "cross_entropy"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array& logits = inputs[0];
    if (inputs.size() == 2) {
      const Array losses = Array::empty(inputs[1].shape(), compute_dtype(logits.dtype()), logits.device());
      backend(logits.device()).cross_entropy(spec_, logits, inputs[1], {}, losses, {});
      return {losses};
    }
    const Array grad = std::move(inputs[0]).writable();
    backend(grad.device()).cross_entropy(spec_, grad, inputs[1], inputs[2], {}, grad);
    return {grad};
  }

  void save(Saver& saver) const override {
    saver.input(0);
    saver.input(1);
  }

  Tensors backward(Backward& context) const override {
    if (context.recording())
      return {logit_gradient(spec_, context.input(0), context.input(1), context.grad()), {}};
    return {call(*this, std::move(context.input(0)), context.input(1), context.grad()), {}};
  }

 private:
  CrossEntropySpec spec_;
};

/// The factor by which a summed loss scales its logits' gradient, which is in [-1, 1], before rounding it to
/// `dtype`. The loss scale is not known until backward, and without this f16 would flush small probabilities to
/// zero. It is the largest power of two that f16 holds, so backward divides it out exactly.
double get_gradient_prescale(DType dtype) { return dtype == DType::f16 ? 0x1p15 : 1; }

Tensor scale_gradient(Tensor gradient, const Tensor& factor) {
  if (find_proxied(gradient.array()) == nullptr) return std::move(gradient) * factor;
  EvictableArray table = take_proxied(std::move(gradient).take_array());
  table.transform([scale = factor.array()](const Array& tile) {
    const Array expanded = scale.expanded(tile.shape());
    map_into<formula::Mul>(tile, {&tile, &expanded});
  });
  return Tensor(make_proxy(std::move(table)));
}

/// Inputs: x [N, D], the weight [V, D] or its proxy, targets [N] and an optional scale [N]. Outputs: the losses
/// or their sum, then those gradients of x and the weight that were asked for, each row's part times its scale.
///
/// The gradient of a sum is known up to one factor while each block of logits is at hand. Computing it then
/// saves projecting a second time in backward.
class LinearCrossEntropy final : public Op {
 public:
  LinearCrossEntropy(const CrossEntropySpec& spec, bool summed, std::array<bool, 2> gradients,
                     double prescale = 1)
      : spec_(spec), summed_(summed), gradients_(gradients), prescale_(prescale) {}
  std::string_view name() const override { return "linear_cross_entropy"; }

  int64_t flops(std::span<const Array> inputs) const override {
    return 2 * inputs[0].size(0) * inputs[1].numel() * (1 + gradient_count());
  }

  Arrays forward(std::span<Array> inputs) const override {
    const Array &x = inputs[0], &weight = inputs[1];
    const int64_t rows = x.size(0);
    const Device device = x.device();
    const DType wide = compute_dtype(x.dtype());
    Backend& kernels = backend(device);

    const Array losses = Array::empty({rows}, wide, device);
    Arrays outputs{summed_ ? Array::empty({}, wide, device) : losses};
    const Array x_grad = gradients_[0] ? outputs.emplace_back(Array::empty(x.shape(), wide, device)) : Array();

    Array scales = inputs.size() > 3 ? inputs[3] : Array();
    if (prescale_ != 1) fill(scales = Array::workspace({rows}, wide, device), prescale_);

    TiledHead head(weight, x.dtype(), gradients_[1]);

    // A block about as tall as x is wide is no larger than the weight, and is enough for a CPU's products.
    const int64_t max_rows = std::max(std::clamp<int64_t>(x.size(1), 256, 512), kernels.gemm_hints().rows);
    const int64_t height = ceil_div(rows, std::max<int64_t>(ceil_div(rows, max_rows), 1));
    Array block = Array::workspace({height, head.get_padded_class_count()}, x.dtype(), device);
    for (int64_t row = 0; row < rows; row += height) {
      const int64_t count = std::min(height, rows - row);
      const auto part = [&](const Array& array) { return array.sliced(0, row, count); };
      const Array padded = block.sliced(0, 0, count), logits = padded.sliced(1, 0, weight.size(0));
      head.compute_logits(part(x), padded);
      kernels.cross_entropy(spec_, logits, part(inputs[2]), scales.defined() ? part(scales) : Array(),
                            part(losses), gradient_count() > 0 ? logits : Array());
      if (gradient_count() > 0) head.backpropagate(padded, part(x), gradients_[0] ? part(x_grad) : Array());
    }
    block = {};
    if (gradients_[1]) outputs.push_back(head.take_gradient());
    if (summed_) kernels.reduce(Reduction::sum, losses, outputs[0].reshaped({1}));
    return outputs;
  }

  void save(Saver& saver) const override {
    for (int i = 0; i < 3; ++i) saver.input(i);
    for (int i = 1; i <= gradient_count(); ++i) saver.output(i);
  }

  Tensors backward(Backward& context) const override {
    const std::array needs{context.needs(0), context.needs(1)};
    Tensors gradients(3);
    if (context.recording()) {
      const Tensor& x = context.input(0);
      Tensor weight = context.input(1);
      if (const EvictableArray* table = find_proxied(weight.array()))
        weight = Tensor(table->pin().to(x.dtype()), weight.edge());
      const Tensor slopes = logit_gradient(spec_, linear(x, weight), context.input(2), context.grad());
      if (needs[0]) gradients[0] = matmul(slopes, weight.to(slopes.dtype()));
      if (needs[1]) gradients[1] = matmul(slopes.transpose(), x.to(slopes.dtype()));
    } else if (summed_) {
      const Tensor factor = prescale_ == 1 ? context.grad() : context.grad() / prescale_;
      for (const int i : {0, 1}) {
        if (needs[i])
          gradients[i] = scale_gradient(std::move(context.output(i == 0 ? 1 : gradient_count())), factor);
      }
    } else {
      Tensors results = dispatch(std::make_shared<LinearCrossEntropy>(spec_, false, needs),
                                 {context.input(0), context.input(1), context.input(2), context.grad()});
      if (needs[0]) gradients[0] = std::move(results[1]);
      if (needs[1]) gradients[1] = std::move(results.back());
    }
    return gradients;
  }

 private:
  int gradient_count() const { return static_cast<int>(gradients_[0]) + static_cast<int>(gradients_[1]); }

  CrossEntropySpec spec_;
  bool summed_;
  std::array<bool, 2> gradients_;
  double prescale_;
};

/// `x` [..., width] as rows, with its targets as a flat i64 tensor.
struct Examples {
  Examples(std::string_view op, const Tensor& x, const Tensor& labels, const CrossEntropyOptions& options)
      : spec{options.ignore_index, options.label_smoothing} {
    check(is_floating(x.dtype()), "{}: the input must be floating, not {}", op, x.dtype());
    check(labels.dtype() == DType::i64 || labels.dtype() == DType::i32,
          "{}: targets must be i64 or i32, not {}", op, labels.dtype());
    check(x.dim() > 0 && x.shape().erased(-1) == labels.shape(),
          "{}: targets of shape {} must have the input's shape {} without its last axis", op, labels.shape(),
          x.shape());
    check(0 <= spec.label_smoothing && spec.label_smoothing <= 1,
          "{}: label_smoothing must be in [0, 1], not {}", op, spec.label_smoothing);
    rows = x.reshape({labels.numel(), x.size(-1)});
    targets = labels.flatten().to(DType::i64);
  }

  /// Removes the rows whose target is ignored, and returns the indices of the others. It does nothing and
  /// returns no tensor if the host cannot read the targets at once, or if copying the rows would cost more than
  /// it saves.
  Tensor remove_ignored_rows() {
    constexpr int64_t kMaxRowsPerIgnoredRow = 64;
    if (targets.device() != Device{}) return {};
    std::vector<int64_t> values = targets.to_vector<int64_t>(), indices;
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      if (values[i] != spec.ignore_index) indices.push_back(i);
    }
    if (std::erase(values, spec.ignore_index) * kMaxRowsPerIgnoredRow <= indices.size()) return {};
    Tensor counted_rows = tensor(indices, {}, {.device = rows.device()});
    rows = index_select(rows, 0, counted_rows);
    targets = tensor(values);
    return counted_rows;
  }

  /// With no target left the mean is NaN, as in PyTorch, but its gradient is zero.
  Tensor reduce(const Tensor& total, LossReduction reduction) const {
    if (reduction == LossReduction::sum) return total;
    const Tensor count = sum(targets != spec.ignore_index);
    return where(count > 0, total / clamp_min(count, 1), std::numeric_limits<double>::quiet_NaN());
  }

  CrossEntropySpec spec;
  Tensor rows, targets;
};

/// Checks a pair for an elementwise loss, and returns the input in the dtype to compute in.
Tensor widened_input(std::string_view op, const Tensor& input, const Tensor& target) {
  check(is_floating(input.dtype()), "{}: the input must be floating, not {}", op, input.dtype());
  check(input.shape() == target.shape(), "{}: shapes differ: {} and {}", op, input.shape(), target.shape());
  return input.to(compute_dtype(promote(input.dtype(), target.dtype())));
}

Tensor reduce(const Tensor& losses, LossReduction reduction) {
  if (reduction == LossReduction::none) return losses;
  return reduction == LossReduction::sum ? sum(losses) : mean(losses);
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  const Examples examples("cross_entropy", logits, targets, options);
  const Tensor losses = call(CrossEntropy(examples.spec), examples.rows, examples.targets);
  if (options.reduction == LossReduction::none) return losses.reshape(targets.shape());
  return examples.reduce(sum(losses), options.reduction);
}

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& targets,
                            const CrossEntropyOptions& options) {
  Examples examples("linear_cross_entropy", x, targets, options);
  check(weight.dim() == 2 && weight.size(1) == x.size(-1),
        "linear_cross_entropy: an input of shape {} does not fit a weight of shape {}", x.shape(),
        weight.shape());
  check(autocast_dtype(x) == autocast_dtype(weight), "linear_cross_entropy: dtypes differ: {} and {}",
        x.dtype(), weight.dtype());
  const Tensor counted_rows = examples.remove_ignored_rows();
  examples.targets = examples.targets.to(x.device());
  const bool summed = options.reduction != LossReduction::none;
  const bool early = summed && grad_enabled();
  const LinearCrossEntropy op(examples.spec, summed,
                              {early && x.requires_grad(), early && weight.requires_grad()},
                              early ? get_gradient_prescale(autocast_dtype(x)) : 1);
  Tensor result = call(op, autocast(examples.rows),
                       find_proxied(weight.array()) != nullptr ? weight : autocast(weight), examples.targets);
  if (summed) return examples.reduce(result, options.reduction);
  if (counted_rows.defined())
    result = index_add(zeros({targets.numel()}, result.options()), 0, counted_rows, result);
  return result.reshape(targets.shape());
}

Tensor linear_cross_entropy(const Tensor& x, const Parameter& weight, const Tensor& targets,
                            const CrossEntropyOptions& options) {
  return linear_cross_entropy(x, read_table(weight, /*for_product=*/true), targets, options);
}

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& targets, const CrossEntropyOptions& options) {
  check(options.label_smoothing == 0, "nll_loss: label_smoothing must be 0, not {}; use cross_entropy",
        options.label_smoothing);
  const Examples examples("nll_loss", log_probabilities, targets, options);
  const Tensor counted = examples.targets != options.ignore_index;
  const Tensor picked = gather(examples.rows, 1, where(counted, examples.targets, 0).unsqueeze(1)).squeeze(1);
  const Tensor losses = where(counted, -picked.to(compute_dtype(picked.dtype())), 0);
  if (options.reduction == LossReduction::none) return losses.reshape(targets.shape());
  return examples.reduce(sum(losses), options.reduction);
}

Tensor mse_loss(const Tensor& input, const Tensor& target, LossReduction reduction) {
  Tensor differences = widened_input("mse_loss", input, target) - target;
  if (reduction == LossReduction::none) return square(std::move(differences));
  return reduction == LossReduction::sum ? sum_of_squares(differences)
                                         : sum_of_squares(differences) / differences.numel();
}

Tensor l1_loss(const Tensor& input, const Tensor& target, LossReduction reduction) {
  return reduce(abs(widened_input("l1_loss", input, target) - target), reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, LossReduction reduction) {
  return reduce(
      map<formula::LogisticLoss>(widened_input("binary_cross_entropy_with_logits", logits, target), target),
      reduction);
}

Tensor huber_loss(const Tensor& input, const Tensor& target, LossReduction reduction, double delta) {
  check(delta > 0, "huber_loss: delta must be positive, not {}", delta);
  const Tensor difference = widened_input("huber_loss", input, target) - target;
  const Tensor slope = clamp(difference, -delta, delta);
  return reduce(slope * mul_add(slope, -0.5, difference), reduction);
}

Tensor kl_div(const Tensor& input, const Tensor& target, LossReduction reduction) {
  const Tensor x = widened_input("kl_div", input, target);
  const Tensor y = target.to(x.dtype());
  const Tensor is_zero = y == 0;
  // 0 log 0 is 0, for the input's logarithm as for the target's.
  const Tensor is_masked = logical_and(is_zero, x == -std::numeric_limits<double>::infinity());
  return reduce(y * (log(where(is_zero, 1, y)) - where(is_masked, 0, x)), reduction);
}

}  // namespace cairn
