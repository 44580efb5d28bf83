// The `Machine` of tiles.h on a GPU: `wgmma` on Hopper, and `mma.sync` from Ampere on. Both hold a warpgroup's
// matrix in the same registers, so the passes are written once.
#pragma once

#include "cairn/tensor/gpu/flash/passes.h"

// The operands and the operand lists of `wgmma`, for accumulators of 32 and 64 registers.
#define CAIRN_SUMS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define CAIRN_SUMS_16(d, i) \
  CAIRN_SUMS_4(d, i), CAIRN_SUMS_4(d, i + 4), CAIRN_SUMS_4(d, i + 8), CAIRN_SUMS_4(d, i + 12)
#define CAIRN_SUMS_32(d, i) CAIRN_SUMS_16(d, i), CAIRN_SUMS_16(d, i + 16)
#define CAIRN_DECADE(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define CAIRN_LIST_30 " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" CAIRN_DECADE(1) CAIRN_DECADE(2)
#define CAIRN_LIST_32 CAIRN_LIST_30 ",%30,%31}"
#define CAIRN_LIST_64 CAIRN_LIST_30 CAIRN_DECADE(3) CAIRN_DECADE(4) CAIRN_DECADE(5) ",%60,%61,%62,%63}"
// An instruction whose name contains the type `Half`.
#define CAIRN_TYPED_ASM(prefix, suffix, ...)                \
  if constexpr (std::is_same_v<Half, F16>) {                \
    asm volatile(prefix ".f16.f16" suffix : __VA_ARGS__);   \
  } else {                                                  \
    asm volatile(prefix ".bf16.bf16" suffix : __VA_ARGS__); \
  }

namespace cairn::gpu::flash {

class TensorCores {
 public:
  __device__ __forceinline__ int thread() const { return static_cast<int>(threadIdx.x & 0x3FF); }
  __device__ __forceinline__ int block() const { return static_cast<int>(blockIdx.x); }
  __device__ __forceinline__ std::byte* shared() const {
    extern __shared__ __align__(1024) std::byte memory[];
    return memory;
  }
  __device__ __forceinline__ void synchronize() const { __syncthreads(); }

  /// Copies 16 bytes to shared memory, or writes zeros and reads nothing unless `exists`.
  __device__ __forceinline__ void start_copy(void* to, const void* from, bool exists) const {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(get_address(to)), "l"(from),
                 "r"(exists ? 16 : 0));
  }
  /// A barrier, after which the copies of all threads are visible, to the tensor cores too.
  __device__ __forceinline__ void wait_for_copies() const {
    asm volatile("cp.async.wait_all;" ::: "memory");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
  }

  /// Merges a value over the four threads that share a row of a `Fragment`.
  template <class Merge>
  __device__ __forceinline__ float reduce_row(float value, Merge merge) const {
    value = merge(value, __shfl_xor_sync(0xFFFFFFFF, value, 1));
    return merge(value, __shfl_xor_sync(0xFFFFFFFF, value, 2));
  }
  __device__ __forceinline__ float exp2(float x) const {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  /// Starts `sums` = (this warpgroup's rows of `a`) times the transpose of `b`.
  template <class Half, int Rows, int Columns, int Width>
  __device__ __forceinline__ void start_product(Half, Fragment<Columns>& sums, SharedTile<Rows, Width> a,
                                                SharedTile<Columns, Width> b) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const int group = Rows == kGroupRows ? 0 : __shfl_sync(0xFFFFFFFF, thread() / kGroupThreads, 0);
    const uint64_t a_base = describe(a.data + group * kGroupRows * kPanelRowBytes, 0),
                   b_base = describe(b.data, 0);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    CAIRN_UNROLL
    for (int k = 0; k < Width; k += 16) {
      const uint64_t left = a_base + (k / kPanelWidth * a.kPanelBytes + k % kPanelWidth * 2) / 16;
      const uint64_t right = b_base + (k / kPanelWidth * b.kPanelBytes + k % kPanelWidth * 2) / 16;
      if constexpr (Columns == 64) {
        CAIRN_TYPED_ASM("{.reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32",
                        CAIRN_LIST_32 ", %32, %33, p, 1, 1, 0, 0;}", CAIRN_SUMS_32(sums, 0)
                        : "l"(left), "l"(right), "r"(k))
      } else {
        CAIRN_TYPED_ASM("{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32",
                        CAIRN_LIST_64 ", %64, %65, p, 1, 1, 0, 0;}", CAIRN_SUMS_32(sums, 0),
                        CAIRN_SUMS_32(sums, 32)
                        : "l"(left), "l"(right), "r"(k))
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
    const int lane = thread() % 32;
    sums = {};
    CAIRN_UNROLL
    for (int vector = 0; vector < Width / 8; vector += 2) {
      const Words left =
          load_matrices<false>(a.find_vector(thread() / 32 * 16 + lane % 16, vector + lane / 16));
      CAIRN_UNROLL
      for (int n = 0; n < Columns; n += 16) {
        multiply_add<Half>(
            &sums[n / 2], left.data(),
            load_matrices<false>(b.find_vector(n + lane % 8 + lane / 16 * 8, vector + lane / 8 % 2)));
      }
    }
#endif
  }

  /// Starts `sums` += `a` times `b`.
  template <class Half, int Columns, int Width>
  __device__ __forceinline__ void start_accumulation(Half, Fragment<Width>& sums, PackedFragment<Columns> a,
                                                     SharedTile<Columns, Width> b) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const uint64_t b_base = describe(b.data, b.kPanelBytes);
    // The compiler must not move the writes of these registers past the fence.
    CAIRN_UNROLL
    for (uint32_t& word : a) asm volatile("" : "+r"(word)::"memory");
    pin_registers(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    CAIRN_UNROLL
    for (int k = 0; k < Columns; k += 16) {
      const uint64_t right = b_base + k * kPanelRowBytes / 16;
      const uint32_t* const left = &a[k / 4];
      if constexpr (Width == 64) {
        CAIRN_TYPED_ASM("wgmma.mma_async.sync.aligned.m64n64k16.f32",
                        CAIRN_LIST_32 ", {%32,%33,%34,%35}, %36, 1, 1, 1, 1;", CAIRN_SUMS_32(sums, 0)
                        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
      } else {
        CAIRN_TYPED_ASM("wgmma.mma_async.sync.aligned.m64n128k16.f32",
                        CAIRN_LIST_64 ", {%64,%65,%66,%67}, %68, 1, 1, 1, 1;", CAIRN_SUMS_32(sums, 0),
                        CAIRN_SUMS_32(sums, 32)
                        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
    const int lane = thread() % 32;
    CAIRN_UNROLL
    for (int k = 0; k < Columns; k += 16) {
      CAIRN_UNROLL
      for (int n = 0; n < Width; n += 16)
        multiply_add<Half>(&sums[n / 2], &a[k / 4],
                           load_matrices<true>(b.find_vector(k + lane % 16, n / 8 + lane / 16)));
    }
#endif
  }

  /// Waits for all but the last `Pending` products that were started. Those waited for include `sums`.
  template <int Pending = 0, size_t N>
  __device__ __forceinline__ void wait_for_product([[maybe_unused]] std::array<float, N>& sums) const {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
    pin_registers(sums);
#endif
  }

 private:
  __device__ __forceinline__ static uint32_t get_address(const void* shared) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  }

  template <size_t N>
  __device__ __forceinline__ static void pin_registers(std::array<float, N>& values) {
    CAIRN_UNROLL
    for (float& value : values) asm volatile("" : "+f"(value)::"memory");
  }

  /// A `wgmma` matrix descriptor: 128-byte swizzle, and 1024 bytes from one group of eight rows to the next.
  __device__ __forceinline__ static uint64_t describe(const std::byte* shared, int panel_bytes) {
    return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | (panel_bytes / 16 << 16 | get_address(shared) / 16);
  }

  /// Four 8 x 8 matrices, of which each thread of the warp addresses one row.
  template <bool Transpose>
  __device__ __forceinline__ static Words load_matrices(const std::byte* row) {
    Words w;
    if constexpr (Transpose) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(get_address(row)));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "r"(get_address(row)));
    }
    return w;
  }

  /// A warp's 16 x 16 `sums` += `a` times `b`.
  template <class Half>
  __device__ __forceinline__ static void multiply_add(float* sums, const uint32_t* a, const Words& b) {
    CAIRN_UNROLL
    for (int i = 0; i < 4; i += 2) {
      CAIRN_TYPED_ASM("mma.sync.aligned.m16n8k16.row.col.f32",
                      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};", CAIRN_SUMS_4(sums, 2 * i)
                      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[i]), "r"(b[i + 1]))
    }
  }
};

template <class Half, class T>
__global__ void __launch_bounds__(T::kThreads, T::kResidentBlocks)
    run_pass(const __grid_constant__ Params params) {
#if __CUDA_ARCH__ >= 800
  TensorCores machine;
  run_thread<Half, T>(machine, params);
#endif
}

}  // namespace cairn::gpu::flash
