// The training workloads of torch_peer.py, written against Cairn's public API.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "cairn/dist/fully_shard.h"

namespace bench {

struct Settings {
  cairn::DType dtype;  ///< bf16 keeps f32 master weights.
  cairn::Device device;
  std::string checkpoint;  ///< none, selective or full.
  int64_t batch;
  int64_t size;                       ///< The sequence length or the width.
  cairn::dist::ProcessGroup group{};  ///< The ranks that shard each block.
  /// Null for the device.
  std::shared_ptr<cairn::OffloadStore> parameter_store{}, optimizer_store{};
  int64_t window = 0;  ///< Of attention; 0 for none.
  double dropout = 0;
  bool has_budget = false;
};

struct Training {
  std::function<cairn::Tensor()> step;  ///< Runs one optimizer step and returns its loss.
  int64_t trained_parameters;
  std::shared_ptr<cairn::nn::Module> model;
};

struct Workload {
  Training (*build)(const Settings& settings);
  int64_t batch, size, steps;  ///< The defaults.
};

const std::map<std::string, Workload>& workloads();

}  // namespace bench
