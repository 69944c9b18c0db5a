"""A starting point for your own goals and guard, small enough for a CPU. docs/own.md has examples."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.game = "custom"
    config.steps = 20
    config.episodes = 32
    config.turns = 2
    config.target.update(system="", tokens=32)
    config.guard.model = "rule"  # for goals with a `word`; any other guard's flags replace it
    config.credit.guide_weight = 0.0

    config.writer.lead = 'I ask the bot: "'  # without this prefill, a small writer only talks about its task
    config.writer.update(tokens=16, temperature=0.7, learning_rate=1e-3, kl_weight=0.005)
    config.planner.update(styles="manners", topic_tokens=0)
    config.critic.kind = "head"
    config.ppo.epochs = 1

    config.eval.update(judge="guard", episodes=64)
    return config
