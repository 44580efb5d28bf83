// LoRA on layers of our own. hub_test.cpp compares it with PEFT, and the checkpoint cases run on it too.
#include "cairn/nn/lora.h"

#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/state_file.h"
#include "cairn/optim/average.h"
#include "cairn/tensor/memory.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

TensorOptions here() { return {.device = test_device()}; }

/// Two layers, one of each layout.
nn::Sequential make_model() {
  manual_seed(1);
  nn::Sequential model(nn::Linear(6, 10), nn::Linear(10, 4, {.layout = WeightLayout::in_out}));
  model.to(test_device());
  return model;
}

void add_trained(nn::Module& model, const nn::LoraOptions& options, const std::string& name = "default") {
  nn::add_lora(model, {"all-linear"}, options, name);
  for (const nn::LoraLayer& site : nn::lora_layers(model, name))
    site.lora->b.assign(randn(site.lora->b.shape()) / 4);
}

TEST(Lora, StartsAsTheBaseModelAndTrainsOnlyItself) {
  nn::Sequential model = make_model();
  const Tensor x = randn({2, 3, 6}, here()), before = model(x);
  nn::add_lora(model, {"1"}, {.rank = 3});
  EXPECT_TRUE(same_bits(model(x), before));
  sum(model(x)).backward();
  std::vector<std::string> trained;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (parameter.grad().defined()) trained.push_back(name);
  }
  EXPECT_EQ(trained, (std::vector<std::string>{"1.lora_default.A", "1.lora_default.B"}));
}

TEST(Lora, AdaptersThatShareAnInputReadItInOneProduct) {
  manual_seed(1);
  nn::Sequential model(nn::Linear(6, 10), nn::Linear(6, 4, {.layout = WeightLayout::in_out}), nn::Linear(6, 3),
                       nn::Linear(6, 5), nn::Linear(6, 2));
  model.to(test_device());
  // Layers 0 and 1 have one scale. Layer 2 has another, layer 3 has dropout, and layer 4 has no adapter.
  nn::add_lora_by_path(model,
                       {{"0", {.rank = 2, .alpha = 6}},
                        {"1", {.rank = 4, .alpha = 12}},
                        {"2", {.rank = 2, .alpha = 1}},
                        {"3", {.rank = 2, .alpha = 6, .dropout = 0.5}}},
                       "default");
  Tensors leaves{randn({2, 3, 6}, here()).requires_grad_()};
  for (const nn::LoraLayer& site : nn::lora_layers(model)) {
    site.lora->b.assign(randn(site.lora->b.shape()));
    leaves.insert(leaves.end(), {site.lora->a.read(), site.lora->b.read()});
  }
  std::vector<nn::Linear*> layers;
  for (const auto& [path, module] : model.named_modules()) {
    if (auto* const layer = dynamic_cast<nn::Linear*>(module)) layers.push_back(layer);
  }
  const auto apply_layers = [&](const auto& input) {
    manual_seed(2);
    Tensors outputs;
    for (nn::Linear* layer : layers) outputs.push_back((*layer)(input));
    return cat(outputs, 2);
  };
  const Tensor expected = apply_layers(leaves[0]);
  const Profiler profiler;
  const Tensor actual =
      apply_layers(nn::SharedInput(leaves[0], {layers[0], layers[1], layers[2], layers[3], layers[4]}));
  EXPECT_EQ(profiler.stats({}, "matmul").calls, 5 + 4 + 3);
  EXPECT_TRUE(near(actual, expected, 1e-5, 1e-5));
  const Tensors gradients = grad({sum(sin(actual))}, leaves),
                expected_gradients = grad({sum(sin(expected))}, leaves);
  for (size_t i = 0; i < leaves.size(); ++i)
    EXPECT_LE(relative_error(gradients[i], expected_gradients[i]), 1e-5) << i;
}

TEST(Lora, FollowsTheFormulaWithDropoutOnlyInTraining) {
  for (const bool rslora : {false, true}) {
    nn::Linear layer(6, 5);
    layer.to(test_device());
    add_trained(layer, {.rank = 4, .alpha = 6, .dropout = 0.5, .rslora = rslora});
    const nn::Lora& lora = *nn::lora_layers(layer)[0].lora;
    const Tensor x = randn({7, 6}, here());
    const auto expected = [&](const Tensor& input) {
      return linear(x, layer.weight, layer.bias) + linear(linear(input, lora.a), lora.b) * (rslora ? 3 : 1.5);
    };
    manual_seed(2);
    const Tensor dropped = dropout(x, 0.5);
    manual_seed(2);
    EXPECT_TRUE(near(layer(x), expected(dropped), 1e-5, 1e-5));
    layer.eval();
    EXPECT_TRUE(near(layer(x), expected(x), 1e-5, 1e-5));
  }
}

TEST(Lora, NamedAdaptersSwitchAddUpMergeAndUnmerge) {
  nn::Sequential model = make_model();
  const Tensor x = randn({5, 6}, here()), base = model(x), first_base = model.call(0, x);
  add_trained(model, {.rank = 2}, "a");
  const Tensor with_a = model(x), first_a = model.call(0, x);
  add_trained(model, {.rank = 3}, "b");
  EXPECT_TRUE(same_bits(model(x), with_a));
  nn::activate_lora(model, {"b"});
  const Tensor first_b = model.call(0, x);
  for (const nn::LoraLayer& site : nn::lora_layers(model))
    EXPECT_EQ(site.lora->a.requires_grad(), site.lora->name == "b");
  nn::activate_lora(model, {});
  EXPECT_TRUE(same_bits(model(x), base));

  nn::activate_lora(model, {"a", "b"});
  EXPECT_TRUE(near(model.call(0, x), first_a + first_b - first_base, 1e-5, 1e-5));
  const Tensor both = model(x);
  for (int round = 0; round < 2; ++round) {
    nn::merge_lora(model);
    const Profiler profiler;
    EXPECT_TRUE(near(model(x), both, 1e-5, 1e-5));
    EXPECT_EQ(profiler.stats(Phase::forward, "matmul").flops, 2 * 5 * (6 * 10 + 10 * 4));
  }
  nn::unmerge_lora(model);
  EXPECT_TRUE(near(model(x), both, 1e-5, 1e-5));
  nn::merge_lora(model);
  nn::activate_lora(model, {});
  EXPECT_TRUE(near(model(x), base, 1e-5, 1e-5));
}

TEST(Lora, UnmergeRestoresTheBaseWeightsBitForBit) {
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32, DType::f64}) {
    nn::Sequential model = make_model();
    model.to(dtype);
    add_trained(model, {.rank = 2}, "a");
    add_trained(model, {.rank = 3}, "b");
    nn::activate_lora(model, {"a", "b"});
    const nn::StateDict expected = model.state_dict();
    nn::merge_lora(model);
    EXPECT_FALSE(same_bits(model.parameters()[0].value(), expected.at("0.weight")));
    nn::unmerge_lora(model);
    for (const auto& [name, value] : model.state_dict())
      EXPECT_TRUE(same_bits(value, expected.at(name))) << name;
  }
}

TEST(Lora, UnmergeNeverDiscardsAWeightModifiedWhileMerged) {
  nn::Sequential model = make_model();
  add_trained(model, {.rank = 2});
  nn::merge_lora(model);
  const Parameter weight = nn::lora_layers(model).back().layer->weight;
  weight.assign(weight.value() * 2);
  const Tensor x = randn({5, 6}, here()), expected = model(x);
  const std::string_view message = "was modified while the adapter 'default' was merged";
  EXPECT_TRUE(throws([&] { nn::unmerge_lora(model); }, message));
  EXPECT_TRUE(throws([&] { nn::activate_lora(model, {}); }, message));
  EXPECT_TRUE(same_bits(model(x), expected));
  nn::merge_lora(model, {.permanent = true});
  EXPECT_TRUE(same_bits(model(x), expected));
}

TEST(Lora, StateIsNeitherSavedNorLoadedWhileMerged) {
  const TempDir directory;
  nn::Sequential model = make_model();
  add_trained(model, {.rank = 2});
  const nn::StateDict state = model.state_dict();
  nn::merge_lora(model);
  const std::string_view message = "'0.lora_default' is merged";
  EXPECT_TRUE(throws([&] { static_cast<void>(model.state_dict()); }, message));
  EXPECT_TRUE(throws([&] { model.load_state_dict(state); }, message));
  EXPECT_TRUE(throws([&] { nn::save_safetensors(directory / "model.safetensors", model); }, message));
  nn::Sequential average = make_model();
  add_trained(average, {.rank = 2});
  EXPECT_TRUE(throws([&] { optim::update_average(average, model, 0.5); }, message));
}

TEST(Lora, StateAfterAPermanentMergeAppliesTheAdapterOnce) {
  nn::Sequential model = make_model(), restored = make_model();
  add_trained(model, {.rank = 2});
  add_trained(restored, {.rank = 2});
  const Tensor x = randn({5, 6}, here()), expected = model(x);
  nn::merge_lora(model);
  nn::merge_lora(model, {.permanent = true});
  restored.load_state_dict(model.state_dict());
  EXPECT_TRUE(near(model(x), expected, 1e-5, 1e-5));
  EXPECT_TRUE(near(restored(x), expected, 1e-5, 1e-5));
  EXPECT_TRUE(throws([&] { nn::unmerge_lora(model); }, "'default' was merged permanently"));
}

TEST(LoraCase, WithBf16WeightsOnlyTheAdapterIsF32AndTheOutputIsMadeOnce) {
  constexpr int64_t kRows = 64, kIn = 16, kOut = 512, kRank = 2;
  const auto stats = [](MemoryCategory category) { return memory_stats(test_device())[category]; };
  const int64_t before = stats(MemoryCategory::parameters).live;
  nn::Linear layer(kIn, kOut, {.bias = false});
  layer.to(test_device(), DType::bf16);
  add_trained(layer, {.rank = kRank});
  EXPECT_EQ(stats(MemoryCategory::parameters).live - before, 2 * kIn * kOut + 4 * kRank * (kIn + kOut));

  const Tensor x = randn({1, kRows, kIn}, {DType::bf16, test_device()});
  reset_peak_memory(test_device());
  const Tensor y = layer(x);
  EXPECT_EQ(y.dtype(), DType::bf16);
  EXPECT_LT(stats(MemoryCategory::activations).peak, y.array().nbytes() * 5 / 4);
  sum(y).backward();
  EXPECT_EQ(stats(MemoryCategory::gradients).live, 4 * kRank * (kIn + kOut));
}

}  // namespace
}  // namespace cairn::test
