// What the README and the docs name must exist: pages, headings, files, functions and flags. Their C++ code is
// compiled from the output of extract.awk, and run here.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <iterator>
#include <set>
#include <sstream>

#include "tests/programs/program.h"

namespace cairn::test {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;

fs::path get_root() { return fs::canonical(fixture("../..")); }

std::string read_text(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

Strings split(const std::string& text, char separator) {
  Strings parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

/// The runs of letters, digits, '_' and the characters in `extra_characters`.
Strings split_words(std::string text, std::string_view extra_characters) {
  for (char& c : text) {
    if (std::isalnum(static_cast<unsigned char>(c)) == 0 && c != '_' &&
        extra_characters.find(c) == extra_characters.npos)
      c = ' ';
  }
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

struct Page {
  struct Block {
    std::string language, text, line_before;
  };

  explicit Page(const fs::path& file) : path(file) {
    bool fenced = false;
    for (const std::string& line : split(read_text(file), '\n')) {
      const std::string trimmed = line.substr(std::min(line.find_first_not_of(' '), line.size()));
      if (trimmed.starts_with("```")) {
        if (!fenced) blocks.push_back({trimmed.substr(3), "", prose.empty() ? "" : prose.back()});
        fenced = !fenced;
      } else if (fenced) {
        blocks.back().text += trimmed.ends_with('\\') ? trimmed : trimmed + '\n';
      } else {
        prose.push_back(trimmed);
      }
    }
  }

  /// The text between backticks.
  Strings get_code_spans() const {
    std::string text;
    for (const std::string& line : prose) text += line + ' ';
    const Strings segments = split(text, '`');
    Strings found;
    for (size_t i = 1; i < segments.size(); i += 2) found.push_back(segments[i]);
    return found;
  }

  /// As GitHub makes them from the headings.
  std::set<std::string> get_anchors() const {
    std::set<std::string> found;
    std::map<std::string, int> seen;
    for (const std::string& line : prose) {
      if (!line.starts_with('#')) continue;
      std::string anchor;
      for (const unsigned char c : line.substr(line.find(' ') + 1)) {
        if (std::isalnum(c) != 0 || c == '_' || c == '-') anchor += static_cast<char>(std::tolower(c));
        if (c == ' ') anchor += '-';
      }
      const int earlier = seen[anchor]++;
      found.insert(earlier == 0 ? anchor : fmt::format("{}-{}", anchor, earlier));
    }
    return found;
  }

  /// Its upgrade steps name files and identifiers that no longer exist.
  bool is_changelog() const { return path.filename() == "CHANGELOG.md"; }

  fs::path path;
  Strings prose;  ///< The lines outside code blocks.
  std::vector<Block> blocks;
};

const std::set<std::string> kDirectories{".ci",  "apps",     "benchmarks", "cairn",   "cmake",
                                         "docs", "examples", "extras",     "scripts", "tests"};

class Docs : public testing::Test {
 protected:
  Docs() {
    for (const std::string& directory : kDirectories) {
      for (const fs::directory_entry& entry : fs::recursive_directory_iterator(get_root() / directory)) {
        files.push_back(entry.path());
        if (directory == "docs" && entry.path().extension() == ".md") pages.emplace_back(entry.path());
      }
    }
  }

  std::vector<Page> pages{Page(get_root() / "README.md"), Page(get_root() / "CHANGELOG.md"),
                          Page(get_root() / "CONTRIBUTING.md")};
  std::vector<fs::path> files;
};

TEST_F(Docs, LinksResolveAndTheReadmeListsEveryPage) {
  std::map<fs::path, std::set<std::string>> anchors;
  for (const Page& page : pages) anchors[page.path] = page.get_anchors();
  for (const Page& page : pages) {
    for (const std::string& line : page.prose) {
      for (size_t offset = line.find("]("); offset != line.npos; offset = line.find("](", offset + 1)) {
        const std::string link = line.substr(offset + 2, line.find(')', offset) - offset - 2);
        const bool is_code = std::count(line.begin(), line.begin() + static_cast<int>(offset), '`') % 2 == 1;
        if (is_code || link.starts_with("http")) continue;
        const Strings parts = split(link, '#');
        const fs::path target =
            parts.at(0).empty() ? page.path : (page.path.parent_path() / parts[0]).lexically_normal();
        EXPECT_TRUE(parts.size() == 1 ? fs::exists(target) : anchors[target].contains(parts[1]))
            << page.path << " links to " << link;
      }
    }
    if (page.path.parent_path() != get_root() / "docs") continue;
    const std::string link = "(docs/" + page.path.filename().string() + ")";
    EXPECT_NE(read_text(pages[0].path).find(link), link.npos) << "the README has no link " << link;
  }
}

TEST_F(Docs, NamedFilesExist) {
  for (const Page& page : pages) {
    if (page.is_changelog()) continue;
    Strings texts = page.get_code_spans();
    for (const Page::Block& block : page.blocks) texts.push_back(block.language == "sh" ? block.text : "");
    for (const std::string& text : texts) {
      for (const std::string& word : split_words(text, "./-*")) {
        // Programs include extras/ by its installed path.
        const fs::path path = word.starts_with("cairn/extras/") ? word.substr(word.find('/') + 1) : word;
        if (word.find('*') != word.npos) continue;
        if (word.find('/') != word.npos && kDirectories.contains(*path.begin())) {
          EXPECT_TRUE(fs::exists(get_root() / path)) << page.path << " names " << word;
        } else if (word == text && (path.extension() == ".h" || path.extension() == ".cpp")) {
          const auto has_name = [&](const fs::path& file) { return file.string().ends_with('/' + word); };
          EXPECT_TRUE(std::any_of(files.begin(), files.end(), has_name)) << page.path << " names " << word;
        }
      }
    }
  }
}

TEST_F(Docs, QualifiedNamesAreInTheSources) {
  std::set<std::string> known;
  for (const fs::path& file : files) {
    if (file.extension() != ".h" && file.extension() != ".cpp") continue;
    for (std::string& word : split_words(read_text(file), "")) known.insert(std::move(word));
  }
  known.insert("Cairn");  // CMake's namespace.
  for (const Page& page : pages) {
    if (page.is_changelog()) continue;
    for (const std::string& span : page.get_code_spans()) {
      for (const std::string& name : split_words(span, ":")) {
        if (name.find("::") == name.npos) continue;
        for (const std::string& part : split_words(name, ""))
          EXPECT_TRUE(known.contains(part)) << page.path << ": " << name;
      }
    }
  }
}

TEST_F(Docs, QuotesAreInTheirFiles) {
  const auto remove_spaces = [](std::string text) {
    std::erase(text, ' ');
    return text;
  };
  for (const Page& page : pages) {
    for (const Page::Block& block : page.blocks) {
      if (!block.line_before.starts_with("<!-- from: ")) continue;
      const std::string file = split(block.line_before, ' ').at(2);
      EXPECT_NE(remove_spaces(read_text(get_root() / file)).find(remove_spaces(block.text)), file.npos)
          << page.path << " quotes what is not in " << file << ":\n"
          << block.text;
    }
  }
}

TEST_F(Docs, FlagsAreInTheProgramsHelp) {
  const TempDir directory;
  std::map<std::string, std::set<std::string>> flags;  // Of each program that was built; under "", of all.
  for (const std::string command :
       {"cairn-gpt", "cairn-gan", "cairn-bench", "cairn-bench finetune", "cairn-kernels", "cairn-lora train",
        "cairn-lora eval", "cairn-lora generate", "cairn-lora merge", "cairn-lora tokenize"}) {
    const Strings parts = split(command, ' ');
    const char* bin = std::getenv("CAIRN_BIN");
    if (bin != nullptr && !fs::exists(fs::path(bin) / parts[0])) continue;
    const Outcome help =
        Program(parts[0], (parts.size() > 1 ? parts[1] : "") + " --help", directory.path()).finish();
    for (const std::string& word : split_words(help.output, "-")) {
      flags[command].insert(word);
      flags[""].insert(word);
    }
  }
  ASSERT_TRUE(flags["cairn-gpt"].contains("--budget"));

  const auto expect_flags = [&](const Page& page, const std::string& text, const std::set<std::string>* known) {
    std::string last;
    for (const std::string& word : split_words(text, "-")) {
      if (flags.contains(word)) known = &flags[word];
      if (const auto found = flags.find(fmt::format("{} {}", last, word)); found != flags.end())
        known = &found->second;
      last = word;
      if (known == nullptr || !word.starts_with("--") || word == "--") continue;
      EXPECT_TRUE(known->contains(word)) << page.path << " has " << word << " in: " << text;
    }
  };
  for (const Page& page : pages) {
    for (const Page::Block& block : page.blocks) {
      if (block.language != "sh") continue;
      for (std::string line : split(block.text, '\n')) {
        line = line.substr(0, std::min(line.find('#'), line.find(".py ")));  // A script has flags of its own.
        std::replace_if(
            line.begin(), line.end(), [](char c) { return c == '|' || c == '&'; }, ';');
        const bool is_variable = line.find("=\"--") != line.npos;
        for (const std::string& command : split(line, ';'))
          expect_flags(page, command, is_variable ? &flags[""] : nullptr);
      }
    }
    if (page.path.stem() == "programs" && !flags.contains("cairn-gan")) continue;
    for (const std::string& line : page.prose) {
      if (line.starts_with("| `--")) expect_flags(page, line.substr(0, line.find(" | ")), &flags[""]);
    }
  }
}

int example_count = 0;

TEST_F(Docs, EveryUnmarkedBlockIsRun) {
  int unmarked = 0;
  for (const Page& page : pages) {
    for (const Page::Block& block : page.blocks)
      unmarked += block.language == "cpp" && !block.line_before.ends_with("-->") ? 1 : 0;
  }
  EXPECT_EQ(example_count, unmarked);
}

/// Runs a block of the docs in an empty directory, with its output hidden.
class Example : public testing::Test {
 public:
  explicit Example(void (*run)()) : run_(run) { fs::current_path(directory_.path()); }
  ~Example() override {
    std::cout.rdbuf(original_buffer_);
    fs::current_path(original_directory_);
  }

 private:
  void TestBody() override { EXPECT_NO_THROW(run_()); }

  void (*run_)();
  fs::path original_directory_ = fs::current_path();
  TempDir directory_;
  std::ostringstream output_;
  std::streambuf* original_buffer_ = std::cout.rdbuf(output_.rdbuf());
};

}  // namespace

/// The code that extract.awk writes calls this before `main`.
bool add_example(const char* name, void (*run)()) {
  ++example_count;
  return testing::RegisterTest("DocsCode", name, nullptr, nullptr, __FILE__, __LINE__,
                               [run]() -> Example* { return new Example(run); }) != nullptr;
}

}  // namespace cairn::test
