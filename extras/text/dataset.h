// A file of text or conversations, as examples for training a language model.
//
//   const auto [training, held_out] = nn::TextDataset("chats.jsonl", tokenizer, {.seq = 512}).split(0.05);
//   for (auto [tokens, targets, count] : nn::Loader(training, {.batch_size = 8})) model.loss(tokens, targets);
#pragma once

#include "cairn/autograd/tensor.h"
#include "cairn/extras/text/spill_buffer.h"
#include "cairn/extras/text/tokenizer.h"

namespace cairn::nn {

struct TextDatasetOptions {
  int64_t seq = 512;  ///< The maximum number of positions in a row of a batch.
  /// For the unnamed files of a large data set. The default is that of `SpillBuffer`.
  std::filesystem::path spill_directory{};
};

/// Rows padded on the right to the longest. A causal model needs no mask for them.
struct TextBatch {
  Tensor tokens;             ///< i64 [B, T], on the CPU.
  Tensor targets;            ///< i64 [B, T]: the token after each, or -100 where there is no loss.
  int64_t target_count = 0;  ///< The targets that are not -100.
};

/// Examples joined into one row, with no padding.
struct PackedBatch {
  Tensor tokens, targets;                 ///< i64 [1, T], on the CPU, as in `TextBatch`.
  std::vector<int64_t> document_lengths;  ///< For `ForwardOptions`.
};

/// Statistics of the entire file.
struct TextSummary {
  bool json_lines = false;
  int64_t examples = 0;     ///< Lines of JSON, or rows of plain text.
  int64_t tokens = 0;       ///< Before truncation.
  int64_t truncated = 0;    ///< Examples that lost targets to `seq`.
  int64_t dropped = 0;      ///< Those of them that lost every target, and are left out.
  int64_t largest_id = 0;   ///< The model's vocabulary must be larger.
  std::string fingerprint;  ///< Of the text.
};

/// Plain text is cut into rows, with no tokens added, so that each token but the first is a target once. In
/// JSON Lines, each line is an example: `text`, or `prompt` and `completion`, or `messages`. The targets are
/// the text, the completion or the assistant's turns, each with its end token. The tokens and the index
/// of a large data set are on disk, so memory does not grow with the file. Copies share them.
class TextDataset {
 public:
  /// Reads and tokenizes the entire file. An error gives the line number. Other
  /// structured formats, such as CSV, and keys that would change an example's meaning are errors.
  TextDataset(const std::filesystem::path& path, const Tokenizer& tokenizer,
              const TextDatasetOptions& options = {});

  const TextSummary& summary() const { return summary_; }
  int64_t size() const { return size_; }

  /// The examples to train on, and those held out: `fraction` of them, rounded up, but never all. They are the
  /// end of a plain text, and evenly spaced lines of JSON. No seed affects the choice.
  std::pair<TextDataset, TextDataset> split(double fraction) const;

  /// For `Loader`, an example is just its index.
  int64_t operator[](int64_t index) const { return index; }
  /// No examples give one row without targets, so that a rank with none still participates in a step.
  TextBatch collate(const std::vector<int64_t>& indices) const;
  /// The same examples in one row, so that a model does no work on padding.
  PackedBatch pack(const std::vector<int64_t>& indices) const;
  /// The `target_count` of their batch. With it, each rank can count a global batch without communication.
  int64_t target_count(const std::vector<int64_t>& indices) const;
  /// The number of positions in `pack(indices)`, if `indices` is not empty.
  int64_t token_count(const std::vector<int64_t>& indices) const;
  /// The indices of the `count` longest examples, or of all if there are fewer. The longest is first.
  std::vector<int64_t> find_longest(int64_t count) const;

 private:
  struct Storage;
  struct Row;
  /// One side of a `split` of `total_count` examples.
  struct Subset {
    int64_t total_count, held_out_count;
    bool is_held_out;
  };

  Row get_row(int64_t index) const;
  /// Appends the row's tokens and targets.
  void append_row(const Row& row, std::vector<int64_t>& tokens, std::vector<int64_t>& targets) const;

  std::shared_ptr<const Storage> storage_;
  std::vector<Subset> subsets_;  // The latest split is first.
  int64_t size_ = 0;
  TextSummary summary_;
};

}  // namespace cairn::nn
