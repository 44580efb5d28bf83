// Every elementwise op, with its derivatives, written once.
//
// A formula is generic in its number type. A back end instantiates `value`, `da`, `db` and `dc` with its
// vectors and gets a forward kernel and fused backward kernels. Autograd instantiates the derivatives with
// `Tensor` when the backward pass is itself recorded, and gets higher derivatives. The functions are
// constexpr because that lets GPU kernels call them.
//
// `reads` says, for each argument, what its derivative takes after the incoming gradient `g`: some of the
// arguments A, B, C and the result Y, in that order. Only those are saved for backward.
//
// To add an op: write its formula, add it to `All`, and declare it in autograd/ops/elementwise.h.
#pragma once

#include <array>
#include <cstdint>
#include <numbers>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

namespace cairn::formula {

enum Reads : uint8_t {
  G = 0,  ///< Only the incoming gradient.
  A = 1,
  B = 2,
  C = 4,
  Y = 8,
  Pass = 16,   ///< The gradient passes through unchanged.
  Never = 32,  ///< The argument has no gradient.
};

enum class Kind : uint8_t {
  real,        ///< Integer arguments give an f32 result.
  arithmetic,  ///< Defined on integers too.
  predicate,   ///< The same, with a bool result.
};

struct Info {
  std::string_view name;
  Kind kind;
  int arity;
  std::array<int, 3> reads{Never, Never, Never};
};

// clang-format off
struct Copy {
  static constexpr Info info{"copy", Kind::arithmetic, 1, {Pass}};
  static constexpr auto value(auto a) { return a; }
};

// Arithmetic

struct Add {
  static constexpr Info info{"add", Kind::arithmetic, 2, {Pass, Pass}};
  static constexpr auto value(auto a, auto b) { return a + b; }
};
struct Sub {
  static constexpr Info info{"sub", Kind::arithmetic, 2, {Pass, G}};
  static constexpr auto value(auto a, auto b) { return a - b; }
  static constexpr auto db(auto g) { return -g; }
};
struct Mul {
  static constexpr Info info{"mul", Kind::arithmetic, 2, {B, A}};
  static constexpr auto value(auto a, auto b) { return a * b; }
  static constexpr auto da(auto g, auto b) { return g * b; }
  static constexpr auto db(auto g, auto a) { return g * a; }
};
struct Div {
  static constexpr Info info{"div", Kind::real, 2, {B, A | B}};
  static constexpr auto value(auto a, auto b) { return a / b; }
  static constexpr auto da(auto g, auto b) { return g / b; }
  static constexpr auto db(auto g, auto a, auto b) { return -g * (a / b / b); }
};
struct MulAdd {
  static constexpr Info info{"mul_add", Kind::arithmetic, 3, {B, A, Pass}};
  static constexpr auto value(auto a, auto b, auto c) { return a * b + c; }
  static constexpr auto da(auto g, auto b) { return g * b; }
  static constexpr auto db(auto g, auto a) { return g * a; }
};
struct FloorDivide {
  static constexpr Info info{"floor_divide", Kind::arithmetic, 2, {G, G}};
  static constexpr auto value(auto a, auto b) { return floor_divide(a, b); }
  static constexpr auto da(auto g) { return zeros_like(g); }
  static constexpr auto db(auto g) { return zeros_like(g); }
};
struct Remainder {
  static constexpr Info info{"remainder", Kind::arithmetic, 2, {Pass, A | B}};
  static constexpr auto value(auto a, auto b) { return remainder(a, b); }
  static constexpr auto db(auto g, auto a, auto b) { return -g * floor_divide(a, b); }
};
struct Pow {
  static constexpr Info info{"pow", Kind::arithmetic, 2, {A | B, A | B}};
  static constexpr auto value(auto a, auto b) { return pow(a, b); }
  // At 0 the textbook forms are 0 * inf; the limits are 0.
  static constexpr auto da(auto g, auto a, auto b) {
    return g * b * pow(where(b == 0, where(a == 0, 1, a), a), b - 1);
  }
  static constexpr auto db(auto g, auto a, auto b) {
    return g * pow(a, b) * log(where(a == 0, where(b >= 0, 1, a), a));
  }
};
struct Maximum {  // NaN propagates, and a tie splits the gradient.
  static constexpr Info info{"maximum", Kind::arithmetic, 2, {A | B, A | B}};
  static constexpr auto value(auto a, auto b) { return where(a > b, a, where(isnan(a), a, b)); }
  static constexpr auto da(auto g, auto a, auto b) { return where(a < b, 0, where(a == b, g * 0.5, g)); }
  static constexpr auto db(auto g, auto a, auto b) { return da(g, b, a); }
};
struct Minimum {
  static constexpr Info info{"minimum", Kind::arithmetic, 2, {A | B, A | B}};
  static constexpr auto value(auto a, auto b) { return where(a < b, a, where(isnan(a), a, b)); }
  static constexpr auto da(auto g, auto a, auto b) { return Maximum::da(g, b, a); }
  static constexpr auto db(auto g, auto a, auto b) { return Maximum::da(g, a, b); }
};
struct Clamp {  // On a bound, `x` receives the entire gradient.
  static constexpr Info info{"clamp", Kind::arithmetic, 3, {A | B | C, A | B | C, A | B | C}};
  static constexpr auto value(auto x, auto low, auto high) {
    return Minimum::value(Maximum::value(x, low), high);
  }
  static constexpr auto da(auto g, auto x, auto low, auto high) {
    return where(x >= low, where(x <= high, g, 0), 0);
  }
  static constexpr auto db(auto g, auto x, auto low, auto high) {
    return where(x < low, where(low < high, g, 0), 0);
  }
  static constexpr auto dc(auto g, auto x, auto low, auto high) {
    return where(x > high, g, where(low > high, g, 0));
  }
};
struct Where {
  static constexpr Info info{"where", Kind::arithmetic, 3, {Never, A, A}};
  static constexpr auto value(auto condition, auto b, auto c) { return where(condition != 0, b, c); }
  static constexpr auto db(auto g, auto condition) { return where(condition != 0, g, 0); }
  static constexpr auto dc(auto g, auto condition) { return where(condition != 0, 0, g); }
};

// Predicates. `a > b` is `b < a`.

struct Equal {
  static constexpr Info info{"eq", Kind::predicate, 2};
  static constexpr auto value(auto a, auto b) { return a == b; }
};
struct NotEqual {
  static constexpr Info info{"ne", Kind::predicate, 2};
  static constexpr auto value(auto a, auto b) { return a != b; }
};
struct Less {
  static constexpr Info info{"lt", Kind::predicate, 2};
  static constexpr auto value(auto a, auto b) { return a < b; }
};
struct LessEqual {
  static constexpr Info info{"le", Kind::predicate, 2};
  static constexpr auto value(auto a, auto b) { return a <= b; }
};
struct And {
  static constexpr Info info{"logical_and", Kind::predicate, 2};
  static constexpr auto value(auto a, auto b) { return where(a != 0, b, 0) != 0; }
};
struct Or {
  static constexpr Info info{"logical_or", Kind::predicate, 2};
  static constexpr auto value(auto a, auto b) { return where(a != 0, 1, b) != 0; }
};

// Functions of one argument

struct Neg {
  static constexpr Info info{"neg", Kind::arithmetic, 1, {G}};
  static constexpr auto value(auto x) { return -x; }
  static constexpr auto da(auto g) { return -g; }
};
struct StepFunction {
  static constexpr auto da(auto g) { return zeros_like(g); }
};
struct Sign : StepFunction {
  static constexpr Info info{"sign", Kind::arithmetic, 1, {G}};
  static constexpr auto value(auto x) { return where(x > 0, 1, where(x < 0, -1, zeros_like(x))); }
};
struct Floor : StepFunction {
  static constexpr Info info{"floor", Kind::real, 1, {G}};
  static constexpr auto value(auto x) { return floor(x); }
};
struct Ceil : StepFunction {
  static constexpr Info info{"ceil", Kind::real, 1, {G}};
  static constexpr auto value(auto x) { return -floor(-x); }
};
struct Round : StepFunction {
  static constexpr Info info{"round", Kind::real, 1, {G}};
  static constexpr auto value(auto x) { return round(x); }
};
struct Abs {
  static constexpr Info info{"abs", Kind::arithmetic, 1, {A}};
  static constexpr auto value(auto x) { return abs(x); }
  static constexpr auto da(auto g, auto x) { return where(x > 0, g, where(x < 0, -g, 0)); }
};
struct Square {
  static constexpr Info info{"square", Kind::arithmetic, 1, {A}};
  static constexpr auto value(auto x) { return x * x; }
  static constexpr auto da(auto g, auto x) { return g * (x * 2); }
};
struct Cube {
  static constexpr Info info{"pow", Kind::real, 1, {A}};
  static constexpr auto value(auto x) { return x * x * x; }
  static constexpr auto da(auto g, auto x) { return g * (x * x * 3); }
};
struct Sqrt {
  static constexpr Info info{"sqrt", Kind::real, 1, {Y}};
  static constexpr auto value(auto x) { return sqrt(x); }
  static constexpr auto da(auto g, auto y) { return g / (y * 2); }
};
struct Rsqrt {
  static constexpr Info info{"rsqrt", Kind::real, 1, {Y}};
  static constexpr auto value(auto x) { return 1 / sqrt(x); }
  static constexpr auto da(auto g, auto y) { return g * (y * y * y * -0.5); }
};
struct Exp {
  static constexpr Info info{"exp", Kind::real, 1, {Y}};
  static constexpr auto value(auto x) { return exp(x); }
  static constexpr auto da(auto g, auto y) { return g * y; }
};
struct Expm1 {
  static constexpr Info info{"expm1", Kind::real, 1, {Y}};
  static constexpr auto value(auto x) { return expm1(x); }
  static constexpr auto da(auto g, auto y) { return g * (y + 1); }
};
struct Log {
  static constexpr Info info{"log", Kind::real, 1, {A}};
  static constexpr auto value(auto x) { return log(x); }
  static constexpr auto da(auto g, auto x) { return g / x; }
};
struct Log1p {
  static constexpr Info info{"log1p", Kind::real, 1, {A}};
  static constexpr auto value(auto x) { return log1p(x); }
  static constexpr auto da(auto g, auto x) { return g / (x + 1); }
};
struct Sin {
  static constexpr Info info{"sin", Kind::real, 1, {A}};
  static constexpr auto value(auto x) { return sin(x); }
  static constexpr auto da(auto g, auto x) { return g * cos(x); }
};
struct Cos {
  static constexpr Info info{"cos", Kind::real, 1, {A}};
  static constexpr auto value(auto x) { return cos(x); }
  static constexpr auto da(auto g, auto x) { return -g * sin(x); }
};
struct Tan {
  static constexpr Info info{"tan", Kind::real, 1, {Y}};
  static constexpr auto value(auto x) { return sin(x) / cos(x); }
  static constexpr auto da(auto g, auto y) { return g * (y * y + 1); }
};
struct Erf {
  static constexpr Info info{"erf", Kind::real, 1, {A}};
  static constexpr auto value(auto x) { return erf(x); }
  static constexpr auto da(auto g, auto x) { return g * exp(-x * x) * (2 * std::numbers::inv_sqrtpi); }
};

// Activations

struct Tanh {
  static constexpr Info info{"tanh", Kind::real, 1, {Y}};
  static constexpr auto value(auto x) { return tanh(x); }
  static constexpr auto da(auto g, auto y) { return g * (1 - y * y); }
};
struct Sigmoid {
  static constexpr Info info{"sigmoid", Kind::real, 1, {Y}};
  static constexpr auto value(auto x) { return sigmoid(x); }
  static constexpr auto da(auto g, auto y) { return g * (y * (1 - y)); }
};
struct Relu {
  static constexpr Info info{"relu", Kind::arithmetic, 1, {Y}};
  static constexpr auto value(auto x) { return where(x <= 0, 0, x); }
  static constexpr auto da(auto g, auto y) { return where(y <= 0, 0, g); }
};
struct LeakyRelu {
  static constexpr Info info{"leaky_relu", Kind::real, 2, {A | B, Never}};
  static constexpr auto value(auto x, auto slope) { return where(x > 0, x, x * slope); }
  static constexpr auto da(auto g, auto x, auto slope) { return where(x > 0, g, g * slope); }
};
struct Elu {
  static constexpr Info info{"elu", Kind::real, 2, {A | B, Never}};
  static constexpr auto value(auto x, auto alpha) { return where(x > 0, x, alpha * expm1(x)); }
  static constexpr auto da(auto g, auto x, auto alpha) {
    return g * where(x > 0, 1, alpha * exp(where(x > 0, 0, x)));
  }
};
struct Softplus {
  static constexpr Info info{"softplus", Kind::real, 1, {A}};
  static constexpr auto value(auto x) { return Relu::value(x) + log1p(exp(-abs(x))); }
  static constexpr auto da(auto g, auto x) { return g * sigmoid(x); }
};
struct Silu {
  static constexpr Info info{"silu", Kind::real, 1, {A}};
  static constexpr auto value(auto x) { return x * sigmoid(x); }
  static constexpr auto da(auto g, auto x) {
    const auto s = sigmoid(x);
    return g * (s * (1 + x * (1 - s)));
  }
};
struct SwiGlu {
  static constexpr Info info{"swiglu", Kind::real, 2, {A | B, A}};
  static constexpr auto value(auto gate, auto up) { return Silu::value(gate) * up; }
  static constexpr auto da(auto g, auto gate, auto up) { return Silu::da(g * up, gate); }
  static constexpr auto db(auto g, auto gate) { return g * Silu::value(gate); }
};
struct Gelu {
  static constexpr Info info{"gelu", Kind::real, 1, {A}};
  static constexpr double kDensityAtZero = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  static constexpr auto cdf(auto x) { return 0.5 * erf(x * (std::numbers::sqrt2 / 2)) + 0.5; }
  static constexpr auto value(auto x) { return x * cdf(x); }
  static constexpr auto da(auto g, auto x) { return g * (cdf(x) + x * exp(x * x * -0.5) * kDensityAtZero); }
};
struct GeluTanh {  // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps the small tail accurate.
  static constexpr Info info{"gelu_tanh", Kind::real, 1, {A}};
  static constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr double kCubic = kLinear * 0.044715;
  static constexpr auto gate(auto x) { return sigmoid(x * (x * x * kCubic + kLinear)); }
  static constexpr auto value(auto x) { return x * gate(x); }
  static constexpr auto da(auto g, auto x) {
    const auto s = gate(x);
    return g * (s + x * s * (1 - s) * (x * x * (3 * kCubic) + kLinear));
  }
};

// Losses

struct LogisticLoss {  // No term is negative, so a small loss is not lost to cancellation.
  static constexpr Info info{"binary_cross_entropy_with_logits", Kind::real, 2, {A | B, A}};
  static constexpr auto value(auto x, auto y) {
    const auto weight = where(x > 0, 1 - y, -y);
    return where(weight == 0, 0, x) * weight + log1p(exp(-abs(x)));  // An infinite logit times 0 is 0.
  }
  static constexpr auto da(auto g, auto x, auto y) {
    const auto min_probability = sigmoid(where(x > 0, -x, x));
    return g * where(x > 0, (1 - y) - min_probability, min_probability - y);
  }
  static constexpr auto db(auto g, auto x) { return -g * x; }
};

// Random ops. Arguments named u and v are uniform in [0, 1), generated on the fly.

struct Dropout {
  static constexpr Info info{"dropout", Kind::real, 3, {B | C, Never, Never}};
  static constexpr auto value(auto x, auto u, auto p) { return x * where(u >= p, 1 / (1 - p), 0); }
  static constexpr auto da(auto g, auto u, auto p) { return value(g, u, p); }
};
struct Normal {  // Box and Muller's transform.
  static constexpr Info info{"randn", Kind::real, 2};
  static constexpr auto value(auto u, auto v) {
    return sqrt(log(1 - u) * -2) * cos(v * (2 * std::numbers::pi));
  }
};
// clang-format on

using All =
    std::tuple<Copy, Add, Sub, Mul, Div, MulAdd, FloorDivide, Remainder, Pow, Maximum, Minimum, Clamp, Where,
               Equal, NotEqual, Less, LessEqual, And, Or, Neg, Sign, Floor, Ceil, Round, Abs, Square, Cube,
               Sqrt, Rsqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tan, Erf, Tanh, Sigmoid, Relu, LeakyRelu, Elu,
               Softplus, Silu, SwiGlu, Gelu, GeluTanh, LogisticLoss, Dropout, Normal>;

/// A formula's index in `All`, which identifies it to the back ends.
template <class F, int I = 0>
constexpr int id() {
  if constexpr (std::is_same_v<F, std::tuple_element_t<I, All>>) {
    return I;
  } else {
    return id<F, I + 1>();
  }
}

/// An array of `make(F{})` for every formula, indexed by id.
constexpr auto table(auto make) {
  return std::apply([&](auto... formulas) { return std::array{make(formulas)...}; }, All{});
}

inline constexpr auto kInfo = table([](auto formula) { return formula.info; });

/// A kernel evaluates one part of a formula: its value, or the derivative for argument 0, 1 or 2.
inline constexpr int kValue = -1;

constexpr bool has_part(const Info& info, int part) {
  return part == kValue || (part < info.arity && info.reads[part] < Pass);
}

/// Whether there is a kernel for a part in the compute type `T`.
template <class T>
constexpr bool is_defined(const Info& info, int part) {
  return std::is_floating_point_v<T> ? has_part(info, part) : part == kValue && info.kind != Kind::real;
}

constexpr int operand_count(const Info& info, int part) {
  return part == kValue ? info.arity : 1 + __builtin_popcount(info.reads[part]);
}
inline constexpr int kMaxOperands = 4;

/// Evaluates a part of `F` on the operands `get(0)`, `get(1)` and so on.
template <class F, int Part>
constexpr auto evaluate(auto get) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    if constexpr (Part == kValue) return F::value(get(I)...);
    if constexpr (Part == 0) return F::da(get(I)...);
    if constexpr (Part == 1) return F::db(get(I)...);
    if constexpr (Part == 2) return F::dc(get(I)...);
  }
  (std::make_index_sequence<operand_count(F::info, Part)>());
}

}  // namespace cairn::formula
