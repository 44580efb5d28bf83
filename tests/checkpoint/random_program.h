// Random programs for the property tests.
#pragma once

#include <cmath>
#include <random>

#include "cairn/autograd/saved.h"
#include "tests/checkpoint/oracle.h"

namespace cairn::test {

/// A module with one weight, whose call runs any code.
struct CallbackModule : nn::Layer<CallbackModule> {
  explicit CallbackModule(int64_t size) : linear(add("linear", nn::Linear(size, size, {.bias = false}))) {}
  static void forward(const std::function<void()>& body) { body(); }

  nn::Linear& linear;
};

/// Builds a graph of square matrices. Its choices depend on the seed alone, so both runs build the same one.
class Program {
 public:
  /// One step in `scope_period` opens a scope.
  Program(Trial& trial, unsigned seed, std::shared_ptr<OffloadStore> store, int64_t size = 6,
          int scope_period = 3)
      : trial_(trial), random_(seed), store_(std::move(store)), size_(size), scope_period_(scope_period) {
    for (int i = 0; i < 3; ++i) {
      weights_.push_back(model.push_back(CallbackModule(size_)).linear.weight);
      weights_[i].assign(square() / std::sqrt(size_));
      weights_[i].requires_grad_(i > 0 || draw_index(2) == 0);
    }
    model.to(trial_device);
  }

  /// Owns the weights. Some steps run inside a call of one of its modules, and any step may read any weight.
  nn::ModuleList<CallbackModule> model;
  /// Varies what is kept, dropped and offloaded, and nothing else.
  int policy_salt = 0;

  /// Each call builds another graph, and adds to the gradients.
  void run() {
    values_ = {x_, square()};
    {
      const Autocast mode(draw_index(3) == 0 ? DType::bf16 : DType::f32);
      steps(0, 16);
    }
    Tensor loss = sum(x_ * weights_[1]);
    for (const Tensor& value : values_) {
      if (draw_index(3) > 0) loss += mean(sin(value));
    }
    values_.clear();
    for (int order = draw_index(3); order > 0; --order) {
      const Tensors gradients = grad({loss}, {x_, weights_[1]}, {.create_graph = true});
      loss += mean(tanh(gradients[0] * gradients[1]));
    }
    trial_.note("the loss", loss);
    if (draw_index(3) == 0) loss.backward({.retain_graph = true});
    if (draw_index(3) == 0) weights_[2].assign(zeros({size_, size_}));
    loss.backward();
    trial_.note("x", x_.grad());
    for (const Parameter& weight : weights_) trial_.note("a weight", weight.grad());
    EXPECT_TRUE(isfinite(sum(x_.grad())).item<bool>());
    EXPECT_EQ(live_activations(), x_.array().nbytes() + loss.array().nbytes());
  }

 private:
  int draw_index(size_t count) { return static_cast<int>(random_() % count); }

  Tensor square() const { return randn({size_, size_}, {.device = trial_device}); }

  /// Sometimes releases the program's own handle, so that an op may overwrite the value.
  Tensor pick_value() {
    const auto chosen = values_.end() - 1 - draw_index(std::min<size_t>(values_.size(), 4));
    Tensor value = *chosen;
    if (values_.size() > 2 && draw_index(2) == 0) values_.erase(chosen);
    return value;
  }

  void steps(int depth, int count) {
    for (int i = 0; i < count; ++i) {
      if (depth < 3 && draw_index(scope_period_) == 0) {
        run_in_scope(depth + 1);
      } else {
        values_.push_back(op());
      }
    }
  }

  void run_in_scope(int depth) {
    const int kind = draw_index(13);
    const int salt = draw_index(100) + policy_salt;
    const int count = 1 + draw_index(5);
    if (kind >= 10) return model[kind - 10]([&] { steps(depth, count); });
    std::unique_ptr<Scope> scope;
    Override<Checkpoint*> innermost(region_, region_);
    if (kind == 0) {
      scope = std::make_unique<NoGrad>();
    } else if (kind == 1 && trial_.checkpointed) {
      scope = std::make_unique<SavedTensorHooks>(
          [](const Tensor& x) { return x.array().copy(x.dtype(), MemoryCategory::workspace); },
          [](const std::any& packed) { return Tensor(std::any_cast<Array>(packed)); });
    } else if (kind == 2 && region_ != nullptr) {
      scope = region_->pause();
    } else if (kind == 3 && trial_.checkpointed) {
      scope = open_offload(
          store_, {.what = salt % 2 == 0 ? OffloadWhat::all : OffloadWhat::boundaries, .min_bytes = 0});
    } else if (trial_.checkpointed) {
      CheckpointOptions options{.store = store_, .rules = {.min_bytes = 0}};
      if (kind < 7) {
        options.policy = [=](const OpInfo& op) {
          return static_cast<Action>((std::hash<std::string_view>()(op.name) >> salt % 32) % 3);
        };
      }
      std::unique_ptr<Checkpoint> region = open_checkpoint(options);
      region_ = region.get();
      scope = std::move(region);
    }
    steps(depth, count);
  }

  Tensor op() {
    Tensor a = pick_value();
    Tensor b = pick_value();
    const Parameter& weight = weights_[draw_index(weights_.size())];
    switch (draw_index(16)) {
      case 0:
        return std::move(a) + std::move(b);
      case 1:
        return tanh(std::move(a) * std::move(b));
      case 2:
        return gelu(std::move(a));
      case 3:
        return dropout(std::move(a), 0.3, &noise_);
      case 4:
        return a.transpose();
      case 5:
        return a.slice(0, 2, 3).expand({size_, size_});
      case 6:
        return linear(a, weight, weight.read()[1]);
      case 7:
        return tanh(matmul(a, b));
      case 8:
        return matmul(weight.read().transpose(), a);
      case 9:
        return softmax(a, draw_index(2));
      case 10:
        return layer_norm(a, weight.read()[0], {}, {.eps = 0.1});
      case 11:
        return cat({split(a, 2, 1)[1], b.slice(1, 2)}, 1);
      case 12:
        return a.assign_slice(0, 1, 3, b.slice(0, 3, 5));
      case 13:
        return sin(a.detach()) * std::move(b);
      case 14:
        return sort(a.flatten()).values.reshape({size_, size_});
      default: {
        const Tensor q = a.reshape({1, 2, -1, size_}).to(b.dtype());
        const Tensor k = b.reshape({1, 2, -1, size_});
        return attention(q, k, k, {.causal = true, .dropout = 0.2, .generator = &noise_})
            .reshape({size_, size_});
      }
    }
  }

  Trial& trial_;
  std::mt19937 random_;
  std::shared_ptr<OffloadStore> store_;
  int64_t size_;
  int scope_period_;
  Generator noise_{7};
  Tensor x_ = square().requires_grad_();
  Parameters weights_;
  Tensors values_;
  Checkpoint* region_ = nullptr;
};

}  // namespace cairn::test
