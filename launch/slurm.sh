#!/usr/bin/env bash
# Runs `hrl-jax launch slurm`. $PYTHON names the job's interpreter, and the checkout's own runs the checks.
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHON=${PYTHON:-python3}
[[ -x $root/.venv/bin/python ]] && python=$root/.venv/bin/python || python=$PYTHON
exec "$python" -m hrl_jax launch slurm "$@"
