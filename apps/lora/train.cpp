// cairn-lora train: fits a LoRA adapter to a file of text, and saves it for PEFT.
//
// Read from the top: the settings, the model, evaluation, and the loop that joins them.
#include <future>

#include "apps/common/trainer.h"
#include "apps/lora/commands.h"
#include "cairn/autograd/ops/factories.h"
#include "cairn/extras/hub/cache.h"
#include "cairn/extras/hub/peft.h"
#include "cairn/nn/piece_file.h"

namespace cairn::apps {
namespace {

struct Options {
  TrainingOptions training{.steps = 0, .batch = 4, .lr = 2e-4};
  std::string model, data, out, adapter;
  std::string targets = "all-linear";
  nn::LoraOptions lora{.alpha = 16};
  int64_t epochs = 1;
  int64_t seq = 0;
  double held_out = 0.05;

  void add_to(Flags& flags) {
    constexpr OnResume kChangeable = OnResume::changeable;
    flags.add("model", &model, kModelHelp,
              {.placeholder = "M", .on_resume = kChangeable, .path_kind = PathKind::input});
    flags.add("data", &data, kDataHelp,
              {.placeholder = "FILE", .on_resume = kChangeable, .path_kind = PathKind::input});
    flags.add("out", &out, "Where to write the adapter",
              {.placeholder = "DIR", .on_resume = kChangeable, .path_kind = PathKind::output});
    flags.add("rank", &lora.rank, "Rank of the adapter", {.max = 1 << 12});
    flags.add("alpha", &lora.alpha, "The adapter's scale is alpha / rank", {.min = 0});
    flags.add("rslora", &lora.rslora, "Make that alpha / sqrt(rank)");
    flags.add("dropout", &lora.dropout, "Dropout probability of the adapter's input", {.min = 0, .max = 1});
    flags.add("targets", &targets, "Layers to adapt, such as q_proj,v_proj", {.placeholder = "NAMES"});
    flags.add("adapter", &adapter, "Start from this adapter, with its settings",
              {.placeholder = "DIR", .path_kind = PathKind::input});
    flags.add("epochs", &epochs, "Passes over the data, unless --steps is given",
              {.max = 1e6, .on_resume = kChangeable});
    flags.add("seq", &seq, kSeqHelp, {.min = 0, .max = 1 << 24});
    flags.add("held-out", &held_out, "Fraction of the examples that is used only for evaluation",
              {.min = 0, .max = 0.9});
    training.add_to(flags);
  }

  void validate(const Flags& flags) const {
    require_flags(flags, {{"model", &model}, {"data", &data}, {"out", &out}});
    check(!flags.is_provided("epochs") || !flags.is_provided("steps"), "give --epochs or --steps, not both");
    for (const char* name : {"rank", "alpha", "rslora", "dropout", "targets"})
      check(adapter.empty() || !flags.is_provided(name), "--{} conflicts with --adapter, which has its own",
            name);
  }
};

// The inputs

/// Records the checksums of the inputs, and compares them with those of the resumed run.
void check_inputs_unchanged(Run& run, const Options& options, const nn::Pretrained& pretrained,
                            const nn::Tokenizer& tokenizer, const nn::TextDataset& data) {
  const auto check_checksum = [&](const char* key, const std::string& checksum, const std::string& input) {
    Json& saved = run.notes()[key];
    check(saved.is_null() || saved == checksum, "{} is not what the run in {} was trained on", input,
          options.training.resume);
    saved = checksum;
  };
  const std::string model = "--model " + options.model;
  check_checksum("data", data.summary().fingerprint, "--data " + options.data);
  // Saves of format version 1 have only this sample of the weights.
  if (run.notes().contains("model")) check_checksum("model", pretrained.fingerprint(), model);
  run.notes().erase("model");
  if (run.resumed())
    check_checksum("model_checksum", pretrained.compute_checksum(run.get_communicator().get()), model);
  check_checksum("tokenizer_checksum", tokenizer.compute_checksum(), "the tokenizer of " + model);
}

/// A new run needs the checksum of the weights only for its first save, so rank 0 reads them while it trains.
void record_model_checksum(Run& run, const nn::Pretrained& pretrained) {
  if (run.resumed() || !run.is_saving()) return;
  const auto compute = [pretrained, is_leader = run.is_leader()] {
    return is_leader ? pretrained.compute_checksum() : "";
  };
  run.set_notes_handler([&run, checksum = std::async(std::launch::async, compute).share()] {
    run.notes()["model_checksum"] = nn::run_on_all_ranks(run.get_communicator().get(), "hash the weights",
                                                         [&] { return checksum.get(); })[0];
  });
}

/// A starting adapter may have its own tokenizer, so saves carry its files, as bytes in `saved_files`.
nn::Tokenizer open_tokenizer(const nn::Pretrained& pretrained, const Options& options, Run& run,
                             nn::StateDict& saved_files) {
  constexpr const char* kPart = "tokenizer_files";
  if (run.resumed() ? !run.notes().contains(kPart) : options.adapter.empty())
    return load_tokenizer(pretrained, "");
  run.notes()[kPart] = true;
  run.state().add(kPart, saved_files);
  if (!run.resumed()) {
    nn::Tokenizer tokenizer = load_tokenizer(pretrained, options.adapter);
    for (const auto& [name, bytes] : tokenizer.get_files())
      saved_files[name] = tensor(std::span(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()));
    return tokenizer;
  }
  run.peek(kPart, saved_files);
  nn::TokenizerFiles files;
  for (const auto& [name, file] : saved_files) {
    const std::vector<uint8_t> bytes = file.to_vector<uint8_t>();
    files[name].assign(bytes.begin(), bytes.end());
  }
  return nn::Tokenizer::from_files(std::move(files));
}

// The model

/// "q_proj, v_proj" as its names.
std::vector<std::string> split_names(const std::string& list) {
  std::vector<std::string> names(1);
  for (const char c : list) c == ',' || c == ' ' ? void(names.emplace_back()) : names.back().push_back(c);
  std::erase(names, "");
  return names;
}

/// The settings of each adapted layer, by path. With them in a save, the starting adapter is not read again.
Json describe_layers(nn::Module& model) {
  Json layers;
  for (const nn::LoraLayer& layer : nn::lora_layers(model)) {
    const nn::LoraOptions& options = layer.lora->options;
    layers[layer.path] = {{"rank", options.rank},
                          {"alpha", options.alpha},
                          {"dropout", options.dropout},
                          {"rslora", options.rslora}};
  }
  return layers;
}

std::map<std::string, nn::LoraOptions> parse_layers(const Json& layers) {
  std::map<std::string, nn::LoraOptions> result;
  for (const auto& layer : layers.items()) {
    const Json& options = layer.value();
    result[layer.key()] = {json_get<int64_t>(options, "rank"), json_get<double>(options, "alpha"),
                           json_get<double>(options, "dropout"), json_get<bool>(options, "rslora")};
  }
  return result;
}

/// The frozen weights are stored only in --dtype, and the adapter in f32. They are read last, when the model
/// has been sharded or offloaded, so that no process needs memory for all of them.
std::unique_ptr<nn::LanguageModel> make_model(const nn::Pretrained& pretrained, const Options& options,
                                              Run& run) {
  std::unique_ptr<nn::LanguageModel> model = pretrained.build({.dtype = run.dtype(), .load_adapter = false});
  manual_seed(static_cast<uint64_t>(options.training.seed));
  std::optional<nn::PeftAdapter> start;
  if (run.notes().contains("layers")) {
    nn::add_lora_by_path(*model, parse_layers(run.notes()["layers"]), "default");
  } else if (options.adapter.empty()) {
    nn::add_lora(*model, split_names(options.targets), options.lora);
  } else {
    start.emplace(options.adapter).add_to(*model);
    if (!run.resumed())
      run.get_output_guard().add_input_directory(nn::find_in_hub(options.adapter, "adapter_config.json"));
    run.notes()["layers"] = describe_layers(*model);
  }
  run.prepare_model(*model, pretrained.config().blocks);
  pretrained.load_into(*model);
  if (start) start->check_base(*model);
  return model;
}

/// The trainable parameters of a model, which are the only ones that a save contains.
struct TrainableParameters : nn::Module {
  explicit TrainableParameters(const nn::Module& model) {
    for (auto [name, parameter] : model.named_parameters()) {
      std::replace(name.begin(), name.end(), '.', '/');
      if (parameter.requires_grad()) add_parameter(name, parameter);
    }
  }
};

int64_t count_parameters(const nn::Module& module) {
  int64_t size = 0;
  for (const Parameter& parameter : module.parameters()) size += nn::logical_shape(parameter).product();
  return size;
}

// Evaluation

Loss compute_held_out_loss(nn::LanguageModel& model, const nn::TextDataset& data, const Trainer& trainer,
                           const Run& run) {
  model.eval();
  nn::LoaderOptions loader_options = run.get_loader_options();
  loader_options.shuffle = false;
  Loss loss;
  for (nn::Sampler batches(data.size(), loader_options); batches.epoch() == 0; batches.advance())
    loss += trainer.evaluate(make_batch(model, data, batches.indices()));
  return loss;
}

// Memory

/// The largest passes of training and of evaluation. Its references must outlive `Run::start`.
LargestBatch find_largest_batch(nn::LanguageModel& model, const nn::TextDataset& data,
                                const nn::TextDataset& held_out, Trainer& trainer, const Run& run) {
  const TrainingOptions& options = run.options();
  nn::LoaderOptions loader_options = run.get_loader_options();
  const std::vector<int64_t> examples =
      find_largest_pass(data, {data.size(), loader_options}, options.steps, options.batch);
  std::vector<int64_t> held_out_examples;
  if (held_out.size() > 0) {
    loader_options.shuffle = false;
    const nn::Sampler batches(held_out.size(), loader_options);
    held_out_examples = find_largest_pass(held_out, batches, batches.batches_per_epoch(), options.batch);
  }
  const int64_t token_count = std::max(data.token_count(examples), held_out.token_count(held_out_examples));
  const auto run_step = [&model, &data, &held_out, &trainer, &options, examples, held_out_examples] {
    const Batch pass = make_batch(model, data, examples);
    const int64_t pass_count = options.accumulate;
    model.train();
    trainer.step({pass_count * options.batch, pass_count * pass.targets,
                  [&](int64_t /*first*/, int64_t /*end*/) { return pass.summed_loss(0, pass.rows); }});
    model.eval();
    if (held_out.size() > 0) trainer.evaluate(make_batch(model, held_out, held_out_examples));
  };
  return {estimate_pass_sizes(model, token_count, run.dtype()), run_step, "--seq"};
}

}  // namespace

// The program

int train(int argc, const char* const* argv) {
  Options options;
  TrainingOptions& training = options.training;
  Flags flags("cairn-lora train", "Trains a LoRA adapter, and saves it in PEFT's files.");
  options.add_to(flags);
  if (!flags.parse(argc, argv)) return 0;
  Run run(training, flags);
  options.validate(flags);

  const nn::Pretrained pretrained(options.model);
  if (!run.resumed()) options.adapter = resolve_adapter(pretrained, options.adapter);
  options.validate(flags);  // Again, since the model's directory may have supplied the adapter.
  nn::StateDict tokenizer_files;
  const nn::Tokenizer tokenizer = open_tokenizer(pretrained, options, run, tokenizer_files);
  run.get_output_guard().add_input_directory(pretrained.folder());
  run.get_output_guard().add_input_file(options.data);
  run.set_result_directory({.flag = "--out",
                            .path = options.out,
                            .writes_file = is_adapter_file,
                            .incompatible_file = "config.json"});
  const nn::TextDataset all =
      read_data(options.data, pretrained, tokenizer, options.seq, run.get_scratch_directory());
  check_inputs_unchanged(run, options, pretrained, tokenizer, all);
  const auto parts = all.split(options.held_out);  // Clang before 16 cannot capture a structured binding.
  const nn::TextDataset &data = parts.first, &held_out = parts.second;
  nn::Sampler batches(data.size(), run.get_loader_options());
  if (training.steps == 0 || flags.is_provided("epochs"))
    training.steps = options.epochs * batches.batches_per_epoch();

  const std::unique_ptr<nn::LanguageModel> owner = make_model(pretrained, options, run);
  nn::LanguageModel& model = *owner;
  TrainableParameters trained(model);
  Trainer trainer(run, model, {});
  run.state().add("adapter", trained);
  run.add_data_position("batches", batches);
  if (!run.start("tokens", find_largest_batch(model, data, held_out, trainer, run))) return 0;
  record_model_checksum(run, pretrained);
  print_line("Training {} parameters beside the {} of {} ({}, {}), on {} examples with {} more held out.",
             count_parameters(trained), count_parameters(model) - count_parameters(trained), options.model,
             training.dtype, training.memory.format_flags(), data.size(), held_out.size());

  const auto evaluate = [&](std::string_view when) {
    if (held_out.size() == 0) return;
    const Loss loss = compute_held_out_loss(model, held_out, trainer, run);
    run.check_finite("held-out loss", loss.mean);
    print_line("Held-out loss {}: {:.4f} over {} tokens", when, loss.mean, loss.targets);
  };
  // A new adapter adds zeros, so the loss before training is the base model's, and need not delay the first
  // step.
  const bool is_new_adapter = !run.resumed() && options.adapter.empty();
  const bool completed = run.train([&] {  // Ctrl-C or an error saves the last completed step.
    if (!is_new_adapter) evaluate("before");
    model.train();
    while (run.next_step()) {
      const Batch batch = make_batch(model, data, batches.indices());
      batches.advance();
      run.end_step(trainer.step(batch));
    }
    trainer.check_updated();
    if (is_new_adapter) {
      nn::activate_lora(model, {});
      evaluate("before");
      nn::activate_lora(model, {"default"});
    }
    evaluate("after");
  });
  if (!completed) return run.get_signal_exit_status();

  run.finish([&] {
    // PEFT's JSON cannot hold a path that is not UTF-8.
    const std::string base_model = make_printable(options.model) == options.model ? options.model : "";
    nn::save_lora(model, options.out,
                  {.base_model = base_model, .peers = run.get_communicator().get(), .tokenizer = &tokenizer});
    print_line("Wrote the adapter to {}.", options.out);
  });
  run.print_memory_summary();
  return run.get_signal_exit_status();
}

}  // namespace cairn::apps
