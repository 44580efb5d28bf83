#include "apps/gpt/text.h"

#include "apps/common/corpus.h"
#include "cairn/autograd/ops/factories.h"

namespace cairn::apps {
namespace {

std::span<const uint8_t> as_unsigned(std::string_view bytes) {
  return {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

}  // namespace

Tensor to_tokens(std::string_view bytes) { return tensor(as_unsigned(bytes), {}, {DType::i64}); }

std::pair<Tensor, Tensor> Windows::operator[](int64_t index) const {
  const Tensor tokens = to_tokens(text->read_string(begin + index, length + 1));
  return {tokens.slice(0, 0, length), tokens.slice(0, 1)};
}

Text::Text(Run& run, const std::string& path, int64_t seq, const std::filesystem::path& spill_directory)
    : name_(path), bytes_(spill_directory), seq_(seq) {
  Json& identity = run.notes()["text"];
  const Json saved = identity;
  if (run.resumed()) {
    run.peek("text_bytes", saved_bytes_);
    if (path.empty()) name_ = json_get<std::string>(saved, "path");
  }

  std::string location;
  if (!name_.empty()) {
    run.get_output_guard().add_input_file(name_);
    bytes_ = in_context(path.empty() ? "the saved run's text is gone; give it with --text" : "--text",
                        [&] { return nn::spill_text(name_, spill_directory); });
    location = std::filesystem::absolute(name_);
    saved_bytes_ = {};
  } else {
    // The default text changes with every build, so a save carries its own copy.
    name_ = "Cairn's own sources and docs";
    if (!saved_bytes_.defined()) saved_bytes_ = tensor(as_unsigned(corpus()));
    const std::vector<uint8_t> bytes = saved_bytes_.to_vector<uint8_t>();
    bytes_.append(bytes.data(), std::ssize(bytes));
  }

  identity = {{"path", location}, {"bytes", size()}, {"fnv1a", nn::fingerprint(bytes_)}};
  if (run.resumed() && json_member(saved, "fnv1a") != identity["fnv1a"]) {
    fail("--text: {} ({} bytes) is not the text that the saved run was trained on ({} bytes), or has changed",
         name_, size(), json_get<int64_t>(saved, "bytes"));
  }
  check(size() - held_out_size() > seq,
        "--text: {} has {} bytes, and --seq {} needs {} besides the tenth that is held out", name_, size(), seq,
        seq + 1);
  run.state().add("text_bytes", saved_bytes_);
}

int64_t Text::held_out_size() const { return std::clamp<int64_t>(size() / 10, 2, 1 << 20); }

Windows Text::training() const { return {&bytes_, 0, size() - held_out_size(), seq_}; }

Windows Text::held_out() const {
  return {&bytes_, size() - held_out_size(), size(), std::min(seq_, held_out_size() - 1)};
}

}  // namespace cairn::apps
