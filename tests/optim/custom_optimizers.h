// Optimizers in tensor expressions, and the same algorithms as scalar loops in f64.
#pragma once

#include <cmath>

#include "cairn/autograd/ops.h"
#include "cairn/optim/tensor_optimizer.h"

namespace cairn::test {

class Lion final : public optim::TensorOptimizer {
 public:
  explicit Lion(const Parameters& parameters) : TensorOptimizer("Lion", {"exp_avg"}) {
    add_group(parameters, {{"lr", 0.01}, {"weight_decay", 0.1}});
  }
  bool is_elementwise() const override { return true; }

  static void update_scalar(double& value, double grad, double /*row_sum*/, std::array<double, 3>& state,
                            int /*step*/) {
    value *= 1 - 0.01 * 0.1;
    value -= std::copysign(0.01, std::lerp(grad, state[0], 0.9));
    state[0] = std::lerp(grad, state[0], 0.99);
  }

 private:
  void update(optim::TensorUpdate& operands) override {
    auto& [settings, step, grad, value, buffers] = operands;
    value -= settings.at("lr") * (sign(0.9 * buffers[0] + 0.1 * grad) + settings.at("weight_decay") * value);
    buffers[0] = 0.99 * buffers[0] + 0.01 * grad;
  }
};

/// Adam with the running maximum of the second moment: three state tensors.
class AmsGrad final : public optim::TensorOptimizer {
 public:
  explicit AmsGrad(const Parameters& parameters)
      : TensorOptimizer("AmsGrad", {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}) {
    add_group(parameters, {{"lr", 0.01}});
  }
  bool is_elementwise() const override { return true; }

  static void update_scalar(double& value, double grad, double /*row_sum*/, std::array<double, 3>& state,
                            int step) {
    state[0] = std::lerp(grad, state[0], 0.9);
    state[1] = std::lerp(grad * grad, state[1], 0.5);
    state[2] = std::max(state[2], state[1]);
    value -=
        0.01 * state[0] / (1 - std::pow(0.9, step)) / (std::sqrt(state[2] / (1 - std::pow(0.5, step))) + 1e-3);
  }

 private:
  void update(optim::TensorUpdate& operands) override {
    auto& [settings, step, grad, value, buffers] = operands;
    buffers[0] = 0.9 * buffers[0] + 0.1 * grad;
    buffers[1] = 0.5 * (buffers[1] + square(grad));
    buffers[2] = maximum(buffers[2], buffers[1]);
    const Tensor denominator = sqrt(buffers[2] / (1 - std::pow(0.5, step))) + 1e-3;
    value -= settings.at("lr") / (1 - std::pow(0.9, step)) * buffers[0] / denominator;
  }
};

/// Divides each row's momentum by the running norm of that row's gradients. It is not elementwise, and has a
/// buffer of the parameter's shape and one of another shape.
class RowNormalized final : public optim::TensorOptimizer {
 public:
  explicit RowNormalized(const Parameters& parameters)
      : TensorOptimizer("RowNormalized", {"momentum", "row_sums"}) {
    add_group(parameters, {{"lr", 0.01}});
  }
  Shape get_buffer_shape(const Parameter& parameter, size_t index) const override {
    return index == 0 ? parameter.shape() : Shape{parameter.shape()[0]};
  }

  static void update_scalar(double& value, double grad, double row_sum, std::array<double, 3>& state,
                            int /*step*/) {
    state[0] = 0.9 * state[0] + grad;
    state[1] += row_sum;
    value -= 0.01 * state[0] / std::sqrt(state[1]);
  }

 private:
  void update(optim::TensorUpdate& operands) override {
    auto& [settings, step, grad, value, buffers] = operands;
    buffers[0] = 0.9 * buffers[0] + grad;
    buffers[1] += sum_of_squares(grad, 1);
    value -= settings.at("lr") * buffers[0] * rsqrt(buffers[1]).unsqueeze(1);
  }
};

/// The matrix after one step of `Algorithm` for each of `gradients`, by its scalar loop.
template <class Algorithm>
Tensor compute_reference(const Tensor& initial_value, const Tensors& gradients) {
  std::vector<double> values = initial_value.to_vector<double>();
  std::vector<std::array<double, 3>> states(values.size());
  int step = 0;
  for (const Tensor& gradient : gradients) {
    const std::vector<double> elements = gradient.to_vector<double>();
    ++step;
    const int64_t width = gradient.size(1);
    for (int64_t first = 0; first < gradient.numel(); first += width) {
      double row_sum = 0;
      for (int64_t i = first; i < first + width; ++i) row_sum += elements[i] * elements[i];
      for (int64_t i = first; i < first + width; ++i)
        Algorithm::update_scalar(values[i], elements[i], row_sum, states[i], step);
    }
  }
  return tensor(values, initial_value.shape(), {DType::f64});
}

}  // namespace cairn::test
