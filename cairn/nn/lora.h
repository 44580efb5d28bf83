// Low-rank adaptation (Hu et al., 2021): a frozen `Linear` also adds scale * B A dropout(x), where only the
// thin matrices A and B are trained.
//
//   nn::add_lora(model, {"q_proj", "v_proj"}, {.rank = 16, .alpha = 32});
//
// The model's code and the names of its weights do not change. For PEFT's files, see hub/peft.h.
#pragma once

#include "cairn/nn/linear.h"

namespace cairn::nn {

struct LoraOptions {
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;   ///< Of the branch's input, while training.
  bool rslora = false;  ///< Whether the scale is alpha / sqrt(rank), and not alpha / rank.
};

struct MergeOptions {
  /// Makes the merged weights the new base model: no copy of the old ones is retained, and the adapters are
  /// reset to zero and deactivated.
  bool permanent = false;
};

struct LoraLayer;

/// The part of a named adapter that is on one layer, as its child "lora_<name>".
class Lora : public Adapter {
 public:
  /// Starts as PEFT's does: A is uniform within 1 / sqrt(in), and B is zero. Both are f32 if the layer has 16
  /// bits.
  Lora(const Linear& layer, std::string name, const LoraOptions& options);

  bool active() const { return active_; }
  bool merged() const override { return merged_; }
  /// Whether a permanent merge has reset it, and it has not been activated since.
  bool is_consumed() const { return is_consumed_; }
  double scale() const;

  bool applies() const override { return active_ && !merged_; }
  Tensor add_to(Tensor y, const Tensor& x) const override;
  std::optional<LowRankFactors> get_factors() const override;
  void split(const std::shared_ptr<const Communicator>& peers, bool by_output, int64_t blocks,
             const std::function<Tensor(const Tensor&)>& replicate) override;
  std::string settings() const override;

  const std::string name;
  const LoraOptions options;
  Parameter& a;  ///< [rank, in]
  Parameter& b;  ///< [out, rank]

 private:
  friend void activate_lora(Module& model, const std::vector<std::string>& names);
  friend void merge_lora(Module& model, const MergeOptions& options);
  friend void unmerge_lora(Module& model);
  friend void add_lora_by_path(Module& model, const std::map<std::string, LoraOptions>& layers,
                               const std::string& name);
  void merge_into(const LoraLayer& site, bool retain_base_weight);
  void make_merge_permanent();
  /// Restores all base weights, or none if a merged weight was modified. The error starts with `caller`.
  static void unmerge_layers(std::string_view caller, const std::vector<LoraLayer>& sites);

  std::function<Tensor(const Tensor&)> replicate_;  // Null unless the layer is tensor-parallel.
  EvictableArray base_weight_;       // This rank's shard. Only the first adapter merged into a layer has it.
  uint64_t merged_weight_hash_ = 0;  // Of that shard after the merge.
  bool is_consumed_ = false;
  bool active_ = false;
  bool merged_ = false;
};

/// Whether `target` is the dotted `path`, or its end after a dot.
bool is_target(std::string_view path, std::string_view target);
/// The paths of the layers that `targets` name. "all-linear" names every `Linear` but the head of a
/// `ModelWithHead`. A target that names nothing, or anything but a `Linear`, is an error.
std::vector<std::string> find_linears(Module& model, const std::vector<std::string>& targets);

/// Puts a new adapter on those layers, and freezes all that is not an adapter. A model's first adapter is
/// active, and later ones wait for `activate_lora`. Add adapters before sharding the model.
void add_lora(Module& model, const std::vector<std::string>& targets, const LoraOptions& options = {},
              const std::string& name = "default");
/// The same, with options for each layer's full path.
void add_lora_by_path(Module& model, const std::map<std::string, LoraOptions>& layers, const std::string& name);

/// Makes these adapters apply, together, and be trained, and freezes the others. With none, the model is the
/// base model. Merged adapters are unmerged first.
void activate_lora(Module& model, const std::vector<std::string>& names);

/// Adds the active adapters to the weights, so that they cost no time. Each sum is taken in f32 and rounded
/// once. A weight that is tied to another module's is rejected. Unless the merge is permanent, the base weights
/// are retained, in their file or in host memory, and saving or loading the model's state is an error until
/// `unmerge_lora`.
void merge_lora(Module& model, const MergeOptions& options = {});
/// Restores the base weights bit for bit. It is an error after a permanent merge, or if a merged weight was
/// modified.
void unmerge_lora(Module& model);

struct LoraLayer {
  std::string path;  ///< Of the layer.
  Linear* layer = nullptr;
  Lora* lora = nullptr;
};
/// Where one adapter is, or all of them, in the model's order.
std::vector<LoraLayer> lora_layers(Module& model, const std::optional<std::string>& name = {});
/// The active adapters that are not merged yet. It throws if the weight of such a layer is tied.
std::vector<LoraLayer> find_mergeable_layers(Module& model);

/// Adds an adapter's product to this rank's shard of its layer's weight, tile by tile. The result does not
/// depend on the tiles or on the sharding.
class LoraMerger {
 public:
  /// A collective if the adapter is sharded.
  explicit LoraMerger(const LoraLayer& site);
  /// Takes the shard's consecutive tiles, and returns each merged.
  Array merge_next_tile(const Array& tile);

 private:
  Tensor left_, right_;  // The weight's increment is linear(left_, right_).
  int64_t next_element_;
};

}  // namespace cairn::nn
