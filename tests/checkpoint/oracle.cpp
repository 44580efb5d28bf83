#include "tests/checkpoint/oracle.h"

namespace cairn::test {
namespace {

Cost run(Trial& trial, const std::function<void(Trial&)>& scenario) {
  SCOPED_TRACE(trial.checkpointed ? "with checkpoints" : "baseline");
  manual_seed(1);
  reset_peak_memory(trial_device);
  const int64_t bytes = live_bytes();
  const int64_t activations = live_activations();
  Cost cost;
  {
    const Profiler profiler;
    scenario(trial);
    cost = {profiler.stats(Phase::replay).flops,
            memory_stats(trial_device)[MemoryCategory::activations].peak - activations};
  }
  EXPECT_EQ(live_bytes(), bytes);
  EXPECT_TRUE(modes_are_default());
  trial.note("the next random number", rand({}));
  return cost;
}

}  // namespace

bool modes_are_default() {
  const Modes& now = modes();
  return now.grad_enabled && !now.autocast && now.phase == Phase::forward && now.policy == nullptr &&
         now.recorder == nullptr;
}

void Trial::note(const std::string& name, const Tensor& value) {
  if (!value.defined()) return notes.push_back({name, "absent"});
  std::vector<char> bytes(value.array().nbytes());
  value.array().to_host(bytes.data());
  notes.push_back({name, fmt::format("{} {} {}", value.dtype(), value.shape(), value.requires_grad()), bytes});
}

void Trial::note(const nn::Module& model) {
  for (const auto& [name, parameter] : model.named_parameters()) {
    note(name, parameter);
    note("the gradient of " + name, parameter.grad());
  }
  for (const auto& [name, buffer] : model.named_buffers()) note(name, buffer);
}

void Trial::note(const optim::Optimizer& optimizer) {
  for (const Parameter& parameter : optimizer.parameters()) {
    notes.push_back({"optimizer steps", std::to_string(optimizer.state(parameter).steps)});
    for (const Array& buffer : optimizer.state(parameter).buffers) note("optimizer state", Tensor(buffer));
  }
}

void Trial::finish(const Tensor& loss, const nn::Module& model) {
  note("the loss", loss);
  loss.backward();
  note(model);
  notes.push_back({"live bytes after backward", std::to_string(live_bytes())});
}

void expect_same_notes(const Trial& checkpointed, const Trial& baseline) {
  EXPECT_GT(baseline.notes.size(), 1U) << "the scenario noted nothing";
  EXPECT_EQ(checkpointed.notes.size(), baseline.notes.size());
  for (size_t i = 0; i < std::min(baseline.notes.size(), checkpointed.notes.size()); ++i) {
    const Trial::Note &expected = baseline.notes[i], &actual = checkpointed.notes[i];
    if (actual.name == expected.name && actual.kind == expected.kind && actual.bytes == expected.bytes)
      continue;
    ADD_FAILURE() << fmt::format("note {}, {} ({}), differs from the baseline's {} ({})", i, actual.name,
                                 actual.kind, expected.name, expected.kind);
    break;
  }
}

Costs compare_with_baseline(const std::function<void(Trial&)>& scenario) {
  Trial baseline(false), checkpointed(true);
  const Costs costs{run(baseline, scenario), run(checkpointed, scenario)};
  expect_same_notes(checkpointed, baseline);
  return costs;
}

Costs expect_baseline(const std::function<void(Trial&)>& scenario) {
  const Costs costs = compare_with_baseline(scenario);
  EXPECT_GT(costs.checkpointed.replayed_flops, costs.baseline.replayed_flops) << "nothing was replayed";
  return costs;
}

}  // namespace cairn::test
