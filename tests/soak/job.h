// A tiny training run with dropout, in each memory mode.
#pragma once

#include <ostream>

#include "cairn/checkpoint/budget.h"
#include "cairn/checkpoint/offload.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/optim/adam.h"
#include "tests/support/support.h"

namespace cairn::test {

enum class MemoryMode : uint8_t { baseline, checkpoint, autocast, offload, budget, streamed, sharded };

std::ostream& operator<<(std::ostream& out, MemoryMode mode);

/// It owns scopes, so it belongs to the thread that made it.
class Job {
 public:
  /// `MemoryMode::sharded` is over all ranks. `MemoryMode::budget` has memory for only some of the activations
  /// of 96 tokens.
  Job(MemoryMode mode, uint64_t seed, Device device);

  /// Trains on two random sequences, and returns the loss.
  double step(int64_t length);
  optim::TrainingState& state() { return state_; }
  /// Whether the steps have dropped or offloaded tensors, if the mode requires that.
  bool has_saved_memory() const;

 private:
  MemoryMode mode_;
  Device device_;
  TempDir scratch_;
  std::shared_ptr<OffloadStore> store_;
  std::optional<MemoryBudget> budget_;
  std::optional<nn::Gpt2> model_;
  std::optional<optim::AdamW> optimizer_;
  optim::TrainingState state_;
};

}  // namespace cairn::test
