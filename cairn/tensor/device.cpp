#include "cairn/tensor/device.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "cairn/tensor/cpu/cpu_backend.h"    // Back end: this file constructs them.
#include "cairn/tensor/cuda/cuda_backend.h"  // Back end: likewise.
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/resources.h"
#include "cairn/tensor/tf32.h"

namespace cairn {
namespace {

constexpr std::array<std::string_view, 3> kTypeNames{"cpu", "cuda", "sim"};

#ifdef CAIRN_HAS_CUDA
constinit std::array<Backend* (*)(int), kTypeNames.size()> finders{nullptr, cuda::find_backend};
#else
constinit std::array<Backend* (*)(int), kTypeNames.size()> finders{};
#endif

}  // namespace

std::string to_string(Device device) {
  const std::string_view type = kTypeNames.at(static_cast<size_t>(device.type));
  return device == Device{} ? std::string(type) : fmt::format("{}:{}", type, device.index);
}

Device parse_device(std::string_view name) {
  const std::string_view type = name.substr(0, name.find(':'));
  const auto* const found = std::find(kTypeNames.begin(), kTypeNames.end(), type);
  Device device{static_cast<DeviceType>(found - kTypeNames.begin())};
  bool known = found != kTypeNames.end();
  if (known && type != name) {
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + type.size() + 1, end, device.index);
    known =
        device.type != DeviceType::cpu && parsed.ec == std::errc() && parsed.ptr == end && device.index >= 0;
  }
  check(known, "unknown device '{}': expected cpu, cuda or cuda:N", name);
  backend(device);
  return device;
}

void register_backend(DeviceType type, Backend* (*find)(int index)) {
  finders.at(static_cast<size_t>(type)) = find;
}

Backend& backend(Device device) {
  if (device == Device{}) {
    // Never destroyed, so that tensors with static lifetime can still be freed at exit.
    static auto* const cpu = new cpu::CpuBackend;
    return *cpu;
  }
  const auto find = finders.at(static_cast<size_t>(device.type));
  check(find != nullptr, "device {} is not available: {}; use cpu", device,
        device.type == DeviceType::sim ? "only a build with the tests has the simulated accelerator"
                                       : "Cairn was built without the CUDA Toolkit");
  Backend* const found = find(device.index);
  check(found != nullptr, "device {} is not available: there is none with that index", device);
  return *found;
}

Stream& stream(Device device, StreamRole role) { return backend(device).stream(role); }

void allow_tf32(Device device) { backend(device).allow_tf32(); }

int64_t read_available_memory([[maybe_unused]] Device device) {
#ifdef CAIRN_HAS_CUDA
  if (device.type == DeviceType::cuda) return cuda::read_free_memory(backend(device));
#endif
  return read_available_host_memory();
}

std::string describe(Device device) { return fmt::format("{}: {}", device, backend(device).describe()); }

}  // namespace cairn
