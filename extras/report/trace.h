#pragma once

#include <iosfwd>

#include "cairn/nn/module.h"

namespace cairn {

/// Writes a line for each save, drop, offload, replay and free on this thread, as it happens:
///
///     save    #2    64.0 KiB   128.0 KiB  result of tanh in 0.1, for the backward of tanh in 0.1
///     drop    #2    64.0 KiB    64.0 KiB  backward will restore it
///
/// The columns are the event, the tensor, its size, and the size of all numbered tensors now in memory.
/// Parameters, gradients and optimizer state are omitted. It changes no result and no byte count.
class MemoryTrace : public Scope {
 public:
  /// The stream must outlive the trace. The model gives modules their dotted names.
  [[nodiscard]] MemoryTrace(std::ostream& out, nn::Module& model, Device device = {})
      : MemoryTrace(out, {{"", &model}}, device) {}
  /// Any number of models, each with a prefix for its names.
  [[nodiscard]] explicit MemoryTrace(std::ostream& out, const nn::Named<nn::Module*>& models = {},
                                     Device device = {});
  ~MemoryTrace() override;

 private:
  class Writer;
  std::unique_ptr<Writer> writer_;
};

}  // namespace cairn
