// The elementwise functions against the C library, over their whole range, and on integers.
#include <cmath>
#include <numbers>

#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using Ints = std::vector<int64_t>;
using Reals = std::vector<double>;
using Long = long double;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// Special values, a sweep over all magnitudes of `dtype`, and a finer one where functions bend and overflow.
Tensor arguments(DType dtype) {
  Reals values{kNan};
  const auto add = [&](double x) { values.insert(values.end(), {x, -x}); };
  for (const double x : {0.0, 0.5, 1.0, 1.5, 2.5, 88.7, 709.7, 8388609.0, 4503599627370497.0, kInf}) add(x);
  const double decades = dtype == DType::f32 ? 37 : 300;
  for (int i = -1000; i <= 1000; ++i) add(std::pow(10, decades * i / 1000));
  for (int i = 1; i <= 2000; ++i) add(i * i * 3.1e-5);
  return tensor(values, {}, {dtype});
}

/// Checks each element to within `ulps` of its own size or, for functions that cancel, of `floor`.
void expect_accurate(const Tensor& actual, const Tensors& inputs, const std::function<Long(Long, Long)>& exact,
                     double ulps, double floor = 0) {
  const bool single = actual.dtype() == DType::f32;
  const double epsilon = single ? 0x1p-23 : 0x1p-52, smallest = single ? 0x1p-126 : 0x1p-1022;
  const Reals values = actual.to_vector<double>();
  const Reals a = inputs.front().expand(actual.shape()).to_vector<double>();
  const Reals b = inputs.back().expand(actual.shape()).to_vector<double>();
  for (size_t i = 0, failures = 0; i < values.size() && failures < 4; ++i) {
    const Long wide = exact(a[i], b[i]);
    const double expected = single ? static_cast<float>(wide) : static_cast<double>(wide);
    const double allowed = ulps * std::max(epsilon * std::max(std::abs(expected), floor), smallest);
    if (values[i] == expected || (std::isnan(values[i]) && std::isnan(expected))) continue;
    if (std::isfinite(expected) && std::abs(values[i] - expected) <= allowed) continue;
    ADD_FAILURE() << fmt::format("{} at {}, {}: {}, not {}", actual.dtype(), a[i], b[i], values[i], expected);
    ++failures;
  }
}

struct Function {
  const char* name;
  Tensor (*function)(Tensor);
  Long (*exact)(Long);
  double ulps;
  double floor = 0;
};

Long logistic(Long x) { return 1 / (1 + std::exp(-x)); }
Long gpt2_gelu(Long x) {
  return x * (1 + tanhl(sqrtl(2 / std::numbers::pi_v<Long>) * (x + 0.044715L * x * x * x))) / 2;
}

TEST(Formulas, FunctionsOfOneArgumentMatchTheCLibrary) {
  // clang-format off
  const std::vector<Function> functions{
      {"abs", abs, fabsl, 0}, {"floor", floor, floorl, 0}, {"ceil", ceil, ceill, 0}, {"round", round, rintl, 0},
      {"sqrt", sqrt, sqrtl, 1}, {"exp", exp, expl, 2}, {"expm1", expm1, expm1l, 4}, {"log", log, logl, 2},
      {"log1p", log1p, log1pl, 4}, {"sin", sin, sinl, 4}, {"cos", cos, cosl, 4}, {"tan", tan, tanl, 8},
      {"erf", erf, erfl, 4}, {"tanh", tanh, tanhl, 4}, {"sigmoid", sigmoid, logistic, 4},
      {"rsqrt", rsqrt, [](Long x) { return 1 / sqrtl(x); }, 2},
      {"reciprocal", reciprocal, [](Long x) { return 1 / x; }, 1},
      {"sign", sign, [](Long x) -> Long { return (x > 0) - (x < 0); }, 0},
      {"relu", relu, [](Long x) { return x < 0 ? 0 : x; }, 0},
      {"elu", [](Tensor x) { return elu(std::move(x)); }, [](Long x) { return x > 0 ? x : expm1l(x); }, 4},
      {"softplus", softplus, [](Long x) { return x > 100 ? x : log1pl(expl(x)); }, 4},
      {"silu", silu, [](Long x) { return x * logistic(x); }, 4, 1e-25},
      {"gelu", gelu, [](Long x) { return x * erfcl(-x / std::numbers::sqrt2_v<Long>) / 2; }, 8, 1},
      {"gelu_tanh", gelu_tanh, gpt2_gelu, 4, 1},
  };
  // clang-format on
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Tensor x = arguments(dtype);
    for (const Function& f : functions) {
      SCOPED_TRACE(f.name);
      expect_accurate(
          f.function(x), {x}, [&](Long a, Long) { return f.exact(a); }, f.ulps, f.floor);
    }
  }
}

TEST(Formulas, FunctionsOfTwoArgumentsMatchTheCLibrary) {
  const auto modulo = [](Long a, Long b) {
    const Long r = fmodl(a, b);
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
  };
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Tensor magnitudes =
        tensor({0.0, 1e-20, 0.1, 0.5, 1.0, 2.0, 3.0, 7.25, 100.0, 1e10, kInf, kNan}, {}, {dtype});
    const Tensor b = cat({magnitudes, -magnitudes}), a = b.unsqueeze(1);
    expect_accurate(a / b, {a, b}, std::divides<>(), 1);
    expect_accurate(pow(a, b), {a, b}, powl, 4);
    expect_accurate(remainder(a, b), {a, b}, modulo, 1);
    expect_accurate(
        maximum(a, b), {a, b}, [](Long x, Long y) { return std::isunordered(x, y) ? kNan : fmaxl(x, y); }, 0);
    expect_accurate(
        minimum(a, b), {a, b}, [](Long x, Long y) { return std::isunordered(x, y) ? kNan : fminl(x, y); }, 0);
    expect_accurate(a == b, {a, b}, std::equal_to<>(), 0);
    expect_accurate(a != b, {a, b}, std::not_equal_to<>(), 0);
    expect_accurate(a < b, {a, b}, std::less<>(), 0);
    expect_accurate(a >= b, {a, b}, std::greater_equal<>(), 0);
    expect_accurate(logical_and(a, b), {a, b}, std::logical_and<>(), 0);
    expect_accurate(logical_or(a, b), {a, b}, std::logical_or<>(), 0);
  }
}

TEST(Formulas, PowersAreAccurateOverTheEntireRange) {
  Generator generator(1);
  const TensorOptions options{.generator = &generator};
  const Tensor any_size = abs(arguments(DType::f32)), near_one = 1 + randn(any_size.shape(), options) * 1e-4;
  for (const Tensor& a : {any_size, near_one}) {  // Exponents that spread the results from 0 to infinity.
    const Tensor b = randn(a.shape(), options) * 50 / log(a);
    expect_accurate(pow(a, b), {a, b}, powl, 2);
    expect_accurate(pow(-a, round(b)), {-a, round(b)}, powl, 2);
  }
  for (const double b : {3.0, -1.0, 1.7}) {
    const Tensor a = arguments(DType::f32), exponent = full({}, b);
    expect_accurate(pow(a, b), {a, exponent}, powl, 2);
  }
  const Tensor subnormal = tensor({1e-45F, 3e-42F, 1e-39F}), third = full({}, 1.0 / 3);
  expect_accurate(pow(subnormal, third), {subnormal, third}, powl, 2);
}

TEST(Formulas, RemaindersAndQuotientsAreExact) {
  Generator generator(2);
  const auto integers = [&](int64_t bits) {
    const int64_t limit = int64_t{1} << bits;
    return randint(-limit, limit - 1, {4096}, {.generator = &generator});
  };
  for (const auto& [a_bits, b_bits] :
       {std::pair(6, 2), {20, 10}, {53, 3}, {62, 2}, {62, 30}, {62, 49}, {62, 55}}) {
    const Tensor b = integers(b_bits) * 2 + 1;
    const Tensor a = cat({tensor(Ints{INT64_MIN + 1, INT64_MAX}), integers(a_bits).slice(0, 2)});
    const Ints x = a.to_vector<int64_t>(), y = b.to_vector<int64_t>();
    const Ints quotients = floor_divide(a, b).to_vector<int64_t>(),
               remainders = remainder(a, b).to_vector<int64_t>();
    for (size_t i = 0; i < x.size(); ++i) {
      const bool needs_adjustment = x[i] % y[i] != 0 && (x[i] < 0) != (y[i] < 0);
      ASSERT_EQ(quotients[i], x[i] / y[i] - static_cast<int>(needs_adjustment)) << x[i] << " // " << y[i];
      ASSERT_EQ(remainders[i], x[i] % y[i] + (needs_adjustment ? y[i] : 0)) << x[i] << " % " << y[i];
    }
  }
  for (const DType dtype :
       {DType::f32, DType::f64}) {  // Near multiples, where a quotient rounds the wrong way.
    const Tensor b = randn({4096}, {dtype, {}, &generator}), a = integers(20).to(dtype) * b;
    const auto exact_remainder = [](Long x, Long y) {
      return fmodl(x, y) + ((fmodl(x, y) < 0) != (y < 0) && fmodl(x, y) != 0 ? y : 0);
    };
    expect_accurate(remainder(a, b), {a, b}, exact_remainder, 0.5);
    expect_accurate(
        floor_divide(a, b), {a, b}, [&](Long x, Long y) { return rintl((x - exact_remainder(x, y)) / y); }, 0);
  }
}

TEST(Formulas, SignOfZeroQuotientIsIndependentOfOtherLanes) {
  const auto many = [](const Tensor& x) { return x.unsqueeze(0).expand({16, 4}).flatten(); };
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Tensor a = tensor({-0.0, 0.0, 1.0, -1.0}).to(dtype), b = tensor({2.0, -2.0, 2.0, -2.0}).to(dtype);
    const Tensor expected = tensor({-0.0, -0.0, 0.0, 0.0}).to(dtype), zero = zeros({1}, {dtype});
    EXPECT_TRUE(same_bits(floor_divide(many(a), many(b)), many(expected)));
    EXPECT_TRUE(same_bits(floor_divide(cat({zero, a}, 0), cat({zero, b}, 0)).slice(0, 1), expected));
  }
}

TEST(Formulas, FloorDivisionIsPythons) {
  EXPECT_TRUE(
      near(floor_divide(tensor({1.0, -1.0, 7.5, 1.0, -1.0, 0.0}), tensor({0.1, kInf, -2.0, 0.0, 0.0, 0.0})),
           tensor({9.0, -1.0, -4.0, kInf, -kInf, kNan}), 0, 0));
}

TEST(Formulas, MaskedScoresVanishExactly) {
  for (const DType dtype : {DType::bf16, DType::f32, DType::f64}) {
    const Tensor x = tensor({-kInf, -1e4}, {}, {dtype});
    EXPECT_TRUE(same_bits(exp(x), zeros_like(x)));
    EXPECT_TRUE(same_bits(sigmoid(x), zeros_like(x)));
    EXPECT_TRUE(same_bits(sigmoid(-x), ones_like(x)));
    EXPECT_TRUE(same_bits(tanh(-x), ones_like(x)));
    EXPECT_TRUE(same_bits(softmax(x), tensor({0, 1}, {}, {dtype})));
  }
}

TEST(Formulas, ActivationsHaveFiniteDerivativesAtLargeInputs) {
  using Activation = Tensor (*)(Tensor);
  const Activation unit_elu = [](Tensor x) { return elu(std::move(x)); };
  for (const Activation f :
       std::initializer_list<Activation>{softplus, silu, gelu, gelu_tanh, relu, unit_elu}) {
    const Tensor x = tensor({-1e4F, -200.0F, 200.0F, 1e4F}).requires_grad_();
    const Tensor slope = grad({f(x).sum()}, {x}, {.create_graph = true})[0];
    EXPECT_TRUE(near(slope, tensor({0, 0, 1, 1}), 0, 1e-6));
    EXPECT_TRUE(near(grad({f(x).sum()}, {x})[0], slope, 0, 1e-6));
    EXPECT_TRUE(near(grad({(slope + x).sum()}, {x})[0], ones_like(x), 0, 1e-6));
  }
}

TEST(Formulas, AnElementDoesNotDependOnItsPositionOrNeighbours) {
  const Tensor x = arguments(DType::f32);
  for (const auto f : std::initializer_list<Tensor (*)(Tensor)>{exp, log, sin, tanh, erf, gelu, softplus}) {
    EXPECT_TRUE(near(f(x.slice(0, 5, -1, 3)), f(x).slice(0, 5, -1, 3), 0, 0));
  }
}

TEST(Formulas, IntegersAreExactAndWrap) {
  const int64_t big = (int64_t{1} << 60) + 1;
  const Tensor x = tensor(Ints{big, -7});
  EXPECT_EQ((x * 3 + 1).to_vector<int64_t>(), (Ints{3 * big + 1, -20}));
  EXPECT_EQ(floor_divide(x, -2).to_vector<int64_t>(), (Ints{-(big / 2) - 1, 3}));
  EXPECT_EQ(remainder(x, -2).to_vector<int64_t>(), (Ints{-1, -1}));
  EXPECT_EQ((x == big - 1).to_vector<bool>(), (std::vector{false, false}));
  EXPECT_EQ(masked_fill(x, x < 0, 2.0).to_vector<int64_t>(), (Ints{big, 2}));
  EXPECT_EQ(sum(x).item<int64_t>(), big - 7);
  EXPECT_EQ(pow(tensor(Ints{3}), 39).item<int64_t>(), 4'052'555'153'018'976'267);
  EXPECT_EQ(pow(tensor({2, 1, -1, -1}), tensor({-1, -2, -3, -2})).to_vector<int64_t>(), (Ints{0, 1, -1, 1}));

  const Tensor lowest = full({}, INT64_MIN);
  EXPECT_EQ(floor_divide(lowest, -1).item<int64_t>(), INT64_MIN);
  EXPECT_EQ(remainder(lowest, -1).item<int64_t>(), 0);
  EXPECT_EQ(clamp_max(lowest, 0).item<int64_t>(), INT64_MIN);
  EXPECT_EQ((full({}, INT32_MAX, {DType::i32}) + 1).item<int64_t>(), INT32_MIN);
  EXPECT_EQ((full({}, 200, {DType::u8}) * 2).item<int64_t>(), 144);
  EXPECT_EQ(sum(full({300}, 255, {DType::u8})).item<int64_t>(), 76'500);
  EXPECT_TRUE(
      same_bits(tensor({true, true, false}) + tensor({true, false, false}), tensor({true, true, false})));
}

TEST(Formulas, HalvesCompareWithANumberRoundedLikeThem) {
  EXPECT_TRUE((full({1}, 0.1, {DType::bf16}) == 0.1).item<bool>());
  EXPECT_TRUE((full({1}, 0.1) == 0.1).item<bool>());
  EXPECT_TRUE(isfinite(full({1}, 65504, {DType::f16})).item<bool>());
  EXPECT_EQ((full({1}, 0x1p-10, {DType::f16}) * 0x1p20).item(), 1024) << "arithmetic keeps the number in f32";
}

}  // namespace
}  // namespace cairn::test
