#include "cairn/autograd/autocast.h"

#include "cairn/autograd/saved.h"

namespace cairn {
namespace {

/// Restores a cast by repeating it.
class Recast final : public SharingSource {
 public:
  Recast(const Tensor& original, DType dtype)
      : SharingSource(original.source()), layout_(original.array().layout()), dtype_(dtype) {}
  std::unique_ptr<Scope> use() override { return from()->use(); }

 private:
  std::shared_ptr<Storage> make() override {
    const Unrecorded replaying(Phase::replay);
    return Tensor(Array(from()->fetch(), layout_)).to(dtype_).array().storage();
  }

  Layout layout_;
  DType dtype_;
};

}  // namespace

Autocast::Autocast(DType dtype)
    : Override(modes().autocast, is_half(dtype) ? std::optional(dtype) : std::nullopt) {
  check(is_half(dtype) || dtype == DType::f32, "Autocast: the dtype must be bf16, f16 or f32, not {}", dtype);
}

DType autocast_dtype(DType dtype) {
  return compute_dtype(dtype) == DType::f32 ? modes().autocast.value_or(dtype) : dtype;
}

DType autocast_result_dtype(DType dtype) { return modes().autocast && is_half(dtype) ? DType::f32 : dtype; }

Tensor autocast(const Tensor& x) {
  const DType dtype = autocast_dtype(x);
  if (dtype == x.dtype()) return x;
  std::shared_ptr<Source> source;
  if (x.source()) source = std::make_shared<Recast>(x, dtype);
  return Tensor(x.detach().to(dtype).array(), x.edge(), std::move(source));
}

}  // namespace cairn
