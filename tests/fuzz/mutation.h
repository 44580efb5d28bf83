// Damage that keeps a file's syntax, and so reaches the checks behind the parser.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace cairn::test {

/// A `Sandbox` input with one change, chosen by `seed`. If the file is JSON or safetensors, that is mostly to a
/// value or key; otherwise it is to bytes. New strings come from `dictionary`.
std::string mutate_input(std::string input, const std::vector<std::string>& dictionary, uint32_t seed);

}  // namespace cairn::test
