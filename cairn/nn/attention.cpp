#include "cairn/nn/attention.h"

#include <cmath>
#include <numbers>

#include "cairn/autograd/ops/attention.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/nn/detail/attention_hook.h"

namespace cairn::nn {
namespace {

Tensor split_heads(const Tensor& x, int64_t head_width) {
  check(x.dim() == 3 && head_width > 0 && x.size(2) % head_width == 0,
        "attend_heads: shape {} is not [batch, length, heads x {}]", x.shape(), head_width);
  return x.unflatten(2, {x.size(2) / head_width, head_width}).transpose(1, 2);
}

Tensor combine_masks(const AttendOptions& options, int64_t batch, int64_t keys) {
  const Tensor& padding = options.padding_mask;
  if (options.mask.defined()) {
    check(options.mask.dtype() == DType::boolean, "attention: the mask must be bool, not {}; see bias",
          options.mask.dtype());
  }
  if (!padding.defined()) return options.mask;
  check(!is_floating(padding.dtype()) && padding.shape() == Shape{batch, keys},
        "attention: the padding mask must be bool or integer of shape [{}, {}], not {} {}", batch, keys,
        padding.dtype(), padding.shape());
  const Tensor visible = padding.to(DType::boolean).reshape({batch, 1, 1, keys});
  return options.mask.defined() ? logical_and(options.mask, visible) : visible;
}

MultiheadOptions complete_options(MultiheadOptions options, int64_t width, int64_t heads) {
  check(width > 0 && heads > 0 && (options.head_width ? *options.head_width > 0 : width % heads == 0),
        "MultiheadAttention: a width of {} cannot be divided into {} heads", options.head_width.value_or(width),
        heads);
  options.head_width = options.head_width.value_or(width / heads);
  options.context_width = options.context_width.value_or(width);
  options.kv_heads = options.kv_heads.value_or(heads);
  check(*options.kv_heads > 0 && heads % *options.kv_heads == 0,
        "MultiheadAttention: {} heads cannot share {} key/value heads evenly", heads, *options.kv_heads);
  check(0 <= options.dropout && options.dropout <= 1, "MultiheadAttention: dropout must be in [0, 1], not {}",
        options.dropout);
  return options;
}

Linear make_projection(int64_t in, int64_t out, const MultiheadOptions& options) {
  return {in, out, {.bias = options.bias, .init_std = options.init_std}};
}

Linear make_context_projection(const MultiheadOptions& options) {
  return make_projection(*options.context_width, *options.kv_heads * *options.head_width, options);
}

/// How far frequency number `index` moves towards its divided value: from 0 to 1.
double get_interpolation_weight(const RopeScaling& scaling, int64_t index, int64_t head_width, double theta) {
  if (scaling.type == RopeScaling::Type::none) return 0;
  if (scaling.type == RopeScaling::Type::linear) return 1;
  const auto width = static_cast<double>(head_width), position = static_cast<double>(index);
  const double max_turns = static_cast<double>(scaling.original_positions) / (2 * std::numbers::pi);
  if (scaling.type == RopeScaling::Type::llama3) {
    const double turns = max_turns * std::pow(theta, -2 * position / width);
    return std::clamp((scaling.high_turns - turns) / (scaling.high_turns - scaling.low_turns), 0., 1.);
  }
  const auto find_index = [&](double turns) {
    return width / 2 * std::log(max_turns / turns) / std::log(theta);
  };
  const double first = std::max(std::floor(find_index(scaling.high_turns)), 0.);
  const double last = std::min(std::ceil(find_index(scaling.low_turns)), width - 1);
  return first == last ? static_cast<double>(position > first)
                       : std::clamp((position - first) / (last - first), 0., 1.);
}

/// Writes `x` at `start` along the length of `buffer`, and returns all that is filled.
Tensor append_to_buffer(Tensor& buffer, int64_t start, const Tensor& x) {
  const int64_t stop = start + x.size(2);
  if (!buffer.defined() || stop > buffer.size(2)) {
    Tensor larger = zeros(x.shape().with(2, std::max(stop, 2 * start)), x.options());
    if (start > 0) larger.assign_slice(2, 0, start, buffer.slice(2, 0, start));
    buffer = std::move(larger);
  }
  return buffer.assign_slice(2, start, stop, x).slice(2, 0, stop);
}

}  // namespace

RotaryEmbedding::RotaryEmbedding(int64_t head_width, double theta, const RopeScaling& scaling) : theta_(theta) {
  check(head_width > 0 && head_width % 2 == 0,
        "RotaryEmbedding: the head width must be positive and even, not {}", head_width);
  check(theta > 0, "RotaryEmbedding: theta must be positive, not {}", theta);
  check(scaling.factor > 0 && scaling.original_positions > 0,
        "RotaryEmbedding: the scaling's factor and original positions must be positive, not {} and {}",
        scaling.factor, scaling.original_positions);
  check(0 < scaling.low_turns && scaling.low_turns < scaling.high_turns,
        "RotaryEmbedding: the scaling's low and high turns must be positive and rising, not {} and {}",
        scaling.low_turns, scaling.high_turns);
  for (int64_t i = 0; i < head_width / 2; ++i) {
    const double unscaled = std::pow(theta, -2 * static_cast<double>(i) / static_cast<double>(head_width));
    frequencies_.push_back(std::lerp(unscaled, unscaled / scaling.factor,
                                     get_interpolation_weight(scaling, i, head_width, theta)));
  }
  if (scaling.type == RopeScaling::Type::yarn)
    amplitude_ = scaling.attention_factor.value_or(1 + std::log(std::max(scaling.factor, 1.)) / 10);
}

RotaryTables RotaryEmbedding::forward(const Tensor& positions, DType dtype) const {
  check(positions.dim() == 1 || positions.dim() == 2,
        "RotaryEmbedding: positions must have shape [length] or [batch, length], not {}", positions.shape());
  const Tensor frequencies = tensor(frequencies_, {}, {.device = positions.device()});
  Tensor angles = positions.to(DType::f64).unsqueeze(-1) * frequencies;
  if (positions.dim() == 2) angles = angles.unsqueeze(1);
  const DType table_dtype = promote(dtype, DType::f32);
  return {(cos(angles) * amplitude_).to(table_dtype), (sin(angles) * amplitude_).to(table_dtype)};
}

std::string RotaryEmbedding::settings() const {
  return fmt::format("{}, theta {}", 2 * frequencies_.size(), theta_);
}

void KeyValueCache::append(Tensor& k, Tensor& v) {
  for (const auto& [x, buffer] : {std::pair(&k, &keys_), std::pair(&v, &values_)}) {
    check(x->dim() == 4 && x->size(2) == k.size(2), "KeyValueCache: {} and {} are not both [B, Hkv, T, D]",
          k.shape(), v.shape());
    if (!buffer->defined()) continue;
    check(x->shape().erased(2) == buffer->shape().erased(2) && x->dtype() == buffer->dtype(),
          "KeyValueCache: {} {} cannot follow {} {}", x->dtype(), x->shape(), buffer->dtype(),
          buffer->shape().with(2, length_));
  }
  k = append_to_buffer(keys_, length_, k);
  v = append_to_buffer(values_, length_, v);
  length_ = k.size(2);
}

AttendHook& get_attend_hook() { return get_thread_state<AttendHook>(); }

Tensor attend_heads(Tensor q, Tensor k, const Tensor& v, int64_t head_width, double dropout,
                    const AttendOptions& options) {
  if (const AttendHook& hook = get_attend_hook()) hook(options);
  q = split_heads(q, head_width);
  k = split_heads(k, head_width);
  if (const RotaryTables& tables = options.rotary; tables.cos.defined()) {
    check(tables.cos.size(-2) == q.size(2) && q.size(2) == k.size(2),
          "attention: rotary tables of shape {} do not fit {} queries and {} keys", tables.cos.shape(),
          q.size(2), k.size(2));
    q = rotary(q, tables.cos, tables.sin);
    k = rotary(k, tables.cos, tables.sin);
  }
  Tensor values = split_heads(v, head_width);
  const int64_t past = options.cache != nullptr ? options.cache->length() : 0;
  // The mask first: if it is rejected, the cache stays as it was.
  const AttentionOptions settings{
      .mask = combine_masks(options, k.size(0), past + k.size(2)),
      .bias = options.bias,
      .causal = options.causal,
      .query_offset = options.query_offset || options.cache == nullptr ? options.query_offset : past,
      .dropout = dropout,
      .window = options.window,
      .document_lengths = options.document_lengths};
  if (options.cache != nullptr) options.cache->append(k, values);
  return attention(q, k, values, settings).transpose(1, 2).flatten(2);
}

MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads, const MultiheadOptions& options)
    : heads_(heads),
      options_(complete_options(options, width, heads)),
      q_proj(add("q_proj", make_projection(width, heads * *options_.head_width, options_))),
      k_proj(add("k_proj", make_context_projection(options_))),
      v_proj(add("v_proj", make_context_projection(options_))),
      o_proj(add("o_proj", Linear(heads * *options_.head_width, width,
                                  {.bias = options.output_bias, .init_std = options.init_std}))) {}

Tensor MultiheadAttention::forward(const Tensor& x, const Tensor& context, const AttendOptions& options) {
  check(x.dim() == 3 && context.dim() == 3, "MultiheadAttention: inputs must be [batch, length, width], not {}",
        (x.dim() == 3 ? context : x).shape());
  // One statement each: the order of the ops fixes the order of backward's sums, on every compiler.
  const bool is_self_attention = &x == &context;
  const SharedInput input = is_self_attention ? SharedInput(x, {&q_proj, &k_proj, &v_proj})
                                              : SharedInput(context, {&k_proj, &v_proj});
  Tensor q = is_self_attention ? q_proj(input) : q_proj(x);
  Tensor k = k_proj(input);
  const Tensor joined = attend_heads(std::move(q), std::move(k), v_proj(input), *options_.head_width,
                                     training() ? options_.dropout : 0, options);
  return o_proj(joined);
}

std::string MultiheadAttention::settings() const {
  return fmt::format("{} heads of {}, {} for keys", heads_, *options_.head_width, *options_.kv_heads);
}

}  // namespace cairn::nn
