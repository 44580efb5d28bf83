// Collectives on host memory. Each rank sends every other its part directly, and adds what it receives in rank
// order. That moves no more bytes than a ring, gives the same bits on every run, and lets 16-bit floats be sent
// unconverted and added in f32.
#include "cairn/dist/detail/transport.h"

#include <deque>

#include "cairn/autograd/parameter_shard.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/host_queue.h"
#include "cairn/tensor/detail/map_into.h"
#include "cairn/tensor/memory/detail/pinned.h"

namespace cairn::dist {
namespace {

/// The elements in one message. All ranks' terms of a sum fit in the cache, and no count nears MPI's limit.
int64_t message_length(int ranks) { return std::max(int64_t{16} << 10, (int64_t{512} << 10) / ranks); }

class HostRun {
 public:
  HostRun(Channel& channel, Channel::Lane lane, const Transfer& transfer)
      : channel_(channel), tag_(channel.tag(lane)), transfer_(transfer) {
    for (const Entry& entry : transfer.entries) bytes_ += std::max(entry.from.nbytes(), entry.to.nbytes());
  }

  /// All sends are posted before any wait, so that no rank delays the receives of another.
  void run() {
    for (const Entry& entry : transfer_.entries) post_sends(entry);
    for (const Entry& entry : transfer_.entries) post_receives(entry);
    finish(receives_);
    finish(sends_);
    for (const Entry& entry : transfer_.entries) {
      if (entry.kind != Collective::all_reduce) continue;
      const Entry sums{Collective::all_gather, get_part(entry.to, rank_), entry.to};
      post_sends(sums);
      post_receives(sums);
    }
    finish(receives_);
    finish(sends_);
  }

 private:
  using Entry = Transfer::Entry;
  struct Message {
    messages::Request request;
    int peer;
  };
  using Messages = std::deque<Message>;

  Array get_part(const Array& flat, int rank) const { return get_shard(flat, rank, ranks_); }

  /// Each rank starts with its neighbour, so that they do not all send to rank 0 at once.
  void for_peers(const auto& visit) const {
    for (int step = 1; step < ranks_; ++step) visit((rank_ + step) % ranks_);
  }

  void post(Messages& list, const Array& data, int peer) {
    const int rank = channel_.members()[peer];
    const int64_t max_length = length_ * size_of(data.dtype());
    for (int64_t at = 0; at < data.nbytes(); at += max_length) {
      const std::span bytes(data.bytes() + at, std::min(max_length, data.nbytes() - at));
      list.push_back(
          {&list == &sends_ ? messages::send(bytes, rank, tag_) : messages::receive(bytes, rank, tag_), peer});
    }
  }

  void finish(Messages& list) {
    for (; !list.empty(); list.pop_front())
      channel_.finish(list.front().request, list.front().peer, transfer_.what, bytes_);
  }

  Array get_payload(const Entry& entry, int rank) const {
    const bool sends_all = entry.kind == Collective::all_gather || entry.kind == Collective::broadcast;
    return sends_all ? entry.from : get_part(entry.from, rank);
  }

  void post_sends(const Entry& entry) {
    if (entry.kind == Collective::broadcast && rank_ != transfer_.root) return;
    for_peers([&](int peer) { post(sends_, get_payload(entry, peer), peer); });
  }

  void post_receives(const Entry& entry) {
    if (entry.combines()) {
      reduce(get_payload(entry, rank_),
             entry.kind == Collective::all_reduce ? get_part(entry.to, rank_) : entry.to);
    } else if (entry.kind == Collective::broadcast) {
      if (rank_ != transfer_.root) post(receives_, entry.to, transfer_.root);
    } else {
      for_peers([&](int peer) { post(receives_, get_part(entry.to, peer), peer); });
      const Array local = get_payload(entry, rank_), destination = get_part(entry.to, rank_);
      if (local.numel() > 0 && local.bytes() != destination.bytes()) backend({}).copy(local, destination);
    }
  }

  void reduce(const Array& local, const Array& to) {
    Arrays terms(ranks_);
    for (int64_t at = 0; at < to.numel(); at += length_) {
      const int64_t count = std::min(length_, to.numel() - at);
      terms[rank_] = local.sliced(0, at, count);
      int64_t filled = 0;
      for_peers([&](int peer) {
        terms[peer] = transfer_.terms.at(local.dtype()).sliced(0, count * filled++, count);
        post(receives_, terms[peer], peer);
      });
      finish(receives_);
      combine_in_order(terms, transfer_.combine, transfer_.scale,
                       transfer_.sums.at(local.dtype()).sliced(0, 0, count), to.sliced(0, at, count));
    }
  }

  Channel& channel_;
  int tag_;
  const Transfer& transfer_;
  int64_t bytes_ = 0;
  int rank_ = channel_.rank(), ranks_ = channel_.size();
  int64_t length_ = message_length(ranks_);
  Messages sends_, receives_;
};

Array staging_array(int64_t count, DType dtype) { return pinned_array({count}, dtype, {}); }

}  // namespace

void combine_in_order(std::span<const Array> terms, Combine combine, double scale, const Array& sums,
                      const Array& to) {
  if (to.numel() == 0) return;
  constexpr std::array kFormulas{formula::id<formula::Add>(), formula::id<formula::Maximum>(),
                                 formula::id<formula::Minimum>()};
  const Array* partial = terms.data();
  for (const Array& term : terms.subspan(1)) {
    const Array* next = &term == &terms.back() && scale == 1 ? &to : &sums;
    map_into(kFormulas.at(static_cast<size_t>(combine)), *next, {partial, &term});
    partial = next;
  }
  if (scale != 1) return map_into<formula::Mul>(to, {partial, Generated(scale)});
  if (partial->bytes() != to.bytes()) backend(to.device()).copy(*partial, to);
}

void add_host_workspace(Transfer& transfer, int ranks, const std::function<Array(int64_t, DType)>& allocate) {
  std::map<DType, int64_t> max_length;
  for (const Transfer::Entry& entry : transfer.entries) {
    if (!entry.combines()) continue;
    int64_t& length = max_length[entry.from.dtype()];
    length = std::clamp(ceil_div(entry.from.numel(), ranks), length, message_length(ranks));
  }
  for (const auto& [dtype, length] : max_length) {
    transfer.terms[dtype] = allocate(length * (ranks - 1), dtype);
    transfer.sums[dtype] = allocate(length, compute_dtype(dtype));
  }
}

void run_on_host(Channel& channel, Channel::Lane lane, const Transfer& transfer) {
  try {
    HostRun(channel, lane, transfer).run();
  } catch (const Error&) {
    // Messages cannot be withdrawn, and a late rank may still read or write this memory. It is never used
    // again.
    static std::mutex mutex;
    static auto* const abandoned = new std::vector<Transfer>;
    const std::scoped_lock lock(mutex);
    abandoned->push_back(transfer);
    throw;
  }
}

void queue_through_host(const std::shared_ptr<Channel>& channel, const Transfer& transfer) {
  Backend& device = backend(transfer.device());
  Stream& stream = device.stream(StreamRole::collective);
  auto* const queue = dynamic_cast<HostQueue*>(&stream);
  check(queue != nullptr, "{}: Cairn was built without NCCL; install it and build again", transfer.what);

  Transfer staged = transfer;
  for (Transfer::Entry& entry : staged.entries) {
    const Array from = staging_array(entry.from.numel(), entry.from.dtype());
    device.transfer(from.bytes(), entry.from.bytes(), from.nbytes(), stream);
    entry.to = entry.kind == Collective::broadcast ? from : staging_array(entry.to.numel(), entry.to.dtype());
    entry.from = from;
  }
  add_host_workspace(staged, channel->size(), staging_array);
  queue->launch([channel, staged] {
    set_num_threads(1);
    run_on_host(*channel, Channel::Lane::device_data, staged);
  });
  for (size_t i = 0; i < staged.entries.size(); ++i) {
    const Array& to = transfer.entries[i].to;
    device.transfer(to.bytes(), staged.entries[i].to.bytes(), to.nbytes(), stream);
  }
  queue->launch([buffers = staged] {});
}

}  // namespace cairn::dist
