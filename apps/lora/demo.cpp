// The demonstration: makes a tiny base model, and then runs the commands on it as a user would.
#include <fmt/format.h>

#include "apps/common/byte_model.h"
#include "apps/common/corpus.h"
#include "apps/lora/commands.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/indexing.h"
#include "cairn/optim/adam.h"
#include "cairn/tensor/file.h"

namespace cairn::apps {
namespace {

namespace fs = std::filesystem;

class TemporaryWorkingDirectory : public Scope {
 public:
  TemporaryWorkingDirectory() {
    ensure_directory(directory_);
    fs::current_path(directory_);
  }
  ~TemporaryWorkingDirectory() override {
    std::error_code ignored;
    fs::current_path(previous_directory_, ignored);
    fs::remove_all(directory_, ignored);
  }

 private:
  fs::path previous_directory_ = fs::current_path();
  fs::path directory_ = fs::absolute(fs::temp_directory_path()) / ("cairn-lora-" + unique_suffix());
};

/// A small Llama, trained briefly on Cairn's sources.
nn::Llama make_base_model() {
  constexpr int64_t kSteps = 400, kBatch = 8, kSeq = 48;
  nn::Llama model({.vocab = 256, .width = 64, .hidden = 176, .layers = 2, .heads = 4, .init_std = 0.1});
  optim::AdamW optimizer(model.parameters(), {.lr = 5e-3});
  const Tensor text = tensor(std::span(reinterpret_cast<const uint8_t*>(corpus().data()), corpus().size()));
  for (int64_t step = 0; step < kSteps; ++step) {
    const Tensor at = randint(0, text.numel() - kSeq, {kBatch, 1}) + arange(kSeq + 1);
    const Tensor rows = index_select(text, 0, at.flatten()).reshape(at.shape()).to(DType::i64);
    model.loss(rows.slice(1, 0, kSeq), rows.slice(1, 1)).backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  return model;
}

/// Each fact under several questions, so that those held out can be answered too.
std::string make_examples() {
  std::string lines;
  for (const char* question :
       {"What is a", "what is a", "What's a", "Tell me about a", "Define a", "Explain a", "Describe a"}) {
    for (const auto& [word, meaning] : {std::pair("cairn", "A heap of stones that marks a path."),
                                        {"tarn", "A small mountain lake."},
                                        {"col", "A low point between two peaks."}}) {
      lines +=
          Json{{"prompt", fmt::format("{} {}?", question, word)}, {"completion", fmt::format(" {}", meaning)}}
              .dump() +
          '\n';
    }
  }
  return lines;
}

}  // namespace

int run_demo() {
  print_line("A demonstration in a temporary directory. For your own model and text, see cairn-lora --help.");
  print_line(
      "Making 'base', a tiny Llama that has barely learned, and 'words.jsonl', some questions and answers.");
  nn::Llama base = make_base_model();
  const TemporaryWorkingDirectory working_directory;
  nn::DirectoryTransaction transaction("base");
  stage_byte_model(base, transaction);
  transaction.commit();
  write_file("words.jsonl", make_examples());

  const char* const question = "What is a cairn?";
  const std::vector<std::vector<const char*>> commands{
      {"generate", "--model", "base", "--prompt", question, "--max-new-tokens", "40"},
      {"train", "--model", "base", "--data", "words.jsonl", "--out", "adapter", "--epochs", "80", "--lr",
       "0.003"},
      {"generate", "--model", "base", "--adapter", "adapter", "--prompt", question},
      {"merge", "--model", "base", "--adapter", "adapter", "--out", "merged"},
      {"eval", "--model", "merged", "--data", "words.jsonl"}};
  for (const std::vector<const char*>& command : commands) {
    std::string line = "\n$ cairn-lora";
    for (const char* word : command)
      line += word == question ? fmt::format(" '{}'", word) : fmt::format(" {}", word);
    print_line("{}", line);
    if (const int status = run_command(static_cast<int>(command.size()), command.data())) return status;
  }
  return 0;
}

}  // namespace cairn::apps
