#include "apps/common/byte_model.h"

#include <nlohmann/json.hpp>

#include "apps/common/output_guard.h"
#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/train/json_file.h"

namespace cairn::apps {
namespace {

constexpr const char* kEnd = "<0x00>";

/// BPE without merges: ASCII characters are tokens, and all others fall back to their bytes.
Json make_byte_tokenizer() {
  Json tokenizer = parse_json(R"({
    "version": "1.0", "truncation": null, "padding": null,
    "normalizer": null, "pre_tokenizer": null, "post_processor": null,
    "added_tokens": [{"id": 0, "content": "<0x00>", "special": true,
                      "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
    "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    "model": {"type": "BPE", "byte_fallback": true, "merges": []}
  })");
  for (int byte = 0; byte < 256; ++byte) {
    const bool is_ascii = 0 < byte && byte < 128;
    tokenizer["model"]["vocab"]
             [is_ascii ? std::string(1, static_cast<char>(byte)) : fmt::format("<0x{:02X}>", byte)] = byte;
  }
  return tokenizer;
}

}  // namespace

void stage_byte_model(nn::LanguageModel& model, nn::DirectoryTransaction& transaction) {
  nn::stage_pretrained(model, transaction);
  transaction.run_on_first_rank([&] {
    const std::filesystem::path& staging = transaction.get_staging_directory();
    write_json(staging / "tokenizer.json", make_byte_tokenizer());
    write_json(staging / "tokenizer_config.json", {{"tokenizer_class", "PreTrainedTokenizerFast"},
                                                   {"eos_token", kEnd},
                                                   {"clean_up_tokenization_spaces", false}});
    // With --overwrite, another model's files would change the tokenization or the end token.
    for (const auto& entry : std::filesystem::directory_iterator(transaction.get_directory())) {
      if (is_model_file(entry.path().filename())) transaction.remove_on_commit(entry.path().filename());
    }
  });
}

}  // namespace cairn::apps
