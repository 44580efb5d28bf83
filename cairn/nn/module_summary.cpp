// A module as text.
#include <cxxabi.h>

#include <cstdlib>
#include <ostream>
#include <typeinfo>

#include "cairn/nn/module.h"

namespace cairn::nn {
namespace {

/// "a::List<a::b::Block>" becomes "List<Block>".
std::string without_qualifiers(std::string_view name) {
  std::string result;
  std::vector<size_t> starts{0};  // Where the current name began, at each depth of brackets.
  for (const char c : name) {
    if (c == ':') {
      result.resize(starts.back());
      continue;
    }
    result += c;
    if (c == '<' || c == '(') starts.push_back(result.size());
    if ((c == '>' || c == ')') && starts.size() > 1) starts.pop_back();
    if (result.ends_with(", ")) starts.back() = result.size();
  }
  return result;
}

}  // namespace

std::string Module::type_name() const {
  const char* mangled = typeid(*this).name();
  const std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr),
                                                    std::free);
  return without_qualifiers(name ? name.get() : mangled);
}

std::string Module::summary() const { return describe("\n"); }

std::string Module::describe(const std::string& line_start) const {
  int64_t total = 0, frozen = 0;
  for (const Parameter& parameter : parameters()) {
    total += parameter.numel();
    if (!parameter.requires_grad()) frozen += parameter.numel();
  }
  std::string text = type_name();
  if (const std::string shown = settings(); !shown.empty()) text += fmt::format("({})", shown);
  if (total > 0) text += fmt::format(", {} parameters", total);
  if (frozen > 0) text += fmt::format(", {} frozen", frozen);
  for (const auto& scope : call_scopes_) {
    if (!scope.first.starts_with('.')) text += fmt::format(" [{}]", scope.first);
  }

  const std::string indented = line_start + "  ";
  std::vector<std::string> texts;
  texts.reserve(children_.size());
  for (const auto& child : children_) texts.push_back(child.second->describe(indented));
  const auto is_numbered = [&](size_t i) { return children_[i].first == std::to_string(i); };
  for (size_t first = 0, end = 0; first < texts.size(); first = end) {
    do {
      ++end;
    } while (end < texts.size() && texts[end] == texts[first] && is_numbered(first) && is_numbered(end));
    const std::string name = end - first > 1 ? fmt::format("{}-{}", first, end - 1) : children_[first].first;
    text += fmt::format("{}{}: {}", indented, name, texts[first]);
  }
  return text;
}

std::ostream& operator<<(std::ostream& out, const Module& module) { return out << module.summary(); }

}  // namespace cairn::nn
