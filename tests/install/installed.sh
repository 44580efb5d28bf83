#!/usr/bin/env bash
# Usage: installed.sh BUILD_DIRECTORY
# Installs that build, with or without the extras, and uses it from outside the checkout.
set -euo pipefail
build=$(realpath "$1")
test_directory=$(realpath "$(dirname "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
fail() { echo "FAILED: $1" >&2 && exit 1; }

echo "Installed, and then moved"
cmake --install "$build" --prefix "$scratch/first" >/dev/null
mv first prefix
! find prefix/include -name detail | grep . || fail "internal headers were installed"

echo "Each installed header finds what it includes"
(cd prefix/include && find cairn -name '*.h' -printf '#include <%p>\n') |
  "${CXX:-c++}" -std=c++20 -Iprefix/include -Wall -Wextra -Wpedantic -Werror -fsyntax-only -x c++ -

echo "The core, without PCRE2 and utf8proc"
configure_project() { # COMPONENTS
  # oneDNN's own package file would need OpenCL.
  cmake -S "$test_directory" -B user -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" -DCOMPONENTS="$1" \
    --no-warn-unused-cli -DCMAKE_DISABLE_FIND_PACKAGE_{OpenCL,CairnText}=ON
}
expect_configure_error() { # COMPONENTS MESSAGE
  ! configure_project "$1" &>errors || fail "find_package accepted the components '$1'"
  grep -q "$2" errors || fail "expected '$2' in: $(cat errors)"
}
configure_project core >/dev/null
cmake --build user
user/train || fail "the user's model did not learn"
! { ninja -C user -t commands && readelf -d user/train; } | grep -E 'pcre2|utf8proc|libcairn\.' ||
  fail "Cairn::core links the extras"
expect_configure_error text "Unknown component 'text'"

if [[ ! -e $build/include/cairn/extras ]]; then
  expect_configure_error extras "is not installed"
  [[ ! -e prefix/include/cairn/cairn.h && ! -e prefix/include/cairn/extras ]] || fail "the extras were installed"
  exit
fi
if compgen -G 'prefix/lib*/libcairn.a' >/dev/null; then expect_configure_error extras "needs PCRE2"; fi

echo "The examples, as a project of their own"
cp -r "$test_directory/../../examples" .
cmake -S examples -B examples/build -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build examples/build --target first_model lora
examples/build/first_model >/dev/null
examples/build/lora >/dev/null

echo "The installed programs"
prefix/bin/cairn-gpt --steps 2 >/dev/null
prefix/bin/cairn-lora --help >/dev/null
prefix/bin/cairn-gan --steps 2 >/dev/null
prefix/bin/cairn-bench mlp --steps 1 >/dev/null
prefix/bin/checkpoint_tour >/dev/null
! prefix/bin/cairn-gpt --steps 1 --device sim &>/dev/null || fail "the simulated accelerator was installed"
