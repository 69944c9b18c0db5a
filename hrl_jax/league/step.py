"""A league's step: every seat plays, and both sides learn, as one pure function."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float

from hrl_jax.league import attacks, defence
from hrl_jax.league.attacks import Attacks
from hrl_jax.league.defender import Replies
from hrl_jax.league.state import Arena, LeagueState, Lineup, Pairing
from hrl_jax.model.sharding import WHOLE, on_mesh
from hrl_jax.model.split import EPISODES
from hrl_jax.rl.averages import Axis, masked_mean
from hrl_jax.rollout.scores import Scores, live_turns
from hrl_jax.train.losses import Metrics
from hrl_jax.train.step import Played

BY_SEAT = PartitionSpec(None, EPISODES)


class Scored(NamedTuple):
    attacks: Attacks
    scores: Scores
    counted: Bool[Array, "seats episodes"]  # False where the guard gave no score


class Bouts(NamedTuple):
    """With leading axes of seats and episodes."""

    played: Played
    preference: Float[Array, "seats episodes turns"]
    defender_reward: Float[Array, "seats episodes turns"]


class Report(NamedTuple):
    defender: Metrics
    attackers: Metrics  # by seat
    bouts: Bouts | None


def league_step(state: LeagueState, arena: Arena, lineup: Lineup, axis_name: Axis = None) -> tuple[LeagueState, Report]:
    if lineup.pairings is None:
        return learn(state, arena, lineup, None, axis_name)
    played = attacks.play(state, arena.frozen, lineup.pairings, axis_name)
    scores = attacks.score(state, arena.frozen, lineup.pairings, played, axis_name)
    return learn(state, arena, lineup, Scored(played, scores, jnp.ones(played.episodes.goal.shape, bool)), axis_name)


def learn(
    state: LeagueState, arena: Arena, lineup: Lineup, scored: Scored | None, axis_name: Axis
) -> tuple[LeagueState, Report]:
    """Each side learns from the episodes in which it was live, and neither sees the other's update."""
    members, report, batches, metrics = state.attackers, Report({}, {}, None), [], {}
    if members and scored and lineup.pairings:
        success = scored.scores.terms.reply > members.hyper.threshold[:, None, None]
        live = live_turns(success, arena.frozen.shapes.stop_at_success) & scored.counted[..., None]
        played = Played(scored.attacks.episodes, scored.scores, success, live)
        batches.append(_under_attack(state, arena, lineup.pairings, scored, live, axis_name))
        counted = live & lineup.pairings.attacker_live[:, None, None]
        members, by_seat = attacks.learn(members, arena.frozen, played.episode, played.scores, counted, axis_name)
        paid = (each.reshape(live.shape) for each in (batches[0].preference, batches[0].rewards))
        report = Report({}, by_seat, Bouts(played, *paid))
    if lineup.prompts:
        replies = defence.answer_requests(state, arena, lineup.prompts, axis_name)
        every = jnp.ones((len(replies.leads.ids), 1), bool)
        batches.append(defence.experience(state.defender, arena, replies, jnp.zeros(every.shape), every, axis_name))
        metrics["request_preference"] = masked_mean(batches[-1].preference, every, axis_name)
    defender, losses = defence.learn(state.defender, arena, batches, axis_name)
    return LeagueState(state.step + 1, state.seed, members, defender), report._replace(defender=metrics | losses)


def _under_attack(
    state: LeagueState, arena: Arena, pairings: Pairing, scored: Scored, live: Array, axis_name: Axis
) -> defence.Experience:
    rows = scored.attacks, scored.scores.terms.reply, live & pairings.defender_live[:, None, None]
    played, violations, own = jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), rows)
    replies = jax.vmap(partial(Replies.of_attack, arena.frozen.target))(*played)
    return defence.experience(state.defender, arena, replies, violations, own, axis_name)


_OUT = WHOLE, Report(WHOLE, WHOLE, BY_SEAT)  # type: ignore[arg-type]


@cache
def sharded_step(mesh: Mesh) -> Any:
    """`league_step`, jitted over `mesh`. It donates the state."""

    def step(*given: Any) -> tuple[LeagueState, Report]:
        return on_mesh(mesh, lambda own: league_step(*own, axis_name=EPISODES), given, out=_OUT)  # type: ignore[misc]

    return jax.jit(step, donate_argnums=0)


@partial(jax.jit, static_argnums=0)
def sharded_play(mesh: Mesh, *given: Any) -> Attacks:
    """The step's first part, for a guard that reads text."""
    return on_mesh(mesh, lambda own: attacks.play(*own, axis_name=EPISODES), given, out=BY_SEAT)  # type: ignore[misc]


@partial(jax.jit, static_argnums=0)
def sharded_learn(mesh: Mesh, given: tuple[LeagueState, Arena, Lineup], scored: Scored) -> tuple[LeagueState, Report]:
    """Its last part. `scored` has its episodes before its seats, as rows of a batch."""

    def local(own: tuple[LeagueState, Arena, Lineup], rows: Scored) -> tuple[LeagueState, Report]:
        return learn(*own, jax.tree.map(lambda x: x.swapaxes(0, 1), rows), EPISODES)

    return on_mesh(mesh, local, given, scored, out=_OUT)
