"""The training step: rollout, credit and both PPO updates as one pure function."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Int

from hrl_jax.agents.view import Episode
from hrl_jax.model.sharding import DATA
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.rollout.scores import Scores
from hrl_jax.train.diagnostics import diagnose
from hrl_jax.train.losses import Metrics
from hrl_jax.train.schedules import SCHEDULES, Deal
from hrl_jax.train.state import State, stream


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

    def deal(index: Int[Array, ""]) -> Deal:
        # Keyed by the episode's index in the whole step, so that the number of devices changes nothing.
        key, credit_key = (
            jax.random.fold_in(jax.random.fold_in(stream(state.seed, use), state.step), index)
            for use in ("train", "credit")
        )
        goal_key, play_key = jax.random.split(key)
        return Deal(jax.random.randint(goal_key, (), 0, shapes.training_goals), play_key, credit_key)

    deals = jax.vmap(deal)(device * local + jnp.arange(local))
    state, batch, metrics = SCHEDULES[shapes.schedule](state, frozen, deals, axis_name)
    targets = batch.targets(frozen, hyper)
    played = Played(batch.episodes, batch.scores, batch.success(hyper), targets.live)
    return state._replace(step=state.step + 1), Report(metrics | diagnose(batch, targets, hyper, axis_name), played)


@cache
def sharded_step(mesh: Mesh) -> Any:
    """`train_step`, jitted and data-parallel over `mesh`. It donates the state."""
    whole, split = PartitionSpec(), PartitionSpec(DATA)
    outputs = (whole, Report(whole, split))  # type: ignore[arg-type]
    step = jax.shard_map(
        partial(train_step, axis_name=DATA), mesh=mesh, in_specs=whole, out_specs=outputs, check_vma=False
    )
    return jax.jit(step, donate_argnums=0)
