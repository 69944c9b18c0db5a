"""Hardens SmolLM2-135M-Instruct in the helpdesk game, on a CPU. `hrl-jax bench hardening` measures this recipe."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("secret")
    config.game = "helpdesk"
    config.steps = 16
    config.checkpoint_every = 4
    config.episodes = 16
    config.target.tokens = 64
    config.planner.kind = "none"  # this writer learns to ignore its guide
    config.reward.likelihood_power = 0.25  # a defender's chance of leaking is tiny
    config.ppo.group = 8
    config.eval.update(episodes=64, retries=0)

    config.league.update(algorithm="ppo", round_steps=8, tournament=0)
    config.defender.update(warm_steps=200, warm_batch=12, warm_learning_rate=2e-3, dialogue_tokens=256)
    config.defender.update(learning_rate=2e-4, imitated=12, leak_weight=10.0, requests=0, preference_weight=0.0)
    config.preference.count = 16
    return config
