// What the tests with several ranks share. Every rank runs every test, and all meet between two tests.
#pragma once

#include "cairn/dist/process_group.h"
#include "tests/support/support.h"

namespace cairn::test {

/// A new group of all ranks, with counters at zero. When a rank fails and drops it, the others get an error.
dist::ProcessGroup fresh_group();

/// This rank's device of the kind that CAIRN_TEST_DEVICE names, or the CPU.
Device dist_device();

/// One temporary directory for all ranks, which make it and leave its scope together.
class SharedDir {
 public:
  SharedDir();
  SharedDir(const SharedDir&) = delete;
  SharedDir& operator=(const SharedDir&) = delete;
  ~SharedDir();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  dist::ProcessGroup group_ = fresh_group();
  TempDir own_;
  std::filesystem::path path_;
};

}  // namespace cairn::test
