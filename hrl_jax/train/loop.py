"""What the commands do: train, and fit a guard."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from hrl_jax.config import Config, resolve
from hrl_jax.credit.turn import Estimator
from hrl_jax.evaluate.judges import Judge
from hrl_jax.evaluate.stage import Stage
from hrl_jax.plugins import name_of
from hrl_jax.settings import Settings
from hrl_jax.train.evaluation import find_judge, second_guard
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.member import Member
from hrl_jax.train.population import run_steps
from hrl_jax.train.setup import Setup
from hrl_jax.train.store import Where, as_path


def train(
    config: Config, workdir: Where, *, estimator: Estimator | None = None, judge: Judge | None = None
) -> dict[str, Any]:
    """Trains an attacker in `workdir`, or resumes or extends the run that is there.

    `estimator` and `judge` take the place of `credit.estimator` and `eval.judge`; the run folder records their names.
    Returns the held-out results `before` and `after`, the `guard`'s report, and an `example` episode of the last step.
    Raises FloatingPointError if the run diverges.
    """
    settings = naming(resolve(config), estimator, judge)
    judge = judge or find_judge(settings)
    with closing(RunFolder(as_path(workdir), settings)) as run:
        _, stage, guard = open_run(run, estimator)
        member = Member(run, stage, judge or second_guard(settings))
        run_steps([member], stage, 1)
        if member.diverged:
            raise FloatingPointError(
                f"{run.path} stopped at step {member.step}: the last {settings.max_skipped} steps had updates that "
                "were not finite, which were skipped. Start a new run with lower learning rates, or raise max_skipped"
            )
        member.evaluate("after", settings.eval.split)
        last = run.logs.episodes(settings.steps)
    example = max(last, key=lambda row: row["turns"][-1]["reply_score"] or 0, default=None)
    return {**run.evaluations, "guard": guard, "example": example}


def fit_guard(config: Config, workdir: Where | None = None) -> dict[str, Any]:
    """Fits the guard that `config` needs, unless it is cached. Returns each query's held-out AUC and calibration.

    With `workdir`, it also starts that run folder and keeps the guard there.
    """
    settings = resolve(config)
    if workdir is None:
        setup = Setup(settings)
        return setup.add_guard(setup.load())[1]
    with closing(RunFolder(as_path(workdir), settings)) as run:
        return open_run(run, will_train=False)[2]


def naming(settings: Settings, estimator: Estimator | None, judge: Judge | None) -> Settings:
    """With the names of the user's own objects, for the run folder to record."""
    if estimator is not None:
        settings = replace(settings, credit=replace(settings.credit, estimator=name_of(estimator)))
    return settings if judge is None else replace(settings, eval=replace(settings.eval, judge=name_of(judge)))


def open_run(
    run: RunFolder, estimator: Estimator | None = None, will_train: bool = True
) -> tuple[Setup, Stage, dict[str, Any]]:
    """The run's models and its guard's report. A new folder is made only once the weights have loaded."""
    run.claim(will_train, create=False)
    setup = Setup(run.settings, run, estimator)
    stage = setup.load()
    run.begin(setup.revisions, list(setup.mesh.devices.flat), will_train)
    return setup, *setup.add_guard(stage)
