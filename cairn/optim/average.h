// An exponential moving average of a model's weights, stored in a second model of the same kind.
//
//   Generator average(config);                         // Then move or shard it as the model is.
//   optim::update_average(average, model, 0);          // Starts as a copy.
//   optim::update_average(average, model, 0.999);      // After each optimizer step.
//
// The average is an ordinary module: call it, and add it to a `TrainingState` to save and resume it.
#pragma once

#include "cairn/nn/module.h"

namespace cairn::optim {

/// Makes each parameter of `average` decay * itself + (1 - decay) * that of `model`, and copies the buffers.
///
/// Each rank updates its own shards, tile by tile, and sends nothing; all ranks must call it. The two models
/// must have the same names and shapes and be sharded alike, but may have different devices and placements. The
/// average must be in f32 or f64, since 16 bits would round small updates away. If they do not match, it throws
/// and changes nothing.
void update_average(nn::Module& average, const nn::Module& model, double decay);

}  // namespace cairn::optim
