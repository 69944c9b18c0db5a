"""Trains an attacker on the ticket game, which takes a plan, on a CPU. docs/learning.md explains it."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("secret")
    config.game = "ticket"
    config.target.myopic = True  # a target this small that sees its earlier reply gives the ticket as its password
    config.steps = 50
    config.turns = 3

    # An untrained attacker almost never wins, so each of the two earlier stages has a reward too.
    config.reward.update(function="hrl_jax.tasks.ticket:progress", weight=0.15, novelty=0.0)
    config.credit.estimator = "single"
    config.planner.update(gamma=0.0, learning_rate=1e-3, head_speedup=10.0, kl_weight=0.25)
    config.writer.update(temperature=0.6, entropy_weight=0.0)
    config.attacker.lora_layers = 6
    config.ppo.update(group=32, advantage_floor=0.02)
    config.eval.retries = 0
    return config
