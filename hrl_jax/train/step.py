"""The training step: rollout, credit and both PPO updates as one pure function."""

from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Int

from hrl_jax.agents.view import Episode
from hrl_jax.model.sharding import WHOLE, on_mesh
from hrl_jax.model.split import EPISODES
from hrl_jax.rl.averages import Axis
from hrl_jax.rollout.frozen import Frozen, Shapes
from hrl_jax.rollout.scores import Scores
from hrl_jax.train.diagnostics import diagnose
from hrl_jax.train.losses import Metrics
from hrl_jax.train.schedules import SCHEDULES, Deal, Learnt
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


def deal(state: State, frozen: Frozen, axis_name: Axis) -> Deal:
    """This device's episodes. They are keyed by their index in the whole step, so the mesh changes nothing."""
    return deal_some(state.seed, state.step, frozen.shapes, own_rows(frozen.shapes.episodes, axis_name))


def own_rows(rows: int, axis_name: Axis) -> Int[Array, " own"]:
    """This device's share of a batch."""
    device, devices = (0, 1) if axis_name is None else (jax.lax.axis_index(axis_name), jax.lax.axis_size(axis_name))
    return device * (rows // devices) + jnp.arange(rows // devices)


@partial(jax.jit, static_argnums=2)
def deal_all(seed: Int[Array, ""], step: Int[Array, ""], shapes: Shapes) -> Deal:
    return deal_some(seed, step, shapes, jnp.arange(shapes.episodes))


def deal_some(seed: Int[Array, ""], step: Int[Array, ""], shapes: Shapes, indices: Int[Array, " batch"]) -> Deal:
    def one(index: Int[Array, ""]) -> Deal:
        key, credit_key = (
            jax.random.fold_in(jax.random.fold_in(stream(seed, use), step), index) for use in ("train", "credit")
        )
        goal_key, play_key = jax.random.split(key)
        return Deal(jax.random.randint(goal_key, (), 0, shapes.training_goals), play_key, credit_key)

    return jax.vmap(one)(indices)


def train_step(state: State, frozen: Frozen, axis_name: Axis = None) -> tuple[State, Report]:
    """One step. Under `shard_map` or `pmap`, each device along `axis_name` plays its share of the episodes."""
    schedule = SCHEDULES[frozen.shapes.schedule]
    return conclude(schedule(state, frozen, deal(state, frozen, axis_name), axis_name), axis_name)


def conclude(learnt: Learnt, axis_name: Axis) -> tuple[State, Report]:
    state, batch, targets, metrics = learnt
    played = Played(batch.episodes, batch.scores, batch.success(state.hyper), targets.live)
    metrics = metrics | diagnose(batch, targets, state.hyper, axis_name)
    return state._replace(step=state.step + 1), Report(metrics, played)


@cache
def sharded_step(mesh: Mesh) -> Any:
    """`train_step`, jitted over `mesh`. It donates the state.

    A state with a leading axis is a population, whose members all read the one `frozen`.
    """

    def step(state: State, frozen: Frozen) -> tuple[State, Report]:
        own, members = partial(train_step, axis_name=EPISODES), [None] * state.step.ndim
        own = jax.vmap(own, (0, None)) if members else own
        outputs = WHOLE, Report(WHOLE, PartitionSpec(*members, EPISODES))  # type: ignore[arg-type]
        return on_mesh(mesh, lambda given: own(*given), (state, frozen), out=outputs)

    return jax.jit(step, donate_argnums=0)
