#include "tests/dist/harness.h"

#include <cstdio>
#include <cstdlib>

namespace cairn::test {
namespace {

/// Keeps the ranks in step, and prints the failures of those that are otherwise silent.
class InStep final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    name_ = fmt::format("{}.{}", test.test_suite_name(), test.name());
  }

  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed() || all_.rank() == 0) return;
    fmt::print("rank {} in {}: {}:{}: Failure\n{}\n", all_.rank(), name_,
               result.file_name() != nullptr ? result.file_name() : "", result.line_number(), result.message());
    std::fflush(stdout);
  }

  void OnTestEnd(const testing::TestInfo& test) override {
    const std::vector<int> failed = all_.exchange_values<int>(test.result()->Failed() ? 1 : 0, name_);
    for (int rank = 1; rank < all_.size() && all_.rank() == 0; ++rank)
      EXPECT_EQ(failed[rank], 0) << "it failed on rank " << rank;
  }

  dist::ProcessGroup all_ = fresh_group();
  std::string name_;
};

}  // namespace

dist::ProcessGroup fresh_group() { return dist::world().split(0); }

Device dist_device() {
  const char* name = std::getenv("CAIRN_TEST_DEVICE");
  return dist::local_device(name != nullptr ? name : "cpu");
}

SharedDir::SharedDir() : path_(group_.exchange(own_.path().string(), "a shared directory").front()) {}

SharedDir::~SharedDir() {
  // A rank that has failed may have left the others waiting elsewhere.
  if (std::uncaught_exceptions() == 0 && !testing::Test::HasFatalFailure())
    const dist::Pending done = group_.barrier("the end of a shared directory");
}

}  // namespace cairn::test

int main(int argc, char** argv) {
  using namespace cairn;
  testing::InitGoogleTest(&argc, argv);
  setenv("CAIRN_TIMEOUT", "60", /*replace=*/0);
  try {
    const dist::ProcessGroup all = dist::world();
    test::dist_device();
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    if (all.rank() != 0) delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new test::InStep);
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    const bool skipped = std::string_view(error.what()).find("is not available") != std::string_view::npos;
    return skipped ? 77 : 1;
  }
  return RUN_ALL_TESTS();
}
