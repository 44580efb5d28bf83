// Flash attention (Dao et al., 2022) on tensor cores: the forward pass and the two backward passes.
//
// Lengths, band, mask, bias and dropout are run-time values, so nothing is compiled for a new shape. The only
// workspace is two numbers for each query. Each result is summed by one block in a fixed order.
#pragma once

#include <cmath>
#include <functional>

#include "cairn/tensor/gpu/flash/tiles.h"

namespace cairn::gpu::flash {

/// Subtracts a reference from each score, where that cannot be folded into the exponent's multiply-add: next to
/// a bias such as -1e9, the product alone would be rounded by more than the difference.
template <int Columns, class GetReference>
CAIRN_PORTABLE void subtract_reference(Fragment<Columns>& scores, GetReference get_reference) {
  visit_fragment<Columns>([&](int i, int row, int column) { scores[i] -= get_reference(row, column); });
}

/// Retains queries, and updates their running softmax for each tile of keys.
template <class Machine, class Half, class T>
CAIRN_PORTABLE void run_forward(const BlockThread<Machine, Half, T>& t) {
  constexpr int kColumns = T::kColumns;
  Machine& machine = t.machine;
  const float factor = t.get_exponent_factor();
  Fragment<T::kWidth> out{};
  std::array<float, 2> peak{-kInfinity<float>, -kInfinity<float>}, total{};

  t.load_rows(0, t.p.q);
  t.stream_columns([&](const Step& step, auto prefetch) {
    Fragment<kColumns> scores;
    machine.start_product(Half{}, scores, t.get_row_tile(0), t.get_column_tile(step, 0));
    prefetch();
    machine.wait_for_product(scores);
    t.mask_scores(scores, step);

    std::array<float, 2> new_peak = peak, shift, decay;
    visit_fragment<kColumns>([&](int i, int row, int) { new_peak[row] = std::fmax(new_peak[row], scores[i]); });
    CAIRN_UNROLL
    for (int row = 0; row < 2; ++row) {
      new_peak[row] = machine.reduce_row(new_peak[row], [](float a, float b) { return std::fmax(a, b); });
      shift[row] = new_peak[row] == -kInfinity<float> ? 0 : new_peak[row];
      decay[row] = machine.exp2((peak[row] - shift[row]) * factor);
      total[row] *= decay[row];
    }
    peak = new_peak;
    if (t.has_bias()) {
      subtract_reference<kColumns>(scores, [&](int row, int) { return shift[row]; });
      shift = {};
    }
    visit_fragment<kColumns>([&](int i, int row, int) {
      scores[i] = machine.exp2(std::fma(scores[i], factor, -shift[row] * factor));
      total[row] += scores[i];
    });
    visit_fragment<T::kWidth>([&](int i, int row, int) { out[i] *= decay[row]; });
    t.drop_elements(scores, step);
    machine.start_accumulation(Half{}, out, t.pack_fragment(scores), t.get_column_tile(step, 1));
    machine.wait_for_product(out);
  });

  std::array<float, 2> gain;
  CAIRN_UNROLL
  for (int row = 0; row < 2; ++row) {
    const float sum = machine.reduce_row(total[row], std::plus<>());
    gain[row] = sum == 0 ? 0 : t.p.dropout_gain / sum;
    if (t.local_column == 0 && t.has_row(row)) {
      t.p.lse[t.get_lse_index(t.head, t.get_row(row))] =
          sum == 0 ? kInfinity<float> : peak[row] * (t.has_bias() ? 1 : t.p.scale) + std::log(sum);
    }
  }
  t.store_rows(0, out, gain, t.p.out);
}

/// The dot product of one query's output and that output's gradient: the mean of its weights' gradients.
template <class Machine, class Half, class T>
CAIRN_PORTABLE float compute_mean_gradient(const BlockThread<Machine, Half, T>& t, int row) {
  float sum = 0;
  for (int i = t.local_column / 2; t.has_row(row) && i * kVectorElements < t.p.out.width; i += 4) {
    const auto load_vector = [&](const HeadOperand& x) {
      return std::bit_cast<std::array<Half, kVectorElements>>(
          load_words(x.find_row(t.batch_index, t.head, t.get_row(row)) + 16 * i));
    };
    const auto out = load_vector(t.p.out), grad = load_vector(t.p.out_grad);
    CAIRN_UNROLL
    for (int j = 0; j < kVectorElements; ++j) sum += out[j].wide() * grad[j].wide();
  }
  return t.machine.reduce_row(sum, std::plus<>());
}

/// Retains queries, and sums their gradient over tiles of keys. Also writes `Params::statistics`.
template <class Machine, class Half, class T>
CAIRN_PORTABLE void run_query_gradient(const BlockThread<Machine, Half, T>& t) {
  constexpr int kColumns = T::kColumns;
  Machine& machine = t.machine;
  const float factor = t.get_exponent_factor();
  t.load_rows(0, t.p.q);
  t.load_rows(1, t.p.out_grad);

  std::array<float, 2> lse, shift, mean_gradient;
  CAIRN_UNROLL
  for (int row = 0; row < 2; ++row) {
    lse[row] = t.has_row(row) ? t.p.lse[t.get_lse_index(t.head, t.get_row(row))] : kInfinity<float>;
    shift[row] = t.has_bias() ? 0 : lse[row] * t.kLog2E;
    mean_gradient[row] = compute_mean_gradient(t, row);
  }
  const auto compute_weights = [&](Fragment<kColumns>& scores, const Step& step) {
    t.mask_scores(scores, step);
    if (t.has_bias()) subtract_reference<kColumns>(scores, [&](int row, int) { return lse[row]; });
    visit_fragment<kColumns>(
        [&](int i, int row, int) { scores[i] = machine.exp2(std::fma(scores[i], factor, -shift[row])); });
  };

  // A large bias on all of a query's keys rounds the logarithm of the sum out of `lse`. One more pass finds it.
  if (t.has_bias()) {
    std::array<float, 2> total{};
    t.stream_columns([&](const Step& step, auto prefetch) {
      Fragment<kColumns> weights;
      machine.start_product(Half{}, weights, t.get_row_tile(0), t.get_column_tile(step, 0));
      prefetch();
      machine.wait_for_product(weights);
      compute_weights(weights, step);
      visit_fragment<kColumns>([&](int i, int row, int) { total[row] += weights[i]; });
    });
    CAIRN_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float sum = machine.reduce_row(total[row], std::plus<>());
      shift[row] = sum == 0 ? 0 : std::log2(sum);
    }
  }
  CAIRN_UNROLL
  for (int row = 0; row < 2; ++row) {
    if (t.local_column != 0) continue;
    t.find_statistics(t.head, 0)[t.get_row(row)] = shift[row];
    t.find_statistics(t.head, 1)[t.get_row(row)] = mean_gradient[row];
  }

  Fragment<T::kWidth> q_grad{};
  t.stream_columns([&](const Step& step, auto prefetch) {
    Fragment<kColumns> weights, gradients;
    machine.start_product(Half{}, weights, t.get_row_tile(0), t.get_column_tile(step, 0));
    machine.start_product(Half{}, gradients, t.get_row_tile(1), t.get_column_tile(step, 1));
    prefetch();
    machine.template wait_for_product<1>(weights);
    compute_weights(weights, step);
    machine.wait_for_product(gradients);
    t.drop_elements(gradients, step);
    visit_fragment<kColumns>([&](int i, int row, int) {
      gradients[i] = weights[i] * std::fma(gradients[i], t.p.dropout_gain, -mean_gradient[row]);
    });
    machine.start_accumulation(Half{}, q_grad, t.pack_fragment(gradients), t.get_column_tile(step, 0));
    machine.wait_for_product(q_grad);
  });
  t.store_rows(0, q_grad, {t.p.scale, t.p.scale}, t.p.q_grad);
}

/// Retains keys and values, and sums their gradients over tiles of queries, of every head that shares them.
template <class Machine, class Half, class T>
CAIRN_PORTABLE void run_key_value_gradient(const BlockThread<Machine, Half, T>& t) {
  constexpr int kColumns = T::kColumns;
  Machine& machine = t.machine;
  const float factor = t.get_exponent_factor();
  Fragment<T::kWidth> k_grad{}, v_grad{};

  t.load_rows(0, t.p.k);
  t.load_rows(1, t.p.v);
  t.stream_columns([&](const Step& step, auto prefetch) {
    const float* const shift = t.get_column_statistics(step) + t.local_column;
    const float* const mean_gradient = shift + kColumns;
    Fragment<kColumns> weights, gradients;
    machine.start_product(Half{}, weights, t.get_row_tile(0), t.get_column_tile(step, 0));
    machine.start_product(Half{}, gradients, t.get_row_tile(1), t.get_column_tile(step, 1));
    prefetch();
    machine.template wait_for_product<1>(weights);
    t.mask_scores(weights, step);
    if (t.has_bias()) {
      subtract_reference<kColumns>(weights, [&](int, int column) {
        const int query = step.first_column + t.local_column + column;
        return query < t.p.band.query_count ? t.p.lse[t.get_lse_index(step.query_head, query)] : 0;
      });
    }
    visit_fragment<kColumns>([&](int i, int, int column) {
      weights[i] = machine.exp2(std::fma(weights[i], factor, -shift[column]));
    });
    machine.wait_for_product(gradients);
    t.drop_elements(gradients, step);
    visit_fragment<kColumns>([&](int i, int, int column) {
      gradients[i] = weights[i] * std::fma(gradients[i], t.p.dropout_gain, -mean_gradient[column]);
    });
    t.drop_elements(weights, step);
    const PackedFragment<kColumns> packed_weights = t.pack_fragment(weights);
    machine.start_accumulation(Half{}, k_grad, t.pack_fragment(gradients), t.get_column_tile(step, 0));
    machine.start_accumulation(Half{}, v_grad, packed_weights, t.get_column_tile(step, 1));
    machine.wait_for_product(k_grad);
    machine.wait_for_product(v_grad);
  });
  t.store_rows(0, k_grad, {t.p.scale, t.p.scale}, t.p.k_grad);
  t.store_rows(1, v_grad, {t.p.dropout_gain, t.p.dropout_gain}, t.p.v_grad);
}

/// What each thread of a launch runs.
template <class Half, class T, class Machine>
CAIRN_PORTABLE void run_thread(Machine& machine, const Params& params) {
  const BlockThread<Machine, Half, T> thread(machine, params);
  if constexpr (T::kPass == Pass::forward) run_forward(thread);
  if constexpr (T::kPass == Pass::query_gradient) run_query_gradient(thread);
  if constexpr (T::kPass == Pass::key_value_gradient) run_key_value_gradient(thread);
}

/// Calls `visit(Half{}, Tiling{})` with the kernel for a pass. Each fits the 99 KiB of shared memory that
/// every GPU from Ampere on gives a block.
template <class Visit>
auto visit_kernel(Pass pass, const Params& params, Visit visit) {
  const auto with_dtype = [&](auto tiling) {
    return params.dtype == DType::f16 ? visit(F16{}, tiling) : visit(BF16{}, tiling);
  };
  const auto with_operands = [&]<class T>(T tiling) {
    const bool has_score_operands = params.mask.data != nullptr || params.bias.data != nullptr;
    return has_score_operands ? with_dtype(typename T::WithScoreOperands{}) : with_dtype(tiling);
  };
  const auto with_tiling = [&](auto narrow, auto wide) {
    return std::max(params.q.width, params.v.width) <= narrow.kWidth ? with_operands(narrow)
                                                                     : with_operands(wide);
  };
  using enum Pass;
  if (pass == forward) return with_tiling(Tiling<forward, 64, 1, 64, 4>{}, Tiling<forward, 128, 2, 64, 1>{});
  if (pass == query_gradient)
    return with_tiling(Tiling<query_gradient, 64, 1, 64, 3>{}, Tiling<query_gradient, 128, 1, 64, 2>{});
  return with_tiling(Tiling<key_value_gradient, 64, 1, 64, 3>{}, Tiling<key_value_gradient, 128, 1, 64, 2>{});
}

}  // namespace cairn::gpu::flash
