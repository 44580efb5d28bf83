#include "apps/common/corpus.h"

asm(".pushsection .rodata\n"
    ".globl cairn_corpus_begin, cairn_corpus_end\n"
    "cairn_corpus_begin:\n"
    ".incbin \"" CAIRN_CORPUS
    "\"\n"
    "cairn_corpus_end:\n"
    ".popsection");

extern "C" const char cairn_corpus_begin[], cairn_corpus_end[];

namespace cairn::apps {

std::string_view corpus() { return {cairn_corpus_begin, cairn_corpus_end}; }

}  // namespace cairn::apps
