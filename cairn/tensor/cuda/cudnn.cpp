// Flash attention through cuDNN's frontend, which is slow to compile and so is included only here.
#include <cudnn_frontend.h>

#include <map>

#include "cairn/tensor/cuda/cuda_libraries.h"

namespace cairn::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Port = fe::graph::Tensor_attributes;

constexpr size_t kMaxGraphs = 256;

void require(cudnnStatus_t status, std::string_view call) {
  if (status != CUDNN_STATUS_SUCCESS) fail("cuda: {} failed with {}", call, cudnnGetErrorString(status));
}

void require(fe::error_t status, std::string_view step) {
  if (status.is_bad()) fail("attention: cuDNN failed to {}: {}", step, status.get_message());
}

/// False if cuDNN has no kernel for the graph. Any other failure is an error.
bool accepted(fe::error_t status, std::string_view step) {
  using Code = fe::error_code_t;
  const Code code = status.get_code();
  if (code == Code::GRAPH_NOT_SUPPORTED || code == Code::HEURISTIC_QUERY_FAILED ||
      code == Code::GRAPH_EXECUTION_PLAN_CREATION_FAILED ||
      status.get_message().find("CUDNN_STATUS_NOT_SUPPORTED") != std::string::npos) {
    return false;
  }
  require(std::move(status), step);
  return true;
}

int64_t uid(int slot) { return slot + 1; }

/// Adds the one node of attention or its backward.
void define(Graph& graph, const FlashProblem& problem) {
  const fe::DataType_t type = problem.dtype == DType::f16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
  graph.set_io_data_type(type)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto bind = [&](Port& port, FlashSlot slot) -> Port& {
    const FlashLayout& layout = problem.tensors[slot];
    return port.set_uid(uid(slot))
        .set_dim({layout.shape.begin(), layout.shape.end()})
        .set_stride({layout.strides.begin(), layout.strides.end()})
        .set_data_type(slot == kLse ? fe::DataType_t::FLOAT : type);
  };
  const auto input = [&](FlashSlot slot) {
    Port port;
    return graph.tensor(bind(port.set_name(std::to_string(slot)), slot));
  };
  const auto configured = [&](auto attributes) {
    attributes.set_name("attention").set_attn_scale(problem.scale);
    if (problem.diagonal == Diagonal::top_left) attributes.set_causal_mask(true);
    if (problem.diagonal == Diagonal::bottom_right) attributes.set_causal_mask_bottom_right(true);
    return attributes;
  };

  if (problem.backward) {
    const auto gradients = graph.sdpa_backward(
        input(kQ), input(kK), input(kV), input(kOut), input(kOutGrad), input(kLse),
        configured(fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(true)));
    bind(*gradients[0], kQGrad).set_output(true);
    bind(*gradients[1], kKGrad).set_output(true);
    bind(*gradients[2], kVGrad).set_output(true);
  } else {
    const auto results = graph.sdpa(input(kQ), input(kK), input(kV),
                                    configured(fe::graph::SDPA_attributes().set_generate_stats(true)));
    bind(*results[0], kOut).set_output(true);
    bind(*results[1], kLse).set_output(true);
  }
}

class Cudnn final : public FlashLibrary {
 public:
  explicit Cudnn(CudaStream& compute) : compute_(compute), major_(compute.context().properties().major) {}

  bool supports(const FlashProblem& problem) override { return major_ >= 8 && get_graph(problem) != nullptr; }

  void run(const FlashProblem& problem, const std::array<std::byte*, kFlashSlots>& addresses) override {
    const std::shared_ptr<const Graph> graph = get_graph(problem);
    const Context::Guard guard(compute_.context());
    int64_t bytes = 0;
    require(graph->get_workspace_size(bytes), "size its workspace");
    // Outside the lock, since an allocation can make a budget go to work.
    const Workspace workspace(std::max<int64_t>(bytes, 1), compute_.context().device());
    std::unordered_map<int64_t, void*> bound;
    for (int slot = 0; slot < kFlashSlots; ++slot) {
      if (addresses[slot] != nullptr) bound[uid(slot)] = addresses[slot];
    }
    const std::scoped_lock lock(mutex_);  // A handle serves one thread at a time.
    require(graph->execute(handle_, bound, workspace.data()), "run");
  }

 private:
  /// Null if cuDNN refuses the problem.
  std::shared_ptr<const Graph> get_graph(const FlashProblem& problem) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = graphs_.find(problem); found != graphs_.end()) return found->second;
    const Context::Guard guard(compute_.context());
    if (handle_ == nullptr) {
      require(cudnnCreate(&handle_), "cudnnCreate");
      require(cudnnSetStream(handle_, compute_.handle()), "cudnnSetStream");
    }
    if (graphs_.size() == kMaxGraphs) {
      compute_.record()->synchronize();  // A graph owns the code of its kernels.
      graphs_.clear();
    }
    try {
      return graphs_.emplace(problem, build(problem)).first->second;
    } catch (const fe::cudnnException& error) {
      fail("attention: cuDNN failed to build a graph: {}", error.what());
    }
  }

  std::shared_ptr<const Graph> build(const FlashProblem& problem) const {
    const auto graph = std::make_shared<Graph>();
    define(*graph, problem);
    if (!accepted(graph->validate(), "validate a graph") ||
        !accepted(graph->build_operation_graph(handle_), "build a graph") ||
        !accepted(graph->create_execution_plans({fe::HeurMode_t::A}), "list its plans")) {
      return nullptr;
    }
    // On Hopper and Blackwell, the frontend itself steers to a deterministic backward.
    if (problem.backward && major_ != 9 && major_ != 10)
      graph->deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
    if (!accepted(graph->check_support(), "check its plans") || !accepted(graph->build_plans(), "build a plan"))
      return nullptr;
    return graph;
  }

  CudaStream& compute_;
  int major_;
  std::mutex mutex_;
  cudnnHandle_t handle_ = nullptr;
  std::map<FlashProblem, std::shared_ptr<const Graph>> graphs_;
};

}  // namespace

std::unique_ptr<FlashLibrary> open_cudnn(CudaStream& compute) { return std::make_unique<Cudnn>(compute); }

}  // namespace cairn::cuda
