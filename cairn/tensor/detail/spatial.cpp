// Convolution on any device by im2col and `gemm`: the fallback for back ends without a convolution library.
#include "cairn/tensor/detail/spatial.h"

#include "cairn/tensor/detail/backend.h"
#include "cairn/tensor/detail/map_into.h"

namespace cairn {
namespace {

/// Bounds the patch buffer, unless a single image needs more. On a CPU it should fit in the cache; on a GPU a
/// larger one saves launches.
int64_t max_patch_elements(Device device) { return int64_t{1} << (device.type == DeviceType::cpu ? 18 : 22); }

void add(const Array& a, const Array& b, const Array& out) { map_into<formula::Add>(out, {&a, &b}); }

/// A convolution of a few images as one product per group: [pixels, depth] patches, [outputs, depth] weights
/// and [pixels, outputs] results.
class Im2col {
 public:
  explicit Im2col(const Convolution& params)
      : params_(params),
        kernels_(backend(params.x.device())),
        groups_(params.geometry.groups),
        pixels_(params.y.numel() / params.y.size(3)),
        outputs_(params.y.size(3) / groups_),
        depth_(params.weight.numel() / params.y.size(3)),
        weight_(params.weight.reshaped({groups_, outputs_, depth_})),
        y_(params.y.reshaped({pixels_, groups_, outputs_}).transposed(0, 1)) {}

  void forward() const {
    const Array sums = workspace({groups_, pixels_, outputs_}, compute_dtype(params_.x.dtype()));
    kernels_.gemm(make_patches(), weight_.transposed(1, 2), {}, false, sums);
    if (params_.accumulate) return add(y_, sums, y_);
    if (params_.bias.defined()) return add(sums, params_.bias.reshaped({groups_, 1, outputs_}), y_);
    kernels_.copy(sums, y_);
  }

  void weight_gradient() const {
    kernels_.gemm(y_.transposed(1, 2), make_patches(), {}, params_.accumulate, weight_);
  }

  void input_gradient() const {
    const DType wide = compute_dtype(params_.y.dtype());
    const Array padded = make_padded_zeros(wide), targets = view_windows(padded);
    const Array terms = workspace(targets.shape(), wide);
    kernels_.gemm(y_, weight_, {}, false, terms.reshaped({groups_, pixels_, depth_}));
    // Windows overlap, but no two have the same tap on the same pixel.
    for (int64_t i = 0; i < params_.weight.size(2); ++i) {
      for (int64_t j = 0; j < params_.weight.size(3); ++j) {
        const auto tap = [&](const Array& all) { return all.sliced(5, i, 1).sliced(6, j, 1); };
        add(tap(targets), tap(terms), tap(targets));
      }
    }
    params_.store_result(slice_interior(padded));
  }

 private:
  Array workspace(const Shape& shape, DType dtype) const {
    return Array::workspace(shape, dtype, params_.x.device());
  }

  /// Zeros of the shape of x with its padding.
  Array make_padded_zeros(DType dtype) const {
    Shape shape = params_.x.shape();
    for (const int axis : {0, 1}) shape[axis + 1] += 2 * params_.geometry.padding[axis];
    Array padded = workspace(shape, dtype);
    fill(padded, 0);
    return padded;
  }
  Array slice_interior(const Array& padded) const {
    const auto& padding = params_.geometry.padding;
    return padded.sliced(1, padding[0], params_.x.size(1)).sliced(2, padding[1], params_.x.size(2));
  }

  /// A view as [groups, N, H', W', C / groups, height, width].
  Array view_windows(const Array& padded) const {
    const Shape &y = params_.y.shape(), &w = params_.weight.shape();
    const Dims& step = padded.strides();
    const ConvGeometry& g = params_.geometry;
    return padded.view({{groups_, y[0], y[1], y[2], w[1], w[2], w[3]},
                        {w[1], step[0], step[1] * g.stride[0], step[2] * g.stride[1], 1,
                         step[1] * g.dilation[0], step[2] * g.dilation[1]}});
  }

  Array make_patches() const {
    const Array padded = make_padded_zeros(params_.x.dtype());
    kernels_.copy(params_.x, slice_interior(padded));
    return view_windows(padded)
        .copy(padded.dtype(), MemoryCategory::workspace)
        .reshaped({groups_, pixels_, depth_});
  }

  const Convolution& params_;
  Backend& kernels_;
  int64_t groups_, pixels_, outputs_, depth_;
  Array weight_, y_;
};

void convolve_pointwise(const Convolution& params) {
  const auto matrix = [](const Array& images) {
    return images.reshaped({images.numel() / images.size(3), images.size(3)});
  };
  const Array x = matrix(params.x), y = matrix(params.y), w = params.weight.reshaped({y.size(1), x.size(1)});
  Backend& kernels = backend(x.device());
  if (params.result == ConvRole::y)
    return kernels.gemm(x, w.transposed(0, 1), params.bias, params.accumulate, y);
  if (params.result == ConvRole::x) return kernels.gemm(y, w, {}, params.accumulate, x);
  kernels.gemm(y.transposed(0, 1), x, {}, params.accumulate, w);
}

}  // namespace

bool Convolution::is_pointwise() const {
  return weight.size(2) == 1 && weight.size(3) == 1 &&
         geometry == ConvGeometry{{1, 1}, {0, 0}, geometry.dilation, 1};
}

std::vector<int64_t> Convolution::make_cache_key() const {
  std::vector<int64_t> numbers{static_cast<int64_t>(result), static_cast<int64_t>(operand_dtype())};
  for (const Array* array : {&x, &weight})
    numbers.insert(numbers.end(), array->shape().begin(), array->shape().end());
  for (const auto& pair : {geometry.stride, geometry.padding, geometry.dilation})
    numbers.insert(numbers.end(), pair.begin(), pair.end());
  return numbers;
}

void Convolution::store_result(const Array& computed) const {
  if (accumulate) return add(out(), computed, out());
  if (bias.defined()) return add(computed, bias, out());
  if (computed.storage() != out().storage()) backend(computed.device()).copy(computed, out());
}

void Backend::convolve(const Convolution& params) {
  if (params.is_pointwise()) return convolve_pointwise(params);
  const int64_t images = params.x.size(0);
  const int64_t per_image =
      params.y.size(1) * params.y.size(2) * params.x.size(3) * params.weight.size(2) * params.weight.size(3);
  const int64_t step = std::max<int64_t>(max_patch_elements(params.x.device()) / per_image, 1);
  for (int64_t first = 0; first < images; first += step) {
    Convolution part = params;
    part.x = params.x.sliced(0, first, std::min(step, images - first));
    part.y = params.y.sliced(0, first, part.x.size(0));
    part.accumulate = params.accumulate || (params.result == ConvRole::weight && first > 0);
    const Im2col im2col(part);
    if (params.result == ConvRole::y) im2col.forward();
    if (params.result == ConvRole::x) im2col.input_gradient();
    if (params.result == ConvRole::weight) im2col.weight_gradient();
  }
}

}  // namespace cairn
