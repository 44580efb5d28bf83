#!/usr/bin/env bash
# Configures a project that has no build type and contains Cairn, and checks what its build would run.
set -euo pipefail
test_directory=$(realpath "$(dirname "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
fail() { echo "FAILED: $1" >&2 && exit 1; }

cmake -S "$test_directory/subproject" -B parent -G Ninja -DFETCHCONTENT_SOURCE_DIR_CAIRN="$test_directory/../.." >/dev/null
ninja -C parent -t commands | grep -e ' -c ' >compiles
! grep -E ' -c [^ ]*/(tests|apps|examples|benchmarks)/' compiles | grep -v /train.cpp || fail "tests or programs are built"
! grep /train.cpp compiles | grep -E ' -(O|W|w |m|f|DNDEBUG)' || fail "Cairn's flags reach its user"
! grep /train.cpp compiles | grep -e ' -I' || fail "the user's warnings apply to Cairn's headers"
! grep -E 'cairn(_core)?\.dir/.*\.cpp$' compiles | grep -v -e ' -O3 ' || fail "the library is not optimised"
! grep -E '^(CMAKE_BUILD_TYPE:STRING=.|CMAKE_INSTALL_LIBDIR|CPACK_)' parent/CMakeCache.txt || fail "the cache is changed"
cmake --install parent --prefix "$scratch/nothing" >/dev/null
[[ ! -e nothing ]] || fail "Cairn is installed with its user"
