// Chunked encoding against `Tokenizer::encode`, which tokenizer_test.cpp compares with transformers.
#include <random>

#include "cairn/extras/train/json_file.h"
#include "cairn/tensor/io/hash.h"
#include "tests/text/fixture_tokenizers.h"

namespace cairn::test {
namespace {

Ids encode_in_chunks(const nn::Tokenizer& tokenizer, std::string_view text, size_t max_chunk_bytes,
                     std::mt19937& random) {
  nn::ChunkedEncoder encoder(tokenizer);
  Ids ids;
  const auto append = [&](const Ids& more) { ids.insert(ids.end(), more.begin(), more.end()); };
  while (!text.empty()) {
    const std::string_view chunk = text.substr(0, random() % (max_chunk_bytes + 1));
    append(encoder.push(chunk));
    text.remove_prefix(chunk.size());
  }
  append(encoder.finish());
  return ids;
}

/// The fixtures, and variants with the steps and flags that they lack.
std::map<std::string, nn::Tokenizer> load_tokenizers() {
  std::map<std::string, nn::Tokenizer> tokenizers;
  for (const auto& entry : std::filesystem::directory_iterator(fixture("tokenizers")))
    tokenizers.emplace(entry.path().filename(), nn::Tokenizer(entry.path()));
  for (const auto& [name, patch] :
       {std::pair("gpt2", R"({"pre_tokenizer": {"add_prefix_space": true}})"),
        {"gpt2", R"({"pre_tokenizer": {"use_regex": false}, "model": {"ignore_merges": true}})"},
        {"metaspace", R"({"pre_tokenizer": {"prepend_scheme": "first", "split": false}})"},
        {"metaspace", R"({"pre_tokenizer": {"replacement": "aa"}, "model": {"fuse_unk": false}})"},
        {"llama2", R"({"normalizer": {"type": "Replace", "pattern": {"String": "aé a"}, "content": ""},
                       "pre_tokenizer": {"type": "Digits"}})"},
        {"qwen2", R"({"added_tokens": [{"content": " \n", "rstrip": true}, {"content": "\n\n", "lstrip": true},
                                       {"content": "a ", "single_word": true}, {"content": "a  a"}]})"}}) {
    tokenizers.emplace(fmt::format("{} with {}", name, patch), load_patched_tokenizer(name, patch));
  }
  return tokenizers;
}

std::string make_random_text(std::mt19937& random) {
  static const std::vector<std::string> kUnits{
      // clang-format off
      " ", " ", "\n", "\r\n", "\t", "\u00A0", "a", "aa", "the", "stone", "heap ", "Hello", "'", "'s", "'ll", "'L", "0", "1024",
      "!", ", ", ".", "<", "é", "e\u0301", "\u0323", "\u1100", "\u1161", "\u11A8", "石", "🪨", "▁", "aé a", "<s>", "<left>",
      "<right>", "word", "<new>", "<e\u0301>", "<|im_end|>", "<|im_", "<|eot_id|>"};  // clang-format on
  std::string text;
  for (auto unit_count = random() % 40; unit_count > 0; --unit_count) {
    const std::string& unit = kUnits[random() % kUnits.size()];
    for (auto count = random() % 8 > 0   ? 1
                      : random() % 8 > 0 ? random() % 30
                                         : random() % 400;
         count > 0; --count)
      text += unit;
  }
  return text;
}

TEST(ChunkedEncoder, IdsAreIndependentOfChunkBoundaries) {
  const char* const trials_variable = std::getenv("CAIRN_TRIALS");
  const int trial_count = trials_variable != nullptr ? std::stoi(trials_variable) : 150;
  std::mt19937 random(1);
  for (const auto& [name, tokenizer] : load_tokenizers()) {
    for (int trial = 0; trial < trial_count; ++trial) {
      const std::string text = make_random_text(random);
      ASSERT_EQ(encode_in_chunks(tokenizer, text, std::array{1, 7, 100}[trial % 3], random),
                tokenizer.encode(text))
          << name << ": " << text;
    }
  }
}

TEST(ChunkedEncoder, StreamsARunOfOneCharacterClass) {
  std::mt19937 random(2);
  for (const char* name : {"smollm2", "llama3"}) {
    const nn::Tokenizer tokenizer = load_fixture_tokenizer(name);
    for (const std::string_view alphabet : {"a", " ", "\n", "=-", "0124", "aehnost"}) {
      std::string text(300'000, ' ');
      for (char& byte : text) byte = alphabet[random() % alphabet.size()];
      EXPECT_TRUE(encode_in_chunks(tokenizer, text, 50'000, random) == tokenizer.encode(text)) << alphabet;
    }
  }
}

TEST(ChunkedEncoder, RejectsInvalidUtf8AndTextWithoutABoundary) {
  std::mt19937 random(3);
  const nn::Tokenizer tokenizer = load_fixture_tokenizer("qwen2");
  for (const char* text : {"caf\xE9 au lait", "caf\xE9", "caf\xE9\x80"})
    EXPECT_TRUE(throws([&] { encode_in_chunks(tokenizer, text, 1, random); }, "byte 4 is 0xE9"));
  for (const char* unit : {" \n", "\u0301"}) {
    std::string text;
    while (text.size() < 300'000) text += unit;
    EXPECT_TRUE(throws([&] { encode_in_chunks(tokenizer, text, 50'000, random); }, "more than 256 KiB"));
  }
}

// Saves record this checksum, so it must stay that of the canonical JSON.
TEST(Tokenizer, ChecksumIsThatOfTheCanonicalJson) {
  Json pipeline = read_json_object(fixture("tokenizers/llama3/tokenizer.json"));
  Json& model = pipeline["model"];
  model["vocab"][""] = model["vocab"].size();
  for (int index = 0; index < 3000; ++index) {  // Enough for several batches.
    for (const char* suffix : {"", "!"})
      model["vocab"].emplace(fmt::format("\"]\\\t{}{}", index, suffix), model["vocab"].size());
    model["merges"].push_back(Json::array({fmt::format("\"]\\\t{}", index), "!"}));
  }
  const std::string expected = format_hash(hash_bytes(pipeline.dump() + "{}"));
  const TempDir directory;
  for (const int indent : {-1, 120}) {  // The second file is large enough to be minified.
    write_file(directory / "tokenizer.json",
               "\xEF\xBB\xBF" + pipeline.dump(indent, ' ', /*ensure_ascii=*/true));
    EXPECT_EQ(nn::Tokenizer(directory.path()).compute_checksum(), expected);
  }
}

}  // namespace
}  // namespace cairn::test
