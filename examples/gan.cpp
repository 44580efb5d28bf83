// A GAN (Goodfellow et al., 2014) learns to sample points on a ring. The R1 penalty (Mescheder et al., 2018)
// stabilizes it. That penalty is a function of a gradient, so its backward pass takes second derivatives, here
// through a checkpoint.
#include <cairn/cairn.h>

#include <numbers>

using namespace cairn;

constexpr int64_t kNoiseWidth = 4, kBatchSize = 256, kSteps = 1500;

nn::Sequential make_mlp(int64_t in, int64_t out) {
  return nn::Sequential(nn::Linear(in, 64), nn::LeakyReLU(0.2), nn::Linear(64, 64), nn::LeakyReLU(0.2),
                        nn::Linear(64, out));
}

/// Points [count, 2] near the unit circle.
Tensor sample_ring(int64_t count) {
  const Tensor angle = 2 * std::numbers::pi * rand({count});
  return stack({cos(angle), sin(angle)}, 1) + 0.03 * randn({count, 2});
}

/// Prints a scatter plot of `points` [count, 2] over [-1.5, 1.5] x [-1.5, 1.5].
void plot_points(const Tensor& points) {
  constexpr int64_t kRows = 20, kColumns = 40;
  const Tensor cells = (clamp((points + 1.5) / 3, 0, 0.999) * tensor({kRows, kColumns})).to(DType::i64);
  const Tensor counts = bincount(cells.select(1, 0) * kColumns + cells.select(1, 1), kRows * kColumns);
  for (const Tensor& row : split(counts, kColumns)) {
    for (const int64_t count : row.to_vector<int64_t>())
      fmt::print("{}", count > 4 ? '#' : count > 1 ? '.' : ' ');
    fmt::print("\n");
  }
}

int main() {
  nn::Sequential generator = make_mlp(kNoiseWidth, 2), discriminator = make_mlp(2, 1);
  const optim::AdamOptions options{.lr = 0.005, .betas = {0.5, 0.99}};
  optim::Adam generator_optimizer(generator.parameters(), options);
  optim::Adam discriminator_optimizer(discriminator.parameters(), options);
  optim::CosineAnnealingLR schedule(generator_optimizer, {.t_max = kSteps});

  for (int step = 0; step <= kSteps; ++step) {
    const Tensor real = sample_ring(kBatchSize).requires_grad_();
    const Tensor fake = generator(randn({kBatchSize, kNoiseWidth}));

    // The discriminator learns to give real points high logits, and generated points low ones.
    const Tensor real_logits = checkpoint(discriminator, real);
    const Tensor slope = grad({sum(real_logits)}, {real}, {.create_graph = true})[0];
    const Tensor penalty = mean(sum_of_squares(slope, 1));
    const Tensor loss = mean(softplus(-real_logits)) + mean(softplus(discriminator(fake.detach())));
    discriminator_optimizer.zero_grad();
    (loss + 0.02 * penalty).backward();
    discriminator_optimizer.step();

    // The generator learns to raise the logits of its points.
    generator_optimizer.zero_grad();
    mean(softplus(-discriminator(fake))).backward();
    generator_optimizer.step();
    schedule.step();

    if (step % 250 != 0) continue;
    fmt::print("step {:4}  distance to the ring {:.3f}\n", step, mean(abs(norm(fake, 2, 1) - 1)).item());
  }

  const NoGrad no_grad;
  const Tensor points = generator(randn({2000, kNoiseWidth}));
  plot_points(points);
  const Tensor quadrants = 2 * (points.select(1, 0) > 0) + (points.select(1, 1) > 0);
  fmt::print("fraction in the emptiest quadrant {:.2f}\n", min(bincount(quadrants, 4)).item() / points.size(0));
}
