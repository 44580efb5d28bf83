#include "cairn/dist/detail/messages.h"

#include "cairn/tensor/error.h"

#ifdef CAIRN_HAS_MPI
#include <mpi.h>

#include <array>
#include <mutex>

namespace cairn::dist::messages {
namespace {

std::mutex mutex;  // One call at a time, which every MPI allows without leaving its fast paths.
bool is_finalized = false;

void call(std::string_view name, auto function, auto... arguments) {
  const std::scoped_lock lock(mutex);
  check(!is_finalized, "{}: the program is exiting", name);
  const int status = function(arguments...);
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("{} failed: {}", name, text.data());
}

int get_length(std::span<const std::byte> bytes) {
  check(bytes.size() <= INT32_MAX, "a message of {} bytes is too long for MPI", bytes.size());
  return static_cast<int>(bytes.size());
}

}  // namespace

RankInfo join() {
  int threads = 0;
  call("MPI_Init_thread", MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &threads);
  check(threads >= MPI_THREAD_SERIALIZED, "world: this MPI library was built without support for threads");
  call("MPI_Comm_set_errhandler", MPI_Comm_set_errhandler, MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  RankInfo info;
  call("MPI_Comm_rank", MPI_Comm_rank, MPI_COMM_WORLD, &info.rank);
  call("MPI_Comm_size", MPI_Comm_size, MPI_COMM_WORLD, &info.size);
  return info;
}

void leave() {
  const std::scoped_lock lock(mutex);
  is_finalized = true;
  MPI_Finalize();
}

Request send(std::span<const std::byte> bytes, int rank, int tag) {
  MPI_Request request{};
  call("MPI_Isend", MPI_Isend, bytes.data(), get_length(bytes), MPI_BYTE, rank, tag, MPI_COMM_WORLD, &request);
  return request;
}

Request receive(std::span<std::byte> bytes, int rank, int tag) {
  MPI_Request request{};
  call("MPI_Irecv", MPI_Irecv, bytes.data(), get_length(bytes), MPI_BYTE, rank, tag, MPI_COMM_WORLD, &request);
  return request;
}

bool done(Request& request) {
  int finished = 0;
  call("MPI_Test", MPI_Test, std::any_cast<MPI_Request>(&request), &finished, MPI_STATUS_IGNORE);
  return finished != 0;
}

std::optional<Envelope> probe(int rank, int tag) {
  int found = 0, bytes = 0;
  MPI_Status status{};
  call("MPI_Iprobe", MPI_Iprobe, rank == kAny ? MPI_ANY_SOURCE : rank, tag == kAny ? MPI_ANY_TAG : tag,
       MPI_COMM_WORLD, &found, &status);
  if (found == 0) return {};
  call("MPI_Get_count", MPI_Get_count, &status, MPI_BYTE, &bytes);
  return Envelope{status.MPI_SOURCE, status.MPI_TAG, bytes};
}

}  // namespace cairn::dist::messages

#else

namespace cairn::dist::messages {
namespace {

[[noreturn]] void reject() {
  fail(
      "world: this process is one of several, but Cairn was built without MPI; install Open MPI and build "
      "again");
}

}  // namespace

RankInfo join() { reject(); }
void leave() { reject(); }
Request send(std::span<const std::byte> /*bytes*/, int /*rank*/, int /*tag*/) { reject(); }
Request receive(std::span<std::byte> /*bytes*/, int /*rank*/, int /*tag*/) { reject(); }
bool done(Request& /*request*/) { reject(); }
std::optional<Envelope> probe(int /*rank*/, int /*tag*/) { reject(); }

}  // namespace cairn::dist::messages

#endif
