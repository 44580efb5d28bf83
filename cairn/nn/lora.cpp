#include "cairn/nn/lora.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/shaping.h"
#include "cairn/nn/init.h"
#include "cairn/nn/interfaces.h"
#include "cairn/nn/piece_file.h"
#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/io/hash.h"

namespace cairn::nn {
namespace {

const LoraOptions& validate_options(const LoraOptions& options) {
  constexpr int64_t kMaxRank = 1 << 16;
  check(1 <= options.rank && options.rank <= kMaxRank, "LoRA: the rank must be from 1 to {}, not {}", kMaxRank,
        options.rank);
  check(std::isfinite(options.alpha), "LoRA: alpha must be finite, not {}", options.alpha);
  check(0 <= options.dropout && options.dropout <= 1, "LoRA: dropout must be in [0, 1], not {}",
        options.dropout);
  return options;
}

TensorOptions get_factor_options(const Linear& layer) {
  return {compute_dtype(layer.weight.dtype()), layer.weight.device()};
}

/// The last names of a model's linear layers, for an error's remedy.
std::string format_linear_names(Module& model) {
  std::set<std::string> names;
  for (const auto& [path, module] : model.named_modules()) {
    if (dynamic_cast<Linear*>(module) != nullptr) names.insert(path.substr(path.rfind('.') + 1));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

/// It does not depend on the device, since every device's tiles of a matrix have a multiple of 32 rows.
uint64_t hash_shard(const Parameter& parameter) {
  std::string digests;
  visit_tiles(ParameterShard(parameter).get_value(), [&](const Array& tile) {
    const Array host = tile.to(Device{});
    const int64_t row_count = host.size(0), step = host.dim() == 1 ? row_count : 32;
    for (int64_t row = 0; row < row_count; row += step)
      digests += format_hash(hash_array(host.sliced(0, row, std::min(step, row_count - row))));
  });
  return hash_bytes(digests);
}

bool has_shard_type(const EvictableArray& array, const Parameter& parameter) {
  return array.type().dtype == parameter.dtype() && array.shape() == ParameterShard(parameter).shape();
}

}  // namespace

Lora::Lora(const Linear& layer, std::string name, const LoraOptions& options)
    : name(std::move(name)),
      options(validate_options(options)),
      a(add_parameter("A", init::fan_in_uniform({options.rank, layer.in_features()}, layer.in_features(),
                                                get_factor_options(layer)))),
      b(add_parameter("B", zeros({layer.out_features(), options.rank}, get_factor_options(layer)))) {
  train(layer.training());
}

double Lora::scale() const {
  const auto rank = static_cast<double>(options.rank);
  return options.alpha / (options.rslora ? std::sqrt(rank) : rank);
}

Tensor Lora::add_to(Tensor y, const Tensor& x) const {
  const Autocast precision(get_adapter_dtype(x));
  Tensor input = x;
  if (training() && options.dropout > 0) {
    const Communicator* communicator = ParameterShard(a).split().peers.get();
    const RandomPartition columns = communicator != nullptr
                                        ? RandomPartition{communicator->rank(), communicator->size()}
                                        : RandomPartition{};
    input = dropout(x, options.dropout, next_key(nullptr), 1, columns);
  }
  const auto is_replicated = [&](const Parameter& factor) {
    return replicate_ && !ParameterShard(factor).split().peers;
  };
  // The scale goes on the narrow side, so the wide output is traversed once.
  const Tensor narrow = linear(input, is_replicated(a) ? replicate_(a) : a.read_for_product()) * scale();
  input = {};
  return add_up_projection(std::move(y), narrow, is_replicated(b) ? replicate_(b) : b.read());
}

std::optional<LowRankFactors> Lora::get_factors() const {
  if (replicate_ || (training() && options.dropout > 0)) return {};
  return LowRankFactors{a, b, scale()};
}

void Lora::split(const std::shared_ptr<const Communicator>& peers, bool by_output, int64_t blocks,
                 const std::function<Tensor(const Tensor&)>& replicate) {
  by_output ? ParameterShard(b).split({peers, 0, blocks}) : ParameterShard(a).split({peers, 1, blocks});
  replicate_ = replicate;
}

std::string Lora::settings() const {
  return fmt::format("rank {}, scale {:.4g}{}", options.rank, scale(),
                     merged_   ? ", merged"
                     : active_ ? ""
                               : ", off");
}

LoraMerger::LoraMerger(const LoraLayer& site) : next_element_(site.layer->weight.piece_range().begin) {
  const DType dtype = compute_dtype(site.layer->weight.dtype());
  left_ = site.lora->b.value().to(dtype) * site.lora->scale();
  right_ = site.lora->a.value().to(dtype).transpose();
  if (site.layer->layout == WeightLayout::in_out) std::swap(left_, right_);
}

Array LoraMerger::merge_next_tile(const Array& tile) {
  if (tile.numel() == 0) return tile;
  const Autocast exact(DType::f32);
  const int64_t width = right_.size(0), begin = next_element_, end = next_element_ += tile.numel();
  // The products always cover the same rows, since a GEMM's rounding may depend on its shape.
  const RowTiling tiling({left_.size(0), width}, left_.device());
  Tensors increments;
  for (int64_t index = 0; index < tiling.count(); ++index) {
    const int64_t offset = tiling.get_first_row(index) * width;
    if (offset >= end || offset + tiling.get_row_count(index) * width <= begin) continue;
    const Tensor product = linear(Tensor(tiling.slice(left_.array(), index)), right_).flatten();
    increments.push_back(product.slice(0, std::max<int64_t>(begin - offset, 0), end - offset));
  }
  Tensor sum = increments.size() == 1 ? std::move(increments[0]) : cat(std::move(increments));
  sum = std::move(sum) + Tensor(tile.to(left_.device())).flatten();
  return sum.array().to(tile.dtype()).reshaped(tile.shape());
}

void Lora::merge_into(const LoraLayer& site, bool retain_base_weight) {
  LoraMerger merger(site);
  const ParameterShard shard(site.layer->weight);
  const EvictableArray weight = shard.get_value();
  EvictableArray merged = EvictableArray::make_zeros(weight.type());
  for (int64_t tile = 0; tile < weight.get_tiling().count(); ++tile) {
    const Array sum = merger.merge_next_tile(weight.pin_tile(tile));
    backend(sum.device()).copy(sum, merged.pin_writable_tile(tile));
  }
  shard.assign_value(std::move(merged));
  // Subtracting the branch later would not undo the rounding of the sum.
  if (retain_base_weight && std::ranges::none_of(site.layer->adapters(), std::mem_fn(&Adapter::merged))) {
    const bool stays = weight.type().device == Device{} || weight.get_reader() || weight.get_store();
    base_weight_ = stays ? weight : EvictableArray(weight.pin().to(Device{}), MemoryCategory::parameters);
  }
  merged_ = true;
}

void Lora::make_merge_permanent() {
  base_weight_ = {};
  merged_ = false;
  b.assign(zeros(b.shape(), {b.dtype(), b.device()}));
  requires_grad_(false);
  active_ = false;
  is_consumed_ = true;
}

void Lora::unmerge_layers(std::string_view caller, const std::vector<LoraLayer>& sites) {
  for (const auto& [path, layer, lora] : sites) {
    // A weight that was converted or sharded after the merge has another hash without being modified.
    if (!lora->base_weight_.defined() || !has_shard_type(lora->base_weight_, layer->weight)) continue;
    check(hash_shard(layer->weight) == lora->merged_weight_hash_,
          "{}: the weight of '{}' was modified while the adapter '{}' was merged, and unmerging would discard "
          "that; unmerge before modifying it, or retain it with merge_lora(model, {{.permanent = true}})",
          caller, path, lora->name);
  }
  for (const auto& [path, layer, lora] : sites) {
    if (const EvictableArray base = std::exchange(lora->base_weight_, {}); base.defined()) {
      const Parameter& weight = layer->weight;
      if (has_shard_type(base, weight) && base.type().device == weight.device()) {
        ParameterShard(weight).assign_value(base);
      } else {  // A shard has one axis. `assign` slices a matrix, in case it was sharded after the merge.
        base.shape().size() == 1 ? weight.set_piece(base.pin()) : weight.assign(Tensor(base.pin()));
      }
    }
    lora->merged_ = false;
  }
}

bool is_target(std::string_view path, std::string_view target) {
  return path.ends_with(target) &&
         (path.size() == target.size() || path[path.size() - target.size() - 1] == '.');
}

std::vector<std::string> find_linears(Module& model, const std::vector<std::string>& targets) {
  auto* const with_head = dynamic_cast<ModelWithHead*>(&model);
  const Module* const head = with_head != nullptr ? &with_head->head() : nullptr;
  std::vector<std::string> paths;
  std::set<std::string> unused(targets.begin(), targets.end());
  for (const auto& [path, module] : model.named_modules()) {
    const bool is_linear = dynamic_cast<Linear*>(module) != nullptr;
    for (const std::string& target : targets) {
      if (target == "all-linear" ? !is_linear || module == head : !is_target(path, target)) continue;
      check(is_linear, "LoRA: the target '{}' names {}, which is not a Linear but {}", target, path,
            module->type_name());
      unused.erase(target);
      if (paths.empty() || paths.back() != path) paths.push_back(path);
    }
  }
  if (!unused.empty()) {
    fail("LoRA: the target '{}' names no layer; there are {}, and all-linear", *unused.begin(),
         format_linear_names(model));
  }
  return paths;
}

void add_lora(Module& model, const std::vector<std::string>& targets, const LoraOptions& options,
              const std::string& name) {
  std::map<std::string, LoraOptions> layers;
  for (const std::string& path : find_linears(model, targets)) layers[path] = options;
  add_lora_by_path(model, layers, name);
}

void add_lora_by_path(Module& model, const std::map<std::string, LoraOptions>& layers,
                      const std::string& name) {
  check(!name.empty() && name.find('.') == std::string::npos,
        "LoRA: the adapter's name '{}' must not be empty or contain a dot", name);
  check(lora_layers(model, name).empty(), "LoRA: the model already has an adapter called '{}'", name);
  check(!layers.empty(), "LoRA: there are no targets");
  const bool is_first = lora_layers(model).empty();

  // All are made before any is attached, so that an error leaves the model as it was.
  std::vector<std::pair<Linear*, Lora>> adapters;
  auto missing = layers;
  for (const auto& [path, module] : model.named_modules()) {
    auto* const layer = dynamic_cast<Linear*>(module);
    if (layer != nullptr && missing.erase(path) > 0)
      adapters.emplace_back(layer, Lora(*layer, name, layers.at(path)));
  }
  if (!missing.empty()) fail("LoRA: the model has no Linear called '{}'", missing.begin()->first);

  for (auto& [layer, lora] : adapters) layer->attach("lora_" + name, std::move(lora)).active_ = is_first;
  model.requires_grad_(false);
  for (const LoraLayer& site : lora_layers(model)) site.lora->requires_grad_(site.lora->active_);
}

void activate_lora(Module& model, const std::vector<std::string>& names) {
  for (const std::string& name : names)
    check(!lora_layers(model, name).empty(), "activate_lora: the model has no adapter called '{}'", name);
  Lora::unmerge_layers("activate_lora", lora_layers(model));
  for (const LoraLayer& site : lora_layers(model)) {
    site.lora->active_ = std::count(names.begin(), names.end(), site.lora->name) > 0;
    if (site.lora->active_) site.lora->is_consumed_ = false;
    site.lora->requires_grad_(site.lora->active_);
  }
}

std::vector<LoraLayer> find_mergeable_layers(Module& model) {
  std::vector<LoraLayer> sites = lora_layers(model);
  std::erase_if(sites, [](const LoraLayer& site) { return !site.lora->applies(); });
  std::multimap<const void*, std::string> names;
  for (const auto& [name, parameter] : model.all_parameters()) names.emplace(parameter.id(), name);
  for (const LoraLayer& site : sites) {
    const auto [first, end] = names.equal_range(site.layer->weight.id());
    if (const auto second = std::next(first); second != end)
      fail("merge_lora: {} and {} are tied, so merging into one would change the other", first->second,
           second->second);
  }
  return sites;
}

void merge_lora(Module& model, const MergeOptions& options) {
  const std::vector<LoraLayer> sites = find_mergeable_layers(model);
  for (const LoraLayer& site : sites) site.lora->merge_into(site, !options.permanent);
  if (options.permanent) {
    for (const LoraLayer& site : lora_layers(model)) {
      if (site.lora->merged()) site.lora->make_merge_permanent();
    }
  }
  for (const LoraLayer& site : sites) {
    if (site.lora->base_weight_.defined()) site.lora->merged_weight_hash_ = hash_shard(site.layer->weight);
  }
}

void unmerge_lora(Module& model) {
  const std::vector<LoraLayer> sites = lora_layers(model);
  const auto consumed = std::ranges::find_if(sites, &Lora::is_consumed, &LoraLayer::lora);
  if (consumed != sites.end() && std::ranges::none_of(sites, &Lora::merged, &LoraLayer::lora))
    fail("unmerge_lora: the adapter '{}' was merged permanently", consumed->lora->name);
  Lora::unmerge_layers("unmerge_lora", sites);
}

std::vector<LoraLayer> lora_layers(Module& model, const std::optional<std::string>& name) {
  std::vector<LoraLayer> sites;
  for (const auto& [path, module] : model.named_modules()) {
    auto* const layer = dynamic_cast<Linear*>(module);
    if (layer == nullptr) continue;
    for (Adapter* adapter : layer->adapters()) {
      auto* const lora = dynamic_cast<Lora*>(adapter);
      if (lora != nullptr && (!name || lora->name == *name)) sites.push_back({path, layer, lora});
    }
  }
  return sites;
}

}  // namespace cairn::nn
