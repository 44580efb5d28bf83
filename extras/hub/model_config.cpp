#include "cairn/extras/hub/model_config.h"

#include <nlohmann/json.hpp>
#include "cairn/extras/train/json_file.h"

namespace cairn::nn {
namespace {

constexpr int64_t kMaxSize = int64_t{1} << 30;  // So that no product of two sizes overflows.
// In the order of `RopeScaling::Type`.
constexpr std::array<std::string_view, 4> kRopeTypes{"default", "linear", "llama3", "yarn"};

std::optional<int64_t> find_size(const Json& config, const std::string& key) {
  const std::optional<int64_t> size = json_find<int64_t>(config, key);
  check(size.value_or(1) >= 1 && size.value_or(1) <= kMaxSize, "'{}' must be from 1 to {}, not {}", key,
        kMaxSize, size.value_or(1));
  return size;
}

/// Rejects the settings with which transformers builds anything but a causal language model. `family` is the
/// prefix of its class names.
void check_causal(const Json& config, const std::string& family) {
  for (const std::string& name : json_list<std::string>(config, "architectures")) {
    check(name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel") || name == family + "Model",
          "the architecture {:.100} is not implemented: it is not a causal language model", name);
  }
  json_require_one_of(config, "is_causal", {true});
  json_require_one_of(config, "attention_chunk_size", {});
  if (family != "Qwen2")  // Only Qwen2 has a switch for its window.
    json_require_one_of(config, "sliding_window", {config.value("max_position_embeddings", Json())});
}

Gpt2Config parse_gpt2(const Json& config) {
  check_causal(config, "GPT2");
  json_require_one_of(config, "activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  json_require_one_of(config, "scale_attn_weights", {true});
  json_require_one_of(config, "scale_attn_by_inverse_layer_idx", {false});
  json_require_one_of(config, "add_cross_attention", {false});
  json_require_one_of(config, "pruned_heads", {Json::object()});
  const auto size = [&](const std::string& key, const std::string& alias, int64_t default_size) {
    return find_size(config, alias).value_or(find_size(config, key).value_or(default_size));
  };
  const Gpt2Config defaults;
  constexpr double kDropout = 0.1;
  return {.vocab = find_size(config, "vocab_size").value_or(defaults.vocab),
          .positions = size("n_positions", "max_position_embeddings", defaults.positions),
          .width = size("n_embd", "hidden_size", defaults.width),
          .layers = size("n_layer", "num_hidden_layers", defaults.layers),
          .heads = size("n_head", "num_attention_heads", defaults.heads),
          .dropout = json_find<double>(config, "resid_pdrop").value_or(kDropout),
          .eps = json_find<double>(config, "layer_norm_epsilon").value_or(defaults.eps),
          .init_std = json_find<double>(config, "initializer_range").value_or(defaults.init_std),
          .hidden = find_size(config, "n_inner"),
          .tie_embeddings = json_find<bool>(config, "tie_word_embeddings").value_or(true),
          .embedding_dropout = json_find<double>(config, "embd_pdrop").value_or(kDropout),
          .attention_dropout = json_find<double>(config, "attn_pdrop").value_or(kDropout)};
}

/// transformers 4 has `rope_theta` and `rope_scaling`; version 5 has both in `rope_parameters`.
void parse_rope(const Json& config, LlamaConfig& llama) {
  Json rope = Json::object();
  for (const std::string key : {"rope_parameters", "rope_scaling"}) {
    if (!config.value(key, Json()).empty()) rope = json_object(config, key);
  }
  for (const auto& item : rope.items())
    check(!item.value().is_object(), "RoPE settings for {} alone are not implemented", item.key());
  json_require_one_of(config, "partial_rotary_factor", {1});
  json_require_one_of(config, "rope_interleaved", {false});
  json_require_one_of(rope, "partial_rotary_factor", {1});
  llama.rope_theta = json_find<double>(rope, "rope_theta")
                         .value_or(json_find<double>(config, "rope_theta").value_or(llama.rope_theta));

  const std::string name = json_find<std::string>(rope, "rope_type")
                               .value_or(json_find<std::string>(rope, "type").value_or("default"));
  const auto* const known = std::find(kRopeTypes.begin(), kRopeTypes.end(), name);
  check(known != kRopeTypes.end(), "rope_type = \"{:.100}\" is not implemented; linear, llama3 and yarn are",
        name);
  RopeScaling scaling{.type = static_cast<RopeScaling::Type>(known - kRopeTypes.begin())};
  if (scaling.type == RopeScaling::Type::none) return;
  scaling.factor = json_get<double>(rope, "factor");
  const std::string original = "original_max_position_embeddings";
  scaling.original_positions =
      find_size(config, original).value_or(find_size(rope, original).value_or(llama.positions));
  if (scaling.type == RopeScaling::Type::llama3) {
    scaling.low_turns = json_get<double>(rope, "low_freq_factor");
    scaling.high_turns = json_get<double>(rope, "high_freq_factor");
  } else if (scaling.type == RopeScaling::Type::yarn) {
    json_require_one_of(rope, "mscale_all_dim", {0});
    json_require_one_of(rope, "truncate", {true});
    scaling.low_turns = json_find<double>(rope, "beta_slow").value_or(scaling.low_turns);
    scaling.high_turns = json_find<double>(rope, "beta_fast").value_or(scaling.high_turns);
    scaling.attention_factor = json_find<double>(rope, "attention_factor");
  }
  llama.rope_scaling = scaling;
}

LlamaConfig parse_llama(const Json& config) {
  const bool is_qwen = config.value("model_type", Json()) == "qwen2";
  check_causal(config, is_qwen ? "Qwen2" : "Llama");
  json_require_one_of(config, "hidden_act", {"silu", "swish"});
  json_require_one_of(config, "use_sliding_window", {false});
  for (const Json& type : config.value("layer_types", Json()))
    check(type == "full_attention", "layer_types = {:.100} is not implemented", type.dump());

  LlamaConfig llama =
      is_qwen ? LlamaConfig{.vocab = 151936, .hidden = 22016, .positions = 32768} : LlamaConfig{};
  for (const auto& [key, size] : {std::pair("vocab_size", &llama.vocab),
                                  {"hidden_size", &llama.width},
                                  {"intermediate_size", &llama.hidden},
                                  {"num_hidden_layers", &llama.layers},
                                  {"num_attention_heads", &llama.heads},
                                  {"max_position_embeddings", &llama.positions}}) {
    *size = find_size(config, key).value_or(*size);
  }
  for (const auto& [key, number] : {std::pair("attention_dropout", &llama.dropout),
                                    {"rms_norm_eps", &llama.eps},
                                    {"initializer_range", &llama.init_std}}) {
    *number = json_find<double>(config, key).value_or(*number);
  }
  llama.kv_heads = find_size(config, "num_key_value_heads").value_or(llama.heads);
  llama.head_width = find_size(config, "head_dim");
  llama.tie_embeddings = json_find<bool>(config, "tie_word_embeddings").value_or(false);
  llama.output_bias = !is_qwen && json_find<bool>(config, "attention_bias").value_or(false);
  llama.mlp_bias = !is_qwen && json_find<bool>(config, "mlp_bias").value_or(false);
  llama.qkv_bias = is_qwen || llama.output_bias;
  llama.padding_idx = json_find<int64_t>(config, "pad_token_id");
  const int64_t padding_idx = llama.padding_idx.value_or(0);
  check(-llama.vocab <= padding_idx && padding_idx < llama.vocab,
        "pad_token_id = {} is out of range for vocab_size = {}", padding_idx, llama.vocab);
  parse_rope(config, llama);
  return llama;
}

Json serialize_gpt2(const Gpt2Config& gpt2) {
  return {{"model_type", "gpt2"},
          {"architectures", Json::array({"GPT2LMHeadModel"})},
          {"activation_function", "gelu_new"},
          {"vocab_size", gpt2.vocab},
          {"n_positions", gpt2.positions},
          {"n_embd", gpt2.width},
          {"n_layer", gpt2.layers},
          {"n_head", gpt2.heads},
          {"n_inner", gpt2.hidden ? Json(*gpt2.hidden) : Json()},
          {"resid_pdrop", gpt2.dropout},
          {"embd_pdrop", gpt2.embedding_dropout.value_or(gpt2.dropout)},
          {"attn_pdrop", gpt2.attention_dropout.value_or(gpt2.dropout)},
          {"layer_norm_epsilon", gpt2.eps},
          {"initializer_range", gpt2.init_std},
          {"tie_word_embeddings", gpt2.tie_embeddings}};
}

Json serialize_rope(const RopeScaling& scaling) {
  if (scaling.type == RopeScaling::Type::none) return nullptr;
  Json rope{{"rope_type", kRopeTypes.at(static_cast<size_t>(scaling.type))}, {"factor", scaling.factor}};
  if (scaling.type == RopeScaling::Type::linear) return rope;
  const bool is_yarn = scaling.type == RopeScaling::Type::yarn;
  rope["original_max_position_embeddings"] = scaling.original_positions;
  rope[is_yarn ? "beta_slow" : "low_freq_factor"] = scaling.low_turns;
  rope[is_yarn ? "beta_fast" : "high_freq_factor"] = scaling.high_turns;
  if (is_yarn && scaling.attention_factor) rope["attention_factor"] = *scaling.attention_factor;
  return rope;
}

Json serialize_llama(const LlamaConfig& llama) {
  const bool is_qwen = llama.qkv_bias && !llama.output_bias && !llama.mlp_bias;
  check(is_qwen || llama.qkv_bias == llama.output_bias,
        "neither Llama nor Qwen2 has qkv_bias = {}, output_bias = {} and mlp_bias = {}", llama.qkv_bias,
        llama.output_bias, llama.mlp_bias);
  Json config{{"model_type", is_qwen ? "qwen2" : "llama"},
              {"architectures", Json::array({is_qwen ? "Qwen2ForCausalLM" : "LlamaForCausalLM"})},
              {"hidden_act", "silu"},
              {"vocab_size", llama.vocab},
              {"hidden_size", llama.width},
              {"intermediate_size", llama.hidden},
              {"num_hidden_layers", llama.layers},
              {"num_attention_heads", llama.heads},
              {"num_key_value_heads", llama.kv_heads},
              {"max_position_embeddings", llama.positions},
              {"attention_dropout", llama.dropout},
              {"rms_norm_eps", llama.eps},
              {"initializer_range", llama.init_std},
              {"tie_word_embeddings", llama.tie_embeddings},
              {"rope_theta", llama.rope_theta},
              {"rope_scaling", serialize_rope(llama.rope_scaling)}};
  if (llama.head_width) config["head_dim"] = *llama.head_width;
  if (!is_qwen) config.update({{"attention_bias", llama.qkv_bias}, {"mlp_bias", llama.mlp_bias}});
  return config;
}

}  // namespace

Architecture<Gpt2Config> get_gpt2_architecture() {
  const auto get_properties = [](const Gpt2Config& config) {
    return ModelProperties{.vocab_size = config.vocab,
                           .position_count = config.positions,
                           .has_position_table = true,
                           .layer_count = config.layers,
                           .max_vector_length = std::max(config.width, config.hidden.value_or(0))};
  };
  return {{"gpt2"}, parse_gpt2, serialize_gpt2, get_properties};
}

Architecture<LlamaConfig> get_llama_architecture() {
  const auto get_properties = [](const LlamaConfig& config) {
    const int64_t query_width = config.heads * config.head_width.value_or(0);
    return ModelProperties{
        .vocab_size = config.vocab,
        .position_count = config.positions,
        .layer_count = config.layers,
        .max_vector_length = std::max({config.width, config.mlp_bias ? config.hidden : 0, query_width}),
        .pad_token_id = config.padding_idx};
  };
  return {{"llama", "qwen2"}, parse_llama, serialize_llama, get_properties};
}

Sampling parse_sampling(const Json& config, bool force_sampling) {
  for (const char* key :
       {"num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"})
    json_require_one_of(config, key, {1});
  for (const char* key : {"min_length", "min_new_tokens", "encoder_no_repeat_ngram_size", "penalty_alpha"})
    json_require_one_of(config, key, {0});
  for (const char* key : {"bad_words_ids", "force_words_ids", "constraints", "sequence_bias", "suppress_tokens",
                          "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id",
                          "exponential_decay_length_penalty", "stop_strings", "max_time", "token_healing",
                          "dola_layers", "watermarking_config"})
    json_require_one_of(config, key, {false, Json::array()});
  Sampling sampling{.repetition_penalty = json_find<double>(config, "repetition_penalty").value_or(1),
                    .no_repeat_ngram_size = json_find<int64_t>(config, "no_repeat_ngram_size").value_or(0)};
  if (!force_sampling && !json_find<bool>(config, "do_sample").value_or(false)) return sampling;

  json_require_one_of(config, "typical_p", {1});
  json_require_one_of(config, "top_h", {});
  for (const char* key : {"epsilon_cutoff", "eta_cutoff"}) json_require_one_of(config, key, {0});
  constexpr int64_t kDefaultTopK = 50;
  sampling.temperature = json_find<double>(config, "temperature").value_or(1);
  if (const int64_t top_k = json_find<int64_t>(config, "top_k").value_or(kDefaultTopK); top_k != 0)
    sampling.top_k = top_k;
  sampling.top_p = json_find<double>(config, "top_p");
  sampling.min_p = json_find<double>(config, "min_p");
  return sampling;
}

std::optional<int64_t> parse_max_new_tokens(const Json& config, int64_t prompt_length) {
  if (const auto max_new_tokens = find_size(config, "max_new_tokens")) return max_new_tokens;
  const std::optional<int64_t> max_length = find_size(config, "max_length");
  if (!max_length) return {};
  check(*max_length > prompt_length, "max_length = {} leaves no new token after a prompt of {}", *max_length,
        prompt_length);
  return *max_length - prompt_length;
}

}  // namespace cairn::nn
