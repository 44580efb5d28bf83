#include "cairn/autograd/ops.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/optim/sgd.h"
#include "cairn/tensor/offload_store.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

TEST(OffloadedSave, StateIsSavedAndLoadedTileByTile) {
  const int64_t tile_rows = RowTiling({1 << 20, 1024}, {}).get_row_count(0), tile_bytes = tile_rows * 1024 * 4;
  const TempDir directory;
  const Tensor gradient = randn({2 * tile_rows + 128, 1}) * randn({1024});
  const Parameter parameter(zeros(gradient.shape(), {DType::bf16}));
  parameter.set_grad(gradient);
  optim::SGD optimizer({parameter}, {.momentum = 0.9});
  optimizer.offload(OffloadStore::open({.directory = directory / "store"}));
  optimizer.step();
  optim::TrainingState state;
  state.add("weight", parameter).add("optimizer", optimizer);

  reset_peak_memory();
  state.save(directory / "save");
  EXPECT_EQ(memory_stats()[MemoryCategory::optimizer].peak, tile_bytes);
  optimizer.reset_state(parameter);
  state.load(directory / "save");
  EXPECT_LE(memory_stats()[MemoryCategory::optimizer].peak, 2 * tile_bytes);  // One is being written.
  EXPECT_EQ(memory_stats()[MemoryCategory::optimizer].live, 0);
  EXPECT_TRUE(same_bits(Tensor(optimizer.buffer(parameter, 0)), parameter.grad().to(DType::f32)));
}

}  // namespace
}  // namespace cairn::test
