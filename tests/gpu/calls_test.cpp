// Cairn's calls of cuBLASLt and cuDNN, run by reference loops that receive only descriptors and addresses.
#include <cmath>
#include <cstring>
#include <random>
#include <set>

#include "cairn/autograd/ops/factories.h"
#include "cairn/tensor/cuda/flash_calls.h"
#include "cairn/tensor/cuda/gemm_calls.h"
#include "cairn/tensor/cuda/host_memory.h"
#include "tests/support/support.h"

namespace cairn::cuda {
namespace {

using test::near;

/// Elements at an address, in bf16, f32 or f64.
struct Raw {
  double get(int64_t i) const {
    if (dtype == DType::f64) return reinterpret_cast<const double*>(data)[i];
    if (dtype == DType::f32) return reinterpret_cast<const float*>(data)[i];
    return std::bit_cast<float>(uint32_t{reinterpret_cast<const uint16_t*>(data)[i]} << 16);
  }
  void set(int64_t i, double value) const {
    const auto narrow = static_cast<float>(value);
    const auto half = static_cast<uint16_t>((std::bit_cast<uint32_t>(narrow) + 0x8000) >> 16);
    const void* bits = dtype == DType::f64   ? &value
                       : dtype == DType::f32 ? static_cast<const void*>(&narrow)
                                             : &half;
    std::memcpy(const_cast<std::byte*>(data) + i * size_of(dtype), bits, size_of(dtype));
  }

  const std::byte* data;
  DType dtype;
};

bool is_aligned(const std::byte* address, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

/// Column-major products, with cuBLASLt's rules.
struct ReferenceGemm final : GemmLibrary {
  static bool suits_tensor_cores(const GemmProblem& p) {
    return std::ranges::all_of(std::array{p.a, p.b},
                               [&](const MatrixLayout& x) {
                                 return x.alignment == 16 && x.rows * size_of(p.input) % 16 == 0;
                               }) &&
           p.c.alignment == 16;
  }
  bool supports(const GemmProblem& p) override {
    return !restrictive || (!p.has_bias && suits_tensor_cores(p));
  }

  static void expect_valid(const MatrixLayout& x, const std::byte* address, DType dtype, int64_t batch) {
    EXPECT_GE(x.leading, x.rows);
    EXPECT_GE(x.batch_stride, 0);
    EXPECT_TRUE(size_of(dtype) <= x.alignment && x.alignment <= 16);
    for (const int64_t step : {int64_t{0}, x.leading, batch > 1 ? x.batch_stride : 0})
      EXPECT_TRUE(is_aligned(address + step * size_of(dtype), x.alignment));
  }

  void run(const GemmCall& call) override {
    const GemmProblem& p = calls.emplace_back(call).problem;
    ASSERT_TRUE(supports(p) && p.batch <= kMaxBatch && !p.c.transposed && is_aligned(call.bias, 16));
    expect_valid(p.a, call.a, p.input, p.batch);
    expect_valid(p.b, call.b, p.input, p.batch);
    expect_valid(p.c, call.c, p.output, p.batch);
    const int64_t depth = p.a.transposed ? p.a.rows : p.a.columns;
    ASSERT_EQ(p.c.rows, p.a.transposed ? p.a.columns : p.a.rows);
    ASSERT_EQ(p.c.columns, p.b.transposed ? p.b.rows : p.b.columns);
    ASSERT_EQ(depth, p.b.transposed ? p.b.columns : p.b.rows);
    const Raw a{call.a, p.input}, b{call.b, p.input}, c{call.c, p.output}, bias{call.bias, p.output};
    for (int64_t n = 0; n < p.batch; ++n) {
      const auto at = [&](const MatrixLayout& x, int64_t i, int64_t j) {
        return n * x.batch_stride + (x.transposed ? j + i * x.leading : i + j * x.leading);
      };
      for (int64_t cell = 0; cell < p.c.rows * p.c.columns; ++cell) {
        const int64_t i = cell % p.c.rows, j = cell / p.c.rows;
        double sum = (p.has_bias ? bias.get(i) : 0) + (call.accumulate ? c.get(at(p.c, i, j)) : 0);
        for (int64_t k = 0; k < depth; ++k) sum += a.get(at(p.a, i, k)) * b.get(at(p.b, k, j));
        c.set(at(p.c, i, j), sum);
      }
    }
  }

  bool restrictive = false;
  std::vector<GemmCall> calls;
};

class Calls : public testing::Test {
 protected:
  int64_t pick(int64_t count) { return static_cast<int64_t>(random_() % count); }

  /// Small integers, whose sums are exact.
  static Array integers(const Shape& shape, DType dtype) { return randint(-2, 3, shape).array().to(dtype); }

  /// An array of this shape whose axes may be swapped, cut short, stepped, repeated or reversed.
  Array strided(const Shape& shape, DType dtype) {
    const int rank = shape.size(), x = static_cast<int>(pick(rank)), y = pick(2) == 0 ? rank - 1 : x;
    Shape storage_shape = shape.with(x, shape[y]).with(y, shape[x]);
    Dims forms = Dims::filled(rank, 0);
    for (int axis = 0; axis < rank; ++axis) {
      forms[axis] = pick(12);
      if (forms[axis] < 3) storage_shape[axis] = 2 * storage_shape[axis] + 8;
    }
    Layout layout = Layout::contiguous(storage_shape).transposed(x, y);
    std::swap(forms[x], forms[y]);
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t form = forms[axis];
      layout = layout.sliced(axis, form == 1 ? 1 : 0, shape[axis], form == 2 ? 2 : 1);
      if (form == 3) layout.strides[axis] = 0;
      if (form == 4 && shape[axis] > 0) layout = layout.sliced(axis, shape[axis] - 1, shape[axis], -1);
    }
    return integers(storage_shape, dtype).view(layout);
  }

 private:
  void SetUp() override { manual_seed(1); }
  std::mt19937_64 random_{1};
};

TEST_F(Calls, GemmDescriptorsGiveTheProductForAnyStrides) {
  for (int trial = 0; trial < 600; ++trial) {
    SCOPED_TRACE(trial);
    const DType dtype = std::array{DType::bf16, DType::bf16, DType::f32, DType::f64}[pick(4)];
    const auto size = [&] { return std::array{1, 3, 8, 16, 17, 19}[pick(6)]; };
    const int64_t k = pick(30) == 0 ? 0 : size();
    Shape shape;
    for (int64_t axes = pick(4); axes > 0; --axes) shape.push_back(1 + pick(3));
    for (int axis = 0; axis < 2; ++axis) shape.push_back(size());
    const Array a = strided(shape.with(-1, k), dtype), b = strided(shape.with(-2, k), dtype);
    const int64_t addend = pick(3);
    const Array bias =
        addend == 1 ? strided({shape[-1]}, pick(2) == 0 ? dtype : compute_dtype(dtype)) : Array();
    const Array out = integers(shape, pick(2) == 0 ? dtype : compute_dtype(dtype)),
                expected = out.copy(out.dtype());

    ReferenceGemm library;
    library.restrictive = pick(4) == 0;
    gemm(library, a, b, bias, addend == 2, out, /*min_padded=*/0);
    backend({}).gemm(a.copy(dtype), b.copy(dtype), bias.defined() ? bias.contiguous() : bias, addend == 2,
                     expected);
    ASSERT_TRUE(near(Tensor(out), Tensor(expected), 0, 0));
    if (is_half(dtype) && std::min({shape[-2], shape[-1], k}) >= 16) {
      EXPECT_TRUE(ReferenceGemm::suits_tensor_cores(library.calls.at(0).problem));
    }
  }
}

TEST_F(Calls, ALinearLayerIsOneCallWithNoCopy) {
  const Array x = integers({24, 16}, DType::bf16), weight = integers({32, 16}, DType::bf16);
  const Array bias = integers({32}, DType::bf16), y = integers({24, 32}, DType::bf16);
  const Array sum = integers({32, 16}, DType::f32), heads = integers({2, 3, 24, 32}, DType::bf16);
  const Array inputs = integers({2, 3, 24, 16}, DType::bf16);
  const int64_t allocations = memory_stats().allocations;
  ReferenceGemm library;
  gemm(library, x, weight.transposed(0, 1), bias, false, y, 0);
  gemm(library, y.transposed(0, 1), x, {}, true, sum, 0);
  gemm(library, inputs, weight.transposed(0, 1).expanded({2, 3, 16, 32}), {}, false, heads, 0);
  EXPECT_EQ(memory_stats().allocations, allocations);
  ASSERT_EQ(library.calls.size(), 3U);
  EXPECT_EQ(library.calls[0].bias, bias.bytes());
  EXPECT_TRUE(library.calls[1].accumulate);
  EXPECT_EQ(library.calls[2].problem.batch, 6);
  EXPECT_EQ(library.calls[2].problem.a.batch_stride, 0);
}

TEST_F(Calls, ALongBatchIsSplit) {
  const Array a = integers({GemmLibrary::kMaxBatch + 5, 1, 1}, DType::f32), out = a.copy(DType::f32);
  ReferenceGemm library;
  gemm(library, a, full({}, 2.0).array().expanded(a.shape()), {}, true, out);
  EXPECT_EQ(library.calls.size(), 2U);
  for (const int64_t i : {int64_t{7}, GemmLibrary::kMaxBatch + 4})
    EXPECT_EQ(out.data<float>()[i], 3 * a.data<float>()[i]);
}

/// Attention by its definition, with cuDNN's rules.
struct ReferenceFlash final : FlashLibrary {
  bool supports(const FlashProblem& /*problem*/) override { return true; }

  void run(const FlashProblem& p, const std::array<std::byte*, kFlashSlots>& addresses) override {
    problems.push_back(p);
    for (int slot = 0; slot < (p.backward ? kFlashSlots : kOutGrad); ++slot) {
      const std::array<int64_t, 4>& strides = p.tensors[slot].strides;
      ASSERT_TRUE(is_aligned(addresses[slot], 16) && strides[3] == 1);
      for (int axis = 0; axis < 3 && slot != kLse; ++axis)
        ASSERT_TRUE(strides[axis] > 0 && strides[axis] % 8 == 0);
    }
    ASSERT_TRUE(!p.backward || p.tensors[kOutGrad] == p.tensors[kOut]);
    for (int64_t b = 0; b < p.tensors[kK].shape[0]; ++b) {
      for (int64_t h = 0; h < p.tensors[kK].shape[1]; ++h) run_key_head(p, addresses, b, h);
    }
  }

  static void run_key_head(const FlashProblem& p, const std::array<std::byte*, kFlashSlots>& addresses,
                           int64_t b, int64_t key_head) {
    const auto row = [&](int slot, int64_t h, int64_t t) {
      const DType dtype = slot == kLse ? DType::f32 : p.dtype;
      const std::array<int64_t, 4>& strides = p.tensors[slot].strides;
      return Raw{addresses[slot] + (b * strides[0] + h * strides[1] + t * strides[2]) * size_of(dtype), dtype};
    };
    const int64_t queries = p.tensors[kQ].shape[2], keys = p.tensors[kK].shape[2],
                  width = p.tensors[kQ].shape[3];
    const int64_t group = p.tensors[kQ].shape[1] / p.tensors[kK].shape[1];
    const auto dot = [&](Raw x, Raw y) {
      double sum = 0;
      for (int64_t d = 0; d < width; ++d) sum += x.get(d) * y.get(d);
      return sum;
    };
    const auto add = [&](double* sums, double factor, Raw x) {
      for (int64_t d = 0; d < width; ++d) sums[d] += factor * x.get(d);
    };
    std::vector<double> dk(keys * width), dv(keys * width);
    for (int64_t query = 0; query < group * queries; ++query) {
      const int64_t h = key_head * group + query / queries, i = query % queries;
      const int64_t shift = p.diagonal == Diagonal::top_left ? 0 : keys - queries;
      const int64_t visible_count = p.diagonal == Diagonal::none ? keys : std::min(keys, i + 1 + shift);
      const auto score = [&](int64_t j) { return p.scale * dot(row(kQ, h, i), row(kK, key_head, j)); };
      if (!p.backward) {
        double total = 0;
        for (int64_t j = 0; j < visible_count; ++j) total += std::exp(score(j));
        row(kLse, h, i).set(0, std::log(total));
      }
      std::vector<double> sums(width);
      for (int64_t j = 0; j < visible_count; ++j) {
        const double weight = std::exp(score(j) - row(kLse, h, i).get(0));
        if (!p.backward) {
          add(sums.data(), weight, row(kV, key_head, j));
          continue;
        }
        const Raw grad = row(kOutGrad, h, i);
        const double slope = p.scale * weight * (dot(grad, row(kV, key_head, j)) - dot(grad, row(kOut, h, i)));
        add(sums.data(), slope, row(kK, key_head, j));
        add(&dk[j * width], slope, row(kQ, h, i));
        add(&dv[j * width], weight, grad);
      }
      for (int64_t d = 0; d < width; ++d) row(p.backward ? kQGrad : kOut, h, i).set(d, sums[d]);
    }
    for (int64_t at = 0; p.backward && at < keys * width; ++at) {
      row(kKGrad, key_head, at / width).set(at % width, dk[at]);
      row(kVGrad, key_head, at / width).set(at % width, dv[at]);
    }
  }

  std::vector<FlashProblem> problems;
};

Array heads(const Shape& shape, DType dtype = DType::bf16) {
  return zeros({shape[0], shape[2], shape[1], shape[3]}, {dtype}).array().transposed(1, 2);
}
AttentionOutputs make_outputs(const Array& q) {
  return {heads(q.shape(), q.dtype()), zeros(q.shape().erased(3)).array()};
}

TEST_F(Calls, FlashDescriptorsGiveAttentionForAnyStridesAndInParts) {
  for (int trial = 0; trial < 12; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t batch = 1 + pick(2), key_heads = 1 + pick(2), group = 1 + pick(2),
                  keys = 64 * (1 + trial % 2);
    const Shape q_shape{batch, key_heads * group, 64, 8}, k_shape{batch, key_heads, keys, 8};
    const AttentionInputs in{
        strided(q_shape, DType::bf16), strided(k_shape, DType::bf16), strided(k_shape, DType::bf16), {}, {}};
    const AttentionInputs baseline{in.q.to(DType::f32), in.k.to(DType::f32), in.v.to(DType::f32), {}, {}};
    const AttentionSpec spec{0.125, trial % 3 > 0, trial % 3 == 2 ? keys - 64 : 0, 0, {}};
    const AttentionOutputs out = make_outputs(in.q), expected = make_outputs(baseline.q);
    ReferenceFlash library;
    ASSERT_TRUE(flash_attention(library, spec, in, out));
    backend({}).attention(spec, baseline, expected);
    EXPECT_TRUE(near(Tensor(out.out), Tensor(expected.out), 0x1p-6, 0x1p-6));
    EXPECT_TRUE(near(Tensor(out.lse), Tensor(expected.lse), 1e-5, 1e-5));

    const Array grad = strided(q_shape, DType::bf16);
    const auto make_gradients = [&](DType dtype) {
      return AttentionGradients{heads(q_shape, dtype), heads(k_shape, dtype), heads(k_shape, dtype), {}};
    };
    const AttentionGradients actual = make_gradients(DType::bf16), reference = make_gradients(DType::f32);
    const int64_t max_heads = 1 + pick(2);
    ASSERT_TRUE(flash_attention_backward(library, spec, in, out, grad, actual, max_heads * group * 64 * keys));
    backend({}).attention_backward(spec, baseline, expected, grad.to(DType::f32), reference);
    for (const auto part : {&AttentionGradients::q, &AttentionGradients::k, &AttentionGradients::v})
      EXPECT_TRUE(near(Tensor(actual.*part), Tensor(reference.*part), 0x1p-5, 0x1p-5));
    EXPECT_EQ(std::ssize(library.problems), 1 + std::max<int64_t>(batch * key_heads / max_heads, 1));
    EXPECT_EQ(std::set(library.problems.begin(), library.problems.end()).size(), 2U);
  }
}

TEST_F(Calls, FlashReadsPackedHeadsInPlaceAndRejectsUnsupportedProblems) {
  const Array packed = heads({1, 6, 64, 8}), odd = heads({1, 2, 64, 12}),
              wide = heads({1, 2, 64, 8}, DType::f32);
  const AttentionInputs in{packed.sliced(1, 0, 2), packed.sliced(1, 2, 2), packed.sliced(1, 4, 2), {}, {}};
  const AttentionOutputs out = make_outputs(in.q);
  const AttentionSpec causal{1, true, 0, 0, {}};
  ReferenceFlash library;
  const int64_t allocations = memory_stats().allocations;
  EXPECT_TRUE(flash_attention(library, causal, in, out));
  EXPECT_EQ(memory_stats().allocations, allocations);

  const Array scores = zeros({1, 1, 1, 64}).array();
  for (const AttentionInputs& other :
       {AttentionInputs{odd, odd, odd, {}, {}}, AttentionInputs{wide, wide, wide, {}, {}},
        AttentionInputs{in.q, in.k, in.v, scores.to(DType::boolean), {}},
        AttentionInputs{in.q, in.k, in.v, {}, scores}})
    EXPECT_FALSE(flash_attention(library, causal, other, out));
  for (const AttentionSpec& other : {AttentionSpec{1, true, 0, 0.1, {}}, AttentionSpec{1, true, -1, 0, {}},
                                     AttentionSpec{1, true, 5, 0, {}}, AttentionSpec{-1, true, 0, 0, {}}})
    EXPECT_FALSE(flash_attention(library, other, in, out));
  EXPECT_FALSE(
      flash_attention_backward(library, causal, in, out, out.out, {in.q, in.k, in.v, {}}, 64 * 64 - 1));
  EXPECT_EQ(library.problems.size(), 1U);
}

TEST(PinnedPool, ReusesBuffersAndReleasesItsCacheBeforeFailing) {
  constexpr int64_t kMiB = 1 << 20;
  int64_t pins = 0, pinned_bytes = 0;
  PinnedPool pool([&](int64_t bytes) -> std::shared_ptr<std::byte> {
    if (pinned_bytes + bytes > 3 * kMiB) throw OutOfMemory("full");
    ++pins;
    pinned_bytes += bytes;
    return {new std::byte[bytes], [&pinned_bytes, bytes](const std::byte* data) {
              delete[] data;
              pinned_bytes -= bytes;
            }};
  });
  for (int step = 0; step < 3; ++step) {
    const auto first = pool.acquire(kMiB - step), second = pool.acquire(kMiB);
    EXPECT_NE(first, second);
  }
  EXPECT_EQ(pins, 2);
  const auto large = pool.acquire(2 * kMiB);
  EXPECT_EQ(pinned_bytes, 2 * kMiB);
  EXPECT_THROW(pool.acquire(2 * kMiB), OutOfMemory);
}

}  // namespace
}  // namespace cairn::cuda
