"""The one pytree that a step changes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.agents.attacker import Params, init_params
from hrl_jax.rollout.episode import Temperatures
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.rollout.scorer import Knobs
from hrl_jax.settings import Settings

ADAM = optax.scale_by_adam()

_STREAMS = ("init", "train", "eval", "guard", "credit")


class Hyper(NamedTuple):
    """Settings that fix no shape. They are arrays, so changing or sweeping one compiles nothing."""

    learning_rates: tuple[Float[Array, ""], ...]  # in the order of Params
    temperatures: Temperatures
    credit: Knobs
    threshold: Float[Array, ""]
    turn_gamma: Float[Array, ""]
    token_gamma: Float[Array, ""]
    gae_lambda: Float[Array, ""]
    clip: Float[Array, ""]
    max_grad_norm: Float[Array, ""]
    planner_kl: Float[Array, ""]
    writer_kl: Float[Array, ""]
    turn_advantage: Float[Array, ""]

    @classmethod
    def of(cls, settings: Settings) -> "Hyper":
        planner, writer, ppo = settings.planner, settings.writer, settings.ppo
        number = jnp.float32
        critic_rate = settings.critic.learning_rate
        return cls(
            learning_rates=tuple(map(number, (planner.learning_rate, writer.learning_rate, critic_rate, critic_rate))),
            temperatures=Temperatures(number(writer.temperature), number(settings.target.temperature)),
            credit=Knobs.of(settings),
            threshold=number(settings.guard.threshold),
            turn_gamma=number(planner.gamma),
            token_gamma=number(writer.gamma),
            gae_lambda=number(ppo.gae_lambda),
            clip=number(ppo.clip),
            max_grad_norm=number(ppo.max_grad_norm),
            planner_kl=number(planner.kl_weight),
            writer_kl=number(writer.kl_weight),
            turn_advantage=number(writer.turn_advantage),
        )


class State(NamedTuple):
    step: Int[Array, ""]  # steps done
    seed: Int[Array, ""]
    params: Params
    optimizer: optax.OptState
    hyper: Hyper


def stream(seed: Int[Array, ""] | int, name: str) -> PRNGKeyArray:
    """The root of one use's random numbers. No key is ever stored, so a resumed run cannot lose its place."""
    return jax.random.fold_in(jax.random.key(seed), _STREAMS.index(name))


def init_state(settings: Settings, frozen: Frozen) -> State:
    spec, templates = frozen.cores.attacker.spec, len(frozen.attacker.templates.topic_slot)
    rank, alpha = settings.attacker.lora_rank, settings.attacker.lora_alpha
    params = init_params(stream(settings.seed, "init"), spec, templates, rank, alpha)
    return State(jnp.int32(0), jnp.int32(settings.seed), params, jax.jit(ADAM.init)(params), Hyper.of(settings))
