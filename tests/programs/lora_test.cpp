#include "cairn/autograd/ops/factories.h"
#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/tensor/file.h"
#include "tests/programs/gpt_fixture.h"
#include "tests/support/full_disk.h"

namespace cairn::test {
namespace {

const std::string kTrain = "train --model base --data data --batch 2 --rank 2 --lr 0.01 --dropout 0.1 ";

class Lora : public testing::Test {
 protected:
  /// The base model is what cairn-gpt saves.
  void make_base(const std::string& arch) {
    std::string text;
    for (int i = 1; i <= 60; ++i) text += fmt::format("{} is even or odd?\n{}", i, '\0');
    write_file(dir / "text", text);
    copy_trained_model(
        "--layers 2 --width 32 --heads 2 --seq 32 --batch 2 --steps 60 --lr 0.02 --text text --arch " + arch,
        text, dir / "base");
    std::string lines;
    for (int i = 0; i < 9; ++i)
      lines += fmt::format(R"({{"prompt": "{}?", "completion": "{}"}})"
                           "\n",
                           i, i % 2 == 0 ? "even" : "odd");
    write_file(dir / "data", lines);
  }

  std::string run(const std::string& arguments, int status = 0) {
    const Outcome outcome = Program("cairn-lora", arguments, dir.path()).finish();
    EXPECT_EQ(outcome.status, status) << arguments << '\n' << outcome.output;
    return outcome.output;
  }
  void expect_error(const std::string& arguments, std::string_view message) {
    EXPECT_TRUE(has(run(arguments, 1), message)) << arguments;
  }
  Json eval(const std::string& arguments) {
    const std::string output = run("eval " + arguments);
    return parse_json(output.substr(output.rfind('\n', output.size() - 2) + 1));
  }
  std::string weights(const std::string& adapter) {
    return read_file(dir / adapter / "adapter_model.safetensors", 1 << 20);
  }

  TempDir dir;
};

TEST_F(Lora, TrainsGeneratesAndMerges) {
  make_base("llama");
  const std::string output = run(kTrain + "--out adapter --epochs 40 --alpha 4 --rslora --log log");
  EXPECT_TRUE(has(output, "8 examples with 1 more held out"));
  EXPECT_TRUE(has(output, "160/160"));
  EXPECT_LT(parse_number_after(output, "Held-out loss after: "),
            parse_number_after(output, "Held-out loss before: "));
  const Json config = read_json_object(dir / "adapter/adapter_config.json");
  EXPECT_EQ(config["use_rslora"], true);
  EXPECT_EQ(config["target_modules"].size(), 7);

  const Json adapted = eval("--model base --adapter adapter --data data");
  EXPECT_EQ(adapted["tokens"], 5 * 5 + 4 * 4);  // The completions, each with its end token.
  EXPECT_LT(adapted["loss"], eval("--model base --data data")["loss"]);
  run("merge --model base --adapter adapter --out merged");
  EXPECT_NEAR(eval("--model merged --data data --batch 4")["loss"], adapted["loss"], 1e-4);
  const std::string text = run("generate --model base --adapter adapter --prompt 2?");
  EXPECT_TRUE(text == "even\n" || text == "odd\n") << text;
  EXPECT_EQ(run("generate --model merged --prompt 2?"), text);

  // The base has learnt what follows this prompt, so rounding does not decide it; the temperature makes it
  // depend on the seed.
  const std::string sampled =
      "generate --model base --prompt 7 --max-new-tokens 20 --temperature 5 --top-k 50 --top-p 0.9 --seed ";
  EXPECT_EQ(run(sampled + "1"), run(sampled + "1"));
  EXPECT_NE(run(sampled + "1"), run(sampled + "2"));

  const std::string greedy = "generate --model base --prompt 7 --max-new-tokens 20 ";
  const std::string baseline = run(greedy), penalized = run(greedy + "--repetition-penalty 0.01");
  EXPECT_NE(penalized, baseline);
  write_file(dir / "base/generation_config.json", R"({"repetition_penalty": 0.01})");
  EXPECT_EQ(run(greedy), penalized);
  EXPECT_EQ(run(greedy + "--repetition-penalty 1"), baseline);
  const std::string drawn = run(sampled + "1");
  write_file(dir / "base/generation_config.json",
             R"({"repetition_penalty": 0.01, "do_sample": true, "temperature": 5, "top_p": 0.9})");
  EXPECT_EQ(run(greedy + "--sample --seed 1"), drawn);
  EXPECT_TRUE(has(run(greedy), "--sample draws them"));
}

TEST_F(Lora, EvalIsTheMeanNextTokenLossAndTokenizePrintsIds) {
  make_base("gpt2");
  write_file(dir / "text", "\uFEFFcaf\xC3\xA9 au lait\r\n");
  const std::vector<int64_t> ids = parse_json(run("tokenize --model base --data text"));
  EXPECT_EQ(ids, (std::vector<int64_t>{99, 97, 102, 0xC3, 0xA9, 32, 97, 117, 32, 108, 97, 105, 116, 10}));
  const Tensor tokens = tensor(ids).unsqueeze(0);
  const double loss =
      nn::load_pretrained(dir / "base")->loss(tokens.slice(1, 0, -1), tokens.slice(1, 1)).item();
  const Json result = eval("--model base --data text --seq 14");
  EXPECT_NEAR(result["loss"], loss, 1e-5);
  EXPECT_EQ(result["tokens"], 13);
  EXPECT_EQ(eval("--model base --data data --seq 5")["truncated"], 5);
}

TEST_F(Lora, MemoryFlagsAndResumingChangeNoBit) {
  make_base("gpt2");
  for (const std::string dtype : {"f32", "bf16"}) {
    const std::string flags = fmt::format("{}--targets c_attn,mlp.c_proj --dtype {}", kTrain, dtype);
    run(flags + " --out baseline --epochs 2 --checkpoint none --overwrite");
    run(fmt::format("{} --out lean --epochs 1 --checkpoint full --offload host --overwrite --save {}", flags,
                    dtype));
    EXPECT_NE(weights("lean"), weights("baseline"));
    run("train --epochs 2 --resume " + dtype);
    EXPECT_EQ(weights("lean"), weights("baseline"));
  }
  // The base may move, but another of the same shapes will not do.
  run("merge --model base --adapter baseline --out merged");
  expect_error("train --resume f32 --model merged", "--model merged is not what the run in f32 was trained on");
  fs::rename(dir / "base", dir / "moved");
  run("train --resume f32 --model moved --out other");
  fs::rename(dir / "moved", dir / "base");
  write_file(dir / "data", R"({"text": "other"})");
  expect_error("train --resume f32", "is not what the run in f32 was trained on");
}

TEST_F(Lora, MergingIntoABf16BasePreservesASmallAdapter) {
  make_base("llama");
  nn::save_pretrained(*nn::load_pretrained(dir / "base", {.dtype = DType::bf16}), dir / "half",
                      {.base = dir / "base"});
  run("train --model half --data data --out adapter");
  run("merge --model half --adapter adapter --out merged");
  EXPECT_NEAR(eval("--model merged --data data")["loss"],
              eval("--model half --adapter adapter --data data")["loss"], 1e-5);
  run("merge --model half --adapter adapter --out merged --dtype stored --overwrite");
  EXPECT_EQ(nn::Pretrained(dir / "merged").dtype(), DType::bf16);
}

TEST_F(Lora, APromptMayBeEmptyOrStartWithDashes) {
  nn::Llama model({.vocab = 512, .width = 32, .hidden = 32, .layers = 1, .heads = 2, .init_std = 0.2});
  nn::save_pretrained(model, dir / "base");
  fs::copy(fixture("tokenizers/gpt2"), dir / "base");
  const std::string command = "generate --model base --max-new-tokens 8 --prompt ";
  const std::string empty_prompt_output = run(command + "<|endoftext|>");
  EXPECT_EQ(run(command + "''"), empty_prompt_output);
  EXPECT_NE(run(command + "---"), empty_prompt_output);
  expect_error(command + "--chat", "the value is missing before --chat");
}

TEST_F(Lora, TwoRanksTrainTheAdapterOfOne) {
  if (std::getenv("MPIEXEC") == nullptr) GTEST_SKIP() << "MPIEXEC does not name an mpirun";
  make_base("llama");
  const std::string flags = "train --model base --data data --rank 2 --lr 0.001 --epochs 2 ";
  run(flags + "--out one --batch 6");
  const double loss = eval("--model base --adapter one --data data")["loss"];
  for (const char* scaling_flags : {"--batch 3 --zero 3", "--batch 6 --tensor-parallel 2"}) {
    const Outcome outcome =
        Program("cairn-lora", flags + "--overwrite --out two " + scaling_flags, dir.path(), 0, 2).finish();
    EXPECT_EQ(outcome.status, 0) << outcome.output;
    EXPECT_NEAR(eval("--model base --adapter two --data data")["loss"], loss, 1e-4) << scaling_flags;
  }
}

TEST_F(Lora, CtrlCSavesTheRunAndLeavesTheOldAdapter) {
  make_base("llama");
  run(kTrain + "--out adapter");
  const std::string old = weights("adapter");
  Program program("cairn-lora", kTrain + "--out adapter --overwrite --steps 100000000", dir.path());
  program.wait_for("tokens/s");
  program.send(SIGINT);
  const Outcome outcome = program.finish();
  EXPECT_EQ(outcome.status, 128 + SIGINT);
  EXPECT_TRUE(has(outcome.output, "cairn-lora train --resume cairn-lora-train-run-2"));
  EXPECT_EQ(weights("adapter"), old);
}

TEST_F(Lora, ChatsTrainAndAnswer) {
  nn::Llama model({.vocab = 512, .width = 32, .hidden = 32, .layers = 1, .heads = 2, .init_std = 0.2});
  nn::save_pretrained(model, dir / "base");
  fs::copy(fixture("tokenizers/smollm2"), dir / "base");
  write_file(dir / "data",
             R"({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]})");
  run("train --model base --data data --out adapter --epochs 60 --lr 0.01");
  EXPECT_EQ(run("generate --model base --adapter adapter --chat --prompt Hi"), "Hello\n");
}

TEST_F(Lora, InvalidArgumentsAreRejectedAndModifyNoFile) {
  make_base("gpt2");
  run(kTrain + "--out adapter");
  expect_error("tune", "'tune' is not train, eval");
  expect_error("train --model base --data data", "--out is needed");
  expect_error("eval --model no-such-owner/model --data data", "hf download no-such-owner/model");
  expect_error(kTrain + "--out a --targets q_proj", "'q_proj' names no layer; there are c_attn");
  expect_error(kTrain + "--out a --adapter adapter", "--rank conflicts with --adapter");
  expect_error(kTrain + "--out a --epochs 2 --steps 3", "not both");
  expect_error(kTrain + "--out a --seq 33", "--seq 33 is more than the model's 32 positions");
  expect_error(kTrain + "--out a --log data", "would overwrite data");
  expect_error(kTrain + "--out a --log base/config.json", "would overwrite base/config.json");
  expect_error(kTrain + "--out adapter --overwrite --log adapter/adapter_model.safetensors",
               "would overwrite a file of --out");
  for (const std::string name : {"config.json", "vocab.json"}) {
    ensure_directory(dir / "existing");
    write_file(dir / "existing" / name, "existing");
    expect_error("merge --model base --adapter adapter --out existing", "already contains " + name);
    EXPECT_EQ(read_file(dir / "existing" / name, 100), "existing");
    fs::remove(dir / "existing" / name);
  }
  fs::copy(dir / "base", dir / "mixed");
  fs::copy(fixture("tokenizers/llama3"), dir / "mixed",
           fs::copy_options::recursive | fs::copy_options::overwrite_existing);
  expect_error("train --model mixed --data data --out a", "but the model has only 256");
  expect_error(kTrain + "--out base", "--out base would overwrite base");
  expect_error(kTrain + "--out text", "--out: text: cannot create the ");
  expect_error(kTrain + "--out a --data text", "--data takes one value, but was given both 'data' and 'text'");
  expect_error("eval --model base --data data --data text", "--data takes one value");
  expect_error("generate --model base --prompt a --prompt b", "--prompt takes one value");
  expect_error("generate --model base --prompt a --chat", "chat template");
  expect_error("generate --model base --prompt " + std::string(33, 'a'), "is longer than the model's 32");
  std::ofstream(dir / "data", std::ios::app) << "{\"prompt\": \n";
  expect_error(kTrain + "--out a", "line 10");
  EXPECT_FALSE(fs::exists(dir / "a"));

  run("merge --model base --adapter adapter --out merged");
  EXPECT_TRUE(has(Program("cairn-gpt", "--steps 1 --save merged", dir.path()).finish().output,
                  "--save merged already contains config.json"));
  expect_error("train --model base --data text --out merged --overwrite", "--out merged contains config.json");
}

TEST_F(Lora, NoCommandOverwritesItsInputsOrAnotherModel) {
  make_base("llama");
  run(kTrain + "--out adapter --save none");
  fs::copy(dir / "base", dir / "other");
  fs::create_directory_symlink("base", dir / "link");
  const Files before = read_files(dir.path());
  const std::string merge = "merge --model base --adapter adapter --out ";
  for (const std::string out : {"base/.", "base/new/..", "missing/../link", "adapter"})
    expect_error(merge + out + " --overwrite", "which is an input");
  expect_error(merge + "other", "--out other already contains config.json");
  expect_error(merge + "other/new/..", "already contains config.json");
  expect_error(kTrain + "--out new --save base --overwrite", "which is an input");
  expect_error(kTrain + "--out new --save other", "--save other already contains manifest.json");
  expect_error("train --model base --data data --adapter adapter --out adapter --overwrite",
               "which is an input");
  EXPECT_TRUE(read_files(dir.path()) == before);
  run(merge + "other --overwrite");
  EXPECT_NE(read_files(dir / "other").at("model.safetensors"), before.at("base/model.safetensors"));
}

TEST_F(Lora, ResumingDetectsAChangeToTheLastWeightOrTheTokenizer) {
  make_base("llama");
  run(kTrain + "--out adapter --steps 1 --save run");
  const std::string resume = "train --resume run --save run --steps 2";
  const Files base = read_files(dir / "base");
  std::string weights = base.at("model.safetensors");
  weights[weights.size() / 2] ^= 1;
  write_file(dir / "base/model.safetensors", weights);
  expect_error(resume, "--model base is not what the run in run was trained on");
  write_file(dir / "base/model.safetensors", base.at("model.safetensors"));

  Json tokenizer = parse_json(base.at("tokenizer.json"));
  std::swap(tokenizer["model"]["vocab"]["e"], tokenizer["model"]["vocab"]["o"]);
  write_json(dir / "base/tokenizer.json", tokenizer);
  expect_error(resume, "the tokenizer of --model base is not what the run in run was trained on");
  write_file(dir / "base/tokenizer.json", base.at("tokenizer.json"));
  run(resume);
}

TEST_F(Lora, ResumingDoesNotRereadTheStartingAdapterOrItsTokenizer) {
  make_base("llama");
  run(kTrain + "--out start --alpha 3 --targets q_proj");
  Json tokenizer = read_json_object(dir / "base/tokenizer.json");
  std::swap(tokenizer["model"]["vocab"]["e"], tokenizer["model"]["vocab"]["o"]);
  write_json(dir / "start/tokenizer.json", tokenizer);
  const std::string flags = "train --model base --data data --adapter start ";
  run(flags + "--out expected --steps 4");
  run(flags + "--out actual --steps 2 --save run");
  fs::remove_all(dir / "start");
  run(flags + "--resume run --steps 4");
  Files expected = read_files(dir / "expected"), actual = read_files(dir / "actual");
  expected.erase(".cairn-run-id");
  actual.erase(".cairn-run-id");
  EXPECT_TRUE(actual == expected);
}

// The fixture is the working directory of release 0.1.0 after:
//   cairn-lora train --model base --data data --out adapter --rank 2 --lr 0.01 --steps 2 --save run
TEST_F(Lora, ASaveOfFormatVersion1Resumes) {
  fs::copy(fixture("lora-save-v1"), dir.path(), fs::copy_options::recursive);
  run("train --resume run --save run --steps 4");
  run("train --model base --data data --out baseline --rank 2 --lr 0.01 --steps 4");
  EXPECT_NEAR(eval("--model base --adapter adapter --data data")["loss"],
              eval("--model base --adapter baseline --data data")["loss"], 1e-4);
}

TEST_F(Lora, AFailedSaveDoesNotCostTheFinishedAdapter) {
  make_base("llama");
  run(kTrain + "--out expected --steps 3 --save none");
  const FullDisk full_disk(weights("expected").size() + 1024);  // The optimizer's state is twice as large.
  expect_error(kTrain + "--out adapter --steps 3 --save run --save-every 1", "step 3 was not saved");
  EXPECT_EQ(weights("adapter"), weights("expected"));
}

}  // namespace
}  // namespace cairn::test
