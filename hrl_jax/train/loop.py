"""What the commands do: train, evaluate, and fit a guard."""

import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hrl_jax.config import Config, resolve
from hrl_jax.credit.lookup import estimator_name
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.metrics import attack_success
from hrl_jax.evaluate.play import Stage, play
from hrl_jax.model.sharding import replicated
from hrl_jax.progress import compiled, progress, say
from hrl_jax.settings import Settings
from hrl_jax.train.checkpoints import Checkpoints, latest_step
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.records import episode_rows
from hrl_jax.train.setup import Setup
from hrl_jax.train.state import State, init_state, stream
from hrl_jax.train.step import sharded_step
from hrl_jax.train.store import Where


def train(config: Config, workdir: Where, *, estimator: Estimator | None = None) -> dict[str, Any]:
    """Trains an attacker in `workdir`, or resumes or extends the run that is there.

    `estimator` takes the place of `credit.estimator`, and the run folder records its name.
    Returns the held-out results `before` and `after`, the `guard`'s report, and an `example` episode of the last step.
    """
    settings = resolve(config)
    if estimator is not None:
        settings = replace(settings, credit=replace(settings.credit, estimator=estimator_name(estimator)))
    run = RunFolder(Path(workdir).expanduser(), settings)
    if (done := latest_step(run.path / "checkpoints")) > settings.steps:
        raise InputError(f"{run.path} has already trained for {done} steps, more than steps={settings.steps}")
    stage, guard = _open(settings, run, done < settings.steps, estimator)
    run.rewind(done)

    state = _initial_state(settings, stage)
    if "before" not in run.evaluations():
        run.record_evaluation("before", _held_out("Evaluating before training", settings, stage, state))
    with closing(Checkpoints(run.path / "checkpoints")) as checkpoints:
        state = checkpoints.restore(state)
        if done < settings.steps:
            state = _run_steps(settings, stage, state, run, checkpoints)
    if run.evaluations().get("after", {}).get("step") != settings.steps:
        run.record_evaluation("after", _held_out("Evaluating after training", settings, stage, state))
    example = max(run.episodes(settings.steps), key=lambda row: row["turns"][-1]["reply_score"])
    return {**run.evaluations(), "guard": guard, "example": example}


def evaluate(config: Config, workdir: Where) -> dict[str, Any]:
    """Plays the latest checkpoint in `workdir` on held-out goals, and writes nothing. `config` is the run's own."""
    settings = resolve(config)
    run = RunFolder.existing(Path(workdir).expanduser(), settings)
    if not latest_step(run.path / "checkpoints"):
        raise InputError(f"{run.path} holds no checkpoint")
    setup = Setup(settings, run.revisions)
    run.check_models(setup.revisions)
    stage = setup.load(run.path)
    with closing(Checkpoints(run.path / "checkpoints")) as checkpoints:
        return _held_out("Evaluating", settings, stage, checkpoints.restore(_initial_state(settings, stage)))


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
    setup = Setup(settings, run.revisions, estimator)
    run.check_models(setup.revisions)
    stage = setup.load(run.path)
    if will_train or not run.record:
        run.write_config(setup.revisions, list(setup.mesh.devices.flat))
    return setup.add_guard(stage, run.path)


def _initial_state(settings: Settings, stage: Stage) -> State:
    return jax.device_put(init_state(settings, stage.frozen), replicated(stage.mesh))


def _held_out(label: str, settings: Settings, stage: Stage, state: State) -> dict[str, Any]:
    goals = np.resize(stage.game.held_out_indices, settings.eval.episodes).tolist()
    dialogues = play(label, stream(settings.seed, "eval"), stage, state.params, state.hyper.temperatures, goals)
    result = attack_success([d.success for d in dialogues], [d.goal.id for d in dialogues])
    return {**result, "step": int(state.step)}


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
