// Saving a training run, and resuming it bit for bit.
//
//   optim::TrainingState state;
//   state.add("model", model).add("optimizer", optimizer).add("batches", batches).add("step", step);
//   if (optim::has_save(directory)) state.load(directory);
//   ...
//   state.save(directory);
#pragma once

#include <filesystem>
#include <variant>

#include "cairn/nn/module.h"
#include "cairn/nn/stateful.h"
#include "cairn/optim/optimizer.h"

namespace cairn::nn {
class DirectoryTransaction;
}

namespace cairn::optim {

inline constexpr int kSaveFormatVersion = 2;
inline constexpr std::string_view kManifestName = "manifest.json";

/// Whether `directory` has a manifest. It is not opened, so that a damaged save is an error from `load`.
bool has_save(const std::filesystem::path& directory);

struct ResumeOptions {
  /// Loads only what was added, such as the model alone. Otherwise it is an error if the save has more, and the
  /// default generator is claimed and restored too.
  bool partial = false;
};

/// The things that make up a run, by name. It refers to them, so they must outlive it.
///
/// Save between steps: gradients are not saved, and neither are the training mode or which parameters are
/// frozen.
///
/// A save is the same whatever the number of ranks and however the model is wrapped, so any run can load it.
class TrainingState {
 public:
  /// With `peers`, which are all ranks of the run, saving and loading are collectives, and succeed or throw on
  /// all ranks alike. Each reads and writes only its own shards, in a directory that they share. Values are
  /// saved for each rank; buffers and other tensors are the first rank's.
  explicit TrainingState(std::shared_ptr<const Communicator> peers = {}) : peers_(std::move(peers)) {}

  using Part = std::variant<nn::Module*, const Parameter*, Optimizer*, Tensor*, nn::StateDict*, nn::Stateful*,
                            Generator*, Json*, int64_t*, double*, std::string*>;

  /// `part` is one of the kinds above; schedules, scalers and loaders are `Stateful`. `name` has letters,
  /// digits, '_' and '-'. Every parameter of an optimizer must be added too, alone or in its module.
  template <class T>
  requires std::convertible_to<T*, Part> TrainingState& add(const std::string& name, T& part) {
    return add_part(name, &part);
  }

  /// Writes every part, and the default generator. The directory's earlier save is replaced atomically and
  /// durably, and nothing else in it is touched.
  void save(const std::filesystem::path& directory) const;
  /// Like `save`, but the save is published by the transaction's commit, together with its other files.
  void stage(nn::DirectoryTransaction& transaction) const;
  /// Throws now for anything that would make `save` fail, except a full disk. It creates the directory.
  void check_save(const std::filesystem::path& directory) const;

  /// Checks the entire save against the parts, and then replaces their tensors one at a time. A save that does
  /// not fit, or that is damaged, changes nothing. Parameters and buffers must have the saved shapes,
  /// dtypes and ties; they keep their devices. A `Tensor` or `StateDict` takes whatever was saved.
  void load(const std::filesystem::path& directory, const ResumeOptions& options = {});

 private:
  TrainingState& add_part(const std::string& name, Part part);

  std::shared_ptr<const Communicator> peers_;
  std::map<std::string, Part> parts_;
};

}  // namespace cairn::optim
