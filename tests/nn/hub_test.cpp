// Hugging Face directories and PEFT adapters. The fixtures come from both, through
// tests/fixtures/make_hub_fixtures.py.
#include <nlohmann/json.hpp>

#include "cairn/autograd/ops.h"
#include "cairn/extras/hub/cache.h"
#include "cairn/extras/hub/peft.h"
#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/models/generation.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/nn/channel_norm.h"
#include "cairn/nn/state_file.h"
#include "cairn/optim/adam.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/memory.h"
#include "tests/support/device.h"
#include "tests/support/full_disk.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;
using Model = std::unique_ptr<nn::LanguageModel>;

Model load(const fs::path& directory, DType dtype = DType::f32) {
  return nn::load_pretrained(directory, {dtype, test_device()});
}

std::vector<std::string> list_files(const fs::path& directory) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory))
    names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

class Hub : public testing::TestWithParam<const char*> {
 protected:
  testing::AssertionResult has_logits(nn::LanguageModel& model, const std::string& logits) {
    return near(model(tokens), expected.at(logits), 1e-4, 1e-4);
  }

  const fs::path directory = fixture("hub") / GetParam();
  const nn::StateDict expected = nn::load_safetensors(directory / "expected.safetensors", test_device());
  const Tensor tokens = expected.at("tokens");
  TempDir output;
};

INSTANTIATE_TEST_SUITE_P(Models, Hub, testing::Values("gpt2", "llama", "llama-biased", "qwen2"));

TEST_P(Hub, HasTheLogitsAndGreedyTokensOfTransformers) {
  const Model model = load(directory);
  EXPECT_TRUE(has_logits(*model, "logits"));
  EXPECT_EQ(nn::generate(*model, tokens[0].slice(0, 0, 4).to_vector<int64_t>(), {.max_new_tokens = 16}).tokens,
            expected.at("greedy").to_vector<int64_t>());
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor logits = (*load(directory, dtype))(tokens);
    EXPECT_EQ(logits.dtype(), dtype);
    EXPECT_LT((norm(logits - expected.at("logits")) / norm(expected.at("logits"))).item(),
              dtype == DType::f16 ? 0.005 : 0.04);
  }
}

TEST_P(Hub, LoadingDrawsNothingAndAllocatesNoTemporaryTensor) {
  const int64_t before = memory_stats({}).total.live;
  reset_peak_memory({});
  const nn::Pretrained pretrained(directory);
  const Model model = pretrained.build({DType::bf16});
  const int64_t built = memory_stats({}).total.peak - before;
  pretrained.load_into(*model);
  int64_t bytes = 0;
  for (const Parameter& parameter : model->parameters()) {
    bytes += parameter.value().array().nbytes();
  }
  EXPECT_EQ(memory_stats({}).total.live - before, bytes);
  EXPECT_EQ(memory_stats({}).total.peak - before, bytes);
  EXPECT_LT(built, bytes / 4);  // Only norms and biases.
}

TEST_P(Hub, SavesWhatItLoadedInOneFileOrSeveral) {
  const nn::Pretrained original(directory);
  const Model model = load(directory, original.dtype());
  // Each save replaces the one before.
  for (const int64_t limit : {3000, 3000, 1 << 30, 2000, 1 << 30}) {
    nn::save_pretrained(*model, output.path(), {.max_file_bytes = limit, .base = directory});
    const nn::Pretrained copy(output.path());
    EXPECT_EQ(copy.dtype(), original.dtype());
    EXPECT_EQ(copy.end_tokens(), original.end_tokens());
    EXPECT_TRUE(same_bits((*load(output.path()))(tokens), (*load(directory))(tokens)));
    EXPECT_EQ(fs::exists(output / "model.safetensors.index.json"), limit < 1 << 30);
  }
  EXPECT_EQ(list_files(output.path()),
            (std::vector<std::string>{"config.json", "generation_config.json", "model.safetensors"}));
}

TEST_P(Hub, AdapterHasTheLogitsOfPeftAndTrainsLikeIt) {
  const Model model = load(directory);
  nn::load_lora(*model, directory / "adapter");
  EXPECT_TRUE(has_logits(*model, "adapted_logits"));
  optim::AdamW optimizer(model->parameters(), {.lr = 0.01});
  for (const double expected_loss : expected.at("losses").to_vector<double>()) {
    const Tensor loss = model->loss(tokens.slice(1, 0, -1), tokens.slice(1, 1));
    EXPECT_NEAR(loss.item(), expected_loss, 1e-4);
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
  }
}

TEST_P(Hub, SavesPeftsTensorsAndMergedModels) {
  const Model model = load(directory);
  nn::load_lora(*model, directory / "adapter", "peft");
  nn::save_lora(*model, output / "adapter", {.name = "peft"});
  nn::StateDict reference = nn::load_safetensors(directory / "adapter/adapter_model.safetensors");
  reference.erase("base_model.model.lm_head.base_layer.weight");
  const nn::StateDict actual = nn::load_safetensors(output / "adapter/adapter_model.safetensors");
  EXPECT_EQ(actual.size(), reference.size());
  for (const auto& [name, value] : reference) EXPECT_TRUE(same_bits(actual.at(name), value));
  EXPECT_EQ(read_json_object(output / "adapter/adapter_config.json")["fan_in_fan_out"],
            directory.filename() == "gpt2");

  nn::load_lora(*model, output / "adapter", "cairn");
  nn::activate_lora(*model, {"cairn"});
  EXPECT_TRUE(has_logits(*model, "adapted_logits"));
  EXPECT_TRUE(throws([&] { nn::save_pretrained(*model, output / "merged"); }, "merge it"));
  nn::merge_lora(*model);
  EXPECT_TRUE(throws([&] { nn::Pretrained(directory).load_into(*model); }, "is merged"));
  nn::save_pretrained(*model, output / "merged");
  EXPECT_TRUE(has_logits(*load(output / "merged"), "adapted_logits"));
}

/// A copy of a fixture, to change.
class FixtureCopy : public TempDir {
 public:
  explicit FixtureCopy(const std::string& name) {
    fs::copy(fixture("hub") / name, path(), fs::copy_options::recursive);
  }
  void patch(const std::string& file, std::string_view changes) const {
    Json json = read_json_object(*this / file);
    json.merge_patch(parse_json(changes));
    write_json(*this / file, json);
  }
};

TEST_P(Hub, AvoidsRepeatsAsTransformersDoes) {
  for (const auto& [key, value] : {std::pair("repetition_penalty", 1.3), {"no_repeat_ngram_size", 2}}) {
    const FixtureCopy copy(GetParam());
    copy.patch("generation_config.json", Json{{key, value}}.dump());
    const nn::GenerateOptions options{.max_new_tokens = 16, .sampling = nn::Pretrained(copy.path()).sampling()};
    EXPECT_EQ(nn::generate(*load(directory), tokens[0].slice(0, 0, 4).to_vector<int64_t>(), options).tokens,
              expected.at(key).to_vector<int64_t>());
  }
}

TEST_P(Hub, AnAdapterInTheModelsDirectoryIsApplied) {
  const FixtureCopy copy(GetParam());
  fs::copy(copy / "adapter", copy.path());
  EXPECT_TRUE(has_logits(*load(copy.path()), "adapted_logits"));
  const nn::Pretrained pretrained(copy.path());
  for (const bool load_adapter : {true, false}) {
    const Model model = pretrained.build({.device = test_device(), .load_adapter = load_adapter});
    pretrained.load_into(*model);
    EXPECT_TRUE(has_logits(*model, load_adapter ? "adapted_logits" : "logits"));
  }
  EXPECT_TRUE(throws([&] { nn::save_pretrained(*load(directory), copy.path()); }, "has an adapter"));
}

TEST(HubFiles, AnAdapterKeepsTheBuffersAndParametersThatTrainingChanged) {
  const auto make_model = [] {
    manual_seed(0);
    nn::Sequential model(nn::Linear(4, 6), nn::BatchNorm1d(6), nn::Linear(6, 2));
    model.eval();
    return model;
  };
  nn::Sequential model = make_model(), restored = make_model();
  nn::add_lora(model, {"0"});
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (name == "0.weight" || name == "0.bias" || name == "2.weight") parameter.requires_grad_();
  }
  const Tensor x = randn({8, 4});
  optim::AdamW optimizer(model.parameters(), {.lr = 0.1});
  model.train();
  sum(square(model(x))).backward();
  optimizer.step();
  model.eval();

  const TempDir directory;
  nn::save_lora(model, directory.path());
  const nn::StateDict stored = nn::load_safetensors(directory / "adapter_model.safetensors");
  for (const std::string name :
       {"0.base_layer.weight", "0.base_layer.bias", "1.running_mean", "2.weight"})  // PEFT's names.
    EXPECT_TRUE(stored.contains("base_model.model." + name)) << name;
  EXPECT_FALSE(stored.contains("base_model.model.2.bias"));
  nn::load_lora(restored, directory.path());
  EXPECT_TRUE(same_bits(restored(x), model(x)));
  EXPECT_TRUE(nn::lora_layers(restored)[0].layer->weight.requires_grad());

  nn::Sequential other = make_model();
  nn::add_lora(other, {"2"}, {}, "first");
  EXPECT_TRUE(
      throws([&] { nn::load_lora(other, directory.path()); }, "would change the model's other adapters"));
}

TEST(HubFiles, AnAdapterIsNotSavedWithAWeightThatAlreadyContainsIt) {
  nn::Sequential model(nn::Linear(4, 6));
  nn::add_lora(model, {"0"});
  nn::lora_layers(model)[0].layer->weight.requires_grad_();
  nn::merge_lora(model);
  const TempDir directory;
  EXPECT_TRUE(throws([&] { nn::save_lora(model, directory.path()); }, "is merged"));
}

TEST(HubFiles, AFailedSaveLeavesTheOldAdapterUnchanged) {
  const FixtureCopy directory("gpt2/adapter");
  const Model model = load(fixture("hub/gpt2"));
  nn::add_lora(*model, {"c_fc"}, {.rank = 1});
  const nn::Tokenizer tokenizer(fixture("tokenizers/llama2"));
  {
    const FullDisk full(4000);  // The weights and their configuration fit, and tokenizer.json does not.
    EXPECT_TRUE(
        throws([&] { nn::save_lora(*model, directory.path(), {.tokenizer = &tokenizer}); }, "cannot write"));
  }
  for (const std::string& name : list_files(directory.path()))
    EXPECT_EQ(read_file(directory / name, 1 << 20), read_file(fixture("hub/gpt2/adapter") / name, 1 << 20));
}

TEST(HubFiles, PadTokenIdIsThePaddingIdxOfTheEmbeddingAndIsSaved) {
  const FixtureCopy directory("llama");
  directory.patch("config.json", R"({"pad_token_id": 7})");
  nn::save_pretrained(*load(directory.path()), directory / "copy");
  EXPECT_EQ(dynamic_cast<nn::Llama&>(*load(directory / "copy")).model.embed_tokens.padding_idx, 7);
  directory.patch("config.json", R"({"pad_token_id": 32})");
  EXPECT_TRUE(throws([&] { load(directory.path()); }, "pad_token_id = 32 is out of range"));
}

TEST(HubFiles, GenerationSettingsAreTakenOrRejectedByName) {
  const auto sampling = [](const char* text) { return nn::parse_sampling(parse_json(text)); };
  EXPECT_FALSE(sampling(R"({"temperature": 0.6, "typical_p": 0.5, "num_beams": 1})").temperature);
  const nn::Sampling drawn = sampling(R"({"do_sample": true, "top_p": 0.9, "min_p": 0.05})");
  EXPECT_EQ(std::tuple(drawn.temperature, drawn.top_k, drawn.top_p, drawn.min_p), std::tuple(1, 50, 0.9, 0.05));
  EXPECT_FALSE(sampling(R"({"do_sample": true, "top_k": 0})").top_k);
  EXPECT_TRUE(throws([&] { sampling(R"({"do_sample": true, "typical_p": 0.5})"); }, "typical_p = 0.5 is not"));
  const nn::Sampling forced = nn::parse_sampling(parse_json(R"({"temperature": 0.6, "top_k": 3})"), true);
  EXPECT_EQ(std::tuple(forced.temperature, forced.top_k), std::tuple(0.6, 3));
  EXPECT_EQ(nn::parse_max_new_tokens(parse_json(R"({"max_length": 20, "max_new_tokens": 3})"), 5), 3);
  EXPECT_EQ(nn::parse_max_new_tokens(parse_json(R"({"max_length": 20})"), 5), 15);
  EXPECT_TRUE(throws([&] { sampling(R"({"forced_bos_token_id": 0})"); }, "forced_bos_token_id = 0 is not"));

  const FixtureCopy directory("gpt2");
  directory.patch("generation_config.json", R"({"num_beams": 4})");
  const nn::Pretrained pretrained(directory.path());  // It can still be trained.
  EXPECT_TRUE(
      throws([&] { pretrained.sampling(); }, "generation_config.json: num_beams = 4 is not implemented"));
}

TEST(HubFiles, SettingsThatAreNotImplementedOrDoNotFitAreRejectedByName) {
  for (const auto& [name, changes, message] : std::vector<std::array<const char*, 3>>{
           {"gpt2", R"({"model_type": "bert"})", R"(config.json: model_type = "bert" is not implemented)"},
           {"gpt2", R"({"architectures": ["GPT2ForSequenceClassification"]})",
            "GPT2ForSequenceClassification is not"},
           {"gpt2", R"({"activation_function": "relu"})", R"(activation_function = "relu" is not)"},
           {"gpt2", R"({"scale_attn_by_inverse_layer_idx": true})", "scale_attn_by_inverse_layer_idx = true"},
           {"gpt2", R"({"n_layer": 1})", "has no h.1."},
           {"gpt2", R"({"n_layer": 3})", "the weights lack transformer.h.2.ln_1.weight"},
           {"gpt2", R"({"n_layer": 1000000000})", "1000000000 layers of width 20 do not fit"},
           {"gpt2", R"({"n_embd": 900000000})", "do not fit"},
           {"gpt2", R"({"vocab_size": 1000000000})", "wte.weight is f32 [32, 12], but config.json needs"},
           {"gpt2", R"({"n_head": "3"})", "'n_head' must be a 64-bit integer"},
           {"gpt2", R"({"n_head": 0})", "'n_head' must be from 1"},
           {"gpt2", R"({"tie_word_embeddings": false})", "the weights lack lm_head.weight"},
           {"llama", R"({"tie_word_embeddings": true})", "differ, though config.json ties them"},
           {"llama", R"({"hidden_act": "gelu"})", "hidden_act"},
           {"llama", R"({"is_causal": false})", "is_causal = false"},
           {"llama", R"({"sliding_window": 4})", "sliding_window = 4"},
           {"llama", R"({"quantization_config": {"bits": 4}})", "quantization_config"},
           {"llama", R"({"rope_parameters": {"rope_type": "dynamic"}})", R"(rope_type = "dynamic" is not)"},
           {"llama", R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "partial_rotary_factor = 0.5"},
           {"llama", R"({"rope_parameters": {"low_freq_factor": null}})", "'low_freq_factor' is missing"},
           {"qwen2", R"({"use_sliding_window": true})", "use_sliding_window = true"},
           {"qwen2", R"({"layer_types": ["sliding_attention"]})", "sliding_attention"},
           {"qwen2", R"({"model_type": "llama"})", "has no model.layers.0.self_attn.k_proj.bias"}}) {
    const FixtureCopy directory(name);
    directory.patch("config.json", changes);
    EXPECT_TRUE(throws([&] { load(directory.path()); }, message));
  }
}

TEST(HubFiles, AdaptersThatAreNotImplementedOrDoNotFitAreRejectedAndChangeNothing) {
  const Model model = load(fixture("hub/gpt2"));
  for (const auto& [changes, message] : std::vector<std::array<const char*, 2>>{
           {R"({"peft_type": "IA3"})", R"(adapter_config.json: peft_type = "IA3" is not implemented)"},
           {R"({"use_dora": true})", "use_dora = true is not"},
           {R"({"bias": "all"})", R"(bias = "all" is not)"},
           {R"({"modules_to_save": ["lm_head"]})", "modules_to_save"},
           {R"({"init_lora_weights": "pissa"})", "init_lora_weights"},
           {R"({"a_later_setting": 1})", "a_later_setting"},
           {R"({"target_modules": ["wte"]})", "LoRA on Embedding is not implemented"},
           {R"({"target_modules": ["q_proj"]})", "names no layer of this Gpt2"},
           {R"({"target_modules": "("})", "adapter_config.json"},
           {R"({"target_modules": "all-linear"})",
            "lacks base_model.model.transformer.h.0.mlp.c_fc.lora_A.weight"},
           {R"({"target_modules": ["c_proj"]})", "c_attn.lora_A.weight is not part of"},
           {R"({"r": 4})", "is f32 [2, 12], but rank 4 on this model needs"}}) {
    const FixtureCopy directory("gpt2/adapter");
    directory.patch("adapter_config.json", changes);
    EXPECT_TRUE(throws([&] { nn::load_lora(*model, directory.path()); }, message));
    EXPECT_TRUE(nn::lora_layers(*model).empty());
  }
  const Model llama = load(fixture("hub/llama"));
  llama->head().weight.assign(llama->head().weight.value() * 2);
  EXPECT_TRUE(
      throws([&] { nn::load_lora(*llama, fixture("hub/llama/adapter")); }, "base_layer.weight differs"));
}

TEST(HubFiles, ThePatternThatComesFirstInTheFileWins) {
  const FixtureCopy directory("gpt2/adapter");
  directory.patch("adapter_config.json", R"({"alpha_pattern": null, "merge_weights": true})");
  const std::string remainder = read_file(directory / "adapter_config.json", 1 << 20).substr(1);
  for (const auto& [patterns, alpha] :
       {std::pair(R"("c_attn": 50, "0.attn.c_attn": 7)", 50), {R"("0.attn.c_attn": 7, "c_attn": 50)", 7}}) {
    write_file(directory / "adapter_config.json",
               fmt::format(R"({{"alpha_pattern": {{{}}},{})", patterns, remainder));
    const Model model = load(fixture("hub/gpt2"));
    nn::load_lora(*model, directory.path());
    EXPECT_EQ(nn::lora_layers(*model)[0].lora->options.alpha, alpha);
  }
}

TEST(HubFiles, AConfigAsAnEditorSavesItReadsAsACleanOne) {
  const FixtureCopy directory("gpt2");
  directory.patch("config.json", R"({"n_positions": 2.4e1})");
  write_file(directory / "config.json",
             "\xEF\xBB\xBF\r\n" + read_file(directory / "config.json", 1 << 20) + "\r\n");
  EXPECT_EQ(load(directory.path())->positions(), 24);
}

TEST(HubFiles, MissingAndDamagedFilesAreNamed) {
  const FixtureCopy directory("llama");
  const auto rejected = [&](std::string_view message) {
    return throws([&] { load(directory.path()); }, message);
  };
  const std::string part = "model-00002-of-00002.safetensors", index = "model.safetensors.index.json";
  fs::resize_file(directory / part, fs::file_size(directory / part) - 1);
  EXPECT_TRUE(rejected("truncated"));
  fs::remove(directory / part);
  EXPECT_TRUE(rejected("has no " + part));
  directory.patch(index, R"({"weight_map": {"a": "../model.safetensors"}})");
  EXPECT_TRUE(rejected("not the name of a safetensors file in the directory"));
  fs::rename(directory / index, directory / "pytorch_model.bin");
  EXPECT_TRUE(rejected("pytorch_model.bin is not implemented"));
  EXPECT_TRUE(throws([&] { load(directory / "config.json"); }, "is a file; pass the directory"));
  EXPECT_TRUE(throws([&] { load(directory / "adapter"); }, "has no config.json"));
}

TEST(HubFiles, ASaveThatFailsLeavesTheOldModel) {
  const FixtureCopy directory("llama");
  const Model other = load(fixture("hub/gpt2"));
  const std::vector<std::string> before = list_files(directory.path());
  {
    const FullDisk full(4000);
    EXPECT_TRUE(throws([&] { nn::save_pretrained(*other, directory.path()); }, "cannot write"));
  }
  {
    const FullDisk full(2000);  // The parts fit, and the index does not.
    EXPECT_TRUE(
        throws([&] { nn::save_pretrained(*other, directory.path(), {.max_file_bytes = 1}); }, "cannot write"));
  }
  EXPECT_EQ(list_files(directory.path()), before);
  EXPECT_EQ(load(directory.path())->type_name(), "Llama");
}

/// Sets an environment variable for the length of a scope.
class ScopedVariable : public Scope {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* const old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ~ScopedVariable() override { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

TEST(HubCache, FollowsTheVariablesAndReportsTheDownloadCommand) {
  const TempDir root;
  const ScopedVariable a("HF_HUB_CACHE", ""), b("HUGGINGFACE_HUB_CACHE", ""), c("HF_HOME", ""),
      d("XDG_CACHE_HOME", "");
  const ScopedVariable e("HOME", root.path());
  for (const auto& [name, value, cache] :
       std::vector<std::array<std::string, 3>>{{"HOME", root.path(), ".cache/huggingface/hub"},
                                               {"XDG_CACHE_HOME", root / "x", "x/huggingface/hub"},
                                               {"HF_HOME", "~/h", "h/hub"},
                                               {"HUGGINGFACE_HUB_CACHE", root / "old", "old"},
                                               {"HF_HUB_CACHE", root / "new", "new"}}) {
    setenv(name.c_str(), value.c_str(), 1);  // Each wins over those before.
    const auto is_missing = [] { return throws([] { load("me/tiny-1.0"); }, "run: hf download me/tiny-1.0"); };
    EXPECT_TRUE(is_missing());
    const fs::path repository = root / cache / "models--me--tiny-1.0", snapshot = repository / "snapshots/0a1b";
    ensure_directory(repository / "refs");
    ensure_directory(snapshot);
    write_file(repository / "refs/main", "0a1b");
    for (const char* file : {"config.json", "model.safetensors"}) {
      EXPECT_TRUE(is_missing());
      fs::create_symlink(fixture("hub/gpt2") / file, snapshot / file);
    }
    EXPECT_EQ(nn::Pretrained("me/tiny-1.0").folder(), snapshot);
  }
  for (const char* path : {"./nowhere", "/nowhere", "a/b/c", "../x"})
    EXPECT_TRUE(throws([&] { nn::find_in_hub(path); }, "there is no such directory"));
}

}  // namespace
}  // namespace cairn::test
