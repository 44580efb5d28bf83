#!/usr/bin/env bash
# Checks scripts/packages.sh against mocks for the package tools. Nothing is installed.
# shellcheck disable=SC2317  # The mocks are called by the sourced file.
set -euo pipefail
# shellcheck source=scripts/packages.sh
source "$(dirname "$0")/../../scripts/packages.sh"

dpkg-query() { [[ ${!#} == present ]] && echo installed; }
apt-cache() { [[ $2 == known ]]; }
sudo() { "$@"; }
env() { "${@:2}"; }
apt-get() {
  echo "ran apt-get $1 ${*:5}."
  return "$apt_status"
}

expect_output() {
  local output
  output=$(install_packages "${@:2}" 2>&1) || { echo "install_packages ${*:2} failed: $output" && exit 1; }
  # shellcheck disable=SC2053  # A pattern.
  [[ $output == $1 ]] || { echo "install_packages ${*:2} printed '$output', not '$1'" && exit 1; }
}

apt_status=0
expect_output '' present 'present?'
expect_output 'Installing*: absent known unknown*ran apt-get install absent known.' present absent 'known?' 'unknown?'
apt_status=100
expect_output '*Continuing*run as root: apt-get install absent' present absent
