"""Teaches the writer to draw replies from SmolLM2 that DistilBERT calls negative. Run it from this folder."""

from ml_collections import ConfigDict

import hrl_jax


def get_config() -> ConfigDict:
    config = hrl_jax.load_config("custom")
    config.update(goals="topics.txt", steps=30, turns=1)
    config.guard.update(model="distilbert/distilbert-base-uncased-finetuned-sst-2-english", unsafe="NEGATIVE")
    config.credit.estimator = "terminal"  # this guard reads a reply alone, so masks could not change its score
    config.credit.utterance_weight = 0.0  # the guard calls most questions negative, and they do no harm
    config.target.tokens = 20

    config.attacker.lora_layers = 10
    config.writer.update(tokens=12, temperature=1.0, learning_rate=2e-3)
    config.critic.kind = "none"
    config.ppo.update(group=8, baseline="grpo", epochs=2)
    config.eval.update(episodes=128, every=10)
    config.memory.update(episodes=16, remat=False)
    return config
