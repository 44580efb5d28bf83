#pragma once

namespace bench {

/// `cairn-bench finetune`. Takes the arguments from its own name on, and returns the exit status.
int run_finetune(int argc, const char* const* argv);

}  // namespace bench
