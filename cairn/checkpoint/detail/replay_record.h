// The record of one op and its executor. Regions and the budget share them, and each has its own scheduler.
#pragma once

#include "cairn/autograd/detail/packed_saved.h"
#include "cairn/autograd/op.h"

namespace cairn {

struct ReplayRecord {
  ReplayRecord() = default;
  ReplayRecord(const ReplayRecord&) = delete;
  ReplayRecord& operator=(const ReplayRecord&) = delete;
  /// It does not recurse, since a chain can have millions of records.
  ~ReplayRecord();

  /// Fetches the inputs whose entries in `arguments` are undefined, or missing.
  Arrays fetch_arguments(Arrays arguments = {}) const;
  /// Runs the op, which may move from `arguments`.
  Arrays run(std::span<Array> arguments, size_t result_count) const;
  /// Returns the storage of a result of `run`, which restores the storage `id` of the first run. Throws if its
  /// size or dtype differs.
  std::shared_ptr<Storage> accept_result(const Array& result, uint64_t id, int64_t bytes, DType dtype) const;

  OpPtr op;
  std::vector<PackedSaved> inputs;
  uint64_t sequence = 0;  ///< Replays run in this order.
};

}  // namespace cairn
