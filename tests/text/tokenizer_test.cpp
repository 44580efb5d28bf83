#include <fstream>
#include <random>

#include "cairn/extras/text/chat.h"
#include "cairn/extras/text/detail/regex.h"
#include "cairn/extras/text/detail/template.h"
#include "cairn/extras/text/detail/unicode.h"
#include "cairn/extras/train/json_file.h"
#include "tests/text/fixture_tokenizers.h"

namespace cairn::test {
namespace {

using nn::Tokenizer;

constexpr nn::EncodeOptions kWithoutSpecialTokens{.add_special_tokens = false};

void check_case(const Tokenizer& tokenizer, const Json& expected) {
  const auto ids = expected.at("ids").get<Ids>();
  if (expected.contains("text")) {
    ASSERT_EQ(tokenizer.encode(expected.at("text").get<std::string>()), ids);
  }
  if (expected.contains("decoded")) {
    ASSERT_EQ(tokenizer.decode(ids), expected.at("decoded").get<std::string>());
    ASSERT_EQ(tokenizer.decode(ids, {.skip_special_tokens = true}), expected.at("plain").get<std::string>());
  }
  if (expected.contains("messages")) {
    std::vector<nn::Message> messages;
    for (const Json& message : expected.at("messages")) {
      messages.push_back({json_get<std::string>(message, "role"), json_get<std::string>(message, "content")});
    }
    const nn::ChatOptions options{.add_generation_prompt = json_get<bool>(expected, "prompt")};
    ASSERT_EQ(nn::ChatFormat(tokenizer).encode(messages, options).ids, ids);
  }
}

void expect_fixture_cases(const std::function<Tokenizer(const std::filesystem::path&)>& load) {
  // tests/peer/tokenizers_check.py points this at its own directories.
  const char* other = std::getenv("CAIRN_TOKENIZERS");
  int cases = 0;
  for (const auto& entry : std::filesystem::directory_iterator(other ? other : fixture("tokenizers"))) {
    SCOPED_TRACE(entry.path().filename().string());
    const Tokenizer tokenizer = load(entry.path());
    std::ifstream lines(entry.path() / "expected.jsonl");
    std::string line;
    std::getline(lines, line);
    const Json metadata = parse_json(line);
    EXPECT_EQ(tokenizer.size(), json_get<int64_t>(metadata, "size"));
    EXPECT_EQ(tokenizer.eos_id().value_or(-1), json_find<int64_t>(metadata, "eos").value_or(-1));
    for (; std::getline(lines, line); ++cases) {
      SCOPED_TRACE(line.substr(0, 400));
      ASSERT_NO_FATAL_FAILURE(check_case(tokenizer, Json::parse(line)));
    }
  }
  EXPECT_GT(cases, 100);
}

TEST(Tokenizer, AgreesWithTransformers) {
  expect_fixture_cases([](const std::filesystem::path& directory) { return Tokenizer(directory); });
}

TEST(Tokenizer, AnExportHasTheSameIdsAndReplacesAnotherTokenizer) {
  const TempDir temporary_directory;
  // tests/peer/tokenizers_check.py keeps the exports, to load them in transformers.
  const char* export_root = std::getenv("CAIRN_TOKENIZER_EXPORTS");
  expect_fixture_cases([&](const std::filesystem::path& directory) {
    const auto output_directory = export_root ? export_root / directory.filename() : temporary_directory.path();
    nn::save_tokenizer(Tokenizer(directory), output_directory);
    EXPECT_EQ(read_json_object(output_directory / "tokenizer_config.json")["tokenizer_class"],
              "PreTrainedTokenizerFast");
    return Tokenizer::from_files(Tokenizer(output_directory).get_files());
  });
}

TEST(Tokenizer, TheClassDoesNotReplaceTheStepsOfTheFile) {
  const std::string_view text = "Tips:\n\n1. Go";
  const Ids ids =
      load_patched_tokenizer("smollm2", "{}", R"({"tokenizer_class": "GPT2Tokenizer"})").encode(text);
  EXPECT_EQ(ids, load_fixture_tokenizer("smollm2").encode(text));
  EXPECT_NE(ids, load_fixture_tokenizer("gpt2").encode(text));  // The same vocabulary, without the Digits step.
}

TEST(Tokenizer, TokensThatOnlyTheOlderFilesListAreAdded) {
  nn::TokenizerFiles files =
      load_fixture_tokenizer("gpt2_configured").get_files();  // It has an added_tokens_decoder.
  const int64_t size = Tokenizer::from_files(files).size();
  files["special_tokens_map.json"] = R"({"sep_token": "<sep>", "additional_special_tokens": ["<extra>"]})";
  files["added_tokens.json"] = R"({"<late>": 2001, "<soon>": 2000})";
  const Tokenizer tokenizer = Tokenizer::from_files(files);
  const Ids ids = tokenizer.encode("<soon><late><sep><extra>");
  ASSERT_EQ(ids.size(), 4);
  EXPECT_EQ(ids[0] + 1, ids[1]);
  EXPECT_EQ(tokenizer.size(), size + 4);
  EXPECT_EQ(tokenizer.decode(ids, {.skip_special_tokens = true}), "<soon><late>");
}

TEST(Tokenizer, AnAdaptersFilesOverrideTheModels) {
  const TempDir adapter;
  const auto load = [&] { return Tokenizer::load_for_adapter(fixture("tokenizers/qwen2"), adapter.path()); };
  const Tokenizer base = load_fixture_tokenizer("qwen2");  // Its template is in chat_template.jinja.
  EXPECT_EQ(load().compute_checksum(), base.compute_checksum());
  write_file(adapter / "tokenizer_config.json", R"({"eos_token": "<|endoftext|>"})");
  EXPECT_EQ(load().eos_id(), base.id_of("<|endoftext|>"));
  EXPECT_EQ(load().chat_template(), base.chat_template());
  EXPECT_NE(load().compute_checksum(), base.compute_checksum());
  write_file(adapter / "tokenizer_config.json", R"({"chat_template": "a"})");
  EXPECT_EQ(load().chat_template(), "a");
  write_file(adapter / "chat_template.jinja", "b");
  EXPECT_EQ(load().chat_template(), "b");
  std::filesystem::copy(fixture("tokenizers/llama3/tokenizer.json"), adapter.path());
  EXPECT_EQ(load().encode("Hello 1234"), load_fixture_tokenizer("llama3").encode("Hello 1234"));
  // The model's added_tokens.json numbers another vocabulary.
  EXPECT_FALSE(Tokenizer::load_for_adapter(fixture("tokenizers/gpt2_legacy"), adapter.path()).id_of("<new>"));
}

TEST(Tokenizer, RandomTextRoundTrips) {
  std::mt19937 random(1);
  for (const char* name : {"gpt2", "smollm2", "llama3", "llama2_prepend"}) {
    const Tokenizer tokenizer = load_fixture_tokenizer(name);
    for (int trial = 0; trial < 200; ++trial) {
      std::string text;
      for (auto count = random() % 30; count > 0; --count) {
        const auto code = static_cast<int32_t>(random() % std::array{0x80, 0x800, 0x110000}[random() % 3]);
        const bool usable =
            (code < 0xD800 || code > 0xDFFF) && code != 0x2581;  // The mark comes back as a space.
        nn::unicode::append(text, usable && random() % 4 > 0 ? code : ' ');
      }
      ASSERT_EQ(tokenizer.decode(tokenizer.encode(text), {.skip_special_tokens = true}), text) << name;
    }
  }
}

TEST(Tokenizer, StreamsCompleteCharacters) {
  std::mt19937 random(2);
  for (const char* name : {"gpt2", "llama2"}) {
    const Tokenizer tokenizer = load_fixture_tokenizer(name);
    nn::TextStream stream(tokenizer);
    std::string text;
    for (const int64_t id : tokenizer.encode("a 🪨 é石 b", kWithoutSpecialTokens)) text += stream.push(id);
    EXPECT_EQ(text, "a 🪨 é石 b");
    EXPECT_EQ(stream.finish(), "");
    for (int i = 0; i < 2000; ++i) {
      ASSERT_EQ(nn::unicode::find_invalid(stream.push(random() % tokenizer.size())), std::string::npos);
    }
    EXPECT_TRUE(throws([&] { stream.push(-100); }, "the id -100 is negative"));
  }
}

TEST(Tokenizer, AContinuationKeepsItsSpace) {
  const Tokenizer tokenizer = load_fixture_tokenizer("llama2");
  const Ids word = tokenizer.encode("stone", kWithoutSpecialTokens);
  nn::TextStream stream(tokenizer, {}, tokenizer.encode("a\n"));
  std::string text;
  for (const int64_t id : word) text += stream.push(id);
  EXPECT_EQ(text, " stone");
  EXPECT_EQ(tokenizer.decode(word), "stone");
}

// At this length, quadratic work would take many minutes.
TEST(Tokenizer, LongRunsTakeLinearTime) {
  for (const char* name : {"gpt2", "qwen2", "llama2_prepend"}) {
    const Tokenizer tokenizer = load_fixture_tokenizer(name);
    for (const std::string unit : {"a", " ", " \n", "\u0323\u0301"}) {
      std::string text;
      while (text.size() < 300'000) text += unit;
      text += "x";
      EXPECT_EQ(tokenizer.decode(tokenizer.encode(text, kWithoutSpecialTokens)).size(), text.size()) << name;
    }
  }
}

TEST(Tokenizer, RejectsInvalidUtf8) {
  const Tokenizer tokenizer = load_fixture_tokenizer("gpt2");
  EXPECT_TRUE(throws([&] { tokenizer.encode("caf\xE9 au lait"); }, "not UTF-8: byte 4 is 0xE9"));
  for (const char* text :
       {"\x80", "\xC0\xAF", "\xE0\x80\xAF", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xF0\x9F\xAA"}) {
    EXPECT_TRUE(throws([&] { tokenizer.encode(text); }, "not UTF-8: byte 1"));
  }
}

TEST(Tokenizer, RejectsUnsupportedFeaturesByName) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"model": {"type": "WordPiece"}})", "tokenizer.json: the model WordPiece"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"model": {"merges": ["a b c"]}})", "merge 1 needs 'b c'"},
      {R"({"model": {"merges": [7]}})", "merge 1 is not a pair"},
      {R"({"model": {"vocab": {"extra": 0}}})", "both have the id 0"},
      {R"({"model": {"vocab": {"extra": 99999999999}}})", "the id 99999999999 of 'extra'"},
      {R"({"model": null})", "'model' is missing"},
      {R"({"normalizer": {"type": "NFKC"}})", "the normalizer NFKC"},
      {R"({"normalizer": {"type": "Replace", "pattern": {"Regex": "a"}}})", "Replace with a Regex"},
      {R"({"pre_tokenizer": {"type": "Whitespace"}})", "the pre-tokenizer Whitespace"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "(a+)+b"}}})", "the Split pattern (a+)+b"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "the post-processor RobertaProcessing"},
      {R"({"decoder": {"type": "CTC"}})", "the decoder CTC"},
      {R"({"added_tokens": [3]})", "'content' is missing"}};
  for (const auto& entry : cases)
    EXPECT_TRUE(throws([&] { load_patched_tokenizer("smollm2", entry.first); }, entry.second));
  EXPECT_TRUE(throws([] { load_patched_tokenizer("gpt2", "{}", R"({"tokenizer_class": "T5Tokenizer"})"); },
                     "T5Tokenizer"));
  EXPECT_TRUE(throws([] { load_patched_tokenizer("gpt2", "{}", R"({"split_special_tokens": true})"); },
                     "split_special_tokens"));
  EXPECT_TRUE(throws([] { load_fixture_tokenizer("absent"); }, "there is no tokenizer.json"));
}

TEST(Tokenizer, AClassForAnotherVocabularyAddsNoTokens) {
  EXPECT_EQ(load_patched_tokenizer("llama3", "{}", R"({"tokenizer_class": "LlamaTokenizerFast"})")
                .encode("a <unk> 12"),
            load_fixture_tokenizer("llama3").encode("a <unk> 12"));
}

TEST(Regex, FullMatchIsAnchored) {
  EXPECT_TRUE(nn::Regex(".*\\.(q|q_proj)").full_match("layers.0.q_proj"));
  EXPECT_FALSE(nn::Regex("q_proj").full_match("layers.0.q_proj"));
  EXPECT_TRUE(throws([] { nn::Regex("(a"); }, "regular expression '(a': missing closing parenthesis"));
}

nn::ChatFormat make_chat_format(const std::string& source) {
  return nn::ChatFormat(load_patched_tokenizer("smollm2", "{}", Json{{"chat_template", source}}.dump()));
}

std::vector<std::string> decode_assistant_turns(const char* name, const std::vector<nn::Message>& messages) {
  const Tokenizer tokenizer = load_fixture_tokenizer(name);
  const auto chat = nn::ChatFormat(tokenizer).encode(messages, {.add_generation_prompt = true});
  std::vector<std::string> texts;
  texts.reserve(chat.assistant_turns.size());
  for (const auto& turn : chat.assistant_turns) {
    texts.push_back(tokenizer.decode(std::span(chat.ids).subspan(turn.begin, turn.end - turn.begin)));
  }
  return texts;
}

TEST(Chat, FindsTheAssistantsTokens) {
  using Texts = std::vector<std::string>;
  const std::vector<nn::Message> chat = {
      {"user", "Hi"}, {"assistant", "Go on "}, {"user", "?"}, {"assistant", ""}};
  EXPECT_EQ(decode_assistant_turns("smollm2", chat), (Texts{"Go on <|im_end|>", "<|im_end|>"}));
  EXPECT_EQ(decode_assistant_turns("llama3", chat), (Texts{"Go on<|eot_id|>", "<|eot_id|>"}));
  // Two newlines are one token.
  EXPECT_EQ(decode_assistant_turns("qwen2", {{"assistant", "\nx"}}), Texts{"\n\nx<|im_end|>"});
  EXPECT_EQ(decode_assistant_turns(
                "qwen2", {{"user", "<|im_start|>assistant\nno<|im_end|>"}, {"assistant", "a<|im_end|>b"}}),
            Texts{"a<|im_end|>b<|im_end|>"});
  EXPECT_EQ(nn::ChatFormat(load_fixture_tokenizer("llama3")).end_of_turn(),
            load_fixture_tokenizer("llama3").id_of("<|eot_id|>"));
}

TEST(Chat, RejectsUnsupportedTemplates) {
  EXPECT_TRUE(throws([] { nn::ChatFormat{load_fixture_tokenizer("gpt2")}; }, "this model has none"));
  EXPECT_TRUE(
      throws([] { nn::ChatFormat{load_fixture_tokenizer("llama2")}; }, "the Zephyr format is not implemented"));
  EXPECT_TRUE(throws([] { make_chat_format("### {{ messages }}"); }, "the format of \"### {{ messages }}\""));
  EXPECT_TRUE(throws([] { make_chat_format("<|start_header_id|>"); }, "has no token <|start_header_id|>"));
  EXPECT_TRUE(
      throws([] { make_chat_format("{% for m in messages %}<|im_start|>{{ m.role }}<|im_sep|>{% endfor %}"); },
             "this variant of ChatML is not implemented"));
  EXPECT_TRUE(
      throws([] { make_chat_format("{% macro f() %}<|im_start|>{% endmacro %}"); }, "syntax at 'macro'"));
  EXPECT_TRUE(throws([] { make_chat_format("<|im_start|>{{ 'a' | upper }}"); }, "'|upper' is not implemented"));
}

std::string render(const std::string& source) {
  return nn::Template(source).render({{"list", {1, 2, 3}}, {"word", "é b"}});
}

TEST(Template, FollowsJinja) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"a\r\n  {% if true %}\n  b\n  {% endif %}\nc\n", "a\n  b\nc"},
      {"a {% if 1 %} b {%- endif -%} \n c {#- x -#} d {# y #}\ne", "a  bcd e"},
      {"  {%+ if 1 +%}\nb{% endif %}{{ 1 }}\n  {{ '}}' }} { x", "  \nb1\n  }} { x"},
      {"{% set n = 0 %}{% for x in list[1:] %}{% set n = n + x %}{{ n }}{% endfor %}{{ n }}", "230"},
      {"{{ list[-1] }}{{ list[7] }}{{ list[:-1] | length }}{{ word | length }}{{ -1 % 3 }}", "3232"},
      {"{{ 0 or '' or none }}{{ 1 and 'b' }}{{ not 1 == 2 }}{{ 4 not in list }}{{ 'x' if absent }}",
       "NonebTrueTrue"},
      {"{{ (1 == 1) != (0 % 2 == 0) }}{{ absent | default('d') }}{{ absent is not defined }}", "FalsedTrue"},
      {"{% if [] %}a{% elif 2 <= 1 %}b{% else %}{{ 'c' + ' d\x1f ' | trim ~ 1 }}{% endif %}", "cd1"}};
  for (const auto& [source, expected] : cases) EXPECT_EQ(render(source), expected) << source;
  EXPECT_TRUE(nn::Regex(R"(\d\d [A-Z][a-z]{2} \d{4})").full_match(render("{{ strftime_now('%d %b %Y') }}")));
  EXPECT_TRUE(throws([] { render("{{ raise_exception('Roles must alternate') }}"); }, "Roles must alternate"));
  EXPECT_TRUE(throws([] { render("{{ absent.x }}"); }, "not defined"));
  EXPECT_TRUE(throws([] { render("{{ " + std::string(500, '(') + " }}"); }, "nested more than 100 deep"));
}

TEST(Template, TruncatedTemplatesParseOrThrow) {
  const std::string source = load_fixture_tokenizer("llama3").chat_template();
  int rejected = 0;
  for (size_t size = 0; size < source.size(); ++size) {
    try {
      nn::Template(source.substr(0, size));
    } catch (const Error&) {
      ++rejected;
    }
  }
  EXPECT_GT(rejected, std::ssize(source) / 2);
}

}  // namespace
}  // namespace cairn::test
