// The commands of cairn-lora, and their common functions.
#pragma once

#include "apps/common/run.h"
#include "cairn/extras/hub/pretrained.h"
#include "cairn/extras/text/dataset.h"

namespace cairn::apps {

/// Each takes the arguments from its own name on, and returns the exit status.
int train(int argc, const char* const* argv);
int eval(int argc, const char* const* argv);
int generate(int argc, const char* const* argv);
int merge(int argc, const char* const* argv);
int tokenize(int argc, const char* const* argv);
/// Runs the command that `argv[0]` names.
int run_command(int argc, const char* const* argv);
int run_demo();

inline constexpr const char* kModelHelp = "A Hugging Face directory, or the name of a downloaded model";
inline constexpr const char* kDataHelp =
    "Plain text, or JSON Lines with text, prompt and completion, or messages";
inline constexpr const char* kSeqHelp =
    "Maximum tokens in one example; 0 means 512, or the model's limit if lower";

/// Throws for the first of these flags that has no value.
void require_flags(const Flags& flags,
                   std::initializer_list<std::pair<const char*, const std::string*>> values);

/// `adapter`, which is --adapter, or else the adapter in the model's directory. Empty if there is neither.
std::string resolve_adapter(const nn::Pretrained& pretrained, const std::string& adapter);

/// The model's tokenizer, overridden by the files of `adapter` if that is not empty.
nn::Tokenizer load_tokenizer(const nn::Pretrained& pretrained, const std::string& adapter);

/// Reads --data in rows of --seq, or of the default length if that is 0, and prints how many examples were
/// truncated.
nn::TextDataset read_data(const std::string& path, const nn::Pretrained& pretrained,
                          const nn::Tokenizer& tokenizer, int64_t seq,
                          const std::filesystem::path& scratch_directory);

/// These examples, with each pass packed into one row.
Batch make_batch(nn::LanguageModel& model, const nn::TextDataset& data, const std::vector<int64_t>& examples);

/// The examples of the forward pass that has the most tokens, when `batch_count` batches of `batches` are each
/// run `pass_size` examples at a time. If those are too many to enumerate, it is the `pass_size` longest
/// examples.
std::vector<int64_t> find_largest_pass(const nn::TextDataset& data, nn::Sampler batches, int64_t batch_count,
                                       int64_t pass_size);

}  // namespace cairn::apps
