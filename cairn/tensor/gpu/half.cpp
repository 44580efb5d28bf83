// Where a GPU has instructions for f16, kernels that run on the host use the CPU's conversions.
#include "cairn/tensor/cpu/convert.h"  // Back end: it has the conversions.
#include "cairn/tensor/gpu/pack.h"

namespace cairn::gpu {

float widen_f16_on_host(uint16_t bits) {
  float value = 0;
  cpu::converter(DType::f16, DType::f32)(&bits, 1, &value, 1, 1);
  return value;
}

uint16_t round_to_f16_on_host(float value) {
  uint16_t bits = 0;
  cpu::converter(DType::f32, DType::f16)(&value, 1, &bits, 1, 1);
  return bits;
}

}  // namespace cairn::gpu
