// Kernels in which a block takes a row: softmax, cross-entropy, attention's weights, and norms. A row comes
// from memory once; later passes find it in the cache.
#pragma once

#include "cairn/tensor/detail/attention_band.h"
#include "cairn/tensor/gpu/index_kernels.h"
#include "cairn/tensor/gpu/reduce_kernels.h"

namespace cairn::gpu {

/// The exponential of a value minus its row's maximum. The GPU's own instruction is several times as fast as
/// `std::exp`. Its relative error grows with |difference|, but the result shrinks far faster.
template <class T>
CAIRN_PORTABLE T fast_exp(T difference) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) return __expf(difference);
#endif
  return std::exp(difference);
}

/// The largest of some numbers, and the sum of exp(x - peak), found in one pass.
template <class T>
struct Exponentials {
  /// What to subtract before `exp`: infinity minus infinity would be NaN.
  CAIRN_PORTABLE T shift() const { return peak == -kInfinity<T> ? 0 : peak; }
  CAIRN_PORTABLE void raise_peak(T to) {
    if (!(to > peak)) return;
    sum *= std::exp(peak - to);
    peak = to;
  }
  CAIRN_PORTABLE void add(const Pack<T>& x) {
    T largest = peak;
    for_lanes<T>([&](int j) { largest = std::fmax(largest, x[j]); });
    raise_peak(largest);
    T part = 0;
    for_lanes<T>([&](int j) { part += fast_exp(x[j] - shift()); });
    sum += part;
  }
  friend CAIRN_PORTABLE Exponentials operator+(Exponentials a, Exponentials b) {
    a.raise_peak(b.peak);
    b.raise_peak(a.peak);
    return {a.peak, a.sum + b.sum};
  }

  T peak, sum;
};

/// Those of a row whose packs, padded with -infinity, come from `get(first, count)`.
template <class T, class Block, class F>
CAIRN_PORTABLE Exponentials<T> exponentials(Block& block, const RowPartition<T>& partition, F get) {
  return block.reduce(Sum{}, [&](int thread) {
    Exponentials<T> local{-kInfinity<T>, 0};
    partition(thread, [&](int64_t i, auto count) { local.add(get(i, count)); });
    return local;
  });
}

/// The sum of `term(first, count)` over the packs of a row.
template <class T, class Block, class F>
CAIRN_PORTABLE auto row_sum(Block& block, const RowPartition<T>& partition, F term) {
  return block.reduce(Sum{}, [&](int thread) {
    decltype(term(0, 0)) sum{};
    partition(thread, [&](int64_t i, auto count) { sum = Sum{}(sum, term(i, count)); });
    return sum;
  });
}

template <class T, class Block, class F>
CAIRN_PORTABLE void for_each_pack(Block& block, const RowPartition<T>& partition, F visit) {
  block.each([&](int thread) { partition(thread, visit); });
}

template <class T>
struct Softmax {
  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t row) const {
    const std::array<Run, 2> runs = rows[row];
    const RowPartition<T> partition(rows.width, threads, compute_skew<T>(row, rows.width), runs[0], runs[1]);
    const auto get = [&](int64_t i, auto count) { return load<T>(runs[0] + i, count, -kInfinity<T>); };
    const Exponentials<T> e = exponentials(block, partition, get);
    const T term = log ? std::log(e.sum) : 1 / e.sum;
    for_each_pack(block, partition, [&](int64_t i, auto count) {
      Pack<T> x = get(i, count);
      for_lanes<T>([&](int j) { x[j] = log ? x[j] - e.peak - term : fast_exp(x[j] - e.peak) * term; });
      store(runs[1] + i, count, x);
    });
  }

  int64_t tasks = 0;
  int threads = 0;
  bool log = false;
  Rows<2> rows;  ///< x and the result.
};

/// A target out of range is treated as one to ignore, once it is reported.
template <class T>
struct CrossEntropy {
  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t row) const {
    const std::array<Run, 2> runs = rows[row];
    const Run logits = runs[0], grad = runs[1];
    const RowPartition<T> partition(rows.width, threads, compute_skew<T>(row, pitch), logits, grad);
    const int64_t target = targets.at<int64_t>(row);
    if (target == ignore_index || target < 0 || target >= rows.width) {
      if (grad)
        for_each_pack(block, partition, [&](int64_t i, auto count) { store(grad + i, count, Pack<T>{}); });
      return block.once([&] {
        if (target != ignore_index) bounds.check_index(target);
        if (losses) write(losses + row, T{0});
      });
    }
    block.once([&] { prefetch(logits, rows.width); });
    const T selected = read<T>(logits + target);  // Before the barriers below, as `grad` may be `logits`.
    const auto get = [&](int64_t i, auto count) { return load<T>(logits + i, count, -kInfinity<T>); };
    const Exponentials<T> e = exponentials(block, partition, get);
    T loss = std::log(e.sum) + (1 - smoothing) * (e.peak - selected);
    const T spread = smoothing / static_cast<T>(rows.width);
    if (smoothing > 0) {
      loss += spread * row_sum(block, partition, [&](int64_t i, auto count) {
                const Pack<T> x = load<T>(logits + i, count, e.peak);
                T difference_sum = 0;
                for_lanes<T>([&](int j) { difference_sum += e.peak - x[j]; });
                return difference_sum;
              });
    }
    if (losses) block.once([&] { write(losses + row, loss); });
    if (!grad) return;
    const T factor = scales ? read<T>(scales + row) : 1;
    const T gain = factor / e.sum, shift = factor * spread, hit = factor * (1 - smoothing);
    for_each_pack(block, partition, [&](int64_t i, auto count) {
      Pack<T> x = get(i, count);
      for_lanes<T>([&](int j) { x[j] = fast_exp(x[j] - e.peak) * gain - shift; });
      if (i <= target && target < i + count) for_lanes<T>([&](int j) { x[j] -= i + j == target ? hit : 0; });
      store(grad + i, count, x);
    });
  }

  int64_t tasks = 0;
  int threads = 0;
  int64_t pitch = 0;  ///< From one row of logits to the next, in elements.
  int64_t ignore_index = 0;
  T smoothing = 0;
  Run targets, scales, losses;
  Bounds bounds;
  Rows<2> rows;  ///< The logits and their gradient.
};

/// Turns a tile's products of queries and keys into weights and, going backward, the weights' gradients into
/// those of the products. A row has all the keys that its query sees, so backward finds the softmax afresh and
/// loses nothing to a rounded log-sum-exp.
template <class T>
struct AttentionWeights {
  enum Operand : uint8_t {
    kScores,           ///< The products.
    kMask,             ///< Optional.
    kBias,             ///< Optional.
    kWeights,          ///< Receives the weights, after dropout. It may be `kScores`.
    kWeightGradients,  ///< Backward: the weights' gradients, which become the scores'.
    kScaled,           ///< Backward: receives the products' gradients. It may be `kWeightGradients`.
    kOperands,
  };

  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t row) const {
    const std::array<Run, kOperands> runs = rows[row];
    const Divisor::Result division = tile_queries.divide(row);
    const int64_t query = first_query + division.remainder;
    const int64_t head = first_head + division.quotient, global_row = head * band.query_count + query;
    const IndexRange keys = band.find_keys(heads.divide(head).quotient, query);
    const RowPartition<T> partition(rows.width, threads, 0, runs[kScores], runs[kWeights],
                                    runs[kWeightGradients], runs[kScaled]);
    const auto local = [&](Operand operand, int64_t i) {
      return Run{runs[operand].data, sizeof(T), kType<T>} + i;
    };

    const auto scores = [&](int64_t i, auto count) {
      Pack<T> x = load<T>(local(kScores, i), count);
      const Pack<T> mask = load<T>(runs[kMask] + i, int{count}, 1), bias = load<T>(runs[kBias] + i, int{count});
      const IndexRange lanes =
          IndexRange{0, count}.intersect({keys.begin - first_key - i, keys.end - first_key - i});
      const auto first_lane = static_cast<int>(lanes.begin), end_lane = static_cast<int>(lanes.end);
      for_lanes<T>([&](int j) {
        x[j] = first_lane <= j && j < end_lane && mask[j] != 0 ? x[j] * scale + bias[j] : -kInfinity<T>;
      });
      return x;
    };
    const Exponentials<T> e = exponentials(block, partition, scores);
    if (lse != nullptr)
      block.once([&] { lse[global_row] = e.sum == 0 ? kInfinity<T> : e.peak + std::log(e.sum); });

    const int64_t random_row = head_partition.count > 1
                                   ? head_partition.position(global_row, heads.value() * band.query_count)
                                   : global_row;
    const T gain = e.sum == 0 ? 0 : 1 / e.sum;
    struct Weights {
      Pack<T> probabilities, dropout_scale;
    };
    const auto compute_weights = [&](int64_t i, auto count) {
      Weights w{scores(i, count), filled<T>(1)};
      for_lanes<T>([&](int j) { w.probabilities[j] = fast_exp(w.probabilities[j] - e.shift()) * gain; });
      if (dropout > 0) {
        const Pack<T> u = uniform<T>(key, random_row * band.key_count + first_key + i);
        using N = Number<T>;
        for_lanes<T>([&](int j) { w.dropout_scale[j] = formula::Dropout::value(N(1), N(u[j]), N(dropout)).v; });
      }
      return w;
    };
    T mean_slope = 0;
    if (runs[kWeightGradients]) {
      mean_slope = row_sum(block, partition, [&](int64_t i, auto count) {
        const Weights w = compute_weights(i, count);
        const Pack<T> slopes = load<T>(local(kWeightGradients, i), count);
        T sum = 0;
        for_lanes<T>([&](int j) { sum += w.probabilities[j] * (slopes[j] * w.dropout_scale[j]); });
        return sum;
      });
    }
    for_each_pack(block, partition, [&](int64_t i, auto count) {
      Weights w = compute_weights(i, count);
      if (runs[kWeightGradients]) {
        Pack<T> slopes = load<T>(local(kWeightGradients, i), count);
        for_lanes<T>(
            [&](int j) { slopes[j] = w.probabilities[j] * (slopes[j] * w.dropout_scale[j] - mean_slope); });
        if (runs[kScaled].data != runs[kWeightGradients].data) store(local(kWeightGradients, i), count, slopes);
        for_lanes<T>([&](int j) { slopes[j] *= scale; });
        store(runs[kScaled] + i, count, slopes);
      }
      for_lanes<T>([&](int j) { w.probabilities[j] *= w.dropout_scale[j]; });
      store(runs[kWeights] + i, count, w.probabilities);
    });
  }

  int64_t tasks = 0;
  int threads = 0;
  T scale = 1, dropout = 0;
  RandomKey key;
  RandomPartition head_partition;
  AttentionBand band;
  Divisor heads;                                           ///< Of one sequence.
  int64_t first_head = 0, first_query = 0, first_key = 0;  ///< Heads are counted through the batch.
  Divisor tile_queries;
  T* lse = nullptr;  ///< Optional: that of the whole problem.
  Rows<kOperands> rows;
};

/// A row is normalised as `(x - mean) * scale`.
template <class T>
struct Moments {
  T mean, scale;
};

template <class T>
struct Normalizer {
  template <class Block>
  CAIRN_PORTABLE T mean(Block& block, const RowPartition<T>& partition, Run x) const {
    if (!center) return 0;
    const T sum = row_sum(block, partition,
                          [&](int64_t i, auto count) { return Reducer<T>{}.fold(load<T>(x + i, count)); });
    return sum / static_cast<T>(partition.width);
  }
  CAIRN_PORTABLE T scale(T sum_of_squares, int64_t width) const {
    return 1 / std::sqrt(sum_of_squares / static_cast<T>(width) + eps);
  }

  T eps = 0;
  bool center = false;
};

template <class T>
struct Norm {
  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t row) const {
    const std::array<Run, 2> runs = rows[row];
    const RowPartition<T> partition(rows.width, threads, 0, runs[0], runs[1], weight, bias);
    block.once([&] { prefetch(runs[0], rows.width); });
    const T mean = normalizer.mean(block, partition, runs[0]);
    const T squares = row_sum(block, partition, [&](int64_t i, auto count) {
      const Pack<T> x = load<T>(runs[0] + i, count, mean);
      T sum = 0;
      for_lanes<T>([&](int j) { sum += (x[j] - mean) * (x[j] - mean); });
      return sum;
    });
    const T scale = normalizer.scale(squares, rows.width);
    for_each_pack(block, partition, [&](int64_t i, auto count) {
      const Loading<T> loads[] = {{runs[0] + i, count}, {weight + i, count}, {bias + i, count}};
      Pack<T> x = loads[0].finish();
      const Pack<T> w = loads[1].finish(1), b = loads[2].finish();
      for_lanes<T>([&](int j) { x[j] = (x[j] - mean) * scale * w[j] + b[j]; });
      store(runs[1] + i, count, x);
    });
  }

  int64_t tasks = 0;
  int threads = 0;
  Normalizer<T> normalizer;
  Run weight, bias;
  Rows<2> rows;  ///< x and the result.
};

/// The gradient of x, and each row's moments for `NormColumns`.
template <class T>
struct NormBackward {
  template <class Block>
  CAIRN_PORTABLE void operator()(Block& block, int64_t row) const {
    const std::array<Run, 4> runs = rows[row];
    const RowPartition<T> partition(rows.width, threads, 0, runs[0], runs[1], runs[2], runs[3], weight);
    block.once([&] {
      prefetch(runs[0], rows.width);
      prefetch(runs[1], rows.width);
    });
    const T mean = normalizer.mean(block, partition, runs[0]);
    struct Terms {
      Pack<T> centered, weighted;
    };
    const auto terms = [&](int64_t i, auto count) {
      const Loading<T> loads[] = {{runs[0] + i, count}, {runs[1] + i, count}, {weight + i, count}};
      Terms t{loads[0].finish(mean), loads[1].finish()};
      const Pack<T> w = loads[2].finish(1);
      for_lanes<T>([&](int j) {
        t.centered[j] -= mean;
        t.weighted[j] *= w[j];
      });
      return t;
    };
    const std::array<T, 3> sums = row_sum(block, partition, [&](int64_t i, auto count) {
      const Terms t = terms(i, count);
      std::array<T, 3> local{};
      for_lanes<T>([&](int j) {
        local = Sum{}(local, {t.centered[j] * t.centered[j], t.weighted[j] * t.centered[j], t.weighted[j]});
      });
      return local;
    });
    const auto width = static_cast<T>(rows.width);
    const T scale = normalizer.scale(sums[0], rows.width);
    const T along = sums[1] / width * scale, shift = normalizer.center ? sums[2] / width : 0;
    if (moments != nullptr) block.once([&] { moments[row] = {mean, scale}; });
    if (!runs[2]) return;
    for_each_pack(block, partition, [&](int64_t i, auto count) {
      const Loading<T> addend(runs[3] + i, count);
      const Terms t = terms(i, count);
      Pack<T> sum = addend.finish();
      for_lanes<T>([&](int j) { sum[j] += (t.weighted[j] - shift - t.centered[j] * scale * along) * scale; });
      store(runs[2] + i, count, sum);
    });
  }

  int64_t tasks = 0;
  int threads = 0;
  Normalizer<T> normalizer;
  Run weight;
  Moments<T>* moments = nullptr;  ///< Optional.
  Rows<4> rows;                   ///< x, the incoming gradient, and the optional gradient of x and its addend.
};

/// The gradients of a norm's weight and bias over each chunk of rows. A thread takes a pack of columns.
template <class T>
struct NormColumns {
  static constexpr int64_t kChunk = 32;

  CAIRN_PORTABLE void operator()(int64_t task) const {
    const Divisor::Result division = packs_per_row.divide(task);
    const PackRange range = get_pack_range<T>(division.remainder, rows.width);
    Pack<T> dw{}, db{};
    struct Started {
      Loading<T> x, grad;
      Moments<T> moments;
    };
    const auto start = [&](int64_t row, auto count) {
      const std::array<Run, 2> runs = rows.at(row, count);
      return Started{{runs[0] + range.first, count}, {runs[1] + range.first, count}, moments[row]};
    };
    const auto finish = [&](const Started& row) {
      const Pack<T> x = row.x.finish(), g = row.grad.finish();
      for_lanes<T>([&](int j) {
        dw[j] += g[j] * ((x[j] - row.moments.mean) * row.moments.scale);
        db[j] += g[j];
      });
    };
    const int64_t first = division.quotient * kChunk;
    for_rows_in_flight<T, 2>(first, min_i64(first + kChunk, rows.count), is_aligned, range.count, start,
                             finish);
    store(weight_sums + (division.quotient * rows.width + range.first), range.count, dw);
    store(bias_sums + (division.quotient * rows.width + range.first), range.count, db);
  }

  int64_t tasks = 0;
  bool is_aligned = false;
  Divisor packs_per_row;
  const Moments<T>* moments = nullptr;
  Run weight_sums, bias_sums;  ///< [chunks, width]
  Rows<2> rows;                ///< x and the incoming gradient.
};

}  // namespace cairn::gpu
