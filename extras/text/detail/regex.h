#pragma once

#include <memory>
#include <optional>
#include <string_view>

namespace cairn::nn {

/// A Perl-style regular expression over UTF-8, compiled by PCRE2. Threads may share it.
class Regex {
 public:
  /// Memory that one thread reuses between calls of `find`.
  class Workspace {
    friend class Regex;
    std::shared_ptr<void> match_data_;
  };

  struct Match {
    size_t begin, end;
    bool is_partial;  ///< The attempt at `begin` reached the end of the text, so more text could change it.
  };

  /// Throws for invalid syntax. `optimize_partial` also compiles machine code for partial matching.
  explicit Regex(std::string_view pattern, bool optimize_partial = false);

  /// Whether all of `text` matches, as with Python's `re.fullmatch`. Throws after a million steps.
  bool full_match(std::string_view text) const;
  /// The first non-empty match from `start` on. `text` must be valid UTF-8, which is not checked. The work is
  /// not limited.
  std::optional<Match> find(std::string_view text, size_t start, bool allow_partial,
                            Workspace& workspace) const;

 private:
  struct Code;

  std::shared_ptr<const Code> code_;
};

}  // namespace cairn::nn
