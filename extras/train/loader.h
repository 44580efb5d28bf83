// Batches from a dataset of your own: anything with `size()` and `operator[]`.
//
//   nn::Loader batches(dataset, {.batch_size = 32, .seed = 1});
//   for (auto [x, y] : batches) { ... }    // The remainder of this epoch.
//   auto [x, y] = batches.next();          // Or one after another, without end.
//
// An example is a tensor, or a vector, array, pair or tuple of examples; a batch has the same form, with each
// tensor stacked along a new first axis. To batch in another way, such as with padding, give the dataset a
// member `collate(std::vector<Example>)`.
#pragma once

#include <iterator>
#include <optional>
#include <tuple>

#include "cairn/autograd/tensor.h"
#include "cairn/nn/stateful.h"

namespace cairn::nn {

struct LoaderOptions {
  int64_t batch_size = 1;  ///< For each rank.
  bool shuffle = true;
  uint64_t seed = 0;
  bool drop_last = false;  ///< Whether to leave out an epoch's last global batch if it is short.
  int rank = 0;
  int world_size = 1;
  /// If not 0, a global batch is truncated to this many examples, and the last ranks get fewer. With it, any
  /// number of ranks can share one batch size.
  int64_t global_batch_size = 0;
};

/// Selects the examples of each batch.
///
/// An epoch's order depends only on the dataset's size, the seed and the epoch, and takes no memory. It is
/// divided into global batches of `batch_size * world_size`, and each of those into one run per rank. So all
/// ranks take the same number of batches, no example is repeated, and a rank's part of a short last batch may
/// be empty.
class Sampler : public Stateful {
 public:
  Sampler(int64_t size, const LoaderOptions& options);

  /// This rank's examples in the next batch.
  std::vector<int64_t> indices() const;
  /// The examples of all ranks in the next batch.
  int64_t global_batch_size() const;
  void advance();

  /// The epochs that have been finished.
  int64_t epoch() const { return epoch_; }
  int64_t batches_per_epoch() const;

  /// The seed and the position. It is the same on all ranks, and loads with any batch size and world size.
  Json state() const override;
  void load_state(const Json& state) override;

 private:
  int64_t full_batch() const {
    return options_.global_batch_size > 0 ? options_.global_batch_size
                                          : options_.batch_size * options_.world_size;
  }
  void wrap();

  int64_t size_;
  LoaderOptions options_;
  int64_t epoch_ = 0;
  int64_t position_ = 0;  // Examples of this epoch that all ranks together have taken.
};

/// Stacks `examples`, of which there is at least one, and keeps the first `rows`.
Tensor stack_examples(Tensors examples, int64_t rows);
template <class Example>
Example stack_examples(std::vector<Example> examples, int64_t rows) {
  const auto field = [&](auto get) {
    std::vector<std::remove_reference_t<decltype(get(examples[0]))>> values;
    values.reserve(examples.size());
    for (Example& example : examples) values.push_back(std::move(get(example)));
    return stack_examples(std::move(values), rows);
  };
  if constexpr (requires { std::tuple_size<Example>::value; }) {
    const auto all_fields = [&]<size_t... I>(std::index_sequence<I...>) {
      return Example{field([](Example & example) -> auto& { return std::get<I>(example); })...};
    };
    return all_fields(std::make_index_sequence<std::tuple_size_v<Example>>());
  } else {
    const size_t count = examples[0].size();
    for (const Example& example : examples) {
      check(example.size() == count, "Loader: examples have {} and {} tensors", count, example.size());
    }
    Example batch;
    for (size_t i = 0; i < count; ++i)
      batch.push_back(field([i](Example & example) -> auto& { return example[i]; }));
    return batch;
  }
}

/// Refers to a dataset that is passed by name, and owns one that is a temporary. Its size must not change.
template <class Dataset>
class Loader : public Sampler {
 public:
  explicit Loader(Dataset&& dataset, const LoaderOptions& options = {})
      : Sampler(static_cast<int64_t>(dataset.size()), options), dataset_(std::forward<Dataset>(dataset)) {}

  /// If the dataset throws, the position stays where it was.
  auto next() {
    auto batch = gather(indices());
    advance();
    return batch;
  }

  /// Takes a batch only when the loop asks for it, so a save or a `break` in the body skips nothing.
  class Iterator {
   public:
    explicit Iterator(Loader& loader) : loader_(loader), epoch_(loader.epoch()), batch_(loader.next()) {}
    auto& operator*() { return *batch_; }
    void operator++() {
      batch_.reset();
      if (loader_.epoch() == epoch_) batch_.emplace(loader_.next());
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch_; }

   private:
    Loader& loader_;
    int64_t epoch_;
    std::optional<decltype(std::declval<Loader&>().next())> batch_;
  };
  Iterator begin() { return Iterator(*this); }
  std::default_sentinel_t end() { return {}; }

 private:
  auto gather(const std::vector<int64_t>& chosen) {
    std::vector<std::remove_cvref_t<decltype(dataset_[0])>> examples;
    examples.reserve(chosen.size());
    for (const int64_t index : chosen) examples.push_back(dataset_[index]);
    if constexpr (requires { dataset_.collate(std::move(examples)); }) {
      return dataset_.collate(std::move(examples));
    } else {
      if (chosen.empty()) examples.push_back(dataset_[0]);  // An empty batch still has a shape.
      return stack_examples(std::move(examples), std::ssize(chosen));
    }
  }

  Dataset dataset_;
};

template <class Dataset>
Loader(Dataset&&, const LoaderOptions& = {}) -> Loader<Dataset>;

/// A dataset of the rows of tensors that have the same first size.
template <size_t N>
class TensorDataset {
 public:
  template <class... Columns>
  explicit TensorDataset(const Tensor& first, const Columns&... others) : columns_{first, others...} {
    for (const Tensor& column : columns_) {
      check(column.size(0) == size(), "TensorDataset: shapes {} and {} differ in their first size",
            first.shape(), column.shape());
    }
  }

  int64_t size() const { return columns_[0].size(0); }
  std::array<Tensor, N> operator[](int64_t index) const {
    std::array<Tensor, N> example;
    for (size_t i = 0; i < N; ++i) example[i] = columns_[i][index];
    return example;
  }

 private:
  std::array<Tensor, N> columns_;
};

template <class... Columns>
TensorDataset(const Tensor&, const Columns&...) -> TensorDataset<1 + sizeof...(Columns)>;

}  // namespace cairn::nn
