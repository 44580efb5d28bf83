// How a checkpoint region restores a dropped tensor.
//
// A replay node is one recorded op. Each of its inputs is an output of another node, or a boundary that another
// source restores. Replay is driven by reference counts: announcing the use of an output schedules its node,
// which announces its own inputs in turn. Fetching runs the scheduled nodes that the output depends on, in
// their original order, and each result is retained while a slot or a scheduled node still expects it. Nothing
// here recurses, since a chain can have millions of nodes.
#pragma once

#include <typeinfo>

#include "cairn/checkpoint/detail/replay_record.h"

namespace cairn {

class ReplayNode : public std::enable_shared_from_this<ReplayNode> {
 public:
  /// The source of one of the op's results.
  class Output final : public Source {
   public:
    Output(ReplayNode& replay_node, const Storage& original)
        : replay_node_(replay_node), id_(original.id()), bytes_(original.bytes()), dtype_(original.dtype()) {}
    void expect() override;
    std::shared_ptr<Storage> fetch() override;
    void release() noexcept override;
    ReplayNode& replay_node() const { return replay_node_; }

   private:
    friend class ReplayNode;
    ReplayNode& replay_node_;
    uint64_t id_;
    int64_t bytes_;
    DType dtype_;
    int64_t expected_ = 0;
    std::shared_ptr<Storage> value_;
  };

  ReplayNode(OpPtr op, std::vector<PackedSaved> inputs, std::span<const Tensor> outputs);

  /// Owning the source owns the node.
  std::shared_ptr<Source> output(size_t i) { return {shared_from_this(), &outputs_[i]}; }
  const std::vector<PackedSaved>& inputs() const { return record_.inputs; }

  /// True the first time only: lets a region visit each node once as saved slots reach it.
  bool mark_reached() { return !std::exchange(reached_, true); }

  /// Null if the source is not a node's.
  static Output* as_output(Source& source) {
    return typeid(source) == typeid(Output) ? static_cast<Output*>(&source) : nullptr;
  }

 private:
  bool is_expected() const;
  /// Applies `action` to the inputs' sources, but leaves those of other nodes in `work`.
  void propagate(void (Source::*action)(), std::vector<Output*>& work) const;
  /// This node and all that must run before it, in their original order.
  std::vector<ReplayNode*> collect_dependencies();
  void run();

  ReplayRecord record_;
  std::vector<Output> outputs_;
  bool scheduled_ = false;  // It has announced its inputs, and has yet to run.
  bool listed_ = false;     // `fetch` has found it, while it is looking.
  bool reached_ = false;
};

}  // namespace cairn
