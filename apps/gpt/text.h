// The training text. Its tokens are its bytes, without a byte-order mark and with LF for line ends.
#pragma once

#include "apps/common/run.h"
#include "cairn/extras/text/spill_buffer.h"

namespace cairn::apps {

/// A dataset of every window of `length` bytes in a range of a text. The targets are the window shifted by one.
struct Windows {
  const nn::SpillBuffer* text;
  int64_t begin, end, length;

  int64_t size() const { return end - begin - length; }
  std::pair<Tensor, Tensor> operator[](int64_t index) const;
  /// The first bytes of the range.
  std::string read_prefix(int64_t max_bytes) const {
    return text->read_string(begin, std::min(max_bytes, end - begin));
  }
};

/// Bytes as i64 tokens.
Tensor to_tokens(std::string_view bytes);

class Text {
 public:
  /// Reads `path` or, if that is empty, the resumed run's text, or else the default. It records the checksum in
  /// the run's notes. A large text is copied to an unnamed file in `spill_directory`.
  Text(Run& run, const std::string& path, int64_t seq, const std::filesystem::path& spill_directory = {});
  Text(const Text&) = delete;
  Text& operator=(const Text&) = delete;

  const std::string& name() const { return name_; }
  int64_t size() const { return bytes_.size(); }
  Windows training() const;
  /// The last tenth, up to 1 MiB. No training window overlaps it.
  Windows held_out() const;

 private:
  int64_t held_out_size() const;

  std::string name_;
  nn::SpillBuffer bytes_;
  int64_t seq_;
  Tensor saved_bytes_;
};

}  // namespace cairn::apps
