// cairn-lora: adapts a Hugging Face model to your own text. Start reading at train.cpp.
#include <map>

#include "apps/lora/commands.h"
#include "cairn/version.h"

namespace cairn::apps {

int run_command(int argc, const char* const* argv) {
  static const std::map<std::string_view, int (*)(int, const char* const*)> commands{
      {"train", train}, {"eval", eval}, {"generate", generate}, {"merge", merge}, {"tokenize", tokenize}};
  const std::string_view name = argv[0];
  if (commands.contains(name)) return commands.at(name)(argc, argv);
  if (name == "--version") {
    print_line("Cairn {}", kVersion);
    return 0;
  }
  check(name == "--help" || name == "-h",
        "'{}' is not train, eval, generate, merge or tokenize; see cairn-lora --help", name);
  print_text(R"(Adapts a Hugging Face model to your own text with LoRA.

  cairn-lora train    --model M --data FILE --out DIR
  cairn-lora eval     --model M [--adapter DIR] --data FILE [--seq T]
  cairn-lora generate --model M [--adapter DIR] --prompt TEXT [--chat]
  cairn-lora merge    --model M --adapter DIR --out DIR
  cairn-lora tokenize --model M --data FILE

M is a directory, or the name of a model that `hf download` has fetched. Each command has its own --help.
With no arguments, a short demonstration runs that needs no download. --version prints the version.
)");
  return 0;
}

}  // namespace cairn::apps

int main(int argc, char** argv) {
  using namespace cairn::apps;
  return run_main("cairn-lora", [&] { return argc > 1 ? run_command(argc - 1, argv + 1) : run_demo(); });
}
