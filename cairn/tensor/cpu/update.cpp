#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/detail/steps.h"

namespace cairn::cpu {
namespace {

/// Updates elements [begin, end) of one parameter.
template <class T, class Step>
void update_as(const Step step, const UpdateSlot& slot, int64_t begin, int64_t end) {
  using V = Vec<T>;
  constexpr int kWritten = 1 + Step::kStates;
  const Elements grads(slot.grad);
  const std::array written{Elements(slot.value), Elements(slot.state[0]), Elements(slot.state[1])};
  alignas(kVectorBytes) T buffers[kWritten + 1][kBlock];
  for (int64_t first = begin; first < end; first += kBlock) {
    const int64_t count = std::min(kBlock, end - first);
    const T* grad = grads.read(first, count, buffers[kWritten]);
    std::array<T*, kWritten> runs{};
    for (int j = 0; j < kWritten; ++j) {
      runs[j] = written[j].target(first, count, buffers[j]);
      written[j].read(first, count, buffers[j]);
    }
    for_vectors<T>(count, [=](int64_t i) {
      std::array<V, kWritten> values;
      for (int j = 0; j < kWritten; ++j) values[j] = V::load(runs[j] + i);
      step.apply(V::load(grad + i), values[0], values.data() + 1);
      for (int j = 0; j < kWritten; ++j) values[j].store(runs[j] + i);
    });
    for (int j = 0; j < kWritten; ++j) written[j].write(first, count, runs[j]);
  }
}

void update_range(const auto& spec, const UpdateSlot& slot, int64_t begin, int64_t end) {
  with_float_type(slot.value.dtype(), [&]<class T>(T) {
    dispatch_step_type<Vec<T>>(
        spec, [&]<class Step>(const Step&) { update_as<T>(Step::create(spec, slot.step), slot, begin, end); });
  });
}

}  // namespace

void CpuBackend::update(const UpdateRule& rule, std::span<const UpdateSlot> slots) {
  // Threads share out the blocks of all parameters, so small ones need no parallel region each.
  int64_t blocks = 0;
  for (const UpdateSlot& slot : slots) blocks += ceil_div(slot.value.numel(), kBlock);
  parallel_for(choose_worker_count(blocks, kBlock / 8), blocks,
               [&](int64_t begin, int64_t end, int /*worker*/) {
                 int64_t start = 0;
                 for (const UpdateSlot& slot : slots) {
                   const int64_t count = slot.value.numel();
                   const int64_t first = std::max<int64_t>(begin - start, 0) * kBlock;
                   const int64_t last = std::min((end - start) * kBlock, count);
                   if (first < last)
                     std::visit([&](const auto& spec) { update_range(spec, slot, first, last); }, rule);
                   start += ceil_div(count, kBlock);
                 }
               });
}

}  // namespace cairn::cpu
