#include "benchmarks/workloads.h"

#include "apps/common/memory_plan.h"
#include "cairn/cairn.h"

namespace bench {
namespace {

using namespace cairn;

/// Moves, checkpoints and shards a model according to `settings`, and returns the optimizer of its parameters
/// that are not frozen.
template <class Block>
std::shared_ptr<optim::AdamW> prepare(nn::Module& model, const Settings& settings) {
  model.to(settings.device);
  apps::checkpoint_blocks<Block>(model, settings.checkpoint);
  dist::fully_shard<Block>(model, settings.group, {.store = settings.parameter_store});
  Parameters trained = model.parameters();
  // As in the peer, the weights exist before the first step. Made during it, they would fragment the heap.
  // A budget initializes each one when it is first used.
  for (const Parameter& parameter : trained) {
    if (!settings.has_budget && ParameterShard(parameter).placement() == nullptr) (void)parameter.piece();
  }
  std::erase_if(trained, [](const Parameter& parameter) { return !parameter.requires_grad(); });
  auto optimizer = std::make_shared<optim::AdamW>(trained, optim::AdamWOptions{.lr = 1e-4});
  optimizer->offload(settings.optimizer_store);
  return optimizer;
}

int64_t count_trained_parameters(const optim::Optimizer& optimizer) {
  int64_t count = 0;
  for (const Parameter& parameter : optimizer.parameters()) count += parameter.numel();
  return count;
}

Tensor take_step(const Tensor& loss, optim::Optimizer& optimizer) {
  loss.backward();
  optimizer.step();
  optimizer.zero_grad();
  return loss.detach();
}

template <class Block, class Model, class Loss>
Training make_supervised_training(Model built, const Settings& settings, Loss loss) {
  const auto model = std::make_shared<Model>(std::move(built));
  const auto optimizer = prepare<Block>(*model, settings);
  const auto step = [=] {
    const Autocast precision(settings.dtype);
    return take_step(loss(*model), *optimizer);
  };
  return {step, count_trained_parameters(*optimizer), model};
}

template <class Block, class Model>
Training make_language_model_training(Model model, const Settings& settings) {
  const Tensor tokens =
      randint(0, model.config.vocab, {settings.batch, settings.size}, {.device = settings.device});
  const Tensor targets = pad(tokens, {-1, 1}, {.value = CrossEntropyOptions().ignore_index});
  nn::ForwardOptions options;
  if (settings.window > 0) options.window = settings.window;
  return make_supervised_training<Block>(std::move(model), settings,
                                         [=](Model& self) { return self.loss(tokens, targets, {}, options); });
}

/// GPT-2 124M.
Training gpt2(const Settings& settings) {
  return make_language_model_training<nn::Gpt2Block>(
      nn::Gpt2({.positions = std::max<int64_t>(1024, settings.size), .dropout = settings.dropout}), settings);
}

/// SmolLM2-135M's shape, frozen and stored in the step's dtype, with rank-8 adapters on q, k, v and o.
Training lora(const Settings& settings) {
  const nn::DeferInit defer;  // So that the weights never all exist in f32.
  nn::Llama model({.vocab = 49152,
                   .width = 576,
                   .hidden = 1536,
                   .layers = 30,
                   .heads = 9,
                   .kv_heads = 3,
                   .tie_embeddings = true});
  model.to(settings.dtype);
  nn::add_lora(model, {"q_proj", "k_proj", "v_proj", "o_proj"}, {.rank = 8, .alpha = 16});
  return make_language_model_training<nn::LlamaBlock>(std::move(model), settings);
}

/// A narrow Llama on a long sequence.
Training long_llama(const Settings& settings) {
  const nn::LlamaConfig config{
      .vocab = 8192, .width = 256, .hidden = 1024, .layers = 12, .heads = 4, .tie_embeddings = true};
  return make_language_model_training<nn::LlamaBlock>(nn::Llama(config), settings);
}

/// ResNet-50 with 1000 classes, on channels-last images.
Training resnet(const Settings& settings) {
  const TensorOptions on_device{.device = settings.device};
  const Tensor images =
      randn({settings.batch, settings.size, settings.size, 3}, on_device).permute({0, 3, 1, 2});
  const Tensor labels = randint(0, 1000, {settings.batch}, on_device);
  return make_supervised_training<nn::ResNetBlock>(
      nn::ResNet(), settings, [=](nn::ResNet& self) { return cross_entropy(self(images), labels); });
}

struct Dense : nn::Layer<Dense> {
  explicit Dense(int64_t width) : linear(add("linear", nn::Linear(width, width))) {}
  Tensor forward(const Tensor& x) { return gelu(linear(x)); }
  nn::Linear& linear;
};

/// Sixteen small layers, so that the cost per op dominates.
Training mlp(const Settings& settings) {
  nn::Sequential model;
  for (int i = 0; i < 16; ++i) model.push_back(Dense(settings.size));
  const Tensor x = randn({settings.batch, settings.size}, {.device = settings.device});
  const Tensor y = randn_like(x);
  return make_supervised_training<Dense>(std::move(model), settings,
                                         [=](nn::Sequential& self) { return mse_loss(self(x), y); });
}

struct Residual : nn::Layer<Residual> {
  static constexpr int64_t kChannels = 64;

  Tensor forward(const Tensor& x) { return x + second(leaky_relu(first(leaky_relu(x, 0.2)), 0.2)); }

  nn::Conv2d& first = add("first", nn::Conv2d(kChannels, kChannels, 3, {.padding = 1}));
  nn::Conv2d& second = add("second", nn::Conv2d(kChannels, kChannels, 3, {.padding = 1}));
};

struct Gan : nn::Module {
  static constexpr int64_t kLatent = 128;

  explicit Gan(int64_t size) {
    check(size % 8 == 0, "gan: --size must be a multiple of 8, not {}", size);
    const Shape smallest{Residual::kChannels, size / 8, size / 8};
    generator.push_back(nn::Linear(kLatent, smallest.product()));
    generator.push_back(nn::Unflatten(1, smallest));
    for (int level = 0; level < 3; ++level) {
      generator.push_back(nn::Upsample({.scale_factor = 2, .keep_dtype = true}));
      generator.push_back(Residual());
    }
    generator.push_back(nn::Conv2d(Residual::kChannels, 3, 3, {.padding = 1}));
    generator.push_back(nn::Tanh());

    critic.push_back(nn::Conv2d(3, Residual::kChannels, 3, {.padding = 1}));
    for (int level = 0; level < 3; ++level) {
      critic.push_back(Residual());
      critic.push_back(nn::AvgPool2d(2));
    }
    critic.push_back(nn::Flatten());
    critic.push_back(nn::Linear(smallest.product(), 1));
  }

  nn::Sequential& generator = add("generator", nn::Sequential());
  nn::Sequential& critic = add("critic", nn::Sequential());
};

/// One step of the discriminator with the R1 penalty, then one of the generator.
Training gan(const Settings& settings) {
  const auto model = std::make_shared<Gan>(settings.size);
  const auto for_generator = prepare<Residual>(model->generator, settings);
  const auto for_critic = prepare<Residual>(model->critic, settings);
  const Tensor images = randn({settings.batch, 3, settings.size, settings.size}, {.device = settings.device});
  const Tensor noise = randn({settings.batch, Gan::kLatent}, {.device = settings.device});

  const auto score = [=](const Tensor& x) { return model->critic(x).to(DType::f32); };
  const auto critic_loss = [=] {
    const Tensor fake = [&] {
      const NoGrad no_grad;
      return model->generator(noise);
    }();
    const Tensor real = images.detach().requires_grad_();
    const Tensor real_score = score(real), fake_score = score(fake);
    const Tensor penalty =
        sum_of_squares(grad({sum(real_score)}, {real}, {.create_graph = true})[0]) / settings.batch;
    return mean(softplus(fake_score)) + mean(softplus(-real_score)) + 5 * penalty;
  };
  const auto step = [=] {
    const Autocast precision(settings.dtype);
    model->critic.requires_grad_(true);
    (void)take_step(critic_loss(), *for_critic);
    model->critic.requires_grad_(false);
    return take_step(mean(softplus(-score(model->generator(noise)))), *for_generator);
  };
  return {step, count_trained_parameters(*for_generator) + count_trained_parameters(*for_critic), model};
}

}  // namespace

const std::map<std::string, Workload>& workloads() {
  static const std::map<std::string, Workload> all{
      {"gan", {gan, 32, 32, 15}},   {"gpt2", {gpt2, 2, 512, 5}}, {"long", {long_llama, 1, 4096, 5}},
      {"lora", {lora, 1, 1024, 5}}, {"mlp", {mlp, 32, 64, 500}}, {"resnet", {resnet, 16, 224, 5}},
  };
  return all;
}

}  // namespace bench
