// Mounts that only the test process and the programs that it starts can see.
#pragma once

#include <linux/magic.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/vfs.h>

#include <filesystem>

namespace cairn::test {

inline constexpr const char* kMountRequirement = "mounting a file system requires root, or unshare -rm";

class PrivateMount {
 public:
  /// Takes the arguments of mount(2).
  PrivateMount(const std::filesystem::path& source, std::filesystem::path target, const char* type,
               unsigned long flags, const char* options = nullptr)
      : target_(std::move(target)),
        is_mounted_(unshare(CLONE_NEWNS) == 0 &&
                    mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
                    mount(source.c_str(), target_.c_str(), type, flags, options) == 0) {}
  PrivateMount(const PrivateMount&) = delete;
  PrivateMount& operator=(const PrivateMount&) = delete;
  ~PrivateMount() {
    if (is_mounted_) umount2(target_.c_str(), MNT_DETACH);
  }

  bool is_mounted() const { return is_mounted_; }

 private:
  std::filesystem::path target_;
  bool is_mounted_;
};

inline bool is_on_tmpfs(const std::filesystem::path& path) {
  struct statfs status {};
  return statfs(path.c_str(), &status) == 0 && status.f_type == TMPFS_MAGIC;
}

}  // namespace cairn::test
