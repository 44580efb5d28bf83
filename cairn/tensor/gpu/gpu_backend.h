#pragma once

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/gpu/launch.h"

namespace cairn::gpu {

/// Cairn's own GPU kernels, in plain C++. A subclass adds memory, streams, transfers and `gemm`, and runs the
/// launches. No method waits for the device. Workspace comes from the allocator and goes back as soon as the
/// last launch is queued, so the allocator must be ordered by the compute stream.
class GpuBackend : public Backend {
 public:
  void copy(const Array& from, const Array& to) override;
  void map(MapKernel kernel, std::span<const MapOperand> operands, const Array& out) override;
  void reduce(Reduction reduction, const Array& x, const Array& out) override;
  void sum_of_squares(std::span<const Array> arrays, const Array& out) override;
  void cumsum(const Array& x, const Array& out) override;
  void argsort(const Array& x, bool descending, const Array& out) override;
  void search_sorted(const Array& sorted, const Array& values, const Array& out) override;
  void softmax(const Array& x, bool log, const Array& out) override;
  void norm(const NormSpec& spec, const Array& x, const Array& weight, const Array& bias,
            const Array& out) override;
  void norm_backward(const NormSpec& spec, const Array& x, const Array& weight, const Array& grad,
                     const NormGradients& gradients) override;
  void rotate(const Array& x, const Array& cos, const Array& sin, bool inverse, const Array& out) override;
  void cross_entropy(const CrossEntropySpec& spec, const Array& logits, const Array& targets,
                     const Array& scale, const Array& losses, const Array& grad) override;
  void gather(std::string_view op, const Array& x, int axis, const Array& index, const Array& out) override;
  void scatter_add(std::string_view op, const Array& values, int axis, const Array& index,
                   const Array& out) override;
  /// The tiled path, which takes every option in O(T) memory. It calls `gemm` on batches of 3-d operands, with
  /// results in the compute dtype. `lse` is a natural logarithm, and +infinity for a query that sees no key.
  void attention(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out) override;
  void attention_backward(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out,
                          const Array& grad, const AttentionGradients& gradients) override;
  void resample(const Resampling& params) override;
  void channel_moments(const Array& x, int64_t group, const Array& moments) override;
  void channel_norm(const ChannelNorm& norm, const Array& residual, const Array& out) override;
  void channel_norm_backward(const ChannelNorm& norm, const ChannelNormGradients& gradients) override;
  void update(const UpdateRule& rule, std::span<const UpdateSlot> slots) override;

  /// Queues a kernel on the compute stream.
  virtual void launch(const Launch& launch) = 0;
  /// The record in which kernels report an index out of range, as they address it. The host must be able to
  /// read it too, as it can mapped pinned memory, and passes it to `throw_if_set` after each synchronisation.
  virtual Fault* fault_record() = 0;
  /// Where kernels find the first element of an array.
  virtual std::byte* address(const Array& array) const { return array.bytes(); }
};

/// If a kernel has reported a fault, clears the record and throws the error that the CPU would have thrown.
void throw_if_set(Fault& fault);

}  // namespace cairn::gpu
