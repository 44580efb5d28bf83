// Windows and documents in attention, against a dense mask. Set CAIRN_TEST_DEVICE to run them on another
// device.
#include <random>

#include "cairn/autograd/engine.h"
#include "cairn/autograd/ops.h"
#include "cairn/autograd/profiler.h"
#include "tests/ops/cases.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

/// The visibility that `options` describe, element by element, as a [B, 1, Tq, Tk] mask.
Tensor make_dense_mask(const AttentionOptions& options, int64_t batch_size, int64_t query_count,
                       int64_t key_count) {
  std::vector<int64_t> documents;
  for (const int64_t length : options.document_lengths)
    documents.insert(documents.end(), length, std::ssize(documents));
  std::vector<int64_t> visible;
  for (int64_t row = 0; row < batch_size * query_count; ++row) {
    for (int64_t key = 0; key < key_count; ++key) {
      const int64_t distance = row % query_count + options.query_offset.value_or(0) - key;
      visible.push_back(
          (!options.causal || distance >= 0) && (!options.window || std::abs(distance) < *options.window) &&
          (documents.empty() || documents[row] == documents[row / query_count * key_count + key]));
    }
  }
  return tensor(visible, {batch_size, 1, query_count, key_count}) != 0;
}

/// The output and the gradients of q, k and v, in f64 on the CPU.
Tensors evaluate(Tensors inputs, AttentionOptions options, DType dtype, Device target,
                 bool create_graph = false) {
  for (Tensor& x : inputs) x = x.to(dtype).to(target).detach().requires_grad_();
  Generator generator(5);
  options.generator = &generator;
  const Tensor out = attention(inputs[0], inputs[1], inputs[2], options);
  Tensors results = grad({out}, {inputs[0], inputs[1], inputs[2]},
                         {.output_grads = {inputs[3].detach()}, .create_graph = create_graph});
  results.push_back(out);
  for (Tensor& x : results) x = x.detach().to(Device{}).to(DType::f64);
  return results;
}

TEST(AttentionBand, WindowsAndDocumentsMatchADenseMask) {
  manual_seed(1);
  std::mt19937 random(3);
  const auto draw = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
  for (int trial = 0; trial < 48; ++trial) {
    const DType dtype = std::array{DType::f32, DType::bf16, DType::f16}[trial % 3];
    const int64_t batch_size = 1 + draw(2), key_count = 20 + draw(400), width = draw(2) == 0 ? 16 : 72;
    const bool is_packed = trial % 2 == 0;
    const int64_t query_count = is_packed ? key_count : (trial % 8 == 1 ? 1 : 2 + draw(200));
    AttentionOptions options{.causal = draw(3) > 0, .dropout = draw(3) == 0 ? 0.25 : 0};
    if (!is_packed) options.query_offset = key_count - query_count - draw(10);
    if (!is_packed || draw(2) == 0) options.window = 8 + draw(150);
    for (int64_t i = 0; is_packed && i < batch_size; ++i) {
      for (int64_t remainder = key_count; remainder > 0; remainder -= options.document_lengths.back())
        options.document_lengths.push_back(std::min(remainder, draw(200)));
    }
    SCOPED_TRACE(fmt::format("trial {}: {} queries, {} keys, {}", trial, query_count, key_count, dtype));

    Tensors inputs;
    for (const auto& [heads, length] :
         {std::pair(2, query_count), {1, key_count}, {1, key_count}, {2, query_count}})
      inputs.push_back(randn({batch_size, heads, length, width}).to(dtype));
    const AttentionOptions dense{.mask = make_dense_mask(options, batch_size, query_count, key_count),
                                 .dropout = options.dropout};
    const Tensors expected = evaluate(inputs, dense, DType::f64, {});
    const Tensors actual = evaluate(inputs, options, dtype, device(), /*create_graph=*/trial % 5 == 0);
    const double tolerance = dtype == DType::f32 ? 1e-5 : dtype == DType::f16 ? 0x1p-9 : 0x1p-6;
    for (size_t i = 0; i < actual.size(); ++i)
      EXPECT_LE(relative_error(actual[i], expected[i]), tolerance) << i;
  }
}

TEST(AttentionBand, FlopsCountOnlyVisiblePairs) {
  const Tensor x = zeros({2, 3, 10, 8}, {.device = device()});
  const auto count_pairs = [&](const AttentionOptions& options) {
    const Profiler profiler;
    static_cast<void>(attention(x, x, x, options));
    return profiler.stats({}, "attention").flops / (3 * 4 * 8);
  };
  EXPECT_EQ(count_pairs({.causal = true}), 2 * 55);
  EXPECT_EQ(count_pairs({.causal = true, .window = 2}), 2 * 19);
  EXPECT_EQ(count_pairs({.document_lengths = {4, 6, 10}}), 16 + 36 + 100);
}

TEST(AttentionBand, UnequalLengthsRequireAnExplicitOffset) {
  const Tensor q = zeros({1, 1, 1, 4}), k = zeros({1, 1, 8, 4}),
               v = arange(8).to(DType::f32).reshape({1, 1, 8, 1});
  EXPECT_TRUE(throws([&] { static_cast<void>(attention(q, k, v, {.causal = true})); },
                     "causal with 1 queries and 8 keys requires query_offset: 7"));
  EXPECT_TRUE(throws([&] { static_cast<void>(attention(q, k, v, {.window = 2})); }, "requires query_offset"));
  EXPECT_EQ(attention(q, k, v, {.causal = true, .query_offset = 7}).item(), 3.5);
  EXPECT_EQ(attention(q, k, v, {.causal = true, .query_offset = 7, .window = 2}).item(), 6.5);
  EXPECT_EQ(attention(q, k, v, {.causal = true, .query_offset = 0}).item(), 0);
  EXPECT_EQ(attention(q, k, v, {.causal = true, .query_offset = INT64_MAX}).item(), 3.5);
}

TEST(AttentionBand, InvalidWindowsAndDocumentsAreRejected) {
  const Tensor x = zeros({2, 1, 5, 4});
  const auto is_rejected = [&](const AttentionOptions& options, std::string_view message) {
    return throws([&] { static_cast<void>(attention(x, x, x, options)); }, message);
  };
  EXPECT_TRUE(is_rejected({.window = 0}, "window must be positive, not 0"));
  EXPECT_TRUE(is_rejected({.document_lengths = {3, 3, 4}},
                          "document_lengths[1] is 3, but its sequence has 2 tokens left"));
  EXPECT_TRUE(is_rejected({.document_lengths = {5, -1, 6}}, "document_lengths[1] is -1"));
  EXPECT_TRUE(is_rejected({.document_lengths = {5, 5, 1}}, "document_lengths[2] is 1"));
  EXPECT_TRUE(is_rejected({.document_lengths = {5, 4}}, "add up to 9, but the batch has 2 x 5 tokens"));
  EXPECT_TRUE(is_rejected({.query_offset = 1, .document_lengths = {5, 5}}, "at the same positions"));
}

}  // namespace
}  // namespace cairn::test
