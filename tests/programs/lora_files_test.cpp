// Which adapter, tokenizer, chat template and generation settings cairn-lora takes from its directories.
#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/tensor/file.h"
#include "tests/programs/gpt_fixture.h"

namespace cairn::test {
namespace {

class LoraFiles : public testing::Test {
 protected:
  /// The base has the tokens of ChatML and no chat template, and its end token is not the end of a turn.
  void SetUp() override {
    manual_seed(0);
    nn::Llama model({.vocab = 512, .width = 32, .hidden = 32, .layers = 1, .heads = 2, .init_std = 0.2});
    nn::save_pretrained(model, directory / "base");
    fs::copy(fixture("tokenizers/smollm2/tokenizer.json"), directory / "base");
    write_json(directory / "base/tokenizer_config.json", {{"tokenizer_class", "GPT2Tokenizer"}});
    write_file(directory / "text", "A heap of stones");
  }

  std::string run_command(const std::string& arguments, int expected_status = 0) {
    const Outcome outcome = Program("cairn-lora", arguments, directory.path()).finish();
    EXPECT_EQ(outcome.status, expected_status) << arguments << '\n' << outcome.output;
    return outcome.output;
  }
  double evaluate_loss(const std::string& arguments) {
    return parse_number_after(run_command("eval " + arguments), "\"loss\": ");
  }

  TempDir directory;
};

TEST_F(LoraFiles, AnAdaptersChatTemplateIsUsedAndExportedByTrainAndMerge) {
  write_file(directory / "chats",
             R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]})");
  run_command("train --model base --data text --out start --steps 1");
  const nn::Tokenizer tokenizer(fixture("tokenizers/smollm2"));
  write_file(directory / "start/chat_template.jinja", tokenizer.chat_template());
  run_command("train --model base --adapter start --data chats --out adapter --epochs 60 --lr 0.01");
  EXPECT_EQ(run_command("generate --model base --adapter adapter --chat --prompt Hi"), "Hello\n");

  run_command("merge --model base --adapter adapter --out merged");
  EXPECT_EQ(run_command("generate --model merged --chat --prompt Hi"), "Hello\n");
  EXPECT_NEAR(evaluate_loss("--model merged --data chats"),
              evaluate_loss("--model base --adapter adapter --data chats"), 1e-4);
  EXPECT_EQ(nn::Pretrained(directory / "merged").end_tokens(),
            (std::vector{tokenizer.id_of("<|endoftext|>").value(), tokenizer.id_of("<|im_end|>").value()}));
}

TEST_F(LoraFiles, AnAdapterInTheModelsDirectoryIsUsedByEveryCommand) {
  run_command("train --model base --data text --out adapter --steps 5 --lr 0.01");
  const double expected_loss = evaluate_loss("--model base --adapter adapter --data text");
  ASSERT_LT(expected_loss, evaluate_loss("--model base --data text") - 0.1);
  fs::copy(directory / "base", directory / "both");
  for (const char* name : {"adapter_config.json", "adapter_model.safetensors"})
    fs::copy(directory / "adapter" / name, directory / "both");

  EXPECT_EQ(evaluate_loss("--model both --data text"), expected_loss);
  EXPECT_EQ(evaluate_loss("--model both --adapter both --data text"), expected_loss);
  EXPECT_EQ(run_command("generate --model both --prompt A"),
            run_command("generate --model base --adapter adapter --prompt A"));
  run_command("merge --model both --out merged");
  EXPECT_NEAR(evaluate_loss("--model merged --data text"), expected_loss, 1e-4);
  run_command("train --model both --data text --out continued --steps 1 --lr 1e-9");
  EXPECT_NEAR(evaluate_loss("--model base --adapter continued --data text"), expected_loss, 1e-4);
  EXPECT_TRUE(
      has(run_command("eval --model both --adapter adapter --data text", 1), "conflicts with the adapter"));
  EXPECT_TRUE(has(run_command("train --model both --data text --out other --rank 4", 1), "--rank conflicts"));
}

TEST_F(LoraFiles, SampleUsesAGenerationConfigThatHasNoDoSample) {
  const std::string command = "generate --model base --prompt A --seed 1 ";
  const std::string expected = run_command(command + "--temperature 3 --top-k 4 --max-new-tokens 9");
  write_file(directory / "base/generation_config.json",
             R"({"temperature": 3, "top_k": 4, "max_new_tokens": 9})");
  EXPECT_EQ(run_command(command + "--sample"), expected);
  EXPECT_NE(run_command(command), expected);
}

}  // namespace
}  // namespace cairn::test
