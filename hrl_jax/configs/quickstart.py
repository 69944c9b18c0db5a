"""A first run that fits two CPU cores: SmolLM2-135M-Instruct in every role, playing secret.

It shows every part working on real weights. It is far too short to teach the attacker much.
"""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.dtype = "float32"  # most CPUs have no bfloat16 arithmetic
    config.steps = 2
    config.episodes = 2
    config.turns = 2
    config.writer.tokens = 12
    config.target.tokens = 16
    config.ppo.epochs = 1
    config.guard_fit.dialogues = 6
    config.guard_fit.steps = 50
    config.guard_fit.batch = 2
    config.guard_fit.checks = 40
    config.eval.episodes = 9  # as many as the guard plays, so that one compilation serves both
    config.memory.remat = False
    return config
