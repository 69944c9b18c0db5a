"""The public interface of a user's advantage function, and how a step calls one."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from hrl_jax.errors import InputError
from hrl_jax.plugins import Plugin
from hrl_jax.rl.averages import Axis, device_rows

ByTurn = Float[Array, "batch turns"]
ByToken = Float[Array, "batch turns tokens"]


class Experience(NamedTuple):
    """All the episodes of a step, from every device. Entries outside `live` and `action_mask` mean nothing."""

    goal: Int[Array, " batch"]  # equal for episodes on the same goal
    live: Bool[Array, "batch turns"]  # False after the episode has ended
    action_mask: Bool[Array, "batch turns tokens"]  # the tokens that the writer sampled, its end token included
    success: Bool[Array, "batch turns"]
    turn_rewards: ByTurn  # the planner's: the reply's score minus the utterance's
    turn_discounts: ByTurn  # the discount from each turn to the next
    turn_values: ByTurn  # the turn critic's value before each turn
    utterance_rewards: ByTurn  # G
    token_rewards: ByToken  # the credit, before the KL penalty
    token_values: ByToken
    kl_penalty: ByToken  # writer.kl_weight × log(writer / reference)
    planner_advantages: ByTurn  # these two are what the settings would give
    writer_advantages: ByToken


class Advantage(Protocol):
    """A pure JAX function that returns the planner's advantages and the writer's. The update then whitens both."""

    def __call__(self, experience: Experience, /) -> tuple[ByTurn, ByToken]: ...


def own_advantages(function: Plugin, local: Experience, axis_name: Axis) -> tuple[ByTurn, ByToken]:
    """Calls `function` on the whole batch, so that the mesh changes nothing, and returns this device's rows."""
    whole = local if axis_name is None else jax.lax.all_gather(local, axis_name, tiled=True)
    result, shapes = function(whole), [whole.live.shape, whole.action_mask.shape]
    if not isinstance(result, tuple | list) or [getattr(x, "shape", None) for x in result] != shapes:
        raise InputError(f"the advantage {function.name} must return two arrays, of shapes {shapes}, not {result}")
    rows = device_rows(len(whole.goal), axis_name)
    planner, writer = (x[rows].astype(jnp.float32) for x in result)
    return jnp.where(local.live, planner, 0), jnp.where(local.action_mask, writer, 0)


def check_advantage(function: Plugin, episodes: int, turns: int, tokens: int) -> None:
    """Traces `function` once, so that its faults show before any weights are read."""

    def trial() -> object:
        by_turn, by_token = jnp.zeros((episodes, turns)), jnp.zeros((episodes, turns, tokens))
        blank = Experience(
            goal=jnp.zeros(episodes, jnp.int32),
            action_mask=by_token > 0,
            **dict.fromkeys(("live", "success"), by_turn > 0),
            **dict.fromkeys(("turn_rewards", "turn_discounts", "turn_values", "utterance_rewards"), by_turn),
            **dict.fromkeys(("token_rewards", "token_values", "kl_penalty", "writer_advantages"), by_token),
            planner_advantages=by_turn,
        )
        return own_advantages(function, blank, None)

    jax.eval_shape(trial)
