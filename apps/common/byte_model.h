// Models whose tokens are bytes, as model directories for transformers and cairn-lora.
#pragma once

#include "cairn/extras/models/language_model.h"
#include "cairn/extras/train/directory_transaction.h"

namespace cairn::apps {

/// The model, and a tokenizer in which each byte's id is its value. Byte 0, spelled "<0x00>", is the end token.
void stage_byte_model(nn::LanguageModel& model, nn::DirectoryTransaction& transaction);

}  // namespace cairn::apps
