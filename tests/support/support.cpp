#include "tests/support/support.h"

#include <fnmatch.h>

#include <cmath>
#include <cstdlib>
#include <sstream>

#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/reductions.h"

namespace cairn::test {
namespace {

/// Kernels take workspace for each thread, and the tests' small budgets allow for two. The programs that
/// tests start get the same.
[[maybe_unused]] const bool kThreadsAreCapped = [] {
  set_num_threads(std::min(num_threads(), 2));
  return setenv("OMP_NUM_THREADS", std::to_string(num_threads()).c_str(), 1) == 0;
}();

/// Fails the program if a positive pattern of --gtest_filter matches no test, as happens when tests are
/// renamed.
class FilterCheck : public testing::EmptyTestEventListener {
  void OnTestProgramStart(const testing::UnitTest& program) override {
    const std::string filter = testing::GTEST_FLAG(filter);
    std::istringstream patterns(filter.substr(0, filter.find('-')));
    for (std::string pattern; std::getline(patterns, pattern, ':');) {
      if (pattern.empty() || matches_any_test(pattern, program)) continue;
      fmt::print(stderr, "FAILED: the pattern '{}' of --gtest_filter={} matches no test\n", pattern, filter);
      std::_Exit(1);
    }
  }

  static bool matches_any_test(const std::string& pattern, const testing::UnitTest& program) {
    for (int suite_index = 0; suite_index < program.total_test_suite_count(); ++suite_index) {
      const testing::TestSuite& suite = *program.GetTestSuite(suite_index);
      for (int test_index = 0; test_index < suite.total_test_count(); ++test_index) {
        const std::string name = fmt::format("{}.{}", suite.name(), suite.GetTestInfo(test_index)->name());
        if (fnmatch(pattern.c_str(), name.c_str(), 0) == 0) return true;
      }
    }
    return false;
  }
};

[[maybe_unused]] const bool kFilterIsChecked = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new FilterCheck);
  return true;
}();

std::vector<char> copy_bytes(const Tensor& tensor) {
  std::vector<char> bytes(tensor.array().nbytes());
  tensor.array().to_host(bytes.data());
  return bytes;
}

testing::AssertionResult make_mismatch(const Tensor& actual, const Tensor& expected) {
  return testing::AssertionFailure() << "got\n" << actual << "\nexpected\n" << expected << '\n';
}

}  // namespace

testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected) {
  if (!actual.defined() && !expected.defined()) return testing::AssertionSuccess();
  const bool is_equal = actual.defined() && expected.defined() && actual.dtype() == expected.dtype() &&
                        actual.shape() == expected.shape() && copy_bytes(actual) == copy_bytes(expected);
  return is_equal ? testing::AssertionSuccess() : make_mismatch(actual, expected);
}

testing::AssertionResult near(const Tensor& actual, const Tensor& expected, double rtol, double atol) {
  if (!actual.defined() || !expected.defined() || actual.shape() != expected.shape())
    return make_mismatch(actual, expected);
  const std::vector<double> a = actual.to_vector<double>();
  const std::vector<double> b = expected.to_vector<double>();
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
    if (std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= atol + rtol * std::abs(b[i])) continue;
    return make_mismatch(actual, expected) << fmt::format("element {} is {}, not {}", i, a[i], b[i]);
  }
  return testing::AssertionSuccess();
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  return (norm(actual.to(DType::f64) - expected) / (norm(expected.to(DType::f64)) + 1e-30)).item();
}

testing::AssertionResult throws(const std::function<void()>& action, std::string_view text) {
  try {
    action();
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message \"" << error.what() << "\" lacks \"" << text << '"';
  }
  return testing::AssertionFailure() << "nothing was thrown; expected \"" << text << '"';
}

std::filesystem::path fixture(std::string_view name) {
  const char* directory = std::getenv("CAIRN_FIXTURES");
  return std::filesystem::path(directory != nullptr ? directory : CAIRN_FIXTURES) / name;
}

TempDir::TempDir() {
  std::string pattern = std::filesystem::temp_directory_path() / "cairn-test-XXXXXX";
  check(mkdtemp(pattern.data()) != nullptr, "cannot create {}", pattern);
  path_ = pattern;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace cairn::test
