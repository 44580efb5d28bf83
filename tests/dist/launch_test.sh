#!/usr/bin/env bash
# Starts test-dist, whose path is the argument, in ways that must fail, or must not.
set -euo pipefail
program=$1
run=$(dirname "$0")/run

# expect SUCCEEDS TEXT COMMAND...
expect() {
  local expected=$1 text=$2 output succeeded=yes
  shift 2
  output=$("$@" 2>&1) || succeeded=no
  [[ $succeeded == "$expected" && $output =~ $text ]] && return
  printf 'FAILED: %s\nsucceeded: %s; expected "%s" in:\n%s\n' "$*" "$succeeded" "$text" "$output"
  exit 1
}
script=("$program" --gtest_also_run_disabled_tests)
report=("${script[@]}" --gtest_filter='*ReportsItsPartition')

expect no 'torchrun started 2 .* use mpirun -n 2' env TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=2 "${report[@]}"
expect no 'started 8 processes' env RANK=3 WORLD_SIZE=8 "${report[@]}"
expect no 'srun started 4 .*--mpi=pmix' env SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=1 "${report[@]}"
expect no "CAIRN_TIMEOUT must be .* not '5m'" env CAIRN_TIMEOUT=5m "${report[@]}"
# One process in a batch script of a larger job is simply alone.
expect yes 'rank 0 of 1' env SLURM_NTASKS=4 SLURM_PROCID=0 "${report[@]}"

# Open MPI's default binding is lifted, and a requested one is not.
unset OMP_NUM_THREADS OMP_THREAD_LIMIT # nproc reads these.
if [[ $("${MPIEXEC:-mpirun}" --version) =~ Open\ MPI|OpenRTE ]]; then
  expect yes "affinity: $(nproc) cores" env CAIRN_TEST_BINDING= "$run" 1 "${report[@]}"
  bound_core_count=$(CAIRN_TEST_BINDING=core "$run" 1 env -u OMP_NUM_THREADS nproc)
  expect yes "affinity: $bound_core_count cores" env CAIRN_TEST_BINDING=core "$run" 1 "${report[@]}"
fi

expect yes 'rank 1 of 2 is 1 of 2 on its host' "$run" 2 "${report[@]}"
expect no "barrier 'next step'; rank 1: has exited" "$run" 2 "${script[@]}" --gtest_filter='*OneRankExits'
expect no 'rank 1 .*signal 9' "$run" 2 "${script[@]}" --gtest_filter='*OneRankIsKilled'
