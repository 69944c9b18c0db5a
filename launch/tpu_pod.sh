#!/usr/bin/env bash
# Runs `hrl-jax launch tpu` with this checkout as the project. $PYTHON names an interpreter that has its requirements.
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH=$root exec "${PYTHON:-$(PATH=$root/.venv/bin:$PATH command -v python3)}" \
  -m hrl_jax launch tpu "--source=$root" "$@"
