#!/usr/bin/env bash
# Continue training the four head networks from the shipped weights, all at once on one GPU.
#
#   bash training/train_heads.sh SECONDS [OPTION of `python -m training train` ...]
#
# It writes $RUNS (default .runs). Run again, it resumes.
set -euo pipefail
total_seconds=$1
shift
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-2}
pids=()

start_training() { # name, options
  "${PYTHON:-python}" -m training train "$1" --out "${RUNS:-.runs}" --seconds "$total_seconds" \
    --start "Logic/cranioshape/weights/$1.safetensors" "${@:2}" &
  pids+=($!)
}

# The default networks get the larger batches. A fit reads only the first 512 control points.
start_training locator --batch 40 "$@"
start_training trace_dgcnn --batch 14 --controls 512 "$@"
start_training trace_ptv3 --batch 6 --controls 512 "$@"
start_training trace_pointnet --batch 6 --controls 512 "$@"

exit_status=0
for pid in "${pids[@]}"; do
  wait "$pid" || exit_status=$?
done
exit "$exit_status"
