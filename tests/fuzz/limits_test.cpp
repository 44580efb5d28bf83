// The limits of docs/formats.md: input that exceeds one is rejected in bounded memory, and below them work is
// linear.
#include <nlohmann/json.hpp>

#include "cairn/extras/hub/peft.h"
#include "cairn/extras/hub/resnet_directory.h"
#include "cairn/extras/text/chat.h"
#include "cairn/extras/text/dataset.h"
#include "cairn/extras/text/detail/template.h"
#include "cairn/extras/train/deepspeed.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/tensor/memory.h"
#include "tests/fuzz/heap.h"
#include "tests/fuzz/targets.h"
#include "tests/text/fixture_tokenizers.h"

#ifdef CAIRN_HAS_IMAGES
#include "apps/gan/image.h"
#include "cairn/extras/train/json_file.h"
#include "tests/programs/gan/files.h"
#endif

namespace cairn::test {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMiB = 1 << 20;

/// `count` times `pattern`, in which an "@" is the item's number.
std::string repeat_pattern(std::string_view pattern, int64_t count, std::string_view separator = "") {
  std::string text;
  const size_t mark = pattern.find('@');
  for (int64_t i = 0; i < count; ++i) {
    text.append(i > 0 ? separator : "").append(pattern.substr(0, mark));
    if (mark != std::string_view::npos) text.append(std::to_string(i)).append(pattern.substr(mark + 1));
  }
  return text;
}

class Limits : public testing::Test {
 protected:
  /// `action` throws `message` with no more than `max_bytes` bytes of heap and 1 MiB of tensors.
  static testing::AssertionResult is_rejected(const std::function<void()>& action, std::string_view message,
                                              int64_t max_bytes = 4 * kMiB) {
    reset_peak_memory();
    const HeapCap heap(max_bytes);
    const testing::AssertionResult result = throws(action, message);
    EXPECT_LE(memory_stats().total.peak - memory_stats().total.live, kMiB) << message;
    return result;
  }

  /// A new copy of a fixture's directory.
  fs::path copy_fixture(std::string_view name) {
    fs::path directory = dir / std::to_string(copies_++);
    fs::copy(fixture(name), directory, fs::copy_options::recursive);
    return directory;
  }
  /// The same, with a merge patch applied to one file.
  fs::path copy_patched_fixture(std::string_view name, const char* file, const std::string& patch) {
    fs::path directory = copy_fixture(name);
    Json json = read_json_object(directory / file);
    json.merge_patch(parse_json(patch));
    overwrite_file(directory / file, json.dump());
    return directory;
  }

  std::function<void()> make_tokenizer_loader(const std::string& patch, const char* file = "tokenizer.json") {
    return [directory = copy_patched_fixture("tokenizers/llama3", file, patch)] { nn::Tokenizer{directory}; };
  }
  std::function<void()> make_adapter_loader(const std::string& patch) {
    return [directory = copy_patched_fixture("hub/gpt2", "adapter/adapter_config.json", patch)] {
      nn::load_lora(*nn::load_pretrained(directory), directory / "adapter");
    };
  }

  TempDir dir;

 private:
  int copies_ = 0;
};

TEST_F(Limits, OversizedFilesAreRejectedUnread) {
  const auto expect = [&](const char* name, const char* file, int64_t limit, void (*read)(const fs::path&)) {
    const fs::path directory = copy_fixture(name);
    overwrite_file(directory / file, "{");
    fs::resize_file(directory / file, limit + 1);  // A sparse file.
    EXPECT_TRUE(is_rejected([&] { read(directory); }, fmt::format("{}: it is larger than the limit", file)));
  };
  for (const char* file : {"config.json", "generation_config.json", "model.safetensors.index.json"})
    expect("hub/llama", file, kMaxJsonBytes, [](const fs::path& directory) { nn::Pretrained{directory}; });
  expect("hub/gpt2/adapter", "adapter_config.json", kMaxJsonBytes,
         [](const fs::path& directory) { nn::PeftAdapter{directory}; });
  expect("save-v1", "manifest.json", kMaxJsonBytes,
         [](const fs::path& directory) { optim::TrainingState().load(directory); });
  expect("save-v1", "ds.json", kMiB,
         [](const fs::path& directory) { dist::read_deepspeed(directory / "ds.json"); });
  const auto tokenize = [](const fs::path& directory) {
    nn::TextDataset(directory / "data", nn::Tokenizer(directory));
  };
  for (const char* file :
       {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"})
    expect("tokenizers/gpt2", file, kMaxJsonBytes, tokenize);
  expect("tokenizers/gpt2", "chat_template.jinja", kMiB, tokenize);
  expect("tokenizers/gpt2", "data", kMiB * kMiB, tokenize);

  const uint64_t length = kMaxJsonBytes + 1;
  overwrite_file(dir / "weights", {reinterpret_cast<const char*>(&length), sizeof length});
  fs::resize_file(dir / "weights", 2 * length);
  EXPECT_TRUE(is_rejected([&] { read_safetensors(dir / "weights"); }, "its header would take 100000001 bytes"));
}

TEST_F(Limits, OversizedJsonIsRejectedBeforeParsing) {
  std::string many = "[" + repeat_pattern(repeat_pattern("0,", 1000), kMaxJsonValues / 1000);
  EXPECT_TRUE(is_rejected([&] { parse_json(many); }, "more than 5000000 values"));
  many = "[ [ ],\"\\\"" + many + "\"]";  // Commas in a string do not count.
  EXPECT_EQ(parse_json(many).size(), 2U);
  EXPECT_TRUE(is_rejected([] { parse_json(std::string(kMiB, '[')); }, "nested more than 100 deep"));
  EXPECT_EQ(parse_json(repeat_pattern("[", 100) + repeat_pattern("]", 100)).size(), 1U);
  EXPECT_TRUE(
      is_rejected([] { dist::parse_deepspeed(std::string(kMiB + 1, ' ')); }, "longer than 1048576 bytes"));
}

TEST(Json, ErrorsGiveThePositionAndTheReason) {
  EXPECT_TRUE(throws([] { parse_json("{\n\"a\": NaN}"); }, "at byte 8, in line 2, at 'NaN}': invalid literal"));
  EXPECT_TRUE(throws([] { parse_json("[1,]"); }, "unexpected ']'"));
  EXPECT_TRUE(throws([] { parse_json("\"caf\xE9\""); }, "ill-formed UTF-8"));
  EXPECT_TRUE(throws([] { parse_json("1e999"); }, "the number is too large"));
  EXPECT_TRUE(throws([] { parse_json({"\xFF\xFE{\0}\0", 6}); }, "not UTF-16"));
  EXPECT_TRUE(throws([] { parse_json(R"([{"a": 1, "b": {"a": 2}, "a": 3}])"); }, "'a' appears twice"));
}

TEST(Json, AnIntegerMayBeWrittenAsAnyExactNumber) {
  EXPECT_EQ(json_as<int64_t>(parse_json("-5e8"), "n"), -500'000'000);
  EXPECT_EQ(json_as<uint64_t>(parse_json("5E+8"), "n"), 500'000'000U);
  EXPECT_EQ(json_as<uint64_t>(parse_json("18446744073709551615"), "n"), UINT64_MAX);
  for (const char* text : {"2.5", "1e17", "9223372036854775808", "\"1\""})
    EXPECT_TRUE(throws([&] { json_as<int64_t>(parse_json(text), "n"); }, "'n' must be a 64-bit integer"));
  for (const char* text : {"-1", "-1e0"})
    EXPECT_TRUE(throws([&] { json_as<uint64_t>(parse_json(text), "n"); }, "non-negative"));
}

TEST(Text, OnlyTheByteOrderMarkAndLineEndsChange) {
  EXPECT_EQ(clean_text("\xEF\xBB\xBF\r\r\n\n\xFF\xEF\xBB\xBF \r"), "\n\n\n\xFF\xEF\xBB\xBF \n");
  EXPECT_EQ(clean_text(""), "");
}

TEST_F(Limits, TokenizerFilesCannotAmplifyMemory) {
  const auto normalizers = [](std::string_view step, int count) {
    return R"({"normalizer": {"type": "Sequence", "normalizers": [)" + repeat_pattern(step, count, ",") + "]}}";
  };
  const std::vector<std::pair<std::string, const char*>> cases{
      {R"({"model": {"vocab": {"far": 4000000}}})", "the id 4000000 of 'far' is not between"},
      {normalizers(R"({"type": "Prepend", "prepend": ""})", 17), "more than 16 steps"},
      {normalizers(R"({"type": "Replace", "pattern": {"String": "a"}, "content": "aaaa"})", 14),
       "256 times longer"},
      {normalizers(
           R"({"type": "Replace", "content": "", "pattern": {"String": ")" + repeat_pattern("a", 257) + "\"}}",
           1),
       "'String' is longer than 256 bytes"},
      {R"({"added_tokens": [{"content": ")" + repeat_pattern("a", 1025) + "\"}]}", "longer than 1024 bytes"},
      {R"({"post_processor": {"type": "TemplateProcessing", "special_tokens": {"a": {"ids": [)" +
           repeat_pattern("0", 2000, ",") + R"(]}}, "single": [)" +
           repeat_pattern(R"({"SpecialToken": {"id": "a"}})", 2000, ",") + "]}}",
       "adds more than 1024 tokens"}};
  for (const auto& [patch, message] : cases) EXPECT_TRUE(is_rejected(make_tokenizer_loader(patch), message));
  const std::string tokens = repeat_pattern(R"({"content": "@)" + repeat_pattern("a", 1000) + "\"}", 8500, ",");
  EXPECT_TRUE(
      is_rejected(make_tokenizer_loader(R"({"added_tokens": [)" + tokens + "]}"), "bytes in all", 64 * kMiB));
}

TEST_F(Limits, TemplateWorkIsBounded) {
  const std::string loops = repeat_pattern("{% for a in [1, 2, 3] %}", 40),
                    ends = repeat_pattern("{% endfor %}", 40);
  const std::vector<std::pair<std::string, const char*>> cases{
      {loops + ends, "work limit exceeded"},
      {loops + repeat_pattern("text ", 1000) + ends, "work limit exceeded"},
      {"{% set a = 'a' %}" + repeat_pattern("{% set a = a + a %}", 60), "work limit exceeded"},
      {"{% set a = 'a' %}" + repeat_pattern("{% set a = [a, a] %}", 60), "work limit exceeded"},
      {repeat_pattern("{{ 1 }}", 3000), "more than 8000 tokens"},
      {repeat_pattern("a{##}", 9000), "more than 8000 tokens"},
      {"{{ " + repeat_pattern("a", 101) + " }}", "longer than 100 bytes"},
      {std::string(kMiB + 1, 'a'), "longer than 1048576 bytes"}};
  for (const auto& entry : cases)
    EXPECT_TRUE(
        is_rejected([&] { nn::Template(entry.first).render(Json::object()); }, entry.second, 40 * kMiB));
}

TEST_F(Limits, ConfigSizesAreBoundedByTheWeights) {
  for (const auto& [name, patch] : {std::pair("hub/gpt2", R"({"n_inner": 1e9})"),
                                    {"hub/gpt2", R"({"n_layer": 7, "n_embd": 3000})"},
                                    {"hub/llama-biased", R"({"intermediate_size": 1e9})"},
                                    {"hub/qwen2", R"({"num_attention_heads": 1e8, "head_dim": 8})"}}) {
    const fs::path directory = copy_patched_fixture(name, "config.json", patch);
    EXPECT_TRUE(is_rejected([&] { nn::load_pretrained(directory); }, "do not fit")) << patch;
  }
  for (const char* patch :
       {R"({"embedding_size": 1e9})", R"({"depths": [1e9]})", R"({"hidden_sizes": [1e9]})"}) {
    const fs::path directory = copy_patched_fixture("resnet/basic", "config.json", patch);
    EXPECT_TRUE(is_rejected([&] { nn::load_resnet(directory); }, "do not fit")) << patch;
  }
  EXPECT_TRUE(is_rejected(make_adapter_loader(R"({"r": 1e15})"), "but rank 1000000000000000"));
  EXPECT_TRUE(
      is_rejected(make_adapter_loader(R"({"target_modules": "((.*)*)*[!?]"})"), "match limit exceeded"));
}

#ifdef CAIRN_HAS_IMAGES
TEST_F(Limits, ImageDimensionsAreBoundedByTheFileSize) {
  overwrite_file(dir / "set", idx_file({1, 16384, 16384, 4}, "abc"));
  EXPECT_TRUE(is_rejected([&] { apps::read_idx(dir / "set", 8); }, "truncated after 0 of its 1 images"));
  overwrite_file(dir / "a.png",
                 apps::encode_png({0}, 1, 1, 1).replace(16, 8, big_endian(16000) + big_endian(16000)));
  EXPECT_TRUE(
      is_rejected([&] { apps::read_image_directory(dir.path(), 8); }, "cannot encode 16000 x 16000 pixels"));
  overwrite_file(dir / "a.png", apps::encode_png({0}, 1, 1, 1).replace(33, 4, big_endian(1 << 29)));
  EXPECT_TRUE(
      is_rejected([&] { apps::read_image_directory(dir.path(), 8); }, "the chunk at byte 33 ends past"));
}
#endif

// Work that grows faster than its input nearly always copies, so the allocated bytes are a proxy for time.
TEST_F(Limits, AllocationIsLinearInTheInput) {
  using Action = std::function<void()>;
  const nn::Tokenizer tokenizer = load_fixture_tokenizer("llama3");
  const auto make_dataset_reader = [&](const std::string& text) -> Action {
    overwrite_file(dir / "data", text);
    return [&] { nn::TextDataset(dir / "data", tokenizer); };
  };
  const std::map<std::string, std::function<Action(int64_t)>> jobs{
      {"keys",
       [](int64_t n) -> Action {
         return [text = "{" + repeat_pattern("\"@\": {}", n, ",") + "}"] { parse_json(text); };
       }},
      {"tensors",
       [&](int64_t n) -> Action {
         std::map<std::string, SafetensorsReader::Entry> entries;
         for (int64_t i = 0; i < n; ++i) entries[std::to_string(i)] = {DType::u8, {1}};
         overwrite_file(dir / "weights", safetensors_header(entries) + std::string(n, 'a'));
         return [&] { read_safetensors(dir / "weights"); };
       }},
      {"added tokens",
       [&](int64_t n) {
         return make_tokenizer_loader(R"({"added_tokens": [)" +
                                      repeat_pattern(R"({"content": "<@>"})", n, ",") + "]}");
       }},
      {"named tokens",
       [&](int64_t n) {
         return make_tokenizer_loader("{" + repeat_pattern(R"("t@_token": "<a>")", n, ",") + "}",
                                      "tokenizer_config.json");
       }},
      {"patterns",
       [&](int64_t n) {
         return make_adapter_loader(R"({"alpha_pattern": {)" + repeat_pattern("\"p@\": 1", n / 4, ",") + "}}");
       }},
      {"one word", [&](int64_t n) { return make_dataset_reader(repeat_pattern("stone", 10 * n)); }},
      {"lines", [&](int64_t n) { return make_dataset_reader(repeat_pattern("{\"text\": \"@\"}\r\n", n)); }},
      {"turns",
       [&](int64_t n) {
         return make_dataset_reader(R"({"messages": [)" +
                                    repeat_pattern(R"({"role": "assistant", "content": "@"})", n, ",") + "]}");
       }},
      {"comments", [](int64_t n) -> Action {
         return [text = "{" + repeat_pattern("\"_@\": 1, /* a */", n) + "}"] { dist::parse_deepspeed(text); };
       }}};
  for (const auto& job : jobs) {
    const auto work = [&](int64_t n) {
      const Action action = job.second(n);
      const HeapCap heap(64 * kMiB);
      action();
      return heap.get_allocated_bytes();
    };
    const int64_t small = work(1000);
    EXPECT_LT(work(10'000), 20 * small) << job.first;  // A vector that doubles may just have done so.
  }
}

}  // namespace
}  // namespace cairn::test
