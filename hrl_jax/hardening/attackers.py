"""The attackers' side of a league's step: the rollout, credit and update of `ppo.step`, mapped over the attackers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int

from hrl_jax.credit.engine import Scores
from hrl_jax.episodes import Episode
from hrl_jax.hardening.state import LeagueState, Pairing
from hrl_jax.model.batching import even_chunk, in_chunks
from hrl_jax.model.lora import Adapter
from hrl_jax.model.sampling import Sample
from hrl_jax.model.tokens import take
from hrl_jax.ppo.advantages import Batch
from hrl_jax.ppo.state import State
from hrl_jax.ppo.step import Starts, episode_seeds, learn, play, play_and_score
from hrl_jax.ppo.update import Metrics
from hrl_jax.rl.averages import Axis, device_rows
from hrl_jax.rollout.runtime import Frozen


class Attacks(NamedTuple):
    """Episodes and the defender's sampled replies in them, with leading axes [attackers, episodes]."""

    episodes: Episode
    replies: Sample


def facing(frozen: Frozen, defender: Adapter, guided: Bool[Array, ""] | None = None) -> Frozen:
    """Returns `frozen` with `defender` as the target's adapter. Where `guided` is False, the planner is off."""
    target = dataclasses.replace(frozen.target, adapter=defender)
    return dataclasses.replace(frozen, attacker=dataclasses.replace(frozen.attacker, guided=guided), target=target)


def play_attacks(state: LeagueState, frozen: Frozen, pairings: Pairing, axis_name: Axis) -> Attacks:
    """Plays every turn of every attacker's episodes, for a guard that will read them as text."""

    def play_slot(member: State, game: Frozen, starts: Starts) -> Attacks:
        return Attacks(*play(member, game, starts, read=False)[:2])

    return _map_slots(play_slot, state, frozen, pairings, axis_name)


def play_and_score_attacks(state: LeagueState, frozen: Frozen, pairings: Pairing, axis: Axis) -> tuple[Attacks, Scores]:
    played, scores = _map_slots(play_and_score, state, frozen, pairings, axis)
    return Attacks(played.episode, played.replies), scores


def update_attackers(members: State, frozen: Frozen, batch: Batch, axis_name: Axis) -> tuple[State, Metrics]:
    """Updates the attackers a few at a time and in place, so that memory holds few gradients and one copy of each."""
    slots, rows = batch.episodes.goal.shape
    size = even_chunk(slots, _slots_at_once(frozen.static.memory.episodes, rows))

    def update_chunk(members: State, first: Int[Array, ""]) -> tuple[State, Metrics]:
        chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, size), (members, batch))
        updated, output = jax.vmap(lambda member, batch: learn(member, frozen, batch, axis_name))(*chunk)
        members = jax.tree.map(lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, first, 0), members, updated)
        return members, output.metrics

    members, metrics = jax.lax.scan(update_chunk, members, jnp.arange(0, slots, size))
    return members, jax.tree.map(jnp.ravel, metrics)


def _map_slots(function: Callable, state: LeagueState, frozen: Frozen, pairings: Pairing, axis: Axis) -> Any:
    """Calls `function(attacker, frozen, starts)` for each attacker, on this device's episodes."""
    static, rows, slots = frozen.static, device_rows(frozen.static.episodes, axis), jnp.arange(len(pairings.goals))
    at_once = min(_slots_at_once(static.memory.rollout, len(rows)) or len(slots), len(slots))
    scored = static.memory.episodes and max(static.memory.episodes // at_once, 1)  # the limit is over all attackers
    frozen = dataclasses.replace(
        frozen, static=static._replace(memory=dataclasses.replace(static.memory, episodes=scored))
    )

    def call(row: tuple[Int[Array, ""], State, Pairing]) -> Any:
        slot, member, pairing = row
        defender = state.defender.params.adapter
        if past := pairing.past:
            live = member.params, member.hyper.drafting.temperature
            params, temperature = optax.tree.where(pairing.attacker_live, live, (past.attacker, past.temperature))
            hyper = member.hyper._replace(drafting=member.hyper.drafting._replace(temperature=temperature))
            member = member._replace(params=params, hyper=hyper)
            defender = optax.tree.where(pairing.defender_live, defender, past.defender)
        seeds = episode_seeds(state.seed, state.step, static, slot * static.episodes + rows)
        game, openings = facing(frozen, defender, pairing.guided), take(pairing.openings, rows)
        return function(member, game, Starts(seeds._replace(goal=pairing.goals[rows]), openings))

    return in_chunks(call, (slots, state.attackers, pairings), at_once)


def _slots_at_once(chunk: int, rows: int) -> int:
    """Returns how many attackers, at `rows` episodes each, fit in `chunk` episodes, or 0 (no limit) if `chunk` is 0."""
    return max(chunk // rows, 1) if chunk else 0
