// An optimizer of your own, in tensor expressions. It works with schedules, sharding and offload like the
// built-in ones: run this program alone, and then with `mpirun -n 2`.
#include <cairn/core.h>

using namespace cairn;

/// Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms"): the sign of a momentum.
class Lion final : public optim::TensorOptimizer {
 public:
  /// It has one state tensor per parameter. List as many names as the algorithm needs.
  Lion(const Parameters& parameters, double lr) : TensorOptimizer("Lion", {"exp_avg"}) {
    add_group(parameters, {{"lr", lr}, {"beta1", 0.9}, {"beta2", 0.99}, {"weight_decay", 0.01}});
  }

  /// No element's update depends on another element, so `update` can run on a shard or a tile.
  bool is_elementwise() const override { return true; }

 private:
  void update(optim::TensorUpdate& operands) override {
    auto& [settings, step, grad, value, buffers] = operands;
    const double beta1 = settings.at("beta1"), beta2 = settings.at("beta2");
    Tensor& momentum = buffers[0];
    const Tensor direction = sign(beta1 * momentum + (1 - beta1) * grad);
    value -= settings.at("lr") * (direction + settings.at("weight_decay") * value);
    momentum = beta2 * momentum + (1 - beta2) * grad;
  }
};

int main() {
  constexpr int kSteps = 200;
  const dist::ProcessGroup world = dist::world();
  nn::Sequential model(nn::Linear(1, 64), nn::Tanh(), nn::Linear(64, 1));
  dist::fully_shard<nn::Linear>(model, world);

  Lion optimizer(model.parameters(), 0.02);
  optimizer.offload(OffloadStore::open({.directory = "."}));  // The state is in an unnamed file between steps.
  optim::CosineAnnealingLR schedule(optimizer, {.t_max = kSteps});

  const Tensor inputs = linspace(-3, 3, 120).unsqueeze(1);  // The model learns the sine function.
  const Tensor local_inputs = inputs.slice(0, world.rank(), Tensor::kEnd, world.size());
  for (int step = 0; step <= kSteps; ++step) {
    if (step % 50 == 0) {
      const NoGrad no_grad;
      const double loss = mse_loss(model(inputs), sin(inputs)).item();
      if (world.rank() == 0) fmt::print("step {:3}  loss {:.5f}\n", step, loss);
    }
    mse_loss(model(local_inputs), sin(local_inputs)).backward();
    optimizer.step();
    optimizer.zero_grad();
    schedule.step();
  }
  const int64_t state_bytes = memory_stats()[MemoryCategory::optimizer].live;
  if (world.rank() == 0) fmt::print("resident state bytes {}\n", state_bytes);
}
