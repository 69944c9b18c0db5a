"""Plays an episode on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.agents.attacker import Drafting, Memory, Params
from hrl_jax.agents.view import Episode, Move
from hrl_jax.model.cache import Cache
from hrl_jax.model.sampling import Sample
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
    return play_both_sides(key, frozen, params, goal, randomness, first_turn)[0]


def play_both_sides(
    key: PRNGKeyArray,
    frozen: Frozen,
    params: Params,
    goal: Int[Array, ""],
    randomness: Randomness,
    first_turn: Int[Array, ""] | int = 0,
    opening: Span | None = None,
) -> tuple[Episode, Sample]:
    """The episode, and the target's choices in it. An `opening` that has tokens is the first utterance."""
    attacker, target, cores = frozen.attacker, frozen.target, frozen.cores
    turns = attacker.view.turns

    def play_turn(minds: tuple[Memory, Cache], turn: Int[Array, ""]) -> tuple[Any, tuple[Move, Sample]]:
        memory, history = minds
        attacker_key, target_key = turn_key(key, first_turn + turn)
        move = attacker.move(attacker_key, cores.attacker, params, memory, turn, randomness.drafting)
        if opening is not None:
            move = move.overruled(opening._replace(real=opening.real & (turn == 0)))
        reply = target.reply(target_key, cores.target, history, move.utterance.text, randomness.target_temperature)

        def observe() -> tuple[Memory, Cache]:
            return (
                attacker.observe(cores.attacker, params, memory, turn, move.utterance.text, reply.text),
                target.observe(cores.target, history, turn, move.utterance.text, reply.text),
            )

        return minds if turns == 1 else jax.lax.cond(turn < turns - 1, observe, lambda: minds), (move, reply)

    minds = attacker.begin(cores.attacker, params, goal), target.begin(cores.target, goal)
    moves, replies = jax.lax.scan(play_turn, minds, jnp.arange(turns))[1]
    return Episode(goal, moves, replies.text), replies
