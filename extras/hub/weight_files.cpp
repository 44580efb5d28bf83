#include "cairn/extras/hub/weight_files.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <set>

#include "cairn/extras/hub/cache.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/tensor/file.h"

namespace cairn::nn {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

/// The file of each tensor, by the directory's index.
std::map<std::string, std::string> read_index(const fs::path& directory) {
  const Json index = read_json_object(directory / kIndex);
  std::map<std::string, std::string> files;
  in_context((directory / kIndex).string(), [&] {
    for (const auto& item : json_object(index, "weight_map").items()) {
      const std::string& file = files[item.key()] = json_as<std::string>(item.value(), item.key());
      check(file.ends_with(".safetensors") && file.find('/') == std::string::npos,
            "'{:.200}' is not the name of a safetensors file in the directory", file);
    }
  });
  return files;
}

std::set<std::string> list_indexed_files(const fs::path& directory) {
  std::set<std::string> files;
  if (!path_exists(directory / kIndex)) return files;
  for (const auto& entry : read_index(directory)) files.insert(entry.second);
  return files;
}

/// File systems take modification times from a clock that ticks every few milliseconds, so a write in the tick
/// of the previous one would go undetected. This waits for that tick to end.
std::shared_ptr<const SafetensorsReader> open_weight_file(const fs::path& path) {
  constexpr std::chrono::milliseconds kMaxTick(10);
  auto reader = std::make_shared<const SafetensorsReader>(path);
  std::error_code error;
  const fs::file_time_type modified = fs::last_write_time(path, error);
  if (error) return reader;
  timespec resolution{};
  clock_getres(CLOCK_REALTIME_COARSE, &resolution);
  const auto tick = std::min<std::chrono::nanoseconds>(std::chrono::nanoseconds(resolution.tv_nsec), kMaxTick);
  const fs::file_time_type now = fs::file_time_type::clock::now();
  if (now - 2 * tick < modified && modified <= now) std::this_thread::sleep_for(modified + 2 * tick - now);
  return reader;
}

int64_t count_bytes(const ShardEntry& entry) { return entry.shape.product() * size_of(entry.dtype); }

std::vector<ShardEntries> divide_into_files(const Named<ShardEntry>& entries, int64_t max_bytes) {
  std::vector<ShardEntries> parts(1);
  int64_t bytes = 0;
  for (const auto& [name, entry] : entries) {
    if (bytes > 0 && bytes + count_bytes(entry) > max_bytes) {
      parts.emplace_back();
      bytes = 0;
    }
    parts.back()[name] = entry;
    bytes += count_bytes(entry);
  }
  return parts;
}

}  // namespace

bool has_weights(const fs::path& directory) {
  return path_exists(directory / kWeights) || path_exists(directory / kIndex);
}

WeightFiles open_weights(const fs::path& directory) {
  WeightFiles files;
  if (path_exists(directory / kWeights)) {  // It wins over an index, as in transformers.
    const auto file = open_weight_file(directory / kWeights);
    for (const auto& entry : file->entries()) files[entry.first] = file;
    return files;
  }
  if (!path_exists(directory / kIndex)) {
    const bool pickled =
        path_exists(directory / "pytorch_model.bin") || path_exists(directory / "pytorch_model.bin.index.json");
    fail("{} has neither {} nor {}{}", directory.string(), kWeights, kIndex,
         pickled ? "; pytorch_model.bin is not implemented, so load it in transformers and save it again"
                 : download_hint(directory));
  }
  std::map<std::string, std::shared_ptr<const SafetensorsReader>> opened;
  for (const auto& [tensor, name] : read_index(directory)) {
    auto& file = opened[name];
    if (!file) {
      check(path_exists(directory / name), "{} has no {}{}", directory.string(), name,
            download_hint(directory));
      file = open_weight_file(directory / name);
    }
    file->entry(tensor);
    files[tensor] = file;
  }
  return files;
}

void check_model_fits_files(const WeightFiles& files, int64_t layers, int64_t width) {
  int64_t elements = 0;
  for (const auto& [name, file] : files) elements += file->entry(name).shape.product();
  check(layers <= std::ssize(files) && width <= elements / std::max<int64_t>(layers, 1),
        "{} layers of width {} do not fit the directory's {} tensors", layers, width, files.size());
}

bool have_equal_elements(const ElementReader& left, const ElementReader& right, int64_t count) {
  constexpr int64_t kChunkLength = int64_t{1} << 17;
  const auto is_equal = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  std::vector<double> left_chunk, right_chunk;
  for (int64_t first = 0; first < count; first += kChunkLength) {
    left_chunk.resize(std::min(kChunkLength, count - first));
    right_chunk.resize(left_chunk.size());
    left(first, std::ssize(left_chunk), reinterpret_cast<std::byte*>(left_chunk.data()));
    right(first, std::ssize(right_chunk), reinterpret_cast<std::byte*>(right_chunk.data()));
    if (!std::ranges::equal(left_chunk, right_chunk, is_equal)) return false;
  }
  return true;
}

StateDict collect_persistent_buffers(const Module& model) {
  return model.named_buffers().empty() ? StateDict() : model.persistent_buffers();
}

void stage_weights(DirectoryTransaction& transaction, const Named<ShardEntry>& entries,
                   int64_t max_file_bytes) {
  transaction.run_on_first_rank([&] {
    for (const std::string& name : list_indexed_files(transaction.get_directory()))
      transaction.remove_on_commit(name);
    transaction.remove_on_commit(kWeights);
    transaction.remove_on_commit(kIndex);
  });
  const fs::path& staging_directory = transaction.get_staging_directory();
  const std::vector<ShardEntries> parts = divide_into_files(entries, max_file_bytes);
  Json index;
  int64_t byte_count = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string file_name =
        parts.size() == 1 ? kWeights : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, parts.size());
    write_pieces(staging_directory / file_name, parts[i], transaction.get_communicator(), {{"format", "pt"}});
    for (const auto& [name, entry] : parts[i]) {
      index["weight_map"][name] = file_name;
      byte_count += count_bytes(entry);
    }
  }
  index["metadata"]["total_size"] = byte_count;
  if (parts.size() > 1) transaction.run_on_first_rank([&] { write_json(staging_directory / kIndex, index); });
}

}  // namespace cairn::nn
