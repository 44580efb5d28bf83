// The fused attention kernels, emulated on the host, against the CPU's attention in f32.
#include "cairn/autograd/ops.h"
#include "tests/gpu/flash_emulator.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using gpu::flash::compute_attention;
using gpu::flash::compute_attention_backward;

/// Random numbers as [B, H, T, D], contiguous as [B, T, H, D].
Array make_heads(const Shape& shape, DType dtype = DType::bf16) {
  return randn({shape[0], shape[2], shape[1], shape[3]}).to(dtype).array().transposed(1, 2);
}

/// Every result of a forward and a backward pass, as NaNs until they are written.
struct Results {
  explicit Results(const AttentionInputs& in)
      : out{make_result(in.q.shape().with(3, in.v.size(3)), in.q.dtype()),
            make_result(in.q.shape().erased(3), DType::f32)},
        gradients{make_result(in.q.shape(), in.q.dtype()),
                  make_result(in.k.shape(), in.q.dtype()),
                  make_result(in.v.shape(), in.q.dtype()),
                  {}} {}
  static Array make_result(const Shape& shape, DType dtype) {
    return full(shape, std::nan(""), {dtype}).array();
  }

  AttentionOutputs out;
  AttentionGradients gradients;
};

void expect_matches_cpu(const AttentionSpec& spec, const AttentionInputs& in) {
  const Results actual(in);
  const Array grad = make_heads(actual.out.out.shape(), in.q.dtype());
  FlashEmulator emulator;
  ASSERT_TRUE(compute_attention(emulator, spec, in, actual.out));
  ASSERT_TRUE(compute_attention_backward(emulator, spec, in, actual.out, grad, actual.gradients));

  const AttentionInputs wide{in.q.to(DType::f32), in.k.to(DType::f32), in.v.to(DType::f32), in.mask, in.bias};
  const Results expected(wide);
  backend({}).attention(spec, wide, expected.out);
  backend({}).attention_backward(spec, wide, expected.out, grad.to(DType::f32), expected.gradients);
  const double tolerance = in.q.dtype() == DType::f16 ? 0x1p-10 : 0x1p-7;
  EXPECT_TRUE(near(Tensor(actual.out.lse), Tensor(expected.out.lse), 1e-5, 1e-5));
  EXPECT_LE(relative_error(Tensor(actual.out.out), Tensor(expected.out.out)), tolerance);
  for (const auto part : {&AttentionGradients::q, &AttentionGradients::k, &AttentionGradients::v})
    EXPECT_LE(relative_error(Tensor(actual.gradients.*part), Tensor(expected.gradients.*part)), tolerance);
}

std::shared_ptr<const std::vector<int64_t>> make_ends(std::vector<int64_t> ends) {
  return std::make_shared<const std::vector<int64_t>>(std::move(ends));
}

class FusedAttention : public testing::Test {
  void SetUp() override { manual_seed(1); }
};

TEST_F(FusedAttention, MatchesCpuForGroupedHeadsOfUnevenSizes) {
  expect_matches_cpu(
      {0.2, false, 0, 0, {}},
      {make_heads({2, 2, 70, 24}), make_heads({2, 1, 133, 24}), make_heads({2, 1, 133, 40}), {}, {}});
  const auto make_wide = [](int64_t length) { return make_heads({1, 1, length, 72}, DType::f16); };
  expect_matches_cpu({0.1, true, 61, 0, {}}, {make_wide(140), make_wide(201), make_wide(201), {}, {}});
}

TEST_F(FusedAttention, MatchesCpuForDocumentsAndWindows) {
  const Shape shape{2, 1, 200, 16};
  const AttentionInputs in{make_heads(shape), make_heads(shape), make_heads(shape), {}, {}};
  expect_matches_cpu({0.25, true, 0, 0, {}, {}, 0, make_ends({3, 3, 131, 200, 264, 400})}, in);
  expect_matches_cpu({0.25, false, 0, 0, {}, {}, 40, make_ends({200, 299, 400})}, in);
}

TEST_F(FusedAttention, DropsTheWeightsThatElementwiseDropoutDrops) {
  // Rows of 67 keys start at every offset within a Philox block. The heads are the second half of a layer's.
  const AttentionInputs in{
      make_heads({2, 2, 67, 8}), make_heads({2, 1, 67, 8}), make_heads({2, 1, 67, 8}), {}, {}};
  expect_matches_cpu({0.3, true, 0, 0.25, {7, 3}, {1, 2}}, in);
}

TEST_F(FusedAttention, MatchesCpuForMasksBiasesAndQueriesThatSeeNoKey) {
  const Array unaligned = randn({1, 2, 9, 70}).to(DType::bf16).array().sliced(2, 1, 8).transposed(2, 3);
  const Array mask = (rand({1, 1, 1, 90}) < 0.7).array();
  const Tensor bias = where(arange(70).unsqueeze(1) == 20, -1e9, randn({1, 2, 70, 90}));
  for (const DType dtype : {DType::bf16, DType::f32}) {
    expect_matches_cpu({0.3, true, -5, 0, {}}, {unaligned, make_heads({1, 2, 90, 8}), make_heads({1, 2, 90, 8}),
                                                mask, bias.to(dtype).array()});
  }
}

TEST_F(FusedAttention, SkipsHiddenTilesAndAllocatesOnlyRowStatistics) {
  const Array x = make_heads({1, 1, 512, 8});
  const AttentionInputs in{x, x, x, {}, {}};
  const Results results(in);
  const AttentionSpec spec{1, true, 0, 0, {}, {}, 0, make_ends({128, 256, 384, 512})};
  FlashEmulator emulator;
  reset_peak_memory();
  const int64_t allocated_bytes = memory_stats().total.live;
  ASSERT_TRUE(compute_attention(emulator, spec, in, results.out));
  EXPECT_LE(emulator.score_count, 4 * 128 * 128);
  ASSERT_TRUE(compute_attention_backward(emulator, spec, in, results.out, x, results.gradients));
  EXPECT_LE(emulator.score_count, 5 * 4 * 128 * 128);
  EXPECT_LE(memory_stats().total.peak - allocated_bytes, 2 * 512 * 4 + 256);
}

TEST_F(FusedAttention, DeclinesUnsupportedProblemsWithoutLaunching) {
  FlashEmulator emulator;
  const auto is_accepted = [&](const AttentionSpec& spec, const Array& x) {
    const AttentionInputs in{x, x, x, {}, {}};
    return compute_attention(emulator, spec, in, Results(in).out);
  };
  const AttentionSpec causal{1, true, 0, 0, {}};
  EXPECT_FALSE(is_accepted(causal, make_heads({1, 1, 4, 12})));
  EXPECT_FALSE(is_accepted(causal, make_heads({1, 1, 4, 136})));
  EXPECT_FALSE(is_accepted(causal, make_heads({1, 1, 4, 8}, DType::f32)));
  EXPECT_FALSE(is_accepted(causal, make_heads({1, 1, 0, 8})));
  EXPECT_FALSE(is_accepted({-1, true, 0, 0, {}}, make_heads({1, 1, 4, 8})));
  EXPECT_FALSE(is_accepted({1, true, 0, 1, {}}, make_heads({1, 1, 4, 8})));
  EXPECT_EQ(emulator.score_count, 0);
}

}  // namespace
}  // namespace cairn::test
