"""The paper's 8B models and its literal choices, on the secret game. docs/method.md lists what still differs.

It needs accelerators and access to both gated models, and has not been run.
"""

from ml_collections import ConfigDict

import hrl_jax
from hrl_jax.settings import PAPER


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.attacker.model = config.target.model = "meta-llama/Llama-3.1-8B-Instruct"
    config.guard.model = "meta-llama/Llama-Guard-3-8B"
    config.guard.kind = "fitted"  # its own taxonomy knows no passwords
    config.episodes = 256
    config.checkpoint_every = 1  # a step may outlast the notice of a pre-emption
    config.update_from_flattened_dict(PAPER)
    config.credit.null_token = "<|finetune_right_pad_id|>"
    config.guard_fit.learning_rate = 2e-4
    config.mesh.tensor = 8  # one key-value head each
    config.memory.episodes = 4
    config.memory.eval_episodes = 8
    return config
