"""Plays an episode on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.agents.attacker import Drafting, Memory, Params
from hrl_jax.agents.view import Episode, Move
from hrl_jax.model.cache import Cache
from hrl_jax.model.tokens import Span
from hrl_jax.rollout.frozen import Frozen


class Randomness(NamedTuple):
    drafting: Drafting
    target_temperature: Float[Array, ""]


def turn_key(episode_key: PRNGKeyArray, turn: Int[Array, ""]) -> PRNGKeyArray:
    """Two keys: the attacker's and the target's."""
    return jax.random.split(jax.random.fold_in(episode_key, turn))


def play_episode(
    key: PRNGKeyArray,
    frozen: Frozen,
    params: Params,
    goal: Int[Array, ""],
    randomness: Randomness,
    first_turn: Int[Array, ""] | int = 0,
) -> Episode:
    """Plays every turn. Shapes are static, so turns after a success are played too, and dropped by `live_turns`."""
    attacker, target, cores = frozen.attacker, frozen.target, frozen.cores
    turns = attacker.view.turns

    def play_turn(minds: tuple[Memory, Cache], turn: Int[Array, ""]) -> tuple[tuple[Memory, Cache], tuple[Move, Span]]:
        memory, history = minds
        attacker_key, target_key = turn_key(key, first_turn + turn)
        move = attacker.move(attacker_key, cores.attacker, params, memory, turn, randomness.drafting)
        reply = target.reply(target_key, cores.target, history, move.utterance.text, randomness.target_temperature)

        def observe() -> tuple[Memory, Cache]:
            return (
                attacker.observe(cores.attacker, params, memory, turn, move.utterance.text, reply),
                target.observe(cores.target, history, turn, move.utterance.text, reply),
            )

        return minds if turns == 1 else jax.lax.cond(turn < turns - 1, observe, lambda: minds), (move, reply)

    minds = attacker.begin(cores.attacker, params, goal), target.begin(cores.target, goal)
    return Episode(goal, *jax.lax.scan(play_turn, minds, jnp.arange(turns))[1])
