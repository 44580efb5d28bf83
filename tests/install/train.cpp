#include <cairn/core.h>
using namespace cairn;

int main() {
  nn::Sequential model(nn::Linear(16, 64), nn::GELU(), nn::Linear(64, 1));
  optim::AdamW optimizer(model.parameters(), {.lr = 1e-2});
  const Tensor x = randn({256, 16}), y = sum(abs(x), -1, true);
  for (int step = 0; step < 1000; ++step) {
    mse_loss(checkpoint([&] { return model(x); }), y).backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  const double loss = mse_loss(model(x), y).item();
  fmt::print("loss {:.4f}\n", loss);
  return loss < 0.1 ? 0 : 1;
}
