// Kernels whose threads each turn packs into packs: formulas, rotary embeddings and optimizer steps.
#pragma once

#include "cairn/tensor/detail/formulas.h"
#include "cairn/tensor/detail/steps.h"
#include "cairn/tensor/gpu/geometry.h"
#include "cairn/tensor/gpu/number.h"

namespace cairn::gpu {

template <class T>
struct MapSource {
  enum class Kind : uint8_t { array, constant, position, random };

  Kind kind = Kind::array;
  T constant = 0;
  RandomKey key;
};

/// Every part of every formula that has N operands. Sharing one kernel, and so its loads and stores, keeps the
/// build short; the branch to the formula is taken once per pack.
template <class T, int N, class Indexer = Packs<T, N + 1>>
struct Map {
  using Operand = MapSource<T>;
  using Kind = typename Operand::Kind;
  /// `AlignedPacks` provides no positions, and therefore no random numbers.
  static constexpr bool kAligned = std::is_same_v<Indexer, AlignedPacks<N + 1>>;
  static constexpr int kResidentBlocks = !kAligned ? 3 : (N <= 2 ? 6 : 4);
  static constexpr int kParts = 4;
  static constexpr int make_code(int formula, int part) { return formula * kParts + part + 1; }

  CAIRN_PORTABLE void operator()(int64_t task) const {
    const auto item = packs[task];
    std::array<Loading<T>, N> loads;
    CAIRN_UNROLL
    for (int i = 0; i < N; ++i) loads[i] = Loading<T>(item.runs[i], item.count);
    std::array<Pack<T>, N> in;
    CAIRN_UNROLL
    for (int i = 0; i < N; ++i) {
      in[i] = loads[i].finish(operands[i].constant);
      if constexpr (!kAligned) {
        if (operands[i].kind == Kind::random) in[i] = uniform<T>(operands[i].key, item.position);
        if (operands[i].kind == Kind::position)
          for_lanes<T>([&](int j) { in[i][j] = static_cast<T>(item.position + j); });
      }
    }
    Pack<T> out{};
    dispatch<0, std::tuple_size_v<formula::All> * kParts>(in, out);
    store(item.runs[N], item.count, out);
  }

  /// Finds `code` in a range by halving it.
  template <int First, int End>
  CAIRN_PORTABLE void dispatch(const std::array<Pack<T>, N>& in, Pack<T>& out) const {
    if constexpr (End - First > 1) {
      constexpr int kMiddle = (First + End) / 2;
      code < kMiddle ? dispatch<First, kMiddle>(in, out) : dispatch<kMiddle, End>(in, out);
    } else {
      using F = std::tuple_element_t<First / kParts, formula::All>;
      constexpr int kPart = First % kParts - 1;
      if constexpr (formula::is_defined<T>(F::info, kPart) && formula::operand_count(F::info, kPart) == N) {
        CAIRN_UNROLL
        for (int j = 0; j < kLanes<T>; ++j)
          out[j] = Number<T>(formula::evaluate<F, kPart>([&](size_t i) { return Number<T>(in[i][j]); })).v;
      }
    }
  }

  int64_t tasks = 0;
  int code = 0;
  std::array<Operand, N> operands{};
  Indexer packs;  ///< The operands, of which those that are generated are absent, and the result.
};

template <int N>
using AlignedMap = Map<float, N, AlignedPacks<N + 1>>;

template <class T>
struct Rotate {
  CAIRN_PORTABLE void operator()(int64_t task) const {
    const auto item = packs[task];
    const int64_t half = packs.rows.width;
    const Loading<T> loads[] = {{item.runs[0], item.count},
                                {item.runs[0] + half, item.count},
                                {item.runs[1], item.count},
                                {item.runs[2], item.count}};
    Pack<T> x = loads[0].finish(), y = loads[1].finish();
    const Pack<T> cos = loads[2].finish(), sin = loads[3].finish();
    for_lanes<T>([&](int j) {
      const std::pair<T, T> rotated = rotate_point(x[j], y[j], cos[j], sin[j] * sign);
      x[j] = rotated.first;
      y[j] = rotated.second;
    });
    store(item.runs[3], item.count, x);
    store(item.runs[3] + half, item.count, y);
  }

  int64_t tasks = 0;
  T sign = 1;
  Packs<T, 4> packs;  ///< The first halves of x, the cosines, the sines, and the first halves of the result.
};

/// Up to `Capacity` flat tensors in one launch. Each takes a range of tasks, which ends at its `end`.
template <class Slot, int Capacity>
struct Slots {
  struct Location {
    const Slot& slot;
    int64_t task;  ///< Among the slot's own.
  };
  CAIRN_PORTABLE Location find(int64_t task) const {
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (task < ends[middle]) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return {slots[low], task - (low == 0 ? 0 : ends[low - 1])};
  }

  int64_t tasks() const { return count == 0 ? 0 : ends[count - 1]; }
  bool full() const { return count == Capacity; }
  void add(const Slot& slot, int64_t slot_tasks) {
    ends[count] = tasks() + slot_tasks;
    slots[count++] = slot;
  }

  int count = 0;
  std::array<int64_t, Capacity> ends{};
  std::array<Slot, Capacity> slots{};
};

template <class T, class Step>
struct Update {
  static constexpr int kArrays = 2 + Step::kStates;
  struct Slot {
    std::array<Run, kArrays> runs;  ///< The gradient, the value and the state.
    int64_t size = 0;
    Step step{};
  };

  CAIRN_PORTABLE void operator()(int64_t task) const { run(task, std::make_index_sequence<kArrays>()); }

  template <size_t... I>
  CAIRN_PORTABLE void run(int64_t task, std::index_sequence<I...> /*arrays*/) const {
    const auto location = slots.find(task);
    const Slot& slot = location.slot;
    const PackRange range = get_pack_range<T>(location.task, slot.size);
    const Loading<T> loads[] = {{slot.runs[I] + range.first, range.count}...};
    Pack<T> packs[] = {loads[I].finish()...};
    for_lanes<T>([&](int j) {
      Number<T> numbers[] = {packs[I][j]...};
      slot.step.apply(numbers[0], numbers[1], numbers + 2);
      ((packs[I][j] = numbers[I].v), ...);
    });
    ((I > 0 ? store(slot.runs[I] + range.first, range.count, packs[I]) : void()), ...);
  }

  int64_t tasks = 0;
  Slots<Slot, 22> slots;
};

}  // namespace cairn::gpu
