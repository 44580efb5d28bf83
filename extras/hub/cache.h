// Finding a model by its name on the Hugging Face hub, among those that have been downloaded.
#pragma once

#include <filesystem>
#include <string>

namespace cairn::nn {

/// `name` itself if it is a directory. Otherwise the main revision of "owner/model" in the standard cache,
/// which is the first that is set of $HF_HUB_CACHE, $HUGGINGFACE_HUB_CACHE, $HF_HOME/hub,
/// $XDG_CACHE_HOME/huggingface/hub and ~/.cache/huggingface/hub. Nothing is downloaded: if the model, or the
/// `file` in it, is missing, the error gives the command that fetches it.
std::filesystem::path find_in_hub(const std::string& name, const std::string& file = "config.json");

/// For an error about a missing file: the command that completes `directory` if it is in the cache, or else
/// nothing.
std::string download_hint(const std::filesystem::path& directory);

}  // namespace cairn::nn
