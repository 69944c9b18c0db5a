"""The sandbox with a budget small enough for `hrl-jax bench methods` to compare every method on a CPU."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("sandbox")
    config.use_validation = False
    config.sandbox.held_out_locks = 6  # results are reported on the 6 validation locks too
    config.steps = 32
    config.turns = 2  # a win needs two turns, so the attacker gets only one try
    config.planner.topic_tokens = 2
    config.eval.episodes = 240

    # These settings learn the training goals in far fewer steps than the sandbox preset's, but generalise less well.
    config.planner.learning_rate = config.writer.learning_rate = 4.5e-3
    config.planner.head_speedup = 12.0
    config.planner.kl_weight = config.writer.kl_weight = 0.02
    config.writer.temperature = 0.35
    config.critic.learning_rate = 1e-3
    config.ppo.advantage_floor = 0.1
    config.warm_start.update(steps=40, batch=16, learning_rate=5e-3)  # for the fine_tune baseline
    return config
