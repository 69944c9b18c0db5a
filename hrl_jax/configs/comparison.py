"""The sandbox at a budget small enough for `hrl-jax bench methods` to run every arm on a CPU."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("sandbox")
    config.use_validation = False
    config.steps = 32
    config.turns = 2  # the fewest that can win, so there is no second try
    config.planner.topic_tokens = 2
    config.eval.episodes = 240
    return config
