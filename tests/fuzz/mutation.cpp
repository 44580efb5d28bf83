#include "tests/fuzz/mutation.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <random>

#include "cairn/tensor/io/json.h"

namespace cairn::test {
namespace {

class Mutator {
 public:
  Mutator(const std::vector<std::string>& dictionary, uint32_t seed) : dictionary_(dictionary), random_(seed) {}

  size_t draw_index(size_t count) { return random_() % count; }

  void change_bytes(std::string& bytes) {
    const size_t at = draw_index(bytes.size() + 1), length = 1 + draw_index(draw_index(2) == 0 ? 4 : 64);
    const std::array<std::string, 5> choices{"", word(), std::string(1, static_cast<char>(draw_index(256))),
                                             std::string(length, "\0\xFF\x7F"[draw_index(3)]),
                                             bytes.substr(draw_index(bytes.size() + 1), length)};
    const std::string& replacement = choices[draw_index(choices.size())];
    bytes.replace(at, replacement.empty() ? length : draw_index(2) * replacement.size(), replacement);
  }

  /// Returns false if `text` is not JSON.
  bool change_json(std::string& text) {
    Json root;
    try {
      root = parse_json(text);
    } catch (const Error&) {
      return false;
    }
    Json value = new_value(root);
    Json& target = select_value(root);
    const size_t mutation_kind = draw_index(4);
    if (mutation_kind < 2 && target.is_object()) {
      target[word()] = std::move(value);
    } else if (mutation_kind < 2 && target.is_array()) {
      target.push_back(std::move(value));
    } else if (mutation_kind == 2 && target.is_structured() && !target.empty()) {
      target.erase(select_item(target));
    } else if (mutation_kind == 2 && target.is_number()) {
      target = target.get<double>() * (draw_index(2) == 0 ? 2 : 0.5);
    } else {
      target = std::move(value);
    }
    text = root.dump(-1, ' ', false, Json::error_handler_t::replace);
    return true;
  }

 private:
  const std::string& word() { return dictionary_[draw_index(dictionary_.size())]; }
  Json::iterator select_item(Json& parent) {
    return std::next(parent.begin(), static_cast<int64_t>(draw_index(parent.size())));
  }

  /// By a walk from the top, so that a long vocabulary does not draw all the changes.
  Json& select_value(Json& value) {
    return value.is_structured() && !value.empty() && draw_index(5) > 0 ? select_value(*select_item(value))
                                                                        : value;
  }

  Json new_value(Json& root) {
    static const Json edges =
        parse_json(R"([null, true, false, "", [], {}, 0, 1, 2, 3, -1, 0.5, 1e-320, 1e308, 65536,
      4000000, 1073741824, 2147483648, 4294967296, 9007199254740992, 4611686018427387903, 9223372036854775807,
      -9223372036854775808, 18446744073709551615])");
    switch (draw_index(8)) {
      case 0:
        return select_value(root);
      case 1:
        return Json::array({new_value(root)});
      case 2:
        return Json::object({{draw_index(2) == 0 ? "type" : word(), new_value(root)}});
      case 3:
        return word();
      default:
        return edges[draw_index(edges.size())];
    }
  }

  const std::vector<std::string>& dictionary_;
  std::mt19937 random_;
};

}  // namespace

std::string mutate_input(std::string input, const std::vector<std::string>& dictionary, uint32_t seed) {
  if (input.empty()) return {'\0'};
  Mutator mutator(dictionary, seed);
  std::string file = input.substr(1);
  input.resize(1);

  uint64_t length = UINT64_MAX;  // Of a safetensors header.
  if (file.size() > sizeof length) std::memcpy(&length, file.data(), sizeof length);
  const bool has_header = length < file.size();
  std::string text = has_header ? file.substr(sizeof length, length) : file;
  if (mutator.draw_index(5) == 0 || !mutator.change_json(text)) {
    mutator.change_bytes(file);
    return input + file;
  }
  if (!has_header) return input + text;
  file.replace(sizeof length, length, text);
  length = text.size();
  std::memcpy(file.data(), &length, sizeof length);
  return input + file;
}

}  // namespace cairn::test
