// Tensor parallelism against the unsplit model, and partitioning against the same run without it.
#include "cairn/dist/tensor_parallel.h"

#include <cmath>
#include <deque>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/checkpoint/arena.h"
#include "cairn/checkpoint/budget.h"
#include "cairn/checkpoint/checkpoint.h"
#include "cairn/checkpoint/modules.h"
#include "cairn/dist/communicator.h"
#include "cairn/dist/fully_shard.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"
#include "cairn/nn/lora.h"
#include "cairn/nn/state_file.h"
#include "cairn/optim/clipping.h"
#include "cairn/optim/sgd.h"
#include "tests/dist/harness.h"
#include "tests/sim/sim.h"

namespace cairn::test {
namespace {

using dist::Collective;
using dist::ProcessGroup;
using Model = std::unique_ptr<nn::LanguageModel>;

enum class Family : uint8_t { gpt2, llama };
constexpr std::array kFamilies{Family::gpt2, Family::llama};
constexpr int64_t kVocab = 11, kWidth = 24, kLayers = 2;

/// With dropout and every bias, none of them zero. Up to four ranks can share its heads.
Model make_model(Family family, DType dtype = DType::f64, int64_t layers = kLayers) {
  manual_seed(3);
  Model model;
  if (family == Family::gpt2) {
    model = std::make_unique<nn::Gpt2>(nn::Gpt2Config{
        .vocab = kVocab, .positions = 64, .width = kWidth, .layers = layers, .heads = 12, .dropout = 0.2});
  } else {
    model = std::make_unique<nn::Llama>(nn::LlamaConfig{.vocab = kVocab,
                                                        .width = kWidth,
                                                        .hidden = 36,
                                                        .layers = layers,
                                                        .heads = 24,
                                                        .kv_heads = 12,
                                                        .dropout = 0.2,
                                                        .head_width = 2,
                                                        .qkv_bias = true,
                                                        .output_bias = true,
                                                        .mlp_bias = true});
  }
  for (const Parameter& parameter : model->parameters())
    parameter.assign(parameter.value() + 0.2 * randn(parameter.shape()));
  model->to(dist_device(), dtype);
  return model;
}

ModuleSelection select_blocks(Family family) {
  return {.names = {family == Family::gpt2 ? "*.h.?" : "*.layers.?"}};
}

Tensor compute_loss(nn::LanguageModel& model, const Shape& batch = {2, 5}) {
  manual_seed(4);
  const Tensor tokens = randint(0, kVocab, batch, {.device = dist_device()});
  return model.loss(tokens, randint(0, kVocab, batch, {.device = dist_device()}));
}

/// This rank's partition of a tensor that goes with the unsplit model's `parameter`.
Tensor get_partition(const Tensor& unpartitioned, const Parameter& parameter) {
  const Split& split = ParameterShard(parameter).split();
  if (!split.peers) return unpartitioned;
  Tensors partitions;
  for (const Tensor& block : chunk(unpartitioned, split.blocks, split.axis))
    partitions.push_back(chunk(block, split.peers->size(), split.axis).at(split.peers->rank()));
  return cat(partitions, split.axis);
}

void expect_same_gradients(const nn::Module& baseline, const nn::Module& model, double tolerance) {
  const auto expected = baseline.named_parameters(), actual = model.named_parameters();
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    const Parameter& parameter = actual[i].second;
    EXPECT_EQ(actual[i].first, expected[i].first);
    ASSERT_EQ(parameter.has_grad(), expected[i].second.has_grad()) << actual[i].first;
    if (!parameter.has_grad()) continue;
    EXPECT_TRUE(
        near(parameter.grad(), get_partition(expected[i].second.grad(), parameter), tolerance, tolerance))
        << actual[i].first;
  }
}

/// The loss, plus the squared gradient of the embedding.
Tensor penalized_loss(nn::LanguageModel& model) {
  const Tensor loss = compute_loss(model);
  const Tensor slope = grad({loss}, {model.parameters().front()}, {.create_graph = true})[0];
  return loss + sum(slope * slope);
}

int64_t activation_bytes() { return memory_stats(dist_device())[MemoryCategory::activations].live; }

TEST(TensorParallel, MatchesOneProcessInLossAndGradientsWithDropout) {
  for (const Family family : kFamilies) {
    for (const bool checkpointed : {false, true}) {
      const ProcessGroup group = fresh_group();
      const Model baseline = make_model(family), model = make_model(family);
      EXPECT_EQ(std::ssize(dist::tensor_parallel(*model, group)), 2 * kLayers);
      if (checkpointed) checkpoint_modules(*model, select_blocks(family));
      const Tensor expected = compute_loss(*baseline);
      const RandomKey next = default_generator().state();
      const Tensor loss = compute_loss(*model);
      EXPECT_TRUE(default_generator().state() == next);
      backward({expected});
      backward({loss});
      EXPECT_TRUE(near(loss, expected, 1e-12, 0));
      expect_same_gradients(*baseline, *model, 1e-11);
      // Two a block each way, however many projections read one input. A replay needs only the attention's.
      const int64_t expected_calls = group.size() == 1 ? 0 : (checkpointed ? 5 : 4) * kLayers;
      EXPECT_EQ(group.traffic()[Collective::all_reduce].calls, expected_calls);
      EXPECT_TRUE(near(optim::clip_grad_norm_(model->parameters(), 0.1),
                       optim::clip_grad_norm_(baseline->parameters(), 0.1), 1e-11, 0));
    }
  }
}

/// A block that the library does not know: a fused attention and a fused gated MLP, as two branches.
struct UserBlock : nn::Layer<UserBlock>, nn::TensorParallelModule {
  nn::Linear& qkv = add("qkv", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear& out = add("out", nn::Linear(kWidth, kWidth));
  nn::Linear& gate_up = add("gate_up", nn::Linear(kWidth, 2 * 36, {.layout = WeightLayout::in_out}));
  nn::Linear& down = add("down", nn::Linear(36, kWidth));
  nn::TensorParallelPlan plan{
      {.columns = {&qkv}, .row = &out, .fused_projection_count = 3, .kv_head_count = 12, .name = "attention"},
      {.columns = {&gate_up}, .row = &down, .fused_projection_count = 2, .name = "mlp"}};

  Tensor forward(Tensor x) {
    const Tensors heads = chunk(qkv(x), 3, -1);
    x = x + out(nn::attend_heads(heads[0], heads[1], heads[2], kWidth / 12, 0.2, {.causal = true}));
    const Tensors halves = chunk(gate_up(x), 2, -1);
    return x + down(swiglu(halves[0], halves[1]));
  }
  nn::TensorParallelPlan get_tensor_parallel_plan() override { return plan; }
};

TEST(TensorParallel, UserDeclaredPlanMatchesOneProcess) {
  const ProcessGroup group = fresh_group();
  const auto make_block = [] {
    manual_seed(3);
    UserBlock block;
    block.to(dist_device(), DType::f64);
    return block;
  };
  const auto run_backward = [](UserBlock& block) {
    manual_seed(4);
    const Tensor loss = sum(square(block(randn({2, 5, kWidth}, {DType::f64, dist_device()}))));
    loss.backward();
    return loss.detach();
  };
  UserBlock baseline = make_block(), block = make_block();
  EXPECT_EQ(dist::tensor_parallel(block, group), (std::vector<std::string>{"attention", "mlp"}));
  EXPECT_EQ(block.qkv.out_features(), 3 * kWidth / group.size());
  EXPECT_EQ(block.down.in_features(), 36 / group.size());
  EXPECT_TRUE(near(run_backward(block), run_backward(baseline), 1e-12, 0));
  expect_same_gradients(baseline, block, 1e-11);
}

TEST(TensorParallel, InvalidPlanIsRejectedBeforeAnyLayerIsSplit) {
  const ProcessGroup group = fresh_group();
  if (group.size() == 1) GTEST_SKIP();
  UserBlock block;
  const auto split = [&] { dist::tensor_parallel(block, group); };
  block.plan[1].fused_projection_count = 5;
  EXPECT_TRUE(throws(split, "fused_projection_count=5 does not divide the 72 outputs of a layer of mlp"));
  block.plan[1].row = nullptr;
  EXPECT_TRUE(throws(split, "mlp needs one or more column layers and a row layer"));
  block.plan[1] = block.plan[0];
  EXPECT_TRUE(throws(split, "a weight in attention is tied, split"));
  EXPECT_EQ(block.qkv.out_features(), 3 * kWidth);
}

TEST(TensorParallel, SecondDerivativesMatchOneProcess) {
  for (const Family family : kFamilies) {
    const Model baseline = make_model(family);
    penalized_loss(*baseline).backward();
    for (const int features : {0, 1, 2}) {
      const ProcessGroup group = fresh_group();
      const Model model = make_model(family);
      dist::tensor_parallel(*model, group);
      if (features > 0) checkpoint_modules(*model, select_blocks(family));
      const auto partition = features > 1 ? std::make_unique<Partition>(dist::peers_of(group)) : nullptr;
      penalized_loss(*model).backward();
      expect_same_gradients(*baseline, *model, 1e-9);
    }
  }
}

TEST(TensorParallel, AdaptersAreSplitWithTheirLayers) {
  for (const Family family : kFamilies) {
    const auto adapted = [&] {
      Model model = make_model(family);
      nn::add_lora(*model, {"all-linear"}, {.rank = 2, .dropout = 0.3});
      for (const nn::LoraLayer& site : nn::lora_layers(*model))
        site.lora->b.assign(randn(site.lora->b.shape()) * 0.1);
      return model;
    };
    const ProcessGroup group = fresh_group();
    const Model baseline = adapted(), model = adapted();
    dist::tensor_parallel(*model, group);
    checkpoint_modules(*model, select_blocks(family));
    for (const Model* each : {&baseline, &model}) {
      compute_loss(**each).backward();
      nn::merge_lora(**each);
    }
    expect_same_gradients(*baseline, *model, 1e-11);
    EXPECT_TRUE(near(compute_loss(*model), compute_loss(*baseline), 1e-12, 0));
  }
}

TEST(TensorParallel, CombinesWithShardingAtEveryStage) {
  const ProcessGroup all = fresh_group();
  const dist::Mesh mesh = dist::make_mesh(all, all.size() % 2 == 0 ? 2 : all.size());
  const auto loss_on = [](nn::LanguageModel& model, int rank) { return compute_loss(model, {2, 4 + rank}); };
  for (int stage = 0; stage <= 3; ++stage) {
    const Family family = kFamilies.at(stage % 2);
    const Model baseline = make_model(family), model = make_model(family);
    dist::tensor_parallel(*model, mesh.tensor);
    checkpoint_modules(*model, select_blocks(family));
    partition_modules(*model, select_blocks(family), dist::peers_of(mesh.tensor));
    dist::fully_shard(*model, mesh.data, {.stage = stage, .units = select_blocks(family)});
    for (const Model* each : {&baseline, &model})
      (*each)->eval();  // Data-parallel ranks have dropout of their own.
    optim::SGD baseline_optimizer(baseline->parameters(), {.lr = 0.1}),
        optimizer(model->parameters(), {.lr = 0.1});
    for (int step = 0; step < 2; ++step) {
      baseline->zero_grad();
      model->zero_grad();
      for (int rank = 0; rank < mesh.data.size(); ++rank)
        (loss_on(*baseline, rank) / mesh.data.size()).backward();
      loss_on(*model, mesh.data.rank()).backward();
      EXPECT_TRUE(near(optim::clip_grad_norm_(model->parameters(), 0.5),
                       optim::clip_grad_norm_(baseline->parameters(), 0.5), 1e-11, 0));
      expect_same_gradients(*baseline, *model, 1e-11);
      baseline_optimizer.step();
      optimizer.step();
    }
  }
}

TEST(TensorParallel, RanksAgreeBitForBitUnderAutocast) {
  for (const Family family : kFamilies) {
    const ProcessGroup group = fresh_group();
    const Model baseline = make_model(family, DType::f32), model = make_model(family, DType::f32);
    dist::tensor_parallel(*model, group);
    const Autocast autocast(DType::bf16);
    const Tensor loss = compute_loss(*model);
    loss.backward();
    EXPECT_TRUE(near(loss, compute_loss(*baseline), 0.02, 0));
    for (const Parameter& parameter : model->parameters()) {
      if (ParameterShard(parameter).split().peers) continue;
      const std::vector<float> values = parameter.grad().to_vector<float>();
      const auto all =
          group.exchange({reinterpret_cast<const char*>(values.data()), 4 * values.size()}, "gradient");
      EXPECT_TRUE(all.front() == all.back());
    }
  }
}

TEST(TensorParallel, RanksUnderDifferentBudgetsRunTheSameCollectives) {
  if (dist_device().type == DeviceType::cuda)
    GTEST_SKIP() << "a GPU's pages are too large for so small a budget";
  const ProcessGroup group = fresh_group();
  const Model model = make_model(Family::gpt2, DType::f32, 6);
  dist::tensor_parallel(*model, group);
  const auto step = [&] {
    group.reset_traffic();
    compute_loss(*model, {16, 16}).backward();
    return model->parameters().front().take_grad().to(Device{});
  };
  reset_peak_memory(dist_device());
  const Tensor expected = step();
  const int64_t peak = memory_stats(dist_device()).total.peak,
                calls = group.traffic()[Collective::all_reduce].calls;
  model->zero_grad();

  const MemoryBudget budget(group.rank() == 0 ? peak * 9 / 10 : 4 * peak, {.device = dist_device()});
  EXPECT_TRUE(same_bits(step(), expected));
  EXPECT_EQ(group.traffic()[Collective::all_reduce].calls, calls);
  EXPECT_EQ(budget.stats().replayed_ops > 0, group.rank() == 0);
}

TEST(TensorParallel, OneDifferentTokenOrTargetIsAnErrorOnEveryRank) {
  const ProcessGroup group = fresh_group();
  if (group.size() == 1) GTEST_SKIP();
  const bool is_last_rank = group.rank() == group.size() - 1;
  std::vector<int64_t> ids(256, 1);
  const Tensor common = tensor(ids).reshape({8, 32}).to(dist_device());
  ids[100] = is_last_rank ? 2 : 1;
  const Tensor local = tensor(ids).reshape({8, 32}).to(dist_device());
  for (const Family family : kFamilies) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Model model = make_model(family, dtype);
      dist::tensor_parallel(*model, group);
      checkpoint_modules(*model, select_blocks(family));
      EXPECT_TRUE(throws([&] { model->loss(local, common).backward(); }, "different batches: the input of"));
      EXPECT_TRUE(
          throws([&] { model->loss(common, local).backward(); }, "different batches: the output gradient"));
      model->loss(common, common).backward();
      const NoGrad no_grad;
      EXPECT_TRUE(throws([&] { static_cast<void>(model->next_logits(local)); }, "different batches"));
    }
  }
}

TEST(TensorParallel, ADifferentMaskPositionOrContextIsAnErrorOnEveryRank) {
  const ProcessGroup group = fresh_group();
  if (group.size() == 1) GTEST_SKIP();
  manual_seed(1);
  const int64_t head_count = 2 * group.size(), offset = group.rank() == group.size() - 1 ? 1 : 0;
  nn::MultiheadAttention layer(4 * head_count, head_count);
  layer.to(dist_device());
  dist::tensor_parallel(layer, group);
  const Tensor x = randn({2, 6, 4 * head_count}).to(dist_device());
  const Tensor positions = arange(6).to(dist_device());
  const auto rejects = [&](const Tensor& context, const nn::AttendOptions& options, const std::string& role) {
    return throws([&] { static_cast<void>(layer(x, context, options)); }, "different batches: the " + role);
  };
  const Tensor visible = positions < 5 + offset;
  EXPECT_TRUE(rejects(x + offset, {}, "context"));
  EXPECT_TRUE(rejects(x, {.padding_mask = visible.expand({2, 6})}, "padding mask"));
  EXPECT_TRUE(rejects(x, {.padding_mask = offset > 0 ? Tensor() : visible.expand({2, 6})}, "padding mask"));
  EXPECT_TRUE(rejects(x, {.mask = visible}, "mask"));
  EXPECT_TRUE(rejects(x, {.bias = visible.to(DType::f32)}, "bias"));
  EXPECT_TRUE(rejects(x, {.rotary = nn::RotaryEmbedding(4)(positions * (1 + offset))}, "position table"));
  EXPECT_TRUE(rejects(x, {.document_lengths = {2 + offset, 4 - offset, 6}}, "document packing"));
  // A bias for each of the rank's own heads may differ.
  static_cast<void>(layer(x, x + 1, {.bias = visible.to(DType::f32).expand({2, 6, 6})}));
}

TEST(TensorParallel, BatchCheckRunsOncePerPassAndToleratesRounding) {
  const ProcessGroup group = fresh_group();
  if (group.size() == 1) GTEST_SKIP();
  manual_seed(1);
  std::deque<nn::Linear> layers;
  for (int branch = 0; branch < 4; ++branch) {
    nn::Linear &column = layers.emplace_back(kWidth, kWidth), &row = layers.emplace_back(kWidth, kWidth);
    column.to(dist_device());
    row.to(dist_device());
    dist::tensor_parallel({&column}, row, group, fmt::format("branch {}", branch));
  }
  const auto train = [&](Tensor x) {
    for (nn::Linear& layer : layers) x = layer(x);
    sum(square(x)).backward();
  };
  const Tensor input = randn({6, kWidth}).to(dist_device());
  group.reset_traffic();
  const int64_t initial_wait_count = sim::host_waits();
  train(input);
  EXPECT_LE(sim::host_waits() - initial_wait_count, 2);
  EXPECT_EQ(group.traffic()[Collective::exchange].calls, 2);
  train(group.rank() == 0 ? input : input.to(DType::bf16).to(DType::f32));
  EXPECT_TRUE(throws([&] { train(input + group.rank()); }, "ranks 0 and 1 run different batches"));
  EXPECT_TRUE(throws(
      [&] {
        train(input.reshape({group.rank() == 0 ? 2 : 3, -1, kWidth}));
      },
      "differs in shape"));
}

TEST(TensorParallel, SavesTheUnsplitModelAndLoadsIt) {
  const ProcessGroup group = fresh_group();
  const SharedDir directory;
  for (const Family family : kFamilies) {
    const Model baseline = make_model(family), model = make_model(family);
    dist::tensor_parallel(*model, group);
    nn::save_safetensors(directory / "model.safetensors", *model, dist::peers_of(group));
    const nn::StateDict saved = nn::load_safetensors(directory / "model.safetensors");
    for (const auto& [name, value] : baseline->state_dict())
      EXPECT_TRUE(same_bits(saved.at(name), value)) << name;
    for (const Parameter& parameter : model->parameters()) parameter.assign(zeros(parameter.shape()));
    model->load_state_dict(saved);
    EXPECT_TRUE(near(compute_loss(*model), compute_loss(*baseline), 1e-12, 0));
  }
}

TEST(TensorParallel, RejectsIndivisibleLayersAndChangesNothing) {
  const ProcessGroup group = fresh_group();
  if (group.size() == 1) GTEST_SKIP();
  nn::Gpt2 variant({.vocab = 3, .positions = 4, .width = 60, .layers = 1, .heads = 5});
  EXPECT_TRUE(
      throws([&] { dist::tensor_parallel(variant, group); }, "the 5 key/value heads of transformer.h.0.attn"));
  nn::Linear up(2, 12), down(12, 2), narrow(5, 2);
  EXPECT_TRUE(throws([&] { dist::tensor_parallel(up, group); }, "no module of Linear declares a plan"));
  EXPECT_TRUE(throws([&] { dist::tensor_parallel({&up}, narrow, group, "mlp"); }, "the 5 features of mlp"));
  manual_seed(group.rank());
  EXPECT_TRUE(throws([&] { dist::tensor_parallel({&up}, down, group, "mlp"); }, "the same seed"));
  EXPECT_EQ(up.out_features(), 12);
  manual_seed(0);
  dist::tensor_parallel({&up}, down, group, "mlp");
  EXPECT_EQ(down.in_features(), 12 / group.size());
  EXPECT_TRUE(throws([&] { dist::tensor_parallel({&up}, down, group, "mlp"); }, "already"));
  EXPECT_TRUE(throws([&] { dist::make_mesh(group, 5); }, "a multiple of 5 processes"));
}

TEST(PartitionCase, EachRankRetainsItsPartitionRoundedUp) {
  const ProcessGroup group = fresh_group();
  const int64_t ranks = group.size();
  for (const Shape& shape : {Shape{2}, Shape{5}, Shape{7, 1}, Shape{3, 11, 13}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      manual_seed(1);
      const Parameter weight(randn(shape, {dtype, dist_device()}));
      const auto run = [&](bool partitioned) {
        const int64_t before = activation_bytes();
        const auto partition = partitioned ? std::make_unique<Partition>(dist::peers_of(group)) : nullptr;
        const Tensor loss =
            checkpoint([](const Tensor& x) { return sum(sin(x.transpose(0, -1))); }, weight.read() * 2);
        const int64_t retained = (activation_bytes() - before) / size_of(dtype) - 1;
        EXPECT_EQ(retained, partitioned ? (shape.product() + ranks - 1) / ranks : shape.product());
        loss.backward({}, {.retain_graph = true});
        loss.backward();
        return weight.take_grad();
      };
      EXPECT_TRUE(same_bits(run(true), run(false)));
    }
  }
}

TEST(PartitionCase, DifferentActivationsAreAnErrorOnEveryRank) {
  const ProcessGroup group = fresh_group();
  if (group.size() == 1) GTEST_SKIP();
  const std::vector<float> common_values{1e30F, 1, 2, 3, 0, 5};
  const std::vector<std::vector<float>> variants{{1e30F, 1, 2, 3, 0, std::nextafter(5.F, 6.F)},
                                                 {1e30F, 2, 1, 3, 0, 5},
                                                 {1e30F, 1, 2, 3, -0.F, 5},
                                                 {1e30F, 1, 2, 3, 0, 5, 6}};
  for (const std::vector<float>& variant : variants) {
    const Parameter weight(
        tensor(group.rank() == group.size() - 1 ? variant : common_values).to(dist_device()));
    const Partition partition(dist::peers_of(group));
    const Tensor loss = checkpoint([](const Tensor& x) { return sum(sin(x)); }, weight.read() * 2);
    EXPECT_TRUE(throws([&] { loss.backward(); },
                       fmt::format("and rank {} has f32 [{}]", group.size() - 1, variant.size())));
    EXPECT_FALSE(weight.has_grad());
  }
  EXPECT_EQ(group.traffic()[Collective::all_gather].calls, 0);
}

TEST(PartitionCase, WorksAloneAndWithOffloadInEitherNesting) {
  const ProcessGroup group = fresh_group();
  const TempDir directory;
  const auto store = OffloadStore::open({.directory = directory.path()});
  const Shape batch{2, 6};
  const int64_t boundaries = kLayers * batch.product() * kWidth * 4;

  const Model model = make_model(Family::gpt2, DType::f32);
  dist::tensor_parallel(*model, group);
  checkpoint_modules(*model, select_blocks(Family::gpt2));
  BoundaryArena arena;
  struct Outcome {
    Tensor gradient;
    int64_t resident, stored;
  };
  // The letters are the scopes, from the outside in.
  const auto run = [&](std::string_view scope_codes) {
    const int64_t before = activation_bytes(), written = store->stats().written.bytes;
    std::vector<std::unique_ptr<Scope>> scopes;
    for (const char code : scope_codes) {
      if (code == 'p') scopes.push_back(std::make_unique<Partition>(dist::peers_of(group)));
      if (code == 'o') scopes.push_back(open_offload(store, {.what = OffloadWhat::boundaries, .min_bytes = 0}));
      if (code == 'a') scopes.push_back(arena.open());
    }
    const Tensor loss = compute_loss(*model, batch);
    while (!scopes.empty()) scopes.pop_back();
    store->drain();
    const int64_t resident = activation_bytes() - before, stored = store->stats().written.bytes - written;
    loss.backward();
    return Outcome{model->parameters().front().take_grad(), resident, stored};
  };

  const Outcome unpartitioned = run("");
  const int64_t slices = boundaries / group.size();
  for (const std::string_view scope_codes : {"p", "ap", "pa", "o", "po", "op"}) {
    const Outcome outcome = run(scope_codes);
    const bool offloads = scope_codes.find('o') != std::string_view::npos;
    EXPECT_TRUE(same_bits(outcome.gradient, unpartitioned.gradient)) << scope_codes;
    EXPECT_EQ(unpartitioned.resident - outcome.resident, offloads ? boundaries : boundaries - slices)
        << scope_codes;
    EXPECT_EQ(outcome.stored, !offloads ? 0 : scope_codes == "o" ? boundaries : slices) << scope_codes;
  }
}

TEST(Partition, SkipsTensorsThatDifferInsideATensorParallelBlock) {
  for (const Family family : kFamilies) {
    const Model baseline = make_model(family);
    compute_loss(*baseline).backward();
    for (const bool nested : {false, true}) {
      const ProcessGroup group = fresh_group();
      const Model model = make_model(family);
      dist::tensor_parallel(*model, group);
      checkpoint_modules(*model, select_blocks(family), keep_attention());
      partition_modules(*model, select_blocks(family), dist::peers_of(group));
      (nested ? checkpoint([&] { return compute_loss(*model); }) : compute_loss(*model)).backward();
      expect_same_gradients(*baseline, *model, 1e-11);
      if (!nested && group.size() > 1) {
        EXPECT_GE(group.traffic()[Collective::all_gather].calls, kLayers);
      }
    }
  }
}

}  // namespace
}  // namespace cairn::test
