// Hugging Face directories of ResNets, such as microsoft/resnet-50.
#pragma once

#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/models/resnet.h"

namespace cairn::nn {

/// `name` is a directory or a name in the hub's cache. The model comes in evaluation mode. With `classes`, it
/// gets a fresh classifier of that size, for fine-tuning, and the directory need not have one.
std::unique_ptr<ResNet> load_resnet(const std::string& name, const PretrainedOptions& options = {},
                                    std::optional<int64_t> classes = {});

}  // namespace cairn::nn
