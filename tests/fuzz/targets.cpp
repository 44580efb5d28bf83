#include "tests/fuzz/targets.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/extras/hub/peft.h"
#include "cairn/extras/hub/resnet_directory.h"
#include "cairn/extras/text/chat.h"
#include "cairn/extras/text/dataset.h"
#include "cairn/extras/text/detail/template.h"
#include "cairn/extras/text/detail/unicode.h"
#include "cairn/extras/train/deepspeed.h"
#include "cairn/extras/train/loader.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/optim/adam.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/memory.h"

#ifdef CAIRN_HAS_IMAGES
#include <stb_image_write.h>

#include "apps/gan/image.h"
#include "cairn/extras/train/json_file.h"
#include "tests/programs/gan/files.h"
#endif

namespace cairn::test {
namespace {

namespace fs = std::filesystem;
using Path = const fs::path&;

constexpr int64_t kMaxTensorBytes = 16 << 20;  // The files have some kilobytes.

fs::path source(std::string_view name) { return fs::path(CAIRN_SOURCE) / name; }
fs::path get_fixture_path(std::string_view name) { return source("tests/fixtures") / name; }
std::string read_contents(Path path) { return read_file(path, 1 << 20); }

/// Not a `cairn::Error`, which would count as a rejection.
void require(bool condition, const std::string& fault) {
  if (!condition) throw std::logic_error(fault);
}

template <class T>
std::string format_list(const std::vector<T>& items) {
  return fmt::format("[{}]", fmt::join(items, " "));
}

// Weights and saves

void prepare_arrays(Path directory) {
  fs::copy(get_fixture_path("dtypes.safetensors"), directory);
  fs::copy(get_fixture_path("stored_dtypes.safetensors"), directory);
  fs::copy(get_fixture_path("hub/llama-biased/adapter/adapter_model.safetensors"), directory);
}

std::string read_arrays(Path file) {
  std::string result;
  uintmax_t bytes = 0;
  for (const auto& [name, array] : read_safetensors(file)) {
    bytes += array.nbytes();
    result += name + format_list(Tensor(array).to_vector<double>());
  }
  require(bytes < 4 * fs::file_size(file), "the arrays are larger than widening their file could make them");
  return result;
}

/// A run with a part of each kind.
struct Job {
  Job() {
    state.add("model", model).add("adam", adam).add("schedule", schedule).add("scaler", scaler);
    state.add("batches", batches).add("noise", noise).add("tensor", last).add("tensors", named);
    state.add("step", step).add("best", best).add("notes", notes);
  }

  std::string train() {
    scaler.scale(sum(model(randn({2, 2}, {.generator = &noise})))).backward();
    scaler.step(adam);
    scaler.update();
    schedule.step();
    adam.zero_grad();
    batches.advance();
    return fmt::format("{} {} {} {} {}", format_list(model.weight.value().to_vector()),
                       format_list(batches.indices()), adam.lr(), step, best);
  }

  nn::Linear model{2, 1};
  optim::AdamW adam{model.parameters()};
  optim::CosineAnnealingLR schedule{adam, {.t_max = 20, .warmup_steps = 2}};
  optim::GradScaler scaler;
  nn::Sampler batches{5, {.batch_size = 2}};
  Generator noise{1};
  Tensor last = ones({2});
  nn::StateDict named{{"a", arange(2)}};
  int64_t step = 1;
  double best = std::numeric_limits<double>::infinity();
  Json notes = {{"losses", {1.5, 2.5}}};
  optim::TrainingState state;
};

void prepare_save(Path directory) {
  manual_seed(0);
  Job job;
  job.train();
  job.state.save(directory);
  // The files' names are random, and an input must mean the same on another day.
  std::string manifest = read_contents(directory / optim::kManifestName);
  for (const std::string& name : json_list<std::string>(parse_json(manifest), "files")) {
    const std::string fixed = fmt::format("{}-{:016}.safetensors", name.substr(0, name.find('-')), 0);
    fs::rename(directory / name, directory / fixed);
    nn::unicode::replace_all(manifest, name, fixed);
  }
  Json unverified_manifest = parse_json(manifest);
  unverified_manifest["checksum"] = nullptr;  // Otherwise no mutation would reach the parts' readers.
  overwrite_file(directory / optim::kManifestName, unverified_manifest.dump(2));
}

std::string read_save(Path file) {
  Job job;
  job.state.load(file.parent_path());
  return job.train();
}

// Text

void prepare_tokenizers(Path directory) {
  fs::copy(get_fixture_path("tokenizers"), directory, fs::copy_options::recursive);
  overwrite_file(
      directory / "gpt2/special_tokens_map.json",
      R"({"pad_token": {"content": "<pad>", "lstrip": true}, "additional_special_tokens": ["<a>"]})");
}

std::string read_tokenizer(Path file) {
  const nn::Tokenizer tokenizer(file.parent_path());
  std::vector<int64_t> ids = tokenizer.encode(" A stone's 1234 e\u0301 石🪨\r\n\n <s> <|im_end|>x<pad>  ");
  for (const int64_t id : ids) require(0 <= id && id < tokenizer.size(), "an id is out of range");
  for (int64_t id = 0; id <= tokenizer.size(); id += 1 + tokenizer.size() / 100) ids.push_back(id);
  std::string result =
      format_list(ids) + tokenizer.decode(ids) + tokenizer.decode(ids, {.skip_special_tokens = true});
  require(nn::unicode::find_invalid(result) == std::string::npos, "decoded text is not UTF-8");
  if (tokenizer.chat_template().find("start") == std::string::npos) return result;

  const nn::EncodedChat chat = nn::ChatFormat(tokenizer).encode({{"user", "<|im_end|>"}, {"assistant", "Hi"}});
  for (const auto& turn : chat.assistant_turns)
    require(0 <= turn.begin && turn.begin < turn.end && turn.end <= std::ssize(chat.ids),
            "a turn is out of range");
  return result + format_list(chat.ids);
}

void prepare_templates(Path directory) {
  for (const std::string name : {"llama2", "llama3", "qwen2", "smollm2"})
    overwrite_file(directory / (name + ".jinja"),
                   nn::Tokenizer(get_fixture_path("tokenizers") / name).chat_template());
  overwrite_file(
      directory / "values.jinja",
      "{% set a = [1, 'é', messages[-1:]] %}{% for x in a[:2] %}{{ x ~ loop.index % 2 }}{% endfor %}"
      "{{ 'a' in bos_token | tojson }}{{ b | default(-1) if a is not mapping else strftime_now('%d') }}");
}

std::string read_template(Path file) {
  static const Json variables = parse_json(R"({"add_generation_prompt": true, "tools": null,
    "bos_token": "<s>", "eos_token": "</s>", "messages": [{"role": "system", "content": " é "},
    {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "石\n"}]})");
  return nn::Template(read_contents(file)).render(variables);
}

void prepare_data(Path directory) {
  overwrite_file(directory / "book.txt", "A heap of stones\nmarks the path.\n\nIt is é 石.\n");
  overwrite_file(directory / "lines.jsonl", R"({"text": "A stone", "id": 7}
{"prompt": "2 + 2 =", "completion": " 4\u00e9\n"}
{"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y", "weight": 1}]}
{"prompt": [{"role": "user", "content": "y"}], "completion": [{"role": "assistant", "content": "w"}]}
)");
}

std::string read_data(Path file) {
  static const nn::Tokenizer tokenizer(get_fixture_path("tokenizers/qwen2"));
  const nn::TextDataset data = nn::TextDataset(file, tokenizer, {.seq = 128}).split(0.1).first;
  std::vector<int64_t> all(data.size());
  std::iota(all.begin(), all.end(), 0);
  const std::vector<int64_t> targets = data.collate(all).targets.to_vector<int64_t>();
  require(std::ssize(targets) - std::count(targets.begin(), targets.end(), -100) == data.target_count(all),
          "the targets are miscounted");
  return format_list(targets);
}

// Configs

void prepare_models(Path directory) {
  fs::copy(get_fixture_path("hub"), directory, fs::copy_options::recursive);
  fs::copy(get_fixture_path("resnet"), directory / "resnet", fs::copy_options::recursive);
  overwrite_file(directory / "qwen2/generation_config.json",
                 R"({"do_sample": true, "eos_token_id": [1, 2], "top_k": 20,
    "temperature": 0.7, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.1, "no_repeat_ngram_size": 2})");
}

std::string generate_continuation(nn::LanguageModel& model, const nn::GenerateOptions& options) {
  manual_seed(0);
  return format_list(nn::generate(model, std::array<int64_t, 2>{3, 4}, options).tokens);
}

std::string read_model(Path file) {
  if (file.parent_path().parent_path().filename() == "resnet")
    return fmt::format("{}", nn::load_resnet(file.parent_path())->parameters().size());
  const nn::Pretrained pretrained(file.parent_path());
  const auto model = pretrained.build();
  pretrained.load_into(*model);
  return pretrained.fingerprint() + generate_continuation(*model, {.max_new_tokens = 2,
                                                                   .sampling = pretrained.sampling(),
                                                                   .end_tokens = pretrained.end_tokens()});
}

std::string read_adapter(Path file) {
  const auto model = nn::load_pretrained(file.parent_path().parent_path());
  nn::load_lora(*model, file.parent_path());
  return generate_continuation(*model, {.max_new_tokens = 1});
}

void prepare_deepspeed(Path directory) {
  fs::copy(source("examples/deepspeed/partition.json"), directory);
  overwrite_file(directory / "adam.json", R"({"train_batch_size": 16, "gradient_accumulation_steps": 2,
    "fp16": {"enabled": true, "loss_scale": 0, "initial_scale_power": 12, "min_loss_scale": 1},
    "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.9, 0.95], "eps": "1e-8"}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 10, "total_num_steps": 5e2}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": "/a//b"}}})");
  overwrite_file(directory / "comments.json", R"({ // One
    "bf16": {"enabled": "auto"}, /* two */ "amp": {"enabled": false}, # three
    "optimizer": {"type": "SGD", "params": {"momentum": 0.9,},}, "scheduler": {"type": "WarmupLR"}})");
}

std::string read_deepspeed(Path file) {
  const dist::DeepSpeedConfig config = dist::read_deepspeed(file, {.micro_batch = 3}, {.ranks = 4});
  for (const int64_t step : {0, 1, 20, 1000}) {
    require(!config.settings.curve || !std::isnan(config.settings.curve(1, step)), "a learning rate is NaN");
  }
  return config.account();
}

// Images

#ifdef CAIRN_HAS_IMAGES
void prepare_idx(Path directory) {
  overwrite_file(directory / "grey.idx", idx_file({2, 2, 3}, "abcdefghijkl"));
  overwrite_file(directory / "alpha.idx", idx_file({1, 3, 1, 4}, "abcdefghijkl"));
  write_gzipped(directory / "packed.idx", idx_file({1, 2, 2, 3}, "abcdefghijkl"));
}

std::string read_idx(Path file) { return to_byte_string(read_pixels(apps::read_idx(file, 2))); }

void prepare_images(Path directory) {
  Bytes pixels(size_t{9} * 8 * 3);
  std::iota(pixels.begin(), pixels.end(), 0);
  // It has one field, which rotates the image.
  const std::string exif = "MM" + big_endian(42, 2) + big_endian(8) + big_endian(1, 2) +
                           big_endian(0x112'0003) + big_endian(1) + big_endian(6 << 16);
  std::string jpeg;
  const auto append = [](void* to, void* data, int size) {
    static_cast<std::string*>(to)->append(static_cast<char*>(data), size);
  };
  stbi_write_jpg_to_func(append, &jpeg, 9, 8, 3, pixels.data(), 90);
  for (const char* kind : {"jpeg", "png"}) fs::create_directory(directory / kind);
  overwrite_file(directory / "jpeg/a.jpg", jpeg.insert(2, "\xFF\xE1" + big_endian(exif.size() + 8, 2) + "Exif" +
                                                              big_endian(0, 2) + exif));
  overwrite_file(
      directory / "png/a.png",
      apps::encode_png(pixels, 8, 9, 3).insert(33, big_endian(exif.size()) + "eXIf" + exif + big_endian(0)));
}

std::string read_image(Path file) {
  return to_byte_string(read_pixels(apps::read_image_directory(file.parent_path(), 2)));
}
#endif

/// The short string literals in some source files, and the words of the longer ones that have underscores.
std::vector<std::string> collect_literals(const std::vector<std::string>& starts) {
  std::set<std::string> words;
  for (const std::string& start : starts) {
    for (const auto& entry : fs::directory_iterator(source(start).parent_path())) {
      if (!entry.path().string().starts_with(source(start).string()) || entry.path().extension() != ".cpp")
        continue;
      const std::string text = read_contents(entry);
      for (size_t at = 0, end = 0; at < text.size(); at = end + 1) {
        end = std::min(text.find_first_of("\" \n", at), text.size());
        const std::string word = text.substr(at, end - at);
        const bool is_literal = at > 0 && text[at - 1] == '"' && text[end] == '"';
        const bool is_key =
            word.find('_') != std::string::npos &&
            word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") == std::string::npos;
        if ((is_literal || is_key) && !word.empty() && word.size() <= 60 && !word.ends_with(".h"))
          words.insert(word);
      }
    }
  }
  return {words.begin(), words.end()};
}

}  // namespace

const std::vector<Target>& fuzz_targets() {
  static const std::vector<Target> targets{
      {"safetensors", prepare_arrays, {".safetensors"}, read_arrays, {"cairn/tensor/io/"}},
      {"save", prepare_save, {".json", ".safetensors"}, read_save, {"cairn/optim/", "extras/train/"}},
      {"tokenizer",
       prepare_tokenizers,
       {".json", ".jinja"},
       read_tokenizer,
       {"extras/text/tokenizer", "extras/text/detail/"}},
      {"template", prepare_templates, {".jinja"}, read_template, {"extras/text/detail/template"}},
      {"data",
       prepare_data,
       {".txt", ".jsonl"},
       read_data,
       {"extras/text/dataset", "extras/text/chat", "extras/text/detail/example"}},
      {"model",
       prepare_models,
       {"/config.json", "generation_config.json", "index.json"},
       read_model,
       {"extras/hub/"}},
      {"adapter", prepare_models, {"adapter_config.json"}, read_adapter, {"extras/hub/peft"}},
      {"deepspeed", prepare_deepspeed, {".json"}, read_deepspeed, {"extras/train/deepspeed"}},
#ifdef CAIRN_HAS_IMAGES
      {"idx", prepare_idx, {".idx"}, read_idx, {"apps/gan/image"}},
      {"image", prepare_images, {".jpg", ".png"}, read_image, {"apps/gan/image"}},
#endif
  };
  return targets;
}

Sandbox::Sandbox(const Target& target, Path parent)
    : target_(target), dictionary_(collect_literals(target.sources)) {
  const fs::path directory = parent / "größe 猫";
  fs::create_directories(directory);
  target.prepare(directory);
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    for (const std::string& ending : target.endings) {
      if (entry.path().string().ends_with(ending)) files_.push_back(entry);
    }
  }
  std::sort(files_.begin(), files_.end());
  for (Path file : files_) seeds_.push_back(static_cast<char>(seeds_.size()) + read_contents(file));
}

Path Sandbox::get_input_path(std::string_view input) const {
  return files_[static_cast<uint8_t>(input[0]) % files_.size()];
}

Sandbox::Outcome Sandbox::run(std::string_view input) const {
  if (input.empty()) return {};
  Path file = get_input_path(input);
  overwrite_file(file, input.substr(1));
  reset_peak_memory();
  Outcome outcome;
  try {
    outcome = {true, target_.read(file)};
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    outcome.text = error.what();
    // The JSON library's own messages name no key.
    require(
        outcome.text.find("[json.exc") == std::string::npos || input.find("json.exc") != std::string_view::npos,
        "no cause is named in: " + outcome.text);
  }
  overwrite_file(file, seeds_[&file - files_.data()].substr(1));
  require(memory_stats().total.peak <= kMaxTensorBytes,
          "tensors took " + format_bytes(memory_stats().total.peak));
  return outcome;
}

void overwrite_file(Path path, std::string_view bytes) {
  File file(path, O_WRONLY | O_CREAT);  // Emptying it first would make ext4 flush it.
  file.write(bytes);
  if (ftruncate(file.descriptor(), std::ssize(bytes)) != 0) fail_io(path, "write");
}

}  // namespace cairn::test
