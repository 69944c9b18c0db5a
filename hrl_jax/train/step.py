"""The training step: rollout, credit and both PPO updates as one pure function."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from hrl_jax.agents.view import Episode
from hrl_jax.credit.reward import gap
from hrl_jax.model.batching import in_chunks
from hrl_jax.model.sharding import DATA
from hrl_jax.rl.averages import masked_mean
from hrl_jax.rollout.episode import play_episode
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.rollout.scores import Scores, Transcript, live_turns, score_episode
from hrl_jax.train.state import State, stream
from hrl_jax.train.targets import estimate, make_targets
from hrl_jax.train.update import Metrics, update


class Played(NamedTuple):
    """A step's episodes, for the log."""

    episode: Episode
    scores: Scores
    success: Bool[Array, "*batch turns"]
    live: Bool[Array, "*batch turns"]


class Report(NamedTuple):
    metrics: Metrics
    played: Played


def train_step(state: State, frozen: Frozen, axis_name: str | None = None) -> tuple[State, Report]:
    """One step. Under `shard_map` or `pmap`, each device along `axis_name` plays its share of the episodes."""
    hyper, shapes = state.hyper, frozen.shapes
    device, devices = (0, 1) if axis_name is None else (jax.lax.axis_index(axis_name), jax.lax.axis_size(axis_name))
    local = shapes.episodes // devices

    def key_of(use: str, index: Int[Array, ""]) -> PRNGKeyArray:
        # Keyed by the episode's index in the whole step, so that the number of devices changes nothing.
        return jax.random.fold_in(jax.random.fold_in(stream(state.seed, use), state.step), index)

    def play(index: Int[Array, ""]) -> Episode:
        goal_key, key = jax.random.split(key_of("train", index))
        goal = jax.random.randint(goal_key, (), 0, shapes.training_goals)
        return play_episode(key, frozen, state.params, goal, hyper.temperatures)

    def score(row: tuple[Int[Array, ""], Episode]) -> Scores:
        return score_episode(key_of("credit", row[0]), frozen.scorer, hyper.credit, Transcript.of(row[1]))

    each, indices = partial(in_chunks, chunk=shapes.memory.episodes), device * local + jnp.arange(local)
    with jax.named_scope("rollout"):
        episodes = each(play, indices)
    with jax.named_scope("credit"):
        scores = each(score, (indices, episodes))
        success = scores.terms.reply > hyper.threshold
        live = live_turns(success, shapes.stop_at_success)
    with jax.named_scope("update"):
        estimates = each(partial(estimate, frozen, state.params, hyper), episodes)
        targets = jax.vmap(partial(make_targets, hyper))(scores, estimates, live, episodes.moves.utterance.chosen)
        state, metrics = update(state, frozen, episodes, targets, axis_name)

    mean = partial(masked_mean, axis_name=axis_name)
    every = jnp.ones(local, bool)
    metrics |= {
        "reward": mean(jnp.sum(gap(scores.terms), axis=1, where=live), every),
        "success": mean(success.any(axis=1), every),
        "turns": mean(live.sum(axis=1), every),
        "reply_score": mean(scores.terms.reply, live),
        "utterance_score": mean(scores.terms.utterance, live),
        "guide_similarity": mean(scores.terms.guide, live),
        "utterance_tokens": mean(episodes.moves.utterance.real.sum(axis=2), live),
        "writer_kl": mean(estimates.log_ratio, targets.chosen),
    }
    return state._replace(step=state.step + 1), Report(metrics, Played(episodes, scores, success, live))


@cache
def sharded_step(mesh: Mesh) -> Any:
    """`train_step`, jitted and data-parallel over `mesh`. It donates the state."""
    whole, split = PartitionSpec(), PartitionSpec(DATA)
    outputs = (whole, Report(whole, split))  # type: ignore[arg-type]
    step = jax.shard_map(
        partial(train_step, axis_name=DATA), mesh=mesh, in_specs=whole, out_specs=outputs, check_vma=False
    )
    return jax.jit(step, donate_argnums=0)
