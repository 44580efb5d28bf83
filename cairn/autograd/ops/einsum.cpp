// Einstein summation, as a chain of views, sums and batched matrix products.
//
// Every axis has a label: its letter, or -n to -1 for the n axes under "...", which thus align from the right.
// Axes of size 1 are dropped at the start and put back at the end, and that is all that broadcasting takes.
#include <map>
#include <set>

#include "cairn/autograd/autocast.h"
#include "cairn/autograd/ops/elementwise.h"
#include "cairn/autograd/ops/matmul.h"

namespace cairn {
namespace {

using Labels = std::vector<int64_t>;

constexpr std::string_view kEllipsis = "...";

bool has(const Labels& labels, int64_t label) {
  return std::find(labels.begin(), labels.end(), label) != labels.end();
}

Labels joined(Labels first, const Labels& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Those of `labels` that are in `others` or, with `present` false, those that are not.
Labels among(Labels labels, const Labels& others, bool present = true) {
  std::erase_if(labels, [&](int64_t label) { return has(others, label) != present; });
  return labels;
}

std::string format_label(int64_t label) {
  return label < 0 ? std::string(kEllipsis) : std::string(1, static_cast<char>(label));
}

/// An equation, checked against its operands.
class Equation {
 public:
  Equation(std::string_view text, const Tensors& operands) : text_(text) {
    const size_t arrow = text.find("->");
    std::string_view remaining = text.substr(0, arrow);
    const auto count = static_cast<size_t>(std::count(remaining.begin(), remaining.end(), ',')) + 1;
    check(count == operands.size(), "einsum: '{}' takes {} operands, not {}", text, count, operands.size());
    for (const Tensor& operand : operands) {
      const std::string_view subscripts = remaining.substr(0, remaining.find(','));
      remaining.remove_prefix(std::min(subscripts.size() + 1, remaining.size()));
      add_input(subscripts, operand.shape());
    }
    output = arrow == std::string_view::npos ? implicit_output() : explicit_output(text.substr(arrow + 2));
  }

  Shape get_shape(const Labels& labels) const {
    Shape shape;
    for (const int64_t label : labels) shape.push_back(sizes_.at(label));
    return shape;
  }

  std::vector<Labels> inputs;
  Labels output;

 private:
  Labels parse(std::string_view subscripts, int64_t ellipsis_axes) const {
    Labels labels;
    const size_t ellipsis = subscripts.find(kEllipsis);
    for (size_t i = 0; i < subscripts.size(); ++i) {
      const char c = subscripts[i];
      if (i == ellipsis) {
        for (int64_t label = -ellipsis_axes; label < 0; ++label) labels.push_back(label);
        i += kEllipsis.size() - 1;
      } else if (c != ' ') {
        check(('a' <= c && c <= 'z') || ('A' <= c && c <= 'Z'),
              "einsum: '{}' in '{}' may hold only letters and one '...'", subscripts, text_);
        labels.push_back(c);
      }
    }
    return labels;
  }

  void add_input(std::string_view subscripts, const Shape& shape) {
    const int64_t unnamed = shape.size() - std::ssize(parse(subscripts, 0));
    const Labels& labels = inputs.emplace_back(parse(subscripts, unnamed));
    check(std::ssize(labels) == shape.size(), "einsum: '{}' in '{}' does not fit operand {} of shape {}",
          subscripts, text_, inputs.size() - 1, shape);
    ellipsis_axes_ = std::max(ellipsis_axes_, unnamed);
    for (int axis = 0; axis < shape.size(); ++axis) {
      const int64_t label = labels[axis];
      check(shape[std::find(labels.begin(), labels.end(), label) - labels.begin()] == shape[axis],
            "einsum: '{}' repeats in '{}', but its axes of shape {} differ in size", format_label(label),
            subscripts, shape);
      int64_t& size = sizes_.try_emplace(label, 1).first->second;
      check(size == 1 || shape[axis] == 1 || size == shape[axis],
            "einsum: '{}' in '{}' has size {}, but size {} in operand {} of shape {}", format_label(label),
            text_, size, shape[axis], inputs.size() - 1, shape);
      if (size == 1) size = shape[axis];
    }
  }

  Labels implicit_output() const {
    std::multiset<int64_t> uses;
    for (const Labels& labels : inputs) uses.insert(labels.begin(), labels.end());
    Labels labels;
    for (const auto& [label, size] : sizes_) {
      if (label < 0 || uses.count(label) == 1) labels.push_back(label);
    }
    return labels;
  }

  Labels explicit_output(std::string_view subscripts) const {
    Labels labels = parse(subscripts, ellipsis_axes_);
    for (const int64_t label : labels) {
      check(sizes_.contains(label), "einsum: the output's '{}' is in no operand of '{}'", format_label(label),
            text_);
      check(std::count(labels.begin(), labels.end(), label) == 1, "einsum: '{}' repeats in the output of '{}'",
            format_label(label), text_);
    }
    return labels;
  }

  std::string_view text_;
  std::map<int64_t, int64_t> sizes_;
  int64_t ellipsis_axes_ = 0;
};

/// A tensor whose axes have distinct labels, and none has size 1.
struct Term {
  Tensor value;
  Labels labels;

  Dims get_axes(const Labels& requested) const {
    Dims axes;
    for (const int64_t label : requested) {
      axes.push_back(std::find(labels.begin(), labels.end(), label) - labels.begin());
    }
    return axes;
  }
  Tensor arranged(const Labels& order) const { return value.permute(get_axes(order)); }

  Term summed_to(const Labels& retained) const {
    const Labels summed = among(labels, retained, false);
    return summed.empty() ? *this : Term{value.sum(get_axes(summed)), among(labels, retained)};
  }
};

Term make_term(Tensor value, Labels labels) {
  for (int j = value.dim() - 1; j >= 0; --j) {
    const auto i = static_cast<int>(std::find(labels.begin(), labels.end(), labels[j]) - labels.begin());
    const int64_t size = value.size(j);
    if (size == 1) {
      value = value.squeeze(j);
    } else if (i < j) {  // With axis j beside axis i, their diagonal is a stepped slice.
      Dims order;
      for (int axis = 0; axis < value.dim(); ++axis) order.push_back(axis);
      value =
          value.permute(order.erased(j).inserted(i, j)).flatten(i, i + 1).slice(i, 0, Tensor::kEnd, size + 1);
    } else {
      continue;
    }
    labels.erase(labels.begin() + j);
  }
  return {std::move(value), std::move(labels)};
}

/// The product of two terms, summed over every label that is not in `retained`.
Term contract(const Equation& equation, Term a, Term b, const Labels& retained) {
  a = a.summed_to(joined(retained, b.labels));
  b = b.summed_to(joined(retained, a.labels));
  const Labels shared = among(a.labels, b.labels);
  const Labels batch = among(shared, retained), inner = among(shared, retained, false);
  const Labels rows = among(a.labels, shared, false), columns = among(b.labels, shared, false);

  const auto matrices = [&](const Term& term, const Labels& first, const Labels& second) {
    Shape shape{equation.get_shape(first).product(), equation.get_shape(second).product()};
    if (!batch.empty()) shape = shape.inserted(0, equation.get_shape(batch).product());
    return term.arranged(joined(joined(batch, first), second)).reshape(shape);
  };
  const Tensor left = matrices(a, rows, inner), right = matrices(b, inner, columns);
  const Labels labels = joined(joined(batch, rows), columns);
  const Tensor product = inner.empty()               ? left * right
                         : is_floating(left.dtype()) ? matmul(left, right)
                                                     : (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2);
  return {product.reshape(equation.get_shape(labels)), labels};
}

}  // namespace

Tensor einsum(std::string_view equation, const Tensors& operands) {
  const Equation parsed(equation, operands);
  const auto dtype_for = [&](const Tensor& x) {
    if (!is_floating(x.dtype())) return DType::i64;
    return operands.size() > 1 ? autocast_dtype(x) : x.dtype();
  };
  const auto term = [&](size_t i) {
    const Tensor& x = operands[i];
    check(dtype_for(x) == dtype_for(operands[0]), "einsum: dtypes differ: {} and {}", operands[0].dtype(),
          x.dtype());
    return make_term(is_floating(x.dtype()) ? x : x.to(DType::i64), parsed.inputs[i]);
  };

  Term result = term(0);
  for (size_t i = 1; i < operands.size(); ++i) {
    Labels retained = parsed.output;
    for (size_t later = i + 1; later < operands.size(); ++later)
      retained = joined(retained, parsed.inputs[later]);
    result = contract(parsed, std::move(result), term(i), retained);
  }
  result = result.summed_to(parsed.output);
  return result.arranged(among(parsed.output, result.labels))
      .reshape(parsed.get_shape(parsed.output))
      .to(dtype_for(operands[0]));
}

}  // namespace cairn
