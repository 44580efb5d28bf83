#include "cairn/tensor/cpu/onednn.h"

#include <cstdlib>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <optional>
#include <random>

#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/cpu/contention.h"
#include "cairn/tensor/cpu/signal_mask.h"
#include "cairn/tensor/detail/map_into.h"

namespace cairn::cpu::onednn {
namespace {

using dnnl::memory;

// Plans are not tensor memory, so these capacities bound them to about 20 MiB. In version 2 a plan takes up to
// 100 KiB. In version 3 a product's takes 420 KiB, and a convolution's up to 160 KiB.
constexpr size_t kMaxProductPlans = DNNL_VERSION_MAJOR >= 3 ? 32 : 96;
constexpr size_t kMaxConvolutionPlans = DNNL_VERSION_MAJOR >= 3 ? 40 : 96;
/// Of oneDNN's process-wide cache, which by default retains 1024 primitives after their plans are evicted.
constexpr int kMaxCachedPrimitives = 8;

dnnl::engine create_engine() {
  if (std::getenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY") == nullptr &&
      std::getenv("DNNL_PRIMITIVE_CACHE_CAPACITY") == nullptr) {
    dnnl::set_primitive_cache_capacity(kMaxCachedPrimitives);
  }
  return {dnnl::engine::kind::cpu, 0};
}

const dnnl::engine& engine() {
  static const dnnl::engine cpu = create_engine();
  return cpu;
}

/// Axes of size 1 may have any stride here, but not in oneDNN.
memory::dims get_strides(const Array& matrices) {
  const Layout& layout = matrices.layout();
  const Dims steps = layout.is_contiguous() ? Layout::contiguous(layout.shape).strides : layout.strides;
  return {steps.begin(), steps.end()};
}

memory::data_type get_data_type(const Array& array) {
  return array.dtype() == DType::bf16 ? memory::data_type::bf16 : memory::data_type::f32;
}

memory::desc describe(const Array& matrices) {
  return {{matrices.shape().begin(), matrices.shape().end()}, get_data_type(matrices), get_strides(matrices)};
}

Array workspace(int64_t bytes) { return Array::workspace({bytes}, DType::u8); }

/// The one difference between the versions' APIs: 2 describes an operation and then finds a kernel for it, and
/// 3 does both at once. `hint` is the forward pass of a gradient, or nothing.
template <class Primitive>
typename Primitive::primitive_desc find_kernel(const auto& operation, dnnl::primitive_attr attributes,
                                               const auto&... hint) {
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return std::apply(
      [&](const auto&... parts) {
#if DNNL_VERSION_MAJOR >= 3
        return typename Primitive::primitive_desc(engine(), parts..., hint..., attributes);
#else
        return typename Primitive::primitive_desc(typename Primitive::desc(parts...), attributes, engine(),
                                                  hint...);
#endif
      },
      operation);
}

/// oneDNN's generated f32 GEMM points the stack register at a heap buffer, so a signal handler's frame would
/// overwrite the heap (https://github.com/uxlfoundation/oneDNN/issues/4845). Products and convolutions that use
/// it have "gemm" in the name of their implementation.
bool is_signal_safe(const dnnl::primitive_desc_base& descriptor) {
  return std::string_view(descriptor.impl_info_str()).find("gemm") == std::string_view::npos;
}

/// A compiled primitive, with argument objects that each call points at its own data.
class Kernel {
 public:
  Kernel() = default;
  Kernel(const dnnl::primitive_desc_base& found, std::initializer_list<std::pair<int, memory::desc>> arguments)
      : primitive_(found.get()),
        scratch_bytes_(static_cast<int64_t>(found.scratchpad_desc().get_size())),
        signal_safe_(is_signal_safe(found)) {
    for (const auto& [argument, desc] : arguments) {
      if (!desc.is_zero()) arguments_[argument] = memory(desc, engine(), DNNL_MEMORY_NONE);
    }
    arguments_[DNNL_ARG_SCRATCHPAD] = memory(found.scratchpad_desc(), engine(), DNNL_MEMORY_NONE);
  }

  /// Whether it runs the same GEMM as `sgemm`.
  bool uses_gemm() const { return !signal_safe_; }

  /// Skips undefined arrays.
  void run(std::initializer_list<std::pair<int, const Array&>> arrays) {
    static thread_local dnnl::stream stream(engine());
    const Array scratch = workspace(scratch_bytes_);
    arguments_[DNNL_ARG_SCRATCHPAD].set_data_handle(scratch.bytes());
    for (const auto& [argument, array] : arrays) {
      if (array.defined()) arguments_.at(argument).set_data_handle(array.bytes());
    }
    adapt_to_contention();
    std::optional<BlockedSignals> blocked;
    if (!signal_safe_) {
      blocked.emplace();
      block_signals_in_workers();
    }
    primitive_.execute(stream, arguments_);
    stream.wait();
  }

 private:
  dnnl::primitive primitive_;
  std::unordered_map<int, memory> arguments_;
  int64_t scratch_bytes_ = 0;
  bool signal_safe_ = true;
};

/// The calling thread's plan for `key`, which `make_plan` creates on a miss. Eviction is random: a training
/// step cycles through its plans, so LRU would always miss once they exceed the capacity.
template <class Key>
auto get_plan(const Key& key, size_t capacity, const auto& make_plan) {
  using Plan = decltype(make_plan());
  static thread_local std::map<Key, std::shared_ptr<Plan>> plans;
  static thread_local std::minstd_rand random;
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == capacity)
    plans.erase(std::next(plans.begin(), static_cast<int>(random() % plans.size())));
  return plans.emplace(key, std::make_shared<Plan>(make_plan())).first->second;
}

Kernel plan_product(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  dnnl::primitive_attr attributes;
  if (accumulate) {
    dnnl::post_ops after;
    after.append_sum();
    attributes.set_post_ops(after);
  }
  const memory::desc bias_desc =
      bias.defined() ? describe(bias.reshaped(Shape::filled(out.dim(), 1).with(-1, bias.numel())))
                     : memory::desc();
  return {find_kernel<dnnl::matmul>(std::tuple(describe(a), describe(b), bias_desc, describe(out)), attributes),
          {{DNNL_ARG_SRC, describe(a)},
           {DNNL_ARG_WEIGHTS, describe(b)},
           {DNNL_ARG_BIAS, bias_desc},
           {DNNL_ARG_DST, describe(out)}}};
}

bool has_instructions(dnnl::cpu_isa set) {
  // An instruction set's value has the bits of those that it includes.
  static const auto available = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
  return (available & static_cast<unsigned>(set)) == static_cast<unsigned>(set);
}

/// Without AVX-512, oneDNN does not pack the operands of a narrow product. A weight's gradient then walks the
/// wide operand across its rows, and if those are a multiple of 4 KiB apart, they share one cache set and the
/// speed halves. This runs such a product on transposed panels of that operand, or does nothing and returns
/// false.
bool multiply_narrow(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  constexpr int64_t kAliasingStride = 1024, kMinNarrow = 128, kMaxNarrow = 384;
  constexpr int64_t kPanelDepth = 256, kPanelRows = 1024, kMaxPanelColumns = 4096;
  if (a.dim() != 2 || a.strides()[0] != 1 || b.strides()[1] != 1 ||
      has_instructions(dnnl::cpu_isa::avx512_core))
    return false;
  const int64_t row_count = a.size(0), depth = a.size(1), column_count = b.size(1);
  const bool is_left_wide = row_count > column_count;
  const int64_t narrow = std::min(row_count, column_count),
                stride = is_left_wide ? a.strides()[1] : b.strides()[0];
  if (narrow < kMinNarrow || narrow > kMaxNarrow || depth < kPanelDepth || stride % kAliasingStride != 0 ||
      column_count > kMaxPanelColumns) {
    return false;
  }
  for (int64_t row = 0; row < row_count; row += kPanelRows) {
    const int64_t panel_rows = std::min(kPanelRows, row_count - row);
    // Even parts, so that no panel has a single row, which would have no orientation.
    for (int64_t part = 0, part_count = ceil_div(depth, kPanelDepth); part < part_count; ++part) {
      const int64_t first = get_partition_begin(depth, part_count, part);
      const int64_t count = get_partition_begin(depth, part_count, part + 1) - first;
      Array left = a.sliced(0, row, panel_rows).sliced(1, first, count), right = b.sliced(0, first, count);
      if (is_left_wide) {
        left = left.copy(left.dtype(), MemoryCategory::workspace);
      } else {
        right = right.transposed(0, 1).copy(right.dtype(), MemoryCategory::workspace).transposed(0, 1);
      }
      gemm(left, right, part == 0 ? bias : Array(), accumulate || part > 0, out.sliced(0, row, panel_rows));
    }
  }
  return true;
}

/// oneDNN's GEMM packs `b` into memory of its own, 768 bytes per column, so a wide product runs in column
/// blocks.
constexpr int64_t kMaxPackedColumns = 8192;

void multiply_wide(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  const int64_t column_count = b.size(1), block_count = ceil_div(column_count, kMaxPackedColumns);
  const int64_t step = round_up(ceil_div(column_count, block_count), 64);
  for (int64_t first = 0; first < column_count; first += step) {
    const int64_t count = std::min(step, column_count - first);
    sgemm(a, b.sliced(1, first, count), accumulate, out.sliced(1, first, count));
  }
  if (bias.defined()) map_into<formula::Add>(out, {&out, &bias});
}

/// Images stay as they are. The weight is copied to, or from, the blocked order that the kernel asks for.
class ConvPlan {
 public:
  explicit ConvPlan(const Convolution& params) {
    const auto images = [](const Array& a) {
      return memory::desc({a.size(0), a.size(3), a.size(1), a.size(2)}, get_data_type(a),
                          memory::format_tag::nhwc);
    };
    const ConvGeometry& g = params.geometry;
    const Shape& w = params.weight.shape();
    const Shape shape = g.groups == 1 ? w : w.with(0, w[0] / g.groups).inserted(0, g.groups);
    const memory::dims dims(shape.begin(), shape.end());
    const memory::desc x = images(params.x), y = images(params.y);
    const memory::desc unblocked(dims, get_data_type(params.weight),
                                 g.groups == 1 ? memory::format_tag::oihw : memory::format_tag::goihw);
    const memory::desc any(dims, get_data_type(params.weight), memory::format_tag::any);
    const memory::desc bias = params.bias.defined()
                                  ? memory::desc({w[0]}, get_data_type(params.bias), memory::format_tag::a)
                                  : memory::desc();
    const memory::dims padding{g.padding[0], g.padding[1]};
    const auto operation = [&](const auto&... operands) {
      return std::tuple(dnnl::algorithm::convolution_direct, operands...,
                        memory::dims{g.stride[0], g.stride[1]},
                        memory::dims{g.dilation[0] - 1, g.dilation[1] - 1}, padding, padding);
    };
    const auto forward = find_kernel<dnnl::convolution_forward>(
        std::tuple_cat(
            std::tuple(dnnl::prop_kind::forward_training),
            operation(x, memory::desc(dims, get_data_type(params.x), memory::format_tag::any), bias, y)),
        {});

    memory::desc blocked;
    if (params.result == ConvRole::y) {
      blocked = forward.weights_desc();
      kernel_ = {forward,
                 {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, blocked}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, y}}};
    } else if (params.result == ConvRole::x) {
      const auto found = find_kernel<dnnl::convolution_backward_data>(operation(x, any, y), {}, forward);
      blocked = found.weights_desc();
      kernel_ = {found, {{DNNL_ARG_DIFF_SRC, x}, {DNNL_ARG_WEIGHTS, blocked}, {DNNL_ARG_DIFF_DST, y}}};
    } else {
      const auto found = find_kernel<dnnl::convolution_backward_weights>(operation(x, any, y), {}, forward);
      blocked = found.diff_weights_desc();
      kernel_ = {found, {{DNNL_ARG_SRC, x}, {DNNL_ARG_DIFF_WEIGHTS, blocked}, {DNNL_ARG_DIFF_DST, y}}};
    }
    blocked_bytes_ = static_cast<int64_t>(blocked.get_size());
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    const bool is_gradient = params.result == ConvRole::weight;
    const memory::desc &from = is_gradient ? blocked : unblocked, &to = is_gradient ? unblocked : blocked;
    reorder_ = {dnnl::reorder::primitive_desc(engine(), from, engine(), to, attributes),
                {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}};
  }

  void run(const Convolution& params) {
    const Array blocked = workspace(blocked_bytes_);
    if (params.result == ConvRole::weight) {
      kernel_.run({{DNNL_ARG_SRC, params.x}, {DNNL_ARG_DIFF_WEIGHTS, blocked}, {DNNL_ARG_DIFF_DST, params.y}});
      return reorder_.run({{DNNL_ARG_FROM, blocked}, {DNNL_ARG_TO, params.weight}});
    }
    reorder_.run({{DNNL_ARG_FROM, params.weight}, {DNNL_ARG_TO, blocked}});
    if (params.result == ConvRole::x)
      return kernel_.run(
          {{DNNL_ARG_DIFF_SRC, params.x}, {DNNL_ARG_WEIGHTS, blocked}, {DNNL_ARG_DIFF_DST, params.y}});
    kernel_.run({{DNNL_ARG_SRC, params.x},
                 {DNNL_ARG_WEIGHTS, blocked},
                 {DNNL_ARG_BIAS, params.bias},
                 {DNNL_ARG_DST, params.y}});
  }

 private:
  Kernel kernel_, reorder_;
  int64_t blocked_bytes_ = 0;
};

}  // namespace

std::string version() {
  const dnnl::version_t* v = dnnl::version();
  return fmt::format("oneDNN {}.{}.{}", v->major, v->minor, v->patch);
}

bool is_fast(DType dtype) {
  return dtype == DType::f32 || (dtype == DType::bf16 && has_instructions(dnnl::cpu_isa::avx512_core_bf16));
}

void gemm(const Array& a, const Array& b, const Array& bias, bool accumulate, const Array& out) {
  if (multiply_narrow(a, b, bias, accumulate, out)) return;
  // oneDNN 2 cuts the rows into blocks that divide their number. For a tall matrix such as a vocabulary's, a
  // poor divisor costs a third of the speed, so the ragged end goes apart.
  constexpr int64_t kTall = 8192, kRound = 256;
  if (const int64_t rows = a.size(0), remainder = rows % kRound;
      a.dim() == 2 && rows > kTall && remainder > 0) {
    const int64_t split_row = rows - remainder - kRound;  // Not so close to the end that a lone row is left.
    gemm(a.sliced(0, 0, split_row), b, bias, accumulate, out.sliced(0, 0, split_row));
    return gemm(a.sliced(0, split_row, rows - split_row), b, bias, accumulate,
                out.sliced(0, split_row, rows - split_row));
  }

  const std::tuple key(a.numel(), a.size(-2), a.size(-1), b.size(-1), a.dtype(), out.dtype(), get_strides(a),
                       get_strides(b), bias.defined(), accumulate, num_threads());
  try {
    const auto plan =
        get_plan(key, kMaxProductPlans, [&] { return plan_product(a, b, bias, accumulate, out); });
    const bool is_wide = a.dim() == 2 && a.size(0) > 1 && b.size(1) > kMaxPackedColumns;
    if (is_wide && a.dtype() == DType::f32 && plan->uses_gemm())
      return multiply_wide(a, b, bias, accumulate, out);
    plan->run({{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, out}});
  } catch (const dnnl::error& error) {
    fail("matmul: oneDNN failed on {} {} x {}: {}", a.dtype(), a.shape(), b.shape(), error.what());
  }
}

void sgemm(const Array& a, const Array& b, bool accumulate, const Array& out) {
  const auto get_transpose_flag = [](const Array& x) { return x.strides()[1] == 1 ? 'N' : 'T'; };
  const auto get_leading_dimension = [](const Array& x) { return x.strides()[x.strides()[1] == 1 ? 0 : 1]; };
  adapt_to_contention();
  const BlockedSignals blocked;  // See `is_signal_safe`.
  block_signals_in_workers();
  const dnnl_status_t status =
      dnnl_sgemm(get_transpose_flag(a), get_transpose_flag(b), a.size(0), b.size(1), a.size(1), 1,
                 a.data<float>(), get_leading_dimension(a), b.data<float>(), get_leading_dimension(b),
                 accumulate ? 1 : 0, out.data<float>(), std::max(out.strides()[0], out.size(1)));
  check(status == dnnl_success, "matmul: oneDNN's sgemm failed on {} x {} with status {}", a.shape(), b.shape(),
        static_cast<int>(status));
}

void convolve(const Convolution& params) {
  try {
    const std::tuple key(params.make_cache_key(), params.bias.defined(), num_threads());
    get_plan(key, kMaxConvolutionPlans, [&] { return ConvPlan(params); })->run(params);
  } catch (const dnnl::error& error) {
    fail("conv: oneDNN failed on {} images {} and a weight {}: {}", params.operand_dtype(), params.x.shape(),
         params.weight.shape(), error.what());
  }
}

}  // namespace cairn::cpu::onednn
