#!/usr/bin/env bash
# The batch script that slurm.sh submits.
# usage: launch/slurm_job.sh [--dry-run] COMMAND [FLAG ...]
set -euo pipefail

dry_run=false
if [[ $1 == --dry-run ]]; then
  dry_run=true
  shift
fi
command=(srun "${PYTHON:-python3}" -m hrl_jax "$@" --distributed)
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || command+=("--member=$SLURM_ARRAY_TASK_ID")
if $dry_run; then
  printf '%q ' "${command[@]}"
  echo
  exit
fi

export JAX_PLATFORMS=cuda,cpu # fail rather than fall back to the CPU
status=0
"${command[@]}" || status=$?
# 143 is SIGTERM's. The warning of the time limit goes to the tasks alone, while scancel ends this shell too.
[[ $status != 143 ]] || scontrol requeue "$SLURM_JOB_ID"
exit $status
