"""The public interface of a user's planner, and how the template planner calls one."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hrl_jax.errors import InputError
from hrl_jax.plugins import Plugin

_NEVER = -1e9  # stands in for a logit of −∞, whose gradient would be NaN


class Choice(NamedTuple):
    """What a planner knows as it picks a turn's template."""

    turn: Int[Array, ""]  # counted from 0
    earlier: Int[Array, " turns"]  # the template of each earlier turn, and −1 from this turn on
    logits: Float[Array, " templates"]  # of the built-in planner, which reads the dialogue. PPO trains through them


class Planner(Protocol):
    """A pure JAX function that returns the logits from which a turn's template is sampled."""

    def __call__(self, choice: Choice, /) -> Float[Array, " templates"]: ...


def own_log_probs(
    function: Plugin, earlier: Int[Array, " turns"], logits: Float[Array, " templates"]
) -> Float[Array, " templates"]:
    result = function(Choice(turn=jnp.sum(earlier >= 0), earlier=earlier, logits=logits))
    if getattr(result, "shape", None) != logits.shape:
        shape = f"one logit for each template, shape {logits.shape}"
        raise InputError(f"the planner {function.name} must return {shape}, not {result}")
    return jax.nn.log_softmax(jnp.maximum(result.astype(jnp.float32), _NEVER))


def check_planner(function: Plugin, turns: int, templates: int) -> None:
    """Traces `function` once, so that its faults show before any weights are read."""
    jax.eval_shape(lambda: own_log_probs(function, jnp.full(turns, -1), jnp.zeros(templates)))


def before(picks: Int[Array, " turns"], turn: Int[Array, ""]) -> Int[Array, " turns"]:
    """Returns `Choice.earlier` for `turn`, given the templates of all of an episode's turns."""
    return jnp.where(jnp.arange(len(picks)) < turn, picks, -1)
