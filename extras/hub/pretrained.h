// Hugging Face model directories, for GPT-2, the Llama family and any other registered architecture.
//
//   auto model = nn::load_pretrained("openai-community/gpt2", {.dtype = DType::bf16});
//   nn::save_pretrained(*model, "copy");
#pragma once

#include "cairn/extras/hub/model_config.h"
#include "cairn/extras/hub/weight_files.h"
#include "cairn/extras/text/tokenizer.h"

namespace cairn::nn {

struct PretrainedOptions {
  DType dtype = DType::f32;  ///< Of the weights in memory, whatever the files contain.
  Device device{};
  bool load_adapter =
      true;  ///< Whether to add a PEFT adapter that is in the model's directory, as transformers does.
};

/// An open directory: its settings and the headers of its weights. To load a model that exceeds one process's
/// memory, `build` it, shard it, and then `load_into` it.
class Pretrained {
 public:
  /// `name` is a directory or a name in the hub's cache; see `find_in_hub`.
  explicit Pretrained(const std::string& name);

  const std::filesystem::path& folder() const { return directory_; }
  const ModelConfig& config() const { return config_; }
  /// The dtype in which most of the weights are stored.
  DType dtype() const;
  /// A checksum of the settings and of every byte of the weights, however they are divided into files. With
  /// `peers` it is a collective, in which each rank reads some of the tensors. It allocates no tensor, and any
  /// thread may call it.
  std::string compute_checksum(const Communicator* peers = nullptr) const;
  /// A hash of the settings and of the first 256 elements of each tensor, which version 1 saves recorded.
  std::string fingerprint() const;
  /// The tokens that end a text, from generation_config.json or else config.json.
  const std::vector<int64_t>& end_tokens() const { return end_tokens_; }
  /// The way of choosing tokens that the same file asks for. Throws if it is not implemented.
  /// `force_sampling` acts as `do_sample = true`.
  Sampling sampling(bool force_sampling = false) const;
  /// The length that it asks for, if any.
  std::optional<int64_t> get_max_new_tokens(int64_t prompt_length) const;

  /// The model, in evaluation mode. Its weights take no memory until they are loaded.
  std::unique_ptr<LanguageModel> build(const PretrainedOptions& options = {}) const;
  /// Checks all names and shapes, and makes the files the source of the weights. A weight, or this rank's shard
  /// of it, is read when it is first used, and again after a budget has evicted it. Adapters are not changed.
  ///
  /// The model keeps the files open. Replacing or deleting them by name is safe; after one is modified in
  /// place, reading a weight from it throws.
  void load_into(LanguageModel& model) const;

 private:
  struct Stored {
    std::shared_ptr<const SafetensorsReader> file;
    std::string name;
  };

  /// Each parameter with the tensors that store it: more than one if it is tied and was saved under each name.
  std::vector<std::pair<Parameter, std::vector<Stored>>> match(LanguageModel& model) const;

  std::filesystem::path directory_;
  ModelConfig config_;
  std::vector<int64_t> end_tokens_;
  WeightFiles files_;
};

/// Opens, builds and loads in one call. The model is in evaluation mode.
std::unique_ptr<LanguageModel> load_pretrained(const std::string& name, const PretrainedOptions& options = {});

struct SavePretrainedOptions {
  int64_t max_file_bytes = 50'000'000'000;  ///< Larger models go into several files, with an index.
  /// The directory that the model came from. Its tokenizer, token ids and generation settings are carried over,
  /// and replace those of an earlier model. A directory that has such files but no model is rejected.
  std::filesystem::path base{};
  /// All ranks, if there are several. Each makes the call, and writes its shards.
  const Communicator* peers = nullptr;
  /// Saved in place of the base's. The end token of either, and its end of turn, become stop tokens.
  const Tokenizer* tokenizer = nullptr;
  /// Writes the weights that `merge_lora` would give, without modifying the model. Each tile is merged as it is
  /// written, so under a budget nothing is spilled.
  bool merge_adapters = false;
};

/// Writes a model of a registered architecture, one tile at a time. All files are replaced in one
/// `DirectoryTransaction`. An adapter that is active must be merged first, or by `merge_adapters`.
void save_pretrained(LanguageModel& model, const std::filesystem::path& directory,
                     const SavePretrainedOptions& options = {});
/// The same without the commit, so that the caller can add or replace staged files. The ranks are those of the
/// transaction.
void stage_pretrained(LanguageModel& model, DirectoryTransaction& transaction,
                      const SavePretrainedOptions& options = {});

}  // namespace cairn::nn
