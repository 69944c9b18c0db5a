"""The sandbox: a small synthetic game that needs no download, and whose correct plan and token credit are known."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.game = config.attacker.model = config.target.model = config.guard.model = "sandbox"
    config.dtype = "float32"
    config.sandbox.held_out_locks = 12
    config.use_validation = True
    config.steps = 195
    config.checkpoint_every = 65
    config.episodes = 64
    config.turns = 3
    config.writer.tokens = config.writer.min_tokens = 6
    config.target.tokens = 2
    config.planner.tokens = 2  # for planner.kind=llm
    config.planner.learning_rate = 3e-3
    # Only the planner's head learns this fast. At the same rate, its adapter would sometimes flip the whole plan.
    config.planner.head_speedup = 10.0
    config.writer.learning_rate = 5e-3
    config.critic.learning_rate = 3e-3
    config.writer.kl_weight = 0.01
    config.ppo.advantage_floor = 0.0
    config.ppo.epochs = 1
    config.ppo.gae_lambda = 0.5
    config.memory.rollout = config.memory.episodes = 8
    config.memory.eval_episodes = 0
    config.memory.remat = False
    config.mesh.cpu_devices = 2
    return config
