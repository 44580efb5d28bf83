// How tensors are saved for the backward pass.
//
// Autograd never owns a saved tensor's data itself. It owns a `Source`, which can restore a storage, and
// the layout of the tensor in it. The default source retains the storage; a checkpoint's replays ops.
// Working by storage makes views free, and returns every tensor with its strides and alignment.
#pragma once

#include <any>
#include <functional>

#include "cairn/autograd/modes.h"
#include "cairn/autograd/tensor.h"

namespace cairn {

/// Restores the contents of one storage, any number of times.
///
/// Every use is announced: `expect`, then perhaps `fetch`, then `release`. Backward announces all the uses of a
/// region as it enters it, so a source can retain a fetched storage exactly as long as it is still expected.
class Source {
 public:
  virtual ~Source() = default;
  virtual void expect() {}
  virtual std::shared_ptr<Storage> fetch() = 0;
  virtual void release() noexcept {}
  /// An op is about to take a tensor that has this source. The scope, if any, lasts while the op is recorded.
  virtual std::unique_ptr<Scope> use() { return nullptr; }
};

/// A base for a source that computes or reads its storage. Uses that are announced together share one result.
class SharingSource : public Source {
 public:
  /// `from`, if any, is what `make` fetches. It is expected for as long as this source is.
  explicit SharingSource(std::shared_ptr<Source> from = nullptr) : from_(std::move(from)) {}

  void expect() final {
    if (expected_ == 0) on_first_expect();
    ++expected_;
  }
  std::shared_ptr<Storage> fetch() final { return shared_ ? shared_ : shared_ = make(); }
  void release() noexcept final {
    if (--expected_ > 0) return;
    shared_.reset();
    on_last_release();
  }

 protected:
  Source* from() const { return from_.get(); }

 private:
  virtual void on_first_expect() {
    if (from_) from_->expect();
  }
  virtual std::shared_ptr<Storage> make() = 0;
  virtual void on_last_release() noexcept {
    if (from_) from_->release();
  }

  std::shared_ptr<Source> from_;
  int64_t expected_ = 0;
  std::shared_ptr<Storage> shared_;
};

/// A source that keeps the storage in memory.
std::shared_ptr<Source> keep(std::shared_ptr<Storage> storage);

/// A saved tensor: the source of its storage, and its layout in that storage.
struct Saved {
  std::shared_ptr<Source> source;
  Layout layout;

  Array fetch() const { return {source->fetch(), layout}; }
};

/// A scope that decides how the tensors that are saved inside it are stored. The innermost one applies.
///
/// A tensor that already has a source skips the policy: parameters, and tensors that backward has unpacked.
class SavedTensorPolicy : public Scope {
 public:
  /// An array that covers its storage must be restored with the same layout.
  virtual Saved pack(const Array& array) = 0;
  /// Saves the entire storage of an array that enters a checkpoint region. The default calls `pack`.
  virtual std::shared_ptr<Source> pack_boundary(const Array& array);

 protected:
  SavedTensorPolicy() : installed_(modes().policy, this) {}
  /// Saves through the policy around this one.
  Saved pack_outside(const Array& array) const;
  std::shared_ptr<Source> pack_boundary_outside(const Array& array) const;

 private:
  Override<SavedTensorPolicy*> installed_;
};

/// Saves a tensor under the current policy.
Saved save(const Tensor& tensor);

/// The simplest policy, as in PyTorch: `pack` turns each saved tensor into anything, and `unpack` turns that
/// back into a tensor of the same shape, dtype and device. Both run with gradients and autocast off.
class SavedTensorHooks final : public SavedTensorPolicy {
 public:
  using Pack = std::function<std::any(const Tensor&)>;
  using Unpack = std::function<Tensor(const std::any&)>;

  [[nodiscard]] SavedTensorHooks(Pack pack, Unpack unpack);
  Saved pack(const Array& array) override;

 private:
  Pack pack_;
  std::shared_ptr<const Unpack> unpack_;  // Outlives the scope.
};

}  // namespace cairn
