#pragma once

#include <dlfcn.h>

#include <string>
#include <utility>

#include "cairn/tensor/error.h"

namespace cairn::cuda {

/// A library that is opened at run time instead of being linked. It stays open.
class SharedLibrary {
 public:
  /// Looks for `name` on the loader's path, and then takes `fallback_path`, the file that the build found.
  SharedLibrary(std::string name, const char* fallback_path)
      : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) handle_ = dlopen(fallback_path, RTLD_NOW | RTLD_LOCAL);
    if (handle_ == nullptr)
      fail("cuda: cannot load {}: {}; add its folder to LD_LIBRARY_PATH", name_, dlerror());
  }

  template <class Function>
  Function* find(const char* function) const {
    void* address = dlsym(handle_, function);
    check(address != nullptr, "cuda: {} lacks {}; update it", name_, function);
    return reinterpret_cast<Function*>(address);
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace cairn::cuda
