// The CPU as a device: its memory and its streams.
#include "cairn/tensor/cpu/cpu_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <unordered_set>

#include "cairn/tensor/cpu/onednn.h"
#include "cairn/tensor/cpu/vec.h"
#include "cairn/tensor/resources.h"

namespace cairn::cpu {
namespace {

class HostPages final : public Pages {
 public:
  explicit HostPages(int64_t size) : size_(size) {}

  int64_t size() const override { return size_; }
  std::byte* reserve(int64_t bytes) override {
    // A system that always overcommits would grant any size, and kill the process as it fills it.
    const MemoryLimits limits = read_memory_limits();
    if (bytes > limits.total_bytes + limits.swap_bytes) return nullptr;
    void* range = mmap(nullptr, bytes + kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (range == MAP_FAILED) return nullptr;
    const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(range));
    std::byte* base = static_cast<std::byte*>(range) + (round_up(address, kSize) - address);
    // Huge pages cost one fault and one TLB entry per 2 MiB, where the kernel agrees.
    madvise(base, bytes, size_ == kSize ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return base;
  }
  bool commit(std::byte* /*page*/) override { return true; }  // The first touch does it.
  void decommit(std::byte* page) override { decommit_range(page, size_); }
  void decommit_range(std::byte* address, int64_t bytes) override {
    // The system's pages may be larger than a block's alignment, and must not take a neighbour's bytes.
    const int64_t system_page = sysconf(_SC_PAGESIZE);
    const auto begin = static_cast<int64_t>(reinterpret_cast<uintptr_t>(address));
    const int64_t skipped = round_up(begin, system_page) - begin;
    if (bytes > skipped)
      madvise(address + skipped, (bytes - skipped) / system_page * system_page, MADV_DONTNEED);
  }
  bool is_host() const override { return true; }
  void set_split(std::byte* page, bool is_split) override {
    madvise(page, size_, is_split ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  }

  /// Saves the kernel from clearing a new huge page. Each target becomes a mapping of its own, of which a
  /// process can have only so many.
  bool move(std::byte* from, std::byte* to) override {
    constexpr size_t kMaxTargets = 8192;
    if (size_ != kSize || !can_move_ || (targets_.size() == kMaxTargets && !targets_.contains(to)))
      return false;
    targets_.insert(to);
    can_move_ = mremap(from, size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to) != MAP_FAILED;
    // A failure may have unmapped the target.
    if (!can_move_ &&
        mmap(to, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
      throw OutOfMemory("out of memory: the system refused to map a page");
    }
    return can_move_;
  }

 private:
  int64_t size_;
  bool can_move_ = true;
  std::unordered_set<const std::byte*> targets_;
};

/// CPU work is done by the time that it has been queued.
class ImmediateStream final : public Stream {
 public:
  std::shared_ptr<const Event> record() override { return done_; }
  void wait(const Event& event) override { event.synchronize(); }

 private:
  struct Done final : Event {
    bool done() const override { return true; }
    void synchronize() const override {}
  };
  std::shared_ptr<const Event> done_ = std::make_shared<Done>();
};

}  // namespace

CpuBackend::CpuBackend()
    : allocator_(std::make_unique<HostPages>(Pages::kSize), std::make_unique<HostPages>(sysconf(_SC_PAGESIZE))),
      stream_(std::make_unique<ImmediateStream>()) {}

std::string CpuBackend::describe() const {
  std::string library = "no oneDNN";
  if constexpr (onednn::kAvailable) library = onednn::version();
  return fmt::format("{} thread{}, {}, {}-bit vectors", num_threads(), num_threads() == 1 ? "" : "s", library,
                     kVectorBytes * 8);
}

Allocator& CpuBackend::allocator() { return allocator_; }
Stream& CpuBackend::stream(StreamRole /*role*/) { return *stream_; }

void CpuBackend::transfer(void* to, const void* from, int64_t bytes, Stream& /*stream*/) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

}  // namespace cairn::cpu
