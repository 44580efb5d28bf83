#include "tests/gpu/flash_emulator.h"

#include <pthread.h>

#include <cstring>
#include <thread>

#include "cairn/tensor/gpu/flash/passes.h"

namespace cairn::test {
namespace {

using namespace gpu::flash;

/// What the threads of one block share.
struct Block {
  Block(int thread_count, int shared_bytes) : shared(shared_bytes), exchange_slots(thread_count) {
    pthread_barrier_init(&barrier, nullptr, thread_count);
  }
  ~Block() { pthread_barrier_destroy(&barrier); }

  std::vector<std::byte> shared;
  std::vector<std::array<uint32_t, kMaxTileRows / 4>> exchange_slots;  ///< For exchanges within a warp.
  pthread_barrier_t barrier{};                                         // `std::barrier` spins.
  int64_t score_count = 0;
};

/// The `Machine` of tiles.h. A copy takes effect at the next `wait_for_copies`, as late as a GPU's may.
class HostMachine {
 public:
  HostMachine(Block& block, int block_index, int thread_index)
      : block_(block), block_index_(block_index), thread_index_(thread_index) {}

  int thread() const { return thread_index_; }
  int block() const { return block_index_; }
  std::byte* shared() const { return block_.shared.data(); }
  void synchronize() const { pthread_barrier_wait(&block_.barrier); }
  static float exp2(float x) { return std::exp2(x); }

  void start_copy(void* to, const void* from, bool exists) {
    std::memset(to, 0xFF, sizeof(gpu::Words));
    pending_copies_.emplace_back(to,
                                 exists ? gpu::load_words(static_cast<const std::byte*>(from)) : gpu::Words{});
  }
  void wait_for_copies() {
    for (const auto& [to, words] : std::exchange(pending_copies_, {})) std::memcpy(to, &words, sizeof words);
    synchronize();
  }

  float reduce_row(float value, auto merge) const {
    const auto values = gather_from_row(value);
    return merge(merge(values[0], values[1]), merge(values[2], values[3]));
  }

  template <class Half, int Rows, int Columns, int Width>
  void start_product(Half, Fragment<Columns>& sums, SharedTile<Rows, Width> a,
                     SharedTile<Columns, Width> b) const {
    if (thread_index_ == 0) block_.score_count += Rows * Columns;
    visit_fragment<Columns>([&](int i, int row, int column) {
      sums[i] = 0;
      const int a_row = thread_index_ / 32 * 16 + thread_index_ % 32 / 4 + 8 * row;
      for (int k = 0; k < Width; ++k) sums[i] += read<Half>(a, a_row, k) * read<Half>(b, get_column(column), k);
    });
  }
  template <class Half, int Columns, int Width>
  void start_accumulation(Half, Fragment<Width>& sums, PackedFragment<Columns> a,
                          SharedTile<Columns, Width> b) const {
    const auto fragments = gather_from_row(std::bit_cast<std::array<Half, Columns / 2>>(a));
    visit_fragment<Width>([&](int i, int row, int column) {
      for (int k = 0; k < Columns; ++k)
        sums[i] +=
            fragments[k % 8 / 2][k / 8 * 4 + 2 * row + k % 2].wide() * read<Half>(b, k, get_column(column));
    });
  }
  template <int Pending = 0>
  void wait_for_product(auto& /*sums*/) const {}

 private:
  int get_column(int column) const { return thread_index_ % 4 * 2 + column; }
  template <class Half>
  static float read(auto tile, int row, int column) {
    return reinterpret_cast<const Half*>(tile.find_vector(row, column / 8))[column % 8].wide();
  }

  /// The values of the four threads that share this thread's rows.
  template <class Value>
  std::array<Value, 4> gather_from_row(const Value& value) const {
    std::memcpy(&block_.exchange_slots[thread_index_], &value, sizeof value);
    synchronize();
    std::array<Value, 4> values;
    for (int i = 0; i < 4; ++i)
      std::memcpy(&values[i], &block_.exchange_slots[thread_index_ / 4 * 4 + i], sizeof value);
    synchronize();
    return values;
  }

  Block& block_;
  int block_index_, thread_index_;
  std::vector<std::pair<void*, gpu::Words>> pending_copies_;
};

}  // namespace

void FlashEmulator::launch(Pass pass, const Params& params) {
  visit_kernel(pass, params, [&]<class Half, class T>(Half, T) {
    Block block(T::kThreads, T::kSharedBytes);
    const auto run_blocks = [&](int thread_index) {
      for (int block_index = 0; block_index < T::count_blocks(params); ++block_index) {
        HostMachine machine(block, block_index, thread_index);
        machine.synchronize();
        if (thread_index == 0) std::ranges::fill(block.shared, std::byte{0xFF});
        machine.synchronize();
        run_thread<Half, T>(machine, params);
      }
    };
    std::vector<std::jthread> threads;
    threads.reserve(T::kThreads);
    for (int i = 0; i < T::kThreads; ++i) threads.emplace_back(run_blocks, i);
    threads.clear();
    score_count += block.score_count;
  });
}

}  // namespace cairn::test
