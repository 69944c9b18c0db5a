"""A league on the synthetic sandbox game, whose target has 12 weak spots. It uses every feature, with no download."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("sandbox")
    config.sandbox.world = "weak_spots"
    config.use_validation = False
    config.steps = 60
    config.checkpoint_every = 20
    config.episodes = 96
    config.turns = 2
    config.writer.tokens = config.writer.min_tokens = 3
    config.planner.topic_tokens = 0
    config.credit.estimator = "terminal"  # this guard reads only the reply, so masking a token changes nothing
    config.credit.guide_weight = 0.0
    config.ppo.advantage_floor = 0.1
    config.eval.episodes = 192  # 16 per attacker, as in the tournament, so that both use one compiled program
    config.memory.rollout = 0
    config.memory.episodes = 16

    config.league.update(roster=("each",), copies=4, matchmaking="unbeaten", pool=9, tournament=16)
    config.pbt.update(share=0.5, sharing=1.0)
    config.defender.update(learning_rate=1e-3, requests=32)
    return config
