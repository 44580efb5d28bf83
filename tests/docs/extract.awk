# Extracts the C++ code of Markdown pages into programs.cpp and fragments.cpp in the current directory. Each block gets a
# namespace of its own, and the compiler's errors name the page and its line.
#
# A block with `int main()`, or one that stands by itself, is also run. A comment before a block changes that:
#
#   <!-- compile in: void f(Tensor x) { ... } -->    Only compiles it, substituted for the dots.
#   <!-- from: cairn/tensor/detail/formulas.h -->    It quotes that file, as pages_test.cpp checks.
#   <!-- compile column 2 in: void f() { ... } -->   For the rest of the page, each code span in the second
#                                                    column of a table is compiled as a statement.

function line_directive(line) { return "#line " line " \"" FILENAME "\"\n" }

function wrapped(name, wrapper, code,    dots) {
  dots = index(wrapper, "...")
  return "namespace " name " {\n" substr(wrapper, 1, dots - 1) "\n" code substr(wrapper, dots + 3) "\n}\n"
}

function registered(name) {
  return "const bool " name "_is_run = cairn::test::add_example(\"" name "\", " name "::run);\n"
}

function finish_block(    name) {
  name = page "_" start
  if (note ~ /^from:/) return
  if (sub(/int main\(\)/, "void run()", code)) {
    programs = programs includes wrapped(name, "...", code) (note ~ /^compile in:/ ? "" : registered(name))
  } else if (sub(/^compile in:/, "", note)) {
    fragments = fragments includes wrapped(name, note, code)
  } else {
    fragments = fragments includes wrapped(name, "void run() { ... }", code) registered(name)
  }
}

FNR == 1 {
  page = FILENAME
  gsub(/^.*\/|\.md$/, "", page)
  gsub(/[^A-Za-z0-9]/, "_", page)
  row_wrapper = ""
}

start && /^ *```/ { finish_block(); start = 0; note = ""; next }
start && /^#include/ { includes = includes $0 "\n"; code = code "\n"; next }
start { code = code $0 "\n"; next }
/^ *```(cpp|c\+\+)/ { start = FNR; includes = ""; code = line_directive(FNR + 1); next }

/^ *<!--/ { in_note = 1; note = "" }
in_note {
  note = note " " $0
  if (sub(/ *--> *$/, "", note)) {
    in_note = 0
    sub(/^ *<!-- */, "", note)
    if (sub(/^compile column 2 in:/, "", note)) row_wrapper = note
  }
  next
}
{ note = "" }

row_wrapper != "" && /^\|/ {
  split($0, cells, "|")
  count = split(cells[3], spans, "`")
  code = ""
  for (i = 2; i < count; i += 2) code = code line_directive(FNR) "{ " spans[i] "; }\n"
  if (code == "") next
  # A cell is an expression, so it may discard its result. A block may not.
  fragments = fragments "#pragma GCC diagnostic push\n#pragma GCC diagnostic ignored \"-Wunused-result\"\n"
  fragments = fragments wrapped(page "_" FNR, row_wrapper, code) "#pragma GCC diagnostic pop\n"
}

END {
  declaration = "namespace cairn::test { bool add_example(const char* name, void (*run)()); }\n"
  # A program must bring its own includes.
  printf "%s%s", declaration, programs > "programs.cpp"
  prelude = "#include <cmath>\n#include <iostream>\n#include <thread>\n#include <cairn/cairn.h>\nusing namespace cairn;\n"
  printf "%s%s%s", prelude, declaration, fragments > "fragments.cpp"
}
