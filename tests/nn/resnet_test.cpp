// The fixtures come from tests/fixtures/make_resnet_fixtures.py.
#include <nlohmann/json.hpp>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops.h"
#include "cairn/extras/hub/resnet_directory.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/nn/state_file.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

Tensor joined_by_name(const nn::Named<Tensor>& named) {
  Tensors parts;
  for (const auto& entry : nn::StateDict(named.begin(), named.end())) parts.push_back(entry.second.flatten());
  return cat(parts);
}

void expect_as_transformers(const std::string& name, const std::filesystem::path& expected_path) {
  SCOPED_TRACE(name);
  const nn::StateDict expected = nn::load_safetensors(expected_path, test_device());
  const Tensor& x = expected.at("images");
  const std::unique_ptr<nn::ResNet> model = nn::load_resnet(name, {.device = test_device()});
  EXPECT_TRUE(near((*model)(x), expected.at("logits"), 1e-4, 1e-4));
  {
    const Autocast mixed(DType::bf16);
    EXPECT_LT(relative_error((*model)(x), expected.at("logits")), 0.05);
  }
  model->to(DType::f64);  // In f32, a deep network has a few units whose ReLU goes the other way.
  model->train();
  const Tensor loss = cross_entropy((*model)(x.to(DType::f64)), expected.at("labels"));
  loss.backward();
  nn::Named<Tensor> gradients;
  for (const auto& [key, parameter] : model->named_parameters()) gradients.emplace_back(key, parameter.grad());
  EXPECT_LT(relative_error(loss, expected.at("loss")), 1e-6);
  EXPECT_LT(relative_error(joined_by_name(gradients), expected.at("gradients")), 1e-6);
  EXPECT_TRUE(near(joined_by_name(model->named_buffers()), expected.at("buffers"), 1e-6, 1e-7));
}

// tests/peer/resnet_check.py points it at a real model.
TEST(ResNet, MatchesTransformers) {
  const char *name = std::getenv("CAIRN_RESNET"), *expected = std::getenv("CAIRN_RESNET_EXPECTED");
  if (name != nullptr && expected != nullptr) return expect_as_transformers(name, expected);
  for (const char* kind : {"basic", "bottleneck"})
    expect_as_transformers(fixture("resnet") / kind, fixture("resnet") / kind / "expected.safetensors");
}

TEST(ResNet, HasThePublishedNumbersOfParameters) {
  const nn::DeferInit defer;
  const std::map<int, int64_t> counts{
      {18, 11'689'512}, {34, 21'797'672}, {50, 25'557'032}, {101, 44'549'160}, {152, 60'192'808}};
  for (const auto& [depth, expected] : counts) {
    int64_t count = 0;
    for (const Parameter& parameter : nn::ResNet(nn::ResNetConfig::of_depth(depth)).parameters())
      count += parameter.numel();
    EXPECT_EQ(count, expected) << depth;
  }
  EXPECT_TRUE(throws([] { nn::ResNetConfig::of_depth(20); }, "18, 34, 50, 101 or 152, not 20"));
}

TEST(ResNet, LoadsATrunkUnderAFreshClassifier) {
  const std::filesystem::path directory = fixture("resnet") / "bottleneck";
  const auto original = nn::load_resnet(directory), renewed = nn::load_resnet(directory, {}, 7);
  const Tensor x = randn({2, 3, 9, 9});
  EXPECT_EQ((*renewed)(x).shape(), (Shape{2, 7}));
  EXPECT_TRUE(same_bits(renewed->features(x), original->features(x)));
}

TEST(ResNet, RejectsSettingsThatItsWeightsDoNotFit) {
  const TempDir dir;
  std::filesystem::copy(fixture("resnet") / "basic", dir.path());
  const Json original = read_json_object(dir / "config.json");
  const auto rejected = [&](const std::string& key, const Json& value, std::string_view text) {
    Json changed = original;
    changed[key] = value;
    write_json(dir / "config.json", changed);
    return throws([&] { nn::load_resnet(dir.path()); }, text);
  };
  EXPECT_TRUE(rejected("model_type", "gpt2", "model_type is 'gpt2'"));
  EXPECT_TRUE(rejected("hidden_act", "silu", "hidden_act is 'silu'"));
  EXPECT_TRUE(rejected("depths", {1'000'000'000}, "do not fit the directory's"));
  EXPECT_TRUE(rejected("hidden_sizes", {int64_t{1} << 60}, "do not fit the directory's"));
  EXPECT_TRUE(rejected("depths", {3}, "resnet.encoder.stages.0.layers.2"));
  EXPECT_TRUE(rejected("depths", {1, 1}, "the widths are [4] and the depths [1, 1]"));
  EXPECT_TRUE(rejected("num_labels", 9, "no classifier for the 9 classes"));
}

}  // namespace
}  // namespace cairn::test
