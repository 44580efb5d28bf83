// Training jobs for the tests of `MemoryBudget`.
#pragma once

#include <cmath>

#include "cairn/checkpoint/budget.h"
#include "cairn/optim/adam.h"
#include "tests/checkpoint/oracle.h"

namespace cairn::test {

inline constexpr int64_t kMiB = 1 << 20;

/// A model, and the loss of its step number `step`.
struct Job {
  Parameters parameters;
  std::function<Tensor(int step)> loss;
  int steps = 2;
};

struct TrainResult {
  std::vector<Trial::Note> notes;
  int64_t activations = 0, other_bytes = 0;  // Peaks: of activations, and of the other categories.
  int64_t reserved = 0, allocations = 0;
  double replayed_passes = 0;  // In the worst step.
  BudgetStats stats;
};

inline TrainResult run_job(const Job& job) {
  TrainResult result;
  optim::AdamW optimizer(job.parameters);
  Trial trial(false);
  for (int step = 0; step < job.steps; ++step) {
    const Profiler profiler;
    const Tensor loss = job.loss(step);
    loss.backward();
    trial.note("loss", loss);
    for (const Parameter& parameter : job.parameters) trial.note("gradient", parameter.grad());
    optimizer.step();
    optimizer.zero_grad();
    result.replayed_passes =
        std::max(result.replayed_passes, static_cast<double>(profiler.stats(Phase::replay).flops) /
                                             static_cast<double>(profiler.stats(Phase::forward).flops));
  }
  result.notes = std::move(trial.notes);
  return result;
}

inline TrainResult train(const std::function<Job()>& make, std::optional<int64_t> bytes = {},
                         const BudgetOptions& options = {}) {
  manual_seed(3);
  const int64_t before = memory_stats(options.device).total.live;
  TrainResult result;
  {
    empty_cache(options.device);
    std::optional<MemoryBudget> budget;
    if (bytes) budget.emplace(*bytes, options);
    reset_peak_memory(options.device);
    const int64_t allocations = memory_stats(options.device).allocations;
    result = run_job(make());
    const MemoryStats memory = memory_stats(options.device);
    result.activations = memory[MemoryCategory::activations].peak;
    for (const MemoryCategory category : {MemoryCategory::parameters, MemoryCategory::gradients,
                                          MemoryCategory::optimizer, MemoryCategory::workspace}) {
      result.other_bytes += memory[category].peak;
    }
    result.allocations = memory.allocations - allocations;
    result.reserved = memory.reserved.peak;
    if (budget) result.stats = budget->stats();
  }
  EXPECT_EQ(memory_stats(options.device).total.live, before);
  EXPECT_TRUE(modes_are_default());
  return result;
}

/// Trains with `fraction` of the baseline's activation peak, and checks the results and the limit.
inline TrainResult train_within(double fraction, const std::function<Job()>& make,
                                const BudgetOptions& options = {}) {
  const TrainResult baseline = train(make, {}, {options.device});
  const int64_t bytes =
      baseline.other_bytes + static_cast<int64_t>(fraction * static_cast<double>(baseline.activations));
  TrainResult result = train(make, bytes, options);
  EXPECT_LE(result.reserved, bytes);
  EXPECT_TRUE(std::equal(baseline.notes.begin(), baseline.notes.end(), result.notes.begin(), result.notes.end(),
                         [](const Trial::Note& a, const Trial::Note& b) { return a.bytes == b.bytes; }));
  return result;
}

inline Parameter make_matrix(int64_t out, int64_t in, Device device = {}) {
  return Parameter(randn({out, in}, {.device = device}) / std::sqrt(in));
}

inline Job make_recurrent_job(int64_t length) {
  const Parameter input = make_matrix(32, 8), state = make_matrix(32, 32);
  return {{input, state}, [=](int /*step*/) {
            Tensor h = zeros({128, 32}), loss = zeros({});
            for (const Tensor& x : unbind(randn({length, 128, 8}))) {
              h = tanh(linear(x, input) + linear(gelu(h), state));
              loss += mean(square(h));
            }
            return loss;
          }};
}

/// Eight levels that halve the length and join each with its mirror image.
inline Job make_u_net_job(int64_t growth) {
  constexpr int kLevels = 8;
  constexpr int64_t kWidth = 32;
  Parameters w;
  for (int i = 0; i < kLevels; ++i)
    w.insert(w.end(), {make_matrix(kWidth, kWidth), make_matrix(kWidth, kWidth),
                       make_matrix(kWidth, 2 * kWidth), make_matrix(kWidth, kWidth)});
  return {w, [=](int /*step*/) {
            const auto block = [&](const Tensor& x, int i) {
              return gelu(linear(gelu(linear(x, w[i])), w[i + 1]));
            };
            Tensor x = randn({4096, kWidth});
            Tensors skips;
            for (int i = 0; i < kLevels; ++i) {
              x = skips.emplace_back(block(x, 4 * i));
              if (i % growth == growth - 1) x = mean(x.unflatten(0, {-1, 2}), 1);
            }
            for (int i = kLevels - 1; i >= 0; --i) {
              Tensor skip = std::move(skips[i]);
              x = cat({repeat_interleave(x, skip.size(0) / x.size(0), 0), std::exchange(skip, {})}, 1);
              x = block(x, 4 * i + 2);
            }
            return mean(square(x));
          }};
}

/// A stack in which no op saves the residual stream.
inline Job make_residual_job(int64_t depth, int64_t rows = 256, Device device = {}) {
  const Parameter w = make_matrix(32, 32, device);
  return {{w}, [=](int /*step*/) {
            Tensor x = randn({rows, 32}, {.device = device});
            for (int64_t i = 0; i < depth; ++i) x = x + linear(tanh(x), w) * 0.1;
            return mean(square(x));
          }};
}

inline void expect_one_pass(const TrainResult& result) {
  EXPECT_GT(result.replayed_passes, 0.1);
  EXPECT_LE(result.replayed_passes, 1.0);
}

}  // namespace cairn::test
