// Elementwise kernels: each part of each formula becomes one short loop over vectors.
//
// The loop reads and writes its compute type, bf16 and bools where they lie, and picks among them by a branch
// that never changes within a run. Other dtypes and strides go through buffers.
#include "cairn/tensor/cpu/cpu_backend.h"
#include "cairn/tensor/cpu/elements.h"
#include "cairn/tensor/cpu/parallel.h"
#include "cairn/tensor/cpu/uniform.h"
#include "cairn/tensor/cpu/vec_math.h"
#include "cairn/tensor/detail/formulas.h"

namespace cairn::cpu {
namespace {

using formula::kMaxOperands;

/// Rows at least this long are runs of their own, and patterns shorter than it are worth writing out once.
constexpr int64_t kLongRow = 256;

/// Contiguous elements, as a loop that computes in `T` sees them. It fits two registers.
template <class T>
struct Run {
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  static bool can_read(DType dtype) { return can_write(dtype) && (dtype != DType::boolean || sizeof(T) < 8); }
  static bool can_write(DType dtype) {
    return dtype == dtype_of<T>() || dtype == DType::boolean || (kIsFloat && dtype == DType::bf16);
  }

  Vec<T> read_direct(int64_t i) const { return load(static_cast<const T*>(data) + (i & mask)); }
  void write_direct(int64_t i, Vec<T> values) const { store(values, static_cast<T*>(data) + i); }
  [[gnu::always_inline]] Vec<T> read(int64_t i) const {
    if constexpr (kIsFloat) {
      if (dtype == DType::bf16) return load(static_cast<const BFloat16*>(data) + i);
      if (dtype == DType::boolean) return load(static_cast<const bool*>(data) + i);
    }
    return read_direct(i);
  }
  template <bool MayBeBool>
  [[gnu::always_inline]] void write(int64_t i, Vec<T> values) const {
    if constexpr (kIsFloat) {
      if (dtype == DType::bf16) return store(values, static_cast<BFloat16*>(data) + i);
    }
    if (MayBeBool && dtype == DType::boolean) return store(values, static_cast<bool*>(data) + i);
    write_direct(i, values);
  }

  void* data = nullptr;
  DType dtype = dtype_of<T>();
  int32_t mask = -1;  ///< For reading `T` only. With 0, one vector stands for all.
};

template <class T>
using Runs = std::array<Run<T>, kMaxOperands>;
/// Computes the vectors in [begin, end) of the operands, and writes them from the start of `out`.
template <class T>
using Loop = void (*)(const Runs<T>& in, Run<T> out, int64_t begin, int64_t end);

template <class T, class F, int Part>
[[gnu::flatten]] void loop(const Runs<T>& operands, Run<T> out, int64_t begin, int64_t end) {
  const Runs<T> in = operands;
  if constexpr (Run<T>::kIsFloat && F::info.kind == formula::Kind::arithmetic) {
    // These are mostly so cheap that the branches would show.
    const auto is_direct = [](const Run<T>& run) { return run.dtype == dtype_of<T>(); };
    if (is_direct(out) && std::ranges::all_of(operands, is_direct)) {
      for (int64_t i = begin; i < end; i += kLanes<T>)
        out.write_direct(i - begin,
                         Vec<T>(formula::evaluate<F, Part>([&](size_t j) { return in[j].read_direct(i); })));
      return;
    }
  }
  for (int64_t i = begin; i < end; i += kLanes<T>) {
    out.template write<F::info.kind == formula::Kind::predicate>(
        i - begin, Vec<T>(formula::evaluate<F, Part>([&](size_t j) { return in[j].read(i); })));
  }
}

template <class T, class F, int Part>
constexpr Loop<T> loop_if_defined() {
  if constexpr (formula::is_defined<T>(F::info, Part) &&
                (sizeof(T) > 1 || F::info.kind == formula::Kind::predicate)) {
    return loop<T, F, Part>;
  } else {
    return nullptr;
  }
}

/// Indexed by formula, then by part + 1.
template <class T>
constexpr auto kLoops = formula::table([]<class F>(F) {
  return std::array{loop_if_defined<T, F, formula::kValue>(), loop_if_defined<T, F, 0>(),
                    loop_if_defined<T, F, 1>(), loop_if_defined<T, F, 2>()};
});

/// An operand in the order of the walk: an array, or else something generated.
struct Input {
  Elements elements;
  const Generated* generated = nullptr;
};

/// One thread's view of one operand.
template <class T>
class Reader {
 public:
  /// The run stays valid until the next call. One that is shorter than a vector is padded.
  Run<T> read(const Input& input, int64_t first, int64_t count) {
    if (input.generated != nullptr) return generate(*input.generated, first, padded<T>(count));
    const Elements& elements = input.elements;
    const Layout& layout = elements.layout();
    const auto [address, remaining] = elements.locate(first);
    if (count <= remaining && layout.strides[-1] == 0)
      return repeat(elements.dtype() == dtype_of<T>() ? *reinterpret_cast<T*>(address) : elements.at<T>(first));
    if (kLanes<T> <= count && count <= remaining && layout.strides[-1] == 1 &&
        Run<T>::can_read(elements.dtype()))
      return {address, elements.dtype()};
    const int64_t total = layout.shape.product(), period = total / layout.shape[0];
    if (layout.strides[0] != 0 || period >= kLongRow)
      return {const_cast<T*>(elements.read(first, count, buffer_))};
    if (!std::exchange(has_pattern_, true)) {
      const int64_t length = std::min(total, kBlock + period);
      elements.copy_out(0, length, pattern_, dtype_of<T>());
      std::fill_n(pattern_ + length, kLanes<T>, T{0});
    }
    return {pattern_ + first % period};
  }

 private:
  Run<T> repeat(T value) {
    Vec<T>(value).store(buffer_);
    return {buffer_, dtype_of<T>(), 0};
  }
  Run<T> generate(const Generated& what, int64_t first, int64_t count) {
    if (const auto* number = std::get_if<Scalar>(&what)) return repeat(number->as<T>());
    if constexpr (sizeof(T) > 1) {
      if (const auto* key = std::get_if<RandomKey>(&what)) {
        fill_uniform(*key, first, count, buffer_);
      } else {
        for (int64_t i = 0; i < count; ++i) buffer_[i] = static_cast<T>(first + i);
      }
    }
    return {buffer_};
  }

  alignas(kVectorBytes) T buffer_[kBlock];
  alignas(kVectorBytes) T pattern_[kBlock + kLongRow + kLanes<T>];
  bool has_pattern_ = false;
};

bool is_number(const Generated* generated) { return std::get_if<Scalar>(generated) != nullptr; }

/// Fills `count` elements of `out`, at least a vector's worth, and reads no others. A last part of a vector is
/// the end of a whole one that overlaps the rest. That comes first, since `out` may be an operand.
template <class T>
void run_exactly(Loop<T> body, const Runs<T>& in, Run<T> out, int64_t count) {
  const int64_t vectorized_count = count - count % kLanes<T>, last = count - kLanes<T>,
                size = size_of(out.dtype);
  if (vectorized_count == count) return body(in, out, 0, count);
  alignas(kVectorBytes) T end[kLanes<T>];
  body(in, {end, out.dtype}, last, count);
  body(in, out, 0, vectorized_count);
  copy_bytes(end, static_cast<std::byte*>(out.data) + last * size, kLanes<T> * size);
}

template <class T>
void run(MapKernel kernel, std::span<const Input> inputs, const Elements& output) {
  const Loop<T> body = kLoops<T>[kernel.formula][kernel.part + 1];
  const bool is_predicate = formula::kInfo[kernel.formula].kind == formula::Kind::predicate;
  const bool writable = Run<T>::can_write(output.dtype()) && (is_predicate || output.dtype() != DType::boolean);
  const int64_t count = output.layout().shape.product();

  // Runs end with the shortest rows of any array, if those are long. Only a run that needs a buffer is short.
  int64_t width = output.layout().shape[-1];
  bool buffered = !writable || output.layout().strides[-1] != 1;
  for (const Input& input : inputs) {
    buffered |= input.generated != nullptr && !is_number(input.generated);
    if (input.generated != nullptr) continue;
    const Layout& layout = input.elements.layout();
    width = std::min(width, layout.shape[-1]);
    buffered |=
        layout.strides[-1] != 0 && (layout.strides[-1] != 1 || !Run<T>::can_read(input.elements.dtype()));
  }
  const int64_t longest = buffered || width < kLongRow ? kBlock : count;
  if (width < kLongRow) width = count;

  constexpr int64_t kGrain = 64;  // Threads meet at whole vectors and cache lines.
  const int64_t grain_count = ceil_div(count, kGrain);
  parallel_for(choose_worker_count(grain_count, kGrain * output.cost()), grain_count,
               [&](int64_t begin, int64_t end, int /*worker*/) {
                 std::array<Reader<T>, kMaxOperands> readers;
                 alignas(kVectorBytes) T buffer[kBlock];
                 Runs<T> in;
                 const int64_t stop = std::min(end * kGrain, count);
                 int64_t row_end = round_up(begin * kGrain, width);
                 for (int64_t first = begin * kGrain, length = 0; first < stop; first += length) {
                   if (first == row_end) row_end += width;
                   length = std::min({longest, stop - first, row_end - first});
                   for (size_t j = 0; j < inputs.size(); ++j) in[j] = readers[j].read(inputs[j], first, length);
                   std::byte* const direct =
                       writable && length >= kLanes<T> ? output.address(first, length) : nullptr;
                   run_exactly(body, in, direct != nullptr ? Run<T>{direct, output.dtype()} : Run<T>{buffer},
                               std::max<int64_t>(length, kLanes<T>));
                   if (direct == nullptr) output.copy_in(first, length, buffer, dtype_of<T>());
                 }
               });
}

/// Whether a predicate's operands are all zeros and ones, so that it can run on bytes.
bool is_logic(MapKernel kernel, std::span<const Input> inputs) {
  return formula::kInfo[kernel.formula].kind == formula::Kind::predicate &&
         std::ranges::all_of(inputs, [](const Input& input) {
           if (input.generated == nullptr) return input.elements.dtype() == DType::boolean;
           const auto* number = std::get_if<Scalar>(input.generated);
           return number != nullptr && (number->as<double>() == 0 || number->as<double>() == 1);
         });
}

/// If all operands repeat many times along the same axes, as a lone number does, computes the part that is
/// distinct and copies it to all of `out`.
bool map_repeats_once(Backend& kernels, MapKernel kernel, std::span<const MapOperand> operands,
                      const Array& out) {
  constexpr int64_t kMinRepeats = 16;
  Shape distinct = Shape::filled(out.dim(), 1);
  for (const MapOperand& operand : operands) {
    const Array* const* array = std::get_if<const Array*>(&operand);
    for (int axis = -1; array != nullptr && axis >= -(*array)->dim(); --axis) {
      if ((*array)->strides()[axis] != 0) distinct[axis] = std::max(distinct[axis], (*array)->size(axis));
    }
  }
  if (distinct.product() > out.numel() / kMinRepeats) return false;

  std::array<Array, kMaxOperands> parts;
  std::array<MapOperand, kMaxOperands> list;
  for (size_t j = 0; j < operands.size(); ++j) {
    list[j] = operands[j];
    if (const Array* const* array = std::get_if<const Array*>(&operands[j])) {
      const Layout broadcast = (*array)->layout().expanded(out.shape());
      list[j] = &(parts[j] = (*array)->view({distinct, broadcast.strides, broadcast.offset}));
    }
  }
  const Array distinct_results = Array::workspace(distinct, out.dtype()).view(out.layout().packed(distinct));
  kernels.map(kernel, std::span(list).first(operands.size()), distinct_results);
  kernels.copy(distinct_results.expanded(out.shape()), out);
  return true;
}

}  // namespace

void CpuBackend::map(MapKernel kernel, std::span<const MapOperand> operands, const Array& out) {
  if (out.numel() == 0) return;
  const bool by_position = std::ranges::any_of(operands, [](const MapOperand& operand) {
    return std::holds_alternative<Generated>(operand) && !is_number(std::get_if<Generated>(&operand));
  });
  if (!by_position && out.numel() > kBlock && map_repeats_once(*this, kernel, operands, out)) return;
  const bool reorder = !by_position && !out.layout().is_contiguous();  // To walk the output in memory order.
  const auto walk = [&](const Array& array) {
    const Layout layout = array.shape() == out.shape() ? array.layout() : array.layout().expanded(out.shape());
    return array.view(reorder ? layout.permuted(out.layout().memory_order()) : layout);
  };
  std::array<Input, kMaxOperands> list;
  for (size_t j = 0; j < operands.size(); ++j) {
    list[j].generated = std::get_if<Generated>(&operands[j]);
    if (list[j].generated != nullptr) continue;
    const Array& array = *std::get<const Array*>(operands[j]);
    const bool needs_no_view = !reorder && array.shape() == out.shape();
    list[j].elements = needs_no_view ? Elements::by_rows(array) : Elements::by_rows(walk(array));
  }
  const std::span<const Input> inputs(list.data(), operands.size());
  const auto fill = [&](const Array& target) {
    if (is_logic(kernel, inputs)) return run<uint8_t>(kernel, inputs, Elements(target));
    with_compute_type(kernel.compute, [&]<class T>(T) { run<T>(kernel, inputs, Elements(target)); });
  };
  reorder ? fill(walk(out)) : fill_by_rows(out, fill);
}

}  // namespace cairn::cpu
