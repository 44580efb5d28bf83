#include "cairn/checkpoint/arena.h"
#include "tests/checkpoint/oracle.h"

namespace cairn::test {
namespace {

using Names = std::vector<std::string>;

/// The products that one step replays. A complete `Block` replays one: `up`.
int64_t replayed_products(Stack& model) {
  const Profiler profiler;
  sum(model(randn({4, 8}))).backward();
  return profiler.stats(Phase::replay, "matmul").calls;
}

TEST(Selection, ByTypeNameAndPredicate) {
  const auto is_odd = [](const std::string& name, const nn::Module&) {
    return name.ends_with('1') || name.ends_with('3');
  };
  Stack model(4, 8);
  const std::string baseline = model.summary();
  EXPECT_EQ(checkpoint_modules(model, {.where = is_odd}), (Names{"blocks.1", "blocks.3"}));
  EXPECT_EQ(replayed_products(model), 2);
  EXPECT_EQ(checkpoint_modules(model, {.names = {"*.0"}}), Names{"blocks.0"});
  EXPECT_EQ(replayed_products(model), 3);
  EXPECT_NE(model.summary().find("0-1: Block, 280 parameters [checkpoint]"), std::string::npos) << model;

  clear_checkpoints(model);
  EXPECT_EQ(replayed_products(model), 0);
  EXPECT_EQ(model.summary(), baseline);
  EXPECT_EQ(checkpoint_modules<Block>(model, {.names = {"blocks.[0-2]*"}, .where = is_odd}), Names{"blocks.1"});
  EXPECT_EQ(checkpoint_modules<Block>(model, {.exclude = {"blocks.1"}}),
            (Names{"blocks.0", "blocks.2", "blocks.3"}));
  EXPECT_EQ(replayed_products(model), 3);
}

TEST(Selection, SegmentsKeepOneBoundaryEach) {
  constexpr int64_t kBoundary = int64_t{64} * 8 * 4;
  for (const int64_t segments : {1, 2, 3, 7}) {
    expect_baseline([&](Trial& trial) {
      Stack model(7, 8, 0.2);
      trial.regions<Block>(model, {.segments = segments});
      const int64_t before = live_activations();
      const Tensor first = sum(model(randn({64, 8})));
      if (trial.checkpointed) {
        EXPECT_EQ((live_activations() - before) / kBoundary, segments);
      }
      trial.finish(first + sum(model.blocks[2](model(randn({64, 8})))), model);
      EXPECT_TRUE(throws([&] { model(randn({64, 9})); }, "9"));
    });
  }
  Stack model(6, 8);
  checkpoint_modules<Block>(model, {.segments = 2});
  EXPECT_EQ(replayed_products(model), 10);  // Each once, but for the last `down` of each segment.
  EXPECT_TRUE(
      throws([&] { checkpoint_modules<Block>(model, {.segments = 7}); }, "6 modules cannot be cut into 7"));
}

TEST(BoundaryArena, StoresAllBoundariesInOneBlockFromTheSecondPass) {
  expect_baseline([&](Trial& trial) {
    Stack model(5, 8, 0.2);
    trial.regions<Block>(model);
    BoundaryArena arena;
    int64_t last_rows = 0;
    for (const int64_t rows : {64, 64, 32, 96}) {
      const int64_t before = live_activations();
      const std::unique_ptr<Scope> scope = arena.open();
      const Tensor loss = sum(model(randn({rows, 8})));
      // The block has the size of the last pass, and is there whether it is full or not.
      if (trial.checkpointed && rows <= last_rows) {
        EXPECT_EQ(live_activations() - before, 5 * last_rows * 8 * 4 + 4);
      }
      loss.backward();
      EXPECT_EQ(live_activations() - before, 4);
      trial.note(model);
      last_rows = rows;
    }
  });
}

TEST(Selection, OnlyTheEmptyPatternMatchesTheModel) {
  nn::Sequential model(Block(8), Block(8));
  EXPECT_EQ(checkpoint_modules(model, {.names = {"*"}}), (Names{"0", "1"}));
  EXPECT_EQ(checkpoint_modules(model, {.names = {""}}), Names{""});
}

TEST(Selection, NameThatStartsLikeAnotherIsNotInsideIt) {
  Stack model(11, 8);
  EXPECT_EQ(checkpoint_modules<Block>(model, {.names = {"*.1*"}}), (Names{"blocks.1", "blocks.10"}));
  EXPECT_EQ(checkpoint_modules<Block>(model, {.names = {"*.1*"}, .exclude = {"blocks.1"}}), Names{"blocks.10"});
}

TEST(Selection, NestedMatchesAreCheckpointedOnce) {
  const std::vector<std::function<void(Stack&)>> selections{
      [](Stack& model) { EXPECT_EQ(checkpoint_modules<nn::Module>(model), Names{""}); },
      [](Stack& model) {
        checkpoint_modules<Block>(model);
        checkpoint_modules<Stack>(model);
        checkpoint_modules<Stack>(model);
      },
      [](Stack& model) {
        checkpoint_modules<Stack>(model);
        checkpoint_modules<Block>(model.blocks[1]);
      },
  };
  for (const auto& select : selections) {
    Stack model(3, 8);
    select(model);
    EXPECT_EQ(replayed_products(model), 5);  // All but the last `down`. Two levels would take 7.
  }
}

TEST(Selection, ExcludedChildOfAChosenModuleKeepsItsActivationsAndIsNotReplayed) {
  constexpr int64_t kUnit = 4 * 8 * 4;
  for (const bool later : {false, true}) {
    expect_baseline([&](Trial& trial) {
      Stack model(3, 8, 0.1);
      if (later) trial.regions<Stack>(model);
      trial.regions<nn::Module>(model, {.names = {later ? "blocks.0" : ""}, .exclude = {"blocks.1"}});
      const Profiler profiler;
      const Tensor loss = sum(model(randn({4, 8})));
      // The model's input, all five units of the middle block, and its output.
      EXPECT_EQ(live_activations(), (trial.checkpointed ? 1 + 5 + 1 : 3 * 5) * kUnit + 4);
      trial.finish(loss, model);
      EXPECT_EQ(profiler.stats(Phase::replay, "matmul").calls, trial.checkpointed ? 2 : 0);
    });
  }
}

TEST(Selection, ExcludingAListExcludesItsEntries) {
  Stack model(3, 8);
  EXPECT_EQ(checkpoint_modules<Stack>(model, {.exclude = {"blocks"}}), Names{""});
  EXPECT_EQ(replayed_products(model), 0);
  checkpoint_modules(model, {.names = {"blocks.2"}});
  EXPECT_EQ(replayed_products(model), 1);
}

TEST(Selection, ErrorsNameTheCauseAndChangeNothing) {
  Stack model(2, 8);
  const auto rejects = [&](const ModuleSelection& selection, std::string_view text) {
    return throws([&] { checkpoint_modules(model, selection); }, text);
  };
  EXPECT_TRUE(rejects({}, "choose the modules by a type, names or a predicate"));
  EXPECT_TRUE(rejects({.names = {"blocks.0", "block.1"}}, "\"block.1\" matches no module"));
  EXPECT_TRUE(rejects({.names = {"blocks.0"}, .exclude = {"*.mlp"}}, "\"*.mlp\" matches no module"));
  EXPECT_TRUE(rejects({.names = {"blocks"}}, "\"blocks\" (ModuleList<Block>) cannot be called"));
  EXPECT_TRUE(rejects({.names = {"blocks.0"}, .exclude = {"blocks"}}, "is excluded"));
  EXPECT_TRUE(throws([&] { checkpoint_modules<nn::ModuleList<Block>>(model); }, "cannot be called"));
  EXPECT_TRUE(throws([&] { checkpoint_modules<nn::Embedding>(model); }, "\"blocks.0.up\" (Linear)"));
  EXPECT_EQ(replayed_products(model), 0);
}

}  // namespace
}  // namespace cairn::test
