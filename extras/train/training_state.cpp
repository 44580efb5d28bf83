// Saving. Each kind of part is described by its entry in the manifest and its tensors. docs/formats.md
// specifies the entries.
#include "cairn/extras/train/training_state.h"

#include <cmath>

#include "cairn/extras/text/detail/unicode.h"
#include "cairn/extras/train/detail/save_directory.h"
#include "cairn/extras/train/detail/save_parts.h"
#include "cairn/extras/train/directory_transaction.h"
#include "cairn/nn/piece_file.h"

namespace cairn::optim {
namespace {

namespace fs = std::filesystem;
using namespace saved;

Json encode(const Json& value, int depth = 0) {
  check(depth < kMaxJsonDepth - 4, "the value is nested more than {} deep", depth);
  check(!value.is_binary() && !value.contains(kFloatKey) && !value.contains(kBytesKey),
        "binary values and the keys {} and {} cannot be saved", kFloatKey, kBytesKey);
  if (const auto* text = value.get_ptr<const std::string*>();
      text != nullptr && nn::unicode::find_invalid(*text) != std::string::npos)
    return {{kBytesKey, std::vector<uint8_t>(text->begin(), text->end())}};
  if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    const auto number = value.get<double>();
    return {{kFloatKey, std::isnan(number) ? "nan" : fmt::format("{}", number)}};
  }
  if (!value.is_structured()) return value;
  Json result(value.type());
  for (const auto& item : value.items()) {
    (value.is_array() ? result.emplace_back() : result[item.key()]) = encode(item.value(), depth + 1);
  }
  return result;
}

struct Description {
  Json entry;
  nn::ShardEntries arrays{};
};

struct Describer {
  const ParameterCatalog& catalog;
  const std::string& name;

  Description weights() const {
    const Weights& part_weights = catalog.weights.at(name);
    Description result{{{"kind", "weights"}, {"tied", part_weights.tied}}};
    for (const auto& [path, parameter] : part_weights.parameters)
      result.arrays[path] = nn::make_shard_entry(parameter);
    for (const auto& [path, buffer] : part_weights.buffers)
      result.arrays[path] = nn::make_shard_entry(buffer.array());
    return result;
  }
  Description operator()(nn::Module* /*part*/) const { return weights(); }
  Description operator()(const Parameter* /*part*/) const { return weights(); }

  Description operator()(Optimizer* part) const {
    Description result{{{"kind", "optimizer"}, {"type", part->name()}}};
    for (size_t group = 0; group < part->group_count(); ++group) {
      Json steps = Json::object();
      const auto buffers = part->buffer_names(part->settings(group));
      for (const Parameter& parameter : part->parameters(group)) {
        const std::string& full_name = catalog.get_full_name(parameter);
        steps[full_name] = part->steps(parameter);
        for (size_t i = 0; part->steps(parameter) > 0 && i < buffers.size(); ++i) {
          const Shape shape = part->get_buffer_shape(parameter, i);
          const bool is_replicated = shape != parameter.shape();
          result.arrays[make_buffer_key(full_name, buffers[i])] = {
              compute_dtype(parameter.dtype()), is_replicated ? shape : nn::logical_shape(parameter),
              [=](const nn::TileVisitor& visit) { nn::visit_tiles(part->get_buffer(parameter, i), visit); },
              is_replicated ? Parameter() : parameter};
        }
      }
      result.entry["groups"].push_back({{"settings", part->settings(group)}, {"steps", std::move(steps)}});
    }
    return result;
  }

  Description operator()(Tensor* part) const {
    Description result{{{"kind", "tensor"}}};
    if (part->defined()) result.arrays["value"] = nn::make_shard_entry(part->array());
    return result;
  }

  Description operator()(nn::StateDict* part) const {
    Description result{{{"kind", "tensors"}}};
    for (const auto& [key, tensor] : *part) {
      check(tensor.defined(), "tensor '{}' is undefined", key);
      result.arrays[key] = nn::make_shard_entry(tensor.array());
    }
    return result;
  }

  template <class T>
  Description operator()(T* part) const {
    return {{{"kind", "value"}, {"value", encode(get_value(*part))}}};
  }
};

std::map<std::string, Description> describe(const fs::path& directory, Parts parts) {
  parts.emplace(kDefaultGenerator, &default_generator());
  const ParameterCatalog catalog(parts);
  std::map<std::string, Description> result;
  for_each_part(directory, parts, [&](const std::string& name, const auto& part) {
    Description description = std::visit(Describer{catalog, name}, part);
    static_cast<void>(description.entry.dump());
    result.emplace(name, std::move(description));
  });
  return result;
}

/// The first rank's entries, with the others' values where they differ. All else must agree.
Json merge_entries(const fs::path& directory, const std::vector<std::string>& texts) {
  Json entries = Json::parse(texts[0]);
  for (size_t rank = 1; rank < texts.size(); ++rank) {
    Json others = Json::parse(texts[rank]);
    check(others.size() == entries.size(), "{}: rank {} has added other parts than rank 0", directory.string(),
          rank);
    for (const auto& item : entries.items()) {
      Json &entry = item.value(), &other = others[item.key()];
      if (entry.contains("value") && other.contains("value")) {
        if (!entry.contains(kByRank) && other["value"] != entry["value"])
          entry[kByRank] = Json(rank, entry["value"]);
        if (entry.contains(kByRank)) entry[kByRank].push_back(other["value"]);
        continue;
      }
      if (other.contains("file") && other["file"].is_string() && entry.contains("file") &&
          entry["file"].is_string())
        other["file"] = entry["file"];
      check(other == entry, "{}: '{}' differs between rank 0 and rank {}", directory.string(), item.key(),
            rank);
    }
  }
  return entries;
}

}  // namespace

TrainingState& TrainingState::add_part(const std::string& name, Part part) {
  check(is_file_stem(name), "TrainingState: the name '{}' must be 1 to 100 letters, digits, '_' or '-'", name);
  check(name != kDefaultGenerator && parts_.emplace(name, part).second, "TrainingState: the name '{}' is taken",
        name);
  return *this;
}

void TrainingState::check_save(const fs::path& directory) const {
  nn::run_on_all_ranks(peers_.get(), "save", [&] { describe(directory, parts_); });
  const nn::DirectoryTransaction transaction(directory, peers_.get());
  transaction.run_on_first_rank([&] { list_superseded_files(directory); });
  nn::write_pieces(transaction.get_staging_directory() / "probe", {}, peers_.get());  // Every rank must see it.
}

void TrainingState::save(const fs::path& directory) const {
  nn::DirectoryTransaction transaction(directory, peers_.get());
  stage(transaction);
  transaction.commit();
}

void TrainingState::stage(nn::DirectoryTransaction& transaction) const {
  const Communicator* communicator = peers_.get();
  const fs::path &directory = transaction.get_directory(),
                 &staging_directory = transaction.get_staging_directory();
  std::map<std::string, Description> descriptions;
  const std::vector<std::string> texts = nn::run_on_all_ranks(communicator, "save", [&] {
    descriptions = describe(directory, parts_);
    const std::string suffix = unique_suffix();  // Only that of rank 0 is used.
    Json entries;
    for (auto& [name, description] : descriptions) {
      Json& entry = entries[name] = std::move(description.entry);
      if (entry["kind"] != "value") entry["file"] = nullptr;
      if (!description.arrays.empty()) entry["file"] = make_data_file_name(name, suffix);
    }
    return entries.dump();
  });
  Json entries = merge_entries(directory, texts);
  transaction.run_on_first_rank([&] {
    for (const std::string& name : list_superseded_files(directory)) transaction.remove_on_commit(name);
  });

  for (const auto& [name, description] : descriptions) {
    if (description.arrays.empty()) continue;
    const fs::path file = staging_directory / entries[name]["file"].get<std::string>();
    nn::write_pieces(file, description.arrays, communicator);
    entries[name][kChecksum] = compute_file_checksum(file, kSaveFormatVersion, communicator);
  }
  transaction.run_on_first_rank([&] { write_manifest(staging_directory, std::move(entries)); });
}

}  // namespace cairn::optim
