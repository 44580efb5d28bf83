// The kernels that a device provides. Everything above this interface is device-independent.
//
// Callers validate shapes and allocate outputs. Kernels run in order on the compute stream, are deterministic,
// and accept any strides and any floating dtype unless a comment says otherwise. An undefined array denotes
// an absent optional argument.
#pragma once

#include <span>
#include <variant>

#include "cairn/tensor/array.h"
#include "cairn/tensor/detail/attention_band.h"
#include "cairn/tensor/random.h"

namespace cairn {

/// Yields each element's row-major position.
struct Position {};
/// An operand that is computed, not read: a constant, the position, or random numbers, which are uniform in
/// [0, 1) for floats and in [0, 2^63) for integers.
using Generated = std::variant<Scalar, Position, RandomKey>;

/// One argument of an elementwise kernel. An array broadcasts to the shape of the output.
using MapOperand = std::variant<const Array*, Generated>;

/// A part of an entry of formulas.h, and the type (i64, f32 or f64) to evaluate it in.
struct MapKernel {
  int formula;
  int part;
  DType compute;
};

struct NormSpec {
  double eps;
  bool center;  ///< LayerNorm subtracts the mean; RMSNorm does not.
};
struct NormGradients {
  Array x, weight, bias;
  Array x_addend{};  ///< Optional: added to the gradient of x. May alias `x`.
};

struct CrossEntropySpec {
  int64_t ignore_index;
  double label_smoothing;
};

struct AttentionSpec {
  /// The keys that each query attends to. The band points into `document_ends`.
  AttentionBand make_band(int64_t query_count, int64_t key_count) const;

  double scale;
  bool causal;  ///< Query i attends to keys 0 to i + query_offset.
  int64_t query_offset;
  double dropout;
  RandomKey key;  ///< Drops what elementwise dropout would drop from the [B, H, Tq, Tk] weights.
  RandomPartition heads{};
  int64_t window = 0;  ///< If positive, query i attends to key j only if |i + query_offset - j| < window.
  std::shared_ptr<const std::vector<int64_t>> document_ends{};  ///< Optional; see `AttentionBand`.
};
struct AttentionInputs {
  Array q;     ///< [B, H, Tq, D]
  Array k;     ///< [B, Hkv, Tk, D], with Hkv dividing H
  Array v;     ///< [B, Hkv, Tk, Dv]
  Array mask;  ///< Optional bool, 4-d, broadcasts to [B, H, Tq, Tk]. False masks a key.
  Array bias;  ///< Optional, 4-d, broadcasts likewise. Added to the scaled scores.
};
struct AttentionOutputs {
  Array out;  ///< [B, H, Tq, Dv]
  Array lse;  ///< [B, H, Tq], contiguous, in the compute dtype: each query's log-sum-exp of scores
};
struct AttentionGradients {
  Array q, k, v;
  Array bias;  ///< Optional: contiguous zeros of the bias's shape, in the compute dtype.
};

struct AdamSpec {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled;  ///< AdamW decays the weight; Adam adds the decay to the gradient.
};
struct SgdSpec {
  double lr, momentum, dampening, weight_decay;
  bool nesterov;
};
using UpdateRule = std::variant<AdamSpec, SgdSpec>;
/// One parameter's update. `value` and the state are overwritten.
struct UpdateSlot {
  Array value, grad;
  std::array<Array, 2> state;  ///< Adam's mean and variance, or the velocity of SGD with momentum.
  int64_t step;                ///< 1-based.
};

/// The shapes on which a device's matrix products are efficient, for callers that can choose.
struct GemmHints {
  int64_t rows = 0;      ///< The preferred row count per block of a blocked product.
  int64_t multiple = 1;  ///< The preferred multiple to which a long axis is padded.
};

// Defined in spatial.h.
struct Convolution;
struct Resampling;
struct ChannelNorm;
struct ChannelNormGradients;

class Backend {
 public:
  static constexpr int64_t kPinnedAlignment = 4096;

  virtual ~Backend() = default;

  virtual std::string describe() const = 0;
  virtual Allocator& allocator() = 0;
  /// Releases the block of a destroyed storage.
  virtual void free(Allocator::Block* block) { allocator().free(block); }
  virtual Stream& stream(StreamRole role) = 0;
  /// Queues a copy of bytes between the host and this device, in either direction. Any thread may call it.
  virtual void transfer(void* to, const void* from, int64_t bytes, Stream& stream) = 0;
  /// Copies any host memory to this device, in the compute stream's order. `from` is reusable on return.
  virtual void upload(void* to, const void* from, int64_t bytes);
  /// Allocates aligned, page-locked host memory, not counted as tensor memory. Throws `OutOfMemory`.
  virtual std::shared_ptr<std::byte> pinned(int64_t bytes);

  /// Copies between arrays of one shape, converting the dtype. Strides may be negative.
  virtual void copy(const Array& from, const Array& to) = 0;
  /// Evaluates a formula for every element. `out` may alias an operand.
  virtual void map(MapKernel kernel, std::span<const MapOperand> operands, const Array& out) = 0;

  /// Reduces the axes on which the contiguous `out` has size 1. Max and min propagate NaN.
  virtual void reduce(Reduction reduction, const Array& x, const Array& out) = 0;
  /// Sets `out[i]` to the sum of the squares of `arrays[i]`, bit-equal whichever other arrays share the call.
  /// `out` is contiguous f64 of shape [arrays.size()].
  virtual void sum_of_squares(std::span<const Array> arrays, const Array& out) = 0;

  // Along the last axis:

  virtual void cumsum(const Array& x, const Array& out) = 0;
  /// The i64 positions of the `out.size(-1)` first elements in stable sorted order. NaN is the largest.
  virtual void argsort(const Array& x, bool descending, const Array& out) = 0;
  /// For each value, the i64 count of elements in the matching row of `sorted` that do not exceed it.
  virtual void search_sorted(const Array& sorted, const Array& values, const Array& out) = 0;
  virtual void softmax(const Array& x, bool log, const Array& out) = 0;
  /// `weight` and `bias` are optional, of shape [x.size(-1)].
  virtual void norm(const NormSpec& spec, const Array& x, const Array& weight, const Array& bias,
                    const Array& out) = 0;
  /// Fills each defined member of `gradients`.
  virtual void norm_backward(const NormSpec& spec, const Array& x, const Array& weight, const Array& grad,
                             const NormGradients& gradients) = 0;
  /// Rotates the pair of elements (i, i + D/2) of each row. `cos` and `sin` are [..., D/2].
  virtual void rotate(const Array& x, const Array& cos, const Array& sin, bool inverse, const Array& out) = 0;
  /// For logits [N, V] and i64 targets [N], fills the optional `losses` [N] and the optional `grad`, which is
  /// each loss's derivative times the optional `scale` [N]. `grad` may alias `logits`. Reports targets out of
  /// range.
  virtual void cross_entropy(const CrossEntropySpec& spec, const Array& logits, const Array& targets,
                             const Array& scale, const Array& losses, const Array& grad) = 0;

  /// out[..., i, ...] = x[..., index[..., i, ...], ...] for i64 indices; reports those out of range as `op`.
  virtual void gather(std::string_view op, const Array& x, int axis, const Array& index, const Array& out) = 0;
  /// The adjoint of `gather`: adds `values`, in order, to the contiguous `out`, summing in the compute dtype.
  virtual void scatter_add(std::string_view op, const Array& values, int axis, const Array& index,
                           const Array& out) = 0;

  /// out = a b + bias or, with no bias, out += a b. a [..., M, K] and b [..., K, N] have one dtype and batch
  /// shape. The optional bias is [N]. `out` is contiguous, of that dtype or its compute dtype.
  virtual void gemm(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) = 0;
  virtual GemmHints gemm_hints() const { return {}; }
  /// See `cairn::allow_tf32`.
  virtual void allow_tf32() {}

  virtual void attention(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out) = 0;
  virtual void attention_backward(const AttentionSpec& spec, const AttentionInputs& in,
                                  const AttentionOutputs& out, const Array& grad,
                                  const AttentionGradients& gradients) = 0;

  // On images, as spatial.h describes:

  /// The default implementation is im2col and `gemm`.
  virtual void convolve(const Convolution& params);
  virtual void resample(const Resampling& params) = 0;
  /// Fills `ChannelNorm::moments`. Each `group` consecutive channels of a sample share a mean and a variance.
  virtual void channel_moments(const Array& x, int64_t group, const Array& moments) = 0;
  virtual void channel_norm(const ChannelNorm& norm, const Array& residual, const Array& out) = 0;
  virtual void channel_norm_backward(const ChannelNorm& norm, const ChannelNormGradients& gradients) = 0;

  /// One pass over each parameter, its gradient and its state.
  virtual void update(const UpdateRule& rule, std::span<const UpdateSlot> slots) = 0;

 protected:
  /// `scatter_add` on copies in the compute dtype. Returns false, doing nothing, if neither array needs one.
  bool scatter_add_widened(std::string_view op, const Array& values, int axis, const Array& index,
                           const Array& out);
};

/// Throws if this build or this machine cannot use the device.
Backend& backend(Device device);

/// Registers the accelerators of one type. `find(index)` returns a back end that is never destroyed, or null if
/// there is no such device. Call it before any other thread uses Cairn.
void register_backend(DeviceType type, Backend* (*find)(int index));

/// Sets every element of `out`, which the caller must own.
void fill(const Array& out, Scalar value);

}  // namespace cairn
