// A block that declares its own tensor-parallel plan. Run it alone, and then with `mpirun -n 2`: the losses are
// the same within rounding, and each rank computes half of the MLP's width.
#include <cairn/core.h>

using namespace cairn;

constexpr int64_t kWidth = 16, kHiddenWidth = 64;

struct GatedBlock : nn::Layer<GatedBlock>, nn::TensorParallelModule {
  nn::LayerNorm& norm = add("norm", nn::LayerNorm(kWidth));
  nn::Linear& gate = add("gate", nn::Linear(kWidth, kHiddenWidth));
  nn::Linear& up = add("up", nn::Linear(kWidth, kHiddenWidth));
  nn::Linear& down = add("down", nn::Linear(kHiddenWidth, kWidth));

  Tensor forward(const Tensor& x) {
    const Tensor normalized = norm(x);
    const Tensor gates = gate(normalized);
    return x + down(swiglu(gates, up(normalized)));
  }

  // Each rank computes a partition of the outputs of `gate` and `up`. The outputs of `down` are summed.
  nn::TensorParallelPlan get_tensor_parallel_plan() override {
    return {{.columns = {&gate, &up}, .row = &down}};
  }
};

int main() {
  const dist::ProcessGroup world = dist::world();
  manual_seed(0);  // All ranks need the same weights and the same batches.
  nn::ModuleList<GatedBlock> blocks(2);
  dist::tensor_parallel(blocks, world);
  optim::AdamW optimizer(blocks.parameters(), {.lr = 1e-2});

  for (int step = 1; step <= 60; ++step) {
    const Tensor input = randn({64, kWidth});
    const Tensor loss = mse_loss(blocks[1](blocks[0](input)), sin(input));
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    if (world.rank() == 0 && step % 20 == 0) fmt::print("step {}  loss {:.4f}\n", step, loss.item());
  }
  if (world.rank() == 0)
    fmt::print("rank 0 has {} of {} features\n", blocks[0].up.out_features(), kHiddenWidth);
}
