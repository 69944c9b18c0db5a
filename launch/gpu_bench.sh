#!/usr/bin/env bash
# Benchmarks credit at the 1B and 8B shapes on one GPU, with random weights and no network.
# usage: launch/gpu_bench.sh [--dry-run] [OUTPUT_FOLDER]
set -euo pipefail

dry_run=false
if [[ ${1:-} == --dry-run ]]; then
  dry_run=true
  shift
fi
output=${1:-runs/gpu_bench}
python=${PYTHON:-python3}

export HF_HUB_OFFLINE=1
export JAX_PLATFORMS=cuda                  # fail rather than fall back to the CPU
export XLA_PYTHON_CLIENT_PREALLOCATE=false # PyTorch shares the card
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
PYTHONPATH=$(cd "$(dirname "$0")/.." && pwd)${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPATH

# The limits add up to less than 8 minutes. Results are saved as they come, so a run that is cut off keeps them.
status=0
bench() {
  local seconds=$1 size=$2 model=$3
  local command=(timeout --kill-after=5 "$seconds" "$python" -m hrl_jax bench credit "--model=random:$model"
    "--output=$output/$size" --estimators=pairwise --noparts --repeats=7)
  if $dry_run; then
    printf '%q ' "${command[@]}"
    echo
  elif ! "${command[@]}"; then
    echo "The $size benchmark failed or passed its $seconds seconds. What it finished is in $output/$size." >&2
    status=1
  fi
}

bench 200 1B meta-llama/Llama-3.2-1B-Instruct
bench 260 8B meta-llama/Llama-3.1-8B-Instruct
exit $status
