// Hugging Face's config.json, as the settings of GPT-2 and Llama and back; and its generation_config.json.
#pragma once

#include "cairn/extras/hub/architecture.h"
#include "cairn/extras/models/generation.h"
#include "cairn/extras/models/gpt2.h"
#include "cairn/extras/models/llama.h"

namespace cairn::nn {

/// The built-in entries of the registry: "gpt2", and "llama" with "qwen2".
Architecture<Gpt2Config> get_gpt2_architecture();
Architecture<LlamaConfig> get_llama_architecture();

/// How transformers would choose tokens under a generation_config.json. Rejects, by name, what is not
/// implemented, such as beam search. `force_sampling` acts as `do_sample = true`.
Sampling parse_sampling(const Json& config, bool force_sampling = false);
/// The file's `max_new_tokens`, or else what its `max_length` leaves after the prompt.
std::optional<int64_t> parse_max_new_tokens(const Json& config, int64_t prompt_length);

}  // namespace cairn::nn
