// Optimizers, clipping, loss scaling and schedules. The expected values are PyTorch's, from
// fixtures/make_optim_fixtures.py.
#include <cmath>
#include <nlohmann/json.hpp>

#include "cairn/autograd/modes.h"
#include "cairn/autograd/ops.h"
#include "cairn/nn/state_file.h"
#include "cairn/optim/adam.h"
#include "cairn/optim/clipping.h"
#include "cairn/optim/grad_scaler.h"
#include "cairn/optim/schedules.h"
#include "cairn/optim/sgd.h"
#include "cairn/tensor/offload_store.h"
#include "tests/support/device.h"
#include "tests/support/full_disk.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using optim::Adam;
using optim::AdamW;
using optim::SGD;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const Parameters&)>;

constexpr int kSteps = 8;

Tensor load_expected(const std::string& name) {
  return Tensor(SafetensorsReader(fixture("optim.safetensors")).read(name));
}

template <class Optimizer, class Options>
MakeOptimizer make_factory(const Options& options) {
  return [options](const Parameters& parameters) { return std::make_unique<Optimizer>(parameters, options); };
}

std::map<std::string, MakeOptimizer> list_optimizers() {
  const auto sgd = make_factory<SGD, optim::SGDOptions>;
  const auto adam = make_factory<Adam, optim::AdamOptions>;
  const auto groups = [](const Parameters& p) {
    auto result =
        std::make_unique<AdamW>(Parameters{p[0]}, optim::AdamWOptions{.lr = 0.05, .weight_decay = 0.3});
    result->add_param_group({p[1]}, {.lr = 0.01, .weight_decay = 0});
    return result;
  };
  return {
      {"sgd", sgd({})},
      {"sgd_decay", sgd({.lr = 0.1, .weight_decay = 0.05})},
      {"sgd_momentum", sgd({.lr = 0.1, .momentum = 0.9})},
      {"sgd_dampening", sgd({.lr = 0.1, .momentum = 0.9, .dampening = 0.3, .weight_decay = 0.05})},
      {"sgd_nesterov", sgd({.lr = 0.1, .momentum = 0.8, .weight_decay = 0.05, .nesterov = true})},
      {"adam", adam({})},
      {"adam_decay", adam({.lr = 0.05, .betas = {0.8, 0.95}, .eps = 1e-3, .weight_decay = 0.1})},
      {"adamw", make_factory<AdamW>(optim::AdamWOptions{})},
      {"adamw_groups", groups},
  };
}

Parameters make_parameters_with_grads(const Tensors& grads) {
  Parameters parameters;
  for (const Tensor& grad : grads) parameters.emplace_back(zeros_like(grad)).set_grad(grad);
  return parameters;
}

const void* get_address(const Tensor& tensor) { return tensor.array().bytes(); }

TEST(Optimizer, MatchesPyTorch) {
  const Tensor grads = load_expected("grads");
  for (const auto& [name, make] : list_optimizers()) {
    for (const DType dtype : {DType::f32, DType::f64}) {
      const Tensor start = load_expected("start").to(dtype);
      const Parameters p{Parameter(start[0]), Parameter(start[1])};
      const auto optimizer = make(p);
      for (int step = 0; step < kSteps; ++step) {
        p[0].set_grad(grads[step][0]);
        if (step % 2 == 1) p[1].set_grad(grads[step][1]);
        optimizer->step();
        EXPECT_TRUE(same_bits(p[0].grad(), grads[step][0].to(dtype))) << name;
        optimizer->zero_grad();
      }
      const double tolerance = dtype == DType::f32 ? 5e-7 : 1e-14;
      const Tensor expected = load_expected(fmt::format("{}.{}", name, dtype));
      EXPECT_TRUE(near(stack({p[0], p[1]}), expected, tolerance, tolerance)) << name;
      EXPECT_EQ(optimizer->state(p[0]).steps, kSteps);
      EXPECT_EQ(optimizer->state(p[1]).steps, kSteps / 2);
    }
  }
}

TEST(Optimizer, UpdatesInPlaceAndCountsItsState) {
  for (const auto& [name, make] : list_optimizers()) {
    const Parameters p{Parameter(randn({1000})), Parameter(randn({500}))};
    const int64_t before = memory_stats()[MemoryCategory::optimizer].live;
    const auto optimizer = make(p);
    const Tensor unused = p[1].value();
    const void* weight = get_address(p[0]);
    const Tensor loss = sum(square(p[0]));  // Retaining it must not force a copy.
    loss.backward();
    optimizer->step();
    const int64_t buffers = std::ssize(optimizer->buffer_names(optimizer->settings()));
    EXPECT_EQ(memory_stats()[MemoryCategory::optimizer].live - before, buffers * 4000) << name;

    const int64_t allocations = memory_stats().allocations;
    optimizer->step();
    EXPECT_EQ(memory_stats().allocations, allocations) << name;
    EXPECT_EQ(get_address(p[0]), weight) << name;
    EXPECT_EQ(get_address(p[1]), get_address(unused)) << name;
    EXPECT_TRUE(optimizer->state(p[1]).buffers.empty()) << name;
  }
}

TEST(Optimizer, CopiesSharedStorageBeforeUpdating) {
  const Parameters p = make_parameters_with_grads({ones({5})});
  AdamW optimizer(p);
  optimizer.step();
  const Tensor weight = p[0].value();
  const Tensor moment(optimizer.state(p[0]).buffers[0]);
  const std::vector<float> weights = weight.to_vector(), moments = moment.to_vector();
  optimizer.step();
  EXPECT_EQ(weight.to_vector(), weights);
  EXPECT_EQ(moment.to_vector(), moments);
  EXPECT_NE(p[0].value().to_vector(), weights);
}

TEST(Optimizer, HalfParametersRoundAnF32Step) {
  for (const auto& [name, make] : list_optimizers()) {
    const Tensor start = load_expected("start")[0].to(DType::bf16);
    const Parameters p{Parameter(start), Parameter(start.to(DType::f32))};
    for (const Parameter& parameter : p) {
      parameter.set_grad(load_expected("grads")[0][0].to(DType::bf16));
      const auto optimizer = make({parameter, Parameter(ones({}))});
      optimizer->step();
      for (const Array& buffer : optimizer->state(parameter).buffers) EXPECT_EQ(buffer.dtype(), DType::f32);
    }
    EXPECT_TRUE(same_bits(p[0], p[1].value().to(DType::bf16))) << name;
  }
}

TEST(Optimizer, AcceptsScalarsEmptyTensorsAndAChangeOfDType) {
  const Parameters p = make_parameters_with_grads({ones({}), ones({0, 3})});
  Adam optimizer(p, {.lr = 0.5, .eps = 0});
  optimizer.step();
  p[0].to({}, DType::f64);
  optimizer.step();
  EXPECT_NEAR(p[0].value().item(), -1, 1e-5);
  EXPECT_EQ(optimizer.state(p[0]).buffers[1].dtype(), DType::f64);
}

TEST(Optimizer, DuplicateParameterIsUpdatedOnce) {
  const Parameters p = make_parameters_with_grads({ones({2})});
  SGD optimizer({p[0], Parameter(), p[0]}, {.lr = 1});
  EXPECT_TRUE(throws([&] { optimizer.add_param_group(p, {}); }, "in two groups"));
  optimizer.step();
  EXPECT_TRUE(same_bits(p[0], full({2}, -1.0)));
}

TEST(Optimizer, PartialGradientAbortsTheStepBeforeAnyUpdate) {
  const Parameters p = make_parameters_with_grads({ones({2}), ones({2})});
  Tensor early = ones({2}).requires_grad_() * 2;
  early.register_hook([](const Tensor&) -> Tensor { fail("hook"); });
  EXPECT_TRUE(throws([&] { sum(early * p[1]).backward(); }, "hook"));
  AdamW optimizer(p);
  EXPECT_TRUE(throws([&] { optimizer.step(); }, "call zero_grad"));
  EXPECT_TRUE(same_bits(p[0], zeros({2})));
  EXPECT_EQ(optimizer.state(p[0]).steps, 0);
}

TEST(Optimizer, RejectsInvalidSettings) {
  const Parameters p{Parameter(ones({2}))};
  EXPECT_TRUE(throws([&] { SGD(Parameters{}); }, "SGD: there are no parameters"));
  EXPECT_TRUE(throws([&] { SGD(p, {.nesterov = true}); }, "nesterov needs momentum"));
  EXPECT_TRUE(throws([&] { AdamW(p, {.lr = -1}); }, "AdamW: lr must be"));
  EXPECT_TRUE(throws([&] { Adam(p, {.betas = {0.9, 1}}); }, "beta2 must be below 1"));
  Adam optimizer(p);
  EXPECT_TRUE(throws([&] { optimizer.set_lr(NAN); }, "lr must be"));
  EXPECT_TRUE(throws([&] { optimizer.set_lr(1, 1); }, "no group 1"));
  EXPECT_TRUE(throws([&] { optimizer.configure({{"momentum", 1}}); }, "no setting 'momentum'"));
  EXPECT_TRUE(throws([&] { optimizer.set_state(p[0], {3}); }, "has 2 buffers, not 0"));
  EXPECT_EQ(optimizer.lr(), 1e-3);
}

TEST(Clipping, MatchesPyTorchInPlace) {
  for (const std::string kind : {"1", "2", "3", "inf", "value"}) {
    const Parameters p = make_parameters_with_grads(unbind(load_expected("grads")[0]));
    const void* memory = get_address(p[0].grad());
    const Parameters provided{p[0], p[1], p[0], Parameter(), Parameter(ones({3}))};
    if (kind == "value") {
      optim::clip_grad_value_(provided, 0.5);
    } else {
      EXPECT_TRUE(near(optim::clip_grad_norm_(provided, 0.5, std::stod(kind)),
                       load_expected("clip." + kind + ".norm"), 1e-6, 0));
    }
    EXPECT_TRUE(near(stack({p[0].grad(), p[1].grad()}), load_expected("clip." + kind), 1e-6, 0)) << kind;
    EXPECT_EQ(get_address(p[0].grad()), memory) << kind;
  }
}

TEST(Clipping, TransformReplacesEachGradient) {
  const Parameters parameters = make_parameters_with_grads({full({3}, 3.0)});
  const Tensor original = parameters[0].grad();
  optim::transform_gradients({parameters[0], parameters[0]}, [](const Tensor& x) { return square(x); });
  EXPECT_TRUE(same_bits(parameters[0].grad(), full({3}, 9.0)));
  EXPECT_TRUE(same_bits(original, full({3}, 3.0)));
  EXPECT_TRUE(throws([&] { optim::transform_gradients(parameters, [](const Tensor& x) { return sum(x); }); },
                     "changed shape [3] to []"));
}

TEST(Clipping, ComputesTheNormAcrossDTypesAndSkipsSmallNorms) {
  const Parameters p = make_parameters_with_grads({full({1}, 300, {DType::f16}), full({}, 400, {DType::f64})});
  EXPECT_EQ(optim::clip_grad_norm_(p, 501).item(), 500);
  EXPECT_EQ(p[1].grad().item(), 400);
  optim::clip_grad_norm_(p, 5);
  EXPECT_EQ(p[0].grad().item(), 3);
  EXPECT_NEAR(p[1].grad().item(), 4, 1e-7);
  EXPECT_EQ(optim::clip_grad_norm_({}, 1).item(), 0);
  EXPECT_TRUE(throws([&] { optim::clip_grad_norm_(p, -1); }, "max_norm"));
  EXPECT_TRUE(throws([&] { optim::clip_grad_value_(p, NAN); }, "limit"));
}

TEST(Optimizer, InfiniteValueIsPreservedWithoutAPenalty) {  // As in a learned mask.
  for (const Device device : {Device{}, test_device(parse_device("sim:1"))}) {
    const Tensor start = tensor({-INFINITY, INFINITY}).to(device);
    const Parameters p{Parameter(start)};
    SGD baseline(p), with_momentum(p, {.momentum = 0.9, .nesterov = true});
    Adam adam(p);
    AdamW adamw(p);
    for (optim::Optimizer* optimizer :
         std::array<optim::Optimizer*, 4>{&baseline, &with_momentum, &adam, &adamw}) {
      p[0].set_grad(zeros_like(start));
      optimizer->step();
      EXPECT_TRUE(same_bits(p[0].value(), start));
    }
  }
}

TEST(Optimizer, StateOnTheHostOrOnDiskChangesNoBit) {
  const TempDir directory;
  const Device accelerator = test_device(parse_device("sim:1"));
  int trial = 0;
  for (const auto& [name, make] : list_optimizers()) {
    for (const auto& [device, update_on_cpu] :
         {std::pair(Device{}, false), std::pair(accelerator, false), std::pair(accelerator, true)}) {
      for (const bool is_on_disk : {false, true}) {
        const DType dtype = ++trial % 5 == 0 ? DType::bf16 : DType::f32;
        SCOPED_TRACE(fmt::format("{} in {} on {}, is_on_disk={}, update_on_cpu={}", name, dtype, device,
                                 is_on_disk, update_on_cpu));
        const Tensors start{randn({7, 5}).to(dtype), randn({trial % 7 == 0 ? 0 : 9}).to(dtype)};
        const Device update_device = update_on_cpu ? Device{} : device;
        const Parameters baseline{Parameter(start[0].to(update_device)), Parameter(start[1].to(update_device))};
        const Parameters offloaded{Parameter(start[0].to(device)), Parameter(start[1].to(device))};
        const auto expected = make(baseline), actual = make(offloaded);
        const auto store = OffloadStore::open({.directory = is_on_disk ? directory.path() : ""});
        Tensors gradients;
        for (int step = 0; step < 4; ++step) {
          if (step == (update_on_cpu ? 0 : 1)) actual->offload(store, {.update_on_cpu = update_on_cpu});
          for (size_t i = 0; i < (step == 2 ? 1 : 2); ++i)
            offloaded[i].set_grad(gradients.emplace_back(randn(start[i].shape())));
          actual->step();
          actual->zero_grad();
        }
        if (device != Device{} || is_on_disk) {
          EXPECT_EQ(memory_stats(device)[MemoryCategory::optimizer].live, 0);
        }
        for (size_t step = 0, next = 0; step < 4; ++step) {
          for (size_t i = 0; i < (step == 2 ? 1 : 2); ++i) baseline[i].set_grad(gradients[next++]);
          expected->step();
          expected->zero_grad();
        }
        for (size_t i = 0; i < 2; ++i) {
          EXPECT_TRUE(same_bits(offloaded[i].value().to(update_device), baseline[i].value()));
          const optim::ParameterState state = actual->state(offloaded[i]),
                                      expected_state = expected->state(baseline[i]);
          EXPECT_EQ(state.steps, expected_state.steps);
          ASSERT_EQ(state.buffers.size(), expected_state.buffers.size());
          for (size_t b = 0; b < state.buffers.size(); ++b)
            EXPECT_TRUE(same_bits(Tensor(state.buffers[b]), Tensor(expected_state.buffers[b])));
        }
      }
    }
  }
}

// On a GPU, the tiles of the state and those of the parameter have different sizes.
TEST(Optimizer, StateOnTheCpuUpdatesAParameterOfSeveralTiles) {
  const Tensor gradient = randn({RowTiling({1 << 20, 64}, {}).get_row_count(0) + 5, 1}) * randn({64});
  const Parameters baseline = make_parameters_with_grads({gradient});
  const Parameters on_device = make_parameters_with_grads({gradient.to(test_device(parse_device("sim")))});
  SGD expected(baseline, {.momentum = 0.9}), actual(on_device, {.momentum = 0.9});
  actual.offload(nullptr, {.update_on_cpu = true});
  for (SGD* optimizer : {&expected, &expected, &actual, &actual}) optimizer->step();
  EXPECT_TRUE(same_bits(on_device[0].value().to(Device{}), baseline[0].value()));
}

TEST(Optimizer, PartialStepBlocksFurtherStepsUntilStateIsLoaded) {
  const TempDir directory;
  const Parameters p = make_parameters_with_grads({ones({64, 1024})});
  Adam optimizer(p);
  optimizer.offload(OffloadStore::open({.directory = directory.path()}));
  {
    const FullDisk full(64 << 10);
    EXPECT_TRUE(throws([&] { optimizer.step(); }, directory.path().string()));
  }
  EXPECT_TRUE(throws([&] { optimizer.step(); }, "load a save"));
  EXPECT_TRUE(throws([&] { optimizer.state(p[0]); }, "load a save"));
  optimizer.set_state(p[0], {});
  optimizer.step();
  EXPECT_EQ(optimizer.steps(p[0]), 1);
}

TEST(Optimizer, AFullDiskCompletesALaterStepBeforeThrowing) {
  const TempDir directory;
  const Tensor gradient = randn({64, 1024});
  const Parameters offloaded = make_parameters_with_grads({gradient}),
                   baseline = make_parameters_with_grads({gradient});
  Adam optimizer(offloaded), baseline_optimizer(baseline);
  optimizer.offload(OffloadStore::open({.directory = directory.path()}));
  optimizer.step();
  {
    const FullDisk full(64 << 10);
    EXPECT_TRUE(throws([&] { optimizer.step(); }, directory.path().string()));
  }
  EXPECT_EQ(optimizer.steps(offloaded[0]), 2);
  optimizer.step();
  for (int step = 0; step < 3; ++step) baseline_optimizer.step();
  EXPECT_TRUE(same_bits(offloaded[0].value(), baseline[0].value()));
  EXPECT_TRUE(
      same_bits(Tensor(optimizer.buffer(offloaded[0], 1)), Tensor(baseline_optimizer.buffer(baseline[0], 1))));
}

TEST(GradScaler, MatchesPyTorch) {
  const Parameter p(load_expected("start")[0]);
  SGD optimizer({p}, {.lr = 0.1, .momentum = 0.9});
  optim::GradScaler scaler({.growth_interval = 2});
  for (int step = 0; step < kSteps; ++step) {
    const bool overflows = step == 1 || step == 5;
    scaler.scale(sum(p * load_expected("grads")[step][0]) * (overflows ? 1e36 : 1)).backward();
    const void* memory = get_address(p.grad());
    if (step < 4) {
      EXPECT_EQ(scaler.unscale_(optimizer), !overflows);
    }
    EXPECT_EQ(scaler.step(optimizer), !overflows);
    EXPECT_EQ(get_address(p.grad()), memory);
    scaler.update();
    optimizer.zero_grad();
    EXPECT_EQ(scaler.get_scale(), load_expected("scaler.scales")[step].item());
  }
  EXPECT_TRUE(near(p, load_expected("scaler"), 5e-7, 5e-7));
}

TEST(GradScaler, SkipsOnlyTheOptimizerThatOverflowed) {
  const Parameters p = make_parameters_with_grads({full({1}, 4.0), full({1}, NAN)});
  SGD finite({p[0]}, {.lr = 1}), overflowed({p[1]}, {.lr = 1});
  optim::GradScaler scaler({.init_scale = 4});
  EXPECT_TRUE(scaler.step(finite));
  EXPECT_FALSE(scaler.step(overflowed));
  scaler.update();
  EXPECT_EQ(p[0].value().item(), -1);
  EXPECT_EQ(p[1].value().item(), 0);
  EXPECT_EQ(scaler.get_scale(), 2);
}

TEST(GradScaler, RespectsHysteresisAndBounds) {
  const auto scales = [](const optim::GradScalerOptions& options, std::string_view overflows) {
    const Parameter p(zeros({1}));
    optim::SGD optimizer({p});
    optim::GradScaler scaler(options);
    std::vector<double> result;
    for (const char overflow : overflows) {
      p.set_grad(full({1}, overflow == 'x' ? INFINITY : 1.0));
      EXPECT_EQ(scaler.step(optimizer), overflow != 'x');
      scaler.update();
      const Json state = scaler.state();
      (scaler = optim::GradScaler(options)).load_state(state);
      result.push_back(scaler.get_scale());
    }
    return result;
  };
  using Scales = std::vector<double>;
  optim::GradScalerOptions options{.init_scale = 16, .growth_interval = 2, .min_scale = 3, .hysteresis = 2};
  EXPECT_EQ(scales(options, "x.xx..xxx"), (Scales{16, 16, 8, 4, 4, 8, 8, 4, 3}));
  options.consecutive_hysteresis = true;
  EXPECT_EQ(scales(options, "x.xx"), (Scales{16, 16, 16, 8}));
  EXPECT_EQ(scales({.init_scale = 8, .growth_interval = 1, .min_scale = 8, .max_scale = 8}, ".x"),
            (Scales{8, 8}));
  EXPECT_EQ(scales({.init_scale = 2, .min_scale = 1}, "x."), (Scales{1, 1}));
  EXPECT_TRUE(throws([&] { scales({.init_scale = 2, .min_scale = 1}, "xx"); }, "overflow at min_scale 1"));
}

TEST(GradScaler, RejectsUnscalingTwice) {
  const Parameters p = make_parameters_with_grads({ones({1})});
  SGD optimizer(p), other(p), half(make_parameters_with_grads({ones({1}, {DType::f16})}));
  optim::GradScaler scaler;
  EXPECT_TRUE(throws([&] { scaler.update(); }, "needs a step"));
  EXPECT_TRUE(throws([&] { scaler.step(half); }, "f16 parameter"));
  scaler.step(optimizer);
  EXPECT_TRUE(throws([&] { scaler.unscale_(optimizer); }, "since the last update"));
  EXPECT_TRUE(throws([&] { scaler.step(optimizer); }, "since the last update"));
  EXPECT_TRUE(throws([&] { scaler.step(other); }, "share a parameter"));
  EXPECT_EQ(p[0].grad().item(), 1.0 / 65536);
}

TEST(Schedule, MatchesPyTorchAlsoWhenResumed) {
  using O = optim::Optimizer;
  const std::map<std::string, std::function<optim::Schedule(O&)>> schedules{
      {"step", [](O& o) { return optim::StepLR(o, {.step_size = 3}); }},
      {"warmup", [](O& o) { return optim::WarmupLR(o, 4); }},
      {"linear", [](O& o) { return optim::LinearLR(o); }},
      {"linear_decay",
       [](O& o) { return optim::LinearLR(o, {.start_factor = 1, .end_factor = 0, .total_iters = 10}); }},
      {"cosine", [](O& o) { return optim::CosineAnnealingLR(o, {.t_max = 10, .eta_min = 0.01}); }},
      {"warmup_cosine", [](O& o) { return optim::CosineAnnealingLR(o, {.t_max = 12, .warmup_steps = 4}); }},
      {"lambda",
       [](O& o) { return optim::LambdaLR(o, [](int64_t i) { return 1 / (1 + static_cast<double>(i)); }); }},
  };
  for (const auto& [name, make] : schedules) {
    SGD optimizer({Parameter(ones({}))}, {.lr = 0.5});
    optim::Schedule schedule = make(optimizer);
    std::vector<double> rates;
    for (int step = 0; step < 16; ++step) {
      rates.push_back(optimizer.lr());
      SGD other({Parameter(ones({}))});
      make(other).load_state(schedule.state());
      EXPECT_EQ(other.lr(), optimizer.lr());
      schedule.step();
    }
    EXPECT_TRUE(near(tensor(rates), load_expected("schedule." + name), 1e-13, 1e-15)) << name;
  }
}

TEST(Optimizer, AddedGroupInheritsOmittedOptions) {
  AdamW adam({Parameter(ones({}))}, {.lr = 2e-5, .betas = {0.8, 0.95}, .eps = 1e-6, .weight_decay = 0.1});
  adam.set_lr(1e-7);  // As a warm-up does.
  adam.add_param_group({Parameter(ones({}))}, {.weight_decay = 0});
  EXPECT_EQ(
      adam.settings(1),
      (optim::Settings{{"lr", 2e-5}, {"beta1", 0.8}, {"beta2", 0.95}, {"eps", 1e-6}, {"weight_decay", 0}}));
  adam.add_param_group({Parameter(ones({}))}, {.betas = {0.5, 0.75}});
  EXPECT_EQ(adam.settings(2).at("beta2"), 0.75);
  adam.add_param_group({Parameter(ones({}))}, optim::AdamWOptions{});
  EXPECT_EQ(adam.lr(3), 1e-3);

  SGD sgd({Parameter(ones({}))}, {.lr = 0.5, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true});
  sgd.add_param_group({Parameter(ones({}))}, {.lr = 0.25});
  optim::Settings expected = sgd.settings(0);
  expected["lr"] = 0.25;
  EXPECT_EQ(sgd.settings(1), expected);
}

TEST(Schedule, ScalesEachGroupFromItsOwnRate) {
  SGD optimizer({Parameter(ones({}))}, {.lr = 1});
  optim::StepLR schedule(optimizer, {.step_size = 1, .gamma = 0.5});
  optimizer.add_param_group({Parameter(ones({}))}, {.lr = 8});
  schedule.step();
  schedule.step();
  EXPECT_EQ(optimizer.lr(0), 0.25);
  EXPECT_EQ(optimizer.lr(1), 2);
  EXPECT_TRUE(throws([&] { optim::StepLR(optimizer, {}); }, "step_size"));
  EXPECT_TRUE(throws([&] { optim::CosineAnnealingLR(optimizer, {}); }, "t_max"));
  EXPECT_TRUE(throws([&] { optim::LambdaLR(optimizer, [](int64_t) { return -1.0; }); }, "would be -0.25"));
}

}  // namespace
}  // namespace cairn::test
