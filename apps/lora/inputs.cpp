#include "apps/lora/commands.h"
#include "cairn/extras/hub/cache.h"
#include "cairn/extras/hub/peft.h"
#include "cairn/tensor/file.h"

namespace cairn::apps {

void require_flags(const Flags& flags,
                   std::initializer_list<std::pair<const char*, const std::string*>> values) {
  for (const auto& [name, value] : values)
    check(!value->empty(), "--{} is needed; see {} --help", name, flags.program());
}

std::string resolve_adapter(const nn::Pretrained& pretrained, const std::string& adapter) {
  if (!nn::contains_adapter(pretrained.folder())) return adapter;
  std::error_code ignored;
  check(adapter.empty() || std::filesystem::equivalent(nn::find_in_hub(adapter, "adapter_config.json"),
                                                       pretrained.folder(), ignored),
        "--adapter {} conflicts with the adapter in the model's directory {}; merge that one, or move it out",
        adapter, pretrained.folder().string());
  return pretrained.folder();
}

nn::Tokenizer load_tokenizer(const nn::Pretrained& pretrained, const std::string& adapter) {
  if (adapter.empty()) return nn::Tokenizer(nn::find_in_hub(pretrained.folder(), "tokenizer.json"));
  return nn::Tokenizer::load_for_adapter(pretrained.folder(), nn::find_in_hub(adapter, "adapter_config.json"));
}

nn::TextDataset read_data(const std::string& path, const nn::Pretrained& pretrained,
                          const nn::Tokenizer& tokenizer, int64_t seq,
                          const std::filesystem::path& scratch_directory) {
  const nn::ModelProperties& properties = pretrained.config().properties;
  const int64_t positions = properties.position_count, vocab = properties.vocab_size;
  if (seq == 0) seq = std::min(nn::TextDatasetOptions().seq, positions);
  check(seq <= positions || !properties.has_position_table, "--seq {} is more than the model's {} positions",
        seq, positions);
  nn::TextDataset data(path, tokenizer, {.seq = seq, .spill_directory = scratch_directory});
  const nn::TextSummary& summary = data.summary();
  check(summary.largest_id < vocab,
        "{} has the token {}, but the model has only {}; is the tokenizer another model's?", path,
        summary.largest_id, vocab);
  print_line("Read {} tokens in {} examples; {} truncated by --seq {}.", summary.tokens, summary.examples,
             summary.truncated, seq);
  if (summary.dropped > 0) print_line("{} of those had no target left, and are left out.", summary.dropped);
  return data;
}

Batch make_batch(nn::LanguageModel& model, const nn::TextDataset& data, const std::vector<int64_t>& examples) {
  return {std::ssize(examples), data.target_count(examples),
          [&model, &data, examples](int64_t first, int64_t end) {
            const nn::PackedBatch batch = data.pack({examples.begin() + first, examples.begin() + end});
            const Device device = model.head().weight.device();
            return model.loss(batch.tokens.to(device), batch.targets, {.reduction = LossReduction::sum},
                              {.document_lengths = batch.document_lengths});
          }};
}

std::vector<int64_t> find_largest_pass(const nn::TextDataset& data, nn::Sampler batches, int64_t batch_count,
                                       int64_t pass_size) {
  constexpr int64_t kMaxExampleCount = 200'000;
  if (batch_count > kMaxExampleCount / batches.global_batch_size())
    return data.find_longest(std::min(pass_size, data.size()));
  std::vector<int64_t> largest;
  int64_t max_token_count = 0;
  for (int64_t batch = 0; batch < batch_count; ++batch, batches.advance()) {
    const std::vector<int64_t> examples = batches.indices();
    for (int64_t first = 0; first < std::ssize(examples); first += pass_size) {
      std::vector<int64_t> pass(examples.begin() + first,
                                examples.begin() + std::min(first + pass_size, std::ssize(examples)));
      if (const int64_t token_count = data.token_count(pass); token_count > max_token_count) {
        max_token_count = token_count;
        largest = std::move(pass);
      }
    }
  }
  return largest;
}

}  // namespace cairn::apps
