#include "cairn/extras/text/dataset.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "cairn/autograd/ops/factories.h"
#include "cairn/autograd/ops/losses.h"
#include "cairn/extras/text/detail/data_checks.h"
#include "cairn/extras/text/detail/example_reader.h"

namespace cairn::nn {
namespace {

constexpr int64_t kTokenBytes = sizeof(int32_t);

/// floor((a * b + offset) / divisor), without overflow.
int64_t multiply_divide(int64_t a, int64_t b, int64_t offset, int64_t divisor) {
  return static_cast<int64_t>((static_cast<__int128_t>(a) * b + offset) / divisor);
}

}  // namespace

struct TextDataset::Row {
  int64_t begin = 0;   // The index of its first token.
  int64_t length = 0;  // In positions: it has one more token.
  int64_t target_count = 0;
};

struct TextDataset::Storage {
  explicit Storage(const TextDatasetOptions& options)
      : seq(options.seq), tokens(options.spill_directory), rows(options.spill_directory) {}

  int64_t get_token_count() const { return tokens.size() / kTokenBytes; }

  void add_text(const SpillBuffer& text, const Tokenizer& tokenizer, TextSummary& summary) {
    const auto append_ids = [&](const std::vector<int64_t>& ids) {
      const std::vector<int32_t> values(ids.begin(), ids.end());
      tokens.append(values.data(), std::ssize(values) * kTokenBytes);
      for (const int64_t id : ids) summary.largest_id = std::max(summary.largest_id, id);
    };
    ChunkedEncoder encoder(tokenizer, {.add_special_tokens = false});
    text.for_each_chunk([&](std::string_view chunk) { append_ids(encoder.push(chunk)); });
    append_ids(encoder.finish());
    summary.tokens = get_token_count();
    summary.examples = summary.tokens < 2 ? 0 : (summary.tokens - 2) / seq + 1;
  }

  void add_json_lines(const SpillBuffer& text, const Tokenizer& tokenizer, TextSummary& summary) {
    TextWindow window(text);
    ExampleReader reader(tokenizer);
    for (int64_t begin = 0, end = 0, line_number = 1; begin < text.size(); begin = end + 1, ++line_number) {
      end = window.find_line_end(begin);
      if (window.skip_whitespace(begin, end) == end) continue;
      add_example(in_context(fmt::format("line {}", line_number),
                             [&] { return reader.read(ExampleLine(window, begin, end, tokenizer, seq)); }),
                  summary);
    }
  }

  void add_example(const ExampleReader::Example& example, TextSummary& summary) {
    if (example.ids.size() < 2) return;
    Row row{.begin = get_token_count(), .length = std::min(std::ssize(example.ids) - 1, seq)};
    ++summary.examples;
    summary.tokens += std::ssize(example.ids) + example.removed_token_count;
    summary.truncated += example.target_ranges.back().end > row.length + 1 ? 1 : 0;

    std::vector<int32_t> values(row.length + 1);
    for (int64_t i = 0; i <= row.length; ++i) {
      values[i] = ~static_cast<int32_t>(example.ids[i]);
      summary.largest_id = std::max(summary.largest_id, example.ids[i]);
    }
    for (const EncodedChat::Turn& range : example.target_ranges) {
      for (int64_t i = std::max<int64_t>(range.begin, 1); i < std::min(range.end, row.length + 1); ++i) {
        values[i] = static_cast<int32_t>(example.ids[i]);
        ++row.target_count;
      }
    }
    if (row.target_count == 0) {
      ++summary.dropped;
      return;
    }
    tokens.append(values.data(), std::ssize(values) * kTokenBytes);
    rows.append(&row, sizeof(Row));
  }

  int64_t seq;
  SpillBuffer tokens;  // An int32_t for each: its id if it is a target, and otherwise the id's complement.
  SpillBuffer rows;    // A `Row` for each example of JSON Lines. Those of plain text are computed.
};

TextDataset::TextDataset(const std::filesystem::path& path, const Tokenizer& tokenizer,
                         const TextDatasetOptions& options) {
  check(options.seq > 0, "TextDataset: seq must be positive, not {}", options.seq);
  const SpillBuffer text = spill_text(path, options.spill_directory);
  check_data_file(path, text);
  summary_.json_lines = is_json_lines(path, text);
  summary_.fingerprint = fingerprint(text);

  const auto storage = std::make_shared<Storage>(options);
  in_context(path.string(), [&] {
    summary_.json_lines ? storage->add_json_lines(text, tokenizer, summary_)
                        : storage->add_text(text, tokenizer, summary_);
  });
  storage_ = storage;
  size_ = summary_.examples - summary_.dropped;
  check(size_ > 0 || summary_.dropped == 0,
        "{}: in all {} examples, the first target is past a seq of {} tokens", path.string(), summary_.dropped,
        options.seq);
  check(size_ > 0, "{}: it has no example of at least 2 tokens", path.string());
}

std::pair<TextDataset, TextDataset> TextDataset::split(double fraction) const {
  check(0 <= fraction && fraction < 1,
        "TextDataset: the held-out fraction must be at least 0 and below 1, not {}", fraction);
  // Without the margin, 0.07 of 100 would round up to 8.
  const auto requested_count =
      static_cast<int64_t>(std::ceil(fraction * static_cast<double>(size_) * (1 - 1e-12)));
  const int64_t held_out_count = std::min(requested_count, std::max<int64_t>(size_ - 1, 0));
  const auto make_subset = [&](bool is_held_out) {
    TextDataset subset = *this;
    subset.subsets_.insert(subset.subsets_.begin(), {size_, held_out_count, is_held_out});
    subset.size_ = is_held_out ? held_out_count : size_ - held_out_count;
    return subset;
  };
  return {make_subset(false), make_subset(true)};
}

TextDataset::Row TextDataset::get_row(int64_t index) const {
  check(0 <= index && index < size_, "TextDataset: there is no example {} among {}", index, size_);
  for (const auto& [total_count, held_out_count, is_held_out] : subsets_) {
    if (!summary_.json_lines) {
      index += is_held_out ? total_count - held_out_count : 0;
    } else {
      // Line i is held out if floor(i * held_out_count / total_count) increases at i + 1. These invert that
      // rule.
      index = is_held_out ? multiply_divide(index + 1, total_count, -1, held_out_count)
                          : multiply_divide(index, total_count, 0, total_count - held_out_count);
    }
  }
  Row row;
  if (summary_.json_lines) {
    storage_->rows.read_at(index * int64_t{sizeof(Row)}, &row, sizeof(Row));
  } else {
    row.begin = index * storage_->seq;
    row.length = row.target_count = std::min(storage_->get_token_count() - 1 - row.begin, storage_->seq);
  }
  return row;
}

int64_t TextDataset::target_count(const std::vector<int64_t>& indices) const {
  int64_t count = 0;
  for (const int64_t index : indices) count += get_row(index).target_count;
  return count;
}

int64_t TextDataset::token_count(const std::vector<int64_t>& indices) const {
  int64_t count = 0;
  for (const int64_t index : indices) count += get_row(index).length;
  return count;
}

std::vector<int64_t> TextDataset::find_longest(int64_t count) const {
  if (count <= 0) return {};
  std::set<std::pair<int64_t, int64_t>> longest;  // The negated length, and the index.
  for (int64_t index = 0; index < size_; ++index) {
    longest.emplace(-get_row(index).length, index);
    if (std::ssize(longest) > count) longest.erase(std::prev(longest.end()));
    if (std::ssize(longest) == count && -longest.rbegin()->first == storage_->seq) break;  // None is longer.
  }
  std::vector<int64_t> indices;
  indices.reserve(longest.size());
  for (const auto& entry : longest) indices.push_back(entry.second);
  return indices;
}

void TextDataset::append_row(const Row& row, std::vector<int64_t>& tokens,
                             std::vector<int64_t>& targets) const {
  std::vector<int32_t> values(row.length + 1);
  storage_->tokens.read_at(row.begin * kTokenBytes, values.data(), std::ssize(values) * kTokenBytes);
  for (int64_t i = 0; i < row.length; ++i) {
    tokens.push_back(values[i] < 0 ? ~values[i] : values[i]);
    targets.push_back(values[i + 1] < 0 ? CrossEntropyOptions{}.ignore_index : values[i + 1]);
  }
}

TextBatch TextDataset::collate(const std::vector<int64_t>& indices) const {
  const int64_t height = std::max<int64_t>(std::ssize(indices), 1);
  int64_t width = 1;
  for (const int64_t index : indices) width = std::max(width, get_row(index).length);
  std::vector<int64_t> tokens, targets;
  for (int64_t b = 0; b < height; ++b) {
    if (!indices.empty()) append_row(get_row(indices[b]), tokens, targets);
    tokens.resize((b + 1) * width);  // No target attends to padding, so its id is arbitrary.
    targets.resize(tokens.size(), CrossEntropyOptions{}.ignore_index);
  }
  return {tensor(tokens, Shape{height, width}), tensor(targets, Shape{height, width}), target_count(indices)};
}

PackedBatch TextDataset::pack(const std::vector<int64_t>& indices) const {
  if (indices.empty()) {
    const TextBatch padding = collate(indices);
    return {padding.tokens, padding.targets, {1}};
  }
  std::vector<int64_t> tokens, targets, lengths;
  for (const int64_t index : indices) {
    const Row row = get_row(index);
    append_row(row, tokens, targets);
    lengths.push_back(row.length);
  }
  const Shape shape{1, std::ssize(tokens)};
  return {tensor(tokens, shape), tensor(targets, shape), std::move(lengths)};
}

}  // namespace cairn::nn
