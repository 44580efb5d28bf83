// Matrix products through cuBLASLt.
#include <cublasLt.h>

#include <map>

#include "cairn/tensor/cuda/cuda_libraries.h"
#include "cairn/tensor/cuda/shared_library.h"

namespace cairn::cuda {
namespace {

constexpr uint64_t kMaxWorkspace = uint64_t{32} << 20;  // What NVIDIA recommends for Hopper.
constexpr size_t kMaxPlans = 4096;

/// Opened on first use: linking it would cost every program 200 MiB, and a slow start.
class Library {
  SharedLibrary library_{fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR), CAIRN_CUBLASLT};

 public:
// NOLINTBEGIN(bugprone-macro-parentheses)
#define CAIRN_IMPORT(name) \
  decltype(&cublasLt##name) name = library_.find<decltype(cublasLt##name)>("cublasLt" #name)
  // NOLINTEND(bugprone-macro-parentheses)
  CAIRN_IMPORT(Create);
  CAIRN_IMPORT(GetStatusName);
  CAIRN_IMPORT(Matmul);
  CAIRN_IMPORT(MatmulAlgoGetHeuristic);
  CAIRN_IMPORT(MatmulDescCreate);
  CAIRN_IMPORT(MatmulDescDestroy);
  CAIRN_IMPORT(MatmulDescSetAttribute);
  CAIRN_IMPORT(MatmulPreferenceCreate);
  CAIRN_IMPORT(MatmulPreferenceDestroy);
  CAIRN_IMPORT(MatmulPreferenceSetAttribute);
  CAIRN_IMPORT(MatrixLayoutCreate);
  CAIRN_IMPORT(MatrixLayoutDestroy);
  CAIRN_IMPORT(MatrixLayoutSetAttribute);
#undef CAIRN_IMPORT
};

const Library& lt() {
  static const Library library;
  return library;
}

void require(cublasStatus_t status, std::string_view call) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuda: {} failed with {}", call, lt().GetStatusName(status));
}

template <class Opaque>
using Owned = std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)>;

// An attribute's type must be the one in cublasLt.h, so each caller spells it out.
template <class T>
void set(const Owned<cublasLtMatmulDescOpaque_t>& target, cublasLtMatmulDescAttributes_t name, T value) {
  require(lt().MatmulDescSetAttribute(target.get(), name, &value, sizeof(T)), "cublasLtMatmulDescSetAttribute");
}
template <class T>
void set(const Owned<cublasLtMatrixLayoutOpaque_t>& target, cublasLtMatrixLayoutAttribute_t name, T value) {
  require(lt().MatrixLayoutSetAttribute(target.get(), name, &value, sizeof(T)),
          "cublasLtMatrixLayoutSetAttribute");
}
template <class T>
void set(const Owned<cublasLtMatmulPreferenceOpaque_t>& target, cublasLtMatmulPreferenceAttributes_t name,
         T value) {
  require(lt().MatmulPreferenceSetAttribute(target.get(), name, &value, sizeof(T)),
          "cublasLtMatmulPreferenceSetAttribute");
}

cudaDataType_t to_cuda_type(DType dtype) {
  if (is_half(dtype)) return dtype == DType::f16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == DType::f32 ? CUDA_R_32F : CUDA_R_64F;
}

Owned<cublasLtMatrixLayoutOpaque_t> make_layout(const MatrixLayout& matrix, DType dtype, int64_t batch) {
  cublasLtMatrixLayout_t created = nullptr;
  require(lt().MatrixLayoutCreate(&created, to_cuda_type(dtype), matrix.rows, matrix.columns, matrix.leading),
          "cublasLtMatrixLayoutCreate");
  Owned<cublasLtMatrixLayoutOpaque_t> layout(created, lt().MatrixLayoutDestroy);
  if (batch > 1) {
    set<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return layout;
}

Owned<cublasLtMatmulDescOpaque_t> make_operation(const GemmProblem& problem, bool tf32) {
  cublasComputeType_t compute = problem.input == DType::f64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  if (tf32 && problem.input == DType::f32) compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  cublasLtMatmulDesc_t created = nullptr;
  require(lt().MatmulDescCreate(&created, compute, to_cuda_type(compute_dtype(problem.input))),
          "cublasLtMatmulDescCreate");
  Owned<cublasLtMatmulDescOpaque_t> operation(created, lt().MatmulDescDestroy);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA, problem.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB, problem.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (problem.has_bias) {
    set<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    // The heuristic reads only this address's alignment.
    set<uintptr_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, kVectorBytes);
  }
  return operation;
}

Owned<cublasLtMatmulPreferenceOpaque_t> make_preference(const GemmProblem& problem) {
  cublasLtMatmulPreference_t created = nullptr;
  require(lt().MatmulPreferenceCreate(&created), "cublasLtMatmulPreferenceCreate");
  Owned<cublasLtMatmulPreferenceOpaque_t> preference(created, lt().MatmulPreferenceDestroy);
  set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspace);
  // A sum may be split only if its parts stay unrounded and are added in a fixed order, in a second step.
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.a.alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.b.alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.c.alignment);
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.c.alignment);
  return preference;
}

/// The heuristic's first choice. Timing several would make results differ from run to run.
struct Plan {
  Plan(cublasLtHandle_t handle, const GemmProblem& problem, bool tf32)
      : operation(make_operation(problem, tf32)),
        a(make_layout(problem.a, problem.input, problem.batch)),
        b(make_layout(problem.b, problem.input, problem.batch)),
        c(make_layout(problem.c, problem.output, problem.batch)) {
    int count = 0;
    const cublasStatus_t status =
        lt().MatmulAlgoGetHeuristic(handle, operation.get(), a.get(), b.get(), c.get(), c.get(),
                                    make_preference(problem).get(), 1, &choice, &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return;
    require(status, "cublasLtMatmulAlgoGetHeuristic");
    found = count > 0 && choice.state == CUBLAS_STATUS_SUCCESS;
  }

  Owned<cublasLtMatmulDescOpaque_t> operation;
  Owned<cublasLtMatrixLayoutOpaque_t> a, b, c;
  cublasLtMatmulHeuristicResult_t choice{};
  bool found = false;
};

class CublasLt final : public Cublas {
 public:
  explicit CublasLt(CudaStream& compute) : compute_(compute) {}

  void allow_tf32() override {
    const std::scoped_lock lock(mutex_);
    check(
        tf32_ || !has_run_f32_,
        "allow_tf32: {} has already multiplied in f32, and a replay must match its forward pass; call it first",
        compute_.context().device());
    tf32_ = true;
  }

  bool supports(const GemmProblem& problem) override { return get_plan(problem)->found; }

  void run(const GemmCall& call) override {
    const std::shared_ptr<const Plan> plan = get_plan(call.problem);
    // Outside the lock, since an allocation can make a budget go to work.
    const Workspace workspace(static_cast<int64_t>(plan->choice.workspaceSize), compute_.context().device());
    static constexpr std::array<float, 2> kFloats{0, 1};
    static constexpr std::array<double, 2> kDoubles{0, 1};
    const auto factor = [&](bool one) -> const void* {
      if (call.problem.input == DType::f64) return &kDoubles[one ? 1 : 0];
      return &kFloats[one ? 1 : 0];
    };

    const Context::Guard guard(compute_.context());
    const std::scoped_lock lock(mutex_);
    if (call.problem.has_bias) set<const void*>(plan->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.bias);
    require(lt().Matmul(handle_, plan->operation.get(), factor(true), call.a, plan->a.get(), call.b,
                        plan->b.get(), factor(call.accumulate), call.c, plan->c.get(), call.c, plan->c.get(),
                        &plan->choice.algo, workspace.data(), plan->choice.workspaceSize, compute_.handle()),
            "cublasLtMatmul");
  }

 private:
  std::shared_ptr<const Plan> get_plan(const GemmProblem& problem) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find(problem); found != plans_.end()) return found->second;
    const Context::Guard guard(compute_.context());
    if (handle_ == nullptr) require(lt().Create(&handle_), "cublasLtCreate");
    if (plans_.size() == kMaxPlans) plans_.clear();
    has_run_f32_ = has_run_f32_ || problem.input == DType::f32;
    return plans_.emplace(problem, std::make_shared<Plan>(handle_, problem, tf32_)).first->second;
  }

  CudaStream& compute_;
  std::mutex mutex_;
  cublasLtHandle_t handle_ = nullptr;
  std::map<GemmProblem, std::shared_ptr<const Plan>> plans_;
  bool tf32_ = false, has_run_f32_ = false;
};

}  // namespace

std::unique_ptr<Cublas> open_cublas(CudaStream& compute) { return std::make_unique<CublasLt>(compute); }

}  // namespace cairn::cuda
