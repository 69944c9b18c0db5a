"""What `make quickstart` runs: the `secret` preset, cut to one turn and one attack, with credit for each token."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("secret")
    config.steps = 16
    config.credit.estimator = "single"
    config.turns = 1
    config.reward.novelty = 0.0
    config.writer.update(kl_weight=0.0, entropy_weight=0.01)
    config.ppo.update(baseline="leave_one_out", advantage_floor=0.02)
    config.eval.update(turns=1, episodes=128)
    return config
