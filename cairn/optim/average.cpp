#include "cairn/optim/average.h"

#include "cairn/autograd/parameter_shard.h"
#include "cairn/nn/linear.h"
#include "cairn/optim/detail/tiles.h"
#include "cairn/tensor/detail/map_into.h"
#include "cairn/tensor/offload_store.h"

namespace cairn::optim {
namespace {

template <class T>
void check_same_structure(const nn::Named<T>& averages, const nn::Named<T>& sources) {
  const auto describe = [](const nn::Named<T>& entries, size_t i) {
    return i < entries.size() ? fmt::format("{} {}", entries[i].first, entries[i].second.shape())
                              : "nothing more";
  };
  for (size_t i = 0; i < std::max(averages.size(), sources.size()); ++i) {
    if (i >= std::min(averages.size(), sources.size()) || averages[i].first != sources[i].first ||
        averages[i].second.shape() != sources[i].second.shape()) {
      fail("update_average: the average has {}, where the model has {}", describe(averages, i),
           describe(sources, i));
    }
  }
}

void interpolate(const Array& average, const Array& source, double decay) {
  const Array current = source.to(average.device()).to(average.dtype());
  if (decay == 0) return backend(average.device()).copy(current, average);
  const Array difference = Array::workspace(average.shape(), average.dtype(), average.device());
  map_into<formula::Sub>(difference, {&current, &average});
  map_into<formula::MulAdd>(average, {&difference, Scalar(1 - decay), &average});
}

}  // namespace

void update_average(nn::Module& average, const nn::Module& model, double decay) {
  check(0 <= decay && decay <= 1, "update_average: the decay must be in [0, 1], not {}", decay);
  nn::check_unmerged(average, "update_average");
  nn::check_unmerged(model, "update_average");
  const nn::Named<Parameter> averages = average.named_parameters(), sources = model.named_parameters();
  const nn::Named<Tensor> buffers = model.named_buffers();
  check_same_structure(averages, sources);
  check_same_structure(average.named_buffers(), buffers);
  std::vector<OperandSet> sets;
  for (size_t i = 0; i < averages.size(); ++i) {
    const auto& [name, parameter] = averages[i];
    check(size_of(parameter.dtype()) >= 4,
          "update_average: {} is in {}, which would round small updates away; keep the average in f32", name,
          parameter.dtype());
    // Comparing the communicators, not the shards' shapes, gives the same outcome on all ranks.
    const ParameterShard target(parameter), source(sources[i].second);
    const std::shared_ptr<const Communicator> a = target.communicator(), b = source.communicator();
    check(a && b ? a->size() == b->size() && a->rank() == b->rank() : a == b,
          "update_average: {} has {} shards in the average and {} in the model; shard them alike", name,
          a ? a->size() : 1, b ? b->size() : 1);
    if (parameter.id() != sources[i].second.id())
      sets.push_back({{&target.get_value(), &source.get_value()}, 1});
  }

  const Unrecorded unrecorded;
  DeferredWriteErrors write_errors;
  for_each_batch(sets, [&](std::span<PinnedOperands> batch) {
    for (const PinnedOperands& pinned : batch) interpolate(pinned.arrays[0], pinned.arrays[1], decay);
  });
  for (const auto& entry : averages) ParameterShard(entry.second).commit_value();
  size_t next = 0;
  average.update_buffers([&](const std::string& /*name*/, const Tensor& old) {
    return buffers[next++].second.detach().to(old.device()).to(old.dtype());
  });
  write_errors.rethrow_error();
}

}  // namespace cairn::optim
