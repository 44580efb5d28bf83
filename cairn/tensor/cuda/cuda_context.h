// CUDA's statuses, contexts, streams and virtual memory.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <mutex>

#include "cairn/tensor/memory/allocator.h"

namespace cairn::cuda {

/// Throws unless `call` succeeded, and names the status.
void require(cudaError_t status, std::string_view call);
void require(CUresult status, std::string_view call);

/// One GPU's primary context. It lives for ever, as does everything made in it: by the time that statics are
/// destroyed, the runtime may be gone.
class Context {
 public:
  explicit Context(int index);

  Device device() const { return {DeviceType::cuda, index_}; }
  const cudaDeviceProp& properties() const { return properties_; }

  /// Makes the GPU the calling thread's for the length of a scope. Every call of CUDA or its libraries needs
  /// one.
  class Guard {
   public:
    [[nodiscard]] explicit Guard(const Context& context);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard();

   private:
    CUcontext outer_ = nullptr;
  };

 private:
  int index_;
  CUcontext handle_ = nullptr;
  cudaDeviceProp properties_{};
};

class CudaStream : public Stream {
 public:
  /// An urgent stream's kernels go ahead of those that wait in others.
  explicit CudaStream(const Context& context, bool high_priority = false);

  const Context& context() const { return context_; }
  cudaStream_t handle() const { return handle_; }

  std::shared_ptr<const Event> record() override;
  void wait(const Event& event) override;
  void synchronize() override;
  /// Makes every later `synchronize` throw: what the stream computes can no longer be trusted.
  void set_failure(std::string message);

 private:
  class CudaEvent;

  const Context& context_;
  cudaStream_t handle_ = nullptr;
  std::mutex mutex_;
  std::vector<cudaEvent_t> free_events_;
  std::string failure_message_;
  std::atomic<cudaError_t> failure_ = cudaSuccess;  // Met by an event, which cannot throw.
};

/// The GPU's virtual memory. No page is unmapped while work that is queued on `compute` may use it.
std::unique_ptr<Pages> device_pages(CudaStream& compute);

}  // namespace cairn::cuda
