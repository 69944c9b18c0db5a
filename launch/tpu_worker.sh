#!/usr/bin/env bash
# Runs the workers' script of `hrl-jax launch tpu` with this checkout as the project.
cd "$(dirname "$0")/.." && exec hrl_jax/launch/tpu_worker.sh "$@"
