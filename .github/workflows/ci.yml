name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    container:
      # The distribution fixes the versions of the compiler, clang-format, clang-tidy and Doxygen.
      image: debian:12
      # --init reaps orphaned processes. MPI needs more shared memory than Docker's default of 64 MiB.
      options: --init --shm-size=2g
    steps:
      - name: Install Git, which the checkout and scripts/lint need
        run: |
          apt-get update
          apt-get install -y --no-install-recommends ca-certificates git
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run
