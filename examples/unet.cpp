// A U-Net (Ronneberger et al., 2015). It halves the image's size level by level and then doubles it again, and
// each level of the decoder also reads the encoder's output at that level.
//
// It trains to label each pixel of a noisy image as background, disc or square. The two shapes are equally
// bright, so only their outlines distinguish them.
#include <cairn/cairn.h>

using namespace cairn;

/// Two convolutions that keep the image's size, each with a norm and a ReLU.
struct Block : nn::Layer<Block> {
  Block(int64_t in, int64_t out)
      : conv1(add("conv1", nn::Conv2d(in, out, 3, {.padding = 1, .bias = false}))),
        norm1(add("norm1", nn::BatchNorm2d(out))),
        conv2(add("conv2", nn::Conv2d(out, out, 3, {.padding = 1, .bias = false}))),
        norm2(add("norm2", nn::BatchNorm2d(out))) {}

  Tensor forward(const Tensor& x) { return relu(norm2(conv2(relu(norm1(conv1(x)))))); }

  nn::Conv2d& conv1;
  nn::BatchNorm2d& norm1;
  nn::Conv2d& conv2;
  nn::BatchNorm2d& norm2;
};

struct Model : nn::Layer<Model> {
  /// `widths` has the channels of each level, from the full size down.
  Model(int64_t channels, int64_t classes, const std::vector<int64_t>& widths)
      : head(add("head", nn::Conv2d(widths.at(0), classes, 1))) {
    for (size_t i = 0; i < widths.size(); ++i) {
      down.push_back(Block(i == 0 ? channels : widths[i - 1], widths[i]));
      if (i > 0) up.push_back(Block(widths[i - 1] + widths[i], widths[i - 1]));
    }
  }

  /// Images [N, channels, H, W] to logits [N, H, W, classes], as `cross_entropy` takes them. Sides may be odd.
  Tensor forward(const Tensor& images) {
    Tensors skips;
    Tensor x = down[0](images);
    for (int64_t i = 1; i < down.size(); ++i) {
      skips.push_back(x);
      x = down[i](max_pool2d(x, 2));
    }
    for (int64_t i = up.size() - 1; i >= 0; --i) {
      const Tensor skip = std::move(skips[i]);  // A budget can free only what this code no longer references.
      x = interpolate(x, {.size = Size2(skip.size(2), skip.size(3)), .mode = Interpolation::bilinear});
      x = up[i](cat({skip, x}, 1));
    }
    return head(x).permute({0, 2, 3, 1});
  }

  nn::ModuleList<Block>& down = add("down", nn::ModuleList<Block>());
  nn::ModuleList<Block>& up = add("up", nn::ModuleList<Block>());
  nn::Conv2d& head;
};

constexpr int64_t kSide = 24;

/// Images [count, 1, side, side] of one disc and one square, and their labels [count, side, side].
std::pair<Tensor, Tensor> make_batch(int64_t count) {
  const auto sample_uniform = [&](double low, double high) { return low + (high - low) * rand({count, 1, 1}); };
  // The distance of each column from a random center.
  const auto sample_distance = [&] { return abs(arange(kSide) - sample_uniform(4, kSide - 4)); };
  const Tensor disc_x = sample_distance(), disc_y = sample_distance().transpose();
  const Tensor box_x = sample_distance(), box_y = sample_distance().transpose();
  const Tensor in_disc = square(disc_x) + square(disc_y) < square(sample_uniform(4, 6));
  const Tensor in_box = maximum(box_x, box_y) < sample_uniform(3, 5);
  const Tensor labels = where(in_disc, 1, 2 * in_box);
  return {((labels > 0) + 0.2 * randn(labels.shape())).unsqueeze(1), labels};
}

/// Prints panels [side, side] of 0, 1 and 2 beside each other.
void print_panels(const Tensors& panels) {
  for (int64_t row = 0; row < kSide; row += 2) {  // A character is twice as high as it is wide.
    for (const Tensor& panel : panels) {
      for (const int64_t value : panel[row].to_vector<int64_t>()) fmt::print("{}", ".o#"[value]);
      fmt::print("  ");
    }
    fmt::print("\n");
  }
}

int main() {
  Model model(/*channels=*/1, /*classes=*/3, /*widths=*/{8, 16, 32});
  checkpoint_modules<Block>(model);  // BatchNorm's statistics still move only once in a step.
  optim::AdamW optimizer(model.parameters(), {.lr = 0.01});
  optim::CosineAnnealingLR schedule(optimizer, {.t_max = 300});

  for (int step = 0; step <= 300; ++step) {
    const auto [images, labels] = make_batch(16);
    const Tensor loss = cross_entropy(model(images), labels);
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    schedule.step();
    if (step % 50 == 0) fmt::print("step {:3}  loss {:.3f}\n", step, loss.item());
  }

  model.eval();
  const NoGrad no_grad;
  const auto [images, labels] = make_batch(16);
  const Tensor predictions = argmax(model(images), -1);
  fmt::print("\n{:26}{:26}{}\n", "image", "labels", "predictions");
  print_panels({2 * (images[0][0] > 0.5), labels[0], predictions[0]});
  fmt::print("accuracy inside the shapes {:.3f}\n",
             mean(masked_select(predictions == labels, labels > 0).to(DType::f32)).item());
}
