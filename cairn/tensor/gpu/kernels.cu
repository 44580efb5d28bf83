// The kernels of kernels.h on a GPU.
#include <cuda_runtime.h>

#include "cairn/tensor/gpu/kernels.h"

namespace cairn::gpu {
namespace {

constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// Another lane's value, fetched word by word.
template <class V, class F>
__device__ __forceinline__ V shuffled(V value, F shuffle) {
  unsigned words[sizeof(V) / sizeof(unsigned)];
  memcpy(words, &value, sizeof(V));
  CAIRN_UNROLL
  for (unsigned& word : words) word = shuffle(word);
  memcpy(&value, words, sizeof(V));
  return value;
}

struct DeviceBlock {
  template <class F>
  __device__ __forceinline__ void each(F phase) const {
    phase(static_cast<int>(threadIdx.x));
    __syncthreads();
  }

  template <class F>
  __device__ __forceinline__ void once(F phase) const {
    if (threadIdx.x == 0) phase();
    __syncthreads();
  }

  /// CUB's block reduction needs the block's size at compile time, and does not promise an order.
  template <class Merge, class F>
  __device__ __forceinline__ auto reduce(Merge merge, F phase) const {
    auto value = phase(static_cast<int>(threadIdx.x));
    using V = decltype(value);
    CAIRN_UNROLL
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      value = merge(
          value, shuffled(value, [=](unsigned word) { return __shfl_down_sync(kAllLanes, word, distance); }));
    if (blockDim.x == kWarp) {
      __syncwarp();
      return shuffled(value, [](unsigned word) { return __shfl_sync(kAllLanes, word, 0); });
    }
    // The next reduction writes `result` only after a barrier, by which all threads have read this one's.
    __shared__ V warps[kMaxThreads / kWarp], result;
    if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    once([&] {
      for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = merge(value, warps[warp]);
      result = value;
    });
    return result;
  }

  template <class T, int N>
  __device__ __forceinline__ T* shared() const {
    __shared__ T memory[N];
    return memory;
  }
};

#if __CUDA_ARCH__ == 750
constexpr int kMaxResidentThreads = 1024;
#else
constexpr int kMaxResidentThreads = 1536;  // Every later multiprocessor takes at least this many.
#endif

template <class K>
constexpr int resident_blocks() {
  if constexpr (requires { K::kResidentBlocks; })
    return std::min(K::kResidentBlocks, kMaxResidentThreads / kBlockThreads);
  return BlockKernel<K> ? 2 : 3;
}

/// `__grid_constant__` lets the kernel index its parameters without first copying them. The bounds hold down
/// registers, so that enough threads are resident to keep the memory busy.
template <class K>
__global__ void __launch_bounds__(BlockKernel<K> ? kMaxThreads : kBlockThreads, resident_blocks<K>())
    run(const __grid_constant__ K kernel) {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  DeviceBlock block;
  run_block(kernel, block, blockIdx.x, gridDim.x);
}

template <class... K>
const void* entry_point(KernelList<K...> /*list*/, int id) {
  static const void* const entries[] = {reinterpret_cast<const void*>(&run<K>)...};
  return entries[id];
}

}  // namespace

int supports_early_launch(bool* is_supported) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, entry_point(Kernels(), 0));
  *is_supported = attributes.ptxVersion >= 90;
  return status;
}

int launch_on_cuda(const Launch& launch, void* stream, bool early) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(launch.blocks), dim3(launch.threads), 0, static_cast<cudaStream_t>(stream), &overlap,
      early ? 1U : 0U};
  void* arguments[] = {const_cast<void*>(launch.parameters)};
  return cudaLaunchKernelExC(&config, entry_point(Kernels(), launch.kernel), arguments);
}

}  // namespace cairn::gpu
