// Checks that reject a data file, or an example, which `TextDataset` would otherwise misread.
#pragma once

#include <filesystem>
#include <string_view>

#include "cairn/extras/text/spill_buffer.h"
#include "cairn/tensor/io/json.h"

namespace cairn::nn {

/// Throws if the extension or the first bytes show a table, an archive or another structured format, or if
/// `text` is not UTF-8. JSON Lines passes.
void check_data_file(const std::filesystem::path& path, const SpillBuffer& text);

/// Decides by the extension or else, as for a pipe, by the first lines.
bool is_json_lines(const std::filesystem::path& path, const SpillBuffer& text);

/// Throws if `line` has a key that changes the example's meaning and is not implemented. `example_text` is the
/// text that was read from it: a key that only repeats a part of that passes.
void reject_unread_example_keys(const Json& line, std::string_view example_text);

/// The same for one message, which the loss covers if `is_target`. A key that `chat_template` reads from a
/// message is rejected too.
void reject_unread_message_keys(const Json& message, bool is_target, std::string_view chat_template);

}  // namespace cairn::nn
