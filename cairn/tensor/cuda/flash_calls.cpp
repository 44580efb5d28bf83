#include "cairn/tensor/cuda/flash_calls.h"

#include <cmath>

#include "cairn/tensor/cuda/gemm_calls.h"

namespace cairn::cuda {
namespace {

constexpr int64_t kLanes = kVectorBytes / 2;
// cuDNN compiles kernels for each shape. For the ever-changing lengths of sampling, that would cost far more
// than it saves.
constexpr int64_t kDefaultLength = 64;
constexpr int64_t kMinScoresToCompile = int64_t{1} << 26;

/// A problem without its tensors, if this is the library's kind of attention.
std::optional<FlashProblem> make_problem(const AttentionSpec& spec, const AttentionInputs& in) {
  const int64_t queries = in.q.size(2), keys = in.k.size(2);
  const auto scale = static_cast<float>(spec.scale);
  if (!is_half(in.q.dtype()) || in.mask.defined() || in.bias.defined() || spec.dropout > 0) return {};
  if (spec.window > 0 || spec.document_ends) return {};
  if (!std::isnormal(scale) || scale < 0 || queries < 2 || keys < 2) return {};
  for (const Array* x : {&in.q, &in.v}) {
    if (x->numel() == 0 || x->size(3) % kLanes != 0 || x->size(3) > 256) return {};
  }
  const bool has_default_lengths = queries % kDefaultLength == 0 && keys % kDefaultLength == 0;
  if (!has_default_lengths && in.q.size(0) * in.q.size(1) * queries * keys < kMinScoresToCompile) return {};

  FlashProblem problem{.dtype = in.q.dtype(), .scale = scale};
  if (!spec.causal || spec.query_offset >= keys - 1) return problem;
  if (spec.query_offset != 0 && (queries > keys || spec.query_offset != keys - queries)) return {};
  problem.diagonal = spec.query_offset == 0 ? Diagonal::top_left : Diagonal::bottom_right;
  return problem;
}

/// Axes of size 1 may have any stride in Cairn, but not in cuDNN.
FlashLayout describe(const Array& x) {
  if (x.dim() == 3) return {{x.size(0), x.size(1), x.size(2), 1}, {x.size(1) * x.size(2), x.size(2), 1, 1}};
  const int64_t position = x.strides()[2], head = x.size(1) == 1 ? x.size(3) : x.strides()[1];
  const int64_t example = x.size(0) == 1 ? std::max(x.size(1) * head, x.size(2) * position) : x.strides()[0];
  return {{x.size(0), x.size(1), x.size(2), x.size(3)}, {example, head, position, x.strides()[3]}};
}

bool is_usable(const Array& x) {
  if (address_alignment(x) != kVectorBytes) return false;
  if (x.dim() == 3) return x.layout().is_contiguous();
  const std::array<int64_t, 4> strides = describe(x).strides;
  return strides[3] == 1 && std::all_of(strides.begin(), strides.end() - 1,
                                        [&](int64_t step) { return step >= x.size(3) && step % kLanes == 0; });
}

/// A copy that is contiguous as [B, T, H, D], or as it is for `lse`.
Array repacked(const Array& x) {
  if (x.dim() == 3) return x.copy(x.dtype(), MemoryCategory::workspace);
  return x.transposed(1, 2).copy(x.dtype(), MemoryCategory::workspace).transposed(1, 2);
}

Array usable(const Array& x) { return is_usable(x) ? x : repacked(x); }

/// Runs one call, unless the library refuses it. `arrays` are in the order of `FlashSlot`.
bool call(FlashLibrary& library, FlashProblem problem, const Arrays& arrays) {
  std::array<std::byte*, kFlashSlots> addresses{};
  for (size_t slot = 0; slot < arrays.size(); ++slot) {
    if (!is_usable(arrays[slot]) || arrays[slot].layout().extent() > INT32_MAX) return false;
    problem.tensors[slot] = describe(arrays[slot]);
    addresses[slot] = arrays[slot].bytes();
  }
  if (!library.supports(problem)) return false;
  library.run(problem, addresses);
  return true;
}

/// Zero if there is none.
int64_t largest_divisor(int64_t number, int64_t max_divisor) {
  int64_t divisor = std::min(number, max_divisor);
  while (divisor > 0 && number % divisor != 0) --divisor;
  return divisor;
}

}  // namespace

bool flash_attention(FlashLibrary& library, const AttentionSpec& spec, const AttentionInputs& in,
                     const AttentionOutputs& out) {
  const std::optional<FlashProblem> problem = make_problem(spec, in);
  return problem && call(library, *problem, {usable(in.q), usable(in.k), usable(in.v), out.out, out.lse});
}

bool flash_attention_backward(FlashLibrary& library, const AttentionSpec& spec, const AttentionInputs& in,
                              const AttentionOutputs& out, const Array& grad,
                              const AttentionGradients& gradients, int64_t max_scores) {
  std::optional<FlashProblem> problem = make_problem(spec, in);
  if (!problem || grad.dtype() != in.q.dtype()) return false;
  problem->backward = true;

  // Equal parts, so that one graph serves them all. A key head stays with its query heads.
  const int64_t batch = in.k.size(0), key_heads = in.k.size(1);
  const int64_t max_heads = max_scores / (in.q.size(1) / key_heads * in.q.size(2) * in.k.size(2));
  const int64_t heads = largest_divisor(key_heads, max_heads);
  if (heads == 0) return false;
  const int64_t examples = heads < key_heads ? 1 : largest_divisor(batch, max_heads / heads);

  Arrays operands{usable(in.q), usable(in.k), usable(in.v), usable(out.out), out.lse,
                  usable(grad), gradients.q,  gradients.k,  gradients.v};
  // Some versions of cuDNN read the output's gradient with the output's strides.
  if (describe(operands[kOutGrad]) != describe(operands[kOut])) {
    operands[kOutGrad] = repacked(grad);
    if (describe(operands[kOutGrad]) != describe(operands[kOut])) operands[kOut] = repacked(out.out);
  }
  for (int64_t example = 0; example < batch; example += examples) {
    for (int64_t head = 0; head < key_heads; head += heads) {
      Arrays parts;
      for (const Array& x : operands) {
        const int64_t group = x.size(1) / key_heads;
        parts.push_back(x.sliced(0, example, examples).sliced(1, head * group, heads * group));
      }
      parts[kLse] = usable(parts[kLse]);
      if (!call(library, *problem, parts)) return false;
    }
  }
  return true;
}

}  // namespace cairn::cuda
