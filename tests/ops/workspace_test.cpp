// The CPU's 16-bit products and convolutions convert their operands in parts, and oneDNN's caches are bounded.
// Operands are small integers, so every f32 sum is exact and results must equal those of f64, rounded once.
#include <unistd.h>

#include <fstream>

#include "cairn/autograd/ops.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/spatial.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;

class Workspace : public testing::Test {
 protected:
  void SetUp() override {
    manual_seed(1);
    set_num_threads(2);  // Some f32 kernels have a buffer per thread.
  }
  void TearDown() override { set_num_threads(thread_count_); }

 private:
  int thread_count_ = num_threads();
};

Array make_integers(const Shape& shape, DType dtype) {
  return randint(-2, 3, shape, {DType::f32}).array().copy(dtype);
}

Array copy_as_f64(const Array& x) { return x.defined() ? x.copy(DType::f64) : x; }

/// The peak of the bytes that `kernel` allocates, in any category.
int64_t measure_workspace(const std::function<void()>& kernel) {
  reset_peak_memory();
  const int64_t initial_bytes = memory_stats().total.live;
  kernel();
  return memory_stats().total.peak - initial_bytes;
}

/// Checks the result, and returns the workspace in bytes.
int64_t check_product(const Array& a, const Array& b, const Array& bias, bool accumulate, DType out_dtype) {
  const Array out = make_integers(a.shape().with(-1, b.size(-1)), out_dtype), expected = copy_as_f64(out);
  backend({}).gemm(copy_as_f64(a), copy_as_f64(b), copy_as_f64(bias), accumulate, expected);
  const int64_t bytes = measure_workspace([&] { backend({}).gemm(a, b, bias, accumulate, out); });
  EXPECT_TRUE(equal(Tensor(out), Tensor(expected.to(out_dtype))));
  return bytes;
}

Array make_matrix(int64_t rows, int64_t columns, bool column_major, DType dtype) {
  return column_major ? make_integers({columns, rows}, dtype).transposed(0, 1)
                      : make_integers({rows, columns}, dtype);
}

TEST_F(Workspace, HalfProductsConvertOperandsByPanels) {
  // Partial blocks on every axis, one large operand or result at a time, and a single row or column.
  const std::vector<std::array<int64_t, 3>> sizes{{530, 2070, 270}, {3, 2100, 1300}, {2100, 5, 1300},
                                                  {2100, 1100, 3},  {9, 7, 170001},  {1, 2100, 1100},
                                                  {2100, 1, 1100}};
  int trial = 0;
  for (const auto& [m, n, k] : sizes) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      // Over the trials, each pair of layouts meets each way to start the sums, and both result dtypes.
      const bool a_column_major = trial % 4 >= 2, b_column_major = (trial + 1) % 4 >= 2,
                 accumulate = trial % 3 == 1;
      const Array bias = trial % 3 == 0 ? make_integers({n}, dtype) : Array();
      const DType out_dtype = trial++ % 5 < 2 ? DType::f32 : dtype;
      SCOPED_TRACE(fmt::format("trial {}: {} x {} x {} in {}", trial, m, n, k, dtype));
      // With bf16 instructions, oneDNN may instead allocate the result in f32.
      const int64_t max_bytes = 8 * kMiB + (dtype == DType::bf16 ? m * n * size_of(DType::f32) : 0);
      EXPECT_LE(check_product(make_matrix(m, k, a_column_major, dtype),
                              make_matrix(k, n, b_column_major, dtype), bias, accumulate, out_dtype),
                max_bytes);
    }
  }
}

TEST_F(Workspace, HalfProductsConvertStridedAndBatchedOperandsInParts) {
  const DType dtype = DType::f16;
  const Array strided = make_integers({1100, 4200}, dtype).sliced(1, 1, 2100, 2);
  const Array repeated_rows = make_integers({1, 1100}, dtype).expanded({5, 1100});
  EXPECT_LE(check_product(repeated_rows, strided, {}, false, dtype), 8 * kMiB);
  // Many small matrices, of which the second operand is broadcast.
  EXPECT_LE(check_product(make_integers({3, 700, 2, 40}, dtype),
                          make_integers({40, 30}, dtype).expanded({3, 700, 40, 30}), make_integers({30}, dtype),
                          false, dtype),
            8 * kMiB);
  EXPECT_LE(check_product(make_integers({2, 1, 3, 1100}, dtype), strided.expanded({2, 1, 1100, 2100}), {}, true,
                          DType::f32),
            8 * kMiB);
}

/// Checks all three results of a convolution, and returns the largest workspace in bytes.
int64_t check_convolution(const Shape& x, const Shape& weight, const ConvGeometry& geometry, DType dtype,
                          bool accumulate) {
  Shape y = x.with(3, weight[0]);
  for (const int axis : {0, 1}) {
    const int64_t window = (weight[axis + 2] - 1) * geometry.dilation[axis] + 1;
    y[axis + 1] = (x[axis + 1] + 2 * geometry.padding[axis] - window) / geometry.stride[axis] + 1;
  }
  const Array x_values = make_integers(x, dtype), y_values = make_integers(y, dtype);
  int64_t max_bytes = 0;
  for (const ConvRole role : {ConvRole::x, ConvRole::weight, ConvRole::y}) {
    const Convolution actual{role,
                             geometry,
                             x_values.copy(dtype),
                             make_integers(weight, role == ConvRole::weight && accumulate ? DType::f32 : dtype),
                             y_values.copy(dtype),
                             role == ConvRole::y && !accumulate ? make_integers({weight[0]}, dtype) : Array(),
                             accumulate};
    const Convolution expected{role,
                               geometry,
                               copy_as_f64(actual.x),
                               copy_as_f64(actual.weight),
                               copy_as_f64(actual.y),
                               copy_as_f64(actual.bias),
                               accumulate};
    backend({}).convolve(expected);
    max_bytes = std::max(max_bytes, measure_workspace([&] { backend({}).convolve(actual); }));
    EXPECT_TRUE(equal(Tensor(actual.out()), Tensor(expected.out().to(actual.out().dtype()))))
        << "role " << static_cast<int>(role);
  }
  return max_bytes;
}

TEST_F(Workspace, HalfConvolutionsConvertOperandsByTiles) {
  struct Problem {
    Shape x, weight;
    ConvGeometry geometry;
  };
  const std::vector<Problem> problems{
      {{7, 120, 130, 16}, {16, 16, 2, 1}, {{1, 1}, {1, 0}, {1, 1}, 1}},  // Groups of images.
      {{1, 601, 500, 8}, {8, 8, 3, 1}, {{1, 1}, {1, 0}, {1, 1}, 1}},     // Strips of rows.
      {{2, 404, 300, 16}, {8, 8, 3, 1}, {{3, 1}, {9, 0}, {2, 1}, 2}},    // Strips, with windows in the padding.
      {{1, 803, 400, 8},
       {8, 8, 2, 1},
       {{4, 1}, {0, 0}, {1, 1}, 1}}};  // Strips, with rows that no window reads.
  // Without oneDNN, im2col's buffer grows with one image.
  const bool has_onednn = describe(Device{}).find("no oneDNN") == std::string::npos;
  for (size_t i = 0; i < problems.size(); ++i) {
    const Problem& p = problems[i];
    SCOPED_TRACE(fmt::format("{} by {}", p.x, p.weight));
    // No processor convolves f16 directly. One with bf16 instructions needs no conversion for bf16.
    const int64_t bytes = check_convolution(p.x, p.weight, p.geometry, DType::f16, i % 2 == 1);
    if (has_onednn) {
      EXPECT_LE(bytes, 9 * kMiB);
    }
    if (i < 2) check_convolution(p.x, p.weight, p.geometry, DType::bf16, i % 2 == 0);
  }
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // Their allocators retain freed memory.
/// Resident memory outside Cairn's allocator.
int64_t read_library_bytes() {
  int64_t total_pages = 0, resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE) - memory_stats().reserved.live;
}

void run_many_shapes() {
  const Array matrix = make_integers({600, 128}, DType::f32), out = matrix.copy(DType::f32);
  const Array weight = make_integers({128, 128}, DType::f32), bias = make_integers({128}, DType::f32);
  const Array filters = make_integers({8, 8, 3, 3}, DType::f32);
  int64_t initial_bytes = 0;
  for (int64_t length = 64; length < 600; ++length) {
    backend({}).gemm(matrix.sliced(0, 0, length), weight, bias, false, out.sliced(0, 0, length));
    const Layout image = Layout::contiguous({1, 2, length, 8});
    backend({}).convolve(
        {ConvRole::y, {{1, 1}, {1, 1}, {1, 1}, 1}, matrix.view(image), filters, out.view(image), {}});
    if (length == 64) initial_bytes = read_library_bytes();
  }
  const int64_t growth = read_library_bytes() - initial_bytes;
  std::cerr << "resident memory grew by " << format_bytes(growth);
  _exit(growth <= 20 * kMiB ? 0 : 1);
}

TEST_F(Workspace, CachedKernelsAreBoundedForAnyNumberOfShapes) {
  testing::GTEST_FLAG(death_test_style) = "threadsafe";  // A new process, in which the caches are empty.
  EXPECT_EXIT(run_many_shapes(), testing::ExitedWithCode(0), "");
}
#endif

}  // namespace
}  // namespace cairn::test
