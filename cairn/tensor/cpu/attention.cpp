// Flash attention (Dao et al., 2022). Forward keeps a running softmax per query as it goes through the keys.
// Backward rebuilds each tile of weights from the saved log-sum-exp.
#include "cairn/tensor/cpu/attention_tiles.h"
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/exponentials.h"
#include "cairn/tensor/cpu/matrix_rows.h"

namespace cairn::cpu {
namespace {

/// Query tiles go through the keys in groups, a block at a time. The keys of a long sequence then come from
/// memory once for each group, and not for each tile.
constexpr int64_t kMaxInGroup = 4;
constexpr int64_t kKeyBlock = 8 * kTile;
constexpr int64_t kMaxCachedKeys = 6000;  // Up to about here, groups gain nothing.

template <class T, bool Pairs>
class ForwardWorker : AttentionWorker<T, Pairs> {
  using Base = AttentionWorker<T, Pairs>;
  using Base::kPack;
  using Base::p_;
  using V = Vec<T>;

 public:
  ForwardWorker(const AttentionProblem& problem, const AttentionOutputs& out)
      : Base(problem, false), out_(out.out), lse_(out.lse.data<T>()), weights_(1, kTile * kTile) {}

  /// What is held for one query tile while it goes through the keys.
  struct State {
    explicit State(const AttentionProblem& p) : q(p.depth, false), sums(1, p.value_depth * kTile) {}

    QueryTile tile{};
    typename Base::Queries q;
    Scratch<T> sums;  // [value_depth, queries]
    std::array<T, kTile> peak{}, total{};
  };

  void start(int64_t head) { this->load_keys(head); }
  void merge_sums(const ForwardWorker& /*other*/) {}
  void finish(int64_t /*head*/) {}

  void open(State& s) {
    s.q.load(p_.q, s.tile);
    std::fill_n(s.sums[0], p_.value_depth * kTile, T{0});
    s.peak.fill(-kInfinity<T>);
    s.total.fill(0);
  }
  void add_keys(State& s, int64_t key) {
    const int64_t rows = this->score(s.q, s.tile, key);
    for_vectors<T>(s.tile.count, [&](int64_t i) {
      p_.spec.dropout > 0 ? weigh<true>(s, rows, i) : weigh<false>(s, rows, i);
    });
    this->add_weighted_keys(this->v_, key, rows, weights_[0], s.tile, 1, s.sums[0]);
  }
  void close(State& s) {
    for_vectors<T>(s.tile.count, [&](int64_t i) {
      const V total = V::load(&s.total[i]);
      rescale(s, i, where(total == 0, 0, 1 / total));
    });
    this->write_columns(s.sums[0], p_.value_depth, s.tile, out_);
    // For a query that sees no key, +infinity makes backward's weights zero.
    for (int64_t i = 0; i < s.tile.count; ++i)
      lse_[s.tile.row + i] = s.total[i] == 0 ? kInfinity<T> : s.peak[i] + std::log(s.total[i]);
  }

 private:
  void rescale(const State& s, int64_t i, V factor) {
    T* sums = s.sums[0] + i;
    for (int64_t d = p_.value_depth; d > 0; --d, sums += kTile) (V::load(sums) * factor).store(sums);
  }

  /// Folds the scores of one vector of queries into their running softmax, and leaves their weights.
  template <bool Dropout>
  void weigh(State& s, int64_t rows, int64_t i) {
    const T* const scores = this->scores() + i;
    const T* const dropout_scales = this->dropout_scales() + i;
    T* const weights = weights_[0];
    const V old_peak = V::load(&s.peak[i]);
    V peak = old_peak;
    for (int64_t row = 0; row < rows; row += 2) {  // Two rows at a time halves the chain of dependent steps.
      peak = larger(
          peak, larger(V::load(scores + row * kTile), V::load(scores + std::min(row + 1, rows - 1) * kTile)));
    }
    const V shift = where(peak == -kInfinity<T>, 0, peak);
    V total = 0;
    for (int64_t row = 0; row < rows; row += kPack) {
      std::array<V, kPack> values;
      for (int64_t j = 0; j < kPack; ++j) {
        values[j] = Base::compute_weight(V::load(scores + (row + j) * kTile) - shift);
        total += values[j];
        if constexpr (Dropout) values[j] = values[j] * V::load(dropout_scales + (row + j) * kTile);
      }
      Base::store_zipped(values, weights, row, i);
    }
    const V decay = exp(old_peak - shift);
    (V::load(&s.total[i]) * decay + total).store(&s.total[i]);
    peak.store(&s.peak[i]);
    rescale(s, i, decay);
  }

  Elements out_;
  T* lse_;
  Scratch<T> weights_;
};

template <class T, bool Pairs>
class BackwardWorker : AttentionWorker<T, Pairs> {
  using Base = AttentionWorker<T, Pairs>;
  using Base::kPack;
  using Base::p_;
  using V = Vec<T>;

 public:
  BackwardWorker(const AttentionProblem& problem, const AttentionOutputs& out, const Array& grad,
                 const AttentionGradients& results)
      : Base(problem, true),
        out_(out.out),
        grad_(grad),
        lse_(out.lse),
        results_(results),
        work_(4, kTile * kTile),
        dk_(p_.keys, p_.depth),
        dv_(p_.keys, p_.value_depth) {}

  struct State {
    explicit State(const AttentionProblem& p)
        : q(p.depth, true), g(p.value_depth, true), dq(1, p.depth * kTile) {}

    QueryTile tile{};
    typename Base::Queries q, g;
    Scratch<T> dq;
    std::array<T, kTile> shift{}, offset{}, mean_slope{};
    bool refined = false;
  };

  void start(int64_t head) {
    this->load_keys(head);
    dk_.clear();
    dv_.clear();
  }
  void merge_sums(const BackwardWorker& other) {
    dk_.add(other.dk_);
    dv_.add(other.dv_);
  }
  void finish(int64_t head) {
    dk_.write(results_.k, head);
    dv_.write(results_.v, head);
  }

  void open(State& s) {
    s.q.load(p_.q, s.tile);
    s.g.load(grad_, s.tile);
    load_statistics(s);
    s.refined = refine_shift(s);
    std::fill_n(s.dq[0], p_.depth * kTile, T{0});
  }
  void add_keys(State& s, int64_t key) {
    const QueryTile& tile = s.tile;
    const auto scale = static_cast<T>(p_.spec.scale);
    const int64_t rows = s.refined ? offset_score(s, key) : this->score(s.q, tile, key);
    const int64_t count = std::min(rows, p_.keys - key);
    this->keys_times_queries(this->v_, key, rows, s.g, tile, 1, slopes());
    for_vectors<T>(tile.count, [&](int64_t i) {
      p_.spec.dropout > 0 ? differentiate<true>(s, rows, i) : differentiate<false>(s, rows, i);
    });
    dv_.add_product(key, count, weight_rows(), s.g, tile, 1);
    dk_.add_product(key, count, slope_rows(), s.q, tile, scale);
    this->add_weighted_keys(this->k_, key, rows, slopes_zipped(), tile, scale, s.dq[0]);
    if (results_.bias.defined()) add_to_bias(tile, key, count);
  }
  void close(State& s) { this->write_columns(s.dq[0], p_.depth, s.tile, Elements(results_.q)); }

 private:
  /// The gradient of one head's keys or values, summed in the compute type.
  class KeySums {
   public:
    KeySums(int64_t keys, int64_t width)
        : keys_(keys), width_(width), stride_(padded<T>(width)), sums_(1, keys * stride_) {}

    void clear() { std::fill_n(sums_[0], keys_ * stride_, T{0}); }
    void add(const KeySums& other) {
      std::transform(sums_[0], sums_[0] + keys_ * stride_, other.sums_[0], sums_[0], std::plus());
    }
    /// Rows `key`... += scale * (tile rows [count, queries]) * (the queries).
    void add_product(int64_t key, int64_t count, const T* rows, const typename Base::Queries& queries,
                     const QueryTile& tile, T scale) {
      multiply<T, Pairs>({count, width_, ceil_div(tile.count, kPack), rows, kTile / kPack, 1, queries.zipped(),
                          queries.zipped_stride(), sums_[0] + key * stride_, stride_, scale, true});
    }
    void write(const Array& to, int64_t head) const {
      const Elements out(to);
      for (int64_t i = 0; i < keys_; ++i)
        out.copy_in((head * keys_ + i) * width_, width_, sums_[0] + i * stride_, dtype_of<T>());
    }

   private:
    int64_t keys_, width_, stride_;
    Scratch<T> sums_;
  };

  /// The gradient of the weights, which `differentiate` turns into that of the scores; and packed forms.
  T* slopes() const { return work_[0]; }
  T* weight_rows() const { return work_[1]; }
  T* slope_rows() const { return work_[Pairs ? 2 : 0]; }
  T* slopes_zipped() const { return work_[Pairs ? 3 : 0]; }

  void load_statistics(State& s) {
    const QueryTile& tile = s.tile;
    s.shift.fill(kInfinity<T>);
    lse_.copy_out(tile.row, tile.count, s.shift.data(), dtype_of<T>());
    s.mean_slope.fill(0);
    const int64_t width = p_.value_depth;
    for (int64_t i = 0; i < tile.count; ++i) {
      const T* y = out_.read((tile.row + i) * width, width, this->staging_[0]);
      const T* g = grad_.read((tile.row + i) * width, width, this->staging_[0] + padded<T>(width));
      V dot = 0;
      for_vectors<T>(width, [&](int64_t d) { dot += V::load(y + d) * V::load(g + d); });
      s.mean_slope[i] = lane_sum(dot);
    }
  }

  /// A huge log-sum-exp, as when a bias of -1e9 is on all of a query's keys, has rounded away the logarithm of
  /// the sum. It then serves as an offset only, and one more pass finds the rest. Returns whether it did so.
  bool refine_shift(State& s) {
    const QueryTile& tile = s.tile;
    constexpr T kLargestPrecise = 256;
    const auto is_coarse = [](T shift) { return std::abs(shift) > kLargestPrecise && shift != kInfinity<T>; };
    if (std::none_of(s.shift.begin(), s.shift.end(), is_coarse)) return false;
    s.offset = s.shift;
    std::array<T, kTile> totals{};
    for (int64_t key = tile.keys.begin; key < tile.keys.end; key += kTile) {
      const int64_t rows = offset_score(s, key);
      for_vectors<T>(tile.count, [&](int64_t i) {
        V total = 0;
        for (int64_t row = 0; row < rows; ++row) total += exp(V::load(this->scores() + row * kTile + i));
        (V::load(&totals[i]) + total).store(&totals[i]);
      });
    }
    for (int64_t i = 0; i < kTile; ++i) s.shift[i] = totals[i] == 0 ? kInfinity<T> : std::log(totals[i]);
    return true;
  }

  /// As `score`, less each query's offset.
  int64_t offset_score(const State& s, int64_t key) {
    const QueryTile& tile = s.tile;
    const int64_t rows = this->score(s.q, tile, key);
    for (T* row = this->scores(); row != this->scores() + rows * kTile; row += kTile)
      for_vectors<T>(tile.count, [&](int64_t i) { (V::load(row + i) - V::load(&s.offset[i])).store(row + i); });
    return rows;
  }

  /// The derivative of softmax, for one vector of queries.
  template <bool Dropout>
  void differentiate(const State& s, int64_t rows, int64_t i) {
    const V shift = V::load(&s.shift[i]), mean_slope = V::load(&s.mean_slope[i]);
    const T *const scores = this->scores(), *const dropout_scales = this->dropout_scales();
    T *const slope = slopes(), *const weights = weight_rows(), *const as_rows = slope_rows(),
             *const zipped = slopes_zipped();
    const bool keep_wide = !Pairs || results_.bias.defined();
    for (int64_t row = 0; row < rows; row += kPack) {
      std::array<V, kPack> values;
      for (int64_t j = 0; j < kPack; ++j) {
        const int64_t at = (row + j) * kTile + i;
        const V weight = Base::compute_weight(V::load(scores + at) - shift);
        const V factor = Dropout ? V::load(dropout_scales + at) : 1;
        values[j] = weight * (V::load(slope + at) * factor - mean_slope);
        Base::store_row(weight * factor, weights, row + j, i);
        if (keep_wide) values[j].store(slope + at);
        if constexpr (Pairs) Base::store_row(values[j], as_rows, row + j, i);
      }
      if constexpr (Pairs) Base::store_zipped(values, zipped, row, i);
    }
  }

  void add_to_bias(const QueryTile& tile, int64_t key, int64_t count) {
    const Layout layout = results_.bias.layout().expanded({p_.batch, p_.heads, p_.queries, p_.keys});
    T* const by_query = this->staging_[0];
    transpose(slopes(), kTile, count, tile.count, by_query, kTile);
    for (int64_t i = 0; i < tile.count; ++i) {
      T* sums = results_.bias.data<T>() + offset_at(layout, (tile.row + i) * p_.keys + key);
      for (int64_t j = 0; j < count; ++j) sums[j * layout.strides[3]] += by_query[i * kTile + j];
    }
  }

  Elements out_, grad_, lse_;
  const AttentionGradients& results_;
  Scratch<T> work_;
  KeySums dk_, dv_;
};

/// Runs every query tile. Threads take whole key heads while there are enough, and then share the tiles of
/// those that are left. Heads that add to the same elements of `shared_sums` run on one thread, in order.
template <class Worker>
void run_heads(const AttentionProblem& p, const Array& shared_sums, const auto&... arguments) {
  const bool one_batch = shared_sums.defined() && shared_sums.size(0) == 1;
  const bool one_head = shared_sums.defined() && shared_sums.size(1) == 1;
  const int64_t head_jobs = one_head ? 1 : p.kv_heads;
  const int64_t jobs = (one_batch ? 1 : p.batch) * head_jobs;
  const int64_t tiles = p.tiles();
  const int threads = choose_worker_count(jobs * std::max<int64_t>(tiles, 1),
                                          std::min(p.queries, kTile) * p.keys * p.depth / 8);
  std::vector<Worker> workers;
  workers.reserve(threads);
  for (int i = 0; i < threads; ++i) workers.emplace_back(p, arguments...);

  const int64_t group = p.keys > kMaxCachedKeys ? std::min(tiles, kMaxInGroup) : 1;
  std::vector<typename Worker::State> states;
  states.reserve(threads * group);
  for (int64_t i = 0; i < threads * group; ++i) states.emplace_back(p);

  const auto run_part = [&](int thread, int64_t head, int64_t part, int64_t parts) {
    Worker& worker = workers[thread];
    worker.start(head);
    for (int64_t next = part; next < tiles;) {  // Parts are interleaved, as causal tiles grow.
      const std::span open(&states[thread * group], std::min(group, ceil_div(tiles - next, parts)));
      for (auto& state : open) {
        state.tile = QueryTile(p, head, std::exchange(next, next + parts));
        worker.open(state);
      }
      for (int64_t offset = 0; offset < p.keys; offset += kKeyBlock) {
        for (auto& state : open) {
          const int64_t first = state.tile.keys.begin + offset;
          for (int64_t key = first; key < std::min(first + kKeyBlock, state.tile.keys.end); key += kTile)
            worker.add_keys(state, key);
        }
      }
      for (auto& state : open) worker.close(state);
    }
  };
  const int64_t leftover_jobs = shared_sums.defined() ? 0 : jobs % threads;
  if (jobs > leftover_jobs) {
    parallel_for(threads, jobs - leftover_jobs, [&](int64_t begin, int64_t end, int worker) {
      for (int64_t job = begin; job < end; ++job) {
        for (int64_t b = 0; b < (one_batch ? p.batch : 1); ++b) {
          for (int64_t h = 0; h < (one_head ? p.kv_heads : 1); ++h) {
            const int64_t head = (job / head_jobs + b) * p.kv_heads + job % head_jobs + h;
            run_part(worker, head, 0, 1);
            workers[worker].finish(head);
          }
        }
      }
    });
  }
  if (leftover_jobs == 0) return;
  const int64_t parts = threads / leftover_jobs;
  parallel_for(static_cast<int>(leftover_jobs * parts), leftover_jobs * parts,
               [&](int64_t task, int64_t /*end*/, int worker) {
                 run_part(worker, jobs - leftover_jobs + task / parts, task % parts, parts);
               });
  parallel_for(static_cast<int>(leftover_jobs), leftover_jobs,
               [&](int64_t job, int64_t /*end*/, int /*worker*/) {
                 for (int64_t part = 1; part < parts; ++part)
                   workers[job * parts].merge_sums(workers[job * parts + part]);
                 workers[job * parts].finish(jobs - leftover_jobs + job);
               });
}

/// With one query to a head, as in generation, packing the keys would cost more than using them. Here they are
/// read where they lie, and a query's scores are one row.
template <class Stored>
void attend_by_rows(const AttentionProblem& p, const AttentionInputs& in, const AttentionOutputs& out) {
  using V = Vec<float>;
  const IndexRange visible_keys = p.band.find_keys(0, 0);
  const int64_t first_key = visible_keys.begin, keys = visible_keys.size();
  const Elements result(out.out);
  const auto attend = [&](int64_t row, auto buffers) {
    const auto get_rows = [&](const Array& x) {
      const int64_t offset = row / p.heads * x.strides()[0] +
                             row % p.heads / (p.heads / p.kv_heads) * x.strides()[1] +
                             first_key * x.strides()[2];
      return MatrixRows<Stored>{x.data<Stored>() + offset, keys, x.size(3), x.strides()[2]};
    };
    float *const scores = buffers[0], *const sums = buffers[1];
    std::fill_n(scores, padded<float>(keys), 0.F);
    get_rows(in.k).add_dots(0, keys, p.q.read(row * p.depth, p.depth, buffers[1]), scores);
    const float* bias = p.bias ? p.bias.read(row * p.keys + first_key, keys, buffers[1]) : nullptr;
    const float* mask_values = p.mask ? p.mask.read(row * p.keys + first_key, keys, buffers[2]) : nullptr;
    V visible = 0;
    for_vectors<float>(keys, [&, scale = static_cast<float>(p.spec.scale)](int64_t i) {
      V score = V::load(scores + i) * scale + (bias != nullptr ? V::load(bias + i) : 0);
      if (mask_values != nullptr) score = where(V::load(mask_values + i) != 0, score, -kInfinity<float>);
      score = where(V::iota() < keys - i, score, -kInfinity<float>);
      visible = where(score == -kInfinity<float>, visible, 1);
      score.store(scores + i);
    });
    std::fill_n(sums, padded<float>(p.value_depth), 0.F);
    out.lse.data<float>()[row] = kInfinity<float>;
    if (lane_sum(visible) > 0) {
      const Exponentials<float> e = exponentiate(scores, keys, scores);
      get_rows(in.v).add_scaled(0, keys, scores, sums);
      for_vectors<float>(p.value_depth, [&](int64_t i) { (V::load(sums + i) / e.sum).store(sums + i); });
      out.lse.data<float>()[row] = e.peak + std::log(e.sum);
    }
    result.copy_in(row * p.value_depth, p.value_depth, sums, DType::f32);
  };
  parallel_rows<float, 3>(p.batch * p.heads, std::max({keys, p.depth, p.value_depth}), attend,
                          2 * keys * p.depth);
}

template <template <class, bool> class Worker>
void run_attention(const AttentionSpec& spec, const AttentionInputs& in, const Array& shared_sums,
                   const auto&... arguments) {
  const AttentionProblem problem(spec, in);
  if (in.q.dtype() == DType::bf16)
    return run_heads<Worker<float, kHasBf16Pairs>>(problem, shared_sums, arguments...);
  with_float_type(in.q.dtype(),
                  [&]<class T>(T) { run_heads<Worker<T, false>>(problem, shared_sums, arguments...); });
}

}  // namespace

void CpuBackend::attention(const AttentionSpec& spec, const AttentionInputs& in, const AttentionOutputs& out) {
  if (in.q.size(2) == 1 && spec.dropout == 0 && in.k.strides()[3] == 1 && in.v.strides()[3] == 1) {
    if (in.q.dtype() == DType::f32) return attend_by_rows<float>({spec, in}, in, out);
    if (in.q.dtype() == DType::bf16) return attend_by_rows<BFloat16>({spec, in}, in, out);
  }
  run_attention<ForwardWorker>(spec, in, {}, out);
}

void CpuBackend::attention_backward(const AttentionSpec& spec, const AttentionInputs& in,
                                    const AttentionOutputs& out, const Array& grad,
                                    const AttentionGradients& gradients) {
  run_attention<BackwardWorker>(spec, in, gradients.bias, out, grad, gradients);
}

}  // namespace cairn::cpu
