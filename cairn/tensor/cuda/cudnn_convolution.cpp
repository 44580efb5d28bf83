// Convolutions through cuDNN's C API, with channels last throughout.
#include <cudnn.h>

#include <map>

#include "cairn/tensor/cuda/cuda_libraries.h"

namespace cairn::cuda {
namespace {

constexpr size_t kMaxPlans = 1024;
/// Workspace may take this much, or twice the convolution's own arrays if that is more.
constexpr int64_t kDefaultWorkspace = int64_t{32} << 20;
constexpr uintptr_t kVectorBytes = 16;

/// False if cuDNN has no kernel for the problem. Any other failure is an error.
bool accepted(cudnnStatus_t status, std::string_view call) {
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) return false;
  check(status == CUDNN_STATUS_SUCCESS, "conv: {} failed with {}", call, cudnnGetErrorString(status));
  return true;
}

void require(cudnnStatus_t status, std::string_view call) {
  check(accepted(status, call), "conv: {} failed with {}", call, cudnnGetErrorString(status));
}

template <class Descriptor>
std::shared_ptr<Descriptor> owned(cudnnStatus_t (*create)(Descriptor**),
                                  cudnnStatus_t (*destroy)(Descriptor*)) {
  Descriptor* descriptor = nullptr;
  require(create(&descriptor), "making a descriptor");
  return {descriptor, destroy};
}

/// One problem, and the algorithm for it.
class Plan {
 public:
  /// Null if cuDNN has nothing suitable.
  static std::shared_ptr<const Plan> make(cudnnHandle_t handle, const Convolution& params, bool tf32) {
    auto plan = std::make_shared<Plan>();
    return plan->describe(params, tf32) && plan->choose(handle, params) ? plan : nullptr;
  }

  int64_t workspace_bytes() const { return static_cast<int64_t>(bytes_); }

  /// The weight lies as [O, height, width, C / groups].
  bool run(cudnnHandle_t handle, const Convolution& params, void* workspace) const {
    const float one = 1, zero = 0;
    void *const x = params.x.bytes(), *const w = params.weight.bytes(), *const y = params.y.bytes();
    if (params.result == ConvRole::y) {
      return accepted(cudnnConvolutionForward(handle, &one, x_.get(), x, w_.get(), w, conv_.get(),
                                              static_cast<cudnnConvolutionFwdAlgo_t>(algorithm_), workspace,
                                              bytes_, &zero, y_.get(), y),
                      "cudnnConvolutionForward");
    }
    if (params.result == ConvRole::x) {
      return accepted(cudnnConvolutionBackwardData(handle, &one, w_.get(), w, y_.get(), y, conv_.get(),
                                                   static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm_),
                                                   workspace, bytes_, &zero, x_.get(), x),
                      "cudnnConvolutionBackwardData");
    }
    return accepted(cudnnConvolutionBackwardFilter(handle, &one, x_.get(), x, y_.get(), y, conv_.get(),
                                                   static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm_),
                                                   workspace, bytes_, &zero, w_.get(), w),
                    "cudnnConvolutionBackwardFilter");
  }

 private:
  bool describe(const Convolution& params, bool tf32) {
    const DType dtype = params.operand_dtype();
    const cudnnDataType_t type =
        dtype == DType::f32 ? CUDNN_DATA_FLOAT : (dtype == DType::f16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16);
    const auto n = [](int64_t value) { return static_cast<int>(value); };
    const auto images = [&](cudnnTensorDescriptor_t descriptor, const Shape& s) {
      return accepted(
          cudnnSetTensor4dDescriptor(descriptor, CUDNN_TENSOR_NHWC, type, n(s[0]), n(s[3]), n(s[1]), n(s[2])),
          "cudnnSetTensor4dDescriptor");
    };
    const Shape& w = params.weight.shape();
    const ConvGeometry& g = params.geometry;
    require(cudnnSetConvolution2dDescriptor(conv_.get(), n(g.padding[0]), n(g.padding[1]), n(g.stride[0]),
                                            n(g.stride[1]), n(g.dilation[0]), n(g.dilation[1]),
                                            CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT),
            "cudnnSetConvolution2dDescriptor");
    require(cudnnSetConvolutionGroupCount(conv_.get(), n(g.groups)), "cudnnSetConvolutionGroupCount");
    // The default would round f32 to TF32.
    const cudnnMathType_t for_f32 = tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
    require(cudnnSetConvolutionMathType(conv_.get(), is_half(dtype) ? CUDNN_TENSOR_OP_MATH : for_f32),
            "cudnnSetConvolutionMathType");
    return images(x_.get(), params.x.shape()) && images(y_.get(), params.y.shape()) &&
           accepted(cudnnSetFilter4dDescriptor(w_.get(), type, CUDNN_TENSOR_NHWC, n(w[0]), n(w[1]), n(w[2]),
                                               n(w[3])),
                    "cudnnSetFilter4dDescriptor");
  }

  /// Takes the first that fits of the algorithms that are implicit matrix products. Those are documented as
  /// deterministic, lose no digits to a transform, and pick their kernel by heuristics. Nothing is timed, so
  /// every run and every rank makes the same choice.
  bool choose(cudnnHandle_t handle, const Convolution& params) {
    const int64_t limit =
        std::max(kDefaultWorkspace, 2 * (params.x.nbytes() + params.weight.nbytes() + params.y.nbytes()));
    const auto fits = [&](auto get_workspace_size, auto first, auto second, auto out, auto algorithm) {
      algorithm_ = algorithm;
      const cudnnStatus_t status =
          get_workspace_size(handle, first, second, conv_.get(), out, algorithm, &bytes_);
      return accepted(status, "sizing the workspace") && bytes_ <= static_cast<size_t>(limit);
    };
    if (params.result == ConvRole::x) {
      return fits(cudnnGetConvolutionBackwardDataWorkspaceSize, w_.get(), y_.get(), x_.get(),
                  CUDNN_CONVOLUTION_BWD_DATA_ALGO_1);
    }
    if (params.result == ConvRole::weight) {
      return fits(cudnnGetConvolutionBackwardFilterWorkspaceSize, x_.get(), y_.get(), w_.get(),
                  CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1);
    }
    return std::ranges::any_of(
        std::array{CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM},
        [&](auto algorithm) {
          return fits(cudnnGetConvolutionForwardWorkspaceSize, x_.get(), w_.get(), y_.get(), algorithm);
        });
  }

  std::shared_ptr<cudnnTensorStruct> x_ = owned(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  std::shared_ptr<cudnnTensorStruct> y_ = owned(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  std::shared_ptr<cudnnFilterStruct> w_ = owned(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  std::shared_ptr<cudnnConvolutionStruct> conv_ =
      owned(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
  int algorithm_ = 0;
  size_t bytes_ = 0;
};

/// An array of the task as cuDNN needs it: in the operands' dtype, aligned, and with its channels last.
Array prepared(const Convolution& params, ConvRole role) {
  const Array array = role == ConvRole::weight ? params.weight.permuted({0, 2, 3, 1}) : params[role];
  const DType dtype = params.operand_dtype();
  const bool is_result = role == params.result;
  if (array.dtype() == dtype && array.layout().is_contiguous() && !(is_result && params.accumulate) &&
      reinterpret_cast<uintptr_t>(array.bytes()) % kVectorBytes == 0) {
    return params[role];
  }
  const Array copy = is_result ? Array::workspace(array.shape(), dtype, array.device())
                               : array.copy(dtype, MemoryCategory::workspace);
  return role == ConvRole::weight ? copy.permuted({0, 3, 1, 2}) : copy;
}

class CudnnConvolutions final : public ConvLibrary {
 public:
  explicit CudnnConvolutions(CudaStream& compute) : compute_(compute) {}

  void allow_tf32() override { tf32_ = true; }

  bool convolve(const Convolution& params) override {
    const DType dtype = params.operand_dtype();
    const int64_t largest = std::max({params.x.numel(), params.weight.numel(), params.y.numel()});
    if (dtype == DType::f64 || largest > INT32_MAX) return false;
    if (dtype == DType::bf16 && compute_.context().properties().major < 8) return false;
    const std::shared_ptr<const Plan> plan = get_plan(params);
    if (!plan) return false;

    // Outside the lock, since an allocation can trigger an eviction.
    const Convolution converted{params.result,
                                params.geometry,
                                prepared(params, ConvRole::x),
                                prepared(params, ConvRole::weight),
                                prepared(params, ConvRole::y),
                                {}};
    const Workspace workspace(plan->workspace_bytes(), compute_.context().device());
    {
      const std::scoped_lock lock(mutex_);  // A handle serves one thread at a time.
      const Context::Guard guard(compute_.context());
      if (!plan->run(handle_, converted, workspace.data())) return false;
    }
    params.store_result(converted.out());
    return true;
  }

 private:
  std::shared_ptr<const Plan> get_plan(const Convolution& params) {
    const std::pair key(params.make_cache_key(), tf32_.load());
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    const Context::Guard guard(compute_.context());
    if (handle_ == nullptr) {
      require(cudnnCreate(&handle_), "cudnnCreate");
      require(cudnnSetStream(handle_, compute_.handle()), "cudnnSetStream");
    }
    if (plans_.size() == kMaxPlans) plans_.clear();
    return plans_[key] = Plan::make(handle_, params, key.second);
  }

  CudaStream& compute_;
  std::atomic<bool> tf32_ = false;
  std::mutex mutex_;
  cudnnHandle_t handle_ = nullptr;
  std::map<std::pair<std::vector<int64_t>, bool>, std::shared_ptr<const Plan>> plans_;
};

}  // namespace

std::unique_ptr<ConvLibrary> open_cudnn_convolutions(CudaStream& compute) {
  return std::make_unique<CudnnConvolutions>(compute);
}

}  // namespace cairn::cuda
