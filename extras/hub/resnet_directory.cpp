#include "cairn/extras/hub/resnet_directory.h"

#include <nlohmann/json.hpp>

#include "cairn/extras/hub/cache.h"
#include "cairn/extras/train/json_file.h"

namespace cairn::nn {
namespace {

ResNetConfig parse_config(const Json& settings) {
  const auto read_choice = [&](const std::string& key, const std::string& default_value,
                               const std::string& other = {}) {
    std::string value = json_find<std::string>(settings, key).value_or(default_value);
    check(value == default_value || (!other.empty() && value == other),
          "{} is '{:.100}', but a ResNet needs '{}'{}", key, value, default_value,
          other.empty() ? "" : " or '" + other + "'");
    return value;
  };
  const auto read = [&]<class T>(const std::string& key, T& value) {
    value = json_find<T>(settings, key).value_or(value);
  };
  const auto read_list = [&](const std::string& key, std::vector<int64_t>& values) {
    if (json_present(settings, key) != nullptr) values = json_list<int64_t>(settings, key);
  };
  read_choice("model_type", "resnet");
  read_choice("hidden_act", "relu");
  ResNetConfig config{.classes = 2};  // transformers leaves its default out of the file.
  config.bottleneck = read_choice("layer_type", "bottleneck", "basic") == "bottleneck";
  read("num_channels", config.channels);
  read("embedding_size", config.stem_width);
  read("downsample_in_first_stage", config.downsample_in_first_stage);
  read("downsample_in_bottleneck", config.downsample_in_bottleneck);
  read_list("hidden_sizes", config.widths);
  read_list("depths", config.depths);
  read("num_labels", config.classes);
  if (json_present(settings, "id2label") != nullptr)
    config.classes = std::ssize(json_object(settings, "id2label"));
  return config;
}

void check_sizes(const ResNetConfig& config, const WeightFiles& files) {
  check_model_fits_files(files, 1, config.stem_width);
  int64_t blocks = 0, widths = 0;
  for (size_t i = 0; i < std::min(config.depths.size(), config.widths.size()); ++i) {
    const int64_t depth = std::max<int64_t>(config.depths[i], 0),
                  width = std::max<int64_t>(config.widths[i], 0);
    check_model_fits_files(files, depth, width);  // So that the sums cannot overflow.
    blocks += depth;
    widths += depth * width;
    check_model_fits_files(files, blocks, widths / std::max<int64_t>(blocks, 1));
  }
}

}  // namespace

std::unique_ptr<ResNet> load_resnet(const std::string& name, const PretrainedOptions& options,
                                    std::optional<int64_t> classes) {
  const std::filesystem::path directory = find_in_hub(name), settings_path = directory / "config.json";
  const Json settings = read_json_object(settings_path);
  ResNetConfig config = in_context(settings_path.string(), [&] { return parse_config(settings); });
  const WeightFiles files = open_weights(directory);
  config.classes = classes.value_or(config.classes);

  StateDict state;
  for (const auto& [key, file] : files) {
    // A file that was saved from the trunk alone lacks the first part of each name.
    const bool in_head = key.starts_with("classifier."), bare = !in_head && !key.starts_with("resnet.");
    if (!in_head || !classes) state[bare ? "resnet." + key : key] = Tensor(file->read(key));
  }
  return in_context(directory.string(), [&] {
    check_sizes(config, files);
    const auto bias = state.find("classifier.1.bias");
    check(classes || (bias != state.end() && bias->second.numel() == config.classes),
          "the weights have no classifier for the {} classes of config.json; pass `classes` for a fresh one",
          config.classes);
    const DeferInit defer;
    auto model = std::make_unique<ResNet>(config);
    if (classes) {
      for (const auto& [key, value] : model->classifier.state_dict()) state["classifier." + key] = value;
    }
    // Files from before PyTorch counted batches lack the counters.
    for (const auto& [key, value] : model->named_buffers()) {
      if (key.ends_with("num_batches_tracked")) state.emplace(key, value);
    }
    model->to(options.device, options.dtype);
    model->load_state_dict(state);
    model->eval();
    return model;
  });
}

}  // namespace cairn::nn
