#include "cairn/dist/detail/transfer.h"

#include "cairn/autograd/parameter_shard.h"

#include <algorithm>

namespace cairn::dist {
namespace {

bool overlap(const Array& a, const Array& b) {
  return a.bytes() < b.bytes() + b.nbytes() && b.bytes() < a.bytes() + a.nbytes();
}

/// Checks a pair of arrays, and flattens them.
void prepare(Transfer::Entry& entry, const Transfer& transfer, int rank, int ranks) {
  Array &from = entry.from, &to = entry.to;
  const std::string& what = transfer.what;
  const bool gathers = entry.kind == Collective::all_gather,
             scatters = entry.kind == Collective::reduce_scatter;
  check(from.defined() && to.defined(), "{}: an array is undefined", what);
  check(from.layout().is_contiguous() && to.layout().is_contiguous(), "{}: the arrays must be contiguous",
        what);
  for (const Device device : {from.device(), to.device()})
    check(device == transfer.device(), "{}: the arrays are on {} and {}", what, device, transfer.device());
  check(from.dtype() == to.dtype() || (scatters && is_half(from.dtype()) && to.dtype() == DType::f32),
        "{}: the arrays have dtypes {} and {}", what, from.dtype(), to.dtype());
  check(!entry.combines() || from.dtype() != DType::boolean, "{}: cannot combine bool; use u8", what);
  check(transfer.scale == 1 || is_floating(from.dtype()), "{}: cannot scale {}", what, from.dtype());

  from = from.reshaped({from.numel()});
  to = to.reshaped({to.numel()});
  const Array source = scatters ? get_shard(from, rank, ranks) : from,
              destination = gathers ? get_shard(to, rank, ranks) : to;
  const bool swaps = entry.kind == Collective::all_to_all && ranks > 1;
  check(source.numel() == destination.numel() && (!swaps || from.numel() % ranks == 0),
        "{}: {} elements do not go into {} on {} ranks", what, from.numel(), to.numel(), ranks);
  check(source.numel() == 0 || !overlap(from, to) || (source.bytes() == destination.bytes() && !swaps),
        "{}: the arrays overlap", what);
}

/// What the ranks must agree on, besides the kind and the label. An array's size is its unsharded size.
std::string describe_details(const Transfer& transfer) {
  if (transfer.entries.empty()) return " of nothing";
  std::string text = " of";
  for (const Transfer::Entry& entry : transfer.entries) {
    fmt::format_to(std::back_inserter(text), " {} {}", std::max(entry.from.numel(), entry.to.numel()),
                   entry.from.dtype());
  }
  if (transfer.entries.size() > 3)
    text = fmt::format(" of {} arrays with fingerprint {:x}", transfer.entries.size(),
                       std::hash<std::string>()(text));
  const std::string device = to_string(transfer.device());
  text += " on " + device.substr(0, device.find(':'));  // Ranks have different GPUs.
  if (transfer.entries.front().kind == Collective::broadcast)
    text += fmt::format(" from member {}", transfer.root);
  if (transfer.combine != Combine::sum) text += transfer.combine == Combine::max ? " by max" : " by min";
  if (transfer.scale != 1) text += fmt::format(" times {}", transfer.scale);
  return text;
}

int64_t count_sent_bytes(const Transfer::Entry& entry, int root, int rank, int ranks) {
  const int64_t total = entry.from.nbytes(), local = get_shard(entry.from, rank, ranks).nbytes();
  switch (entry.kind) {
    case Collective::all_reduce:
      return total - local + local * (ranks - 1);
    case Collective::all_gather:
      return total * (ranks - 1);
    case Collective::broadcast:
      return rank == root ? total * (ranks - 1) : 0;
    default:
      return total - local;
  }
}

}  // namespace

void Transfer::add(Collective kind, const Arrays& from, const Arrays& to, int rank, int ranks) {
  check(from.size() == to.size(), "{}: there are {} arrays to read and {} to fill", what, from.size(),
        to.size());
  check(0 <= root && root < ranks, "{}: there is no rank {} among {}", what, root, ranks);
  for (size_t i = 0; i < from.size(); ++i)
    prepare(entries.emplace_back(Entry{kind, from[i], to[i]}), *this, rank, ranks);
  what += describe_details(*this);
}

int64_t Transfer::bytes_sent(int rank, int ranks) const {
  int64_t bytes = 0;
  for (const Entry& entry : entries) bytes += count_sent_bytes(entry, root, rank, ranks);
  return bytes;
}

}  // namespace cairn::dist
