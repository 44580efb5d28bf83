// Pretrained weights that are read in place, and merging and saving them under a budget.
#include <fcntl.h>

#include <future>

#include "cairn/autograd/ops.h"
#include "cairn/checkpoint/budget.h"
#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/nn/lora.h"
#include "cairn/nn/state_file.h"
#include "cairn/optim/sgd.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/hash.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;

int64_t get_live_bytes() { return memory_stats().total.live; }

class ReadInPlace : public testing::Test {
 protected:
  ReadInPlace() { fs::copy(fixture("hub/gpt2"), directory.path()); }

  /// Reads every weight.
  static void expect_original_weights(const nn::Module& model) {
    const nn::StateDict expected = nn::load_safetensors(fixture("hub/gpt2/model.safetensors"));
    for (const auto& [name, parameter] : model.named_parameters())
      EXPECT_TRUE(same_bits(parameter.value(), expected.at(name.substr(name.find('.') + 1)))) << name;
  }

  const TempDir directory;
  const fs::path path = directory / "model.safetensors";
};

TEST_F(ReadInPlace, AWeightTakesNoMemoryUntilItIsUsed) {
  const int64_t initial_bytes = get_live_bytes();
  const auto model = nn::load_pretrained(directory.path());
  EXPECT_EQ(get_live_bytes(), initial_bytes);
  const Tensor head = model->head().weight.value();
  EXPECT_EQ(get_live_bytes() - initial_bytes, head.array().nbytes());
}

TEST_F(ReadInPlace, UpdatingWeightsNeverWritesTheFile) {
  const std::string original = read_file(path, 1 << 20);
  const auto model = nn::load_pretrained(directory.path());
  nn::add_lora(*model, {"all-linear"});
  for (const nn::LoraLayer& site : nn::lora_layers(*model)) site.lora->b.assign(ones(site.lora->b.shape()));
  nn::merge_lora(*model);
  const Parameter head = model->head().weight;
  ParameterShard(head).get_value().pin_writable().data<float>()[0] = 42;
  EXPECT_EQ(head.value()[0][0].item(), 42);
  EXPECT_EQ(read_file(path, 1 << 20), original);
}

TEST_F(ReadInPlace, ReplacingOrDeletingTheFileByNameIsSafe) {
  const auto replaced = nn::load_pretrained(directory.path()), deleted = nn::load_pretrained(directory.path());
  nn::save_pretrained(*nn::load_pretrained(fixture("hub/llama")), directory.path());
  expect_original_weights(*replaced);
  fs::remove_all(directory.path());
  expect_original_weights(*deleted);
}

TEST_F(ReadInPlace, AModelCanBeSavedOverItsOwnFiles) {
  nn::save_pretrained(*nn::load_pretrained(directory.path()), directory.path());
  expect_original_weights(*nn::load_pretrained(directory.path()));
}

TEST_F(ReadInPlace, ModifyingTheFileInPlaceIsAnError) {
  const std::string original = read_file(path, 1 << 20),
                    message = path.string() + ": the file was modified in place";
  for (const int flags : {O_WRONLY, O_WRONLY | O_TRUNC, O_WRONLY | O_APPEND}) {
    write_file(path, original);
    const nn::Pretrained pretrained(directory.path());
    const auto model = pretrained.build();
    pretrained.load_into(*model);
    File(path, flags).write("x");
    for (int attempt = 0; attempt < 2; ++attempt)
      EXPECT_TRUE(throws([&] { model->head().weight.value(); }, message));
    EXPECT_TRUE(throws([&] { pretrained.compute_checksum(); }, message));
  }
}

TEST_F(ReadInPlace, ChecksumRunsOnAnotherThreadWithoutTensorMemory) {
  const nn::Pretrained pretrained(directory.path());
  const std::string expected = pretrained.compute_checksum();
  reset_peak_memory();
  EXPECT_EQ(std::async(std::launch::async, [&] { return pretrained.compute_checksum(); }).get(), expected);
  EXPECT_EQ(memory_stats().total.peak, get_live_bytes());
}

TEST_F(ReadInPlace, ConversionIsBitEqualToTensorTo) {
  constexpr int64_t kCount = 70001, kFirst = 3;  // Several chunks, and a partial vector.
  constexpr std::array kDTypes{DType::f16, DType::bf16, DType::f32, DType::f64};
  manual_seed(1);
  // Magnitudes from below f16's subnormals to above its maximum.
  const Tensor values = randn({kCount}, {DType::f64}) * exp(randn({kCount}, {DType::f64}) * 8);
  for (const DType stored_dtype : kDTypes) {
    const Tensor stored = values.to(stored_dtype);
    write_safetensors(path, {{"values", stored.array()}});
    const SafetensorsReader reader(path);
    for (const DType dtype : kDTypes) {
      const Array first = Array::empty({kCount - kFirst}, dtype),
                  second = Array::empty({kCount - kFirst}, dtype);
      const auto read = [&](std::byte* to) {
        reader.read_elements("values", kFirst, kCount - kFirst, to, dtype);
      };
      read(first.bytes());
      std::async(std::launch::async, read, second.bytes()).get();
      for (const Array& actual : {first, second})
        EXPECT_TRUE(same_bits(Tensor(actual), stored.to(dtype).slice(0, kFirst))) << to_string(stored_dtype);
    }
  }
}

/// A model whose embedding and head have four tiles and 32 MiB each, with an adapter on its head too.
class LargeModel : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    manual_seed(1);
    nn::Llama model({.vocab = 32768, .width = 512, .hidden = 64, .layers = 1, .heads = 4});
    model.to(DType::bf16);
    nn::save_pretrained(model, base_directory.emplace().path());
  }
  static void TearDownTestSuite() { base_directory.reset(); }

  static std::unique_ptr<nn::LanguageModel> load_adapted_model() {
    auto model = nn::load_pretrained(base_directory->path(), {.dtype = DType::bf16});
    manual_seed(2);
    nn::add_lora(*model, {"lm_head", "q_proj"}, {.rank = 2});
    for (const nn::LoraLayer& site : nn::lora_layers(*model)) site.lora->b.assign(randn(site.lora->b.shape()));
    return model;
  }
  std::string compute_checksum(std::string_view name) const {
    return nn::Pretrained(output / name).compute_checksum();
  }

  static inline std::optional<TempDir> base_directory;
  const TempDir output;
};

TEST_F(LargeModel, MergingUnderABudgetGivesTheSameBits) {
  {
    const auto model = load_adapted_model();
    const nn::Lora& lora = *nn::lora_layers(*model).back().lora;
    const Tensor expected =
        model->head().weight.value().to(DType::f32) + matmul(lora.b.value(), lora.a.value()) * 4;
    nn::merge_lora(*model);
    EXPECT_TRUE(near(model->head().weight.value().to(DType::f32), expected, 1.0 / 256, 1e-6));
    nn::save_pretrained(*model, output / "unconstrained");
  }
  {
    const MemoryBudget budget("48MiB");  // Without a store, nothing can be spilled.
    nn::save_pretrained(*load_adapted_model(), output / "streamed", {.merge_adapters = true});
  }
  EXPECT_EQ(compute_checksum("streamed"), compute_checksum("unconstrained"));

  const MemoryBudget budget("48MiB", {.offload = OffloadStore::open({.directory = output / "spill"})});
  const auto model = load_adapted_model();
  nn::merge_lora(*model);
  nn::save_pretrained(*model, output / "spilled");
  EXPECT_EQ(compute_checksum("spilled"), compute_checksum("unconstrained"));
  nn::activate_lora(*model, {});
  EXPECT_TRUE(ParameterShard(model->head().weight).get_value().get_reader());  // Unmerging copies nothing.
}

TEST_F(LargeModel, TrainingStateIsSavedAndLoadedUnderABudgetBelowOneMatrix) {
  const MemoryBudget budget("24MiB", {.offload = OffloadStore::open({.directory = output / "spill"})});
  const auto model = nn::load_pretrained(base_directory->path(), {.dtype = DType::bf16});
  optim::TrainingState().add("model", *model).save(output / "save");
  EXPECT_EQ(budget.stats().written_bytes, CategoryBytes{});

  const nn::Pretrained pretrained(base_directory->path());
  const auto restored = pretrained.build({.dtype = DType::bf16});
  optim::TrainingState().add("model", *restored).load(output / "save");
  fs::remove_all(output / "save");
  nn::save_pretrained(*restored, output / "export");
  EXPECT_EQ(compute_checksum("export"), pretrained.compute_checksum());
}

TEST(LargeState, OptimizerBuffersAreSavedAndLoadedTileByTile) {
  const TempDir directory;
  const Parameter weight(zeros({3 << 12, 1 << 10}));  // Three tiles of 16 MiB.
  optim::SGD optimizer({weight}, {.lr = 1, .momentum = 0.9});
  optim::TrainingState state;
  state.add("weight", weight).add("optimizer", optimizer);
  weight.set_grad(arange(3 << 12).to(DType::f32).unsqueeze(1).expand(weight.shape()));
  optimizer.step();
  optimizer.zero_grad();
  const uint64_t expected = hash_array(optimizer.buffer(weight, 0));
  state.save(directory / "first");
  optimizer.reset_state(weight, 0);
  ParameterShard(weight).assign_value(EvictableArray::make_zeros({weight.shape()}));
  {
    const MemoryBudget budget("40MiB", {.offload = OffloadStore::open({.directory = directory / "spill"})});
    state.load(directory / "first");
    state.save(directory / "second");
  }
  optimizer.reset_state(weight, 0);
  state.load(directory / "second");
  EXPECT_EQ(hash_array(optimizer.buffer(weight, 0)), expected);
  EXPECT_EQ(weight.value()[-1][-1].item(), 1 - (3 << 12));
}

}  // namespace
}  // namespace cairn::test
