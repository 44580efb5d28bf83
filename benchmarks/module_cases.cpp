#include <unistd.h>

#include "benchmarks/cases.h"
#include "cairn/cairn.h"

namespace bench {
namespace {

using namespace cairn;
using S = const Sizes&;

template <class Layer>
Subject layer(Layer value) {
  const auto module = std::make_shared<Layer>(std::move(value));
  return {[&call = *module](const Tensors& inputs) { return call(inputs[0]); }, module};
}

/// Eight layers with gradients, as `stack` in sweep.py, and a directory to save them in.
struct Job {
  explicit Job(S s) {
    for (int i = 0; i < 8; ++i) model.push_back(nn::Linear(s.at('C'), s.at('C')));
    for (const Parameter& parameter : parameters()) sum(parameter.read()).backward();
    std::filesystem::create_directories(directory);
  }
  Job(const Job&) = delete;
  ~Job() {
    std::error_code ignored;
    std::filesystem::remove_all(directory, ignored);
  }
  Parameters parameters() const { return model.parameters(); }

  nn::ModuleList<nn::Linear> model;
  std::filesystem::path directory =
      std::filesystem::temp_directory_path() / fmt::format("cairn-kernels-{}", getpid());
};

/// `prepare(job)` gives the action to time.
template <class Prepare>
Subject job(S s, const Prepare& prepare) {
  const auto state = std::make_shared<Job>(s);
  return {[state, action = prepare(*state)](const Tensors& /*inputs*/) {
    action();
    return Tensor();
  }};
}

template <class Optimizer, class Options>
Subject stepping(S s, const Options& options) {
  return job(s, [&](Job& j) {
    return [optimizer = std::make_shared<Optimizer>(j.parameters(), options)] { optimizer->step(); };
  });
}

Subject weights(S s, bool load) {
  return job(s, [&](Job& j) {
    const std::filesystem::path file = j.directory / "weights.safetensors";
    nn::save_safetensors(file, j.model);
    return [&j, file, load] {
      if (!load) return nn::save_safetensors(file, j.model);
      j.model.load_state_dict(nn::load_safetensors(file));
    };
  });
}

Subject training_state(S s, bool load) {
  return job(s, [&](Job& j) {
    const auto optimizer = std::make_shared<optim::AdamW>(j.parameters());
    optimizer->step();
    const auto state = std::make_shared<optim::TrainingState>();
    state->add("model", j.model).add("optimizer", *optimizer).save(j.directory);
    return [&j, optimizer, state, load] { load ? state->load(j.directory) : state->save(j.directory); };
  });
}

}  // namespace

std::vector<Family> module_families() {
  // clang-format off
  return {
    {"layers", {
      {"Linear", "real:MK", "m = nn.Linear(K, C); m(x)", [](S s) { return layer(nn::Linear(s.at('K'), s.at('C'))); }},
      {"Embedding", "idx<R:BT", "m = nn.Embedding(R, K); m(x)", [](S s) { return layer(nn::Embedding(s.at('R'), s.at('K'))); }},
      {"LayerNorm", "real:RC", "m = nn.LayerNorm(C); m(x)", [](S s) { return layer(nn::LayerNorm(s.at('C'))); }},
      {"RMSNorm", "real:RC", "m = nn.RMSNorm(C); m(x)", [](S s) { return layer(nn::RMSNorm(s.at('C'))); }},
      {"BatchNorm1d", "real:RC", "m = nn.BatchNorm1d(C); m(x)", [](S s) { return layer(nn::BatchNorm(s.at('C'))); }},
      {"BatchNorm2d", "real:NIHH", "m = nn.BatchNorm2d(I); m(x)", [](S s) { return layer(nn::BatchNorm(s.at('I'))); }},
      {"GroupNorm", "real:NIHH", "m = nn.GroupNorm(G, I); m(x)", [](S s) { return layer(nn::GroupNorm(s.at('G'), s.at('I'))); }},
      {"MultiheadAttention", "real:BTE",
       "m = nn.MultiheadAttention(E, A, batch_first=True); m(x, x, x, need_weights=False)[0]",
       [](S s) { return layer(nn::MultiheadAttention(s.at('E'), s.at('A'))); }},
      {"Gpt2Block", "real:BTE", "m = gpt2_block(E, A); m(x)",
       [](S s) { return layer(nn::Gpt2Block({.width = s.at('E'), .heads = s.at('A')})); }},
      {"SpectralNorm", "real:MK", "m = nn.utils.parametrizations.spectral_norm(nn.Linear(K, C)); m(x)",
       [](S s) { return layer(nn::SpectralNorm(nn::Linear(s.at('K'), s.at('C')))); }},
    }},
    {"convolutions", {
      {"Conv1d", "real:NIT", "m = nn.Conv1d(I, I, 5, padding=2); m(x)",
       [](S s) { return layer(nn::Conv1d(s.at('I'), s.at('I'), 5, {.padding = 2})); }},
      {"Conv2d", "real:NIHH", "m = nn.Conv2d(I, I, 3, padding=1); m(x)",
       [](S s) { return layer(nn::Conv2d(s.at('I'), s.at('I'), 3, {.padding = 1})); }},
      {"pointwise", "real:NIHH", "m = nn.Conv2d(I, 2 * I, 1); m(x)",
       [](S s) { return layer(nn::Conv2d(s.at('I'), 2 * s.at('I'), 1)); }},
      {"strided", "real:NIHH", "m = nn.Conv2d(I, 2 * I, 4, 2, 1); m(x)",
       [](S s) { return layer(nn::Conv2d(s.at('I'), 2 * s.at('I'), 4, {2, 1})); }},
      {"dilated", "real:NIHH", "m = nn.Conv2d(I, I, 3, 1, 2, 2); m(x)",
       [](S s) { return layer(nn::Conv2d(s.at('I'), s.at('I'), 3, {1, 2, 2})); }},
      {"grouped", "real:NIHH", "m = nn.Conv2d(I, I, 3, 1, 1, 1, G); m(x)",
       [](S s) { return layer(nn::Conv2d(s.at('I'), s.at('I'), 3, {1, 1, 1, s.at('G')})); }},
      {"depthwise", "real:NIHH", "m = nn.Conv2d(I, I, 3, 1, 1, 1, I); m(x)",
       [](S s) { return layer(nn::Conv2d(s.at('I'), s.at('I'), 3, {1, 1, 1, s.at('I')})); }},
      {"rgb", "real:N3HH", "m = nn.Conv2d(3, I, 5, 1, 2); m(x)", [](S s) { return layer(nn::Conv2d(3, s.at('I'), 5, {1, 2})); }},
      {"ConvTranspose2d", "real:NIHH", "m = nn.ConvTranspose2d(I, I, 2, 2); m(x)",
       [](S s) { return layer(nn::ConvTranspose2d(s.at('I'), s.at('I'), 2, {2})); }},
    }},
    {"optimizers", {
      {"SGD", "", "m = stack(C); o = optim.SGD(m.parameters(), fused=True); o.step()",
       [](S s) { return stepping<optim::SGD>(s, optim::SGDOptions{}); }},
      {"SGD_momentum", "", "m = stack(C); o = optim.SGD(m.parameters(), 1e-3, 0.9, 0, 0.01, True, fused=True); o.step()",
       [](S s) { return stepping<optim::SGD>(s, optim::SGDOptions{1e-3, 0.9, 0, 0.01, true}); }},
      {"Adam", "", "m = stack(C); o = optim.Adam(m.parameters(), fused=True); o.step()",
       [](S s) { return stepping<optim::Adam>(s, optim::AdamOptions{}); }},
      {"AdamW", "", "m = stack(C); o = optim.AdamW(m.parameters(), fused=True); o.step()",
       [](S s) { return stepping<optim::AdamW>(s, optim::AdamWOptions{}); }},
      {"clip_grad_norm", "", "m = stack(C); p = list(m.parameters()); nn.utils.clip_grad_norm_(p, 1)",
       [](S s) { return job(s, [](Job& j) { return [p = j.parameters()] { optim::clip_grad_norm_(p, 1); }; }); }},
    }},
    {"files", {
      {"save_weights", "", "m = stack(C); save_weights(m)", [](S s) { return weights(s, false); }},
      {"load_weights", "", "m = stack(C); save_weights(m); load_weights(m)", [](S s) { return weights(s, true); }},
      {"save_run", "", "m = stack(C); o = stepped(m); save_run(m, o)", [](S s) { return training_state(s, false); }},
      {"load_run", "", "m = stack(C); o = stepped(m); save_run(m, o); load_run(m, o)", [](S s) { return training_state(s, true); }},
    }},
  };
  // clang-format on
}

}  // namespace bench
