// The fused attention kernels on a GPU.
#include <cuda_runtime.h>

#include "cairn/tensor/gpu/flash/tensor_cores.cuh"

namespace cairn::gpu::flash {

int launch_on_cuda(Pass pass, const Params& params, void* stream) {
  return visit_kernel(pass, params, [&]<class Half, class T>(Half, T) {
    const cudaError_t status =
        cudaFuncSetAttribute(run_pass<Half, T>, cudaFuncAttributeMaxDynamicSharedMemorySize, T::kSharedBytes);
    if (status != cudaSuccess) return status;
    void* arguments[] = {const_cast<Params*>(&params)};
    return cudaLaunchKernel(run_pass<Half, T>, T::count_blocks(params), T::kThreads, arguments, T::kSharedBytes,
                            static_cast<cudaStream_t>(stream));
  });
}

bool can_run_on_cuda(int head_width) {
  int device = 0, max_shared_bytes = 0;
  if (cudaGetDevice(&device) != cudaSuccess ||
      cudaDeviceGetAttribute(&max_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device) !=
          cudaSuccess) {
    return false;
  }
  const auto can_run = [&]<class Half, class T>(Half, T) {
    cudaFuncAttributes attributes{};  // Code for an older GPU has empty kernels, even on a newer GPU.
    return cudaFuncGetAttributes(&attributes, run_pass<Half, T>) == cudaSuccess &&
           attributes.ptxVersion >= 80 && T::kSharedBytes <= max_shared_bytes;
  };
  Params params;
  params.q.width = head_width;
  for (const Pass pass : {Pass::forward, Pass::query_gradient, Pass::key_value_gradient}) {
    if (!visit_kernel(pass, params, can_run)) return false;
  }
  return true;
}

}  // namespace cairn::gpu::flash
