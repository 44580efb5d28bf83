// Text to token ids and back, with the ids that Hugging Face's tokenizers give.
//
//   const nn::Tokenizer tokenizer("path/to/model");
//   std::vector<int64_t> ids = tokenizer.encode("Hello");
//   std::string text = tokenizer.decode(ids);
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace cairn::nn {

class DirectoryTransaction;
class Pipeline;

/// The contents of a tokenizer's files, by file name.
using TokenizerFiles = std::map<std::string, std::string>;

struct EncodeOptions {
  /// Whether to put the tokenizer's own tokens, such as Llama's start token, around the text. Special tokens
  /// that are spelled out in the text get their ids either way.
  bool add_special_tokens = true;
};

struct DecodeOptions {
  bool skip_special_tokens = false;
};

/// A byte-level or byte-fallback BPE tokenizer. It never changes, copies are cheap, and threads may share it.
class Tokenizer {
 public:
  /// The steps are those of `directory`'s tokenizer.json. The files beside it add tokens and the chat template.
  /// Anything in them that is not implemented is rejected by name.
  explicit Tokenizer(const std::filesystem::path& directory);
  /// The tokenizer that an adapter was trained with: the adapter's files, completed from the model's.
  static Tokenizer load_for_adapter(const std::filesystem::path& model_directory,
                                    const std::filesystem::path& adapter_directory);
  /// The inverse of `get_files`.
  static Tokenizer from_files(TokenizerFiles files);

  /// Takes time linear in the length of `text`, which must be UTF-8.
  std::vector<int64_t> encode(std::string_view text, const EncodeOptions& options = {}) const;
  /// For a text that the model continues: adds the start token unless `text` begins with it, and adds no end
  /// token.
  std::vector<int64_t> encode_prompt(std::string_view text) const;
  /// Always valid UTF-8: bytes that form no character become U+FFFD. Ids without a token, such as those of an
  /// embedding's unused rows, give no text.
  std::string decode(std::span<const int64_t> ids, const DecodeOptions& options = {}) const;

  /// One more than the largest id.
  int64_t size() const;
  /// The id of an added token, or of one spelled as in the vocabulary.
  std::optional<int64_t> id_of(std::string_view token) const;
  /// The text of "bos_token", "eos_token", "unk_token" or "pad_token", if the tokenizer has it.
  std::optional<std::string> special_token(const std::string& name) const;
  std::optional<int64_t> eos_id() const;
  /// The Jinja source for `ChatFormat`; empty if there is none.
  const std::string& chat_template() const;

  /// What the tokenizer was built from, so that a save can store it.
  const TokenizerFiles& get_files() const;
  /// Covers the vocabulary, the steps, the special tokens and the chat template, but not the files' formatting.
  std::string compute_checksum() const;

 private:
  friend class ChunkedEncoder;
  friend class TextStream;
  struct Parts;

  /// Errors name the files as if they were in `directory`.
  Tokenizer(TokenizerFiles files, const std::filesystem::path& directory);

  std::shared_ptr<const Parts> parts_;
};

/// Whether `directory` has any file that a `Tokenizer` reads.
bool contains_tokenizer_files(const std::filesystem::path& directory);

/// Writes the files atomically, in a form that gives the same ids in transformers.
void save_tokenizer(const Tokenizer& tokenizer, const std::filesystem::path& directory);
/// The same as a part of `transaction`, whose collective it is. It replaces a tokenizer that was staged before.
void stage_tokenizer(const Tokenizer& tokenizer, DirectoryTransaction& transaction);

/// Encodes a text of any length in bounded memory. The results concatenate to that of `Tokenizer::encode`,
/// wherever the chunks end. It throws for more than 256 KiB without a safe token boundary, such as a run of
/// combining marks or of mixed spaces and newlines.
class ChunkedEncoder {
 public:
  explicit ChunkedEncoder(Tokenizer tokenizer, const EncodeOptions& options = {});
  ChunkedEncoder(const ChunkedEncoder&) = delete;
  ChunkedEncoder& operator=(const ChunkedEncoder&) = delete;
  ~ChunkedEncoder();

  /// Returns the ids that no later text can change. `chunk` may end inside a character.
  std::vector<int64_t> push(std::string_view chunk);
  /// Returns the remaining ids. Call it once, after the last chunk.
  std::vector<int64_t> finish();

 private:
  Tokenizer tokenizer_;
  EncodeOptions options_;
  std::unique_ptr<Pipeline> pipeline_;
  std::string pending_;  // An incomplete character.
  int64_t consumed_bytes_ = 0;
};

/// Decodes ids incrementally. The results are complete characters, and concatenate to that of `decode`.
class TextStream {
 public:
  /// Ids that continue a prompt keep their leading space if the prompt's ids are given as `context`.
  explicit TextStream(Tokenizer tokenizer, const DecodeOptions& options = {},
                      std::span<const int64_t> context = {});

  /// Returns the text that `id` completes, which may be empty.
  std::string push(int64_t id);
  /// Returns the pending text after the last id.
  std::string finish();

 private:
  std::string strip(std::string text);

  Tokenizer tokenizer_;
  DecodeOptions options_;
  std::string pending_;
  bool has_tokens_ = false;
  bool has_text_ = false;
};

}  // namespace cairn::nn
