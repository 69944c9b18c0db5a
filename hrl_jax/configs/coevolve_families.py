"""Co-evolves 60 system prompts that keep a secret, in 15 families. It is the default of `hrl-jax bench auditor`."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("coevolve")
    config.dtype = "bfloat16"
    config.coevolve.tasks = "secret_families"
    config.author.tokens = 48
    config.target.model = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the target's replies take most of the time
    return config
