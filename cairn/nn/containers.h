// Modules that contain a sequence of children, named "0", "1" and so on.
#pragma once

#include <iterator>

#include "cairn/nn/module.h"

namespace cairn::nn {

/// Children of one type, for the owner's `forward` to call: `for (Block& block : blocks) x = block(x);`.
template <class T>
class ModuleList : public Module {
 public:
  class Iterator {
   public:
    using iterator_category = std::forward_iterator_tag;
    using difference_type = std::ptrdiff_t;
    using value_type = T;

    explicit Iterator(T* const* item = nullptr) : item_(item) {}
    T& operator*() const { return **item_; }
    T* operator->() const { return *item_; }
    Iterator& operator++() { return *this = Iterator(item_ + 1); }
    Iterator operator++(int) { return Iterator(item_++); }
    bool operator==(const Iterator&) const = default;

   private:
    T* const* item_;
  };

  ModuleList() = default;
  /// `count` modules, each constructed from `args`.
  template <class... Args>
  explicit ModuleList(int64_t count, const Args&... args) {
    check(count >= 0, "ModuleList: the count must not be negative, but is {}", count);
    for (int64_t i = 0; i < count; ++i) push_back(T(args...));
  }

  template <std::derived_from<T> M = T>
  M& push_back(M module) {
    M& added = add(std::to_string(size()), std::move(module));
    items_.push_back(&added);
    return added;
  }

  int64_t size() const { return std::ssize(items_); }
  /// A negative index counts from the end.
  T& operator[](int64_t index) const {
    check(-size() <= index && index < size(), "ModuleList: index {} is out of range for {} modules", index,
          size());
    return *items_[index < 0 ? index + size() : index];
  }
  Iterator begin() const { return Iterator(items_.data()); }
  Iterator end() const { return Iterator(items_.data() + size()); }

 private:
  std::vector<T*> items_;
};

/// Calls layers of any types in turn, each on the result of the one before.
class Sequential : public Layer<Sequential> {
 public:
  Sequential() = default;
  template <std::derived_from<Module>... Layers>
  explicit Sequential(Layers... layers) {
    (push_back(std::move(layers)), ...);
  }

  template <std::derived_from<Module> M>
  M& push_back(M layer) {
    M& added = add(std::to_string(size()), std::move(layer));
    calls_.emplace_back(std::ref(added));
    return added;
  }

  int64_t size() const { return std::ssize(calls_); }

  /// Calls one of the layers.
  Tensor call(int64_t index, Tensor x) {
    check(0 <= index && index < size(), "Sequential: index {} is out of range for {} layers", index, size());
    return calls_[index](std::move(x));
  }

  Tensor forward(Tensor x) {
    for (const auto& layer : calls_) x = layer(std::move(x));
    return x;
  }

 private:
  std::vector<std::function<Tensor(Tensor)>> calls_;
};

}  // namespace cairn::nn
