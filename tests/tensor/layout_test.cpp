#include <random>
#include <set>

#include "cairn/autograd/ops.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

using Ints = std::vector<int64_t>;

/// Where each element lies, in row-major order.
Ints addresses(const Layout& layout) {
  Ints result{layout.offset};
  for (int axis = 0; axis < layout.shape.size(); ++axis) {
    Ints longer;
    for (const int64_t base : result) {
      for (int64_t i = 0; i < layout.shape[axis]; ++i) longer.push_back(base + i * layout.strides[axis]);
    }
    result = longer;
  }
  return result;
}

class Views : public testing::Test {
 protected:
  int below(int64_t limit) { return static_cast<int>(random_() % limit); }

  /// A random chain of views of a tensor whose values are their own addresses.
  Tensor random_view() {
    Shape shape;
    for (int rank = 1 + below(4); rank > 0; --rank) shape.push_back(1 + below(4));
    Tensor x = arange(shape.product()).reshape(shape);
    for (int steps = below(4); steps > 0; --steps) {
      const int axis = below(x.dim()), choice = below(3);
      if (choice == 0) x = x.transpose(axis, below(x.dim()));
      if (choice == 1) x = x.slice(axis, below(x.size(axis)), Tensor::kEnd, 1 + below(2));
      if (choice == 2) x = x.unsqueeze(axis).expand(x.shape().inserted(axis, 1 + below(3)));
    }
    return x;
  }

  Shape random_factors(int64_t count) {
    Shape shape = Shape::filled(1 + below(4), 1);
    for (int64_t prime = 2; count > 1; ++prime) {
      for (; count % prime == 0; count /= prime) shape[below(shape.size())] *= prime;
    }
    return shape;
  }

 private:
  std::mt19937 random_{1};
};

TEST(Dims, NegativeIndicesCountFromTheEnd) {
  const Dims dims{2, 3};
  EXPECT_EQ(dims.with(-1, 7), (Dims{2, 7}));
  EXPECT_EQ(dims.erased(-2), (Dims{3}));
  EXPECT_EQ(dims.inserted(-1, 7), (Dims{2, 3, 7}));
  EXPECT_EQ(dims.inserted(-3, 7), (Dims{7, 2, 3}));
}

TEST_F(Views, LayoutsDescribeTheirElements) {
  for (int trial = 0; trial < 2000; ++trial) {
    const Tensor x = random_view();
    const Layout& layout = x.array().layout();
    SCOPED_TRACE(fmt::format("shape {}, strides {}", layout.shape, layout.strides));
    const Ints offsets = addresses(layout);
    const std::set<int64_t> distinct(offsets.begin(), offsets.end());
    const bool dense = std::ssize(distinct) == x.numel() && layout.extent() == x.numel();
    ASSERT_EQ(x.to_vector<int64_t>(), offsets);
    ASSERT_EQ(addresses(layout.collapsed()), offsets);
    ASSERT_EQ(layout.offset + layout.extent() - 1, *distinct.rbegin());
    ASSERT_EQ(layout.is_dense(), dense);
    ASSERT_EQ(layout.is_contiguous(), dense && std::is_sorted(offsets.begin(), offsets.end()));
  }
}

TEST_F(Views, ReshapeCopiesOnlyWhenNoStridesWouldDo) {
  int copies = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const Tensor x = random_view();
    const Layout& layout = x.array().layout();
    const Ints offsets = addresses(layout);
    // The only strides that could work are those to the second element of each axis.
    Layout candidate = Layout::contiguous(random_factors(x.numel()));
    candidate.offset = layout.offset;
    for (int64_t& stride : candidate.strides) stride = stride < x.numel() ? offsets[stride] - offsets[0] : 0;
    const bool possible = addresses(candidate) == offsets;
    copies += possible ? 0 : 1;

    SCOPED_TRACE(fmt::format("shape {}, strides {}, to {}", layout.shape, layout.strides, candidate.shape));
    const Tensor reshaped = x.reshape(candidate.shape);
    ASSERT_EQ(reshaped.to_vector<int64_t>(), offsets);
    ASSERT_EQ(reshaped.array().storage() == x.array().storage(), possible);
  }
  EXPECT_GT(copies, 400);
}

TEST_F(Views, SlicesClampLikePythons) {
  const Tensor x = arange(5);
  EXPECT_EQ(x.slice(0, -100, 2).to_vector<int64_t>(), (Ints{0, 1}));
  EXPECT_EQ(x.slice(0, 3, 100).to_vector<int64_t>(), (Ints{3, 4}));
  EXPECT_EQ(x.slice(0, 4, 2).numel(), 0);
  EXPECT_EQ(x.slice(0, 1, Tensor::kEnd, Tensor::kEnd).to_vector<int64_t>(), Ints{1});
  EXPECT_EQ(x.slice(0, INT64_MIN, -1, 3).to_vector<int64_t>(), (Ints{0, 3}));
  EXPECT_EQ(x[-1].item(), 4);
  EXPECT_EQ(x[-5].item(), 0);
}

TEST_F(Views, AllocateNothing) {
  const Tensor x = zeros({4, 6});
  const int64_t before = memory_stats().allocations;
  const Tensor view =
      x.unflatten(1, {2, 3}).permute({2, 0, 1}).slice(1, 1).select(0, 2).unsqueeze(0).expand({5, -1, -1});
  const Tensors parts = unbind(chunk(x, 2, 1)[1]);
  EXPECT_EQ(view.shape(), (Shape{5, 3, 2}));
  EXPECT_EQ(parts.size(), 4);
  EXPECT_EQ(memory_stats().allocations, before);
}

}  // namespace
}  // namespace cairn::test
