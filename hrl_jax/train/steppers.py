"""Three ways to take a step: as one program, as three that are timed, or through text."""

from collections.abc import Callable
from functools import partial

import jax

from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.sharding import fetch
from hrl_jax.model.tokens import take
from hrl_jax.progress import compiled
from hrl_jax.settings import Settings
from hrl_jax.train import phases
from hrl_jax.train.records import Clock, Outcome
from hrl_jax.train.state import State
from hrl_jax.train.step import sharded_step
from hrl_jax.train.text_step import TextStep

Stepper = Callable[[State], tuple[State, list[Outcome]]]
"""Gives the next state, and what each member of the population did."""


def takes_populations(settings: Settings, stage: Stage) -> bool:
    """Only the one program does. It also takes over the buffers of the state that it is given."""
    return not (stage.through_text or settings.time_phases)


def stepper(settings: Settings, stage: Stage, state: State) -> Stepper:
    if stage.through_text:
        return TextStep(stage)
    if settings.time_phases:
        return _in_phases(stage, state)
    return partial(_whole, compiled("the training step", sharded_step(stage.mesh), state, stage.frozen), stage)


def _whole(step: Callable[..., tuple], stage: Stage, state: State) -> tuple[State, list[Outcome]]:
    with jax.transfer_guard("disallow"):
        state, report = jax.block_until_ready(step(state, stage.frozen))
    report = fetch(report)
    reports = [take(report, place) for place in range(state.step.size)] if state.step.ndim else [report]
    return state, [Outcome.of(each) for each in reports]


def _in_phases(stage: Stage, state: State) -> Stepper:
    mesh, frozen = stage.mesh, stage.frozen
    rollout = compiled("the rollout", phases.rollout, mesh, (state, frozen))
    credit = compiled("credit", phases.credit, mesh, (state, frozen), rollout.out_info)
    update = compiled("the update", phases.update, mesh, (state, frozen), rollout.out_info, credit.out_info, None)

    def step(state: State) -> tuple[State, list[Outcome]]:
        clock = Clock()
        episodes = clock.run("rollout", rollout, (state, frozen))
        scores = clock.run("credit", credit, (state, frozen), episodes)
        state, report = clock.run("update", update, (state, frozen), episodes, scores, None)
        return state, [Outcome.of(fetch(report), clock.seconds)]

    return step
