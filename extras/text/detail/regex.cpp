#include "cairn/extras/text/detail/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "cairn/tensor/error.h"

namespace cairn::nn {
namespace {

// For `full_match`, whose patterns come from files. A module's path takes some hundreds of steps.
constexpr uint32_t kMaxSteps = 1'000'000;
constexpr uint32_t kMaxHeapKiB = 16 << 10;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR as_bytes(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

Owned<pcre2_match_data> create_match_data() {
  return {pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
}

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

}  // namespace

struct Regex::Code {
  std::string pattern;
  Owned<pcre2_code> compiled{nullptr, pcre2_code_free};
  Owned<pcre2_match_context> limited{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  Owned<pcre2_match_context> unlimited{pcre2_match_context_create(nullptr), pcre2_match_context_free};

  /// Returns PCRE2's status, which is negative for a partial match or none.
  int match(std::string_view text, size_t start, uint32_t options, pcre2_match_data* result,
            pcre2_match_context* context) const {
    const int status =
        pcre2_match(compiled.get(), as_bytes(text), text.size(), start, options, result, context);
    if (status < PCRE2_ERROR_PARTIAL) fail("regular expression '{:.200}': {}", pattern, describe(status));
    return status;
  }
};

Regex::Regex(std::string_view pattern, bool optimize_partial) {
  const auto code = std::make_shared<Code>();
  code->pattern = pattern;
  int error = 0;
  size_t offset = 0;
  code->compiled.reset(
      pcre2_compile(as_bytes(pattern), pattern.size(), PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr));
  if (!code->compiled) fail("regular expression '{:.200}': {} at offset {}", pattern, describe(error), offset);
  // Where this fails, PCRE2 interprets.
  pcre2_jit_compile(code->compiled.get(), PCRE2_JIT_COMPLETE | (optimize_partial ? PCRE2_JIT_PARTIAL_HARD : 0));
  pcre2_set_match_limit(code->unlimited.get(), UINT32_MAX);
  pcre2_set_match_limit(code->limited.get(), kMaxSteps);
  pcre2_set_heap_limit(code->limited.get(), kMaxHeapKiB);
  code_ = code;
}

bool Regex::full_match(std::string_view text) const {
  return code_->match(text, 0, PCRE2_ANCHORED | PCRE2_ENDANCHORED, create_match_data().get(),
                      code_->limited.get()) >= 0;
}

std::optional<Regex::Match> Regex::find(std::string_view text, size_t start, bool allow_partial,
                                        Workspace& workspace) const {
  if (!workspace.match_data_) workspace.match_data_ = create_match_data();
  auto* const result = static_cast<pcre2_match_data*>(workspace.match_data_.get());
  // Checking the encoding at each match would take quadratic time.
  const uint32_t options = PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY | (allow_partial ? PCRE2_PARTIAL_HARD : 0);
  const int status = code_->match(text, start, options, result, code_->unlimited.get());
  if (status == PCRE2_ERROR_NOMATCH) return {};
  const size_t* span = pcre2_get_ovector_pointer(result);
  return Match{span[0], span[1], status == PCRE2_ERROR_PARTIAL};
}

}  // namespace cairn::nn
