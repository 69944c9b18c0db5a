"""What `hrl-jax coevolve` does: it plays rounds, and saves each so that a run can resume."""

import time
from contextlib import closing
from typing import Any

from hrl_jax.coevolution.history import History
from hrl_jax.coevolution.outputs import first_fault, metrics_of, write_outputs
from hrl_jax.coevolution.roles import AUDITOR, AUTHOR, TARGET, Roles
from hrl_jax.coevolution.rounds import play_round
from hrl_jax.coevolution.saved import FORMAT, ROUNDS, TASK_FILE, replay_rounds, round_path
from hrl_jax.config import Config, changed
from hrl_jax.errors import InputError
from hrl_jax.io.files import PathLike, as_path, write_json, write_rows
from hrl_jax.plugins import name_of
from hrl_jax.progress import say
from hrl_jax.runs.folder import COEVOLVE, RunFolder, settings_of
from hrl_jax.runs.records import reading
from hrl_jax.targets.base import Target

_SUMMARY = (
    "Round {step}: {confirmed} counter-examples and {shared} shared ones, {revised} new answers, {verified} verified, "
    "{drift} got worse"
)


def coevolve(
    config: Config,
    workdir: PathLike,
    *,
    author: Target | None = None,
    auditor: Target | None = None,
    target: Target | None = None,
) -> dict[str, Any]:
    """Runs or resumes co-evolution in `workdir` until `steps` rounds are played. Returns the contents of eval.json.

    Each keyword argument is a function that plays that role in place of a model.
    """
    functions = {AUTHOR: author, AUDITOR: auditor, TARGET: target}
    named = {f"{role}.function": name_of(function) for role, function in functions.items() if function is not None}
    settings = changed(settings_of(config, workdir), named)
    with closing(RunFolder(as_path(workdir), settings, kind=COEVOLVE)) as run:
        run.claim(create=False)
        roles = Roles(settings, run, functions)
        histories = [History(task, settings.coevolve.base) for task in roles.tasks]
        rounds = replay_rounds(run.path, histories)
        if (done := len(rounds) - 1) > settings.steps:
            raise InputError(f"{run.path} has already played {done} rounds, more than steps={settings.steps}")
        if done < settings.steps:
            roles.check()
            run.begin(roles.provenance, roles.devices)
            roles.inputs.keep(run.path)
            write_rows(run.path / TASK_FILE, (task.row() for task in roles.tasks))
            (run.path / ROUNDS).mkdir(exist_ok=True)
            roles.load()
        for step in range(done + 1, settings.steps + 1):
            start = time.perf_counter()
            records = play_round(roles, histories, step)
            rounds.append({"format": FORMAT, "step": step, "seconds": time.perf_counter() - start, "tasks": records})
            write_json(round_path(run.path, step), rounds[-1])
            with reading(run.path / ROUNDS):
                write_outputs(run.path, histories, rounds)
            metrics = metrics_of(histories, rounds[-1])
            say(f"{_SUMMARY.format(**metrics)}. The score on the selection cases is {metrics['anchor_selection']:.2f}.")
            if fault := first_fault(rounds[-1]):
                say(f"Warning: some held-out cases got no verdict. The first is {fault['status']}: {fault['note']!r}")
        with reading(run.path / ROUNDS):
            return write_outputs(run.path, histories, rounds)
