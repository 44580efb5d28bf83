#!/usr/bin/env bash
# Checks that discarding a result is a compile error with no warning flags. Arguments: the compiler and its -I options.
set -euo pipefail
statements=(
  'x.to(DType::f16)' 'x.detach()' 'x.reshape({-1})' 'x[0]' 'x + 1' 'relu(x)' 'x.select(0, 0).requires_grad_()'
  'split(x, 1)' 'sort(x)' 'allclose(x, x)' 'grad({x}, {x})' 'layer(x)' 'x.array().contiguous()'
)
diagnostics=$("$@" -std=c++20 -fsyntax-only -x c++ - 2>&1 <<END || true
#include <cairn/autograd/engine.h>
#include <cairn/autograd/ops.h>
#include <cairn/nn/linear.h>
#include <cairn/optim/clipping.h>
using namespace cairn;
void discard_results(Tensor x, nn::Linear& layer) {
  (void)layer(x);
  x += 1;
  optim::clip_grad_norm_(layer.parameters(), 1);
  x.requires_grad_();
#line 1 "statements"
$(printf '%s;\n' "${statements[@]}")
}
END
)
actual=$(sed -n 's/^\([^:]*:[0-9]*\):.* error: .*/\1/p' <<<"$diagnostics" | uniq)
expected=$(seq -f 'statements:%g' "${#statements[@]}")
if [[ $actual != "$expected" ]]; then
  echo "FAILED: expected one error for each of ${#statements[@]} statements, but got:" >&2
  echo "$diagnostics" >&2
  exit 1
fi

# _FORTIFY_SOURCE, which Ubuntu's compilers define by default, puts C functions under the same warning option.
"$@" -std=c++20 -O2 -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -S -o /dev/null -x c++ - <<END
#include <cairn/autograd/tensor.h>
#include <cstdio>
void read_header(char* header, std::FILE* file) { std::fread(header, 1, 16, file); }
END
