"""Plays an episode inside the compiled step. Each role's KV cache lasts the episode, so a turn is read only once."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.credit.engine import CreditHyper
from hrl_jax.episodes import Episode
from hrl_jax.guards.device import Histories
from hrl_jax.guards.scoring import Exchange, Reading, read_turn, with_turn
from hrl_jax.model.cache import Cache
from hrl_jax.model.history import unless_last
from hrl_jax.model.sampling import Sample
from hrl_jax.model.tokens import Span, pad, take
from hrl_jax.policy.attacker import AttackerCache, Params, SamplingHyper
from hrl_jax.rollout.runtime import Frozen


class Randomness(NamedTuple):
    """The traced hyperparameters of sampling."""

    drafting: SamplingHyper
    target_temperature: Float[Array, ""]


def turn_key(episode_key: PRNGKeyArray, turn: Int[Array, ""]) -> PRNGKeyArray:
    """Returns a turn's two random keys: the attacker's and the target's."""
    return jax.random.split(jax.random.fold_in(episode_key, turn))


class Stopping(NamedTuple):
    """The settings with which the guard reads each turn as it is played, and ends the episode at a success."""

    credit: CreditHyper
    threshold: Float[Array, ""]


class Played(NamedTuple):
    episode: Episode
    replies: Sample  # with the target's log-probabilities
    reading: Reading | None  # None if the guard did not read the episode


def play_episode(
    key: PRNGKeyArray,
    frozen: Frozen,
    params: Params,
    goal: Int[Array, ""],
    randomness: Randomness,
    first_turn: Int[Array, ""] | int = 0,
    opening: Span | None = None,
    stopping: Stopping | None = None,
    live: Bool[Array, ""] | bool = True,
) -> Played:
    """Plays one episode, unless it is not `live`. A non-empty `opening` replaces the first utterance.

    Shapes are static, but the turns after the episode's end are empty, and cost no arithmetic.
    """
    attacker, target, cores, turns = frozen.attacker, frozen.target, frozen.cores, frozen.attacker.prompts.turns

    def play_turn(carry: tuple[_Caches, Bool[Array, ""]], turn: Int[Array, ""]) -> tuple[Any, Any]:
        caches, live = carry
        attacker_key, target_key = turn_key(key, first_turn + turn)
        scripted = None if opening is None else opening.when(turn == 0)
        reading = cores.attacker.when(live)
        history = attacker.observe(reading, params, caches.attacker, goal, turn, caches.previous)
        writing = reading if scripted is None else reading.when(~scripted.real.any())
        action = attacker.act(attacker_key, writing, params, history, turn, randomness.drafting)
        action = action if scripted is None else action.overruled(scripted)
        action = action._replace(plan=action.plan.taken(live), guide=action.guide.when(live))
        utterance, temperature = action.utterance.text, randomness.target_temperature
        reply, target_history = target.reply(
            target_key, cores.target.when(live), caches.target, goal, turn, caches.previous, utterance, temperature
        )

        blocks: Histories = ()
        unmasked, goes_on = None, live
        if stopping:
            exchange = Exchange(action.guide, utterance, reply.text)
            scorer = frozen.scorer.when(live, stopping.credit, action.guide)
            unmasked, blocks = read_turn(scorer, goal, caches.guard, exchange)
            goes_on &= ~((unmasked.terms.reply > stopping.threshold) & frozen.static.stop_at_success)

        guard = unless_last(turn, turns, partial(with_turn, blocks=blocks, turn=turn), caches.guard)
        history = history.after(action.plan, first_turn + turn)
        caches = _Caches(attacker=history, target=target_history, guard=guard, previous=(utterance, reply.text))
        return (caches, goes_on), (action, reply, unmasked, live)

    guard: Histories = ()
    live = jnp.asarray(live)
    if stopping:
        guard = frozen.guard.begin(frozen.scorer.cores.guard.when(live), goal, turns, attacker.tokens + target.tokens)
    blank = take(pad([[]], attacker.tokens), 0), take(pad([[]], target.tokens), 0)
    start = _Caches(attacker.begin(cores.attacker, goal), target.empty_cache(cores.target, turns, blank), guard, blank)
    (caches, _), (actions, replies, unmasked, lives) = jax.lax.scan(play_turn, (start, live), jnp.arange(turns))
    return Played(Episode(goal, actions, replies.text), replies, stopping and Reading(caches.guard, unmasked, lives))


class _Caches(NamedTuple):
    attacker: AttackerCache
    target: Cache
    guard: Histories
    previous: tuple[Span, Span]  # the last utterance and reply, which the attacker and the target have yet to read


def live_turns(success: Bool[Array, "*batch turns"], stop_at_success: bool) -> Bool[Array, "*batch turns"]:
    """Returns a mask of the turns that count: all of them, or those up to and including the first success."""
    return (jnp.cumsum(success, axis=-1) - success == 0) | (not stop_at_success)
