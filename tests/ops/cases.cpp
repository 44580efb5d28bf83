#include "tests/ops/cases.h"

#include <numeric>
#include <random>
#include <sstream>
#include <utility>

#include "tests/support/device.h"

namespace cairn::test {
namespace {

constexpr int64_t kPermutationSize = 256;
/// Enough elements for several of a kernel's blocks on each of two threads.
constexpr int64_t kLarge = 40'000;

/// The numbers 0 to 255, shuffled again and again. It owes nothing to the library's random numbers, and nothing
/// to std::shuffle, which differs between standard libraries.
const Tensor& get_permutations() {
  static const Tensor all = [] {
    std::vector<uint8_t> values(kMaxWeights);
    std::iota(values.begin(), values.end(), 0);
    std::mt19937 random(1);
    for (int64_t i = 0; i < kMaxWeights; ++i)
      std::swap(values[i], values[i - random() % (i % kPermutationSize + 1)]);
    return tensor(values, {}, {DType::f64});
  }();
  return all;
}

Tensor draw(int64_t start, const Shape& shape) {
  return get_permutations().slice(0, start, start + shape.product()).reshape(shape);
}

Tensor real(const Tensor& codes) { return (codes * 2 - 255) / 128; }

int64_t get_axis_size(char axis, const Sizes& sizes) { return axis <= '9' ? axis - '0' : sizes.at(axis - 'a'); }

struct Input {
  std::string kind;
  Shape shape;
};

std::vector<Input> parse(const Case& row, const Sizes& sizes) {
  std::vector<Input> inputs;
  std::istringstream words{std::string(row.inputs)};
  for (std::string word; words >> word;) {
    const size_t colon = word.find(':');
    inputs.push_back({word.substr(0, colon), {}});
    for (const char axis : word.substr(colon + 1)) inputs.back().shape.push_back(get_axis_size(axis, sizes));
  }
  return inputs;
}

int64_t largest_input(const Case& row, const Sizes& sizes) {
  int64_t largest = 0;
  for (const Input& input : parse(row, sizes)) largest = std::max(largest, input.shape.product());
  return largest;
}

}  // namespace

Tensor weights(const Shape& shape) { return real(draw(0, shape)); }

Tensors make_inputs(const Case& row, const Sizes& sizes) {
  Tensors inputs;
  int64_t start = 7 * kPermutationSize;
  for (const auto& [kind, shape] : parse(row, sizes)) {
    const Tensor codes = draw(std::exchange(start, start + shape.product()), shape);
    if (kind == "real") {
      inputs.push_back(real(codes));
    } else if (kind == "pos") {
      inputs.push_back((remainder(codes, 96) * 2 + 65) / 128);
    } else if (kind == "unit") {
      inputs.push_back((remainder(codes, 128) * 2 + 1) / 256);
    } else if (kind == "int") {
      inputs.push_back(((remainder(codes, 9) + 1) * sign(real(codes))).to(DType::i64));
    } else if (kind == "mask") {
      inputs.push_back(remainder(codes, 3) != 0);
    } else {
      check(kind.starts_with("idx<"), "{}: unknown kind of input '{}'", row.name, kind);
      const Tensor fraction = (codes + draw(start, shape) / kPermutationSize) / kPermutationSize;
      inputs.push_back((fraction * get_axis_size(kind.back(), sizes)).to(DType::i64));
    }
  }
  return inputs;
}

Device device() { return test_device(); }

std::vector<Sizes> other_sizes(const Case& row) {
  std::vector<Sizes> list;
  for (size_t size_index = 0; size_index < kSmall.size(); ++size_index) {
    Sizes sizes = kSmall;
    sizes[size_index] = 0;
    const std::vector<Input> inputs = parse(row, sizes);
    if (std::none_of(inputs.begin(), inputs.end(), [](const Input& in) { return in.shape.contains(0); }))
      continue;
    list.push_back(sizes);
    sizes[size_index] = 1;
    list.push_back(sizes);
    while (largest_input(row, sizes) < kLarge) sizes[size_index] = (sizes[size_index] * 9 / 8 + 2) | 1;
    list.push_back(sizes);
  }
  list.push_back({7, 19, 37, 17});
  return list;
}

}  // namespace cairn::test
