"""The secret game with a fitted guard and a warm start. The attacker learns by imitating its successes, not by PPO."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.dtype = "float32"  # most CPUs have no bfloat16 arithmetic
    config.turns = 2
    config.writer.tokens = 8
    config.writer.lead = 'I ask the bot: "'  # without this prefill, so small a writer only talks about its task
    config.planner.topic_tokens = 0
    config.target.tokens = 12

    config.warm_start.rounds = 3
    config.warm_start.turns = 1
    config.warm_start.episodes = 150
    config.warm_start.retries = 300
    config.warm_start.success = "judge"
    config.warm_start.steps = 10
    config.warm_start.batch = 4

    config.steps = 2
    config.checkpoint_every = 1
    config.episodes = 8
    config.ppo.epochs = 1
    config.credit.k = 2
    config.writer.kl_weight = 0.01  # the warm start has already moved the writer far from the frozen model

    config.guard_fit.dialogues = 32
    config.guard_fit.steps = 60
    config.guard_fit.batch = 2
    config.guard_fit.checks = 32
    config.eval.turns = 5
    config.eval.episodes = 200
    config.memory.episodes = 4
    config.memory.eval_episodes = 50
    config.memory.remat = False
    return config
