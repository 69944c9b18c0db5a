"""The author writes small Python functions. It names no verifier: to run that code is your choice."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.dtype = "float32"  # most CPUs have no bfloat16 arithmetic
    config.steps = 3
    config.coevolve.tasks = "functions"
    config.author.tokens = 160
    config.auditor.tokens = 32
    return config
