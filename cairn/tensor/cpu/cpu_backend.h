#pragma once

#include "cairn/tensor/detail/backend.h"

namespace cairn::cpu {

/// The kernels are defined by family, in the files beside this one.
class CpuBackend final : public Backend {
 public:
  CpuBackend();

  std::string describe() const override;
  Allocator& allocator() override;
  Stream& stream(StreamRole role) override;
  void transfer(void* to, const void* from, int64_t bytes, Stream& stream) override;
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
  void gemm(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) override;
  void attention(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out) override;
  void attention_backward(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out,
                          const Array& grad, const AttentionGradients& gradients) override;
  void convolve(const Convolution& params) override;
  void resample(const Resampling& params) override;
  void channel_moments(const Array& x, int64_t group, const Array& moments) override;
  void channel_norm(const ChannelNorm& norm, const Array& residual, const Array& out) override;
  void channel_norm_backward(const ChannelNorm& norm, const ChannelNormGradients& gradients) override;
  void update(const UpdateRule& rule, std::span<const UpdateSlot> slots) override;

 private:
  Allocator allocator_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace cairn::cpu
