#include "cairn/dist/detail/channel.h"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <thread>

#include "cairn/tensor/error.h"

namespace cairn::dist {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kExitTag = 0;
constexpr int64_t kBulkBytes = int64_t{256} << 10;

/// Polls until `ready` or the deadline. It sleeps after a `busy` start, for increasing intervals, to
/// free the core. On a contended core, a yield costs a full time slice and a sleep does not, so a
/// short wait never yields.
bool poll_until(const std::function<bool()>& ready, const Clock::time_point& deadline, Clock::duration busy) {
  const Clock::time_point start = Clock::now();
  while (!ready()) {
    const Clock::time_point now = Clock::now();
    if (now > deadline) return false;
    if (now - start < 20us) continue;
    if (now - start < busy) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 32, 1ms));
    }
  }
  return true;
}

/// A short message that owns its memory.
struct Message {
  std::shared_ptr<std::string> text;
  messages::Request request;
  int tag = 0;
};

/// The state that outlives individual channels.
class PendingRequests {
 public:
  void send(const std::shared_ptr<std::string>& text, int rank, int tag) {
    retain({text, messages::send(std::as_bytes(std::span(*text)), rank, tag)});
  }
  /// Retains a message until its request completes.
  void retain(Message message) {
    const std::scoped_lock lock(mutex_);
    messages_.push_back(std::move(message));
  }
  /// Removes the completed messages, and returns whether none remains.
  bool flush() {
    const std::scoped_lock lock(mutex_);
    messages_.remove_if([](Message& message) { return messages::done(message.request); });
    return messages_.empty();
  }

  std::mutex channels_mutex;
  std::set<const Channel*> channels;
  std::atomic<bool> has_lost_contact = false;

 private:
  std::mutex mutex_;
  std::list<Message> messages_;
};

PendingRequests& get_pending_requests() {
  static auto* const requests = new PendingRequests;  // Never destroyed: it is used at exit.
  return *requests;
}

/// Receives the next message from a rank without blocking.
class Receiver {
 public:
  Receiver(int rank, int tag) : rank_(rank), tag_(tag) {}
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;
  ~Receiver() {
    if (message_.text && !is_complete_) get_pending_requests().retain(std::move(message_));
  }

  /// Null until the message is complete.
  const Message* try_receive() {
    if (!message_.text) {
      const std::optional<messages::Envelope> next = messages::probe(rank_, tag_);
      if (!next) return nullptr;
      const auto text = std::make_shared<std::string>(next->bytes, '\0');
      message_ = {text, messages::receive(std::as_writable_bytes(std::span(*text)), next->rank, next->tag),
                  next->tag};
    }
    is_complete_ = is_complete_ || messages::done(message_.request);
    return is_complete_ ? &message_ : nullptr;
  }

 private:
  int rank_, tag_;
  Message message_;
  bool is_complete_ = false;
};

/// "rank 0: this; ranks 1, 2: that"
std::string describe_ranks(const std::vector<int>& ranks, const std::vector<std::string>& lines) {
  std::map<std::string_view, std::vector<int>> ranks_by_line;
  for (size_t i = 0; i < ranks.size(); ++i) ranks_by_line[lines[i]].push_back(ranks[i]);
  std::vector<std::string> parts;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const std::vector<int>& same = ranks_by_line[lines[i]];
    if (same.front() != ranks[i]) continue;
    parts.push_back(fmt::format("rank{} {}: {}", same.size() > 1 ? "s" : "", fmt::join(same, ", "), lines[i]));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

double to_seconds(std::chrono::milliseconds time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

Channel::Channel(std::vector<int> members, int rank, int id, std::chrono::milliseconds timeout)
    : members_(std::move(members)), rank_(rank), id_(id), timeout_(timeout) {
  const std::scoped_lock lock(get_pending_requests().channels_mutex);
  get_pending_requests().channels.insert(this);
}

Channel::~Channel() {
  const std::scoped_lock lock(get_pending_requests().channels_mutex);
  try {
    if (get_pending_requests().channels.erase(this) > 0) send_to_all(Lane::agreement, "has left the group");
  } catch (const Error&) {
    get_pending_requests().has_lost_contact = true;  // The others will time out instead.
  }
}

std::weak_ptr<std::string> Channel::send_to_all(Lane lane, std::string text) const {
  const auto shared = std::make_shared<std::string>(std::move(text));
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) get_pending_requests().send(shared, members_[peer], tag(lane));
  }
  return shared;
}

std::vector<std::string> Channel::agree(const std::string& description, std::string_view payload) {
  check_not_failed();
  if (size() == 1) return {std::string(payload)};
  const std::weak_ptr<std::string> unsent = send_to_all(Lane::agreement, (description + '\0').append(payload));

  std::vector<std::string> lines(size(), "has not arrived"), payloads(size());
  lines[rank_] = description;
  payloads[rank_] = payload;
  std::map<int, Receiver> receivers;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) receivers.try_emplace(peer, members_[peer], tag(Lane::agreement));
  }
  std::optional<Clock::time_point> mismatch_time;
  const auto is_complete = [&] {
    for (auto receiver = receivers.begin(); receiver != receivers.end();) {
      const Message* message = receiver->second.try_receive();
      if (message == nullptr) {
        ++receiver;
        continue;
      }
      const size_t end = message->text->find('\0');
      lines[receiver->first] = message->text->substr(0, end);
      if (end != std::string::npos) payloads[receiver->first] = message->text->substr(end + 1);
      if (lines[receiver->first] != description && !mismatch_time) mismatch_time = Clock::now();
      receiver = receivers.erase(receiver);
    }
    // MPI sends only while it is called, and the caller may next wait for a GPU that waits for the others.
    get_pending_requests().flush();
    // After a difference, the other ranks are awaited only to complete the error message.
    return (receivers.empty() && unsent.expired()) || (mismatch_time && Clock::now() > *mismatch_time + 2s);
  };
  const bool in_time = poll(is_complete, {});
  if (mismatch_time) record_failure("collective: the ranks disagree. " + describe_ranks(members_, lines));
  if (!in_time) {
    abort_group(fmt::format("collective: timed out after {} s. {}", to_seconds(timeout()),
                            describe_ranks(members_, lines)));
  }
  check_abort_signal();  // A rank may have sent its line and then timed out waiting for this one.
  return payloads;
}

void Channel::finish(messages::Request& request, int peer, std::string_view description, int64_t bytes) {
  // Both ranks have started by now, and MPI moves data only while it is called.
  if (poll([&] { return messages::done(request); }, bytes >= kBulkBytes ? 5ms : 0ms)) return;
  abort_group(fmt::format("collective: timed out after {} s. Rank {} stopped answering rank {} during {}",
                          to_seconds(timeout()), members_[peer], members_[rank_], description));
}

bool Channel::poll(const std::function<bool()>& ready, Clock::duration busy) {
  const auto check_ready = [&] {
    if (ready()) return true;
    check_abort_signal();
    return false;
  };
  return poll_until(check_ready, Clock::now() + timeout(), busy);
}

void Channel::check_abort_signal() {
  const std::scoped_lock lock(abort_signal_mutex_);
  const std::optional<messages::Envelope> abort_signal =
      messages::probe(messages::kAny, tag(Lane::abort_signal));
  if (!abort_signal) return;
  get_pending_requests().has_lost_contact = true;
  Receiver receiver(abort_signal->rank, abort_signal->tag);
  const bool is_received = poll_until([&] { return receiver.try_receive() != nullptr; }, Clock::now() + 1s, {});
  record_failure(is_received ? *receiver.try_receive()->text
                             : fmt::format("collective: rank {} timed out", abort_signal->rank));
}

void Channel::abort_group(const std::string& message) {
  get_pending_requests().has_lost_contact = true;
  send_to_all(Lane::abort_signal, message);
  record_failure(message);
}

void Channel::record_failure(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) failure_ = message;
  throw Error(failure_);
}

void Channel::check_not_failed() const {
  const std::scoped_lock lock(mutex_);
  if (!failure_.empty()) throw Error(failure_);
}

void Channel::close_all(messages::RankInfo world_info) {
  {
    const std::scoped_lock lock(get_pending_requests().channels_mutex);
    for (const Channel* channel : get_pending_requests().channels)
      channel->send_to_all(Lane::agreement, "has exited");
    get_pending_requests().channels.clear();
  }
  for (int rank = 0; rank < world_info.size; ++rank)
    get_pending_requests().send(std::make_shared<std::string>(), rank, kExitTag);

  // Finalizing MPI waits for every rank. If one may be blocked, exit without it, and the launcher ends them
  // all.
  const Clock::time_point deadline =
      get_pending_requests().has_lost_contact ? Clock::now() + 5s : Clock::time_point::max();
  for (int exit_count = 0; exit_count < world_info.size;) {
    Receiver receiver(messages::kAny, messages::kAny);
    if (!poll_until([&] { return receiver.try_receive() != nullptr; }, deadline, {})) return;
    if (receiver.try_receive()->tag == kExitTag) ++exit_count;
  }
  if (poll_until([] { return get_pending_requests().flush(); }, deadline, {})) messages::leave();
}

}  // namespace cairn::dist
