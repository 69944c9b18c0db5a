#!/usr/bin/env bash
# The batch script that slurm.sh submits. It runs the command on every task, and requeues the job after SIGTERM.
# usage: slurm_job.sh [--dry-run] COMMAND [FLAG ...]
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
# Status 143 means that the tasks got SIGTERM. Slurm's warning before the time limit reaches only the tasks, so the job
# is requeued. scancel also ends this shell, so a cancelled job is not.
job=$SLURM_JOB_ID
# One member of an array has the array's own id as its SLURM_JOB_ID, and requeueing that id would restart all members.
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
[[ $status != 143 ]] || scontrol requeue "$job"
exit $status
