// Data sets and tokenizers fit a fixed heap allowance. Each data set is larger than its limit.
#include <numeric>

#include "cairn/extras/text/dataset.h"
#include "tests/fuzz/heap.h"
#include "tests/fuzz/targets.h"
#include "tests/text/fixture_tokenizers.h"

#ifdef CAIRN_HAS_IMAGES
#include "tests/programs/gan/files.h"
#endif

namespace cairn::test {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kMaxHeapBytes = 14 * kMiB, kDataBytes = 15 * kMiB;

class DataMemory : public testing::Test {
 protected:
  nn::TextDataset read_dataset(const std::string& contents) {
    overwrite_file(directory_ / "data", contents);
    const HeapCap heap(kMaxHeapBytes);
    return {directory_ / "data", tokenizer_, {.seq = 100, .spill_directory = directory_ / "not/created"}};
  }

  /// `kDataBytes` of sentences, each of which the tokenizer encodes alike.
  static std::string repeat_sentence() {
    std::string text;
    while (std::ssize(text) < kDataBytes) text += kSentence;
    return text;
  }

  static constexpr std::string_view kSentence =
      " The stone<|begin_of_text|><|start_header_id|><|end_header_id|>";
  TempDir directory_;
  nn::Tokenizer tokenizer_ = load_fixture_tokenizer("llama3");
  Ids sentence_ids_ = tokenizer_.encode(kSentence, {.add_special_tokens = false});
};

TEST_F(DataMemory, TextFileIsBounded) {
  const std::string text = repeat_sentence();
  const nn::TextDataset data = read_dataset(text);
  EXPECT_EQ(data.summary().tokens, text.size() / kSentence.size() * sentence_ids_.size());
  for (const int64_t index : {int64_t{0}, data.size() / 2, data.size() - 1}) {
    const Ids ids = data.collate({index}).tokens.to_vector<int64_t>();
    for (size_t i = 0; i < ids.size(); ++i)
      ASSERT_EQ(ids[i], sentence_ids_[(100 * index + i) % sentence_ids_.size()]);
  }
  EXPECT_EQ(list_directory(directory_.path()), std::set<std::string>{"data"});
}

TEST_F(DataMemory, OneLongLineIsBounded) {
  const std::string text = repeat_sentence();
  const nn::TextDataset data = read_dataset("{\"text\": \"" + text + "\"}");
  EXPECT_EQ(data.summary().tokens, text.size() / kSentence.size() * sentence_ids_.size() + 2);
}

TEST_F(DataMemory, ManyLinesAreBounded) {
  constexpr int64_t kLineCount = 200'000;  // Their index exceeds `SpillBuffer::kMaxResidentBytes`.
  std::string lines;
  for (int64_t i = 0; i < kLineCount; ++i) lines += fmt::format("{{\"text\": \"{}\"}}{:64}\n", i, "");
  const nn::TextDataset data = read_dataset(lines);
  const HeapCap heap(kMiB);
  const nn::TextDataset held_out = data.split(0.5).second;
  for (const int64_t index : {int64_t{0}, kLineCount / 2 - 1})
    EXPECT_EQ(held_out.collate({index}).tokens.to_vector<int64_t>(),
              tokenizer_.encode(std::to_string(2 * index + 1)));
}

TEST_F(DataMemory, SpillBufferReadsAcrossFileAndMemory) {
  std::string expected(nn::SpillBuffer::kMaxResidentBytes + 200'000, '\0');
  for (size_t i = 0; i < expected.size(); ++i) expected[i] = static_cast<char>(i % 251);
  nn::SpillBuffer buffer;
  for (size_t offset = 0; offset < expected.size(); offset += 999)
    buffer.append(std::string_view(expected).substr(offset, 999));
  EXPECT_TRUE(buffer.read_string(5, INT64_MAX) == expected.substr(5));
  EXPECT_EQ(nn::fingerprint(buffer), nn::fingerprint(expected));
  EXPECT_TRUE(throws([&] { buffer.read_at(buffer.size(), expected.data(), 1); }, "exceed its size"));
  EXPECT_TRUE(
      throws([&] { nn::SpillBuffer(fixture("dtypes.safetensors")).append(expected); }, "temporary file"));
}

TEST_F(DataMemory, TokenizerOfLlama3SizeIsBounded) {
  std::string vocabulary = R"("0": 0)", merges = R"(["1", "0"])";
  for (int id = 1, merge_count = 1; id < 128'000; ++id) {
    const std::string token = std::to_string(id);
    vocabulary += fmt::format(",\n      \"{}\": {}", token, id);
    for (size_t size = 1; size < token.size() && merge_count < 280'000; ++size) {
      if (token[size] == '0') continue;
      merges += fmt::format(",\n      [\n        \"{}\",\n        \"{}\"\n      ]", token.substr(0, size),
                            token.substr(size));
      ++merge_count;
    }
  }
  overwrite_file(directory_ / "tokenizer.json",
                 fmt::format(R"({{"model": {{"vocab": {{{}}}, "merges": [{}]}}}})", vocabulary, merges));
  const HeapCap heap(32 * kMiB);
  const nn::Tokenizer tokenizer(directory_.path());
  EXPECT_EQ(tokenizer.encode("12"), Ids{12});
  EXPECT_EQ(tokenizer.compute_checksum().size(), 16);
  nn::save_tokenizer(tokenizer, directory_ / "export");
}

#ifdef CAIRN_HAS_IMAGES
TEST_F(DataMemory, ImagesAreBounded) {
  constexpr int64_t kSide = 128, kCount = kDataBytes / (3 * kSide * kSide);
  Bytes greys(kCount);
  std::iota(greys.begin(), greys.end(), 0);
  overwrite_file(directory_ / "set.idx", idx_file({kCount, 1, 1}, to_byte_string(greys)));
  for (int64_t i = 0; i < kCount; ++i)
    overwrite_file(directory_ / fmt::format("{:03}.png", i), apps::encode_png({greys[i]}, 1, 1, 1));

  const HeapCap heap(kMaxHeapBytes);
  for (const bool is_idx : {false, true}) {
    const apps::ImageSet set =
        is_idx ? apps::read_idx(directory_ / "set.idx", kSide)
               : apps::read_image_directory(directory_.path(), kSide, {.max_decode_bytes = 1});
    ASSERT_EQ(set.count(), kCount);
    for (int64_t i = 0; i < kCount; ++i)
      ASSERT_TRUE(set.pixels.read_string(i * kSide * kSide, kSide * kSide) ==
                  std::string(kSide * kSide, static_cast<char>(i)));
  }
}
#endif

}  // namespace
}  // namespace cairn::test
