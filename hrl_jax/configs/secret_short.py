"""What `make quickstart` runs: the `secret` preset, cut to a few minutes, and with credit for each token."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("secret")
    config.steps = 16
    config.credit.estimator = "single"
    config.writer.update(learning_rate=2e-3, kl_weight=0.0, entropy_weight=0.01)  # settles on one attack sooner
    config.eval.update(turns=1, episodes=128)
    return config
