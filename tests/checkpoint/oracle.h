// The oracle of these tests: a scenario runs twice from the same seed, without and with checkpoints, and all
// that it can observe must be the same, bit for bit.
#pragma once

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "cairn/checkpoint/checkpoint.h"
#include "cairn/checkpoint/modules.h"
#include "cairn/nn/activations.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/linear.h"
#include "cairn/optim/optimizer.h"
#include "cairn/tensor/memory.h"
#include "tests/support/device.h"
#include "tests/support/support.h"

namespace cairn::test {

/// The device whose memory is measured.
inline Device trial_device;

/// Makes `trial_device` the one that CAIRN_TEST_DEVICE names, for the length of a test.
struct OnTestDevice {
  OnTestDevice() { trial_device = test_device(); }
  OnTestDevice(const OnTestDevice&) = delete;
  OnTestDevice& operator=(const OnTestDevice&) = delete;
  ~OnTestDevice() { trial_device = {}; }
};

inline TensorOptions here() { return {.device = trial_device}; }

template <class M>
M placed(M module) {
  module.to(trial_device);
  return module;
}

/// One of the two runs of a scenario.
class Trial {
 public:
  explicit Trial(bool checkpointed) : checkpointed(checkpointed) {}

  template <class Function>
  decltype(auto) region(Function&& function) const {
    return checkpointed ? checkpoint(function) : function();
  }
  template <class Block>
  void regions(nn::Module& model, const ModuleSelection& selection = {}) const {
    if (checkpointed) checkpoint_modules<Block>(model, selection);
  }

  /// The value, or its absence, and whether it requires a gradient.
  void note(const std::string& name, const Tensor& value);
  /// Parameters, gradients and buffers.
  void note(const nn::Module& model);
  void note(const optim::Optimizer& optimizer);
  /// Notes the loss, runs backward, and notes the model and the live bytes.
  void finish(const Tensor& loss, const nn::Module& model);

  struct Note {
    std::string name;
    std::string kind;
    std::vector<char> bytes{};  // On the heap, which the memory counters exclude.
  };
  const bool checkpointed;
  std::vector<Note> notes;
};

void expect_same_notes(const Trial& checkpointed, const Trial& baseline);

struct Cost {
  int64_t replayed_flops = 0;
  int64_t peak_activations = 0;
};
struct Costs {
  Cost baseline, checkpointed;
};

/// Compares the notes and the next random number of the two runs, and checks that neither leaves a byte or a
/// mode behind.
Costs compare_with_baseline(const std::function<void(Trial&)>& scenario);
/// The same, for a scenario in which something must be replayed.
Costs expect_baseline(const std::function<void(Trial&)>& scenario);

bool modes_are_default();
inline int64_t live_bytes() { return memory_stats(trial_device).total.live; }
inline int64_t live_activations() { return memory_stats(trial_device)[MemoryCategory::activations].live; }

/// x + down(dropout(gelu(up(x)))), twice as wide inside.
struct Block : nn::Layer<Block> {
  explicit Block(int64_t width, double p = 0)
      : up(add("up", nn::Linear(width, 2 * width))),
        drop(add("drop", nn::Dropout(p))),
        down(add("down", nn::Linear(2 * width, width))) {}
  Tensor forward(const Tensor& x) { return x + down(drop(gelu(up(x)))); }

  nn::Linear& up;
  nn::Dropout& drop;
  nn::Linear& down;
};

struct Stack : nn::Layer<Stack> {
  Stack(int64_t count, int64_t width, double p = 0)
      : blocks(add("blocks", nn::ModuleList<Block>(count, width, p))) {}
  Tensor forward(Tensor x) {
    for (Block& block : blocks) x = block(x);
    return x;
  }

  nn::ModuleList<Block>& blocks;
};

}  // namespace cairn::test
