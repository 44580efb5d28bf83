#include "cairn/extras/text/dataset.h"

#include <numeric>

#include "cairn/extras/text/chat.h"
#include "cairn/extras/train/loader.h"
#include "tests/text/fixture_tokenizers.h"

namespace cairn::test {
namespace {

using nn::TextDataset;
using Texts = std::vector<std::string>;

class TextData : public testing::Test {
 protected:
  TextDataset read(std::string_view text, int64_t seq = 200, std::string_view name = "data.jsonl") {
    write_file(directory_ / name, text);
    return {directory_ / name, tokenizer_, {.seq = seq}};
  }

  /// The text of each example's targets.
  Texts targets(const TextDataset& data) {
    Texts texts;
    for (int64_t i = 0; i < data.size(); ++i) {
      Ids ids = data.collate({i}).targets.to_vector<int64_t>();
      std::erase(ids, -100);
      EXPECT_EQ(std::ssize(ids), data.target_count({i}));
      texts.push_back(tokenizer_.decode(ids));
    }
    return texts;
  }

  static std::string make_numbered_lines(int count) {
    std::string lines;
    for (int i = 0; i < count; ++i) lines += fmt::format("{{\"text\": \"{}\"}}\n", i);
    return lines;
  }

  TempDir directory_;
  nn::Tokenizer tokenizer_ = load_fixture_tokenizer("llama3");
};

TEST_F(TextData, LossCoversTextsCompletionsAndAnswers) {
  const TextDataset data = read(R"({"text": "A stone", "id": 7}
{"prompt": "Q: a", "completion": " heap", "text": null}
{"prompt": "a ", "completion": "stone<|eot_id|>"}
{"text": ""}
{"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}, {"role": "user", "content": "z"}, {"role": "assistant", "content": "w", "tool_calls": []}]}
{"prompt": [{"role": "assistant", "content": "y"}], "completion": [{"role": "assistant", "content": "w"}]})");
  EXPECT_EQ(targets(data), (Texts{"A stone<|eot_id|>", " heap<|eot_id|>", " stone<|eot_id|>",
                                  "y<|eot_id|>w<|eot_id|>", "w<|eot_id|>"}));
  EXPECT_EQ(data.collate({1}).tokens.to_vector<int64_t>(), tokenizer_.encode("Q: a heap"));
  EXPECT_EQ(data.summary().truncated, 0);
}

TEST_F(TextData, BatchesArePaddedOnTheRight) {
  const TextDataset data = read("{\"text\": \"xqz\"}\n{\"prompt\": \"x\", \"completion\": \"q\"}");
  const auto id = [&](std::string_view token) { return tokenizer_.id_of(token).value(); };
  const int64_t start = id("<|begin_of_text|>"), end = id("<|eot_id|>");
  const nn::TextBatch batch = data.collate({0, 1});
  EXPECT_EQ(batch.tokens.shape(), (Shape{2, 4}));
  EXPECT_EQ(batch.tokens.to_vector<int64_t>(),
            (Ids{start, id("x"), id("q"), id("z"), start, id("x"), id("q"), 0}));
  EXPECT_EQ(batch.targets.to_vector<int64_t>(),
            (Ids{id("x"), id("q"), id("z"), end, -100, id("q"), end, -100}));
  EXPECT_EQ(batch.target_count, 6);
  EXPECT_EQ(data.collate({}).targets.to_vector<int64_t>(), Ids{-100});
  EXPECT_TRUE(throws([&] { data.collate({2}); }, "no example 2 among 2"));
}

TEST_F(TextData, PackedBatchesHaveNoPadding) {
  const TextDataset data = read("{\"text\": \"xqz\"}\n{\"prompt\": \"x\", \"completion\": \"q\"}");
  const auto id = [&](std::string_view token) { return tokenizer_.id_of(token).value(); };
  const int64_t start = id("<|begin_of_text|>"), end = id("<|eot_id|>");
  const nn::PackedBatch batch = data.pack({1, 0});
  EXPECT_EQ(batch.tokens.shape(), (Shape{1, 7}));
  EXPECT_EQ(batch.tokens.to_vector<int64_t>(),
            (Ids{start, id("x"), id("q"), start, id("x"), id("q"), id("z")}));
  EXPECT_EQ(batch.targets.to_vector<int64_t>(), (Ids{-100, id("q"), end, id("x"), id("q"), id("z"), end}));
  EXPECT_EQ(batch.document_lengths, (Ids{3, 4}));
  EXPECT_EQ(data.pack({}).targets.to_vector<int64_t>(), Ids{-100});
  EXPECT_EQ(data.pack({}).document_lengths, Ids{1});
}

TEST_F(TextData, EachTokenOfATextFileIsATargetOnce) {
  const std::string text = "xThe path\n\nis {long}.";
  const Ids ids = tokenizer_.encode(text, {.add_special_tokens = false});
  for (const int64_t seq : {1, 3, 4, 1000}) {
    const TextDataset data = read(text, seq, "book.txt");
    const Texts rows = targets(data);
    EXPECT_EQ(std::accumulate(rows.begin(), rows.end(), std::string("x")), text);
    EXPECT_EQ(data.collate({0}).tokens.to_vector<int64_t>(),
              Ids(ids.begin(), ids.begin() + std::min(seq, std::ssize(ids) - 1)));
    EXPECT_EQ(data.summary().tokens, std::ssize(ids));
  }
}

TEST_F(TextData, CountsTruncatedExamples) {
  const std::string late = R"({"prompt": "xxxxx", "completion": "q"})";
  const TextDataset data = read("{\"text\": \"xxx\"}\n{\"text\": \"qqqq\"}\n" + late, 4);
  EXPECT_EQ(targets(data), (Texts{"xxx<|eot_id|>", "qqqq"}));
  EXPECT_EQ(data.summary().examples, 3);
  EXPECT_EQ(data.summary().truncated, 2);
  EXPECT_EQ(data.summary().dropped, 1);
  EXPECT_TRUE(throws([&] { read(late, 4); }, "the first target is past a seq of 4"));
}

TEST_F(TextData, AcceptsByteOrderMarksAndAllLineEnds) {
  const Texts clean = {"a<|eot_id|>", "b<|eot_id|>"};
  for (const char* name : {"data.jsonl", "data.txt", "data"}) {
    EXPECT_EQ(targets(read("\xEF\xBB\xBF\r\n { \"text\": \"a\"} \r\n \t\r\n{\"text\":\"b\"}", 9, name)), clean);
  }
  EXPECT_EQ(targets(read("\xEF\xBB\xBFx\r\nq\rz", 9, "a.txt")), Texts{"\nq\nz"});
}

TEST_F(TextData, ABadLineIsReportedWithItsNumber) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"text": "a)", "invalid JSON"},
      {"{\"text\": \"caf\xE9\"}", "the byte 0xE9 is not UTF-8"},
      {R"({"text": 3})", "'text' must be a string"},
      {R"({"input": "a"})", "it must be an object with 'text'"},
      {R"("text")", "it must be an object with 'text'"},
      {R"([{"text": "a"}])", "JSON Lines has one complete object on each line"},
      {R"({"prompt": "a"})", "'completion' is missing"},
      {R"({"completion": "a"})", "'prompt' is missing"},
      {R"({"messages": []})", "chat: there are no messages"},
      {R"({"messages": [{"role": "user", "content": "a"}]})", "there is no message of the assistant"},
      {R"({"messages": [{"role": "gpt", "content": "a"}]})", "message 1: the role 'gpt'"},
      {R"({"messages": [{"role": "assistant", "content": null}]})", "message 1: 'content' must be a string"},
      {R"({"messages": [{"role": "assistant", "content": "a", "weight": 0}]})", "message 1: 'weight' = 0"},
      {R"({"messages": [{"role": "assistant", "tool_calls": [1]}]})", "message 1: 'tool_calls' is not"}};
  for (const auto& entry : cases) {
    EXPECT_TRUE(throws([&] { read(make_numbered_lines(1) + "\n" + entry.first); },
                       fmt::format("data.jsonl: line 3: {}", entry.second)));
  }
  EXPECT_TRUE(throws([&] { read("\n"); }, "it has no example"));
  EXPECT_TRUE(throws([&] { read("x", 9, "a.txt"); }, "it has no example"));
}

TEST_F(TextData, StartAndEndTokensAreNotDuplicated) {
  const auto read_ids = [&](const Json& line) {
    const nn::TextBatch batch = read(line.dump()).collate({0});
    Ids ids = batch.tokens.to_vector<int64_t>();
    ids.push_back(batch.targets.to_vector<int64_t>().back());
    return tokenizer_.decode(ids);
  };
  const std::string bos = "<|begin_of_text|>", eos = "<|eot_id|>", expected = bos + "a heap" + eos;
  for (const std::string& text : {bos + "a heap", "a heap" + eos, expected})
    EXPECT_EQ(read_ids({{"text", text}}), expected);
  EXPECT_EQ(read_ids({{"text", expected + "\n"}}), expected + "\n");
  const Json pair{{"prompt", bos + "a"}, {"completion", " heap" + eos}};
  EXPECT_EQ(read_ids(pair), expected);
  EXPECT_EQ(targets(read(pair.dump())), Texts{" heap" + eos});

  // This post-processor appends the end token itself.
  tokenizer_ = load_patched_tokenizer(
      "llama3", Json{{"post_processor", parse_json(fmt::format(R"({{"type": "TemplateProcessing",
      "single": [{{"Sequence": {{}}}}, {{"SpecialToken": {{"id": "end"}}}}],
      "special_tokens": {{"end": {{"ids": [{}]}}}}}})",
                                                               tokenizer_.eos_id().value()))}}
                    .dump());
  EXPECT_EQ(read_ids({{"text", "a heap"}}), "a heap" + eos);
  EXPECT_EQ(read_ids({{"text", "a heap" + eos}}), "a heap" + eos);
}

TEST_F(TextData, StructuredFilesAreNotReadAsProse) {
  for (const auto& [name, contents, format] : std::vector<std::array<std::string, 3>>{
           {"a.CSV", "1,one\n2,two\n", "CSV"},
           {"a.tsv", "1\tone\n", "TSV"},
           {"pipe", "\xEF\xBB\xBF\"Prompt\"; \"Completion\"\r\na;b\r\n", "CSV"},
           {"a.txt", "id\ttext\n1\ta stone\n", "TSV"},
           {"a.yaml", "- prompt: a\n", "YAML"},
           {"a.txt", "[\n  {\"text\": \"a\"}\n]\n", "a JSON array"},
           {"pipe", "[\"a\", \"b\"]", "a JSON array"},
           {"a.txt", "{'text': 'a'}\n", "Python's text for a dict"},
           {"pipe", "PAR1\x15\xFF", "Parquet"}}) {
    EXPECT_TRUE(throws([&, &name = name, &contents = contents] { read(contents, 9, name); },
                       fmt::format("reading {} is not implemented", format)));
  }
  EXPECT_TRUE(
      throws([&] { read("// exported\n" + make_numbered_lines(3), 9, "pipe"); }, "line 1: invalid JSON"));
  for (const char* prose :
       {"Answer, he said, or go.\nShe went, then, at once.\n", "[1] A note [2]", "Text\nmore"})
    EXPECT_EQ(read(prose, 99, "a.txt").size(), 1) << prose;
}

TEST_F(TextData, KeysThatChangeAnExampleAreRejectedAndMetadataIsIgnored) {
  const auto read_pair = [&](std::string_view keys) {
    return targets(read(fmt::format(R"({{"prompt": "Is it far?", "completion": " No", {}}})", keys)));
  };
  for (const std::string key :
       {R"("label": false)", R"("weight": 0.5)", R"("train": false)", R"("system": "Be brief")",
        R"("tools": [{}])", R"("rejected": "Yes")", R"("images": ["a.png"])"}) {
    EXPECT_TRUE(throws([&] { read_pair(key); }, fmt::format("line 1: '{}'", key.substr(1, key.find(':') - 2))));
  }
  EXPECT_EQ(
      read_pair(R"("id": 7, "source": "web", "label": true, "weight": 1.0, "input": "", "question": "far?")"),
      Texts{" No<|eot_id|>"});
  EXPECT_TRUE(throws([&] { read(R"({"text": "2 + 2", "answer": 4})"); }, "'answer' is not implemented"));
  EXPECT_TRUE(throws([&] { read(R"({"prompt": "a", "chosen": "b", "rejected": "c"})"); }, "preference pairs"));

  const auto read_chat = [&](std::string_view user_keys, std::string_view assistant_keys) {
    return targets(read(fmt::format(
        R"({{"prompt": "x", "messages": [{{"role": "user", "content": "x"{}}}, {{"role": "assistant", "content": "y"{}}}]}})",
        user_keys, assistant_keys)));
  };
  EXPECT_EQ(read_chat(R"(, "train": false, "name": "a")", R"(, "train": true, "reasoning_content": "")"),
            Texts{"y<|eot_id|>"});
  EXPECT_TRUE(throws([&] { read_chat("", R"(, "train": false)"); }, "message 2: 'train' = false"));
  EXPECT_TRUE(throws([&] { read_chat(R"(, "train": true)", ""); }, "message 1: 'train' = true"));
  EXPECT_TRUE(
      throws([&] { read_chat("", R"(, "reasoning_content": "z")"); }, "message 2: 'reasoning_content'"));
  tokenizer_ = load_patched_tokenizer(
      "llama3", "{}", Json{{"chat_template", tokenizer_.chat_template() + "{# message['name'] #}"}}.dump());
  EXPECT_TRUE(throws([&] { read_chat(R"(, "name": "a")", ""); }, "message 1: 'name'"));
}

TEST_F(TextData, SplitIsDeterministic) {
  const auto parts = read(make_numbered_lines(6)).split(0.3);
  EXPECT_EQ(targets(parts.first), (Texts{"0<|eot_id|>", "1<|eot_id|>", "3<|eot_id|>", "4<|eot_id|>"}));
  EXPECT_EQ(targets(parts.second), (Texts{"2<|eot_id|>", "5<|eot_id|>"}));
  EXPECT_EQ(targets(read("xxqqzz!", 2, "a.txt").split(0.1).second), Texts{"z!"});
  EXPECT_EQ(read(make_numbered_lines(100)).split(0.07).second.size(), 7);
  EXPECT_EQ(read(make_numbered_lines(100)).split(0).second.size(), 0);
  EXPECT_EQ(read(make_numbered_lines(1)).split(0.9).first.size(), 1);
  EXPECT_TRUE(throws([&] { read(make_numbered_lines(2)).split(1); }, "below 1, not 1"));
}

TEST_F(TextData, NestedSplitsHoldOutEvenlySpacedLines) {
  for (const int count : {2, 7, 40}) {
    for (const double fraction : {0.0, 0.1, 0.5, 0.95}) {
      const TextDataset data = read(make_numbered_lines(2 * count)).split(0.5).second;
      const auto [training, held_out] = data.split(fraction);
      std::array<Texts, 2> expected;
      for (int64_t i = 0; i < count; ++i) {
        const bool is_held_out = (i + 1) * held_out.size() / count > i * held_out.size() / count;
        expected[is_held_out ? 1 : 0].push_back(fmt::format("{}<|eot_id|>", 2 * i + 1));
      }
      EXPECT_EQ(targets(training), expected[0]);
      EXPECT_EQ(targets(held_out), expected[1]);
    }
  }
}

TEST_F(TextData, FindsTheLongestExamples) {
  const TextDataset data = read("{\"text\": \"xx\"}\n{\"text\": \"x\"}\n{\"text\": \"xxxx\"}", 4);
  EXPECT_EQ(data.find_longest(2), (Ids{2, 0}));
  EXPECT_EQ(data.find_longest(9), (Ids{2, 0, 1}));
  EXPECT_EQ(data.token_count({2, 1}), data.pack({2, 1}).tokens.numel());
}

TEST_F(TextData, LongLinesGiveTheSameExamplesAsWithoutShortening) {
  std::string text;
  for (int i = 0; text.size() < 300'000; ++i) text += fmt::format("The \"stone\" {} é🪨\\\n", i);
  const Json short_turns{{{"role", "user"}, {"content", "x"}}, {{"role", "assistant"}, {"content", "y"}}};
  Json messages = short_turns;
  messages.push_back({{"role", "assistant"}, {"content", "  " + text}});
  std::string unsplittable_text;
  while (unsplittable_text.size() < 300'000) unsplittable_text += " \n";

  for (const Json& line :
       {Json{{"text", text + "<|eot_id|>"}, {"id", unsplittable_text}},
        Json{{"prompt", "a "}, {"completion", text}}, Json{{"messages", messages}, {"answer", "  " + text}}}) {
    for (const bool ensure_ascii : {false, true}) {
      const std::string json = line.dump(-1, ' ', ensure_ascii);
      const TextDataset data = read(json);
      const Ids ids =
          line.contains("messages")
              ? nn::ChatFormat(tokenizer_).encode({{"user", "x"}, {"assistant", "y"}, {"assistant", text}}).ids
              : tokenizer_.encode(line.value("prompt", "") + text + "<|eot_id|>");
      EXPECT_EQ(data.collate({0}).tokens.to_vector<int64_t>(), Ids(ids.begin(), ids.begin() + 200));
      EXPECT_EQ(data.collate({0}).targets.to_vector<int64_t>().back(), ids[200]);
      EXPECT_EQ(data.summary().tokens, std::ssize(ids));
      EXPECT_EQ(data.summary().truncated, 1);
    }
  }
  EXPECT_TRUE(throws(
      [&] {
        read(Json{{"text", unsplittable_text}}.dump());
      },
      "line 1: encode: the text has a run"));
  EXPECT_TRUE(throws([&] { read("{\"text\": \"" + std::string(300'000, 'x')); }, "no closing quote"));
  EXPECT_TRUE(throws([&] { read("{\"text\": \"" + std::string(300'000, 'x') + "\\q\"}"); }, "invalid JSON"));
  EXPECT_TRUE(throws([&] { read("{\"id\": " + std::string(2 << 20, '1')); }, "line 1: the line exceeds"));
}

TEST_F(TextData, ChecksAndLineEndsSpanChunks) {
  for (size_t padding_bytes = (64 << 10) - 8; padding_bytes <= (64 << 10); ++padding_bytes) {
    const std::string text = std::string(padding_bytes, '\n') + "\r\r\n\xEF\xBB\xBF🪨\r";
    EXPECT_EQ(read(text, 9, "a.txt").summary().fingerprint, nn::fingerprint(clean_text(text)));
    EXPECT_TRUE(throws([&] { read(text + "\xF0\x9F", 9, "a.txt"); },
                       fmt::format("line {}: the byte 0xF0", padding_bytes + 4)));
  }
  EXPECT_TRUE(throws([&] { read(Json(Texts(30'000, "a")).dump(), 9, "a.txt"); }, "a JSON array"));
  EXPECT_EQ(nn::fingerprint("a"), "af63dc4c8601ec8c");  // From the FNV specification.
}

TEST_F(TextData, RankBatchesConcatenateToTheGlobalBatch) {
  const TextDataset data = read(make_numbered_lines(13));
  const auto append_targets = [](const nn::TextBatch& batch, Ids& ids) {
    for (const int64_t id : batch.targets.to_vector<int64_t>()) {
      if (id >= 0) ids.push_back(id);
    }
  };
  nn::Loader single_rank_loader(data, {.batch_size = 6, .seed = 3});
  for (int step = 0; step < 7; ++step) {
    Ids parts, expected;
    for (int rank = 0; rank < 3; ++rank) {
      nn::Loader resumed(data, {.batch_size = 2, .rank = rank, .world_size = 3});
      resumed.load_state(single_rank_loader.state());
      append_targets(resumed.next(), parts);
    }
    append_targets(single_rank_loader.next(), expected);
    EXPECT_EQ(parts, expected);
  }
}

}  // namespace
}  // namespace cairn::test
