// libFuzzer's entry points. scripts/fuzz runs this in a directory for each target, and names it in $TARGET.
#include <algorithm>
#include <cstdlib>

#include "cairn/tensor/error.h"
#include "tests/fuzz/mutation.h"
#include "tests/fuzz/targets.h"

namespace {

namespace fs = std::filesystem;
using namespace cairn::test;

/// Also writes the seeds into "corpus", and the file "dictionary", before libFuzzer looks for them.
Sandbox open_sandbox() {
  const char* const name = std::getenv("TARGET");
  for (const Target& target : fuzz_targets()) {
    if (name == nullptr) fmt::print("{}\n", target.name);
    if (name == nullptr || target.name != name) continue;
    fs::remove_all("files");
    fs::create_directory("corpus");
    Sandbox sandbox(target, "files");
    for (const std::string& seed : sandbox.seeds())
      overwrite_file(fmt::format("corpus/seed-{}", int{seed[0]}), seed);
    std::string lines;
    for (const std::string& word : sandbox.dictionary()) {
      lines += '"';
      for (const char byte : word) lines += fmt::format("\\x{:02X}", static_cast<uint8_t>(byte));
      lines += "\"\n";
    }
    overwrite_file("dictionary", lines);
    return sandbox;
  }
  if (name != nullptr) fmt::print(stderr, "There is no target '{}'.\n", name);
  std::exit(name == nullptr ? 0 : 1);
}

const Sandbox& sandbox() {
  static const Sandbox instance = open_sandbox();
  return instance;
}

}  // namespace

extern "C" {

size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  sandbox();
  return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  sandbox().run({reinterpret_cast<const char*>(data), size});
  return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity, unsigned seed) {
  if (seed % 3 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::string input = mutate_input({data, data + size}, sandbox().dictionary(), seed);
  return std::copy_n(input.begin(), std::min(input.size(), capacity), data) - data;
}
}
