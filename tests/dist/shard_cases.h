// The small models and the training loop of the sharding cases.
#pragma once

#include "cairn/nn/init.h"
#include "cairn/nn/normalization.h"
#include "cairn/optim/sgd.h"
#include "tests/dist/sharded_job.h"

namespace cairn::test::shard_cases {

inline constexpr int64_t kWidth = 6;
inline constexpr optim::SGDOptions kSgd{.lr = 0.05, .momentum = 0.9, .weight_decay = 0.01};

inline Tensor input(int seed, int64_t rows = 3, int64_t width = kWidth) { return sample({rows, width}, seed); }
inline Tensor compute_loss(const Tensor& y) { return mean(square(y.to(DType::f32))); }
inline Tensor make_tokens(int seed, int64_t count) {
  return remainder(arange(count, {.device = trial_device}) * (seed + 2) + seed, 5);
}

/// Parameters of any shapes, and a call that runs any code.
struct Bag : nn::Layer<Bag> {
  explicit Bag(const Tensors& values) {
    for (const Tensor& value : values) items.push_back(add_parameter(std::to_string(items.size()), value));
  }
  static Tensor forward(const std::function<Tensor()>& body) { return body(); }

  Parameters items;
};

/// Five tokens, and a head that is tied to their embedding.
struct Tiny : nn::Layer<Tiny> {
  explicit Tiny(double p = 0)
      : embed(add("embed", nn::Embedding(5, kWidth))),
        stack(add("stack", Stack(3, kWidth, p))),
        norm(add("norm", nn::LayerNorm(kWidth))),
        head(add("head", nn::Linear(embed.weight))) {}
  Tensor forward(const Tensor& tokens) { return head(norm(stack(embed(tokens)))); }
  Tensor loss(int seed) { return cross_entropy((*this)(make_tokens(seed, 4)), make_tokens(seed + 1, 4)); }

  nn::Embedding& embed;
  Stack& stack;
  nn::LayerNorm& norm;
  nn::Linear& head;
};

/// A few steps of SGD. Notes the weights and the last gradients.
inline void train(Job& job, nn::Module& model, const std::function<Tensor(int rank)>& loss, int steps = 3) {
  optim::SGD sgd(model.parameters(), kSgd);
  for (int step = 0; step < steps; ++step) {
    sgd.zero_grad();
    job.backward(loss);
    sgd.step();
  }
  job.note(model);
}

}  // namespace cairn::test::shard_cases
