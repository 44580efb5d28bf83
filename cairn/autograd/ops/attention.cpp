#include "cairn/autograd/ops/attention.h"

#include <cmath>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn {
namespace {

/// A [B, H, T, D] array that is contiguous as [B, T, H, D], which is how projections read and write heads.
Array heads_array(const Shape& shape, const Array& like) {
  return Array::empty({shape[0], shape[2], shape[1], shape[3]}, like.dtype(), like.device()).transposed(1, 2);
}

/// Room for the gradients of q, k and v. If those lie side by side, as the parts of one projection do, so do
/// their gradients, which then need no joining.
Arrays gradient_arrays(std::span<const Array> qkv) {
  int64_t width = 0;
  for (const Array& x : qkv) width += x.size(1) * x.size(3);
  const Array& q = qkv[0];
  const auto is_part = [&](const Array& x) { return x.strides()[2] == width && x.size(2) == q.size(2); };
  const Array joint = std::ranges::all_of(qkv, is_part)
                          ? Array::empty({q.size(0), q.size(2), width}, q.dtype(), q.device())
                          : Array();
  Arrays results;
  int64_t offset = 0;
  for (const Array& x : qkv) {
    results.push_back(joint.defined()
                          ? joint.view({x.shape(), {x.size(2) * width, x.size(3), width, 1}, offset})
                          : heads_array(x.shape(), x));
    offset += x.size(1) * x.size(3);
  }
  return results;
}

/// The band of `spec` as a bool mask that broadcasts to [B, H, Tq, Tk].
Tensor make_band_mask(const AttentionSpec& spec, const Tensor& q, int64_t key_count) {
  const AttentionBand band = spec.make_band(q.size(2), key_count);
  const Shape shape{band.document_count > 0 ? q.size(0) : 1, 1, q.size(2), 1};
  std::vector<int64_t> begins, ends;
  for (int64_t row = 0; row < shape.product(); ++row) {
    const IndexRange keys = band.find_keys(row / q.size(2), row % q.size(2));
    begins.push_back(keys.begin);
    ends.push_back(keys.end);
  }
  const TensorOptions options{.device = q.device()};
  const Tensor keys = arange(key_count, options);
  const Tensor after_begin = keys >= tensor(begins, shape, options);
  return logical_and(after_begin, keys < tensor(ends, shape, options));
}

/// A base for the forward and backward ops, whose inputs start with q, k, v, and the mask and bias if present.
class AttentionOp : public Op {
 public:
  AttentionOp(AttentionSpec spec, bool has_mask, bool has_bias)
      : spec_(std::move(spec)),
        mask_(has_mask ? 3 : -1),
        bias_(has_bias ? 3 + static_cast<int>(has_mask) : -1) {}

 protected:
  AttentionInputs named(std::span<const Array> inputs) const {
    return {inputs[0], inputs[1], inputs[2], mask_ < 0 ? Array() : inputs[mask_],
            bias_ < 0 ? Array() : inputs[bias_]};
  }

  /// The cost of products with q or k, and of those with v.
  int64_t product_flops(std::span<const Array> inputs, int with_keys, int with_values) const {
    const Array& q = inputs[0];
    const AttentionBand band = spec_.make_band(q.size(2), inputs[1].size(2));
    const bool is_packed = band.document_count > 0;
    int64_t pair_count = 0;
    for (int64_t batch_index = 0; batch_index < (is_packed ? q.size(0) : 1); ++batch_index) {
      for (int64_t query = 0; query < q.size(2); ++query)
        pair_count += band.find_keys(batch_index, query).size();
    }
    if (!is_packed) pair_count *= q.size(0);
    return 2 * q.size(1) * pair_count * (with_keys * q.size(3) + with_values * inputs[2].size(3));
  }

  AttentionSpec spec_;
  int mask_, bias_;  // Positions among the inputs, or -1.
};

/// Further inputs: the output, its log-sum-exp and its gradient. Outputs: the gradients of q, k, v and maybe
/// the bias.
class AttentionBackward final : public AttentionOp {
 public:
  AttentionBackward(const AttentionOp& forward, bool for_bias) : AttentionOp(forward), for_bias_(for_bias) {}
  std::string_view name() const override { return "attention_backward"; }
  int64_t flops(std::span<const Array> inputs) const override { return product_flops(inputs, 3, 2); }

  Arrays forward(std::span<Array> inputs) const override {
    const AttentionInputs in = named(inputs);
    Arrays results = gradient_arrays(inputs.first(3));
    if (for_bias_)
      fill(results.emplace_back(Array::empty(in.bias.shape(), compute_dtype(in.q.dtype()), in.q.device())), 0);
    const std::span<const Array> saved_results = inputs.last(3);
    backend(in.q.device())
        .attention_backward(spec_, in, {saved_results[0], saved_results[1]}, saved_results[2],
                            {results[0], results[1], results[2], for_bias_ ? results[3] : Array()});
    return results;
  }

 private:
  bool for_bias_;
};

class Attention final : public AttentionOp {
 public:
  using AttentionOp::AttentionOp;
  std::string_view name() const override { return "attention"; }
  CostClass cost_class() const override { return CostClass::attention; }
  int64_t flops(std::span<const Array> inputs) const override { return product_flops(inputs, 1, 1); }

  Arrays forward(std::span<Array> inputs) const override {
    const AttentionInputs in = named(inputs);
    const AttentionOutputs out{
        heads_array(in.q.shape().with(3, in.v.size(3)), in.q),
        Array::empty(in.q.shape().erased(3), compute_dtype(in.q.dtype()), in.q.device())};
    backend(in.q.device()).attention(spec_, in, out);
    return {out.out, out.lse};
  }

  void save(Saver& saver) const override {
    for (int i = 0; i < saver.input_count(); ++i) saver.input(i);
    saver.output(0);
    saver.output(1);
  }

  Tensors backward(Backward& context) const override {
    Tensors inputs;
    for (int i = 0; i < context.input_count(); ++i) inputs.push_back(std::move(context.input(i)));
    Tensors results;
    if (context.recording()) {
      results = composite(inputs, context.grad());
    } else {
      inputs.insert(inputs.end(), {context.output(0), context.output(1), context.grad()});
      results = dispatch(std::make_shared<AttentionBackward>(*this, context.needs(bias_)), std::move(inputs));
    }
    Tensors gradients(context.input_count());
    std::move(results.begin(), results.begin() + 3, gradients.begin());
    if (context.needs(bias_)) gradients[bias_] = std::move(results[3]);
    return gradients;
  }

 private:
  /// The same gradients from whole matrices of weights, in differentiable ops.
  Tensors composite(const Tensors& inputs, const Tensor& grad) const {
    const DType wide = compute_dtype(inputs[0].dtype());
    const int64_t kv_heads = inputs[1].size(1);
    const int64_t group = inputs[0].size(1) / kv_heads;
    const Tensor q = inputs[0].to(wide);
    const Tensor k = repeat_interleave(inputs[1].to(wide), group, 1);
    const Tensor v = repeat_interleave(inputs[2].to(wide), group, 1);
    const Tensor g = grad.to(wide);

    constexpr double kHidden = -std::numeric_limits<double>::infinity();
    Tensor scores = matmul(q, k.transpose()) * spec_.scale;
    if (bias_ >= 0) scores += inputs[bias_];
    if (mask_ >= 0) scores = where(inputs[mask_], std::move(scores), kHidden);
    if (spec_.causal || spec_.window > 0 || spec_.document_ends)
      scores = where(make_band_mask(spec_, q, k.size(2)), std::move(scores), kHidden);
    const Tensor blind = all(scores == kHidden, -1, true);
    const Tensor weights = where(blind, 0, softmax(where(blind, 0, std::move(scores))));

    const auto dropped = [&](const Tensor& x) {
      return spec_.dropout > 0 ? dropout(x, spec_.dropout, spec_.key, 1, spec_.heads) : x;
    };
    const auto per_key_head = [&](const Tensor& x) {
      return group == 1 ? x : x.unflatten(1, {kv_heads, group}).sum(2);
    };
    const Tensor slopes = dropped(matmul(g, v.transpose()));
    const Tensor score_grad = weights * (slopes - sum(weights * slopes, -1, true));
    return {matmul(score_grad, k) * spec_.scale, per_key_head(matmul(score_grad.transpose(), q)) * spec_.scale,
            per_key_head(matmul(dropped(weights).transpose(), g)), score_grad};
  }
};

/// Inputs: x, cos, sin. A rotation's derivative is the opposite rotation.
class Rotary final : public Op {
 public:
  explicit Rotary(bool inverse) : inverse_(inverse) {}
  std::string_view name() const override { return "rotary"; }

  Arrays forward(std::span<Array> inputs) const override {
    const Array& x = inputs[0];
    Array out = Array::empty(x.shape(), x.dtype(), x.device());
    if (x.layout().is_dense()) out = out.view({x.shape(), x.strides()});
    backend(x.device()).rotate(x, inputs[1], inputs[2], inverse_, out);
    return {out};
  }

  void save(Saver& saver) const override {
    if (saver.needs(1) || saver.needs(2)) saver.input(0);
    if (!saver.needs(0)) return;
    saver.input(1);
    saver.input(2);
  }

  Tensors backward(Backward& context) const override {
    Tensors gradients(3);
    if (context.needs(0))
      gradients[0] = call(Rotary(!inverse_), context.grad(), context.input(1), context.input(2));
    if (context.needs(1) || context.needs(2)) {
      const DType wide = compute_dtype(context.grad().dtype());
      const Tensors g = chunk(context.grad().to(wide), 2, -1);
      const Tensors x = chunk(context.input(0), 2, -1);
      gradients[1] = g[0] * x[0] + g[1] * x[1];
      gradients[2] = (g[1] * x[0] - g[0] * x[1]) * (inverse_ ? -1 : 1);
    }
    return gradients;
  }

 private:
  bool inverse_;
};

/// A mask or a bias with four axes.
Tensor per_score(std::string_view what, const Tensor& x, const Shape& scores) {
  check(broadcasts_to(x.shape(), scores),
        "attention: a {} of shape {} does not broadcast to the scores' shape {}", what, x.shape(), scores);
  Shape shape = x.shape();
  while (shape.size() < 4) shape = shape.inserted(0, 1);
  return x.reshape(shape);
}

}  // namespace

RandomPartition& head_partition() { return get_thread_state<RandomPartition>(); }

std::vector<int64_t> find_document_ends(std::string_view caller, const std::vector<int64_t>& document_lengths,
                                        int64_t batch_size, int64_t sequence_length) {
  const int64_t token_count = batch_size * sequence_length;
  std::vector<int64_t> ends;
  int64_t end = 0;
  for (const int64_t length : document_lengths) {
    const int64_t max_length = end < token_count ? sequence_length - end % sequence_length : 0;
    check(0 <= length && length <= max_length,
          "{}: document_lengths[{}] is {}, but its sequence has {} tokens left, in a batch of {} x {}", caller,
          ends.size(), length, max_length, batch_size, sequence_length);
    ends.push_back(end += length);
  }
  check(end == token_count, "{}: document_lengths add up to {}, but the batch has {} x {} tokens", caller, end,
        batch_size, sequence_length);
  return ends;
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  const bool fits = q.dim() == 4 && k.dim() == 4 && v.dim() == 4 && q.size(0) == k.size(0) &&
                    q.size(3) == k.size(3) && k.shape().erased(3) == v.shape().erased(3);
  check(fits, "attention: q {}, k {} and v {} are not [B, H, Tq, D], [B, Hkv, Tk, D] and [B, Hkv, Tk, Dv]",
        q.shape(), k.shape(), v.shape());
  check(k.size(1) > 0 && q.size(1) % k.size(1) == 0, "attention: {} query heads cannot share {} key heads",
        q.size(1), k.size(1));
  const DType dtype = autocast_dtype(q);
  check(is_floating(dtype) && autocast_dtype(k) == dtype && autocast_dtype(v) == dtype,
        "attention: q, k and v must have one floating dtype, not {}, {} and {}", q.dtype(), k.dtype(),
        v.dtype());
  check(0 <= options.dropout && options.dropout <= 1, "attention: dropout must be in [0, 1], not {}",
        options.dropout);
  constexpr int64_t kMaxDistance = int64_t{1} << 60;  // Sums of a window and an offset must not overflow.
  check(options.window.value_or(1) > 0, "attention: window must be positive, not {}",
        options.window.value_or(1));
  check(
      !(options.causal || options.window) || options.query_offset || q.size(2) == k.size(2),
      "attention: {} with {} queries and {} keys requires query_offset: {} puts the queries at the last keys, "
      "as a key/value cache needs, and 0 at the first",
      options.causal ? "causal" : "window", q.size(2), k.size(2), k.size(2) - q.size(2));

  std::shared_ptr<const std::vector<int64_t>> document_ends;
  if (!options.document_lengths.empty()) {
    check(q.size(2) == k.size(2) && options.query_offset.value_or(0) == 0,
          "attention: document_lengths requires queries and keys at the same positions, but Tq={}, Tk={} and "
          "query_offset={}",
          q.size(2), k.size(2), options.query_offset.value_or(0));
    document_ends = std::make_shared<const std::vector<int64_t>>(
        find_document_ends("attention", options.document_lengths, q.size(0), q.size(2)));
  }

  const Shape scores = q.shape().with(3, k.size(2));
  Tensors inputs{autocast(q), autocast(k), autocast(v)};
  if (options.mask.defined()) {
    check(options.mask.dtype() == DType::boolean,
          "attention: the mask must be bool, not {}; pass an additive one as the bias", options.mask.dtype());
    inputs.push_back(per_score("mask", options.mask, scores));
  }
  if (options.bias.defined()) {
    check(is_floating(options.bias.dtype()), "attention: the bias must be floating, not {}",
          options.bias.dtype());
    inputs.push_back(per_score("bias", options.bias, scores));
  }
  const AttentionSpec spec{options.scale.value_or(1 / std::sqrt(std::max<double>(q.size(3), 1))),
                           options.causal,
                           std::clamp(options.query_offset.value_or(0), -kMaxDistance, kMaxDistance),
                           options.dropout,
                           options.dropout > 0 ? next_key(options.generator) : RandomKey{},
                           head_partition(),
                           std::min(options.window.value_or(0), kMaxDistance),
                           std::move(document_ends)};
  return dispatch(std::make_shared<Attention>(spec, options.mask.defined(), options.bias.defined()),
                  std::move(inputs))[0];
}

Tensor rotary(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  check(x.dim() > 0 && x.size(-1) % 2 == 0, "rotary: the last axis of shape {} must have an even size",
        x.shape());
  const Shape angles = x.shape().with(-1, x.size(-1) / 2);
  for (const Tensor& table : {cos, sin}) {
    check(is_floating(x.dtype()) && is_floating(table.dtype()),
          "rotary: dtypes must be floating, not {} and {}", x.dtype(), table.dtype());
    check(broadcasts_to(table.shape(), angles), "rotary: a table of shape {} does not broadcast to {}",
          table.shape(), angles);
  }
  return call(Rotary(false), x, cos, sin);
}

}  // namespace cairn
