// Launches the kernels of spatial_kernels.h.
#include "cairn/tensor/detail/spatial.h"

#include "cairn/tensor/gpu/launcher.h"

namespace cairn::gpu {
namespace {

/// For the arrays of one norm, of which the first is x.
template <class T>
class ChannelLauncher : public Launcher {
 public:
  ChannelLauncher(GpuBackend* backend, std::initializer_list<const Array*> arrays)
      : Launcher(backend), x_(**arrays.begin()) {
    // Chunks are as long as possible while the threads still fill a large GPU.
    constexpr int64_t kTargetThreadCount = 1 << 17, kMinLength = 4, kMaxLength = 64;
    const int64_t pixels = x_.size(1), channels = x_.size(2), packs = count_packs<T>(channels);
    const int64_t length = std::clamp(x_.size(0) * pixels * packs / kTargetThreadCount, kMinLength, kMaxLength);
    const auto is_array_aligned = [&](const Array* array) { return all_move_as_words<T>(run(*array)); };
    chunks = {pixels,
              channels,
              length,
              Divisor(packs),
              Divisor(ceil_div(pixels, length)),
              channels % kLanes<T> == 0 && std::ranges::all_of(arrays, is_array_aligned)};
    tasks = x_.size(0) * chunks.chunks.value() * packs;
  }

  ChannelAffine<T> affine(const ChannelNorm& norm) const {
    return {static_cast<T>(norm.eps),          norm.relu,        run(norm.moments),
            run(norm.moments.sliced(0, 1, 1)), run(norm.weight), run(norm.bias)};
  }
  /// Two arrays of [S, `count`, C].
  std::array<Array, 2> pair(int64_t count) const {
    const Array both = Array::workspace({2, x_.size(0), count, x_.size(2)}, dtype_of<T>(), x_.device());
    return {both.sliced(0, 0, 1), both.sliced(0, 1, 1)};
  }
  T* data(const Array& array) const { return pointer<T>(array); }

  ChannelChunks<T> chunks;
  int64_t tasks = 0;

 private:
  const Array& x_;
};

}  // namespace

void GpuBackend::resample(const Resampling& params) {
  const Launcher launcher(this);
  const int64_t channels = params.x.size(3);
  with_float_type(params.x.dtype(), [&]<class T>(T) {
    const auto table = [&](const Array& taps) {
      return typename Resample<T>::Table{launcher.pointer<double>(taps), 2 * taps.size(1)};
    };
    launcher(Resample<T>{params.out.numel() / channels * count_packs<T>(channels), params.mode,
                         params.x.size(1), params.x.size(2), channels, Divisor(params.out.size(1)),
                         Divisor(params.out.size(2)), Divisor(count_packs<T>(channels)), table(params.rows),
                         table(params.columns), launcher.run(params.x), launcher.run(params.argmax_codes),
                         launcher.run(params.out)});
  });
}

void GpuBackend::channel_moments(const Array& x, int64_t group, const Array& moments) {
  with_float_type(x.dtype(), [&]<class T>(T) {
    const ChannelLauncher<T> launcher(this, {&x});
    const int64_t count = launcher.chunks.chunks.value();
    const std::array<Array, 2> parts = launcher.pair(count);
    launcher(ChunkMoments<T>{launcher.tasks, launcher.chunks, launcher.run(x), launcher.run(parts[0]),
                             launcher.run(parts[1])});
    launcher(MergeMoments<T>{x.size(0) * x.size(2) / group, choose_thread_count(ceil_div(count * group, 4)),
                             launcher.chunks, Divisor(group), launcher.data(parts[0]), launcher.data(parts[1]),
                             launcher.data(moments), launcher.data(moments.sliced(0, 1, 1))});
  });
}

void GpuBackend::channel_norm(const ChannelNorm& norm, const Array& residual, const Array& out) {
  with_float_type(out.dtype(), [&]<class T>(T) {
    const ChannelLauncher<T> launcher(this, {&norm.x, &residual, &out});
    launcher(ChannelForward<T>{launcher.tasks,
                               launcher.chunks,
                               launcher.affine(norm),
                               {launcher.run(norm.x), launcher.run(residual)},
                               launcher.run(out)});
  });
}

void GpuBackend::channel_norm_backward(const ChannelNorm& norm, const ChannelNormGradients& gradients) {
  with_float_type(norm.x.dtype(), [&]<class T>(T) {
    const ChannelLauncher<T> launcher(
        this, {&norm.x, &gradients.grad, &gradients.out, &gradients.x, &gradients.residual});
    const int64_t count = launcher.chunks.chunks.value(), group = std::max<int64_t>(gradients.group, 1);
    const ChannelAffine<T> affine = launcher.affine(norm);
    const std::array inputs{launcher.run(norm.x), launcher.run(gradients.grad), launcher.run(gradients.out)};
    const std::array<Array, 2> sums = launcher.pair(count), terms = launcher.pair(1);
    launcher(ChannelBackward<T, true>{launcher.tasks, launcher.chunks, affine, inputs, launcher.run(sums[0]),
                                      launcher.run(sums[1])});
    launcher(MergeGradients<T>{
        gradients.bias.numel() / group, choose_thread_count(ceil_div(count, 4)), launcher.chunks, affine, group,
        gradients.group == 0, launcher.data(sums[0]), launcher.data(sums[1]), launcher.data(gradients.bias),
        launcher.data(gradients.weight), launcher.data(terms[0]), launcher.data(terms[1])});
    if (!gradients.x.defined() && !gradients.residual.defined()) return;
    launcher(ChannelBackward<T, false>{launcher.tasks, launcher.chunks, affine, inputs, launcher.run(terms[0]),
                                       launcher.run(terms[1]), launcher.run(gradients.x),
                                       launcher.run(gradients.residual)});
  });
}

}  // namespace cairn::gpu
