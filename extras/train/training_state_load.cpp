// Loading. Each kind of part has a plan, which checks an entry against the part and lists the changes that load
// it. None is made until every part has passed.
#include "cairn/extras/train/detail/save_directory.h"
#include "cairn/extras/train/detail/save_parts.h"
#include "cairn/extras/train/json_file.h"
#include "cairn/nn/piece_file.h"
#include "cairn/tensor/offload_store.h"

namespace cairn::optim {
namespace {

namespace fs = std::filesystem;
using namespace saved;

void decode(Json& value) {
  if (value.contains(kFloatKey)) {
    const auto name = json_get<std::string>(value, kFloatKey);
    check(name == "inf" || name == "-inf" || name == "nan", "'{:.20}' is not inf, -inf or nan", name);
    value = std::stod(name);
  } else if (value.contains(kBytesKey)) {
    std::string text;
    for (const int64_t byte : json_list<int64_t>(value, kBytesKey)) {
      check(0 <= byte && byte <= UINT8_MAX, "{} in '{}' is not a byte", byte, kBytesKey);
      text += static_cast<char>(byte);
    }
    value = std::move(text);
  } else if (value.is_structured()) {
    for (Json& item : value) decode(item);
  }
}

using Changes = std::vector<std::function<void()>>;

/// A part's file, if it has one, and the tensors in it that nothing has claimed yet.
class PartFile {
 public:
  PartFile(const SaveReader& save, const Json& entry) {
    if (json_member(entry, "file").is_null()) return;
    reader = std::make_shared<const SafetensorsReader>(save.file(json_get<std::string>(entry, "file")));
    for (const auto& item : reader->entries()) unclaimed.insert(item.first);
  }

  const SafetensorsReader::Entry& claim(const std::string& key, const Shape& shape) {
    check(unclaimed.erase(key) == 1, "the save has no tensor '{}'", key);
    const SafetensorsReader::Entry& entry = reader->entry(key);
    check(entry.shape == shape, "'{}' has shape {}, but was saved with shape {}", key, shape, entry.shape);
    return entry;
  }
  void claim(const std::string& key, const Shape& shape, DType dtype) {
    const DType saved = claim(key, shape).dtype;
    check(saved == dtype, "'{}' is {}, but was saved as {}", key, dtype, saved);
  }
  void check_all_claimed() const {
    if (!unclaimed.empty()) fail("the save has a tensor '{}' that no part loads", *unclaimed.begin());
  }

  std::shared_ptr<const SafetensorsReader> reader;
  std::set<std::string> unclaimed;
};

/// Reads a user's tensor. It keeps the device of `old`, and is a leaf if that needed a gradient.
Tensor read_like(const Tensor& old, const SafetensorsReader& reader, const std::string& key) {
  Tensor value(reader.read(key, old.defined() ? old.device() : Device{}));
  return value.requires_grad_(old.defined() && old.requires_grad() && is_floating(value.dtype()));
}

struct Planner {
  const SaveReader& save;
  ParameterCatalog& catalog;
  const std::string& name;
  const Json& entry;
  int rank;
  Changes& changes;  // Made once every part has passed.
  Changes& undo;     // Values can only be checked by loading them. These restore the previous values.

  void expect_kind(std::string_view kind) const {
    const auto saved = json_get<std::string>(entry, "kind");
    check(saved == kind, "kind mismatch: current={}, saved={:.20}", kind, saved);
  }

  void weights() const {
    expect_kind("weights");
    Weights& part_weights = catalog.weights.at(name);
    const Json& tied = json_object(entry, "tied");
    if (tied != Json(part_weights.tied))
      fail("tied parameters mismatch: current={}, saved={}", Json(part_weights.tied).dump(), tied.dump());
    PartFile stored(save, entry);
    for (const auto& item : part_weights.parameters) {
      stored.claim(item.first, nn::logical_shape(item.second), item.second.dtype());
      changes.emplace_back([reader = stored.reader, &item] {
        // It is not read in place: the next save deletes the file, perhaps from another host.
        const ParameterShard shard(item.second);
        EvictableArray value = shard.get_value();
        nn::read_tiles(nn::make_shard_reader(reader, item.first, item.second, item.second.dtype()), value);
        shard.assign_value(std::move(value));
      });
    }
    for (auto& item : part_weights.buffers) {
      stored.claim(item.first, item.second.shape(), item.second.dtype());
      item.second = {};
      changes.emplace_back([reader = stored.reader, &item, &part_weights] {
        part_weights.module->load_state_dict({{item.first, Tensor(reader->read(item.first))}},
                                             {.strict = false});
      });
    }
    stored.check_all_claimed();
  }
  void operator()(nn::Module* /*part*/) const { weights(); }
  void operator()(const Parameter* /*part*/) const { weights(); }

  void operator()(Optimizer* part) const {
    expect_kind("optimizer");
    const auto type = json_get<std::string>(entry, "type");
    check(type == part->name(), "optimizer type mismatch: current={}, saved={:.100}", part->name(), type);
    const Json& groups = json_array(entry, "groups");
    check(groups.size() == part->group_count(), "group count mismatch: current={}, saved={}",
          part->group_count(), groups.size());
    PartFile stored(save, entry);
    for (size_t group = 0; group < groups.size(); ++group) plan_group(*part, group, groups[group], stored);
    stored.check_all_claimed();
  }

  void plan_group(Optimizer& optimizer, size_t group, const Json& saved, PartFile& stored) const {
    Settings settings = optimizer.settings(group);
    for (auto& [key, value] : settings) value = json_get<double>(json_object(saved, "settings"), key);
    optimizer.validate(settings);
    changes.emplace_back([&optimizer, settings, group] { optimizer.restore_settings(settings, group); });

    const Json& steps = json_object(saved, "steps");
    check(steps.size() == optimizer.parameters(group).size(),
          "group {} has {} parameters, but was saved with {}", group, optimizer.parameters(group).size(),
          steps.size());
    for (const Parameter& parameter : optimizer.parameters(group)) {
      const std::string& full_name = catalog.get_full_name(parameter);
      check(steps.contains(full_name), "'{}' was not saved in group {}", full_name, group);
      const auto count = json_get<int64_t>(steps, full_name);
      check(0 <= count && count < int64_t{1} << 62, "the step count {} of '{}' is out of range", count,
            full_name);
      std::vector<std::string> keys;
      for (const std::string_view buffer : optimizer.buffer_names(settings)) {
        if (count == 0) break;
        const Shape shape = optimizer.get_buffer_shape(parameter, keys.size());
        keys.push_back(make_buffer_key(full_name, buffer));
        check(is_floating(
                  stored.claim(keys.back(), shape != parameter.shape() ? shape : nn::logical_shape(parameter))
                      .dtype),
              "'{}' is not floating", keys.back());
      }
      changes.emplace_back([&optimizer, parameter, count, keys, reader = stored.reader] {
        optimizer.reset_state(parameter, count);
        for (size_t i = 0; i < keys.size(); ++i) {
          EvictableArray& buffer = optimizer.get_buffer(parameter, i);
          if (optimizer.get_buffer_shape(parameter, i) != parameter.shape()) {
            buffer.assign(reader->read(keys[i]));
          } else {
            nn::read_tiles(nn::make_shard_reader(reader, keys[i], parameter, buffer.type().dtype), buffer);
          }
          if (buffer.get_store()) buffer.get_store()->drain();
        }
      });
    }
  }

  void operator()(Tensor* part) const {
    expect_kind("tensor");
    const PartFile stored(save, entry);
    if (stored.reader) stored.reader->entry("value");
    changes.emplace_back(
        [part, stored] { *part = stored.reader ? read_like(*part, *stored.reader, "value") : Tensor(); });
  }

  void operator()(nn::StateDict* part) const {
    expect_kind("tensors");
    changes.emplace_back([part, stored = PartFile(save, entry)] {
      std::erase_if(*part, [&](const auto& item) { return !stored.unclaimed.contains(item.first); });
      for (const std::string& key : stored.unclaimed)
        (*part)[key] = read_like((*part)[key], *stored.reader, key);
    });
  }

  template <class T>
  void operator()(T* part) const {
    expect_kind("value");
    Json value = json_member(entry, "value");
    if (entry.contains(kByRank)) {
      const Json& values = json_array(entry, kByRank);
      check(!values.empty(), "'{}' is empty", kByRank);
      value = values[rank % values.size()];
    }
    decode(value);
    undo.emplace_back([part, old = get_value(*part)] { set_value(*part, old); });
    set_value(*part, value);
  }
};

/// A collective. Entries without a checksum pass.
void verify_checksums(const SaveReader& save, const Parts& parts, const Communicator* peers) {
  for (const auto& item : parts) {
    const Json& entry = save.manifest()["parts"][item.first];
    if (!entry.contains(kChecksum) || !entry.contains("file") || !entry["file"].is_string()) continue;
    const fs::path file = save.file(entry["file"]);
    const std::string found =
        compute_file_checksum(file, json_get<int64_t>(save.manifest(), "format_version"), peers);
    check(entry[kChecksum] == found, "{}: the file is damaged: its checksum is {}, and the manifest has {:.40}",
          file.string(), found, entry[kChecksum].dump());
  }
}

}  // namespace

void TrainingState::load(const fs::path& directory, const ResumeOptions& options) {
  Parts parts = parts_;
  if (!options.partial) parts.emplace(kDefaultGenerator, &claim_default_generator());
  std::optional<SaveReader> save;
  std::optional<ParameterCatalog> catalog;
  Changes changes, undo;
  const auto plan = [&] {
    save.emplace(directory);
    const Json& entries =
        in_context(directory.string(), [&]() -> const Json& { return json_object(save->manifest(), "parts"); });
    for (const auto& item : entries.items()) {
      check(options.partial || parts.contains(item.key()),
            "{}: the save has '{:.100}', which was not added; add it, or load with partial", directory.string(),
            item.key());
    }
    catalog.emplace(parts);
    for (const auto& item : parts) {  // Loading a schedule sets its optimizer's rates.
      Optimizer* const* optimizer = std::get_if<Optimizer*>(&item.second);
      for (size_t group = 0; optimizer != nullptr && group < (*optimizer)->group_count(); ++group) {
        undo.emplace_back([target = *optimizer, group, lr = (*optimizer)->lr(group)] {
          target->restore_settings({{"lr", lr}}, group);
        });
      }
    }
    for_each_part(directory, parts, [&](const std::string& name, const Part& part) {
      check(entries.contains(name), "the save has no such part");
      std::visit(Planner{*save, *catalog, name, entries[name], nn::get_rank(peers_.get()), changes, undo},
                 part);
    });
    return save->manifest()["files"].dump();
  };
  try {
    const std::vector<std::string> files = nn::run_on_all_ranks(peers_.get(), "load", plan);
    check(std::equal(files.begin() + 1, files.end(), files.begin()),
          "{}: the ranks see different saves here; use a directory that all hosts share", directory.string());
    verify_checksums(*save, parts, peers_.get());
  } catch (...) {
    std::for_each(undo.rbegin(), undo.rend(), [](const auto& action) { action(); });
    throw;
  }
  nn::run_on_all_ranks(peers_.get(), "load", [&] {
    for (const auto& change : changes) change();
  });
}

}  // namespace cairn::optim
