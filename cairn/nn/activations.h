// Elementwise ops as layers, mostly for `Sequential`.
#pragma once

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/nn/module.h"

namespace cairn::nn {

/// The base of a layer that only calls a function.
template <Tensor (*Function)(Tensor)>
struct Activation : Layer<Activation<Function>> {
  Tensor forward(Tensor x) const { return Function(std::move(x)); }
};

/// Stands in for a layer that is left out.
struct Identity : Layer<Identity> {
  Tensor forward(Tensor x) const { return x; }
};

struct ReLU : Activation<relu> {};
struct GELU : Activation<gelu> {};
struct GELUTanh : Activation<gelu_tanh> {};
struct SiLU : Activation<silu> {};
struct Tanh : Activation<tanh> {};
struct Sigmoid : Activation<sigmoid> {};
struct Softplus : Activation<softplus> {};

class LeakyReLU : public Layer<LeakyReLU> {
 public:
  explicit LeakyReLU(double negative_slope = 0.01) : negative_slope_(negative_slope) {}

  Tensor forward(Tensor x) const { return leaky_relu(std::move(x), negative_slope_); }
  std::string settings() const override { return fmt::format("{}", negative_slope_); }

 private:
  double negative_slope_;
};

/// Does nothing in evaluation mode. The generator, if given, must outlive the layer.
class Dropout : public Layer<Dropout> {
 public:
  explicit Dropout(double p = 0.5, Generator* generator = nullptr) : p_(p), generator_(generator) {
    check(0 <= p && p <= 1, "Dropout: the probability must be in [0, 1], not {}", p);
  }

  Tensor forward(Tensor x) const {
    if (!training() || p_ == 0) return x;
    return dropout(std::move(x), p_, generator_);
  }
  std::string settings() const override { return fmt::format("{}", p_); }

 private:
  double p_;
  Generator* generator_;
};

}  // namespace cairn::nn
