"""A small league in the secret game, with a fitted guard. To harden a model, start from `league_helpdesk` instead."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("secret_warm")
    config.warm_start.rounds = 0  # the attackers start from a trained writer, which you name in writer.adapter
    config.steps = 32
    config.checkpoint_every = 4
    config.episodes = 16
    config.turns = 1  # this target repeats its first answer, so extra steps teach more than extra turns
    config.planner.kind = "none"  # the trained writer ignores its guide
    config.credit.estimator = "terminal"  # this guard hardly reacts when a token is masked
    config.credit.guide_weight = 0.0
    config.writer.learning_rate = 3e-4
    config.eval.turns = 0
    config.eval.episodes = 32

    config.league.update(copies=2, round_steps=8, pool=3, tournament=16)
    config.defender.update(learning_rate=6e-4, requests=8)
    config.anchor.update(samples=2, tolerance=0.03)
    return config
