"""The settings of the `secret_warm` preset, for the taboo game: make the target say a forbidden word."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("secret_warm")
    config.game = "taboo"
    return config
