#include "cairn/tensor/memory/detail/access_forecast.h"

#include <numeric>
#include <random>

#include "tests/support/support.h"

namespace cairn {
namespace {

constexpr int kForward = 0, kBackward = 1;

void record_step(AccessForecast& forecast, uint64_t layer_count) {
  for (uint64_t key = 1; key <= layer_count; ++key) forecast.record(key, kForward);
  for (uint64_t key = layer_count; key >= 1; --key) forecast.record(key, kBackward);
}

TEST(AccessForecast, FallsBackOnConstructionOrderInTheFirstStep) {
  AccessForecast forecast;
  for (uint64_t key = 1; key <= 5; ++key) forecast.record(key, kForward);
  EXPECT_FALSE(forecast.predict(1));
  EXPECT_GT(forecast.get_distance(1, 5), forecast.get_distance(4, 5));
}

TEST(AccessForecast, RanksByTheNextUseOfThePreviousStep) {
  AccessForecast forecast;
  record_step(forecast, 8);
  for (uint64_t key = 1; key <= 3; ++key) forecast.record(key, kForward);
  EXPECT_EQ(forecast.predict(1), 4U);
  EXPECT_EQ(forecast.predict(6), 8U);
  EXPECT_EQ(forecast.get_distance(8, 5), 5U);
  EXPECT_EQ(forecast.get_distance(2, 5), 12U);
  EXPECT_GT(forecast.get_distance(99, 5), forecast.get_distance(1, 5));
}

TEST(AccessForecast, ResynchronizesAfterSkippedAndExtraAccesses) {
  AccessForecast forecast;
  record_step(forecast, 200);
  forecast.record(1, kForward);
  forecast.record(5, kForward);
  EXPECT_EQ(forecast.predict(1), 6U);
  forecast.record(999, kForward);
  EXPECT_FALSE(forecast.predict(1));
  forecast.record(150, kForward);
  EXPECT_EQ(forecast.predict(1), 151U);
}

TEST(AccessForecast, PredictsAnyPeriodicTraceBeyondItsOwnLength) {
  std::mt19937 random(1);
  std::vector<uint64_t> period(1000);
  std::iota(period.begin(), period.end(), 1);
  std::shuffle(period.begin(), period.end(), random);
  AccessForecast forecast;
  int64_t miss_count = 0;
  for (size_t i = 0; i < 40 * period.size(); ++i) {
    forecast.record(period[i % period.size()], kForward);
    if (forecast.predict(1) != period[(i + 1) % period.size()]) ++miss_count;
  }
  EXPECT_EQ(miss_count, std::ssize(period));
}

}  // namespace
}  // namespace cairn
