// A ResNet that is checkpointed, offloaded and sharded.
#include "cairn/extras/models/resnet.h"

#include "cairn/nn/pooling.h"
#include "cairn/optim/sgd.h"
#include "tests/dist/sharded_job.h"

namespace cairn::test {
namespace {

nn::ResNet tiny_resnet() {
  return nn::ResNet({.classes = 3, .stem_width = 4, .widths = {8, 12}, .depths = {2, 1}});
}

Tensor compute_loss(nn::ResNet& model, int seed) {
  return mean(square(model(sample({3, 3, 16, 12}, seed)).to(DType::f32) - sample({3, 3}, seed)));
}

TEST(ShardCase, ACheckpointedOffloadedResNetTakesTwoBatchesBeforeOneBackward) {
  const TempDir dir;
  const auto store = OffloadStore::open({.directory = dir.path(), .slot_bytes = 1 << 16});
  expect_equal_to_baseline(all_configs(), [&](Job& job) {
    nn::ResNet model = tiny_resnet();
    if (!job.baseline()) {
      checkpoint_modules<nn::ResNetBlock>(model);
      offload_modules<nn::ResNetBlock>(model, {}, store, {.min_bytes = 0});
    }
    job.prepare_model(model, {.units = ModuleSelection{}.among<nn::ResNetBlock>()});
    const nn::StateDict buffers = model.persistent_buffers();
    const int64_t written = store->stats().written.bytes;
    int fired = 0;
    for (const Parameter& parameter : model.parameters())
      parameter.register_hook([&](const Tensor&) { return ++fired, Tensor(); });
    optim::SGD optimizer(model.parameters(), {.lr = 0.05});

    job.on_each_rank([&](int rank) {
      fired = 0;
      model.load_state_dict(buffers, {.strict = false});  // Each rank has running statistics of its own.
      const Tensor first = compute_loss(model, rank), second = compute_loss(model, rank + 10);
      store->drain();  // Or backward may cancel every write before it has begun.
      (first + second).backward();
      for (const auto& [name, buffer] : model.named_buffers()) job.note_for_rank(rank, name, buffer);
    });
    EXPECT_EQ(fired, std::ssize(model.parameters()));
    EXPECT_EQ(store->stats().written.bytes > written, !job.baseline());
    for (const auto& [name, parameter] : model.named_parameters()) job.note(name + ".grad", parameter.grad());
    optimizer.step();
    for (const auto& [name, parameter] : model.named_parameters()) job.note(name, parameter.value());
  });
}

TEST(Sharding, ConvolutionsUnderAutocastMatchBaseline) {
  expect_equal_to_baseline(all_configs(), [](Job& job) {
    nn::Sequential model(nn::Conv2d(3, 4, 3), nn::ConvTranspose2d(4, 4, 2), nn::Flatten(),
                         nn::Unflatten(1, {4, 16}), nn::Conv1d(4, 2, 3));
    job.prepare_model(model);
    const Autocast precision(DType::bf16);
    job.backward([&](int rank) { return sum(square(model(sample({2, 3, 5, 5}, rank)).to(DType::f32))); });
    job.note(model);
  });
}

TEST(Sharding, ConvolutionWeightsAreGatheredIn16BitsUnderAutocast) {
  if (dist::world().size() == 1) GTEST_SKIP() << "needs several ranks";
  for_configs({streaming_config()}, [](Job& job) {
    nn::Sequential model(nn::Conv2d(12, 12, 3, {.bias = false}),
                         nn::ConvTranspose2d(12, 12, 2, {.bias = false}));
    job.prepare_model(model);
    const auto gathered = [&](DType dtype) {
      const Autocast precision(dtype);
      for (int step = 0; step < 2; ++step) {  // The first shows what to prefetch.
        job.group.reset_traffic();
        sum(model(sample({1, 12, 4, 4}, 0))).backward();
      }
      return job.group.traffic()[dist::Collective::all_gather].bytes;
    };
    const int64_t narrow = gathered(DType::bf16);
    EXPECT_GT(narrow, 0);
    EXPECT_EQ(2 * narrow, gathered(DType::f32));
  });
}

}  // namespace
}  // namespace cairn::test
