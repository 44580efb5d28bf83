#include "cairn/dist/communicator.h"

#include <mutex>

namespace cairn::dist {
namespace {

class GroupCommunicator final : public PartitionGroup {
 public:
  explicit GroupCommunicator(ProcessGroup group) : group_(std::move(group)) {}

  const ProcessGroup& group() const { return group_; }
  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }
  std::vector<std::string> exchange_bytes(std::string_view bytes, std::string_view label) const override {
    return group_.exchange(bytes, label);
  }
  void all_gather(const Array& shard, const Array& unsharded, std::string_view label) const override {
    group_.all_gather(shard, unsharded, label).wait();
  }

 private:
  ProcessGroup group_;
};

}  // namespace

std::shared_ptr<const PartitionGroup> peers_of(const ProcessGroup& group) {
  // One object for each group, so that a reduction over parameters can group them by communicator.
  static std::mutex mutex;
  static std::vector<std::weak_ptr<const GroupCommunicator>> communicators;
  const std::scoped_lock lock(mutex);
  std::erase_if(communicators, std::mem_fn(&std::weak_ptr<const GroupCommunicator>::expired));
  for (const std::weak_ptr<const GroupCommunicator>& weak : communicators) {
    if (std::shared_ptr<const GroupCommunicator> peers = weak.lock(); peers && peers->group() == group)
      return peers;
  }
  auto peers = std::make_shared<const GroupCommunicator>(group);
  communicators.push_back(peers);
  return peers;
}

}  // namespace cairn::dist
