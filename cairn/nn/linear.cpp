#include "cairn/nn/linear.h"

#include <algorithm>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/indexing.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/nn/init.h"

namespace cairn::nn {
namespace {

Shape weight_shape(int64_t in, int64_t out, WeightLayout layout) {
  check(in >= 0 && out >= 0, "Linear: sizes must not be negative: {} -> {}", in, out);
  return layout == WeightLayout::out_in ? Shape{out, in} : Shape{in, out};
}

Initializer initial_weight(int64_t in, std::optional<double> std) {
  return [=](const Shape& shape, const TensorOptions& options) {
    return std ? init::normal(shape, 0, *std, options) : init::fan_in_uniform(shape, in, options);
  };
}

Tensor initial_bias(int64_t in, int64_t out, const LinearOptions& options) {
  if (!options.bias) return {};
  return options.init_std ? zeros({out}) : init::fan_in_uniform({out}, in);
}

Shape table_shape(int64_t count, int64_t width) {
  check_shape("Embedding", {count, width});
  return {count, width};
}

std::optional<int64_t> resolve_padding_idx(int64_t count, std::optional<int64_t> index) {
  if (!index) return {};
  check(-count <= *index && *index < count, "Embedding: padding_idx {} is out of range for {} rows", *index,
        count);
  return *index < 0 ? *index + count : *index;
}

Initializer make_table_initializer(double std, std::optional<int64_t> padding_idx) {
  return [=](const Shape& shape, const TensorOptions& options) {
    Tensor table = init::normal(shape, 0, std, options);
    // `DeferInit` also calls this with no rows.
    if (padding_idx && shape[0] > 0)
      table.assign_slice(0, *padding_idx, *padding_idx + 1, zeros(shape.with(0, 1), table.options()));
    return table;
  };
}

/// With one matrix of rows for all branches, they share its cast and add to one gradient.
Tensor flatten_rows(const Tensor& x) {
  return autocast(x.reshape({x.shape().erased(-1).product(), x.size(-1)}));
}

}  // namespace

SharedInput::SharedInput(Tensor x, std::initializer_list<const Linear*> layers) : x_(std::move(x)) {
  for (const Linear* layer : layers) {
    const std::optional<LowRankFactors> factors = layer->find_factors();
    if (!factors || x_.dim() == 0 || x_.size(-1) != layer->in_features()) continue;
    if (branches_.empty() || factors->scale == branches_[0].factors.scale)
      branches_.push_back({layer, *factors});
  }
  if (branches_.empty()) return;
  Tensors downs;
  std::vector<int64_t> ranks;
  for (const Branch& branch : branches_) {
    downs.push_back(branch.factors.down.read());
    ranks.push_back(downs.back().size(0));
  }
  rows_ = flatten_rows(x_);
  const Autocast precision(get_adapter_dtype(rows_));
  Tensors parts = split_with_sizes(linear(rows_, cat(std::move(downs))) * branches_[0].factors.scale, ranks, 1);
  for (size_t i = 0; i < parts.size(); ++i) branches_[i].narrow = std::move(parts[i]);
}

Tensor add_up_projection(Tensor y, const Tensor& narrow, const Tensor& up) {
  const Autocast precision(get_adapter_dtype(narrow));
  return add_linear(std::move(y), narrow, up);
}

void check_unmerged(const Module& module, std::string_view operation) {
  // `named_modules` changes nothing, but has no const overload.
  for (const auto& [path, child] : const_cast<Module&>(module).named_modules()) {
    const auto* const adapter = dynamic_cast<const Adapter*>(child);
    check(adapter == nullptr || !adapter->merged(),
          "{}: the adapter '{}' is merged into its layer's weight; call unmerge_lora first, or merge with "
          "{{.permanent = true}}",
          operation, path);
  }
}

void Adapter::split(const std::shared_ptr<const Communicator>& /*peers*/, bool /*by_output*/,
                    int64_t /*blocks*/, const std::function<Tensor(const Tensor&)>& /*share*/) {
  fail("tensor_parallel: the adapter {} cannot be cut; override Adapter::split", type_name());
}

Linear::Linear(int64_t in, int64_t out, const LinearOptions& options)
    : weight(
          add_parameter("weight", weight_shape(in, out, options.layout), initial_weight(in, options.init_std))),
      bias(add_parameter("bias", initial_bias(in, out, options))),
      layout(options.layout) {}

Linear::Linear(Parameter weight, Parameter bias, WeightLayout layout)
    : weight(add_parameter("weight", std::move(weight))),
      bias(add_parameter("bias", std::move(bias))),
      layout(layout) {
  check(this->weight.shape().size() == 2, "Linear: the weight must have two axes, not shape {}",
        this->weight.shape());
}

bool Linear::is_adapted() const {
  return std::any_of(adapters_.begin(), adapters_.end(), std::mem_fn(&Adapter::applies));
}

Tensor Linear::forward(const Tensor& x) const {
  return replacement_ ? replacement_(*this, x) : product(x, bias);
}

Tensor Linear::forward(const SharedInput& input) const {
  const auto branch = std::ranges::find(input.branches_, this, &SharedInput::Branch::layer);
  if (branch == input.branches_.end()) return forward(input.x_);
  Tensor y = linear(input.rows_, weight, bias, layout);
  y = add_up_projection(std::move(y), branch->narrow, branch->factors.up.read());
  return y.reshape(input.x_.shape().with(-1, y.size(1)));
}

std::optional<LowRankFactors> Linear::find_factors() const {
  if (replacement_ || std::ranges::count_if(adapters_, &Adapter::applies) != 1) return {};
  return (*std::ranges::find_if(adapters_, &Adapter::applies))->get_factors();
}

Tensor Linear::product(const Tensor& x, const Tensor& addend) const {
  if (!is_adapted() || x.dim() == 0) return linear(x, weight, addend, layout);
  const Tensor rows = flatten_rows(x);
  Tensor y = linear(rows, weight, addend, layout);
  for (const Adapter* adapter : adapters_) {
    if (adapter->applies()) y = adapter->add_to(std::move(y), rows);
  }
  return y.reshape(x.shape().with(-1, y.size(1)));
}

std::string Linear::settings() const {
  return fmt::format("{} -> {}{}", in_features(), out_features(), bias.defined() ? "" : ", no bias");
}

Embedding::Embedding(int64_t count, int64_t width, const EmbeddingOptions& options)
    : weight(add_parameter(
          "weight", table_shape(count, width),
          make_table_initializer(options.init_std, resolve_padding_idx(count, options.padding_idx)))),
      padding_idx(resolve_padding_idx(count, options.padding_idx)) {}

Tensor Embedding::forward(const Tensor& indices) const {
  Tensor rows = embedding(indices, weight);
  if (!padding_idx || !rows.requires_grad()) return rows;
  return where((indices == *padding_idx).unsqueeze(-1), rows.detach(), rows);
}

std::string Embedding::settings() const { return fmt::format("{} x {}", weight.shape()[0], weight.shape()[1]); }

}  // namespace cairn::nn
