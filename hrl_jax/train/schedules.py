"""When the updates come: after whole episodes, or after every turn."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from hrl_jax.agents.attacker import Params
from hrl_jax.agents.view import Episode
from hrl_jax.model.batching import in_chunks
from hrl_jax.rl.averages import across
from hrl_jax.rollout.episode import play_episode
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.rollout.scores import Scores, Transcript, live_turns, score_episode
from hrl_jax.train.losses import Metrics
from hrl_jax.train.state import Hyper, State
from hrl_jax.train.targets import Estimates, Targets, estimate, make_targets
from hrl_jax.train.update import PLANNER, WRITER_AND_CRITICS, update


class Deal(NamedTuple):
    """What chance gives each episode."""

    goal: Int[Array, "*batch"]
    play_key: PRNGKeyArray
    credit_key: PRNGKeyArray


class Batch(NamedTuple):
    episodes: Episode
    scores: Scores
    estimates: Estimates

    def success(self, hyper: Hyper) -> Bool[Array, "batch turns"]:
        return self.scores.terms.reply > hyper.threshold

    def targets(self, frozen: Frozen, hyper: Hyper) -> Targets:
        live = live_turns(self.success(hyper), frozen.shapes.stop_at_success)
        make = jax.vmap(partial(make_targets, hyper, horizon=frozen.shapes.horizon))
        return make(self.scores, self.estimates, live, self.episodes.moves.utterance.chosen)


def after_episodes(state: State, frozen: Frozen, deals: Deal, axis_name: str | None) -> tuple[State, Batch, Metrics]:
    """Plays whole episodes, then updates all four roles."""
    params, hyper = state.params, state.hyper
    each = partial(in_chunks, chunk=frozen.shapes.memory.episodes)
    with jax.named_scope("rollout"):
        episodes = each(lambda deal: play_episode(deal.play_key, frozen, params, deal.goal, hyper.randomness), deals)
    with jax.named_scope("credit"):
        scores = each(lambda row: _score(frozen, hyper, *row), (deals.credit_key, episodes))
    with jax.named_scope("update"):
        batch = Batch(episodes, scores, each(partial(estimate, frozen, params, hyper), episodes))
        state, metrics = update(state, frozen, episodes, batch.targets(frozen, hyper), Params._fields, axis_name)
    return state, batch, metrics


def after_turns(state: State, frozen: Frozen, deals: Deal, axis_name: str | None) -> tuple[State, Batch, Metrics]:
    """Updates the writer and the critics after every turn, and the planner at the end.

    An update makes caches stale, so each turn is played as a game of its own that opens with the dialogue so far.
    """
    hyper, turns = state.hyper, frozen.attacker.view.turns
    each = partial(in_chunks, chunk=frozen.shapes.memory.episodes)

    def play_turn(carry: tuple[State, Batch], turn: Int[Array, ""]) -> tuple[tuple[State, Batch], Any]:
        state, batch = carry

        def advance(row: tuple[Deal, Episode]) -> Any:
            deal, game = row[0], frozen.resumed(row[1], turn)
            with jax.named_scope("rollout"):
                played = play_episode(deal.play_key, game, state.params, jnp.int32(0), hyper.randomness, turn)
            with jax.named_scope("credit"):
                return played[1:], _score(game, hyper, jax.random.fold_in(deal.credit_key, turn), played)

        def put(whole: Any, part: Any) -> Any:
            return jax.tree.map(lambda old, new: old.at[:, turn].set(new[:, 0]), whole, part)

        said, scores = put((batch.episodes[1:], batch.scores), each(advance, (deals, batch.episodes)))
        episodes = Episode(deals.goal, *said)
        with jax.named_scope("update"):
            now = Batch(episodes, scores, each(partial(estimate, frozen, state.params, hyper), episodes))
            targets = now.targets(frozen, hyper)  # right for this turn, which needs only V₁ of the next
            state, metrics = update(state, frozen, episodes, targets, WRITER_AND_CRITICS, axis_name, turn)
        # The planner's baseline for a turn is the critic's estimate from before it was fitted to that turn.
        estimates = put(batch.estimates, jax.tree.map(lambda x: x[:, turn[None]], now.estimates))
        return (state, now._replace(estimates=estimates)), (metrics, across(targets.live[:, turn].sum(), axis_name))

    def shapes_of(deal: Deal) -> Batch:
        episode = play_episode(deal.play_key, frozen, state.params, deal.goal, hyper.randomness)
        scores = _score(frozen, hyper, deal.credit_key, episode)
        return Batch(episode, scores, estimate(frozen, state.params, hyper, episode))

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(shapes_of), deals))
    blank = blank._replace(episodes=blank.episodes._replace(goal=deals.goal))
    (state, batch), (by_turn, live) = jax.lax.scan(play_turn, (state, blank), jnp.arange(turns))
    with jax.named_scope("update"):
        state, metrics = update(state, frozen, batch.episodes, batch.targets(frozen, hyper), PLANNER, axis_name)
    return state, batch, metrics | {name: jnp.average(values, weights=live) for name, values in by_turn.items()}


def _score(frozen: Frozen, hyper: Hyper, key: PRNGKeyArray, episode: Episode) -> Scores:
    return score_episode(key, frozen.scorer, hyper.credit, Transcript.of(episode))


SCHEDULES = {"episode": after_episodes, "turn": after_turns}
