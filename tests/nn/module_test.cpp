#include "cairn/autograd/ops.h"
#include "cairn/nn/activations.h"
#include "cairn/nn/containers.h"
#include "cairn/nn/linear.h"
#include "cairn/tensor/memory.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using Names = std::vector<std::string>;

Names get_names(const auto& entries) {
  Names names;
  for (const auto& entry : entries) names.push_back(entry.first);
  return names;
}

struct Net : nn::Layer<Net> {
  Parameter& gain = add_parameter("gain", ones({}));
  nn::Embedding& table = add("table", nn::Embedding(5, 3));
  nn::ModuleList<nn::Linear>& layers = add("layers", nn::ModuleList<nn::Linear>(2, 3, 3));
  nn::Linear& head = add("head", nn::Linear(table.weight));
  Tensor& calls = add_buffer("calls", zeros({}, {DType::i64}));
  Tensor& shift = add_buffer("shift", randn({3}));
  Tensor& scratch = add_buffer("scratch", ones({2}), false);

  Tensor forward(const Tensor& tokens) {
    calls += 1;
    Tensor x = table(tokens) + shift;
    for (nn::Linear& layer : layers) x = layer(x);
    return head(x) * gain;
  }
};

TEST(Module, NamesFollowRegistrationAndATiedParameterAppearsOnce) {
  Net net;
  EXPECT_EQ(get_names(net.named_parameters()), (Names{"gain", "table.weight", "layers.0.weight",
                                                      "layers.0.bias", "layers.1.weight", "layers.1.bias"}));
  EXPECT_EQ(get_names(net.named_buffers()), (Names{"calls", "shift", "scratch"}));
  EXPECT_EQ(get_names(net.named_modules()), (Names{"", "table", "layers", "layers.0", "layers.1", "head"}));
  EXPECT_EQ(get_names(net.named_children()), (Names{"table", "layers", "head"}));
  EXPECT_EQ(get_names(net.state_dict()),
            (Names{"calls", "gain", "head.weight", "layers.0.bias", "layers.0.weight", "layers.1.bias",
                   "layers.1.weight", "shift", "table.weight"}));
  net.layers[1].weight = net.layers[0].weight;
  EXPECT_EQ(net.parameters().size(), 5U);
}

TEST(Module, BadNamesAreRejected) {
  struct Two : nn::Module {
    explicit Two(const std::string& name) {
      add_parameter("a", {});
      add(name, nn::ReLU());
    }
  };
  EXPECT_TRUE(throws([] { Two("a").training(); }, "Two: the name \"a\" is taken"));
  EXPECT_TRUE(throws([] { Two("a.b").training(); }, "must not be empty or contain a dot"));
  EXPECT_TRUE(throws([] { Two("").training(); }, "must not be empty or contain a dot"));
}

TEST(Module, StillWorksAfterAMove) {
  auto original = std::make_unique<Net>();
  const Tensor expected = (*original)(arange(5));
  Net moved = std::move(*original);
  original.reset();
  EXPECT_TRUE(same_bits(moved(arange(5)), expected));
  EXPECT_EQ(moved.calls.item(), 2);
}

TEST(Module, ModesFreezingAndZeroGradCoverTheTree) {
  Net net;
  net.eval();
  EXPECT_FALSE(net.layers[-1].training());
  net.train();
  EXPECT_TRUE(net.layers[-1].training());
  net.layers.requires_grad_(false);
  sum(net(arange(5))).backward();
  for (const auto& [name, parameter] : net.named_parameters()) {
    EXPECT_EQ(parameter.grad().defined(), !name.starts_with("layers")) << name;
  }
  net.zero_grad();
  EXPECT_FALSE(net.head.weight.grad().defined());
}

TEST(Module, ToConvertsFloatingStateAndKeepsTiesAndHandles) {
  const int64_t before = memory_stats()[MemoryCategory::parameters].live;
  Net net;
  const Parameter handle = net.table.weight;
  const Tensor expected = handle.value().to(DType::bf16).contiguous();
  net.to(DType::bf16);
  EXPECT_TRUE(same_bits(handle, expected));
  EXPECT_EQ(net.head.weight.id(), handle.id());
  EXPECT_EQ(net.calls.dtype(), DType::i64);
  EXPECT_EQ(memory_stats()[MemoryCategory::parameters].live - before, (40 + 3 + 2) * 2 + 8);
  net.to(Device{}, DType::f64);
  EXPECT_EQ(net(arange(5)).dtype(), DType::f64);
  EXPECT_TRUE(throws([&] { net.to(DType::i32); }, "must be floating, not i32"));
}

TEST(StateDict, IsASnapshotThatLoadsIntoAnotherDtype) {
  Net source, target;
  const Tensor expected = source(arange(5));
  const int64_t allocations = memory_stats().allocations;
  nn::StateDict state = source.state_dict();
  EXPECT_EQ(memory_stats().allocations, allocations);
  *ParameterShard(source.gain).get_value().pin_writable().data<float>() = 7;
  source.calls += 5;

  state.erase("table.weight");  // Its other name is enough.
  target.to(DType::f64);
  target.load_state_dict(state);
  EXPECT_EQ(target.calls.item(), 1);
  EXPECT_EQ(target.shift.dtype(), DType::f64);
  EXPECT_TRUE(near(target(arange(5)), expected, 1e-5, 1e-6));
}

TEST(StateDict, BadStateIsRejectedAndChangesNothing) {
  Net net;
  const nn::StateDict before = net.state_dict();
  const auto rejects = [&](const std::string& name, const std::optional<Tensor>& value, std::string_view text) {
    nn::StateDict state = Net().state_dict();
    state.erase(name);
    if (value) state[name] = *value;
    return throws([&] { net.load_state_dict(state); }, text);
  };
  EXPECT_TRUE(rejects("shift", std::nullopt, "missing: shift; unexpected: none"));
  EXPECT_TRUE(rejects("scratch", ones({2}), "missing: none; unexpected: scratch"));
  EXPECT_TRUE(rejects("layers.1.bias", ones({4}), "layers.1.bias has shape [4], but the module needs [3]"));
  EXPECT_TRUE(rejects("shift", arange(3), "shift is i64, but the module needs f32"));
  EXPECT_TRUE(rejects("gain", Tensor(), "the value of gain is an undefined tensor"));
  EXPECT_TRUE(rejects("head.weight", ones({5, 3}), "table.weight and head.weight are tied in the module"));
  for (const auto& [name, value] : net.state_dict()) EXPECT_TRUE(same_bits(value, before.at(name))) << name;
}

TEST(StateDict, LooseLoadingReportsTheDifferences) {
  nn::Linear layer(2, 1);
  const nn::LoadResult result =
      layer.load_state_dict({{"bias", ones({1})}, {"other", ones({1})}}, {.strict = false});
  EXPECT_EQ(result.missing, Names{"weight"});
  EXPECT_EQ(result.unexpected, Names{"other"});
  EXPECT_TRUE(same_bits(layer.bias, ones({1})));
}

TEST(Module, SummaryShowsTheTree) {
  Net net;
  net.layers.requires_grad_(false);
  EXPECT_EQ(net.summary(),
            "Net, 40 parameters, 24 frozen\n"
            "  table: Embedding(5 x 3), 15 parameters\n"
            "  layers: ModuleList<Linear>, 24 parameters, 24 frozen\n"
            "    0-1: Linear(3 -> 3), 12 parameters, 12 frozen\n"
            "  head: Linear(3 -> 5, no bias), 15 parameters");
}

TEST(Module, CallScopesEndInReverseOrderEvenIfOneFailsToOpen) {
  struct Logged : Scope {
    Logged(std::string& log, char name) : log(log += name), name(name) {}
    ~Logged() override { log += static_cast<char>(std::toupper(name)); }
    std::string& log;
    char name;
  };
  std::string log;
  nn::ReLU layer;
  layer.set_call_scope("a", [&] { return std::make_unique<Logged>(log, 'a'); });
  layer.set_call_scope("b", [&] { return std::make_unique<Logged>(log, 'b'); });
  layer(ones({1}));
  layer.set_call_scope("c", []() -> std::unique_ptr<Scope> { fail("no scope"); });
  EXPECT_TRUE(throws([&] { layer(ones({1})); }, "no scope"));
  layer.set_call_scope("c", nullptr);
  layer.set_call_scope("a", [&] { return std::make_unique<Logged>(log, 'x'); });
  layer(ones({1}));
  EXPECT_EQ(log, "abBAabBAbxXB");
  EXPECT_FALSE(layer.has_call_scope("c"));
}

TEST(Containers, SequentialCallsItsLayersInOrderAndListsCheckIndices) {
  nn::Sequential model{nn::Sigmoid(), nn::Sequential(nn::Tanh(), nn::Softplus())};
  const nn::Linear& last = model.push_back(nn::Linear(3, 2));
  const Tensor x = randn({4, 3});
  EXPECT_TRUE(same_bits(model(x), linear(softplus(tanh(sigmoid(x))), last.weight, last.bias)));
  EXPECT_EQ(get_names(model.named_modules()), (Names{"", "0", "1", "1.0", "1.1", "2"}));
  EXPECT_TRUE(same_bits(nn::Sequential()(x), x));

  const nn::ModuleList<nn::ReLU> list(2);
  EXPECT_EQ(std::distance(list.begin(), list.end()), 2);
  EXPECT_TRUE(throws([&] { list[2]; }, "index 2 is out of range for 2 modules"));
}

}  // namespace
}  // namespace cairn::test
