#include "cairn/extras/train/json_file.h"

#include <nlohmann/json.hpp>

#include "cairn/tensor/file.h"

namespace cairn {

Json read_json_object(const std::filesystem::path& path, const KeyObserver& on_key) {
  const std::string text = read_file(path, kMaxJsonBytes);
  return in_context(path.string(), [&] {
    Json object = parse_json(text, on_key);
    check(object.is_object(), "it must contain a JSON object");
    return object;
  });
}

void write_json(const std::filesystem::path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

template <class T>
std::vector<T> json_list(const Json& object, std::string_view key) {
  std::vector<T> items;
  const Json* const member = json_present(object, key);
  if (member == nullptr) return items;
  check(!member->is_object(), "'{}' must be a list, not object", key);
  for (const Json& item : *member) items.push_back(json_as<T>(item, key));  // A scalar is a range of one.
  return items;
}

template std::vector<int64_t> json_list(const Json&, std::string_view);
template std::vector<std::string> json_list(const Json&, std::string_view);

void json_require_one_of(const Json& object, std::string_view key, const std::vector<Json>& allowed) {
  const Json* const value = json_present(object, key);
  if (value == nullptr || std::count(allowed.begin(), allowed.end(), *value) > 0) return;
  fail("{} = {:.100} is not implemented", key, value->dump());
}

}  // namespace cairn
