#!/usr/bin/env bash
# Checks that scripts/check-includes detects each kind of violation, and that the project has none.
set -euo pipefail
check=$(realpath "$(dirname "$0")/../../scripts/check-includes")

tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
directories=(cairn/{tensor/{.,cpu,gpu,cuda,detail},autograd/{.,ops},nn,optim,checkpoint,dist} extras/text/{.,detail} apps)
mkdir -p "${directories[@]/#/$tree/}" "$tree"/{cairn/misc,examples}
for directory in "${directories[@]}"; do touch "$tree/$directory/a.h"; done
touch "$tree"/{cairn/{cairn,core}.h,extras/CMakeLists.txt}

# expect_result FILE LINE [MESSAGE]: the check rejects LINE in FILE with MESSAGE, or accepts it if there is no MESSAGE.
expect_result() {
  local output status=0
  printf '// A file.\n%s\n' "$2" >"$tree/$1"
  output=$("$check" "$tree") || status=$?
  : >"$tree/$1"
  if (($# == 2)); then [[ $status == 0 && -z $output ]]; else [[ $status == 1 && $output == "$1:"[12]": "*"$3"* ]]; fi ||
    { echo "For '$2' in $1, the check exited with $status and printed '$output'" && exit 1; }
}

expect_result cairn/dist/b.h '#include "cairn/optim/a.h"'
expect_result cairn/autograd/ops/b.h '#include "cairn/autograd/a.h"'
expect_result cairn/core.h '#include "cairn/dist/a.h"'
expect_result cairn/tensor/b.cpp '#include "cairn/autograd/a.h"' 'tensor must not include'
expect_result cairn/autograd/ops/b.cpp '#  include <cairn/nn/a.h>' 'autograd must not include'
expect_result cairn/nn/b.cpp '#include "cairn/optim/a.h"' 'nn must not include'
expect_result cairn/optim/b.cpp '#include "cairn/checkpoint/a.h"' 'optim must not include'
expect_result cairn/checkpoint/b.cpp '#include "cairn/optim/a.h"' 'checkpoint must not include'
expect_result cairn/checkpoint/b.cpp '#include "cairn/dist/a.h"' 'checkpoint must not include'
expect_result cairn/misc/b.cpp '' 'not one of the layers'

# The core does not depend on what is built on it.
expect_result cairn/cairn.h '#include "cairn/extras/text/a.h"'
for file in cairn/core.h cairn/dist/b.cpp; do
  for header in cairn/extras/text/a.h cairn/cairn.h apps/a.h; do
    expect_result $file "#include <$header>" 'must not include'
  done
done
expect_result extras/text/b.cpp '#include "apps/a.h"' 'extras must not include'
expect_result examples/b.cpp '#include "apps/a.h"' 'examples must not include'
expect_result apps/b.cpp '#include "apps/a.h"'

# Internal headers are for their own library's sources and internal headers.
expect_result cairn/dist/b.cpp '#include "cairn/tensor/detail/a.h"'
expect_result extras/text/b.cpp '#include "cairn/extras/text/detail/a.h"'
for file in cairn/dist/b.h extras/text/b.{h,cpp} extras/text/detail/b.h apps/b.cpp examples/b.cpp; do
  expect_result "$file" '#include "cairn/tensor/a.h"'
  expect_result "$file" '#include "cairn/tensor/detail/a.h"' 'is internal'
  expect_result "$file" '#include "cairn/tensor/cuda/a.h"  // Back end: no reason is accepted.' 'is internal'
done
for file in extras/text/b.h apps/b.cpp examples/b.cpp; do
  expect_result $file '#include "cairn/extras/text/a.h"'
  expect_result $file '#include "cairn/extras/text/detail/a.h"' 'is internal'
done

expect_result cairn/tensor/cpu/b.h '#include "cairn/tensor/cpu/a.h"'
expect_result cairn/dist/b.cpp '#include "cairn/tensor/cuda/a.h"  // Back end: for its streams.'
expect_result cairn/dist/b.cpp '#include "cairn/tensor/cuda/a.h"' 'belongs to a back end'
expect_result cairn/tensor/gpu/b.cu '#include "cairn/tensor/cpu/a.h"' 'belongs to a back end'

expect_result cairn/tensor/cpu/b.h '#include <Eigen/Core>'
expect_result cairn/dist/b.cpp '#include <mpi.h>'
expect_result cairn/nn/b.h '#include <fmt/core.h>'
for header in Eigen/Core oneapi/dnnl/dnnl.hpp mpi.h cuda_runtime.h nccl.h omp.h; do
  expect_result cairn/nn/b.h "#include <$header>" 'users may not have'
done
expect_result extras/text/b.h '#include <pcre2.h>' 'users may not have'

for header in '"tests/sim/sim.h"' '<extras/text/a.h>' '"a.h"' '"cairn/tensor/../dist/a.h"'; do
  expect_result cairn/tensor/b.cpp "#include $header" 'not a path within cairn/'
done
expect_result cairn/nn/b.cpp '#include "cairn/nn/missing.h"' 'does not exist'
expect_result apps/b.cpp '#include "cairn/extras/text/missing.h"' 'does not exist'
expect_result cairn/nn/b.cpp '#include HEADER' 'must be a literal'

rm -r "$tree/extras"
expect_result cairn/cairn.h '#include "cairn/extras/text/a.h"'

"$check"
