// The subset of MPI that Cairn uses: tagged messages between the ranks of the world. Only `join` and `leave`
// block. Any thread may call these. Messages with one sender and tag arrive in order.
#pragma once

#include <any>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace cairn::dist::messages {

/// For a rank or a tag.
inline constexpr int kAny = -1;

struct RankInfo {
  int rank = 0;
  int size = 1;
};

/// Initializes MPI. Throws in a build without it.
RankInfo join();
/// Finalizes MPI, once every rank has called this.
void leave();

/// A message in flight. Its memory must remain valid until it is done.
using Request = std::any;

/// At most 2^31 - 1 bytes.
Request send(std::span<const std::byte> bytes, int rank, int tag);
Request receive(std::span<std::byte> bytes, int rank, int tag);
bool done(Request& request);

struct Envelope {
  int rank = 0;
  int tag = 0;
  int64_t bytes = 0;
};
/// The next message from `rank` with `tag`, if one has arrived.
std::optional<Envelope> probe(int rank, int tag);

}  // namespace cairn::dist::messages
