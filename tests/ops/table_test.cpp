// The checks that every row of the table gets. Set CAIRN_TEST_DEVICE to run them on another device.
#include <cmath>
#include <cstdlib>
#include <set>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/engine.h"
#include "cairn/autograd/gradcheck.h"
#include "cairn/checkpoint/checkpoint.h"
#include "cairn/tensor/safetensors.h"
#include "tests/ops/cases.h"
#include "tests/support/support.h"

namespace cairn::test {

void PrintTo(const Case& row, std::ostream* out) { *out << row.torch; }

namespace {

std::vector<Case> all_cases() {
  std::vector<Case> rows = elementwise_cases();
  for (const auto& family : {structural_cases(), network_cases(), image_cases()})
    rows.insert(rows.end(), family.begin(), family.end());
  return rows;
}

const NamedArrays& fixtures() {
  static const NamedArrays arrays = read_safetensors(fixture("ops.safetensors"));
  return arrays;
}

Tensor from_pytorch(const Case& row, std::string_view part) {
  const auto found = fixtures().find(fmt::format("{}/{}", row.name, part));
  check(found != fixtures().end(), "{} has no fixture: run tests/fixtures/make_op_fixtures.py", row.name);
  return Tensor(found->second);
}

/// How a tensor lies in memory. A broadcast repeats the first slice along an axis, and so changes the values.
enum class Form : uint8_t { contiguous, transposed, stepped, offset, broadcast_first, broadcast_last };

Tensor in_form(const Tensor& x, Form form) {
  if (x.numel() == 0 || (x.dim() == 0 && form != Form::offset)) return x;
  // The gaps hold values that would spoil any result.
  const auto make_filler = [&](const Shape& shape) {
    return full(shape, is_floating(x.dtype()) ? Scalar(std::nan("")) : Scalar(1 << 30), x.options());
  };
  switch (form) {
    case Form::contiguous:
      break;
    case Form::transposed:
      return x.transpose(0, -1).contiguous().transpose(0, -1);
    case Form::stepped:
      return stack({make_filler(x.shape()), x}, -1).select(-1, 1);
    case Form::offset:
      if (x.dim() == 0) return stack({make_filler({}), x})[1];
      return cat({make_filler(x.shape().with(-1, 1)), x, make_filler(x.shape().with(-1, 2))}, -1)
          .slice(-1, 1, -2);
    case Form::broadcast_first:
      return x.slice(0, 0, 1).expand(x.shape());
    case Form::broadcast_last:
      return x.slice(-1, 0, 1).expand(x.shape());
  }
  return x;
}

/// On the device under test, with the floating tensors as leaves of `dtype`.
Tensors as_leaves(Tensors inputs, DType dtype, Form form = Form::contiguous) {
  for (Tensor& x : inputs) {
    const bool floating = is_floating(x.dtype());
    x = in_form(x.detach().to(device()).to(floating ? dtype : x.dtype()).contiguous(), form)
            .requires_grad_(floating);
  }
  return inputs;
}

/// The gradients of the weighted outputs, one per floating input: zeros where there is none.
Tensors gradients(const Tensor& output, const Tensor& output_grad, const Tensors& inputs, bool create_graph) {
  Tensors leaves;
  std::copy_if(inputs.begin(), inputs.end(), std::back_inserter(leaves), std::mem_fn(&Tensor::requires_grad));
  Tensors result(leaves.size());
  if (output.requires_grad()) {
    result = grad({output}, leaves,
                  {.output_grads = {output_grad}, .create_graph = create_graph, .allow_unused = true});
  }
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!result[i].defined()) result[i] = zeros_like(leaves[i]);
  }
  return result;
}

Tensor make_output_gradient(const Tensor& output) {
  return weights(output.shape()).to(output.device()).to(output.dtype());
}

struct Pass {
  bool create_graph = false;
  Form gradient_form = Form::contiguous;  ///< Of the output's gradient.
  bool compact = false;  ///< Copies that gradient, to get the values of a form without its strides.
};

/// The output and, if that is floating, its gradients.
Tensors evaluate(const Case::Call& call, const Tensors& inputs, const Pass& pass = {}) {
  Tensors results{call(inputs)};
  if (!is_floating(results[0].dtype())) return results;
  const Tensor output_gradient = in_form(make_output_gradient(results[0]), pass.gradient_form);
  for (const Tensor& g : gradients(results[0], pass.compact ? output_gradient.contiguous() : output_gradient,
                                   inputs, pass.create_graph)) {
    results.push_back(g);
  }
  return results;
}

/// A few roundings of `dtype`, or for f64 the disagreement of two libraries.
double tolerance(DType dtype) {
  return dtype == DType::f64 ? 1e-11 : dtype == DType::f32 ? 1e-5 : dtype == DType::f16 ? 0x1p-8 : 0x1p-5;
}

/// Per result, a code for its shape and a weighted mean of its values. The fixture script has the same.
Tensor digest(const Tensors& results) {
  std::vector<double> numbers;
  for (const Tensor& result : results) {
    double code = 0;
    for (const int64_t size : result.shape()) code = code * 31 + static_cast<double>(size) + 1;
    const Tensor values = result.detach().to(Device{}).to(DType::f64);
    const Tensor coded = where(isnan(values), 3, where(isinf(values), 5 * sign(values), values));
    numbers.push_back(code);
    numbers.push_back(sum(coded * weights(values.shape())).item() / std::max(1.0, norm(coded).item()));
  }
  return tensor(numbers);
}

class OpTable : public testing::TestWithParam<Case> {
 protected:
  const Case& row = GetParam();
  const Tensors small = make_inputs(row, kSmall);

  Tensors expected() const {
    Tensors results{from_pytorch(row, "y")};
    if (!is_floating(results[0].dtype())) return results;
    int64_t start = 0;
    for (const Tensor& x : small) {
      if (!is_floating(x.dtype())) continue;
      results.push_back(from_pytorch(row, "dx").slice(0, start, start + x.numel()).reshape(x.shape()));
      start += x.numel();
    }
    return results;
  }

  /// Sums cancel, so an element may also err in proportion to the typical one. Where there are too few elements
  /// to tell that, a small input stands in for it.
  void expect_near(const Tensors& actual, const Tensors& expected, DType dtype) const {
    ASSERT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      const Tensor reference = expected[i].detach().to(device());
      const bool many = reference.numel() > 1000;
      const double rtol =
          is_floating(reference.dtype()) ? std::max(tolerance(dtype), tolerance(reference.dtype())) : 0;
      const double typical =
          std::sqrt(mean(square(where(isfinite(reference), reference, 0).to(DType::f64))).item());
      const double min_scale = row.trait == Trait::cancels && i > 0 ? 2 : (many ? 0 : 0.25);
      const double atol = rtol * std::max(min_scale, typical);
      // `near` is slow, but says where the difference is and lets NaNs match.
      if (many && actual[i].shape() == reference.shape() && allclose(actual[i], reference, rtol, atol))
        continue;
      EXPECT_TRUE(near(actual[i], reference, rtol, atol))
          << (i == 0 ? "the output" : fmt::format("gradient {}", i - 1));
    }
  }

 private:
  void SetUp() override { set_num_threads(3); }  // So that large inputs split, and unevenly, on any machine.
  void TearDown() override { set_num_threads(threads_); }

  int threads_ = num_threads();
};

TEST_P(OpTable, MatchesPyTorchFusedAndRecorded) {
  const Tensors reference = expected();
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::f16}) {
    for (const bool create_graph : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, create_graph {}", dtype, create_graph));
      const Tensors results = evaluate(row.call, as_leaves(small, dtype), {create_graph});
      expect_near(results, reference, dtype);
      const DType follows = row.trait == Trait::widens ? compute_dtype(dtype) : dtype;
      EXPECT_EQ(results[0].dtype(), reference[0].dtype() == DType::f64 ? follows : reference[0].dtype());
      for (size_t i = 1; i < results.size(); ++i) EXPECT_EQ(results[i].dtype(), dtype);
    }
  }
  const Autocast mixed(DType::bf16);
  expect_near(evaluate(row.call, as_leaves(small, DType::f32)), reference, DType::bf16);
}

TEST_P(OpTable, ComputesEachGradientSeparately) {
  const Tensors reference = expected();
  const Tensors leaves = as_leaves(small, DType::f64);
  for (size_t i = 0, next = 1; i < leaves.size() && reference.size() > 1; ++i) {
    if (!leaves[i].requires_grad()) continue;
    SCOPED_TRACE(fmt::format("input {}", i));
    Tensors inputs = leaves;
    for (Tensor& x : inputs) x = x.detach();
    inputs[i] = leaves[i];
    expect_near(evaluate(row.call, inputs), {reference[0], reference[next]}, DType::f64);
    expect_near(evaluate(row.call, inputs, {.create_graph = true}), {reference[0], reference[next++]},
                DType::f64);
  }
  const NoGrad no_grad;
  expect_near({row.call(leaves)}, {reference[0]}, DType::f64);
}

TEST_P(OpTable, MatchesFiniteDifferences) {
  const Tensors leaves = as_leaves(small, DType::f64);
  const Tensor output = row.call(leaves);
  if (output.dtype() == DType::f64) {
    EXPECT_NO_THROW(gradcheck(row.call, leaves, {.order = 2, .rtol = 1e-6, .atol = 1e-7}));
  } else {
    EXPECT_FALSE(output.requires_grad());
  }
}

TEST_P(OpTable, AcceptsAnyStridesAndDoesNotModifyInputs) {
  const auto view_storage = [](const Tensor& x) {
    return Tensor(x.array().view(Layout::contiguous({x.array().storage()->count()})).copy(x.dtype()));
  };
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16}) {
    for (const Form form : {Form::contiguous, Form::transposed, Form::stepped, Form::offset,
                            Form::broadcast_first, Form::broadcast_last}) {
      // Each input in that form on its own, then all of them.
      for (size_t only = small.size() == 1 ? 1 : 0; only <= small.size(); ++only) {
        SCOPED_TRACE(fmt::format("{}, form {}, input {}", dtype, static_cast<int>(form), only));
        Tensors inputs = as_leaves(small, dtype, only == small.size() ? form : Form::contiguous);
        if (only < small.size()) inputs[only] = as_leaves({small[only]}, dtype, form)[0];
        Tensors before;
        for (const Tensor& x : inputs) before.push_back(view_storage(x));

        expect_near(evaluate(row.call, inputs, {.gradient_form = form}),
                    evaluate(row.call, as_leaves(inputs, dtype), {.gradient_form = form, .compact = true}),
                    dtype);
        for (size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(same_bits(view_storage(inputs[i]), before[i]));
      }
    }
  }
}

TEST_P(OpTable, AcceptsEmptyOddAndLargeSizes) {
  const std::vector<Sizes> list = other_sizes(row);
  const Tensor digests = from_pytorch(row, "sizes");
  ASSERT_EQ(digests.size(0), std::ssize(list));
  for (int64_t i = 0; i < std::ssize(list); ++i) {
    SCOPED_TRACE(fmt::format("sizes {}", Dims(list[i].begin(), list[i].end())));
    const Tensors inputs = make_inputs(row, list[i]);
    const bool pytorch_rejects = digests[i][0].item() < 0;
    Tensors reference;
    try {
      reference = evaluate(row.call, as_leaves(inputs, DType::f64));
      stream(device()).synchronize();  // An accelerator reports a bad index only now.
    } catch (const Error& error) {
      EXPECT_TRUE(pytorch_rejects) << error.what();
      continue;
    }
    if (!pytorch_rejects) {
      EXPECT_TRUE(near(digest(reference), digests[i], 0, reference[0].dtype() == DType::f32 ? 1e-6 : 1e-9));
    }
    const Form form = i % 2 == 0 ? Form::transposed : Form::offset;
    expect_near(evaluate(row.call, as_leaves(inputs, DType::f32, form), {.gradient_form = form}), reference,
                DType::f32);
    expect_near(evaluate(row.call, as_leaves(inputs, DType::bf16)), reference, DType::bf16);
  }
}

TEST_P(OpTable, IsBitForBitTheSameUnderCheckpoint) {
  // The op's inputs are made in the region and its output is saved there, so backward must replay all of them.
  const auto model = [&](Tensors inputs) {
    for (Tensor& x : inputs) x = where(full({}, true, {.device = x.device()}), x, x);
    const Tensor y = row.call(inputs);
    return mul_add(y, y, y) * ones({}, {DType::f32, y.device()}).requires_grad_();
  };
  const auto run = [&](const Tensors& leaves, bool checkpointed) {
    const auto forward = [&] { return checkpointed ? checkpoint(model, leaves) : model(leaves); };
    Tensors results{forward()};
    const Tensor output_gradient = make_output_gradient(results[0]);
    for (const Tensor& g : gradients(results[0], output_gradient, leaves, false)) results.push_back(g);
    Tensor penalty = zeros({}, {.device = device()});
    for (const Tensor& g : gradients(forward(), output_gradient, leaves, true)) {
      results.push_back(g);
      penalty += sum_of_squares(g);
    }
    for (const Tensor& g : gradients(penalty, {}, leaves, false)) results.push_back(g);
    return results;
  };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const Form form : {Form::contiguous, Form::transposed}) {
      SCOPED_TRACE(fmt::format("{}, form {}", dtype, static_cast<int>(form)));
      const Tensors leaves = as_leaves(small, dtype, form);
      const int64_t baseline = memory_stats(device()).total.live;
      {
        const Tensors expected_results = run(leaves, false), replayed = run(leaves, true);
        for (size_t i = 0; i < expected_results.size(); ++i)
          EXPECT_TRUE(same_bits(replayed[i], expected_results[i])) << "result " << i;
      }
      EXPECT_EQ(memory_stats(device()).total.live, baseline);
    }
  }
}

TEST_P(OpTable, ItsOpsCanBeNamedInAPolicy) {
  const Tensors leaves = as_leaves(small, DType::f32, Form::transposed);
  const auto name_each = [](const OpInfo& op) {
    EXPECT_EQ(OpName(op.name).text(), op.name);
    return Action::keep;
  };
  EXPECT_NO_THROW(checkpoint({.policy = name_each}, row.call, leaves));
}

INSTANTIATE_TEST_SUITE_P(, OpTable, testing::ValuesIn(all_cases()),
                         [](const auto& test) { return std::string(test.param.name); });

/// Writes what make_op_fixtures.py needs: each row's expression and, for every set of sizes, its inputs.
void export_cases(const std::filesystem::path& directory) {
  write_safetensors(directory / "weights", {{"weights", weights({kMaxWeights}).array()}});
  for (const Case& row : all_cases()) {
    std::vector<Sizes> list = other_sizes(row);
    list.insert(list.begin(), kSmall);
    NamedArrays arrays;
    for (size_t set = 0; set < list.size(); ++set) {
      const Tensors inputs = as_leaves(make_inputs(row, list[set]), DType::bf16);
      for (size_t i = 0; i < inputs.size(); ++i) arrays[fmt::format("{:02}/{}", set, i)] = inputs[i].array();
    }
    write_safetensors(directory / fmt::format("{}.case", row.name), arrays,
                      {{"torch", std::string(row.torch)}});
  }
}

TEST(OpFixtures, ContainExactlyTheRowsOfTheTable) {
  if (const char* directory = std::getenv("CAIRN_EXPORT_OP_CASES")) return export_cases(directory);
  std::multiset<std::string> rows, stored;
  for (const Case& row : all_cases()) rows.insert(fmt::format("{}/y", row.name));
  for (const auto& [name, array] : fixtures()) {
    if (name.ends_with("/y")) stored.insert(name);
  }
  EXPECT_EQ(rows, stored);
}

}  // namespace
}  // namespace cairn::test
