#include "cairn/tensor/detail/backend.h"

#include <cstdlib>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/formulas.h"

namespace cairn {

void Backend::upload(void* to, const void* from, int64_t bytes) {
  Stream& queue = stream(StreamRole::compute);
  transfer(to, from, bytes, queue);
  queue.synchronize();
}

std::shared_ptr<std::byte> Backend::pinned(int64_t bytes) {
  void* memory = std::aligned_alloc(kPinnedAlignment, round_up(std::max<int64_t>(bytes, 1), kPinnedAlignment));
  if (memory == nullptr) {
    throw OutOfMemory(fmt::format("out of memory: cannot allocate {} on the host", format_bytes(bytes)));
  }
  return {static_cast<std::byte*>(memory), [](void* block) { std::free(block); }};
}

bool Backend::scatter_add_widened(std::string_view op, const Array& values, int axis, const Array& index,
                                  const Array& out) {
  const DType wide = compute_dtype(out.dtype());
  if (values.dtype() == wide && out.dtype() == wide) return false;
  const Array sums = out.to(wide);
  scatter_add(op, values.to(wide), axis, index, sums);
  if (out.dtype() != wide) copy(sums, out);
  return true;
}

void fill(const Array& out, Scalar value) {
  const std::array<MapOperand, 1> operands{value};
  const DType compute =
      is_floating(value.dtype()) && !is_floating(out.dtype()) ? DType::f64 : compute_dtype(out.dtype());
  backend(out.device()).map({formula::id<formula::Copy>(), formula::kValue, compute}, operands, out);
}

AttentionBand AttentionSpec::make_band(int64_t query_count, int64_t key_count) const {
  const int64_t max_distance = window > 0 ? window - 1 : query_count + key_count + std::abs(query_offset);
  return {.query_count = query_count,
          .key_count = key_count,
          .min_offset = query_offset - max_distance,
          .max_offset = query_offset + (causal ? 0 : max_distance),
          .document_ends = document_ends ? document_ends->data() : nullptr,
          .document_count = document_ends ? std::ssize(*document_ends) : 0};
}

}  // namespace cairn
