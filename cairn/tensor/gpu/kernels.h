// Cairn's GPU kernels, written so that the same source runs on a GPU and on the host.
//
// A kernel is an aggregate: its members are the parameters, `tasks` counts its independent work items,
// and its call operator does one of them. `GpuBackend` fills the struct; kernels.cu runs it on a GPU, and the
// simulated accelerator of the tests runs it on the host.
//
// A task is one thread's, unless the kernel has a member `threads`. Then it is a block's, and its body is a
// list of phases, with a barrier after each:
//
//   block.each(f)            Every thread calls f(thread).
//   block.once(f)            One thread calls f().
//   block.reduce(merge, f)   The same as `each`, and all get the merged results: a tree in each warp, then the
//                            warps in order.
//   block.shared<T, N>()     The block's uninitialised array.
//
// Code between phases must give the same values in every thread, and must not write to memory. The host runs it
// once, and takes the threads of a phase in any order.
//
// Kernels are templates only in the type that they compute in. Storage types are read at run time (pack.h), so
// f32 and bf16 operands mix with no casts. Geometry depends on the problem alone (geometry.h), and there are no
// atomic sums, so results repeat exactly. Indices have 64 bits.
#pragma once

#include "cairn/tensor/gpu/row_kernels.h"
#include "cairn/tensor/gpu/spatial_kernels.h"

namespace cairn::gpu {

template <class... K>
struct KernelList {
  template <class... More>
  constexpr KernelList<K..., More...> operator+(KernelList<More...> /*more*/) const {
    return {};
  }
  /// The position of a kernel, by which a `Launch` names it.
  template <class Kernel>
  requires(std::is_same_v<Kernel, K> || ...) static constexpr int id() {
    int position = 0;
    static_cast<void>(((std::is_same_v<Kernel, K> || (++position, false)) || ...));
    return position;
  }
};

template <class T>
using NumberKernels = KernelList<Map<T, 1>, Map<T, 2>, Map<T, 3>, ReduceAlong<T>, ReduceAcross<T>,
                                 ReduceCached<T>, Cumsum<T>, Gather<T>, ScatterAdd<T>>;
template <class T>
using FloatKernels =
    KernelList<Map<T, 4>, Rotate<T>, Update<T, AdamStep<Number<T>>>, Update<T, SgdStep<Number<T>, false>>,
               Update<T, SgdStep<Number<T>, true>>, SumSquares<T>, Softmax<T>, CrossEntropy<T>,
               AttentionWeights<T>, Norm<T>, NormBackward<T>, NormColumns<T>>;
template <class T>
using SpatialKernels = KernelList<Resample<T>, ChunkMoments<T>, MergeMoments<T>, ChannelForward<T>,
                                  ChannelBackward<T, true>, MergeGradients<T>, ChannelBackward<T, false>>;
using Kernels = decltype(NumberKernels<float>() + NumberKernels<double>() + NumberKernels<int64_t>() +
                         FloatKernels<float>() + FloatKernels<double>() + SpatialKernels<float>() +
                         SpatialKernels<double>() +
                         KernelList<AlignedMap<1>, AlignedMap<2>, AlignedMap<3>, AlignedMap<4>>() +
                         KernelList<SumSegments, Select, SortSpans, MergeSpans, SearchSorted>());

template <class K>
concept BlockKernel = requires(K kernel) {
  kernel.threads;
};

/// The launch of a kernel that has tasks. It points to the kernel.
template <class K>
Launch make_launch(const K& kernel) {
  static_assert(std::is_trivially_copyable_v<K> && sizeof(K) <= kMaxParameterBytes);
  constexpr int kId = Kernels::id<K>();
  if constexpr (BlockKernel<K>) {
    return {kId, count_blocks(kernel.tasks, 1), kernel.threads, &kernel, sizeof kernel};
  } else {
    return {kId, count_blocks(kernel.tasks, kBlockThreads), kBlockThreads, &kernel, sizeof kernel};
  }
}

/// Does the tasks of block `index` of `blocks`.
template <class K, class Block>
CAIRN_PORTABLE void run_block(const K& kernel, Block& block, int64_t index, int64_t blocks) {
  if constexpr (BlockKernel<K>) {
    for (int64_t task = index; task < kernel.tasks; task += blocks) kernel(block, task);
  } else {
    block.each([&](int thread) {
      for (int64_t task = index * kBlockThreads + thread; task < kernel.tasks; task += blocks * kBlockThreads)
        kernel(task);
    });
  }
}

}  // namespace cairn::gpu
