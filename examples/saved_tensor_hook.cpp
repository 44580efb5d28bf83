// A saved-tensor hook of your own: saved activations take one byte per element. Unlike a checkpoint, this
// costs no replay, and does change the gradients a little.
#include <cairn/cairn.h>

using namespace cairn;

struct Quantised {
  Tensor bytes, low, step;
};

std::any pack(const Tensor& saved) {
  if (saved.dtype() != DType::f32 || saved.numel() < 1024) return saved;  // Indices must stay exact.
  const Tensor low = min(saved);
  const Tensor step = clamp_min((max(saved) - low) / 255, 1e-30);
  return Quantised{round((saved - low) / step).to(DType::u8), low, step};
}

Tensor unpack(const std::any& packed) {
  const auto* quantised = std::any_cast<Quantised>(&packed);
  if (quantised == nullptr) return std::any_cast<Tensor>(packed);
  return quantised->bytes * quantised->step + quantised->low;
}

/// Prints the bytes that the graph retains between forward and backward, and returns the gradient of `x`.
Tensor measure_graph(std::string_view title, nn::Sequential& model, const Tensor& x) {
  const int64_t before = memory_stats().total.live;
  const Tensor loss = mean(square(model(x)));
  fmt::print("{} {} KiB\n", title, (memory_stats().total.live - before) / 1024);
  return grad({loss}, {x})[0];
}

int main() {
  nn::Sequential model(nn::Linear(64, 256), nn::GELU(), nn::Linear(256, 256), nn::GELU(), nn::Linear(256, 1));
  const Tensor x = randn({512, 64}).requires_grad_();
  const Tensor exact = measure_graph("baseline", model, x);

  const SavedTensorHooks hooks(pack,
                               unpack);  // Until the end of the scope. Weights do not pass thapproximate it.
  const Tensor approximate = measure_graph("quantised", model, x);
  fmt::print("relative error {:.4f}\n", (norm(approximate - exact) / norm(exact)).item());
}
