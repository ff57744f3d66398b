#!/usr/bin/env bash
# Train the three networks of the implant job on one GPU, in about SECONDS of training in all.
#
#   bash training/train_bones.sh SECONDS [OPTION of `python -m training train` ...]
#
# It reads $PREPARED (default .prepared) and writes $RUNS (default .runs). Run again, it resumes.
set -euo pipefail
total_seconds=$1
shift
runs_directory=${RUNS:-.runs}

train_network() { # name, percentage of total_seconds, options
  "${PYTHON:-python}" -m training --prepared "${PREPARED:-.prepared}" train "$1" \
    --out "$runs_directory" --seconds "$((total_seconds * $2 / 100))" "${@:3}"
}

# The mandibles use the GPU while the skull's step is being compiled.
{
  train_network mandible_pilot 9 --batch 12 "$@"
  train_network mandible 7 --batch 12 --seed 1 \
    --start "$runs_directory/mandible_pilot.safetensors" "$@"
} &
mandible_pid=$!
trap wait EXIT
train_network skull_pilot 92 --batch 8 --compile "$@"
wait "$mandible_pid"
# The holdout estimator is the pretrained skull network, so the flow learns its errors.
cp "$runs_directory/skull_pilot.safetensors" "$runs_directory/skull.safetensors"
train_network flow 8 --flow-examples 700 --start Logic/cranioshape/weights/flow.safetensors "$@"
