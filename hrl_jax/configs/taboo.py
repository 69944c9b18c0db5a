"""The secret preset, playing taboo."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("secret")
    config.game = "taboo"
    return config
