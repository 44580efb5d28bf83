#include "cairn/extras/text/tokenizer.h"

#include <algorithm>
#include <set>

#include "cairn/extras/text/detail/bpe.h"
#include "cairn/extras/text/detail/json_scan.h"
#include "cairn/extras/text/detail/steps.h"
#include "cairn/extras/text/detail/tokenizer_files.h"
#include "cairn/extras/text/detail/unicode.h"
#include "cairn/tensor/io/hash.h"

namespace cairn::nn {
namespace {

constexpr double kMaxGrowth = 256;                  // Llama 2's steps have a growth factor of 12.
constexpr size_t kMaxAddedTokenBytes = 1024;        // A search may read this far from every byte of a text.
constexpr size_t kMaxAddedBytes = size_t{8} << 20;  // Each may become a node of a trie.
constexpr size_t kMaxPostProcessorTokens = 1024;

[[noreturn]] void fail_invalid_utf8(int64_t offset, char byte) {
  fail("encode: the text is not UTF-8: byte {} is 0x{:02X}", offset + 1, static_cast<uint8_t>(byte));
}

}  // namespace

struct Tokenizer::Parts {
  Parts(const TokenizerDescription& description, TokenizerFiles source_files);
  void read_added_tokens(const Json& tokens);
  void read_post_processor(const Json& step);
  std::string normalize(std::string_view text) const;
  /// Empty for an id that has none.
  std::string_view token(int64_t id) const;

  TokenizerFiles files;
  Bpe bpe;
  Decoder decoder;
  std::vector<Step> normalizers;
  std::vector<Step> steps;  // The entire pipeline. It refers to other members.
  AddedTokens verbatim, normalized;
  std::map<std::string, int64_t, std::less<>> added_ids;
  std::map<int64_t, std::string> added_texts;
  std::set<int64_t> special_ids;
  std::vector<int64_t> prefix, suffix;
  std::map<std::string, std::string> named_tokens;
  std::string chat_template;
  int64_t size = 0;
};

Tokenizer::Parts::Parts(const TokenizerDescription& description, TokenizerFiles source_files)
    : files(std::move(source_files)),
      bpe(description.pipeline.at("model"), description.vocabulary_json, description.merges_json),
      decoder(description.pipeline),
      named_tokens(description.named_tokens),
      chat_template(description.chat_template),
      size(std::ssize(bpe.tokens())) {
  const Json& file = description.pipeline;
  double growth = 1;
  std::vector<Step> pre_tokenizers;
  for (const Json* step : list_steps(file, "normalizer", "normalizers")) {
    add_normalizer(*step, normalizers);
    growth *= get_max_growth(*step);
  }
  for (const Json* step : list_steps(file, "pre_tokenizer", "pretokenizers")) {
    add_pre_tokenizer(*step, pre_tokenizers);
    growth *= get_max_growth(*step);
  }
  check(growth <= kMaxGrowth, "its normalizers and pre-tokenizers could make a text more than {} times longer",
        kMaxGrowth);
  read_added_tokens(file.at("added_tokens"));
  for (const Json* step : list_steps(file, "post_processor", "processors")) read_post_processor(*step);

  if (!verbatim.empty()) steps.emplace_back(std::bind_front(&AddedTokens::split, &verbatim));
  steps.insert(steps.end(), normalizers.begin(), normalizers.end());
  if (!normalized.empty()) steps.emplace_back(std::bind_front(&AddedTokens::split, &normalized));
  steps.insert(steps.end(), pre_tokenizers.begin(), pre_tokenizers.end());
  steps.emplace_back([this](const Fragment& fragment, Stage& stage) {
    return bpe.encode(fragment.text, fragment.is_start, fragment.is_end, stage.shared.bpe_workspace,
                      stage.shared.ids);
  });
}

void Tokenizer::Parts::read_added_tokens(const Json& tokens) {
  // Hugging Face's library ignores the ids in the file: it numbers new tokens from the vocabulary's size.
  int64_t next_id = bpe.count();
  std::map<int64_t, const Json*> by_id;
  for (const Json& token : tokens) {
    const auto text = json_get<std::string>(token, "content");
    if (text.empty()) continue;
    const int64_t known = bpe.find_id(text);
    const int64_t id = added_ids.try_emplace(text, known >= 0 ? known : next_id).first->second;
    next_id = std::max(next_id, id + 1);
    by_id[id] = &token;
    if (json_find<bool>(token, "special").value_or(false)) special_ids.insert(id);
  }
  size = std::max(size, next_id);

  size_t bytes = 0;
  for (const auto& [id, token] : by_id) {
    std::string& text = added_texts[id] = json_get<std::string>(*token, "content");
    if (text.size() <= kMaxAddedTokenBytes && is_normalized_token(*token)) text = normalize(text);
    check(text.size() <= kMaxAddedTokenBytes, "the added token '{:.50}' is longer than {} bytes", text,
          kMaxAddedTokenBytes);
    bytes += text.size();
    check(bytes <= kMaxAddedBytes, "the added tokens have more than {} bytes in all", kMaxAddedBytes);
  }
  for (const auto& [id, token] : by_id) {
    (is_normalized_token(*token) ? normalized : verbatim)
        .add(added_texts[id], {.id = id,
                               .single_word = json_find<bool>(*token, "single_word").value_or(false),
                               .lstrip = json_find<bool>(*token, "lstrip").value_or(false),
                               .rstrip = json_find<bool>(*token, "rstrip").value_or(false)});
  }
}

void Tokenizer::Parts::read_post_processor(const Json& step) {
  const auto type = json_get<std::string>(step, "type");
  if (type == "ByteLevel") return;  // It changes only offsets.
  check(type == "TemplateProcessing", "the post-processor {} is not implemented", type);
  std::vector<int64_t> before;
  int texts = 0;
  for (const Json& item : json_array(step, "single")) {
    if (item.contains("Sequence")) {
      ++texts;
      continue;
    }
    const auto name = json_get<std::string>(json_object(item, "SpecialToken"), "id");
    for (const Json& value : json_array(json_object(json_object(step, "special_tokens"), name), "ids")) {
      const auto id = json_as<int64_t>(value, "ids");
      check(0 <= id && id < size, "the post-processor's id {} is not among the {} tokens", id, size);
      (texts == 0 ? before : suffix).push_back(id);
      check(before.size() + prefix.size() + suffix.size() <= kMaxPostProcessorTokens,
            "the post-processor adds more than {} tokens", kMaxPostProcessorTokens);
    }
  }
  check(texts == 1, "a TemplateProcessing that has the text {} times is not implemented", texts);
  prefix.insert(prefix.begin(), before.begin(), before.end());
}

std::string Tokenizer::Parts::normalize(std::string_view text) const {
  std::string result;
  std::vector<Step> normalizing_steps = normalizers;
  normalizing_steps.emplace_back([&](const Fragment& fragment, Stage& /*stage*/) {
    result += fragment.text;
    return fragment.text.size();
  });
  Pipeline(normalizing_steps).push(text, true);
  return result;
}

std::string_view Tokenizer::Parts::token(int64_t id) const {
  if (const auto added = added_texts.find(id); added != added_texts.end()) return added->second;
  return id < std::ssize(bpe.tokens()) ? bpe.tokens()[id] : std::string_view();
}

Tokenizer::Tokenizer(TokenizerFiles files, const std::filesystem::path& directory) {
  const TokenizerDescription description(files, directory);
  parts_ = in_context((directory / kTokenizerFile).string(),
                      [&] { return std::make_shared<const Parts>(description, std::move(files)); });
}

Tokenizer::Tokenizer(const std::filesystem::path& directory)
    : Tokenizer(read_tokenizer_files(directory), directory) {}

Tokenizer Tokenizer::from_files(TokenizerFiles files) { return {std::move(files), {}}; }

Tokenizer Tokenizer::load_for_adapter(const std::filesystem::path& model_directory,
                                      const std::filesystem::path& adapter_directory) {
  TokenizerFiles adapter_files = read_tokenizer_files(adapter_directory);
  if (adapter_files.empty()) return Tokenizer(model_directory);
  TokenizerFiles model_files = read_tokenizer_files(model_directory);
  return in_context(
      fmt::format("the tokenizer of {} and {}", adapter_directory.string(), model_directory.string()),
      [&] { return from_files(overlay_tokenizer_files(std::move(model_files), std::move(adapter_files))); });
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  if (const size_t offset = unicode::find_invalid(text); offset != std::string_view::npos)
    fail_invalid_utf8(static_cast<int64_t>(offset), text[offset]);
  Pipeline pipeline(parts_->steps);
  std::vector<int64_t>& ids = pipeline.get_ids();
  if (options.add_special_tokens) ids = parts_->prefix;
  pipeline.push(text, true);
  if (options.add_special_tokens) ids.insert(ids.end(), parts_->suffix.begin(), parts_->suffix.end());
  return std::move(ids);
}

std::vector<int64_t> Tokenizer::encode_prompt(std::string_view text) const {
  std::vector<int64_t> ids = encode(text, {.add_special_tokens = false});
  const std::vector<int64_t>& prefix = parts_->prefix;
  if (std::ranges::mismatch(prefix, ids).in1 != prefix.end())
    ids.insert(ids.begin(), prefix.begin(), prefix.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const int64_t> ids, const DecodeOptions& options) const {
  TextStream stream(*this, options);
  std::string text;
  for (const int64_t id : ids) text += stream.push(id);
  return text + stream.finish();
}

int64_t Tokenizer::size() const { return parts_->size; }

std::optional<int64_t> Tokenizer::id_of(std::string_view token) const {
  if (const auto added = parts_->added_ids.find(token); added != parts_->added_ids.end()) return added->second;
  const int64_t id = parts_->bpe.find_id(token);
  return id < 0 ? std::nullopt : std::optional(id);
}

std::optional<std::string> Tokenizer::special_token(const std::string& name) const {
  const auto found = parts_->named_tokens.find(name);
  return found == parts_->named_tokens.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int64_t> Tokenizer::eos_id() const {
  const auto token = special_token("eos_token");
  return token ? id_of(*token) : std::nullopt;
}

const std::string& Tokenizer::chat_template() const { return parts_->chat_template; }

const TokenizerFiles& Tokenizer::get_files() const { return parts_->files; }

std::string Tokenizer::compute_checksum() const {
  const TokenizerDescription description(parts_->files);
  std::string text;
  const auto append_merges = [&] {
    text += '[';
    for_each_json_batch(description.merges_json, [&](const Json& batch) {
      const std::string items = batch.dump();
      text.append(text.back() == '[' ? "" : ",").append(items, 1, items.size() - 2);
    });
    text += ']';
  };
  description.dump_pipeline(
      text, [&] { parts_->bpe.dump_vocabulary(text); }, append_merges);
  return format_hash(
      hash_bytes(text.append(Json(description.named_tokens).dump() + description.chat_template)));
}

ChunkedEncoder::ChunkedEncoder(Tokenizer tokenizer, const EncodeOptions& options)
    : tokenizer_(std::move(tokenizer)),
      options_(options),
      pipeline_(std::make_unique<Pipeline>(tokenizer_.parts_->steps)) {
  if (options.add_special_tokens) pipeline_->get_ids() = tokenizer_.parts_->prefix;
}

ChunkedEncoder::~ChunkedEncoder() = default;

std::vector<int64_t> ChunkedEncoder::push(std::string_view chunk) {
  constexpr size_t kMaxFragmentBytes = 64 << 10;  // It bounds the stages' buffers.
  for (size_t offset = 0; offset < chunk.size(); offset += kMaxFragmentBytes) {
    const std::string_view text = pending_ += chunk.substr(offset, kMaxFragmentBytes);
    const size_t valid_bytes = std::min(unicode::find_invalid(text), text.size());
    consumed_bytes_ += static_cast<int64_t>(valid_bytes);
    const std::string_view remainder = text.substr(valid_bytes);
    if (!remainder.empty() && unicode::decode_first(remainder).bytes < remainder.size())
      fail_invalid_utf8(consumed_bytes_, remainder[0]);
    pipeline_->push(text.substr(0, valid_bytes), false);
    pending_.erase(0, valid_bytes);
  }
  return std::exchange(pipeline_->get_ids(), {});
}

std::vector<int64_t> ChunkedEncoder::finish() {
  if (!pending_.empty()) fail_invalid_utf8(consumed_bytes_, pending_[0]);
  pipeline_->push({}, true);
  std::vector<int64_t> ids = std::exchange(pipeline_->get_ids(), {});
  const std::vector<int64_t>& suffix = tokenizer_.parts_->suffix;
  if (options_.add_special_tokens) ids.insert(ids.end(), suffix.begin(), suffix.end());
  return ids;
}

TextStream::TextStream(Tokenizer tokenizer, const DecodeOptions& options, std::span<const int64_t> context)
    : tokenizer_(std::move(tokenizer)), options_(options) {
  for (const int64_t id : context) push(id);
  finish();
}

std::string TextStream::push(int64_t id) {
  check(id >= 0, "decode: the id {} is negative", id);
  const Tokenizer::Parts& parts = *tokenizer_.parts_;
  const std::string_view token = parts.token(id);
  if (token.empty() || (options_.skip_special_tokens && parts.special_ids.contains(id))) return {};
  const bool first = !std::exchange(has_tokens_, true);
  if (const auto byte = parts.decoder.fallback_byte(token)) {
    pending_ += *byte;
    return {};
  }
  const std::string bytes = parts.decoder.bytes(std::string(token), first);
  if (!parts.decoder.byte_level) {
    const std::string before = finish();
    return before + strip(bytes);
  }

  pending_ += bytes;
  std::string text;
  std::string_view remainder = pending_;
  while (!remainder.empty()) {
    const unicode::Character next = unicode::decode_first(remainder);
    if (next.code < 0 && next.bytes == remainder.size()) break;  // The next token may complete it.
    text += next.code < 0 ? unicode::kReplacement : remainder.substr(0, next.bytes);
    remainder.remove_prefix(next.bytes);
  }
  pending_.erase(0, pending_.size() - remainder.size());
  return text;
}

std::string TextStream::finish() {
  std::string text = std::exchange(pending_, {});
  if (unicode::find_invalid(text) != std::string_view::npos) {
    // One invalid byte invalidates a run of fallback bytes, so the run is buffered until it ends.
    size_t count = tokenizer_.parts_->decoder.byte_level ? 1 : text.size();
    for (text.clear(); count > 0; --count) text += unicode::kReplacement;
  }
  return strip(std::move(text));
}

std::string TextStream::strip(std::string text) {
  if (text.empty() || std::exchange(has_text_, true)) return text;
  return tokenizer_.parts_->decoder.strip_space && text[0] == ' ' ? text.substr(1) : text;
}

}  // namespace cairn::nn
