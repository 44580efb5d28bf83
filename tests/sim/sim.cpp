// The simulated accelerator's back end. A queued kernel sees its arguments as CPU arrays that borrow the
// device's memory, so, as on a GPU, it keeps no storage alive.
#include "tests/sim/sim.h"

#include <cstring>
#include <utility>

#include "cairn/tensor/cuda/host_memory.h"
#include "cairn/tensor/detail/spatial.h"
#include "cairn/tensor/gpu/gpu_backend.h"
#include "tests/sim/hardware.h"
#include "tests/sim/host_kernels.h"

namespace cairn::sim {
namespace {

/// A device's memory and streams, and its matrix products, which are the CPU's.
template <class Base>
class Machine : public Base {
 public:
  Machine(Device device, const Options& options) : device_(device) { configure(options); }

  Options configure(const Options& options) {
    check(options.max_delay.count() >= 0, "sim: the delay cannot be negative");
    allocator_.trim();
    pages_->set_capacity(options.capacity);
    for (size_t i = 0; i < streams_.size(); ++i)
      streams_[i].set_delays(3 * options.seed + i, options.max_delay);
    return std::exchange(options_, options);
  }
  int64_t pinned_bytes() const { return pinned_bytes_; }

  std::string describe() const override { return "a simulated accelerator, on " + host().describe(); }
  Allocator& allocator() override { return allocator_; }
  ThreadStream& stream(StreamRole role) override { return streams_.at(static_cast<size_t>(role)); }

  void free(Allocator::Block* block) override {
    compute().launch(
        [memory = pages_->resolve(block->data), bytes = block->requested] { poison(memory, bytes); });
    allocator_.free(block);
  }

  void transfer(void* to, const void* from, int64_t bytes, Stream& stream) override {
    if (bytes == 0) return;
    dynamic_cast<ThreadStream&>(stream).launch(
        [to = pages_->resolve(to), from = pages_->resolve(from), bytes] { std::memcpy(to, from, bytes); });
  }

  void upload(void* to, const void* from, int64_t bytes) override { uploader_.upload(to, from, bytes); }
  GemmHints gemm_hints() const override { return options_.gemm_hints; }

  std::shared_ptr<std::byte> pinned(int64_t bytes) override {
    const std::shared_ptr<std::byte> memory = Backend::pinned(bytes);
    poison(memory.get(), bytes);
    pinned_bytes_ += bytes;
    return {memory.get(), [this, owner = memory, bytes](std::byte* data) mutable {
              poison(data, bytes);
              owner.reset();
              pinned_bytes_ -= bytes;
            }};
  }

  void gemm(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) override {
    run(&Backend::gemm, a, b, bias, accumulate, out);
  }

 protected:
  static Backend& host() { return backend(Device{}); }
  ThreadStream& compute() { return stream(StreamRole::compute); }

  void enqueue(std::function<void()> kernel) {
    // At exit, kernels must be done before the statics that they use are destroyed. Thread-locals go first.
    static thread_local const struct Drain {
      ~Drain() { stream.record()->synchronize(); }
      Stream& stream;
    } drain{compute()};
    compute().launch([kernel = std::move(kernel), threads = num_threads()] {
      set_num_threads(threads);
      kernel();
    });
  }

  void run(auto kernel, const auto&... arguments) {
    enqueue([kernel, ... host_views = view_on_host(arguments)] { (host().*kernel)(host_views...); });
  }

  /// The memory behind an array's storage.
  std::byte* get_host_address(const Array& array) const {
    check(array.device() == device_, "sim: a kernel was given an array on {}", array.device());
    return pages_->resolve(array.storage()->data());
  }

  /// What a queued kernel keeps of an argument.
  Array view_on_host(const Array& array) const {
    if (!array.defined()) return {};
    struct BorrowedStorage {
      BorrowedStorage(std::byte* data, const Storage& owner)
          : block{.data = data, .requested = owner.bytes()}, storage(block, owner.dtype(), {}) {}
      Allocator::Block block;
      Storage storage;
    };
    const auto borrowed = std::make_shared<BorrowedStorage>(get_host_address(array), *array.storage());
    return {{borrowed, &borrowed->storage}, array.layout()};
  }
  NormGradients view_on_host(const NormGradients& g) const {
    return {view_on_host(g.x), view_on_host(g.weight), view_on_host(g.bias), view_on_host(g.x_addend)};
  }
  AttentionSpec view_on_host(const AttentionSpec& spec) const { return spec; }
  AttentionInputs view_on_host(const AttentionInputs& in) const {
    return {view_on_host(in.q), view_on_host(in.k), view_on_host(in.v), view_on_host(in.mask),
            view_on_host(in.bias)};
  }
  AttentionOutputs view_on_host(const AttentionOutputs& out) const {
    return {view_on_host(out.out), view_on_host(out.lse)};
  }
  AttentionGradients view_on_host(const AttentionGradients& g) const {
    return {view_on_host(g.q), view_on_host(g.k), view_on_host(g.v), view_on_host(g.bias)};
  }
  Convolution view_on_host(const Convolution& c) const {
    return {c.result,          c.geometry,           view_on_host(c.x), view_on_host(c.weight),
            view_on_host(c.y), view_on_host(c.bias), c.accumulate};
  }
  Resampling view_on_host(const Resampling& r) const {
    return {r.mode,
            view_on_host(r.rows),
            view_on_host(r.columns),
            view_on_host(r.x),
            view_on_host(r.argmax_codes),
            view_on_host(r.out)};
  }
  ChannelNorm view_on_host(const ChannelNorm& n) const {
    return {n.eps,
            n.relu,
            view_on_host(n.x),
            view_on_host(n.moments),
            view_on_host(n.weight),
            view_on_host(n.bias)};
  }
  ChannelNormGradients view_on_host(const ChannelNormGradients& g) const {
    return {g.group,
            view_on_host(g.grad),
            view_on_host(g.out),
            view_on_host(g.x),
            view_on_host(g.residual),
            view_on_host(g.weight),
            view_on_host(g.bias)};
  }
  Arrays view_on_host(std::span<const Array> arrays) const {
    Arrays host_views;
    for (const Array& array : arrays) host_views.push_back(view_on_host(array));
    return host_views;
  }
  std::vector<UpdateSlot> view_on_host(std::span<const UpdateSlot> slots) const {
    std::vector<UpdateSlot> host_views;
    for (const UpdateSlot& slot : slots) {
      host_views.push_back({view_on_host(slot.value),
                            view_on_host(slot.grad),
                            {view_on_host(slot.state[0]), view_on_host(slot.state[1])},
                            slot.step});
    }
    return host_views;
  }
  std::string view_on_host(std::string_view text) const { return std::string(text); }
  template <class T>
  requires std::is_trivially_copyable_v<T> T view_on_host(const T& value)
  const { return value; }

 private:
  Device device_;
  std::array<ThreadStream, 3> streams_{ThreadStream(8), ThreadStream(1), ThreadStream(1)};
  DevicePages* pages_ = new DevicePages(compute());
  Allocator allocator_{std::unique_ptr<Pages>(pages_)};
  cuda::PinnedPool staging_{[this](int64_t bytes) { return this->Backend::pinned(bytes); }};
  cuda::Uploader uploader_{*this, staging_};
  Options options_;
  std::atomic<int64_t> pinned_bytes_ = 0;
};

class CpuKernels final : public Machine<Backend> {
 public:
  CpuKernels() : Machine(kDevice, {}) {}

  void copy(const Array& from, const Array& to) override { run(&Backend::copy, from, to); }

  void map(MapKernel kernel, std::span<const MapOperand> operands, const Array& out) override {
    const auto arrays = std::make_shared<std::deque<Array>>();
    std::vector<MapOperand> host_views(operands.begin(), operands.end());
    for (MapOperand& operand : host_views) {
      if (auto* array = std::get_if<const Array*>(&operand))
        *array = &arrays->emplace_back(view_on_host(**array));
    }
    enqueue([kernel, arrays, host_views, out = view_on_host(out)] { host().map(kernel, host_views, out); });
  }

  void reduce(Reduction reduction, const Array& x, const Array& out) override {
    run(&Backend::reduce, reduction, x, out);
  }
  void sum_of_squares(std::span<const Array> arrays, const Array& out) override {
    run(&Backend::sum_of_squares, arrays, out);
  }
  void cumsum(const Array& x, const Array& out) override { run(&Backend::cumsum, x, out); }
  void argsort(const Array& x, bool descending, const Array& out) override {
    run(&Backend::argsort, x, descending, out);
  }
  void search_sorted(const Array& sorted, const Array& values, const Array& out) override {
    run(&Backend::search_sorted, sorted, values, out);
  }
  void softmax(const Array& x, bool log, const Array& out) override { run(&Backend::softmax, x, log, out); }
  void norm(const NormSpec& spec, const Array& x, const Array& weight, const Array& bias,
            const Array& out) override {
    run(&Backend::norm, spec, x, weight, bias, out);
  }
  void norm_backward(const NormSpec& spec, const Array& x, const Array& weight, const Array& grad,
                     const NormGradients& gradients) override {
    run(&Backend::norm_backward, spec, x, weight, grad, gradients);
  }
  void rotate(const Array& x, const Array& cos, const Array& sin, bool inverse, const Array& out) override {
    run(&Backend::rotate, x, cos, sin, inverse, out);
  }
  void cross_entropy(const CrossEntropySpec& spec, const Array& logits, const Array& targets,
                     const Array& scale, const Array& losses, const Array& grad) override {
    run(&Backend::cross_entropy, spec, logits, targets, scale, losses, grad);
  }
  void gather(std::string_view op, const Array& x, int axis, const Array& index, const Array& out) override {
    run(&Backend::gather, op, x, axis, index, out);
  }
  void scatter_add(std::string_view op, const Array& values, int axis, const Array& index,
                   const Array& out) override {
    run(&Backend::scatter_add, op, values, axis, index, out);
  }
  void attention(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out) override {
    run(&Backend::attention, spec, in, out);
  }
  void attention_backward(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out,
                          const Array& grad, const AttentionGradients& gradients) override {
    run(&Backend::attention_backward, spec, in, out, grad, gradients);
  }
  void convolve(const Convolution& params) override { run(&Backend::convolve, params); }
  void resample(const Resampling& params) override { run(&Backend::resample, params); }
  void channel_moments(const Array& x, int64_t group, const Array& moments) override {
    run(&Backend::channel_moments, x, group, moments);
  }
  void channel_norm(const ChannelNorm& norm, const Array& residual, const Array& out) override {
    run(&Backend::channel_norm, norm, residual, out);
  }
  void channel_norm_backward(const ChannelNorm& norm, const ChannelNormGradients& gradients) override {
    run(&Backend::channel_norm_backward, norm, gradients);
  }
  void update(const UpdateRule& rule, std::span<const UpdateSlot> slots) override {
    run(&Backend::update, rule, slots);
  }
};

class GpuKernels final : public Machine<gpu::GpuBackend> {
 public:
  GpuKernels() : Machine(kKernelDevice, {.max_delay = {}}) {}

  GemmHints gemm_hints() const override { return {.multiple = 64}; }

  void launch(const gpu::Launch& launch) override {
    const auto* first = static_cast<const std::byte*>(launch.parameters);
    enqueue([this, launch = launch, bytes = std::vector(first, first + launch.bytes),
             seed = launches_++]() mutable {
      launch.parameters = bytes.data();
      run_on_host(launch, seed);
      gpu::throw_if_set(fault_);  // The stream keeps the error for its next synchronisation.
    });
  }
  gpu::Fault* fault_record() override { return &fault_; }
  std::byte* address(const Array& array) const override {
    return get_host_address(array) + array.layout().offset * size_of(array.dtype());
  }

 private:
  gpu::Fault fault_{};
  std::atomic<uint64_t> launches_ = 0;
};

template <class B = CpuKernels>
B& device() {
  static auto* const instance = new B;  // Never destroyed, like the CPU's.
  return *instance;
}

Backend* find(int index) {
  if (index == kKernelDevice.index) return &device<GpuKernels>();
  return index == kDevice.index ? &device() : nullptr;
}

[[maybe_unused]] const bool kRegistered = (register_backend(DeviceType::sim, find), true);

}  // namespace

Configured::Configured(const Options& options) : outer_(device().configure(options)) {}
Configured::~Configured() { device().configure(outer_); }

Stall::Stall(StreamRole role) {
  device().stream(role).launch([over = over_.get_future().share()] { over.wait(); });
}

int64_t pinned_bytes() { return device().pinned_bytes(); }

}  // namespace cairn::sim
