// A GPU as a device: Cairn's kernels, on CUDA's memory, streams and libraries.
#include "cairn/tensor/cuda/cuda_backend.h"

#include <mutex>
#include <new>
#include <optional>

#include "cairn/tensor/cuda/cuda_libraries.h"
#include "cairn/tensor/cuda/host_memory.h"
#include "cairn/tensor/gpu/flash/calls.h"  // Back end: CUDA runs these kernels.
#include "cairn/tensor/gpu/gpu_backend.h"  // Back end: CUDA runs these kernels.

namespace cairn::cuda {
namespace {

/// Also reports what kernels have written in the fault record, which is host memory that the GPU can reach.
class ComputeStream final : public CudaStream {
 public:
  explicit ComputeStream(const Context& context) : CudaStream(context) {
    const Context::Guard guard(context);
    void *on_host = nullptr, *on_device = nullptr;
    require(cudaHostAlloc(&on_host, sizeof(gpu::Fault), cudaHostAllocMapped), "cudaHostAlloc");
    require(cudaHostGetDevicePointer(&on_device, on_host, 0), "cudaHostGetDevicePointer");
    fault_ = new (on_host) gpu::Fault{};
    fault_on_device_ = static_cast<gpu::Fault*>(on_device);
  }

  gpu::Fault* fault_record() const { return fault_on_device_; }

  void synchronize() override {
    CudaStream::synchronize();
    const std::scoped_lock lock(mutex_);
    gpu::throw_if_set(*fault_);
  }

 private:
  std::mutex mutex_;
  gpu::Fault *fault_ = nullptr, *fault_on_device_ = nullptr;
};

class FlashLauncher final : public gpu::flash::Launcher {
 public:
  explicit FlashLauncher(CudaStream& compute) : compute_(compute) {}

  /// Querying a kernel loads it, which takes time and device memory, so only the first call does.
  bool supports(int head_width) override {
    const std::scoped_lock lock(mutex_);
    if (!max_head_width_) max_head_width_ = query_max_head_width();
    return head_width <= *max_head_width_;
  }
  void launch(gpu::flash::Pass pass, const gpu::flash::Params& params) override {
    const Context::Guard guard(compute_.context());
    require(static_cast<cudaError_t>(gpu::flash::launch_on_cuda(pass, params, compute_.handle())),
            "an attention kernel's launch");
  }

 private:
  int query_max_head_width() const {
    constexpr int kWidthStep = 64;
    const Context::Guard guard(compute_.context());
    int width = 0;
    while (width < gpu::flash::kMaxHeadWidth && gpu::flash::can_run_on_cuda(width + kWidthStep))
      width += kWidthStep;
    return width;
  }

  CudaStream& compute_;
  std::mutex mutex_;
  std::optional<int> max_head_width_;
};

class CudaBackend final : public gpu::GpuBackend {
 public:
  explicit CudaBackend(int index) : context_(index) {
    const Context::Guard guard(context_);
    require(static_cast<cudaError_t>(gpu::supports_early_launch(&starts_early_)), "loading Cairn's kernels");
#ifdef CAIRN_HAS_CUDNN
    cudnn_ = open_cudnn(compute_);
    convolutions_ = open_cudnn_convolutions(compute_);
#endif
  }

  std::string describe() const override {
    const cudaDeviceProp& gpu = context_.properties();
    return fmt::format("{}, sm_{}{}, {}, CUDA {}.{}, {}", gpu.name, gpu.major, gpu.minor,
                       format_bytes(static_cast<int64_t>(gpu.totalGlobalMem)), CUDART_VERSION / 1000,
                       CUDART_VERSION % 1000 / 10, cudnn_ ? "cuDNN" : "no cuDNN");
  }

  Allocator& allocator() override { return allocator_; }

  Stream& stream(StreamRole role) override {
    if (role == StreamRole::compute) return compute_;
    return role == StreamRole::copy ? copy_ : collective_;
  }

  void transfer(void* to, const void* from, int64_t bytes, Stream& stream) override {
    if (bytes == 0) return;
    const Context::Guard guard(context_);
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, dynamic_cast<CudaStream&>(stream).handle()),
            "cudaMemcpyAsync");
  }
  void upload(void* to, const void* from, int64_t bytes) override { uploader_.upload(to, from, bytes); }
  std::shared_ptr<std::byte> pinned(int64_t bytes) override { return pool_.acquire(bytes); }

  void launch(const gpu::Launch& launch) override {
    const Context::Guard guard(context_);
    require(static_cast<cudaError_t>(gpu::launch_on_cuda(launch, compute_.handle(), starts_early_)),
            "a kernel's launch");
  }
  gpu::Fault* fault_record() override { return compute_.fault_record(); }

  void gemm(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) override {
    cuda::gemm(*cublas_, a, b, bias, accumulate, out);
  }
  GemmHints gemm_hints() const override { return {.rows = 4096, .multiple = 64}; }
  void allow_tf32() override {
    cublas_->allow_tf32();
    if (convolutions_) convolutions_->allow_tf32();
  }

  void convolve(const Convolution& params) override {
    if (params.is_pointwise() || !convolutions_ || !convolutions_->convolve(params)) Backend::convolve(params);
  }

  void attention(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out) override {
    if (cudnn_ && flash_attention(*cudnn_, spec, in, out)) return;
    if (!gpu::flash::compute_attention(flash_, spec, in, out)) GpuBackend::attention(spec, in, out);
  }
  void attention_backward(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out,
                          const Array& grad, const AttentionGradients& gradients) override {
    if (cudnn_ && flash_attention_backward(*cudnn_, spec, in, out, grad, gradients)) return;
    if (!gpu::flash::compute_attention_backward(flash_, spec, in, out, grad, gradients))
      GpuBackend::attention_backward(spec, in, out, grad, gradients);
  }

 private:
  /// Locks ordinary memory, which is aligned as direct I/O needs and which every file system can reach.
  std::shared_ptr<std::byte> pin(int64_t bytes) {
    const std::shared_ptr<std::byte> memory = Backend::pinned(bytes);
    const Context::Guard guard(context_);
    const cudaError_t status = cudaHostRegister(memory.get(), bytes, cudaHostRegisterPortable);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      throw OutOfMemory(fmt::format("out of memory: cannot pin {} on the host", format_bytes(bytes)));
    }
    require(status, "cudaHostRegister");
    return {memory.get(), [this, memory](std::byte* data) {
              const Context::Guard unpinning(context_);
              cudaHostUnregister(data);  // A failure stays as the thread's last error, or with the context.
            }};
  }

  Context context_;
  ComputeStream compute_{context_};
  CudaStream copy_{context_}, collective_{context_, /*high_priority=*/true};
  Allocator allocator_{device_pages(compute_)};
  PinnedPool pool_{[this](int64_t bytes) { return pin(bytes); }};
  Uploader uploader_{*this, pool_};
  std::unique_ptr<Cublas> cublas_ = open_cublas(compute_);
  std::unique_ptr<FlashLibrary> cudnn_;
  FlashLauncher flash_{compute_};
  bool starts_early_ = false;
  std::unique_ptr<ConvLibrary> convolutions_;
};

int count_devices(Device requested) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    require(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
    check(driver > 0, "device {} is not available: no NVIDIA driver was found; use cpu", requested);
    fail("device {} is not available: the NVIDIA driver is for CUDA {}, and this build needs {}; update it",
         requested, driver / 1000, CUDART_VERSION / 1000);
  }
  check(status == cudaSuccess, "device {} is not available: {} ({}); use cpu", requested,
        cudaGetErrorString(status), cudaGetErrorName(status));
  return count;
}

}  // namespace

int device_count() { return count_devices({DeviceType::cuda}); }

int64_t read_free_memory(Backend& gpu) {
  const Context::Guard guard(static_cast<CudaStream&>(gpu.stream(StreamRole::compute)).context());
  size_t free_bytes = 0, total_bytes = 0;
  require(cudaMemGetInfo(&free_bytes, &total_bytes), "cudaMemGetInfo");
  return static_cast<int64_t>(free_bytes);
}

Backend* find_backend(int index) {
  // Never destroyed, like the CPU's.
  static auto* const backends =
      new std::vector<std::atomic<Backend*>>(count_devices({DeviceType::cuda, index}));
  if (index < 0 || index >= std::ssize(*backends)) return nullptr;
  std::atomic<Backend*>& found = (*backends)[index];
  if (found == nullptr) {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    if (found == nullptr) found = new CudaBackend(index);
  }
  return found;
}

}  // namespace cairn::cuda
