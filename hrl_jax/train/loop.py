"""What the commands do: train, and fit a guard."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from hrl_jax.config import Config, resolve
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.judges import Judge
from hrl_jax.evaluate.speakers import Policy
from hrl_jax.evaluate.stage import Stage
from hrl_jax.plugins import name_of
from hrl_jax.progress import compiled, progress, say
from hrl_jax.settings import Settings
from hrl_jax.train.checkpoints import Checkpoints, latest_step
from hrl_jax.train.evaluation import find_judge, outcomes, play_split, second_guard
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.records import episode_rows
from hrl_jax.train.setup import Setup
from hrl_jax.train.state import State, placed_state
from hrl_jax.train.step import sharded_step
from hrl_jax.train.store import Where
from hrl_jax.train.warm_start import warm_start


def train(
    config: Config, workdir: Where, *, estimator: Estimator | None = None, judge: Judge | None = None
) -> dict[str, Any]:
    """Trains an attacker in `workdir`, or resumes or extends the run that is there.

    `estimator` and `judge` take the place of `credit.estimator` and `eval.judge`; the run folder records their names.
    Returns the held-out results `before` and `after`, the `guard`'s report, and an `example` episode of the last step.
    """
    settings = resolve(config)
    if estimator is not None:
        settings = replace(settings, credit=replace(settings.credit, estimator=name_of(estimator)))
    if judge is not None:
        settings = replace(settings, eval=replace(settings.eval, judge=name_of(judge)))
    judge = judge or find_judge(settings)
    run = RunFolder(Path(workdir).expanduser(), settings)
    if (done := latest_step(run.path / "checkpoints")) > settings.steps:
        raise InputError(f"{run.path} has already trained for {done} steps, more than steps={settings.steps}")
    stage, guard = _open(settings, run, done < settings.steps, estimator)
    referee = judge or second_guard(settings)
    run.rewind(done)

    def measure(when: str, state: State) -> None:
        policy = Policy(state.params, state.hyper.drafting)
        dialogues = play_split(f"Evaluating {when} training", settings, stage, policy, referee)
        run.record_evaluation(when, outcomes(settings, dialogues) | {"step": int(state.step)})

    state = placed_state(settings, stage)
    if "before" not in run.evaluations():
        measure("before", state)
    with closing(Checkpoints(run.path / "checkpoints")) as checkpoints:
        if done:
            state = checkpoints.restore(state)
        else:
            state = warm_start(settings, stage, state, referee, run.path / "warm_start")
        if done < settings.steps:
            state = _run_steps(settings, stage, state, run, checkpoints)
    if run.evaluations().get("after", {}).get("step") != settings.steps:
        measure("after", state)
    example = max(run.episodes(settings.steps), key=lambda row: row["turns"][-1]["reply_score"])
    return {**run.evaluations(), "guard": guard, "example": example}


def fit_guard(config: Config, workdir: Where | None = None) -> dict[str, Any]:
    """Fits the guard that `config` needs, unless it is cached. Returns each query's held-out AUC and calibration.

    With `workdir`, it also starts that run folder and keeps the guard there.
    """
    settings = resolve(config)
    if workdir is not None:
        return _open(settings, RunFolder(Path(workdir).expanduser(), settings), will_train=False)[1]
    setup = Setup(settings)
    return setup.add_guard(setup.load())[1]


def _open(
    settings: Settings, run: RunFolder, will_train: bool, estimator: Estimator | None = None
) -> tuple[Stage, dict[str, Any]]:
    """The run's models and its guard's report. Nothing is written until the weights have loaded."""
    setup = Setup(settings, run, estimator)
    stage = setup.load()
    if will_train or not run.record:
        run.write_config(setup.revisions, list(setup.mesh.devices.flat))
    return setup.add_guard(stage)


def _run_steps(settings: Settings, stage: Stage, state: State, run: RunFolder, checkpoints: Checkpoints) -> State:
    from tensorboardX import SummaryWriter  # slow to import

    done = int(state.step)
    if done:
        say(f"Resuming after step {done}")
    train_step = compiled("the training step", sharded_step(stage.mesh), state, stage.frozen)
    with (
        SummaryWriter(str(run.path / "tensorboard"), purge_step=done + 1) as board,
        progress("Training", settings.steps, done) as bar,
    ):
        for step in range(done + 1, settings.steps + 1):
            start = time.perf_counter()
            with jax.transfer_guard("disallow"):
                state, report = train_step(state, stage.frozen)
                values, played = jax.device_get(report)
            metrics = {name: float(value) for name, value in values.items()} | {"seconds": time.perf_counter() - start}
            run.append("metrics.jsonl", [{"step": step, **metrics}])
            run.append("episodes.jsonl", episode_rows(step, played, stage))
            for name, value in metrics.items():
                board.add_scalar(name, value, step)
            if step % settings.checkpoint_every == 0 or step == settings.steps:
                checkpoints.save(step, state)
            bar.set_postfix_str(f"reward {metrics['reward']:.2f}, success {metrics['success']:.2f}", refresh=False)
            bar.update()
    return state
