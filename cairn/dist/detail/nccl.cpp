// Collectives on GPUs, through NCCL.
//
// A call reaches this file only after all ranks have agreed on it, so NCCL never sees a mismatch, and groups
// with the same members can share a communicator. The remaining failure is a rank or a network that fails in
// mid-flight. NCCL's kernels would then spin indefinitely, so a watchdog thread aborts them.
//
// ncclCommAbort is safe only if the communicator is nonblocking and no other thread is inside NCCL with it. So
// every call on a communicator is made under its mutex, and none after its failure is recorded.
#include <fmt/format.h>
#include <nccl.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "cairn/autograd/parameter_shard.h"
#include "cairn/dist/detail/transport.h"
#include "cairn/tensor/cuda/cuda_context.h"    // Back end: NCCL runs on CUDA's streams.
#include "cairn/tensor/cuda/shared_library.h"  // Back end: it is opened as cuBLASLt is.

namespace cairn::dist {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// Opened on first use, so that a program on one GPU needs no NCCL.
class Library {
  cuda::SharedLibrary library_{fmt::format("libnccl.so.{}", NCCL_MAJOR), CAIRN_NCCL};

 public:
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CAIRN_IMPORT(name) decltype(&nccl##name) name = library_.find<decltype(nccl##name)>("nccl" #name)
  CAIRN_IMPORT(AllGather);
  CAIRN_IMPORT(AllReduce);
  CAIRN_IMPORT(Broadcast);
  CAIRN_IMPORT(CommAbort);
  CAIRN_IMPORT(CommGetAsyncError);
  CAIRN_IMPORT(CommInitRankConfig);
  CAIRN_IMPORT(GetErrorString);
  CAIRN_IMPORT(GetLastError);
  CAIRN_IMPORT(GetUniqueId);
  CAIRN_IMPORT(GroupEnd);
  CAIRN_IMPORT(GroupStart);
  CAIRN_IMPORT(Recv);
  CAIRN_IMPORT(Reduce);
  CAIRN_IMPORT(ReduceScatter);
  CAIRN_IMPORT(Send);
#undef CAIRN_IMPORT
};

const Library& nccl() {
  static const Library library;
  return library;
}

std::string describe_status(ncclResult_t status) {
  return fmt::format("{}. {}", nccl().GetErrorString(status), nccl().GetLastError(nullptr));
}

void require(ncclResult_t status, std::string_view what) {
  if (status != ncclSuccess) fail("nccl: {} failed: {}", what, describe_status(status));
}

bool is_error(ncclResult_t status) { return status != ncclSuccess && status != ncclInProgress; }

ncclResult_t query_status(ncclComm_t handle) {
  ncclResult_t status = ncclSuccess;
  const ncclResult_t query_result = nccl().CommGetAsyncError(handle, &status);
  return query_result != ncclSuccess ? query_result : status;
}

/// 16-bit floats are never combined here.
ncclDataType_t to_nccl_type(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::u8:  return ncclUint8;
    case DType::i32: return ncclInt32;
    case DType::i64: return ncclInt64;
    case DType::f32: return ncclFloat32;
    case DType::f64: return ncclFloat64;
    default:         fail("nccl: cannot combine {}", dtype);
  }
  // clang-format on
}

ncclRedOp_t to_nccl_op(Combine combine) {
  return std::array{ncclSum, ncclMax, ncclMin}.at(static_cast<size_t>(combine));
}

cuda::CudaStream& cuda_stream(Device device, StreamRole role) {
  return dynamic_cast<cuda::CudaStream&>(stream(device, role));
}

/// It is never destroyed: destroying one waits for the other ranks, with no timeout.
class NcclCommunicator {
 public:
  NcclCommunicator(Channel& channel, Device device)
      : device_(device), ranks_(channel.members()), handle_(connect(channel)), watchdog_([this] { watch(); }) {}

  void queue(const Channel& channel, const Transfer& transfer) {
    check(transfer.device() == device_, "{}: these ranks have already communicated on {}, not {}",
          transfer.what, device_, transfer.device());
    const std::scoped_lock calling(calls_);
    // Recorded first, because a first call connects to the other ranks, and can take long.
    const auto operation = std::make_shared<Operation>(Operation{transfer.what, channel.timeout(), nullptr});
    {
      const std::scoped_lock lock(mutex_);
      if (!failure_.empty()) throw Error(failure_);
      operations_.push_back(operation);
    }
    const cuda::Context::Guard guard(stream_.context());
    ncclResult_t status = call_unless_failed([&] { return call(transfer, channel.rank()); });
    // The kernels are on the stream only once the call has completed. The watchdog enforces the timeout.
    for (const Clock::time_point start = Clock::now(); status == ncclInProgress;) {
      Clock::now() - start < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(100us);
      status = call_unless_failed([&] { return query_status(handle_); });
    }
    std::shared_ptr<const Event> end = stream_.record();
    const std::scoped_lock lock(mutex_);
    operation->end = std::move(end);
    if (!failure_.empty()) throw Error(failure_);
    require(status, transfer.what);
  }

  /// Returns when all queued operations are complete. The other ranks may still need it.
  void close() {
    closing_ = true;
    watchdog_.join();
  }

 private:
  struct Operation {
    std::string what;
    std::chrono::milliseconds timeout;
    std::shared_ptr<const Event> end;
  };

  ncclResult_t call_unless_failed(const std::function<ncclResult_t()>& action) {
    const std::scoped_lock lock(mutex_);
    if (!failure_.empty()) throw Error(failure_);
    return action();
  }

  ncclComm_t connect(Channel& channel) const {
    nccl();  // Any rank that cannot load it fails before the others wait inside it.
    ncclUniqueId id{};
    const cuda::Context& context = stream_.context();
    if (channel.rank() == 0) {
      const cuda::Context::Guard guard(context);
      require(nccl().GetUniqueId(&id), "ncclGetUniqueId");
    }
    channel.agree("starting NCCL", {id.internal, sizeof id.internal})
        .front()
        .copy(id.internal, sizeof id.internal);

    const cuda::Context::Guard guard(context);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t handle = nullptr;
    ncclResult_t status = nccl().CommInitRankConfig(&handle, channel.size(), id, channel.rank(), &config);
    const Clock::time_point deadline =
        Clock::now() + std::max<std::chrono::milliseconds>(channel.timeout(), 1min);
    if (!is_error(status)) {
      while ((status = query_status(handle)) == ncclInProgress && Clock::now() < deadline)
        std::this_thread::sleep_for(1ms);
    }
    if (status == ncclSuccess) return handle;
    const std::string reason = status == ncclInProgress ? "timed out" : describe_status(status);
    if (handle != nullptr) nccl().CommAbort(handle);
    fail(
        "nccl: cannot connect ranks {}: {}; NCCL_DEBUG=INFO shows why, and NCCL_SOCKET_IFNAME selects the "
        "network",
        fmt::format("{}", fmt::join(ranks_, ", ")), reason);
  }

  /// All entries go in one launch.
  ncclResult_t call(const Transfer& transfer, int local_rank) const {
    ncclResult_t status = nccl().GroupStart();
    if (is_error(status)) return status;
    const auto update_status = [&](ncclResult_t next) {
      if (!is_error(status)) status = next;
    };
    for (const Transfer::Entry& entry : transfer.entries) add(entry, transfer, local_rank, update_status);
    update_status(nccl().GroupEnd());
    return status;
  }

  void add(const Transfer::Entry& entry, const Transfer& transfer, int local_rank,
           const std::function<void(ncclResult_t)>& update_status) const {
    const Array &from = entry.from, &to = entry.to;
    const auto ranks = static_cast<int>(ranks_.size());
    const int64_t element_count = entry.kind == Collective::all_gather ? to.numel() : from.numel();
    const bool even = element_count % ranks == 0;
    cudaStream_t queue = stream_.handle();
    if (element_count == 0) return;
    if (entry.kind == Collective::all_reduce) {
      return update_status(nccl().AllReduce(from.bytes(), to.bytes(), to.numel(), to_nccl_type(to.dtype()),
                                            to_nccl_op(transfer.combine), handle_, queue));
    }
    if (entry.kind == Collective::broadcast)
      return update_status(
          nccl().Broadcast(from.bytes(), to.bytes(), to.nbytes(), ncclUint8, transfer.root, handle_, queue));
    if (entry.kind == Collective::all_gather && even)
      return update_status(
          nccl().AllGather(from.bytes(), to.bytes(), from.nbytes(), ncclUint8, handle_, queue));
    if (entry.kind == Collective::reduce_scatter && even)
      return update_status(nccl().ReduceScatter(from.bytes(), to.bytes(), to.numel(), to_nccl_type(to.dtype()),
                                                ncclSum, handle_, queue));

    // The other cases take a call for each rank's shard. NCCL ignores the second buffer of all but the root,
    // and is given the first again, since an empty array may have no address.
    for (int rank = 0; rank < ranks; ++rank) {
      const Array out = get_shard(from, rank, ranks), in = get_shard(to, rank, ranks);
      if (entry.kind == Collective::all_to_all) {
        if (out.numel() > 0)
          update_status(nccl().Send(out.bytes(), out.nbytes(), ncclUint8, rank, handle_, queue));
        if (in.numel() > 0)
          update_status(nccl().Recv(in.bytes(), in.nbytes(), ncclUint8, rank, handle_, queue));
      } else if (entry.kind == Collective::all_gather && in.numel() > 0) {
        update_status(nccl().Broadcast((rank == local_rank ? from : in).bytes(), in.bytes(), in.nbytes(),
                                       ncclUint8, rank, handle_, queue));
      } else if (entry.kind == Collective::reduce_scatter && out.numel() > 0) {
        update_status(nccl().Reduce(out.bytes(), (rank == local_rank ? to : out).bytes(), out.numel(),
                                    to_nccl_type(out.dtype()), ncclSum, rank, handle_, queue));
      }
    }
  }

  void watch() {
    if (cudaSetDevice(device_.index) != cudaSuccess) return;  // Then no call works, and each reports the cause.
    for (Clock::time_point progress = Clock::now();; std::this_thread::sleep_for(20ms)) {
      const std::scoped_lock lock(mutex_);
      if (operations_.empty()) progress = Clock::now();
      for (; !operations_.empty() && operations_.front()->end && operations_.front()->end->done();
           operations_.pop_front())
        progress = Clock::now();
      if (operations_.empty() && closing_) return;
      if (operations_.empty()) continue;

      const Operation& oldest = *operations_.front();
      const ncclResult_t status = query_status(handle_);
      const bool broken = is_error(status);
      if (!broken && Clock::now() - progress < oldest.timeout) continue;
      failure_ = fmt::format("nccl: {} among ranks {} {}", oldest.what, fmt::join(ranks_, ", "),
                             broken ? "failed: " + describe_status(status) : "timed out");
      // An aborted kernel leaves its result unfinished, so nothing that was computed from it may reach the
      // host.
      compute_.set_failure(failure_);
      break;
    }
    nccl().CommAbort(handle_);
  }

  Device device_;
  cuda::CudaStream& stream_ = cuda_stream(device_, StreamRole::collective);
  cuda::CudaStream& compute_ = cuda_stream(device_, StreamRole::compute);
  std::vector<int> ranks_;
  ncclComm_t handle_;
  std::mutex calls_;  // Serializes queue().
  std::mutex mutex_;
  std::deque<std::shared_ptr<Operation>> operations_;
  std::string failure_;
  std::atomic<bool> closing_ = false;
  std::thread watchdog_;
};

}  // namespace

void queue_on_nccl(Channel& channel, const Transfer& transfer) {
  static auto* const communicators = new std::map<std::vector<int>, NcclCommunicator>;
  const auto [entry, is_new] = communicators->try_emplace(channel.members(), channel, transfer.device());
  if (is_new && communicators->size() == 1) {
    // Registered after CUDA's own handler, so it runs before that.
    std::atexit([] {
      for (auto& open : *communicators) open.second.close();
    });
  }
  entry->second.queue(channel, transfer);
}

}  // namespace cairn::dist
