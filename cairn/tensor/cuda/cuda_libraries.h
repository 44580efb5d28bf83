// cuBLASLt and cuDNN, each for one compute stream. They load on first use, and any thread may call them.
#pragma once

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/cuda/cuda_context.h"
#include "cairn/tensor/cuda/flash_calls.h"
#include "cairn/tensor/cuda/gemm_calls.h"
#include "cairn/tensor/detail/spatial.h"

namespace cairn::cuda {

class Cublas : public GemmLibrary {
 public:
  /// As `Backend::allow_tf32`.
  virtual void allow_tf32() = 0;
};

class ConvLibrary {
 public:
  virtual ~ConvLibrary() = default;
  /// `Backend::convolve`, or false, with nothing written, if the library has no deterministic kernel for it.
  virtual bool convolve(const Convolution& params) = 0;
  virtual void allow_tf32() = 0;
};

std::unique_ptr<Cublas> open_cublas(CudaStream& compute);
/// Only a build with cuDNN defines these.
std::unique_ptr<FlashLibrary> open_cudnn(CudaStream& compute);
std::unique_ptr<ConvLibrary> open_cudnn_convolutions(CudaStream& compute);

/// Scratch memory for one call, aligned as both libraries need. It may go as soon as the call is queued.
class Workspace {
 public:
  Workspace(int64_t bytes, Device device) {
    constexpr int64_t kAlignment = 256;
    if (bytes == 0) return;
    memory_ = Array::workspace({bytes + kAlignment}, DType::u8, device);
    const auto address = reinterpret_cast<int64_t>(memory_.bytes());
    data_ = memory_.bytes() + (round_up(address, kAlignment) - address);
  }
  void* data() const { return data_; }

 private:
  Array memory_;
  void* data_ = nullptr;
};

}  // namespace cairn::cuda
