// The layers that are one matrix.
#pragma once

#include "cairn/autograd/ops/matmul.h"
#include "cairn/nn/module.h"

namespace cairn::nn {

struct LinearOptions {
  bool bias = true;
  WeightLayout layout = WeightLayout::out_in;
  /// Draws the weight from a normal distribution and zeroes the bias. By default both are uniform within
  /// 1 / sqrt(in), as in PyTorch.
  std::optional<double> init_std{};
};

/// A branch that adds `scale * linear(linear(x, down), up)`.
struct LowRankFactors {
  Parameter down, up;
  double scale;
};

/// A branch beside a `Linear`, such as LoRA's: it sees the layer's input and adds to its output.
class Adapter : public Module {
 public:
  /// Whether the layer should call it now.
  virtual bool applies() const = 0;
  /// Whether the layer's weight includes the branch for now.
  virtual bool merged() const { return false; }
  /// `y` [rows, out] plus the branch's result for `x` [rows, in].
  virtual Tensor add_to(Tensor y, const Tensor& x) const = 0;
  /// The factors, if `add_to` now computes just their branch. `SharedInput` then computes it instead.
  virtual std::optional<LowRankFactors> get_factors() const { return {}; }
  /// Follows a layer whose outputs, or else inputs, are cut over `peers`. A parameter that stays whole must
  /// from then on be used through `share`, which sums its gradient over them. By default this throws.
  virtual void split(const std::shared_ptr<const Communicator>& peers, bool by_output, int64_t blocks,
                     const std::function<Tensor(const Tensor&)>& share);
};

/// Throws if an adapter in `module` is merged. Its weights then include the adapter, so saved state would apply
/// it twice, and loaded state not at all. The error starts with `operation`.
void check_unmerged(const Module& module, std::string_view operation);

/// The `Autocast` dtype of an adapter's products on `x`. Beside 16-bit weights they have 16 bits too, while the
/// gradients are summed in f32.
inline DType get_adapter_dtype(const Tensor& x) { return is_half(x.dtype()) ? x.dtype() : DType::f32; }
/// The second half of a low-rank branch: `y + linear(narrow, up)`, multiplied in that dtype.
Tensor add_up_projection(Tensor y, const Tensor& narrow, const Tensor& up);

class Linear;

/// The input of several layers, such as attention's q, k and v. Their low-rank adapters read it in one product.
///
///   const SharedInput input(x, {&gate_proj, &up_proj});
///   const Tensor gate = gate_proj(input), up = up_proj(input);
class SharedInput {
 public:
  SharedInput(Tensor x, std::initializer_list<const Linear*> layers);

 private:
  friend class Linear;
  struct Branch {
    const Linear* layer;
    LowRankFactors factors;
    Tensor narrow{};  ///< The rows times the scale and the `down` factor.
  };

  Tensor x_, rows_;
  std::vector<Branch> branches_;
};

/// [..., in] to [..., out].
class Linear : public Layer<Linear> {
 public:
  Linear(int64_t in, int64_t out, const LinearOptions& options = {});
  /// Shares parameters that exist already: `Linear(embedding.weight)` is a tied output layer.
  explicit Linear(Parameter weight, Parameter bias = {}, WeightLayout layout = WeightLayout::out_in);

  Tensor forward(const Tensor& x) const;
  Tensor forward(const SharedInput& input) const;
  std::string settings() const override;
  int64_t in_features() const { return weight.shape()[layout == WeightLayout::out_in ? 1 : 0]; }
  int64_t out_features() const { return weight.shape()[layout == WeightLayout::out_in ? 0 : 1]; }

  /// Makes the adapter a child. Adapters add to the output in the order in which they were attached.
  template <std::derived_from<Adapter> A>
  A& attach(const std::string& name, A adapter) {
    check(!replacement_, "Linear: attach adapters before making the layer tensor-parallel");
    A& added = add(name, std::move(adapter));
    adapters_.push_back(&added);
    return added;
  }
  const std::vector<Adapter*>& adapters() const { return adapters_; }
  /// Whether the output depends on more than the weight and the bias.
  bool is_adapted() const;

  /// For tensor parallelism: `forward` calls `replacement`, which can build on `product`.
  using Forward = std::function<Tensor(const Linear& layer, const Tensor& x)>;
  void replace_forward(Forward replacement) { replacement_ = std::move(replacement); }
  /// The plain result, adapters included, with the optional `addend` as its bias.
  Tensor product(const Tensor& x, const Tensor& addend) const;

  Parameter& weight;
  Parameter& bias;  ///< May be absent.
  const WeightLayout layout;

 private:
  friend class SharedInput;
  /// The factors of the one adapter that applies, unless the output depends on anything else.
  std::optional<LowRankFactors> find_factors() const;

  std::vector<Adapter*> adapters_;
  Forward replacement_;
};

struct EmbeddingOptions {
  double init_std = 1;
  /// As in PyTorch: this row starts as zeros, and lookups give it no gradient. If negative, it counts from the
  /// end.
  std::optional<int64_t> padding_idx{};
};

/// Integer indices [...] to rows [..., width] of a table.
class Embedding : public Layer<Embedding> {
 public:
  Embedding(int64_t count, int64_t width, const EmbeddingOptions& options = {});

  Tensor forward(const Tensor& indices) const;
  std::string settings() const override;

  Parameter& weight;
  const std::optional<int64_t> padding_idx;  ///< Never negative.
};

}  // namespace cairn::nn
