// Encoding is a pipeline of steps. Each receives a sequence of segments, and emits segments to the next one: a
// pre-tokenizer splits each segment into several, and the last step, BPE, encodes each as one word.
//
// A segment may arrive in any number of fragments. A step consumes only the prefix whose output no later text
// can change, and its `Stage` buffers the remainder. So the ids never depend on how the input is chunked.
#pragma once

#include <functional>
#include <span>

#include "cairn/extras/text/detail/bpe.h"
#include "cairn/extras/text/detail/regex.h"

namespace cairn::nn {

/// Consists of complete UTF-8 characters. It may be empty only if it ends a segment that is not.
struct Fragment {
  std::string_view text;
  bool is_start, is_end;  ///< Of its segment.
};

/// What the stages of one pipeline share.
struct PipelineState {
  std::vector<int64_t> ids;
  bool has_added_token = false;
  Bpe::Workspace bpe_workspace;
  Regex::Workspace regex_workspace;
};

class Stage;

/// Returns the number of bytes that it consumed. It must consume all of a fragment that ends a segment. Steps
/// are immutable, and keep their state in the `Stage`.
using Step = std::function<size_t(const Fragment& fragment, Stage& stage)>;

/// One step, with its state for one text.
class Stage {
 public:
  Stage(const Step& step, PipelineState& shared_state) : shared(shared_state), step_(step) {}

  void push(std::string_view text, bool is_end);
  /// Passes output to the next stage. Empty segments are dropped.
  void emit(std::string_view text, bool is_end) { next_->push(text, is_end); }
  /// Whether the current segment is the start of the text.
  bool is_first_segment() const { return !has_ended_segment_ && !shared.has_added_token; }

  PipelineState& shared;
  std::string output_buffer;
  /// For a regular expression: the buffered text continues a match whose start has been emitted.
  bool is_in_match = false;
  /// For added tokens, as offsets in the buffered text.
  struct Cursor {
    size_t scan = 0, emitted = 0, whitespace_end = 0;
  } cursor;

 private:
  friend class Pipeline;

  const Step& step_;
  Stage* next_ = nullptr;
  std::string pending_;
  size_t retry_size_ = 0;
  bool is_start_ = true, has_ended_segment_ = false;
};

class Pipeline {
 public:
  /// `steps` must outlive it, and the last one must not emit.
  explicit Pipeline(std::span<const Step> steps);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  void push(std::string_view text, bool is_end) { stages_.front().push(text, is_end); }
  std::vector<int64_t>& get_ids() { return state_.ids; }

 private:
  PipelineState state_;
  std::vector<Stage> stages_;
};

}  // namespace cairn::nn
