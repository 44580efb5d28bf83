#include "cairn/tensor/cuda/cuda_context.h"

#include <cudaTypedefs.h>

#include <unordered_map>

namespace cairn::cuda {
namespace {

/// Converts to a function of the driver, as it was in CUDA 12.0.
struct EntryPoint {
  const char* name;

  template <class Function>
  operator Function*() const {
    void* address = nullptr;
    cudaDriverEntryPointQueryResult found{};
    require(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, &found),
            "cudaGetDriverEntryPointByVersion");
    check(found == cudaDriverEntryPointSuccess && address != nullptr, "cuda: the driver lacks {}; update it",
          name);
    return reinterpret_cast<Function*>(address);
  }
};

/// Not linked, so that a program starts where there is no driver.
struct Driver {
  PFN_cuGetErrorName_v6000 error_name = EntryPoint{"cuGetErrorName"};
  PFN_cuCtxGetCurrent_v4000 get_context = EntryPoint{"cuCtxGetCurrent"};
  PFN_cuCtxSetCurrent_v4000 set_context = EntryPoint{"cuCtxSetCurrent"};
  PFN_cuMemGetAllocationGranularity_v10020 granularity = EntryPoint{"cuMemGetAllocationGranularity"};
  PFN_cuMemAddressReserve_v10020 reserve = EntryPoint{"cuMemAddressReserve"};
  PFN_cuMemCreate_v10020 create = EntryPoint{"cuMemCreate"};
  PFN_cuMemRelease_v10020 release = EntryPoint{"cuMemRelease"};
  PFN_cuMemMap_v10020 map = EntryPoint{"cuMemMap"};
  PFN_cuMemUnmap_v10020 unmap = EntryPoint{"cuMemUnmap"};
  PFN_cuMemSetAccess_v10020 set_access = EntryPoint{"cuMemSetAccess"};
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

class DevicePages final : public Pages {
 public:
  explicit DevicePages(CudaStream& compute) : compute_(compute), context_(compute.context()) {
    kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    kind_.location.id = context_.device().index;
    const Context::Guard guard(context_);
    size_t granularity_bytes = 0;
    require(driver().granularity(&granularity_bytes, &kind_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
            "cuMemGetAllocationGranularity");
    check(granularity_bytes > 0 && kSize % granularity_bytes == 0,
          "{}: its pages of {} bytes do not divide Cairn's of {}", context_.device(), granularity_bytes, kSize);
  }

  std::byte* reserve(int64_t bytes) override {
    if (static_cast<size_t>(bytes) > context_.properties().totalGlobalMem) return nullptr;
    const Context::Guard guard(context_);
    CUdeviceptr base = 0;
    if (!has_capacity(driver().reserve(&base, bytes, kSize, 0, 0), "cuMemAddressReserve")) return nullptr;
    return reinterpret_cast<std::byte*>(base);  // NOLINT(performance-no-int-to-ptr)
  }

  bool commit(std::byte* page) override {
    const Context::Guard guard(context_);
    CUmemGenericAllocationHandle memory{};
    if (!has_capacity(driver().create(&memory, kSize, &kind_, 0), "cuMemCreate")) return false;
    if (map(page, memory)) return true;
    require(driver().release(memory), "cuMemRelease");
    return false;
  }

  void decommit(std::byte* page) override {
    const Context::Guard guard(context_);
    require(cudaStreamSynchronize(compute_.handle()), "cudaStreamSynchronize");
    // Memory goes back only once no address leads to it.
    for (; !pending_unmaps_.empty(); pending_unmaps_.erase(pending_unmaps_.begin()))
      unmap(pending_unmaps_.begin()->first);
    unmap(page);
    require(driver().release(backing_.extract(page).mapped()), "cuMemRelease");
  }

  /// For a while the memory has both addresses: queued kernels use the old one and later kernels the new one.
  /// So the host need not wait.
  bool move(std::byte* from, std::byte* to) override {
    const Context::Guard guard(context_);
    if (!map(to, backing_.at(from))) return false;
    backing_.erase(from);
    pending_unmaps_[from] = compute_.record();
    return true;
  }
  /// The driver takes as long over one page as the GPU takes to write a hundred.
  bool is_slow() const override { return true; }

 private:
  static CUdeviceptr address(const std::byte* page) { return reinterpret_cast<CUdeviceptr>(page); }

  static bool has_capacity(CUresult status, std::string_view call) {
    if (status == CUDA_ERROR_OUT_OF_MEMORY) return false;
    require(status, call);
    return true;
  }

  bool map(std::byte* page, CUmemGenericAllocationHandle memory) {
    if (const auto old = pending_unmaps_.extract(page)) {
      old.mapped()->synchronize();
      unmap(page);
    }
    if (!has_capacity(driver().map(address(page), kSize, 0, memory, 0), "cuMemMap")) return false;
    const CUmemAccessDesc access{kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (!has_capacity(driver().set_access(address(page), kSize, &access, 1), "cuMemSetAccess")) {
      unmap(page);
      return false;
    }
    backing_[page] = memory;
    return true;
  }

  static void unmap(const std::byte* page) { require(driver().unmap(address(page), kSize), "cuMemUnmap"); }

  CudaStream& compute_;
  const Context& context_;
  CUmemAllocationProp kind_{};
  // The allocator's lock guards these. A vacated page is still mapped, and is in use until its event.
  std::unordered_map<std::byte*, CUmemGenericAllocationHandle> backing_;
  std::unordered_map<std::byte*, std::shared_ptr<const Event>> pending_unmaps_;
};

}  // namespace

void require(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  fail("cuda: {} failed with {}: {}", call, cudaGetErrorName(status), cudaGetErrorString(status));
}

void require(CUresult status, std::string_view call) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  if (driver().error_name(status, &name) != CUDA_SUCCESS) name = "an unknown status";
  fail("cuda: {} failed with {} ({})", call, name, static_cast<int>(status));
}

Context::Context(int index) : index_(index) {
  require(cudaGetDeviceProperties(&properties_, index), "cudaGetDeviceProperties");
  CUcontext outer = nullptr;
  require(driver().get_context(&outer), "cuCtxGetCurrent");
  require(cudaSetDevice(index), "cudaSetDevice");  // It makes the primary context, and makes it current.
  require(driver().get_context(&handle_), "cuCtxGetCurrent");
  check(handle_ != nullptr, "{}: cudaSetDevice made no context", device());
  if (outer != nullptr) require(driver().set_context(outer), "cuCtxSetCurrent");
}

// By context, not by index: a new thread's index is 0, and going back to it would take memory on that GPU.
Context::Guard::Guard(const Context& context) {
  CUcontext current = nullptr;
  require(driver().get_context(&current), "cuCtxGetCurrent");
  if (current == context.handle_) return;
  require(driver().set_context(context.handle_), "cuCtxSetCurrent");
  outer_ = current;
}

Context::Guard::~Guard() {
  if (outer_ != nullptr) driver().set_context(outer_);  // It fails only if its owner has destroyed it since.
}

class CudaStream::CudaEvent final : public Event {
 public:
  /// Takes a spare event if there is one. The stream's context is current.
  explicit CudaEvent(CudaStream& stream) : stream_(stream) {
    const std::scoped_lock lock(stream.mutex_);
    if (stream.free_events_.empty()) {
      // Threads that wait for transfers sleep, and leave the core to the one that launches kernels.
      require(cudaEventCreateWithFlags(&handle_, cudaEventDisableTiming | cudaEventBlockingSync),
              "cudaEventCreateWithFlags");
    } else {
      handle_ = stream.free_events_.back();
      stream.free_events_.pop_back();
    }
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  /// A stream that waits for the event has already noted which work it stands for.
  ~CudaEvent() override {
    const std::scoped_lock lock(stream_.mutex_);
    stream_.free_events_.push_back(handle_);
  }

  cudaEvent_t handle() const { return handle_; }
  bool done() const override { return call_on_event(cudaEventQuery) != cudaErrorNotReady; }
  void synchronize() const override { call_on_event(cudaEventSynchronize); }

 private:
  cudaError_t call_on_event(cudaError_t (*call)(cudaEvent_t)) const {
    const Context::Guard guard(stream_.context_);
    const cudaError_t status = call(handle_);
    if (status != cudaSuccess) cudaGetLastError();
    if (status != cudaSuccess && status != cudaErrorNotReady) stream_.failure_ = status;
    return status;
  }

  CudaStream& stream_;
  cudaEvent_t handle_ = nullptr;
};

CudaStream::CudaStream(const Context& context, bool high_priority) : context_(context) {
  const Context::Guard guard(context_);
  int lowest_priority = 0, highest_priority = 0;
  require(cudaDeviceGetStreamPriorityRange(&lowest_priority, &highest_priority),
          "cudaDeviceGetStreamPriorityRange");
  require(cudaStreamCreateWithPriority(&handle_, cudaStreamNonBlocking,
                                       high_priority ? highest_priority : lowest_priority),
          "cudaStreamCreateWithPriority");
}

std::shared_ptr<const Event> CudaStream::record() {
  const Context::Guard guard(context_);
  require(failure_.exchange(cudaSuccess), "waiting for an event");
  const auto cuda_event = std::make_shared<CudaEvent>(*this);
  require(cudaEventRecord(cuda_event->handle(), handle_), "cudaEventRecord");
  return cuda_event;
}

void CudaStream::wait(const Event& event) {
  const auto* cuda_event = dynamic_cast<const CudaEvent*>(&event);
  if (cuda_event == nullptr) return event.synchronize();
  const Context::Guard guard(context_);
  require(cudaStreamWaitEvent(handle_, cuda_event->handle(), cudaEventWaitDefault), "cudaStreamWaitEvent");
}

void CudaStream::synchronize() {
  const Context::Guard guard(context_);
  require(cudaStreamSynchronize(handle_), "cudaStreamSynchronize");
  require(failure_.exchange(cudaSuccess), "waiting for an event");
  const std::scoped_lock lock(mutex_);
  if (!failure_message_.empty()) throw Error(failure_message_);
}

void CudaStream::set_failure(std::string message) {
  const std::scoped_lock lock(mutex_);
  failure_message_ = std::move(message);
}

std::unique_ptr<Pages> device_pages(CudaStream& compute) { return std::make_unique<DevicePages>(compute); }

}  // namespace cairn::cuda
