#include "cairn/extras/train/detail/save_directory.h"

#include <fcntl.h>
#include <sys/file.h>

#include <utility>

#include "cairn/extras/train/directory_transaction.h"
#include "cairn/extras/train/training_state.h"
#include "cairn/nn/piece_file.h"
#include "cairn/tensor/arithmetic.h"
#include "cairn/tensor/io/file_lock.h"
#include "cairn/tensor/io/hash.h"

namespace cairn::optim {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr std::string_view kFormat = "cairn-save";
/// Earlier releases marked each data file that they created or superseded, and a kill could leave both behind.
constexpr std::string_view kLegacyMarkerPrefix = ".cairn-mark-";
constexpr std::string_view kExtension = ".safetensors";
constexpr size_t kSuffixLength = 16;

bool is_suffix(std::string_view text) {
  return text.size() == kSuffixLength && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

/// STEM-SUFFIX.safetensors. A damaged list can thus never lead to another file.
bool is_data_file(std::string_view name) {
  const size_t dash = name.rfind('-');
  if (dash == std::string_view::npos || !name.ends_with(kExtension)) return false;
  name.remove_suffix(kExtension.size());
  return is_file_stem(name.substr(0, dash)) && is_suffix(name.substr(dash + 1));
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  const fs::file_status status =
      nn::is_transaction_link(path) ? fs::status(path, ignored) : fs::symlink_status(path, ignored);
  return status.type() != fs::file_type::not_found;
}

/// Hashes a manifest's text after its first member, which is the checksum. White space between tokens is
/// skipped, so that a change of line endings or indentation is not reported as damage.
std::string hash_manifest(std::string_view text) {
  std::string compact_text;
  bool is_in_string = false, is_escaped = false;
  for (const char character : text.substr(text.find(',') + 1)) {
    if (is_in_string || static_cast<uint8_t>(character) > ' ') compact_text += character;
    if (character == '"' && !is_escaped) is_in_string = !is_in_string;
    is_escaped = character == '\\' && !is_escaped;
  }
  return format_hash(hash_bytes(compact_text));
}

void verify_manifest(std::string_view text, const Json& manifest) {
  if (manifest["format_version"] == 1 && !manifest.contains(kChecksum)) return;
  const Json& recorded = json_member(manifest, kChecksum);
  const std::string computed = hash_manifest(text);
  check(recorded.is_null() || recorded == computed,
        "the manifest is damaged: its checksum is {}, but it records {:.40}", computed, recorded.dump());
}

/// A manifest, with the files that it lists.
std::pair<Json, Names> read_manifest(const fs::path& path, bool verify_checksum) {
  const std::string text = read_file(path, kMaxJsonBytes);
  return in_context(path.string(), [&] {
    Json manifest = parse_json(text);
    check(manifest.contains("format") && manifest["format"] == kFormat, "it was not written by Cairn");
    const auto version = json_get<int64_t>(manifest, "format_version");
    check(1 <= version && version <= kSaveFormatVersion,
          "its format version is {}, and this release of Cairn reads versions 1 to {}", version,
          kSaveFormatVersion);
    if (verify_checksum) verify_manifest(text, manifest);
    Names files;
    for (const Json& file : json_array(manifest, "files")) {
      const auto name = json_as<std::string>(file, "files");
      check(is_data_file(name), "'{:.200}' is not the name of a data file", name);
      files.insert(name);
    }
    return std::pair(std::move(manifest), std::move(files));
  });
}

/// The sum of the version 1 terms of the words [first, end). A term is a bijection of its word, so any change
/// to one word is detected; and addition commutes, so each rank can sum a partition.
uint64_t sum_word_terms(const File& file, int64_t first, int64_t end) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  constexpr int64_t kBlock = int64_t{1} << 15;  // It stays in cache.
  const int64_t size = file.size();
  std::vector<uint64_t> words;
  uint64_t sum = 0, salt = static_cast<uint64_t>(first) * kOdd;
  for (int64_t at = first; at < end; at += kBlock) {
    words.resize(std::min(kBlock, end - at));
    words.back() = 0;
    file.read_at(8 * at, words.data(), std::min(8 * std::ssize(words), size - 8 * at));
    for (uint64_t word : words) {
      word += salt += kOdd;
      word = (word ^ word >> 32) * kOdd;
      sum += word ^ word >> 32;
    }
  }
  return sum;
}

std::string compute_version_1_checksum(const fs::path& path, const Communicator* peers) {
  const auto sum_local_words = [&] {
    const File file(path, O_RDONLY);
    const int64_t word_count = ceil_div(file.size(), 8);
    const int64_t rank = nn::get_rank(peers), rank_count = nn::get_rank_count(peers);
    return std::to_string(
        sum_word_terms(file, word_count * rank / rank_count, word_count * (rank + 1) / rank_count));
  };
  uint64_t sum = 0;
  for (const std::string& partial_sum : nn::run_on_all_ranks(peers, "take a checksum", sum_local_words))
    sum += std::stoull(partial_sum);
  return fmt::format("{:016x}", sum);
}

}  // namespace

std::string compute_file_checksum(const fs::path& path, int64_t format_version, const Communicator* peers) {
  if (format_version == 1) return compute_version_1_checksum(path, peers);
  const auto hash_local_blocks = [&] {
    const File file(path, O_RDONLY);
    const int64_t size = file.size(), rank_count = nn::get_rank_count(peers);
    const auto get_offset = [&](int64_t rank) {
      return std::min(size, ceil_div(size, kHashBlockBytes) * rank / rank_count * kHashBlockBytes);
    };
    const int64_t begin = get_offset(nn::get_rank(peers));
    return hash_blocks(file, begin, get_offset(nn::get_rank(peers) + 1) - begin);
  };
  std::string digests;
  for (const std::string& partition : nn::run_on_all_ranks(peers, "take a checksum", hash_local_blocks))
    digests += partition;
  return format_hash(hash_bytes(digests));
}

bool is_file_stem(std::string_view name) {
  constexpr std::string_view kAllowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";
  return !name.empty() && name.size() <= 100 && name.find_first_not_of(kAllowed) == std::string_view::npos;
}

bool has_save(const fs::path& directory) {
  nn::replay_journal(directory);
  return is_present(directory / kManifestName);
}

SaveReader::SaveReader(const fs::path& directory) : directory_(directory, O_RDONLY | O_DIRECTORY) {
  nn::replay_journal(directory);
  lock_descriptor(directory_.descriptor(), LOCK_SH);  // Where flock is not implemented, readers do not wait.
  check(is_present(directory / kManifestName), "{}: there is no save here: it has no {}", directory.string(),
        kManifestName);
  std::tie(manifest_, files_) = read_manifest(directory / kManifestName, /*verify_checksum=*/true);
}

fs::path SaveReader::file(const std::string& name) const {
  check(files_.contains(name), "the file '{:.200}' is not among the manifest's files", name);
  return directory_.path() / name;
}

Names list_superseded_files(const fs::path& directory) {
  Names superseded;
  try {
    // A damaged value in the old manifest must not prevent a new save.
    if (is_present(directory / kManifestName))
      superseded = read_manifest(directory / kManifestName, /*verify_checksum=*/false).second;
  } catch (const Error& error) {
    fail("{}; it will not be replaced, so save to another directory", error.what());
  }
  const Names names = list_directory(directory);
  for (const std::string& name : names) {
    const std::string data_file = name.substr(0, name.find(AtomicFile::kPartial));
    const std::string marker = std::string(kLegacyMarkerPrefix) + data_file;
    if (is_data_file(data_file) && names.contains(marker)) superseded.insert(name);
    if (name.starts_with(kLegacyMarkerPrefix)) superseded.insert(name);
  }
  return superseded;
}

std::string make_data_file_name(const std::string& stem, const std::string& suffix) {
  return fmt::format("{}-{}{}", stem, suffix, kExtension);
}

void write_manifest(const fs::path& directory, Json parts) {
  Names files;
  for (const Json& part : parts) {
    if (const auto file = json_find<std::string>(part, "file")) files.insert(*file);
  }
  // Keys are sorted, so the checksum is the first member.
  Json manifest{{kChecksum, ""}, {"files", files}, {"format", kFormat}, {"format_version", kSaveFormatVersion}};
  manifest["parts"] = std::move(parts);
  manifest[kChecksum] = hash_manifest(manifest.dump());
  const std::string text = manifest.dump(2) + '\n';
  in_context(kManifestName, [&] { parse_json(text); });  // Never write what could not be read back.
  write_file(directory / kManifestName, text);
}

}  // namespace cairn::optim
