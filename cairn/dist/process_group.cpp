// A collective takes one of three paths. A single rank only copies. On the CPU, a worker thread agrees with the
// other ranks and then moves the data, while the caller computes. On an accelerator, the caller agrees at once,
// and the data moves on the collective stream.
#include "cairn/dist/process_group.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <numeric>
#include <thread>
#include <utility>

#include "cairn/autograd/parameter_shard.h"
#include "cairn/dist/detail/launch.h"
#include "cairn/dist/detail/transport.h"
#include "cairn/tensor/detail/backend.h"

namespace cairn::dist {
namespace {

/// Runs jobs in order on a thread of its own, so that MPI makes progress while the caller computes.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    if (!thread_.joinable()) return;
    push({});
    thread_.join();
  }

  std::shared_future<void> run(std::function<void()> job) {
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
    std::packaged_task<void()> task(std::move(job));
    last_ = task.get_future();
    push(std::move(task));
    return last_;
  }
  void drain() const {
    if (last_.valid()) last_.wait();
  }

 private:
  void push(std::packaged_task<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    pushed_.notify_one();
  }

  void serve() {
    set_num_threads(1);
    while (true) {
      std::unique_lock lock(mutex_);
      pushed_.wait(lock, [&] { return !tasks_.empty(); });
      std::packaged_task<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      if (!task.valid()) return;
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable pushed_;
  std::deque<std::packaged_task<void()>> tasks_;
  std::shared_future<void> last_;
  std::thread thread_;
};

std::string describe_collective(Collective kind, std::string_view label) {
  check(label.find('\0') == std::string_view::npos, "{}: a label cannot contain a zero byte", to_string(kind));
  return fmt::format("{} '{}'", to_string(kind), label);
}

/// A sum that the compute stream finishes.
struct LocalSum {
  Arrays terms;
  Array sums, to;
};

/// NCCL would round a 16-bit sum at every hop, and has no scale. This changes an entry so that it needs
/// neither.
LocalSum defer_sum(Transfer::Entry& entry, int ranks) {
  const Array from = entry.from, to = entry.to;
  if (!is_half(from.dtype())) return {{to}, {}, to};
  if (entry.kind == Collective::all_reduce) {
    entry.to = entry.from = from.copy(DType::f32, MemoryCategory::workspace);
    return {{entry.to}, {}, to};
  }
  entry = {Collective::all_to_all, from, Array::workspace({to.numel() * ranks}, from.dtype(), to.device())};
  LocalSum sum{{}, to.dtype() == DType::f32 ? to : Array::workspace({to.numel()}, DType::f32, to.device()), to};
  for (int rank = 0; rank < ranks; ++rank) sum.terms.push_back(get_shard(entry.to, rank, ranks));
  return sum;
}

}  // namespace

std::string_view to_string(Collective kind) {
  constexpr std::array<std::string_view, kCollectives> kNames{
      "all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "barrier", "exchange"};
  return kNames.at(static_cast<size_t>(kind));
}

class Pending::Work {
 public:
  Transfer transfer;
  std::function<void()> wait;
};

Pending::Pending() = default;
Pending::Pending(std::unique_ptr<Work> work) : work_(std::move(work)) {}
Pending::Pending(Pending&& other) noexcept = default;

Pending& Pending::operator=(Pending&& other) noexcept {
  const Pending earlier(std::exchange(work_, std::move(other.work_)));
  return *this;
}

Pending::~Pending() {
  try {
    wait();
  } catch (const std::exception&) {  // The group records its failure.
  }
}

void Pending::wait() {
  if (const std::unique_ptr<Work> work = std::move(work_)) work->wait();
}

class ProcessGroup::State {
 public:
  State(std::vector<int> members, int rank, int id, std::chrono::milliseconds timeout)
      : channel(std::make_shared<Channel>(std::move(members), rank, id, timeout)) {}

  Pending start(Collective kind, const Arrays& from, const Arrays& to, std::string_view label,
                Transfer settings = {}) {
    channel->check_not_failed();
    const int rank = channel->rank(), ranks = channel->size();
    auto work = std::make_unique<Pending::Work>();
    Transfer& transfer = work->transfer = std::move(settings);
    transfer.what = describe_collective(kind, label);
    transfer.add(kind, from, to, rank, ranks);

    if (ranks == 1) {
      for (const Transfer::Entry& entry : transfer.entries)
        combine_in_order({&entry.from, 1}, transfer.combine, transfer.scale, {}, entry.to);
      work->wait = [] {};
    } else if (transfer.device() == Device{}) {
      start_on_host(*work);
    } else {
      start_on_accelerator(*work);
    }
    ++traffic[kind].calls;
    traffic[kind].bytes += transfer.bytes_sent(rank, ranks);
    return Pending(std::move(work));
  }

  Pending barrier(const std::string& what) {
    ++traffic[Collective::barrier].calls;
    if (channel->size() == 1) return {};
    auto work = std::make_unique<Pending::Work>();
    work->wait = [done = worker_.run([this, what] { channel->agree(what); })] { done.get(); };
    return Pending(std::move(work));
  }

  /// Agrees on the calling thread, after the worker's queued jobs.
  std::vector<std::string> agree(const std::string& what, std::string_view payload = {}) {
    worker_.drain();
    return channel->agree(what, payload);
  }

  const std::shared_ptr<Channel> channel;
  Traffic traffic;

 private:
  /// The worker only borrows the arrays, so that memory is allocated and freed on the caller's thread.
  void start_on_host(Pending::Work& work) {
    add_host_workspace(work.transfer, channel->size(),
                       [](int64_t count, DType dtype) { return Array::workspace({count}, dtype); });
    const auto job = [this, &transfer = work.transfer] {
      channel->agree(transfer.what);
      run_on_host(*channel, Channel::Lane::host_data, transfer);
    };
    work.wait = [done = worker_.run(job)] { done.get(); };
  }

  /// Hosts run ahead of their devices, so they have time to agree before anything is queued.
  void start_on_accelerator(Pending::Work& work) {
    Transfer& transfer = work.transfer;
    std::vector<LocalSum> deferred_sums;
    for (Transfer::Entry& entry : transfer.entries) {
      if (entry.combines()) deferred_sums.push_back(defer_sum(entry, channel->size()));
    }
    const double scale = std::exchange(transfer.scale, 1);
    agree(transfer.what);
    Stream &compute = stream(transfer.device()),
           &collective = stream(transfer.device(), StreamRole::collective);
    collective.wait(*compute.record());
    queue(transfer);
    // Once the compute stream waits, the arrays may be freed: the allocator reuses memory in that stream's
    // order.
    work.wait = [&compute, done = collective.record(), deferred_sums, scale, channel = channel] {
      compute.wait(*done);
      channel->check_not_failed();
      for (const LocalSum& sum : deferred_sums)
        combine_in_order(sum.terms, Combine::sum, scale, sum.sums, sum.to);
    };
  }

  void queue(const Transfer& transfer) const {
#ifdef CAIRN_HAS_NCCL
    if (transfer.device().type == DeviceType::cuda) return queue_on_nccl(*channel, transfer);
#endif
    queue_through_host(channel, transfer);
  }

  Worker worker_;
};

ProcessGroup::ProcessGroup() : state_(std::make_shared<State>(std::vector{0}, 0, 0, kDefaultTimeout)) {}

int ProcessGroup::rank() const { return state_->channel->rank(); }
int ProcessGroup::size() const { return state_->channel->size(); }
const std::vector<int>& ProcessGroup::members() const { return state_->channel->members(); }

ProcessGroup ProcessGroup::split(int color) const {
  static int last_id = 0;
  std::vector<int> joined;
  int index = 0;
  const std::vector<std::array<int, 2>> requests = exchange_values(std::array{color, last_id + 1}, "split");
  for (int member = 0; member < size(); ++member) {
    last_id = std::max(last_id, requests[member][1]);
    if (member == rank()) index = static_cast<int>(joined.size());
    if (requests[member][0] == color) joined.push_back(members()[member]);
  }
  return ProcessGroup(std::make_shared<State>(std::move(joined), index, last_id, state_->channel->timeout()));
}

Pending ProcessGroup::all_reduce(const Array& from, const Array& to, std::string_view label,
                                 Combine combine) const {
  return state_->start(Collective::all_reduce, {from}, {to}, label, {.combine = combine});
}

Pending ProcessGroup::all_reduce(const Arrays& in_place, std::string_view label, double scale) const {
  return state_->start(Collective::all_reduce, in_place, in_place, label, {.scale = scale});
}

Pending ProcessGroup::all_gather(const Array& from, const Array& to, std::string_view label) const {
  return state_->start(Collective::all_gather, {from}, {to}, label);
}

Pending ProcessGroup::all_gather(const Arrays& shards, const Arrays& unsharded, std::string_view label) const {
  return state_->start(Collective::all_gather, shards, unsharded, label);
}

Pending ProcessGroup::reduce_scatter(const Array& from, const Array& to, std::string_view label) const {
  return state_->start(Collective::reduce_scatter, {from}, {to}, label);
}

Pending ProcessGroup::reduce_scatter(const Arrays& unsharded, const Arrays& shards, std::string_view label,
                                     double scale) const {
  return state_->start(Collective::reduce_scatter, unsharded, shards, label, {.scale = scale});
}

Pending ProcessGroup::broadcast(const Array& data, int root, std::string_view label) const {
  return state_->start(Collective::broadcast, {data}, {data}, label, {.root = root});
}

Pending ProcessGroup::all_to_all(const Array& from, const Array& to, std::string_view label) const {
  return state_->start(Collective::all_to_all, {from}, {to}, label);
}

Pending ProcessGroup::barrier(std::string_view label) const {
  return state_->barrier(describe_collective(Collective::barrier, label));
}

std::vector<std::string> ProcessGroup::exchange(std::string_view bytes, std::string_view label) const {
  Traffic::Count& count = state_->traffic[Collective::exchange];
  ++count.calls;
  count.bytes += std::ssize(bytes) * (size() - 1);
  return state_->agree(describe_collective(Collective::exchange, label), bytes);
}

Traffic ProcessGroup::traffic() const { return state_->traffic; }
void ProcessGroup::reset_traffic() const { state_->traffic = {}; }

void ProcessGroup::set_timeout(std::chrono::milliseconds timeout) const {
  check(timeout.count() > 0 && timeout <= kLongestTimeout,
        "set_timeout: it must be from 1 ms to a year, not {} ms", timeout.count());
  state_->channel->set_timeout(timeout);
}

ProcessGroup world() {
  // Never destroyed: the other ranks are notified at exit.
  static const ProcessGroup* const group = [] {
    const std::chrono::milliseconds timeout = timeout_from_environment();
    const messages::RankInfo info = join_launcher();
    std::vector<int> members(info.size);
    std::iota(members.begin(), members.end(), 0);
    const auto* all = new ProcessGroup(std::make_shared<ProcessGroup::State>(members, info.rank, 0, timeout));
    partition_host(*all);
    all->reset_traffic();
    return all;
  }();
  return *group;
}

}  // namespace cairn::dist
