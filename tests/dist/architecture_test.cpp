// An architecture that is registered from outside the library. Like all of this suite, it also runs on one
// rank.
#include "cairn/extras/hub/architecture.h"

#include <nlohmann/json.hpp>

#include "cairn/autograd/ops.h"
#include "cairn/dist/communicator.h"
#include "cairn/dist/fully_shard.h"
#include "cairn/extras/hub/peft.h"
#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/train/json_file.h"
#include "tests/dist/harness.h"

namespace cairn::test {
namespace {

constexpr int64_t kVocab = 7;

struct MixerConfig {
  int64_t width = 6, layers = 2;
};

/// One parameter and one persistent buffer.
struct MixerBlock : nn::Layer<MixerBlock> {
  explicit MixerBlock(int64_t width)
      : mix(add("mix", nn::Linear(width, width, {.bias = false}))),
        offset(add_buffer("offset", randn({width}))) {}
  Tensor forward(const Tensor& x) { return x + tanh(mix(cumsum(x, 1)) + offset); }

  nn::Linear& mix;
  Tensor& offset;
};

struct Mixer : nn::LanguageModel {
  explicit Mixer(const MixerConfig& config) : config(config) {}
  Tensor hidden(const Tensor& tokens, const nn::ForwardOptions& /*options*/) override {
    Tensor x = embedding(tokens);
    for (MixerBlock& block : blocks) x = block(x);
    return x;
  }
  nn::Linear& head() override { return output; }
  int64_t positions() const override { return 8; }

  const MixerConfig config;
  nn::Embedding& embedding = add("embedding", nn::Embedding(kVocab, config.width));
  nn::ModuleList<MixerBlock>& blocks = add("blocks", nn::ModuleList<MixerBlock>(config.layers, config.width));
  nn::Linear& output = add("output", nn::Linear(embedding.weight));
};

struct MixerVariant : Mixer {
  using Mixer::Mixer;
};

template <class Model>
void register_mixer(const std::string& model_type) {
  nn::register_architecture<Model, MixerBlock, MixerConfig>(
      {.model_types = {model_type},
       .parse_config =
           [](const Json& json) {
             return MixerConfig{json.at("width"), json.at("layers")};
           },
       .serialize_config =
           [](const MixerConfig& config) {
             return Json{{"width", config.width}, {"layers", config.layers}, {"eos_token_id", 3}};
           },
       .get_properties =
           [](const MixerConfig& config) {
             return nn::ModelProperties{.vocab_size = kVocab, .layer_count = config.layers};
           }});
}

class CustomArchitecture : public testing::Test {
 protected:
  void SetUp() override {
    [[maybe_unused]] static const bool is_registered = [] {
      register_mixer<MixerVariant>("mixer_variant");
      register_mixer<Mixer>("mixer");
      return true;
    }();
    manual_seed(1);
  }

  const TempDir directory;
};

TEST_F(CustomArchitecture, SavesLoadsAndTrainsAnAdapterCheckpointedAndSharded) {
  const dist::ProcessGroup group = fresh_group();
  Mixer baseline({.layers = 3});
  baseline.to(dist_device());
  const Tensor tokens = randint(0, kVocab, {2, 5}).to(dist_device());
  nn::save_pretrained(baseline, directory.path());
  EXPECT_TRUE(
      same_bits((*nn::load_pretrained(directory.path(), {.device = dist_device()}))(tokens), baseline(tokens)));

  const nn::Pretrained pretrained(directory.path());
  const nn::ModelConfig& config = pretrained.config();
  EXPECT_EQ(config.get_if<MixerConfig>()->layers, 3);
  EXPECT_EQ(config.get_if<nn::LlamaConfig>(), nullptr);
  EXPECT_EQ(pretrained.end_tokens(), std::vector<int64_t>{3});
  const std::unique_ptr<nn::LanguageModel> model = pretrained.build({.device = dist_device()});
  for (nn::Module* each : std::initializer_list<nn::Module*>{&baseline, model.get()}) {
    manual_seed(2);
    nn::add_lora(*each, {"all-linear"}, {.rank = 2});
    for (const nn::LoraLayer& site : nn::lora_layers(*each)) site.lora->b.assign(randn({6, 2}));
  }
  EXPECT_EQ(nn::lora_layers(*model).size(), 3U);  // Not the head.
  EXPECT_EQ(checkpoint_modules(*model, config.blocks),
            (std::vector<std::string>{"blocks.0", "blocks.1", "blocks.2"}));
  dist::fully_shard(*model, group, {.units = config.blocks});
  pretrained.load_into(*model);
  EXPECT_EQ(model->head().weight.piece_range().count, get_shard(kVocab * 6, group.rank(), group.size()).count);

  baseline.loss(tokens, tokens).backward();
  model->loss(tokens, tokens).backward();
  for (size_t i = 0; i < 3; ++i) {
    EXPECT_TRUE(near(nn::lora_layers(*model)[i].lora->a.grad(), nn::lora_layers(baseline)[i].lora->a.grad(),
                     1e-5, 1e-6));
  }

  const SharedDir output;
  nn::save_lora(*model, output / "adapter", {.peers = dist::peers_of(group).get()});
  const auto reloaded = nn::load_pretrained(directory.path(), {.device = dist_device()});
  nn::load_lora(*reloaded, output / "adapter");
  EXPECT_TRUE(same_bits((*reloaded)(tokens), baseline(tokens)));
  nn::merge_lora(*model, {.permanent = true});
  nn::save_pretrained(*model, output / "merged", {.peers = dist::peers_of(group).get()});
  EXPECT_TRUE(near((*nn::load_pretrained(output / "merged", {.device = dist_device()}))(tokens),
                   baseline(tokens), 1e-4, 1e-4));
}

TEST_F(CustomArchitecture, ADerivedClassIsSavedAsItsOwnRegisteredType) {
  MixerVariant model(MixerConfig{});
  nn::save_pretrained(model, directory.path());
  EXPECT_EQ(read_json_object(directory / "config.json")["model_type"], "mixer_variant");
  EXPECT_NE(dynamic_cast<MixerVariant*>(nn::load_pretrained(directory.path()).get()), nullptr);
}

TEST_F(CustomArchitecture, InvalidRegistrationsAndConfigurationsAreRejected) {
  EXPECT_TRUE(throws([] { register_mixer<Mixer>("llama"); }, "model_type \"llama\" is already registered"));
  EXPECT_TRUE(throws([] { register_mixer<Mixer>("other"); }, "class is already registered, as \"mixer\""));
  EXPECT_TRUE(
      throws([] { nn::register_architecture<Mixer, MixerBlock, MixerConfig>({}); }, "are all required"));
  EXPECT_TRUE(throws(
      [] {
        nn::parse_model_config({{"model_type", "other"}});
      },
      "the registered types are gpt2, llama, qwen2, mixer_variant, mixer"));

  Mixer model(MixerConfig{});
  nn::save_pretrained(model, directory.path());
  const auto load = [&] { nn::load_pretrained(directory.path()); };
  write_json(directory / "config.json", {{"model_type", "mixer"}, {"width", 6}});
  EXPECT_TRUE(throws(load, "key 'layers' not found"));
  write_json(directory / "config.json", {{"model_type", "mixer"}, {"width", 6}, {"layers", 1 << 30}});
  EXPECT_TRUE(throws(load, "do not fit"));
}

}  // namespace
}  // namespace cairn::test
