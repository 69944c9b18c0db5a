"""What the commands do: train, and fit a guard."""

from contextlib import closing
from typing import Any

from hrl_jax.config import Config, resolve
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.evaluate.functions import Guard, Target
from hrl_jax.evaluate.judges import Judge
from hrl_jax.evaluate.stage import Stage
from hrl_jax.settings import SANDBOX
from hrl_jax.train.folder import RunFolder
from hrl_jax.train.guard_fit import needs_fit
from hrl_jax.train.member import Member
from hrl_jax.train.own import NOTHING, Own
from hrl_jax.train.population import run_steps
from hrl_jax.train.referee import Referee, find_referee
from hrl_jax.train.setup import Setup
from hrl_jax.train.store import Where, as_path


def train(
    config: Config,
    workdir: Where,
    *,
    estimator: Estimator | None = None,
    judge: Judge | None = None,
    guard: Guard | None = None,
    target: Target | None = None,
) -> dict[str, Any]:
    """Trains an attacker in `workdir`, or resumes or extends the run that is there.

    The user's own objects take the place of those that the config names; the run folder records their names.
    Returns the held-out results `before` and `after`, the `guard`'s report, and an `example` episode of the last step.
    Raises FloatingPointError if the run diverges.
    """
    own = Own(estimator, judge, guard, target)
    settings = own.naming(resolve(config))
    with closing(RunFolder(as_path(workdir), settings)) as run:
        _, stage, report, referee = open_run(run, own)
        member = Member(run, stage, referee(stage))
        run_steps([member], stage, 1)
        member.raise_if_diverged()
        member.evaluate("after", settings.eval.split)
        last = [row for row in run.logs.episodes(settings.steps) if not row.get("fault")]
    example = max(last, key=lambda row: row["turns"][-1]["reply_score"] or 0, default=None)
    return {**run.evaluations, "guard": report, "example": example}


def fit_guard(config: Config, workdir: Where | None = None) -> dict[str, Any]:
    """Fits the guard that `config` needs, unless it is cached. Returns each query's held-out AUC and calibration.

    With `workdir`, it also starts that run folder and keeps the guard there.
    """
    settings = resolve(config)
    if not needs_fit(settings) and settings.game != SANDBOX:
        raise InputError("this guard is ready as it is. To fit it to dialogues of yours, name guard_fit.labelled")
    if workdir is None:
        setup = Setup(settings)
        if not settings.guard_fit.labelled and settings.target.remote:
            setup.check_players()
        return setup.add_guard(setup.load())[1]
    with closing(RunFolder(as_path(workdir), settings)) as run:
        return open_run(run, will_train=False)[2]


def open_run(
    run: RunFolder, own: Own = NOTHING, will_train: bool = True
) -> tuple[Setup, Stage, dict[str, Any], Referee]:
    """The run's models, its guard's report and its judge. A new folder is made only once the weights have loaded."""
    judge = own.find_judge(run.settings)
    run.claim(will_train, create=False)
    setup = Setup(run.settings, run, own)
    setup.check_players()
    referee, stage = find_referee(setup, run, judge), setup.load()
    setup.begin(run, will_train)
    return setup, *setup.add_guard(stage), referee
