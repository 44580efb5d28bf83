// Statistical bounds are five standard errors or more, and all seeds are fixed.
#include <cmath>

#include "cairn/autograd/ops.h"
#include "tests/support/support.h"

namespace cairn::test {
namespace {

constexpr int64_t kCount = 200'000;

class Random : public testing::Test {
 protected:
  Random() { manual_seed(1); }

  static double average(const Tensor& x) { return mean(x.to(DType::f64)).item(); }
  static Tensor frequencies(const Tensor& draws, int64_t classes) {
    return mean(one_hot(draws.flatten(), classes).to(DType::f64), 0);
  }
};

TEST(Philox, MatchesTheKnownAnswersOfRandom123) {
  using Words = std::array<uint32_t, 4>;
  EXPECT_EQ(philox({0, 0}, 0), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({UINT64_MAX, UINT64_MAX}, UINT64_MAX),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox({0x299f31d0'a4093822, 0x03707344'13198a2e}, 0x85a308d3'243f6a88),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST_F(Random, RandIsUniformAndBelowOne) {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32, DType::f64}) {
    const Tensor x = rand({kCount}, {dtype}).to(DType::f64);
    EXPECT_GE(min(x).item(), 0);
    EXPECT_LT(max(x).item(), 1);
    EXPECT_TRUE(near(frequencies((x * 8).to(DType::i64), 8), full({8}, 0.125), 0, 0.006));
    EXPECT_NEAR(average((x.slice(0, 1) - 0.5) * (x.slice(0, 0, -1) - 0.5)), 0, 0.001);
  }
}

TEST_F(Random, RandnHasNormalMomentsAndCallsAreIndependent) {
  for (const DType dtype : {DType::bf16, DType::f32, DType::f64}) {
    const Tensor x = randn({kCount}, {dtype}).to(DType::f64);
    EXPECT_NEAR(average(x), 0, 0.012);
    EXPECT_NEAR(average(pow(x, 2)), 1, 0.016);
    EXPECT_NEAR(average(pow(x, 4)), 3, 0.11);
    EXPECT_NEAR(average(x * randn_like(x)), 0, 0.012);
  }
}

TEST_F(Random, IntegersCoverTheirRangeEvenly) {
  EXPECT_TRUE(near(frequencies(randint(-2, 3, {kCount}) + 2, 5), full({5}, 0.2), 0, 0.005));
  const int64_t wide = int64_t{3} << 61;
  EXPECT_NEAR(average(randint(0, wide, {kCount})) / static_cast<double>(wide), 0.5, 0.004);
  const Tensor order = randperm(1000);
  EXPECT_TRUE(same_bits(sort(order).values, arange(1000)));
  EXPECT_LT(sum(order == arange(1000)).item(), 10);
}

TEST_F(Random, BernoulliAndDropoutKeepTheirRates) {
  const Tensor p = tensor({0.0F, 0.3F, 1.0F});
  const Tensor rates = mean(bernoulli(p.expand({kCount, 3})), 0);
  EXPECT_TRUE(near(rates, p, 0.02, 0));
  const Tensor dropped = dropout(ones({kCount}), 0.2);
  EXPECT_NEAR(average(dropped == 0), 0.2, 0.005);
  EXPECT_EQ(max(dropped).item(), 1.25);
}

TEST_F(Random, MultinomialFollowsTheWeights) {
  const Tensor weights = tensor({0.0F, 1.0F, 0.0F, 3.0F, 6.0F, 0.0F});
  EXPECT_TRUE(near(frequencies(multinomial(weights, kCount, {.replacement = true}), 6), weights / 10, 0.04, 0));

  const Tensor pairs = multinomial(weights.expand({kCount, 6}), 2);
  EXPECT_FALSE(any(pairs.select(1, 0) == pairs.select(1, 1)).item<bool>());
  EXPECT_TRUE(near(frequencies(pairs.select(1, 0), 6), weights / 10, 0.04, 0));
  const Tensor odds =
      weights / (10 - weights);  // The second draw is j with probability p_j sum(odds_i, i != j).
  EXPECT_TRUE(near(frequencies(pairs.select(1, 1), 6), weights / 10 * (sum(odds) - odds), 0.04, 0));
}

TEST_F(Random, NumbersDependOnlyOnTheKeyAndThePosition) {
  const auto draw = [](int threads) {
    const int before = num_threads();
    set_num_threads(threads);
    manual_seed(5);
    Tensors draws{rand({kCount + 3}), randn({7, kCount / 7}, {DType::bf16}), randint(0, 99, {kCount}),
                  dropout(ones({kCount}), 0.5)};
    set_num_threads(before);
    return draws;
  };
  const Tensors one = draw(1), three = draw(3);
  for (size_t i = 0; i < one.size(); ++i) EXPECT_TRUE(same_bits(three[i], one[i]));

  manual_seed(5);
  EXPECT_TRUE(same_bits(rand({3, 7}).flatten(), one[0].slice(0, 0, 21)));
  const Tensor x = ones({301, 207}).transpose();
  EXPECT_TRUE(same_bits(dropout(x, 0.5, RandomKey{1, 2}), dropout(x.contiguous(), 0.5, RandomKey{1, 2})));
}

TEST_F(Random, GeneratorResumesAndDoesNotAdvanceTheDefault) {
  Generator generator(3);
  const RandomKey untouched = default_generator().state();
  const Tensor first = randn({9}, {.generator = &generator});
  const RandomKey saved = generator.state();
  const Tensor second = randn({9}, {.generator = &generator});
  generator.set_state(saved);
  EXPECT_TRUE(same_bits(randn({9}, {.generator = &generator}), second));
  EXPECT_FALSE(equal(first, second));
  EXPECT_EQ(default_generator().state(), untouched);
}

}  // namespace
}  // namespace cairn::test
