// The part of Jinja that chat templates use, with the settings that transformers gives it.
//
// It has text, {{ }}, if, for and set; and expressions on strings, integers, lists and dictionaries. Other
// syntax is rejected by the parser. Other filters, tests and functions are rejected when they are
// evaluated, since real templates have branches for tools, which Cairn never takes.
#pragma once

#include <functional>

#include "cairn/tensor/io/json.h"

namespace cairn::nn {

class Template {
 public:
  static constexpr int64_t kMaxBytes = int64_t{1} << 20;

  explicit Template(std::string source);

  /// The members of `variables` are what the template can see. Its time and memory are linear in their size,
  /// or it throws.
  std::string render(Json variables) const;

  struct State;

 private:
  std::function<void(State&)> run_;
};

}  // namespace cairn::nn
