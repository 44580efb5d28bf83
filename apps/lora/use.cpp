// The commands that use a model, with or without an adapter: eval, generate, merge and tokenize.
#include <fmt/format.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>

#include "apps/common/memory_limits.h"
#include "apps/lora/commands.h"
#include "cairn/extras/hub/cache.h"
#include "cairn/extras/hub/peft.h"
#include "cairn/extras/models/generation.h"
#include "cairn/extras/text/chat.h"
#include "cairn/tensor/file.h"

namespace cairn::apps {
namespace {

struct ModelFlags {
  std::string model{}, adapter{};
  std::string dtype = "f32";
  std::string device = "cpu";
  MemoryOptions memory{};
  std::optional<MemoryPlan> memory_plan{};

  void add_to(Flags& flags) {
    flags.add("model", &model, kModelHelp, {.placeholder = "M"});
    flags.add("adapter", &adapter, "A PEFT adapter for it", {.placeholder = "DIR"});
    flags.add("dtype", &dtype, "Precision of the weights", {.choices = {"f32", "bf16", "f16", "stored"}});
    flags.add("device", &device, "Where to run", {.placeholder = "DEVICE"});
    memory.add_budget_flags(flags);
  }

  /// Opens --model, and sets `adapter` to the one in its directory, if there is one.
  nn::Pretrained open() {
    nn::Pretrained pretrained(model);
    adapter = resolve_adapter(pretrained, adapter);
    return pretrained;
  }

  /// The budget applies from here on, and its store is beside `output_path`.
  std::unique_ptr<nn::LanguageModel> load(const nn::Pretrained& pretrained,
                                          const std::string& output_path = "") {
    const Device parsed_device = in_context("--device", [&] { return parse_device(device); });
    MemoryPlan& plan = memory_plan.emplace(memory, parsed_device, output_path);
    fmt::print(stderr, "{}", make_printable(plan.get_warnings()));
    std::unique_ptr<nn::LanguageModel> loaded = pretrained.build(
        {dtype == "stored" ? pretrained.dtype() : parse_dtype(dtype), parsed_device, /*load_adapter=*/false});
    pretrained.load_into(*loaded);
    if (!adapter.empty()) nn::load_lora(*loaded, adapter);
    plan.enforce();
    return loaded;
  }

  /// Runs `action`. If that exceeds the budget, the error names one that is sufficient for `trial`.
  void run_within_budget(const std::function<void()>& action, const std::function<void()>& trial,
                         const std::string& remedy) const {
    try {
      action();
    } catch (const OutOfMemory&) {
      if (memory_plan && memory.has_budget()) memory_plan->check_budget(trial, remedy);
      throw;
    }
  }
};

struct SamplingFlags {
  bool sample = false;
  double temperature = 0, top_p = 1, repetition_penalty = 1;
  int64_t top_k = 0, seed = 0;

  void add_to(Flags& flags) {
    flags.add("sample", &sample, "Draw tokens as generation_config.json says; the next three flags imply it");
    flags.add("temperature", &temperature, "Divides the logits; 0 is greedy", {.min = 0});
    flags.add("top-k", &top_k, "Draw from this many of the likeliest tokens; 0 is all", {.min = 0});
    flags.add("top-p", &top_p, "Draw from the likeliest tokens that have this much probability",
              {.min = 0, .max = 1});
    flags.add("repetition-penalty", &repetition_penalty, "Replaces that of generation_config.json; 1 is none",
              {.min = 1e-6, .max = 1e6});
    flags.add("seed", &seed, "Seed of the draws", {.min = 0, .max = 0x1p63});
  }

  /// The model's settings, overridden by the flags that were provided.
  nn::Sampling resolve_sampling(const nn::Pretrained& pretrained, const Flags& flags) const {
    const bool is_sampling =
        sample || flags.is_provided("temperature") || top_k > 0 || flags.is_provided("top-p");
    nn::Sampling result = pretrained.sampling(/*force_sampling=*/is_sampling);
    if (!is_sampling && result.temperature)
      fmt::print(stderr,
                 "Taking the likeliest tokens; --sample draws them, as the model's settings suggest.\n");
    result.temperature =
        flags.is_provided("temperature") || !is_sampling ? temperature : result.temperature.value_or(1);
    if (flags.is_provided("top-k")) result.top_k = top_k > 0 ? std::optional(top_k) : std::nullopt;
    if (flags.is_provided("top-p")) result.top_p = top_p;
    if (flags.is_provided("repetition-penalty")) result.repetition_penalty = repetition_penalty;
    return result;
  }
};

/// Unlike progress, a command's result must not be lost unnoticed.
void write_result(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    fail_io("standard output", "write");
}

}  // namespace

int eval(int argc, const char* const* argv) {
  ModelFlags options;
  std::string path;
  int64_t seq = 0, batch = 1;
  Flags flags("cairn-lora eval", "Prints the mean loss of a file's targets, and their number, as JSON.");
  options.add_to(flags);
  flags.add("data", &path, kDataHelp, {.placeholder = "FILE"});
  flags.add("seq", &seq, kSeqHelp, {.min = 0, .max = 1 << 24});
  flags.add("batch", &batch, "Examples in one forward pass", {.max = 1 << 20});
  if (!flags.parse(argc, argv)) return 0;
  require_flags(flags, {{"model", &options.model}, {"data", &path}});

  const nn::Pretrained pretrained = options.open();
  const nn::TextDataset data =
      read_data(path, pretrained, load_tokenizer(pretrained, options.adapter), seq,
                find_scratch_directory(options.memory.has_offload() ? options.memory.offload : ""));
  const std::unique_ptr<nn::LanguageModel> model = options.load(pretrained);
  const NoGrad no_grad;
  double total = 0;
  int64_t tokens = 0;
  const nn::Sampler first_batch(data.size(), {.batch_size = batch, .shuffle = false});
  const auto add_loss = [&](const std::vector<int64_t>& indices) {
    const Batch examples = make_batch(*model, data, indices);
    total += examples.summed_loss(0, examples.rows).item();
    tokens += examples.targets;
  };
  options.run_within_budget(
      [&] {
        for (nn::Sampler batches = first_batch; batches.epoch() == 0; batches.advance())
          add_loss(batches.indices());
      },
      [&] { add_loss(find_largest_pass(data, first_batch, first_batch.batches_per_epoch(), batch)); },
      "use --dtype bf16, or lower --batch or --seq");
  check(std::isfinite(total), "the loss is {} with --dtype {}", total, options.dtype);
  write_result(fmt::format("{{\"loss\": {}, \"tokens\": {}, \"truncated\": {}}}\n",
                           total / static_cast<double>(tokens), tokens, data.summary().truncated));
  return 0;
}

int generate(int argc, const char* const* argv) {
  ModelFlags options;
  nn::GenerateOptions settings{.max_new_tokens = 128};
  std::string prompt, system;
  bool chat = false;
  SamplingFlags sampling;
  Flags flags("cairn-lora generate", "Prints the model's continuation of a prompt, as it comes.");
  options.add_to(flags);
  flags.add("prompt", &prompt, "The text to continue", {.placeholder = "TEXT", .any_text = true});
  flags.add("chat", &chat, "Make the prompt a user's message, and print the answer");
  flags.add("system", &system, "The system message for --chat", {.placeholder = "TEXT", .any_text = true});
  flags.add("max-new-tokens", &settings.max_new_tokens,
            "Stop here at the latest; replaces the length in generation_config.json");
  sampling.add_to(flags);
  if (!flags.parse(argc, argv)) return 0;
  require_flags(flags, {{"model", &options.model}});
  check(flags.is_provided("prompt"), "--prompt is needed; see {} --help", flags.program());
  check(chat || !flags.is_provided("system"), "--system needs --chat");
  manual_seed(static_cast<uint64_t>(sampling.seed));

  const nn::Pretrained pretrained = options.open();
  const nn::Tokenizer tokenizer = load_tokenizer(pretrained, options.adapter);
  settings.sampling = sampling.resolve_sampling(pretrained, flags);
  settings.end_tokens = pretrained.end_tokens();
  if (const auto end = tokenizer.eos_id()) settings.end_tokens.push_back(*end);
  std::vector<int64_t> ids;
  if (chat) {
    const nn::ChatFormat format(tokenizer);
    std::vector<nn::Message> messages{{"user", prompt}};
    if (flags.is_provided("system")) messages.insert(messages.begin(), {"system", system});
    ids = format.encode(messages, {.add_generation_prompt = true}).ids;
    settings.end_tokens.push_back(format.end_of_turn());
  } else {
    ids = in_context("--prompt", [&] { return tokenizer.encode_prompt(prompt); });
    // As in transformers, a text from nothing follows the start token.
    if (ids.empty()) ids = tokenizer.encode_prompt(tokenizer.special_token("bos_token").value_or(""));
  }
  if (!flags.is_provided("max-new-tokens")) {
    settings.max_new_tokens = in_context("without --max-new-tokens", [&] {
      return pretrained.get_max_new_tokens(std::ssize(ids)).value_or(settings.max_new_tokens);
    });
  }

  const std::unique_ptr<nn::LanguageModel> model = options.load(pretrained);
  nn::TextStream stream(tokenizer, {.skip_special_tokens = true}, ids);
  const auto print = [terminal = isatty(STDOUT_FILENO) == 1](const std::string& text) {
    write_result(terminal ? make_printable(text) : text);
  };
  settings.on_token = [&](int64_t token) {
    print(stream.push(token));
    return true;
  };
  nn::Generation result;
  const auto generate_silently = [&] {
    manual_seed(static_cast<uint64_t>(sampling.seed));
    settings.on_token = nullptr;
    (void)nn::generate(*model, ids, settings);
  };
  options.run_within_budget([&] { result = nn::generate(*model, ids, settings); }, generate_silently,
                            "use --dtype bf16, shorten --prompt, or lower --max-new-tokens");
  print(stream.finish() + '\n');
  if (result.stop == nn::Generation::Stop::positions)
    fmt::print(stderr, "Stopped at the last of the model's {} positions.\n", model->positions());
  return 0;
}

int merge(int argc, const char* const* argv) {
  ModelFlags options;  // In f32 by default, since 16 bits would round much of a small adapter away.
  std::string out;
  bool overwrite = false;
  Flags flags("cairn-lora merge",
              "Adds an adapter to a model's weights, and writes a directory that needs no PEFT.");
  options.add_to(flags);
  flags.add("out", &out, "Where to write the merged model", {.placeholder = "DIR"});
  flags.add("overwrite", &overwrite, kOverwriteHelp);
  if (!flags.parse(argc, argv)) return 0;
  require_flags(flags, {{"model", &options.model}, {"out", &out}});

  const nn::Pretrained pretrained = options.open();
  require_flags(flags, {{"adapter", &options.adapter}});
  OutputGuard outputs;
  outputs.add_input_directory(pretrained.folder());
  outputs.add_input_directory(nn::find_in_hub(options.adapter, "adapter_config.json"));
  outputs.add_output(
      {.flag = "--out", .path = out, .writes_file = is_model_file, .incompatible_file = "adapter_config.json"});
  outputs.acquire(overwrite);
  const std::unique_ptr<nn::LanguageModel> model = options.load(pretrained, out);
  // Without tokenizer files of the adapter's, the base's are carried over, even if they are not implemented.
  std::optional<nn::Tokenizer> tokenizer;
  if (nn::contains_tokenizer_files(nn::find_in_hub(options.adapter, "adapter_config.json")))
    tokenizer = load_tokenizer(pretrained, options.adapter);
  nn::save_pretrained(
      *model, out,
      {.base = pretrained.folder(), .tokenizer = tokenizer ? &*tokenizer : nullptr, .merge_adapters = true});
  print_line("Wrote the merged model to {}, in {}.", make_printable(out), model->head().weight.dtype());
  return 0;
}

int tokenize(int argc, const char* const* argv) {
  std::string model, adapter, path;
  Flags flags("cairn-lora tokenize", "Prints the token ids of a file's text as a JSON array.");
  flags.add("model", &model, kModelHelp, {.placeholder = "M"});
  flags.add("adapter", &adapter, "A PEFT adapter, whose tokenizer files override the model's",
            {.placeholder = "DIR"});
  flags.add("data", &path, "The text", {.placeholder = "FILE"});
  if (!flags.parse(argc, argv)) return 0;
  require_flags(flags, {{"model", &model}, {"data", &path}});

  const std::filesystem::path directory = nn::find_in_hub(model, "tokenizer.json");
  const nn::Tokenizer tokenizer =
      adapter.empty()
          ? nn::Tokenizer(directory)
          : nn::Tokenizer::load_for_adapter(directory, nn::find_in_hub(adapter, "adapter_config.json"));
  const nn::SpillBuffer text = nn::spill_text(path);
  nn::SpillBuffer output;  // So that an error prints no partial array.
  output.append("[");
  const auto append_ids = [&](const std::vector<int64_t>& ids) {
    if (!ids.empty()) output.append(fmt::format("{}{}", output.size() > 1 ? ", " : "", fmt::join(ids, ", ")));
  };
  in_context(path, [&] {
    nn::ChunkedEncoder encoder(tokenizer);
    text.for_each_chunk([&](std::string_view chunk) { append_ids(encoder.push(chunk)); });
    append_ids(encoder.finish());
  });
  output.append("]\n");
  output.for_each_chunk(write_result);
  return 0;
}

}  // namespace cairn::apps
