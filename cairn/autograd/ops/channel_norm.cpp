// The moments are an op of their own, with no gradient, so running statistics are ordinary ops on its result
// and a replay that still has them makes a single pass. The norm's backward rule accounts for their slope.
#include "cairn/autograd/ops/channel_norm.h"

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/modes.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/detail/channels_last.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/spatial.h"

namespace cairn {
namespace {

enum Input : uint8_t { kX, kMoments, kWeight, kBias, kResidual, kInputs };

int64_t area(const Shape& x) { return x.range(2, x.size()).product(); }

/// Whether the channels lie apart, in planes so large that it pays to take them as they are.
bool suits_planes(const Tensor& x) {
  constexpr int64_t kMinArea = 128;
  return x.device() == Device{} && area(x.shape()) >= kMinArea && x.array().strides()[1] >= area(x.shape());
}

struct Spec {
  /// [S, P, C], for a tensor's shape.
  Shape flat_shape(const Shape& x) const {
    return {per_sample ? x[0] : 1, (per_sample ? 1 : x[0]) * area(x), x[1]};
  }
  Shape kernel_shape(const Shape& x) const {
    return in_planes ? Shape{per_sample ? x[0] : 1, per_sample ? 1 : x[0], x[1], area(x)} : flat_shape(x);
  }
  Array for_kernel(const Array& x) const {
    if (!x.defined()) return x;
    return (in_planes ? x.contiguous() : channels_last(x)).reshaped(kernel_shape(x.shape()));
  }
  /// The tensor of this shape that a kernel's `result` stands for.
  Array from_kernel(const Array& result, const Shape& shape) const {
    return result.view(in_planes ? Layout::contiguous(shape)
                                 : Layout::dense(shape, channels_last_order(shape.size())));
  }

  bool per_sample;
  int64_t group;  // The channels that share moments, or 0 for running statistics.
  double eps;
  bool relu;
  bool in_planes;
};

/// Which of an op's possible inputs it has, and where.
class Present {
 public:
  /// Moves the tensors that are defined to `list`.
  Present(std::array<Tensor, kInputs> all, Tensors& list) {
    for (int i = 0; i < kInputs; ++i) {
      positions_[i] = all[i].defined() ? static_cast<int>(list.size()) : -1;
      if (all[i].defined()) list.push_back(std::move(all[i]));
    }
  }
  int operator[](Input input) const { return positions_[input]; }
  bool has(Input input) const { return positions_[input] >= 0; }
  Array array(std::span<Array> inputs, Input input) const {
    return has(input) ? inputs[positions_[input]] : Array();
  }
  ChannelNorm norm(const Spec& spec, std::span<Array> inputs) const {
    const auto dense = [&](Input input) { return has(input) ? array(inputs, input).contiguous() : Array(); };
    return {spec.eps,        spec.relu,      spec.for_kernel(array(inputs, kX)),
            dense(kMoments), dense(kWeight), dense(kBias)};
  }

 private:
  std::array<int, kInputs> positions_{};
};

class Moments final : public Op {
 public:
  explicit Moments(const Spec& spec) : spec_(spec) {}
  std::string_view name() const override { return "channel_moments"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array x = spec_.for_kernel(inputs[0]);
    const Array moments = Array::empty({2, x.size(0), x.size(2)}, compute_dtype(x.dtype()), x.device());
    x.numel() > 0 ? backend(x.device()).channel_moments(x, spec_.group, moments) : fill(moments, 0);
    return {moments};
  }

 private:
  Spec spec_;
};

/// Inputs: the gradient, then those of the norm, with its output in the residual's place if ReLU needs it.
/// Outputs: each sample's terms for the weight and the bias, then the gradients of x and the residual if asked.
class NormBackward final : public Op {
 public:
  NormBackward(const Spec& spec, const Present& present, bool for_x, bool for_residual)
      : spec_(spec), present_(present), for_x_(for_x), for_residual_(for_residual) {}
  std::string_view name() const override {
    return spec_.per_sample ? "group_norm_backward" : "batch_norm_backward";
  }

  Arrays forward(std::span<Array> inputs) const override {
    const ChannelNorm norm = present_.norm(spec_, inputs);
    const Device device = norm.x.device();
    const Shape shape = inputs[0].shape();
    const Array grad = spec_.for_kernel(inputs[0]), out = spec_.for_kernel(present_.array(inputs, kResidual));
    std::fill(inputs.begin(), inputs.end(), Array());
    const auto terms = [&] {
      return Array::empty(norm.moments.shape().erased(0), norm.moments.dtype(), device);
    };
    Arrays outputs{terms(), terms()};
    const auto result = [&](bool is_needed) {
      if (!is_needed) return Array();
      const auto spares = {&grad, &norm.x, &out};
      const auto spare =
          std::ranges::find_if(spares, [](const Array* a) { return a->defined() && a->is_sole_owner(); });
      if (spare != spares.end()) (*spare)->storage()->renew();
      Array memory = spare != spares.end() ? **spare : Array::empty(grad.shape(), grad.dtype(), device);
      outputs.push_back(spec_.from_kernel(memory, shape));
      return memory;
    };
    const Array x = result(for_x_), residual = result(for_residual_);
    if (grad.numel() > 0) {
      backend(device).channel_norm_backward(norm,
                                            {spec_.group, grad, out, x, residual, outputs[0], outputs[1]});
    } else {
      for (const Array& output : outputs) fill(output, 0);
    }
    return outputs;
  }

 private:
  Spec spec_;
  Present present_;
  bool for_x_, for_residual_;
};

class Norm final : public Op {
 public:
  static Tensor apply(const Spec& spec, std::array<Tensor, kInputs> all) {
    Tensors inputs;
    const auto op = std::make_shared<Norm>(spec, Present(std::move(all), inputs));
    return dispatch(op, std::move(inputs))[0];
  }

  Norm(const Spec& spec, const Present& present) : spec_(spec), present_(present) {}
  std::string_view name() const override { return spec_.per_sample ? "group_norm" : "batch_norm"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array& x = inputs[0];
    const Array out = Array::empty(spec_.kernel_shape(x.shape()), x.dtype(), x.device());
    if (out.numel() > 0) {
      backend(x.device())
          .channel_norm(present_.norm(spec_, inputs), spec_.for_kernel(present_.array(inputs, kResidual)), out);
    }
    return {spec_.from_kernel(out, x.shape())};
  }

  void save(Saver& saver) const override {
    for (const Input input : {kX, kMoments, kWeight, kBias}) {
      if (reads(input)) saver.input(present_[input]);
    }
    if (reads_output()) saver.output();
  }

  Tensors backward(Backward& context) const override {
    std::array<Tensor, kInputs> saved;
    for (const Input input : {kX, kMoments, kWeight, kBias}) {
      if (reads(input)) saved[input] = std::move(context.input(present_[input]));
    }
    if (reads_output()) saved[kResidual] = std::move(context.output());
    const auto needs = [&](Input input) { return context.needs(present_[input]); };
    const std::array<Tensor, kInputs> all =
        context.recording() ? composite(context.grad(), saved, needs(kX), needs(kWeight))
                            : fused(std::move(context.grad()), std::move(saved), needs(kX), needs(kResidual));
    Tensors gradients(context.input_count());
    for (const Input input : {kX, kWeight, kBias, kResidual}) {
      if (needs(input)) gradients[present_[input]] = all[input];
    }
    return gradients;
  }

 private:
  bool reads_output() const { return spec_.relu && present_.has(kResidual); }
  bool reads(Input input) const {
    return present_.has(input) && (input != kBias || (spec_.relu && !reads_output()));
  }

  std::array<Tensor, kInputs> fused(Tensor grad, std::array<Tensor, kInputs> saved, bool for_x,
                                    bool for_residual) const {
    std::array<Tensor, kInputs> gradients;
    if (for_residual && !spec_.relu) gradients[kResidual] = grad;
    Tensors inputs;
    inputs.push_back(std::move(grad));
    const Present present(std::move(saved), inputs);
    const Tensors results = dispatch(
        std::make_shared<NormBackward>(spec_, present, for_x, for_residual && spec_.relu), std::move(inputs));
    // The engine sums the samples' terms. A single one needs no sum.
    const auto terms = [](const Tensor& all) { return all.size(0) == 1 ? all.squeeze(0) : all; };
    gradients[kWeight] = terms(results[0]);
    gradients[kBias] = terms(results[1]);
    if (for_x) gradients[kX] = results[2];
    if (for_residual && spec_.relu) gradients[kResidual] = results.back();
    return gradients;
  }

  /// Works on [S, P, groups, channels of a group], which are views.
  std::array<Tensor, kInputs> composite(Tensor grad, const std::array<Tensor, kInputs>& saved, bool for_x,
                                        bool for_weight) const {
    if (spec_.relu) {
      const NoGrad constant;
      const Tensor off = (reads_output() ? saved[kResidual] : apply(spec_, saved)) <= 0;
      const GradMode recorded(true);
      grad = where(off, 0, grad);
    }
    const Tensor& input = saved[kX];
    const DType wide = compute_dtype(input.dtype());
    const Dims order = channels_last_order(input.dim());
    const Shape flat = spec_.flat_shape(input.shape());
    const int64_t group = std::max<int64_t>(spec_.group, 1), groups = flat[2] / group;
    const auto grouped = [&](const Tensor& t) {
      return t.permute(order).reshape({flat[0], flat[1], groups, group}).to(wide);
    };
    const auto average = [](const Tensor& t) { return mean(t, {1, 3}, true); };
    const auto get_moment = [&](int moment) { return saved[kMoments][moment].reshape({groups, 1}); };
    const Tensor g = grouped(grad), x = grouped(input);
    const Tensor centered = x - (spec_.group > 0 ? average(x) : get_moment(0));
    const Tensor scale = rsqrt((spec_.group > 0 ? average(square(centered)) : get_moment(1)) + spec_.eps);
    const Tensor unit = centered * scale;

    std::array<Tensor, kInputs> gradients;
    gradients[kResidual] = grad;
    gradients[kBias] = g.reshape(flat);
    if (for_weight) gradients[kWeight] = (g * unit).reshape(flat);
    if (!for_x) return gradients;
    Tensor h = saved[kWeight].defined() ? g * saved[kWeight].reshape({groups, group}) : g;
    if (spec_.group > 0) h = h - average(h) - unit * average(h * unit);
    gradients[kX] =
        (h * scale).reshape(input.array().permuted(order).shape()).permute(inverse_permutation(order));
    return gradients;
  }

  Spec spec_;
  Present present_;
};

void check_per_channel(std::string_view op, std::string_view what, const Tensor& x, const Tensor& values) {
  if (!values.defined()) return;
  check(values.shape() == Shape{x.size(1)}, "{}: an input of shape {} has {} channels, but the {} has shape {}",
        op, x.shape(), x.size(1), what, values.shape());
  check(compute_dtype(values.dtype()) == compute_dtype(x.dtype()), "{}: dtypes differ: {} and the {}'s {}", op,
        x.dtype(), what, values.dtype());
}

void check_arguments(std::string_view op, const Tensor& x, const Tensor& weight, const Tensor& bias, double eps,
                     const AfterNorm& after) {
  check(x.dim() >= 2, "{}: an input of shape {} is not [N, C, ...]", op, x.shape());
  check(is_floating(x.dtype()), "{}: the input must be floating, not {}", op, x.dtype());
  check(eps >= 0, "{}: eps must not be negative, but is {}", op, eps);
  check_per_channel(op, "weight", x, weight);
  check_per_channel(op, "bias", x, bias);
  if (!after.residual.defined()) return;
  check(after.residual.shape() == x.shape(), "{}: the residual has shape {}, but the input has shape {}", op,
        after.residual.shape(), x.shape());
}

Tensor normalize(const Spec& spec, const Tensor& x, const Tensor& moments, const Tensor& weight,
                 const Tensor& bias, const Tensor& residual) {
  return Norm::apply(spec, {x, moments, weight, bias, residual.defined() ? residual.to(x.dtype()) : residual});
}

}  // namespace

Tensor batch_norm(const Tensor& x, BatchStatistics* running, const Tensor& weight, const Tensor& bias,
                  const BatchNormOptions& options, const AfterNorm& after) {
  check_arguments("batch_norm", x, weight, bias, options.eps, after);
  check(0 <= options.momentum && options.momentum <= 1, "batch_norm: the momentum must be in [0, 1], not {}",
        options.momentum);
  check(running != nullptr ? running->mean.defined() && running->variance.defined() : options.training,
        "batch_norm: the running mean and variance are missing");
  if (running != nullptr) {
    check_per_channel("batch_norm", "running mean", x, running->mean);
    check_per_channel("batch_norm", "running variance", x, running->variance);
  }
  const Spec spec{false, options.training ? 1 : 0, options.eps, after.relu, suits_planes(x)};
  if (!options.training) {
    check(!grad_enabled() || !(running->mean.requires_grad() || running->variance.requires_grad()),
          "batch_norm: running statistics get no gradient; detach them");
    const Tensor moments = stack({running->mean, running->variance}).to(compute_dtype(x.dtype()));
    return normalize(spec, x, moments.unsqueeze(1), weight, bias, after.residual);
  }

  const auto count = static_cast<double>(spec.flat_shape(x.shape())[1]);
  check(count != 1, "batch_norm: training needs more than one value per channel, but the input has shape {}",
        x.shape());
  const Tensor moments = call(Moments(spec), x.detach());
  Tensor result = normalize(spec, x, moments, weight, bias, after.residual);
  if (running != nullptr && count > 0) {
    const auto moved = [&](const Tensor& old, int moment, double correction) {
      const Tensor step = moments.flatten(0, 1)[moment] * (options.momentum * correction);
      return mul_add(old.detach(), 1 - options.momentum, step).to(old.dtype());
    };
    *running = {moved(running->mean, 0, 1), moved(running->variance, 1, count / (count - 1))};
  }
  return result;
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight, const Tensor& bias, double eps,
                  const AfterNorm& after) {
  check_arguments("group_norm", x, weight, bias, eps, after);
  check(groups > 0 && x.size(1) % groups == 0, "group_norm: the {} channels of shape {} do not make {} groups",
        x.size(1), x.shape(), groups);
  const bool is_fused = after.relu || after.residual.defined();
  const Tensor input = is_fused ? x : x.to(autocast_result_dtype(x.dtype()));
  const Spec spec{true, std::max<int64_t>(x.size(1) / groups, 1), eps, after.relu, suits_planes(input)};
  return normalize(spec, input, call(Moments(spec), input.detach()), weight, bias, after.residual);
}

}  // namespace cairn
