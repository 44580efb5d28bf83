// LoRA adapters in PEFT's files: adapter_config.json and adapter_model.safetensors.
#pragma once

#include "cairn/extras/text/tokenizer.h"
#include "cairn/nn/lora.h"
#include "cairn/tensor/safetensors.h"

namespace cairn::nn {

/// Whether `directory` has an adapter's configuration file.
bool contains_adapter(const std::filesystem::path& directory);

/// An open directory. A setting that would change the result and is not implemented, such as DoRA, is rejected
/// by name.
class PeftAdapter {
 public:
  /// `name` is a directory or a name in the hub's cache; see `find_in_hub`.
  explicit PeftAdapter(const std::string& name);

  /// Checks that the files fit `model`, and gives it this adapter as `add_lora` does, but with the stored
  /// values, and loads the stored buffers. The base weights may be loaded later, so an adapter that also stores
  /// some of them is rejected: use `load_lora`.
  void add_to(Module& model, const std::string& name = "default") const;
  /// PEFT also stores the weight of an adapted output layer. Throws unless the model has that very weight.
  void check_base(Module& model) const;

 private:
  friend void load_lora(Module& model, const std::string& directory, const std::string& name);
  struct Config;

  void load(Module& model, const std::string& name, bool allow_base_parameters) const;

  std::filesystem::path directory_;
  std::shared_ptr<const Config> config_;
  SafetensorsReader weights_;
};

/// Both steps. It also loads any trained parameters of the model itself, and leaves them trainable. An error
/// leaves the model as it was.
void load_lora(Module& model, const std::string& directory, const std::string& name = "default");

struct SaveLoraOptions {
  std::string name = "default";
  std::string base_model{};  ///< The directory or hub name from which PEFT can load the model itself.
  const Communicator* peers = nullptr;   ///< All ranks, if there are several. Each makes the call.
  const Tokenizer* tokenizer = nullptr;  ///< The one that the adapter was trained with, to be saved beside it.
};
/// Writes one of the model's adapters into `directory` atomically, for PEFT or `load_lora` to read. With it
/// goes all else that training changes: the model's persistent buffers, and its parameters that are not frozen.
void save_lora(Module& model, const std::filesystem::path& directory, const SaveLoraOptions& options = {});
/// The same without the commit. The ranks are those of the transaction.
void stage_lora(Module& model, DirectoryTransaction& transaction, const SaveLoraOptions& options = {});

}  // namespace cairn::nn
