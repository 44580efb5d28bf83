// How the ranks of one group agree on each collective, and wait for each other without hanging.
//
// MPI's own collectives cannot be checked, timed out or withdrawn, so Cairn uses only its messages, and a group
// is only a few tags. Before a collective, each rank sends every other a line that describes it. A rank that
// leaves sends a final line that matches no other. All ranks thus see the same first difference.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "cairn/dist/detail/messages.h"

namespace cairn::dist {

class Channel {
 public:
  /// Each lane has its own message order, and serves one thread at a time.
  enum class Lane : uint8_t { agreement, abort_signal, host_data, device_data, kCount };

  /// No other channel between two of these `members`, which are ranks of the world, ever has this `id`.
  Channel(std::vector<int> members, int rank, int id, std::chrono::milliseconds timeout);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  const std::vector<int>& members() const { return members_; }
  int tag(Lane lane) const { return 1 + id_ * static_cast<int>(Lane::kCount) + static_cast<int>(lane); }
  std::chrono::milliseconds timeout() const { return timeout_; }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  /// Returns each rank's payload once all have arrived with the same `description`.
  std::vector<std::string> agree(const std::string& description, std::string_view payload = {});
  /// Waits for a message of the collective `description`, which has `bytes` in all, to or from member `peer`.
  void finish(messages::Request& request, int peer, std::string_view description, int64_t bytes);

  /// Throws the first failure of this channel, if any.
  void check_not_failed() const;

  /// Notifies all channels that this process is exiting, and finalizes MPI once all processes have.
  static void close_all(messages::RankInfo world_info);

 private:
  using Clock = std::chrono::steady_clock;

  /// Returns whether `ready` became true before the timeout.
  bool poll(const std::function<bool()>& ready, Clock::duration busy);
  void check_abort_signal();
  /// The result expires when the text has been sent to every member.
  std::weak_ptr<std::string> send_to_all(Lane lane, std::string text) const;
  [[noreturn]] void abort_group(const std::string& message);
  [[noreturn]] void record_failure(const std::string& message);

  std::vector<int> members_;
  int rank_, id_;
  std::atomic<std::chrono::milliseconds> timeout_;
  mutable std::mutex mutex_;
  std::mutex abort_signal_mutex_;
  std::string failure_;
};

}  // namespace cairn::dist
