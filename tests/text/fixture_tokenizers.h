#pragma once

#include <nlohmann/json.hpp>

#include "cairn/extras/text/tokenizer.h"
#include "cairn/tensor/file.h"
#include "cairn/tensor/io/json.h"
#include "tests/support/support.h"

namespace cairn::test {

using Ids = std::vector<int64_t>;

inline nn::Tokenizer load_fixture_tokenizer(const std::string& name) {
  return nn::Tokenizer(fixture("tokenizers") / name);
}

/// A tiny tokenizer, with JSON merge patches applied to its tokenizer.json and tokenizer_config.json.
inline nn::Tokenizer load_patched_tokenizer(const std::string& name, std::string_view file,
                                            std::string_view config = "{}") {
  const TempDir directory;
  const auto copy = [&](const char* part, std::string_view patch) {
    Json value = parse_json(read_file(fixture("tokenizers") / name / part, kMaxJsonBytes));
    value.merge_patch(parse_json(patch));
    write_file(directory / part, value.dump());
  };
  copy("tokenizer.json", file);
  copy("tokenizer_config.json", config);
  return nn::Tokenizer(directory.path());
}

}  // namespace cairn::test
