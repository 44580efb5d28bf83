// A first model: a small network learns to tell three spirals apart.
#include <cairn/cairn.h>

using namespace cairn;

struct Classifier : nn::Layer<Classifier> {
  nn::Linear& first = add("first", nn::Linear(2, 64));
  nn::Linear& second = add("second", nn::Linear(64, 64));
  nn::Linear& head = add("head", nn::Linear(64, 3));

  Tensor forward(const Tensor& points) { return head(gelu(second(gelu(first(points))))); }
};

/// Points [count, 2], and the spiral that each lies on.
std::pair<Tensor, Tensor> make_spirals(int64_t count) {
  const Tensor labels = randint(0, 3, {count});
  const Tensor radius = 0.2 + 2 * rand({count});
  const Tensor angle = 2.1 * labels + 2 * radius + 0.2 * randn({count});
  return {stack({radius * cos(angle), radius * sin(angle)}, 1), labels};
}

int main() {
  Classifier model;
  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});

  const auto [points, labels] = make_spirals(1024);
  nn::Loader batches(nn::TensorDataset(points, labels), {.batch_size = 64});
  for (int epoch = 1; epoch <= 10; ++epoch) {
    double total = 0;
    for (const auto& [x, y] : batches) {
      const Tensor loss = cross_entropy(model(x), y);
      loss.backward();
      optimizer.step();
      optimizer.zero_grad();
      total += loss.item();
    }
    fmt::print("epoch {:2}  loss {:.3f}\n", epoch, total / batches.batches_per_epoch());
  }

  const NoGrad no_grad;
  const auto [new_points, new_labels] = make_spirals(1000);
  fmt::print("accuracy {:.3f}\n", sum(argmax(model(new_points), 1) == new_labels).item() / 1000);
}
