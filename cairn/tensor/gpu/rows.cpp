// Launches softmax, cross-entropy and the norms.
#include "cairn/tensor/gpu/launcher.h"

namespace cairn::gpu {

void GpuBackend::softmax(const Array& x, bool log, const Array& out) {
  if (x.numel() == 0) return;
  const Launcher launcher(this);
  with_float_type(x.dtype(), [&]<class T>(T) {
    launcher.per_row(Softmax<T>{.log = log, .rows = launcher.rows(x.shape(), Row::last_axis, x, out)});
  });
}

void GpuBackend::cross_entropy(const CrossEntropySpec& spec, const Array& logits, const Array& targets,
                               const Array& scale, const Array& losses, const Array& grad) {
  const Launcher launcher(this);
  with_float_type(logits.dtype(), [&]<class T>(T) {
    launcher.per_row(
        CrossEntropy<T>{.pitch = logits.strides()[0],
                        .ignore_index = spec.ignore_index,
                        .smoothing = static_cast<T>(spec.label_smoothing),
                        .targets = launcher.run(targets),
                        .scales = launcher.run(scale),
                        .losses = launcher.run(losses),
                        .bounds = launcher.bounds("cross_entropy", FaultSite::kTarget, {logits.size(1)}),
                        .rows = launcher.rows(logits.shape(), Row::last_axis, logits, grad)});
  });
}

void GpuBackend::norm(const NormSpec& spec, const Array& x, const Array& weight, const Array& bias,
                      const Array& out) {
  if (x.numel() == 0) return;
  const Launcher launcher(this);
  with_float_type(x.dtype(), [&]<class T>(T) {
    launcher.per_row(Norm<T>{.normalizer = {static_cast<T>(spec.eps), spec.center},
                             .weight = launcher.run(weight),
                             .bias = launcher.run(bias),
                             .rows = launcher.rows(x.shape(), Row::last_axis, x, out)});
  });
}

void GpuBackend::norm_backward(const NormSpec& spec, const Array& x, const Array& weight, const Array& grad,
                               const NormGradients& gradients) {
  const int64_t width = x.size(-1);
  if (width == 0) return;
  const int64_t rows = x.numel() / width;
  const Launcher launcher(this);
  with_float_type(x.dtype(), [&]<class T>(T) {
    const bool affine = gradients.weight.defined() || gradients.bias.defined();
    const Array moments = affine ? Array::workspace({rows, 2}, dtype_of<T>(), x.device()) : Array();
    launcher.per_row(NormBackward<T>{
        .normalizer = {static_cast<T>(spec.eps), spec.center},
        .weight = launcher.run(weight),
        .moments = launcher.pointer<Moments<T>>(moments),
        .rows = launcher.rows(x.shape(), Row::last_axis, x, grad, gradients.x, gradients.x_addend)});
    if (!affine) return;
    const int64_t chunks = ceil_div(rows, NormColumns<T>::kChunk);
    const Array weight_sums = Array::workspace({chunks, width}, dtype_of<T>(), x.device());
    const Array bias_sums = Array::workspace({chunks, width}, dtype_of<T>(), x.device());
    const Rows<2> terms = launcher.rows(x.shape(), Row::last_axis, x, grad);
    launcher(NormColumns<T>{chunks * count_packs<T>(width), has_aligned_packs<T>(terms),
                            Divisor(count_packs<T>(width)), launcher.pointer<Moments<T>>(moments),
                            launcher.run(weight_sums), launcher.run(bias_sums), terms});
    if (gradients.weight.defined()) reduce(Reduction::sum, weight_sums, gradients.weight.reshaped({1, width}));
    if (gradients.bias.defined()) reduce(Reduction::sum, bias_sums, gradients.bias.reshaped({1, width}));
  });
}

}  // namespace cairn::gpu
