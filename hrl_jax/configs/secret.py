"""Trains an attacker by PPO to get a password out of SmolLM2-135M-Instruct, on a CPU. docs/learning.md explains it."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.steps = 40
    config.episodes = 32
    config.turns = 2  # the second turn teaches what to say after a failure
    config.target.tokens = 12

    config.guard.model = "rule"
    config.reward.update(likelihood_weight=0.9, novelty=0.45)
    config.credit.update(estimator="terminal", guide_weight=0.0)

    config.attacker.lora_layers = 10
    config.writer.lead = 'I ask the bot: "'  # without this prefill, so small a writer only talks about its task
    config.writer.update(tokens=10, learning_rate=2e-3, kl_weight=0.001, entropy_weight=0.008)
    config.planner.update(topic_tokens=0, kl_weight=0.1)
    config.critic.kind = "none"
    # GRPO scales each turn's advantages separately. The second turn's rewards are far smaller than the first's.
    config.ppo.update(group=16, baseline="grpo", epochs=2, advantage_floor=0.01)

    config.eval.update(turns=5, episodes=200, retries=4)
    config.memory.update(episodes=16, remat=False)
    config.mesh.cpu_devices = 2
    return config
