#include "cairn/tensor/gpu/flash/calls.h"

#include <cmath>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/gpu/document_ends.h"

namespace cairn::gpu::flash {
namespace {

/// The streamed tiles of the heads in one section of the grid fit this much of the L2 cache.
constexpr int64_t kSectionBytes = 24 << 20;

bool is_supported(Launcher& launcher, const AttentionSpec& spec, const AttentionInputs& in) {
  constexpr int64_t kMaxIndex = int64_t{1} << 30;  // Kernels index rows and blocks with 32 bits.
  const auto scale = static_cast<float>(spec.scale);
  if (!is_half(in.q.dtype()) || !std::isnormal(scale) || scale < 0 || static_cast<float>(spec.dropout) == 1)
    return false;
  for (const Array* x : {&in.q, &in.v}) {
    if (x->numel() == 0 || x->size(3) % kVectorElements != 0 || x->size(3) > kMaxHeadWidth) return false;
    if (x->numel() / x->size(3) > kMaxIndex) return false;
  }
  return launcher.supports(static_cast<int>(std::max(in.q.size(3), in.v.size(3))));
}

bool has_aligned_rows(const Array& x) {
  for (int axis = 0; axis < 3; ++axis) {
    if (x.size(axis) > 1 && x.strides()[axis] % kVectorElements != 0) return false;
  }
  return x.strides()[3] == 1 && reinterpret_cast<uintptr_t>(x.bytes()) % sizeof(Words) == 0;
}

/// The parameters of one call, and the copies that they point to.
class Call {
 public:
  Call(const AttentionSpec& spec, const AttentionInputs& in)
      : document_ends_(upload_document_ends(spec, in.q.device())) {
    params.dtype = in.q.dtype();
    params.batch_size = static_cast<int>(in.q.size(0));
    params.head_count = static_cast<int>(in.q.size(1));
    params.group_size = static_cast<int>(in.q.size(1) / in.k.size(1));
    params.band = spec.make_band(in.q.size(2), in.k.size(2));
    if (document_ends_.defined()) params.band.document_ends = document_ends_.data<int64_t>();
    params.scale = static_cast<float>(spec.scale);
    params.q = bind_input(in.q);
    params.k = bind_input(in.k);
    params.v = bind_input(in.v);

    const Shape scores = in.q.shape().with(3, in.k.size(2));
    params.mask = bind_scores(in.mask, scores);
    params.is_bias_f32 = in.bias.defined() && in.bias.dtype() != params.dtype;
    const bool convert_bias = params.is_bias_f32 && in.bias.dtype() != DType::f32;
    params.bias = bind_scores(convert_bias ? retain_copy(in.bias, DType::f32) : in.bias, scores);

    // Elementwise dropout retains a weight if the top 24 bits of its word, as a fraction, are at least p.
    const auto probability = static_cast<float>(spec.dropout);
    params.dropout_threshold = static_cast<uint32_t>(std::ceil(probability * 0x1p24F)) << 8;
    params.dropout_gain = 1 / (1 - probability);
    params.dropout_key = spec.key;
    params.head_partition = spec.heads;
  }

  HeadOperand bind_input(const Array& x) {
    return describe(has_aligned_rows(x) ? x : retain_copy(x, x.dtype()));
  }
  static HeadOperand describe(const Array& x) {
    const Dims& strides = x.strides();
    return {x.bytes(), {2 * strides[0], 2 * strides[1], 2 * strides[2]}, static_cast<int>(x.size(3))};
  }

  void launch(Launcher& launcher, Pass pass) {
    // A key head and its query heads are in one section.
    const bool streams_queries = pass == Pass::key_value_gradient;
    const int64_t row_count =
        streams_queries ? params.band.query_count * params.group_size : params.band.key_count;
    const int64_t key_head_count =
        std::clamp<int64_t>(kSectionBytes / (2 * row_count * (params.q.width + params.v.width)), 1,
                            params.batch_size * params.head_count / params.group_size);
    params.section_head_count = static_cast<int>(key_head_count * (streams_queries ? 1 : params.group_size));
    launcher.launch(pass, params);
  }

  Params params;

 private:
  const Array& retain_copy(const Array& x, DType dtype) {
    return copies_.emplace_back(x.copy(dtype, MemoryCategory::workspace));
  }
  static ScoreOperand bind_scores(const Array& x, const Shape& scores) {
    if (!x.defined()) return {};
    ScoreOperand operand{x.bytes()};
    const Layout layout = x.layout().expanded(scores);
    for (int axis = 0; axis < 4; ++axis) operand.strides[axis] = layout.strides[axis] * size_of(x.dtype());
    return operand;
  }

  Array document_ends_;
  Arrays copies_;
};

}  // namespace

bool compute_attention(Launcher& launcher, const AttentionSpec& spec, const AttentionInputs& in,
                       const AttentionOutputs& out) {
  if (!is_supported(launcher, spec, in) || !has_aligned_rows(out.out)) return false;
  Call call(spec, in);
  call.params.out = Call::describe(out.out);
  call.params.lse = out.lse.data<float>();
  call.launch(launcher, Pass::forward);
  return true;
}

bool compute_attention_backward(Launcher& launcher, const AttentionSpec& spec, const AttentionInputs& in,
                                const AttentionOutputs& out, const Array& grad,
                                const AttentionGradients& gradients) {
  // A broadcast bias's gradient is a sum over many blocks.
  if (!is_supported(launcher, spec, in) || gradients.bias.defined() || grad.dtype() != in.q.dtype())
    return false;
  if (!std::ranges::all_of(std::array{gradients.q, gradients.k, gradients.v}, has_aligned_rows)) return false;
  Call call(spec, in);
  call.params.out = call.bind_input(out.out);
  call.params.out_grad = call.bind_input(grad);
  call.params.q_grad = Call::describe(gradients.q);
  call.params.k_grad = Call::describe(gradients.k);
  call.params.v_grad = Call::describe(gradients.v);
  call.params.lse = out.lse.data<float>();
  const Array statistics = Array::workspace(
      {in.q.size(0), in.q.size(1), 2, round_up(in.q.size(2), kMaxTileRows)}, DType::f32, in.q.device());
  call.params.statistics = statistics.data<float>();
  call.launch(launcher, Pass::query_gradient);
  call.launch(launcher, Pass::key_value_gradient);
  return true;
}

}  // namespace cairn::gpu::flash
