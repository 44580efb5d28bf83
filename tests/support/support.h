// Assertions and helpers for all tests.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>

#include "cairn/autograd/tensor.h"

// Tests call ops only to check their errors and side effects.
#pragma GCC diagnostic ignored "-Wunused-result"

namespace cairn::test {

/// Same dtype, shape and bits; or both undefined.
testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected);
/// Same shape, and |actual - expected| <= atol + rtol |expected|. Infinities and NaNs must match.
testing::AssertionResult near(const Tensor& actual, const Tensor& expected, double rtol, double atol);
/// The norm of the difference over that of `expected`.
double relative_error(const Tensor& actual, const Tensor& expected);
/// `action` throws a `cairn::Error` whose message contains `text`.
testing::AssertionResult throws(const std::function<void()>& action, std::string_view text);

/// The path of a file in tests/fixtures.
std::filesystem::path fixture(std::string_view name);

/// A new directory, removed with everything in it at the end of the scope.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace cairn::test
