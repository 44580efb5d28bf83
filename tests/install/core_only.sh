#!/usr/bin/env bash
# Configures a copy of the checkout that has only the core and the tests, without PCRE2 and utf8proc, and checks what
# its build would run. .ci/run builds and tests the same configuration in build/, where it reuses the objects.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
fail() { echo "FAILED: $1" >&2 && exit 1; }

cp -r "$root"/{CMakeLists.txt,LICENSE,cairn,cmake,tests} .
cmake -B build -G Ninja -DCAIRN_CUDA=OFF -DCMAKE_DISABLE_FIND_PACKAGE_CairnText=ON --no-warn-unused-cli >/dev/null
ninja -C build -t commands >build-commands
! grep -E 'pcre2|utf8proc|/extras/' build-commands || fail "the core's build needs the extras"
for suite in tensor autograd ops nn optim checkpoint offload gpu dist; do
  grep -q " -c [^ ]*/tests/$suite/[^ ]*_test\.cpp" build-commands || fail "no test of the suite $suite is built"
done
