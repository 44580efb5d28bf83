// Hugging Face directories and PEFT adapters, under sharding.
#include "cairn/extras/hub/pretrained.h"

#include <set>

#include "cairn/autograd/ops.h"
#include "cairn/dist/communicator.h"
#include "cairn/dist/tensor_parallel.h"
#include "cairn/extras/hub/peft.h"
#include "cairn/nn/state_file.h"
#include "cairn/optim/adam.h"
#include "tests/dist/sharded_job.h"

namespace cairn::test {
namespace {

TEST(ShardedPretrainedCase, LoadsByShardTrainsLikePeftAndSaves) {
  const std::filesystem::path directory = fixture("hub/qwen2");
  for_configs(streaming_configs(), [&](Job& job) {
    const nn::StateDict expected = nn::load_safetensors(directory / "expected.safetensors", trial_device);
    const Tensor& tokens = expected.at("tokens");
    const nn::Pretrained pretrained(directory);
    const std::unique_ptr<nn::LanguageModel> model = pretrained.build();
    nn::load_lora(*model, directory / "adapter");
    job.prepare_model(*model, {.units = ModuleSelection{}.among<nn::LlamaBlock>()});
    job.regions<nn::LlamaBlock>(*model);
    pretrained.load_into(*model);

    optim::AdamW optimizer(model->parameters(), {.lr = 0.01});
    for (int step = 0; step < 3; ++step) {
      const Tensor loss = model->loss(tokens.slice(1, 0, -1), tokens.slice(1, 1));
      EXPECT_NEAR(loss.item(), expected.at("losses")[step].item(), 1e-4);
      loss.backward();
      optimizer.step();
      optimizer.zero_grad();
    }

    const SharedDir dir;
    const std::shared_ptr<const Communicator> peers = dist::peers_of(job.group);
    const NoGrad no_grad;
    const Tensor logits = (*model)(tokens);
    nn::save_lora(*model, dir / "adapter", {.peers = peers.get()});
    nn::merge_lora(*model);
    nn::save_pretrained(*model, dir / "merged", {.max_file_bytes = 9000, .peers = peers.get()});
    const auto base = nn::load_pretrained(directory, {.device = trial_device});
    nn::load_lora(*base, dir / "adapter");
    EXPECT_TRUE(near((*base)(tokens), logits, 1e-5, 1e-5));
    EXPECT_TRUE(
        near((*nn::load_pretrained(dir / "merged", {.device = trial_device}))(tokens), logits, 1e-4, 1e-4));
    nn::unmerge_lora(*model);
    EXPECT_TRUE(same_bits((*model)(tokens), logits));
  });
}

TEST(ShardedPretrained, ConvertedShardsAndPartitionsAreReadInPlaceAndMerged) {
  const dist::ProcessGroup all = fresh_group();
  const std::shared_ptr<const Communicator> communicator = dist::peers_of(all);
  const TempDir local;
  const SharedDir shared;
  const auto add_adapter = [](nn::Module& model) {
    manual_seed(2);
    nn::add_lora(model, {"all-linear"}, {.rank = 1});  // One product per element, so no sum is reordered.
    for (const nn::LoraLayer& site : nn::lora_layers(model)) site.lora->b.assign(randn(site.lora->b.shape()));
  };
  manual_seed(1);
  nn::Gpt2 baseline({.vocab = 5, .positions = 4, .width = 24, .layers = 1, .heads = 12});
  nn::save_pretrained(baseline, local / "base");
  baseline.to(DType::bf16);
  add_adapter(baseline);
  nn::merge_lora(baseline);
  nn::save_pretrained(baseline, local / "merged");
  const std::string expected = nn::Pretrained(local / "merged").compute_checksum();

  const nn::Pretrained pretrained(local / "base");
  for (const int tensor_rank_count : std::set{1, all.size() % 2 == 0 ? 2 : 1, all.size()}) {
    const dist::Mesh mesh = dist::make_mesh(all, tensor_rank_count);
    const auto model = pretrained.build({.dtype = DType::bf16, .device = dist_device()});
    add_adapter(*model);
    dist::tensor_parallel(*model, mesh.tensor);
    dist::fully_shard(*model, mesh.data, {.units = pretrained.config().blocks});
    pretrained.load_into(*model);
    EXPECT_TRUE(ParameterShard(model->head().weight).get_value().get_resident_storages().empty());
    nn::save_pretrained(*model, shared.path(), {.peers = communicator.get(), .merge_adapters = true});
    EXPECT_EQ(nn::Pretrained(shared.path()).compute_checksum(communicator.get()), expected)
        << tensor_rank_count;
  }
}

TEST(ShardedPretrained, RanksGenerateSequencesOfDifferentLengths) {
  for_configs(all_configs(), [&](Job& job) {
    const auto model = nn::load_pretrained(fixture("hub/qwen2"), {.device = trial_device});
    const int64_t rank = job.group.rank();
    const std::vector<int64_t> prompt(2 + rank, 1 + rank);
    const nn::GenerateOptions options{.max_new_tokens = 3 * rank};
    const std::vector<int64_t> expected = nn::generate(*model, prompt, options).tokens;
    job.prepare_model(*model, {.units = ModuleSelection{}.among<nn::LlamaBlock>()});
    EXPECT_EQ(nn::generate(*model, prompt, options).tokens, expected);
  });
}

}  // namespace
}  // namespace cairn::test
