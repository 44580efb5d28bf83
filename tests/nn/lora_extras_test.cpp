// LoRA on a language model, and in a training save.
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/nn/lora.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

TEST(Lora, ErrorsNameTheCauseAndChangeNothing) {
  nn::Gpt2 model({.vocab = 7, .positions = 4, .width = 4, .layers = 1, .heads = 1});
  EXPECT_TRUE(throws(
      [&] {
        nn::add_lora(model, {"c_fc", "q_proj"});
      },
      "'q_proj' names no layer; there are c_attn, c_fc, c_proj, lm_head"));
  EXPECT_TRUE(throws([&] { nn::add_lora(model, {"proj"}); }, "'proj' names no layer"));
  EXPECT_TRUE(throws([&] { nn::add_lora(model, {"wte"}); }, "not a Linear but Embedding"));
  EXPECT_TRUE(throws([&] { nn::add_lora(model, {}); }, "no targets"));
  EXPECT_TRUE(throws([&] { nn::add_lora(model, {"c_fc"}, {.rank = 0}); }, "the rank must be"));
  EXPECT_TRUE(throws([&] { nn::add_lora(model, {"c_fc"}, {.dropout = 2}); }, "dropout must be"));
  EXPECT_TRUE(throws([&] { nn::add_lora(model, {"c_fc"}, {}, "a.b"); }, "contain a dot"));
  EXPECT_TRUE(nn::lora_layers(model).empty());
  EXPECT_TRUE(model.lm_head.weight.requires_grad());
  EXPECT_EQ(nn::find_linears(model, {"all-linear", "c_fc"}).size(), 4);

  nn::add_lora(model, {"c_fc", "lm_head"});
  EXPECT_TRUE(throws([&] { nn::add_lora(model, {"c_attn"}); }, "already has an adapter called 'default'"));
  EXPECT_TRUE(throws([&] { nn::activate_lora(model, {"other"}); }, "no adapter called 'other'"));
  EXPECT_TRUE(throws([&] { nn::merge_lora(model); }, "transformer.wte.weight and lm_head.weight are tied"));
  for (const nn::LoraLayer& site : nn::lora_layers(model)) EXPECT_TRUE(site.lora->applies());
}

TEST(Lora, TrainingStateIsNeitherSavedNorLoadedWhileMerged) {
  const TempDir directory;
  nn::Sequential model(nn::Linear(6, 10));
  nn::add_lora(model, {"0"}, {.rank = 2});
  optim::TrainingState training_state;
  training_state.add("model", model).save(directory / "save");
  nn::merge_lora(model);
  const std::string_view message = "'0.lora_default' is merged";
  EXPECT_TRUE(throws([&] { training_state.save(directory / "save"); }, message));
  EXPECT_TRUE(throws([&] { training_state.load(directory / "save"); }, message));
}

}  // namespace
}  // namespace cairn::test
