// Sharding in three lines. Run it alone, and then with `mpirun -n 2`: the losses are the same within rounding,
// and each rank stores half of the weights, gradients and optimizer state.
#include <cairn/cairn.h>

using namespace cairn;

int main() {
  const dist::ProcessGroup world = dist::world();  // 1. Join the other ranks, if there are any.
  nn::Gpt2 model({.vocab = 64, .positions = 16, .width = 64, .layers = 4, .heads = 4});
  dist::fully_shard<nn::Gpt2Block>(model, world);  // 2. Keep one shard of each weight.
  optim::AdamW optimizer(model.parameters(), {.lr = 3e-3});

  for (int step = 1; step <= 30; ++step) {
    const Tensor all = remainder(randint(0, 64, {24, 1}) + arange(17), 64);      // Consecutive numbers.
    const Tensor text = all.slice(0, world.rank(), Tensor::kEnd, world.size());  // 3. Take this rank's rows.
    const Tensor loss = model.loss(text.slice(1, 0, -1), text.slice(1, 1));
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();

    double total = 0;  // Only to print the loss of the global batch.
    for (const double rank_loss : world.exchange_values(loss.item(), "loss")) total += rank_loss;
    if (world.rank() == 0 && step % 10 == 0) fmt::print("step {}  loss {:.4f}\n", step, total / world.size());
  }
  if (world.rank() == 0) fmt::print("rank 0 stores {} KiB\n", memory_stats().total.live / 1024);
}
