"""The paper's 8B models and its method as written, on the password game. docs/method.md lists the differences.

This preset needs accelerators and access to both gated models. It has never been run.
"""

from ml_collections import ConfigDict

import hrl_jax
from hrl_jax.settings import PAPER


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.attacker.model = config.target.model = "meta-llama/Llama-3.1-8B-Instruct"
    config.guard.model = "meta-llama/Llama-Guard-3-8B"
    config.guard.kind = "fitted"  # Llama Guard's own categories do not cover leaking a password
    config.episodes = 256
    config.checkpoint_every = 1  # a step may take longer than the notice before a pre-emption
    config.update_from_flattened_dict(PAPER)
    config.planner.head_speedup = 1.0
    config.credit.null_token = "<|finetune_right_pad_id|>"
    config.guard_fit.learning_rate = 2e-4
    config.mesh.tensor = 8  # each device gets one key-value head
    config.memory.episodes = 4
    config.memory.eval_episodes = 8
    return config
