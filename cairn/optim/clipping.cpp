#include "cairn/optim/clipping.h"

#include <algorithm>
#include <cmath>

#include "cairn/autograd/modes.h"
#include "cairn/autograd/op.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/reductions.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/optim/detail/tiles.h"
#include "cairn/optim/optimizer.h"
#include "cairn/tensor/detail/map_into.h"

namespace cairn::optim {
namespace {

Parameters filter_with_gradients(const Parameters& parameters) {
  Parameters result = distinct(parameters);
  std::erase_if(result, [](const Parameter& each) { return !each.has_grad(); });
  return result;
}

/// One f64 sum per input. An accelerator needs only a few launches for it.
class SumOfSquares final : public Op {
 public:
  std::string_view name() const override { return "grad_sum_of_squares"; }
  int64_t flops(std::span<const Array> inputs) const override {
    int64_t total = 0;
    for (const Array& x : inputs) total += x.numel();
    return total;
  }
  Arrays forward(std::span<Array> inputs) const override {
    const Array out = Array::empty({std::ssize(inputs)}, DType::f64, inputs[0].device());
    backend(out.device()).sum_of_squares(inputs, out);
    return {out};
  }
};

/// The norm as f64. Dividing by the largest magnitude first prevents overflow and underflow of the powers.
Tensor compute_scaled_norm(const Tensor& x, double norm_type) {
  const Tensor wide = x.to(compute_dtype(x.dtype()));
  const Tensor largest = max(abs(wide));
  if (std::isinf(norm_type)) return largest.to(DType::f64);
  const Tensor scale = where(logical_and(largest > 0, isfinite(largest)), largest, 1);
  return norm(wide / scale, norm_type).to(DType::f64) * scale.to(DType::f64);
}

std::vector<OperandSet> list_gradients(const Parameters& parameters, bool is_written) {
  std::vector<OperandSet> sets;
  for (const Parameter& parameter : parameters)
    sets.push_back({{&ParameterShard(parameter).get_gradient()}, is_written ? 1U : 0U});
  return sets;
}

/// The norm of this rank's gradient shards. Each tile gives one term, whichever batch it is in, and the terms
/// are combined once, so the order of summation depends on shapes alone.
Tensor compute_local_norm(const Parameters& parameters, double norm_type) {
  Tensors norms, sums_of_squares, tiles;
  const auto add_term = [](Tensors& terms, const Tensor& term) {
    terms.push_back(terms.empty() ? term : term.to(terms[0].device()));
  };
  const auto flush_tiles = [&] {
    if (!tiles.empty())
      add_term(sums_of_squares, dispatch(std::make_shared<SumOfSquares>(), std::exchange(tiles, {}))[0]);
  };
  for_each_batch(list_gradients(parameters, /*is_written=*/false), [&](std::span<PinnedOperands> batch) {
    for (const PinnedOperands& pinned : batch) {
      const Array& gradient = pinned.arrays[0];
      const RowTiling tiling(gradient.shape(), gradient.device());
      for (int64_t i = 0; gradient.numel() > 0 && i < tiling.count(); ++i) {
        Tensor tile(tiling.slice(gradient, i));
        if (norm_type != 2 || tile.dtype() == DType::f64) {  // The square of any narrower float fits in f64.
          add_term(norms, compute_scaled_norm(tile, norm_type));
          continue;
        }
        if (!tiles.empty() && tiles[0].device() != tile.device()) flush_tiles();
        tiles.push_back(std::move(tile));
      }
    }
    flush_tiles();
  });
  if (!sums_of_squares.empty()) add_term(norms, sqrt(sum(cat(std::move(sums_of_squares)))));
  if (norms.empty()) return zeros({}, {DType::f64});
  return norms.size() == 1 ? norms[0] : compute_scaled_norm(stack(std::move(norms)), norm_type);
}

/// The norm of all ranks' values.
double combine_norms(const Communicator* communicator, double value, double norm_type) {
  if (communicator == nullptr) return value;
  std::vector<double> values;
  for (const std::string& bytes : communicator->exchange_bytes(
           {reinterpret_cast<const char*>(&value), sizeof value}, "the gradients' norm")) {
    bytes.copy(reinterpret_cast<char*>(&values.emplace_back()), sizeof value);
  }
  return compute_scaled_norm(tensor(values, {}, {DType::f64}), norm_type).item();
}

}  // namespace

Tensor grad_norm(const Parameters& parameters, double norm_type) {
  check(norm_type > 0, "grad_norm: norm_type must be positive, not {}", norm_type);
  const NoGrad no_grad;
  // Each element counts once: a rank adds other ranks' terms only for sharded or split parameters.
  using Communicators = std::pair<const Communicator*, const Communicator*>;
  std::vector<std::pair<Communicators, Parameters>> kinds;
  for (const Parameter& parameter : filter_with_gradients(parameters)) {
    const Communicators communicators{ParameterShard(parameter).communicator().get(),
                                      ParameterShard(parameter).split().peers.get()};
    auto kind =
        std::find_if(kinds.begin(), kinds.end(), [&](const auto& each) { return each.first == communicators; });
    if (kind == kinds.end()) kind = kinds.emplace(kind, communicators, Parameters{});
    kind->second.push_back(parameter);
  }
  if (kinds.empty()) return zeros({}, {DType::f64});
  if (kinds.size() == 1 && kinds[0].first == Communicators{})
    return compute_local_norm(kinds[0].second, norm_type);
  std::vector<double> norms;
  for (const auto& [communicators, members] : kinds) {
    const double across_shards =
        combine_norms(communicators.first, compute_local_norm(members, norm_type).item(), norm_type);
    norms.push_back(combine_norms(communicators.second, across_shards, norm_type));
  }
  return compute_scaled_norm(tensor(norms, {}, {DType::f64}), norm_type);
}

void transform_gradients(const Parameters& parameters, const std::function<Tensor(Tensor)>& transform) {
  const NoGrad no_grad;
  for_each_batch(list_gradients(filter_with_gradients(parameters), /*is_written=*/true),
                 [&](std::span<PinnedOperands> batch) {
                   for (const PinnedOperands& pinned : batch) {
                     const Array& gradient = pinned.arrays[0];
                     const Tensor result = transform(Tensor(gradient.copy(gradient.dtype())));
                     check(result.shape() == gradient.shape(),
                           "transform_gradients: the function changed shape {} to {}", gradient.shape(),
                           result.shape());
                     backend(gradient.device()).copy(result.array().to(gradient.device()), gradient);
                   }
                 });
}

DiscardableTensor clip_grad_norm_(const Parameters& parameters, double max_norm, double norm_type) {
  check(max_norm >= 0, "clip_grad_norm_: max_norm must not be negative, but is {}", max_norm);
  const NoGrad no_grad;
  Tensor total = grad_norm(parameters, norm_type);
  // PyTorch's 1e-6, unless that would dominate a small max_norm.
  const double epsilon = std::clamp(max_norm * 1e-3, std::numeric_limits<double>::min(), 1e-6);
  Tensor factor = clamp_max(max_norm / (total + epsilon), 1.0);
  // Reading the factor can save a pass over the gradients, but would make the host wait for an accelerator.
  const bool is_on_host = factor.device() == Device{};
  if (is_on_host && factor.item() == 1) return {std::move(total)};
  // The product is computed in f32, where a smaller factor would lose its precision.
  const int pass_count = is_on_host && factor.item() < std::numeric_limits<float>::min() ? 2 : 1;
  if (pass_count == 2) factor = sqrt(factor);
  for (const Parameter& parameter : filter_with_gradients(parameters)) {
    factor = factor.to(parameter.device());
    ParameterShard(parameter).get_gradient().transform([scale = factor.array(), pass_count](const Array& tile) {
      for (int pass = 0; pass < pass_count; ++pass) map_into<formula::Mul>(tile, {&tile, &scale});
    });
  }
  return {std::move(total)};
}

void clip_grad_value_(const Parameters& parameters, double limit) {
  check(limit >= 0, "clip_grad_value_: the limit must not be negative, but is {}", limit);
  for (const Parameter& parameter : filter_with_gradients(parameters)) {
    ParameterShard(parameter).get_gradient().transform([limit](const Array& tile) {
      map_into<formula::Clamp>(tile, {&tile, Scalar(-limit), Scalar(limit)});
    });
  }
}

}  // namespace cairn::optim
