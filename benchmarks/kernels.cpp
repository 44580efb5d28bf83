// cairn-kernels: times single ops, layers and optimizers through the public API, with Google Benchmark's flags.
//
// A benchmark is named family/row/form/dtype/pass. With CAIRN_SWEEP set, its label is JSON from which sweep.py
// builds the same work in PyTorch.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "benchmarks/cases.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/modes.h"
#include "cairn/autograd/profiler.h"
#include "cairn/version.h"

namespace {

using namespace cairn;
using bench::Sizes;

enum class Strides : uint8_t {
  contiguous,
  /// The first input has its second axis innermost: a transposed matrix, or an image with its channels last.
  transposed,
  /// The last input repeats its first slice, and the result's gradient one number, as after a sum.
  broadcast,
};

struct Form {
  std::string_view name;
  std::array<int64_t, 13> sizes;  ///< Of `kLetters`.
  Strides strides = Strides::contiguous;
};

/// Rows, columns and two more sides of matrices; batch, heads, tokens, head width and their total width;
/// images, their channels, their groups and their height.
constexpr std::string_view kLetters = "RCMKBATDENIGH";
constexpr std::array<int64_t, 13> kLarge{2048, 1024, 512, 768, 2, 8, 256, 64, 512, 8, 64, 8, 56};
constexpr std::array kForms{
    Form{"tiny", {4, 8, 4, 8, 1, 2, 4, 8, 16, 2, 4, 2, 6}},
    Form{"small", {128, 128, 64, 128, 2, 4, 32, 32, 128, 4, 16, 4, 16}},
    Form{"odd", {1021, 767, 251, 509, 3, 5, 197, 41, 205, 5, 35, 5, 29}},
    Form{"large", kLarge},
    Form{"transposed", kLarge, Strides::transposed},
    Form{"broadcast", kLarge, Strides::broadcast},
};

int64_t size_of_axis(char axis, const Sizes& sizes) { return axis <= '9' ? axis - '0' : sizes.at(axis); }

/// One row in one form and dtype, ready to run.
class Trial {
 public:
  Trial(const bench::Case& row, const Form& form, DType dtype) {
    Sizes sizes;
    for (size_t i = 0; i < kLetters.size(); ++i) {
      sizes[kLetters[i]] = form.sizes.at(i);
      label_["sizes"][std::string(1, kLetters[i])] = form.sizes.at(i);
    }
    label_["torch"] = row.torch;
    label_["inputs"] = nlohmann::json::array();
    std::istringstream words{std::string(row.inputs)};
    for (std::string word; words >> word;) add_input(word, sizes, form.strides, words.eof(), dtype);
    subject_ = row.make(sizes);
    if (subject_.module) subject_.module->to(dtype);

    const Tensor result = subject_.call(inputs_);
    if (!result.defined()) return;
    label_["shape"] = std::vector(result.shape().begin(), result.shape().end());
    if (!result.requires_grad()) return;
    slope_ = randn(form.strides == Strides::broadcast ? Shape{} : result.shape(), result.options())
                 .expand(result.shape());
  }

  bool has_backward() const { return slope_.defined(); }
  std::string label() const { return label_.dump(); }

  void run(bool with_backward) const {
    if (!with_backward) {
      const NoGrad no_grad;
      (void)subject_.call(inputs_);
      return;
    }
    subject_.call(inputs_).backward(slope_);
    for (const Tensor& input : inputs_) {
      if (input.requires_grad()) input.zero_grad();
    }
    if (subject_.module) subject_.module->zero_grad();
  }

 private:
  void add_input(const std::string& word, const Sizes& sizes, Strides strides, bool is_last, DType dtype) {
    const std::string kind = word.substr(0, word.find(':'));
    Shape shape;
    for (const char axis : word.substr(kind.size() + 1)) shape.push_back(size_of_axis(axis, sizes));
    const int64_t bound = kind.starts_with("idx<") ? size_of_axis(kind.back(), sizes) : 1000;
    Tensor value = kind == "mask"                      ? rand(shape) < 0.8
                   : kind == "pos"                     ? (rand(shape) + 0.5).to(dtype)
                   : kind == "real" || kind == "fixed" ? randn(shape, {dtype})
                                                       : randint(0, bound, shape);
    if (strides == Strides::transposed && inputs_.empty() && shape.size() > 1) {
      const int axis = shape.size() == 2 ? 0 : 1;
      Dims order;
      for (int i = 0; i < shape.size(); ++i) order.push_back(i);
      order = order.erased(axis).inserted(shape.size() - 1, axis);
      value = value.permute(order).contiguous().permute(inverse_permutation(order));
    }
    if (strides == Strides::broadcast && is_last) value = value.slice(0, 0, 1).expand(shape);
    const Dims& steps = value.array().strides();
    label_["inputs"].push_back({{"kind", kind},
                                {"bound", bound},
                                {"shape", std::vector(shape.begin(), shape.end())},
                                {"strides", std::vector(steps.begin(), steps.end())}});
    inputs_.push_back(std::move(value).requires_grad_(kind == "real" || kind == "pos"));
  }

  nlohmann::json label_;
  Tensors inputs_;
  bench::Subject subject_;
  Tensor slope_;
};

/// Google Benchmark calls this several times for each name, so the last trial is cached.
void measure(benchmark::State& state, const bench::Case* row, const Form* form, DType dtype,
             bool with_backward) {
  static std::tuple<const bench::Case*, const Form*, DType> made;
  static std::optional<Trial> trial;
  if (made != std::tuple(row, form, dtype)) {
    trial.emplace(*row, *form, dtype);
    made = {row, form, dtype};
  }
  const auto flops = [&] {  // Which also warms up.
    const Profiler profiler;
    trial->run(with_backward);
    return static_cast<double>(profiler.stats().flops);
  }();
  while (state.KeepRunning()) trial->run(with_backward);
  state.counters["FLOP/s"] = {flops, benchmark::Counter::kIsIterationInvariantRate};
  if (std::getenv("CAIRN_SWEEP") != nullptr) state.SetLabel(trial->label());
}

void add(std::string_view family, const bench::Case& row) {
  const bool has_backward = Trial(row, kForms[0], DType::f32).has_backward();
  const bool has_floats = has_backward || row.inputs.find("real") != std::string::npos ||
                          row.inputs.find("fixed") != std::string::npos;
  for (const Form& form : kForms) {
    if (row.inputs.empty() && form.strides != Strides::contiguous) continue;
    for (const DType dtype : {DType::f32, DType::bf16}) {
      for (const bool with_backward : {false, true}) {
        if ((with_backward && !has_backward) || (dtype != DType::f32 && !has_floats)) continue;
        const std::string name = fmt::format("{}/{}/{}/{}/{}", family, row.name, form.name, dtype,
                                             with_backward ? "both" : "forward");
        benchmark::RegisterBenchmark(name.c_str(), measure, &row, &form, dtype, with_backward)
            ->UseRealTime()
            ->Unit(benchmark::kMicrosecond);
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (std::find(argv + 1, argv + argc, std::string_view("--version")) != argv + argc) {
    fmt::print("Cairn {}\n", kVersion);
    return 0;
  }
  const std::array tables{bench::op_families(), bench::module_families()};
  for (const std::vector<bench::Family>& table : tables) {
    for (const bench::Family& family : table) {
      for (const bench::Case& row : family.cases) add(family.name, row);
    }
  }
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
