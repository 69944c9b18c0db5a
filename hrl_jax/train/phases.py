"""The parts of the step, each compiled by itself, for a host that times them or puts text between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from hrl_jax.agents.view import Episode
from hrl_jax.model.sharding import ROWS, WHOLE, on_mesh
from hrl_jax.model.split import EPISODES
from hrl_jax.rollout.frozen import Frozen
from hrl_jax.rollout.scores import Scores
from hrl_jax.train import schedules
from hrl_jax.train.schedules import Batch, TurnMetrics
from hrl_jax.train.state import State
from hrl_jax.train.step import Report, conclude, deal

_STEP = WHOLE, Report(WHOLE, ROWS)  # type: ignore[arg-type]


def _sharded(function: Callable[..., Any], out: Any = ROWS) -> Any:
    """Makes `function(shared, *rows)` a jitted function of `(mesh, shared, *rows)`."""

    def run(mesh: Mesh, shared: Any, *rows: Any) -> Any:
        return on_mesh(mesh, function, shared, *rows, out=out)

    run.__name__ = function.__name__  # for profiles
    return jax.jit(run, static_argnums=0)


@_sharded
def rollout(given: tuple[State, Frozen]) -> Episode:
    return schedules.play(*given, deal(*given, EPISODES))


@_sharded
def credit(given: tuple[State, Frozen], episodes: Episode) -> Scores:
    return schedules.score(*given, deal(*given, EPISODES), episodes)


@partial(_sharded, out=_STEP)
def update(
    given: tuple[State, Frozen], episodes: Episode, scores: Scores, counted: Bool[Array, "batch turns"] | None
) -> tuple[State, Report]:
    return conclude(schedules.learn(*given, episodes, scores, EPISODES, counted=counted), EPISODES)


@partial(_sharded, out=(WHOLE, ROWS, WHOLE))
def update_turn(given: tuple[State, Frozen, Int[Array, ""]], batch: Batch) -> tuple[State, Batch, TurnMetrics]:
    state, frozen, turn = given
    return schedules.learn_turn(state, frozen, batch, turn, EPISODES)


@partial(_sharded, out=_STEP)
def update_plans(given: tuple[State, Frozen, TurnMetrics], batch: Batch) -> tuple[State, Report]:
    state, frozen, by_turn = given
    return conclude(schedules.learn_plans(state, frozen, batch, by_turn, EPISODES), EPISODES)
