#include "cairn/autograd/gradcheck.h"

#include <algorithm>
#include <cmath>

#include "cairn/autograd/engine.h"
#include "cairn/autograd/modes.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/shaping.h"

namespace cairn {
namespace {

using Function = std::function<Tensor(const Tensors&)>;

/// Of either sign, and never so small as to hide an element.
Tensor random_weights(const Tensor& output, Generator& generator) {
  const Tensor centered = rand_like(output, &generator) - 0.5;
  return centered + where(centered < 0, -0.5, 0.5);
}

/// One gradient per input that requires one, with zeros where the output does not depend on it.
Tensors compute_gradients(const Tensor& output, const Tensor& weights, const Tensors& inputs,
                          bool create_graph) {
  Tensors leaves;
  std::copy_if(inputs.begin(), inputs.end(), std::back_inserter(leaves), std::mem_fn(&Tensor::requires_grad));
  const GradOptions options{
      .output_grads = {weights}, .retain_graph = true, .create_graph = create_graph, .allow_unused = true};
  Tensors gradients = output.requires_grad() ? grad({output}, leaves, options) : Tensors(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = zeros_like(leaves[i]);
  }
  return gradients;
}

/// The gradient of sum(f(inputs) * weights) with respect to input `which`.
std::vector<double> central_differences(const Function& f, Tensors inputs, size_t which, const Tensor& weights,
                                        double eps) {
  const Tensor original = inputs[which];
  const std::vector<double> factors = weights.to_vector<double>();
  std::vector<double> values = original.to_vector<double>();
  const auto evaluate = [&](size_t element, double shift) {
    const Override<double> shifted(values[element], values[element] + shift);
    inputs[which] = tensor(values, original.shape(), original.options()).requires_grad_();
    const Tensor output = f(inputs);
    check(output.shape() == weights.shape(), "gradcheck: the result changed from shape {} to {}",
          weights.shape(), output.shape());
    return output.to_vector<double>();
  };

  std::vector<double> gradient(values.size());
  for (size_t element = 0; element < values.size(); ++element) {
    const std::vector<double> above = evaluate(element, eps);
    const std::vector<double> below = evaluate(element, -eps);
    for (size_t i = 0; i < factors.size(); ++i) {
      // A constant infinity, such as a masked score, has no slope.
      if (above[i] != below[i]) gradient[element] += factors[i] * (above[i] - below[i]) / (2 * eps);
    }
  }
  return gradient;
}

Dims coordinates(int64_t element, const Shape& shape) {
  Dims result = shape;
  for (int axis = shape.size() - 1; axis >= 0; element /= shape[axis--]) result[axis] = element % shape[axis];
  return result;
}

/// Autograd's answer, as `compute_gradients` gives it, and what to call it.
struct Claim {
  std::string_view name;
  Tensors gradients;
};

/// Inputs from position `own` on are not the caller's: there is at most one, the result's gradient.
void verify(const Function& f, const Tensors& inputs, size_t own, const Tensor& weights,
            const std::vector<Claim>& claims, const GradcheckOptions& options) {
  for (size_t i = 0, leaf = 0; i < inputs.size(); ++i) {
    if (!inputs[i].requires_grad()) continue;
    const std::vector<double> numeric = central_differences(f, inputs, i, weights, options.eps);
    for (const Claim& claim : claims) {
      const std::vector<double> claimed = claim.gradients[leaf].to_vector<double>();
      for (int64_t k = 0; k < std::ssize(numeric); ++k) {
        const double allowed = options.atol + options.rtol * std::abs(numeric[k]);
        if (std::isfinite(numeric[k]) && std::abs(claimed[k] - numeric[k]) <= allowed) continue;
        fail("gradcheck: the {} for {}, element {}, is {:.9g}, but finite differences give {:.9g}", claim.name,
             i < own ? fmt::format("input {}", i) : "the result's gradient", coordinates(k, inputs[i].shape()),
             claimed[k], numeric[k]);
      }
    }
    ++leaf;
  }
}

}  // namespace

void gradcheck(const Function& f, const Tensors& inputs, const GradcheckOptions& options) {
  check(options.order == 1 || options.order == 2, "gradcheck: the order must be 1 or 2, not {}", options.order);
  check(options.eps > 0, "gradcheck: eps must be positive, not {}", options.eps);
  const GradMode recording(true);

  // Fresh leaves, so that inputs which repeat or derive from each other are varied one at a time.
  Tensors leaves;
  for (const Tensor& input : inputs) {
    check(input.defined(), "gradcheck: input {} is an undefined tensor", leaves.size());
    check(!input.requires_grad() || input.dtype() == DType::f64, "gradcheck: input {} must be f64, not {}",
          leaves.size(), input.dtype());
    leaves.push_back(input.detach().requires_grad_(input.requires_grad()));
  }
  check(std::any_of(leaves.begin(), leaves.end(), std::mem_fn(&Tensor::requires_grad)),
        "gradcheck: no input requires a gradient");

  const RandomKey start = default_generator().state();
  const Function repeatable = [&](const Tensors& arguments) {
    default_generator().set_state(start);
    return f(arguments);
  };
  const Tensor output = repeatable(leaves);
  check(output.dtype() == DType::f64, "gradcheck: the result must be f64, not {}", output.dtype());

  Generator generator(0x9E3779B97F4A7C15);  // A seed that the inputs are unlikely to have come from.
  const Tensor weights = random_weights(output, generator);
  std::vector<Claim> claims{{"gradient", compute_gradients(output, weights, leaves, false)}};
  if (options.order == 2)
    claims.push_back({"recorded gradient", compute_gradients(output, weights, leaves, true)});
  verify(repeatable, leaves, inputs.size(), weights, claims, options);
  if (options.order == 1) return;

  // The backward pass is a function too, of the inputs and of the result's gradient.
  const Function backward_pass = [&](const Tensors& arguments) {
    const Tensors own(arguments.begin(), arguments.end() - 1);
    Tensors gradients = compute_gradients(repeatable(own), arguments.back(), own, true);
    for (Tensor& gradient : gradients) gradient = gradient.flatten();
    return cat(std::move(gradients));
  };
  leaves.push_back(weights.detach().requires_grad_());
  const Tensor first = backward_pass(leaves);
  const Tensor second_weights = random_weights(first, generator);
  verify(backward_pass, leaves, inputs.size(), second_weights,
         {{"second derivative", compute_gradients(first, second_weights, leaves, false)}}, options);
}

}  // namespace cairn
