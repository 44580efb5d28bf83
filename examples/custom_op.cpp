// Custom ops: a loop for forward, and a backward rule in ordinary ops. That is all an op needs to have second
// derivatives, and to be replayed by a checkpoint. An expensive op also declares its cost class.
#include <cairn/cairn.h>

#include <cmath>

using namespace cairn;

/// x + sin(a x)^2 / a, an activation for periodic signals.
class Snake final : public Op {
 public:
  explicit Snake(double a) : a_(a) {}
  std::string_view name() const override { return "snake"; }

  /// This loop runs on the CPU in f64, whatever the input's device and dtype are.
  Arrays forward(std::span<Array> inputs) const override {
    const Array& x = inputs[0];
    const Array y = x.to(Device{}).copy(DType::f64);
    for (double& value : std::span(y.data<double>(), y.numel()))
      value += std::pow(std::sin(a_ * value), 2) / a_;
    return {y.to(x.dtype()).to(x.device())};
  }

  /// The rule can read only what is saved here. That is how a checkpoint knows what to restore.
  void save(Saver& saver) const override { saver.input(0); }

  Tensors backward(Backward& context) const override {
    return {context.grad() * (1 + sin(2 * a_ * context.input(0)))};
  }

 private:
  double a_;
};

Tensor snake(const Tensor& x, double a = 1) { return call(Snake(a), x); }

/// The max-plus product of a [M, K] and b [K, N]: the maximum over k of a[m, k] + b[k, n].
class MaxPlusProduct final : public Op {
 public:
  std::string_view name() const override { return "max_plus_product"; }
  /// Checkpoint policies and budgets treat it as a matrix product, with the same FLOP count.
  CostClass cost_class() const override { return CostClass::matmul; }

  Arrays forward(std::span<Array> inputs) const override {
    return {max(add_pairs(Tensor(inputs[0]), Tensor(inputs[1])), 1).array()};
  }

  void save(Saver& saver) const override {
    saver.input(0);
    saver.input(1);
  }

  Tensors backward(Backward& context) const override {
    const Tensor sums = add_pairs(context.input(0), context.input(1));
    const Tensor terms = where(sums == max(sums, 1, true), context.grad().unsqueeze(1), 0);
    return {sum(terms, 2), sum(terms, 0)};
  }

 private:
  /// [M, K, N]
  static Tensor add_pairs(const Tensor& a, const Tensor& b) { return a.unsqueeze(2) + b; }
};

/// How often backward replays the product in a checkpoint region with these options.
int64_t count_product_replays(const CheckpointOptions& options) {
  const Tensor a = randn({32, 32}).requires_grad_();
  const Profiler profiler;
  sum(checkpoint(options, [&] { return snake(call(MaxPlusProduct(), a, a)); })).backward();
  return profiler.stats(Phase::replay, "max_plus_product").calls;
}

int main() {
  const Tensor x = linspace(-1, 1, 5, {.dtype = DType::f64}).requires_grad_();
  fmt::print("snake(x) = {}\n", snake(x));

  gradcheck([](const Tensors& inputs) { return snake(inputs[0], 3); }, {x}, {.order = 2});  // Throws if wrong.
  fmt::print("first and second derivatives match finite differences\n");

  const Profiler profiler;
  sum(checkpoint([&] { return snake(snake(x)); })).backward();
  fmt::print("replays {}\n", profiler.stats(Phase::replay, "snake").calls);  // The outer op's input.

  fmt::print("recomputed products: default {}, by_class {}, by_flops {}\n", count_product_replays({}),
             count_product_replays({.keep = {CostClass::matmul}}), count_product_replays(recompute_cheap()));
}
