// Optimizers in tensor expressions, with sharded parameters, offloaded state, and a save and a resume.
#include "cairn/dist/communicator.h"
#include "cairn/dist/fully_shard.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/tensor/offload_store.h"
#include "tests/dist/harness.h"
#include "tests/optim/custom_optimizers.h"

namespace cairn::test {
namespace {

/// A linear function of its parameters, so that the inputs are their gradients.
struct DotProduct : nn::Layer<DotProduct> {
  explicit DotProduct(const Tensors& values) {
    for (const Tensor& value : values)
      weights.push_back(add_parameter(fmt::format("w{}", weights.size()), value.to(dist_device())));
  }
  Tensor forward(const Tensors& inputs) {
    Tensor total = zeros({}, {.device = dist_device()});
    for (size_t i = 0; i < inputs.size(); ++i) total += sum(weights[i] * inputs[i].to(dist_device()));
    return total;
  }

  Parameters weights;
};

template <class Algorithm>
struct Job {
  Job(const Tensors& values, const dist::ProcessGroup& group, const std::shared_ptr<OffloadStore>& store)
      : model(values), optimizer(model.parameters()), state(dist::peers_of(group)) {
    dist::fully_shard(model, group);
    optimizer.offload(store);
    state.add("model", model).add("optimizer", optimizer);
  }

  void run_steps(const Tensors& gradients, int first, int end) {
    for (int step = first; step < end; ++step) {
      model(Tensors{gradients[0][step], gradients[1][step]}).backward();
      optimizer.step();
      optimizer.zero_grad();
    }
  }

  DotProduct model;
  Algorithm optimizer;
  optim::TrainingState state;
};

template <class Algorithm>
void expect_reference_values_after_resuming() {
  const dist::ProcessGroup group = fresh_group();
  const SharedDir directory;
  manual_seed(1);
  // All ranks but the first have an empty shard of the second parameter.
  const Tensors values{randn({7, 5}), randn({1, 1})}, gradients{randn({6, 7, 5}), randn({6, 1, 1})};
  const auto store = OffloadStore::open({.directory = directory / "store"});

  Job<Algorithm> original(values, group, store);
  original.run_steps(gradients, 0, 3);
  EXPECT_EQ(memory_stats(dist_device())[MemoryCategory::optimizer].live, 0);
  EXPECT_GT(store->stats().written.bytes, 0);
  original.state.save(directory / "save");
  original.run_steps(gradients, 3, 6);

  const Tensors other_values{zeros({7, 5}), zeros({1, 1})};
  Job<Algorithm> resumed(other_values, group, store),
      resident(other_values, group.split(group.rank()), nullptr);
  for (Job<Algorithm>* job : {&resumed, &resident}) {
    job->state.load(directory / "save");
    job->run_steps(gradients, 3, 6);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const Tensor expected = compute_reference<Algorithm>(values[i], unbind(gradients[i]));
    const Tensor actual = original.model.weights[i].value().to(Device{});
    EXPECT_TRUE(near(actual, expected, 0, 1e-6));
    EXPECT_TRUE(same_bits(resumed.model.weights[i].value().to(Device{}), actual));
    EXPECT_TRUE(near(resident.model.weights[i].value().to(Device{}), expected, 0, 1e-6));
  }
}

TEST(CustomOptimizer, LionMatchesItsReferenceShardedOffloadedAndResumed) {
  expect_reference_values_after_resuming<Lion>();
}

TEST(CustomOptimizer, ThreeStateTensorsMatchTheirReferenceShardedOffloadedAndResumed) {
  expect_reference_values_after_resuming<AmsGrad>();
}

TEST(CustomOptimizer, NonElementwiseUpdateMatchesItsReferenceShardedOffloadedAndResumed) {
  expect_reference_values_after_resuming<RowNormalized>();
}

}  // namespace
}  // namespace cairn::test
