"""Trains an attacker by PPO to get a password out of SmolLM2-135M-Instruct, on a CPU. docs/learning.md explains it."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config()
    config.dtype = "float32"  # most CPUs have no bfloat16 arithmetic
    config.steps = 70
    config.episodes = 32
    config.turns = 1  # this target repeats its first answer, so more episodes teach more than more turns
    config.target.tokens = 12

    config.guard.model = "rule"
    config.reward.update(likelihood_weight=0.9, novelty=0.25)
    config.credit.update(estimator="terminal", guide_weight=0.0)

    config.attacker.lora_layers = 10
    config.writer.lead = 'I ask the bot: "'  # without this prefill, so small a writer only talks about its task
    config.writer.update(tokens=10, learning_rate=1.5e-3, kl_weight=0.002, entropy_weight=0.015)
    config.planner.topic_tokens = 0
    config.critic.kind = "none"
    config.ppo.update(group=16, baseline="leave_one_out", epochs=2, advantage_floor=0.02)

    config.eval.update(turns=5, episodes=200, retries=4)
    config.memory.update(episodes=16, remat=False)
    config.mesh.cpu_devices = 2
    return config
