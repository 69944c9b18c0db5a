#!/usr/bin/env bash
# The sbatch command of `hrl-jax launch slurm`. Before its time limit, the job saves a checkpoint and is requeued.
# usage: slurm.sh [--dry-run] [SBATCH_OPTION ...] -- COMMAND [FLAG ...]
set -euo pipefail

dry_run=false
if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi
options=()
while [[ $# -gt 0 && $1 != -- ]]; do
  options+=("$1")
  shift
done
shift

job=$(dirname "$0")/slurm_job.sh
submit=(sbatch --job-name=hrl-jax --requeue --signal=TERM@300 --open-mode=append "${options[@]}" "$job" "$@")
if $dry_run; then
  printf '%q ' "${submit[@]}"
  echo
  exec bash "$job" --dry-run "$@"
fi
exec "${submit[@]}"
